"""Evaluate dose-response curves and dose policies: `python -m benchmarks.dose_curves TABLE`."""

import argparse
import operator

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import jaxpolicy as jp
from benchmarks.measure import Mean, estimate_mean, format_estimate, print_header, print_row

COVARIATES = ["a", "b", "c"]
# Each design is (dose(u, v, x), response(w)), where u is confounded and normal, and v is uniform.
DESIGNS = {
    "peak": (lambda u, v, x: 5 + u, lambda w: -0.3 * (w - 5.5) ** 2),
    "plateau": (lambda u, v, x: 5 + u, lambda w: np.minimum(w, 5.3)),
    "skewed dose": (lambda u, v, x: np.exp(0.6 * u), lambda w: np.log1p(2 * w)),
    "mass at zero": (
        lambda u, v, x: (v > 0.3 + 0.2 * np.tanh(x[1])) * np.exp(1 + 0.3 * u),
        lambda w: (w > 0) + 0.2 * w,
    ),
    "ladder": (
        lambda u, v, x: np.clip(np.round(1.6 * u), -6, 6) / 2 + 5,
        lambda w: np.sin(1.5 * w),
    ),
}


def make_dose_frame(name, rng, row_count):
    """Return a frame from the design `name`, and its true dose-response function."""
    (dose, response), x = DESIGNS[name], rng.normal(size=(3, row_count))
    w = dose(0.5 * x[0] + 0.3 * x[1] + rng.normal(size=row_count), rng.random(row_count), x)
    y = response(w) * (1 + 0.2 * x[2]) + x[0] + np.sin(x[1]) + rng.normal(size=row_count)
    return pd.DataFrame(dict(zip(COVARIATES, x, strict=True)) | {"w": w, "y": y}), response


def make_two_group_frame(rng, row_count):
    """Return a frame whose two groups have optimal doses 4 and 6, and its mean outcome function."""

    def compute_mean_outcome(frame, dose):
        return frame.a + np.sin(frame.b) - 0.3 * (dose - np.where(frame.c > 0, 6, 4)) ** 2

    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=COVARIATES)
    frame["w"] = 5 + 0.5 * frame.a + 0.3 * frame.b + 1.2 * rng.normal(size=row_count)
    return frame.assign(
        y=compute_mean_outcome(frame, frame.w) + rng.normal(size=row_count)
    ), compute_mean_outcome


def make_pricing_frame(rng, row_count):
    """Return a frame of prices and purchases, and the function `mean_revenue(frame, price)`."""

    def compute_purchase_probability(frame, price):
        return expit(0.5 * frame.a - (0.35 + 0.2 * np.tanh(2 * frame.c)) * (price - 6))

    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=COVARIATES)
    frame["w"] = 6 + 0.5 * frame.a + 1.2 * rng.normal(size=row_count)
    frame["y"] = rng.random(row_count) < compute_purchase_probability(frame, frame.w)
    return frame, lambda frame, price: price * compute_purchase_probability(frame, price)


def learn_report(frame, **options):
    arguments = {"outcome": "y", "treatment": "w", "covariates": COVARIATES}
    defaults = {"depth": 0, "shrink": False, "progress": False}
    return jp.learn_policy(frame, **arguments | defaults | options)


def print_curve_table(options):
    """Print the pointwise coverage, uniform coverage and RMSE of each dose-response curve."""
    print_header("design", "intervals cover", "band covers", "RMSE")
    for name in DESIGNS:
        results = []
        for rng in np.random.default_rng(options.seed).spawn(options.replications):
            frame, response = make_dose_frame(name, rng, options.rows)
            curve = learn_report(frame, kind="dose").dose_response()
            truth, (low, high) = response(curve.doses), curve.estimate.interval()
            in_band = (curve.low <= truth) & (truth <= curve.high)
            error = np.sqrt(np.mean((curve.estimate.value - truth) ** 2))
            results.append([np.mean((low <= truth) & (truth <= high)), in_band.all(), error])
        print_row(
            name, *(format_estimate(estimate_mean(metric)) for metric in np.transpose(results))
        )
    print("\nTarget: both cover at least 90% of the time.")


def print_rule_table(options):
    """Print the coverage for shifting doses below 5, with default and misspecified models."""
    print_header("outcome model", "covers", "error", "a learned rule's gain covers")
    test_frame, response = make_dose_frame("peak", np.random.default_rng(0), 1_000_000)
    truth = np.mean((test_frame.w < 5) * (response(test_frame.w + 0.5) - response(test_frame.w)))
    for name, model in ("default", None), ("all but flat", jp.SeriesOutcome(penalty=1e5)):
        results = []
        for rng in np.random.default_rng(options.seed).spawn(options.replications):
            report = learn_report(
                make_dose_frame("peak", rng, options.rows)[0], shifts=[0.5], outcome_model=model
            )
            gain = report.compare(lambda frame: np.where(frame.w < 5, 0.5, 0), 0)
            low, high = gain.interval()
            learned = report.refit(policy_features=[*COVARIATES, "w"], depth=2, shrink=True)
            test_subset, learned_interval = test_frame[:100_000], learned.gain.interval()
            true_gain = np.mean(
                response(learned.policy.doses(test_subset)) - response(test_subset.w)
            )
            results.append(
                [
                    low <= truth <= high,
                    gain.value - truth,
                    learned_interval[0] <= true_gain <= learned_interval[1],
                ]
            )
        print_row(
            name, *(format_estimate(estimate_mean(metric)) for metric in np.transpose(results))
        )
    print("\nTarget: 90%.")


def print_published_comparison(options):
    """Print the RMSE and coverage on Colangelo and Lee's design, where E[Y(0)] = 0."""
    results, names = [], [*range(100)]
    for rng in np.random.default_rng(options.seed).spawn(options.replications):
        innovations = rng.normal(size=(101, options.rows))
        noise = rng.normal(size=(2, options.rows))
        x = (innovations[1:] + innovations[:-1]) / 2**0.5  # adjacent columns have correlation 0.5
        index = np.arange(1, 101) ** -2.0 @ x
        w = ndtr(3 * index) + 0.75 * noise[0] - 0.5
        y = 1.2 * w + w**2 + w * x[0] + 1.2 * index + (0.5 + ndtr(x[0])) * noise[1]
        frame = pd.DataFrame(x.T).assign(w=w, y=y)
        mean = (
            learn_report(frame, covariates=names, policy_features=[0]).dose_response([0]).estimate
        )
        results.append([mean.value[0], abs(mean.value[0]) <= mean.interval()[1][0] - mean.value[0]])
    errors, covers = np.transpose(results)
    mse = estimate_mean(errors**2)
    rmse = Mean(mse.value**0.5, mse.std_error / (2 * mse.value**0.5))
    print("RMSE", format_estimate(rmse), "coverage", format_estimate(estimate_mean(covers)))
    print("Their lasso's RMSE is 0.094 at 1,000 rows and 0.034 at 10,000.")


def print_level_table(options):
    """Compare `levels="auto"` with binning the dose into nine arms, each labeled by its median."""
    test_frame, compute_mean_outcome = make_two_group_frame(np.random.default_rng(0), 100_000)
    baseline_value, best_value = (
        compute_mean_outcome(test_frame, w).mean()
        for w in (test_frame.w, np.where(test_frame.c > 0, 6, 4))
    )
    results = []
    for rng in np.random.default_rng(options.seed).spawn(options.replications):
        frame, tree_options = (
            make_two_group_frame(rng, options.rows)[0],
            {"depth": 2, "shrink": True},
        )
        report = learn_report(frame, levels="auto", **tree_options)
        arms = frame.w.groupby(pd.qcut(frame.w, 9), observed=True).transform("median")
        binned = learn_report(frame.assign(w=arms), kind="actions", **tree_options)
        level_value, binned_value = (
            compute_mean_outcome(test_frame, rule.predict(test_frame)).mean()
            for rule in (report, binned)
        )
        low, high = report.gain.interval()
        gain_metrics = (
            (level_value - baseline_value) / (best_value - baseline_value),
            low <= level_value - baseline_value <= high,
        )
        results.append([*gain_metrics, best_value - level_value, best_value - binned_value])
    print_header("share of the best gain", "covers its own", "regret", "regret with arms")
    print_row(*(format_estimate(estimate_mean(metric)) for metric in np.transpose(results)))


def print_payoff_table(options):
    """Compare the regret of `payoff=` with that of using revenue as the outcome."""
    test_frame, revenue = make_pricing_frame(np.random.default_rng(0), 100_000)
    gains = np.transpose(
        [
            revenue(test_frame, s * test_frame.w) - revenue(test_frame, test_frame.w)
            for s in (1, 0.9, 1.1)
        ]
    )
    best_value = float(jp.fit_tree(test_frame[COVARIATES].to_numpy(), gains, progress=False).value)
    arguments, results = {"shifts": ["-10%", "10%"], "depth": 2, "shrink": True}, []
    for rng in np.random.default_rng(options.seed).spawn(options.replications):
        frame = make_pricing_frame(rng, options.rows)[0]
        reports = [learn_report(frame, payoff=operator.mul, **arguments)]
        reports += [learn_report(frame.assign(y=frame.w * frame.y), **arguments)]
        means = [revenue(test_frame, report.policy.doses(test_frame)).mean() for report in reports]
        results.append(
            [*(best_value + revenue(test_frame, test_frame.w).mean() - means), means[0] - means[1]]
        )
    print_header("regret with payoff=", "with revenue as the outcome", "difference")
    print_row(*(format_estimate(estimate_mean(metric)) for metric in np.transpose(results)))


def main():
    tables = {
        "curves": print_curve_table,
        "rules": print_rule_table,
        "published": print_published_comparison,
        "levels": print_level_table,
        "payoffs": print_payoff_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--replications", type=int, default=100)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
