"""Tests of trees whose actions are dose levels, and of trees that split on the observed dose."""

import sqlite3

import numpy as np
import polars as pl
import pytest

import jaxpolicy as jp
from benchmarks.dose_curves import learn_report, make_dose_frame, make_two_group_frame

GROUP_FRAME, compute_true_mean = make_two_group_frame(np.random.default_rng(0), 3000)
PEAK_FRAME, compute_true_response = make_dose_frame("peak", np.random.default_rng(0), 3000)


@pytest.fixture(scope="module")
def report():
    return learn_report(GROUP_FRAME, levels=[3, 4, 5, 6, 7], depth=1, shrink=True)


def test_each_group_is_assigned_its_optimal_dose(report):
    doses = report.policy.doses(GROUP_FRAME[["c"]])
    assert np.mean(doses == np.where(GROUP_FRAME.c > 0, 6, 4)) > 0.97
    expected = np.mean(
        compute_true_mean(GROUP_FRAME, doses) - compute_true_mean(GROUP_FRAME, GROUP_FRAME.w)
    )
    assert abs(report.gain.value - expected) < 3.5 * report.gain.total_error
    assert report.gain_over_best.interval()[0] > 0
    assert report.compare(report.predict(GROUP_FRAME), "keep").value == report.gain.value
    assert "at the edge" not in str(report)


def test_levels_are_deployed_as_numbers(report, tmp_path):
    report.policy.save(tmp_path / "policy.json")
    policy, expected = jp.load_policy(tmp_path / "policy.json"), report.predict(GROUP_FRAME)
    assert expected.dtype == float
    np.testing.assert_array_equal(policy.doses(GROUP_FRAME), expected)
    database = sqlite3.connect(":memory:")
    GROUP_FRAME[["c"]].to_sql("people", database)
    for doses in False, True:
        actual = database.execute(f"SELECT {policy.to_sql(doses=doses)} FROM people").fetchall()
        np.testing.assert_array_equal(np.ravel(actual), expected)
        lazy = policy.assign(pl.from_pandas(GROUP_FRAME[["c"]]).lazy(), doses=doses)
        np.testing.assert_array_equal(lazy.collect()["action"], expected)
    database.close()


def test_level_cost_is_per_unit_and_capped_rows_keep_their_dose(report):
    assert report.refit(cost=1.2).policy.doses(GROUP_FRAME).mean() < 4.2
    budgeted = report.refit(cost=0.01, budget=0)
    assert np.mean(budgeted.policy.doses(GROUP_FRAME) - GROUP_FRAME.w) <= 1e-6
    capped = report.refit(max_share=0.3)
    is_kept = capped.predict(GROUP_FRAME) == "keep"
    assert 0.7 <= is_kept.mean() < 1
    np.testing.assert_array_equal(capped.policy.doses(GROUP_FRAME)[is_kept], GROUP_FRAME.w[is_kept])
    assert len(capped.policy.assign(pl.from_pandas(GROUP_FRAME))) == len(GROUP_FRAME)


def test_report_methods_support_levels(report):
    assert report.predict_effects(GROUP_FRAME[:9]).shape == (9, 6)
    assert np.mean(report.allocate(GROUP_FRAME) == report.predict(GROUP_FRAME)) > 0.8
    assert report.cost_curve([0, 0.5]).gain[0] == pytest.approx(float(report.gain.value), rel=1e-3)
    assert report.sensitivity().effect.low.shape == (5,)
    assert (
        report.evaluate(make_two_group_frame(np.random.default_rng(1), 2000)[0]).interval()[0] > 0
    )


def test_leaf_is_assigned_only_supported_levels():
    frame = GROUP_FRAME.assign(w=GROUP_FRAME.w + 8 * (GROUP_FRAME.a > 0))
    frame["y"] = frame.w + np.random.default_rng(0).normal(size=len(frame))
    report = learn_report(frame, levels=[5, 6, 13, 14], depth=1, shrink=True)
    assert np.mean(report.predict(frame) == np.where(frame.a > 0, 14, 6)) > 0.97
    assert "gives 14, at the edge of levels=" in str(report)


def test_auto_levels_include_point_masses_and_grid_values():
    point_mass_frame, grid_frame = (
        make_dose_frame(name, np.random.default_rng(0), 1500)[0]
        for name in ("mass at zero", "ladder")
    )
    assert learn_report(point_mass_frame, levels="auto").policy.actions[1] == 0
    grid_values = grid_frame.w.value_counts().loc[lambda count: count >= 10].index
    assert learn_report(grid_frame, levels="auto").policy.actions[1:] == tuple(sorted(grid_values))


@pytest.mark.parametrize("model", [None, jp.SeriesOutcome(penalty=1e5)])
def test_tree_with_dose_feature_shifts_doses_toward_optimum(model):
    options = {"shifts": [-0.5, 0.5], "policy_features": ["a", "w"], "depth": 1, "shrink": True}
    report = learn_report(PEAK_FRAME, outcome_model=model, **options)
    assert report.policy.rule.variable.name == "w"
    assert report.policy.rule.threshold == pytest.approx(5.5, abs=0.7)
    new_frame = make_dose_frame("peak", np.random.default_rng(1), 3000)[0]
    gains = compute_true_response(report.policy.doses(new_frame)) - compute_true_response(
        new_frame.w
    )
    for estimate in report.gain, report.evaluate(new_frame):
        assert abs(estimate.value - gains.mean()) < 3.5 * estimate.total_error < 0.2
    low_dose_leaf = report.evaluate_leaves(new_frame).leaves[0]
    expected = gains[new_frame.w <= report.policy.rule.threshold].mean()
    assert low_dose_leaf.effects[0.5].value == pytest.approx(expected, abs=0.15)
    assert report.leaves.leaves[0].share == pytest.approx(report.policy.rule.left.share, abs=1e-4)
    with pytest.raises(ValueError, match="cannot evaluate a split on the dose 'w'"):
        report.bounds()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": [5, 30]}, "A dose of 30 is outside the support"),
        ({"levels": "best"}, 'levels must be "auto"'),
        ({"levels": [5], "shifts": [1]}, "levels.*shifts"),
        ({"policy_features": ["w"]}, "only with shifts="),
        ({"policy_features": ["w"], "shifts": [1], "max_share": 0.5}, "takes no max_share"),
    ],
)
def test_invalid_level_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        learn_report(PEAK_FRAME, **options)
