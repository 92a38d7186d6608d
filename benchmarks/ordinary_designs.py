"""Simulation designs with realistic doses, outcomes and covariates, and known average effects."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm


def compute_confounder(x):
    return 0.6 * x[:, 0] + 0.5 * jnp.tanh(x[:, 1]) + 0.2 * x[:, 0] * x[:, 2]


def compute_step_confounder(x):
    return 1.5 * (x[:, 0] > 0.5) + (x[:, 1] > -0.3) * (x[:, 2] > 0)


class Dose(NamedTuple):
    """The conditional distribution of a dose given the covariates."""

    sample: Callable  # maps x and two standard normal columns to the dose
    log_density: Callable | None  # None if not differentiable, in which case oracle scores are NaN
    has_point_mass: bool = False  # whether there is a point mass at zero


def make_transformed_normal_dose(
    location, scale=lambda x: 1.0, forward=lambda z: z, inverse=lambda w: w
):
    """Return the `Dose` of `forward(z)`, where z is normal with `location(x)` and `scale(x)`."""

    def compute_log_density(x, w):
        z, jacobian = jax.jvp(inverse, (w,), (jnp.ones_like(w),))
        return norm.logpdf(z, location(x), scale(x)) + jnp.log(jacobian)

    return Dose(lambda x, noise: forward(location(x) + scale(x) * noise[0]), compute_log_density)


def make_bimodal_dose():
    def compute_log_density(x, w):
        modes = (
            norm.logcdf(s * compute_confounder(x)) + norm.logpdf(w, 1.5 * s, 0.6) for s in (-1, 1)
        )
        return jnp.logaddexp(*modes)

    return Dose(
        lambda x, noise: 1.5 * jnp.sign(noise[1] + compute_confounder(x)) + 0.6 * noise[0],
        compute_log_density,
    )


DEFAULT_DOSE = make_transformed_normal_dose(compute_confounder)


@dataclasses.dataclass(frozen=True)
class Design:
    """A data-generating process, by default with a confounded normal dose and a normal outcome."""

    column_count: int = 5
    transform_covariates: Callable = lambda z: z
    observe_covariates: Callable = lambda x: x
    dose: Dose = DEFAULT_DOSE
    mean: Callable = lambda x, w: (
        compute_confounder(x) + x[:, 2] + (0.5 + 0.3 * x[:, 0]) * w + jnp.sin(w)
    )
    sample_outcome: Callable = lambda m, key: m + jax.random.normal(key, m.shape)

    def __call__(self, key, n):
        """Return x, w, y and the oracle scores, which use the true nuisance functions."""
        input_key, outcome_key = jax.random.split(key)
        x, w = self._sample_inputs(input_key, n)
        mean, derivative = _evaluate_with_derivative(self.mean, x, w)
        y = self.sample_outcome(mean, outcome_key)
        riesz = (
            -_evaluate_with_derivative(self.dose.log_density, x, w)[1]
            if self.dose.log_density
            else jnp.nan
        )
        return self.observe_covariates(x), w, y, derivative + riesz * (y - mean)

    def compute_average_derivative(self):
        """Return the true average derivative by Monte Carlo, excluding rows at a point mass."""

        def compute_sample_mean(key):
            x, w = self._sample_inputs(key, 100_000)
            return _evaluate_with_derivative(self.mean, x, w)[1].mean(
                where=~(self.dose.has_point_mass & (w == 0))
            )

        return jax.lax.map(compute_sample_mean, jax.random.split(jax.random.key(0), 50)).mean()

    def _sample_inputs(self, key, n):
        normal = jax.random.normal(key, (self.column_count + 2, n))
        x = self.transform_covariates(normal[2:].T)
        return x, self.dose.sample(x, normal[:2])


def _evaluate_with_derivative(function, x, w):
    """Return `function(x, w)` and its elementwise derivative with respect to `w`."""
    return jax.jvp(lambda w: function(x, w), (w,), (jnp.ones_like(w),))


DESIGNS = {
    "plain": Design(),
    "skewed dose": Design(
        dose=make_transformed_normal_dose(
            lambda x: 0.5 * compute_confounder(x), lambda x: 0.6, jnp.exp, jnp.log
        ),
        mean=lambda x, w: compute_confounder(x) + (2 + 0.5 * x[:, 0]) * jnp.log1p(w),
    ),
    "heteroskedastic dose": Design(
        dose=make_transformed_normal_dose(compute_confounder, lambda x: jnp.exp(0.4 * x[:, 1]))
    ),
    "bimodal dose": Design(dose=make_bimodal_dose()),
    "bimodal noise in the dose": Design(
        dose=Dose(
            lambda x, noise: 2 * compute_confounder(x) + jnp.sign(noise[1]) + 0.5 * noise[0],
            lambda x, w: jnp.logaddexp(
                *(norm.logpdf(w - 2 * compute_confounder(x), s, 0.5) for s in (-1, 1))
            ),
        )
    ),
    "very skewed dose": Design(
        dose=make_transformed_normal_dose(
            lambda x: 0.5 * compute_confounder(x), forward=jnp.exp, inverse=jnp.log
        ),
        mean=lambda x, w: compute_confounder(x) + (2 + 0.5 * x[:, 0]) * jnp.log1p(w),
    ),
    "bounded dose": Design(
        dose=make_transformed_normal_dose(
            compute_confounder,
            lambda x: 1.5,
            lambda z: 4 * jax.nn.sigmoid(z),
            lambda w: jax.scipy.special.logit(w / 4),
        )
    ),
    "heaped dose": Design(
        dose=Dose(lambda x, noise: jnp.round(2 * (compute_confounder(x) + noise[0])) / 2, None)
    ),
    "dose that is often zero": Design(
        dose=Dose(
            lambda x, noise: jnp.maximum(compute_confounder(x) + noise[0] + 0.7, 0), None, True
        )
    ),
    "exponential dose": Design(
        dose=Dose(
            lambda x, noise: -norm.logcdf(noise[0]) * jnp.exp(0.3 * compute_confounder(x)), None
        ),
        mean=lambda x, w: compute_confounder(x) + (2 + 0.5 * x[:, 0]) * jnp.log1p(w),
    ),
    "skewed dose that is often zero": Design(
        dose=Dose(
            lambda x, z: jnp.exp(0.3 * compute_confounder(x) + 0.6 * z[0]) * (z[1] > -0.5),
            None,
            True,
        ),
        mean=lambda x, w: compute_confounder(x) + (2 + 0.5 * x[:, 0]) * jnp.log(2 + w),
    ),
    "count dose, half of it zero": Design(
        dose=Dose(lambda x, z: jnp.floor(jnp.exp(0.3 * compute_confounder(x) + 0.8 * z[0])), None),
        mean=lambda x, w: compute_confounder(x) + (2 + 0.5 * x[:, 0]) * jnp.log(3 + w),
    ),
    "dose over four orders of magnitude": Design(
        dose=make_transformed_normal_dose(
            lambda x: 0.5 * compute_confounder(x), lambda x: 2, jnp.exp, jnp.log
        ),
        mean=lambda x, w: compute_confounder(x) + (1 + 0.25 * x[:, 0]) * jnp.log1p(w),
    ),
    "curved at the edge": Design(
        dose=Dose(lambda x, noise: 2 * norm.cdf(noise[0]) - 1, None),
        mean=lambda x, w: x[:, 0] + w**3,
    ),
    "binary outcome": Design(
        mean=lambda x, w: jax.nn.sigmoid(compute_confounder(x) - 1.5 + (0.7 + 0.3 * x[:, 0]) * w),
        sample_outcome=lambda m, key: jax.random.bernoulli(key, m).astype(m.dtype),
    ),
    "count outcome": Design(
        mean=lambda x, w: jnp.exp(0.4 * jnp.tanh(compute_confounder(x)) + 0.3 * w),
        sample_outcome=lambda m, key: jax.random.poisson(key, m).astype(m.dtype),
    ),
    "heavy-tailed outcome": Design(sample_outcome=lambda m, key: m + jax.random.t(key, 3, m.shape)),
    "skewed covariates": Design(observe_covariates=jnp.exp),
    "dummies": Design(12, transform_covariates=lambda z: 2.0 * (z > jnp.linspace(-0.5, 1.5, 12))),
    "missing covariates": Design(
        6,
        transform_covariates=lambda z: jnp.where(jnp.abs(z[:, ::-1]) < 0.13, 0, z),
        observe_covariates=lambda x: jnp.where(x == 0, jnp.nan, x),
    ),
    "50 covariates": Design(50),
    "confounding that jumps": Design(
        dose=make_transformed_normal_dose(compute_step_confounder),
        mean=lambda x, w: 2 * compute_step_confounder(x) + (0.5 + 0.3 * x[:, 0]) * w,
    ),
}
