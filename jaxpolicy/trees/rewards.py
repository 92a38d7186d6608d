"""Validation and averaging of rewards and sample weights, shared by all policy classes."""

from typing import Any, Protocol, runtime_checkable

from jaxpolicy.backend.arrays import Array
from jaxpolicy.core.checks import Checks, as_rows
from jaxpolicy.core.status import mask_failures
from jaxpolicy.trees.search.candidates import gather_by_action


@runtime_checkable
class WeightedRewards(Protocol):
    """The attributes of `Scores` that policy fitting requires."""

    @property
    def rewards(self) -> Array: ...
    @property
    def weights(self) -> Array: ...
    @property
    def status(self) -> Array: ...


def read_rewards(rewards: Any, weights: Any, row_count: int, checks: Checks) -> tuple[Array, Array]:
    """Return the validated rewards (rows, actions) and sample weights (rows,).

    If `rewards` is a `WeightedRewards`, its weights multiply `weights`, and its status is recorded
    in `checks`.
    """
    if row_count == 0:
        raise ValueError("x has no rows.")
    weights = checks.validate_weights(weights, row_count)
    if isinstance(rewards, WeightedRewards):
        checks.record_status(rewards.status)
        as_rows("rewards", rewards.rewards, row_count, ndim=2)
        weights = checks.validate_weights(
            weights * checks.validate_weights(rewards.weights, row_count), row_count
        )
        rewards = rewards.rewards
    rewards = as_rows("rewards", rewards, row_count, ndim=2)
    if rewards.shape[1] == 0:
        raise ValueError("rewards has no columns. It needs one column per action.")
    return rewards, weights


def compute_mean_reward(rewards: Array, weights: Array, actions: Array, status: Array) -> Array:
    """Return the weighted mean of `rewards` under `actions`, or NaN if `status` is a failure.

    It is computed from the original inputs, so by the envelope theorem its gradient is that of the
    optimal value.
    """
    return mask_failures(
        status, (weights * gather_by_action(rewards.T, actions)).sum() / weights.sum()
    )
