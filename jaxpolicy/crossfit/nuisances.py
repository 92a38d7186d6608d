"""Containers of the fitted nuisance models, for `apply_scores` and for direct prediction."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.host import promote_to_float, to_host, with_numpy_promotion
from jaxpolicy.core.checks import Checks, as_numbers
from jaxpolicy.core.pytree import Partitioned, pytree
from jaxpolicy.core.status import Status, mask_failures
from jaxpolicy.crossfit.estimand import Estimand
from jaxpolicy.crossfit.sample import Sample


@pytree
class Nuisances:
    """An estimand's fitted nuisance models, stacked by fit. Fit k was trained without fold k."""

    estimand: Partitioned[Estimand]
    models: Any
    offsets: Array  # subtracted from x, w and y before fitting and prediction
    status: Array


@pytree
class NuisanceModels:
    """The fitted nuisance models of a `Scores`, as JAX functions in the data's original units.

    Each method takes one row, with `x` of shape (covariates,) and a scalar `w`, and runs under
    `jit`, `vmap` and `grad`. It also takes many rows on a leading axis. The result is the mean over
    the folds' models, unless `get_fold` has selected one. It is NumPy float64 unless traced,
    which preserves the precision of an outcome with a large offset.

    Examples:
        >>> key = jax.random.key(0)
        >>> data = jp.designs.gaussian_dose(key, 600)
        >>> models = jp.dose_scores(key, data.x, data.w, data.y).models
        >>> jax.grad(models.predict_outcome, argnums=1)(data.x[0], 1.0).shape
        ()
    """

    nuisances: Nuisances
    fold_index: Array | None = None

    def predict_outcome(self, x: Any, w: Any) -> Array:
        """Return m(x, w) = E[y | x, w], where `w` is a dose or an action's index."""
        origin = promote_to_float(to_host(self.nuisances.offsets))[:, -1].sum()
        return origin + self._predict(self._estimand.predict_outcome, x, w)

    def predict_log_density(self, x: Any, w: Any) -> Array:
        """Return log f(w | x), the log density of the dose excluding its point masses."""
        return self._predict(self._estimand.predict_log_density, x, w)

    def predict_propensity(self, x: Any) -> Array:
        """Return the probability of each action, or of each value of a binary instrument."""
        return self._predict(self._estimand.predict_propensity, x, 0)

    def get_fold(self, index: Any) -> "NuisanceModels":
        """Return the models that were fit without the rows where `scores.folds == index`.

        With repeated cross-fitting, fold k of repeat r has index `r * fold_count + k`.
        """
        index = as_numbers("index", index)
        if index.ndim or index.dtype.kind not in "iu":
            raise TypeError(f"index must be one integer, not {index!r}.")
        return dataclasses.replace(self, fold_index=index)

    @property
    def _estimand(self) -> Estimand:
        return self.nuisances.estimand.tree

    @with_numpy_promotion
    def _predict(self, predict_by_fit: Callable[[Any, Sample], Array], x: Any, w: Any) -> Array:
        nuisances, checks = to_host(self.nuisances), Checks()
        checks.record_status(nuisances.status)
        x, w = (promote_to_float(as_numbers(*argument)) for argument in [("x", x), ("w", w)])
        by_fit = to_host(predict_by_fit(nuisances.models, _center_rows(x, w, nuisances.offsets)))
        if self.fold_index is None:
            prediction = by_fit.mean(axis=0)
        else:
            index = to_host(self.fold_index)
            message = f"The fold index must be from 0 to {len(by_fit) - 1}."
            checks.require((index >= 0) & (index < len(by_fit)), Status.BAD_OPTION, message)
            prediction = xp.take(by_fit, index, axis=0)
        prediction = promote_to_float(mask_failures(checks.finalize_status(), prediction))
        return prediction if x.ndim == 2 else prediction[0]


def _center_rows(x: Array, w: Array, offsets: Array) -> Sample:
    """Return `x` and `w`, for one row or many, as a `Sample` with `offsets` subtracted."""
    if offsets.ndim > 2:
        raise ValueError("These models belong to a batch of scores. Map over it with jax.vmap.")
    covariate_count = offsets.shape[1] - 2
    if x.ndim not in (1, 2) or x.shape[-1] != covariate_count or w.shape not in [(), x.shape[:-1]]:
        raise ValueError(
            f"x and w must have shapes ({covariate_count},) and (), or (rows, {covariate_count}) "
            f"and (rows,), but have shapes {x.shape} and {w.shape}."
        )
    x = xp.atleast_2d(x - offsets[0, :-2] - offsets[1, :-2]).astype(offsets.dtype)
    w = xp.broadcast_to(w - offsets[0, -2] - offsets[1, -2], len(x)).astype(offsets.dtype)
    ones = np.ones(len(x), offsets.dtype)
    return Sample(x, w, 0 * ones, ones, None, {}, offsets, len(x), True)
