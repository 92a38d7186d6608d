"""The sweep kernel: the best child splits for *every* root cut, in O(n log n) per child column.

Rows are inserted in the order of the root's ordering. For two actions, the best split of the
inserted rows is the maximum or minimum prefix sum of their reward difference in the child column's
order, which a segment tree maintains. A segment tree node changes only when one of its rows is
inserted, so each level has n states in total, and each state combines two states of the level
below. The rows that are not yet inserted form the right side.

The sweep ignores bans on scanned child splits, and applies minimum counts to the parent instead of
to each child. Its regrets are therefore exact without those constraints, and lower bounds with
them.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.batching import find_largest_divisor
from jaxpolicy.backend.devices import shard_leading_axis
from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.trees.search.objective import Objective, take_maximum
from jaxpolicy.trees.search.scan import compute_sorted_flags
from jaxpolicy.trees.search.splits import Splits

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def sweep_ordering(
    splits: Splits, objective: Objective, ordering: Array, mesh: Mesh | None = None
) -> Array:
    """Return the minimum total regret of two depth-1 children at each cut of `ordering`."""
    children = (
        (splits.sort_order, *compute_sorted_flags(splits)),
        splits.tabulated_cuts if len(splits.tabulated_cuts) else None,
    )
    gains = shard_leading_axis(mesh, _compute_child_gains, children, splits, objective, ordering)
    gain = gains.max(axis=0)
    regret = objective.compute_max_gains().sum() - gain.sum(axis=0)
    cuts = splits.compute_ranks(ordering)[_get_insertion_order(splits, ordering)]
    slot = jnp.arange(splits.row_count, dtype="int32")
    return regret[jnp.zeros_like(slot).at[cuts].max(slot)]


def _get_insertion_order(splits: Splits, ordering: Array) -> Array:
    """Return the row indices, sorted by their rank in the scanned `ordering`."""
    column = splits.orderings.column[ordering]
    missing_first_count = jnp.sum(splits.codes[column] == splits.orderings.first_code[ordering])
    return jnp.roll(splits.sort_order[column], missing_first_count)


def _compute_child_gains(
    children: tuple, splits: Splits, objective: Objective, ordering: Array
) -> Array:
    """Return each side's maximum gain after each insertion, of shape (1, 2, rows).

    `children` holds the scanned columns and the tabulated cuts that a child may split on.
    """
    (scanned, tabulated), row_count = children, splits.row_count
    insertion_order = _get_insertion_order(splits, ordering)
    statistics = objective.compute_statistics()
    sides = _sum_both_sides(statistics[:, insertion_order])
    gains = jnp.vstack(
        [jnp.zeros((1, 2, row_count), sides.dtype), sides[: objective.action_count - 1]]
    )
    no_split = jnp.full((2, row_count), -jnp.inf, sides.dtype)
    batch_size = get_platform().get_working_set_size(objective.member_count) // (16 * row_count)

    def evaluate_scanned_column(child: tuple[Array, ...]) -> Array:
        order, ends_tie, observed = child
        allowed = ends_tie & _find_feasible_cuts(objective, order, observed)
        position = jnp.empty_like(order).at[order].set(jnp.arange(row_count, dtype=order.dtype))
        position = position[insertion_order]
        right_counts = _count_right_insertions(position)

        def evaluate_action_pair(pair: Array) -> Array:
            difference = (objective.rewards[pair[0]] - objective.rewards[pair[1]])[order]
            max_prefix, min_prefix = _compute_prefix_extrema(
                jnp.where(observed, difference, 0), allowed, right_counts
            )
            if splits.has_missing:  # missing rows take the better of the two actions
                missing = _sum_both_sides(jnp.where(observed, 0, difference)[position])
                max_prefix = max_prefix + take_maximum(missing, 0)
                min_prefix = min_prefix - take_maximum(-missing, 0)
            return take_maximum(gains[pair[1]] + max_prefix, gains[pair[0]] - min_prefix)

        pairs = np.array(list(itertools.combinations(range(objective.action_count), 2)))
        return _maximize_in_batches(
            evaluate_action_pair, pairs, no_split, batch_size // len(splits.sort_order)
        )

    def evaluate_tabulated_cut(split: Array) -> Array:
        left = _sum_both_sides(
            jnp.where(splits.compute_left_masks(split), statistics, 0)[:, insertion_order]
        )
        return objective.compute_split_gain(left, sides - left, 0)

    gain = _maximize_in_batches(evaluate_scanned_column, scanned, no_split, batch_size)
    if tabulated is not None:
        gain = _maximize_in_batches(evaluate_tabulated_cut, tabulated, gain, batch_size)
    return take_maximum(objective.compute_leaf_gain(sides, 0), gain - objective.split_cost)[None]


def _maximize_in_batches(
    function: Callable[[Any], Array], inputs: Any, best: Array, max_batch_size: int
) -> Array:
    """Return the elementwise maximum of `best` and of `function` over the entries of `inputs`."""
    length = len(jax.tree.leaves(inputs)[0])
    batch_size = find_largest_divisor(length, max_batch_size)
    batches = jax.tree.map(lambda leaf: leaf.reshape(-1, batch_size, *leaf.shape[1:]), inputs)

    def update_maximum(best: Array, batch: Any) -> tuple[Array, None]:
        return take_maximum(best, jax.vmap(function)(batch).max(axis=0)), None

    return jax.lax.scan(update_maximum, best, batches)[0]


def _sum_both_sides(values: Array) -> Array:
    """Return the inclusive prefix and exclusive suffix sums of `values`, as (..., 2, rows)."""
    inserted = jnp.cumsum(values, axis=-1)
    return jnp.stack([inserted, inserted[..., -1:] - inserted], axis=-2)


def _find_feasible_cuts(objective: Objective, order: Array, observed: Array) -> Array:
    """Flag the cuts whose sides both meet the minimum counts, with missing rows on both sides."""
    count_indicators = objective.count_indicators[:, order].astype(jnp.int32)
    sides = (
        _sum_both_sides(count_indicators * observed)
        + (count_indicators * ~observed).sum(axis=1)[:, None, None]
    )
    return jnp.broadcast_to(objective.meets_min_counts(sides, 0), (2, len(order))).all(axis=0)


def _count_right_insertions(position: Array) -> Array:
    """Count each segment tree node's insertions so far into its right child, as (levels, rows).

    Level 0 has nodes of two positions. Each node's slots list its rows in insertion order, so a
    stable partition by one bit of `position` maps each level to the one below.
    """
    slot = jnp.arange(len(position), dtype=jnp.int32)

    def partition_level(position: Array, half_width: Array) -> tuple[Array, Array]:
        start = slot & -(2 * half_width)
        goes_right = position & half_width > 0
        right_count = jnp.cumsum(goes_right, dtype=jnp.int32) - (start >> 1)
        target = jnp.where(goes_right, start + half_width + right_count - 1, slot - right_count)
        moved = jnp.empty_like(position).at[target].set(position, unique_indices=True, **_UNCHECKED)
        return moved, right_count

    return jax.lax.scan(partition_level, position, _get_half_widths(len(position)), reverse=True)[1]


def _compute_prefix_extrema(
    values: Array, allowed: Array, right_counts: Array
) -> tuple[Array, Array]:
    """Return the maximum and minimum `allowed` prefix sums of `values`, each of shape (2, rows).

    The axes are the side of the root cut and the number of rows inserted.
    """
    row_count = len(values)
    slot = jnp.arange(row_count, dtype=jnp.int32)
    side = jnp.arange(2, dtype=jnp.int32)[:, None]

    def merge_level(state: tuple, level: tuple) -> tuple[tuple, None]:
        half_width, right_count = level
        start = slot & -(2 * half_width)

        def get_child_state(first_slot: Array, inserted_count: Array) -> list[Array]:
            # A node's initial state equals its final state with the two sides swapped.
            last_slot = jnp.minimum(first_slot + half_width, row_count) - 1
            swapped = jnp.where(first_slot < row_count, 1 - side, 1) * row_count + last_slot
            index = jnp.where(
                inserted_count > 0, side * row_count + first_slot + inserted_count - 1, swapped
            )
            return [array.ravel().at[index].get(**_UNCHECKED) for array in state]

        left_sum, left_high, left_low = get_child_state(start, slot - start + 1 - right_count)
        right_sum, right_high, right_low = get_child_state(start + half_width, right_count)
        high = take_maximum(left_high, left_sum + right_high)
        low = -take_maximum(-left_low, -(left_sum + right_low))
        return (left_sum + right_sum, high, low), None

    sums = jnp.stack([values, jnp.zeros_like(values)])
    leaves = sums, jnp.where(allowed, sums, -jnp.inf), jnp.where(allowed, sums, jnp.inf)
    (_, max_prefix, min_prefix), _ = jax.lax.scan(
        merge_level, leaves, (_get_half_widths(row_count), right_counts)
    )
    return max_prefix, min_prefix


def _get_half_widths(row_count: int) -> Array:
    """Return half the node width at each segment tree level: 1, 2, 4 and so on."""
    return 1 << jnp.arange((row_count - 1).bit_length(), dtype=np.int32)
