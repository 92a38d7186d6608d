"""The nuisance models of Athey and Wager's supplement, Appendix B."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Key, matmul
from jaxpolicy.backend.quantiles import compute_quantiles
from jaxpolicy.core.checks import as_count
from jaxpolicy.core.folds import assign_folds
from jaxpolicy.core.moments import compute_min_and_max
from jaxpolicy.core.pytree import config, pytree
from jaxpolicy.nuisance.outcome import FittedOutcome, fit_inverse_link
from jaxpolicy.nuisance.riesz import FromDensity
from jaxpolicy.regression.designs import KroneckerDesign
from jaxpolicy.regression.families import LOGISTIC
from jaxpolicy.regression.hermite import HermiteBasis, fit_hermite_basis
from jaxpolicy.regression.paths import ElasticNet
from jaxpolicy.regression.splines import NaturalSpline

DoseBasis = Literal["quadratic", "spline"]

_PAPER_DOSE_RANGE = -5.0, 7.0
_MAIN_EFFECT_SCALE = 10.0  # of the constant in each factor, so that main effects are shrunk less


def paper_recipe(dose_basis: DoseBasis = "spline") -> dict[str, Any]:
    """Return the paper's options, for use as `dose_scores(key, x, w, y, **paper_recipe())`.

    As in the paper, the columns are not standardized: covariates must have unit scale, and doses
    must lie between -5 and 7. The paper uses "quadratic" for design (56) and "spline" for (57).

    Args:
        dose_basis: The basis in w of the dose's log density, "quadratic" or "spline".

    Returns:
        Keyword arguments for `dose_scores`.

    Examples:
        >>> sorted(jp.paper_recipe("spline"))
        ['folds', 'outcome_model', 'riesz_model']

    References:
        Athey and Wager (2021), "Policy learning with observational data".
    """
    density = LindseyDensity(dose_basis, limits=_PAPER_DOSE_RANGE, standardize=False)
    outcome = HermiteOutcome(standardize=False)
    return {"outcome_model": outcome, "riesz_model": FromDensity(density), "folds": 2}


@pytree
class HermiteSeries:
    basis: HermiteBasis
    coefficients: Array

    def __call__(self, inputs: Array) -> Array:
        return self.coefficients[0] + matmul(self.basis(inputs), self.coefficients[1:])


@config
class HermiteOutcome:
    """A model of m(x, w) by an elastic net on Hermite polynomials; logistic if y has two values.

    Attributes:
        degree: The maximum total degree of the polynomials.
        penalty: The elastic net. The default is a cross-validated lasso.
        standardize: Whether to standardize the columns before evaluating the polynomials.
    """

    degree: int = 3
    penalty: ElasticNet = ElasticNet()
    standardize: bool = True

    @property
    def shift_invariant(self) -> bool:
        return self.standardize

    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> FittedOutcome:
        inputs = jnp.column_stack([w, x])
        basis = fit_hermite_basis(inputs, weights, self.degree, self.standardize)
        inverse_link, target = fit_inverse_link(y, weights)
        coefficients = self.penalty.fit(
            basis(inputs),
            target,
            logistic=inverse_link.family.is_logistic,
            weights=weights,
            fold=assign_folds(key, weights, clusters, self.penalty.folds),
        )
        return FittedOutcome(HermiteSeries(basis, coefficients), inverse_link)


@pytree
class FittedLindsey:
    covariate_basis: HermiteBasis
    spline: NaturalSpline | None
    limits: Array
    coefficients: Array

    def rescale_dose(self, w: Array) -> Array:
        """Map `w` from `limits` to the paper's range, since the ridge is not scale invariant."""
        (low, high), (paper_low, paper_high) = self.limits, _PAPER_DOSE_RANGE
        return paper_low + (paper_high - paper_low) * (w - low) / (high - low)

    def compute_covariate_terms(self, x: Array) -> Array:
        return jnp.append(1, self.covariate_basis(x) / _MAIN_EFFECT_SCALE)

    def compute_dose_terms(self, w: Array) -> Array:
        terms = jnp.stack([w, w**2]) if self.spline is None else self.spline(w)
        return jnp.append(1, terms / _MAIN_EFFECT_SCALE)

    def __call__(self, x: Array, w: Array) -> Array:
        """Return the log probability of a bin centered on `w`, which is log f plus a constant."""
        dose_terms = self.compute_dose_terms(self.rescale_dose(w))
        terms = jnp.kron(dose_terms, self.compute_covariate_terms(x))
        return jax.nn.log_sigmoid(matmul(terms, self.coefficients))


@config
class LindseyDensity:
    """A model of log f(w | x) by Lindsey's method: logistic regression on bins of the dose.

    The terms are the products of Hermite polynomials in x with a basis in w.

    Attributes:
        dose_basis: The basis in w, "quadratic" or "spline".
        degree: The maximum total degree of the polynomials in x.
        bins: The number of equal-width bins.
        limits: The range that the bins cover. The default is the range of the doses.
        penalty: The elastic net. The default is a cross-validated ridge.
        standardize: Whether to standardize the covariates.
    """

    dose_basis: DoseBasis = "spline"
    degree: int = 3
    bins: int = 24
    limits: tuple[float, float] | None = None
    penalty: ElasticNet = ElasticNet(l1_ratio=0)
    standardize: bool = True

    def __post_init__(self) -> None:
        as_count("bins", self.bins, minimum=6)
        if self.dose_basis not in ("quadratic", "spline"):
            raise ValueError(
                f'dose_basis must be "quadratic" or "spline", not {self.dose_basis!r}.'
            )

    @property
    def shift_invariant(self) -> bool:
        return self.standardize and self.limits is None

    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> FittedLindsey:
        basis = fit_hermite_basis(x, weights, self.degree, self.standardize)
        limits = jnp.array(self.limits or compute_min_and_max(w, weights), w.dtype)
        model = FittedLindsey(basis, None, limits, jnp.zeros(0))
        w = model.rescale_dose(w)
        edges = jnp.linspace(*_PAPER_DOSE_RANGE, self.bins + 1, dtype=w.dtype)
        centers = (edges[1:] + edges[:-1]) / 2
        if self.dose_basis == "spline":
            quintiles = compute_quantiles(w[:, None], weights, [0.2, 0.4, 0.6, 0.8])[:, 0]
            knots = jnp.r_[centers[0], jnp.clip(quintiles, centers[1], centers[-2]), centers[-1]]
            model = dataclasses.replace(model, spline=NaturalSpline.from_knots(knots))

        design = KroneckerDesign(
            jax.vmap(model.compute_covariate_terms)(x), jax.vmap(model.compute_dose_terms)(centers)
        )
        in_bin = jnp.sum(w[:, None] > edges[1:-1], axis=1, keepdims=True) == np.arange(self.bins)
        term_count = design.row_terms.shape[1] * design.bin_terms.shape[1]
        coefficients = self.penalty.fit_design(
            design,
            LOGISTIC,
            in_bin.astype(w.dtype),
            weights,
            assign_folds(key, weights, clusters, self.penalty.folds),
            penalty_factors=jnp.full(term_count - 1, _MAIN_EFFECT_SCALE**-2, w.dtype),
        )
        # With doses outside `limits`, the fitted density would be finite but wrong.
        outside_fraction = (weights * ((w < edges[0]) | (w > edges[-1]))).sum() / weights.sum()
        return dataclasses.replace(
            model, coefficients=jnp.where(outside_fraction < 0.01, coefficients, jnp.nan)
        )
