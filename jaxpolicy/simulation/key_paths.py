"""The key paths that identify the leaves of a trial's output, such as `[0].bias_parts['overlap']`.

The paths are stored in checkpoints, so they are formatted here and not by `jax.tree_util.keystr`,
whose output may change between versions of JAX.
"""

import re
from collections.abc import Iterator
from typing import Any

import jax

from jaxpolicy.core.pytree import Partitioned


def index_nodes(output: Any) -> dict[str, Any]:
    """Return every node of the pytree `output` by path, parents first and in flattening order."""
    return dict(_iterate_nodes(output, ""))


def index_leaves(output: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the leaves of `output`, a result of `eval_shape`, by path and in flattening order."""
    return {path: node for path, node in _iterate_nodes(output, "") if is_array_leaf(node)}


def is_array_leaf(node: Any) -> bool:
    return isinstance(node, jax.ShapeDtypeStruct)


def is_within(path: str, ancestor: str) -> bool:
    """Return whether `path` is `ancestor` or the path of one of its descendants."""
    return path == ancestor or path.startswith((f"{ancestor}.", f"{ancestor}["))


def get_children(node: Any) -> dict[str, Any]:
    """Return the children of `node` by the suffix that each adds to the path of `node`."""
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    by_suffix = {_format_key(keys[0]): child for keys, child in children if keys}
    if by_suffix and len(by_suffix) < len(children):  # a custom node whose keys are not unique
        return {f"[{index}]": child for index, (_, child) in enumerate(children)}
    return by_suffix


def format_without_addresses(value: Any) -> str:
    """Return `repr(value)` without memory addresses, which differ between runs."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _iterate_nodes(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    # A `Partitioned` holds its arrays in a flat list, which would identify them by position.
    while isinstance(node, Partitioned):
        node = node.tree
    yield path, node
    for suffix, child in get_children(node).items():
        yield from _iterate_nodes(child, path + suffix)


def _format_key(key: Any) -> str:
    match key:
        case jax.tree_util.GetAttrKey():
            return f".{key.name}"
        case jax.tree_util.SequenceKey():
            return f"[{key.idx}]"
        case jax.tree_util.DictKey() | jax.tree_util.FlattenedIndexKey():
            return f"[{format_without_addresses(key.key)}]"
    return f"[{format_without_addresses(key)}]"
