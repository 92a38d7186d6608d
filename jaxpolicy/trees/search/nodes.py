"""The input (`Nodes`) and the output (`Subtrees`) that all subtree solvers share."""

import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array
from jaxpolicy.core.pytree import pytree
from jaxpolicy.trees.search.splits import NO_SPLIT


@pytree
class Nodes:
    """A batch of subproblems, each a subset of the rows whose optimal subtree is required."""

    masks: Array  # (nodes, rows)
    leaf_size_slack: Array  # the number of rows by which a leaf may miss its minimum counts
    cutoff: Array  # subtrees with at least this regret can be pruned

    @classmethod
    def from_masks(cls, masks: Array, dtype: np.dtype) -> "Nodes":
        """Return the nodes for `masks`, with zero slack and an infinite cutoff."""
        zeros = np.zeros(len(masks), dtype)
        return cls(masks, zeros, zeros + np.inf)

    def __len__(self) -> int:
        return len(self.masks)


@pytree
class Subtrees:
    """The best subtree found for each node of a batch, with its regret and a lower bound."""

    splits: Array  # (nodes, 2**depth - 1, 2): (ordering, cut) pairs in heap order
    regret: Array  # includes the split costs; infinite if no feasible subtree was found
    bound: Array  # a lower bound on the regret of any subtree

    @classmethod
    def from_leaf_regret(cls, regret: Array, depth: int) -> "Subtrees":
        """Return heaps of `depth` that have no split, with `regret` as their regret and bound."""
        splits = jnp.full((len(regret), 2**depth - 1, 2), NO_SPLIT, jnp.int32)
        return cls(splits, regret, regret)


def join_subtrees(root: Array, left: Array, right: Array) -> Array:
    """Return the heaps that have `root` as root split and `left` and `right` as subtrees."""
    levels = [
        slice(2**level - 1, 2 ** (level + 1) - 1) for level in range(left.shape[1].bit_length())
    ]
    descendants = [side[:, level] for level in levels for side in (left, right)]
    return jnp.concatenate([root[:, None], *descendants], axis=1, dtype=jnp.int32)
