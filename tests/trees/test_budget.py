"""Tests of `max_share` and `budget` against the exhaustive Pareto frontier."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp
from tests.trees.brute_force import make_random_problem


def assert_within_budget(problem, depth, spend, limit, /, **budget):
    """Assert that the tree's spend and gap are valid, and return its relative suboptimality."""
    frontier = problem.compute_pareto_frontier(depth, spend)
    feasible_values = frontier[frontier[:, 0] <= limit + 1e-12, 1]
    if not len(feasible_values):
        with pytest.raises(ValueError, match=r"No tree|no tree"):
            jp.fit_tree(problem.x, problem.rewards, depth, **problem.options, **budget)
        return 0
    tree = jp.fit_tree(problem.x, problem.rewards, depth, **problem.options, **budget)
    mean_spend = (
        problem.normalized_weights
        @ spend[np.arange(len(spend)), np.asarray(tree.predict(problem.x))]
    )
    assert mean_spend <= limit + 1e-12
    suboptimality = feasible_values.max() - problem.evaluate_tree(tree)
    assert -1e-9 <= suboptimality <= tree.gap + 2e-6 * problem.reward_range
    return suboptimality / problem.reward_range


@pytest.mark.parametrize("options", [[], ["weights", "missing", "min_leaf_size", "leaf_penalty"]])
def test_max_share_is_satisfied_and_near_optimal(options):
    suboptimalities = []
    for seed, max_share in enumerate([0, 0.1, 0.2, 0.25, 0.3, 0.5, 1]):
        problem = make_random_problem(seed, 48, (0, 3), options=options)
        spend = np.tile([0.0, 1.0], (48, 1))
        suboptimalities.append(
            assert_within_budget(problem, 2, spend, max_share, max_share=max_share)
        )
    assert np.mean(suboptimalities) < 0.01


@pytest.mark.parametrize("options", [[], ["allowed", "min_arm_size", "categories"]])
def test_budget_is_satisfied_with_spend_per_row_and_action(options):
    for seed in range(8):
        problem = make_random_problem(seed, 48, (6, 2, 3), 3, options)
        spend = np.random.default_rng(seed).exponential(size=(48, 3)) * [0.1, 1, 2]
        limit = 0.1 * seed
        assert_within_budget(problem, 2, spend, limit, budget=limit, spend=spend)


def test_budget_is_satisfied_with_negative_spend():
    for seed in range(6):
        spend = np.tile([0, 0.3, -0.1], (48, 1))
        limit = 0.01 * seed + 1e-4
        assert_within_budget(
            make_random_problem(seed, 48, (6, 2, 3), 3), 2, spend, limit, budget=limit, spend=spend
        )


@pytest.mark.parametrize("depth", [0, 1])
def test_budget_search_is_optimal_up_to_depth_one(depth):
    for seed in range(6):
        problem = make_random_problem(seed, 48, (0, 3))
        spend = np.tile([0.0, 1.0], (48, 1))
        assert assert_within_budget(problem, depth, spend, 0.25, max_share=0.25) < 1e-6


def test_constant_effect_exhausts_budget():
    """No Lagrange multiplier separates these rows, so the relaxation treats all or none."""
    x = np.random.default_rng(0).normal(size=(50, 2))
    tree = jp.fit_tree(x, np.tile([0.0, 1.0], (50, 1)), max_share=0.3)
    assert tree.predict(x).sum() == 15
    assert tree.certified


def test_spend_defaults_to_cost():
    x = np.arange(10.0)[:, None]
    tree = jp.fit_tree(x, np.c_[np.zeros(10), 3 + x], depth=1, cost=2.0, budget=0.6)
    np.testing.assert_array_equal(tree.predict(x), x[:, 0] >= 7)
    assert tree.value == pytest.approx((8 + 9 + 10) / 10)


def test_vmap_over_max_share_matches_eager_calls():
    problem = make_random_problem(0, 48, (6, 2, 3))
    max_shares = np.array([0.1, 0.25, 0.5])

    def compute_value(max_share):
        return jp.fit_tree(problem.x, problem.rewards, max_share=max_share).value

    np.testing.assert_allclose(
        jax.jit(jax.vmap(compute_value))(max_shares), [*map(compute_value, max_shares)], atol=1e-6
    )


@pytest.mark.parametrize("seed", range(3))
def test_per_action_caps_are_satisfied_and_near_greedy_value(seed):
    x = np.random.default_rng(seed).random((200, 2))
    rewards, caps = np.c_[np.zeros(200), x], [1, 0.2, 0.3]
    tree = jp.fit_tree(x, rewards, max_share=caps)
    assert (np.bincount(tree.predict(x), minlength=3) <= 200 * np.array(caps)).all()
    gets_action_one = x[:, 0] >= np.sort(x[:, 0])[-40]
    greedy_value = (x[gets_action_one, 0].sum() + np.sort(x[~gets_action_one, 1])[-60:].sum()) / 200
    assert 0.97 * greedy_value <= tree.value <= greedy_value + tree.gap + 0.01
