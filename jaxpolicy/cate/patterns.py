"""Candidate patterns: functions of one binned column, and products of functions of two.

Univariate patterns are steps, linear trends, hinges and Gaussian kernels. Each pattern's sum over
the rows is a linear function of a histogram, so all patterns are scored at once.
"""

import functools
import math
import statistics
from typing import NamedTuple, Self

import numpy as np

from jaxpolicy.backend.arrays import Array, matmul, promote_to_common_backend, xp
from jaxpolicy.backend.batching import compute_weighted_gram
from jaxpolicy.backend.kernels import compute_histograms, replace_where, sum_table_lookups
from jaxpolicy.backend.loops import arange_like, map_leading_axis
from jaxpolicy.core.pytree import pytree, static_field

# Bin counts for a single column and for each column of a pair. An extra bin holds missing values.
FINE_BIN_COUNT, COARSE_BIN_COUNT = 256, 16
_MAX_PAIRED_COLUMNS = 9
_SELF_PAIR_WEIGHT = 2  # in the prior; a column paired with itself gives intervals and curvature


def _compute_normal_scores(bin_count: int) -> np.ndarray:
    """Return the standard normal quantile at each bin's midpoint, and zero for the missing bin."""
    levels = (np.arange(bin_count) + 0.5) / bin_count
    return np.array([*map(statistics.NormalDist().inv_cdf, levels), 0])


def _build_step_patterns(bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return indicators of the bins above and below each threshold, zero for the missing bin."""
    bin_index = np.append(np.arange(bin_count), np.nan)
    thresholds = np.arange(1, bin_count)[:, None]
    return 1.0 * (bin_index >= thresholds), 1.0 * (bin_index < thresholds)


def _compute_std_prior(patterns: np.ndarray) -> np.ndarray:
    """Return prior probabilities proportional to the standard deviation of each of `patterns`."""
    return patterns.std(axis=1) / patterns.std(axis=1).sum()


def _build_single_patterns() -> tuple[np.ndarray, np.ndarray]:
    """Return the univariate patterns, (2, patterns, bins), and their prior, (2, patterns).

    Index 0 of the first axis is for ordered columns, and index 1 for categorical columns.
    """
    knots = NORMAL_SCORES[COARSE_BIN_COUNT:-1:COARSE_BIN_COUNT, None]
    kernels = [np.exp(-(((NORMAL_SCORES - knots) / width) ** 2) / 2) for width in (0.35, 0.7, 1.4)]
    groups = [
        (0.3, _build_step_patterns(FINE_BIN_COUNT)[0]),
        (0.25, np.stack([NORMAL_SCORES, np.tanh(NORMAL_SCORES)])),
        (0.17, np.maximum(np.vstack([NORMAL_SCORES - knots, knots - NORMAL_SCORES]), 0)),
        (0.25, np.vstack(kernels)),
        (0.03, np.eye(FINE_BIN_COUNT + 1)[-1:]),
    ]
    patterns = np.vstack([group for _, group in groups])
    prior = np.concatenate([mass * _compute_std_prior(group) for mass, group in groups])
    indicators = np.eye(*patterns.shape)
    return np.stack([patterns, indicators]), np.stack([prior, indicators.any(1)])


def _build_pair_factors() -> tuple[np.ndarray, np.ndarray]:
    """Return the factors of pairwise patterns, (2, factors, bins), and the prior of their products.

    The prior has shape (2, 2, factors, factors). Axes of length 2 are indexed by `is_category`.
    """
    above, below = _build_step_patterns(COARSE_BIN_COUNT)
    factors = np.vstack([above, below, above - below, _compute_normal_scores(COARSE_BIN_COUNT)])
    indicators, zeros = np.eye(*factors.shape), np.zeros(COARSE_BIN_COUNT - 1)
    threshold_prior = _compute_std_prior(above)
    step_prior = np.r_[threshold_prior, threshold_prior, zeros, 0] / 2
    sign_prior = np.r_[zeros, zeros, threshold_prior, 0]
    type_priors = np.stack([step_prior, sign_prior, np.r_[zeros, zeros, zeros, 1]])
    # Products of two steps, two signs or two linear terms are more probable than mixed products.
    joint_type_prior = np.array([[0.38, 0.03, 0.06], [0.03, 0.34, 0], [0.06, 0, 0.1]])
    category_prior = indicators.sum(axis=1) / indicators.sum()
    mixed_prior = np.outer(joint_type_prior.sum(axis=0) @ type_priors, category_prior)
    prior = [
        [type_priors.T @ joint_type_prior @ type_priors, mixed_prior],
        [mixed_prior.T, np.outer(category_prior, category_prior)],
    ]
    return np.stack([factors, indicators]), np.array(prior)


NORMAL_SCORES = _compute_normal_scores(FINE_BIN_COUNT)
_SINGLE_PATTERNS, _SINGLE_PRIOR = _build_single_patterns()
_PAIR_FACTORS, _PAIR_PRIOR = _build_pair_factors()


@pytree
class Binning:
    """A map to bin indices: quantile bins for ordered columns, and the code for a category."""

    edges: Array  # (columns, FINE_BIN_COUNT - 1)
    is_category: tuple[bool, ...] = static_field()

    @classmethod
    def fit(cls, x: Array, row_mask: Array, is_category: tuple[bool, ...]) -> Self:
        """Compute the quantile edges of each column of `x` on the rows in `row_mask`."""

        def compute_edges(column: Array) -> Array:
            ascending = xp.sort(xp.where(row_mask, column, np.nan))
            observed_count = xp.sum(ascending == ascending)
            levels = np.arange(1, FINE_BIN_COUNT) / FINE_BIN_COUNT
            return xp.take(ascending, (observed_count * levels).astype(np.int32))

        columns = promote_to_common_backend((x.T, row_mask))[0]
        return cls(map_leading_axis(compute_edges, columns), is_category)

    def __call__(self, x: Array) -> Array:
        """Return the bin indices of `x`, of shape (columns, rows). Ties get their middle bin."""

        def bin_column(edges: Array, values: Array, is_category: bool) -> Array:
            is_observed = values == values
            if is_category:
                bins = xp.where(is_observed, values, 0) % FINE_BIN_COUNT
            else:
                left = xp.searchsorted(edges, values)
                edge_index = xp.minimum(left, len(edges) - 1)
                right = xp.searchsorted(edges, edges, "right")[edge_index]
                bins = (left + xp.where(edges[edge_index] == values, right, left)) // 2
            return xp.where(is_observed, bins, FINE_BIN_COUNT).astype(np.int16)

        return xp.stack([*map(bin_column, self.edges, x.T, self.is_category)])


class Tables(NamedTuple):
    """One table per column and one per pair of columns, indexed either by bin or by pattern."""

    singles: Array
    pairs: Array


@pytree
class Cells:
    """Each row's index into the `Tables` by bin, for every column and pair of columns."""

    bins: Array  # (columns, rows)
    pair_cells: Array  # (pairs, rows)
    is_category: Array  # (columns,) of zeros and ones
    pairs: Array  # (2, pairs) of column indices; each paired column is also paired with itself

    @classmethod
    def from_bins(cls, bins: Array, is_category: Array, paired_columns: Array) -> Self:
        pair_indices = np.array(np.triu_indices(len(paired_columns)))
        coarse = _coarsen_bins(
            bins[paired_columns], xp.take(is_category, paired_columns), COARSE_BIN_COUNT
        )
        cells = xp.concatenate(
            [column * (COARSE_BIN_COUNT + 1) + coarse[k:] for k, column in enumerate(coarse)]
        )
        return cls(bins, cells, is_category.astype("int32"), xp.take(paired_columns, pair_indices))

    def sum_by_bin(self, values: Array) -> Tables:
        """Return the sum of `values`, of shape (rows,), in each bin of each column and pair."""
        pairs = compute_histograms(self.pair_cells, values, (COARSE_BIN_COUNT + 1) ** 2)
        singles = compute_histograms(self.bins, values, FINE_BIN_COUNT + 1)
        return Tables(singles, pairs.reshape(-1, COARSE_BIN_COUNT + 1, COARSE_BIN_COUNT + 1))

    def evaluate_tables(self, tables: Tables) -> Array:
        """Return the sum of each row's entries in `tables`, which are indexed by bin."""
        singles = sum_table_lookups(tables.singles, self.bins)
        return singles + sum_table_lookups(tables.pairs, self.pair_cells)

    def sum_by_pattern(self, sums: Tables, power: int = 1) -> Tables:
        """Convert the `sums` by bin of some values to the sums of `values * pattern**power`."""
        patterns, factors = _get_pattern_powers(power, sums.singles.dtype)
        ordered = matmul(sums.singles, patterns.T)
        categorical = xp.pad(sums.singles, [(0, 0), (0, len(patterns) - FINE_BIN_COUNT - 1)])
        first, second = xp.take(factors, self.is_category[self.pairs], axis=0)
        pairs = matmul(matmul(first, sums.pairs), second.mT)
        return Tables(xp.where(self.is_category[:, None], categorical, ordered), pairs)

    def combine_patterns(self, coefficients: Tables) -> Tables:
        """Return the sum of `coefficients * patterns` by bin: the transpose of `sum_by_pattern`."""
        patterns, factors = _get_pattern_powers(1, coefficients.singles.dtype)
        ordered = matmul(coefficients.singles, patterns)
        categorical = coefficients.singles[:, : FINE_BIN_COUNT + 1]
        first, second = xp.take(factors, self.is_category[self.pairs], axis=0)
        pairs = matmul(matmul(first.mT, coefficients.pairs), second)
        return Tables(xp.where(self.is_category[:, None], categorical, ordered), pairs)

    def compute_prior(self, mask: Tables, column_weights: Array) -> Tables:
        """Return the prior over the patterns in `mask`; `singles` and `pairs` each sum to one.

        `column_weights` scale the prior mass of each column.
        """
        dtype = column_weights.dtype
        first, second = self.is_category[self.pairs]
        pair_weights = xp.sqrt(column_weights[self.pairs].prod(axis=0))
        is_self_pair = self.pairs[0] == self.pairs[1]
        pair_weights = xp.where(is_self_pair, _SELF_PAIR_WEIGHT * pair_weights, pair_weights)
        singles = xp.take(_SINGLE_PRIOR.astype(dtype), self.is_category, axis=0) * mask.singles
        singles *= column_weights[:, None] / (singles.sum(axis=1, keepdims=True) + 1e-9)
        pair_priors = np.concatenate(_PAIR_PRIOR).astype(dtype)
        pairs = xp.take(pair_priors, 2 * first + second, axis=0) * mask.pairs
        pairs *= pair_weights[:, None, None] / (pairs.sum(axis=(1, 2), keepdims=True) + 1e-9)
        return Tables(*(table / (table.sum() + 1e-9) for table in (singles, pairs)))

    def get_leaf_mask(self, depth: int) -> Tables:
        """Return a mask of the patterns that are the indicator of a leaf in a tree of `depth`."""
        is_binary_pattern, is_binary_factor = (
            np.isin(table, [0, 1]).all(axis=-1) for table in (_SINGLE_PATTERNS, _PAIR_FACTORS)
        )
        first, second = xp.take(is_binary_factor, self.is_category[self.pairs], axis=0)
        is_self_pair = (self.pairs[0] == self.pairs[1])[:, None, None]
        is_single_split = is_self_pair & np.eye(is_binary_factor.shape[1], dtype=bool)
        pairs = first[..., None] & second[:, None] & (is_single_split | (depth > 1))
        return Tables(xp.take(is_binary_pattern, self.is_category, axis=0), pairs)


def select_paired_columns(
    bins: Array, is_category: Array, target: Array, precision: Array
) -> Array:
    """Return the indices of at most `_MAX_PAIRED_COLUMNS` columns to use in pairwise patterns.

    Columns are ranked by the evidence that `target` depends on them, alone or in an interaction.
    """
    if len(bins) <= _MAX_PAIRED_COLUMNS:
        return arange_like(len(bins), like=bins)
    total, quartiles = precision.sum(), _coarsen_bins(bins, is_category, 4)
    weighted_target = precision * (target - matmul(precision, target) / total)
    sums, bin_precisions = (
        compute_histograms(quartiles, values, 5) for values in (weighted_target, precision)
    )
    main_scores = (sums**2 / (bin_precisions + 1e-6 * total) - (bin_precisions > 0)).sum(axis=1)
    signs: Array = xp.take(np.tanh(2 * NORMAL_SCORES).astype(target.dtype), bins)
    signs = replace_where(is_category[:, None], bins & 1, signs)
    signs -= matmul(signs, precision)[:, None] / total
    variances = compute_weighted_gram(signs**2, precision) + 1e-3 * total
    pair_scores = (compute_weighted_gram(signs, weighted_target) ** 2 / variances).max(axis=1)
    importance = main_scores + xp.maximum(pair_scores - 3 * math.log(len(bins)), 0)
    return xp.argsort(-importance, stable=True)[:_MAX_PAIRED_COLUMNS].astype(np.int32)


def _coarsen_bins(bins: Array, is_category: Array, bin_count: int) -> Array:
    """Merge `bins` into `bin_count` bins, a power of two, plus one for missing values."""
    coarse = replace_where(
        is_category[:, None], bins & (bin_count - 1), bins // (FINE_BIN_COUNT // bin_count)
    )
    return replace_where(bins == FINE_BIN_COUNT, bin_count, coarse)


@functools.cache
def _get_pattern_powers(power: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    return (_SINGLE_PATTERNS[0] ** power).astype(dtype), (_PAIR_FACTORS**power).astype(dtype)
