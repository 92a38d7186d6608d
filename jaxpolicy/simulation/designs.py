"""Published simulation designs with ground truth, for a dose, an instrument and three actions.

>>> data = gaussian_dose(jax.random.key(0), 1800)
>>> data.x.shape
(1800, 6)
"""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from jaxpolicy.backend.arrays import Array, Key
from jaxpolicy.core.pytree import pytree

_COVARIATE_COUNT = 6
_QUADRATURE_NODE_COUNT = 48


@pytree
class DoseData:
    """A sample from the pricing model (55), with its true nuisance functions and estimand."""

    x: Array
    w: Array
    y: Array
    mean: Array  # m(x, w)
    derivative: Array  # dm/dw
    riesz: Array  # -d/dw log f(w | x)
    average_derivative: Array  # the population mean of dm/dw

    @property
    def true_scores(self) -> Array:
        """The oracle scores, whose standard deviation over sqrt(n) is the efficiency bound."""
        return self.derivative + self.riesz * (self.y - self.mean)


def gaussian_dose(key: Key, n: int) -> DoseData:
    """Sample `n` rows from design (56) of Athey and Wager's supplement (Table III, Setup 2)."""
    return _sample_pricing_design(key, n, latent_scale=0.0)


def non_gaussian_dose(key: Key, n: int) -> DoseData:
    """Sample `n` rows from design (57) of Athey and Wager's supplement (Table III, Setup 1).

    A latent normal term makes the dose's conditional distribution a mixture.
    """
    return _sample_pricing_design(key, n, latent_scale=1.0)


@jax.jit(static_argnames=("row_count", "latent_scale"))
def _sample_pricing_design(key: Key, row_count: int, latent_scale: float) -> DoseData:
    normal = jax.random.normal(key, (row_count, _COVARIATE_COUNT + 3))
    x = normal[:, :_COVARIATE_COUNT]
    latent, dose_noise, choice_noise = normal[:, _COVARIATE_COUNT:].T
    index = x[:, 0] + x[:, 2]
    w = _compute_mean_dose(index + latent_scale * latent) + dose_noise
    margin = w - _compute_threshold(x[:, 0] + x[:, 1])

    nodes, weights = _compute_normal_quadrature()
    distance = w[:, None] - _compute_mean_dose(index[:, None] + latent_scale * nodes)
    posterior = jax.nn.softmax(jnp.log(weights) - distance**2 / 2, axis=1)
    return DoseData(
        x=x,
        w=w,
        y=(choice_noise < margin).astype(w.dtype),
        mean=norm.cdf(margin),
        derivative=norm.pdf(margin),
        riesz=(posterior * distance).sum(axis=1),
        average_derivative=jnp.asarray(_compute_average_derivative(latent_scale), w.dtype),
    )


def _compute_mean_dose(index: Array) -> Array:
    return 3 * jax.nn.sigmoid(index - math.log(3))


def _compute_threshold(index: Array) -> Array:
    return 5 * jax.nn.sigmoid(index - math.log(3)) - 0.5


def _compute_average_derivative(latent_scale: float) -> Array:
    """Return E[dm/dw] by quadrature over three normal variables.

    The dose's additive noise is integrated out in closed form.
    """
    nodes, weights = _compute_normal_quadrature()
    shared, threshold_only, dose_only = jnp.ix_(nodes, nodes, nodes)
    dose = _compute_mean_dose(shared + math.hypot(1, latent_scale) * dose_only)
    derivative = norm.pdf(dose - _compute_threshold(shared + threshold_only), scale=math.sqrt(2))
    return jnp.einsum("ijk,i,j,k", derivative, weights, weights, weights, precision="highest")


@pytree
class InstrumentData:
    """A sample with a binary instrument `z`, with its true CATE and oracle scores."""

    x: Array
    w: Array
    y: Array
    z: Array
    effect: Array  # tau(x)
    true_scores: Array


@jax.jit(static_argnames=("n", "effect"))
def instrument(
    key: Key, n: int, effect: Literal["additive", "product"] = "additive"
) -> InstrumentData:
    """Sample `n` rows from the design in Section 5.2 of Athey and Wager (2021).

    Compliers also have higher outcomes, which confounds the treatment. `effect` selects the form
    of the CATE.
    """
    normal_key, logistic_key = jax.random.split(key)
    normal = jax.random.normal(normal_key, (11, n))
    x, noise = normal[:10], normal[10]
    instrument_noise, compliance_noise = jax.random.logistic(logistic_key, (2, n))
    tau = {
        "additive": (jax.nn.relu(x[0]) + jax.nn.relu(x[1]) - 1) / 2,
        "product": jnp.sign(x[0] * x[1]) / 2,
    }[effect]
    z = (instrument_noise < x[2]).astype(x.dtype)
    w = z * (compliance_noise < noise + x[3])
    y = jax.nn.relu(x[2] + x[3]) + w * tau + noise

    nodes, weights = _compute_normal_quadrature()
    propensity = jax.nn.sigmoid(x[2])
    compliance = (weights * jax.nn.sigmoid(x[3, :, None] + nodes)).sum(axis=1)
    riesz = (z - propensity) / (propensity * (1 - propensity) * compliance)
    return InstrumentData(x.T, w, y, z, tau, tau + riesz * noise)


@pytree
class ActionData:
    """A sample with discrete actions, with its true outcome means and propensities."""

    x: Array
    w: Array
    y: Array
    means: Array  # E[y | x, w] for each action, of shape (row_count, action_count)
    propensities: Array

    @property
    def true_scores(self) -> Array:
        """The oracle AIPW scores relative to action 0, of shape (row_count, action_count)."""
        in_arm = self.w[:, None] == jnp.arange(self.means.shape[1])
        scores = self.means + in_arm * (self.y[:, None] - self.means) / self.propensities
        return scores - scores[:, :1]


@jax.jit(static_argnames="n")
def three_actions(key: Key, n: int) -> ActionData:
    """Sample `n` rows from the three-action design of Zhou, Athey and Wager (2023).

    Two covariates define three regions of the unit square: a rectangle, two quarter ellipses, and
    the remainder. Outcome means and propensities are constant within a region.
    """
    x_key, action_key, noise_key = jax.random.split(key, 3)
    x = jax.random.uniform(x_key, (n, 10))
    x4, x6 = x[:, 4], x[:, 6]
    radius = jnp.minimum(jnp.hypot(x4 / 0.6, x6 / 0.35), jnp.hypot((x4 - 1) / 0.4, (x6 - 1) / 0.35))
    region = jnp.where((x4 < 0.6) & (x6 > 0.35), 0, jnp.where(radius < 1, 1, 2))
    means = jnp.array([[3, 2, 1], [-1.5, 0, 1.5], [1.5, 2, 1.5]])[region]
    propensities = jnp.array([[0.2, 0.6, 0.2], [0.4, 0.2, 0.4], [0.2, 0.6, 0.2]])[region]
    w = jax.random.categorical(action_key, jnp.log(propensities))
    y = means[jnp.arange(n), w] + 2 * jax.random.normal(noise_key, (n,))
    return ActionData(x, w, y, means, propensities)


def _compute_normal_quadrature() -> tuple[Array, Array]:
    """Return the Gauss-Hermite nodes and weights for expectations over a standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODE_COUNT)
    return jnp.asarray(nodes), jnp.asarray(weights / weights.sum())
