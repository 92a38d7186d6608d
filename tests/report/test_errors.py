"""Tests that invalid or ambiguous frames and arguments raise an error that names the cause."""

import numpy as np
import polars as pl
import pytest

import jaxpolicy as jp
from tests.report.shop_frames import ROLES, make_shop_frame

FRAME = make_shop_frame(row_count=200)
IS_FOURTH_ROW = np.arange(200) == 3


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"outcome": "spent"}, "no column 'spent'. Did you mean 'spend'"),
        ({}, {"policy_features": ["zzz"]}, "no column 'zzz'"),
        ({}, {"covariates": ["age", "spend"]}, "outcome 'spend' is among the covariates"),
        ({}, {"policy_features": ["discount"]}, "treatment 'discount' is among the policy"),
        ({}, {"covariates": []}, "covariates is empty"),
        ({}, {"outcome": "discount"}, "both the outcome and the treatment"),
        ({}, {"cost": {"rise": 1}}, "cost names 'rise'"),
        ({}, {"cost": [1, 2]}, "cost must be a number"),
        ({}, {"cost": np.nan}, "cost has missing"),
        ({}, {"clusters": "region"}, "too few clusters in 'region'.*smaller groups"),
        ({"age": FRAME.age * 1e60}, {}, "'age' is too large or too small.*units"),
        ({}, {"budget": 1}, "needs cost="),
        ({}, {"depth": []}, "depth is empty"),
        ({}, {"depth": 20}, "limit is depth"),
        ({"discount": FRAME.age % 4}, {}, 'only 4 values.*kind="dose" or kind="actions"'),
        ({"spend": FRAME.spend.mask(IS_FOURTH_ROW)}, {}, "outcome 'spend' has missing.*position 3"),
        (
            {"discount": FRAME.discount.mask(IS_FOURTH_ROW, np.inf)},
            {},
            "dose 'discount' has.*infinite",
        ),
        ({"discount": 5.0}, {}, "dose 'discount' is constant"),
        ({"discount": FRAME.discount.astype(str)}, {}, "'discount' holds numbers as text"),
        ({"age": FRAME.age.astype(str)}, {}, "'age' holds numbers as text"),
        ({"age": FRAME.age.astype(str).mask(IS_FOURTH_ROW, "?")}, {}, r"'age' holds numbers.*'\?'"),
        ({"age": FRAME.age.astype(object).mask(IS_FOURTH_ROW, "old")}, {}, "'age'.*int and str"),
        ({"age": np.where(IS_FOURTH_ROW, np.inf, 1)}, {}, "'age' has infinite"),
        ({"region": [f"id{i}" for i in range(200)]}, {}, "'region' has 200 different.*ID"),
        ({"region": FRAME.region.mask(IS_FOURTH_ROW, "East ")}, {}, "'region'.*case or spaces"),
        ({"w": np.where(IS_FOURTH_ROW, -1, 1)}, {"weights": "w"}, "weight 'w' has negative"),
        ({"c": FRAME.age.mask(IS_FOURTH_ROW)}, {"clusters": "c"}, "cluster column 'c' has missing"),
    ],
)
def test_invalid_columns_and_options_raise(columns, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jp.learn_policy(FRAME.assign(**columns), **ROLES | options)


@pytest.mark.parametrize("row_count", [0, 1, 5, 29])
def test_too_few_rows_raise(row_count):
    with pytest.raises(ValueError, match="too few rows"):
        jp.learn_policy(FRAME[:row_count], **ROLES)


def test_sample_exceeding_memory_limit_raises(monkeypatch):
    monkeypatch.setattr("jaxpolicy.backend.platforms.Platform.get_memory_limit", lambda _: 1e5)
    with pytest.raises(MemoryError, match=r"Take a sample of at most \d+ rows"):
        jp.learn_policy(FRAME, **ROLES)


def test_lazy_frame_or_array_raises_type_error():
    for frame in pl.from_pandas(FRAME).lazy(), FRAME.to_numpy():
        with pytest.raises(TypeError, match="Expected a pandas, Polars or Arrow"):
            jp.learn_policy(frame, **ROLES)
