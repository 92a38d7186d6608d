"""Tests of the adjustment for residual confounding, and of the exclusion of unsupported rows."""

import numpy as np
import pandas as pd
import pytest
import scipy

import jaxpolicy as jp
from benchmarks import confounded_frames as frames
from benchmarks.confounding import evaluate_case
from jaxpolicy.pipeline import adjustment

ROW_COUNT = 2000


def learn_report(case, **options):
    roles = {"outcome": "y", "treatment": "w", "covariates": [*case.covariates], "depth": 0}
    return jp.learn_policy(case.to_frame(), **roles | case.options | options)


def sample_case(make_case, row_count=ROW_COUNT):
    return make_case(np.random.default_rng(0), row_count)


@pytest.mark.parametrize(
    "make_case", [*frames.BASE_CASES, frames.make_five_rows_a_level, frames.make_checkerboard]
)
def test_adjusted_effect_is_accurate_with_narrow_interval(make_case):
    case = sample_case(make_case)
    error, margin, _ = evaluate_case(case, [*case.covariates])
    assert abs(error) < 1.6 * margin < 1


def test_report_lists_adjusted_and_unadjusted_groupings(monkeypatch):
    case = sample_case(frames.make_weekends)
    assert "the weekday of day" in str(learn_report(case))
    monkeypatch.setattr(adjustment, "_MAX_REFIT_COUNT", 0)
    report = learn_report(case)
    assert "still vary with" in str(report)
    assert report.effect.interval()[0] < 0 < 5 * report.effect.std_error < report.effect.value


def test_rows_without_overlap_are_excluded_reported_and_untreated():
    case = sample_case(frames.make_ineligible)
    report, x = learn_report(case, depth=1), case.covariates["x"]
    assert np.mean(report.population == (x > 0.3)) > 0.98
    (exclusion,) = report.exclusions
    assert exclusion.share == pytest.approx(0.3, abs=0.03)
    assert "x <= 0." in exclusion.rule
    assert str(exclusion) in str(report)
    assert np.mean(report.predict(case.to_frame()) == (x > 0.3)) > 0.97
    assert "cannot show what it does" in str(report.refit(depth=0, cost=-50))


def test_point_mass_is_excluded_from_average_derivative():
    case = sample_case(frames.make_discount_or_none)
    report = learn_report(case)
    np.testing.assert_array_equal(report.population, case.w > 0)
    assert "w is 0" in str(report)


def test_shift_off_dose_grid_excludes_rows_or_raises():
    case = sample_case(frames.make_price_ladder)
    is_supported = np.isin((case.w + 1).round(2), case.w.round(2)) | (case.w > 19)
    np.testing.assert_array_equal(learn_report(case).population, is_supported)
    shifted = learn_report(case, cost=-9).policy.doses(case.to_frame())
    np.testing.assert_allclose(shifted, case.w + (is_supported & (case.w < 19)))
    with pytest.raises(ValueError, match=r"shift by 0\.25 maps over 98% of the doses into gaps"):
        learn_report(case, shifts=[1, 0.25])


def test_two_way_clustered_standard_error_matches_closed_form():
    rng = np.random.default_rng(0)
    store, week = np.divmod(np.arange(1200), 40)
    values = rng.normal(size=30)[store] + rng.normal(size=40)[week] + rng.normal(size=1200)
    effect = jp.average_effect(np.c_[0 * values, values], clusters=np.c_[store, week])
    by_store, by_week, by_row = (
        pd.Series(values).groupby(dimension).mean().sem() ** 2
        for dimension in (store, week, np.arange(1200))
    )
    assert float(effect.std_error) == pytest.approx((by_store + by_week - by_row) ** 0.5, rel=1e-3)
    margin = scipy.stats.t.ppf(0.975, 29) * effect.std_error
    assert float(effect.interval()[1] - effect.value) == pytest.approx(float(margin), rel=1e-3)


def test_weighting_balances_a_confounder():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    case = frames.simulate_binary_treatment(rng, {"x": x}, x)
    balance = learn_report(case).balance()
    (row,) = balance.rows
    assert row.covariate == "x"
    assert row.before == pytest.approx((x[case.w].mean() - x[~case.w].mean()) / x.std(), rel=1e-3)
    assert abs(row.after) < 0.1
    assert f"{row.before:+.2f}" in str(balance)
    assert balance.plot().axes[0].get_yticklabels()[0].get_text() == "x"
