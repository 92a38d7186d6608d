"""Selection between the exact search and the look-ahead heuristic."""

import numpy as np

from jaxpolicy.backend.arrays import Array, Numeric, xp
from jaxpolicy.backend.host import to_host
from jaxpolicy.core.pytree import index_tree, pytree
from jaxpolicy.trees.search import cost_model, exact, lookahead
from jaxpolicy.trees.search.lookahead import MAX_EXACT_DEPTH
from jaxpolicy.trees.search.monitor import SearchMonitor, subtract_work
from jaxpolicy.trees.search.nodes import Nodes, Subtrees
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.splits import Splits


@pytree
class SearchResult:
    """The best tree that a search found, with its regret and a lower bound on the optimum."""

    splits: Array
    actions: Array | None  # one per leaf; None if each leaf takes its best action
    regret: Array
    bound: Array  # a lower bound on the regret of any feasible tree
    work_budget: Numeric  # the remaining work


def estimate_search_work(splits: Splits, objective: Objective, depth: int) -> float:
    """Estimate the total work of `find_tree` at `depth`."""
    if depth > MAX_EXACT_DEPTH:
        horizon = lookahead.choose_horizon(splits, objective, depth)
        return lookahead.estimate_lookahead_work(splits, objective, depth, horizon)
    bisection_work = cost_model.estimate_node_work(splits, objective, depth)
    if depth == 2 and len(splits.sort_order):
        sweep_work = cost_model.estimate_sweep_work(splits, objective)
        return min(bisection_work, 1.5 * splits.scanned_ordering_count * sweep_work)
    return bisection_work


def find_tree(
    splits: Splits, objective: Objective, depth: int, monitor: SearchMonitor, work_budget: Numeric
) -> SearchResult:
    """Return the best tree of `depth` found within `work_budget`, with no constraint on spend."""
    dtype, incumbent = objective.rewards.dtype, None
    if depth > MAX_EXACT_DEPTH:
        horizon = lookahead.choose_horizon(splits, objective, depth)
        candidate, work_budget = lookahead.run_lookahead(
            splits, objective, depth, horizon, monitor, work_budget
        )
        return SearchResult(
            candidate.splits, None, candidate.regret, np.zeros((), dtype), work_budget
        )
    if depth > 2 and monitor.is_limited:  # an incumbent in case the search stops early
        candidate, work_budget = lookahead.run_lookahead(
            splits, objective, depth, 2, monitor, work_budget
        )
        incumbent = index_tree(
            to_host(Subtrees(candidate.splits, candidate.regret, candidate.regret)), None
        )
    root = Nodes.from_masks(to_host(objective.is_active)[None], dtype)
    exact_work_budget = work_budget
    if depth == 2 and monitor.root_cuts:
        root_work = cost_model.estimate_root_work(splits, objective, monitor.root_cuts)
        exact_work_budget = xp.minimum(exact_work_budget, np.float32(root_work))
    subtrees, work_done = exact.solve_nodes(
        splits, objective, root, depth, monitor, exact_work_budget, incumbent
    )
    subtrees, work_done, work_budget = to_host((subtrees, work_done, work_budget))
    best = index_tree(subtrees, 0)
    bound = best.bound if _is_bound_valid(splits, objective, depth) else np.zeros((), dtype)
    return SearchResult(
        best.splits, None, best.regret, bound, subtract_work(work_budget, work_done)
    )


def _is_bound_valid(splits: Splits, objective: Objective, depth: int) -> bool:
    """Return whether the search's lower bound holds over all subsets of categories.

    A single unconstrained split gives each category the better of two actions, so ordering the
    categories by mean reward difference is exact at depth 1.
    """
    is_unconstrained = objective.banned is None and not len(objective.count_indicators)
    return splits.has_all_subsets or depth == 0 or (depth == 1 and is_unconstrained)
