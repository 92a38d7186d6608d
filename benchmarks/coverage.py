"""Measure the coverage of the default intervals: `python -m benchmarks.coverage [filter ...]`."""

import argparse

import jax
import jax.numpy as jnp

import jaxpolicy as jp
from benchmarks.measure import format_estimate, print_header, print_row
from benchmarks.ordinary_designs import DESIGNS
from jaxpolicy.backend.loops import stack_trees

MIN_COVERAGE = 0.9


def run_trial(key, design, n):
    """Return the estimated average derivative on `n` rows of `design`, and the oracle estimate."""
    data_key, fit_key = jax.random.split(key)
    x, w, y, true_scores = design(data_key, n)
    oracle = jp.Estimate(true_scores.mean(), true_scores.std() / jnp.sqrt(n), jnp.int32(0))
    return jp.average_effect(jp.dose_scores(fit_key, x, w, y)), oracle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_header("design", "coverage", "bias", "RMSE", "RMSE of true scores", "S", "failed", "met")
    for name, design in DESIGNS.items():
        if not any(pattern in name for pattern in options.filters):
            continue
        keys = jax.random.split(jax.random.key(options.seed), options.replications)
        # Eager calls avoid one compilation per design.
        results = stack_trees(run_trial(key, design, options.rows) for key in keys)
        truth = design.compute_average_derivative()
        summary, oracle = (jp.summarize(estimates, truth) for estimates in results)
        cells = map(
            format_estimate, [summary.coverage, summary.bias, summary.rmse, oracle.rmse, summary.s]
        )
        print_row(name, *cells, summary.failed, summary.coverage.value >= MIN_COVERAGE)


if __name__ == "__main__":
    main()
