"""The pool of root cuts that are not yet pruned, stored as intervals of cuts."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array
from jaxpolicy.core.pytree import pytree
from jaxpolicy.trees.search.splits import Splits

_SLOTS_PER_ORDERING = 128  # enough for an ordering to reach the sweep threshold


@pytree
class Intervals:
    """The root cuts `first` to `last` of `ordering` for `node`; empty if `first > last`."""

    node: Array
    ordering: Array
    first: Array
    last: jax.Array
    # Lower bounds, at every cut of the interval, on each child's regret and on their sum:
    left_bound: Array
    right_bound: Array
    joint_bound: Array

    @property
    def width(self) -> Array:
        return self.last - self.first + 1

    @property
    def bound(self) -> Array:
        """A lower bound on the children's total regret; infinite for an empty interval."""
        return jnp.where(
            self.width > 0,
            jnp.maximum(self.left_bound + self.right_bound, self.joint_bound),
            jnp.inf,
        )

    def with_empty(self, mask: Array) -> "Intervals":
        """Return a copy in which the intervals selected by `mask` are empty."""
        return dataclasses.replace(self, last=jnp.where(mask, -1, self.last))

    def insert(self, new: "Intervals", is_open: Array) -> "Intervals":
        """Return a copy with the `new` intervals in slots where `is_open` is false."""
        free_slots = jax.lax.top_k((~is_open).astype(jnp.float32), len(new.node))[1]
        return jax.tree.map(
            lambda old, new: old.at[free_slots].set(new, unique_indices=True), self, new
        )


def create_pool(splits: Splits, node_count: int, probe_count: int, dtype: jnp.dtype) -> Intervals:
    """Return one interval per node and ordering, in a pool with capacity for all subdivisions."""
    ordering_count = len(splits.orderings.cut_count)
    if len(splits.sort_order):
        extra_slots = 8 * probe_count + (
            _SLOTS_PER_ORDERING * ordering_count if node_count == 1 else 0
        )
        capacity = (
            node_count * ordering_count + extra_slots + count_reserved_slots(splits, probe_count)
        )
    else:
        capacity = node_count * max(ordering_count, len(splits.tabulated_cuts)) + 3 * probe_count
    ordering, node = jnp.divmod(jnp.arange(capacity, dtype=jnp.int32), node_count)
    last = splits.orderings.cut_count.at[ordering].get(mode="fill", fill_value=0) - 1
    zero = jnp.zeros(capacity, dtype)
    return Intervals(
        node, jnp.minimum(ordering, ordering_count - 1), jnp.zeros_like(last), last, *[zero] * 3
    )


def count_reserved_slots(splits: Splits, probe_count: int) -> int:
    """Return the maximum growth of the pool while the narrowest intervals are probed first.

    A step adds at most `3 * probe_count` intervals, each at most half as wide as its parent.
    Intervals whose width is in one power-of-two range are added only while fewer than `probe_count`
    intervals of that range or narrower are open.
    """
    return 3 * probe_count * (splits.row_count.bit_length() + 1) if len(splits.sort_order) else 0


def minimize_over_intervals(values: Array, intervals: Intervals, is_selected: Array) -> Array:
    """Return the minimum of `values` over each selected interval (disjoint and nonempty)."""
    slots, cuts = jnp.arange(len(is_selected)), jnp.arange(len(values))
    starts = jnp.where(is_selected, intervals.first, len(values))
    slot_by_start = jnp.full(len(values), -1).at[starts].set(slots, mode="drop")
    interval_index = slot_by_start[jax.lax.cummax(jnp.where(slot_by_start >= 0, cuts, 0))]
    inside = (interval_index >= 0) & (cuts <= intervals.last[interval_index])
    return jax.ops.segment_min(jnp.where(inside, values, jnp.inf), interval_index, len(is_selected))
