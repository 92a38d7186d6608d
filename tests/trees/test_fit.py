"""Tests of the `fit_tree` interface: conventions, precision, transformations and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpolicy as jp
from tests.trees.brute_force import Problem, make_random_problem


def make_rewards(treat):
    return np.c_[np.zeros(len(treat)), np.where(treat, 1.0, -1.0)]


def test_threshold_is_maximum_left_value_and_redundant_splits_are_pruned():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3))
    rewards = make_rewards(x[:, 1] > 0.3) * rng.exponential(size=(400, 1))
    tied = jp.fit_tree(x, rewards, depth=3)  # many trees have zero regret, and rounding selects one
    assert not np.any((tied.action[1::2] >= 0) & (tied.action[1::2] == tied.action[2::2]))
    tree = jp.fit_tree(x, rewards, depth=3, leaf_penalty=1e-4)
    assert tree.feature.tolist() == [1] + [-1] * 14
    assert tree.threshold[0] == x[x[:, 1] <= 0.3, 1].max()
    assert tree.action[1:3].tolist() == [0, 1]
    assert tree.share[2] == pytest.approx(np.mean(x[:, 1] > 0.3))


def test_str_renders_nested_if_else():
    tree = jp.fit_tree([[1.0], [2.0], [3.0]], [[0, -1], [0, 2], [0, 1]], depth=1)
    assert str(tree) == "if x[0] <= 1:\n    action 0\nelse:\n    action 1"


@pytest.mark.parametrize("offset", [1.8e9, -1.8e9, 1e-300])
def test_split_separates_values_that_are_equal_in_float32(offset):
    x = offset * (1 + 1e-12 * np.random.default_rng(0).permutation(60))[:, None]
    treat = x[:, 0] > np.sort(x[:, 0])[22]
    tree = jp.fit_tree(x, make_rewards(treat))
    np.testing.assert_array_equal(tree.predict(x), treat)

    inside_jit = jax.jit(lambda features, rewards: jp.fit_tree(features, rewards).predict(features))
    np.testing.assert_array_equal(inside_jit(jp.rank_features(x), make_rewards(treat)), treat)


def test_rows_equal_to_threshold_go_left_after_float32_cast():
    x = np.array([[0.1], [0.7], [-0.0]])
    for left in ([0, 2], [2]):
        treat = ~np.isin(np.arange(3), left)
        tree = jp.fit_tree(x, make_rewards(treat), depth=1)
        np.testing.assert_array_equal(jax.jit(tree.predict)(x), treat)
        assert tree.predict([[0.0]]) == 0


def test_predictions_are_invariant_to_large_reward_offsets():
    problem = make_random_problem(0, 60, (0, 45))
    offsets = 1e9 * np.random.default_rng(0).uniform(1, 2, size=(60, 1))
    tree = jp.fit_tree(problem.x, problem.rewards + offsets)
    np.testing.assert_array_equal(
        tree.predict(problem.x), jp.fit_tree(problem.x, problem.rewards).predict(problem.x)
    )


def test_unseen_values_go_to_side_with_more_weight():
    x = np.array([[0.0], [1], [1], [3], [3]])
    tree = jp.fit_tree(x, make_rewards(x[:, 0] == 0), depth=1, categories={0: 4})
    assert tree.predict([[0], [1], [2], [7], [np.nan], [-1]]).tolist() == [1, 0, 0, 0, 0, 0]
    tree = jp.fit_tree(x, make_rewards(x[:, 0] < 2), depth=1)
    assert tree.predict([[np.nan], [np.inf], [-np.inf]]).tolist() == [1, 0, 1]


def test_missingness_split_routes_all_observed_values_to_one_side():
    x = np.array([[1.0], [2], [np.nan]])
    tree = jp.fit_tree(x, make_rewards(np.isnan(x[:, 0])), depth=1)
    assert tree.predict([[-9], [9], [np.nan]]).tolist() == [0, 0, 1]


def test_weights_are_scale_invariant_and_zero_excludes_row():
    problem = make_random_problem(0, 60, (0, 45), options=["weights"])
    is_active = problem.is_active
    rewards_with_nan = np.where(is_active[:, None], problem.rewards, np.nan)
    tree = jp.fit_tree(problem.x, rewards_with_nan, weights=1e20 * problem.weights)
    subset = jp.fit_tree(
        problem.x[is_active], problem.rewards[is_active], weights=problem.weights[is_active]
    )
    np.testing.assert_array_equal(tree.predict(problem.x), subset.predict(problem.x))


@pytest.mark.parametrize(
    ("cost", "matrix"),
    [
        (0.3, [0, 0.3, 0.3]),
        ([0, 0.1, 0.5], [0, 0.1, 0.5]),
        (np.arange(60) / 60, np.outer(np.arange(60) / 60, [0, 1, 1])),
    ],
)
def test_cost_is_broadcast_and_subtracted_from_rewards(cost, matrix):
    problem = make_random_problem(0, 60, (2, 5, 1, 3), action_count=3)
    net = Problem(problem.x, problem.rewards - matrix)
    tree = jp.fit_tree(problem.x, problem.rewards, cost=cost)
    assert net.evaluate_tree(tree) == pytest.approx(net.compute_optimum(2))


@pytest.mark.parametrize("depth", [2, 3])
def test_search_is_optimal_under_jit_and_vmap_with_all_options(depth):
    options = ["missing", "categories", "weights", "allowed", "min_leaf_size", "leaf_penalty"]
    problems = [make_random_problem(seed, 36, (9, 3), options=options) for seed in (1, 2, 4)]
    names = ["x", "rewards", "weights", "allowed", "min_leaf_size", "leaf_penalty"]
    batch = {name: np.array([getattr(p, name) for p in problems]) for name in names}
    fit_batch = jax.jit(
        jax.vmap(lambda arguments: jp.fit_tree(**arguments, depth=depth, categories={1: 3}))
    )
    trees = fit_batch(batch)
    for i, problem in enumerate(problems):
        tree = jax.tree.map(lambda leaf, i=i: leaf[i], trees)
        assert problem.evaluate_tree(tree) == pytest.approx(
            problem.compute_optimum(depth), abs=1e-6
        )


def test_failed_batch_member_does_not_affect_other_members():
    problem = make_random_problem(0, 60, (2, 5, 1, 3))
    rewards = np.stack([problem.rewards] * 3)
    rewards[1, 0, 0] = np.nan
    trees = jax.vmap(lambda r, size: jp.fit_tree(problem.x, r, 2, size))(
        rewards, np.array([1, 1, 99])
    )
    assert trees.status.tolist() == [jp.Status.OK, jp.Status.NOT_FINITE, jp.Status.INFEASIBLE]
    np.testing.assert_allclose(trees.value, [problem.compute_optimum(2), np.nan, np.nan], rtol=1e-5)
    assert (jax.vmap(lambda tree: tree.predict(problem.x))(trees)[1:] == -1).all()


def test_value_gradient_matches_envelope_theorem():
    problem = make_random_problem(0, 60, (2, 5, 1, 3))
    predicted = jp.fit_tree(problem.x, problem.rewards).predict(problem.x)
    gradient = jax.grad(lambda rewards: jp.fit_tree(problem.x, rewards).value)
    for function in gradient, jax.jit(gradient):
        np.testing.assert_allclose(function(jnp.array(problem.rewards)), np.eye(2)[predicted] / 60)


def test_similar_row_count_does_not_recompile(caplog):
    def fit_random_problem(seed, row_count):
        problem = make_random_problem(seed, row_count, (0, 45))
        jp.fit_tree(problem.x, problem.rewards, cost=seed / 10, leaf_penalty=seed / 100)

    fit_random_problem(0, 60)
    with jax.log_compiles():
        fit_random_problem(2, 57)
    assert not caplog.records


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": np.zeros(4)}, r"x must have shape \(rows, columns\)"),
        ({"x": np.zeros((3, 1))}, "unequal lengths"),
        ({"x": np.zeros((0, 1))}, "no rows"),
        ({"rewards": [[0, 1], [0, 1], [0, np.inf], [0, 1]]}, "rewards has missing.*position 2"),
        ({"depth": -1}, "depth must be"),
        ({"min_leaf_size": 0.1}, "min_leaf_size counts rows"),
        ({"min_leaf_size": 5}, "No tree.*fewer rows"),
        ({"min_arm_size": 1}, "needs arms"),
        ({"min_arm_size": 1, "arms": [0, 0, 0, 0]}, "No tree.*arm 1"),
        ({"weights": [1, 1, -1, 1]}, "weights must be"),
        ({"allowed": np.zeros((4, 2), bool)}, "no allowed action"),
        ({"categories": {0: 2}}, "Column 0 of x is categorical"),
        ({"cost": [1, 2, 3]}, "cost must be"),
        ({"max_share": 30}, "cannot exceed 1"),
        ({"budget": 1}, "needs spend"),
        ({"budget": 0.5, "spend": [1, 2]}, "No tree"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(overrides, message):
    with pytest.raises(ValueError, match=message):
        jp.fit_tree(**{"x": np.arange(4.0)[:, None], "rewards": np.eye(4)[:, :2]} | overrides)


def test_numpy_and_compiled_prediction_paths_agree():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=20_000), rng.integers(4, size=20_000)]
    x[rng.random(x.shape) < 0.1] = np.nan
    gain = np.where((x[:, 0] > 0.2) == np.isin(x[:, 1], [0, 3]), 1, -1)
    tree = jp.fit_tree(x[:200], np.c_[0 * gain, gain][:200], categories={1: 4})
    x[:50, 1] = rng.choice([-1, 0.5, 9, np.inf], 50)
    np.testing.assert_array_equal(tree.leaf(x[:500]), tree.leaf(x)[:500])
    assert len(np.unique(tree.leaf(x[:500]))) == 4
