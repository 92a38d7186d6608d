"""Average treatment effects within a group of rows, such as the leaf of a tree."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy

from jaxpolicy.backend.host import promote_to_float
from jaxpolicy.core.checks import as_clusters
from jaxpolicy.core.folds import get_active_units
from jaxpolicy.core.moments import compute_effective_sample_size, compute_standard_error
from jaxpolicy.crossfit.scores import Scores
from jaxpolicy.inference.effects import average_effect, compute_population_fraction
from jaxpolicy.inference.inputs import read_scores

# The search favors small leaves with a low sample variance, so each leaf's variance is shrunk
# toward the pooled variance, which has the weight of this many rows or clusters.
_PRIOR_UNIT_COUNT = 10


class Interval(NamedTuple):
    """A point estimate with the limits of its confidence interval."""

    value: float
    low: float
    high: float

    def scale_by(self, factor: float) -> "Interval":
        """Return the interval multiplied by `factor`, with its limits in ascending order."""
        return Interval(factor * self.value, *sorted([factor * self.low, factor * self.high]))


def estimate_group_effects(
    scores: Scores, rows: np.ndarray, posterior_mean: np.ndarray | None = None
) -> list[Interval]:
    """Return the average effect of each action after the first in a group, with its 95% interval.

    Args:
        scores: The scores of all the rows.
        rows: The indices of the group's rows.
        posterior_mean: Each row's posterior mean reward, if a search selected the group. Selection
            biases the mean score but not the posterior mean, so each interval covers the margin of
            error around both.
    """
    scores = read_scores(scores)
    rows = rows[scores.weights[rows] > 0]
    prior_count = 0 if posterior_mean is None else _PRIOR_UNIT_COUNT
    rewards, weights, clusters = scores.rewards, promote_to_float(scores.weights), scores.clusters
    group_clusters = None if clusters is None else as_clusters(clusters[rows], len(rows))
    actions = range(1, rewards.shape[1])
    is_empty = not scores.population[rows].any()
    min_unit_count = 1 if prior_count else 2
    if is_empty or get_active_units(weights[rows], group_clusters).sum() < min_unit_count:
        return [Interval(np.nan, -np.inf, np.inf) for _ in actions]
    effective_size = compute_effective_sample_size(weights[rows], group_clusters)
    group_weights = weights[rows] / weights[rows].sum()
    freedom = max(effective_size - 1 + prior_count, 1e-2)
    allowances = group_weights @ scores.doubt[rows]

    def estimate_effect(action: int) -> Interval:
        values = rewards[rows, action]
        group_variance = float(compute_standard_error(values, group_weights, group_clusters)) ** 2
        pooled_variance = float(compute_standard_error(rewards[:, action], weights, clusters)) ** 2
        pooled_variance *= float(weights.sum() / weights[rows].sum())
        std_error = (
            ((effective_size - 1) * group_variance + prior_count * pooled_variance) / freedom
        ) ** 0.5
        margin = np.hypot(
            scipy.special.stdtrit(freedom, 0.975) * std_error, 1.96 * allowances[action]
        )
        centers = [
            group_weights @ part[rows, action]
            for part in (rewards, posterior_mean)
            if part is not None
        ]
        return Interval(*map(float, [centers[0], min(centers) - margin, max(centers) + margin]))

    return [
        estimate_effect(action).scale_by(1 / float(compute_population_fraction(scores, rows)))
        for action in actions
    ]


def estimate_dose_group_effects(
    scores: Scores,
    is_inside: np.ndarray,
    is_source_inside: np.ndarray,
    correction_terms: np.ndarray,
    posterior_mean: np.ndarray | None = None,
) -> list[Interval]:
    """Return the result of `estimate_group_effects` for a group that depends on the dose.

    A shift can move a row of such a group to a dose outside it, so other rows' residuals count too.

    Args:
        scores: The scores of all the rows.
        is_inside: Whether each row is in the group.
        is_source_inside: Whether the dose that each shift maps to the row's dose is in the group,
            with shape (shifts, rows).
        correction_terms: The density ratio times the residual, with shape (shifts, rows).
        posterior_mean: As for `estimate_group_effects`.
    """
    rewards = scores.rewards * is_inside[:, None]
    rewards[:, 1:] += (correction_terms * (1.0 * is_source_inside - is_inside)).T
    # Rows outside the group count in the total, as rows outside the population do.
    unsupported = scores.unsupported | ~is_inside[:, None]
    bias_parts = {cause: part * is_inside[:, None] for cause, part in scores.bias_parts.items()}
    group_scores = dataclasses.replace(
        scores, rewards=rewards, unsupported=unsupported, bias_parts=bias_parts
    )
    if not group_scores.population.any():
        return [Interval(np.nan, -np.inf, np.inf) for _ in correction_terms]

    def estimate_effect(action: int) -> Interval:
        estimate = average_effect(group_scores, action)
        weights = group_scores.weights * group_scores.population
        centers = [float(estimate.value)]
        if posterior_mean is not None:
            centers.append(float(np.average(posterior_mean[:, action], weights=weights)))
        margin = float(estimate.interval()[1]) - centers[0]
        return Interval(centers[0], min(centers) - margin, max(centers) + margin)

    return [*map(estimate_effect, range(1, 1 + len(correction_terms)))]
