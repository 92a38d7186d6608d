import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.quantiles import compute_quantiles
from jaxpolicy.core.moments import compute_mean_and_scale


def test_weighted_statistics_ignore_missing_values():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(101, 2)).astype("float32"), rng.uniform(size=101)
    values[::7] = np.nan
    is_observed, levels = ~np.isnan(values[:, 0]), [0.1, 0.5, 0.93]
    inputs, options = (
        (jnp.array(values), jnp.array(weights)),
        {"axis": 0, "weights": weights[is_observed]},
    )

    expected = np.quantile(values[is_observed], levels, method="inverted_cdf", **options)
    np.testing.assert_array_equal(compute_quantiles(*inputs, levels), expected)
    mean = np.average(values[is_observed], **options)
    scale = np.sqrt(np.average((values[is_observed] - mean) ** 2, **options))
    np.testing.assert_allclose(compute_mean_and_scale(*inputs), [mean, scale], atol=1e-5)
