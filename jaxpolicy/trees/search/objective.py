"""The search objective: leaf gains and leaf constraints as functions of sums over rows."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Boolean, Numeric, xp
from jaxpolicy.core.pytree import pytree, static_field

Sums: TypeAlias = Array | Sequence[Array]  # indexed by statistic


class SplitObjective(Protocol):
    """An objective that scores a split from the sums of row statistics on its two sides."""

    @property
    def member_count(self) -> int: ...

    def compute_statistics(self) -> Array: ...

    def compute_split_gain(self, left: Sums, right: Sums, leaf_size_slack: Numeric) -> Array: ...


@pytree
class Objective:
    """A policy-tree problem. Rows are on the last axis, and are all zero if their weight is zero.

    *Gain* is reward relative to action 0. *Regret* is the reward lost relative to giving each row
    its best action. It is nonnegative, and nondecreasing as rows are added to a node.
    """

    rewards: Array  # (actions, rows): weighted, and scaled so that the row ranges sum to about 1
    is_active: Array  # (rows,): true where the sample weight is positive
    split_cost: Array  # the regret added per split
    count_indicators: Array  # (constraints, rows): the rows that count toward each minimum
    min_counts: Array  # (constraints,): the minimum count per leaf
    banned: Array | None  # (actions, rows)
    member_count: int = static_field(default=1)  # the number of problems that `vmap` solves at once

    @property
    def action_count(self) -> int:
        return len(self.rewards)

    @property
    def statistic_count(self) -> int:
        """The number of statistics that `compute_statistics` returns per row."""
        return (
            self.action_count
            - 1
            + len(self.count_indicators)
            + self.action_count * (self.banned is not None)
        )

    def compute_statistics(self) -> Array:
        """Return the gains, count indicators and ban indicators, stacked as (statistics, rows).

        A leaf is evaluated from the sums of these. Bans are counted separately because encoding
        them as large negative rewards would destroy the precision of the sums.
        """
        parts = [self.rewards[1:] - self.rewards[0], self.count_indicators]
        if self.banned is not None:
            parts.append(self.banned)
        return xp.concatenate(parts, dtype=self.rewards.dtype)

    def compute_max_gains(self) -> Array:
        """Return each row's maximum gain over the actions, of shape (rows,)."""
        return reduce_maximum(self.rewards) - self.rewards[0]

    def select_counts(self, sums: Sums) -> Sums:
        """Return the entries of `sums` that are sums of `count_indicators`."""
        return sums[self.action_count - 1 :][: len(self.count_indicators)]

    def meets_min_counts(self, counts: Sums, leaf_size_slack: Numeric) -> Boolean:
        """Return whether `counts + leaf_size_slack >= min_counts` for every constraint."""
        is_met = (
            counts[i] + leaf_size_slack >= self.min_counts[i]
            for i in range(len(self.count_indicators))
        )
        return functools.reduce(operator.and_, is_met, True)

    def compute_action_gains(self, sums: Sums) -> list[Array]:
        """Return a leaf's gain under each action, or -inf where any of its rows bans it."""
        zero = (
            xp.zeros_like(sums[0])
            if len(sums)
            else xp.zeros(np.shape(sums)[1:], self.rewards.dtype)
        )
        gains = [zero, *sums[: self.action_count - 1]]
        if self.banned is None:
            return gains
        ban_counts = sums[-self.action_count :]
        return [
            xp.where(ban_count > 0, -jnp.inf, gain)
            for ban_count, gain in zip(ban_counts, gains, strict=True)
        ]

    def compute_leaf_gain(self, sums: Sums, leaf_size_slack: Numeric) -> Array:
        """Return the gain of a leaf's best action given its `sums`, or -inf if it is infeasible."""
        is_feasible = self.meets_min_counts(self.select_counts(sums), leaf_size_slack)
        return jnp.where(is_feasible, reduce_maximum(self.compute_action_gains(sums)), -jnp.inf)

    def compute_split_gain(self, left: Sums, right: Sums, leaf_size_slack: Numeric) -> Array:
        """Return the total gain of the two leaves whose sums are `left` and `right`."""
        return self.compute_leaf_gain(left, leaf_size_slack) + self.compute_leaf_gain(
            right, leaf_size_slack
        )


def take_maximum(first: Array, second: Numeric) -> Array:
    """Return `jnp.maximum` without NaN propagation, which triples the CPU instruction count."""
    return xp.where(first > second, first, second)


def reduce_maximum(arrays: Iterable[Array]) -> Array:
    """Return the elementwise maximum of `arrays`, unrolled since a reduction stops loop fusion."""
    return functools.reduce(take_maximum, arrays)
