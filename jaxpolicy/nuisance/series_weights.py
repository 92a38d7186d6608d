"""Riesz representers fit directly as a series in the dose and covariates, without a density.

Both models minimize E[g² - 2 dg/dw] plus a ridge penalty. The dual problem minimizes the variance
of the weights plus their worst-case imbalance over the series.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Key, Numeric, matmul
from jaxpolicy.backend.batching import compute_weighted_gram
from jaxpolicy.backend.linalg import solve_positive_definite
from jaxpolicy.core.checks import require_positive
from jaxpolicy.core.folds import assign_folds
from jaxpolicy.core.moments import rescale_to_effective_size
from jaxpolicy.core.pytree import config, pytree
from jaxpolicy.nuisance.inputs import fit_input_basis, prepend_dose
from jaxpolicy.regression.basis import Basis
from jaxpolicy.regression.series import Series

_FOLD_COUNT = 5
_RADIUS_GRID = np.logspace(-1, 1.5, 6)


@pytree
class SeriesWeight:
    series: Series

    def __call__(self, x: Array, w: Array) -> Array:
        return self.series(jnp.append(w, x))


@pytree
class _RieszProblem:
    series: Series
    terms: Array  # (terms, rows), multiplied by `prior_std`
    derivatives: Array  # of `terms` in w
    prior_std: Array

    @classmethod
    def from_data(cls, x: Array, w: Array, weights: Array) -> "_RieszProblem":
        basis = Basis(1 + x.shape[1], has_focal_variable=True)
        smooth_basis = fit_input_basis(prepend_dose(jnp.asarray(x), w), weights)
        series = Series(smooth_basis, jnp.arange(basis.variable_count), None, jnp.zeros(0), basis)
        prior_std = jnp.exp(jnp.minimum(basis.get_prior(x.dtype).mean_log_variance, 0) / 2)
        terms, derivatives = jax.jvp(
            lambda w: prior_std[:, None] * series.compute_terms(jnp.column_stack([w, x])),
            (w,),
            (jnp.ones_like(w),),
        )
        return cls(series, terms, derivatives, prior_std)

    def compute_moments(self, weights: Array) -> tuple[Array, Array]:
        """Return the Gram matrix of `terms` and the sums of `derivatives`, under `weights`."""
        return compute_weighted_gram(self.terms, weights), matmul(self.derivatives, weights)

    def fit_representer(self, weights: Array, radius: Numeric) -> SeriesWeight:
        coefficients = self.prior_std * _solve_ridge(*self.compute_moments(weights), radius)
        return SeriesWeight(dataclasses.replace(self.series, coefficients=coefficients))


def _solve_ridge(gram: Array, derivative_sums: Array, radius: Numeric) -> Array:
    ridge = radius**-2 + 1e-5 * jnp.diag(gram)  # the second term is a jitter for collinear terms
    return solve_positive_definite(gram + jnp.diag(ridge), derivative_sums)


@config
class RieszRegression:
    """Penalized Riesz regression, following Chernozhukov, Newey and Robins (2018).

    The ridge penalty is selected by the cross-validated Riesz loss E[g² - 2 dg/dw].
    """

    shift_invariant: ClassVar[bool] = True

    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> SeriesWeight:
        problem = _RieszProblem.from_data(x, w, weights)
        weights = rescale_to_effective_size(weights)
        fold = assign_folds(key, weights, clusters, _FOLD_COUNT)
        radii = jnp.asarray(_RADIUS_GRID, x.dtype)
        total_gram, total_sums = problem.compute_moments(weights)

        def compute_fold_losses(fold_index: Array) -> Array:
            gram, sums = problem.compute_moments(jnp.where(fold == fold_index, weights, 0))
            coefficients = jax.lax.map(
                lambda radius: _solve_ridge(total_gram - gram, total_sums - sums, radius), radii
            )
            return (coefficients * (matmul(coefficients, gram) - 2 * sums)).sum(axis=1)

        losses = jax.lax.map(compute_fold_losses, jnp.arange(_FOLD_COUNT)).sum(axis=0)
        return problem.fit_representer(weights, radii[jnp.nanargmin(losses)])


@config
class MinimaxWeights:
    """Augmented minimax linear weights, following Hirshberg and Wager (2018).

    The weights are not cross-fit: they balance the rows that they are applied to, and do not depend
    on the outcome.

    Attributes:
        radius: The weights minimize the estimate's worst-case mean squared error over all errors of
            the outcome model that are a series with at most this norm.
    """

    radius: Numeric = 2.0
    shift_invariant: ClassVar[bool] = True
    in_sample: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("radius", self.radius)

    def fit(self, key: Key, x: Array, w: Array, y: Array, weights: Array) -> SeriesWeight:
        problem = _RieszProblem.from_data(x, w, weights)
        return problem.fit_representer(rescale_to_effective_size(weights), self.radius)
