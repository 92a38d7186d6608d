"""Feature values that retain float64 precision when JAX is in its default 32-bit mode."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.host import is_traced
from jaxpolicy.core.pytree import pytree

_SIGN_BIT = np.uint32(1 << 31)


@pytree
class Values:
    """Numbers as float32 and, if the input had more precision, as the two words of a float64."""

    rounded: Array
    words: Array | None  # (..., 2): the low and the high uint32 word

    @classmethod
    def from_array(cls, x: Array) -> "Values":
        """Return the values of `x`. `words` is None if `x` is float32, or traced and not 64-bit."""
        if is_traced(x):
            is_64_bit = x.dtype.itemsize == 8
            words = jax.lax.bitcast_convert_type(x.astype(float), jnp.uint32) if is_64_bit else None
            return cls(x.astype(jnp.float32), words)
        if x.dtype == np.float32:
            return cls(x, None)
        x = np.array(x, "<f8", order="C", copy=None)
        with np.errstate(over="ignore"):
            return cls(x.astype(np.float32), x[..., None].view("<u4"))

    def to_numpy(self) -> np.ndarray:
        if self.words is None:
            return np.asarray(self.rounded, np.float64)
        return np.ascontiguousarray(self.words, "<u4").view("<f8")[..., 0]

    def is_at_most(self, other: "Values") -> Array:
        """Return `self <= other` in the precision that both have; false where either is NaN."""
        if self.words is None or other.words is None:
            return self.rounded <= other.rounded
        high, low = _to_sort_key(self.words)
        other_high, other_low = _to_sort_key(other.words)
        is_ordered = (high < other_high) | (high == other_high) & (low <= other_low)
        return is_ordered & (self.rounded == self.rounded) & (other.rounded == other.rounded)


def _to_sort_key(words: Array) -> tuple[Array, Array]:
    """Return (high, low) unsigned words that sort like their float64, with -0.0 equal to 0.0."""
    low, high = words[..., 0], words[..., 1]
    is_negative = (high > _SIGN_BIT) | (high == _SIGN_BIT) & (low > 0)
    return xp.where(is_negative, ~high, high | _SIGN_BIT), xp.where(is_negative, ~low, low)
