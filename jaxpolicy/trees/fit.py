"""`fit_tree`, which finds the policy tree with the highest mean reward."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.batching import call_batchable
from jaxpolicy.backend.devices import is_multi_process, replicate_tree, validate_mesh
from jaxpolicy.backend.host import (
    get_working_dtype,
    is_inside_trace,
    promote_to_float,
    stop_gradient,
    to_device,
    with_numpy_promotion,
)
from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.core.checks import Checks, as_count, as_rows
from jaxpolicy.core.costs import compute_incremental_cost
from jaxpolicy.trees import constraints, limits
from jaxpolicy.trees.assembly import assemble_tree
from jaxpolicy.trees.features import Features, rank_features
from jaxpolicy.trees.rewards import WeightedRewards, compute_mean_reward, read_rewards
from jaxpolicy.trees.search.budget import find_tree_within_budget
from jaxpolicy.trees.search.monitor import SearchMonitor
from jaxpolicy.trees.search.splits import enumerate_splits
from jaxpolicy.trees.search.strategy import SearchResult, find_tree
from jaxpolicy.trees.tree import Tree


@with_numpy_promotion
def fit_tree(
    x: Any,
    rewards: WeightedRewards | Any,
    depth: int = 2,
    min_leaf_size: Any = 1,
    *,
    categories: Mapping[int, int] | None = None,
    weights: Any = None,
    cost: Any = None,
    allowed: Any = None,
    leaf_penalty: Any = 0.0,
    arms: Any = None,
    min_arm_size: Any = 0,
    max_share: Any = None,
    budget: Any = None,
    spend: Any = None,
    time_limit: float | None = None,
    work_limit: Any = None,
    root_cuts: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Tree:
    """Find the tree of at most `depth` whose actions have the highest mean reward.

    The search is exact up to depth 4. `tree.certified` states whether it proved optimality, and
    `tree.gap` is an upper bound on the optimality gap. It runs under `jit` and `vmap`, where
    infeasible constraints set `tree.status` instead of raising an error.

    Args:
        x: Features, (rows, features), or the result of `rank_features`. NaN is a missing value,
            and each split sends it to the side with the higher reward.
        rewards: `Scores`, or any array of shape (rows, actions).
        depth: The maximum number of splits from the root to a leaf.
        min_leaf_size: The minimum number of rows of positive weight in a leaf.
        categories: The categorical columns, as for `rank_features`.
        weights: Sampling weights. They multiply those that `Scores` carry.
        cost: Subtracted from the rewards: a scalar or one value per row, for every action but the
            first; or one value per action, or per row and action, relative to the first.
        allowed: Boolean, (rows, actions). No training row gets an action that it is not allowed.
        leaf_penalty: The minimum increase in mean reward per additional leaf.
        arms: The observed action of each row.
        min_arm_size: The minimum number of rows of each arm in a leaf.
        max_share: The maximum weighted fraction of rows with an action other than the first.
            With one value per action, each action is capped separately, and 1 means no cap.
        budget: The maximum weighted mean of `spend` per row.
        spend: The amount of `budget` that each action consumes, shaped like `cost`, which is its
            default. A negative value offsets other spend.
        time_limit: Seconds after which to return the best tree so far. Not for traced calls.
        work_limit: The same limit in row visits. A CPU performs a few billion per second.
        root_cuts: At depth 2, stop after about this many of the most promising root cuts for each
            feature. Unlike the two limits, it applies separately to each search under a budget.
        mesh: The devices to distribute the search over. Every process must make the same call.
        progress: Whether a search that lasts more than a few seconds shows a progress bar.

    Returns:
        A `Tree`.

    Examples:
        >>> tree = fit_tree([[1.0], [2.0], [3.0]], [[0, -1], [0, 2], [0, 1]], depth=1)
        >>> print(tree)
        if x[0] <= 1:
            action 0
        else:
            action 1

    References:
        Athey and Wager (2021), "Policy learning with observational data".
    """
    checks, mesh = Checks(), validate_mesh(mesh, x, rewards, weights)
    depth = as_count("depth", depth, minimum=0)
    if not isinstance(x, Features):
        x = as_rows("x", x, ndim=2)
    rewards, weights = read_rewards(rewards, weights, len(x), checks)
    row_count, action_count = rewards.shape
    limits.check_search_size(depth, row_count, action_count)
    if isinstance(x, Features) and categories is not None:
        raise ValueError("x is already ranked. Pass categories to rank_features instead.")
    features = x if isinstance(x, Features) else rank_features(stop_gradient(x), categories)
    checks.record_status(features.status)

    dtype, is_active = get_working_dtype(rewards), weights > 0
    banned = constraints.read_bans(allowed, is_active, action_count, checks)
    is_used = is_active[:, None] if banned is None else (is_active & ~banned).T
    rewards = checks.require_finite("rewards", promote_to_float(rewards), is_used)
    if cost is not None:
        rewards -= checks.require_finite(
            "cost", compute_incremental_cost(cost, row_count, action_count), is_used
        )
    count_constraints = constraints.read_min_counts(
        min_leaf_size, arms, min_arm_size, is_active, action_count, checks
    )
    leaf_penalty = constraints.read_nonnegative_scalar("leaf_penalty", leaf_penalty, checks)
    spend = cost if spend is None else spend
    fixed_rewards, fixed_weights, leaf_penalty = stop_gradient(
        (rewards.T.copy(), weights, leaf_penalty)
    )
    max_share, budget, spend = stop_gradient((max_share, budget, spend))
    objective, regret_unit = constraints.make_objective(
        fixed_rewards, fixed_weights, banned, count_constraints, leaf_penalty, depth, dtype
    )
    spend_budget = constraints.make_budget(
        max_share, budget, spend, fixed_weights, action_count, dtype, checks
    )
    splits = enumerate_splits(features, objective.rewards[:, :row_count], fixed_weights)

    work_budget = math.inf if work_limit is None else work_limit
    work_budget = constraints.read_nonnegative_scalar("work_limit", work_budget, checks).astype(
        np.float32
    )
    is_limited = time_limit is not None or work_limit is not None
    if root_cuts is not None:
        root_cuts = as_count("root_cuts", root_cuts, minimum=1)
    if not is_limited:
        limits.check_search_time(splits, objective, depth, spend_budget is not None)
    if time_limit is not None:
        if is_inside_trace():
            raise ValueError("time_limit is unsupported in a traced call. Use work_limit instead.")
        if is_multi_process(mesh):
            raise ValueError(
                "time_limit is unsupported on a multi-process mesh, whose clocks differ. "
                "Use work_limit instead."
            )
        time_limit = float(constraints.read_nonnegative_scalar("time_limit", time_limit, checks))

    @with_numpy_promotion  # `vmap` calls this function again after `fit_tree` returns
    def run_search(*inputs: Any, member_count: int) -> SearchResult:
        splits, objective, spend_budget, work_budget = inputs
        objective = dataclasses.replace(objective, member_count=member_count)
        with SearchMonitor(depth, time_limit, is_limited, progress, mesh, root_cuts) as monitor:
            if spend_budget is None:
                return find_tree(splits, objective, depth, monitor, work_budget)
            return find_tree_within_budget(
                splits, objective, spend_budget, depth, monitor, work_budget
            )

    inputs = replicate_tree(to_device((splits, objective, spend_budget)), mesh)
    # A CPU shares memory with the host, so one copy of the splits serves both.
    splits = splits if get_platform().is_accelerator or mesh else inputs[0]
    result = call_batchable(run_search, *inputs, work_budget)
    tree, row_actions = assemble_tree(
        features, splits, objective, result, fixed_weights, regret_unit, checks.status
    )
    checks.record_status(tree.status)
    value = compute_mean_reward(rewards, weights, row_actions, checks.finalize_status()).astype(
        dtype
    )
    return to_device(dataclasses.replace(tree, value=value))


def validate_search_options(
    x: Features,
    weights: Array,
    spend: Array,
    depth: int,
    min_leaf_size: Any,
    max_share: Any,
    budget: Any,
    time_limit: float | None,
) -> None:
    """Raise the errors that `fit_tree` would raise for these options, without needing rewards."""
    checks, (row_count, action_count), dtype = Checks(), spend.shape, np.dtype(np.float32)
    count_constraints = constraints.read_min_counts(
        min_leaf_size, None, 0, weights > 0, action_count, checks
    )
    spend_budget = constraints.make_budget(
        max_share, budget, spend, weights, action_count, dtype, checks
    )
    if time_limit is not None:
        constraints.read_nonnegative_scalar("time_limit", time_limit, checks)
        return
    # Random rewards give the same number of category orderings as the real ones.
    random_rewards = np.random.default_rng(0).random((action_count, row_count))
    objective, _ = constraints.make_objective(
        random_rewards, weights, None, count_constraints, 0.0, depth, dtype
    )
    limits.check_search_time(
        enumerate_splits(x, random_rewards, weights), objective, depth, spend_budget is not None
    )
