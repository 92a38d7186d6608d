"""Tests on inputs too large for exhaustive search, with externally known optimal values."""

import numpy as np
import pytest

import jaxpolicy as jp
from benchmarks.tree_cases import STANDARD_CASES, compute_tolerance, compute_total_reward


@pytest.mark.parametrize("name", STANDARD_CASES)
@pytest.mark.slow
def test_value_matches_optimum_of_reference_solvers(name):
    case = STANDARD_CASES[name]
    x, rewards = case.load()
    tree = jp.fit_tree(x, rewards, case.depth)
    total_reward = compute_total_reward(rewards, tree.predict(x))
    assert total_reward == pytest.approx(case.optimum, abs=compute_tolerance(rewards))
    assert tree.value * len(x) == pytest.approx(total_reward, rel=1e-6)
    assert tree.certified


@pytest.mark.parametrize("levels", [12, 10**6])
def test_long_float32_sums_preserve_optimum(levels):
    x = np.random.default_rng(0).integers(levels, size=(400_000, 2)) / levels
    treat = np.where(x[:, 0] > 0.37, x[:, 1] > 0.61, x[:, 1] < 0.2)
    rewards = np.c_[np.zeros(len(x)), np.where(treat, 0.8, -0.2)]
    total_reward = compute_total_reward(rewards, jp.fit_tree(x, rewards).predict(x))
    assert total_reward == pytest.approx(0.8 * treat.sum(), abs=compute_tolerance(rewards))
