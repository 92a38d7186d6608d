"""The test oracle: exhaustive search over all trees in float64, independent of the package."""

import dataclasses
import itertools

import numpy as np


@dataclasses.dataclass
class Problem:
    """The arguments of `fit_tree`, with the exhaustive solvers for them."""

    x: np.ndarray
    rewards: np.ndarray
    categories: dict = dataclasses.field(default_factory=dict)
    weights: np.ndarray | None = None
    allowed: np.ndarray | None = None
    arms: np.ndarray | None = None
    min_leaf_size: int = 1
    min_arm_size: int = 0
    leaf_penalty: float = 0.0

    def __post_init__(self):
        weights = np.ones(len(self.x)) if self.weights is None else self.weights
        self.normalized_weights = weights / weights.sum()
        self.is_active = weights > 0
        self.weighted_rewards = self.rewards * self.normalized_weights[:, None]
        columns = (self._enumerate_splits(column_index) for column_index in range(self.x.shape[1]))
        self.splits = np.array([*itertools.chain(*columns)], bool).reshape(-1, len(self.x))

    @property
    def options(self):
        names = [field.name for field in dataclasses.fields(self)][2:]
        return {name: getattr(self, name) for name in names}

    @property
    def reward_range(self):
        return self.normalized_weights @ np.ptp(self.rewards, axis=1)

    def _enumerate_splits(self, column_index):
        """Return the left mask of every split on the column at `column_index`."""
        column = self.x[:, column_index]
        missing = np.isnan(column)
        values = np.unique(column[~missing])
        if column_index in self.categories:
            sizes = range(1, len(values) + 1)
            subsets = itertools.chain(*(itertools.combinations(values, k) for k in sizes))
            left_masks = [np.isin(column, subset) for subset in subsets]
        else:
            left_masks = [column <= value for value in values]
        return left_masks + [left | missing for left in left_masks if missing.any()]

    def compute_leaf_rewards(self, masks):
        """Return the rewards (masks, actions), with -inf for an infeasible leaf or action."""
        rewards = masks @ self.weighted_rewards
        if self.allowed is not None:
            rewards[masks @ ~self.allowed] = -np.inf
        rewards[masks.sum(axis=1) < self.min_leaf_size] = -np.inf
        for arm in range(self.rewards.shape[1] if self.min_arm_size else 0):
            rewards[(masks & (self.arms == arm)).sum(axis=1) < self.min_arm_size] = -np.inf
        return rewards

    def compute_optimum(self, depth, mask=None):
        """Return the maximum mean reward, net of leaf penalties, at `depth` on the `mask` rows."""
        mask = self.is_active if mask is None else mask
        value = self.compute_leaf_rewards(mask[None]).max()
        if depth == 0 or len(self.splits) == 0:
            return value
        if depth == 1:
            sides = [
                self.compute_leaf_rewards(mask & side).max(1)
                for side in (self.splits, ~self.splits)
            ]
        else:
            left_masks = np.unique(self.splits & mask, axis=0)
            sides = [
                [self.compute_optimum(depth - 1, m) for m in side]
                for side in (left_masks, mask & ~left_masks)
            ]
        return max(value, np.add(*sides).max() - self.leaf_penalty)

    def compute_pareto_frontier(self, depth, spend, mask=None):
        """Return the Pareto-optimal (spend, value) pairs over all trees of `depth`."""
        mask = self.is_active if mask is None else mask
        points = [
            np.c_[
                (mask * self.normalized_weights) @ spend, self.compute_leaf_rewards(mask[None])[0]
            ]
        ]
        for left in np.unique(self.splits & mask, axis=0) if depth else []:
            sides = [
                self.compute_pareto_frontier(depth - 1, spend, side)
                for side in (left, mask & ~left)
            ]
            points.append((sides[0][:, None] + sides[1]).reshape(-1, 2) - [0, self.leaf_penalty])
        points = np.concatenate(points)
        points = points[np.lexsort((-points[:, 1], points[:, 0]))]
        previous_max = np.r_[-np.inf, np.maximum.accumulate(points[:-1, 1])]
        return points[points[:, 1] > previous_max]

    def evaluate_tree(self, tree):
        """Return the objective of `tree` from its predictions, asserting that it is feasible."""
        leaves, actions = np.asarray(tree.leaf(self.x)), np.asarray(tree.predict(self.x))
        nonempty_leaves = np.unique(leaves[self.is_active])
        assert len(nonempty_leaves) == (np.asarray(tree.action) >= 0).sum(), "a leaf has no rows"
        masks = (leaves == nonempty_leaves[:, None]) & self.is_active
        leaf_rewards = self.compute_leaf_rewards(masks)[
            np.arange(len(nonempty_leaves)), actions[masks.argmax(axis=1)]
        ]
        assert np.isfinite(leaf_rewards).all(), "a leaf breaks a constraint"
        assert np.isclose(tree.value, leaf_rewards.sum(), rtol=1e-5, atol=1e-6 * self.reward_range)
        return leaf_rewards.sum() - self.leaf_penalty * (len(nonempty_leaves) - 1)


def make_random_features(rng, row_count, levels):
    """Return one column per entry of `levels`, with that many values; zero means continuous."""
    columns = [rng.permutation(row_count) % k if k else rng.normal(size=row_count) for k in levels]
    return np.array(columns, float).reshape(-1, row_count).T


def make_random_problem(seed, row_count, levels, action_count=2, options=()):
    """Return a random `Problem` that uses each `fit_tree` feature named in `options`."""
    rng = np.random.default_rng(seed)
    x = make_random_features(rng, row_count, levels)
    rewards = rng.normal(size=(row_count, action_count)) + rng.normal(size=action_count) / 4
    if seed % 2:  # ties between trees, and duplicate rows
        rewards = np.round(rewards)
        x[-2:], rewards[-2:] = x[0], rewards[0]
    arguments = {}
    if "missing" in options:
        x[rng.random(x.shape) < 0.15] = np.nan
    if "categories" in options:
        arguments["categories"] = {len(levels) - 1: levels[-1]}
    if "weights" in options:
        arguments["weights"] = rng.exponential(size=row_count) * (rng.random(row_count) > 0.1)
    if "allowed" in options:
        arguments["allowed"] = rng.random((row_count, action_count)) > 0.06
        arguments["allowed"][:, 0] |= seed % 3 > 0
        arguments["allowed"][~arguments["allowed"].any(axis=1), 0] = True
    if "min_leaf_size" in options:
        arguments["min_leaf_size"] = int(rng.integers(2, row_count // 4))
    if "min_arm_size" in options:
        arguments |= {
            "arms": rng.integers(action_count, size=row_count),
            "min_arm_size": 1 + seed % 3,
        }
    if "leaf_penalty" in options:
        arguments["leaf_penalty"] = rng.uniform(0, 0.08)
    return Problem(x, rewards, **arguments)
