"""Weighted quantiles, computed by sorting in NumPy and by bitwise bisection in JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, has_jax_array


def compute_quantiles(values: Array, weights: Array, levels: Sequence[float]) -> Array:
    """Return the weighted quantiles of each column of `values` at `levels`, ignoring NaN.

    The result has shape (level_count, column_count), and is infinite for a column with no observed
    values.
    """
    implementation = (
        _compute_quantiles_by_bisection
        if has_jax_array([values, weights])
        else _compute_quantiles_by_sorting
    )
    return implementation(values, weights, levels)


def _compute_quantiles_by_sorting(values: Array, weights: Array, levels: Sequence[float]) -> Array:
    if weights.min() == weights.max():  # `sort` is several times faster than `argsort`
        sorted_values, sorted_weights = np.sort(values.T), weights
    else:
        order = np.argsort(values.T)
        sorted_values, sorted_weights = np.take_along_axis(values.T, order, axis=1), weights[order]
    cumulative_weights = np.cumsum(
        np.where(np.isnan(sorted_values), 0, sorted_weights), axis=1, dtype=float
    )
    indices = np.array(
        [cdf.searchsorted(np.multiply(levels, cdf[-1]), "right") for cdf in cumulative_weights]
    )
    quantiles = np.take_along_axis(sorted_values, np.minimum(indices, len(weights) - 1), axis=1)
    return np.where(cumulative_weights[:, -1] > 0, quantiles.T, np.inf)


def _compute_quantiles_by_bisection(
    values: Array, weights: Array, levels: Sequence[float]
) -> Array:
    """Find each quantile's float32 bit pattern one bit at a time, as XLA's CPU sort is slow."""
    # Without the barrier, jaxlib 0.10 corrupts the bits of a transposed constant.
    columns = jax.lax.optimization_barrier(jax.lax.stop_gradient(values).T.astype("float32"))
    bits = jax.lax.bitcast_convert_type(columns, "int32")
    keys = jnp.where(
        bits < 0, bits ^ 0x7FFFFFFF, bits
    )  # integers with the same order as the floats
    weights = jnp.where(jnp.isnan(values.T), 0, jax.lax.stop_gradient(weights))
    target_weights = jnp.array(levels, weights.dtype)[:, None] * weights.sum(axis=1)

    def update_bit(step: Array, quantile_keys: Array) -> Array:
        candidate_keys = quantile_keys ^ (jnp.int32(1) << (31 - step).astype("int32"))
        weight_below = jnp.where(keys < candidate_keys[..., None], weights, 0).sum(axis=-1)
        return jnp.where(weight_below <= target_weights, candidate_keys, quantile_keys)

    quantile_keys = jax.lax.fori_loop(
        0, 32, update_bit, jnp.full(target_weights.shape, -(2**31), "int32")
    )
    # Select from `values`, to keep their full precision and their derivatives.
    is_quantile = (keys == quantile_keys[..., None]) & (weights > 0)
    return jnp.where(is_quantile, values.T, jnp.inf).min(axis=-1)
