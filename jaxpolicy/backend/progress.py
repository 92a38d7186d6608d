"""Progress bars, including a context-local bar that nested calls can advance."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

_progress_callback: contextvars.ContextVar[Callable[[], Any]] = contextvars.ContextVar("callback")


def get_progress_callback() -> Callable[[], Any]:
    """Return the callback that advances the current progress bar by one step, or a no-op."""
    return _progress_callback.get(lambda: None)


def create_progress_bar(
    is_shown: bool, iterable: Iterable[Any] | None = None, **options: Any
) -> Any:
    """Return a `tqdm` bar that appears after 3 seconds if `is_shown` and stderr is a terminal."""
    is_disabled = not is_shown or bool(os.environ.get("TQDM_DISABLE"))
    defaults: dict[str, Any] = {"delay": 3, "leave": False, "disable": is_disabled or None}
    return tqdm(iterable, **defaults | options)


@contextlib.contextmanager
def track_progress(
    description: str, is_shown: bool, step_count: int | None = None
) -> Iterator[None]:
    """Show a progress bar that `get_progress_callback` advances within this context.

    If `step_count` is None, as when it depends on intermediate results, only a counter is shown.
    """
    counter_options = {"bar_format": "{desc}: {n} steps done [{elapsed}]", "delay": 0}
    options: dict[str, Any] = {"total": step_count} if step_count else counter_options
    with create_progress_bar(is_shown, desc=description, **options) as bar:
        token = _progress_callback.set(bar.update)
        try:
            yield
        finally:
            _progress_callback.reset(token)
