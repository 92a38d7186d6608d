"""Conversion of a `SearchResult` to a `Tree`: prune redundant splits, and compute thresholds."""

import dataclasses

import numpy as np

from jaxpolicy.backend.arrays import Array, promote_to_common_backend, sum_by_code, xp
from jaxpolicy.backend.host import to_host
from jaxpolicy.backend.loops import arange_like, iterate_function, map_leading_axis
from jaxpolicy.core.pytree import index_tree, select_tree
from jaxpolicy.core.status import Status, flag_status, get_first_failure
from jaxpolicy.trees.features import Features, is_category
from jaxpolicy.trees.heaps import is_descendant
from jaxpolicy.trees.search.candidates import evaluate_partition, find_leaves
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.splits import Splits
from jaxpolicy.trees.search.strategy import SearchResult
from jaxpolicy.trees.tree import LEAF, Tree
from jaxpolicy.trees.values import Values

_CERTIFICATE_EPSILONS = 4  # the largest certified gap, in machine epsilons of scaled regret


def assemble_tree(
    features: Features,
    splits: Splits,
    objective: Objective,
    result: SearchResult,
    weights: Array,
    regret_unit: Array,
    status: Array,
) -> tuple[Tree, Array]:
    """Return the `Tree` for `result`, with `value` still zero, and the action of each row.

    `regret_unit` is the mean reward per unit of regret.
    """
    inputs = to_host((features, splits, objective, result, weights, regret_unit, status))
    features, splits, objective, result, weights, regret_unit, status = promote_to_common_backend(
        inputs
    )
    leaf = find_leaves(splits, result.splits)
    candidate = evaluate_partition(objective, result.splits, leaf, result.actions)
    leaf, column = leaf[: len(features)], splits.orderings.column[candidate.splits[:, 0]]
    tree = build_tree_from_leaves(
        features,
        splits.codes,
        column,
        splits.feature[column],
        leaf,
        candidate.actions,
        weights,
        regret_unit.dtype,
    )
    search_status = flag_status(xp.isinf(result.regret), Status.NO_TREE_FOUND)
    status = get_first_failure(
        status, flag_status(xp.isinf(result.bound), Status.INFEASIBLE), search_status
    )
    gap = xp.where(status == 0, result.regret, np.nan) - result.bound
    certified = gap <= _CERTIFICATE_EPSILONS * np.finfo(regret_unit.dtype).eps
    gap = xp.where(certified, 0, gap * regret_unit)
    tree = dataclasses.replace(tree, gap=gap, certified=certified, status=status)
    return tree, candidate.actions[leaf]


def build_tree_from_leaves(
    features: Features,
    ranks: Array,
    node_column: Array,
    node_feature: Array,
    leaf: Array,
    actions: Array,
    weights: Array,
    dtype: np.dtype,
) -> Tree:
    """Return the `Tree` that sends each row to its `leaf`, with `value` and `gap` set to zero.

    Internal node v of the full heap splits on `node_feature[v]`, whose order is given by
    `ranks[node_column[v]]`.
    """
    inputs = to_host((features.values, ranks, node_column, node_feature, leaf, actions, weights))
    values, ranks, node_column, node_feature, leaf, actions, weights = promote_to_common_backend(
        inputs
    )
    internal_count = len(node_feature)
    leaves = arange_like(2 * internal_count + 1, like=leaf, start=internal_count)
    # Append a dummy node, so that the arrays are nonempty at depth 0.
    node_column, node_feature = (
        xp.append(part, np.int32(0)) for part in (node_column, node_feature)
    )

    def extract_split(node: Array) -> tuple:
        column, feature = node_column[node], node_feature[node]
        left_weights, right_weights = (
            weights * is_descendant(leaves, 2 * node + side)[leaf] for side in (1, 2)
        )
        x, codes = index_tree(values, (slice(None), feature)), ranks[column, : len(leaf)]
        missing_left, category_left = _assign_sides(
            x, left_weights, right_weights, max(features.categories)
        )
        threshold = _compute_threshold(x, codes, left_weights > 0, right_weights > 0)
        rule = feature, threshold, missing_left, category_left
        return xp.stack([left_weights.sum(), right_weights.sum()]), *rule

    child_weights, *rules = map_leading_axis(
        extract_split, arange_like(max(internal_count, 1), like=leaf)
    )
    weight_fraction = xp.hstack(
        [1, child_weights.ravel()[: 2 * internal_count] / weights.sum()]
    ).astype(dtype)
    original_node, replacement = _prune_splits(actions, weight_fraction > 0)
    is_split = (original_node >= 0) & (replacement < internal_count)
    is_leaf = (original_node >= 0) & (replacement >= internal_count)
    feature, threshold, missing_left, category_left = index_tree(
        rules, xp.where(is_split, replacement, 0)
    )
    return Tree(
        feature=xp.where(is_split, feature, LEAF),
        action=xp.where(is_leaf, actions[xp.maximum(replacement - internal_count, 0)], -1),
        split_values=threshold,
        missing_left=is_split & missing_left,
        category_left=is_split[:, None] & category_left,
        share=xp.where(original_node >= 0, weight_fraction[original_node], 0),
        value=xp.zeros((), dtype),
        gap=xp.zeros((), dtype),
        certified=xp.zeros((), bool),
        status=features.status,
        categories=features.categories,
    )


def _assign_sides(
    x: Values, left_weights: Array, right_weights: Array, category_count: int
) -> tuple[Array, Array]:
    """Return whether missing values, and each category, go left, given the rows' side weights.

    A category that is absent from the node follows the missing values. If those are absent too,
    they go to the side with more weight.
    """

    def choose_side(left_total: Array, right_total: Array, default: Array) -> Array:
        return xp.where(left_total + right_total > 0, left_total > 0, default)

    missing = xp.isnan(x.rounded)
    missing_left = choose_side(
        (left_weights * missing).sum(),
        (right_weights * missing).sum(),
        left_weights.sum() >= right_weights.sum(),
    )
    if not category_count:
        return missing_left, np.zeros(0, bool)
    is_listed = is_category(x.rounded, category_count)
    codes = xp.where(is_listed, x.rounded, category_count).astype(np.int32)
    left_total, right_total = (
        sum_by_code(codes, weights, category_count + 1)[:-1]
        for weights in (left_weights, right_weights)
    )
    return missing_left, choose_side(left_total, right_total, missing_left)


def _compute_threshold(x: Values, codes: Array, on_left: Array, on_right: Array) -> Values:
    """Return the maximum of `x` on the left, or infinity or NaN for a split on missingness only."""
    observed = ~xp.isnan(x.rounded)
    threshold = index_tree(x, xp.argmax(xp.where(on_left & observed, codes, -1)))
    for on_side, limit in (on_right, np.inf), (on_left, np.nan):
        constant = Values.from_array(np.array(limit, np.float32 if x.words is None else np.float64))
        threshold = select_tree(xp.any(on_side & observed), threshold, constant)
    return threshold


def _prune_splits(actions: Array, has_rows: Array) -> tuple[Array, Array]:
    """Remove splits that have an empty side, and merge sibling leaves that have the same action.

    For each node of the new heap, return the old node that held its rows (-1 below a leaf), and the
    old split or leaf that replaces it.
    """
    internal_count = len(actions) - 1
    node = arange_like(2 * internal_count + 1, like=actions)
    action = xp.append(-1 - node[:internal_count], actions)  # unique negative labels for splits

    def hoist_children(replacement: Array) -> Array:
        left, right = replacement[1::2], replacement[2::2]
        is_redundant = ~has_rows[2::2] | (action[left] == action[right])
        hoisted = xp.where(
            has_rows[1::2], xp.where(is_redundant, left, node[:internal_count]), right
        )
        return xp.append(hoisted, node[internal_count:])

    replacement = iterate_function(hoist_children, node, internal_count.bit_length())

    def map_next_level(original_node: Array) -> Array:
        parent = original_node[(node - 1) // 2]
        is_child = (parent >= 0) & (replacement[parent] < internal_count)
        return xp.where(node > 0, xp.where(is_child, 2 * replacement[parent] + 2 - node % 2, -1), 0)

    original_node = iterate_function(
        map_next_level, -xp.minimum(node, 1), internal_count.bit_length()
    )
    return original_node, replacement[original_node]
