"""Lasso, ridge and elastic-net paths with cross-validation, in glmnet's conventions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Numeric, matmul
from jaxpolicy.core.checks import as_count, require_positive
from jaxpolicy.core.moments import compute_mean_and_scale
from jaxpolicy.core.pytree import Partitioned, config
from jaxpolicy.regression.designs import DenseDesign, Design
from jaxpolicy.regression.elastic_net import Problem, with_derivatives
from jaxpolicy.regression.families import LinearOrLogistic
from jaxpolicy.regression.regularization_path import (
    Path,
    SelectionRule,
    compute_penalty_grid,
    compute_validation_deviance,
    normalize_weights,
    solve_path,
)


@config
class ElasticNet:
    """The penalty `l1_ratio * |b| + (1 - l1_ratio) * b**2 / 2`, and how to select its strength.

    Attributes:
        l1_ratio: The fraction of the penalty that is L1, from 0 (ridge) to 1 (lasso).
        rule: `"minimum"` selects the strength with the lowest cross-validated deviance, and
            `"one_standard_error"` the largest strength within one standard error of that.
        folds: The number of cross-validation folds.
        size: A fixed penalty strength, which replaces cross-validation. It may be traced.
    """

    l1_ratio: float = 1.0
    rule: SelectionRule = "one_standard_error"
    folds: int = 10
    size: Array | None = None

    def __post_init__(self) -> None:
        as_count("folds", self.folds, minimum=3)
        require_positive("size", self.size)
        if not 0 <= self.l1_ratio <= 1:
            raise ValueError(f"l1_ratio must be from 0 (ridge) to 1 (lasso), not {self.l1_ratio}.")
        if self.rule not in ("minimum", "one_standard_error"):
            raise ValueError(f'rule must be "minimum" or "one_standard_error", not {self.rule!r}.')

    def path(
        self,
        x: Array,
        y: Array,
        *,
        logistic: Any = False,
        weights: Array | None = None,
        fold: Array | None = None,
        penalties: Array | None = None,
        standardize: bool = True,
    ) -> Path:
        """Return the regularization path of the regression of `y` on the columns of `x`.

        Args:
            x: The predictors, of shape (rows, columns).
            y: The response, of shape (rows,).
            logistic: Whether to fit a logistic regression, for a `y` of zeros and ones.
            weights: Sampling weights, of shape (rows,).
            fold: Each row's cross-validation fold, from 0 to `folds - 1`.
            penalties: Penalty strengths in decreasing order. The default is 100 values, starting
                at the smallest strength for which every slope is zero.
            standardize: Whether the penalty applies to the slopes of standardized columns.
        """
        return _compute_path(
            Partitioned.from_tree(self), x, y, logistic, weights, fold, penalties, standardize
        )

    def fit(self, x: Array, y: Array, *, logistic: Any, weights: Array, fold: Array) -> Array:
        """Return the coefficients of `path` at the selected penalty, with the intercept first."""
        fold_or_none = fold if self.size is None else None
        problem, y_scale, unstandardize_coefficients = _build_standardized_problem(
            self, x, y, logistic, weights, fold_or_none, True
        )
        return unstandardize_coefficients(
            self._select_coefficients(problem, weights, fold_or_none, y_scale)
        )

    def fit_design(
        self,
        design: Design,
        family: LinearOrLogistic,
        y: Array,
        weights: Array,
        fold: Array,
        *,
        penalty_factors: Array,
    ) -> Array:
        """Return the coefficients at the selected penalty, for a `design` whose term 0 is one.

        `penalty_factors` scale the penalties of the other terms.
        """
        fold_or_none = fold if self.size is None else None
        training_weights = self._compute_training_weights(weights, fold_or_none)
        problem = self._build_problem(design, family, y, training_weights, penalty_factors, 1)
        return self._select_coefficients(problem, weights, fold_or_none, 1)

    def _select_coefficients(
        self, problem: Problem, weights: Array, fold: Array | None, y_scale: Numeric
    ) -> Array:
        penalties = compute_penalty_grid(problem, weights)
        if self.size is not None:  # warm starts are faster and more reliable than a cold start
            penalties = jnp.geomspace(penalties[0], self.size / y_scale, 20, dtype=penalties.dtype)
        validation_weights = weights - self._compute_training_weights(weights, fold)[1:]
        path = solve_path(problem, penalties, validation_weights)
        index = path.select_index(self.rule) if self.size is None else -1
        return with_derivatives(problem, path.coefficients[index, :1], penalties[index])[0]

    def _build_problem(
        self,
        design: Design,
        family: LinearOrLogistic,
        y: Array,
        training_weights: Array,
        penalty_factors: Array,
        ridge_scale: Numeric,
    ) -> Problem:
        fit_count, term_count = len(training_weights), 1 + penalty_factors.shape[-1]
        return Problem(
            design,
            family,
            y,
            normalize_weights(training_weights, y),
            jnp.zeros((fit_count, term_count), y.dtype).at[:, 1:].set(penalty_factors),
            jnp.broadcast_to(ridge_scale, (fit_count, 1)).astype(y.dtype),
            self.l1_ratio,
        )

    def _compute_training_weights(self, weights: Array, fold: Array | None) -> Array:
        """Return weights of shape (fits, rows): all rows first, then with each fold held out."""
        if fold is None:
            return weights[None]
        return jnp.where(fold == np.arange(-1, self.folds)[:, None], 0, weights)


def _build_standardized_problem(
    elastic_net: ElasticNet,
    x: Array,
    y: Array,
    logistic: Any,
    weights: Array,
    fold: Array | None,
    standardize: bool,
) -> tuple[Problem, Array, Callable[[Array], Array]]:
    """Return the problem for standardized `x` and `y`, the scale of `y`, and an inverse transform.

    The transform maps the problem's coefficients back to the original units.
    """
    x_mean, x_scale = compute_mean_and_scale(x, weights)
    y_mean, y_scale = compute_mean_and_scale(y, weights)
    y_mean, y_scale = jnp.where(logistic, 0, y_mean), jnp.where(logistic, 1, y_scale)
    x, y = (x - x_mean) / x_scale, (y - y_mean) / y_scale
    training_weights = elastic_net._compute_training_weights(weights, fold)
    scales_by_fit = jax.lax.map(
        lambda weights: compute_mean_and_scale(jnp.c_[y, x], weights)[1], training_weights
    )
    problem = elastic_net._build_problem(
        DenseDesign(jnp.c_[jnp.ones_like(y), x]),
        LinearOrLogistic(logistic),
        y[:, None],
        training_weights,
        penalty_factors=scales_by_fit[:, 1:] if standardize else 1 / x_scale,
        ridge_scale=jnp.where(logistic, 1, scales_by_fit[:, :1]),
    )

    def unstandardize_coefficients(coefficients: Array) -> Array:
        slopes = y_scale * coefficients[1:] / x_scale
        return jnp.append(y_mean + y_scale * coefficients[0] - matmul(slopes, x_mean), slopes)

    return problem, y_scale, unstandardize_coefficients


@jax.jit(static_argnames="standardize")
def _compute_path(
    settings: Partitioned[ElasticNet],
    x: Array,
    y: Array,
    logistic: Any,
    weights: Array | None,
    fold: Array | None,
    penalties: Array | None,
    standardize: bool,
) -> Path:
    elastic_net, y = settings.tree, y.astype(x.dtype)
    weights = jnp.ones_like(y) if weights is None else weights.astype(x.dtype)
    problem, y_scale, unstandardize_coefficients = _build_standardized_problem(
        elastic_net, x, y, logistic, weights, fold, standardize
    )
    if penalties is None:
        penalties = y_scale * compute_penalty_grid(problem, weights)
    penalties = penalties.astype(x.dtype)
    validation_weights = weights - elastic_net._compute_training_weights(weights, fold)[1:]

    @jax.checkpoint
    def finalize_point(point: tuple[Array, Array]) -> tuple[Array, ...]:
        coefficients, penalty = point
        is_solved = ~jnp.isnan(coefficients[0, 0])
        coefficients = with_derivatives(
            problem, jnp.where(is_solved, coefficients, 0), penalty / y_scale
        )
        deviance_and_error = compute_validation_deviance(
            problem, problem.design.predict(coefficients), validation_weights
        )
        results = (
            unstandardize_coefficients(coefficients[0]),
            *(y_scale**2 * value for value in deviance_and_error),
        )
        return tuple(jnp.where(is_solved, result, jnp.nan) for result in results)

    coefficients = solve_path(problem, penalties / y_scale, validation_weights).coefficients
    return Path(penalties, *jax.lax.map(finalize_point, (coefficients, penalties)))
