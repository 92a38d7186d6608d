"""Products of Hermite polynomials, with the scaling of Athey and Wager (2021)."""

import dataclasses
import itertools
import math

import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array
from jaxpolicy.core.moments import compute_mean_and_scale
from jaxpolicy.core.pytree import pytree, static_field

_MAX_TERM_COUNT = 1500


def evaluate_hermite(x: Array, degree: int) -> Array:
    """Return the Hermite polynomials of degrees 0 to `degree` at `x`, on a new last axis.

    They are orthonormal under the standard normal distribution.
    """
    values = [jnp.ones_like(x), x]
    for k in range(1, degree):
        values.append((x * values[k] - math.sqrt(k) * values[k - 1]) / math.sqrt(k + 1))
    return jnp.stack(values, axis=-1)


@pytree
class HermiteBasis:
    """All products of Hermite polynomials of total degree 1 to `degree`, with mean imputation."""

    fill_value: Array
    input_offset: Array
    input_scale: Array
    term_mean: Array
    term_scale: Array
    degree: int = static_field()

    def __call__(self, x: Array) -> Array:
        """Map `x`, of shape (..., variables), to terms of shape (..., terms)."""
        x = (jnp.where(jnp.isnan(x), self.fill_value, x) - self.input_offset) / self.input_scale
        variables, powers = _list_term_factors(x.shape[-1], self.degree)
        terms = evaluate_hermite(x, self.degree)[..., variables, powers].prod(axis=-1)
        return (terms - self.term_mean) / self.term_scale


def fit_hermite_basis(x: Array, weights: Array, degree: int, standardize: bool) -> HermiteBasis:
    """Fit a basis to `x` in which the terms of total degree k have a total variance of 1 / k²."""
    if (term_count := math.comb(x.shape[1] + degree, degree) - 1) > _MAX_TERM_COUNT:
        raise ValueError(
            f"A Hermite basis of degree {degree} in {x.shape[1]} variables has {term_count:,} "
            f"terms; the limit is {_MAX_TERM_COUNT:,}. Lower `degree`, or use the default models."
        )
    mean, scale = compute_mean_and_scale(x, weights)
    zero, one = jnp.zeros((), x.dtype), jnp.ones((), x.dtype)
    input_offset, input_scale = (mean, scale) if standardize else (zero, one)
    unscaled = HermiteBasis(mean, input_offset, input_scale, zero, one, degree)
    mean, scale = compute_mean_and_scale(unscaled(x), weights)
    total_degree = _list_term_factors(x.shape[1], degree)[1].sum(axis=1)
    damping = (total_degree * np.sqrt(np.bincount(total_degree)[total_degree])).astype(x.dtype)
    return dataclasses.replace(unscaled, term_mean=mean, term_scale=scale * damping)


def _list_term_factors(variable_count: int, degree: int) -> np.ndarray:
    """Return each term's variables and powers, of shape (2, terms, degree), padded with zeros."""
    terms = [
        [(variable, monomial.count(variable)) for variable in sorted(set(monomial))]
        for total_degree in range(1, degree + 1)
        for monomial in itertools.combinations_with_replacement(range(variable_count), total_degree)
    ]
    return np.array([term + [(0, 0)] * (degree - len(term)) for term in terms]).transpose(2, 0, 1)
