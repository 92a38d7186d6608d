"""Simulation designs with a binary treatment, under confounding that simple models misspecify."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr


class Data(NamedTuple):
    x: np.ndarray
    w: np.ndarray
    y: np.ndarray
    clusters: np.ndarray | None
    effect: np.ndarray


def compute_smooth_confounder(x):
    return 0.7 * x[:, 0] + 0.6 * np.sin(x[:, 1]) + 0.3 * x[:, 0] * x[:, 2]


def compute_step_confounder(x):
    return 1.5 * (x[:, 0] > 0.5) + 2.0 * (x[:, 1] > -0.3) * (x[:, 2] > 0) * (x[:, 3] < 0.8) - 1


def compute_dense_confounder(x):
    return x @ (0.6 / np.arange(1, x.shape[1] + 1) ** 0.8)


@dataclasses.dataclass(frozen=True)
class Design:
    """A data-generating process in which `confounder(x)` affects both treatment and outcome."""

    column_count: int = 8
    confounder: Callable = compute_smooth_confounder
    selection: float = 1.0  # the confounder's coefficient in the propensity logit
    cluster_size: int = 1

    def __call__(self, rng, n):
        cluster = np.arange(n) // self.cluster_size
        shocks = rng.normal(size=(n, self.column_count + 2))[cluster] * (self.cluster_size > 1)
        x = (rng.normal(size=(n, self.column_count)) + shocks[:, 2:]) / np.sqrt(1 + shocks.any())
        # Treatment and outcome are both correlated within clusters.
        treatment_noise = rng.logistic(size=n)[cluster]
        w = 1.0 * (treatment_noise < self.selection * self.confounder(x))
        effect = 0.2 + 0.8 * np.tanh(x[:, 0]) - (x[:, 4] > 0.5) + 0.3 * shocks[:, 0]
        y = (
            1.5 * self.confounder(x)
            + x[:, 5]
            + w * effect
            + rng.normal(size=n)
            + 0.5 * shocks[:, 1]
        )
        return Data(x, w, y, cluster if self.cluster_size > 1 else None, effect)


AVERAGE_EFFECT = 0.2 - ndtr(-0.5)
DESIGNS = {
    "smooth": Design(),
    "stepped": Design(confounder=compute_step_confounder),
    "high-dimensional": Design(50, compute_dense_confounder),
    "poor overlap": Design(selection=2.5),
    "clustered": Design(cluster_size=20),
}
