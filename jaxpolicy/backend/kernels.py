"""Array operations with separate NumPy and JAX implementations, for API or speed reasons."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxpolicy.backend.arrays import Array, Boolean, Numeric, has_jax_array, xp

Index: TypeAlias = np.ndarray | slice

_INDICES_PER_BLOCK = 1 << 18


def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x) if has_jax_array([x]) else 1 / (1 + np.exp(-x))


def softplus(x: Array) -> Array:
    return (
        jax.nn.softplus(x)
        if has_jax_array([x])
        else np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    )


def arcsinh(x: Array) -> Array:
    """Return the inverse hyperbolic sine of `x`, avoiding `np.arcsinh`, which is 10x slower."""
    return (
        jnp.arcsinh(x)
        if has_jax_array([x])
        else np.copysign(np.log(abs(x) + np.sqrt(x * x + 1)), x)
    )


def compute_normal_quantile(level: Numeric) -> Array:
    """Return the standard normal quantile at probability `level`."""
    return (jax.scipy if has_jax_array([level]) else scipy).special.ndtri(level)


def set_at(array: Array, index: Any, values: Numeric) -> Array:
    """Return a copy of `array` with `array[index]` set to `values`."""
    if has_jax_array([array, index, values]):
        return jnp.asarray(array).at[index].set(jnp.asarray(values, array.dtype))
    array = array.copy()
    array[index] = values
    return array


def replace_where(condition: Boolean, replacement: Numeric, values: Array) -> Array:
    """Return `where(condition, replacement, values)`; an all-false host mask skips the copy."""
    if has_jax_array([condition]) or np.any(condition):
        return xp.where(condition, replacement, values)
    return values


def get_active_indices(is_active: Array) -> Index:
    """Return an index that selects the true entries of `is_active`.

    For a JAX array it selects all entries, because shapes must be static.
    """
    return (
        slice(None) if has_jax_array([is_active]) or is_active.all() else np.flatnonzero(is_active)
    )


def take_columns(array: Array, index: Index) -> Array:
    """Return `array[..., index]` with contiguous rows, which NumPy's fancy indexing would lose."""
    return array[..., index] if isinstance(index, slice) else xp.take(array, index, axis=-1)


def to_column_major(matrix: Array) -> Array:
    """Return a NumPy `matrix` in Fortran order, and a JAX one unchanged: XLA chooses its layout."""
    return matrix if has_jax_array([matrix]) else np.asfortranarray(matrix)


def compute_histograms(indices: Array, values: Array, bin_count: int) -> Array:
    """Sum `values` by bin, once for each row of `indices`.

    Args:
        indices: Bin indices in [0, bin_count), of shape (histogram_count, row_count).
        values: The values to sum, of shape (..., row_count).
        bin_count: The number of bins in each histogram.

    Returns:
        The sums, of shape (histogram_count, ..., bin_count).
    """
    if has_jax_array([indices, values]):
        sum_by_bin = functools.partial(
            jax.ops.segment_sum, num_segments=bin_count, mode="promise_in_bounds"
        )
        return jax.vmap(lambda bin_indices: sum_by_bin(values.T, bin_indices).T)(indices)
    channels = np.array(np.atleast_2d(values).T, float, order="C")
    # Packing two channels into one complex number sums both in a single pass.
    channels = (channels if channels.shape[1] % 2 else channels.view(complex)).T
    sums = np.zeros((len(indices), bin_count, len(channels)), channels.dtype)
    for rows in _get_row_slices(indices):
        for k, channel in enumerate(channels):
            sums[..., k] += _compute_histograms_on_host(indices[:, rows], channel[rows], bin_count)
    channel_sums = sums.view(float).swapaxes(1, 2).astype(values.dtype, order="C")
    return channel_sums.reshape(len(indices), *values.shape[:-1], bin_count)


def _compute_histograms_on_host(indices: Array, values: Array, bin_count: int) -> np.ndarray:
    """Sum `values` by bin as duplicate entries of a sparse matrix.

    Unlike `np.bincount`, SciPy's sparse summation releases the GIL.
    """
    histogram_count, row_count = indices.shape
    row_pointers = np.arange(histogram_count + 1, dtype=np.int32) * np.int32(row_count)
    csr_data = (
        np.tile(values, histogram_count),
        np.ascontiguousarray(indices, np.int32).ravel(),
        row_pointers,
    )
    if not 0 <= indices.min() <= indices.max() < bin_count:  # SciPy would write out of bounds
        raise IndexError(
            f"indices must be in [0, {bin_count - 1}], but range from {indices.min()} "
            f"to {indices.max()}."
        )
    return scipy.sparse.csr_array(csr_data, (histogram_count, bin_count)).toarray()


def sum_table_lookups(tables: Array, indices: Array) -> Array:
    """Return the sum over `t` of `tables[t].ravel()[indices[t]]`, with shape (row_count,).

    `indices` has shape (table_count, row_count).
    """
    if has_jax_array([tables, indices]):
        gather_entries = jax.vmap(
            lambda table, table_indices: (
                table.ravel().at[table_indices].get(mode="promise_in_bounds")
            )
        )
        return gather_entries(tables, indices).sum(axis=0)
    table_offsets = tables[0].size * np.arange(len(tables))[:, None]
    total = np.empty(indices.shape[1], tables.dtype)
    for rows in _get_row_slices(indices):
        total[rows] = tables.take(indices[:, rows] + table_offsets, mode="clip").sum(axis=0)
    return total


def _get_row_slices(indices: Array) -> list[slice]:
    block_size = max(_INDICES_PER_BLOCK // len(indices), 1)
    return [slice(start, start + block_size) for start in range(0, indices.shape[1], block_size)]
