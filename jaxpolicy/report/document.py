"""Export of a report as a self-contained HTML file."""

import base64
import html
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxpolicy.core.pages import Page
from jaxpolicy.deploy.drawing import Figure, plt

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 58em; margin: 2em auto; padding: 0 1em }
h4 { font-size: 1.1em; margin: 1.6em 0 0.3em }
p { margin: 0.4em 0 }
table { border-collapse: collapse }
th, td { padding: 0.2em 1.4em 0.2em 0; border-bottom: 1px solid #ddd; vertical-align: top }
pre { background: #f5f5f5; padding: 0.8em; overflow-x: auto }
img { max-width: 100% }
"""


def write_html(
    path: str | os.PathLike[str], pages: Sequence[Page], rule: str, figures: Mapping[str, Figure]
) -> None:
    """Write the first of `pages`, then `figures`, the other pages and `rule` to `path`."""
    first, *others = (page._repr_html_() for page in pages)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Policy report</title>',
        f"<style>{_STYLE}</style><h1>Policy report</h1>",
        first,
        *(f"<h4>{title}</h4>{_render_image(title, figure)}" for title, figure in figures.items()),
        *others,
        f"<h4>The rule in full</h4><pre>{html.escape(rule)}</pre></html>",
    ]
    Path(path).write_text("\n".join(parts), "utf-8")


def _render_image(title: str, figure: Figure) -> str:
    """Close `figure`, and return it as an img element with an inline PNG."""
    buffer, width = io.BytesIO(), round(96 * figure.get_figwidth())
    figure.savefig(buffer, format="png", dpi=192)
    plt.close(figure)
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{title}" width="{width}" src="data:image/png;base64,{data}">'
