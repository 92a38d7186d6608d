"""Conversion of dose scores for an outcome y to scores for a payoff a(w) + b(w) y, such as profit.

The payoff's mean given x and w is a + b m, and its residual is b times the outcome's residual. No
model is refit, so the outcome keeps its family: a binary outcome still has a logistic model.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.host import as_jax, promote_to_float, to_host, with_numpy_promotion
from jaxpolicy.core.checks import Checks, as_rows
from jaxpolicy.core.status import Status, mask_failures
from jaxpolicy.crossfit.scores import Scores
from jaxpolicy.estimands.dose import DoseEstimand
from jaxpolicy.estimands.dose_actions import get_direction_signs
from jaxpolicy.estimands.nudge import Nudge

_LINEARITY_TOLERANCE = 1e-3  # It is relative to the largest absolute payoff.


@with_numpy_promotion
def with_payoff(scores: Scores, payoff: Callable[..., Any], w: Any, **columns: Any) -> Scores:
    """Convert dose `scores` from the outcome to `payoff(dose, outcome, **columns)`.

    Args:
        scores: Scores of `Nudge`, `Shift` or `Levels`, before any cost is subtracted.
        payoff: A JAX function of one row that is linear in the outcome, such as
            `lambda price, units: (price - 4) * units`.
        w: The dose of each row.
        columns: Additional per-row arguments of `payoff`, such as a unit cost. They must be among
            the covariates.

    Returns:
        `Scores` in the payoff's units.

    Examples:
        >>> key = jax.random.key(0)
        >>> data = jp.designs.gaussian_dose(key, 600)
        >>> scores = jp.dose_scores(key, data.x, data.w, data.y)
        >>> revenue = jp.with_payoff(scores, lambda price, sold: price * sold, data.w)
        >>> bool(np.allclose(revenue.residual, data.w * scores.residual, atol=1e-5))
        True
    """
    if not isinstance(estimand := scores.nuisances.estimand.tree, DoseEstimand):
        raise TypeError(
            "payoff requires the scores of a dose without an instrument (Nudge, Shift or Levels), "
            f"not those of {type(estimand).__name__}."
        )
    checks, original = Checks(), to_host(scores)
    checks.record_status(original.status)
    is_active = (original.weights > 0) | original.unsupported.any(axis=1)
    dtype = original.rewards.dtype

    def read_column(name: str, values: Any) -> Array:
        return checks.require_finite(
            name, promote_to_float(as_rows(name, values, len(original), ndim=1)), is_active
        )

    w, offsets = read_column("w", w), original.nuisances.offsets[:, -2]
    columns = {name: read_column(name, values).astype(dtype) for name, values in columns.items()}
    dose_changes: Array
    if is_nudge := isinstance(estimand, Nudge):
        dose_changes = xp.broadcast_to(
            get_direction_signs(estimand.directions), original.plug_in[:, 1:].shape
        )
    else:
        centered_w = (w - offsets[0] - offsets[1]).astype(dtype)
        dose_changes = estimand.compute_dose_changes(original.nuisances.models, centered_w)
    y = original.origin.sum() + original.outcome
    m = y - original.residual
    row_arrays = w.astype(dtype), dose_changes.astype(dtype), y, m, original.plug_in[:, 1:]
    terms = to_host(_compute_payoff_terms(payoff, is_nudge, *row_arrays, columns))
    observed, expected, slope, effects = (xp.where(is_active, term.T, 0).T for term in terms)
    _require_linear_payoff(observed, expected + slope * original.residual, checks)

    plug_in = xp.pad(effects, [(0, 0), (1, 0)])
    correction = original.rewards + original.cost - original.plug_in
    rewards = plug_in + slope[:, None] * correction - original.cost
    updates: dict[str, Any] = {
        "rewards": mask_failures(status := checks.finalize_status(), rewards),
        "plug_in": plug_in,
        "residual": slope * original.residual,
        "bias_parts": {
            cause: xp.abs(slope)[:, None] * allowance
            for cause, allowance in original.bias_parts.items()
        },
        "prognosis": expected,
        "baseline": observed * (original.weights > 0),
        "outcome": observed,
        "origin": 0 * original.origin,
        "status": status,
    }
    return dataclasses.replace(scores, **as_jax(updates))


def check_payoff(payoff: Callable[..., Any], w: Array, y: Array, **columns: Array) -> None:
    """Raise `ValueError` unless `payoff` is finite and linear in `y`, without fitting any model."""
    empty, mean = np.zeros((len(w), 0)), np.full(len(w), y.mean())
    terms = _compute_payoff_terms(payoff, False, w, empty, y, mean, empty, columns)
    observed, expected, slope, _ = to_host(terms)
    _require_linear_payoff(observed, expected + slope * (y - mean), Checks())


def _require_linear_payoff(observed: Array, linearized: Array, checks: Checks) -> None:
    """Require the `observed` payoffs to be finite and to match their `linearized` values."""
    message = "payoff is not finite for some rows. It must be defined at every dose and outcome."
    checks.require(xp.isfinite(observed).all(), Status.NOT_FINITE, message)
    is_linear = xp.abs(observed - linearized).max() <= _LINEARITY_TOLERANCE * xp.abs(observed).max()
    message = "payoff must be linear in the outcome. Precompute a nonlinear payoff as the outcome."
    checks.require(is_linear, Status.BAD_OPTION, message)


def _compute_payoff_terms(
    payoff: Callable[..., Any], is_nudge: bool, *row_arrays: Any
) -> tuple[Array, ...]:
    """Return each row's observed payoff, expected payoff, slope b(w) and effect of each action.

    `row_arrays` are the arguments of `compute_row_terms`, with a leading row axis. This
    function is not compiled, since a cached trace would keep the old value of any variable that
    `payoff` reads.
    """

    def compute_row_terms(
        w: Array, dose_changes: Array, y: Array, m: Array, effects: Array, columns: dict
    ) -> tuple:
        def evaluate_payoff(dose: Array, outcome: Array) -> Array:
            return jnp.asarray(payoff(dose, outcome, **columns), m.dtype)

        def compute_gain(dose_change: Array, effect: Array) -> Array:
            if is_nudge:
                return jax.jvp(evaluate_payoff, (w, m), (dose_change, effect))[1]
            return evaluate_payoff(w + dose_change, m + effect) - expected

        expected, slope = jax.value_and_grad(evaluate_payoff, 1)(w, m)
        return evaluate_payoff(w, y), expected, slope, jax.vmap(compute_gain)(dose_changes, effects)

    return jax.vmap(compute_row_terms)(*row_arrays)
