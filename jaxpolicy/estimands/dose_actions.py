"""Parsing and validation of the actions on a dose: derivative directions and finite shifts."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.host import is_concrete_scalar, is_true_or_traced, stop_gradient
from jaxpolicy.core.checks import Checks, as_numbers
from jaxpolicy.core.status import Status
from jaxpolicy.crossfit.sample import Sample
from jaxpolicy.diagnostics.dose_support import ObservedDoses
from jaxpolicy.nuisance.shifts import Intervals, Shifts

_DIRECTION_SIGNS = {"raise": 1, "lower": -1}
# The minimum number of rows at the dose that a shift maps to or from a point mass.
_MIN_MATCHING_ROW_COUNT = 5
_MIN_SUPPORTED_FRACTION = 0.02  # The denominator is the rows whose shifted dose is in range.
_PERCENTAGE_PATTERN = re.compile(r"[-+]?\d+(\.\d+)?%")


def parse_directions(directions: Sequence[str]) -> tuple[str, ...]:
    """Validate `directions` and return them as a tuple without "keep", which is action 0."""
    names = [directions] if isinstance(directions, str) else directions
    parsed = tuple(str(name) for name in names if name != "keep")
    if not parsed or len(set(parsed)) < len(parsed) or not set(parsed) <= set(_DIRECTION_SIGNS):
        raise ValueError(f'directions must be "raise", "lower" or both, not {directions!r}.')
    return parsed


def get_direction_signs(directions: Sequence[str]) -> np.ndarray:
    """Return 1 for each "raise" and -1 for each "lower" in `directions`."""
    return np.array([_DIRECTION_SIGNS[name] for name in parse_directions(directions)], np.int8)


def list_shifts(shifts: Any) -> list[Any]:
    """Return `shifts` as a list, without any zero shift, which is action 0."""
    shifts = [shifts] if isinstance(shifts, str) or not np.iterable(shifts) else list(shifts)
    nonzero = [
        shift for shift in shifts if is_true_or_traced(xp.asarray(_parse_shift(shift)).any())
    ]
    if not nonzero:
        raise ValueError("shifts must contain at least one value that is not zero.")
    return nonzero


def build_shifts(shifts: Any, sample: Sample, checks: Checks) -> tuple[Shifts, Intervals]:
    """Validate `shifts` against the doses of `sample`, and return them as affine maps.

    The second result holds the point masses that no shift maps from or to, whose rows carry no
    information about any shift. Both results are in terms of `sample.w`, which may be centered.
    """
    shifts, dtype = list_shifts(shifts), sample.w.dtype
    rate, step = xp.asarray([_parse_shift(shift) for shift in shifts], float).T
    step = (step + rate * sample.offsets[:, -2].astype(float).sum()).astype(dtype)
    factor, doses = (1 + rate).astype(dtype), ObservedDoses.from_doses(sample.w, sample.weights)
    masses, gaps = doses.find_point_masses(), doses.find_support_gaps()

    def invert_shifts(shifted_doses: Array) -> Array:
        return (shifted_doses - step[:, None]) / xp.where(factor > 0, factor, 1)[:, None]

    # The tolerance keeps a shift onto the end of a discrete dose grid in range despite rounding.
    min_dose, max_dose = (
        sample.w.min() - doses.rounding_tolerance,
        sample.w.max() + doses.rounding_tolerance,
    )
    centers = (masses.low + masses.high) / 2
    shifted_centers = factor[:, None] * centers + step[:, None]
    is_mass_in_range = (min_dose <= shifted_centers) & (shifted_centers <= max_dose)
    is_mass_blocked = (
        is_mass_in_range & (doses.count_matching_rows(shifted_centers) < _MIN_MATCHING_ROW_COUNT)
    ).any(axis=0)
    is_mass_target = (
        doses.count_matching_rows(invert_shifts(centers)) >= _MIN_MATCHING_ROW_COUNT
    ).any(axis=0)
    gap_preimages = stop_gradient(
        Intervals(invert_shifts(gaps.low), invert_shifts(gaps.high)).with_mask(gaps.low < gaps.high)
    )
    blocked = jax.tree.map(xp.append, gap_preimages, masses.with_mask(is_mass_blocked))
    is_nonempty = xp.hstack(
        [intervals.low < intervals.high for intervals in (gaps, masses, masses)]
    )
    breakpoints = xp.where(is_nonempty, xp.hstack([gaps.low, masses.low, masses.high]), np.inf)

    def broadcast_to_shifts(leaf: Array) -> Array:
        return xp.broadcast_to(leaf, (len(shifts), *leaf.shape)).astype(dtype)

    shift_maps = Shifts(
        factor, step, *jax.tree.map(broadcast_to_shifts, (min_dose, max_dose, blocked, breakpoints))
    )
    w, is_active = sample.w[:, None], sample.weights[:, None] > 0
    in_range = shift_maps.is_observed(factor * w + step) & is_active
    is_valid = (in_range & (factor * w + step != w)).any(axis=0) & (rate > -1)
    min_counts = _MIN_SUPPORTED_FRACTION * in_range.sum(axis=0)
    is_supported = (in_range & ~gap_preimages.contains_dose(w)).sum(axis=0) >= min_counts
    for index, name in enumerate(map(describe_shift, shifts)):
        message = (
            f"{name} must be finite, above -100%, and map at least one dose to a different value "
            "within the observed range."
        )
        checks.require(is_valid[index], Status.BAD_OPTION, message)
        message = (
            f"{name} maps over {1 - _MIN_SUPPORTED_FRACTION:.0%} of the doses into gaps between "
            "the observed values. Use a multiple of the spacing of the dose grid."
        )
        checks.require(is_supported[index], Status.NO_OVERLAP, message)
    message = (
        f"Under {_MIN_SUPPORTED_FRACTION:.0%} of rows are mapped to an observed dose by all of the "
        "shifts. Pass fewer shifts per call."
    )
    shifted_counts = (shift_maps.is_applicable(w) & is_active).sum(axis=0)
    checks.require((shifted_counts >= min_counts).all(), Status.NO_OVERLAP, message)
    is_mass_isolated = ~is_mass_target & (is_mass_blocked | ~is_mass_in_range.any(axis=0))
    return shift_maps, masses.with_mask(is_mass_isolated)


def describe_shift(shift: Any) -> str:
    """Return the subject of an error message about `shift`, with its value unless it is traced."""
    is_concrete = isinstance(shift, str) or is_concrete_scalar(shift)
    return f"The shift by {str(shift).removesuffix('.0')}" if is_concrete else "A shift"


def _parse_shift(shift: Any) -> tuple[Any, Any]:
    """Return the `(rate, step)` for which `shift` maps w to `(1 + rate) * w + step`."""
    if not isinstance(shift, str):
        return 0.0, as_numbers("shifts", shift)
    if not _PERCENTAGE_PATTERN.fullmatch(shift):
        raise ValueError(f'shifts must be numbers or a percentage such as "-10%", not {shift!r}.')
    return float(shift[:-1]) / 100, 0.0
