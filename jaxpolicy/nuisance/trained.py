"""Models of m, log f and g as arbitrary functions of a parameter pytree, trained with optax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array, Key
from jaxpolicy.core.folds import assign_folds
from jaxpolicy.core.networks import Network, Scaler
from jaxpolicy.core.pytree import Partitioned, config, pytree
from jaxpolicy.core.training import Training, train_parameters
from jaxpolicy.nuisance.outcome import InverseLink, fit_inverse_link
from jaxpolicy.nuisance.protocols import RowFunction, with_dose_derivative

_VALIDATION_FOLD_COUNT = 5  # one of these folds is held out for early stopping
_COMPONENT_COUNT = 3
_MIN_COMPONENT_SCALE = 0.02  # relative to the dose's standard deviation


@pytree
class TrainedFunction:
    """The `RowFunction` `apply(parameters, x, w)`, or `parameters(x, w)` if `apply` is None."""

    parameters: Partitioned[Any]
    apply: Partitioned[Callable[..., Array] | None]

    def __call__(self, x: Array, w: Array) -> Array:
        parameters, apply = self.parameters.tree, self.apply.tree
        with jax.default_matmul_precision("highest"):
            value = jnp.asarray(parameters(x, w) if apply is None else apply(parameters, x, w))
        if value.size != 1:
            raise ValueError(
                "`apply`, or `parameters` if there is no `apply`, must return one number per row, "
                f"but returned shape {value.shape}."
            )
        return value.reshape(()).astype(w.dtype)


@config
class _TrainedModel:
    """A nuisance model trained by gradient descent.

    Without `parameters` or `init`, the model is a small neural network on standardized inputs. One
    fifth of each training fold is held out for early stopping.

    Attributes:
        parameters: The initial parameters of every fold, whose floating-point arrays are trained.
            Without `apply`, it is called as `parameters(x, w)` on one row, like an Equinox or Flax
            NNX module.
        apply: A function `apply(parameters, x, w)` of one row, such as a Flax Linen module's.
        init: A function `init(key, x, w)` of one row, which initializes each fold separately.
        training: The optimizer and the number of steps.
    """

    parameters: Any = None
    apply: Callable[..., Array] | None = None
    init: Callable[..., Any] | None = None
    training: Training = Training()

    def __post_init__(self) -> None:
        if self.parameters is not None and self.init is not None:
            raise ValueError("Pass `parameters` or `init`, not both.")
        if self.is_built_in and self.apply is not None:
            raise ValueError("`apply` requires `parameters` or `init`. Pass one of them.")

    @property
    def is_built_in(self) -> bool:
        return self.parameters is None and self.init is None

    @property
    def shift_invariant(self) -> bool:
        return self.is_built_in

    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> RowFunction:
        init_key, fold_key, batch_key = jax.random.split(key, 3)
        apply: Callable[..., Array] | None
        if self.is_built_in:
            initial, apply, compute_row_loss = self._build_network(init_key, x, w, y, weights)
        else:
            initial = self.init(init_key, x[0], w[0]) if self.init else self.parameters
            apply, scales = self.apply, Scaler.fit(jnp.c_[w, y], weights).scale

            def compute_row_loss(parameters: Any, *row: Array) -> Array:
                return self._compute_loss(_bind_parameters(parameters, apply), scales, *row)

        is_validation = assign_folds(fold_key, weights, clusters, _VALIDATION_FOLD_COUNT) == 0
        parameters = train_parameters(
            batch_key, initial, compute_row_loss, (x, w, y), weights, self.training, is_validation
        )
        return _bind_parameters(parameters, apply)

    def _compute_loss(self, function: RowFunction, scales: Array, *row: Array) -> Array:
        """Return the loss of `function` on `row`, made unitless by the `scales` of w and y."""
        raise NotImplementedError

    def _build_network(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array
    ) -> tuple[Network, Callable[..., Array], Callable[..., Array]]:
        """Return the initialized built-in network, its apply function, and its per-row loss."""
        raise NotImplementedError


@config
class TrainedOutcome(_TrainedModel):
    """A model of the outcome m(x, w), trained by least squares.

    The built-in network uses the logistic loss if y has two values.
    """

    def _compute_loss(self, function: RowFunction, scales: Array, *row: Array) -> Array:
        x, w, y = row
        return ((y - function(x, w)) / scales[1]) ** 2

    def _build_network(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array
    ) -> tuple[Network, Callable[..., Array], Callable[..., Array]]:
        inverse_link, _ = fit_inverse_link(y, weights)
        scaler = Scaler.fit(jnp.c_[w, x], weights)

        def compute_row_loss(network: Network, x: Array, w: Array, y: Array) -> Array:
            target = (y - inverse_link.offset) / inverse_link.scale
            predictor = _apply_network(scaler, network, x, w)
            return inverse_link.family.compute_deviance(predictor, target)

        initial = Network.initialize(key, 2 * (1 + x.shape[1]), 1, x.dtype)
        return initial, jax.tree_util.Partial(_predict_mean, scaler, inverse_link), compute_row_loss


@config
class TrainedRiesz(_TrainedModel):
    """A model of the Riesz representer g(x, w), trained to minimize E[g² - 2 dg/dw]."""

    def _compute_loss(self, function: RowFunction, scales: Array, *row: Array) -> Array:
        value, derivative = with_dose_derivative(function)(*row[:2])
        return (value * scales[0]) ** 2 - 2 * derivative * scales[0] ** 2

    def _build_network(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array
    ) -> tuple[Network, Callable[..., Array], Callable[..., Array]]:
        scaler = Scaler.fit(jnp.c_[w, x], weights)
        apply = jax.tree_util.Partial(_predict_representer, scaler)

        def compute_row_loss(network: Network, *row: Array) -> Array:
            return self._compute_loss(_bind_parameters(network, apply), scaler.scale, *row)

        return Network.initialize(key, 2 * (1 + x.shape[1]), 1, x.dtype), apply, compute_row_loss


@config
class TrainedDensity(_TrainedModel):
    """A model of the log density log f(w | x), for use with `FromDensity`.

    A user's function is trained by score matching, so it need not integrate to one. The built-in
    network outputs a mixture of three normal densities, and is trained by maximum likelihood.
    """

    def _compute_loss(self, function: RowFunction, scales: Array, *row: Array) -> Array:
        def compute_representer(x: Array, w: Array) -> Array:
            return -with_dose_derivative(function)(x, w)[1]

        return TrainedRiesz()._compute_loss(compute_representer, scales, *row)

    def _build_network(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array
    ) -> tuple[Network, Callable[..., Array], Callable[..., Array]]:
        apply = jax.tree_util.Partial(
            _predict_mixture_log_density, Scaler.fit(x, weights), Scaler.fit(w, weights)
        )
        initial = Network.initialize(key, 2 * x.shape[1], 3 * _COMPONENT_COUNT + 1, x.dtype)
        return initial, apply, lambda network, x, w, y: -apply(network, x, w)


def _bind_parameters(parameters: Any, apply: Callable[..., Array] | None) -> TrainedFunction:
    return TrainedFunction(Partitioned.from_tree(parameters), Partitioned.from_tree(apply))


def _apply_network(scaler: Scaler, network: Network, x: Array, w: Array) -> Array:
    return network(scaler(jnp.append(w, x)))[0]


def _predict_mean(
    scaler: Scaler, inverse_link: InverseLink, network: Network, x: Array, w: Array
) -> Array:
    return inverse_link.compute_mean(_apply_network(scaler, network, x, w))


def _predict_representer(scaler: Scaler, network: Network, x: Array, w: Array) -> Array:
    return _apply_network(scaler, network, x, w) / scaler.scale[0]


def _predict_mixture_log_density(
    x_scaler: Scaler, w_scaler: Scaler, network: Network, x: Array, w: Array
) -> Array:
    outputs = network(x_scaler(x))
    logits, offsets, raw_scales = outputs[1:].reshape(3, _COMPONENT_COUNT)
    means = outputs[0] + offsets + jnp.linspace(-0.3, 0.3, _COMPONENT_COUNT, dtype=w.dtype)
    scales = _MIN_COMPONENT_SCALE + jax.nn.softplus(raw_scales)
    by_component = jax.scipy.stats.norm.logpdf(w_scaler.standardize_inputs(w), means, scales)
    return jax.nn.logsumexp(by_component + jax.nn.log_softmax(logits)) - jnp.log(w_scaler.scale)
