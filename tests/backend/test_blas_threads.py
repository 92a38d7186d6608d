"""The process's BLAS thread count is restored after overlapping calls."""

import contextlib

import scipy.linalg  # noqa: F401  (loads the BLAS that JAX uses)
import threadpoolctl

from jaxpolicy.backend.linalg import limit_blas_threads


def get_thread_counts():
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}


def test_limit_lasts_until_the_last_overlapping_call_ends():
    with threadpoolctl.threadpool_limits(2, "blas"), contextlib.ExitStack() as second_call:
        with limit_blas_threads():
            second_call.enter_context(limit_blas_threads())
        assert get_thread_counts() == {1}
        second_call.close()
        assert get_thread_counts() == {2}
