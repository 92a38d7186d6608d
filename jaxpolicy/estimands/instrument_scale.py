"""Validation of an instrument, and min-max scaling of its values to [0, 1]."""

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.core.checks import Checks
from jaxpolicy.core.pytree import pytree
from jaxpolicy.core.status import Status
from jaxpolicy.crossfit.sample import Sample

_TAIL_FRACTION = 0.005  # The fraction of a non-binary instrument winsorized in each tail.


@pytree
class InstrumentScale:
    """An affine map of the instrument that sends its lower limit to 0 and its upper limit to 1.

    Attributes:
        limits: The lower limit rounded to the working dtype, its rounding error, and the range.
        is_binary: Whether the instrument has exactly two values.
    """

    limits: Array
    is_binary: Array

    def __call__(self, z: Array) -> Array:
        z = ((z - self.limits[0] - self.limits[1]) / self.limits[2]).astype(self.limits.dtype)
        return xp.where(abs(z - z.round()) < 1e-6, z.round(), z)


def fit_instrument_scale(data: Sample, checks: Checks) -> InstrumentScale:
    """Validate the column "z" of `data` and return its scale.

    The limits of a non-binary instrument are its tail quantiles. Winsorizing at them adds no bias,
    because any function of a valid instrument is also a valid instrument.
    """
    z, dtype = data["z"], data.w.dtype
    for name, values in ("treatment", data.w), ("instrument", z):
        message = f"The {name} is constant, so the treatment effect is not identified."
        checks.require(values.min() < values.max(), Status.WEAK_INSTRUMENT, message)
    is_binary = ((z == z.min()) | (z == z.max())).all()
    if {"propensities", "treatment_means"} & set(data.columns):
        message = (
            "propensities and treatment_means require a binary instrument, but z has more than two "
            "values. Omit them."
        )
        checks.require(is_binary, Status.BAD_OPTION, message)
    quantile_levels = np.array([_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    quantiles = xp.nanquantile(xp.where(data.weights > 0, z, np.nan), quantile_levels)
    should_use_extremes = is_binary | (quantiles[0] == quantiles[1])
    low, high = xp.where(should_use_extremes, xp.stack([z.min(), z.max()]), quantiles)
    limits = xp.stack([low.astype(dtype), low - low.astype(dtype), high - low])
    return InstrumentScale(limits.astype(dtype), is_binary)


def is_zero_one(z: Array) -> Array:
    return ((z == 0) | (z == 1)).all()


def compute_arm_mask(z: Array, is_binary: Array) -> Array:
    """Return the arm membership mask of the scaled instrument `z`, of shape (row_count, 2).

    Every row of a non-binary instrument belongs to both arms, so that the overlap checks pass.
    """
    return (z[:, None] == np.arange(2)) | ~is_binary
