"""Sums of statistics over subsets of rows, computed as blocked matrix products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, matmul
from jaxpolicy.backend.batching import find_largest_divisor
from jaxpolicy.backend.platforms import get_platform

# A matrix product accumulates sequentially, so longer blocks lose too much float32 precision.
_MAX_BLOCK_ROWS = 1024


def sum_by_node(statistics: Array, masks: Array, member_count: int) -> Array:
    """Sum `statistics` (statistics, rows) over `masks` (nodes, rows), to (statistics, nodes)."""
    if isinstance(statistics, np.ndarray) and isinstance(masks, np.ndarray):
        return statistics.astype(float) @ masks.T
    return sum_over_rows(lambda arrays: arrays, (masks, statistics), member_count).T


def sum_over_rows(
    build_factors: Callable[[Any], tuple[Array, Array]], arrays: Any, member_count: int
) -> Array:
    """Return `a @ b.T` for `a, b = build_factors(arrays)`, one block of rows at a time.

    Every leaf of `arrays` has the rows on its last axis.
    """
    row_count = jax.tree.leaves(arrays)[0].shape[-1]
    block_size = find_largest_divisor(row_count, _MAX_BLOCK_ROWS)

    def build_block_factors(index: Array) -> tuple[Array, Array]:
        def slice_block(array: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, index * block_size, block_size, axis=-1)

        return build_factors(jax.tree.map(slice_block, arrays))

    def multiply_block(index: Array) -> Array:
        first, second = build_block_factors(index)
        dtype = jnp.result_type(first, second)
        return matmul(first.astype(dtype), second.astype(dtype).T)

    first, second = jax.eval_shape(build_block_factors, 0)
    element_count = first.size + second.size + len(first) * len(second)
    batch_size = find_largest_divisor(
        row_count // block_size, get_platform().get_working_set_size(member_count) // element_count
    )

    def add_blocks(total: jax.Array, block_indices: Array) -> tuple[jax.Array, None]:
        if batch_size == 1:
            return total + multiply_block(block_indices[0]), None
        return total + jax.vmap(multiply_block)(block_indices).sum(axis=0), None

    zero = jnp.zeros((len(first), len(second)), jnp.result_type(first, second))
    return jax.lax.scan(
        add_blocks, zero, jnp.arange(row_count // block_size).reshape(-1, batch_size)
    )[0]
