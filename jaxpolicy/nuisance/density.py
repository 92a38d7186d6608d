"""The default model of the dose's conditional log density, log f(w | x)."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array, Key, xp
from jaxpolicy.backend.host import dispatch_on_backend
from jaxpolicy.core.moments import compute_weighted_mean
from jaxpolicy.core.pytree import config, index_tree, pytree, static_field
from jaxpolicy.nuisance.inputs import fit_input_basis, prepend_dose
from jaxpolicy.nuisance.training_rows import (
    DEFAULT_SUBSAMPLE_THRESHOLD,
    validate_subsample_threshold,
)
from jaxpolicy.regression.basis import Basis
from jaxpolicy.regression.families import LINEAR, compute_gamma_derivatives
from jaxpolicy.regression.series import Series, fit_series
from jaxpolicy.regression.smooths import ArcsinhTransform

_MAX_LOG_SCALE = 1.5  # relative to `base_scale`; this keeps the Riesz representer moderate
_MIN_SCALE = 1e-4


@pytree
class FittedDensity:
    """The log density of w, where `transform(w)` is normal with a mean and scale given by x."""

    transform: ArcsinhTransform
    location: Series
    log_scale: Series
    base_scale: Array

    def __call__(self, x: Array, w: Array) -> Array:
        transformed, jacobian = jax.jvp(self.transform, (w,), (jnp.ones_like(w),))
        log_scale = _MAX_LOG_SCALE * jnp.tanh(self.log_scale(x) / _MAX_LOG_SCALE)
        scale = self.base_scale * jnp.exp(log_scale)
        return jax.scipy.stats.norm.logpdf(transformed, self.location(x), scale) + jnp.log(jacobian)


@config
class SeriesDensity:
    """A model of log f(w | x) in which the dose is normal after a symmetrizing transform.

    The mean and the log scale of that normal distribution are series regressions on x.

    Attributes:
        subsample_above: The number of training rows above which the model is fit on a subsample.
            With None, it is always fit on all rows.
    """

    subsample_above: int | None = static_field(default=DEFAULT_SUBSAMPLE_THRESHOLD)
    shift_invariant: ClassVar[bool] = True
    takes_numpy: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_subsample_threshold(self.subsample_above)

    @dispatch_on_backend
    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> FittedDensity:
        inputs = prepend_dose(x, w)
        input_basis, x = fit_input_basis(inputs, weights), inputs[:, 1:]
        transform = index_tree(input_basis.transform, 0)
        covariate_basis = index_tree(input_basis, slice(1, None))
        transformed = transform(transform.winsorize_values(w))
        location, fitted = fit_series(
            Basis(x.shape[1]), covariate_basis, x, transformed, weights, clusters, LINEAR
        )
        # Absolute residuals are more robust to outliers than squared residuals.
        deviation = xp.abs(transformed - fitted) + _MIN_SCALE
        mean_deviation = compute_weighted_mean(deviation, weights)
        relative_deviation = xp.where(weights > 0, deviation / mean_deviation, 1)
        log_scale, _ = fit_series(
            Basis(x.shape[1], is_additive=True),
            covariate_basis,
            x,
            relative_deviation,
            weights,
            clusters,
            compute_gamma_derivatives,
        )
        base_scale = mean_deviation * math.sqrt(math.pi / 2)
        return FittedDensity(transform, location, log_scale, base_scale)
