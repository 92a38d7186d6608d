"""Bounds on the omitted-variable bias of an effect or a gain.

They follow Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis. If an unobserved confounder explains
a fraction c_y of the variance of the outcome residual r, and c_d of the variance of the Riesz
representer g, the bias is at most sqrt(c_y c_d / (1 - c_d) E[r²] E[g²]).
"""

import dataclasses
from typing import Any

import numpy as np

from jaxpolicy.crossfit.scores import Scores
from jaxpolicy.inference.effects import compute_population_fraction, estimate_population_mean
from jaxpolicy.inference.estimate import Estimate


@dataclasses.dataclass(frozen=True)
class SensitivityBounds:
    """Bounds on an estimate under unobserved confounding of a given strength.

    Attributes:
        value: The estimate without such confounding.
        low: `value` minus the maximum bias.
        high: `value` plus the maximum bias.
        limits: `low` and `high`, widened by their 95% margins of sampling error.
        robustness_value: The value of c_y = c_d at which the bounds reach zero.
        scale: sqrt(E[r²] E[g²]). The maximum bias is this times the confounding strength.
    """

    value: Any
    low: Any
    high: Any
    limits: tuple[Any, Any]
    robustness_value: Any
    scale: Any


def compute_confounding_strength(outcome_r_squared: Any, treatment_r_squared: Any) -> Any:
    """Return sqrt(c_y c_d / (1 - c_d)), for c_y of the outcome and c_d of the treatment."""
    return np.sqrt(outcome_r_squared * treatment_r_squared / (1 - treatment_r_squared))


def compute_second_moments(
    scores: Scores, probabilities: np.ndarray, riesz_correction: Any = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return per-row terms whose means estimate E[r²] and E[g²] for a policy's gain.

    `probabilities` are the policy's action probabilities. If the policy depends on the dose,
    `riesz_correction` is the term that this adds to g.
    """
    probabilities = np.broadcast_to(probabilities, scores.rewards.shape)
    riesz_moment = ((probabilities * scores.riesz).sum(axis=1, dtype=float) + riesz_correction) ** 2
    if scores.variances is not None:
        # This is minus the Riesz loss, in which propensity errors are of second order.
        arm_contrasts = probabilities - np.eye(probabilities.shape[1])[0]
        debiased_moment = 2 * (arm_contrasts**2 * scores.variances).sum(axis=1) - riesz_moment
        riesz_moment = debiased_moment if scores.weights @ debiased_moment > 0 else riesz_moment
    return np.square(scores.residual, dtype=float), riesz_moment


def compute_sensitivity_bounds(
    estimate: Estimate,
    scores: Scores,
    probabilities: np.ndarray,
    strength: float,
    riesz_correction: Any = 0,
) -> SensitivityBounds:
    """Return the bounds on `estimate`, the gain of the policy `probabilities`, at `strength`.

    `riesz_correction` is as for `compute_second_moments`.
    """
    row_moments = compute_second_moments(scores, probabilities, riesz_correction)
    residual_moment, riesz_moment = (
        np.average(part, weights=scores.weights) for part in row_moments
    )
    root, value = np.sqrt(residual_moment * riesz_moment), float(estimate.value)
    scale = float(root / compute_population_fraction(scores))
    influence = (riesz_moment * row_moments[0] + residual_moment * row_moments[1]) / (
        2 * root + 1e-300
    )
    gains = (probabilities * scores.rewards).sum(axis=1)
    margin = float(estimate.interval()[1]) - value

    def compute_limit(side: int) -> float:
        bound = estimate_population_mean(
            gains + side * strength * influence, {}, scores, scores.status
        )
        return value + side * (
            strength * scale + max(margin, float(bound.interval()[1]) - float(bound.value))
        )

    ratio = (value / (scale + 1e-300)) ** 2 if value else 0.0
    robustness = 2 / (1 + np.sqrt(1 + 4 / ratio)) if ratio else 0.0
    bounds = value - strength * scale, value + strength * scale
    return SensitivityBounds(
        value, *bounds, (compute_limit(-1), compute_limit(1)), float(robustness), scale
    )
