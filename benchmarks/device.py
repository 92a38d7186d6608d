"""Compare an accelerator's results and times with the CPU's: `python -m benchmarks.device`."""

import argparse
import functools

import jax
import numpy as np

import jaxpolicy as jp
from benchmarks import tree_cases
from benchmarks.interfaces import make_study
from benchmarks.measure import print_header, print_row, run_in_subprocess, time_calls
from benchmarks.scores import make_scoring_job

_CPU_REPLICATION_COUNT = 20
_SEARCH_NAMES = "d2-dose-16200", "d2-20levels-100000x20", "d3-dose-1800", "d2-dose-1000000x10"


def make_search_job(name):
    case = (tree_cases.STANDARD_CASES | tree_cases.LARGE_CASES)[name]
    x, rewards = case.load()
    return lambda: jp.fit_tree(x, rewards, case.depth, progress=False).value


def make_report_job(row_count):
    frame, arguments = make_study(row_count, 10, kind="binary")
    return lambda: jp.learn_policy(frame, **arguments).gain.value


def make_monte_carlo_job(replication_count):
    """Return a study of `fit_policy` that gives the mean gain of the replications a CPU runs."""

    def run_trial(key):
        data_key, fit_key = jax.random.split(key)
        data = jp.designs.gaussian_dose(data_key, 1800)
        scores = jp.dose_scores(fit_key, data.x, data.w, data.y).with_cost(0.2)
        return jp.fit_policy(fit_key, data.x, scores).gain.value

    def run_study():
        count = _CPU_REPLICATION_COUNT if jax.default_backend() == "cpu" else replication_count
        gains = jp.monte_carlo(run_trial, jax.random.key(0), count, progress=False)
        return np.asarray(gains)[:_CPU_REPLICATION_COUNT].mean()

    return run_study


JOBS = {
    **{name: functools.partial(make_search_job, name) for name in _SEARCH_NAMES},
    "scores, 100,000 x 10": functools.partial(make_scoring_job, 100_000),
    "report, 1,000,000 x 10": functools.partial(make_report_job, 1_000_000),
    f"1,000 replications of fit_policy (CPU: {_CPU_REPLICATION_COUNT})": functools.partial(
        make_monte_carlo_job, 1000
    ),
}


def time_job(name, platform):
    jax.config.update("jax_platforms", platform)
    job = JOBS[name]()
    return time_calls(lambda: float(job()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""])
    filters = parser.parse_args().filters
    print_header("job", "first (s)", "warm (s)", "CPU first (s)", "CPU warm (s)", "difference")
    for name in JOBS:
        if any(part in name for part in filters):
            device, cpu = (run_in_subprocess(time_job, name, where) for where in (None, "cpu"))
            difference = abs(device.result / cpu.result - 1)
            print_row(name, device.first, device.warm, cpu.first, cpu.warm, difference)
    print("\nThe difference is the relative one between the two results.")
    print("Targets on an H100: d3-dose-1800 in 0.1 s, a million rows in 0.3 s, the study in 5 s.")


if __name__ == "__main__":
    main()
