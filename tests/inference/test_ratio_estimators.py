"""Weighted means and subpopulation means have the delta-method standard error of a ratio."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxpolicy as jp

ROW_COUNT = 1000
RNG = np.random.default_rng(0)
VALUES, WEIGHTS = RNG.normal(3, 1, ROW_COUNT), RNG.exponential(size=ROW_COUNT)


def assert_matches_ratio(estimate, numerator, denominator):
    ratio = numerator.sum() / denominator.sum()
    std_error = np.linalg.norm(numerator - ratio * denominator) / denominator.sum()
    assert float(estimate.value) == pytest.approx(ratio, rel=1e-5)
    assert float(estimate.std_error) == pytest.approx(std_error, rel=5e-3)


def test_sampling_weights_apply_to_a_reward_matrix():
    rewards, actions = np.c_[0 * VALUES, VALUES], np.arange(ROW_COUNT) % 2
    assert_matches_ratio(jp.average_effect(rewards, weights=WEIGHTS), WEIGHTS * VALUES, WEIGHTS)
    value = jp.policy_value(actions, rewards, weights=WEIGHTS)
    assert_matches_ratio(value, WEIGHTS * actions * VALUES, WEIGHTS)


def test_standard_error_accounts_for_the_estimated_population_fraction():
    w, is_supported = np.arange(ROW_COUNT) % 2, np.arange(ROW_COUNT) % 3 > 0
    effect = is_supported * VALUES
    nuisances = {"propensities": 0.5, "outcome_means": np.c_[0 * effect, effect]}
    scores = jp.action_scores(jax.random.key(0), VALUES[:, None], w, w * effect, **nuisances)
    scores = dataclasses.replace(scores, unsupported=np.outer(~is_supported, [False, True]))
    assert_matches_ratio(jp.average_effect(scores), effect, is_supported)
