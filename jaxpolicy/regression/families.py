"""Generalized linear model families, which relate a response to a linear predictor."""

from collections.abc import Callable
from typing import TypeAlias

from jaxpolicy.backend.arrays import Array, Boolean, xp
from jaxpolicy.backend.kernels import sigmoid, softplus
from jaxpolicy.backend.loops import select
from jaxpolicy.core.pytree import pytree

Family: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""Maps (predictor, y) to the log likelihood's gradient and curvature in the predictor, by row."""


@pytree
class LinearOrLogistic:
    """The Gaussian or the Bernoulli family. `is_logistic` may be traced under `jit`."""

    is_logistic: Boolean

    def compute_mean(self, predictor: Array) -> Array:
        return select(self.is_logistic, lambda: sigmoid(predictor), lambda: predictor)

    def compute_deviance(self, predictor: Array, y: Array) -> Array:
        return select(
            self.is_logistic,
            lambda: 2 * (softplus(predictor) - y * predictor),
            lambda: (y - predictor) ** 2,
        )

    def __call__(self, predictor: Array, y: Array) -> tuple[Array, Array]:
        mean = self.compute_mean(predictor)
        return y - mean, select(
            self.is_logistic, lambda: mean * (1 - mean), lambda: xp.ones_like(mean)
        )


LINEAR = LinearOrLogistic(False)
LOGISTIC = LinearOrLogistic(True)


def compute_gamma_derivatives(predictor: Array, y: Array) -> tuple[Array, Array]:
    """Return the gradient and expected curvature of the gamma log likelihood with a log link.

    This `Family` suits a positive `y` whose standard deviation is proportional to its mean.
    """
    return y * xp.exp(-predictor) - 1, xp.ones_like(y)
