"""The host boundary: operations that depend on whether a value is traced or concrete.

Concrete inputs are converted to NumPy arrays, then validated and centered in float64. The default
models are fit directly to those arrays. On return, `Checks` converts a failure status to an
exception. Eager drivers loop in Python where possible, so that they can report progress and be
interrupted.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxpolicy.backend.arrays import Array, Boolean, has_jax_array

P = ParamSpec("P")
T = TypeVar("T")

# A column whose |median| / spread exceeds this ratio would lose precision in float32.
_MAX_OFFSET_TO_SPREAD_RATIO = 32

_identity = jax.jit(lambda tree: tree)
with jax.core.eval_context():
    _EAGER_TRACE_STATE = jax.extend.core.get_opaque_trace_state()


def is_traced(*trees: Any) -> bool:
    """Return whether any leaf of `trees` is a JAX tracer."""
    return any(
        issubclass(leaf_type, Tracer) for leaf_type in set(map(type, jax.tree.leaves(trees)))
    )


def is_inside_trace() -> bool:
    """Return whether a JAX transformation is active, so that closures may capture tracers."""
    return jax.extend.core.get_opaque_trace_state() != _EAGER_TRACE_STATE


def with_numpy_promotion(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` to use NumPy-style rank and dtype promotion, whatever the caller has set."""

    @functools.wraps(function)
    def call_with_promotion(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return call_with_promotion


def dispatch_on_backend(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` to run in NumPy if all its array arguments are NumPy arrays, else in JAX.

    PRNG keys do not affect the choice, and an active trace selects JAX. As in JAX, invalid
    floating-point operations return NaN without a warning.
    """

    def is_on_device(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array) and leaf.dtype != np.uint32 and not is_key(leaf)

    def to_jax_leaf(leaf: Any) -> Any:
        return jnp.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

    @functools.wraps(function)
    def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> T:
        inputs = args, kwargs
        if is_inside_trace() or any(map(is_on_device, jax.tree.leaves(inputs))):
            inputs = jax.tree.map(to_jax_leaf, inputs)
        with np.errstate(all="ignore"):
            return function(*inputs[0], **inputs[1])

    return dispatch_call


def jit_unless_numpy(*static_argnames: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator like `dispatch_on_backend` that also jits the JAX path."""

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        compiled = jax.jit(function, static_argnames=static_argnames)

        @functools.wraps(function)
        def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> T:
            should_compile = has_jax_array(jax.tree.leaves((args, kwargs)))
            return (compiled if should_compile else function)(*args, **kwargs)

        return dispatch_on_backend(dispatch_call)

    return decorate_function


def is_key(leaf: Any) -> bool:
    """Return whether `leaf` is a typed PRNG key array."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf.dtype, np.dtype)


def to_host(tree: T) -> T:
    """Convert the concrete leaves of `tree` to NumPy arrays, except for PRNG keys."""

    def to_numpy_leaf(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Tracer) or is_key(leaf) else np.asarray(leaf)

    return jax.tree.map(to_numpy_leaf, tree)


def to_device(tree: T) -> T:
    """Transfer `tree` to the default device through a jitted identity function.

    This compiles once per shape and is then much faster than `as_jax`, so it suits padded arrays.
    """
    return _identity(tree)


def as_jax(tree: T) -> T:
    """Convert the leaves of `tree` to JAX arrays.

    Each leaf is converted separately, because under `vmap` a `device_put` call supports only one
    batch axis.
    """
    return jax.tree.map(jax.device_put, tree)


def stop_gradient(tree: T) -> T:
    """Apply `lax.stop_gradient` to the traced leaves of `tree`; host arrays stay on the host."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, Tracer) else x, tree)


def get_working_dtype(*arrays: Array) -> np.dtype:
    """Return the widest float dtype of `arrays`, at least float32, canonicalized for JAX."""
    float_dtypes = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    max_itemsize = max((dtype.itemsize for dtype in float_dtypes), default=8)
    return jax.dtypes.canonicalize_dtype(np.float64 if max_itemsize == 8 else np.float32)


def promote_to_float(array: Array) -> Array:
    """Cast `array` to the working dtype if traced, else to float64 for lossless centering."""
    return (
        array.astype(get_working_dtype(array))
        if is_traced(array)
        else np.asarray(array, np.float64)
    )


def is_concrete_scalar(scalar: Array) -> bool:
    """Return whether `scalar` is zero-dimensional and not traced."""
    return not is_traced(scalar) and not np.ndim(scalar)


def is_true_or_traced(condition: Boolean) -> bool:
    """Return False only if `condition` is concrete and false, so guarded work can be skipped."""
    return is_traced(condition) or bool(condition)


def run_eager_while_loop(
    should_continue: Callable[[T], Boolean], step: Callable[[T], T], state: T
) -> T:
    """Apply `step` to `state` while `should_continue(state)`, in Python unless inside a trace."""
    if is_inside_trace():
        return jax.lax.while_loop(should_continue, step, state)
    while should_continue(state):
        state = step(state)
    return state


def compute_centering_offsets(columns: Array) -> np.ndarray:
    """Return offsets of shape (2, column_count) that center `columns` before a cast to float32.

    For a concrete column whose median is large relative to its spread, the offsets are the high and
    low float32 parts of the median. They are zero for other columns, so that a row's outcome cannot
    affect its out-of-fold predictions, even through rounding.
    """
    offsets = np.zeros((2, columns.shape[1]))
    for j, column in enumerate([] if is_traced(columns) else columns.T):
        observed = column[~np.isnan(column)]
        if len(observed):
            minimum, low, median, high, maximum = np.quantile(observed, [0, 0.05, 0.5, 0.95, 1])
            if abs(median) > _MAX_OFFSET_TO_SPREAD_RATIO * (high - low or maximum - minimum):
                offsets[0, j] = np.float32(median)
                offsets[1, j] = np.float32(median - offsets[0, j])
    return offsets
