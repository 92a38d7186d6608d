"""Simulation designs with different CATE functions, for measuring a learned policy's regret."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax


class Data(NamedTuple):
    x: np.ndarray
    w: np.ndarray
    y: np.ndarray
    effects: np.ndarray  # (row_count, action_count), relative to action 0


def compute_default_baseline(x):
    return x[:, 2] + 0.5 * np.abs(x[:, 3])


def sample_normal_outcome(rng, mean):
    return mean + rng.normal(size=len(mean))


def sample_binary_outcome(rng, mean):
    return 1.0 * (rng.random(len(mean)) < mean)


def sample_revenue(rng, mean):
    """Sample a zero-inflated log-normal outcome with expectation `mean`; about 90% are zero."""
    return (rng.random(len(mean)) < mean / 10) * 10 * rng.lognormal(-0.32, 0.8, len(mean))


@dataclasses.dataclass(frozen=True)
class Design:
    """A data-generating process with CATE `effect(z)` and baseline mean outcome `baseline(z)`."""

    effect: Callable
    baseline: Callable = compute_default_baseline
    sample_outcome: Callable = sample_normal_outcome
    selection: float = 0.5
    column_count: int = 6
    transform_covariates: Callable = lambda z: z
    cost: float = 0.0

    def __call__(self, rng, n):
        z = rng.normal(size=(n, self.column_count))
        effects = np.c_[np.zeros(n), self.effect(z)]
        logits = self.selection * z[:, 2:3] * np.linspace(0, 1, effects.shape[1])
        w = (rng.random((n, 1)) > softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)
        y = self.sample_outcome(rng, self.baseline(z) + effects[np.arange(n), w])
        return Data(self.transform_covariates(z), w, y, effects)


def _compute_risk_logit(x):
    return x[:, 0] + 0.7 * x[:, 2] - 1


TUNING_DESIGNS = {
    "constant": Design(lambda x: np.full(len(x), 0.1)),
    "linear": Design(lambda x: 0.25 * x[:, 0] + 0.15 * x[:, 1] + 0.05),
    "kinked": Design(lambda x: 0.5 * (np.maximum(x[:, 0], 0) + np.maximum(x[:, 1], 0) - 1)),
    "weak steps": Design(lambda x: 0.5 * (x[:, 0] > 0.3) - 0.3 * (x[:, 1] > -0.5)),
    "strong steps": Design(lambda x: np.where((x[:, 0] > -0.4) & (x[:, 1] < 0.7), 1.0, -1.0)),
    "band": Design(lambda x: 0.7 * (abs(x[:, 0] - 0.2) < 0.6) - 0.3),
    "small subgroup": Design(lambda x: 1.0 * (x[:, 0] > 0.8) * (x[:, 1] > 0) - 0.15),
    "XOR": Design(lambda x: 0.4 * np.sign((x[:, 0] - 0.2) * (x[:, 1] + 0.3))),
    "poor overlap": Design(lambda x: 0.4 * np.tanh(x[:, 0]) + 0.2 * x[:, 2], selection=1.6),
    "sparse revenue": Design(
        lambda x: 0.9 * np.tanh(x[:, 0]) + 0.2,
        lambda x: 1.2 + 0.4 * np.tanh(x[:, 2]),
        sample_revenue,
    ),
    "three arms": Design(lambda x: np.c_[0.3 * x[:, 0], 0.6 * (x[:, 1] > 0) - 0.3]),
}
# These designs were not used for tuning.
HELD_OUT_DESIGNS = {
    "constant odds ratio": Design(
        lambda x: expit(_compute_risk_logit(x) + 0.8) - expit(_compute_risk_logit(x)),
        lambda x: expit(_compute_risk_logit(x)),
        sample_binary_outcome,
        cost=0.13,
    ),
    "bowl": Design(lambda x: 0.25 * (x[:, 0] ** 2 + x[:, 4] ** 2) - 0.4),
    "many small slopes": Design(lambda x: 0.12 * x[:, :8].sum(axis=1), column_count=12),
    "flags and skewed columns": Design(
        lambda x: 0.5 * (x[:, 0] > 0.5) + 0.3 * (x[:, 1] > 0) * x[:, 5] - 0.2,
        transform_covariates=lambda z: np.c_[
            z[:, 0] > 0.5, z[:, 1] > 0, z[:, 2:4].round(), np.exp(z[:, 4:])
        ],
    ),
    "wave": Design(lambda x: 0.5 * np.sin(2 * x[:, 1]) + 0.1),
}
DESIGNS = TUNING_DESIGNS | HELD_OUT_DESIGNS
