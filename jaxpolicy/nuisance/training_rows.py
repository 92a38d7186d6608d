"""Selection and subsampling of the rows on which a nuisance model is fit.

A series has a fixed number of terms, so its mean squared error is O(1 / m) for m training rows. The
bias of a doubly robust estimate has that order, while its standard error is O(1 / sqrt(n)). With
m = n^(2/3), the ratio of bias to standard error still tends to zero. All n rows are scored.
"""

from collections.abc import Iterable

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.kernels import get_active_indices
from jaxpolicy.core.checks import as_count
from jaxpolicy.core.moments import (
    compute_mean_and_scale,
    compute_weighted_mean,
    rescale_to_effective_size,
)
from jaxpolicy.nuisance.protocols import Model, Traits

DEFAULT_SUBSAMPLE_THRESHOLD = 20_000
_REFERENCE_KURTOSIS = 8  # that of a Bernoulli variable with probability 0.1
_FIBONACCI_HASH_MULTIPLIER = np.uint32(2654435769)  # samples evenly from periodic row orders


def validate_subsample_threshold(subsample_above: int | None) -> int | None:
    """Return `subsample_above`, or raise an error unless it is None or a positive integer."""
    if subsample_above is None:
        return None
    return as_count("subsample_above", subsample_above, minimum=1)


def get_subsample_threshold(model: Model) -> int | None:
    """Return the validated `model.subsample_above`, or None if `model` has no such attribute."""
    return validate_subsample_threshold(getattr(model, "subsample_above", None))


def select_training_rows(
    model: Model, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None
) -> tuple[Array, Array, Array, Array, Array | None]:
    """Return `x`, `w`, `y`, `weights` and `clusters` restricted to the rows that `model` fits.

    Rows outside the subsample that `model.subsample_above` requests get weight zero. If the model
    `takes_numpy`, rows of weight zero are also removed from NumPy inputs.
    """
    if (threshold := get_subsample_threshold(model)) is not None:
        weights = subsample_weights(weights, [w, y], threshold)
    if not Traits.from_model(model).takes_numpy:
        return x, w, y, weights, clusters
    rows = get_active_indices(weights > 0)
    return x[rows], w[rows], y[rows], weights[rows], None if clusters is None else clusters[rows]


def subsample_weights(weights: Array, targets: Iterable[Array], threshold: int) -> Array:
    """Return `weights`, set to zero outside a deterministic subsample of the rows.

    A fraction (threshold / n)^(1/3) is kept, where n is the effective sample size. If any of
    `targets` has a kurtosis above `_REFERENCE_KURTOSIS`, n is reduced in proportion, so more rows
    are kept.
    """
    if len(weights) <= threshold:
        return weights
    effective_weights = rescale_to_effective_size(weights)
    sample_size = effective_weights.sum()
    for target in targets:
        mean, scale = compute_mean_and_scale(target, effective_weights)
        squares = xp.where(effective_weights > 0, (target - mean) / scale, 0) ** 2
        kurtosis = compute_weighted_mean(squares**2, effective_weights)
        sample_size = xp.minimum(
            sample_size, effective_weights.sum() / xp.maximum(kurtosis / _REFERENCE_KURTOSIS, 1)
        )
    row_hash = xp.cumsum(weights > 0, dtype=np.uint32) * _FIBONACCI_HASH_MULTIPLIER >> 8
    return weights * (row_hash < (threshold / sample_size) ** (1 / 3) * 2**24)
