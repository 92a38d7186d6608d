"""Tests of prediction on columns whose dtype differs from the training dtype."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.deploy.policy_cases import fit_random_policy, make_mixed_frame

CODES = np.random.default_rng(0).integers(4, size=200)
POSTCODES = pd.Categorical(np.array(["02134", "00501", "10001", "94110"])[CODES])
ZONED_TIMES = make_mixed_frame(0)["zoned"]


@pytest.mark.parametrize(
    ("training_values", "new_values"),
    [
        (POSTCODES, POSTCODES.astype(int)),
        (POSTCODES, POSTCODES.astype(float)),
        (pd.Categorical(CODES), CODES.astype(float).astype(str)),
        (pd.Categorical(CODES > 1), 1 * (CODES > 1)),
        (pd.Categorical(1 * (CODES > 1)), CODES > 1),
        (pd.Categorical(CODES / 10), np.float32(CODES / 10)),
        (
            pd.Categorical(np.array(["1.10", "1.5", "2.50", "3"])[CODES]),
            np.array([1.1, 1.5, 2.5, 3])[CODES],
        ),
        (ZONED_TIMES, ZONED_TIMES.dt.tz_convert("Asia/Tokyo")),
        (pd.to_timedelta(CODES, "s"), pd.to_timedelta(CODES, "s").as_unit("ms")),
    ],
)
def test_unambiguous_dtype_change_preserves_actions(training_values, new_values):
    policy = fit_random_policy(pd.DataFrame({"x": training_values}))
    expected = policy.predict(pd.DataFrame({"x": training_values}))
    frame = pd.DataFrame({"x": new_values})
    assert len(set(expected)) > 1
    np.testing.assert_array_equal(policy.predict(frame), expected)
    lazy = pl.from_pandas(frame).lazy()
    np.testing.assert_array_equal(policy.assign(lazy).collect()["action"], expected)


@pytest.mark.parametrize(
    ("training_values", "new_values", "message"),
    [
        (pd.Categorical(CODES), ["north"], "holds values such as 'north'"),
        (pd.Categorical(np.array(["01", "1", "2", "3"])[CODES]), [1], "could be '01' or '1'"),
        (np.array([*"abcd"])[CODES], [1], "holds values such as 1"),
        (
            ZONED_TIMES,
            ZONED_TIMES.dt.tz_localize(None),
            "has no time zone, but had the time zone America/Lima",
        ),
        (ZONED_TIMES.dt.tz_localize(None), ZONED_TIMES, "has the time zone America/Lima"),
    ],
)
def test_ambiguous_dtype_change_raises_with_column_name(training_values, new_values, message):
    policy = fit_random_policy(pd.DataFrame({"x": training_values}))
    frame = pd.DataFrame({"x": new_values})
    for predict in policy.predict, lambda frame: policy.assign(pl.from_pandas(frame).lazy()):
        with pytest.raises((TypeError, ValueError), match=f"'x'.*{message}"):
            predict(frame)


def test_unseen_string_does_not_match_numerically_equal_label():
    policy = fit_random_policy(pd.DataFrame({"x": np.array(["007", "1.10", "true", "A"])[CODES]}))
    assert len(set(policy.predict(pd.DataFrame({"x": ["7", "1.1", "1", None]})))) == 1
