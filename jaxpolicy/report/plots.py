"""The figures of a report. This module imports matplotlib, so it is imported lazily."""

import numpy as np

from jaxpolicy.analyses.balance import CovariateBalance
from jaxpolicy.analyses.dose_response import ResponseCurve
from jaxpolicy.analyses.gain_curves import GainCurve
from jaxpolicy.analyses.hidden_confounding import HiddenConfounding
from jaxpolicy.analyses.results import Results
from jaxpolicy.crossfit.scores import Scores
from jaxpolicy.data.dataset import Dataset
from jaxpolicy.data.study import Study
from jaxpolicy.deploy.drawing import (
    GRAY,
    Figure,
    draw_tree,
    get_color,
    plt,
    with_plot_style,
    wrap_label,
)
from jaxpolicy.inference.sensitivity import compute_confounding_strength
from jaxpolicy.report.text import format_gain_summary


@with_plot_style
def draw_leaves(results: Results, has_tree: bool) -> Figure:
    """Plot each leaf's effects with their intervals, beside the tree if `has_tree`."""
    leaves, study, treatment = results.leaves, results.study, results.policy.treatment
    rules = [] if has_tree else [leaf.rule for leaf in leaves.leaves]
    figure = draw_tree(results.policy.rule, treatment, has_panel=True, rules=rules)
    axes = figure.axes[-1]
    contrast_count = len(treatment.actions) - 1
    for action, name in enumerate(treatment.actions[1:], 1):
        value, low, high = np.transpose([leaf.effects[name] for leaf in leaves.leaves])
        heights = (
            np.arange(len(leaves)) + 0.6 * (action - (contrast_count + 1) / 2) / contrast_count
        )
        errors = np.array([value - low, high - value])
        axes.errorbar(value, heights, xerr=errors, fmt="o", markersize=4, color=get_color(action))
    axes.axvline(0, color=GRAY, linewidth=0.8)
    axes.spines["left"].set_visible(False)
    names = [
        wrap_label(treatment.describe_action(action), 40) for action in range(1, contrast_count + 1)
    ]
    column_count = 1 if max(map(len, names)) > 20 else 2
    axes.legend(
        axes.containers,
        names,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=column_count,
        frameon=False,
    )
    widened = ", allowing for the search" if leaves.is_in_sample else ""
    title = wrap_label(f"Effect on {study.describe_contrast()}", 56)
    axes.set_xlabel(f"{title}\n95% intervals{widened}")
    return figure


@with_plot_style
def add_gain_title(figure: Figure, results: Results) -> Figure:
    """Add the gain and its conclusion to `figure` as a title, so that it is self-contained."""
    width, height = figure.get_size_inches()
    title = wrap_label(format_gain_summary(results), int(14 * width))
    figure.suptitle(title, x=0.01, ha="left", fontsize="medium")
    figure.set_size_inches(width, height + 0.2 * (title.count("\n") + 1.5))
    return figure


@with_plot_style
def draw_dose_overlap(
    study: Study,
    population: np.ndarray,
    dataset: Dataset,
    doses: np.ndarray,
    unsupported_fractions: np.ndarray,
) -> Figure:
    """Plot `unsupported_fractions` against `doses`, above a histogram of the observed doses."""
    figure, (axes, histogram_axes) = plt.subplots(2, figsize=(5.5, 4.4), sharex=True)
    axes.plot(
        doses,
        100 * unsupported_fractions,
        color=get_color(2),
        marker="o",
        markersize=3,
        clip_on=False,
    )
    axes.set(title="Rows that are unlike any that had each dose", ylabel="% of rows")
    axes.set_ylim(0, max(axes.get_ylim()[1], 10))
    weights = dataset.weights / dataset.weights.sum()
    dose_range = np.quantile(dataset.w[dataset.weights > 0], [0.002, 0.998])
    stacked_weights = [weights * population, weights * ~population]
    style = {"color": [GRAY, get_color(2)], "label": ["in the estimates", "left out"]}
    histogram_axes.hist(
        [dataset.w] * 2, 50, range=tuple(dose_range), weights=stacked_weights, stacked=True, **style
    )
    histogram_axes.set(xlabel=wrap_label(str(study.treatment.name), 64), ylabel="share of rows")
    histogram_axes.legend(frameon=False)
    return figure


@with_plot_style
def draw_curve(curve: GainCurve) -> Figure:
    """Plot the gains of `curve` with their confidence band."""
    figure, axes = plt.subplots(figsize=(5.5, 3.6))
    order = np.argsort(curve.x)
    x, gain, low, high = (part[order] for part in (curve.x, curve.gain, curve.low, curve.high))
    axes.fill_between(x, low, high, color=get_color(1), alpha=0.2, linewidth=0, label="95% band")
    axes.plot(x, gain, color=get_color(1), marker="o" if len(x) < 30 else "", markersize=4)
    if curve.autoc is not None:
        axes.plot(x[[0, -1]], gain[[0, -1]], "--", color=GRAY, linewidth=1, label="at random")
    axes.axhline(0, color=GRAY, linewidth=0.8)
    axes.set(xlabel=curve.x_label, ylabel="gain per row", title=wrap_label(curve.y_label, 64))
    axes.legend(frameon=False)
    return figure


@with_plot_style
def draw_response(curve: ResponseCurve, by_leaf: bool) -> Figure:
    """Plot the dose-response curve, or one per leaf, above a histogram of the observed doses."""
    figure, (axes, histogram_axes) = plt.subplots(
        2, figsize=(5.5, 4.4), sharex=True, height_ratios=[4, 1]
    )
    overall = "95% band", curve.doses, curve.estimate.value, curve.low, curve.high
    leaves = [
        (wrap_label(rule, 50), leaf_doses, mean.value, *mean.interval())
        for rule, leaf_doses, mean in curve.leaves
    ]
    bands, names = [], []
    for index, (name, *parts) in enumerate(leaves if by_leaf and leaves else [overall], 1):
        doses, mean, low, high = np.array(parts)[:, np.argsort(parts[0])]
        bands += [axes.fill_between(doses, low, high, color=get_color(index), alpha=0.2, lw=0)]
        axes.plot(doses, mean, color=get_color(index), marker="o", markersize=3)
        names += [name]
    axes.legend(bands, names, frameon=False)
    axes.set(title=wrap_label(f"Mean {curve.outcome} if every row had the same {curve.dose}", 64))
    histogram_axes.stairs(*curve.dose_histogram, fill=True, color=GRAY, alpha=0.55)
    histogram_axes.set(xlabel=wrap_label(str(curve.dose), 64), ylabel="rows", yticks=[])
    return figure


@with_plot_style
def draw_sensitivity(sensitivity: HiddenConfounding) -> Figure:
    """Plot contours of the gain's lower bound against the two strengths of the confounder."""
    figure, axes = plt.subplots(figsize=(5.5, 4.4))
    gain, point = sensitivity.gain, (sensitivity.treatment_share, sensitivity.outcome_share)
    fractions = np.linspace(0, min(1.6 * max(gain.robustness_value, *point, 0.01), 0.995), 101)
    lower_bounds = gain.value - gain.scale * compute_confounding_strength(
        fractions[:, None], fractions
    )
    axes.clabel(axes.contour(fractions, fractions, lower_bounds, 8, colors=GRAY, linewidths=0.8))
    if lower_bounds.min() < 0 < lower_bounds.max():
        axes.clabel(
            axes.contour(fractions, fractions, lower_bounds, [0], colors=[get_color(2)]),
            fmt="no gain",
        )
    name = "as asked" if sensitivity.like is None else f"as strong as {sensitivity.like}"
    axes.legend(axes.plot(*point, "o", color=get_color(1)), [wrap_label(name, 40)])
    axes.set(
        title="The least gain, if a confounder is hidden",
        xlabel=wrap_label(f"share that it explains of {sensitivity.study.treatment.name}", 64),
        ylabel=wrap_label(f"share that it explains of {sensitivity.study.objective_name}", 48),
    )
    return figure


@with_plot_style
def draw_overlap(study: Study, scores: Scores, dataset: Dataset) -> Figure:
    """Plot histograms of each arm's propensity, for the rows inside and outside that arm.

    For a continuous instrument, plot a histogram of the Riesz representer instead.
    """
    is_active, arms = dataset.weights > 0, study.assigned_arms
    weights = dataset.weights[is_active] / dataset.weights.sum()
    if arms is None or scores.support is None:
        figure, axes = plt.subplots(figsize=(5.5, 3.6))
        g = np.asarray(scores.riesz)[is_active, 1]
        axes.hist(g / np.sqrt(weights @ g**2), 60, weights=weights, color=get_color(1), log=True)
        axes.set_title(
            wrap_label(f"A long tail means that few rows inform on {study.treatment.name}", 64)
        )
        axes.set(xlabel="weight g, relative to its root mean square", ylabel="share of rows")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        return figure
    observed_arms = (dataset.assigned)[is_active]
    propensities = np.asarray(scores.support.propensities)
    plotted_arms = range(len(arms.actions) == 2, len(arms.actions))
    figure, panels = plt.subplots(
        len(plotted_arms), figsize=(5.5, 1 + 2 * len(plotted_arms)), squeeze=False
    )
    for arm, (axes,) in zip(plotted_arms, panels, strict=True):
        for rows, label, color in (
            (observed_arms != arm, "did not", GRAY),
            (observed_arms == arm, "had it", get_color(1)),
        ):
            axes.hist(
                propensities[is_active, arm],
                50,
                range=(0, 1),
                weights=weights * rows,
                label=label,
                color=color,
                alpha=0.55,
            )
        axes.set(
            xlabel=wrap_label(f"propensity of {arms.describe_action(arm)}", 64),
            ylabel="share of rows",
        )
        axes.legend(frameon=False)
    return figure


@with_plot_style
def draw_balance(balance: CovariateBalance) -> Figure:
    """Plot the imbalance of the 40 most imbalanced covariates, before and after weighting."""
    rows = sorted(balance.rows, key=lambda row: max(abs(row.before), abs(row.after)))[-40:]
    figure, axes = plt.subplots(figsize=(5.5, 1.3 + 0.2 * len(rows)))
    names = [row.covariate + ("" if row.action is None else f" ({row.action})") for row in rows]
    heights = np.arange(len(rows))
    axes.axvspan(-0.1, 0.1, color=GRAY, alpha=0.12, linewidth=0)
    axes.plot([row.before for row in rows], heights, "o", color=GRAY, mfc="none", label="before")
    axes.plot(
        [row.after for row in rows], heights, "o", color=get_color(1), label="after weighting"
    )
    axes.set_yticks(heights, [wrap_label(name, 40) for name in names])
    axes.set(xlabel=wrap_label(balance.measure_name, 56), ylim=(-0.6, len(rows) - 0.4))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return figure
