"""Compare with grf and EconML on binary treatments.

Usage: `python -m benchmarks.binary TABLE [filter ...]`
"""

import argparse
import functools

import jax
import numpy as np
import pandas as pd

import jaxpolicy as jp
from benchmarks import peers
from benchmarks.binary_designs import AVERAGE_EFFECT, DESIGNS
from benchmarks.measure import (
    Mean,
    estimate_mean,
    format_estimate,
    print_header,
    print_row,
    run_in_subprocess,
    time_calls,
)
from benchmarks.real_data import STUDIES

PEERS = {"grf": peers.fit_grf, "econml": peers.fit_econml}
POLICY_FEATURE_COUNT = 8


def fit_jaxpolicy(data, test_x):
    """Estimate the average effect in `data`, fit a tree, and predict actions for `test_x`."""
    scores = jp.action_scores(jax.random.key(0), data.x, data.w, data.y, clusters=data.clusters)
    effect = jp.average_effect(scores)
    actions = jp.fit_tree(data.x[:, : test_x.shape[1]], scores).predict(test_x)
    # The target is the mean effect over all rows, so correct for any rows excluded by trimming.
    value = effect.value - data.effect[np.asarray(scores.population)].mean() + data.effect.mean()
    margin = effect.interval()[1] - effect.value
    return peers.FitResult(np.nan, float(value), float(margin / 1.96), np.asarray(actions))


def print_accuracy_table(options):
    print_header("design", "method", "replications", "coverage", "RMSE", "regret", "refused")
    for name, design in DESIGNS.items():
        if not any(pattern in name for pattern in options.filters):
            continue
        test_data = design(np.random.default_rng([options.seed, 1]), 50_000)
        best_value = jp.fit_tree(
            test_data.x[:, :POLICY_FEATURE_COUNT], np.outer(test_data.effect, [0, 1])
        ).value
        for method_name, method in ({"jaxpolicy": fit_jaxpolicy} | PEERS).items():
            replication_count = (
                options.replications if method is fit_jaxpolicy else options.peer_replications
            )
            results, failure_count = [], 0
            for index in range(replication_count):
                data = design(np.random.default_rng([options.seed, 0, index]), 4000)
                try:
                    result = method(data, test_data.x[:, :POLICY_FEATURE_COUNT])
                except ValueError:
                    failure_count += 1
                    continue
                if result:
                    error = result.effect - AVERAGE_EFFECT
                    value = (result.actions * test_data.effect).mean()
                    covers = (
                        abs(error) < 1.96 * result.std_error if result.std_error > 0 else np.nan
                    )
                    results.append((covers, error**2, best_value - value))
            if results:
                coverage, mse, regret = map(estimate_mean, np.transpose(results))
                rmse = Mean(mse.value**0.5, mse.std_error / 2 / mse.value**0.5)
                cells = map(format_estimate, [coverage, rmse, regret])
                print_row(name, method_name, replication_count, *cells, failure_count)
    print("\nTarget: coverage of 0.9. Regret is against the best tree of depth 2.")


def print_real_data_table(options):
    print_header("data", "estimate (s.e.)", "grf", "distance in grf's s.e.", "ratio of s.e.")
    for name, (load, arguments, value, std_error) in STUDIES.items():
        effect = jp.learn_policy(load(), **arguments, seed=options.seed).effect
        estimate_text = f"{effect.value:.3g} ({effect.std_error:.3g})"
        ratios = float(abs(effect.value - value) / std_error), float(effect.std_error / std_error)
        print_row(name, estimate_text, f"{value} ({std_error})", *ratios)
    print("\nTarget, for treatments with two values: a distance of 1.5 and a ratio of 1.25.")


def time_jaxpolicy(data, use_frame_api):
    call = functools.partial(fit_jaxpolicy, data, data.x)
    if use_frame_api:
        frame = pd.DataFrame(data.x).assign(w=data.w, y=data.y)
        arguments = {"outcome": "y", "treatment": "w", "covariates": range(data.x.shape[1])}
        call = functools.partial(jp.learn_policy, frame, **arguments)
    return time_calls(call)[:2]


def print_speed_table(options):
    print_header("design", "method", "first (s)", "warm (s)", "fastest peer / warm")
    for name in "smooth", "stepped":
        data = DESIGNS[name](np.random.default_rng(options.seed), 5000)
        peer_seconds = {
            peer: result.seconds for peer, fit in PEERS.items() if (result := fit(data, data.x))
        }
        for method, use_frame_api in ("action_scores, fit_tree", False), ("learn_policy", True):
            first, warm = run_in_subprocess(time_jaxpolicy, data, use_frame_api)
            print_row(name, method, first, warm, min(peer_seconds.values(), default=np.nan) / warm)
        for peer, seconds in peer_seconds.items():
            print_row(name, peer, "", seconds, "")
    print("\nTarget: 10 times the fastest peer when warm, and no slower on the first call.")


def main():
    tables = {
        "accuracy": print_accuracy_table,
        "real-data": print_real_data_table,
        "speed": print_speed_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--peer-replications", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
