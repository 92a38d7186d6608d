"""Soft decision trees, whose probabilistic splits and leaves make the value differentiable.

Each node samples a feature, and then a side with a probability that is logistic in that feature. A
soft tree is thus a distribution over deterministic trees, and `harden` takes the most probable
split at each node.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Key, sum_by_code, xp
from jaxpolicy.backend.batching import vmap_rows
from jaxpolicy.backend.host import promote_to_float, to_device, to_host
from jaxpolicy.core.checks import Checks, as_count, as_rows
from jaxpolicy.core.networks import Scaler
from jaxpolicy.core.pytree import Partitioned, pytree, static_field
from jaxpolicy.core.status import Status
from jaxpolicy.trees.assembly import build_tree_from_leaves
from jaxpolicy.trees.features import (
    index_category_counts,
    is_category,
    rank_features,
    read_category_counts,
)
from jaxpolicy.trees.heaps import descend_heap, is_descendant
from jaxpolicy.trees.limits import check_search_size
from jaxpolicy.trees.rewards import WeightedRewards, compute_mean_reward, read_rewards
from jaxpolicy.trees.soft import SoftPolicy, center_features, fit_scaler
from jaxpolicy.trees.tree import LEAF, Tree

_INITIAL_LOGIT = 5.0  # the logit of each choice that `from_tree` copies from a tree
_EXTREME_THRESHOLD = 1e4  # in standard deviations, for a split on missingness alone


@pytree
class Gates:
    """The parameters of a soft tree, with nodes in heap order. Side logits are for going left."""

    feature: Array  # (nodes, features): logits
    threshold: Array  # (nodes, features), standardized
    log_sharpness: Array  # (nodes, 1)
    missing: Array  # (nodes, features)
    category: Array  # (nodes, features, categories)
    action: Array  # (leaves, actions): logits


@pytree
class _Router:
    """The `apply` function of a soft tree, which maps `Gates` and a row to log probabilities."""

    scaler: Scaler
    categories: tuple[int, ...] = static_field()

    def compute_left_logits(self, gates: Gates, row: Array) -> Array:
        """Return the logit of `row` going left, of shape (nodes, features)."""
        value = self.scaler.standardize_inputs(row)
        logits, is_known = jnp.exp(gates.log_sharpness) * (gates.threshold - value), ~jnp.isnan(row)
        if any(self.categories):
            counts = np.array(self.categories)
            is_known = jnp.where(counts > 0, is_category(row, counts), is_known)
            category_logits = gates.category[
                :, np.arange(len(row)), jnp.where(is_known, row, 0).astype(int)
            ]
            logits = jnp.where(counts > 0, category_logits, logits)
        return jnp.where(is_known, logits, gates.missing)

    def __call__(self, gates: Gates, row: Array) -> Array:
        left = jax.nn.softmax(gates.feature) * jax.nn.sigmoid(self.compute_left_logits(gates, row))
        left, reach_probability = left.sum(axis=1), jnp.ones(1, row.dtype)
        while len(reach_probability) < len(gates.action):
            level_left = left[len(reach_probability) - 1 :][: len(reach_probability)]
            reach_probability = jnp.stack(
                [reach_probability * level_left, reach_probability * (1 - level_left)], axis=1
            ).ravel()
        probabilities = (reach_probability[:, None] * jax.nn.softmax(gates.action)).sum(axis=0)
        return jnp.log(jnp.maximum(probabilities, 1e-12))


@pytree
class SoftTree(SoftPolicy):
    """A soft decision tree. Construct it with `random` or `from_tree`; see `train_policy`."""

    @staticmethod
    def random(
        key: Key,
        x: Any,
        actions: int = 2,
        depth: int = 2,
        categories: Mapping[int, int] | None = None,
    ) -> "SoftTree":
        """Return a randomly initialized soft tree whose action probabilities are near uniform.

        `x` sets the feature scales, and `categories` is as for `fit_tree`.
        """
        x, depth = as_rows("x", x, ndim=2), as_count("depth", depth, minimum=1)
        check_search_size(depth, len(x), as_count("actions", actions, minimum=2))
        checks = Checks()
        counts = read_category_counts(x, categories or {}, checks)
        (router, offsets), split_shape = _fit_router(x, counts, checks), (2**depth - 1, x.shape[1])
        shapes = (
            split_shape,
            split_shape,
            (split_shape[0], 1),
            split_shape,
            (*split_shape, max(counts)),
            (2**depth, actions),
        )
        noise = (
            0.5 * jax.random.normal(key, shape, offsets.dtype)
            for key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        )
        gates = Gates(*noise)
        gates = dataclasses.replace(gates, log_sharpness=jnp.ones_like(gates.log_sharpness))
        return SoftTree(
            Partitioned.from_tree(gates),
            Partitioned.from_tree(router),
            offsets,
            jnp.asarray(checks.status),
        )

    @staticmethod
    def from_tree(tree: Tree, x: Any, actions: int = 2, softness: Any = 0.1) -> "SoftTree":
        """Return a soft approximation of `tree`, which was fit to `x`.

        `softness` is the scale of each logistic split, in standard deviations of its feature.
        """
        x = as_rows("x", x, ndim=2)
        leaf, checks = tree.leaf(x), Checks()
        checks.record_status(tree.status)
        message = f"tree has action indices above {actions - 1}. Pass the action count as actions=."
        checks.require(to_host(tree.action).max() < actions, Status.BAD_ACTION, message)
        checks.require(softness > 0, Status.BAD_OPTION, "softness must be positive.")
        as_count("The tree's depth", tree.depth, minimum=1)
        router, offsets = _fit_router(x, tree.categories, checks)
        gates = _soften_tree(
            tree, router, center_features(x, offsets), leaf, np.arange(actions), softness
        )
        return SoftTree(
            Partitioned.from_tree(gates),
            Partitioned.from_tree(router),
            offsets,
            jnp.asarray(checks.status),
        )

    def harden(self, x: Any, rewards: WeightedRewards | Any, *, weights: Any = None) -> Tree:
        """Return the uncertified `Tree` with the most probable splits and the best leaf actions.

        The leaf actions maximize the mean of `rewards` on `x`, under the sampling `weights`.
        """
        checks, router = Checks(), self.apply.tree
        assert isinstance(router, _Router)
        features = rank_features(x, index_category_counts(router.categories))
        checks.record_status(self.status)
        checks.record_status(features.status)
        rewards, weights = read_rewards(rewards, weights, len(features), checks)
        rewards = checks.require_finite("rewards", promote_to_float(rewards), weights[:, None] > 0)
        if rewards.shape[1] != (action_count := self.parameters.action.shape[1]):
            raise ValueError(
                f"rewards has {rewards.shape[1]} columns, but there are {action_count} actions."
            )
        feature, leaf = to_host(
            _route_rows(self.parameters, router, center_features(x, self.offsets))
        )

        dtype = self.parameters.action.dtype
        sums = [sum_by_code(leaf, weights * column, len(feature) + 1) for column in rewards.T]
        actions = xp.stack(sums).argmax(axis=0).astype(np.int32)
        codes = xp.stack([column.codes for column in features.columns])
        tree = build_tree_from_leaves(
            features, codes, feature, feature, leaf, actions, weights, dtype
        )
        value = compute_mean_reward(rewards, weights, xp.take(actions, leaf), checks.status)
        max_value = compute_mean_reward(rewards, weights, rewards.argmax(axis=1), checks.status)
        value, gap = value.astype(dtype), (max_value - value).astype(dtype)
        return to_device(dataclasses.replace(tree, status=checks.status, value=value, gap=gap))


def _fit_router(x: Any, categories: tuple[int, ...], checks: Checks) -> tuple[_Router, Array]:
    scaler, offsets = fit_scaler(x, checks)
    return _Router(scaler, categories), offsets * (np.array(categories) == 0)


@jax.jit
def _route_rows(gates: Gates, router: _Router, x: Array) -> tuple[Array, Array]:
    """Return each node's most probable feature, and the leaf that each row of `x` then reaches."""
    feature, internal_count = gates.feature.argmax(axis=1).astype("int32"), len(gates.feature)

    def find_leaf(row: Array) -> Array:
        goes_right = router.compute_left_logits(gates, row)[np.arange(internal_count), feature] < 0
        root, depth = jnp.int32(0), internal_count.bit_length()
        return (
            descend_heap(lambda node: (node < internal_count, goes_right[node]), root, depth)
            - internal_count
        )

    return feature, vmap_rows(find_leaf, x)


@jax.jit
def _soften_tree(
    tree: Tree, router: _Router, x: Array, leaf: Array, actions: Array, softness: Array
) -> Gates:
    """Return the `Gates` that approximate `tree`, given the `leaf` of each row of `x`."""
    internal_count = 2**tree.depth - 1
    feature, action = tree.feature[:internal_count], tree.action
    for _ in range(tree.depth):  # propagate each leaf's action to its descendants
        action = jnp.where(
            action < 0, action[jnp.maximum(jnp.arange(len(action)) - 1, 0) // 2], action
        )

    def compute_midpoint(node: Array) -> Array:
        """Return the standardized midpoint between the closest rows on the two sides of `node`."""
        values = jnp.where(jnp.isnan(x), jnp.nan, router.scaler.standardize_inputs(x))[
            :, feature[node]
        ]
        left, right = (is_descendant(leaf, 2 * node + side) for side in (1, 2))
        low = jnp.nanmax(values, where=left, initial=-_EXTREME_THRESHOLD)
        return (low + jnp.nanmin(values, where=right, initial=_EXTREME_THRESHOLD)) / 2

    def to_logit(is_chosen: Array) -> Array:
        return jnp.where(is_chosen, _INITIAL_LOGIT, -_INITIAL_LOGIT).astype(x.dtype) / 2

    is_split_feature = (feature[:, None] == np.arange(x.shape[1])) & (feature[:, None] != LEAF)
    return Gates(
        feature=to_logit(is_split_feature),
        threshold=jnp.where(
            is_split_feature, jax.lax.map(compute_midpoint, jnp.arange(internal_count))[:, None], 0
        ),
        log_sharpness=jnp.full((internal_count, 1), -jnp.log(softness), x.dtype),
        missing=2 * is_split_feature * to_logit(tree.missing_left[:internal_count, None]),
        category=2
        * is_split_feature[..., None]
        * to_logit(tree.category_left[:internal_count, None]),
        action=to_logit(action[internal_count:, None] == actions),
    )
