"""Array type aliases, and operations that dispatch to NumPy or JAX by operand type.

`xp.where(...)` and the other `xp` functions call `jax.numpy` if any operand is a JAX array, and
NumPy otherwise. Host arrays therefore keep 64-bit precision and trigger no compilation, and the
same code can be traced when an input is a tracer.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
Numeric: TypeAlias = Array | np.number | float  # an array or a scalar
Boolean: TypeAlias = Array | np.bool_ | bool
Key: TypeAlias = jax.Array

T = TypeVar("T")


def has_jax_array(operands: Iterable[Any]) -> bool:
    """Return whether any of `operands`, including nested lists and tuples, is a JAX array."""
    for operand in operands:
        if (operand_type := type(operand)) is not np.ndarray and (
            has_jax_array(operand)
            if operand_type in (list, tuple)
            else isinstance(operand, jax.Array)
        ):
            return True
    return False


class _DispatchingNamespace:
    """An array namespace whose functions call `jax.numpy` or NumPy, depending on their operands."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        jax_function, numpy_function = getattr(jnp, name), getattr(np, name)

        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            return (jax_function if has_jax_array(args) else numpy_function)(*args, **kwargs)

        setattr(self, name, dispatch_call)
        return dispatch_call


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _DispatchingNamespace()


def matmul(left: Any, right: Any) -> Any:
    """Return `left @ right`, at the highest precision if either is a JAX array."""
    if has_jax_array([left, right]):
        return jnp.matmul(left, right, precision="highest")  # GPUs default to TF32
    return np.matmul(left, right)


def promote_to_common_backend(tree: T) -> T:
    """Convert the leaves of `tree`, except slices, to JAX arrays if any leaf is a JAX array.

    This is required because a traced JAX array cannot index a NumPy array.
    """
    if not has_jax_array(jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, slice) else jnp.asarray(leaf), tree)


def sum_by_code(codes: Array, values: Array, length: int) -> Array:
    """Return the sum of `values` for each integer code in `codes`, with shape (length,)."""
    if has_jax_array([codes, values]):
        return jnp.bincount(codes, values, length=length)
    return np.bincount(codes, values, minlength=length)
