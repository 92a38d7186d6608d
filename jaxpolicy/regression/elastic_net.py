"""An elastic-net solver for one penalty and several weightings of the same rows.

All fits use one approximate Hessian, which is recomputed only when convergence is slow. It affects
the convergence rate but not the solution, since every step uses the exact gradient of each fit.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array, matmul
from jaxpolicy.backend.derivatives import attach_implicit_derivative
from jaxpolicy.backend.linalg import solve_positive_definite
from jaxpolicy.core.pytree import pytree, select_tree, static_field
from jaxpolicy.regression.designs import Design
from jaxpolicy.regression.families import LinearOrLogistic

_STEPS_PER_HESSIAN = 6
_ADMM_STEP_COUNT = 16
_ADMM_RHO_PER_L1_PENALTY = 4.0


@pytree
class Problem:
    """The objective: half the mean deviance, plus a penalty on `penalty_factors * coefficients`."""

    design: Design
    family: LinearOrLogistic
    y: Array  # (rows, responses per row)
    weights: Array  # (fits, rows, 1); each fit's weights sum to one over rows and responses
    penalty_factors: Array  # (fits, terms)
    ridge_scale: Array  # (fits, 1); divides the L2 penalty
    l1_ratio: float = static_field()

    def compute_mean_deviance(self, predictor: Array, weights: Array) -> Array:
        return (weights * self.family.compute_deviance(predictor, self.y)).sum(axis=(1, 2))

    def compute_gradient(self, predictor: Array) -> Array:
        """Return the unpenalized objective's gradient at `predictor`, of shape (fits, terms)."""
        transpose = jax.linear_transpose(self.design.predict, self.penalty_factors)
        return -transpose(self.weights * self.family(predictor, self.y)[0])[0]


class Solution(NamedTuple):
    coefficients: Array
    predictor: Array
    inverse_hessian: Array  # with `admm_rho` added to the Hessian's diagonal
    admm_rho: Array  # the augmented Lagrangian's penalty parameter, by term


class _SolverState(NamedTuple):
    solution: Solution
    objective: Array
    step_size: Array
    predictor_change: Array
    step_count: Array


def initialize_solution(problem: Problem, coefficients: Array, penalty: Array) -> Solution:
    """Return a starting point at `coefficients`, with the inverse Hessian for `penalty`."""
    predictor = problem.design.predict(coefficients)
    l1_penalty, l2_penalty = _compute_term_penalties(problem, penalty)
    admm_rho = _ADMM_RHO_PER_L1_PENALTY * l1_penalty[0]
    hessian = _compute_mean_hessian(problem, predictor, l2_penalty[0] + admm_rho)
    inverse = solve_positive_definite(hessian, jnp.eye(len(hessian), dtype=hessian.dtype))
    return Solution(coefficients, predictor, inverse, admm_rho)


def solve_elastic_net(problem: Problem, warm_start: Solution, penalty: Array) -> Solution:
    """Solve `problem` at `penalty` by proximal Newton steps from `warm_start`."""
    l1_penalty, l2_penalty = _compute_term_penalties(problem, penalty)
    eps = float(jnp.finfo(l1_penalty.dtype).eps)
    tolerance, max_steps = (1e-7, 30) if eps > 1e-10 else (1e-16, 3000)

    def compute_objective(coefficients: Array, predictor: Array) -> Array:
        by_term = l1_penalty * jnp.abs(coefficients) + l2_penalty * coefficients**2 / 2
        total_penalty = by_term.sum(axis=1)
        return problem.compute_mean_deviance(predictor, problem.weights) / 2 + total_penalty

    def take_step(state: _SolverState) -> _SolverState:
        previous, step_size = state.solution, state.step_size[:, None]
        gradient = problem.compute_gradient(previous.predictor) + l2_penalty * previous.coefficients
        if problem.l1_ratio:
            coefficients = _take_lasso_step(previous, step_size * gradient, step_size * l1_penalty)
        else:
            coefficients = previous.coefficients - matmul(
                step_size * gradient, previous.inverse_hessian
            )
        predictor = problem.design.predict(coefficients)
        objective = compute_objective(coefficients, predictor)
        is_accepted = objective <= state.objective * (1 + 16 * eps)
        change = (problem.weights * (predictor - previous.predictor) ** 2).sum(axis=(1, 2))
        coefficients, predictor, objective = select_tree(
            is_accepted,
            (coefficients, predictor, objective),
            (previous.coefficients, previous.predictor, state.objective),
        )
        return _SolverState(
            previous._replace(coefficients=coefficients, predictor=predictor),
            objective,
            jnp.where(is_accepted, jnp.minimum(1.25 * state.step_size, 1), state.step_size / 2),
            (change / state.step_size**2).max(),
            state.step_count + 1,
        )

    def should_continue(state: _SolverState) -> Array:
        return (state.predictor_change > tolerance) & (state.step_count < max_steps)

    def update_hessian(state: _SolverState) -> _SolverState:
        solution = initialize_solution(problem, state.solution.coefficients, penalty)
        return state._replace(solution=solution)

    def run_round(state: _SolverState) -> _SolverState:
        step_limit = state.step_count + _STEPS_PER_HESSIAN
        state = jax.lax.while_loop(
            lambda state: should_continue(state) & (state.step_count < step_limit), take_step, state
        )
        return jax.lax.cond(
            state.predictor_change > tolerance, update_hessian, lambda state: state, state
        )

    objective = compute_objective(warm_start.coefficients, warm_start.predictor)
    initial = _SolverState(
        warm_start, objective, jnp.ones_like(objective), objective[0] + jnp.inf, jnp.int32(0)
    )
    return jax.lax.while_loop(should_continue, run_round, initial).solution


def with_derivatives(problem: Problem, coefficients: Array, penalty: Array) -> Array:
    """Return `coefficients` with implicit derivatives, holding the active set and signs fixed.

    `coefficients` are the solutions at `penalty` of the first `len(coefficients)` fits.
    """

    def differentiate_fit(fit: tuple[Array, ...]) -> Array:
        solution, weights, penalty_factors, ridge_scale = fit
        subproblem = dataclasses.replace(
            problem,
            weights=weights[None],
            penalty_factors=penalty_factors[None],
            ridge_scale=ridge_scale[None],
        )
        (l1_penalty,), (l2_penalty,) = _compute_term_penalties(subproblem, penalty)
        is_active = (solution != 0) | (l1_penalty == 0)

        def compute_gradient(coefficients: Array) -> Array:
            active = jnp.where(is_active, coefficients, 0)
            predictor = subproblem.design.predict(active[None])
            gradient = subproblem.compute_gradient(predictor)[0] + l2_penalty * active
            return jnp.where(is_active, gradient + l1_penalty * jnp.sign(solution), coefficients)

        def compute_hessian(coefficients: Array) -> Array:
            predictor = subproblem.design.predict(coefficients[None])
            hessian = _compute_mean_hessian(subproblem, predictor, l2_penalty)
            return jnp.where(
                is_active & is_active[:, None], hessian, jnp.eye(len(hessian), dtype=bool)
            )

        return attach_implicit_derivative(solution, compute_gradient, compute_hessian)

    by_fit = problem.weights, problem.penalty_factors, problem.ridge_scale
    return jax.lax.map(
        differentiate_fit, (coefficients, *(array[: len(coefficients)] for array in by_fit))
    )


def _compute_mean_hessian(problem: Problem, predictor: Array, diagonal: Array) -> Array:
    """Return the mean Hessian over the fits, plus `diagonal` and a jitter for collinear terms."""
    curvature = (problem.weights * problem.family(predictor, problem.y)[1]).mean(axis=0)
    hessian = problem.design.compute_gram(curvature)
    eps = jnp.finfo(hessian.dtype).eps
    return hessian + jnp.diag(diagonal + 100 * eps * jnp.diag(hessian) + eps**2)


def _compute_term_penalties(problem: Problem, penalty: Array) -> tuple[Array, Array]:
    """Return the L1 and L2 penalties at strength `penalty`, each of shape (fits, terms)."""
    l2_factors = (1 - problem.l1_ratio) * problem.penalty_factors**2 / problem.ridge_scale
    return penalty * problem.l1_ratio * problem.penalty_factors, penalty * l2_factors


def _take_lasso_step(previous: Solution, gradient: Array, l1_penalty: Array) -> Array:
    """Minimize the L1-penalized quadratic approximation at `previous` by ADMM.

    The dual variables start at the values that they would have if `previous` were optimal.
    """
    admm_rho = jnp.where(previous.admm_rho > 0, previous.admm_rho, 1)
    threshold = l1_penalty / admm_rho

    def take_admm_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        sparse, dual = state
        right_side = previous.admm_rho * (sparse - dual - previous.coefficients) - gradient
        dense = previous.coefficients + matmul(right_side, previous.inverse_hessian) + dual
        dual = jnp.clip(dense, -threshold, threshold)
        return dense - dual, dual

    inactive_dual = jnp.clip(-gradient / admm_rho, -threshold, threshold)
    dual = jnp.where(
        previous.coefficients == 0, inactive_dual, jnp.sign(previous.coefficients) * threshold
    )
    return jax.lax.fori_loop(0, _ADMM_STEP_COUNT, take_admm_step, (previous.coefficients, dual))[0]
