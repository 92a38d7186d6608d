"""Tests of the covariance from `average_effects`, and of `estimate_mean_outcome`."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp

RNG = np.random.default_rng(0)
FIRST_CLUSTERS, SECOND_CLUSTERS = RNG.integers(20, size=(2, 400))
SHOCKS = RNG.normal(size=(2, 20, 4))
REWARDS = RNG.normal(size=(400, 4)) + SHOCKS[0, FIRST_CLUSTERS] + SHOCKS[1, SECOND_CLUSTERS]


def test_covariance_of_independent_rows_is_the_sample_covariance():
    expected = np.cov((REWARDS[:, 1:] - REWARDS[:, :1]).T) / len(REWARDS)
    for estimate in jp.average_effects, jax.jit(jp.average_effects):
        np.testing.assert_allclose(estimate(REWARDS).covariance, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "clusters", [FIRST_CLUSTERS, np.c_[FIRST_CLUSTERS, SECOND_CLUSTERS]], ids=["one-way", "two-way"]
)
def test_covariance_gives_the_standard_error_of_a_contrast(clusters):
    options = {"clusters": clusters, "weights": 1 + np.arange(400) % 3}
    contrast, effects = np.array([1, 0, -1]), jp.average_effects(REWARDS, **options)
    expected = jp.policy_value(1, REWARDS, against=3, **options)
    assert float(contrast @ effects.value) == pytest.approx(float(expected.value), abs=1e-5)
    variance = float(contrast @ effects.covariance @ contrast)
    assert variance == pytest.approx(float(expected.std_error**2), rel=1e-4)


def test_mean_outcome_excludes_cost_and_keeps_float64_precision():
    x, noise = np.random.default_rng(1).normal(size=(2, 400))
    w, actions = np.arange(400) % 2, 1 * (x > 0)
    scores = jp.action_scores(jax.random.key(0), x[:, None], w, 1e9 + x * w + noise)
    levels = scores.levels[np.arange(400), actions]
    estimate = jp.estimate_mean_outcome(actions, scores.with_cost(5.0))
    margin = 1.96 * levels.std(ddof=1) / 20
    assert estimate.value == pytest.approx(levels.mean(), abs=1e-4)
    assert estimate.interval()[1] == pytest.approx(levels.mean() + margin, abs=1e-3)


def test_mean_outcome_rejects_a_matrix():
    with pytest.raises(TypeError, match="only differences"):
        jp.estimate_mean_outcome(1, REWARDS)
