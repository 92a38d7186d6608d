"""Tests of deep trees, early stopping, and the limits on search size and run time."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp
from jaxpolicy.trees.search import monitor
from tests.trees.brute_force import make_random_problem


@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("options", [[], ["min_leaf_size"]])
@pytest.mark.slow
def test_work_limit_returns_valid_gap(depth, options):
    problem = make_random_problem(0, 300, (0, 0), options=options)
    optimum = problem.evaluate_tree(
        jp.fit_tree(problem.x, problem.rewards, depth, **problem.options)
    )
    gaps = []
    for limit in [0, 1e5, 1e6, 1e7, 1e12]:
        tree = jp.fit_tree(problem.x, problem.rewards, depth, work_limit=limit, **problem.options)
        assert problem.evaluate_tree(tree) - 1e-6 <= optimum <= tree.value + tree.gap + 1e-6
        assert tree.certified == (tree.gap == 0)
        gaps.append(tree.gap)
    assert gaps[0] > 0
    assert gaps[-1] == 0


def test_root_cuts_returns_near_optimal_tree_with_valid_gap():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 3))
    rewards = np.c_[np.zeros(4000), x[:, 0] + x[:, 1] + rng.normal(size=4000)]
    optimum, approximate = (jp.fit_tree(x, rewards, root_cuts=root_cuts) for root_cuts in (None, 4))
    assert (
        0.98 * optimum.value
        < approximate.value
        <= optimum.value
        <= approximate.value + approximate.gap
    )
    assert not approximate.certified
    assert jp.fit_tree(x, rewards, root_cuts=4000).certified


def test_time_limit_returns_valid_gap():
    problem = make_random_problem(0, 300, (0, 0))
    optimum = problem.evaluate_tree(jp.fit_tree(problem.x, problem.rewards, 3))
    tree = jp.fit_tree(problem.x, problem.rewards, 3, time_limit=0)
    assert not tree.certified
    assert problem.evaluate_tree(tree) <= optimum <= tree.value + tree.gap
    assert jp.fit_tree(problem.x, problem.rewards, 3, time_limit=600).certified


def test_progress_bar_is_shown_unless_disabled(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(monitor, "_PROGRESS_DELAY_SECONDS", 0)
    problem = make_random_problem(0, 300, (0, 0))
    jp.fit_tree(problem.x, problem.rewards, progress=False)
    assert capsys.readouterr().err == ""
    jp.fit_tree(problem.x, problem.rewards)
    assert "Searching depth-2 trees" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["min_leaf_size", "missing", "leaf_penalty"]])
@pytest.mark.slow
def test_depth_five_is_no_worse_than_depth_four_and_has_valid_gap(options):
    problem = make_random_problem(2, 200, (2, 3, 3, 2), options=options)
    tree = jp.fit_tree(problem.x, problem.rewards, 5, **problem.options)
    shallower = jp.fit_tree(problem.x, problem.rewards, 4, **problem.options)
    assert not tree.certified
    assert problem.evaluate_tree(tree) >= problem.evaluate_tree(shallower) - 1e-6
    assert problem.compute_optimum(5) <= problem.evaluate_tree(tree) + tree.gap + 1e-6


def test_lookahead_recovers_depth_five_rule_under_jit():
    x = np.random.default_rng(0).integers(2, size=(500, 6)).astype(float)
    treat = x[:, :5].sum(axis=1) == 5
    rewards = np.c_[np.zeros(500), np.where(treat, 40.0, -1.0)]
    tree = jax.jit(lambda rewards: jp.fit_tree(x, rewards, depth=6))(rewards)
    np.testing.assert_array_equal(tree.predict(x), treat)


def test_long_search_raises_error_with_time_estimate_and_remedies():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"roughly \d.* (days|years).*time_limit.*depth=\d"):
        jp.fit_tree(rng.normal(size=(20_000, 20)), rng.normal(size=(20_000, 2)), depth=4)


def test_excessive_depth_or_action_count_raises_error():
    with pytest.raises(ValueError, match="limit is depth=8"):
        jp.fit_tree(np.zeros((3, 1)), np.zeros((3, 2)), depth=30)
    with pytest.raises(ValueError, match="limit is 100"):
        jp.fit_tree(np.zeros((3, 1)), np.zeros((3, 101)))


def test_time_limit_raises_error_under_jit():
    with pytest.raises(ValueError, match="work_limit"):
        jax.jit(lambda r: jp.fit_tree(np.eye(3), r, time_limit=1))(np.eye(3))
