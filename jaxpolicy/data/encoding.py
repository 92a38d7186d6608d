"""Encoding of the covariates as the design matrix of the nuisance models."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxpolicy.core.checks import Checks, require_float32_range
from jaxpolicy.core.status import Status
from jaxpolicy.data.columns import Frame
from jaxpolicy.data.variables import Variable
from jaxpolicy.regression.smooths import compute_inlier_range

_MAX_INDICATOR_COUNT = 32
_MIN_DISTINCT_OUTLIER_COUNT = 10
_MAX_RANGES_PER_TAIL = 2


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The mapping from one covariate to columns of the design matrix.

    Attributes:
        variable: The covariate.
        indicator_count: The number of one-hot columns. It is zero for a categorical covariate with
            too many levels or nested in the clusters, which `pipeline/adjustment.py` handles.
        outlier_ranges: Open intervals of outliers that each get an extra column. The models
            winsorize their inputs, so that a sentinel such as 1e9 is harmless; these columns keep
            the outliers that vary like real measurements.
        has_codes: Whether a categorical covariate without indicators is encoded as its codes, for a
            model that takes labels. Otherwise it is encoded as zeros.
    """

    variable: Variable
    indicator_count: int = 0
    outlier_ranges: tuple[tuple[float, float], ...] = ()
    has_codes: bool = False

    @classmethod
    def from_variable(
        cls, variable: Variable, frame: Frame, clusters: np.ndarray | None, has_codes: bool = False
    ) -> Self:
        """Choose the encoding of `variable` from its values in `frame`."""
        values, label_count = variable.encode(frame), len(variable.labels)
        if label_count <= 2:
            return cls(variable, outlier_ranges=_find_outlier_ranges(values[np.isfinite(values)]))
        should_omit_indicators = label_count > _MAX_INDICATOR_COUNT or is_nested(values, clusters)
        return cls(variable, 0 if should_omit_indicators else label_count, has_codes=has_codes)

    @property
    def has_hidden_levels(self) -> bool:
        """Whether the covariate has more than two categories and no one-hot columns."""
        return len(self.variable.labels) > 2 and not self.indicator_count

    @property
    def column_count(self) -> int:
        return self.indicator_count or 1 + len(self.outlier_ranges)

    def encode_columns(self, frame: Frame) -> np.ndarray:
        """Return the encoded covariate of `frame`, with shape (rows, `width`)."""
        values, name = self.variable.encode(frame).astype(float)[:, None], self.variable.name
        message = f"Column {name!r} has infinite values. Clip them, or replace them with NaN."
        Checks().require(~np.isinf(values), Status.NOT_FINITE, message)
        require_float32_range(values, [f"Column {name!r}"])
        if self.indicator_count:
            return np.where(np.isnan(values), np.nan, values == np.arange(self.indicator_count))
        if self.has_hidden_levels:
            return values * self.has_codes  # NaN * 0 keeps missing values
        outlier_columns = (
            np.where((low < values) & (values < high), values, np.nan)
            for low, high in self.outlier_ranges
        )
        return np.hstack([values, *outlier_columns])


def build_design_matrix(encodings: Sequence[Encoding], frame: Frame) -> np.ndarray:
    """Return the columns of all `encodings` of `frame` as one column-major matrix."""
    matrix = np.empty((len(frame), sum(encoding.column_count for encoding in encodings)), order="F")
    end = 0
    for encoding in encodings:
        end += encoding.column_count
        matrix[:, end - encoding.column_count : end] = encoding.encode_columns(frame)
    return matrix


def is_nested(values: np.ndarray, clusters: np.ndarray | None) -> bool:
    """Return whether each of `values` occurs in only one of `clusters`, and so in only one fold."""
    if clusters is None:
        return False
    is_observed = ~np.isnan(values)
    _, first_indices, codes = np.unique(values[is_observed], return_index=True, return_inverse=True)
    cluster_codes = clusters[is_observed].reshape(is_observed.sum(), clusters[0].size)
    return bool((cluster_codes == cluster_codes[first_indices[codes]]).all(axis=0).any())


def _find_outlier_ranges(values: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Return the intervals, beyond the winsorization bounds, in which `values` vary widely."""
    outlier_ranges = []
    for sign in -1, 1:
        tail = sign * values
        for _ in range(_MAX_RANGES_PER_TAIL):
            bound = compute_inlier_range(tail)[1]
            distinct, counts = np.unique(tail := tail[tail > bound], return_counts=True)
            if len(distinct) < _MIN_DISTINCT_OUTLIER_COUNT:
                break
            # A sentinel value is frequent, and far above the other outliers.
            is_sentinel = (counts > len(tail) / 10) & (distinct > 2 * np.quantile(distinct, 0.9))
            limit = distinct[is_sentinel].min(initial=np.inf)
            outlier_ranges.append((bound, limit) if sign > 0 else (-limit, -bound))
            tail = tail[tail < limit]
    return tuple(outlier_ranges)
