"""Compare with grf's causal survival forest: `python -m benchmarks.censoring`.

The first four designs are from Cui, Kosorok, Sverdrup, Wager and Zhu (2023).
"""

import argparse
import time

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import jaxpolicy as jp
from benchmarks import peers
from benchmarks.measure import estimate_mean, format_estimate, print_header, print_row

COVARIATES = list("abcde")
_TEST_ROW_COUNT, _QUANTILE_COUNT = 10_000, 300


def compute_beta_propensity(x):
    return (1 + stats.beta.pdf(x[0], 2, 4)) / 4


def compute_log_normal_quantile(u, x, w):
    is_low, root = x[0] < 0.5, np.sqrt(x[1])
    mean = -1.85 - 0.8 * is_low + 0.7 * root + 0.2 * x[2] + (0.7 - 0.4 * is_low - 0.4 * root) * w
    return np.exp(mean + stats.norm.ppf(u))


def sample_weibull_censoring(rng, x, w):
    is_low, root = x[0] < 0.5, np.sqrt(x[1])
    rate = np.exp(-1.75 - 0.5 * root + 0.2 * x[2] + (1.15 + 0.5 * is_low - 0.3 * root) * w)
    return np.sqrt(rng.exponential(1 / rate))


# Each design is (horizon, propensity, quantile function of the event time, censoring sampler).
DESIGNS = {
    "log-normal": (
        1.5,
        compute_beta_propensity,
        compute_log_normal_quantile,
        sample_weibull_censoring,
    ),
    "Cox": (
        2,
        compute_beta_propensity,
        lambda u, x, w: (np.log(u) / np.exp(x[0] + (x[1] - 0.5) * w)) ** 2,
        lambda rng, x, w: 3 * rng.random(len(w)),
    ),
    "Poisson": (
        15,
        compute_beta_propensity,
        lambda u, x, w: stats.poisson.ppf(u, x[1] ** 2 + x[2] + 6 + 2 * (x[0] ** 0.5 - 0.3) * w),
        lambda rng, x, w: rng.poisson(12 + np.logaddexp(0, x[2])),
    ),
    "short Poisson": (
        3,
        lambda x: expit(x[0]) * expit(x[1]),
        lambda u, x, w: stats.poisson.ppf(u, x[1] + x[2] + np.maximum(x[0] - 0.3, 0) * w),
        lambda rng, x, w: rng.poisson(1 + np.logaddexp(0, x[2])),
    ),
    "months": (
        24,
        lambda x: expit(2 * x[2] - 1),
        lambda u, x, w: np.ceil(-12 * np.log(u) * np.exp(x[2] + 1.5 * (x[0] - 0.4) * w)),
        lambda rng, x, w: rng.geometric(0.01 + 0.05 * w * x[2] + 0.02 * x[0]),
    ),
}


def make_censored_frame(name, rng, row_count):
    """Return a frame of `row_count` right-censored observations from the design `name`."""
    _, propensity, event_quantile, sample_censoring = DESIGNS[name]
    x = rng.random((5, row_count))
    w = 1 * (rng.random(row_count) < propensity(x))
    event_times = event_quantile(rng.random(row_count), x, w)
    censoring_times = sample_censoring(rng, x, w)
    columns = {
        "w": w,
        "y": np.minimum(event_times, censoring_times),
        "event": event_times <= censoring_times,
    }
    return pd.DataFrame(dict(zip(COVARIATES, x, strict=True)) | columns)


def compute_true_effects(name, row_count=_TEST_ROW_COUNT):
    """Return a test frame for the design `name`, and its CATEs on restricted mean survival time."""
    (horizon, _, event_quantile, _), rng = DESIGNS[name], np.random.default_rng(0)
    x = stats.qmc.LatinHypercube(5, rng=rng).random(row_count).T
    u = (np.arange(_QUANTILE_COUNT)[:, None] + rng.random(row_count)) / _QUANTILE_COUNT
    means = [np.minimum(event_quantile(u, x, w), horizon).mean(axis=0) for w in (0, 1)]
    return pd.DataFrame(x.T, columns=COVARIATES), means[1] - means[0]


def learn_report(name, frame, **options):
    arguments = {"outcome": "y", "treatment": "w", "covariates": COVARIATES, "event": "event"}
    arguments |= {"horizon": DESIGNS[name][0], "progress": False}
    return jp.learn_policy(frame, **arguments | options)


def evaluate_design(name, options):
    """Return the coverage, regret and run time of each replication of the design `name`.

    The cost equals the average effect, so that the optimal policy is not constant.
    """
    test_frame, effects = compute_true_effects(name)
    cost, x, records = effects.mean(), test_frame.to_numpy(), []
    best_value = float(jp.fit_tree(x, np.outer(effects - cost, [0, 1]), progress=False).value)
    for index, rng in enumerate(np.random.default_rng(options.seed).spawn(options.replications)):
        frame, start = make_censored_frame(name, rng, options.rows), time.perf_counter()
        report = learn_report(name, frame, cost=cost)
        record, (low, high) = {"seconds": time.perf_counter() - start}, report.effect.interval()
        record |= {"covers": float(low <= cost <= high)}
        record["regret"] = best_value - np.mean(report.predict(test_frame) * (effects - cost))
        training_x, start = frame[COVARIATES].to_numpy(), time.perf_counter()
        arrays = training_x, *frame[["w", "y", "event"]].to_numpy(float).T, DESIGNS[name][0]
        if (
            index < options.peers
            and (scores := peers.compute_grf_survival_scores(*arrays)) is not None
        ):
            actions = jp.fit_tree(training_x, scores, cost=cost, progress=False).predict(x)
            record["grf's seconds"] = time.perf_counter() - start
            record["grf's regret"] = best_value - np.mean(np.asarray(actions) * (effects - cost))
        records.append(record)
    return pd.DataFrame(records)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--replications", type=int, default=100)
    parser.add_argument("--peers", type=int, default=8, help="replication count for grf")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_header("design", "coverage", "regret", "grf's regret", "warm (s)", "grf (s)")
    for name in DESIGNS:
        if not any(pattern in name for pattern in options.filters):
            continue
        records = evaluate_design(name, options)
        means = (
            format_estimate(estimate_mean(records[column].dropna())) if column in records else "-"
            for column in ("covers", "regret", "grf's regret")
        )
        print_row(name, *means, *map(float, records.filter(like="seconds").median()))


if __name__ == "__main__":
    main()
