"""Tests of scikit-learn estimators as nuisance models."""

import numpy as np
import pytest
import sklearn
from sklearn.compose import make_column_transformer
from sklearn.ensemble import AdaBoostRegressor, HistGradientBoostingRegressor, StackingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.report.coupon_frames import learn_report, make_coupon_frame

RNG = np.random.default_rng(0)
FRAME = make_coupon_frame().assign(
    weight=RNG.uniform(0.1, 1, 1000), region=RNG.choice([*"abc"], 1000)
)
KNOWN_PROPENSITY_OPTIONS = {"propensities": 0.5, "depth": 0}


def make_scaled_regression():
    return make_pipeline(StandardScaler(), LinearRegression())


def compute_plug_in(model, **options):
    return np.asarray(
        learn_report(
            FRAME, outcome_model=model, **KNOWN_PROPENSITY_OPTIONS, **options
        ).scores.plug_in
    )


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), make_scaled_regression()),
        GridSearchCV(
            make_scaled_regression(), {"linearregression": [Ridge(1e-6)]}, scoring="r2", cv=2
        ),
        GridSearchCV(Ridge(), {"alpha": [1e-6, 1e-5]}, cv=2),
    ],
)
def test_sample_weights_are_routed_to_nested_predictor(model, is_routed):
    expected = compute_plug_in(LinearRegression(), weights="weight")
    with sklearn.config_context(enable_metadata_routing=is_routed):
        np.testing.assert_allclose(compute_plug_in(model, weights="weight"), expected, atol=1e-4)
    assert not np.allclose(compute_plug_in(model), expected, atol=1e-2)


@pytest.mark.parametrize(
    "model",
    [
        StackingRegressor([("linear", make_scaled_regression())], cv=2),
        make_pipeline(AdaBoostRegressor(n_estimators=3)),
        GridSearchCV(
            HistGradientBoostingRegressor(max_iter=9), {}, scoring=["r2"], refit="r2", cv=2
        ),
    ],
)
def test_ensembles_accept_sample_weights(model):
    assert np.corrcoef(compute_plug_in(model, weights="weight")[:, 1], FRAME.member)[0, 1] > 0.8


def test_column_transformer_receives_original_columns():
    encoder = make_column_transformer((OneHotEncoder(), ["region"]), ("passthrough", ["member"]))
    columns = {"covariates": ["member", "region"]}
    actual = compute_plug_in(make_pipeline(encoder, LinearRegression()), **columns)
    np.testing.assert_allclose(actual, compute_plug_in(LinearRegression(), **columns), atol=1e-4)


def test_estimator_is_fit_once_per_arm_and_fold(monkeypatch):
    calls, fit = [], Ridge.fit
    monkeypatch.setattr(Ridge, "fit", lambda *inputs: calls.append([*inputs[1]]) or fit(*inputs))
    frame = FRAME.assign(offer=RNG.choice([*"abcde"], 1000))
    learn_report(frame, outcome_model=Ridge(), propensities=dict.fromkeys("abcde", 0.2), depth=0)
    assert calls == [["age", "member"]] * 25


def test_instrument_classifier_is_not_fit_to_dose():
    invited, noise = FRAME.offer == "coupon", np.random.default_rng(1).normal(size=(2, 1000))
    frame = FRAME.assign(invited=invited, offer=2 * invited + noise[0])
    frame["spend"] = frame.offer + noise.sum(axis=0)
    effect = learn_report(frame, instrument="invited", propensity_model=LogisticRegression()).effect
    assert abs(effect.value - 1) < 3 * effect.std_error < 0.2
