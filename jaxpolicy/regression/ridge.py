"""Generalized ridge regression with penalties that maximize the marginal likelihood.

Each coefficient has a normal prior whose log variance is linear in a few hyperparameters. Newton
steps on the coefficients alternate with Fisher-scoring steps on the hyperparameters, so there is no
grid and no cross-validation.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Boolean, matmul, xp
from jaxpolicy.backend.batching import compute_weighted_gram
from jaxpolicy.backend.derivatives import attach_implicit_derivative
from jaxpolicy.backend.host import stop_gradient
from jaxpolicy.backend.linalg import identity_like, solve_positive_definite
from jaxpolicy.backend.loops import cond, fori_loop
from jaxpolicy.core.pytree import pytree
from jaxpolicy.regression.families import Family

_STEP_COUNT = 10
# The Hessian dominates the run time, so only these steps recompute it, and only if it is stale.
_IS_HESSIAN_STEP = np.isin(np.arange(_STEP_COUNT), [0, 1, 2, 4, 7])
_MAX_CURVATURE_DRIFT = 0.03  # the mean absolute change of the curvatures, relative to their mean
_MAX_NEWTON_STEPS = 50
_MAX_LOG_VARIANCE_STEP = 2.0
_MAX_PREDICTOR_STEP = 3.0
# Up to this ratio of prior to sampling variance, collinear columns can be factored in float32.
_MAX_SIGNAL_TO_NOISE = 2e4


@pytree
class Prior:
    """A normal prior with log variances `mean_log_variance + loadings @ h`, where h ~ N(0, I)."""

    mean_log_variance: Array  # (terms,)
    loadings: Array  # (terms, hyperparameters)


def fit_ridge(
    terms: Array,
    y: Array,
    weights: Array,
    prior: Prior,
    family: Family,
    unit_dispersion: Boolean = False,
) -> Array:
    """Return the posterior mode of the coefficients of `terms`, which has shape (terms, rows).

    `y` must be of order one, and `weights` must sum to the effective sample size. The dispersion is
    estimated unless `unit_dispersion` fixes it at one.
    """
    chex.assert_shape(terms, (len(prior.mean_log_variance), len(y)))
    sample_size, identity = weights.sum(), identity_like(terms.T)

    def take_step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        coefficients, predictor, hyperparameters, degrees_of_freedom, gram_curvature, gram = state
        residual, curvature = family(predictor, y)
        dispersion = (weights * residual**2).sum() / xp.maximum(sample_size - degrees_of_freedom, 1)
        dispersion = xp.where(unit_dispersion, 1, dispersion + 1e-10)
        drift = matmul(weights, abs(curvature - gram_curvature))
        is_stale = drift > _MAX_CURVATURE_DRIFT * matmul(weights, curvature)
        gram_curvature, gram = cond(
            xp.take(_IS_HESSIAN_STEP, index) & is_stale,
            lambda: (curvature, compute_weighted_gram(terms, weights * curvature)),
            lambda: (gram_curvature, gram),
        )
        information = gram / dispersion
        gradient = matmul(terms, weights * residual) / dispersion

        # In units of the prior's standard deviation, the posterior precision is well scaled.
        log_variance = prior.mean_log_variance + matmul(prior.loadings, hyperparameters)
        max_log_variance = xp.log(_MAX_SIGNAL_TO_NOISE * dispersion / sample_size)
        is_unclipped = log_variance < max_log_variance
        prior_std = xp.exp(xp.minimum(log_variance, max_log_variance) / 2)
        covariance = solve_positive_definite(
            identity + prior_std[:, None] * information * prior_std, identity
        )
        step = prior_std * matmul(covariance, prior_std * gradient - coefficients / prior_std)
        step_size = _compute_step_size(predictor_step := matmul(step, terms), weights)[0]
        coefficients = coefficients + step_size * step
        predictor = predictor + step_size * predictor_step

        resolution = identity - covariance  # its trace is the effective degrees of freedom
        excess_variance = xp.where(
            is_unclipped, (coefficients / prior_std) ** 2 - xp.diag(resolution), 0
        )
        hyperparameters = hyperparameters + _compute_hyperparameter_step(
            prior.loadings, hyperparameters, excess_variance, resolution
        )
        return coefficients, predictor, hyperparameters, xp.trace(resolution), gram_curvature, gram

    zeros, hyperparameters = xp.zeros_like(weights), xp.zeros_like(prior.loadings[0])
    initial = 0 * identity[0], zeros, hyperparameters, 0 * sample_size, zeros, 0 * identity
    # The hyperparameters do not reach a fixed point, so autodiff must go through these steps.
    return fori_loop(_STEP_COUNT, take_step, initial)[0]


def fit_fixed_ridge(
    terms: Array, y: Array, weights: Array, penalties: Array, family: Family
) -> Array:
    """Return the ridge coefficients of `terms` for fixed `penalties`, solved to convergence."""

    def compute_gradient(coefficients: Array) -> Array:
        residual, _ = family(matmul(coefficients, terms), y)
        return penalties * coefficients - matmul(terms, weights * residual)

    def compute_hessian(coefficients: Array) -> Array:
        _, curvature = family(matmul(coefficients, terms), y)
        return compute_weighted_gram(terms, weights * curvature) + jnp.diag(penalties)

    def take_newton_step(state: tuple) -> tuple:
        coefficients, _, step_count = state
        step: Array = solve_positive_definite(
            compute_hessian(coefficients), -compute_gradient(coefficients)
        )
        step_size, mean_square = _compute_step_size(*stop_gradient((matmul(step, terms), weights)))
        return coefficients + step_size * stop_gradient(step), mean_square, step_count + 1

    def should_continue(state: tuple) -> Array:
        return (state[1] > jnp.finfo(terms.dtype).eps) & (state[2] < _MAX_NEWTON_STEPS)

    initial = jnp.zeros(len(terms), terms.dtype), jnp.ones((), terms.dtype), 0
    coefficients = jax.lax.while_loop(should_continue, take_newton_step, initial)[0]
    return attach_implicit_derivative(coefficients, compute_gradient, compute_hessian)


def _compute_step_size(predictor_step: Array, weights: Array) -> tuple[Array, Array]:
    """Return the damping factor for `predictor_step`, and its mean square before damping."""
    mean_square = (weights * predictor_step**2).sum() / weights.sum()
    return 1 / xp.sqrt(xp.maximum(mean_square / _MAX_PREDICTOR_STEP**2, 1)), mean_square


def _compute_hyperparameter_step(
    loadings: Array, hyperparameters: Array, excess_variance: Array, resolution: Array
) -> Array:
    """Return a Fisher-scoring step for `hyperparameters` on the log marginal likelihood.

    `excess_variance` is twice that likelihood's gradient in each coefficient's log variance.
    """
    gradient = matmul(excess_variance, loadings) / 2 - hyperparameters
    # Where a prior is far too narrow, the expected information is tiny and the step overshoots.
    information = resolution**2 + xp.diag(xp.maximum(excess_variance, 0) / 2)
    curvature = matmul(loadings.T, matmul(information, loadings)) / 2
    step = solve_positive_definite(curvature + identity_like(curvature), gradient)
    max_change = abs(matmul(loadings, step)).max()
    return step * _MAX_LOG_VARIANCE_STEP / xp.maximum(max_change, _MAX_LOG_VARIANCE_STEP)
