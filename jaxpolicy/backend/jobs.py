"""A loop over independent jobs: in threads when called eagerly, and rolled when traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxpolicy.backend.host import is_inside_trace, to_host
from jaxpolicy.backend.loops import stack_trees
from jaxpolicy.backend.threads import map_in_threads

T = TypeVar("T")


def map_jobs(run_job: Callable[..., T], *arrays: Any, thread_count: int = 1) -> T:
    """Return the stacked results of `run_job` on each entry of the leading axis of `arrays`."""
    if is_inside_trace():
        return jax.lax.map(lambda job: run_job(*job), arrays)
    jobs = zip(*to_host(arrays), strict=True)
    return stack_trees(map_in_threads(lambda job: to_host(run_job(*job)), jobs, thread_count))
