"""Finite shifts of the dose, and their Riesz representers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, matmul, xp
from jaxpolicy.backend.batching import map_rows
from jaxpolicy.backend.host import dispatch_on_backend
from jaxpolicy.backend.kernels import compute_histograms, set_at
from jaxpolicy.backend.loops import map_leading_axis
from jaxpolicy.core.moments import compute_weighted_mean, rescale_to_effective_size
from jaxpolicy.core.pytree import pytree
from jaxpolicy.nuisance.inputs import fit_dose_basis
from jaxpolicy.nuisance.protocols import RowFunction, with_dose_derivative
from jaxpolicy.nuisance.riesz import DOSE_TERM_PENALTIES, fit_corrections
from jaxpolicy.regression.smooths import OrthonormalBasis

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(6)
_TERM_PENALTIES = np.r_[1.0, 10.0, 0.01, 10.0, 10.0, DOSE_TERM_PENALTIES]


@pytree
class Intervals:
    """Open intervals (`low`, `high`) of the dose, on the last axis. (0, 0) is an empty interval."""

    low: Array
    high: Array

    def contains_dose(self, w: Array) -> Array:
        """Return whether each dose in `w` lies in any of the intervals."""
        return xp.any((self.low < w[..., None]) & (w[..., None] < self.high), axis=-1)

    def with_mask(self, mask: Array) -> "Intervals":
        """Return a copy in which the intervals are empty where `mask` is false."""
        return Intervals(xp.where(mask, self.low, 0), xp.where(mask, self.high, 0))


@pytree
class Shifts:
    """Affine maps of the dose, `scale * w + offset`, applied only within the dose's support."""

    scale: Array
    offset: Array
    min_dose: Array
    max_dose: Array
    blocked: Intervals  # doses that no shift changes, since one would map them outside the support
    breaks: Array  # the boundaries of segments that contain no support gap or point mass

    def is_observed(self, w: Array) -> Array:
        """Return whether `w` is within the range of the observed doses."""
        return (self.min_dose <= w) & (w <= self.max_dose)

    def is_applicable(self, w: Array) -> Array:
        """Return whether each shift applies to `w`: its result is in range and `w` is unblocked."""
        return self.is_observed(self.scale * w + self.offset) & ~self.blocked.contains_dose(w)

    def apply(self, w: Array) -> Array:
        """Return the shifted dose, or `w` where the shift does not apply."""
        return xp.where(self.is_applicable(w), self.scale * w + self.offset, w)

    def get_segment_index(self, w: Array) -> Array:
        return (self.breaks < w[..., None]).sum(axis=-1)


def evaluate_with_effects(
    function: RowFunction, shifts: Shifts | None, x: Array, w: Array
) -> tuple[Array, Array]:
    """Return `function(x, w)` for one row, and a vector of its changes under each of `shifts`.

    If `shifts` is None, the vector's only entry is the derivative in w.
    """
    if shifts is None:
        value, derivative = with_dose_derivative(function)(x, w)
        return value, derivative[None]
    values = jax.vmap(function, in_axes=(None, 0))(x, jnp.append(w, shifts.apply(w)))
    return values[0], values[1:] - values[0]


@pytree
class ShiftWeight:
    """One shift's Riesz representer: the density ratio of shifted to observed dose, minus one."""

    shift: Shifts
    dose_basis: OrthonormalBasis
    max_log_ratio: Array
    rescaling: Array  # the ratio's multiplier on each segment of the doses, minus one
    corrections: Array
    clipped_fraction: Array  # the fraction of shifted rows whose new dose exceeds `max_log_ratio`

    def compute_terms(
        self, nudge_representer: RowFunction, x: Array, w: Array
    ) -> tuple[Array, ...]:
        """Return the terms that `corrections` multiply, and the unclipped log density ratio."""
        shift = self.shift
        preimage = (w - shift.offset) / shift.scale
        is_reachable = shift.is_observed(preimage) & ~shift.blocked.contains_dose(preimage)
        is_unshifted = ~shift.is_applicable(w)
        # `nudge_representer` is -d/dw log f, so its integral from `preimage` to w is the log ratio.
        half_width = jnp.where(is_reachable, w - preimage, 0) / 2
        nodes = w - half_width + half_width * _QUADRATURE_NODES.astype(w.dtype)
        integrand = jax.vmap(nudge_representer, (None, 0))(x, nodes)
        log_ratio = half_width * matmul(integrand, _QUADRATURE_WEIGHTS.astype(w.dtype))
        log_ratio = jnp.where(half_width == 0, 0, log_ratio - jnp.log(shift.scale))
        ratio = is_reachable * jnp.exp(jnp.minimum(log_ratio, self.max_log_ratio))
        ratio *= 1 + self.rescaling[shift.get_segment_index(w)]
        initial_value = ratio + is_unshifted - 1
        clipped_log_ratio = jnp.clip(log_ratio, -self.max_log_ratio, self.max_log_ratio)
        boundary_terms = [~is_reachable, is_unshifted]
        terms = [initial_value, clipped_log_ratio, 1, *boundary_terms, self.dose_basis(w[None])[0]]
        return jnp.hstack(terms), log_ratio


@pytree
class ShiftWeights:
    """The Riesz representers of all shifts, as a function from one row to an array (shifts,)."""

    nudge_representer: Any  # a `RowFunction`
    by_shift: ShiftWeight

    @property
    def log_density(self) -> RowFunction:
        """The log f(w | x) of `nudge_representer`, without the corrections.

        Raises:
            AttributeError: If `nudge_representer` was not derived from a density.
        """
        return self.nudge_representer.log_density

    def __call__(self, x: Array, w: Array) -> Array:
        def evaluate_representer(representer: ShiftWeight) -> Array:
            terms, _ = representer.compute_terms(self.nudge_representer, x, w)
            return terms[0] + matmul(terms, representer.corrections)

        return jax.vmap(evaluate_representer)(self.by_shift)


@dispatch_on_backend
def fit_shift_weights(
    nudge_representer: RowFunction, shifts: Shifts, x: Array, w: Array, weights: Array
) -> ShiftWeights:
    """Integrate `nudge_representer` over each of `shifts`, and correct it by Riesz regression."""
    dose_basis = fit_dose_basis(x, w, weights)
    max_log_ratio = xp.log(rescale_to_effective_size(weights).sum()) / 2  # caps ratios at sqrt(n)

    def fit_shift(shift: Shifts) -> ShiftWeight:
        zeros, shifted = xp.zeros_like(w, shape=len(shift.breaks) + 1), shift.apply(w)
        unfitted = ShiftWeight(shift, dose_basis, max_log_ratio, zeros, zeros[:0], max_log_ratio)
        doses = xp.stack([w, shifted])
        by_row = map_rows(_compute_terms_at_doses, (unfitted, nudge_representer), x, doses.T)
        terms, log_ratio = (array.swapaxes(0, 1) for array in by_row)
        # A smooth density misfits a discrete dose grid, so the ratio on each segment is rescaled to
        # match the total weight of the rows that are shifted into it.
        segments, ratios = (
            shift.get_segment_index(doses),
            terms[..., 0] + shift.is_applicable(doses),
        )
        observed = compute_histograms(segments[1:], weights * (shifted != w), len(zeros))[0]
        expected = compute_histograms(segments[:1], weights * ratios[0], len(zeros))[0]
        is_rescaled = (expected > 0) & xp.isfinite(shift.breaks).any()
        rescaling = xp.where(is_rescaled, observed / xp.where(is_rescaled, expected, 1) - 1, 0)
        terms = set_at(terms, np.s_[..., 0], terms[..., 0] + ratios * rescaling[segments])
        corrections = fit_corrections(terms[0], terms[1] - terms[0], weights, _TERM_PENALTIES)
        clipped_fraction = compute_weighted_mean(
            (log_ratio[1] > max_log_ratio).astype(w.dtype), weights * (shifted != w)
        )
        return ShiftWeight(
            shift, dose_basis, max_log_ratio, rescaling, corrections, clipped_fraction
        )

    return ShiftWeights(nudge_representer, map_leading_axis(fit_shift, shifts))


def _compute_terms_at_doses(models: tuple[ShiftWeight, RowFunction], x: Array, doses: Array) -> Any:
    representer, nudge_representer = models
    return jax.vmap(lambda w: representer.compute_terms(nudge_representer, x, w))(doses)
