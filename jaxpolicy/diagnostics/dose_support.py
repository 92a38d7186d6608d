"""Detection of point masses and of empty intervals in the empirical distribution of a dose."""

from typing import NamedTuple, Self

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.host import stop_gradient
from jaxpolicy.nuisance.shifts import Intervals

_MAX_POINT_MASS_COUNT = 4
_MAX_GAP_COUNT = 48
_MIN_ROW_COUNT = 10
_MIN_POINT_MASS_FRACTION = 0.005
_MIN_DISTINCT_DOSE_COUNT = 6  # with fewer, the dose is a discrete grid and has no point masses
# The minimum ratio of a point mass's row count to that of the adjacent doses. It is larger in the
# interior, where rounding of the recorded doses also produces ties.
_MIN_BOUNDARY_RATIO, _MIN_MODE_RATIO, _MIN_INTERIOR_RATIO = 3, 10, 50
_MIN_RELATIVE_GAP_WIDTH = 0.025  # relative to the range of the central 90% of doses
_DOSE_MATCH_TOLERANCE = 0.003  # relative to that range, so that 2.99 + 10% matches 3.29
_MIN_GAP_TO_SPREAD_RATIO = 5  # a gap's width over the range of the adjacent rows' doses
_GAP_MARGIN_FRACTION = 0.02  # relative to a gap's width, so that 9.99 + 10% matches 10.99


class ObservedDoses(NamedTuple):
    """The sorted doses of the rows of positive weight, and the number of those rows."""

    sorted_doses: Array  # rows of zero weight sort last, as infinity
    row_count: Array

    @classmethod
    def from_doses(cls, w: Array, weights: Array) -> Self:
        return cls(xp.sort(xp.where(weights > 0, stop_gradient(w), np.inf)), (weights > 0).sum())

    def get_order_statistics(self, indices: Array) -> Array:
        """Return the sorted doses at `indices`, which are clipped to the valid range."""
        return xp.take(self.sorted_doses, xp.clip(indices, 0, self.row_count - 1))

    def count_matching_rows(self, doses: Array) -> Array:
        """Return the row count of the observed dose that matches each of `doses`, or 0 if none.

        The candidates are the two adjacent observed doses. If both are within the tolerance, the
        larger count is returned.
        """
        upper_indices = xp.searchsorted(self.sorted_doses, doses)
        neighbors = self.get_order_statistics(xp.stack([upper_indices - 1, upper_indices]))
        stop, start = (
            xp.searchsorted(self.sorted_doses, neighbors, side=side) for side in ("right", "left")
        )
        tolerance = _DOSE_MATCH_TOLERANCE * self.central_range + 2 * self.rounding_tolerance
        return (xp.subtract(stop, start) * (xp.abs(neighbors - doses) <= tolerance)).max(axis=0)

    @property
    def central_range(self) -> Array:
        """The distance between the 5th and 95th percentiles of the doses."""
        return self.get_order_statistics(19 * self.row_count // 20) - self.get_order_statistics(
            self.row_count // 20
        )

    @property
    def rounding_tolerance(self) -> Array:
        """The floating-point tolerance, which is 4 machine epsilons of the largest magnitude."""
        max_magnitude = xp.maximum(-self.sorted_doses[0], self.get_order_statistics(self.row_count))
        return 4 * np.finfo(self.sorted_doses.dtype).eps * max_magnitude

    def find_point_masses(self) -> Intervals:
        """Return the point masses, such as zero or a cap, as intervals of floating-point width."""
        indices, doses = np.arange(len(self.sorted_doses)), self.sorted_doses
        start, stop = (xp.searchsorted(doses, doses, side=side) for side in ("left", "right"))
        counts = xp.where(indices < self.row_count, stop - start, 0)
        is_lowest, is_highest = start == 0, stop >= self.row_count
        lower_counts = xp.where(is_lowest, 0, xp.take(counts, xp.maximum(start - 1, 0)))
        upper_counts = xp.where(is_highest, 0, xp.take(counts, xp.minimum(stop, len(counts) - 1)))
        interior_ratio = xp.where(counts == counts.max(), _MIN_MODE_RATIO, _MIN_INTERIOR_RATIO)
        min_ratio = xp.where(is_lowest | is_highest, _MIN_BOUNDARY_RATIO, interior_ratio)
        is_run_start = (indices == start) & (counts > 0)
        is_mass = is_run_start & (counts >= min_ratio * xp.maximum(lower_counts, upper_counts))
        is_mass &= counts >= xp.maximum(_MIN_POINT_MASS_FRACTION * self.row_count, _MIN_ROW_COUNT)
        is_mass &= is_run_start.sum() >= _MIN_DISTINCT_DOSE_COUNT
        bounds = doses - self.rounding_tolerance, doses + self.rounding_tolerance
        return _select_top_intervals(xp.where(is_mass, counts, 0), *bounds, _MAX_POINT_MASS_COUNT)

    def find_support_gaps(self) -> Intervals:
        """Return the widest intervals that contain no observed dose.

        They occur between the values of a discrete grid, or between zero and the minimum dose.
        """
        indices = np.arange(len(self.sorted_doses))
        low, high = self.get_order_statistics(indices), self.get_order_statistics(indices + 1)
        lower_indices, upper_indices = indices + 1 - _MIN_ROW_COUNT, indices + _MIN_ROW_COUNT
        spread = xp.minimum(
            xp.where(lower_indices >= 0, low - self.get_order_statistics(lower_indices), np.inf),
            xp.where(
                upper_indices < self.row_count,
                self.get_order_statistics(upper_indices) - high,
                np.inf,
            ),
        )
        width = high - low
        is_gap = width > _MIN_RELATIVE_GAP_WIDTH * self.central_range
        is_gap &= width > _MIN_GAP_TO_SPREAD_RATIO * spread
        margin = _GAP_MARGIN_FRACTION * width + self.rounding_tolerance
        bounds = low + margin, high - margin
        return _select_top_intervals(xp.where(is_gap, width, 0), *bounds, _MAX_GAP_COUNT)


def _select_top_intervals(sizes: Array, low: Array, high: Array, count: int) -> Intervals:
    """Return the `count` intervals with the largest positive `sizes`, padded with empty ones."""
    indices = xp.argsort(-sizes)[:count]
    is_valid = xp.take(sizes, indices) > 0
    return Intervals(*(xp.where(is_valid, xp.take(bound, indices), 0) for bound in (low, high)))
