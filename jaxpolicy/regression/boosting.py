"""Gradient-boosted trees that correct another fit, with early stopping on validation rows.

The trees are oblivious: all nodes of a level use the same split. Such trees resist overfitting and
are evaluated without branching.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.derivatives import with_surrogate_derivative
from jaxpolicy.backend.host import dispatch_on_backend, stop_gradient
from jaxpolicy.backend.kernels import (
    compute_histograms,
    get_active_indices,
    replace_where,
    set_at,
    take_columns,
)
from jaxpolicy.backend.loops import fori_loop, while_loop
from jaxpolicy.core.moments import compute_weighted_mean
from jaxpolicy.core.pytree import pytree
from jaxpolicy.regression.families import LinearOrLogistic
from jaxpolicy.regression.steps import assign_normal_bins

_BIN_COUNT = 64
_DEPTH = 4
_MAX_TREE_COUNT = 96
# Rounds without improvement that stop boosting, before and after the gain reaches `_MIN_GAIN`.
_INITIAL_EARLY_STOPPING_ROUNDS, _EARLY_STOPPING_ROUNDS = 3, 8
_LEARNING_RATE = 0.4
_LEAF_RIDGE = 5.0
_MIN_GAIN = 3.0  # in multiples of the mean deviance per row; a smaller gain is not significant


@pytree
class BoostedTrees:
    """An ensemble of oblivious trees, of which the first `tree_count` are active."""

    variable: Array  # (trees, depth)
    last_left_bin: Array  # (trees, depth)
    leaf_values: Array  # (trees, 2**depth); zero for inactive trees
    tree_count: Array

    @dispatch_on_backend
    def __call__(self, standardized: Array) -> Array:
        """Return the prediction for `standardized`, of shape (variables,) or (rows, variables)."""
        predict = with_surrogate_derivative(
            lambda trees, bins: trees.sum_predictions(trees.tree_count, bins),
            lambda trees, bins: trees.sum_predictions(_MAX_TREE_COUNT, bins),
        )
        return predict(self, _bin_features(standardized).T)

    def compute_leaf_indices(self, tree_index: Any, bins: Array) -> Any:
        variable, threshold = self.variable[tree_index], self.last_left_bin[tree_index]
        return sum(
            (bins[variable[k]] > threshold[k]).astype(np.uint8) * np.uint8(1 << k)
            for k in range(_DEPTH)
        )

    def sum_predictions(self, tree_count: Array, bins: Array) -> Array:
        """Return the sum of the first `tree_count` trees at `bins`, of shape (variables, ...)."""

        def add_prediction(tree_index: Array, total: Array) -> Array:
            leaf_indices = self.compute_leaf_indices(tree_index, bins)
            return total + self.leaf_values[tree_index].take(leaf_indices, mode="clip")

        return fori_loop(tree_count, add_prediction, xp.zeros_like(bins[0], self.leaf_values.dtype))


class _BoostingState(NamedTuple):
    trees: BoostedTrees
    round_count: Array
    predictor: Array
    best_loss: Array


@dispatch_on_backend
def fit_boosted_trees(
    standardized: Array,
    y: Array,
    offset: Array,
    weights: Array,
    is_validation: Array,
    family: LinearOrLogistic,
) -> BoostedTrees:
    """Fit trees on `standardized` (rows, variables) to add to the linear predictor `offset`.

    `weights` sum to the effective sample size. Rows marked `is_validation` are used only for early
    stopping.
    """
    chex.assert_shape([y, offset, weights, is_validation], standardized.shape[:1])
    bins, training_weights = _bin_features(standardized).T, xp.where(is_validation, 0, weights)
    trees = _grow_ensemble(bins, *stop_gradient((y, offset, weights, training_weights)), family)
    get_leaf_values = with_surrogate_derivative(
        lambda trees, *_: trees.leaf_values, _refit_leaf_values
    )
    leaf_values = get_leaf_values(trees, bins, y, offset, training_weights, family)
    return dataclasses.replace(trees, leaf_values=leaf_values)


def _grow_ensemble(
    bins: Array,
    y: Array,
    offset: Array,
    weights: Array,
    training_weights: Array,
    family: LinearOrLogistic,
) -> BoostedTrees:
    training_rows = get_active_indices(training_weights > 0)
    validation_rows = get_active_indices(weights > training_weights)
    training_bins, validation_y = take_columns(bins, training_rows), y[validation_rows]
    validation_weights = (weights - training_weights)[validation_rows]

    def compute_validation_loss(predictor: Array) -> Array:
        # Subtract the initial deviance by row, so that small gains are not lost in rounding.
        deviance = family.compute_deviance(predictor[validation_rows], validation_y)
        return (validation_weights * (deviance - initial_deviance[validation_rows])).sum()

    def add_tree(state: _BoostingState) -> _BoostingState:
        derivatives = _compute_weighted_derivatives(
            family,
            state.predictor[training_rows],
            y[training_rows],
            training_weights[training_rows],
        )
        tree = BoostedTrees(*_grow_tree(training_bins, derivatives), state.trees.tree_count)
        leaf_indices = tree.compute_leaf_indices(..., bins)
        predictor = state.predictor + tree.leaf_values.take(leaf_indices, mode="clip")
        loss, previous = compute_validation_loss(predictor), state.trees
        trees = BoostedTrees(
            set_at(previous.variable, state.round_count, tree.variable),
            set_at(previous.last_left_bin, state.round_count, tree.last_left_bin),
            set_at(previous.leaf_values, state.round_count, tree.leaf_values),
            xp.where(loss < state.best_loss, state.round_count + 1, previous.tree_count),
        )
        return _BoostingState(
            trees, state.round_count + 1, predictor, xp.minimum(loss, state.best_loss)
        )

    def should_continue(state: _BoostingState) -> Array:
        extra_rounds = xp.where(
            -state.best_loss > min_gain, _EARLY_STOPPING_ROUNDS, _INITIAL_EARLY_STOPPING_ROUNDS
        )
        max_rounds = xp.minimum(state.trees.tree_count + extra_rounds, _MAX_TREE_COUNT)
        return state.round_count < max_rounds

    initial_deviance, zero = family.compute_deviance(offset, y), np.zeros((), np.int32)
    min_gain = _MIN_GAIN * compute_weighted_mean(initial_deviance, weights)
    splits = np.zeros((_MAX_TREE_COUNT, _DEPTH), np.int32)
    empty = BoostedTrees(splits, splits, np.zeros((_MAX_TREE_COUNT, 2**_DEPTH), y.dtype), zero)
    state = while_loop(
        should_continue, add_tree, _BoostingState(empty, zero, offset, np.zeros((), y.dtype))
    )
    tree_count = xp.where(-state.best_loss > min_gain, state.trees.tree_count, 0)
    is_active = np.arange(_MAX_TREE_COUNT)[:, None] < tree_count
    leaf_values = xp.where(is_active, state.trees.leaf_values, 0)
    return dataclasses.replace(state.trees, leaf_values=leaf_values, tree_count=tree_count)


def _refit_leaf_values(
    trees: BoostedTrees,
    bins: Array,
    y: Array,
    offset: Array,
    training_weights: Array,
    family: LinearOrLogistic,
) -> Array:
    """Recompute `trees.leaf_values` as a differentiable function of the data, given the splits."""

    @jax.checkpoint
    def refit_tree(predictor: Array, tree_index: Array) -> tuple[Array, Array]:
        leaf_indices = trees.compute_leaf_indices(tree_index, bins)
        derivatives = _compute_weighted_derivatives(family, predictor, y, training_weights)
        (sums,) = compute_histograms(leaf_indices[None], derivatives, 2**_DEPTH)
        leaf_values = jnp.where(
            tree_index < trees.tree_count, _LEARNING_RATE * _compute_newton_steps(*sums), 0
        )
        return predictor + leaf_values[leaf_indices], leaf_values

    return jax.lax.scan(refit_tree, offset, jnp.arange(_MAX_TREE_COUNT))[1]


def _compute_weighted_derivatives(
    family: LinearOrLogistic, predictor: Array, y: Array, weights: Array
) -> Array:
    """Return the log likelihood's gradient and curvature times `weights`, of shape (2, rows)."""
    return weights * xp.stack(family(predictor, y))


def _compute_newton_steps(gradients: Array, curvatures: Array) -> Array:
    return gradients / (curvatures + _LEAF_RIDGE)


def _grow_tree(bins: Array, derivatives: Array) -> tuple[Array, Array, Array]:
    """Grow one tree greedily, and return its split variables, split bins and leaf values."""
    node_count = 2 ** (_DEPTH - 1)

    def split_level(level: Array, state: tuple) -> tuple:
        node, variables, thresholds, _ = state
        sums = compute_histograms(
            bins + node.astype(np.int16) * _BIN_COUNT, derivatives, node_count * _BIN_COUNT
        )
        left = xp.cumsum(sums.reshape(-1, 2, node_count, _BIN_COUNT), axis=-1)
        child_sums = xp.concatenate([left, left[..., -1:] - left], axis=2)
        steps = _compute_newton_steps(child_sums[:, 0], child_sums[:, 1])
        gains = (steps * child_sums[:, 0]).sum(axis=1)
        variable, threshold = xp.divmod(gains.argmax().astype(np.int32), _BIN_COUNT)
        node = node + ((bins[variable] > threshold).astype(np.int16) << level).astype(np.int16)
        return (
            node,
            set_at(variables, level, variable),
            set_at(thresholds, level, threshold),
            steps[variable, :, threshold],
        )

    zeros = np.zeros(_DEPTH, np.int32)
    initial = xp.zeros_like(bins[0]), zeros, zeros, np.zeros(2 * node_count, derivatives.dtype)
    _, variables, thresholds, steps = fori_loop(_DEPTH, split_level, initial)
    return variables, thresholds, _LEARNING_RATE * steps


def _bin_features(standardized: Array) -> Array:
    """Return the bin index of each value in `standardized`. Bin 0 is reserved for NaN."""
    bins = 1 + assign_normal_bins(standardized, _BIN_COUNT - 1)
    return replace_where(xp.isnan(standardized), 0, bins).astype(np.int16)
