"""Index arithmetic for binary trees in heap order: node v has children 2v + 1 and 2v + 2."""

from collections.abc import Callable

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.loops import iterate_function


def descend_heap(
    route_rows: Callable[[Array], tuple[Array, Array]], start: Array, depth: int
) -> Array:
    """Return the node that each row reaches from `start` in at most `depth` steps.

    `route_rows(node)` returns, per row, whether its node splits and whether the row goes right.
    """

    def descend_level(node: Array) -> Array:
        is_split, goes_right = route_rows(node)
        return xp.where(is_split, 2 * node + 1 + goes_right, node)

    return iterate_function(descend_level, start, depth)


def get_level(node: Array | int) -> Array:
    """Return the level of `node`, floor(log2(node + 1)), which is 0 at the root."""
    return xp.frexp(node + 1.0)[1] - 1


def is_descendant(node: Array, ancestor: Array) -> Array:
    """Return whether `node` is `ancestor` or one of its descendants."""
    return (node + 1) >> xp.maximum(get_level(node) - get_level(ancestor), 0) == ancestor + 1
