"""Tests of the best untargeted policy against the optimum of a linear program."""

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

from jaxpolicy.learning.limits import find_best_mixture, list_limits


@pytest.mark.parametrize("constraint", ["none", "max_share", "caps", "budget"])
def test_mixture_solves_the_linear_program(constraint):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rewards, cost = rng.normal(size=(2, 6, 5)) * (np.arange(5) > 0)
        weights, caps = rng.random(6), np.append(1, rng.random(4) / 2)
        max_share = {"max_share": caps[1], "caps": caps}.get(constraint)
        limits = list_limits(max_share, caps[1] / 4 if constraint == "budget" else None, cost)
        means = np.average(rewards, 0, weights)
        spends = np.reshape([np.average(limit.spend, 0, weights) for limit in limits], (-1, 5))
        maxima = np.array([limit.maximum for limit in limits])
        expected = linprog(-means, spends, maxima, np.ones((1, 5)), [1]).x
        np.testing.assert_allclose(find_best_mixture(rewards, weights, limits), expected, atol=1e-7)
    np.testing.assert_allclose(
        jax.jit(lambda rewards: find_best_mixture(rewards, weights, limits))(rewards),
        expected,
        atol=1e-5,
    )
