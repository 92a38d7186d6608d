"""Complete trees in the search's representation: (ordering, cut) pairs instead of thresholds."""

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.blocked_sums import sum_by_node
from jaxpolicy.backend.loops import arange_like
from jaxpolicy.core.pytree import pytree
from jaxpolicy.trees.heaps import descend_heap
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.splits import NO_SPLIT, Splits


@pytree
class CandidateTree:
    """A tree stored as a full heap. A node with `NO_SPLIT` sends all its rows left."""

    splits: Array  # (2**depth - 1, 2): (ordering, cut) pairs
    actions: Array  # (2**depth,)
    regret: Array  # includes the split costs; infinite if a constraint is violated

    @property
    def depth(self) -> int:
        return len(self.splits).bit_length()


def find_leaves(splits: Splits, heap: Array, start: Array | int = 0) -> Array:
    """Return the index, from the left, of the leaf that each row reaches from node `start`."""
    row_indices = arange_like(splits.row_count, like=(splits, heap, start))

    def route_rows(node: Array) -> tuple[Array, Array]:
        ordering, cut = xp.take(heap.T, node, axis=1, mode="clip")
        return node < len(heap), (ordering != NO_SPLIT) & (
            splits.compute_ranks(ordering, row_indices) > cut
        )

    return descend_heap(route_rows, xp.full_like(row_indices, start), len(heap).bit_length()) - len(
        heap
    )


def evaluate_splits(
    splits: Splits, objective: Objective, heap: Array, actions: Array | None = None
) -> CandidateTree:
    """Return the candidate for `heap`, with `actions` or else each leaf's best action."""
    return evaluate_partition(objective, heap, find_leaves(splits, heap), actions)


def evaluate_partition(
    objective: Objective, heap: Array, leaf: Array, actions: Array | None = None
) -> CandidateTree:
    """Return the same as `evaluate_splits`, given the precomputed `leaf` index of each row."""
    masks = objective.is_active & (leaf == np.arange(len(heap) + 1, dtype=np.int32)[:, None])
    sums = sum_by_node(objective.compute_statistics(), masks, objective.member_count)
    gains = xp.stack(objective.compute_action_gains(sums))
    actions = gains.argmax(axis=0).astype(np.int32) if actions is None else actions
    is_feasible = objective.meets_min_counts(objective.select_counts(sums), 0)
    gain = xp.where(is_feasible, gather_by_action(gains, actions), -np.inf)
    is_nonempty = masks.any(axis=1)
    regret = objective.compute_max_gains().sum() - xp.where(is_nonempty, gain, 0).sum()
    regret += objective.split_cost * (is_nonempty.sum() - 1)
    return CandidateTree(heap, actions, regret.astype(objective.rewards.dtype))


def gather_by_action(values: Array, actions: Array) -> Array:
    """Return `values[actions[i], i]` for each i, where `values` has shape (actions, k)."""
    return xp.take_along_axis(values, actions[None], axis=0)[0]
