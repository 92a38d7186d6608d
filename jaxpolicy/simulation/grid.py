"""The grid of settings over which a Monte Carlo study runs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Cell: TypeAlias = dict[str, Any]
Grid: TypeAlias = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]]


def list_cells(grid: Grid | None) -> tuple[list[Cell], tuple[int, ...]]:
    """Return the cells of `grid`, and the shape into which their results are stacked."""
    if grid is None or isinstance(grid, Mapping):
        axes = {name: _list_axis_values(name, values) for name, values in (grid or {}).items()}
        cells = [dict(zip(axes, cell, strict=True)) for cell in itertools.product(*axes.values())]
        shape = tuple(map(len, axes.values()))
    else:
        cells = list(map(dict, grid))
        shape = (len(cells),)
    if not cells:
        raise ValueError("grid has no cells. Give each setting at least one value.")
    return cells, shape


def _list_axis_values(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values):
        raise TypeError(f"grid[{name!r}] must list values, such as [{values!r}].")
    return [value.item() if isinstance(value, np.generic) else value for value in values]
