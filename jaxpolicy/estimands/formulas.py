"""The AIPW and dose score formulas, as pure JAX functions that do not validate the sample."""

from typing import Any

import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.host import with_numpy_promotion
from jaxpolicy.nuisance.protocols import RowFunction
from jaxpolicy.nuisance.riesz import DensitySlope
from jaxpolicy.nuisance.shifts import Shifts, evaluate_with_effects


@with_numpy_promotion
def compute_aipw(w: Any, y: Any, outcome_means: Any, propensities: Any) -> Array:
    """Return the AIPW score of the mean outcome under each action a.

    It is `m(x, a) + 1{w = a} (y - m(x, w)) / e_a(x)`. The arguments may be one row, or have any
    leading axes that broadcast. The nuisance values must be out-of-fold predictions.

    Args:
        w: The index of the observed action. An index out of range gives NaN.
        y: The outcome.
        outcome_means: m(x, a), with the actions on the last axis.
        propensities: e_a(x), with the actions on the last axis.

    Returns:
        The scores, with the actions on the last axis.

    Examples:
        >>> jp.compute_aipw(1, 3.0, [1.0, 2.0], [0.5, 0.5]).tolist()
        [1.0, 4.0]

    References:
        Robins, Rotnitzky and Zhao (1994); Zhou, Athey and Wager (2023).
    """
    means, weights, residual = compute_aipw_terms(
        *map(jnp.asarray, (w, y, outcome_means, propensities))
    )
    return means + weights * residual[..., None]


def compute_aipw_terms(w: Array, y: Array, means: Array, propensities: Array) -> tuple[Array, ...]:
    """Return the outcome `means`, inverse propensity weights and residual of `compute_aipw`."""
    if not means.ndim or propensities.shape[-1:] != means.shape[-1:]:
        raise ValueError(
            "outcome_means and propensities must have one entry per action on their last axis, "
            f"but have shapes {means.shape} and {propensities.shape}."
        )
    is_observed = w[..., None] == jnp.arange(means.shape[-1])
    residual = jnp.where(is_observed.any(axis=-1), y - (is_observed * means).sum(axis=-1), jnp.nan)
    return means, is_observed / jnp.where(is_observed, propensities, 1), residual


@with_numpy_promotion
def compute_dose_score(
    outcome_function: RowFunction, log_density_function: RowFunction, x: Any, w: Any, y: Any
) -> Array:
    """Return one row's doubly robust score of the derivative of the outcome in the dose.

    It is Athey and Wager's (54), `dm/dw - (d/dw log f) (y - m)`, with both derivatives by autodiff.
    Use `jax.vmap` for many rows. Both functions must have been fit without this row.

    Args:
        outcome_function: m(x, w), as a JAX function of one row.
        log_density_function: log f(w | x), as a JAX function of one row. It may be unnormalized.
        x: The row's covariates.
        w: The row's dose.
        y: The row's outcome.

    Returns:
        The score, as a scalar.

    Examples:
        >>> m, log_f = lambda x, w: x * w, lambda x, w: -(w**2) / 2
        >>> float(jp.compute_dose_score(m, log_f, 2.0, 1.0, 5.0))
        5.0

    References:
        Athey and Wager (2021), "Policy learning with observational data".
    """
    w = jnp.asarray(w, jnp.result_type(w, 1.0))
    functions = outcome_function, DensitySlope(log_density_function)
    mean, slope, representer = compute_dose_terms(functions, jnp.asarray(x), w)
    return slope[0] + representer[0] * (y - mean)


def compute_dose_terms(
    functions: tuple[RowFunction, RowFunction], x: Array, w: Array, shifts: Shifts | None = None
) -> tuple[Array, Array, Array]:
    """Return m at one row, and the effect on m and the Riesz representer g of each of `shifts`.

    `functions` are m and g. Without `shifts`, the only effect is the derivative in `w`.
    """
    outcome_function, representer_function = functions
    mean, effects = evaluate_with_effects(outcome_function, shifts, x, w)
    return mean, effects, jnp.atleast_1d(representer_function(x, w))
