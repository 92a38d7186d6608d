"""`Tree`, a fitted policy tree, with its prediction and text rendering."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.batching import map_padded_blocks
from jaxpolicy.backend.host import is_concrete_scalar, with_numpy_promotion
from jaxpolicy.backend.loops import arange_like
from jaxpolicy.core.checks import as_rows
from jaxpolicy.core.pytree import index_tree, pytree, static_field
from jaxpolicy.core.status import Status
from jaxpolicy.trees.features import Features, is_category
from jaxpolicy.trees.heaps import descend_heap
from jaxpolicy.trees.values import Values

LEAF = -1


@pytree
class Tree:
    """A decision tree as heap arrays: node v has children 2v + 1 and 2v + 2.

    Attributes:
        feature: The column that each node splits on, or -1 at a leaf and below one.
        action: The action at each leaf; -1 elsewhere.
        split_values: Rows whose feature is at most this go left. `threshold` gives it as float64.
        missing_left: Whether missing values and unknown categories go left.
        category_left: For a categorical split, whether each category goes left.
        share: Each node's fraction of the training weight.
        value: The mean training reward, net of cost.
        gap: An upper bound on how much any feasible tree of this depth improves on this one's
            value, net of leaf penalties.
        certified: Whether the search proved the tree optimal, up to rounding error.
        status: A `Status`. A failed tree has a NaN value and predicts -1.
        categories: Each feature's number of categories; zero for an ordered one.
    """

    feature: Array
    action: Array
    split_values: Values
    missing_left: Array
    category_left: Array
    share: Array
    value: Array
    gap: Array
    certified: Array
    status: Array
    categories: tuple[int, ...] = static_field()

    @property
    def depth(self) -> int:
        """The requested maximum depth. Individual leaves may be shallower."""
        return self.feature.shape[-1].bit_length() - 1

    @property
    def threshold(self) -> np.ndarray:
        """The split threshold of each node, as float64."""
        return self.split_values.to_numpy()

    @with_numpy_promotion
    def predict(self, x: Any) -> Array:
        """Return the action index for each row of `x`, or -1 if the fit failed."""
        return map_padded_blocks(_predict_actions, self, self._read_values(x), takes_numpy=True)

    @with_numpy_promotion
    def leaf(self, x: Any) -> Array:
        """Return the heap index of the leaf that each row of `x` reaches."""
        return map_padded_blocks(_find_leaves, self, self._read_values(x), takes_numpy=True)

    def _read_values(self, x: Any) -> Values:
        values = x.values if isinstance(x, Features) else Values.from_array(as_rows("x", x, ndim=2))
        if self.feature.ndim > 1:
            raise ValueError("This is a batch of trees. Map over it with jax.vmap.")
        if values.rounded.shape[1] != len(self.categories):
            raise ValueError(
                f"x has {values.rounded.shape[1]} columns, but the tree was fit to "
                f"{len(self.categories)}."
            )
        return values

    def __str__(self) -> str:
        if not is_concrete_scalar(self.value):
            return repr(self)
        if self.status != Status.OK:
            return f"No tree. {Status(int(self.status)).advice}"

        def describe_split(node: int) -> str:
            feature = int(self.feature[node])
            missing = ", or missing" if self.missing_left[node] else ""
            if category_count := self.categories[feature]:
                left_categories = np.flatnonzero(self.category_left[node, :category_count]).tolist()
                return f"x[{feature}] in {left_categories}{missing}"
            return f"x[{feature}] <= {self.threshold[node]:.10g}{missing}"

        return "\n".join(
            self.format_lines(describe_split, lambda node: f"action {self.action[node]}")
        )

    def format_lines(
        self,
        describe_split: Callable[[int], str],
        describe_leaf: Callable[[int], str],
        node: int = 0,
    ) -> list[str]:
        """Return the subtree at `node` as lines of nested if/else statements.

        `describe_split` and `describe_leaf` map a node index to its text.
        """
        if self.feature[node] == LEAF:
            return [describe_leaf(node)]
        left, right = (
            [
                "    " + line
                for line in self.format_lines(describe_split, describe_leaf, 2 * node + side)
            ]
            for side in (1, 2)
        )
        return [f"if {describe_split(node)}:", *left, "else:", *right]


def _find_leaves(tree: Tree, values: Values) -> Array:
    row_indices = arange_like(len(values.rounded), like=values)

    def route_rows(node: Array) -> tuple[Array, Array]:
        feature = tree.feature[node]
        value = index_tree(values, (row_indices, feature))
        is_known = ~xp.isnan(value.rounded)
        goes_left = value.is_at_most(index_tree(tree.split_values, node))
        if any(tree.categories):
            category_count = xp.take(np.array(tree.categories), feature)
            is_listed = is_category(value.rounded, category_count)
            code = xp.where(is_listed, value.rounded, 0).astype(np.int32)
            is_known = xp.where(category_count > 0, is_listed, is_known)
            goes_left = xp.where(category_count > 0, tree.category_left[node, code], goes_left)
        return feature != LEAF, ~xp.where(is_known, goes_left, tree.missing_left[node])

    return (
        descend_heap(route_rows, 0 * row_indices, tree.depth)
        if tree.categories
        else 0 * row_indices
    )


def _predict_actions(tree: Tree, values: Values) -> Array:
    return xp.where(tree.status == Status.OK, tree.action[_find_leaves(tree, values)], -1)
