"""Rendering of sections of paragraphs and tables, as terminal text or as notebook HTML."""

import abc
import dataclasses
import html
import math
import numbers
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias

import narwhals.stable.v2 as nw

_LINE_WIDTH = 96
_INDENT = "    "


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Verbatim:
    """Preformatted text, which is rendered without line wrapping."""

    text: str


Block: TypeAlias = str | Table | Verbatim
Section: TypeAlias = tuple[str, Sequence[Block]]


class Tabular(abc.ABC):
    """A base class for results that can be converted to records or to a data frame."""

    @abc.abstractmethod
    def records(self) -> list[dict[str, Any]]:
        """Return the table as one dict per row, mapping column names to numbers or strings."""

    def to_frame(self, library: Literal["pandas", "polars", "pyarrow"] = "pandas") -> Any:
        """Return the table as a `library` data frame. Non-numeric columns become strings."""
        records = self.records()
        columns = {str(name): [record[name] for record in records] for name in records[0]}
        for name, cells in columns.items():
            if not all(isinstance(cell, numbers.Number) for cell in cells):
                columns[name] = [*map(str, cells)]
        return nw.from_dict(columns, backend=library).to_native()


class Page(abc.ABC):
    """A base class for results that render their sections as text and as HTML."""

    @classmethod
    def from_result(cls, result: object, **changes: Any) -> Self:
        """Construct this dataclass from the fields of `result`, overridden by `changes`."""
        return cls(**vars(result) | changes)

    @abc.abstractmethod
    def _build_sections(self) -> Iterable[Section]: ...

    def __repr__(self) -> str:
        return "\n\n".join(
            "\n".join(
                [_wrap_text(title), *(textwrap.indent(_render_text(b), _INDENT) for b in blocks)]
            )
            for title, blocks in self._build_sections()
        )

    def _repr_html_(self) -> str:
        # These CSS classes prevent MathJax from parsing dollar signs in user text as formulas.
        body = "".join(
            _render_element("h4", title) + "".join(map(_render_html, blocks))
            for title, blocks in self._build_sections()
        )
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def format_table(records: Sequence[dict[str, Any]]) -> str:
    """Format `records` as an aligned text table, with floats to 4 significant digits."""

    def format_cell(cell: Any) -> str:
        return f"{cell:.4g}" if isinstance(cell, float) else str(cell)

    rows = [[*map(format_cell, record.values())] for record in records]
    return _render_text(Table([name.replace("_", " ") for name in records[0]], rows))


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters in `text` that could corrupt a layout or a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_interval(value: float, low: float, high: float) -> str:
    """Format an estimate as "value (low to high)", or as an explanation if `value` is NaN."""
    return (
        "too few rows with support"
        if math.isnan(value)
        else f"{value:.3g} ({low:.3g} to {high:.3g})"
    )


def _wrap_text(text: str) -> str:
    return textwrap.fill(
        escape_control_characters(text), _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False
    )


def _render_text(block: Block) -> str:
    match block:
        case Verbatim(text):
            return text
        case Table(header, rows):
            cells = [list(map(escape_control_characters, row)) for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return _wrap_text(block)


def _render_html(block: Block) -> str:
    match block:
        case Verbatim(text):
            return f"<pre>{html.escape(text)}</pre>"
        case Table(header, rows):
            lines = [[_render_element("th", cell) for cell in header]]
            lines += [[_render_element("td", cell) for cell in row] for row in rows]
            return f"<table>{''.join('<tr>' + ''.join(line) + '</tr>' for line in lines)}</table>"
    return _render_element("p", block)


def _render_element(tag: str, text: str) -> str:
    return f'<{tag} style="text-align: left">{html.escape(escape_control_characters(text))}</{tag}>'
