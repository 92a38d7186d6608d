"""End-to-end tests of `learn_policy`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from causaldata import nhefs_complete

import jaxpolicy as jp
from tests.report.shop_frames import ROLES, compute_true_gain, compute_true_slope, make_shop_frame


@pytest.fixture(scope="module")
def report():
    return jp.learn_policy(make_shop_frame(), **ROLES, cost=0.5)


def assert_near(estimate, expected):
    assert abs(estimate.value - expected) < 3 * estimate.std_error < 0.3


def test_true_policy_and_gain_are_recovered(report):
    new_frame = make_shop_frame(seed=1)
    optimal_actions = np.select(
        [compute_true_slope(new_frame) > 0.5, compute_true_slope(new_frame) < -0.5],
        ["raise", "lower"],
        "keep",
    )
    assert np.mean(report.predict(new_frame) == optimal_actions) > 0.97
    assert_near(report.effect, 0)
    assert_near(report.gain, compute_true_gain(new_frame, optimal_actions, 0.5))
    assert_near(
        report.evaluate(new_frame), compute_true_gain(new_frame, report.predict(new_frame), 0.5)
    )


def test_report_text_uses_column_names_and_labels(report):
    text = str(report)
    for part in "Average derivative of spend in discount", "member is False", "region is 'east' or":
        assert part in text
    assert str(report.effect) in text
    assert str(report.gain) in text
    assert "Note" not in text


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        pd.DataFrame.convert_dtypes,
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object).set_index(np.arange(1000)[::-1] // 2),
        lambda frame: frame.astype({"region": pd.CategoricalDtype(["west", "x", "north", "east"])}),
        lambda frame: pl.from_pandas(frame).cast(
            {"region": pl.Categorical, "age": pl.Decimal(9, 2)}
        ),
    ],
)
def test_every_frame_type_gives_same_report(report, convert):
    frame = convert(make_shop_frame())
    assert str(jp.learn_policy(frame, **ROLES, cost=0.5)) == str(report)
    np.testing.assert_array_equal(report.predict(frame), report.predict(make_shop_frame()))


def test_integer_column_names_are_accepted(report):
    frame = make_shop_frame().set_axis(range(5), axis=1)
    other = jp.learn_policy(frame, outcome=4, treatment=3, covariates=[0, 1, 2], cost=0.5)
    assert other.gain.value == report.gain.value


def test_cost_accepts_scalar_column_or_mapping(report):
    frame = make_shop_frame().assign(fee=0.5)
    for cost in "fee", {"raise": "fee", "lower": 0.5}:
        assert jp.learn_policy(frame, **ROLES, cost=cost).gain.value == report.gain.value
    assert "raise" not in jp.learn_policy(frame, **ROLES, cost={"raise": 99}).predict(frame)


def test_lower_only_direction_reports_same_derivative(report):
    lower = jp.learn_policy(
        make_shop_frame(), **ROLES, directions=["lower"], policy_features=["region"]
    )
    assert lower.effect.value == pytest.approx(float(report.effect.value), abs=1e-4)
    assert lower.predict(pd.DataFrame({"region": ["west", "east"]})).tolist() == ["lower", "keep"]


def test_zero_weight_rows_are_ignored(report):
    invalid_rows = make_shop_frame(row_count=20).assign(weight=0.0, spend=np.nan, region="WEST")
    frame = pd.concat([invalid_rows, make_shop_frame().assign(weight=7.0)])
    weighted = jp.learn_policy(frame, **ROLES, cost=0.5, weights="weight")
    assert weighted.gain.value == pytest.approx(float(report.gain.value), abs=1e-3)
    assert str(weighted.policy) == str(report.policy)


@pytest.mark.parametrize(
    ("make_column", "rule"),
    [
        (lambda is_member: np.where(is_member, 2.5, 0.1).astype("float32"), "if proxy <= 1:"),
        (lambda is_member: 1_800_000_000 + is_member, "if proxy <= 1800000000:"),
        (
            lambda is_member: pd.to_datetime(np.where(is_member, "2024-03-02", "2024-03-01")),
            "<= 2024-03-01:",
        ),
        (
            lambda is_member: pd.to_datetime(is_member * 1, unit="D").dt.date,
            "if proxy <= 1970-01-01:",
        ),
        (lambda is_member: pd.to_timedelta(1 + is_member, unit="h"), "if proxy <= 1:00:00:"),
        (lambda is_member: np.where(is_member, np.nan, 1), "if proxy is not missing:"),
        (lambda is_member: np.where(is_member, None, "no"), "if proxy is 'no':"),
    ],
)
def test_thresholds_are_printed_in_column_units(make_column, rule):
    frame = make_shop_frame().assign(proxy=lambda frame: make_column(frame.member))
    report = jp.learn_policy(frame, **ROLES, policy_features=["proxy"], depth=1)
    assert rule in str(report)
    np.testing.assert_array_equal(report.predict(frame) == "raise", frame.member)


def test_predict_accepts_unseen_labels_and_rejects_mismatched_columns(report):
    frame = pd.DataFrame({"region": ["south", None, "east"], "member": [1, 1, 1], "age": 30})
    assert report.predict(frame).tolist() == ["raise"] * 3
    assert report.predict(frame[:0]).shape == (0,)
    with pytest.raises(ValueError, match=r"'West' and 'west'.*case or spaces"):
        report.predict(frame.assign(region="West"))
    with pytest.raises(TypeError, match="'member' holds text, but held booleans"):
        report.predict(frame.assign(member="yes"))


@pytest.mark.parametrize(
    ("transform_dose", "note"),
    [(lambda w: w.round(), "takes only"), (lambda w: w.clip(lower=11), "hard edge")],
)
def test_report_notes_nonsmooth_dose_density(transform_dose, note):
    frame = make_shop_frame().assign(discount=lambda frame: transform_dose(frame.discount))
    assert note in str(jp.learn_policy(frame, **ROLES, kind="dose"))


def test_nhefs_effect_matches_grf_in_any_units():
    frame = nhefs_complete.load_pandas().data.query("smokeintensity <= 25")
    names = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active"]
    roles = {"outcome": "wt82_71", "treatment": "smkintensity82_71", "depth": 0}
    effect = jp.learn_policy(frame, **roles, covariates=[*names, "wt71"]).effect
    assert abs(effect.value + 0.093) < 2 * effect.std_error < 0.13

    rescaled = frame.assign(
        wt82_71=1000.0 * frame.wt82_71,
        smkintensity82_71=frame.smkintensity82_71 / 20,
        age=frame.age * 3.15e7 + 1e9,
        wt71=frame.wt71 / 1000,
    )
    other = jp.learn_policy(rescaled, **roles, covariates=[*names, "wt71"]).effect
    assert other.value / 20_000 == pytest.approx(float(effect.value), abs=1e-3)


def test_shifts_are_the_actions_and_costs_are_per_shift():
    report = jp.learn_policy(make_shop_frame(), **ROLES, shifts=[-0.5, 0.5], cost=0.25)
    new_frame = make_shop_frame(seed=1)
    optimal_actions = np.select(
        [compute_true_slope(new_frame) > 0.5, compute_true_slope(new_frame) < -0.5], [0.5, -0.5], 0
    )
    assert np.mean(report.predict(new_frame) == optimal_actions) > 0.95
    assert_near(
        report.gain,
        np.mean(optimal_actions * compute_true_slope(new_frame) - 0.25 * (optimal_actions != 0)),
    )
    assert report.effect.value.shape == report.diagnose().riesz_loss.shape == (2,)
    assert "shift by -0.5" in str(report)


def test_infeasible_shift_has_zero_cost():
    frame = make_shop_frame().assign(discount=np.random.default_rng(1).uniform(0, 10, 1000))
    frame["spend"] = frame.discount + np.random.default_rng(2).normal(size=1000)
    report = jp.learn_policy(frame, **ROLES, shifts=np.array([0, 5]), cost=3, depth=0)
    is_feasible = frame.discount + 5 <= frame.discount.max()
    np.testing.assert_array_equal(report.predict(frame), 5 * is_feasible)
    np.testing.assert_allclose(report.policy.doses(frame), frame.discount + 5 * is_feasible)
    assert report.compare(report.predict(frame), 0).value == report.gain.value
    for gain in report.gain, report.evaluate(frame):
        assert float(gain.value) == pytest.approx(0.5 * (5 - 3), abs=0.2)
