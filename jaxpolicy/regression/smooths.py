"""Smooth basis functions of each variable, orthonormal on the training rows.

The first function is linear, so a linear response is fit exactly. The others are powers of the
variable after a symmetrizing transform and a tanh, so they are flexible where the data are dense
and bounded in the tails. The basis is invariant to each variable's units.
"""

import dataclasses

import numpy as np

from jaxpolicy.backend.arrays import Array, matmul, xp
from jaxpolicy.backend.host import is_true_or_traced
from jaxpolicy.backend.kernels import arcsinh, replace_where
from jaxpolicy.backend.linalg import compute_inverse_cholesky, identity_like
from jaxpolicy.backend.quantiles import compute_quantiles
from jaxpolicy.core.moments import compute_mean_and_scale, compute_min_and_max
from jaxpolicy.core.pytree import pytree

BASIS_SIZE = 5
# The levels are not round numbers, so that no row lies exactly on a quantile.
_OUTER_LEVEL = 0.0213
_INNER_LEVEL = 0.1013
QUANTILE_LEVELS = [
    _OUTER_LEVEL,
    _INNER_LEVEL,
    0.2493,
    0.4987,
    0.7507,
    1 - _INNER_LEVEL,
    1 - _OUTER_LEVEL,
]
_MIN_TAIL_RATIO = 0.05  # of (outer - inner) to (inner - median) quantile; 0.58 for a normal
_MAX_SKEW_RATIO = 80.0  # the largest ratio of the two tails' lengths that is symmetrized
_MAX_TAIL_LENGTH = 30  # in interquartile ranges
_OUTLIER_DISTANCE = 4  # beyond the outer quantiles, in multiples of the range between them
_TANH_SCALE = 2.5
_COVARIANCE_RIDGE = 1e-3
_MIN_WHITENED_VARIANCE = 0.01  # a function with less, after `_COVARIANCE_RIDGE`, is set to zero


@pytree
class ArcsinhTransform:
    """A smooth increasing map per variable: logarithmic if it is skewed, else nearly linear."""

    lower_bound: Array
    upper_bound: Array
    median: Array
    curvature: Array
    linear_width: Array  # of the region where the arcsinh is approximately linear
    mean: Array
    scale: Array

    def winsorize_values(self, x: Array) -> Array:
        clipped = replace_where(x > self.upper_bound, self.upper_bound, x)
        return replace_where(x < self.lower_bound, self.lower_bound, clipped)

    def __call__(self, x: Array) -> Array:
        """Return `x` transformed and standardized."""
        transformed = arcsinh((1 + self.curvature * (x - self.median)) / self.linear_width)
        return (xp.sign(self.curvature) * transformed - self.mean) / self.scale

    def transform_with_missing(self, x: Array) -> Array:
        """Return `self(x)`, keeping NaN in the values but out of the derivatives."""
        is_missing = xp.isnan(x)
        return replace_where(is_missing, np.nan, self(replace_where(is_missing, self.median, x)))


def compute_winsorization_bounds(quantiles: Array) -> tuple[Array, Array]:
    """Return `quantiles` with extreme tails clipped, and the lower and upper outlier bounds.

    `quantiles` has `QUANTILE_LEVELS` on its first axis.
    """
    # A frequent sentinel value such as 1e9 must not compress the other values to a point.
    first_quartile, median, third_quartile = quantiles[2:5]
    max_tail = xp.where(
        (first_quartile < median) & (median < third_quartile),
        _MAX_TAIL_LENGTH * (third_quartile - first_quartile),
        np.inf,
    )
    low, high = first_quartile - max_tail, third_quartile + max_tail
    quantiles = xp.where(quantiles < low, low, quantiles)
    quantiles = xp.where(quantiles > high, high, quantiles)
    spread = quantiles[-1] - quantiles[0]
    margin = xp.where(spread > 0, _OUTLIER_DISTANCE * spread, np.inf)
    return quantiles, xp.stack([quantiles[0] - margin, quantiles[-1] + margin])


def fit_arcsinh_transform(
    x: Array, weights: Array, is_differentiated: np.ndarray
) -> ArcsinhTransform:
    """Fit a transform that makes each column of `x` approximately symmetric.

    `is_differentiated` marks the columns in which derivatives will be taken.
    """
    quantiles, bounds = compute_winsorization_bounds(
        xp.nan_to_num(compute_quantiles(x, weights, QUANTILE_LEVELS), posinf=0)
    )
    outer_low, inner_low, _, median, _, inner_high, outer_high = quantiles
    spread = outer_high - outer_low
    if is_true_or_traced(xp.any(spread <= 0)):
        spread = xp.where(spread > 0, spread, compute_mean_and_scale(x, weights)[1])
    skew = (outer_high + outer_low - 2 * median) / spread
    # The map is steepest in the shorter tail, so rows concentrated there get extreme derivatives.
    tail_width = xp.where(skew < 0, outer_high - inner_high, inner_low - outer_low)
    inner_width = xp.where(skew < 0, inner_high - median, median - inner_low)
    taper = xp.clip(
        tail_width / xp.where(inner_width > 0, _MIN_TAIL_RATIO * inner_width, 1), 0, inner_width > 0
    )
    max_ratio = xp.where(is_differentiated, 1.05 + _MAX_SKEW_RATIO * taper**2, _MAX_SKEW_RATIO)
    # A skew of zero would make the map constant, and a skew of 0.02 leaves it nearly linear.
    abs_skew = xp.clip(xp.abs(skew), 0.02, (max_ratio - 1) / (max_ratio + 1))
    # With this value, log(1 + curvature * (x - median)) has tails of equal length.
    curvature = 4 * xp.where(skew < 0, -abs_skew, abs_skew) / (1 - abs_skew**2) / spread
    linear_width = (1 - abs_skew) / (1 + abs_skew) / 2
    zero = xp.zeros_like(median)
    # Covariates are clipped to the range of their inliers. Beyond it, a propensity could be 1e-7.
    inliers = replace_where((x < bounds[0]) | (x > bounds[1]), np.nan, x)
    inlier_range = xp.stack(compute_min_and_max(inliers, weights))
    lower, upper = xp.where(is_differentiated | xp.isinf(inlier_range), bounds, inlier_range)
    unscaled = ArcsinhTransform(lower, upper, median, curvature, linear_width, zero, zero + 1)
    mean, scale = compute_mean_and_scale(
        unscaled.transform_with_missing(unscaled.winsorize_values(x)), weights
    )
    return dataclasses.replace(unscaled, mean=mean, scale=scale)


@pytree
class OrthonormalBasis:
    """`BASIS_SIZE` smooth functions of each variable, centered and whitened."""

    transform: ArcsinhTransform
    mean: Array
    scale: Array
    raw_means: Array  # (variables, BASIS_SIZE)
    whitening_matrix: Array  # (variables, BASIS_SIZE, BASIS_SIZE)

    def __call__(self, x: Array) -> Array:
        """Return the functions at `x`, of shape (variables, BASIS_SIZE, ...), and zero at NaN.

        `x` has shape (variables,) or (rows, variables).
        """
        rows = xp.atleast_2d(x)
        raw = _compute_raw_smooths(self.transform, self.mean, self.scale, rows)
        smooths = matmul(self.whitening_matrix, _center_smooths(raw, self.raw_means, rows))
        return smooths if x.ndim == 2 else smooths[..., 0]

    @property
    def is_nonzero(self) -> Array:
        """Whether each function is nonzero, of shape (variables, BASIS_SIZE).

        A variable with few distinct values has fewer than `BASIS_SIZE` nonzero functions.
        """
        return xp.any(self.whitening_matrix != 0, axis=-1)


def fit_orthonormal_basis(
    x: Array, weights: Array, is_differentiated: np.ndarray
) -> OrthonormalBasis:
    """Fit smooth functions of each column of `x` that are orthonormal under `weights`."""
    transform = fit_arcsinh_transform(x, weights, is_differentiated)
    mean, scale = compute_mean_and_scale(transform.winsorize_values(x), weights)
    raw = _compute_raw_smooths(transform, mean, scale, x)
    normalized_weights = weights / weights.sum()
    observed_weights = replace_where(xp.isnan(x).T, 0, normalized_weights[None])[..., None]
    raw_means = matmul(raw, observed_weights)[..., 0] / xp.maximum(
        observed_weights.sum(axis=1), 1e-30
    )
    centered = _center_smooths(raw, raw_means, x)
    covariance = matmul(centered * normalized_weights, centered.mT)
    whitening = compute_inverse_cholesky(covariance + _COVARIANCE_RIDGE * identity_like(covariance))
    variance = 1 - _COVARIANCE_RIDGE * (whitening**2).sum(axis=-1, keepdims=True)
    whitening = xp.where(variance < _MIN_WHITENED_VARIANCE, 0, whitening)
    return OrthonormalBasis(transform, mean, scale, raw_means, whitening)


def _compute_raw_smooths(transform: ArcsinhTransform, mean: Array, scale: Array, x: Array) -> Array:
    x = transform.winsorize_values(replace_where(xp.isnan(x), mean, x))
    bounded = _TANH_SCALE * xp.tanh(transform(x).T / _TANH_SCALE)
    square = bounded**2
    # In this order the orthonormal functions of a normal variable resemble Hermite polynomials.
    return xp.stack([((x - mean) / scale).T, square, bounded, square**2, square * bounded], axis=1)


def _center_smooths(raw: Array, means: Array, x: Array) -> Array:
    return replace_where(xp.isnan(x).T[:, None], 0, raw - means[..., None])


def compute_inlier_range(values: np.ndarray) -> np.ndarray:
    """Return the lower and upper outlier bounds of `values`, which must not contain NaN."""
    return np.array(
        compute_winsorization_bounds(np.quantile(values, QUANTILE_LEVELS))[1]
        if len(values)
        else [-np.inf, np.inf]
    )
