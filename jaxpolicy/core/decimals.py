"""Short decimal representations of floating-point numbers."""

import decimal
from collections.abc import Iterator

import numpy as np


def find_shortest_decimal(low: float, high: float) -> float:
    """Return the number in [low, high) with the shortest decimal representation.

    A decimal such as 0.1 has different values in float32 and float64. If the interval is wide
    enough, the result separates `low` from `high` in both precisions.
    """
    with np.errstate(over="ignore"):
        max_low, min_high = (
            max(_get_float_representations(low)),
            min(_get_float_representations(high)),
        )
    low, high = (max_low, min_high) if max_low < min_high else (low, high)
    candidates = [number for number in _generate_decimal_ceilings(low) if low <= number < high]
    return min(candidates, key=lambda number: len(format_shortest_decimal(number)), default=low)


def format_shortest_decimal(number: float) -> str:
    """Return the shortest string that round-trips `number`, without a trailing ".0"."""
    return repr(float(number) + 0.0).removesuffix(".0")


def _get_float_representations(value: float) -> tuple[float, ...]:
    """Return `value`, its float32 rounding and, if those are equal, its parsed float32 string."""
    as_float32 = np.float32(value)
    return value, float(as_float32), float(str(as_float32)) if float(as_float32) == value else value


def _generate_decimal_ceilings(value: float) -> Iterator[float]:
    """Yield finite `value` rounded up to an integer, and then to 1 to 16 significant digits."""
    if np.isfinite(value):
        yield float(np.ceil(value))
        for digit_count in range(1, 17):
            yield float(
                decimal.Context(digit_count, decimal.ROUND_CEILING).create_decimal(repr(value))
            )
