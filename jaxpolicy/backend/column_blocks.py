"""Blockwise processing of the columns of a matrix, with separate NumPy and JAX paths."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxpolicy.backend.arrays import Array, has_jax_array
from jaxpolicy.backend.batching import LARGE_ROW_COUNT
from jaxpolicy.backend.loops import map_leading_axis

T = TypeVar("T")

_MAX_UNBLOCKED_SIZE = 1 << 21  # elements; XLA processes larger inputs one column at a time
_VALUES_PER_CACHE_BLOCK = 1 << 16
_MAX_DISTINCT_VALUES = 32


def choose_block_width(matrix: Array) -> int:
    """Return the column count per block, which is 1 for a large NumPy `matrix` to save memory."""
    is_large_on_host = len(matrix) >= LARGE_ROW_COUNT and not has_jax_array([matrix])
    return 1 if is_large_on_host else max(matrix.shape[1], 1)


def fit_columns(fit_block: Callable[..., T], matrix: Array, weights: Array, flags: np.ndarray) -> T:
    """Return `fit_block(matrix, weights, flags)`, computed on blocks of columns.

    `fit_block` must treat each column separately, with the columns on the leading axis of `flags`
    and of its result, and must depend only on the weighted distribution of a column's values.
    """
    if has_jax_array([matrix]):
        if matrix.size < _MAX_UNBLOCKED_SIZE:
            return fit_block(matrix, weights, flags)
        columns = matrix.T[..., None], flags[:, None]
        fits = map_leading_axis(lambda column: fit_block(column[0], weights, column[1]), columns)
        return jax.tree.map(lambda leaf: leaf[:, 0], fits)
    starts = range(0, len(flags), max(_VALUES_PER_CACHE_BLOCK // len(matrix), 1))
    blocks = (slice(start, start + starts.step) for start in starts)
    parts = (
        fit_block(*_aggregate_duplicates(matrix[:, block], weights), flags[block])
        for block in blocks
    )
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _aggregate_duplicates(columns: Array, weights: Array) -> tuple[Array, Array]:
    """Reduce a single low-cardinality column to its distinct values and their total `weights`.

    Any other `columns` and `weights` are returned unchanged.
    """
    if columns.shape[1] > 1 or len(values := np.unique(columns)) > _MAX_DISTINCT_VALUES:
        return columns, weights
    total_weights = np.bincount(values.searchsorted(columns[:, 0]), weights)
    return values[:, None], total_weights.astype(weights.dtype)
