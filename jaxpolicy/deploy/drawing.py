"""Plotting of a policy tree. Import this module lazily, because matplotlib is optional."""

import textwrap
from collections.abc import Sequence
from typing import Any

from jaxpolicy.core.pages import escape_control_characters
from jaxpolicy.data.treatment import Treatment
from jaxpolicy.deploy.rules import LeafNode, Rule, walk_rule

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError('Plots need matplotlib: pip install "jaxpolicy[plot]".') from error

_STYLE: Any = {
    "text.parse_math": False,  # column names and labels may contain dollar signs
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
with_plot_style: Any = plt.rc_context(_STYLE)
GRAY = "#707070"
_COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"  # Okabe-Ito palette
_LABEL_WIDTH = 22  # characters per line
_MAX_LABEL_LINES = 12
_LEVEL_INCHES = 2.0
_LINE_INCHES = 0.16


@with_plot_style
def draw_tree(
    root: Rule, treatment: Treatment, has_panel: bool = False, rules: Sequence[str] = ()
) -> Figure:
    """Draw the tree `root` from left to right, a layout that fits deep trees and long names.

    Args:
        root: The root node of the tree.
        treatment: The treatment whose actions label the leaves.
        has_panel: Whether to add empty axes beside the tree, with one y position per leaf.
        rules: One label per leaf. If given, they label the panel's y axis and replace the tree.
    """
    paths = list(walk_rule(root))
    leaves = [rule for rule, _ in paths if isinstance(rule, LeafNode)]
    max_depth = max(len(path) for _, path in paths)
    labels = [wrap_label(rule, 2 * _LABEL_WIDTH) for rule in rules] or [
        *(wrap_label(path[-1]) for _, path in paths if path),
        *(_format_leaf_label(treatment, leaf) for leaf in leaves),
    ]
    line_count = max(label.count("\n") + 1 for label in labels)
    row_inches = _LINE_INCHES * max(line_count + 1.8, len(treatment.actions))
    widths = [7.0] if rules else [_LEVEL_INCHES * (max_depth + 1), *[3.6] * has_panel]
    size = sum(widths), row_inches * len(leaves) + (1.2 if has_panel else 0.2)
    figure, (axes,) = plt.subplots(1, len(widths), figsize=size, width_ratios=widths, squeeze=False)
    for panel in axes:
        panel.set(ylim=(len(leaves) - 0.5, -0.5), yticks=[])
    if rules:
        axes[0].set_yticks(range(len(leaves)), labels)
    else:
        axes[0].set(xlim=(-0.03, max_depth + 1))
        axes[0].axis("off")
        _draw_branches(axes[0], treatment, root, leaves, 0, max_depth)
    return figure


def _draw_branches(
    axes: Axes, treatment: Treatment, rule: Rule, leaves: list[LeafNode], depth: int, max_depth: int
) -> float:
    """Draw the subtree `rule`, whose root is at `depth`, and return the root's y coordinate."""
    if isinstance(rule, LeafNode):
        height, color = leaves.index(rule), get_color(rule.action)
        axes.plot([depth, max_depth + 0.05], [height] * 2, color=GRAY, linewidth=1)
        box = {"boxstyle": "round,pad=0.4", "facecolor": color, "edgecolor": "none"}
        axes.text(
            max_depth + 0.07,
            height,
            _format_leaf_label(treatment, rule),
            va="center",
            color="white",
            bbox=box,
        )
        return height
    heights = []
    for is_left, child in (True, rule.left), (False, rule.right):
        heights.append(_draw_branches(axes, treatment, child, leaves, depth + 1, max_depth))
        axes.plot([depth, depth + 1], heights[-1:] * 2, color=GRAY, linewidth=1)
        box = {"boxstyle": "square,pad=0.25", "facecolor": "white", "edgecolor": "none"}
        axes.text(
            depth + 0.07,
            heights[-1],
            wrap_label(rule.format_condition(is_left)),
            va="center",
            bbox=box,
        )
    axes.plot([depth] * 2, heights, color=GRAY, linewidth=1)
    return sum(heights) / 2


def _format_leaf_label(treatment: Treatment, leaf: LeafNode) -> str:
    return f"{wrap_label(treatment.describe_action(leaf.action))}\n{100 * leaf.share:.3g}% of rows"


def get_color(action: int) -> str:
    """Return the color of the action with index `action`. The baseline, index 0, is gray."""
    return _COLORS[(action - 1) % len(_COLORS)] if action else GRAY


def wrap_label(text: str, width: int = _LABEL_WIDTH) -> str:
    """Escape control characters in `text` and wrap it to `width`, truncating excess lines."""
    return textwrap.fill(
        escape_control_characters(text), width, max_lines=_MAX_LABEL_LINES, placeholder=" …"
    )
