"""A small multilayer perceptron, and the input preprocessing for it."""

import itertools

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array, Key, matmul
from jaxpolicy.core.moments import compute_mean_and_scale
from jaxpolicy.core.pytree import pytree

_HIDDEN_LAYER_WIDTHS = 32, 32
_SOFT_CLIP_SCALE = 6.0


@pytree
class Scaler:
    """The per-column mean and standard deviation that standardize a network's inputs."""

    mean: Array
    scale: Array

    @staticmethod
    @jax.jit
    def fit(x: Array, weights: Array) -> "Scaler":
        """Return a `Scaler` with the weighted mean and standard deviation of each column of `x`."""
        return Scaler(*compute_mean_and_scale(x, weights))

    def standardize_inputs(self, x: Array) -> Array:
        """Return `(x - mean) / scale`, with zero for missing values."""
        return (jnp.where(jnp.isnan(x), self.mean, x) - self.mean) / self.scale

    def __call__(self, x: Array) -> Array:
        """Return `x` standardized and soft-clipped by arcsinh, then its missingness indicators."""
        clipped = _SOFT_CLIP_SCALE * jnp.arcsinh(self.standardize_inputs(x) / _SOFT_CLIP_SCALE)
        return jnp.concatenate([clipped, jnp.isnan(x).astype(clipped.dtype)], axis=-1)


@pytree
class Network:
    """A multilayer perceptron with two SiLU hidden layers and a linear skip connection."""

    hidden_layers: list[tuple[jax.Array, jax.Array]]
    output_weights: Array

    @classmethod
    def initialize(
        cls,
        key: Key,
        input_count: int,
        output_count: int,
        dtype: jnp.dtype,
        is_linear: bool = False,
    ) -> "Network":
        """Return a network with random hidden layers (none if `is_linear`) and zero output."""
        sizes = (input_count,) if is_linear else (input_count, *_HIDDEN_LAYER_WIDTHS)
        initializer = jax.nn.initializers.lecun_normal()
        hidden_layers = [
            (initializer(jax.random.fold_in(key, layer), shape, dtype), jnp.zeros(shape[1], dtype))
            for layer, shape in enumerate(itertools.pairwise(sizes))
        ]
        return cls(
            hidden_layers,
            jnp.zeros((1 + input_count + (sizes[-1] if hidden_layers else 0), output_count), dtype),
        )

    def __call__(self, inputs: Array) -> Array:
        activations = inputs
        for kernel, bias in self.hidden_layers:
            activations = jax.nn.silu(matmul(activations, kernel) + bias)
        return matmul(
            jnp.hstack([1, inputs, *[activations] * bool(self.hidden_layers)]), self.output_weights
        )
