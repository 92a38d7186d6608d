"""Control flow that runs in Python for NumPy arrays and as `jax.lax` primitives for JAX arrays."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Boolean, has_jax_array, xp

T = TypeVar("T")


def stack_trees(trees: Iterable[T]) -> T:
    """Stack the corresponding leaves of `trees` along a new leading axis."""
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *trees)


def map_leading_axis(function: Callable[[Any], T], inputs: Any) -> T:
    """Map `function` over the leading axis of every leaf of `inputs`, and stack the results."""
    leaves, structure = jax.tree.flatten(inputs)
    if has_jax_array(leaves):
        return jax.lax.map(function, inputs)
    return stack_trees(
        function(jax.tree.unflatten(structure, slices)) for slices in zip(*leaves, strict=True)
    )


def fori_loop(iteration_count: Any, step: Callable[[Any, Any], T], state: Any) -> T:
    """Apply `state = step(index, state)` for each index in `range(iteration_count)`.

    In JAX, `step` is rematerialized, so reverse mode stores only the states.
    """
    if has_jax_array(jax.tree.leaves((iteration_count, state))):
        return jax.lax.fori_loop(0, iteration_count, jax.checkpoint(step, prevent_cse=False), state)
    for index in range(iteration_count):
        state = step(index, state)
    return state


def while_loop(should_continue: Callable[[T], Boolean], step: Callable[[T], T], state: T) -> T:
    """Apply `step` to `state` while `should_continue(state)` is true."""
    if has_jax_array(jax.tree.leaves(state)):
        return jax.lax.while_loop(should_continue, step, state)
    while should_continue(state):
        state = step(state)
    return state


def iterate_function(step: Callable[[Any], Array], state: Array, iteration_count: int) -> Array:
    """Apply `step` to `state` `iteration_count` times.

    The loop runs in Python until `state` becomes a JAX array, and in `lax.fori_loop` afterward.
    """
    while iteration_count and not isinstance(state, jax.Array):
        state, iteration_count = step(state), iteration_count - 1
    return (
        jax.lax.fori_loop(0, iteration_count, lambda _, state: step(state), state)
        if iteration_count
        else state
    )


def cond(condition: Boolean, true_function: Callable[[], T], false_function: Callable[[], T]) -> T:
    """Return `true_function()` if `condition` is true, else `false_function()`."""
    if has_jax_array([condition]):
        return jax.lax.cond(condition, true_function, false_function)
    return true_function() if condition else false_function()


def select(
    condition: Boolean, true_function: Callable[[], Array], false_function: Callable[[], Array]
) -> Array:
    """Return the same result as `cond`, for branches cheap enough that JAX can evaluate both."""
    if has_jax_array([condition]):
        return jnp.where(condition, true_function(), false_function())
    return true_function() if condition else false_function()


def arange_like(stop: int, like: Any, start: int = 0) -> Array:
    """Return `arange(start, stop)`, in JAX if `like` has a JAX leaf so that loops stay rolled."""
    return (jnp if has_jax_array(jax.tree.leaves(like)) else np).arange(start, stop, dtype=np.int32)
