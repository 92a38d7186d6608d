"""Checks that a policy does not depend on the observed dose where the scores cannot evaluate that.

The Riesz representer of a dose has mean zero given the covariates, but not given the dose.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from jaxpolicy.core.moments import compute_standard_error
from jaxpolicy.crossfit.scores import Scores
from jaxpolicy.data.variables import Variable
from jaxpolicy.inference.inputs import read_scores

_MAX_EXPLAINED_FRACTION = 0.9  # of the variance of a feature's ranks, by the dose alone
_ROWS_PER_BIN, _MAX_BIN_COUNT = 10, 64
_MAX_Z_SCORE, _MAX_CORRELATION = 5, 0.15


def check_features_ignore_dose(
    features: Sequence[Variable], values: np.ndarray, w: np.ndarray, dose_name: Any
) -> None:
    """Raise if a column of `values` is a function of the dose `w`, such as a rescaling or binning.

    `values` and `w` must hold only the rows of positive weight.
    """
    quantile_levels = np.linspace(0, 1, min(len(w) // _ROWS_PER_BIN, _MAX_BIN_COUNT) + 1)[1:-1]
    bin_indices = np.unique(
        np.searchsorted(np.quantile(w, quantile_levels), w), return_inverse=True
    )[1]
    for feature, column in zip(features, values.T, strict=True):
        ranks = scipy.stats.rankdata(np.nan_to_num(column, nan=np.inf))
        bin_means = np.bincount(bin_indices, ranks) / np.bincount(bin_indices)
        residuals = ranks - bin_means[bin_indices]
        if residuals.var() < (1 - _MAX_EXPLAINED_FRACTION) * ranks.var():
            raise ValueError(
                f"The policy feature {feature.name!r} is almost a function of the dose "
                f"{dose_name!r}, so the scores cannot evaluate a split on it. Remove it from "
                "policy_features, or pass shifts= and use the dose itself as a feature."
            )


def check_policy_ignores_dose(actions: np.ndarray, scores: Scores, treatment: Any) -> None:
    """Raise if `actions` have a large and significant correlation with the Riesz representer."""
    scores = read_scores(scores)
    weights = scores.weights / scores.weights.sum(dtype=float)
    for action in np.unique(actions[weights > 0]):
        centered_indicator = (actions == action) - weights @ (actions == action)
        riesz = scores.riesz[:, max(action, 1)]
        covariance = weights @ (centered_indicator * riesz)
        std_error = compute_standard_error(centered_indicator * riesz, weights, scores.clusters)
        is_large = covariance**2 > _MAX_CORRELATION**2 * (weights @ centered_indicator**2) * (
            weights @ riesz**2
        )
        if is_large and abs(covariance) > _MAX_Z_SCORE * std_error:
            remedy = "Learn with shifts=, and pass" if treatment.is_per_unit else "Pass"
            raise ValueError(
                f"The policy depends on the observed dose {treatment.name!r}, or on a cause of it "
                "that is not a covariate, so the scores cannot evaluate it. "
                f"{remedy} a rule on the dose as a function of the frame."
            )
