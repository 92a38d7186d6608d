"""Export of a policy to Graphviz's DOT language."""

import textwrap
from collections.abc import Callable

from jaxpolicy.core.pages import escape_control_characters
from jaxpolicy.deploy.rules import LeafNode, Rule, Split, walk_rule

_LABEL_WIDTH = 36
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(root: Rule, describe_leaf: Callable[[LeafNode], str]) -> str:
    """Return the DOT source of the tree `root`, with each leaf labeled by `describe_leaf`."""
    lines = [
        'node [shape=box, style=rounded, fontname="sans-serif"]',
        'edge [fontname="sans-serif"]',
    ]
    for rule, _ in walk_rule(root):
        if isinstance(rule, Split):
            lines += [
                f"n{rule.node} [label={_quote_label(rule.format_condition())}]",
                f"n{rule.node} -> n{rule.left.node} [label=yes]",
                f"n{rule.node} -> n{rule.right.node} [label=no]",
            ]
        else:
            lines.append(
                f'n{rule.node} [label={_quote_label(describe_leaf(rule))}, style="rounded,filled"]'
            )
    return "digraph policy {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _quote_label(text: str) -> str:
    """Return `text` as a quoted DOT string, escaped and wrapped at `_LABEL_WIDTH` characters."""
    lines = (
        line.translate(_ESCAPES)
        for line in textwrap.wrap(escape_control_characters(text), _LABEL_WIDTH)
    )
    return '"' + "\\n".join(lines) + '"'
