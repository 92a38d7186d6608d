"""Time the tree search against peer solvers: `python -m benchmarks.search TABLE [filter ...]`.

Each time covers the public call, from NumPy input to a fitted tree, in a new process.
"""

import argparse
import statistics
from typing import NamedTuple

import jax
import numpy as np

import jaxpolicy as jp
from benchmarks import peers
from benchmarks import tree_cases as cases
from benchmarks.measure import (
    get_peak_gigabytes,
    print_header,
    print_row,
    run_in_subprocess,
    time_calls,
)


class Measurement(NamedTuple):
    first_seconds: float
    warm_seconds: float
    reward: float
    gigabytes: float


def measure_search(case, seed, min_leaf_fraction=0, missing_fraction=0):
    """Time `jp.fit_tree` on `case`, with optional minimum leaf size and missing values."""
    x, rewards = case.load(seed)
    if missing_fraction:
        x[np.random.default_rng(seed).random(x.shape) < missing_fraction] = np.nan
    min_leaf_size = max(round(min_leaf_fraction * len(x)), 1)
    first_seconds, warm_seconds, tree = time_calls(
        lambda: jax.block_until_ready(
            jp.fit_tree(x, rewards, case.depth, min_leaf_size, progress=False)
        )
    )
    assert tree.certified
    return Measurement(
        first_seconds,
        warm_seconds,
        cases.compute_total_reward(rewards, tree.predict(x)),
        get_peak_gigabytes(),
    )


def print_peer_table(named_cases, seed, solvers=(peers.solve_fastpolicytree, peers.solve_streed)):
    """Print each case's search time, optimality and speedup over the fastest of `solvers`."""
    print_header(
        "case", "first (s)", "warm (s)", "optimal", "fastest peer", "its time (s)", "ratio"
    )
    ratios = []
    for name, case in named_cases.items():
        measurement = run_in_subprocess(measure_search, case, seed)
        x, rewards = case.load(seed)
        reward_tolerance = cases.compute_tolerance(rewards)
        reference_rewards = [case.optimum] if case.optimum and seed == 0 else []
        peer_times = []
        for solver in solvers:
            if result := solver(x, rewards, case.depth):
                reference_rewards.append(cases.compute_total_reward(rewards, result[1]))
                suffix = (
                    " (misses the optimum)"
                    if reference_rewards[-1] < measurement.reward - reward_tolerance
                    else ""
                )
                peer_times.append((result[0], solver.__name__.removeprefix("solve_") + suffix))
        optimal = (
            measurement.reward >= max(reference_rewards) - reward_tolerance
            if reference_rewards
            else "unknown"
        )
        seconds, peer = min(peer_times, default=(np.nan, "none installed"))
        ratios.append(seconds / measurement.warm_seconds)
        print_row(
            name,
            measurement.first_seconds,
            measurement.warm_seconds,
            optimal,
            peer,
            seconds,
            ratios[-1],
        )
    print(
        f"\nRatio: geometric mean {statistics.geometric_mean(ratios):.3g}, least {min(ratios):.3g}"
    )


def print_contree_table(named_cases, seed):
    print_peer_table(named_cases, seed, [peers.solve_contree])


def print_scale_table(named_cases, seed):
    print_header("case", "first (s)", "warm (s)", "peak memory (GB)")
    for name, case in named_cases.items():
        measurement = run_in_subprocess(measure_search, case, seed)
        print_row(name, measurement.first_seconds, measurement.warm_seconds, measurement.gigabytes)


def print_option_table(named_cases, seed):
    """Print each case's slowdown with a minimum leaf size, and with missing values."""
    print_header(
        "case", "warm (s)", "leaves of 5%: ratio", "first (s)", "10% missing: ratio", "first (s)"
    )
    for name, case in named_cases.items():
        default, leaves, missing = (
            run_in_subprocess(measure_search, case, seed, *fractions)
            for fractions in [(0, 0), (0.05, 0), (0, 0.1)]
        )
        ratios = (
            leaves.warm_seconds / default.warm_seconds,
            missing.warm_seconds / default.warm_seconds,
        )
        print_row(
            name,
            default.warm_seconds,
            ratios[0],
            leaves.first_seconds,
            ratios[1],
            missing.first_seconds,
        )


TABLES = {
    "standard": (
        print_peer_table,
        cases.STANDARD_CASES,
        "ratio of 50 in geometric mean, and 10 in each case",
    ),
    "held-out": (print_peer_table, cases.HELD_OUT_CASES, "as for the standard cases"),
    "contree": (print_contree_table, cases.ZERO_ONE_CASES, "ratio of 2"),
    "scale": (
        print_scale_table,
        cases.LARGE_CASES,
        "dose in 15 s and 2 GB; noise: 10 times the rows in 20 times the time",
    ),
    "options": (print_option_table, cases.STANDARD_CASES, "ratios of at most 3"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_table, named_cases, target = TABLES[options.table]
    selected_names = [
        name for name in named_cases if any(pattern in name for pattern in options.filters)
    ]
    print_table({name: named_cases[name] for name in selected_names}, options.seed)
    print(f"\nTarget: {target}. A first call takes 1 s at depth 2.")


if __name__ == "__main__":
    main()
