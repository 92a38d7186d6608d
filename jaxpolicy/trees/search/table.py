"""The table kernel: optimal trees over the tabulated cuts, computed from a table of sums.

The table has one axis per level of the tree. Along an axis, entry t sums the rows to the left of
cut t, and the last entry sums all rows. A right child's table is its parent's minus its sibling's.
The axes are interchangeable, since a cell sums the rows that are to the left of all its cuts.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, matmul
from jaxpolicy.backend.blocked_sums import sum_by_node, sum_over_rows
from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.core.pytree import index_tree
from jaxpolicy.trees.search.nodes import Nodes, Subtrees, join_subtrees
from jaxpolicy.trees.search.objective import Objective, take_maximum
from jaxpolicy.trees.search.splits import NO_SPLIT, Splits


def solve_table(splits: Splits, objective: Objective, nodes: Nodes, depth: int) -> Subtrees:
    """Return the optimal subtrees of `depth` 2 or 3 for `nodes`. All cuts must be tabulated."""
    table = build_table(
        splits, objective.compute_statistics(), nodes.masks, depth, objective.member_count
    )
    gain, heap = _find_best_tree(objective, splits.tabulated_cuts, table, nodes.leaf_size_slack)
    regret = (
        sum_by_node(objective.compute_max_gains()[None], nodes.masks, objective.member_count)[0]
        - gain
    )
    return Subtrees(heap, regret, regret)


def build_table(
    splits: Splits, statistics: Array, masks: Array, depth: int, member_count: int
) -> Array:
    """Return the sums of `statistics` for each node in `masks`, for `depth` up to 3.

    The result has `depth - 1` axes of cuts, followed by the axes (statistics, nodes, cuts).
    """
    column, lowest, highest = splits.ranges.T
    range_count = len(column)
    first, second = np.triu_indices(range_count if depth == 3 else 0)

    def build_factors(arrays: tuple[Array, ...]) -> tuple[Array, Array]:
        codes, statistics, masks = arrays
        row_count, codes = codes.shape[1], codes[column]
        in_range = ((lowest[:, None] <= codes) & (codes <= highest[:, None])).astype(
            statistics.dtype
        )
        if depth == 1:
            return masks, (statistics[:, None] * in_range).reshape(-1, row_count)
        weighted = jnp.where(masks, statistics[:, None], 0)[:, :, None] * in_range
        # The table is symmetric in its first two axes, so compute only the upper triangle.
        return in_range[first] * in_range[second] if depth == 3 else in_range, weighted.reshape(
            -1, row_count
        )

    sums = sum_over_rows(build_factors, (splits.codes, statistics, masks), member_count)
    if depth == 1:
        sums = sums.reshape(len(masks), len(statistics), range_count).swapaxes(0, 1)
    if depth == 3:
        pair_index = np.empty((range_count, range_count), np.int32)
        pair_index[first, second] = pair_index[second, first] = np.arange(len(first))
        sums = sums[pair_index]
    table = sums.reshape(*[range_count] * (depth - 1), len(statistics), len(masks), range_count)
    if splits.unions is not None:
        unions = splits.unions.astype(table.dtype)
        table = matmul(table, unions.T)
        for _ in range(depth - 1):
            table = jnp.tensordot(unions, table, (1, depth - 2), precision="highest")
    return table


def _find_best_tree(
    objective: Objective, cuts: Array, table: Array, leaf_size_slack: Array
) -> tuple[Array, Array]:
    """Return each node's maximum gain and heap of splits, given its `table`.

    Child splits are located only for the best root, because argmax is slower than max.
    """
    depth, node_count = table.ndim - 2, table.shape[-2]
    gains = _compute_root_gains(objective, table, leaf_size_slack)[:, :-1]
    root, gain = gains.argmax(axis=1), gains.max(axis=1)
    heap = cuts[root, None]
    if depth > 1:
        left = jnp.take_along_axis(table, root.reshape(*[1] * depth, node_count, 1), axis=0)[0]
        child_tables = jnp.concatenate([left, table[-1] - left], axis=-2)
        _, subtrees = _find_best_tree(objective, cuts, child_tables, jnp.tile(leaf_size_slack, 2))
        heap = join_subtrees(cuts[root], subtrees[:node_count], subtrees[node_count:])
    leaf_gain = objective.compute_leaf_gain(table[(-1,) * (depth - 1)][..., -1], leaf_size_slack)
    return take_maximum(gain, leaf_gain), jnp.where(
        (gain > leaf_gain)[:, None, None], heap, NO_SPLIT
    )


def _compute_root_gains(objective: Objective, table: Array, leaf_size_slack: Array) -> Array:
    """Return the maximum gain with each cut as the root split, of shape (nodes, cuts)."""
    depth = table.ndim - 2
    leaf_size_slack = leaf_size_slack[:, None]
    if depth == 1:
        return (
            objective.compute_split_gain(table, table[..., -1:] - table, leaf_size_slack)
            - objective.split_cost
        )

    # The last level dominates the run time. Looping over its cuts keeps the data in cache.
    slices = _with_margins(table, depth)
    parents = _compute_region_sums(*index_tree(slices, -1))

    def evaluate_cut(best: list[Array], left_of_cut: list[Array]) -> tuple[list, None]:
        sides = zip(best, _compute_region_sums(*left_of_cut), parents, strict=True)
        return [
            take_maximum(gain, objective.compute_split_gain(a, b - a, leaf_size_slack))
            for gain, a, b in sides
        ], None

    # The last entry is not a cut, but a split with an empty side never beats the leaf.
    gains: list[Array] = [jnp.full(parent.shape[1:], -jnp.inf, table.dtype) for parent in parents]
    gains, _ = jax.lax.scan(
        evaluate_cut,
        gains,
        slices,
        unroll=get_platform().get_batch_size(get_platform().unroll_factor),
    )
    gains = _combine_siblings(objective, gains, parents, leaf_size_slack)
    if depth == 3:
        children = _compute_region_sums(table[-1, -1], table[-1, -1, ..., -1:])
        gains = _combine_siblings(
            objective, [gain.max(axis=0) for gain in gains], children, leaf_size_slack
        )
    return gains[0] - objective.split_cost


def _combine_siblings(
    objective: Objective, split_gains: list[Array], regions: list[Array], leaf_size_slack: Array
) -> list[Array]:
    """Take the better of split and leaf in each of `regions`, and sum the gains of siblings."""
    gains = [
        take_maximum(
            gain - objective.split_cost, objective.compute_leaf_gain(region, leaf_size_slack)
        )
        for gain, region in zip(split_gains, regions, strict=True)
    ]
    return [left + right for left, right in zip(gains[::2], gains[1::2], strict=True)]


def _with_margins(table: Array, depth: int) -> list[Array]:
    """Return `table` and its marginal totals, since XLA vectorizes no loop that extracts them."""
    parts = [table, table[..., -1:]]
    return parts if depth == 2 else [*parts, *(part[:, -1:] for part in parts)]


def _compute_region_sums(left: Array, total: Array, *margins: Array) -> list[Array]:
    """Return the sums on both sides of the root or, given `margins`, of the level below it."""
    sides = [left, total - left]
    if not margins:
        return sides
    pairs = zip(sides, _compute_region_sums(*margins), strict=True)
    return [part.swapaxes(0, 1) for side, margin in pairs for part in (side, margin - side)]
