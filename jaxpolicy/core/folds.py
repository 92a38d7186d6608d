"""Random fold assignment that keeps all rows of a cluster in the same fold."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Key, xp
from jaxpolicy.backend.batching import map_rows
from jaxpolicy.backend.host import to_host
from jaxpolicy.core.moments import split_cluster_dimensions, sum_by_cluster


def get_active_units(weights: Array, clusters: Array | None) -> Array:
    """Return whether each unit (a cluster, or a row if `clusters` is None) has positive weight."""
    return sum_by_cluster(weights, clusters) > 0


def get_unit_indices(weights: Array, clusters: Array | None) -> Array:
    """Return the index of each row's unit (cluster or row) among the units of positive weight."""
    unit_indices = xp.cumsum(get_active_units(weights, clusters), dtype=np.int32) - 1
    codes = split_cluster_dimensions(clusters)[0]
    return xp.maximum(unit_indices if codes is None else xp.take(unit_indices, codes), 0)


def assign_folds(key: Key, weights: Array, clusters: Array | None, fold_count: int) -> Array:
    """Return each row's fold index in [0, fold_count).

    Each block of `fold_count` consecutive clusters is assigned round-robin from a random offset.
    Fold sizes therefore differ by at most one cluster, and zero-weight rows do not affect the
    assignment of the others.
    """
    block_indices, indices_in_block = xp.divmod(
        get_unit_indices(*to_host((weights, clusters))), fold_count
    )
    offsets = map_rows(
        _draw_fold_offset, key, np.arange(len(block_indices) // fold_count + 1, dtype=np.int32)
    )
    return (xp.take(offsets % fold_count, block_indices) + indices_in_block) % fold_count


def _draw_fold_offset(key: Key, block_index: Array) -> Array:
    return (jax.random.bits(jax.random.fold_in(key, block_index), dtype="uint32") >> 1).astype(
        jnp.int32
    )
