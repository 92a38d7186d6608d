"""Tests of the Riesz representer models against the true representer, g = w - x0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpolicy as jp
from jaxpolicy.nuisance.shifts import Intervals, Shifts, fit_shift_weights
from tests.estimands.samples import KEY, OracleModel, compute_rmse, make_linear_data

ZERO_OUTCOME_MODEL = OracleModel(lambda x, w: 0 * w)
LINDSEY_DENSITY = jp.LindseyDensity(
    "quadratic", degree=2, bins=60, penalty=jp.ElasticNet(0.1, "minimum", 3)
)


@pytest.mark.parametrize(
    "model", [jp.RieszRegression(), jp.MinimaxWeights(), jp.FromDensity(LINDSEY_DENSITY)], ids=type
)
@pytest.mark.slow
def test_model_recovers_true_representer_on_rescaled_inputs(model):
    x, w, y = make_linear_data(row_count=3000)
    models = {"outcome_model": ZERO_OUTCOME_MODEL, "riesz_model": model}
    scores = jp.dose_scores(KEY, x * [1e3, 1e-3], 50 * w + 200, y, folds=3, **models)
    assert compute_rmse(50 * scores.riesz[:, 1], w - x[:, 0]) < 0.3


def test_minimax_weights_balance_moments_in_sample():
    x, w, y = make_linear_data(row_count=3000)
    models = {"outcome_model": ZERO_OUTCOME_MODEL, "riesz_model": jp.MinimaxWeights()}
    g = jp.dose_scores(KEY, x, w, y, **models).riesz[:, 1]
    np.testing.assert_allclose(g @ np.c_[np.ones(3000), w, x] / 3000, [0, 1, 0, 0], atol=0.01)


def fit_representer(model, is_shifted):
    """Fit `model` to the linear design, and convert it to a shift by 0.5 if `is_shifted`."""
    x, w, y = (array.astype(np.float32) for array in make_linear_data())
    weights = np.ones_like(w)
    representer = model.fit(KEY, x, w, y, weights)
    if not is_shifted:
        return representer
    blocked = Intervals(np.zeros(1), np.zeros(1))
    shift = Shifts(1, 0.5, w.min(), w.max(), blocked, np.full(1, np.inf))
    shifts = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32)[None], shift)
    return fit_shift_weights(representer, shifts, x, w, weights)


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize("is_balanced", [False, True])
def test_representer_exposes_fitted_log_density(is_balanced, is_shifted):
    model = jp.FromDensity(jp.SeriesDensity())
    representer = fit_representer(jp.Balanced(model) if is_balanced else model, is_shifted)
    density = fit_representer(jp.SeriesDensity(), is_shifted=False)
    x, w = jnp.array([0.5, 0.0]), jnp.array(1.0)
    log_density = jax.jit(lambda representer: representer.log_density(x, w))(representer)
    np.testing.assert_allclose(log_density, density(x, w), rtol=1e-5)
    np.testing.assert_allclose(log_density, jax.scipy.stats.norm.logpdf(w, x[0]), atol=0.15)


@pytest.mark.parametrize("is_shifted", [False, True])
def test_representer_without_density_has_no_log_density_attribute(is_shifted):
    representer = fit_representer(jp.Balanced(OracleModel(lambda x, w: w - x[0])), is_shifted)
    with pytest.raises(AttributeError, match="log_density"):
        _ = representer.log_density
