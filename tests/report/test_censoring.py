"""Tests of right-censored time-to-event outcomes."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks.censoring import DESIGNS, compute_true_effects, learn_report, make_censored_frame
from jaxpolicy.regression.survival import Hazard, SurvivalTimes, compute_uncensored_outcome

MONTHLY_FRAME = make_censored_frame("months", np.random.default_rng(0), 2000)


def compute_kaplan_meier(time, event, horizon):
    """Return the restricted mean survival time and the survival probability at `horizon`."""
    survival, mean, previous_time = 1.0, 0.0, 0.0
    for t in np.unique(time[event & (time <= horizon)]):
        mean, previous_time = mean + survival * (t - previous_time), t
        survival *= 1 - np.sum(event & (time == t)) / np.sum(time >= t)
    return mean + survival * (horizon - previous_time), survival


@pytest.mark.parametrize("name", DESIGNS)
def test_pseudo_outcome_mean_matches_kaplan_meier_without_covariates(name):
    frame, horizon = make_censored_frame(name, np.random.default_rng(1), 500), DESIGNS[name][0]
    time, event, ones = frame.y.to_numpy(float), frame.event.to_numpy(), np.ones(500)
    times = SurvivalTimes.from_observations(time, event, ones, horizon)
    hazards = [Hazard.from_risk(times, ones, of_censoring) for of_censoring in (False, True)]
    actual = [
        compute_uncensored_outcome(times, *hazards, horizon, is_probability).mean()
        for is_probability in (False, True)
    ]
    np.testing.assert_allclose(
        actual, compute_kaplan_meier(time, event, horizon), rtol=0.01, atol=1e-3
    )


@pytest.mark.parametrize("misspecified_index", [0, 1])
def test_pseudo_outcome_is_doubly_robust(misspecified_index):
    rng = np.random.default_rng(0)
    risk, ones = rng.choice([0.3, 3], 100_000), np.ones(100_000)
    time, censoring_time = rng.exponential(1 / risk), rng.exponential(2 / risk)
    times = SurvivalTimes.from_observations(
        np.minimum(time, censoring_time), time <= censoring_time, ones, 1.0
    )
    hazards = [
        Hazard.from_risk(times, ones if k == misspecified_index else risk, bool(k)) for k in (0, 1)
    ]
    expected = np.minimum(time, 1).mean()
    assert compute_uncensored_outcome(times, *hazards, 1.0, False).mean() == pytest.approx(
        expected, abs=0.003
    )
    assert compute_kaplan_meier(times.time[:5000], times.is_event[:5000], 1)[0] > expected + 0.02


@pytest.mark.parametrize("name", ["log-normal", "months"])
def test_censored_effect_matches_true_effect(name):
    effect = learn_report(
        name, make_censored_frame(name, np.random.default_rng(2), 8000), depth=0
    ).effect
    assert abs(effect.value - compute_true_effects(name, 2000)[1].mean()) < 3.5 * effect.total_error


def test_durations_are_converted_to_days():
    numeric_report = learn_report("months", MONTHLY_FRAME, depth=1)
    frame = pl.from_pandas(MONTHLY_FRAME.assign(y=pd.to_timedelta(MONTHLY_FRAME.y, unit="D")))
    report = learn_report("months", frame, depth=1, horizon=datetime.timedelta(days=24))
    assert float(report.gain.value) == pytest.approx(float(numeric_report.gain.value), rel=1e-4)
    assert "y up to 24 days" in str(report)
    new_frame = make_censored_frame("months", np.random.default_rng(5), 2000)
    assert (
        abs(numeric_report.evaluate(new_frame).value - numeric_report.gain.value)
        < 4 * numeric_report.gain.std_error
    )


def test_survival_probability_supports_dose_and_instrument():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=8000), "z": rng.random(8000) < 0.5})
    is_complier = rng.random(8000) < 0.5
    frame["dose"], frame["took"] = frame.a + rng.normal(size=8000), frame.z & is_complier

    def estimate_effect(rate, **options):
        time = rng.exponential(1 / rate)
        censoring_time = rng.exponential(3 * np.exp(-0.4 * frame.a))
        data = frame.assign(y=np.minimum(time, censoring_time), event=time <= censoring_time)
        options |= {"covariates": ["a"], "horizon": 1, "survival": "chance", "depth": 0}
        return learn_report("months", data, **options).effect

    rate = np.exp(0.3 * frame.dose - 0.3 * frame.a)
    by_dose = estimate_effect(rate, treatment="dose")
    assert abs(by_dose.value + np.mean(0.3 * rate * np.exp(-rate))) < 3.5 * by_dose.total_error
    by_offer = estimate_effect(
        1 - 0.6 * frame.took + 0.5 * ~is_complier, treatment="took", instrument="z"
    )
    assert abs(by_offer.value - np.exp(-0.4) + np.exp(-1)) < 3.5 * by_offer.total_error


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {
                "y": MONTHLY_FRAME.y.clip(upper=20),
                "event": MONTHLY_FRAME.event & (MONTHLY_FRAME.y <= 20),
            },
            {},
            "horizon is 20",
        ),
        ({"y": MONTHLY_FRAME.y - 2}, {}, "negative times"),
        ({"event": MONTHLY_FRAME.event + 1}, {}, "must be yes or no"),
        (
            {"event": MONTHLY_FRAME.event & (MONTHLY_FRAME.w == 0)},
            {},
            "No row of the arm w = 1 has an event",
        ),
        ({}, {"horizon": None}, "needs both event="),
        ({}, {"horizon": datetime.timedelta(days=9)}, "both as numbers"),
        ({}, {"covariates": ["a", "event"]}, "The event 'event' is among"),
    ],
)
def test_invalid_censoring_arguments_raise(changes, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        learn_report("months", MONTHLY_FRAME.assign(**changes), **options)
