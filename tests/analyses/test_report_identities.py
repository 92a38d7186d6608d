"""The analyses of a `Report` match direct computations from its scores, or the known truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxpolicy as jp

ROW_COUNT = 1000
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, ROW_COUNT))
W, IS_MEMBER = RNG.random((2, ROW_COUNT)) < 0.5
WEIGHTS = np.where(IS_MEMBER, 3, 1) * RNG.uniform(0.5, 1.5, ROW_COUNT)
FRAME = pd.DataFrame({"x": X, "member": IS_MEMBER, "w": W, "weight": WEIGHTS})


def learn_report(frame, **options):
    defaults = {"outcome": "y", "treatment": "w", "covariates": ["x", "member"], "depth": 0}
    return jp.learn_policy(frame, **defaults | options)


@pytest.fixture(scope="module")
def weighted_report():
    frame = FRAME.assign(y=W * (4 * IS_MEMBER - 2 + X / 3) + NOISE)
    return learn_report(frame, weights="weight", depth=1)


@pytest.fixture(scope="module")
def constant_effect_report():
    return learn_report(FRAME.assign(y=2 * W + NOISE), propensities=0.5, cost=0.5)


@pytest.fixture(scope="module")
def null_report():
    """Return a report on pure noise, with enough covariates for any in-sample fit to overfit."""
    names = [f"x{index}" for index in range(40)]
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(ROW_COUNT, 40)), columns=names)
    frame = frame.assign(w=W, y=NOISE)
    return learn_report(frame, covariates=names, propensities=0.5, depth=1, shrink=False)


def test_leaf_summaries_use_the_sampling_weights(weighted_report):
    rewards = np.asarray(weighted_report.scores.rewards[:, 1])
    for leaf, rows in zip(weighted_report.leaves, [~IS_MEMBER, IS_MEMBER], strict=True):
        assert leaf.share == pytest.approx(np.average(rows, weights=WEIGHTS))
        assert leaf.arms[True] == pytest.approx(np.average(W, weights=WEIGHTS * rows))
        expected = np.average(rewards, weights=WEIGHTS * rows)
        assert leaf.effects[True].value == pytest.approx(expected, rel=1e-4)


def test_projection_matches_weighted_least_squares_with_a_sandwich_variance(weighted_report):
    rewards = np.asarray(weighted_report.scores.rewards[:, 1], float)
    design = np.c_[np.ones(ROW_COUNT), X - np.average(X, weights=WEIGHTS)]
    estimator = np.linalg.solve(design.T * WEIGHTS @ design, design.T * WEIGHTS)
    coefficients = estimator @ rewards
    std_errors = np.linalg.norm(estimator * (rewards - design @ coefficients), axis=1)
    table = pd.DataFrame(weighted_report.projection("x").records())
    np.testing.assert_allclose(table.effect, coefficients, rtol=1e-4)
    np.testing.assert_allclose(table.high - table.effect, 1.96 * std_errors, rtol=5e-3)


def test_excluded_fraction_uses_the_sampling_weights():
    w = W & ~IS_MEMBER
    (exclusion,) = learn_report(FRAME.assign(w=w, y=w + NOISE), weights="weight").exclusions
    assert exclusion.share == pytest.approx(np.average(IS_MEMBER, weights=WEIGHTS), abs=0.01)


def test_group_intervals_are_t_intervals_of_the_cluster_means():
    clusters = np.arange(ROW_COUNT) // 20
    frame = FRAME.assign(cluster=clusters, group=clusters % 2, y=W * 2 * X[clusters] + NOISE)
    report = learn_report(frame, clusters="cluster", propensities=0.5)
    cluster_means = np.asarray(report.scores.rewards[:, 1], float).reshape(25, 2, 20).mean(axis=2)
    expected = stats.t.interval(0.95, 24, cluster_means.mean(axis=0), stats.sem(cluster_means))
    table = pd.DataFrame(report.effects_by("group").records())
    np.testing.assert_allclose([table.low, table.high], expected, atol=1e-4)


def test_lower_bound_without_splits_is_a_one_sided_interval(constant_effect_report):
    rewards = np.asarray(constant_effect_report.scores.rewards[:, 1]) - 0.5
    margin = rewards.mean() - constant_effect_report.bounds(draws=399).lower_bound
    assert margin == pytest.approx(1.645 * stats.sem(rewards), rel=0.2)


def test_untargeted_gain_spends_exactly_the_budget(constant_effect_report):
    gain = constant_effect_report.allocation_gains(budget=0.1).untargeted
    net_effect = constant_effect_report.effect.value - 0.5
    assert float(gain.value) == pytest.approx(0.1 / 0.5 * float(net_effect), rel=1e-3)


def test_tree_gain_on_noise_is_out_of_sample(null_report):
    assert null_report.gain_over_best.value < 2 * null_report.gain_over_best.std_error


def test_qini_coefficient_on_noise_is_out_of_sample(null_report):
    qini = null_report.qini_curve().qini
    assert qini.value < 2 * qini.std_error


def test_allocation_gain_on_noise_is_out_of_sample(null_report):
    gain = null_report.allocation_gains().by_effect
    assert gain.value < 2 * gain.std_error


def test_heterogeneity_is_detected_despite_a_large_average_effect():
    report = learn_report(FRAME.assign(y=W * (20 + IS_MEMBER) + NOISE), propensities=0.5)
    assert report.targeting_test(39).effects_differ == pytest.approx(1 / 40)


def test_benchmark_covariate_has_its_partial_r_squared():
    """Omitting x raises the residual variance of the outcome from 1 to 1.36."""
    report = learn_report(FRAME.assign(y=W + 0.6 * X + NOISE))
    assert report.sensitivity(like="x").outcome_share == pytest.approx(0.36, abs=0.08)


def test_band_and_shift_limits_keep_the_units_of_uncentered_columns():
    dose = np.random.default_rng(1).uniform(0, 10, ROW_COUNT)
    frame = FRAME.assign(w=1e6 + dose, y=1e6 + dose + NOISE)
    report = learn_report(frame, shifts=[3])
    np.testing.assert_array_equal(report.predict(frame), 3 * (dose + 3 <= dose.max()))
    curve, expected = report.dose_response([1e6 + 3, 1e6 + 7]), 1e6 + np.array([3, 7])
    assert np.all((curve.low < expected) & (expected < curve.high))
    assert np.all(curve.high - curve.low < 1)
