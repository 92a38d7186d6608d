"""The options of the default rule's search."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxpolicy.core.checks import as_count


@dataclasses.dataclass(frozen=True)
class TreeOptions:
    """The arguments of `fit_policy` with the same names. `depth` is stored as a sorted tuple."""

    depth: Any
    min_leaf_size: Any
    shrink: bool
    max_share: Any
    budget: Any
    time_limit: float | None
    progress: bool

    def __post_init__(self) -> None:
        is_sequence = np.iterable(self.depth) and not isinstance(self.depth, str)
        candidates = self.depth if is_sequence else [self.depth]
        if not (depths := sorted({as_count("depth", depth, minimum=0) for depth in candidates})):
            raise ValueError("depth is empty. Give one depth, or several to choose from.")
        object.__setattr__(self, "depth", tuple(depths))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. A new `max_share` or `budget` replaces either old one."""
        limits: dict[str, Any] = dict.fromkeys(["max_share", "budget"])
        has_new_limit = any(changes.get(name) is not None for name in limits)
        return dataclasses.replace(self, **(limits if has_new_limit else {}) | changes)
