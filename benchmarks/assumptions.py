"""Measure robustness to missing outcomes and confounding: `python -m benchmarks.assumptions`."""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxpolicy as jp
from benchmarks.measure import estimate_mean, format_estimate, print_header, print_row


def learn_report(frame, **options):
    arguments = {"outcome": "y", "treatment": "w", "covariates": ["a", "b"], "depth": 1}
    return jp.learn_policy(frame, **arguments | options, progress=False)


def make_missing_outcome_frame(rng, row_count):
    """Return a frame whose average effect is 1 and in which a third of the outcomes are missing.

    The probability of a missing outcome increases with the CATE.
    """
    a, b, noise = rng.normal(size=(3, row_count))
    w = rng.random(row_count) < expit(0.6 * b)
    y = b + w * (1 + a) + noise
    is_missing = rng.random(row_count) < expit(a + 0.5 * w - 1.1)
    return pd.DataFrame({"a": a, "b": b, "w": w, "y": np.where(is_missing, np.nan, y)})


def make_confounded_dose_frame(rng, row_count):
    """Return a frame with an unobserved confounder and a dose whose slope is 0.5 + sign(a).

    Both sensitivity parameters are 1/11: the Riesz representer's variance is 1 with the confounder
    and 1/1.1 without it.
    """
    a, b, confounder, *noise = rng.normal(size=(5, row_count))
    w = 3 + b + 0.1**0.5 * confounder + noise[0]
    y = (0.5 + np.sign(a)) * w + b + 0.11**0.5 * confounder + noise[1]
    return pd.DataFrame({"a": a, "b": b, "w": w, "y": y})


def make_confounded_offer_frame(rng, row_count):
    """Return a frame in which an unobserved binary confounder doubles or halves the odds of `w`.

    The CATE is 1 where a > 1, and -0.3 elsewhere.
    """
    a, b, noise = rng.normal(size=(3, row_count))
    confounder = rng.choice([-1, 1], row_count)
    w = rng.random(row_count) < expit(0.5 * b + np.log(2) * confounder)
    y = b + confounder + w * compute_offer_effect(a) + 0.5 * noise
    return pd.DataFrame({"a": a, "b": b, "w": w, "y": y})


def compute_offer_effect(a):
    return np.where(a > 1, 1, -0.3)


def run_replication(rng, row_count):
    """Run one replication with `row_count` rows, and return whether each check passed."""

    def is_covered(interval, truth):
        return bool(interval[0] <= truth <= interval[1])

    frame = make_missing_outcome_frame(rng, row_count)
    adjusted, dropped = learn_report(frame, missing_outcomes="adjust"), learn_report(frame.dropna())
    report = learn_report(make_confounded_dose_frame(rng, row_count), directions=["raise"])
    bounds = report.sensitivity(1 / 11, 1 / 11)
    offers, test_frame = (
        make_confounded_offer_frame(rng, row_count),
        make_confounded_offer_frame(rng, 50_000),
    )
    default, robust = learn_report(offers), learn_report(offers, odds_ratio=2.1)

    def has_nonnegative_gain(report):
        return np.mean(report.predict(test_frame) * compute_offer_effect(test_frame.a)) >= 0

    return {
        "the rule for the worst case does no harm": has_nonnegative_gain(robust),
        "the plain rule does no harm": has_nonnegative_gain(default),
        "missing outcomes, adjusted for": is_covered(adjusted.effect.interval(), 1),
        "missing outcomes, dropped": is_covered(dropped.effect.interval(), 1),
        "hidden confounder, the effect's limits": is_covered(bounds.effect.limits, 0.5),
        "hidden confounder, the gain's limits": is_covered(bounds.gain.limits, 0.75),
        "hidden confounder, ignored": is_covered(report.effect.interval(), 0.5),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=100)
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args()
    generators = np.random.default_rng(0).spawn(options.replications)
    print_header("case", "share of samples")
    for name, passed in pd.DataFrame(
        [run_replication(g, options.rows) for g in generators]
    ).items():
        print_row(name, format_estimate(estimate_mean(passed)))


if __name__ == "__main__":
    main()
