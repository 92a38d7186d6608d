"""Design matrices, defined by the two operations of a Newton step. Term 0 is the intercept."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, matmul
from jaxpolicy.core.pytree import pytree


class Design(Protocol):
    def predict(self, coefficients: Array) -> Array:
        """Map `coefficients` (fits, terms) to linear predictors (fits, rows, responses per row)."""

    def compute_gram(self, weights: Array) -> Array:
        """Return the Gram matrix (terms, terms) under `weights` (rows, responses per row)."""


@pytree
class DenseDesign:
    terms: Array  # (rows, terms)

    def predict(self, coefficients: Array) -> Array:
        return matmul(coefficients, self.terms.T)[..., None]

    def compute_gram(self, weights: Array) -> Array:
        return matmul((weights * self.terms).T, self.terms)


@pytree
class KroneckerDesign:
    """The Kronecker product of `row_terms` and `bin_terms`, which is never materialized."""

    row_terms: Array  # (rows, terms per row)
    bin_terms: Array  # (bins, terms per bin)

    def predict(self, coefficients: Array) -> Array:
        by_bin_term = coefficients.reshape(len(coefficients), self.bin_terms.shape[1], -1)
        return matmul(matmul(by_bin_term, self.row_terms.T).swapaxes(1, 2), self.bin_terms.T)

    def compute_gram(self, weights: Array) -> Array:
        bin_term_count = self.bin_terms.shape[1]
        first, second = np.triu_indices(bin_term_count)
        pair_weights = matmul(weights, self.bin_terms[:, first] * self.bin_terms[:, second])
        blocks = jax.lax.map(DenseDesign(self.row_terms).compute_gram, pair_weights.T[..., None])
        pair_index = np.empty((bin_term_count, bin_term_count), np.int32)
        pair_index[first, second] = pair_index[second, first] = np.arange(len(first))
        return jnp.reshape(
            blocks[pair_index].swapaxes(1, 2), (bin_term_count * blocks.shape[1], -1)
        )
