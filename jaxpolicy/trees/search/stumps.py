"""Exact solvers for depth 0 (leaves) and depth 1 (stumps), under all leaf constraints."""

import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.blocked_sums import sum_by_node
from jaxpolicy.core.pytree import select_tree
from jaxpolicy.trees.search.nodes import Nodes, Subtrees
from jaxpolicy.trees.search.objective import Objective, SplitObjective
from jaxpolicy.trees.search.scan import SortedRows, scan_columns
from jaxpolicy.trees.search.splits import NO_SPLIT, Splits
from jaxpolicy.trees.search.table import build_table


def find_best_splits(
    splits: Splits,
    objective: SplitObjective,
    sorted_rows: SortedRows | None,
    masks: Array,
    table: Array,
    leaf_size_slack: Array,
) -> tuple[Array, Array]:
    """Return each node's maximum gain from one split, and that split, given its depth-1 `table`."""
    left, total = table[..., :-1], table[..., -1]
    no_split = jnp.full((len(masks), 2), NO_SPLIT, "int32")
    best: tuple[Array, Array] = jnp.full(len(masks), -jnp.inf, total.dtype), no_split
    if len(splits.tabulated_cuts):
        gains = objective.compute_split_gain(
            left, total[..., None] - left, leaf_size_slack[:, None]
        )
        best = gains.max(axis=1), splits.tabulated_cuts[gains.argmax(axis=1)]
    if sorted_rows is not None:
        scanned = scan_columns(splits, objective, sorted_rows, masks, total, leaf_size_slack)
        best = select_tree(scanned[0] > best[0], scanned, best)
    return best


def solve_leaves(objective: Objective, nodes: Nodes, depth: int) -> Subtrees:
    """Return the best single leaf for each of `nodes`, stored as a heap of `depth`."""
    sums = sum_by_node(
        _stack_statistics_and_max_gains(objective), nodes.masks, objective.member_count
    )
    return Subtrees.from_leaf_regret(
        sums[-1] - objective.compute_leaf_gain(sums[:-1], nodes.leaf_size_slack), depth
    )


def solve_stumps(
    splits: Splits, objective: Objective, sorted_rows: SortedRows | None, nodes: Nodes
) -> Subtrees:
    """Return the optimal subtree with at most one split for each of `nodes`."""
    table = build_table(
        splits, _stack_statistics_and_max_gains(objective), nodes.masks, 1, objective.member_count
    )
    table, max_gain = table[:-1], table[-1, :, -1]
    gain, split = find_best_splits(
        splits, objective, sorted_rows, nodes.masks, table, nodes.leaf_size_slack
    )
    regret = max_gain - gain + objective.split_cost
    leaf = Subtrees.from_leaf_regret(
        max_gain - objective.compute_leaf_gain(table[..., -1], nodes.leaf_size_slack), depth=1
    )
    return select_tree(regret < leaf.regret, Subtrees(split[:, None], regret, regret), leaf)


def _stack_statistics_and_max_gains(objective: Objective) -> Array:
    return jnp.vstack([objective.compute_statistics(), objective.compute_max_gains()])
