"""The cost model, which selects kernels and batch sizes, counts work and estimates run times.

The unit of work is one row visited for one node, one column and one statistic.
"""

import math

from jaxpolicy.backend.platforms import CPU, get_platform
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.splits import Splits

_PRODUCTS_PER_VISIT = 50
_MAX_TABLE_CELLS = 1 << 23
# `root_cuts` is scaled by at least this many orderings, because the best ordering needs the same
# number of probes however few others there are.
_MIN_ORDERING_COUNT = 8


def should_use_table(splits: Splits, objective: Objective, depth: int) -> bool:
    """Return whether the table kernel applies at `depth`, within its memory and work limits.

    The work is limited because the kernel evaluates every tree in one uninterruptible step.
    """
    if len(splits.sort_order) or depth not in (2, 3):
        return False
    cell_count = objective.statistic_count * (len(splits.tabulated_cuts) + 1) ** depth
    return (
        cell_count <= _MAX_TABLE_CELLS
        and _estimate_table_work(splits, objective, depth) <= CPU.search_speed
    )


def _estimate_table_work(splits: Splits, objective: Objective, depth: int) -> float:
    range_count, entry_count = len(splits.ranges), len(splits.tabulated_cuts) + 1
    products = range_count**depth / (depth - 1) / _PRODUCTS_PER_VISIT
    return objective.statistic_count * (
        splits.row_count * (range_count + products) + 2**depth * entry_count**depth
    )


def estimate_probe_count(splits: Splits) -> float:
    """Estimate the root cuts probed per node: sqrt(rows) per scanned ordering, plus the table."""
    return splits.scanned_ordering_count * math.sqrt(splits.row_count) + len(splits.tabulated_cuts)


def estimate_node_work(splits: Splits, objective: Objective, depth: int) -> float:
    """Return the work to solve one node at `depth`: exact for a kernel, otherwise an estimate."""
    if depth <= 1:
        visits = len(splits.sort_order) + 2 * len(splits.ranges) / _PRODUCTS_PER_VISIT
        return splits.row_count * (1 + objective.statistic_count * visits)
    if should_use_table(splits, objective, depth):
        return _estimate_table_work(splits, objective, depth)
    return 2 * estimate_probe_count(splits) * estimate_node_work(splits, objective, depth - 1)


def estimate_root_work(splits: Splits, objective: Objective, root_cuts: int) -> float:
    """Return the depth-2 work of `root_cuts` probes per scanned ordering and of tabulated cuts."""
    ordering_count = max(splits.scanned_ordering_count, _MIN_ORDERING_COUNT)
    probe_count = root_cuts * ordering_count + len(splits.tabulated_cuts)
    return 2 * probe_count * estimate_node_work(splits, objective, depth=1)


def estimate_sweep_work(splits: Splits, objective: Objective) -> float:
    """Return the work of sweeping one root ordering against all child columns."""
    pair_count = math.comb(objective.action_count, 2)
    scanned_work = len(splits.sort_order) * math.log2(splits.row_count) * (10 + 20 * pair_count)
    tabulated_work = 20 * objective.action_count * len(splits.tabulated_cuts)
    return splits.row_count * (scanned_work + tabulated_work)


def choose_probe_count(splits: Splits, objective: Objective, node_count: int, depth: int) -> int:
    """Return the number of root cuts to probe per step, a power of two.

    It is just large enough to amortize a step's overhead, since each step's results prune the next.
    """
    child_work = estimate_node_work(splits, objective, depth - 1)
    step_work = get_platform().step_work[depth > 2] / objective.member_count
    target_count = min(step_work / (2 * child_work), node_count * estimate_probe_count(splits) / 8)
    # The scan packs 32 nodes into a word, a table can be large, and a batch of recursive searches
    # balances their load.
    min_count = 16 if depth == 2 else 1 if should_use_table(splits, objective, depth - 1) else 8
    return 1 << round(math.log2(min(max(target_count, min_count), get_platform().max_probe_count)))
