"""Elastic-net solutions along a decreasing penalty grid, with their cross-validated deviance."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array
from jaxpolicy.core.moments import compute_l2_norm
from jaxpolicy.core.pytree import pytree
from jaxpolicy.regression.elastic_net import Problem, initialize_solution, solve_elastic_net

SelectionRule = Literal["minimum", "one_standard_error"]

_PENALTY_COUNT = 100
_MIN_L1_RATIO = 1e-3  # sets where a ridge path starts, as no finite L2 penalty zeroes the slopes
_EARLY_STOPPING_STD_ERRORS = 3  # above the minimum cross-validated deviance


@pytree
class Path:
    """A regularization path: the fits at a decreasing sequence of penalties.

    Attributes:
        penalties: The penalty strengths.
        coefficients: An array of shape (penalties, 1 + columns), with the intercept first.
        deviance: The mean held-out deviance, if folds were given. The path then stops once this
            is far above its minimum, and later entries are NaN.
        deviance_error: The standard error of `deviance` over the folds.
    """

    penalties: Array
    coefficients: Array
    deviance: Array
    deviance_error: Array

    def select_index(self, rule: SelectionRule) -> Array:
        """Return the index into `penalties` that `rule` selects, as defined for `ElasticNet`."""
        best = jnp.nanargmin(self.deviance)
        if rule == "minimum":
            return best
        return jnp.argmax(self.deviance <= self.deviance[best] + self.deviance_error[best])


def normalize_weights(weights: Array, y: Array) -> Array:
    """Scale `weights` (fits, rows) to sum to one over the entries of `y`, and add a last axis."""
    total = weights.sum(axis=1, keepdims=True) * y.shape[1]
    return (weights / jnp.where(total > 0, total, 1))[..., None]


def _fit_null_models(problem: Problem) -> Array:
    mean = (problem.weights * problem.y).sum(axis=(1, 2))
    logit = jax.scipy.special.logit(jnp.clip(mean, 1e-6, 1 - 1e-6))
    intercepts = jnp.where(problem.family.is_logistic, logit, mean)
    return jnp.zeros_like(problem.penalty_factors).at[:, 0].set(intercepts)


def compute_penalty_grid(problem: Problem, weights: Array) -> Array:
    """Return glmnet's geometric grid, decreasing from the penalty that zeroes every slope."""
    gradient = problem.compute_gradient(problem.design.predict(_fit_null_models(problem)))
    max_gradient = jnp.abs(gradient[0, 1:] / problem.penalty_factors[0, 1:]).max()
    response_count = jnp.count_nonzero(weights) * problem.y.shape[1]
    min_ratio = jnp.where(response_count < gradient.shape[1] - 1, 1e-2, 1e-4)
    exponents = jnp.linspace(0, 1, _PENALTY_COUNT, dtype=gradient.dtype)
    return max_gradient / max(problem.l1_ratio, _MIN_L1_RATIO) * min_ratio**exponents


def compute_validation_deviance(
    problem: Problem, predictor: Array, validation_weights: Array
) -> tuple[Array, Array]:
    """Return the mean held-out deviance and its standard error, or NaN if there are no folds."""
    if not len(validation_weights):
        return (jnp.full((), jnp.nan, predictor.dtype),) * 2
    fractions = validation_weights.sum(axis=1) / validation_weights.sum()
    by_fold = problem.compute_mean_deviance(
        predictor[1:], normalize_weights(validation_weights, problem.y)
    )
    mean = (fractions * by_fold).sum()
    return mean, compute_l2_norm(
        (by_fold - mean) * jnp.sqrt(fractions / ((fractions > 0).sum() - 1))
    )


def solve_path(problem: Problem, penalties: Array, validation_weights: Array) -> Path:
    """Solve `problem` at each of `penalties` with warm starts, without derivatives.

    The coefficients of the result have shape (penalties, fits, terms).
    """
    problem, penalties, validation_weights = jax.lax.stop_gradient(
        (problem, penalties, validation_weights)
    )
    null_coefficients = _fit_null_models(problem)

    def solve_next_penalty(state: tuple) -> tuple:
        index, solution, path = state
        solution = solve_elastic_net(problem, solution, penalties[index])
        deviance_and_error = compute_validation_deviance(
            problem, solution.predictor, validation_weights
        )
        point = Path(penalties[index], solution.coefficients, *deviance_and_error)
        path = jax.tree.map(lambda array, value: array.at[index].set(value), path, point)
        return index + 1, solution, path

    def should_continue(state: tuple) -> Array:
        index, _, path = state
        best = path.select_index("minimum")
        max_deviance = path.deviance[best] + _EARLY_STOPPING_STD_ERRORS * path.deviance_error[best]
        return (index < len(penalties)) & ~(
            (path.deviance[index - 1] > max_deviance) & (index > best + 5)
        )

    nans = jnp.full_like(penalties, jnp.nan)
    path = Path(penalties, nans[:, None, None] + null_coefficients, nans, nans)
    initial = 0, initialize_solution(problem, null_coefficients, penalties[0]), path
    return jax.lax.while_loop(should_continue, solve_next_penalty, initial)[2]
