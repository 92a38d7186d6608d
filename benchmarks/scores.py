"""Time the scores against 5-fold AIPW on LightGBM: `python -m benchmarks.scores [filter ...]`."""

import argparse
import functools
import time

import jax
import numpy as np
import pandas as pd

import jaxpolicy as jp
from benchmarks import peers
from benchmarks.interfaces import make_sample
from benchmarks.measure import (
    get_peak_gigabytes,
    print_header,
    print_row,
    run_in_subprocess,
    time_calls,
)

COLUMN_COUNT = 10


def make_scoring_job(row_count):
    """Return a callable that estimates the average derivative on `row_count` simulated rows."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, COLUMN_COUNT))
    w = x[:, 0] + rng.normal(size=row_count)
    y = 1.0 * (w + x[:, 0] * x[:, 1] + rng.normal(size=row_count) > 0)
    return lambda: float(jp.average_effect(jp.dose_scores(jax.random.key(0), x, w, y)).value)


def make_binary_data(row_count, column_count):
    data = make_sample(row_count, column_count)
    return data["x"], data["treated"], data["y"]


def make_multi_action_data(row_count, column_count, action_count):
    x, _, y = make_binary_data(row_count, column_count)
    return x, np.random.default_rng(1).integers(action_count, size=row_count), y


def load_hillstrom(path):
    frame = pd.read_csv(path)
    covariates = ["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]
    x = pd.get_dummies(frame[covariates]).to_numpy(float)
    return x, pd.factorize(frame.segment)[0], frame.visit.to_numpy(float)


SHAPES = (5000, 8), (5000, 80), (30_000, 25), (200_000, 12), (2_000_000, 10)
CASES = {f"{n:,} x {d}": functools.partial(make_binary_data, n, d) for n, d in SHAPES}
CASES["5,000 x 8, 30 actions"] = functools.partial(make_multi_action_data, 5000, 8, 30)


def measure_case(load):
    """Return the table cells for the data from `load()`: times, peak memory and speedup."""
    x, w, y = load()

    def compute_scores():
        return jp.action_scores(jax.random.key(0), x, w, y, int(w.max()) + 1)

    if len(x) < 1e6:
        first_seconds, warm_seconds, _ = time_calls(compute_scores)
    else:  # compile time is negligible, so one call suffices
        first_seconds = warm_seconds = time_single_call(compute_scores)
    gigabytes = get_peak_gigabytes()
    if peers.compute_lightgbm_scores(x[:500, :2], np.arange(500) % 2, y[:500]) is None:
        return first_seconds, warm_seconds, gigabytes, "-", "-"
    lightgbm_seconds = time_single_call(lambda: peers.compute_lightgbm_scores(x, w, y))
    return first_seconds, warm_seconds, gigabytes, lightgbm_seconds, lightgbm_seconds / warm_seconds


def time_single_call(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--hillstrom", help="the file of Kevin Hillstrom's e-mail experiment")
    options, cases = parser.parse_args(), dict(CASES)
    if options.hillstrom:
        cases["Hillstrom"] = functools.partial(load_hillstrom, options.hillstrom)
    print_header("data", "first (s)", "warm (s)", "peak memory (GB)", "LightGBM (s)", "ratio")
    for name, load in cases.items():
        if any(pattern in name for pattern in options.filters):
            print_row(name, *run_in_subprocess(measure_case, load))
    print("\nTarget: a ratio of 2.")


if __name__ == "__main__":
    main()
