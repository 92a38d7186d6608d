"""Tests of the complexity bounds and multiplier bootstrap, against brute force and formulas."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxpolicy as jp

KEY = jax.random.key(0)


def make_scores(gains, **options):
    """Return two-action scores whose rewards for action 1 equal `gains`."""
    row_count = len(gains)
    w, means = np.arange(row_count) % 2, np.c_[np.zeros(row_count), gains]
    return jp.action_scores(
        KEY,
        np.zeros((row_count, 1)),
        w,
        w * gains,
        propensities=0.5,
        outcome_means=means,
        **options,
    )


def is_shattered(x, depth):
    signs = itertools.product([-1.0, 1.0], repeat=len(x))
    return all(
        jp.fit_tree(x, np.c_[np.zeros(len(x)), s], depth).value >= np.maximum(s, 0).mean() - 1e-6
        for s in signs
    )


@pytest.mark.parametrize(("depth", "features"), [(0, 1), (1, 1), (1, 3), (2, 1)])
def test_vc_bound_is_at_least_the_shattered_point_count(depth, features):
    rng, point_count = np.random.default_rng(0), jp.vc_bound(depth, features) + 1
    assert not any(is_shattered(rng.random((point_count, features)), depth) for _ in range(5))
    assert is_shattered(rng.random((2**depth, features)), depth)
    assert point_count > 2**depth


def test_vc_bound_accounts_for_binary_and_categorical_features():
    rng = np.random.default_rng(0)
    x = rng.random((500, 4))
    assert jp.vc_bound(2, jp.rank_features(x)) == jp.vc_bound(2, 4)
    assert jp.vc_bound(2, jp.rank_features(x > 0.5)) < jp.vc_bound(2, 4)
    labels = jp.rank_features(rng.integers(30, size=(500, 1)), {0: 30})
    assert jp.vc_bound(1, labels) == 30  # a split can take any subset


def test_hamming_entropy_and_regret_scale_match_their_formulas():
    assert jp.hamming_entropy(2, 0.25) == pytest.approx(2 * (np.log(8) + 1) + np.log(3) + 1)
    assert jp.hamming_entropy(25, 0.1) <= 5 * 25 * np.log(10)
    assert jp.regret_scale(4, 25, 10_000) == pytest.approx(0.1)


def test_rademacher_complexity_of_four_cells_matches_closed_form():
    rng = np.random.default_rng(0)
    x, gains = rng.integers(2, size=(2000, 2)), rng.normal(1, 2, 2000)
    cell_norms = [np.linalg.norm(gains[x @ [1, 2] == cell]) for cell in range(4)]
    result = jp.rademacher_complexity(KEY, x, make_scores(gains), draws=300)
    assert abs(result.value - sum(cell_norms) / 2000 / np.sqrt(2 * np.pi)) < 3 * result.std_error


@pytest.mark.parametrize("cluster_size", [1, 4])
def test_uniform_bound_at_depth_zero_matches_cluster_robust_interval(cluster_size):
    gains = np.random.default_rng(1).normal(3, 1, 400 // cluster_size)
    scores = make_scores(np.repeat(gains, cluster_size), clusters=np.arange(400) // cluster_size)
    scores = dataclasses.replace(scores, bias_parts={})
    result = jp.uniform_bound(KEY, np.zeros((400, 1)), scores, depth=0, draws=799)
    assert float(result.margin) == pytest.approx(1.645 * stats.sem(gains), rel=0.15)
    assert result.p_value > 0.9


def test_uniform_bound_rejects_only_heterogeneous_effects_and_runs_under_jit():
    rng = np.random.default_rng(2)
    x, noise = rng.normal(size=(400, 2)), rng.normal(size=400)

    def compute_bound(scores):
        return jp.uniform_bound(KEY, x, scores, depth=1, draws=39)

    heterogeneous, constant = make_scores(np.sign(x[:, 0]) + noise), make_scores(1 + noise)
    assert compute_bound(heterogeneous).p_value == pytest.approx(1 / 40)
    assert compute_bound(constant).p_value > 0.2
    assert 0.3 < compute_bound(heterogeneous).lower_bound < 0.5
    np.testing.assert_allclose(
        jax.jit(compute_bound)(heterogeneous).margin, compute_bound(heterogeneous).margin, rtol=1e-4
    )


def test_honest_value_fits_policy_and_best_action_on_earlier_folds_only():
    scores = make_scores(np.random.default_rng(3).normal(size=400))
    fold, gains, training_masks = np.asarray(scores.folds), np.asarray(scores.rewards[:, 1]), []
    honest = jp.honest_value(lambda rows: training_masks.append(rows) or np.ones(400, int), scores)
    assert [set(fold[rows]) for rows in training_masks] == [set(range(k)) for k in range(1, 5)]
    is_treated_by_best_action = np.array([k > 0 and gains[fold < k].sum() > 0 for k in fold])
    assert float(honest.gain.value) == pytest.approx(gains[fold > 0].mean(), rel=1e-4)
    expected = (gains * ~is_treated_by_best_action)[fold > 0].mean()
    assert float(honest.gain_over_best.value) == pytest.approx(expected, abs=1e-6)
