"""Pseudo-outcomes for missing and censored data approach those from the true nuisances."""

import numpy as np
import pandas as pd

import jaxpolicy as jp

ROW_COUNT = 6000
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.random((ROW_COUNT, 2)) < 0.5, columns=["x", "w"])


def compute_pseudo_outcomes(frame, **options):
    """Return the outcomes that `learn_policy` scores in place of the incomplete column "y"."""
    roles = {"outcome": "y", "treatment": "w", "covariates": ["x"]}
    scores = jp.learn_policy(frame, **roles, propensities=0.5, depth=0, **options).scores
    return np.asarray(scores.outcome, float) + np.sum(scores.origin)


def test_missing_outcomes_get_the_aipw_pseudo_outcome():
    rng = np.random.default_rng(1)
    mean, probability = 10 + 2 * FRAME.x + FRAME.w, np.where(FRAME.x, 0.3, 0.8)
    y, is_observed = mean + rng.normal(size=ROW_COUNT), rng.random(ROW_COUNT) < probability
    actual = compute_pseudo_outcomes(
        FRAME.assign(y=y.where(is_observed)), missing_outcomes="adjust"
    )
    expected = mean + is_observed * (y - mean) / probability
    assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.2


def test_censored_outcomes_get_the_doubly_robust_pseudo_outcome():
    """With exponential times, the augmentation integral up to the horizon of 1 is elementary."""
    rng = np.random.default_rng(1)
    event_rate, censoring_rate = np.where(FRAME.x, 1.5, 0.3), np.where(FRAME.x, 1.2, 0.4)
    event_time, censoring_time = rng.exponential(1 / np.array([event_rate, censoring_rate]))
    time, is_event = np.minimum(event_time, censoring_time), event_time <= censoring_time
    actual = compute_pseudo_outcomes(
        FRAME.assign(y=time, event=is_event), event="event", horizon=1, survival="chance"
    )
    total_rate = event_rate + censoring_rate
    growth = np.exp(total_rate * np.minimum(time, 1))
    integral = censoring_rate / total_rate * (growth - 1)
    expected = np.exp(-event_rate) * (~(is_event & (time <= 1)) * growth - integral)
    assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.04
