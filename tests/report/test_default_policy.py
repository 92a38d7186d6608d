"""Tests of the default shrinkage policy, its constraints, and the heterogeneity analyses."""

import numpy as np
import pandas as pd
import pytest
import scipy

import jaxpolicy as jp
from jaxpolicy.analyses.allocation import allocate_actions
from jaxpolicy.learning.limits import Limit
from tests.report.coupon_frames import learn_report, make_coupon_frame

FRAME = make_coupon_frame()
TREATED = FRAME.offer == "coupon"
NOISE = np.random.default_rng(1).normal(size=1000)


@pytest.fixture(scope="module")
def report():
    return learn_report(FRAME)


def test_tree_splits_on_noise_only_without_shrinkage(report):
    assert [leaf.rule for leaf in report.leaves] == ["member is False", "member is True"]
    constant = learn_report(FRAME.assign(spend=0.3 * TREATED + NOISE))
    (leaf,) = constant.leaves
    np.testing.assert_allclose(leaf.effects["coupon"][1:], constant.effect.interval(), rtol=1e-2)
    raw, x = constant.refit(shrink=False), FRAME[["age", "member"]].to_numpy(float)
    np.testing.assert_array_equal(
        raw.predict(FRAME) == "coupon", jp.fit_tree(x, raw.scores).predict(x)
    )
    assert len(raw.leaves) > 1


def test_depth_three_tree_recovers_three_way_parity():
    flags = np.random.default_rng(2).random((3, 1000)) < 0.5
    is_odd = flags.sum(axis=0) % 2 == 1
    frame = FRAME.assign(**dict(zip("abc", flags, strict=True)))
    frame["spend"] = TREATED * (2 * is_odd - 1) + NOISE
    report = learn_report(frame, policy_features=[*"abc"], depth=3)
    np.testing.assert_array_equal(report.predict(frame) == "coupon", is_odd)


def test_minimizing_equals_maximizing_negated_outcome():
    maximized = learn_report(FRAME, cost=0.2)
    minimized = learn_report(FRAME.assign(spend=-FRAME.spend), cost=0.2, minimize=True)
    np.testing.assert_array_equal(minimized.predict(FRAME), maximized.predict(FRAME))
    assert minimized.gain.value == pytest.approx(float(maximized.gain.value), rel=1e-2)
    assert minimized.effect.value == pytest.approx(-float(maximized.effect.value), abs=1e-3)
    assert minimized.leaves[1].effects["coupon"].high == pytest.approx(
        -maximized.leaves[1].effects["coupon"].low, abs=0.01
    )
    np.testing.assert_allclose(
        minimized.predict_effects(FRAME), -maximized.predict_effects(FRAME), atol=0.05
    )
    assert "less is better" in str(minimized)


def test_arm_means_keep_precision_with_large_offset():
    means = learn_report(FRAME.assign(spend=1e9 + TREATED + NOISE), depth=0).means
    for label, rows in ("none", ~TREATED), ("coupon", TREATED):
        assert means[label].value - 1e9 == pytest.approx((TREATED + NOISE)[rows].mean(), abs=0.02)


def test_capped_gain_is_compared_with_random_assignment():
    frame = FRAME.assign(spend=TREATED + NOISE)
    capped = learn_report(frame, max_share=0.2, policy_features=["age"])
    assert float(capped.gain.value) == pytest.approx(0.2, abs=0.08)
    assert abs(capped.gain_over_best.value) < 0.06
    assert "at most 20% of rows" in str(capped)
    coarse = capped.refit(policy_features=["member"])
    assert coarse.gain.value == 0
    assert "uses only 0% of a limit" in str(coarse)
    assert np.mean(coarse.allocate(frame) == "coupon") == 0.2


def test_per_action_caps_are_satisfied():
    offer = np.random.default_rng(3).choice(["none", "call", "visit"], 1000)
    frame = FRAME.assign(
        offer=offer, spend=(offer == "call") + (offer == "visit") * FRAME.age / 20 + NOISE
    )
    report = learn_report(frame, max_share={"call": 0.3, "visit": 0.1})
    for actions in report.predict(frame), report.allocate(frame):
        assert 0.25 < np.mean(actions == "call") <= 0.3
        assert 0.07 < np.mean(actions == "visit") <= 0.1
        assert frame.age[actions == "visit"].mean() > 65


def test_allocation_is_within_one_row_of_linear_program_optimum():
    rng = np.random.default_rng(0)
    rewards, spend = (np.pad(part, [(0, 0), (1, 0)]) for part in rng.random((2, 200, 3)))
    actions = allocate_actions(rewards, np.ones(200), [Limit(spend, 0.1)], seed=0)
    row_sums = np.kron(np.eye(200), np.ones(4))
    optimum = -scipy.optimize.linprog(
        -rewards.ravel(), spend.reshape(1, -1), [20], row_sums, np.ones(200)
    ).fun
    assert spend[np.arange(200), actions].sum() <= 20
    assert optimum - 1 < rewards[np.arange(200), actions].sum() <= optimum


def test_group_effects_and_projection_match_reference(report):
    scores = pd.Series(report.scores.rewards[:, 1], dtype=float)
    table = pd.DataFrame(report.effects_by("member").records())
    expected = scores.groupby(FRAME.member)
    np.testing.assert_allclose(table.effect, expected.mean(), rtol=1e-4)
    np.testing.assert_allclose(table.high - table.effect, 1.965 * expected.sem(), rtol=1e-3)
    assert len(report.effects_by(["age", "member"]).terms) == 8
    slopes = np.linalg.lstsq(np.c_[np.ones(1000), FRAME.age, FRAME.member], scores)[0]
    projection = pd.DataFrame(report.projection(["age", "member"]).records())
    np.testing.assert_allclose(projection.effect, [scores.mean(), *slopes[1:]], rtol=1e-3)
    assert projection.high[2] - projection.effect[2] == pytest.approx(
        1.96 * np.hypot(*expected.sem()), rel=0.02
    )
    with pytest.raises(ValueError, match="outcome 'spend' is among"):
        report.effects_by("spend")


def test_predicted_effects_and_allocation_gain_match_true_values(report):
    new_frame = make_coupon_frame(1)[["member", "age"]]
    effects = report.predict_effects(new_frame)
    assert np.mean(abs(effects - np.outer(2 * new_frame.member - 1, [0, 1]))) < 0.1
    assert new_frame.member[report.allocate(new_frame, max_share=0.1) == "coupon"].mean() == 1
    gains = report.allocation_gains(max_share=0.1)
    assert abs(gains.by_effect.value - 0.1) < 3 * gains.by_effect.std_error < 0.1
    assert "what the tree gives up" in str(gains)


def test_heterogeneity_can_be_significant_without_targeting_gain(report):
    assert report.targeting_test(39).targeting_pays < 0.05
    result = learn_report(FRAME.assign(spend=FRAME.spend + 2 * TREATED)).targeting_test(39)
    assert result.effects_differ < 0.05 < result.targeting_pays


def test_allocation_saturates_caps_of_similar_actions():
    caps = [Limit(np.tile(np.arange(4) == action, (1000, 1)), 0.1) for action in (1, 2)]
    actions = allocate_actions(np.tile([0, 1, 0.9, 0.8], (1000, 1)), np.ones(1000), caps, seed=0)
    assert np.bincount(actions).tolist() == [0, 100, 100, 800]


def test_extreme_cost_in_some_rows_does_not_affect_other_rows():
    frame = FRAME.assign(fee=np.where(FRAME.age > 70, 1e7, 0.2))
    report = learn_report(frame, cost="fee")
    for actions in report.predict(frame), report.allocate(frame):
        assert np.mean((actions == "coupon") == (frame.member & (frame.age <= 70))) > 0.97


def test_gain_over_best_does_not_credit_avoiding_unsupported_rows():
    is_treated = TREATED & (FRAME.age > 45)
    frame = FRAME.assign(offer=np.where(is_treated, "coupon", "none"), spend=is_treated + NOISE)
    assert abs(learn_report(frame, max_share=0.3).gain_over_best.value) < 0.1


def test_shift_allocation_counts_only_feasible_rows():
    dose = np.random.default_rng(4).integers(4, size=1000)
    frame = FRAME.assign(offer=dose, spend=1.4 * dose * FRAME.member + NOISE)
    report = learn_report(frame, shifts=[1], cost=0.5, max_share=0.2)
    is_shifted = report.allocate(frame) == 1
    assert is_shifted.sum() == (is_shifted & frame.member & (dose < 3)).sum() == 200
    assert report.predict_effects(frame)[is_shifted, 1].mean() == pytest.approx(1.4, abs=0.35)
    gain = report.allocation_gains().by_effect
    assert abs(gain.value - 0.2 * 0.9) < 3 * gain.std_error < 0.18
