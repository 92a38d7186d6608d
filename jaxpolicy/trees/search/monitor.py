"""The mesh, thread pool, deadline and progress bar of a search. Traced searches are untimed."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpolicy.backend.arrays import Array, Numeric, xp
from jaxpolicy.backend.host import is_traced
from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.backend.progress import create_progress_bar
from jaxpolicy.backend.threads import map_on_executor
from jaxpolicy.trees.search.bisection import SearchState

_PROGRESS_DELAY_SECONDS = 3.0
_CHECK_INTERVAL_SECONDS = 0.05


def subtract_work(work_budget: Numeric, work_done: Numeric) -> Array:
    """Return `max(work_budget - work_done, 0)`, which is 0 if both are infinite.

    A search that passes its deadline reports infinite `work_done`.
    """
    return xp.where(work_done < work_budget, work_budget, 0) - xp.where(
        work_done < work_budget, work_done, 0
    )


class SearchMonitor:
    """Enforces the time limit and reports progress between the compiled steps of a search."""

    def __init__(
        self,
        depth: int,
        time_limit: float | None = None,
        is_limited: bool = False,
        progress: bool = False,
        mesh: Mesh | None = None,
        root_cuts: int | None = None,
    ) -> None:
        self.root_cuts = root_cuts
        self.mesh = mesh
        self.work_between_checks = _CHECK_INTERVAL_SECONDS * get_platform().search_speed
        self.is_limited = is_limited
        self.depth = depth
        self._first_step_end_time = math.inf  # most compilation has finished by then
        self._deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
        self._progress = progress
        self._bar_lock = threading.Lock()
        self._bar: Any = None
        self._root_state: SearchState | None = None
        self._executor = ThreadPoolExecutor(get_platform().thread_count)

    def __enter__(self) -> "SearchMonitor":
        return self

    def __exit__(
        self, *exception_info: type[BaseException] | BaseException | TracebackType | None
    ) -> None:
        self._deadline = -math.inf  # stops the worker threads after an interrupt
        self._executor.shutdown()
        if self._bar is not None:
            self._bar.close()

    def map_in_threads(self, function: Callable[[Any], Any], parts: list[Any]) -> list[Any]:
        return map_on_executor(self._executor, function, parts)

    @property
    def is_past_deadline(self) -> bool:
        return time.monotonic() > self._deadline

    def check_progress(self, search: SearchState, depth: int) -> SearchState:
        """Update the progress bar, and return `search`, stopped if the deadline has passed.

        A stopped search reports infinite work, which also stops the searches that enclose it.
        """
        if is_traced(search):
            return search
        jax.block_until_ready(search.is_running)
        if depth == self.depth:
            self._root_state = search
        self._first_step_end_time = min(self._first_step_end_time, time.monotonic())
        display_time = self._first_step_end_time + _PROGRESS_DELAY_SECONDS
        if self._progress and time.monotonic() >= display_time:
            with self._bar_lock:
                self._update_progress_bar()
        if self.is_past_deadline:
            return dataclasses.replace(search, work_done=np.float32(np.inf), is_running=np.False_)
        return search

    def _update_progress_bar(self) -> None:
        if self._bar is None:
            self._bar = create_progress_bar(
                True,
                desc=f"Searching depth-{self.depth} trees",
                total=1.0,
                miniters=0,
                delay=0,
                bar_format="{desc}: {percentage:3.0f}% of the regret is proved |{bar}| {elapsed}",
            )
        bound_fraction = 0.0
        if self._root_state is not None:
            bound, regret = self._root_state.best.bound.item(), self._root_state.best.regret.item()
            bound_fraction = min(max(bound / regret, 0), 1) if 0 < regret < math.inf else 0
        self._bar.update(bound_fraction - self._bar.n)
