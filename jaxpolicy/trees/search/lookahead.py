"""Uncertified trees of any depth: top-down exact look-ahead, followed by local search."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Boolean, Numeric
from jaxpolicy.backend.host import run_eager_while_loop
from jaxpolicy.backend.platforms import CPU
from jaxpolicy.core.pytree import pytree, select_tree
from jaxpolicy.trees.heaps import get_level
from jaxpolicy.trees.search import cost_model, exact
from jaxpolicy.trees.search.candidates import CandidateTree, evaluate_splits, find_leaves
from jaxpolicy.trees.search.local_search import KEEP_SUBTREE, refine_tree
from jaxpolicy.trees.search.monitor import SearchMonitor, subtract_work
from jaxpolicy.trees.search.nodes import Nodes, Subtrees
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.splits import NO_SPLIT, Splits

MAX_EXACT_DEPTH = 4
_MAX_REFINEMENT_ROUNDS = 8
_MAX_LOOKAHEAD_SECONDS = 2  # for a horizon above 2


@pytree
class _LookaheadState:
    candidate: CandidateTree
    stage: Numeric  # the next level to solve; each stage past the last level is a refinement
    work_budget: Numeric
    is_running: Boolean


def choose_horizon(splits: Splits, objective: Objective, depth: int) -> int:
    """Return the look-ahead depth: 2, or more if that takes under `_MAX_LOOKAHEAD_SECONDS`."""
    max_work = _MAX_LOOKAHEAD_SECONDS * CPU.search_speed
    return max(
        horizon
        for horizon in range(2, min(depth - 1, MAX_EXACT_DEPTH) + 1)
        if horizon == 2 or estimate_lookahead_work(splits, objective, depth, horizon) < max_work
    )


def estimate_lookahead_work(
    splits: Splits, objective: Objective, depth: int, horizon: int
) -> float:
    """Estimate the work of `run_lookahead` for a tree of `depth` with the given `horizon`."""
    solve_count = 2 + _MAX_REFINEMENT_ROUNDS / 2
    node_work = cost_model.estimate_node_work(splits, objective, horizon)
    return solve_count * 2 ** (depth - horizon) * node_work


def run_lookahead(
    splits: Splits,
    objective: Objective,
    depth: int,
    horizon: int,
    monitor: SearchMonitor,
    work_budget: Numeric,
) -> tuple[CandidateTree, Numeric]:
    """Return a tree of `depth` built from exact `horizon`-deep subtrees, and the remaining work.

    From the root down, each level replaces its nodes' subtrees with the optimal ones of depth
    `horizon`, so the regret never increases. Each refinement round then reoptimizes the upper
    splits and solves the last level again.
    """
    last_level = depth - horizon

    def run_stage(state: _LookaheadState) -> _LookaheadState:
        refined, nodes = _build_level_nodes(splits, objective, state, last_level)
        subtrees, work_done = exact.solve_nodes(
            splits, objective, nodes, horizon, monitor, state.work_budget
        )
        work_done = np.float32(np.inf) if monitor.is_past_deadline else work_done
        return _replace_subtrees(splits, objective, state, refined, subtrees, work_done)

    heap, actions = np.full((2**depth - 1, 2), NO_SPLIT, np.int32), np.zeros(2**depth, np.int32)
    state = _LookaheadState(
        CandidateTree(heap, actions, objective.rewards.dtype.type(np.inf)),
        np.int32(0),
        work_budget,
        np.True_,
    )
    state = run_eager_while_loop(lambda state: state.is_running, run_stage, state)
    return state.candidate, state.work_budget


@jax.jit(static_argnames="last_level")
def _build_level_nodes(
    splits: Splits, objective: Objective, state: _LookaheadState, last_level: int
) -> tuple[CandidateTree, Nodes]:
    """Return the candidate, refined if `state.stage > last_level`, and the nodes to solve next.

    The batch is padded with empty nodes to `2**last_level`, so that its shape is constant.
    """
    moves = np.array(
        [[[node, KEEP_SUBTREE, KEEP_SUBTREE]] for node in range(2**last_level - 1)], np.int32
    )
    candidate = jax.lax.cond(
        state.stage > last_level,
        lambda candidate: refine_tree(splits, objective, None, candidate, moves),
        lambda candidate: candidate,
        state.candidate,
    )
    level = jnp.minimum(state.stage, last_level)
    node = find_leaves(splits, candidate.splits) >> (candidate.depth - level)
    masks = objective.is_active & (node == jnp.arange(2**last_level)[:, None])
    return candidate, Nodes.from_masks(masks, objective.rewards.dtype)


@jax.jit
def _replace_subtrees(
    splits: Splits,
    objective: Objective,
    state: _LookaheadState,
    candidate: CandidateTree,
    subtrees: Subtrees,
    work_done: Numeric,
) -> _LookaheadState:
    """Substitute `subtrees` at the current level of `candidate` unless the regret increases."""
    last_level = get_level(len(subtrees.splits) - 1)
    level = jnp.minimum(state.stage, last_level)
    node = jnp.arange(len(candidate.splits))
    relative_level = jnp.maximum(get_level(node) - level, 0)
    subtree, offset = jnp.divmod(node + 1, 1 << relative_level)
    index = subtree - (1 << level), offset + (1 << relative_level) - 1
    heap = jnp.asarray(subtrees.splits).at[index].get(mode="fill", fill_value=NO_SPLIT)
    heap = jnp.where((get_level(node) < level)[:, None], candidate.splits, heap)
    solved = evaluate_splits(splits, objective, heap)
    # Accept ties: regret is infinite while a ban is violated, and a deeper tree may satisfy it.
    candidate = select_tree(solved.regret <= candidate.regret, solved, candidate)
    has_improved = candidate.regret < state.candidate.regret - objective.split_cost
    has_rounds_left = state.stage < last_level + _MAX_REFINEMENT_ROUNDS
    should_continue = (state.stage <= last_level) | has_improved & has_rounds_left
    is_running = should_continue & (work_done < state.work_budget)
    return _LookaheadState(
        candidate, state.stage + 1, subtract_work(state.work_budget, work_done), is_running
    )
