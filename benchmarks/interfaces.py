"""Time each feature in each interface: `python -m benchmarks.interfaces TABLE [FILTER ...]`.

A `make_*_job` function prepares its inputs and returns the zero-argument callable that is timed.
"""

import argparse
import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import pandas as pd

import jaxpolicy as jp
from benchmarks.measure import (
    get_peak_gigabytes,
    print_header,
    print_row,
    run_in_subprocess,
    time_calls,
)

_BATCH_SIZE = 4


def make_sample(row_count, column_count, seed=0):
    """Return a dict of covariates, a dose, a binary treatment, an instrument and outcomes.

    The covariates include skewed, discrete and normal columns.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    x[:, 1], x[:, 2] = np.exp(x[:, 1]), np.round(2 * x[:, 2])
    z = 1.0 * (rng.random(row_count) < 0.4)
    dose = np.tanh(x[:, 0]) + z + rng.normal(size=row_count)
    effect = np.sin(x[:, 0]) + 0.3 * (x[:, 2] > 0) - 0.2
    y = effect * dose + np.log1p(x[:, 1]) + rng.normal(size=row_count)
    rewards = np.c_[np.zeros(row_count), effect + 2 * rng.normal(size=row_count)]
    return {"x": x, "dose": dose, "treated": 1.0 * (dose > 0.6), "z": z, "y": y, "rewards": rewards}


def compute_known_scores(key, data):
    """Return action scores for the randomized treatment `data["z"]`, with no nuisance fits."""
    means = np.zeros((len(data["x"]), 2))
    return jp.action_scores(
        key, data["x"], data["z"], data["y"], propensities=0.4, outcome_means=means
    )


def compute_honest_gain(key, data):
    scores, x = compute_known_scores(key, data), jp.rank_features(data["x"])
    return jp.honest_value(
        lambda training_weights: jp.fit_tree(x, scores, weights=training_weights).predict(x), scores
    ).gain


NETWORK_MODELS = {"outcome_model": jp.TrainedOutcome(), "riesz_model": jp.TrainedRiesz()}
CORE_FUNCTIONS = {
    "dose_scores": lambda key, data: (
        jp.dose_scores(key, data["x"], data["dose"], data["y"]).rewards
    ),
    "action_scores": lambda key, data: (
        jp.action_scores(key, data["x"], data["treated"], data["y"]).rewards
    ),
    "instrument_scores": lambda key, data: (
        jp.instrument_scores(key, data["x"], data["treated"], data["y"], data["z"]).rewards
    ),
    "dose_scores, networks": lambda key, data: (
        jp.dose_scores(key, data["x"], data["dose"], data["y"], **NETWORK_MODELS).rewards
    ),
    "fit_tree": lambda key, data: jp.fit_tree(data["x"], data["rewards"], progress=False).value,
    "train_policy, soft tree": lambda key, data: (
        jp.train_policy(
            key, jp.SoftTree.random(key, data["x"]), data["x"], data["rewards"]
        ).parameters
    ),
    "fit_policy": lambda key, data: jp.fit_policy(key, data["x"], data["rewards"], progress=False),
    "honest_value": compute_honest_gain,
    "uniform_bound, 20 draws": lambda key, data: (
        jp.uniform_bound(
            key, data["x"], compute_known_scores(key, data), draws=20, progress=False
        ).lower_bound
    ),
}


def make_core_job(name, interface, row_count, column_count):
    function = CORE_FUNCTIONS[name]
    key = jax.random.key(0)
    data = make_sample(row_count, column_count)
    if interface == "vmap":
        key, seeds = jax.random.split(key, _BATCH_SIZE), range(_BATCH_SIZE)
        data = jax.tree.map(
            lambda *a: np.stack(a), *(make_sample(row_count, column_count, s) for s in seeds)
        )
        function = jax.vmap(function)
    function = function if interface == "eager" else jax.jit(function)
    return lambda: jax.block_until_ready(function(key, data))


def make_gradient_job(row_count, column_count):
    data = make_sample(row_count, column_count)

    def estimate_effect(*inputs):
        return jp.average_effect(jp.dose_scores(jax.random.key(0), *inputs)).value

    gradient = jax.jit(jax.grad(estimate_effect, (0, 1, 2)))
    return lambda: jax.block_until_ready(gradient(data["x"], data["dose"], data["y"]))


def make_study(row_count, column_count, kind="dose", label_count=0, arm_count=0, seed=0):
    """Return a frame for the study type `kind`, and the keyword arguments for `learn_policy`."""
    data, rng = make_sample(row_count, column_count, seed), np.random.default_rng(seed + 1)
    frame = pd.DataFrame(data["x"]).add_prefix("x")
    if label_count:
        frame["region"] = rng.choice([f"region {k}" for k in range(label_count)], row_count)
    arguments = {"outcome": "y", "treatment": "w", "covariates": list(frame), "progress": False}
    w = data["dose" if kind in ("dose", "15 levels") else "treated"]
    if arm_count:
        w = rng.choice([f"arm {k}" for k in range(arm_count)], row_count)
    frame = frame.assign(w=w, y=data["y"], z=data["z"])
    match kind:
        case "instrument":
            arguments["instrument"] = "z"
        case "15 levels":
            arguments["levels"] = frame.w.quantile(np.linspace(0.05, 0.95, 15)).round(2)
        case "censored":
            event_time = np.exp(frame.y / 3)
            censoring_time = np.random.default_rng(2).exponential(6, row_count)
            frame = frame.assign(
                y=np.minimum(event_time, censoring_time), event=event_time <= censoring_time
            )
            arguments |= {"event": "event", "horizon": 3}
    return frame, arguments


def make_report_job(*shape, **options):
    frame, arguments = make_study(*shape, **options)
    return lambda: str(jp.learn_policy(frame, **arguments))


def make_report_method_job(method, row_count):
    frame, arguments = make_study(row_count, 8)
    call = getattr(jp.learn_policy(frame, **arguments), method)
    inputs = {"evaluate": [frame], "predict_effects": [frame], "allocate": [frame, 0.3]}
    inputs |= {"effects_by": ["x0"], "projection": [["x0", "x1"]], "allocation_gains": [0.3]}
    return partial(call, *inputs.get(method, []))


def make_varying_length_job():
    """Return a job that fits 20 frames of about 4,000 to 4,400 rows, with new lengths per call."""
    frame, arguments = make_study(4400, 8, "binary")
    offsets = iter(range(20))

    def fit_frames():
        for row_count in range(4000 + next(offsets), 4400, 20):
            jp.learn_policy(frame[:row_count], **arguments).predict(frame[:row_count])

    return fit_frames


def make_varying_shape_job():
    def fit_frames():
        rng = np.random.default_rng(0)
        for kind in ["dose", "binary"] * 150:
            make_report_job(rng.integers(300, 3000), rng.integers(3, 12), kind)()

    return fit_frames


def make_predict_job(library):
    rng, row_count = np.random.default_rng(0), 10_000_000
    if library == "NumPy":
        data = make_sample(2000, 10)
        tree, x = jp.fit_tree(data["x"], data["rewards"]), rng.normal(size=(row_count, 10))
        return lambda: tree.predict(x).block_until_ready()
    frame, arguments = make_study(2000, 3, "binary", label_count=5)
    frame["y"] = frame.w * np.where(frame.region < "region 2", frame.x0, frame.x2) * 9 + frame.y
    policy = jp.learn_policy(frame, **arguments).policy
    assert "region" in str(policy)
    frame = frame[arguments["covariates"]].iloc[rng.integers(2000, size=row_count)]
    if library != "pandas":
        import polars

        frame = polars.from_pandas(frame)
        frame = frame.to_arrow() if library == "Arrow" else frame
    return lambda: policy.predict(frame)


def make_import_job(module):
    return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


REPORT_METHODS = (
    "evaluate",
    "cost_curve",
    "budget_curve",
    "qini_curve",
    "stability",
    "bounds",
    "dose_response",
    "sensitivity",
    "balance",
    "effects_by",
    "projection",
    "predict_effects",
    "allocate",
    "allocation_gains",
    "targeting_test",
)
TABLES = {
    "core": {
        f"{name} | {interface} | {row_count:,} x {column_count}": partial(
            make_core_job, name, interface, row_count, column_count
        )
        for name in CORE_FUNCTIONS
        for row_count, column_count in [(1500, 5), (40_000, 12)]
        for interface in ["eager", "jit", "vmap"][: 3 if row_count < 10_000 else 2]
    }
    | {
        f"dose_scores | jit of grad | {n:,} x 5": partial(make_gradient_job, n, 5)
        for n in (1500, 40_000)
    },
    "frames": {
        **{
            f"{k}, 5,000 x 8": partial(make_report_job, 5000, 8, k)
            for k in ("dose", "binary", "instrument", "censored", "15 levels")
        },
        "dose, 50,000 x 8": partial(make_report_job, 50_000, 8),
        "dose, 5,000 x 80": partial(make_report_job, 5000, 80),
        **{
            f"dose, and {k} categories": partial(make_report_job, 5000, 8, label_count=k)
            for k in (8, 80)
        },
        **{f"{k} actions": partial(make_report_job, 5000, 8, arm_count=k) for k in (3, 30)},
        "20 frames of 4,000 to 4,400 rows": make_varying_length_job,
        **{
            f"report.{method}, 5,000 x 8": partial(make_report_method_job, method, 5000)
            for method in REPORT_METHODS
        },
        **{
            f"predict, 10,000,000 rows of {library}": partial(make_predict_job, library)
            for library in ("NumPy", "pandas", "Polars", "Arrow")
        },
        **{f"import {module}": partial(make_import_job, module) for module in ("jax", "jaxpolicy")},
    },
    "huge": {
        **{
            f"{k}, 2,000,000 x 10": partial(make_report_job, 2_000_000, 10, k)
            for k in ("dose", "binary")
        },
        **{
            f"{k}, 500,000 x 8": partial(make_report_job, 500_000, 8, k)
            for k in ("dose", "binary", "censored", "15 levels")
        },
        **{
            f"report.{k}, 100,000 x 8": partial(make_report_method_job, k, 100_000)
            for k in REPORT_METHODS
        },
        "binary, 10,000,000 x 10": partial(make_report_job, 10_000_000, 10, "binary"),
        "300 frames of differing shapes": make_varying_shape_job,
    },
}


def measure_job(table, name):
    """Return the first-call seconds, warm seconds and peak gigabytes of job `name` in `table`."""
    call = TABLES[table][name]()
    if table == "huge":  # compile time is negligible, so one call suffices
        start = time.perf_counter()
        call()
        return time.perf_counter() - start, "-", get_peak_gigabytes()
    return *time_calls(call)[:2], get_peak_gigabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("filters", nargs="*", default=[""])
    options = parser.parse_args()
    headers = ["function", "interface", "size"] if options.table == "core" else ["task"]
    print_header(*headers, "first (s)", "warm (s)", "peak memory (GB)")
    for name in TABLES[options.table]:
        if any(pattern in name for pattern in options.filters):
            print_row(name, *run_in_subprocess(measure_job, options.table, name))


if __name__ == "__main__":
    main()
