"""Bias, RMSE and interval coverage of an estimator over Monte Carlo replications."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.host import is_concrete_scalar, with_numpy_promotion
from jaxpolicy.core.moments import safe_sqrt
from jaxpolicy.core.pages import Tabular, format_table
from jaxpolicy.core.pytree import pytree
from jaxpolicy.core.status import Status, flag_status
from jaxpolicy.inference.estimate import Estimate


@pytree
class Summary(Tabular):
    """Performance metrics, each an `Estimate` whose standard error is its Monte Carlo error.

    Attributes:
        bias: The mean error.
        rmse: The root mean squared error.
        s: The root mean square of the error divided by `total_error`. It is one if calibrated.
        coverage: The fraction of confidence intervals that contain the true value.
        failed: The number of replications without a finite estimate. The metrics exclude them.
        replications: The total number of replications, including the failed ones.
    """

    bias: Estimate
    rmse: Estimate
    s: Estimate
    coverage: Estimate
    failed: Array
    replications: Array

    def records(self) -> list[dict[str, Any]]:
        """Return one dict of metrics per grid cell, in row-major order."""
        columns: dict[str, Array] = {}
        for name in "bias", "rmse", "s", "coverage":
            metric = getattr(self, name)
            columns |= {name: metric.value, f"{name}_error": metric.std_error}
        columns |= {"failed": self.failed, "replications": self.replications}
        cells = zip(*(np.ravel(column).tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, cell, strict=True)) for cell in cells]

    def __str__(self) -> str:
        return format_table(self.records()) if is_concrete_scalar(self.failed.sum()) else repr(self)


@with_numpy_promotion
def summarize(estimates: Estimate, truth: Any, level: float = 0.95) -> Summary:
    """Compute bias, RMSE, S and coverage over the last axis of `estimates`.

    Args:
        estimates: Estimates stacked by replication, such as `monte_carlo` returns.
        truth: The true value: a scalar, one per replication, or one per grid cell.
        level: The confidence level of the intervals whose coverage is computed.

    Returns:
        A `Summary`.

    Examples:
        >>> estimates = jp.Estimate(np.array([1.0, 3.0]), np.ones(2), np.zeros(2, int))
        >>> float(jp.summarize(estimates, truth=1.5).bias.value)
        0.5
    """
    if not isinstance(estimates, Estimate) or not jnp.ndim(estimates.value):
        raise TypeError("estimates must be an Estimate with an axis of replications.")
    truth, shape = jnp.asarray(truth), estimates.value.shape
    # `truth` is aligned with the leading axes, which are those of the grid.
    truth = truth.reshape(truth.shape + (1,) * (len(shape) - truth.ndim))
    if truth.ndim > len(shape) or any(
        size not in (1, expected) for size, expected in zip(truth.shape, shape, strict=True)
    ):
        raise ValueError(f"truth has shape {truth.shape}, but the estimates have shape {shape}.")
    return _compute_summary(estimates, truth, *estimates.interval(level))


@jax.jit
def _compute_summary(estimates: Estimate, truth: Array, low: Array, high: Array) -> Summary:
    is_finite = jnp.isfinite(estimates.value + estimates.total_error)
    is_valid = (estimates.status == Status.OK) & is_finite
    valid_count = is_valid.sum(axis=-1)
    status = flag_status(valid_count < 2, Status.TOO_FEW_ROWS)

    def estimate_mean(values: Array) -> Estimate:
        std_error = safe_sqrt(jnp.var(values, axis=-1, ddof=1, where=is_valid) / valid_count)
        value = jnp.where(status == Status.OK, jnp.mean(values, axis=-1, where=is_valid), jnp.nan)
        return Estimate(value, std_error, status)

    def estimate_root_mean_square(values: Array) -> Estimate:
        mean_square = estimate_mean(values**2)
        root = safe_sqrt(mean_square.value)
        return Estimate(root, mean_square.std_error / jnp.where(root > 0, 2 * root, 1), status)

    # Failed replications are zeroed first: a NaN that is masked later still reaches the gradient.
    error = jnp.where(is_valid, estimates.value - truth, 0)
    error_scale = jnp.where(error == 0, 1, estimates.total_error)
    return Summary(
        bias=estimate_mean(error),
        rmse=estimate_root_mean_square(error),
        s=estimate_root_mean_square(error / error_scale),
        coverage=estimate_mean(((low <= truth) & (truth <= high)).astype(error.dtype)),
        failed=is_valid.shape[-1] - valid_count,
        replications=jnp.full_like(valid_count, is_valid.shape[-1]),
    )
