"""Tests of `learn_policy` with discrete actions, instruments and scikit-learn models."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxpolicy as jp
from benchmarks.real_data import STUDIES

ROLES = {"outcome": "spend", "treatment": "offer", "covariates": ["age", "member"]}


def make_offer_frame(labels=(False, True), seed=0, row_count=1000):
    """Return a frame whose optimal offer is the last label for members, else the first."""
    rng = np.random.default_rng(seed)
    age, member = rng.integers(18, 80, row_count), rng.random(row_count) < 0.5
    invited = rng.random(row_count) < 0.5
    offer_index = np.where(
        rng.random(row_count) < 0.6,
        invited * (len(labels) - 1),
        rng.integers(len(labels), size=row_count),
    )
    spend = age / 20 + offer_index * (3.0 * member - 1) + rng.normal(size=row_count) / 2
    columns = {"age": age, "member": member, "invited": invited, "spend": spend}
    return pd.DataFrame(columns | {"offer": [labels[i] for i in offer_index]})


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ((False, True), {}),
        ((3, 8), {}),
        (("placebo", "drug"), {}),
        (("0", "500", "1000"), {}),
        ((0.0, 2.5, 10.0), {"kind": "actions"}),
        (("mail", "call", "visit"), {"baseline": "mail"}),
    ],
)
def test_actions_preserve_treatment_labels(labels, options):
    frame, new_frame = make_offer_frame(labels), make_offer_frame(labels, seed=1)
    report = jp.learn_policy(frame, **ROLES, depth=1, cost=0.1, **options)
    predicted = report.predict(new_frame).tolist()
    assert predicted == [labels[-1] if member else labels[0] for member in new_frame.member]
    assert type(predicted[0]) is type(labels[0])
    assert f"baseline offer = {labels[0]!r}" in str(report)
    steps = np.arange(1, len(labels))
    assert np.all(abs(report.effect.value - steps / 2) < 3 * report.effect.std_error)
    for gain in report.gain, report.evaluate(new_frame):
        assert abs(gain.value - (steps[-1] - 0.05)) < 3 * gain.std_error < 0.3


def test_cost_mapping_gives_same_report_for_each_frame_type():
    frame = make_offer_frame(("0", "500", "1000"))
    options = ROLES | {"cost": {"1000": 99}, "depth": 1}
    report = jp.learn_policy(frame, **options)
    assert set(report.predict(frame)) == {"0", "500"}
    for other in pl.from_pandas(frame), frame.astype({"offer": "category"}):
        assert str(jp.learn_policy(other, **options)) == str(report)
    with pytest.raises(ValueError, match="'2000', which is not among"):
        report.evaluate(frame.assign(offer="2000"))


def test_ordered_categorical_sets_baseline():
    frame = make_offer_frame(("low", "high")).astype(
        {"offer": pd.CategoricalDtype(["low", "high"], True)}
    )
    assert jp.learn_policy(frame, **ROLES, depth=0).policy.actions == ("low", "high")


def test_pipeline_receives_uncentered_columns_and_weights():
    frame = make_offer_frame().eval("age = age + 1e4").eval("spend = spend + 1e5")
    model = make_pipeline(FunctionTransformer(np.log1p), LinearRegression())
    report = jp.learn_policy(frame, **ROLES, outcome_model=model, weights="age", depth=0)
    assert float(report.effect.value) == pytest.approx(0.5, abs=0.15)
    assert report.scores.residual.std() < 0.6


def test_known_propensities_accept_scalar_column_or_mapping():
    frame = make_offer_frame().assign(propensity=0.48)
    for given in 0.48, "propensity", {True: "propensity"}, {False: 0.52}, {False: 0.52, True: 0.48}:
        report = jp.learn_policy(frame, **ROLES, propensities=given, depth=1)
        np.testing.assert_allclose(
            report.scores.riesz[:, 1], np.where(frame.offer, 1 / 0.48, -1 / 0.52), 1e-6
        )
    assert report.evaluate(frame).status == 0


def test_scikit_learn_estimators_are_cross_fit_on_report_folds():
    frame = make_offer_frame()
    models = {"outcome_model": LinearRegression(), "propensity_model": LogisticRegression()}
    report = jp.learn_policy(frame, **ROLES, depth=1, **models)
    x, held_out = frame[["age", "member"]].to_numpy(float), np.asarray(report.scores.folds == 2)
    control, treated = (
        LinearRegression().fit(x[rows], frame.spend[rows]).predict(x[held_out])
        for rows in (~held_out & ~frame.offer, ~held_out & frame.offer)
    )
    np.testing.assert_allclose(report.scores.plug_in[held_out, 1], treated - control, atol=1e-4)
    propensity = (
        LogisticRegression().fit(x[~held_out], frame.offer[~held_out]).predict_proba(x)[:, 1]
    )
    riesz = np.where(frame.offer, 1 / propensity, -1 / (1 - propensity))
    np.testing.assert_allclose(report.scores.riesz[held_out, 1], riesz[held_out], rtol=1e-3)
    assert float(report.evaluate(make_offer_frame(seed=1)).value) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "options", [{}, {"propensities": 0.5}, {"propensity_model": LogisticRegression()}]
)
def test_instrument_accepts_string_labels(options):
    frame = make_offer_frame().assign(invited=lambda frame: np.where(frame.invited, "yes", "no"))
    report = jp.learn_policy(frame, **ROLES, instrument="invited", depth=1, **options)
    np.testing.assert_array_equal(report.predict(frame), frame.member)
    assert float(report.scores.support.strength.compliance) == pytest.approx(0.6, abs=0.08)
    assert float(report.evaluate(frame).value) == pytest.approx(1, abs=0.2)
    for part in "invited as the instrument", "Instrument strength", "invited = 'yes'":
        assert part in str(report)


@pytest.mark.parametrize("name", list(STUDIES)[1:])
def test_real_data_effect_matches_grf(name):
    study = STUDIES[name]
    effect = jp.learn_policy(study.load(), **study.arguments, depth=0).effect
    assert abs(effect.value - study.value) < 1.5 * study.std_error
    assert effect.std_error < 1.25 * study.std_error


FRAME = make_offer_frame(("a", "b"))
IS_IN_FIRST_THREE = np.arange(1000) < 3
DOSE = {"offer": FRAME.spend**2}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"offer": FRAME.offer.mask(IS_IN_FIRST_THREE, "c")}, {}, "Too few rows have offer = 'c'"),
        ({"offer": FRAME.offer.mask(IS_IN_FIRST_THREE, "A ")}, {}, "case or spaces"),
        ({"offer": FRAME.offer.mask(IS_IN_FIRST_THREE)}, {}, "treatment 'offer' has missing"),
        ({"offer": "a"}, {}, "'offer' is constant"),
        ({"offer": FRAME.age > 50}, {}, "no overlap.*offer = "),
        ({}, {"propensities": 0.1}, "propensities of offer = 'a' average 0.9, but 0.467"),
        ({}, {"baseline": "z"}, "baseline is 'z'"),
        ({}, {"shifts": [1]}, "no directions, shifts"),
        ({}, {"kind": "dose"}, "holds text"),
        ({}, {"instrument": "member"}, "instrument 'member' is among the covariates"),
        ({}, {"instrument": "offer"}, "both the treatment and the instrument"),
        ({}, {"riesz_model": jp.RieszRegression()}, "riesz_model does not apply"),
        ({}, {"outcome_model": LogisticRegression()}, "is a classifier"),
        ({}, {"outcome_model": KNeighborsRegressor(), "weights": "age"}, "no sample_weight"),
        (DOSE, {"outcome_model": LinearRegression()}, "differentiable in w"),
        (DOSE, {"propensities": 0.5}, "propensities are for"),
        (DOSE, {"kind": "actions"}, "limit is 100 actions"),
    ],
)
def test_invalid_action_arguments_raise(columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jp.learn_policy(FRAME.assign(**columns), **ROLES | options)


@pytest.mark.parametrize("labels", [("No E-Mail", "Mens E-Mail"), ("holdout", "campaign"), (2, 1)])
def test_limit_or_cost_raises_if_baseline_is_ambiguous(labels):
    frame = make_offer_frame(labels)
    report = jp.learn_policy(frame, **ROLES, depth=0)
    for options in {"cost": 1}, {"max_share": 0.15}, {"cost": {labels[1]: 1}, "budget": 0.1}:
        with pytest.raises(ValueError, match="Pass baseline="):
            report.refit(**options)
    capped = jp.learn_policy(frame, **ROLES, max_share=0.15, baseline=labels[0])
    assert 0.05 < np.mean(capped.predict(frame) == labels[1]) <= 0.15
