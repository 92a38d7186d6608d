"""Measure coverage under non-smooth observed confounding: `python -m benchmarks.confounding`."""

import argparse

import numpy as np

import jaxpolicy as jp
from benchmarks.confounded_frames import BASE_CASES, HELD_OUT_CASES, VARIANT_CASES
from benchmarks.measure import (
    estimate_mean,
    format_estimate,
    print_header,
    print_row,
    run_in_subprocess,
)

_ORACLE_REPLICATION_COUNT = 2


def evaluate_case(case, covariates):
    """Return the effect's error, its interval's half-width and the population's fraction of rows.

    `learn_policy` adjusts `case` for `covariates`. The error is relative to the true average effect
    on the report's population.
    """
    arguments = {"outcome": "y", "treatment": "w", "covariates": covariates} | case.options
    report = jp.learn_policy(case.to_frame(), **arguments, depth=0, progress=False)
    value, high = (np.ravel(x)[-1] for x in (report.effect.value, report.effect.interval()[1]))
    truth = np.broadcast_to(case.effect, len(case.y))[report.population].mean()
    return value - truth, high - value, report.population.mean()


def evaluate_replications(make_case, options):
    """Return `evaluate_case`'s three metrics per replication, and the oracle's half-widths.

    The oracle adjusts for the true confounder.
    """
    generators = np.random.default_rng(options.seed).spawn(options.replications)
    cases = [make_case(rng, options.rows) for rng in generators]
    oracle_half_widths = [
        evaluate_case(case, ["confounder"])[1] for case in cases[:_ORACLE_REPLICATION_COUNT]
    ]
    return *np.transpose(
        [evaluate_case(case, [*case.covariates]) for case in cases]
    ), oracle_half_widths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--replications", type=int, default=25)
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_header("case", "covered", "error / s.e.", "width / confounder given", "population")
    for make_case in (*BASE_CASES, *VARIANT_CASES, *HELD_OUT_CASES):
        name = make_case.__name__.removeprefix("make_")
        if not any(pattern in name for pattern in options.filters):
            continue
        error, half_width, population_fraction, oracle_half_widths = run_in_subprocess(
            evaluate_replications, make_case, options
        )
        print_row(
            name.replace("_", " "),
            f"{np.sum(abs(error) <= half_width)} of {len(error)}",
            format_estimate(estimate_mean(1.96 * error / half_width)),
            float(half_width.mean() / np.mean(oracle_half_widths)),
            f"{population_fraction.mean():.0%}",
        )
    print("\nTargets: 88% covered, at no more than twice the width.")


if __name__ == "__main__":
    main()
