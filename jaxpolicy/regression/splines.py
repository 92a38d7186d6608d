"""Natural cubic splines, in the same basis as R's `splines::ns`."""

import functools

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array, matmul
from jaxpolicy.core.pytree import pytree


@pytree
class NaturalSpline:
    knots: Array  # including the two boundary knots
    null_space: Array  # the B-spline combinations with zero second derivative at the boundary

    @classmethod
    def from_knots(cls, knots: Array) -> "NaturalSpline":
        second_derivative = jax.jacfwd(jax.jacfwd(functools.partial(_evaluate_b_splines, knots)))
        constraints = jax.vmap(second_derivative, out_axes=1)(knots[jnp.array([0, -1])])
        return cls(knots, jnp.linalg.qr(constraints, mode="complete").Q[:, 2:])

    def __call__(self, w: Array) -> Array:
        """Return `len(knots) - 1` terms at the scalar `w`, linear beyond the boundary knots."""
        low, high = self.knots[0], self.knots[-1]
        clipped = jnp.where(w < low, low, jnp.where(w > high, high, w))
        value, extrapolation = jax.jvp(
            functools.partial(_evaluate_b_splines, self.knots), (clipped,), (w - clipped,)
        )
        return matmul(value + extrapolation, self.null_space)


def _evaluate_b_splines(knots: Array, w: Array) -> Array:
    """Return the cubic B-splines at `w` by de Boor's recursion.

    The first is omitted, since it is redundant with an intercept.
    """
    interval_index = jnp.sum(w >= knots[1:-1])
    knots = jnp.pad(knots, 3, mode="edge")
    values = (jnp.arange(len(knots) - 1) == interval_index + 3).astype(w.dtype)
    for order in 1, 2, 3:
        width = knots[order:] - knots[:-order]
        fraction = (w - knots[:-order]) / jnp.where(width > 0, width, 1)
        values = (fraction * values)[:-1] + ((1 - fraction) * values)[1:]
    return values[1:]
