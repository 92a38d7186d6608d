"""The default dose levels, chosen from the observed doses."""

import numpy as np

from jaxpolicy.core.decimals import find_shortest_decimal
from jaxpolicy.diagnostics.dose_support import ObservedDoses
from jaxpolicy.estimands.levels import MIN_WINDOW_ROW_COUNT, choose_bandwidths

_MAX_GRID_VALUE_COUNT = 15
_MAX_UNROUNDED_VALUE_COUNT = 50  # with more distinct doses, a level may be an unobserved value


def choose_default_doses(w: np.ndarray, quantile_count: int) -> np.ndarray:
    """Return the dose levels to evaluate, in ascending order, given the observed doses `w`.

    For a small discrete grid they are its values. Otherwise they are any point masses, and
    `quantile_count` rounded quantiles from 5% to 95%. Levels with too few nearby rows are dropped.
    """
    if np.array_equal(w, w.astype(np.float32)):  # so that 0.1 is not 0.10000000149
        doses, indices = np.unique(w.astype(np.float32), return_inverse=True)
        w = doses.astype(str).astype(float)[indices]
    weights, masses = (
        np.ones(len(w)),
        ObservedDoses.from_doses(w, np.ones(len(w))).find_point_masses(),
    )
    doses, row_counts = np.unique(w, return_counts=True)
    if len(doses) <= _MAX_GRID_VALUE_COUNT:
        return doses[row_counts >= MIN_WINDOW_ROW_COUNT]
    is_mass, continuous_doses = masses.contains_dose(doses), w[~masses.contains_dose(w)]
    quantile_levels = np.linspace(0.05, 0.95, quantile_count)
    low, candidates, high = np.quantile(
        continuous_doses, np.add.outer([-0.015, 0, 0.015], quantile_levels), method="lower"
    )
    if len(doses) > _MAX_UNROUNDED_VALUE_COUNT:
        rounded = np.array(
            [
                find_shortest_decimal(a, b) if a < b else a
                for a, b in zip(low.tolist(), high.tolist(), strict=True)
            ]
        )
        has_support = choose_bandwidths(rounded, masses, w, weights)[1] >= MIN_WINDOW_ROW_COUNT
        candidates = np.where(has_support, rounded, candidates)
    candidates = np.unique(np.r_[doses[is_mass], candidates])
    return candidates[choose_bandwidths(candidates, masses, w, weights)[1] >= MIN_WINDOW_ROW_COUNT]
