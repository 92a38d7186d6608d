"""Input validation, which raises an error for concrete values and sets a status for traced ones."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Boolean, Numeric, xp
from jaxpolicy.backend.devices import unshard_array
from jaxpolicy.backend.host import is_traced, promote_to_float, to_host
from jaxpolicy.core.status import Status, StatusError, flag_status, get_first_failure

MAX_MAGNITUDE = 1e37  # leaves a margin below the float32 maximum, 3.4e38


class Checks:
    """An accumulator for the validation status of one call."""

    def __init__(self) -> None:
        self.status: Array = np.zeros((), np.int32)

    def record_status(self, status: Array) -> None:
        """Record `status`, unless an earlier failure has already been recorded."""
        self.status = get_first_failure(self.status, to_host(status))

    def finalize_status(self) -> Array:
        """Return the accumulated status, or raise `StatusError` if it is a concrete failure."""
        if not is_traced(self.status) and self.status:
            status = Status(int(self.status))
            raise StatusError(status.advice, status)
        return self.status

    def require(self, is_valid: Boolean, status: Status, message: str) -> None:
        """Require every element of `is_valid` to be true.

        A traced failure records `status`. A concrete failure raises `StatusError` with `message`
        and, if `is_valid` is an array, the index of the first invalid row.
        """
        if is_traced(is_valid):
            self.record_status(flag_status(~xp.all(is_valid), status))
        elif not np.all(is_valid):
            raise StatusError(message + _describe_invalid_rows(np.asarray(is_valid)), status)

    def require_finite(self, name: str, values: Array, mask: Array) -> Array:
        """Require `values` to be finite where `mask` is true, and return them zeroed elsewhere."""
        values = xp.where(mask, values, 0)
        self.require(
            xp.isfinite(values),
            Status.NOT_FINITE,
            f"{name} has missing or infinite values. Drop or impute those rows.",
        )
        return values

    def validate_weights(self, weights: Any, row_count: int) -> Array:
        """Validate sampling `weights` and scale them to a maximum of 1. None gives all ones."""
        if weights is None:
            return np.ones(row_count)
        weights = promote_to_float(as_rows("weights", weights, row_count, ndim=1))
        message = "weights must be finite and not negative."
        self.require(xp.isfinite(weights) & (weights >= 0), Status.BAD_WEIGHTS, message)
        self.require(
            xp.any(weights > 0),
            Status.BAD_WEIGHTS,
            "weights are all zero. At least one must be positive.",
        )
        # The `where` gives zero-weight rows a zero gradient.
        return xp.where(weights == 0, 0, weights) / weights.max()


def _describe_invalid_rows(is_valid: np.ndarray) -> str:
    if is_valid.ndim == 0:
        return ""
    invalid_rows = np.flatnonzero(~is_valid.reshape(len(is_valid), -1).all(axis=1))
    return (
        f" ({len(invalid_rows):,} of {len(is_valid):,} rows; "
        f"the first is at position {invalid_rows[0]}.)"
    )


def as_numbers(name: str, values: Any) -> Array:
    """Convert `values` to a real-valued NumPy array, or to a JAX array if any element is traced."""
    if is_traced(values):
        return unshard_array(jnp.asarray(values))
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "O" or jax.dtypes.issubdtype(array.dtype, jnp.floating):
        try:
            return array.astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers only: {error}") from None
    raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")


def as_rows(name: str, values: Any, row_count: int | None = None, *, ndim: int) -> Array:
    """Convert `values` with `as_numbers`, and require `ndim` axes and `row_count` rows if given."""
    array = as_numbers(name, values)
    if array.ndim != ndim:
        expected = "(rows,)" if ndim == 1 else "(rows, columns)"
        raise ValueError(f"{name} must have shape {expected}, but has shape {array.shape}.")
    if row_count is not None and len(array) != row_count:
        raise ValueError(
            f"The inputs have unequal lengths: {name} has {len(array):,} rows, "
            f"expected {row_count:,}."
        )
    return array


def require_positive(name: str, value: Any) -> None:
    """Raise `ValueError` if `value`, the hyperparameter `name`, is a Python number that is not > 0.

    Other types are not checked, because JAX unflattens pytrees with arbitrary placeholder leaves.
    """
    if isinstance(value, int | float) and not value > 0:
        raise ValueError(f"{name} must be positive, not {value}.")


def require_float32_range(columns: Array, names: Sequence[str]) -> None:
    """Raise `ValueError` if most nonzero values of a column would under- or overflow in float32."""
    for j, magnitudes in enumerate([] if is_traced(columns) else map(abs, columns.T)):
        out_of_range_count = np.count_nonzero(
            (magnitudes > MAX_MAGNITUDE) | (magnitudes < 1e-32) & (magnitudes > 0)
        )
        if 2 * out_of_range_count > np.count_nonzero(magnitudes > 0):
            raise ValueError(
                f"{names[j]} is too large or too small for float32: most nonzero magnitudes are "
                f"outside [1e-32, {MAX_MAGNITUDE:g}]. Change its units."
            )


def is_probability_vector(probabilities: Array) -> Array:
    """Return whether each row of `probabilities` is nonnegative and sums to 1, within 1e-3."""
    return (abs(probabilities.sum(axis=1) - 1) < 1e-3) & (probabilities >= 0).all(axis=1)


def require_at_most_one(**options: Any) -> None:
    """Raise `ValueError` if both of two mutually exclusive `options` are not None."""
    if all(value is not None for value in options.values()):
        raise ValueError(f"Pass {' or '.join(options)}, not both.")


def require_level(level: Numeric) -> None:
    """Raise `ValueError` if the confidence `level` is concrete and outside (0, 1)."""
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")


def as_count(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an `int` of at least `minimum`. It must be static, since it sets shapes."""
    if is_traced(value):
        raise TypeError(f"{name} cannot be traced. Close over it, or list it in static_argnames.")
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def as_codes(name: str, labels: Any, row_count: int) -> Array:
    """Encode `labels`, of shape (row_count,) and any sortable dtype, as int32 codes from 0."""
    labels = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
    if labels.shape != (row_count,):
        raise ValueError(
            f"The inputs have unequal lengths: {name} has shape {labels.shape}, "
            f"expected ({row_count},)."
        )
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=row_count)[1].astype(jnp.int32)
    if np.any(labels != labels) or (labels.dtype == object and None in labels.tolist()):
        raise ValueError(f"{name} has missing values. Assign a label to every row.")
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)


def as_clusters(labels: Any, row_count: int) -> Array:
    """Encode cluster `labels` as codes of shape (row_count,), or (row_count, 2) if two-way."""
    if np.shape(labels) != (row_count, 2):
        return as_codes("clusters", labels, row_count)
    labels = labels if is_traced(labels) else np.asarray(labels)
    return xp.stack([as_codes("clusters", column, row_count) for column in labels.T], axis=1)
