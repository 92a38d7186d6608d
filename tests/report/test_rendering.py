"""Tests of the rendering of rules, tables, plots, HTML files and progress bars."""

import dataclasses
import re

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxpolicy as jp
from benchmarks.dose_curves import make_dose_frame
from jaxpolicy.backend.progress import create_progress_bar

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"age": rng.integers(18, 80, 2000), "owner": rng.integers(2, size=2000)})
FRAME["town"] = rng.choice([f"<b>{letter}" for letter in "abcdefghijklmnopqrst"], 2000)
FRAME["offer"] = rng.choice(["none", "call", "mail"], 2000)


def learn_report(has_positive_effect, **options):
    noise = np.random.default_rng(1).normal(size=2000)
    frame = FRAME.assign(
        spend=9 + np.where(has_positive_effect, 3, -3) * (FRAME.offer != "none") + noise
    )
    roles = {"outcome": "spend", "treatment": "offer", "covariates": ["age", "owner", "town"]}
    return jp.learn_policy(frame, **roles, cost={"call": 1}, **options)


@pytest.fixture(scope="module")
def report():
    return learn_report(FRAME.age.between(31, 50))


def test_report_starts_with_decision_and_has_at_most_40_lines(report):
    lines = str(report).splitlines()
    assert lines[0] == "Decision"
    assert re.match(r" *Choose offer = 'none' for 6\d% of rows and offer = 'mail'", lines[1])
    assert len(lines) <= 40


def test_negative_gain_recommends_baseline(report):
    loss = dataclasses.replace(report.gain, value=-report.gain.value)
    decision = " ".join(str(dataclasses.replace(report, gain=loss)).split("\n\n")[0].split())
    assert decision.startswith("Decision Stay with the baseline, offer = 'none', and do not use")
    assert decision.endswith("These data show a loss.")


def test_report_states_when_constant_policy_outperforms_tree(report):
    negative_gain = dataclasses.replace(report.gain_over_best, value=-report.gain_over_best.value)
    text = " ".join(str(dataclasses.replace(report, gain_over_best=negative_gain)).split())
    assert "a gain, but a larger one from one action for everyone." in text


def test_bounds_use_minimum_draw_count_on_large_frame(report, monkeypatch):
    monkeypatch.setattr("jaxpolicy.analyses.bounds._MAX_TOTAL_ROW_COUNT", 0)
    assert report.bounds(0.892).lower_bound == report.bounds(0.892, draws=19).lower_bound


def test_non_integer_seed_raises():
    with pytest.raises(TypeError, match="seed must be"):
        learn_report(True, seed=1.5)


def test_two_thresholds_on_one_column_merge_into_one_condition(report):
    assert [leaf.rule for leaf in report.leaves] == ["age <= 30", "30 < age <= 50", "age > 50"]


def test_flags_print_as_yes_no_and_long_label_lists_are_truncated():
    assert [leaf.rule for leaf in learn_report(FRAME.owner, depth=1).leaves] == [
        "owner is no",
        "owner is yes",
    ]
    policy = learn_report(FRAME.town < "<b>k", depth=1).policy
    assert "or one of 4 more" in str(policy)
    assert policy.to_text().count("<b>") == 10


def test_every_table_converts_to_data_frame(report):
    tables = [report.leaves, report.effect, report.gain, report.balance(), report.sensitivity()]
    tables += [report.effects_by("owner"), report.cost_curve([0, 1]), report.stability(2)]
    for table in [*tables, report.allocation_gains()]:
        assert table.to_frame().shape == table.to_frame("polars").shape
    effects = report.effect.to_frame().set_index("action")
    assert effects.value["offer = 'mail'"] == report.effect.value[1]
    assert re.match("action +value +std error", str(report.effect))


def test_array_api_results_print_as_tables():
    frame = make_dose_frame("peak", np.random.default_rng(0), 500)[0]
    x, w = frame[["a"]].to_numpy(), frame.w.to_numpy()
    scores = jp.dose_scores(jax.random.key(0), x, w, frame.y.to_numpy())
    assert "w x[0]" in str(jp.diagnose(scores, x, w))
    assert "gain over the best action" in str(
        jp.honest_value(lambda rows: 1 * (x[:, 0] > 0), scores)
    )
    estimates = jp.Estimate(np.ones((2, 9)), np.ones((2, 9)), np.zeros((2, 9), int))
    assert len(str(jp.summarize(estimates, 0)).splitlines()) == 3


def test_zero_cost_nudge_prints_one_effect_and_plots_overlap_by_dose():
    frame = make_dose_frame("mass at zero", np.random.default_rng(0), 1000)[0]
    report = jp.learn_policy(frame, outcome="y", treatment="w", covariates=["a", "b"], depth=0)
    assert "lower" not in str(report.leaves)
    assert "lower" in str(report.refit(cost=0.1).leaves)
    assert report.plot("overlap").axes[1].get_xlabel() == "w"
    plt.close("all")


def test_plot_and_html_include_gain_summary(report, tmp_path):
    assert "These data show a gain" in " ".join(report.plot().get_suptitle().split())
    report.save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "These data show a gain" in page
    assert page.count('src="data:image/png') == page.count("src=") == 3
    assert "<b>" not in page
    plt.close("all")


@pytest.mark.parametrize(("is_terminal", "setting"), [(False, ""), (True, "1"), (True, "")])
def test_progress_bar_is_shown_only_in_terminal(is_terminal, setting, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TQDM_DISABLE", setting)
    list(create_progress_bar(True, range(3), delay=0))
    assert bool(capsys.readouterr().err) == (is_terminal and not setting)
