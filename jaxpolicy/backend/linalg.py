"""Solvers and factorizations for small symmetric matrices, tuned for LAPACK on a CPU."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
import threadpoolctl

from jaxpolicy.backend.arrays import Array, has_jax_array, matmul
from jaxpolicy.backend.platforms import get_platform

_blas_lock, _blas_limit, _blas_user_count = threading.Lock(), contextlib.ExitStack(), 0


def solve_positive_definite(matrix: Array, right_side: Array) -> Array:
    """Solve `matrix @ x = right_side`, returning NaN unless `matrix` is positive definite.

    Derivatives come from implicit differentiation of the linear system.
    """
    if not has_jax_array([matrix, right_side]):
        lapack_solve = scipy.linalg.get_lapack_funcs("posv", (matrix,))
        _, solution, has_failed = lapack_solve(matrix.T, right_side, lower=True)
        return solution * np.nan if has_failed else solution

    def solve_by_cholesky(matrix: jax.Array, right_side: Array) -> Array:
        return jax.scipy.linalg.cho_solve((jax.lax.linalg.cholesky(matrix), True), right_side)

    # Two batched LAPACK calls at once can deadlock a small thread pool in jaxlib 0.10.
    solve: Any = (
        solve_by_cholesky
        if get_platform().is_accelerator
        else jax.custom_batching.sequential_vmap(solve_by_cholesky)
    )
    return jax.lax.custom_linear_solve(
        functools.partial(matmul, matrix),
        jnp.asarray(right_side),
        lambda _, right_side: solve(matrix, right_side),
        symmetric=True,
    )


def compute_inverse_cholesky(matrices: Array) -> Array:
    """Return the inverse lower Cholesky factors of positive definite `matrices` (..., n, n)."""
    if has_jax_array([matrices]):
        identity = jnp.broadcast_to(identity_like(matrices), matrices.shape)
        return jax.scipy.linalg.solve_triangular(
            jnp.linalg.cholesky(matrices), identity, lower=True
        )
    try:
        return np.tril(np.linalg.inv(np.linalg.cholesky(matrices)))
    except np.linalg.LinAlgError:
        return matrices * np.nan


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of symmetric `matrix`, or NaN if it is not finite."""
    if has_jax_array([matrix]):
        return jnp.linalg.eigh(matrix)
    return np.linalg.eigh(matrix) if np.isfinite(matrix).all() else (matrix[0] * np.nan, matrix)


def identity_like(matrix: Array) -> Array:
    return (jnp if has_jax_array([matrix]) else np).eye(matrix.shape[-1], dtype=matrix.dtype)


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since idle ones busy-wait on XLA's cores.

    The limit is process-wide, so concurrent calls share it and the last to finish lifts it.
    """
    global _blas_user_count
    with _blas_lock:
        if not _blas_user_count:
            _blas_limit.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _blas_user_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_user_count -= 1
            if not _blas_user_count:
                _blas_limit.close()


@functools.cache
def _get_threadpool_controller() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  (JAX uses SciPy's LAPACK and loads it lazily)

    return threadpoolctl.ThreadpoolController()
