"""Tests of the methods of `Report`, on a randomized experiment with known effects."""

import html.parser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from tests.report.coupon_frames import learn_report, make_coupon_frame

FRAME, NEW_FRAME = make_coupon_frame(), make_coupon_frame(1)


@pytest.fixture(scope="module")
def report():
    return learn_report(FRAME, depth=1, cost=0.2)


def assert_near(estimate, expected):
    assert abs(estimate.value - expected) < 3 * estimate.std_error < 0.3


def assign_by_membership(frame):
    return np.where(frame.member, "coupon", "none")


def test_gain_and_gain_over_best_match_true_values(report):
    assert_near(report.gain, 0.4)
    assert_near(report.gain_over_best, 0.4)
    assert "pays to treat rows differently" in str(report)
    all_positive = learn_report(
        FRAME.assign(spend=FRAME.spend + 3 * (FRAME.offer == "coupon")), depth=1
    )
    assert_near(all_positive.gain, 3)
    assert all_positive.gain_over_best.value == 0
    assert "not that a tree beats one action" in str(all_positive)


def test_leaf_tables_match_group_statistics(report):
    new_leaves = report.evaluate_leaves(NEW_FRAME)
    for table, frame in (report.leaves, FRAME), (new_leaves, NEW_FRAME):
        assert [leaf.rule for leaf in table] == ["member is False", "member is True"]
        assert [leaf.action for leaf in table] == ["none", "coupon"]
        for leaf, (member, rows) in zip(table, frame.groupby("member"), strict=True):
            assert leaf.rows == len(rows)
            assert leaf.arms["coupon"] == pytest.approx((rows.offer == "coupon").mean())
            assert leaf.effects["coupon"].low < 2 * member - 1.2 < leaf.effects["coupon"].high
    in_sample_widths, new_widths = (
        pd.DataFrame(table.records()).eval("high - low") for table in (report.leaves, new_leaves)
    )
    np.testing.assert_allclose(new_widths, 2 * 1.96 * 2 / 500**0.5, rtol=0.15)
    np.testing.assert_allclose(in_sample_widths, new_widths, rtol=0.3)


def test_leaf_intervals_cover_zero_on_noise():
    report = learn_report(
        FRAME.assign(spend=np.random.default_rng(5).normal(size=1000)), shrink=False
    )
    assert all(row["low"] < 0 < row["high"] for row in report.leaves.records())
    assert "do not show a gain" in str(report)


def test_compare_evaluates_each_policy_type_and_rejects_invalid_ones(report):
    assert_near(report.compare(assign_by_membership, "coupon"), 0.6)
    assert_near(
        report.compare(lambda f: assign_by_membership(f.assign(member=~f.member)), "none"), -0.6
    )
    assert_near(report.compare("coupon", assign_by_membership(NEW_FRAME), NEW_FRAME), -0.6)
    assert report.compare(report, assign_by_membership, NEW_FRAME).value == 0
    for fitted_policy in report, report.policy, report.predict, report.predict(FRAME):
        assert report.compare(fitted_policy, "none").value == report.gain.value
    for policy, message in [
        ("Coupon", "gives 'Coupon'"),
        (["none"] * 3, "each of the 1,000 rows"),
        (FRAME.offer[::-1], "index"),
        (learn_report(FRAME, depth=1), "Another report"),
    ]:
        with pytest.raises(ValueError, match=message):
            report.compare(policy, "none")


def test_evaluate_detects_training_rows_and_invalid_frames(report):
    assert report.evaluate(FRAME[FRAME.columns[::-1]]).value == report.gain.value
    assert report.evaluate_leaves(FRAME) is report.leaves
    for frame, cause in [
        (FRAME[::-1], "learned from 100%"),
        (pd.concat([FRAME[:500], NEW_FRAME[:500]]), "learned from 50%"),
        (
            NEW_FRAME.assign(
                offer=assign_by_membership(NEW_FRAME.assign(member=NEW_FRAME.age > 25))
            ),
            "not assigned as",
        ),
        (NEW_FRAME[:20], "too few rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            report.evaluate(frame)


def test_report_is_unaffected_by_frame_mutation():
    frame = FRAME.copy()
    report = learn_report(frame, depth=1)
    before = report.compare(assign_by_membership, "none").value
    frame["member"] = ~frame.member
    assert report.compare(assign_by_membership, "none").value == before


def test_search_on_training_subset_gives_same_gain(report, monkeypatch):
    monkeypatch.setattr("jaxpolicy.learning.learner.LARGE_ROW_COUNT", 0)
    assert learn_report(FRAME, depth=1, cost=0.2).gain.value == report.gain.value


def test_large_frame_shows_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("jaxpolicy.learning.fit.MIN_ROWS_FOR_PROGRESS", 0)
    learn_report(FRAME, depth=1, progress=False)
    assert not capsys.readouterr().err
    learn_report(FRAME, depth=1)
    assert "Fitting the tree" in capsys.readouterr().err


def test_cross_validation_selects_depth():
    frame = FRAME.assign(spend=FRAME.spend * np.where(FRAME.age > 50, 1, -1))
    report = learn_report(frame, depth=range(3))
    assert report.policy.tree.depth == 2
    assert_near(report.depths[2], 0.5)
    assert (
        learn_report(
            FRAME.assign(spend=FRAME.spend - 9 * (FRAME.offer == "coupon")), depth=[0, 1]
        ).policy.tree.depth
        == 0
    )


def test_cost_and_budget_curves_match_true_gains(report):
    by_cost = report.cost_curve([0, 0.2, 0.6, 2])
    assert (abs(by_cost.gain - [0.5, 0.4, 0.2, 0]) <= by_cost.high - by_cost.gain).all()
    assert by_cost.gain[1] == pytest.approx(float(report.gain.value), rel=1e-4)
    assert by_cost.std_error[1] == pytest.approx(float(report.gain.std_error), rel=0.12)
    by_share = report.budget_curve([0, 0.3, 0.7])  # a stump treats all members or none
    np.testing.assert_allclose(by_share.gain[[0, 2]], [0, by_cost.gain[1]], atol=1e-6)
    np.testing.assert_allclose(
        report.budget_curve(budgets=[0, 0.06, 0.14]).gain, by_share.gain, atol=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"priority": "member"}, {"frame": NEW_FRAME}])
def test_qini_curve_matches_closed_form(report, options):
    curve = report.qini_curve(**options)
    expected = np.minimum(0.8 * curve.x, 0.4 - 1.2 * (curve.x - 0.5))
    assert ((curve.low <= expected + 1e-9) & (expected <= curve.high + 1e-9)).all()
    assert_near(curve.qini, 0.25)
    assert_near(curve.autoc, np.log(2))


def test_stability_and_bounds_are_consistent_with_planted_policy(report):
    stability = report.stability(10)
    assert (stability.agreement == 1).all()
    assert stability.first == {"age": 0, "member": 1}
    assert (
        learn_report(FRAME, depth=1, policy_features=["age"], shrink=False)
        .stability(10)
        .agreement.mean()
        < 0.95
    )
    bounds = report.bounds(draws=39)
    assert 0.15 < bounds.lower_bound < 0.4
    assert bounds.p_value < 0.05
    assert bounds.rows_needed(bounds.regret_scale / 2) == pytest.approx(4000, abs=1)


def test_user_text_is_escaped_in_html_and_plots():
    name, label = "<script>$\\frac{$ &amp; \x1b[2J", "_$x^{$</td>"
    frame = FRAME.rename(columns={"member": name}).replace({"coupon": label})
    report, tags, texts = learn_report(frame, depth=1, covariates=["age", name]), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "h4", "p", "pre", "table", "tr", "th", "td"}
    assert "<script>$\\frac{$ &amp; \\x1b[2J is False" in "".join(texts)
    assert "\x1b" not in str(report)
    figures = [report.plot(kind) for kind in ("summary", "tree", "leaves", "overlap")]
    for figure in [*figures, report.policy.plot(), report.cost_curve([0, 1]).plot()]:
        figure.canvas.draw()  # raises if user text is parsed as invalid mathtext
        dollar_texts = [text for text in figure.findobj(Text) if "$" in text.get_text()]
        assert not any(text.get_parse_math() for text in dollar_texts)
        assert dollar_texts or figure not in figures
        plt.close(figure)
