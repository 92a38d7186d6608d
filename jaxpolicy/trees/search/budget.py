"""Search under a budget on spend, by Lagrangian relaxation.

For any multiplier lambda >= 0, the minimum over trees of `regret + lambda * (spend - limit)` is a
lower bound on the regret of every feasible tree. The optimal multiplier is the one at which an
infeasible and a feasible tree tie and no tree is better than both. Local search then improves those
two trees subject to the budget.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Boolean, Numeric
from jaxpolicy.backend.host import run_eager_while_loop
from jaxpolicy.core.pytree import pytree, select_tree
from jaxpolicy.trees.search.candidates import CandidateTree, evaluate_splits
from jaxpolicy.trees.search.local_search import KEEP_SUBTREE, Budget, refine_tree
from jaxpolicy.trees.search.monitor import SearchMonitor
from jaxpolicy.trees.search.objective import Objective, reduce_maximum
from jaxpolicy.trees.search.splits import NO_SPLIT, Splits
from jaxpolicy.trees.search.strategy import SearchResult, find_tree

TYPICAL_SEARCH_COUNT = 10
_MAX_SEARCH_COUNT = 24
_MAX_REFINEMENT_ROUNDS = 6


@pytree
class _TreeWithSpend:
    """A candidate tree and its total spend."""

    candidate: CandidateTree
    spend: Array


@pytree
class _DualState:
    """The state of the search for the Lagrange multiplier, `coefficients[1] / coefficients[0]`.

    `coefficients` weight the rewards and the spend. They are (1, 0) in the first search and (0, 1)
    in the second.
    """

    coefficients: Array
    infeasible: _TreeWithSpend
    feasible: _TreeWithSpend
    bound: Array
    work_budget: Numeric
    search_count: Numeric
    is_running: Boolean


def find_tree_within_budget(
    splits: Splits,
    objective: Objective,
    budget: Budget,
    depth: int,
    monitor: SearchMonitor,
    work_budget: Numeric,
) -> SearchResult:
    """Return the best tree found that satisfies `budget`, with the Lagrangian lower bound."""

    def solve_relaxation(state: _DualState) -> _DualState:
        relaxed = _relax_objective(objective, budget, state.coefficients)
        result = find_tree(splits, relaxed, depth, monitor, state.work_budget)
        return _update_multiplier(splits, objective, budget, state, result)

    def should_continue(state: _DualState) -> Boolean:
        # The first two searches decide feasibility, so they run even past the deadline.
        if monitor.is_past_deadline:
            return state.is_running & (state.search_count < 2)
        return state.is_running

    dtype = objective.rewards.dtype
    heap, actions = np.zeros((2**depth - 1, 2), np.int32), np.zeros(2**depth, np.int32)
    infinity = dtype.type(np.inf)
    placeholder = _TreeWithSpend(CandidateTree(heap, actions, infinity), infinity)
    coefficients = np.array([1, 0], dtype)
    state = _DualState(
        coefficients, placeholder, placeholder, dtype.type(0), work_budget, np.int32(0), np.True_
    )
    state = run_eager_while_loop(should_continue, solve_relaxation, state)
    return _refine_within_budget(splits, objective, budget, state)


@jax.jit
def _relax_objective(objective: Objective, budget: Budget, coefficients: Array) -> Objective:
    """Return `objective` with the rewards `coefficients[0] * rewards - coefficients[1] * spend`."""
    rewards = coefficients[0] * objective.rewards - coefficients[1] * budget.spend
    if objective.banned is not None:  # a banned action must not be a row's maximum reward
        rewards = jnp.where(objective.banned, rewards.min(axis=0), rewards)
    return dataclasses.replace(
        objective, rewards=rewards, split_cost=coefficients[0] * objective.split_cost
    )


@jax.jit
def _update_multiplier(
    splits: Splits, objective: Objective, budget: Budget, state: _DualState, result: SearchResult
) -> _DualState:
    """Update the bound and the two bracketing trees from `result`, and set the next multiplier."""
    relaxed = _relax_objective(objective, budget, state.coefficients)
    actions = evaluate_splits(splits, relaxed, result.splits).actions
    candidate = evaluate_splits(splits, objective, result.splits, actions)
    new_tree = _TreeWithSpend(candidate, budget.compute_spend(splits, candidate))
    reward_weight, spend_weight = state.coefficients

    def compute_lagrangian(tree: _TreeWithSpend) -> Array:
        return reward_weight * tree.candidate.regret + spend_weight * (tree.spend - budget.limit)

    shift = reward_weight * reduce_maximum(objective.rewards) - reduce_maximum(relaxed.rewards)
    dual_value = result.bound + shift.sum() - spend_weight * budget.limit
    tolerance = 8 * jnp.finfo(dual_value.dtype).eps * spend_weight * abs(new_tree.spend)
    is_feasible = new_tree.spend <= budget.limit
    infeasibility_bound = jnp.where(~is_feasible & (dual_value > 0), jnp.inf, 0)
    bound = jnp.where(reward_weight > 0, dual_value / reward_weight, infeasibility_bound)

    threshold = compute_lagrangian(state.feasible) - tolerance - _get_epsilon(dual_value)
    is_improvement = (state.search_count < 2) | (compute_lagrangian(new_tree) < threshold)
    feasible = select_tree(is_improvement & is_feasible, new_tree, state.feasible)
    infeasible = select_tree(
        is_improvement & ~is_feasible & (state.search_count != 1), new_tree, state.infeasible
    )
    tie_coefficients = jnp.stack(
        [infeasible.spend - feasible.spend, feasible.candidate.regret - infeasible.candidate.regret]
    )
    is_first = state.search_count == 0
    spend_only = jnp.array([0, 1], tie_coefficients.dtype)
    coefficients = jnp.where(is_first, spend_only, tie_coefficients / tie_coefficients.sum())
    is_running = jnp.where(is_first, ~is_feasible, is_improvement & (coefficients > 0).all())
    is_running &= is_first | (result.work_budget > 0) & (state.search_count < _MAX_SEARCH_COUNT)
    bound = jnp.maximum(state.bound, bound)
    search_count = state.search_count + 1
    return _DualState(
        coefficients, infeasible, feasible, bound, result.work_budget, search_count, is_running
    )


def _get_epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def _enumerate_moves(nodes: range, action_count: int) -> Iterator[tuple[int, ...]]:
    """Yield every (node, left option, right option) move that `refine_tree` can apply."""
    for node in nodes:
        is_last_level = node >= len(nodes) // 2  # keeping a leaf equals assigning it an action
        options = range(0 if is_last_level else KEEP_SUBTREE, action_count)
        yield from itertools.product([node], options, options)


@jax.jit
def _refine_within_budget(
    splits: Splits, objective: Objective, budget: Budget, state: _DualState
) -> SearchResult:
    """Run local search from both bracketing trees, and return the best feasible result."""
    nodes = range(len(state.feasible.candidate.splits))
    moves = np.array([*_enumerate_moves(nodes, objective.action_count)], np.int32).reshape(1, -1, 3)
    compute_regret = functools.partial(budget.compute_regret, splits)

    def run_local_search(candidate: CandidateTree) -> tuple[CandidateTree, Array]:
        def run_round(carry: tuple) -> tuple:
            candidate, previous_regret, _, round_count = carry
            candidate = refine_tree(splits, objective, budget, candidate, moves)
            new_regret = compute_regret(candidate)
            is_running = (new_regret < previous_regret) & (round_count < _MAX_REFINEMENT_ROUNDS)
            return candidate, new_regret, is_running, round_count + 1

        is_running = (state.search_count > 1) | jnp.isinf(compute_regret(candidate))
        carry = candidate, compute_regret(candidate), is_running, 1
        if nodes:
            carry = jax.lax.while_loop(lambda carry: carry[2], run_round, carry)
        return carry[:2]

    starts = [state.feasible.candidate, state.infeasible.candidate]
    if budget.caps:  # both trees may violate a cap, so also start from action 0 for all rows
        heap, actions = jnp.full_like(starts[0].splits, NO_SPLIT), 0 * starts[0].actions
        starts.append(evaluate_splits(splits, objective, heap, actions))
    candidates, regrets = jax.lax.map(
        run_local_search, jax.tree.map(lambda *sides: jnp.stack(sides), *starts)
    )
    best = jax.tree.map(lambda sides: sides[regrets.argmin()], candidates)
    min_regret = regrets.min()
    bound = jnp.minimum(state.bound, min_regret)
    return SearchResult(best.splits, best.actions, min_regret, bound, state.work_budget)
