"""A test of whether the dose response has a turning point."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxpolicy.backend.arrays import Array
from jaxpolicy.core.moments import compute_standard_error
from jaxpolicy.crossfit.scores import Scores

_MIN_Z_SCORE = 2.0  # required on each side of the turning point


def iterate_turning_point_notes(
    scores: Scores, w: np.ndarray, dose: Any, outcome: Any, sign: int
) -> Iterator[str]:
    """Yield a note if the average derivative has opposite signs at low and high doses `w`.

    The derivative weighted by a smooth h(w) has the score h dm/dw + (h g - h') (y - m). `sign` is 1
    if action 1 raises the dose, and -1 if it lowers it.
    """
    weights, g, candidates = scores.weights, scores.riesz[:, 1], []

    def compute_z_score(values: Array) -> float:
        std_error = compute_standard_error(values, weights, scores.clusters) + 1e-300
        return float(np.average(values, weights=weights) / std_error)

    # Effect heterogeneity can also make slopes differ with the dose, so require curvature too.
    excess = g**2 - np.average(g**2, weights=weights)
    curvature_z = compute_z_score(scores.plug_in[:, 1] * g + excess * scores.residual)
    for quantile_levels in (
        [0.15, 0.3, 0.45],
        [0.35, 0.5, 0.65],
        [0.55, 0.7, 0.85],
        [0.7, 0.85, 0.95],
    ):
        low, cut, high = np.quantile(w[weights > 0], quantile_levels, method="inverted_cdf")
        if high == low:
            continue
        ramp = np.tanh((w - cut) / (width := (high - low) / 2))
        h, h_derivative = (1 + ramp) / 2, (1 - ramp**2) / (2 * width)
        high_dose_scores = h * scores.rewards[:, 1] - sign * h_derivative * scores.residual
        low_dose_z = sign * compute_z_score(scores.rewards[:, 1] - high_dose_scores)
        high_dose_z = sign * compute_z_score(high_dose_scores)
        direction = np.sign(high_dose_z)
        candidates.append(
            (
                min(-direction * low_dose_z, direction * high_dose_z, direction * curvature_z),
                high_dose_z < 0,
            )
        )
    z_score, increases_first = max(candidates, default=(0, False))
    if z_score > _MIN_Z_SCORE:
        before, after = ("rises", "falls") if increases_first else ("falls", "rises")
        yield (
            f"On average {outcome} {before} with {dose} at low doses, and {after} at high ones. "
            "dose_response() shows where it turns, and shifts= or levels= can learn a rule for it."
        )
