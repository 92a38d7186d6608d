"""Limits on the size and estimated run time of a search, checked before it starts."""

from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.trees.search.budget import TYPICAL_SEARCH_COUNT
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.splits import Splits
from jaxpolicy.trees.search.strategy import estimate_search_work

MAX_DEPTH = 8
MAX_ROWS = 1 << 24  # float32 counts rows exactly up to here
MAX_ACTIONS = 100
MAX_SECONDS = 3600


def check_search_size(depth: int, row_count: int, action_count: int) -> None:
    """Raise `ValueError` if `depth`, `row_count` or `action_count` exceeds its limit."""
    if depth > MAX_DEPTH:
        raise ValueError(f"depth={depth} allows 2**{depth} leaves; the limit is depth={MAX_DEPTH}.")
    if row_count > MAX_ROWS:
        raise ValueError(
            f"x has {row_count:,} rows; the limit is {MAX_ROWS:,}. Take a sample, or merge rows "
            "with equal features and pass their counts as weights."
        )
    if action_count > MAX_ACTIONS:
        raise ValueError(
            f"There are {action_count:,} actions; the limit is {MAX_ACTIONS}. Merge similar ones."
        )


def check_search_time(splits: Splits, objective: Objective, depth: int, has_budget: bool) -> None:
    """Raise `ValueError` if the estimated run time at `depth` exceeds `MAX_SECONDS`."""

    def estimate_seconds(depth: int) -> float:
        search_count = TYPICAL_SEARCH_COUNT if has_budget else 1
        work = estimate_search_work(splits, objective, depth) * search_count
        return work / get_platform().search_speed

    if depth < 2 or estimate_seconds(depth) <= MAX_SECONDS:
        return
    feasible_depth = next(
        d for d in range(depth - 1, 0, -1) if d == 1 or estimate_seconds(d) <= MAX_SECONDS
    )
    duration, feasible_duration = (
        _format_duration(estimate_seconds(d)) for d in (depth, feasible_depth)
    )
    raise ValueError(
        f"A search at depth {depth} would take roughly {duration}; the limit is "
        f"{_format_duration(MAX_SECONDS)}. Pass time_limit= or work_limit= for the best tree so "
        f"far and its gap; use depth={feasible_depth} (roughly {feasible_duration}); or use fewer "
        "features, or round them to fewer distinct values."
    )


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (
        ("years", 31_557_600),
        ("days", 86_400),
        ("hours", 3600),
        ("minutes", 60),
    ):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.2g} seconds" if seconds < 100 else f"{seconds:.0f} seconds"
