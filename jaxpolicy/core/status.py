"""Status codes that explain a NaN result, since traced code cannot raise exceptions."""

import enum

import numpy as np

from jaxpolicy.backend.arrays import Array, Boolean, Numeric, xp


class Status(enum.IntEnum):
    """The error code of a result. `Status(int(result.status)).advice` describes it."""

    OK = 0
    NOT_FINITE = 1
    BAD_WEIGHTS = 2
    BAD_OPTION = 3
    BAD_ACTION = 4
    INFEASIBLE = 5
    NO_TREE_FOUND = 6
    TOO_FEW_ROWS = 7
    CONSTANT_DOSE = 8
    DETERMINED_DOSE = 9
    FIT_FAILED = 10
    NO_OVERLAP = 11
    RARE_ARM = 12
    WEAK_INSTRUMENT = 13

    @property
    def advice(self) -> str:
        """A message that describes the cause of this status and its remedy."""
        return _ADVICE[self]


class StatusError(ValueError):
    """A failed check of concrete values, with the `status` that a traced call would return."""

    def __init__(self, message: str, status: Status = Status.BAD_OPTION) -> None:
        super().__init__(message)
        self.status = status


_ADVICE = {
    Status.OK: "No error occurred.",
    Status.NOT_FINITE: "An input has missing or infinite values. Drop or impute those rows.",
    Status.BAD_WEIGHTS: "Weights must be finite, nonnegative, and not all zero.",
    Status.BAD_OPTION: "An option or a code is out of range. Call without jit for details.",
    Status.BAD_ACTION: "An action is out of range, or a row's probabilities do not sum to one.",
    Status.INFEASIBLE: (
        "No tree of this depth satisfies the constraints. Relax a constraint, or increase depth."
    ),
    Status.NO_TREE_FOUND: (
        "The search found no tree that satisfies the constraints, but did not prove infeasibility. "
        "Relax a constraint, or increase time_limit or work_limit."
    ),
    Status.TOO_FEW_ROWS: "There are too few rows or clusters with positive weight.",
    Status.CONSTANT_DOSE: "The dose has zero variance, so its effect is not identified.",
    Status.DETERMINED_DOSE: (
        "The covariates almost completely determine the dose, so its effect is not identified. "
        "Remove any covariate that is a copy or a consequence of the dose."
    ),
    Status.FIT_FAILED: (
        "A nuisance model returned NaN or infinite values. Check that the data are in its range."
    ),
    Status.NO_OVERLAP: (
        "There is no overlap: many rows would be assigned a dose or an action whose propensity, "
        "given their covariates, is near zero. Exclude those rows, use a smaller shift, or remove "
        "any covariate that almost completely determines the treatment."
    ),
    Status.RARE_ARM: "An action has too few rows or clusters. Merge it with another action.",
    Status.WEAK_INSTRUMENT: (
        "The instrument is weak: given the covariates, its first-stage effect on the treatment is "
        "near zero in all or many rows."
    ),
}


def flag_status(has_failed: Boolean, status: Status) -> Array:
    """Return int32 codes: `status` where `has_failed` is true, and `Status.OK` elsewhere."""
    return xp.where(has_failed, int(status), int(Status.OK)).astype(np.int32)


def mask_failures(status: Numeric, values: Array) -> Array:
    """Return `values` with NaN where `status` is not `Status.OK`.

    The mask is multiplicative, so the gradient of a failed result is NaN instead of zero.
    """
    return values * xp.where(status == 0, 1, np.nan).astype(np.float32)


def get_first_failure(*statuses: Numeric) -> Array:
    """Return the first of `statuses` that is not `Status.OK`, which usually causes the rest."""
    result = statuses[-1]
    for status in reversed(statuses[:-1]):
        result = xp.where(status != 0, status, result)
    return xp.asarray(result, np.int32)
