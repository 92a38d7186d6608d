"""Conversion of `Scores` or a reward matrix to the form that the estimators take."""

import dataclasses
from typing import Any

import numpy as np

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.host import get_working_dtype, promote_to_float, to_host
from jaxpolicy.core.checks import Checks, as_clusters, as_rows
from jaxpolicy.crossfit.scores import Scores


def read_scores(scores: Any, weights: Any = None, clusters: Any = None) -> Scores:
    """Return `scores` as validated `Scores` on the host, without nuisance models or support.

    `weights` multiply those that `scores` carry. `clusters` applies only to a reward matrix. The
    result's cluster codes start at zero.
    """
    checks = Checks()
    if not isinstance(scores, Scores):
        scores = _convert_reward_matrix(scores, weights, checks)
    elif clusters is not None:
        raise ValueError(
            "clusters applies only to a matrix, since Scores carry their own clusters. Pass "
            "clusters to the function that computes the scores."
        )
    scores = to_host(dataclasses.replace(scores, nuisances=None, support=None))
    checks.record_status(scores.status)
    changes: dict[str, Any] = {}
    if weights is not None:
        weights = checks.validate_weights(weights, len(scores))
        for name in "weights", "sampling_weights":
            product = checks.validate_weights(getattr(scores, name) * weights, len(scores))
            changes[name] = product.astype(scores.rewards.dtype)
    if (labels := scores.clusters if clusters is None else clusters) is not None:
        changes["clusters"] = as_clusters(labels, len(scores))
    return dataclasses.replace(scores, status=checks.status, **changes)


def mask_rows(scores: Scores, mask: Array) -> Scores:
    """Return `scores` with zero weight where `mask` is false, so that no shape changes."""
    return dataclasses.replace(scores, weights=to_host(scores.weights) * to_host(mask))


def _convert_reward_matrix(matrix: Any, weights: Any, checks: Checks) -> Scores:
    """Return `Scores` whose rewards are the columns of `matrix` minus its first column."""
    matrix = as_rows("scores", matrix, ndim=2)
    if 0 in matrix.shape:
        raise ValueError(
            f"scores needs rows, and a column for each action, but has shape {matrix.shape}."
        )
    is_active, dtype = checks.validate_weights(weights, len(matrix)) > 0, get_working_dtype(matrix)
    levels = checks.require_finite("scores", promote_to_float(matrix), is_active[:, None])
    fields: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Scores))
    fields |= {"rewards": (levels - levels[:, :1]).astype(dtype), "status": checks.status}
    fields |= dict.fromkeys(["weights", "sampling_weights"], np.ones(len(matrix), dtype))
    fields |= {"bias_parts": {}}
    fields |= {"unsupported": np.zeros(matrix.shape, bool), "left_out": np.zeros((), dtype)}
    fields |= {"cost": np.zeros(matrix.shape, dtype), "prognosis": np.zeros(len(matrix), dtype)}
    return Scores(**fields)
