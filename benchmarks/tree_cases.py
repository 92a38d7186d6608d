"""Tree search inputs, generated with NumPy so that every solver receives identical data."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import norm


class Case(NamedTuple):
    """A search problem: a tree `depth` and a `generator` from an RNG to `(x, rewards)`."""

    depth: int
    generator: Callable
    optimum: float | None = None  # the summed reward at seed 0, from independent solvers

    def load(self, seed=0):
        return self.generator(np.random.default_rng(seed))


def to_reward_matrix(gain):
    """Return a two-action reward matrix whose columns are zero and `gain`."""
    return np.column_stack([np.zeros_like(gain), gain])


def make_dose_data(rng, row_count, column_count=6):
    """Return covariates and oracle scores of the Gaussian pricing design, at a cost of 0.2."""
    x, dose_noise = rng.normal(size=(row_count, column_count)), rng.normal(size=row_count)
    mean_dose, threshold = (1 / (1 + 3 * np.exp(-x[:, 0] - x[:, j])) for j in (2, 1))
    margin = 3 * mean_dose + dose_noise - 5 * threshold + 0.5
    residual = (rng.random(row_count) < norm.cdf(margin)) - norm.cdf(margin)
    return x, to_reward_matrix(norm.pdf(margin) + dose_noise * residual - 0.2)


def make_noise_data(rng, row_count, column_count=6):
    return rng.normal(size=(row_count, column_count)), rng.normal(size=(row_count, 2))


def make_multi_action_data(rng, row_count, column_count, action_count):
    """Return data in which each action's mean reward is linear in one column of `x` or of `-x`."""
    x = rng.normal(size=(row_count, column_count))
    return x, np.hstack([x, -x])[:, :action_count] / 2 + 2 * rng.normal(
        size=(row_count, action_count)
    )


def make_discrete_data(rng, row_count, level_counts):
    """Return data with `level_counts[j]` distinct values in column j, where 0 means continuous."""
    columns = [
        rng.integers(k, size=row_count) if k else rng.normal(size=row_count) for k in level_counts
    ]
    x = np.column_stack(columns).astype(float)
    first, second, *_, last = ((x - x.mean(axis=0)) / x.std(axis=0)).T
    return x, to_reward_matrix(0.3 * first + 0.3 * second * last + 2 * rng.normal(size=row_count))


def make_strong_split_data(rng, row_count, column_count=6):
    """Return data on which nearly all root splits tie, so that bounds prune almost nothing."""
    x = rng.normal(size=(row_count, column_count))
    return x, to_reward_matrix(np.sign(x[:, 0]) + rng.normal(size=row_count))


def make_zero_one_data(rng, generator, *shape):
    """Return the data of `generator`, with reward 1 for each row's best action and 0 otherwise."""
    x, rewards = generator(rng, *shape)
    return x, np.eye(rewards.shape[1])[rewards.argmax(axis=1)]


def make_case(depth, generator, *shape, optimum=None):
    return Case(depth, functools.partial(_call_generator, generator, shape), optimum)


def _call_generator(generator, shape, rng):
    return generator(rng, *shape)


STANDARD_CASES = {
    "d2-dose-1800": make_case(2, make_dose_data, 1800, optimum=85.171787770),
    "d2-dose-16200": make_case(2, make_dose_data, 16_200, optimum=627.224816365),
    "d2-noise-5000": make_case(2, make_noise_data, 5000, optimum=227.402134148),
    "d2-3actions-5000x10": make_case(
        2, make_multi_action_data, 5000, 10, 3, optimum=2017.816230748
    ),
    "d2-10actions-2000x6": make_case(
        2, make_multi_action_data, 2000, 6, 10, optimum=1164.832070890
    ),
    "d2-20levels-100000x20": make_case(
        2, make_discrete_data, 100_000, [20] * 20, optimum=14269.160865144
    ),
    "d2-mixed-20000x23": make_case(
        2, make_discrete_data, 20_000, [0, 0, 60] + [2] * 20, optimum=2918.493250743
    ),
    "d3-dose-500": make_case(3, make_dose_data, 500, optimum=28.634778421),
    "d3-dose-1800": make_case(3, make_dose_data, 1800, optimum=101.015603209),
    "d3-binary-10000x30": make_case(
        3, make_discrete_data, 10_000, [2] * 30, optimum=1860.472063711
    ),
    "d3-10levels-10000x10": make_case(
        3, make_discrete_data, 10_000, [10] * 10, optimum=1666.166602706
    ),
    "d3-mixed-2000x12": make_case(
        3, make_discrete_data, 2000, [0, 40] + [2] * 10, optimum=505.770157620
    ),
    "d4-binary-500x30": make_case(4, make_discrete_data, 500, [2] * 30, optimum=206.509424838),
}

# These shapes were not used for tuning.
HELD_OUT_CASES = {
    "d2-dose-7000x15": make_case(2, make_dose_data, 7000, 15),
    "d2-noise-900x40": make_case(2, make_noise_data, 900, 40),
    "d2-strong-split-12000x5": make_case(2, make_strong_split_data, 12_000, 5),
    "d2-5actions-9000x4": make_case(2, make_multi_action_data, 9000, 4, 5),
    "d2-7levels-40000x35": make_case(2, make_discrete_data, 40_000, [7] * 35),
    "d2-100levels-30000x8": make_case(2, make_discrete_data, 30_000, [100] * 8),
    "d3-3actions-700x4": make_case(3, make_multi_action_data, 700, 4, 3),
    "d3-binary-3000x50": make_case(3, make_discrete_data, 3000, [2] * 50),
    "d3-mixed-1200x9": make_case(3, make_discrete_data, 1200, [0, 0, 5, 5, 12] + [2] * 4),
    "d4-3levels-2000x10": make_case(4, make_discrete_data, 2000, [3] * 10),
}

ZERO_ONE_CASES = {
    "d2-dose-1800": make_case(2, make_zero_one_data, make_dose_data, 1800),
    "d2-dose-5400": make_case(2, make_zero_one_data, make_dose_data, 5400),
    "d2-dose-16200": make_case(2, make_zero_one_data, make_dose_data, 16_200),
    "d2-dose-100000x10": make_case(2, make_zero_one_data, make_dose_data, 100_000, 10),
    "d2-noise-5000": make_case(2, make_zero_one_data, make_noise_data, 5000),
    "d3-dose-1800": make_case(3, make_zero_one_data, make_dose_data, 1800),
    "d3-dose-5400": make_case(3, make_zero_one_data, make_dose_data, 5400),
    "d3-3actions-2000x4": make_case(3, make_zero_one_data, make_multi_action_data, 2000, 4, 3),
}

LARGE_CASES = {
    "d2-dose-1000000x10": make_case(2, make_dose_data, 1_000_000, 10),
    "d2-noise-10000": make_case(2, make_noise_data, 10_000),
    "d2-noise-100000": make_case(2, make_noise_data, 100_000),
    "d2-noise-1000000": make_case(2, make_noise_data, 1_000_000),
}


def compute_total_reward(rewards, actions):
    """Return the sum of `rewards[i, actions[i]]` over the rows i."""
    return rewards[np.arange(len(rewards)), np.asarray(actions)].sum()


def compute_tolerance(rewards):
    """Return the absolute tolerance on a total of `rewards` for a float32 search to be exact."""
    return 1e-6 * np.ptp(rewards, axis=1).sum()
