"""Tests of `Report.refit`, and of the validation of options before any model is fit."""

import dataclasses
import pickle

import numpy as np
import pytest

import jaxpolicy as jp
from jaxpolicy.crossfit.folds import Folds
from jaxpolicy.report import text
from tests.report.coupon_frames import learn_report, make_coupon_frame
from tests.report.shop_frames import ROLES, make_shop_frame

FRAME = make_coupon_frame()


@pytest.fixture(scope="module")
def report():
    return learn_report(FRAME, depth=1, cost=0.2, max_share=0.9)


def forbid_fitting(monkeypatch):
    monkeypatch.setattr(Folds, "_run_fits", lambda *_: pytest.fail("A model was fit."))


@pytest.mark.parametrize(
    "changes",
    [
        {"depth": 2, "min_leaf_size": 50},
        {"cost": {"coupon": "age"}},
        {"cost": None, "policy_features": ["age"]},
        {"budget": 0.05},
    ],
)
def test_refit_equals_learn_policy_with_same_options(report, changes, monkeypatch):
    options = {"depth": 1, "cost": 0.2, "max_share": None if "budget" in changes else 0.9}
    expected, before = learn_report(FRAME, **options | changes), str(report)
    forbid_fitting(monkeypatch)
    actual = report.refit(**changes)
    assert str(actual) == str(expected) != before == str(report)
    assert (
        actual.evaluate(make_coupon_frame(1)).value == expected.evaluate(make_coupon_frame(1)).value
    )


def test_refit_preserves_unspecified_options():
    cost, features = {"coupon": 0.2}, ["age", "member"]
    report = learn_report(FRAME, depth=1, cost=cost, policy_features=features, max_share=0.3)
    cost["coupon"], features[1] = 5, "age"
    assert str(report.refit(budget=None)) == str(report)


def test_refit_rejects_options_that_change_scores(report):
    with pytest.raises(TypeError, match="To change seed, call learn_policy"):
        report.refit(seed=1)


def test_results_pickle_without_row_data(report):
    stored = pickle.dumps(report.results)
    assert len(stored) < 8 * len(FRAME)  # smaller than one float64 column
    assert list(text.build_sections(pickle.loads(stored))) == list(report._build_sections())
    assert dataclasses.asdict(report.results)["gain"]["value"] == report.gain.value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_share": 1.5}, "cannot exceed 1"),
        ({"max_share": "half"}, "max_share must hold"),
        ({"max_share": 0.5, "budget": 1, "cost": 1}, "not both"),
        ({"budget": -1, "cost": 1}, "budget must be.*not negative"),
        ({"min_leaf_size": 5000}, "fewer rows than a leaf needs"),
        ({"time_limit": -1}, "time_limit must be"),
        ({"depth": 4, "policy_features": [*"abcdefghijklmnopqrst"]}, "would take roughly"),
        ({"riesz_model": "forest"}, "riesz_model must be a Model"),
    ],
)
def test_invalid_option_raises_before_any_fit(options, message, monkeypatch):
    forbid_fitting(monkeypatch)
    noise = np.random.default_rng(0).normal(size=(20, 4000))
    frame = make_shop_frame(row_count=4000).assign(
        **dict(zip("abcdefghijklmnopqrst", noise, strict=True))
    )
    with pytest.raises((ValueError, TypeError), match=message):
        jp.learn_policy(frame, **ROLES | options)


def test_negative_cost_offsets_positive_cost_in_budget():
    frame, cost = make_shop_frame(), {"raise": 0.2, "lower": -0.2}
    report = jp.learn_policy(frame, **ROLES | {"cost": cost, "budget": 0})
    actions = report.predict(frame)
    assert 0 < (actions == "raise").sum() <= (actions == "lower").sum()
