"""Timing, memory measurement and Markdown table output for the benchmarks."""

import math
import multiprocessing
import os
import platform
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    """The `first` call's seconds, the median seconds of `warm` calls, and the last `result`."""

    first: float
    warm: float
    result: Any


def time_calls(function, min_seconds=1.0, max_warm_calls=15):
    """Time the first call of `function`, then repeat it for about `min_seconds`.

    There is at least one warm call, and there are at most `max_warm_calls`.
    """
    durations = []
    while len(durations) < 2 or (
        len(durations) <= max_warm_calls and sum(durations[1:]) < min_seconds
    ):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return Timing(durations[0], statistics.median(durations[1:]), result)


def run_in_subprocess(function, *arguments):
    """Return `function(*arguments)` from a new process, to isolate compilation and peak memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def describe_machine():
    import jax

    versions = f"jax {jax.__version__}, Python {platform.python_version()}"
    return f"{versions}, {jax.devices()[0].device_kind}, {len(os.sched_getaffinity(0))} cores"


def print_header(*names):
    print(f"\n{run_in_subprocess(describe_machine)}\n")
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    """Print `cells` as a Markdown table row, with floats to three significant digits."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


class Mean(NamedTuple):
    value: float
    std_error: float


def estimate_mean(values):
    """Return the mean of `values` and its standard error."""
    values = np.asarray(values, float)
    return Mean(values.mean(), values.std(ddof=1) / math.sqrt(len(values)))


def format_estimate(estimate):
    """Format `estimate` as "value ± standard error", to two significant digits of the error."""
    value, error = float(estimate.value), float(estimate.std_error)
    if math.isnan(value):
        return "-"
    decimals = max(1 - math.floor(math.log10(error)), 0) if error > 0 else 3
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"
