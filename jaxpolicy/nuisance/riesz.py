"""The Riesz representer g(x, w), which satisfies E[g h] = E[dh/dw] for every smooth h."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Key, matmul, xp
from jaxpolicy.backend.batching import compute_weighted_gram, map_rows
from jaxpolicy.backend.host import dispatch_on_backend
from jaxpolicy.backend.linalg import identity_like, solve_positive_definite
from jaxpolicy.backend.loops import fori_loop
from jaxpolicy.core.moments import compute_weighted_mean, rescale_to_effective_size
from jaxpolicy.core.pytree import config, pytree
from jaxpolicy.nuisance.inputs import fit_dose_basis
from jaxpolicy.nuisance.protocols import Model, RowFunction, Traits, fit_model, with_dose_derivative
from jaxpolicy.nuisance.training_rows import get_subsample_threshold
from jaxpolicy.regression.smooths import BASIS_SIZE, OrthonormalBasis

_TANH_CENTERS = np.array([-1.5, -0.5, 0.5, 1.5])
# The ridge penalty of each correction term, as a prior sample size in rows.
DOSE_TERM_PENALTIES = 3.0 * np.arange(1, BASIS_SIZE + 1)
_TERM_PENALTIES = np.r_[0.01, 0.01, np.full(len(_TANH_CENTERS), 200.0), DOSE_TERM_PENALTIES]
_MAX_NORM_RATIO = 4  # of the corrected representer to the initial one


@pytree
class DensitySlope:
    """The Riesz representer g = -d/dw log f(w | x) of a fitted `log_density`."""

    log_density: RowFunction

    def __call__(self, x: Array, w: Array) -> Array:
        return -with_dose_derivative(self.log_density)(x, w)[1]


@config
class FromDensity:
    """A model of the Riesz representer as g = -d/dw log f(w | x).

    Attributes:
        density: Any `Model` of the log density log f, which need not be normalized.
    """

    density: Model

    @property
    def shift_invariant(self) -> bool:
        return Traits.from_model(self.density).shift_invariant

    @property
    def takes_numpy(self) -> bool:
        return Traits.from_model(self.density).takes_numpy

    @property
    def subsample_above(self) -> int | None:
        return get_subsample_threshold(self.density)

    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> DensitySlope:
        return DensitySlope(fit_model(self.density, key, x, w, y, weights, clusters))


@pytree
class BalancedWeight:
    """The Riesz representer `initial`, plus the linear corrections that `Balanced` fits."""

    initial: Any  # a `RowFunction`
    scale: Array  # the root mean square of `initial`
    dose_basis: OrthonormalBasis
    corrections: Array

    @property
    def log_density(self) -> RowFunction:
        """The log f(w | x) of `initial`, without the corrections.

        Raises:
            AttributeError: If `initial` was not derived from a density.
        """
        return self.initial.log_density

    def compute_terms(self, initial_value: Array, w: Array) -> Array:
        """Return the terms that `corrections` multiply; term 0 is `initial_value / scale`."""
        scaled = initial_value / self.scale
        nonlinear_terms = jnp.tanh(1.5 * (scaled - _TANH_CENTERS.astype(scaled.dtype)))
        return jnp.hstack([scaled, 1, nonlinear_terms, self.dose_basis(w[None])[0]])

    def __call__(self, x: Array, w: Array) -> Array:
        terms = self.compute_terms(self.initial(x, w), w)
        return self.scale * (terms[0] + matmul(terms, self.corrections))


@config
class Balanced:
    """Another model's Riesz representer, corrected by penalized Riesz regression.

    The corrections minimize E[g² - 2 dg/dw] over smooth functions of the initial representer and
    of the dose. They compensate for a misspecified density, and keep g usable at a boundary of the
    dose's support, where the derivative of log f is uninformative.

    Attributes:
        rough: The `Model` of the initial representer.
    """

    rough: Model

    @property
    def shift_invariant(self) -> bool:
        return Traits.from_model(self.rough).shift_invariant

    @property
    def takes_numpy(self) -> bool:
        return Traits.from_model(self.rough).takes_numpy

    @property
    def subsample_above(self) -> int | None:
        return get_subsample_threshold(self.rough)

    @dispatch_on_backend
    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> BalancedWeight:
        initial = fit_model(self.rough, key, x, w, y, weights, clusters)
        values, derivatives = map_rows(_compute_value_and_derivative, initial, x, w)
        mean_abs = compute_weighted_mean(xp.abs(values), weights)
        scale = mean_abs * xp.sqrt(compute_weighted_mean((values / mean_abs) ** 2, weights))
        unfitted = BalancedWeight(None, scale, fit_dose_basis(x, w, weights), np.zeros(0, x.dtype))
        terms, term_derivatives = map_rows(
            _compute_terms_and_derivatives, unfitted, values, derivatives, w
        )
        corrections = fit_corrections(terms, term_derivatives, weights, _TERM_PENALTIES)
        return dataclasses.replace(unfitted, initial=initial, corrections=corrections)


def _compute_value_and_derivative(function: RowFunction, x: Array, w: Array) -> tuple[Array, Array]:
    return with_dose_derivative(function)(x, w)


def _compute_terms_and_derivatives(
    representer: BalancedWeight, value: Array, derivative: Array, w: Array
) -> Any:
    tangents = derivative / representer.scale, jnp.ones_like(w) / representer.scale
    return jax.jvp(representer.compute_terms, (value, w), tangents)


def fit_corrections(terms: Array, effects: Array, weights: Array, penalties: np.ndarray) -> Array:
    """Return the b for which g = terms[:, 0] + terms @ b minimizes the penalized Riesz loss.

    The loss is E[g² - 2 effect(g)]. `effects` holds each term's effect, a derivative or a finite
    difference, and has the shape of `terms`, (rows, terms). `penalties` are ridge penalties.

    If the doses are concentrated on a few values, the loss has no useful minimum, because a term
    can be small there and yet have a large effect. Squared effects therefore get the smallest
    penalty that keeps the norm of g within `_MAX_NORM_RATIO` times that of `terms[:, 0]`.
    """
    weights = rescale_to_effective_size(weights)
    gram = compute_weighted_gram(terms.T, weights)
    ridge = xp.diag(penalties.astype(gram.dtype) * xp.maximum(1, weights.sum() / 1e4))
    penalized_effects = effects * (penalties > 1)
    effect_gram = compute_weighted_gram(penalized_effects.T, weights)
    imbalance = matmul(weights, effects) - gram[0]

    def solve_corrections(log_penalty: Array) -> Array:
        return solve_positive_definite(gram + ridge + xp.exp(log_penalty) * effect_gram, imbalance)

    def bisect_penalty(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        log_penalty, step = state
        coefficients = solve_corrections(log_penalty) + identity_like(gram)[0]
        squared_norm = matmul(coefficients, matmul(gram, coefficients))
        is_too_large = squared_norm > _MAX_NORM_RATIO**2 * gram[0, 0]
        return log_penalty + xp.where(is_too_large, step, -step), step / 2

    initial = xp.full_like(imbalance[0], -12), xp.full_like(imbalance[0], 8)
    return solve_corrections(fori_loop(10, bisect_penalty, initial)[0])
