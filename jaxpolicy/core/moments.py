"""Weighted summary statistics. The column-wise means, scales and extrema ignore NaN entries."""

import math

import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, matmul, sum_by_code, xp
from jaxpolicy.backend.host import promote_to_float, stop_gradient
from jaxpolicy.backend.kernels import replace_where
from jaxpolicy.backend.loops import map_leading_axis
from jaxpolicy.core.checks import as_codes


def compute_weighted_mean(values: Array, weights: Array) -> Array:
    """Return the weighted mean of `values` along axis 0, ignoring NaN; 0 if all weights are 0."""
    is_missing = xp.isnan(values)
    weights = replace_where(is_missing, 0, xp.expand_dims(weights, (*range(1, values.ndim),)))
    total_weight = weights.sum(axis=0)
    return (weights * replace_where(is_missing, 0, values)).sum(axis=0) / xp.where(
        total_weight > 0, total_weight, 1
    )


def average_last_axis(values: Array, weights: Array) -> Array:
    """Return the weighted mean of `values` along the last axis, which is kept with length 1.

    NaN propagates, and NumPy inputs give a NumPy result.
    """
    return (weights * values).sum(axis=-1, keepdims=True) / weights.sum(axis=-1, keepdims=True)


def compute_mean_deviation(values: Array, weights: Array) -> Array:
    """Return the weighted mean absolute deviation of `values` along the last axis.

    It is scaled by sqrt(pi / 2), so that it equals the standard deviation for normal data.
    """
    return (math.pi / 2) ** 0.5 * average_last_axis(
        xp.abs(values - average_last_axis(values, weights)), weights
    )


def compute_l2_norm(values: Array) -> Array:
    """Return the L2 norm of `values` along axis 0, rescaling to avoid overflow and underflow."""
    max_magnitude = xp.abs(values).max(axis=0, initial=0)
    sum_of_squares = ((values / xp.where(max_magnitude > 0, max_magnitude, 1)) ** 2).sum(axis=0)
    return max_magnitude * xp.sqrt(xp.maximum(sum_of_squares, 0.5))  # finite gradient at zero


def compute_standard_error(values: Array, weights: Array, clusters: Array | None) -> Array:
    """Return the standard error of the weighted mean of `values`, clustered by `clusters`."""
    if clusters is not None and clusters.ndim == 2:
        return _compute_two_way_standard_error(values, weights, *clusters.T)
    return compute_l2_norm(_compute_influence(values, weights, clusters))


def compute_mean_covariance(columns: Array, weights: Array, clusters: Array | None) -> Array:
    """Return the cluster-robust covariance of the weighted means of `columns`, (columns, rows)."""

    def compute_one_way(codes: Array | None) -> Array:
        influence = map_leading_axis(lambda row: _compute_influence(row, weights, codes), columns)
        return matmul(influence, influence.T)

    if clusters is None or clusters.ndim == 1:
        return compute_one_way(clusters)
    first, second = clusters.T
    intersection = _intersect_clusters(first, second)
    return compute_one_way(first) + compute_one_way(second) - compute_one_way(intersection)


def _intersect_clusters(first_codes: Array, second_codes: Array) -> Array:
    pair_codes = first_codes + second_codes.astype(int) * (first_codes.max() + 1)
    return as_codes("clusters", pair_codes, len(first_codes))


def _compute_influence(values: Array, weights: Array, clusters: Array | None) -> Array:
    """Return each cluster's contribution to the error of the weighted mean of `values`."""
    normalized_weights = weights / xp.where(weights.sum() > 0, weights.sum(), 1)
    # HC2 correction: the leverage of a row or cluster is its fraction of the total weight.
    leverage = (
        normalized_weights
        if clusters is None
        else xp.take(sum_by_cluster(normalized_weights, clusters), clusters)
    )
    influence = (
        normalized_weights
        * (values - (normalized_weights * values).sum())
        / xp.maximum(1 - leverage, 1e-6) ** 0.5
    )
    return sum_by_cluster(influence, clusters)


def _compute_two_way_standard_error(
    values: Array, weights: Array, first_codes: Array, second_codes: Array
) -> Array:
    """Return the two-way cluster-robust standard error of Cameron, Gelbach and Miller.

    The result is at least the larger of the two one-way standard errors.
    """
    intersection_codes = _intersect_clusters(first_codes, second_codes)
    standard_errors = xp.stack(
        [
            compute_standard_error(values, weights, codes)
            for codes in (first_codes, second_codes, intersection_codes)
        ]
    )
    max_one_way_error = standard_errors[:2].max()
    variance_ratios = (standard_errors / xp.where(max_one_way_error > 0, max_one_way_error, 1)) ** 2
    return max_one_way_error * xp.sqrt(
        xp.maximum(variance_ratios[0] + variance_ratios[1] - variance_ratios[2], 1)
    )


def split_cluster_dimensions(clusters: Array | None) -> list[Array | None]:
    """Return one array of codes per clustering dimension, or `[None]` if `clusters` is None."""
    return [clusters] if clusters is None or clusters.ndim == 1 else [*clusters.T]


def sum_by_cluster(values: Array, clusters: Array | None) -> Array:
    """Sum `values` by the first dimension of `clusters`, or return them if `clusters` is None."""
    codes = split_cluster_dimensions(clusters)[0]
    return values if codes is None else sum_by_code(codes, values, len(values))


def safe_sqrt(x: Array) -> Array:
    """Return `sqrt(x)`, with a value and gradient of zero where `x <= 0`."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def compute_mean_and_scale(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return each column's weighted mean and standard deviation, which is 1 if it is constant."""
    minimum, maximum = compute_min_and_max(values, weights)
    has_variation = maximum > minimum
    # Dividing by the range prevents overflow in the squares.
    origin, value_range = (
        xp.where(maximum >= minimum, minimum, 0),
        xp.where(has_variation, maximum - minimum, 1),
    )
    origin, value_range = stop_gradient((origin, value_range))  # both cancel in the result
    scaled = (values - origin) / value_range
    mean, is_missing = compute_weighted_mean(scaled, weights), xp.isnan(values)
    squares = replace_where(is_missing, np.nan, replace_where(is_missing, 0, scaled - mean) ** 2)
    variance = xp.where(has_variation, compute_weighted_mean(squares, weights), 1)
    return origin + value_range * mean, value_range * xp.sqrt(variance)


def compute_min_and_max(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the column minima and maxima of `values`, ignoring NaN and zero-weight rows."""
    is_excluded = xp.expand_dims(~(weights > 0), (*range(1, values.ndim),)) | xp.isnan(values)
    min_inputs, max_inputs = (
        replace_where(is_excluded, fill_value, values) for fill_value in (np.inf, -np.inf)
    )
    return min_inputs.min(axis=0), max_inputs.max(axis=0)


def compute_effective_sample_size(weights: Array, clusters: Array | None) -> Array:
    """Return Kish's effective sample size, sum(w)^2 / sum(w^2), over row or cluster `weights`.

    For two-way `clusters`, the result is the minimum over both dimensions.
    """
    cluster_weights = xp.stack(
        [
            sum_by_cluster(promote_to_float(weights), codes)
            for codes in split_cluster_dimensions(clusters)
        ]
    )
    return (
        cluster_weights.sum(axis=1) ** 2 / xp.maximum((cluster_weights**2).sum(axis=1), 1e-30)
    ).min()


def rescale_to_effective_size(weights: Array) -> Array:
    """Rescale sampling `weights` to sum to Kish's effective sample size."""
    return weights * weights.sum() / (weights**2).sum()
