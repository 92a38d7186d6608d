"""Tests of every kernel, bound and option against exhaustive search."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp
from tests.trees.brute_force import Problem, make_random_problem

OPTIONS = [
    "missing",
    "categories",
    "weights",
    "allowed",
    "min_leaf_size",
    "min_arm_size",
    "leaf_penalty",
]
SCANNED, TABULATED, MIXED = (0, 45), (2, 5, 1, 3), (0, 2, 4)


def assert_optimal(problem, depth, tolerance=1e-6):
    """Assert that `fit_tree` certifies the optimum of `problem`, or raises if it is infeasible."""
    optimum = problem.compute_optimum(depth)
    if optimum == -np.inf:
        with pytest.raises(ValueError, match="No tree"):
            jp.fit_tree(problem.x, problem.rewards, depth, **problem.options)
        return
    tree = jp.fit_tree(problem.x, problem.rewards, depth, **problem.options)
    assert abs(problem.evaluate_tree(tree) - optimum) <= tolerance * problem.reward_range + 1e-15
    assert tree.certified
    assert tree.gap == 0


@pytest.mark.parametrize("levels", [SCANNED, TABULATED, MIXED])
@pytest.mark.parametrize("action_count", [1, 2, 3, 5])
def test_search_is_optimal_up_to_depth_two(levels, action_count):
    for seed in range(6):
        for depth in range(3):
            assert_optimal(make_random_problem(seed, 60, levels, action_count), depth)


@pytest.mark.parametrize("levels", [TABULATED, MIXED])
@pytest.mark.parametrize("options", [*[[option] for option in OPTIONS], OPTIONS], ids="+".join)
def test_search_is_optimal_with_each_option_at_depth_two(levels, options):
    for seed in range(10):
        assert_optimal(make_random_problem(seed, 60, levels, options=options), depth=2)


@pytest.mark.parametrize(
    ("depth", "levels", "options"),
    [
        (3, (0, 3), []),
        (3, (0, 3), ["min_leaf_size"]),
        (3, (0, 2), ["allowed", "leaf_penalty", "weights"]),
        (3, (0, 2), ["missing", "min_arm_size"]),
        (3, (4, 2, 3), OPTIONS),
        (4, (3, 2, 2, 3), []),
        (4, (3, 2, 3), ["min_leaf_size", "allowed"]),
    ],
)
def test_search_is_optimal_at_depths_three_and_four(depth, levels, options):
    for seed in range(4):
        assert_optimal(make_random_problem(seed, 48, levels, options=options), depth)


def test_search_is_optimal_with_all_options_and_three_actions():
    for seed in range(8):
        assert_optimal(make_random_problem(seed, 120, MIXED, 3, OPTIONS), depth=2)


@pytest.mark.parametrize("options", [[], ["min_leaf_size"]])
def test_pruning_preserves_optimum_with_many_cuts(options):
    for seed in range(4):
        assert_optimal(make_random_problem(seed, 200, (0, 0, 70), options=options), depth=2)


@pytest.mark.parametrize("levels", [TABULATED, MIXED])
def test_search_is_optimal_to_float64_tolerance(levels):
    with jax.enable_x64():
        for seed in range(4):
            problem = make_random_problem(seed, 60, levels, 3, ["weights"])
            problem = Problem(problem.x, np.round(problem.rewards) + 1e-9 * problem.rewards)
            assert_optimal(problem, depth=2, tolerance=1e-12)


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_search_is_optimal_with_one_or_two_rows(shape):
    rng = np.random.default_rng(0)
    for depth in (0, 2, 3):
        assert_optimal(Problem(rng.normal(size=shape), rng.normal(size=(shape[0], 3))), depth)


def test_search_is_optimal_with_constant_and_all_missing_columns():
    x = np.c_[np.ones(20), np.full(20, np.nan)]
    assert_optimal(Problem(x, np.random.default_rng(0).normal(size=(20, 2))), depth=2)


def test_high_cardinality_categories_are_exact_for_unconstrained_stump():
    for seed in range(3):
        assert_optimal(make_random_problem(seed, 90, (10,), 3, ["categories", "missing"]), depth=1)


def test_high_cardinality_categories_are_uncertified_at_depth_two():
    problem = make_random_problem(0, 60, (2, 9), options=["categories"])
    tree = jp.fit_tree(problem.x, problem.rewards, 2, **problem.options)
    assert not tree.certified
    assert problem.compute_optimum(1) <= problem.evaluate_tree(tree) + 1e-9
    assert problem.compute_optimum(2) <= tree.value + tree.gap
