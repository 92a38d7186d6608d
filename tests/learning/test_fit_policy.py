"""`fit_policy` gives the result of `learn_policy`, eagerly and under JAX's transformations."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxpolicy as jp

SEED, ROW_COUNT = 4, 600
KEY = jax.random.key(SEED)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROW_COUNT, 3)).astype(np.float32)
EFFECT, NOISE = np.sign(X[:, 0] - 0.2), RNG.normal(size=ROW_COUNT)
TREATED = 1.0 * (RNG.random(ROW_COUNT) < 1 / (1 + np.exp(-X[:, 1] / 2)))
DOSE = X[:, 1] / 2 + RNG.normal(size=ROW_COUNT)
REWARDS = np.c_[np.zeros(ROW_COUNT), EFFECT + 2 * NOISE]


def learn_report(w, y, weights=1.0, **options):
    frame = pd.DataFrame(X).assign(w=w, y=y, weight=weights)
    roles = {"outcome": "y", "treatment": "w", "covariates": [0, 1, 2], "weights": "weight"}
    return jp.learn_policy(frame, seed=SEED, cost=0.1, **roles, **options)


def assert_same_fit(fit, tree, expected, tolerance):
    """Compare the actions, and each gain to within `tolerance` standard errors."""
    assert np.mean(fit.tree.predict(X) == tree.predict(X)) >= 1 - tolerance / 10
    for name in "gain", "gain_over_best":
        estimate, other = getattr(fit, name), getattr(expected, name)
        assert abs(estimate.value - other.value) <= tolerance * other.std_error
        assert abs(estimate.std_error - other.std_error) <= tolerance * other.std_error


def test_eager_fit_equals_the_report_with_weights_and_unsupported_rows():
    w, weights = TREATED * (X[:, 2] < 0.5), np.where(X[:, 2] > 0, 3.0, 1.0)
    y = X[:, 1] + EFFECT * w + NOISE
    report = learn_report(w, y, weights, max_share=0.2)
    scores = jp.action_scores(KEY, X, w, y, weights=weights).with_cost(0.1)
    assert scores.left_out > 0.2
    fit = jp.fit_policy(KEY, X, scores, max_share=0.2)
    assert_same_fit(fit, report.policy.tree, report, tolerance=1e-4)
    assert np.average(fit.tree.predict(X), weights=weights) <= 0.2
    assert fit.mean_outcome.value == pytest.approx(float(report.mean_outcome.value), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("w", "compute_scores"),
    [
        (TREATED, jp.action_scores),
        (DOSE, functools.partial(jp.dose_scores, directions=["raise", "lower"])),
    ],
    ids=["actions", "dose"],
)
def test_jitted_scores_and_fit_equal_the_report(w, compute_scores):
    @jax.jit
    def fit_from_arrays(key, x, w, y):
        return jp.fit_policy(key, x, compute_scores(key, x, w, y).with_cost(0.1))

    y = X[:, 1] + EFFECT * w + NOISE
    report = learn_report(w, y)
    assert_same_fit(fit_from_arrays(KEY, X, w, y), report.policy.tree, report, tolerance=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"depth": [0, 1]},
        {"depth": 1, "max_share": 0.2, "min_leaf_size": 30},
        {"depth": 1, "shrink": False, "clusters": np.arange(ROW_COUNT) // 3},
    ],
    ids=["depths", "constraints", "raw clustered"],
)
def test_vmap_equals_eager_calls_and_isolates_a_failure(options):
    batch = np.stack([REWARDS, REWARDS[::-1], np.where(X[:, :2] > 2, np.nan, REWARDS)])
    fits = jax.jit(jax.vmap(lambda rewards: jp.fit_policy(KEY, X, rewards, **options)))(batch)
    for index in 0, 1:
        expected = jp.fit_policy(KEY, X, batch[index], **options)
        fit = jax.tree.map(lambda leaf, index=index: leaf[index], fits)
        assert_same_fit(fit, expected.tree, expected, tolerance=0.01)
    assert np.isnan(fits.gain.value[2])
    assert fits.gain.status[2] == fits.tree.status[2] == jp.Status.NOT_FINITE


@pytest.mark.slow
def test_gain_gradient_is_the_out_of_fold_treatment_rate():
    def compute_gain(bonus):
        return jp.fit_policy(KEY, X, REWARDS + bonus * np.arange(2), depth=1).gain.value

    actions = jp.fit_policy(KEY, X, REWARDS, depth=1).cross_validation.trees.actions
    assert jax.jit(jax.grad(compute_gain))(0.0) == pytest.approx(actions.mean(), abs=2e-3)


def test_gain_matches_reference_cross_validation():
    fit = jp.fit_policy(KEY, X, REWARDS, depth=1, shrink=False)
    rewards = []
    for folds in fit.cross_validation.folds:
        for fold in range(3):
            tree = jp.fit_tree(X, REWARDS, depth=1, weights=folds != fold)
            rewards.extend((REWARDS[:, 1] * tree.predict(X))[folds == fold])
    assert fit.gain.value == pytest.approx(np.mean(rewards), abs=1e-5)


def test_gain_is_unbiased_when_true_gain_is_zero():
    noise = np.random.default_rng(1).normal(size=(12, ROW_COUNT, 1)) * np.arange(2)
    gains = [float(jp.fit_policy(KEY, X, rewards, depth=1).gain.value) for rewards in noise]
    assert abs(np.mean(gains)) < 3 * np.std(gains) / np.sqrt(len(gains))


def test_report_accepts_a_budget_with_zero_cost():
    report = learn_report(TREATED, EFFECT * TREATED + NOISE, depth=1)
    assert report.refit(cost=0, budget=0.1).gain.value == report.refit(cost=0).gain.value


def test_mean_outcome_keeps_its_sign_under_minimize():
    y = 50 + X[:, 1] + EFFECT * TREATED + NOISE
    report = learn_report(TREATED, y, minimize=True, depth=1)
    expected = 50 + np.mean(X[:, 1] + np.minimum(EFFECT, 0))
    assert abs(report.mean_outcome.value - expected) < 2 * report.mean_outcome.std_error < 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[:10]}, "x has 10 rows"),
        ({"scores": REWARDS[:, :1]}, "at least two actions"),
        ({"depth": []}, "depth is empty"),
        ({"min_leaf_size": 0}, "min_leaf_size"),
        ({"min_leaf_size": 2.5}, "min_leaf_size"),
        ({"budget": 0.1}, "with_cost"),
        ({"max_share": 0.2, "budget": 1.0}, "not both"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jp.fit_policy(KEY, **{"x": X, "scores": REWARDS, "depth": 1} | arguments)
