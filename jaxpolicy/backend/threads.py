"""Concurrent execution of independent calls in threads. XLA and NumPy release the GIL."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxpolicy.backend.host import with_numpy_promotion
from jaxpolicy.backend.linalg import limit_blas_threads
from jaxpolicy.backend.progress import get_progress_callback

T = TypeVar("T")


def map_in_threads(
    function: Callable[[Any], T], items: Iterable[Any], thread_count: int
) -> list[T]:
    """Map `function` over `items` in `thread_count` threads, reporting progress per item."""
    advance_progress = get_progress_callback()

    def process_item(item: Any) -> T:
        result = function(item)
        advance_progress()
        return result

    with limit_blas_threads():
        if thread_count == 1:
            return [*map(process_item, items)]
        with ThreadPoolExecutor(thread_count) as pool:
            return map_on_executor(pool, process_item, items)


@contextlib.contextmanager
def run_in_background(function: Callable[[], Any]) -> Iterator[None]:
    """Run `function` in a background thread to warm a cache, discarding its result or exception."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_with_current_jax_config(function))
        yield


def map_on_executor(
    executor: Executor, function: Callable[[Any], T], items: Iterable[Any]
) -> list[T]:
    """Map `function` over `items` on `executor`, with the calling thread's JAX configuration."""
    return list(executor.map(_with_current_jax_config(function), items))


def _with_current_jax_config(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` to run with the calling thread's x64 mode and default device.

    JAX's configuration is thread-local, and any difference between threads causes recompilation.
    """
    has_x64 = jax.config.read("jax_enable_x64")
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    @with_numpy_promotion
    def call_with_config(*inputs: Any) -> T:
        with jax.enable_x64(has_x64), jax.default_device(device):
            return jax.block_until_ready(function(*inputs))

    return call_with_config
