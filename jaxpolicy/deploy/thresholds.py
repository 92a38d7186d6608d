"""Rounding of split thresholds to short values that partition the training rows identically."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxpolicy.core.decimals import find_shortest_decimal
from jaxpolicy.data.columns import Kind
from jaxpolicy.data.variables import Variable
from jaxpolicy.trees.heaps import is_descendant
from jaxpolicy.trees.tree import LEAF, Tree
from jaxpolicy.trees.values import Values

_TIME_UNITS_IN_MICROSECONDS = [
    86_400_000_000,
    3_600_000_000,
    60_000_000,
    *(10**k for k in range(6, -1, -1)),
]


def shorten_thresholds(tree: Tree, x: np.ndarray, features: Sequence[Variable]) -> Tree:
    """Return `tree` with each threshold replaced by the shortest equivalent value, on the host.

    A threshold stays between the two adjacent values among the rows of `x` that reach its node, so
    every row of `x` keeps its leaf. `features` describes the columns of `x`.
    """
    tree = jax.device_get(tree)
    thresholds, nodes = tree.threshold.copy(), np.asarray(tree.leaf(x))
    for node in np.flatnonzero((tree.feature != LEAF) & np.isfinite(thresholds)):
        feature, low = int(tree.feature[node]), float(thresholds[node])
        if (kind := features[feature].kind).has_labels:
            continue
        values = x[
            np.asarray(is_descendant(np.arange(len(thresholds)), np.array(node)))[nodes], feature
        ]
        high = float(values[values > low].min(initial=np.inf))
        is_time = kind in (Kind.INSTANT, Kind.DURATION)
        thresholds[node] = (_find_coarsest_time if is_time else find_shortest_decimal)(low, high)
    return dataclasses.replace(tree, split_values=Values.from_array(thresholds))


def _find_coarsest_time(low: float, high: float) -> float:
    """Return a time in [`low`, `high`) seconds: a whole day if possible, else an hour, etc."""
    microseconds = round(low * 1e6)
    candidates = (-(-microseconds // unit) * unit / 1e6 for unit in _TIME_UNITS_IN_MICROSECONDS)
    return next((time for time in candidates if low <= time < high), low)
