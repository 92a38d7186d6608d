"""Combinatorial complexity bounds for trees. The proofs are in docs/methods/inference.md."""

import itertools
import math
from typing import Any

from jaxpolicy.core.checks import as_count
from jaxpolicy.trees.features import Features


def vc_bound(depth: int, features: int | Features, actions: int = 2) -> int:
    """Return an upper bound on the VC dimension of the trees of at most `depth` splits per path.

    With more than two actions, it bounds the Natarajan dimension.

    Args:
        depth: The maximum depth of a tree.
        features: The number of features, if all are ordered and have no missing values. The result
            of `rank_features` also accounts for categories, missing values and low cardinality.
        actions: The number of actions.

    Returns:
        The least m for which the trees have fewer than 2^(m + 1) labelings of m + 1 points, by a
        count of the splits.

    Examples:
        >>> vc_bound(depth=1, features=1), vc_bound(depth=2, features=6)
        (3, 25)
    """
    depth, actions = as_count("depth", depth, minimum=0), as_count("actions", actions, minimum=2)

    def count_labelings(point_count: int) -> int:
        split_count, labeling_count = count_splits(features, point_count - 1, point_count), actions
        for _ in range(depth):
            labeling_count = max(split_count, 1) * labeling_count**2
        return labeling_count

    return next(m for m in itertools.count(1) if count_labelings(m + 1) < 2 ** (m + 1))


def hamming_entropy(vc: float, epsilon: float) -> float:
    """Return Haussler's bound on the Hamming entropy of a policy class, Athey and Wager's (51).

    The entropy is the log of the size of the smallest set of policies such that every member of the
    class is within Hamming distance `epsilon` of one of them.

    Args:
        vc: The VC dimension of the class.
        epsilon: The covering radius, as a fraction of the rows.

    Returns:
        The bound vc (log(2 / epsilon) + 1) + log(vc + 1) + 1, with natural logarithms.

    Examples:
        >>> bool(jp.hamming_entropy(3, 0.01) > jp.hamming_entropy(3, 0.1))
        True

    References:
        Athey and Wager (2021), "Policy learning with observational data".
    """
    if not 0 < epsilon < 1 or not vc >= 1:
        raise ValueError(
            f"Expected vc >= 1 and 0 < epsilon < 1, but got vc={vc} and epsilon={epsilon}."
        )
    return vc * (math.log(2 / epsilon) + 1) + math.log(vc + 1) + 1


def regret_scale(second_moment: Any, vc: Any, rows: Any) -> Any:
    """Return sqrt(S VC / n), the rate at which the regret bound decreases.

    Args:
        second_moment: S, the mean square of the scores.
        vc: The VC dimension of the policy class, as from `vc_bound`.
        rows: n, the sample size.

    Returns:
        The scale of the regret, in the outcome's units.

    Examples:
        >>> round(float(jp.regret_scale(4, 25, 10_000)), 3)
        0.1

    References:
        Athey and Wager (2021), "Policy learning with observational data".
    """
    return (second_moment * vc / rows) ** 0.5


def count_splits(features: int | Features, max_cut_count: int, max_category_count: int) -> int:
    """Return the number of binary partitions of the rows that one split on `features` can make.

    An ordered column counts with at most `max_cut_count` thresholds, and a categorical one with at
    most `max_category_count` categories.
    """
    if not isinstance(features, Features):
        return as_count("features", features, minimum=1) * max_cut_count
    total = 0
    for column, category_count in zip(features.columns, features.categories, strict=True):
        if category_count:
            total += 2 ** (min(category_count + column.may_be_missing, max_category_count) - 1) - 1
        else:
            cut_count = min(
                max_cut_count, max((column.small_level_count or max_cut_count + 1) - 1, 0)
            )
            total += 2 * cut_count + 1 if column.may_be_missing else cut_count
    return total
