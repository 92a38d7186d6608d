"""Validation of the constraints, and their conversion to an `Objective` and a `Budget`."""

import dataclasses
from typing import Any

import numpy as np

from jaxpolicy.backend.arrays import Array, Numeric, xp
from jaxpolicy.backend.batching import pad_rows
from jaxpolicy.backend.host import is_true_or_traced, promote_to_float
from jaxpolicy.core.checks import Checks, as_numbers, as_rows, require_at_most_one
from jaxpolicy.core.costs import broadcast_to_rows_and_actions
from jaxpolicy.core.status import Status
from jaxpolicy.trees.search.local_search import Budget
from jaxpolicy.trees.search.objective import Objective

# The splits of a full tree cost at least this many machine epsilons in total, so that ties are
# broken in favor of the smaller tree.
_MIN_PENALTY_EPSILONS = 3


def read_bans(allowed: Any, is_active: Array, action_count: int, checks: Checks) -> Array | None:
    """Return the (actions, rows) mask of banned actions, or None if `allowed` is None."""
    if allowed is None:
        return None
    allowed = as_rows("allowed", allowed, len(is_active), ndim=2)
    if allowed.shape[1] != action_count or allowed.dtype != bool:
        raise ValueError(
            f"allowed must be boolean with one column per action ({action_count}), but has type "
            f"{allowed.dtype} and shape {allowed.shape}."
        )
    message = "No tree can meet the constraints: some rows have no allowed action in allowed=."
    checks.require(allowed.any(axis=1) | ~is_active, Status.INFEASIBLE, message)
    return ~allowed.T & is_active


def read_min_counts(
    min_leaf_size: Any,
    arms: Any,
    min_arm_size: Any,
    is_active: Array,
    action_count: int,
    checks: Checks,
) -> tuple[Array, Array]:
    """Return the count indicators (constraints, rows) and the minimum count per leaf of each.

    `min_leaf_size > 1` adds one constraint, and `min_arm_size > 0` adds one per action.
    """
    requirements = []
    min_leaf_size = read_row_count("min_leaf_size", min_leaf_size, 1, checks)
    if is_true_or_traced(min_leaf_size > 1):
        requirements.append(("rows", is_active, min_leaf_size))
    min_arm_size = read_row_count("min_arm_size", min_arm_size, 0, checks)
    if is_true_or_traced(min_arm_size > 0):
        if arms is None:
            raise ValueError("min_arm_size needs arms, the observed action of each row.")
        arms = as_rows("arms", arms, len(is_active), ndim=1)
        is_arm = arms == np.arange(action_count)[:, None]
        message = f"arms must hold action indices from 0 to {action_count - 1}."
        checks.require(is_arm.any(axis=0) | ~is_active, Status.BAD_ACTION, message)
        requirements += [
            (f"rows of arm {a}", is_arm[a] & is_active, min_arm_size) for a in range(action_count)
        ]
    for description, indicator, minimum in requirements:
        option = "min_leaf_size" if description == "rows" else "min_arm_size"
        message = (
            f"No tree can meet the constraints: the data have fewer {description} than a leaf "
            f"needs. Lower {option}."
        )
        checks.require(indicator.sum() >= minimum, Status.INFEASIBLE, message)
    indicators = xp.asarray([indicator for _, indicator, _ in requirements], bool)
    min_counts = xp.asarray([minimum for *_, minimum in requirements])
    return indicators.reshape(-1, len(is_active)), min_counts


def make_objective(
    rewards: Array,
    weights: Array,
    banned: Array | None,
    count_constraints: tuple[Array, Array],
    leaf_penalty: Numeric,
    depth: int,
    dtype: np.dtype,
) -> tuple[Objective, Array]:
    """Return the objective for `rewards` (actions, rows), and the mean reward per regret unit."""
    if banned is not None:  # the minimum allowed reward preserves the row's maximum and range
        min_allowed = xp.where(banned, np.inf, rewards).min(axis=0)
        rewards = xp.where(banned, min_allowed, rewards)
    # Subtracting a constant per row preserves the optimal tree and improves precision.
    rewards = (rewards - rewards.max(axis=0)) * weights
    range_sum = -rewards.min(axis=0).sum()
    scale = _round_up_to_power_of_two(range_sum)
    regret_unit = scale / weights.sum()
    min_split_cost = (
        _MIN_PENALTY_EPSILONS * np.finfo(dtype).eps / max(2**depth - 1, 1) * range_sum / scale
    )
    objective = Objective(
        rewards=pad_rows(rewards / scale, dtype),
        is_active=pad_rows(weights > 0),
        # A split gains at most 1 in these units, so any cost above 2 is equivalent to 2.
        split_cost=xp.asarray(xp.clip(leaf_penalty / regret_unit, min_split_cost, 2), dtype),
        count_indicators=pad_rows(count_constraints[0]),
        min_counts=count_constraints[1].astype(dtype),
        banned=None if banned is None else pad_rows(banned),
    )
    return objective, xp.asarray(regret_unit, dtype)


def make_budget(
    max_share: Any,
    budget: Any,
    spend: Any,
    weights: Array,
    action_count: int,
    dtype: np.dtype,
    checks: Checks,
) -> Budget | None:
    """Return the `Budget` for `max_share`, or for `budget` and `spend`; None without a limit."""
    if max_share is None and budget is None:
        return None
    require_at_most_one(max_share=max_share, budget=budget)
    if np.ndim(max_share):
        return _make_per_action_budget(max_share, weights, action_count, dtype, checks)
    if max_share is not None:
        spend, limit = 1.0, read_nonnegative_scalar("max_share", max_share, checks)
        message = "max_share is a fraction of the rows, so it cannot exceed 1."
        checks.require(limit <= 1, Status.BAD_OPTION, message)
    elif spend is None:
        raise ValueError("budget needs spend or cost, the amount that each action consumes.")
    else:
        limit = read_nonnegative_scalar("budget", budget, checks)
    spend = broadcast_to_rows_and_actions("spend", spend, len(weights), action_count)
    spend = checks.require_finite("spend", spend, weights[:, None] > 0)
    spend = spend.T * weights
    magnitude = abs(spend)  # spend can be negative
    min_magnitude = xp.where(
        magnitude > 0, magnitude, xp.where(magnitude.max() > 0, magnitude.max(), 1)
    ).min()
    spend, limit = spend / min_magnitude, limit * weights.sum() / min_magnitude
    max_total = magnitude.max(axis=0).sum() / min_magnitude
    # Integer spends sum exactly. Otherwise, lower the limit so that rounding cannot exceed it.
    eps = np.finfo(dtype).eps
    is_exact = (spend == xp.round(spend)).all() & (max_total * eps < 2)
    integer_limit = xp.floor(limit * (1 + 2 * np.finfo(limit.dtype).eps))
    limit = xp.where(is_exact, integer_limit, limit * (1 - 32 * eps))
    scale = _round_up_to_power_of_two(max_total)
    return Budget(pad_rows(spend / scale, dtype), xp.asarray(xp.minimum(limit / scale, 2), dtype))


def _make_per_action_budget(
    fractions: Any, weights: Array, action_count: int, dtype: np.dtype, checks: Checks
) -> Budget:
    """Return a `Budget` with one cap per action whose entry in `fractions` is below 1.

    The budget's own limit is the sum of the caps.
    """
    fractions = promote_to_float(as_numbers("max_share", fractions))
    if fractions.shape != (action_count,):
        raise ValueError(
            f"max_share must be a scalar or have one entry for each of the {action_count} actions, "
            f"but has shape {fractions.shape}."
        )
    message = "max_share is a fraction of the rows, so it must be from 0 to 1."
    checks.require(xp.all((fractions >= 0) & (fractions <= 1)), Status.BAD_OPTION, message)

    def make_cap(action_mask: Array) -> Any:
        limit = (fractions * action_mask).sum()
        return make_budget(
            None, limit, 1.0 * action_mask[None], weights, action_count, dtype, checks
        )

    is_capped = fractions < 1
    caps = (
        make_cap(action_mask)
        for action_mask in np.eye(action_count, dtype=bool)
        if is_true_or_traced(xp.any(action_mask & is_capped))
    )
    return dataclasses.replace(make_cap(is_capped), caps=tuple(caps))


def read_nonnegative_scalar(name: str, value: Any, checks: Checks) -> Array:
    """Return the option `name` as a float scalar, requiring `value >= 0`."""
    value = promote_to_float(as_numbers(name, value))
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, but has shape {value.shape}.")
    checks.require(value >= 0, Status.BAD_OPTION, f"{name} must be a number that is not negative.")
    return value


def read_row_count(name: str, value: Any, minimum: int, checks: Checks) -> Array:
    row_count = read_nonnegative_scalar(name, value, checks)
    message = f"{name} counts rows, so it must be an integer of at least {minimum}."
    checks.require((row_count >= minimum) & (row_count % 1 == 0), Status.BAD_OPTION, message)
    return row_count


def _round_up_to_power_of_two(value: Array) -> Array:
    """Return the smallest power of two above `value`. Dividing by it adds no rounding error."""
    return xp.ldexp(xp.ones_like(value), xp.frexp(value)[1])
