"""Step functions for discontinuities in a response, which a smooth basis cannot represent."""

from collections.abc import Callable

import jax
import numpy as np

from jaxpolicy.backend.arrays import Array, matmul, xp
from jaxpolicy.backend.batching import LARGE_ROW_COUNT, map_in_batches
from jaxpolicy.backend.host import stop_gradient
from jaxpolicy.backend.kernels import compute_histograms, replace_where, set_at, sigmoid
from jaxpolicy.backend.loops import while_loop
from jaxpolicy.core.pytree import pytree

MAX_STEP_COUNT = 12
_BIN_COUNT = 1024
_MIN_Z_SCORE = 3.5
_MIN_SQUARED_NORM = 5.0  # of an orthogonalized step, in effective rows


@pytree
class StepFunctions:
    """Signed indicators that a variable exceeds a threshold, in order of selection."""

    variable: Array
    first_bin_above: Array
    height: Array  # one for a significant step, otherwise zero

    def __call__(self, standardized: Array) -> Array:
        """Map `standardized` (variables, ...) to steps (MAX_STEP_COUNT, ...), zero at NaN."""
        values = standardized[self.variable].T
        is_above = assign_normal_bins(values, _BIN_COUNT) >= self.first_bin_above
        return replace_where(
            xp.isnan(values), 0, (2 * is_above.astype(values.dtype) - 1) * self.height
        ).T


def find_steps(
    standardized: Array, smooths: Array, residual: Array, weights: Array
) -> StepFunctions:
    """Greedily select the steps that best explain `residual`, the residual of a fit on `smooths`.

    A variable's smooth functions approximate much of any step in it, so each step is scored by its
    component orthogonal to them. `standardized` has shape (variables, rows), `smooths` is
    orthonormal with shape (variables, k, rows), and `weights` sum to the effective sample size.
    """
    smooths, residual, weights = stop_gradient((smooths, residual, weights))
    observed, sample_size = (~xp.isnan(standardized)).astype(weights.dtype), weights.sum()
    bins = xp.where(observed > 0, 1 + assign_normal_bins(standardized, _BIN_COUNT), 0)
    constant = observed / xp.sqrt(matmul(observed, weights)[:, None] / sample_size + 1e-9)
    basis = xp.concatenate([constant[:, None], smooths], axis=1) / xp.sqrt(sample_size)

    def compute_suffix_sums(get_values: Callable[..., Array], *columns: Array) -> Array:
        """Sum `get_values(*columns)` over the rows in each bin and above, for each variable."""

        def sum_variable(arrays: tuple[Array, ...]) -> Array:
            by_bin = compute_histograms(arrays[0][None], get_values(*arrays[1:]), 1 + _BIN_COUNT)[0]
            return xp.cumsum(by_bin[..., :0:-1], axis=-1)[..., ::-1]

        return map_in_batches(sum_variable, (bins, *columns), LARGE_ROW_COUNT * 10 // len(weights))

    step_projections = compute_suffix_sums(lambda functions: weights * functions, basis)
    squared_norms = compute_suffix_sums(lambda: weights) - (step_projections**2).sum(axis=1)

    def add_step(state: tuple) -> tuple:
        index, _, residual, steps = state
        weighted_residual = weights * residual
        residual_projections = matmul(basis, weighted_residual)
        inner_products = compute_suffix_sums(lambda: weighted_residual) - (
            step_projections * residual_projections[..., None]
        ).sum(axis=1)
        gains = xp.where(squared_norms > _MIN_SQUARED_NORM, inner_products**2 / squared_norms, 0)
        best = variable, first_bin = xp.divmod(gains.argmax().astype(np.int32), _BIN_COUNT)
        min_gain = _MIN_Z_SCORE**2 * (weighted_residual * residual).sum() / sample_size
        is_significant = gains[best] > min_gain
        smooth_component = matmul(step_projections[variable, :, first_bin], basis[variable])
        orthogonal_component = (bins[variable] > first_bin) - smooth_component
        coefficient = xp.where(is_significant, inner_products[best] / squared_norms[best], 0)
        residual = residual - coefficient * orthogonal_component
        step = StepFunctions(variable, first_bin, is_significant)
        steps = jax.tree.map(lambda array, value: set_at(array, index, value), steps, step)
        return index + 1, is_significant, residual, steps

    dtypes = "int32", "int32", residual.dtype
    empty = StepFunctions(*(np.zeros(MAX_STEP_COUNT, dtype) for dtype in dtypes))
    initial = 0, True, residual, empty
    return while_loop(lambda state: (state[0] < MAX_STEP_COUNT) & state[1], add_step, initial)[-1]


def assign_normal_bins(standardized: Array, bin_count: int) -> Array:
    """Return indices into `bin_count` bins that are about equiprobable under a standard normal."""
    return xp.minimum(bin_count * sigmoid(1.6 * standardized), bin_count - 1).astype(np.int32)
