"""Single-index regression, E[target | x] = h(x @ slopes), such as for treatment by a cutoff."""

import numpy as np

_MAX_ROW_COUNT = 50_000
_BIN_COUNTS = 12, 24, 48, 96, 96  # by iteration; finer as the slopes become more precise
_MIN_ROWS_PER_BIN = 30


def fit_single_index(x: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the index `x @ slopes` that best predicts `target` through an unknown link function.

    Least squares initializes the slopes. Gauss-Newton steps refine them, with a link that
    interpolates the bin means. If `target` is discontinuous in the index, the rows near the
    discontinuity determine the slopes far more precisely than a linear fit does.
    """
    rows = np.flatnonzero(weights)[:: -(-len(x) // _MAX_ROW_COUNT)]
    columns, target, weights = x[rows], target[rows], weights[rows]
    slopes = _solve_ridge(columns, target - np.average(target, weights=weights), weights)
    for bin_count in _BIN_COUNTS if x.shape[1] > 1 else ():
        index, bin_count = columns @ slopes, min(bin_count, len(rows) // _MIN_ROWS_PER_BIN)
        edges = np.unique(np.quantile(index, np.linspace(0, 1, bin_count + 1)))
        codes = np.unique(np.searchsorted(edges[1:-1], index), return_inverse=True)[1]
        bin_weights = np.bincount(codes, weights)
        if len(bin_weights) < 3:
            break
        centers, means = (
            np.bincount(codes, weights * values) / bin_weights for values in (index, target)
        )
        link_derivative = np.gradient(means, centers)[codes]
        residual = target - np.interp(index, centers, means)
        slopes += _solve_ridge(link_derivative[:, None] * columns, residual, weights)
    return x @ slopes


def _solve_ridge(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    gram = x.T @ (weights[:, None] * x)
    return np.linalg.solve(gram + np.eye(len(gram)), (weights * y) @ x)
