"""The input matrix [w, x] of the series models, and its smooth basis."""

import numpy as np

from jaxpolicy.backend.arrays import Array, Numeric, xp
from jaxpolicy.backend.column_blocks import fit_columns
from jaxpolicy.backend.host import jit_unless_numpy
from jaxpolicy.backend.kernels import get_active_indices, to_column_major
from jaxpolicy.core.pytree import index_tree
from jaxpolicy.regression.smooths import OrthonormalBasis, fit_orthonormal_basis


def prepend_dose(x: Array, w: Numeric) -> Array:
    """Return `x`, of shape (columns,) or (rows, columns), with `w` inserted as column 0."""
    return to_column_major(xp.concatenate([xp.expand_dims(w, 0), x.T]).T)


@jit_unless_numpy()
def fit_input_basis(inputs: Array, weights: Array) -> OrthonormalBasis:
    """Fit the smooth basis of `inputs`, a result of `prepend_dose`.

    Every series model calls this function, and XLA merges identical calls in one executable.
    """
    is_dose = np.arange(inputs.shape[1]) == 0
    return fit_columns(fit_orthonormal_basis, inputs, weights, is_dose)


def fit_dose_basis(x: Array, w: Array, weights: Array) -> OrthonormalBasis:
    """Fit the smooth basis of the dose `w` alone.

    In JAX the covariates `x` are included, so that XLA reuses another model's identical call.
    """
    covariates = x[:, get_active_indices(xp.zeros_like(x[0], bool))]
    return index_tree(fit_input_basis(prepend_dose(covariates, w), weights), slice(1))
