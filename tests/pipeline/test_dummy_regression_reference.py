"""Absorbing the levels of a category matches weighted least squares on dummy variables.

The propensity is known and the outcome model predicts zero, so the scores before absorption have a
closed form: the Riesz representer is 4 w - 2, and the residual is the outcome.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor

import jaxpolicy as jp

ROW_COUNT = 1500


def solve_least_squares(design, target, weights):
    root = np.sqrt(weights)
    return np.linalg.lstsq(root[:, None] * design, root * target)[0]


def absorb_levels(riesz, residual, dummies, weights):
    """Return `riesz` and `residual` after projecting out `dummies` and restoring their scales."""
    riesz_fit, between = (
        dummies @ solve_least_squares(dummies, part, weights) for part in (riesz, residual)
    )
    demeaned, within, level_count = riesz - riesz_fit, residual - between, dummies.shape[1]
    # The fit removes `level_count` degrees of freedom of noise, which the standard error needs.
    removed_noise = weights @ within**2 * level_count / (ROW_COUNT - level_count)
    return (
        demeaned * (weights @ riesz**2) / (weights @ demeaned**2),
        within + np.sqrt(removed_noise / (weights @ between**2)) * between,
    )


@pytest.mark.parametrize("categories", [["store"], ["store", "item"]], ids=["one-way", "two-way"])
def test_scores_match_least_squares_on_dummies(categories):
    rng = np.random.default_rng(0)
    w, weights = rng.random(ROW_COUNT) < 0.5, rng.uniform(0.3, 2, ROW_COUNT)
    frame = pd.DataFrame({"w": w, "weight": weights, "y": 0.7 * w + rng.normal(size=ROW_COUNT)})
    for name in categories:
        codes = rng.permutation(ROW_COUNT) % 150
        frame[name] = [f"{name} {code}" for code in codes]
        frame["y"] += 2 * rng.normal(size=150)[codes]
    report = jp.learn_policy(
        frame.assign(x=rng.normal(size=ROW_COUNT)),
        outcome="y",
        treatment="w",
        covariates=["x", *categories],
        policy_features=["x"],
        weights="weight",
        propensities=0.5,
        outcome_model=DummyRegressor(strategy="constant", constant=0),
        depth=0,
    )

    riesz, residual = 4.0 * w - 2, frame.y.to_numpy()
    for count in range(1, len(categories) + 1):
        dummies = pd.get_dummies(frame[categories[:count]]).to_numpy(float)
        riesz, residual = absorb_levels(riesz, residual, dummies, weights)
    np.testing.assert_allclose(report.scores.riesz[:, 1], riesz, atol=1e-3)
    np.testing.assert_allclose(report.scores.residual, residual, atol=1e-3)
    np.testing.assert_allclose(report.scores.rewards[:, 1], riesz * residual, atol=5e-3)
    if len(categories) == 1:  # by the Frisch-Waugh-Lovell theorem
        slope = solve_least_squares(np.c_[w, dummies], frame.y.to_numpy(), weights)[0]
        assert float(report.effect.value) == pytest.approx(slope, abs=1e-4)
