"""Tests of effect and policy value estimates against their textbook formulas."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxpolicy as jp
from jaxpolicy.inference.honest import honest_value
from tests.estimands.samples import KEY, make_linear_data


@pytest.fixture(scope="module")
def scores():
    return jp.dose_scores(KEY, *make_linear_data())


def test_average_effect_methods_match_their_formulas(scores):
    slope, riesz, y = scores.plug_in[:, 1], scores.riesz[:, 1], make_linear_data()[2]
    terms = {"regression": slope, "weighting": riesz * y, "doubly_robust": scores.rewards[:, 1]}
    for method, values in terms.items():
        estimate = jp.average_effect(scores.with_cost(0.5), method=method)
        expected = stats.norm.interval(0.9, values.mean() - 0.5, stats.sem(np.array(values)))
        np.testing.assert_allclose(estimate.interval(0.9), expected, atol=1e-5)


def test_policy_value_accepts_indices_and_probabilities(scores):
    is_treated = make_linear_data()[0][:, 0] > -1
    expected = np.mean(is_treated * scores.rewards[:, 1])
    for estimate_value in jp.policy_value, jax.jit(jp.policy_value):
        assert estimate_value(1 * is_treated, scores).value == pytest.approx(
            float(expected), rel=1e-5
        )
        probabilities = np.c_[1 - is_treated / 2, is_treated / 2]
        assert estimate_value(probabilities, scores).value == pytest.approx(
            float(expected) / 2, rel=1e-5
        )


@pytest.mark.parametrize("action", [-1, 2])
def test_out_of_range_action_gives_nan_and_bad_action_status(scores, action):
    estimate = jp.policy_value(np.r_[action, np.zeros(499, int)], scores)
    assert np.isnan(estimate.value)
    assert estimate.status == jp.Status.BAD_ACTION


def test_honest_value_of_memorizing_learner_is_zero(scores):
    gain = honest_value(lambda rows: 1 * (rows & (scores.rewards[:, 1] > 0)), scores).gain
    assert gain.value == 0
    treat_all_gain = honest_value(lambda rows: np.ones(500, int), scores).gain
    assert treat_all_gain.value == pytest.approx(
        float(scores.rewards[scores.folds > 0, 1].mean()), rel=1e-5
    )


def test_estimators_accept_reward_matrix_with_large_offset():
    rng = np.random.default_rng(0)
    matrix, actions = rng.normal(size=(500, 3)) + 1e9, rng.integers(3, size=500)
    gains = matrix[np.arange(500), actions] - matrix[:, 0]
    for estimate, values in [
        (jp.policy_value(actions, matrix), gains),
        (jp.average_effect(matrix, 2), matrix[:, 2] - matrix[:, 0]),
    ]:
        expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
        np.testing.assert_allclose(estimate.interval(), expected, atol=1e-5)

    options = {"clusters": np.arange(1000) % 500, "weights": np.full(1000, 3)}
    duplicated = jp.policy_value(np.tile(actions, 2), np.tile(matrix, (2, 1)), **options)
    assert float(duplicated.std_error) == pytest.approx(stats.sem(gains), rel=1e-5)

    memorized = jp.honest_value(lambda rows: rows * matrix.argmax(axis=1), matrix)
    assert memorized.gain.value == 0
    fixed = jp.honest_value(lambda rows: actions, matrix)
    assert fixed.is_judged.sum() == 400
    assert float(fixed.gain.value) == pytest.approx(gains[fixed.is_judged].mean(), abs=1e-6)


def test_reward_matrix_rejects_regression_method_and_missing_values():
    with pytest.raises(ValueError, match="needs Scores"):
        jp.average_effect(np.ones((9, 2)), method="regression")
    with pytest.raises(ValueError, match="scores has missing"):
        jp.policy_value(1, np.full((9, 2), np.nan))
