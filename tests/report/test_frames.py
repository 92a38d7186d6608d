"""Tests that results are invariant to column types, units, outliers and redundant covariates."""

import decimal
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxpolicy as jp
from tests.report.coupon_frames import learn_report, make_coupon_frame

FRAME = make_coupon_frame()
FRAME["spend"] += (FRAME.offer == "coupon") * (FRAME.age > 60) * 2 + FRAME.age / 20
DAYS = pd.Timestamp("1990-01-01") + pd.to_timedelta(FRAME.age, "D")


@pytest.fixture(scope="module")
def reference_report():
    return learn_report(FRAME)


def assert_reports_match(report, frame, reference_report, unit=1, tolerance=2e-3):
    np.testing.assert_array_equal(report.predict(frame), reference_report.predict(FRAME))
    for name in "effect", "gain":
        actual, expected = getattr(report, name), getattr(reference_report, name)
        assert float(actual.value) / unit == pytest.approx(float(expected.value), abs=tolerance)
        assert float(actual.std_error) / unit == pytest.approx(float(expected.std_error), rel=0.05)


FRAME_VARIANTS = {
    "nullable": lambda: FRAME.convert_dtypes(),
    "Arrow types": lambda: FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda: FRAME.astype(object),
    "categorical": lambda: FRAME.astype({"member": "category", "offer": "category"}),
    "decimal": lambda: FRAME.assign(age=FRAME.age.map(decimal.Decimal)),
    "dates": lambda: FRAME.assign(age=DAYS.dt.date),
    "timestamps": lambda: FRAME.assign(age=DAYS.dt.tz_localize("Asia/Kolkata")),
    "durations": lambda: FRAME.assign(age=DAYS - DAYS.min()),
    "repeated index": lambda: FRAME.set_axis([3] * len(FRAME)),
    "two-level index": lambda: FRAME.set_index(["age", "member"], drop=False),
    "small units": lambda: FRAME.assign(age=FRAME.age * 1e-30),
    "large units": lambda: FRAME.assign(age=FRAME.age * 1e30 + 1e36),
    "Polars": lambda: pl.from_pandas(FRAME).with_columns(
        pl.col("age").cast(pl.Decimal(9, 2)), pl.col("offer").cast(pl.Categorical)
    ),
    "Polars dates": lambda: pl.from_pandas(FRAME.assign(age=DAYS)).cast({"age": pl.Date}),
    "Polars nanoseconds": lambda: pl.from_pandas(
        FRAME.assign(age=pd.to_timedelta(FRAME.age * 1_000_000_007, "ns"))
    ),
    "Arrow's large numbers": lambda: pa.Table.from_pandas(FRAME.assign(age=FRAME.age * 2**54 + 1)),
    "Arrow from Polars": lambda: (
        pl.from_pandas(FRAME)
        .cast({"offer": pl.Categorical})
        .to_arrow(compat_level=pl.CompatLevel.newest())
    ),
    "Arrow durations": lambda: FRAME.assign(
        age=(DAYS - DAYS.min()).astype("duration[ms][pyarrow]")
    ),
    "Arrow views": lambda: pa.table(
        {**FRAME, "offer": pa.array(FRAME.offer.tolist(), pa.string_view())}
    ),
    "Arrow chunks": lambda: pa.concat_tables(
        pa.Table.from_pandas(part.astype({"offer": "category"}), preserve_index=False)
        for part in (FRAME[:400], FRAME[400:])
    ),
}


@pytest.mark.parametrize("variant", FRAME_VARIANTS)
def test_report_is_invariant_to_dtypes_indexes_and_units(variant, reference_report):
    frame = FRAME_VARIANTS[variant]()
    assert_reports_match(learn_report(frame), frame, reference_report)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_estimates_scale_with_outcome_unit(unit, reference_report):
    frame = FRAME.assign(spend=(FRAME.spend + 1e6) * unit)
    assert_reports_match(learn_report(frame), frame, reference_report, unit)


def test_label_order_is_preserved_for_every_frame_library():
    frame = FRAME.assign(offer=pd.Categorical(FRAME.offer, ["coupon", "none"], ordered=True))
    as_enum = pl.from_pandas(FRAME).cast({"offer": pl.Enum(["coupon", "none"])})
    for variant in frame, pa.Table.from_pandas(frame), as_enum:
        assert learn_report(variant).policy.actions == ("coupon", "none")


@pytest.mark.parametrize("level", [0.1, 0.7])
@pytest.mark.parametrize("types", [("float32", "float64"), ("float64", "float32")])
def test_decimal_threshold_is_equal_in_float32_and_float64(level, types):
    frame = FRAME.assign(member=np.where(FRAME.member, 0.9, level))
    trained, other = (frame.astype({"member": dtype}) for dtype in types)
    report = learn_report(trained)
    assert re.search(r"member <= 0\.\d:", str(report.policy))
    np.testing.assert_array_equal(report.predict(other), report.predict(trained))


def test_prediction_ignores_column_order_and_extra_columns(reference_report):
    other = FRAME[["member", "age"]].assign(notes=[[1]] * len(FRAME))
    other = pd.concat([other, other[["notes"]]], axis=1)  # an unused name may be duplicated
    np.testing.assert_array_equal(reference_report.predict(other), reference_report.predict(FRAME))
    assert reference_report.predict(FRAME[:0]).shape == (0,)


@pytest.mark.parametrize(
    "column",
    [1.0, "same", np.nan, None, FRAME.age, 3 - 2 * FRAME.age, FRAME.age + 40 * FRAME.member],
    ids=["constant", "one label", "missing", "none", "duplicate", "collinear", "sum"],
)
def test_redundant_covariate_does_not_change_report(column, reference_report):
    frame = FRAME.assign(extra=column)
    report = learn_report(
        frame, covariates=["age", "member", "extra"], policy_features=["age", "member"]
    )
    assert_reports_match(report, frame, reference_report, tolerance=0.02)


@pytest.mark.parametrize("outlier", [150, 1e9])
def test_confounder_outlier_does_not_inflate_standard_error(outlier):
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, 1000)
    frame = FRAME.assign(age=age, offer=age - 50 > 10 * rng.logistic(size=1000))
    frame["spend"] = age / 10 + rng.normal(size=1000)
    reference = learn_report(frame).effect
    frame.loc[frame.offer.idxmin(), "age"] = outlier
    assert learn_report(frame).effect.std_error < 2 * reference.std_error


def test_confounder_with_sentinel_value_is_adjusted_for():
    rng = np.random.default_rng(0)
    age, is_sentinel = rng.normal(50, 10, 1000), rng.random(1000) < 0.15
    is_treated = np.where(is_sentinel, 0, age - 50) + 15 * rng.normal(size=1000) > 0
    frame = FRAME.assign(age=np.where(is_sentinel, 1e9, age), offer=is_treated)
    frame["spend"] = np.where(is_sentinel, 50, age) / 5 + rng.normal(size=1000)
    effect = learn_report(frame).effect
    assert abs(effect.value) < 3 * effect.std_error < 0.3


@pytest.mark.parametrize("size", [1e9, -1e30, 1e300])
def test_extreme_outlier_does_not_change_report(size, reference_report):
    frame = FRAME.assign(extreme=np.where(np.arange(len(FRAME)) == 5, size, FRAME.age))
    report = learn_report(
        frame, covariates=["extreme", "member"], policy_features=["age", "member"]
    )
    assert_reports_match(
        report, frame, reference_report, tolerance=float(reference_report.effect.std_error) / 2
    )


@pytest.mark.parametrize(
    "make_labels",
    [
        lambda codes: pd.cut(codes, 4),
        lambda codes: pd.Categorical(pd.PeriodIndex.from_ordinals(codes, freq="M")),
        lambda codes: pd.Series(
            pl.Series(codes.astype(str) + "x", dtype=pl.Categorical)
            .to_arrow()
            .to_pandas(types_mapper=pd.ArrowDtype)
        ),
    ],
    ids=["intervals", "periods", "Arrow dictionary"],
)
def test_categories_of_any_dtype_are_learned_saved_and_exported(make_labels, tmp_path):
    frame = FRAME.assign(member=make_labels(FRAME.member * 2 + FRAME.age % 2))
    frame["offer"] = make_labels(3 * (FRAME.offer == "coupon"))
    policy = learn_report(frame, depth=1).policy
    policy.save(tmp_path / "policy.json")
    actual = jp.load_policy(tmp_path / "policy.json").predict(frame)
    np.testing.assert_array_equal(
        actual == frame.offer[FRAME.offer == "coupon"].iloc[0], FRAME.member
    )
    assert any(f"'{label}'" in policy.to_sql() for label in frame.member)


@pytest.mark.parametrize("dtype", [pl.UInt64, pl.Int128])
def test_cluster_ids_may_exceed_int64(dtype):
    shop_ids, frame = np.arange(len(FRAME)) % 50, pl.from_pandas(FRAME)
    large = frame.with_columns(shop=pl.Series([2**63 + int(k) for k in shop_ids], dtype=dtype))
    small = FRAME.assign(shop=shop_ids)
    assert learn_report(large, clusters="shop").effect.std_error == pytest.approx(
        float(learn_report(small, clusters="shop").effect.std_error), rel=0.05
    )


def test_yes_no_outcome_is_parsed_as_boolean():
    frame = FRAME.assign(spend=FRAME.spend > 2.5)
    assert str(learn_report(frame.assign(spend=np.where(frame.spend, "Yes", "No")))) == str(
        learn_report(frame)
    )
    with pytest.raises(TypeError, match="comparing it with 'won'"):
        learn_report(frame.assign(spend=np.where(frame.spend, "won", "lost")))
