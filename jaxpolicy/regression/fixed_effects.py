"""Weighted least squares on the levels of categorical variables, in time linear in the rows."""

from collections.abc import Sequence

import numpy as np
import scipy

from jaxpolicy.regression.smooths import compute_inlier_range

_TOLERANCE = 1e-6
_MAX_ITERATIONS = 200


class FixedEffects:
    """A weighted regression on an indicator of each level in `level_codes`, and on `columns`."""

    def __init__(
        self,
        level_codes: Sequence[np.ndarray],
        weights: np.ndarray,
        columns: np.ndarray | None = None,
    ) -> None:
        row_count = len(weights)
        blocks = [
            scipy.sparse.csr_array((np.ones(row_count), codes, np.arange(row_count + 1)))
            for codes in level_codes
        ]
        blocks += [] if columns is None else [scipy.sparse.csr_array(columns)]
        terms = scipy.sparse.hstack(blocks, format="csr")
        squared_norms = terms.power(2).T @ weights
        inverse_norms = np.where(squared_norms > 0, squared_norms, 1) ** -0.5
        self._terms = terms @ scipy.sparse.diags_array(inverse_norms)
        self._sqrt_weights = np.sqrt(weights, dtype=float)
        self._weighted_terms = scipy.sparse.diags_array(self._sqrt_weights) @ self._terms
        self.level_count = np.count_nonzero(squared_norms)

    def compute_fitted_values(self, values: np.ndarray) -> np.ndarray:
        """Regress `values` on the terms with LSMR, and return the fitted value of each row."""
        mean = np.average(values, weights=self._sqrt_weights**2)
        options = {"atol": _TOLERANCE, "btol": _TOLERANCE, "maxiter": _MAX_ITERATIONS}
        coefficients = scipy.sparse.linalg.lsmr(
            self._weighted_terms, self._sqrt_weights * (values - mean), **options
        )[0]
        return mean + self._terms @ coefficients


def standardize_columns(x: np.ndarray) -> np.ndarray:
    """Winsorize and standardize the columns of `x`, impute their means, and drop constant ones."""
    columns, column_count = np.empty(x.shape[::-1]), 0
    for column in map(np.ascontiguousarray, x.T):
        observed = column[~np.isnan(column)]
        bounds = compute_inlier_range(observed[:: max(len(observed) // 20_000, 1)])
        if len(observed) and np.ptp(observed := observed.clip(*bounds)) > 0:
            columns[column_count] = np.nan_to_num(
                (column.clip(*bounds) - observed.mean()) / observed.std()
            )
            column_count += 1
    return columns[:column_count].T
