"""Tests of the sweep kernel against exhaustive search."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp
from jaxpolicy.core.checks import Checks
from jaxpolicy.trees import constraints
from jaxpolicy.trees.search import depth_two
from jaxpolicy.trees.search.splits import enumerate_splits
from jaxpolicy.trees.search.sweep import sweep_ordering
from tests.trees.brute_force import make_random_problem
from tests.trees.test_exactness import OPTIONS, assert_optimal

jitted_sweep = jax.jit(sweep_ordering)


def compute_sweep_and_oracle_values(problem):
    """Yield the (sweep, exhaustive) optimal value for each root cut of each scanned ordering."""
    action_count, checks = problem.rewards.shape[1], Checks()
    banned = constraints.read_bans(problem.allowed, problem.is_active, action_count, checks)
    count_constraints = constraints.read_min_counts(
        problem.min_leaf_size, None, 0, problem.is_active, action_count, checks
    )
    objective, regret_unit = constraints.make_objective(
        problem.rewards.T,
        problem.normalized_weights,
        banned,
        count_constraints,
        problem.leaf_penalty,
        2,
        np.float32,
    )
    splits = enumerate_splits(jp.rank_features(problem.x), None, None)
    allowed = True if problem.allowed is None else problem.allowed
    max_value = problem.normalized_weights @ np.where(allowed, problem.rewards, -np.inf).max(axis=1)
    for ordering in np.arange(splits.scanned_ordering_count):
        regrets = np.asarray(jitted_sweep(splits, objective, ordering))
        ranks = splits.compute_ranks(np.asarray(ordering))[: len(problem.x)]
        for cut in range(splits.orderings.cut_count[ordering]):
            sides = (problem.is_active & side for side in (ranks <= cut, ranks > cut))
            yield (
                max_value - regret_unit * regrets[cut],
                sum(problem.compute_optimum(1, side) for side in sides),
            )


@pytest.mark.parametrize(("action_count", "options"), [(2, []), (4, ["missing", "leaf_penalty"])])
@pytest.mark.parametrize("row_count", [64, 170])
def test_sweep_is_exact_at_every_cut(row_count, action_count, options):
    problem = make_random_problem(row_count, row_count, (0, 50, 3), action_count, options)
    actual, expected = np.transpose([*compute_sweep_and_oracle_values(problem)])
    np.testing.assert_allclose(actual, expected, atol=1e-6 * problem.reward_range)


@pytest.mark.parametrize("options", [["min_leaf_size", "missing"], ["allowed", "weights"]])
def test_sweep_bounds_value_under_constraints(options):
    for seed in range(4):
        problem = make_random_problem(seed, 100, (0, 50, 3), 2, options)
        actual, expected = np.transpose([*compute_sweep_and_oracle_values(problem)])
        assert (actual >= expected - 1e-6).all()


@pytest.fixture
def force_sweep(monkeypatch):
    monkeypatch.setattr(depth_two, "_SWEEP_INTERVAL_THRESHOLD", 0)
    depth_two._run_bisection.clear_cache()
    depth_two._run_sweep.clear_cache()
    yield
    assert depth_two._run_sweep._cache_size() > 0
    depth_two._run_bisection.clear_cache()


@pytest.mark.usefixtures("force_sweep")
@pytest.mark.parametrize("options", [[], ["min_leaf_size"], OPTIONS])
def test_search_is_optimal_with_forced_sweep(options):
    for seed in range(8):
        assert_optimal(make_random_problem(seed, 120, (0, 50, 3), options=options), depth=2)
