"""Minibatch training with optax, for networks and soft policies."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Key, Numeric
from jaxpolicy.backend.batching import vmap_rows
from jaxpolicy.core.checks import as_count, require_positive
from jaxpolicy.core.pytree import config, select_tree

T = TypeVar("T")

_STEPS_PER_VALIDATION = 20
_MAX_VALIDATION_ROWS = 8192
_GRADIENT_EPSILON = 1e-15


@config
class Training:
    """Optimization settings for training a model or a policy.

    Attributes:
        steps: The number of minibatch updates.
        batch_size: The number of rows per minibatch, sampled with replacement.
        learning_rate: The initial learning rate of the default optimizer, which is Adam with
            gradient clipping and cosine decay. Defaults to 0.01 for a model and 0.03 for a policy.
        weight_decay: The weight decay of the default optimizer. Defaults to 0. Like
            `learning_rate`, it may be traced.
        optimizer: An optax optimizer that replaces the default.
    """

    steps: int = 600
    batch_size: int = 256
    learning_rate: Array | None = None
    weight_decay: Array | None = None
    optimizer: Any = None

    def __post_init__(self) -> None:
        as_count("steps", self.steps, minimum=1)
        as_count("batch_size", self.batch_size, minimum=1)
        require_positive("learning_rate", self.learning_rate)
        has_hyperparameters = self.learning_rate is not None or self.weight_decay is not None
        if self.optimizer is not None and has_hyperparameters:
            raise ValueError(
                "learning_rate and weight_decay cannot be combined with optimizer. "
                "Set them on the optimizer instead."
            )


def train_parameters(
    key: Key,
    initial_parameters: T,
    row_loss: Callable[..., Array],
    rows: tuple[Array, ...],
    weights: Array,
    training: Training,
    is_held_out: Array | None = None,
    default_learning_rate: float = 0.01,
) -> T:
    """Minimize the weighted mean of `row_loss(parameters, *row)` over `rows`.

    Only the floating-point leaves of `initial_parameters` are updated. The result is the final
    parameters or, if `is_held_out` is given, those with the lowest loss on the held-out rows.
    `default_learning_rate` is the learning rate when `training` specifies none.
    """
    import optax  # slow to import, and most users never train

    learning_rate = (
        default_learning_rate if training.learning_rate is None else training.learning_rate
    )
    weight_decay = 0 if training.weight_decay is None else training.weight_decay
    schedule = optax.cosine_decay_schedule(learning_rate, training.steps)
    default_optimizer = optax.adamw(schedule, weight_decay=weight_decay, eps_root=_GRADIENT_EPSILON)
    optimizer = optax.with_extra_args_support(
        training.optimizer or optax.chain(optax.clip_by_global_norm(10.0), default_optimizer)
    )
    trainable, merge_leaves = _partition_float_leaves(initial_parameters)
    validation_mask = jnp.zeros(len(weights), bool) if is_held_out is None else is_held_out
    (training_indices, training_count), (validation_indices, validation_count) = (
        _get_indices_and_count((weights > 0) & mask) for mask in (~validation_mask, validation_mask)
    )

    def compute_mean_loss(trainable: Any, index: Array, mask: Numeric = 1) -> Array:
        parameters, batch_weights = merge_leaves(trainable), weights[index] * mask
        losses = vmap_rows(lambda *row: row_loss(parameters, *row), *(r[index] for r in rows))
        return (batch_weights * losses).sum() / batch_weights.sum()

    def run_step(state: tuple, step_index: Array) -> tuple[tuple, None]:
        sampled_indices = jax.random.randint(
            jax.random.fold_in(key, step_index), (training.batch_size,), 0, training_count, "int32"
        )
        compute_batch_loss = functools.partial(
            compute_mean_loss, index=training_indices[sampled_indices]
        )
        loss, gradient = jax.value_and_grad(compute_batch_loss)(state[0])
        gradient = jax.tree.map(_stop_gradient_near_zero, gradient)
        updates, optimizer_state = optimizer.update(
            gradient, state[1], state[0], value=loss, grad=gradient, value_fn=compute_batch_loss
        )
        new_state = optax.apply_updates(state[0], updates), optimizer_state
        return select_tree(step_index < training.steps, new_state, state), None

    @jax.checkpoint
    def run_segment(carry: tuple, step_indices: Array) -> tuple[tuple, None]:
        state, _ = jax.lax.scan(run_step, carry[0], step_indices)
        if is_held_out is None:
            return (state, state[0], carry[2]), None
        index = validation_indices[:_MAX_VALIDATION_ROWS]
        loss = compute_mean_loss(state[0], index, jnp.arange(len(index)) < validation_count)
        loss = loss.astype(weights.dtype)
        return (state, *select_tree(loss < carry[2], (state[0], loss), carry[1:])), None

    segment_count = -(-training.steps // _STEPS_PER_VALIDATION)
    step_indices = jnp.arange(segment_count * _STEPS_PER_VALIDATION).reshape(segment_count, -1)
    # If training diverges immediately, return NaN instead of the initial parameters.
    nan_parameters = jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), trainable)
    carry = (
        (trainable, optimizer.init(trainable)),
        nan_parameters,
        jnp.full((), jnp.inf, weights.dtype),
    )
    with jax.default_matmul_precision("highest"):
        return merge_leaves(jax.lax.scan(run_segment, carry, step_indices)[0][1])


def _get_indices_and_count(mask: Array) -> tuple[Array, Array]:
    """Return the indices where `mask` is true, zero-padded to `len(mask)`, and their count.

    Sampling from these indices makes minibatches independent of zero-weight rows.
    """
    return jnp.flatnonzero(mask, size=len(mask)), mask.sum(dtype="int32")


def _stop_gradient_near_zero(gradient: Array) -> Array:
    """Stop differentiation through the near-zero entries of `gradient`.

    Optimizers take the square root of the squared gradient, which is not differentiable at zero.
    """
    return jnp.where(
        jnp.abs(gradient) < _GRADIENT_EPSILON, jax.lax.stop_gradient(gradient), gradient
    )


def _partition_float_leaves(tree: T) -> tuple[T, Callable[[T], T]]:
    """Return `tree` with None for its non-float leaves, and a function that restores them."""

    # Convert scalars only in dicts, lists and tuples: a module's floats are hyperparameters.
    def as_array(item: Any) -> Any:
        return jnp.asarray(item) if isinstance(item, float | np.floating) else item

    tree = jax.tree.map(
        as_array, tree, is_leaf=lambda item: not isinstance(item, dict | list | tuple)
    )
    leaves, structure = jax.tree.flatten(tree)
    is_float = [
        isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)
        for leaf in leaves
    ]
    if not any(is_float):
        raise ValueError("parameters has no floating-point leaves, so nothing can be trained.")

    def merge_leaves(trainable: T) -> T:
        updated_leaves = iter(jax.tree.leaves(trainable))
        pairs = zip(is_float, leaves, strict=True)
        return jax.tree.unflatten(
            structure,
            [next(updated_leaves) if is_trainable else old for is_trainable, old in pairs],
        )

    pairs = zip(is_float, leaves, strict=True)
    trainable = [jnp.asarray(leaf) if is_trainable else None for is_trainable, leaf in pairs]
    return jax.tree.unflatten(structure, trainable), merge_leaves
