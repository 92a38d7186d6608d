"""Local search: reoptimize one node's split, keeping its subtrees or replacing them with leaves.

With the subtrees fixed, each row gains a known amount by going left, so finding the best split is a
depth-1 problem.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array, Numeric
from jaxpolicy.core.pytree import pytree, select_tree
from jaxpolicy.trees.heaps import is_descendant
from jaxpolicy.trees.search.candidates import (
    CandidateTree,
    evaluate_splits,
    find_leaves,
    gather_by_action,
)
from jaxpolicy.trees.search.objective import Objective, Sums
from jaxpolicy.trees.search.scan import sort_rows
from jaxpolicy.trees.search.splits import NO_SPLIT, Splits
from jaxpolicy.trees.search.stumps import find_best_splits
from jaxpolicy.trees.search.table import build_table

KEEP_SUBTREE = -1  # in a move, in place of the action of the leaf that would replace a subtree


@pytree
class Budget:
    """A limit on the total spend of a tree, optionally with a separate limit per action."""

    spend: Array  # (actions, rows), weighted
    limit: Array  # the maximum total spend
    caps: tuple["Budget", ...] = ()  # per-action limits, whose sum is `limit`; they are not priced

    def compute_spend(self, splits: Splits, candidate: CandidateTree) -> Array:
        actions = candidate.actions[find_leaves(splits, candidate.splits)]
        return gather_by_action(self.spend, actions).sum()

    def compute_regret(self, splits: Splits, candidate: CandidateTree) -> Array:
        """Return the regret of `candidate`, or infinity if its spend exceeds a limit."""
        is_within_limit = [
            part.compute_spend(splits, candidate) <= part.limit for part in self.caps or [self]
        ]
        return jnp.where(jnp.stack(is_within_limit).all(), candidate.regret, jnp.inf)


@pytree
class _MoveObjective:
    """The `SplitObjective` for reoptimizing one node's split with its subtrees fixed."""

    objective: Objective
    gain: Array  # (rows,): the change in reward from going left instead of right
    usage: Array  # (resources, rows): the same change in ban violations and in spend
    capacity: Array  # (resources,): the unused limit when all the node's rows go right

    @property
    def member_count(self) -> int:
        return self.objective.member_count

    def compute_statistics(self) -> Array:
        return jnp.vstack([self.gain, self.usage, self.objective.count_indicators])

    def compute_split_gain(self, left: Sums, right: Sums, leaf_size_slack: Numeric) -> Array:
        is_feasible: Any = True
        for side in left, right:
            counts = side[1 + len(self.capacity) :]
            is_feasible &= self.objective.meets_min_counts(counts, leaf_size_slack)
        for resource, capacity in enumerate(self.capacity, start=1):
            is_feasible &= left[resource] <= capacity
        return jnp.where(is_feasible, left[0], -jnp.inf)


@jax.jit
def refine_tree(
    splits: Splits,
    objective: Objective,
    budget: Budget | None,
    candidate: CandidateTree,
    moves: Array,
) -> CandidateTree:
    """Return `candidate` after applying the best move of each group, if it lowers the regret.

    `moves` has shape (groups, moves, 3). A move is a node index and, for each child, an action or
    `KEEP_SUBTREE`.
    """

    def compute_constrained_regret(candidate: CandidateTree) -> Array:
        return candidate.regret if budget is None else budget.compute_regret(splits, candidate)

    def apply_best_move(state: tuple[CandidateTree, Array], group: Array) -> tuple[tuple, None]:
        def evaluate_move(best: tuple[CandidateTree, Array], move: Array) -> tuple[tuple, None]:
            moved = _apply_move(splits, objective, budget, state[0], move)
            regret = compute_constrained_regret(moved)
            return select_tree(regret < best[1], (moved, regret), best), None

        return jax.lax.scan(evaluate_move, state, group)[0], None

    initial_state = candidate, compute_constrained_regret(candidate)
    return jax.lax.scan(apply_best_move, initial_state, moves)[0][0]


def _apply_move(
    splits: Splits,
    objective: Objective,
    budget: Budget | None,
    candidate: CandidateTree,
    move: Array,
) -> CandidateTree:
    """Return `candidate` with the children that `move` specifies and the best split above them."""
    node, heap, actions = move[0], jnp.asarray(candidate.splits), candidate.actions
    internal_nodes, leaves = jnp.split(jnp.arange(2 * len(heap) + 1), [len(heap)])
    for side in 1, 2:
        child, becomes_leaf = 2 * node + side, move[side] != KEEP_SUBTREE
        heap = jnp.where(
            (becomes_leaf & is_descendant(internal_nodes, child))[:, None], NO_SPLIT, heap
        )
        actions = jnp.where(becomes_leaf & is_descendant(leaves, child), move[side], actions)

    starts = jnp.stack([0, 2 * node + 1, 2 * node + 2])
    reached = jax.vmap(functools.partial(find_leaves, splits, heap))(starts)
    in_node = objective.is_active & is_descendant(leaves[reached[0]], node)
    current_actions, left_actions, right_actions = actions[reached]
    right_actions = jnp.where(in_node, right_actions, current_actions)

    dtype = objective.rewards.dtype
    resources: list = [] if objective.banned is None else [(objective.banned.astype(dtype), 0)]
    resources += [(part.spend, part.limit) for part in budget.caps or [budget]] if budget else []
    move_objective = _MoveObjective(
        objective,
        gain=gather_by_action(objective.rewards, left_actions)
        - gather_by_action(objective.rewards, right_actions),
        usage=jnp.array(
            [
                gather_by_action(usage, left_actions) - gather_by_action(usage, right_actions)
                for usage, _ in resources
            ],
            dtype,
        ).reshape(-1, splits.row_count),
        capacity=jnp.array(
            [limit - gather_by_action(usage, right_actions).sum() for usage, limit in resources],
            dtype,
        ),
    )
    table = build_table(
        splits, move_objective.compute_statistics(), in_node[None], 1, objective.member_count
    )
    sorted_rows = sort_rows(splits, move_objective, node_count=1)
    _, split = find_best_splits(
        splits, move_objective, sorted_rows, in_node[None], table, jnp.zeros(1, dtype)
    )
    return evaluate_splits(splits, objective, heap.at[node].set(split[0]), actions)
