"""Measure a report's error rates, coverage and power: `python -m benchmarks.honesty STUDY`."""

import argparse
import functools

import jax
import numpy as np
import pandas as pd

import jaxpolicy as jp
from benchmarks import peers
from benchmarks.effect_designs import DESIGNS as EFFECTS
from benchmarks.measure import estimate_mean, format_estimate, print_header, print_row

_DRAW_COUNT = 99
_TEST_ROW_COUNT = 50_000


def as_frame(x, **columns):
    return pd.DataFrame(np.asarray(x)).assign(**{k: np.asarray(v) for k, v in columns.items()})


def learn_report(frame, seed, **options):
    covariates = [name for name in frame if isinstance(name, int)]
    return jp.learn_policy(
        frame,
        outcome="y",
        treatment="w",
        covariates=covariates,
        seed=seed,
        progress=False,
        **options,
    )


def make_constant_effect_frame(rng, n, effect=0.0):
    """Return a frame with a confounded binary treatment of constant `effect`, and its options."""
    x = rng.normal(size=(n, 4))
    w = rng.logistic(size=n) < x[:, 0] - 0.5
    return as_frame(x, w=w, y=x[:, 0] + abs(x[:, 1]) + effect * w + rng.normal(size=n)), {}


def make_subgroup_effect_frame(rng, n):
    """Return a frame whose CATE is positive in a subgroup and zero elsewhere, and its options.

    Treating every row is still optimal, which is the least favorable null for the targeting test.
    """
    frame, options = make_constant_effect_frame(rng, n)
    return frame.assign(y=frame.y + 2 * frame.w * (frame[2] > 0.7)), options


def make_null_dose_frame(rng, n):
    x = rng.normal(size=(n, 4))
    y = 1.0 * (rng.logistic(size=n) < x[:, 0] + x[:, 1] - 1.5)
    return as_frame(x, w=x[:, 0] + rng.normal(size=n), y=y), {}


def make_null_arms_frame(rng, n):
    """Return a frame with three cluster-randomized arms of zero effect, and its options.

    The outcomes are skewed and the sample weights are unequal.
    """
    cluster = np.arange(n) // 5
    x = np.c_[rng.normal(size=(n, 2)), rng.normal(size=(n, 2))[cluster]]
    y = x[:, 0] + rng.exponential(size=n) + rng.normal(size=n)[cluster]
    w = rng.choice(["a", "b", "c"], n)[cluster]
    frame = as_frame(x, w=w, y=y, shop=cluster, weight=rng.uniform(0.3, 1, n))
    return frame, {"clusters": "shop", "weights": "weight"}


# Each design is (frame generator, true effect of every action or NaN if heterogeneous).
NULL_DESIGNS = {
    "binary, confounded": (make_constant_effect_frame, 0.0),
    "dose, rare binary outcome": (make_null_dose_frame, 0.0),
    "three arms, clusters, weights": (make_null_arms_frame, 0.0),
    "binary, the same effect for all": (
        functools.partial(make_constant_effect_frame, effect=0.1),
        0.1,
    ),
    "binary, an effect on a few": (make_subgroup_effect_frame, np.nan),
}


def run_null_replication(name, seed, n=600):
    """Run one replication of the null design `name`, and return its metrics (NaN if skipped)."""
    make_frame, effect = NULL_DESIGNS[name]
    frame, options = make_frame(np.random.default_rng(seed), n)
    report = learn_report(frame, seed, **options)
    test = report.targeting_test(_DRAW_COUNT)
    leaf_effects = [estimate for leaf in report.leaves for estimate in leaf.effects.values()]
    return (
        np.nan if effect else report.gain.interval()[0] > 0,
        report.gain_over_best.interval()[0] > 0,
        test.targeting_pays <= 0.05,
        np.nan if np.isnan(effect) else test.effects_differ <= 0.05,
        np.nan
        if np.isnan(effect)
        else np.mean([estimate.low <= effect <= estimate.high for estimate in leaf_effects]),
        np.nan
        if seed % 4 or np.isnan(effect)
        else report.qini_curve().autoc.interval()[0] > 0,  # slow, so run on a subset of seeds
    )


def make_pricing_frame(design, key, n):
    data = design(key, n)
    truth = np.c_[np.zeros(n), data.derivative - 0.2]
    return as_frame(data.x, w=data.w, y=data.y), {"cost": 0.2, "directions": ["raise"]}, truth


def make_instrument_frame(key, n):
    data = jp.designs.instrument(key, n)
    frame = as_frame(data.x, w=data.w, y=data.y, z=data.z)
    return frame, {"instrument": "z"}, np.c_[np.zeros(n), data.effect]


def make_three_action_frame(key, n):
    data = jp.designs.three_actions(key, n)
    truth = np.asarray(data.means - data.means[:, :1])
    return as_frame(data.x, w=data.w, y=data.y), {"kind": "actions"}, truth


PUBLISHED_DESIGNS = {
    "(56)": functools.partial(make_pricing_frame, jp.designs.gaussian_dose),
    "(57)": functools.partial(make_pricing_frame, jp.designs.non_gaussian_dose),
    "instrument": make_instrument_frame,
    "three actions": make_three_action_frame,
}


@functools.cache
def get_test_population(name):
    """Return the covariates and true effects of a large test sample from the design `name`."""
    frame, _, truth = PUBLISHED_DESIGNS[name](jax.random.key(2**31 - 1), _TEST_ROW_COUNT)
    return frame[[name for name in frame if isinstance(name, int)]].to_numpy(float), truth


def run_published_replication(name, seed, n=1000):
    """Run one replication of the published design `name`, and return its coverage metrics."""
    frame, options, _ = PUBLISHED_DESIGNS[name](jax.random.key(seed), n)
    report, (x, truth) = learn_report(frame, seed, **options), get_test_population(name)

    def compute_true_value(tree):
        return truth[np.arange(len(x)), np.asarray(tree.predict(x))].mean()

    def is_covered(estimate, target):
        low, high = estimate.interval()
        return low <= target <= high

    learner = report._analysis.learner
    training_masks = [
        fold != k for fold in report._analysis.cross_validation.folds for k in range(3)
    ]
    trees = (learner.fit_tree(learner.select_rows(mask))[0] for mask in training_masks)
    target = np.mean([*map(compute_true_value, trees)])
    untargeted_value = np.mean(
        [
            truth.mean(axis=0) @ probabilities.mean(axis=0)
            for probabilities in report._analysis.cross_validation.untargeted.actions
        ]
    )
    nodes = np.asarray(report.policy.tree.leaf(x))
    policy_value = compute_true_value(report.policy.tree)
    leaf_nodes = sorted(np.unique(nodes), key=lambda node: bin(node + 1))
    leaf_coverage = [
        estimate.low <= truth[nodes == node, action].mean() <= estimate.high
        for node, leaf in zip(leaf_nodes, report.leaves, strict=True)
        for action, estimate in enumerate(leaf.effects.values(), 1)
    ]
    # The bounds are slow, so they are computed for one seed in six.
    bounds = None if seed % 6 else report.bounds(draws=_DRAW_COUNT)
    return (
        is_covered(report.gain, target),
        is_covered(report.gain, policy_value),
        is_covered(report.gain_over_best, target - untargeted_value),
        np.mean(leaf_coverage),
        bounds.lower_bound <= policy_value if bounds else np.nan,
        report.targeting_test(_DRAW_COUNT).targeting_pays <= 0.05 if seed % 2 else np.nan,
    )


def run_power_replication(name, seed, n=500):
    """Return whether each heterogeneity test rejects at the 5% level on the design `name`."""
    data = EFFECTS[name](np.random.default_rng(seed), n)
    test = learn_report(as_frame(data.x, w=data.w, y=data.y), seed).targeting_test(_DRAW_COUNT)
    grf_p_value = peers.compute_sequential_rate_p_value(data.x, data.w, data.y)
    return (
        test.targeting_pays <= 0.05,
        test.effects_differ <= 0.05,
        np.nan if grf_p_value is None else grf_p_value <= 0.05,
    )


STUDIES = {
    "null": (
        NULL_DESIGNS,
        run_null_replication,
        [
            "claims a gain",
            "over one action",
            "targeting pays",
            "effects differ",
            "leaves cover",
            "AUTOC above 0",
        ],
    ),
    "published": (
        PUBLISHED_DESIGNS,
        run_published_replication,
        [
            "gain covers",
            "covers the policy's own",
            "over one action covers",
            "leaves cover",
            "bound holds",
            "targeting pays",
        ],
    ),
    "power": (
        ["linear", "kinked", "weak steps", "XOR", "bowl"],
        run_power_replication,
        ["targeting pays", "effects differ", "grf's sequential RATE"],
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--replications", type=int, default=400)
    options = parser.parse_args()
    designs, run_replication, columns = STUDIES[options.study]
    print_header("design", *columns, "refused")
    for name in designs:
        if any(pattern in name for pattern in options.filters):
            results = []
            for seed in range(options.replications):
                try:
                    results.append(run_replication(name, seed))
                except ValueError as error:
                    print(f"Replication {seed}: {error}")
            by_column = pd.DataFrame([list(map(float, row)) for row in results])
            rates = (
                format_estimate(estimate_mean(c.dropna())) if c.count() else "-"
                for _, c in by_column.items()
            )
            print_row(name, *rates, options.replications - len(results))


if __name__ == "__main__":
    main()
