"""Compare the regret of the default and raw trees: `python -m benchmarks.regret TABLE`."""

import argparse

import jax
import numpy as np
import pandas as pd

import jaxpolicy as jp
from benchmarks import peers
from benchmarks.effect_designs import DESIGNS, Design, sample_binary_outcome
from benchmarks.measure import Mean, estimate_mean, format_estimate, print_header, print_row

TEST_ROW_COUNT = 30_000
MIN_REGRET_RATIO = 0.1  # prevents one easy design from dominating the geometric mean
KEY = jax.random.key(0)


def fit_default_tree(x, scores):
    return jp.fit_policy(KEY, x, scores, progress=False).tree


def fit_default_and_raw_trees(x, w, y, cost=0.0):
    """Return the default tree and the raw tree, which is fit to the scores without shrinkage."""
    scores = jp.action_scores(KEY, x, w, y, int(w.max()) + 1).with_cost(cost)
    return fit_default_tree(x, scores), jp.fit_tree(x, scores, progress=False)


def make_regret_function(x, effects):
    """Return a function from actions on `x` to their regret against the optimal depth-2 tree."""
    best_value = float(jp.fit_tree(x, effects, progress=False).value)
    return lambda actions: best_value - effects[np.arange(len(x)), np.asarray(actions)].mean()


def estimate_ratio(numerators, denominators):
    """Return the ratio of the means of two paired samples, with its delta-method standard error."""
    value = np.mean(numerators) / np.mean(denominators)
    return Mean(
        value, estimate_mean(numerators - value * denominators).std_error / np.mean(denominators)
    )


def predict_peer_actions(data, cost, test_x):
    """Return a dict from each installed peer's name to its actions for `test_x`."""
    actions = {}
    if (forest := peers.compute_grf_rewards(data.x, data.w, data.y)) is not None:
        for name, rewards in zip(["grf's scores", "grf's effects"], forest, strict=True):
            actions[name] = jp.fit_tree(data.x, rewards, cost=cost, progress=False).predict(test_x)
    if tree := peers.fit_econml(data._replace(y=data.y - cost * (data.w > 0)), test_x):
        actions["EconML"] = tree.actions
    return actions


def print_suite_table(options):
    """Print the default tree's regret relative to the raw tree's, by design and sample size."""
    print_header("design", "rows", "raw regret", "default / raw")
    records = []
    for name, design in DESIGNS.items():
        test_data = design(np.random.default_rng([options.seed, 1]), TEST_ROW_COUNT)
        compute_regret = make_regret_function(
            test_data.x,
            test_data.effects - design.cost * (np.arange(test_data.effects.shape[1]) > 0),
        )
        for n, replication_count, peer_replication_count in zip(
            options.rows, options.replications, options.peers, strict=True
        ):
            for index in range(replication_count):
                data = design(np.random.default_rng([options.seed, 0, index]), n)
                trees = fit_default_and_raw_trees(data.x, data.w, data.y, design.cost)
                actions = {
                    "default": trees[0].predict(test_data.x),
                    "raw": trees[1].predict(test_data.x),
                }
                actions |= (
                    predict_peer_actions(data, design.cost, test_data.x)
                    if index < peer_replication_count
                    else {}
                )
                records.append(
                    {"design": name, "rows": n} | {k: compute_regret(a) for k, a in actions.items()}
                )
            design_records = pd.DataFrame(records[-replication_count:])
            print_row(
                name,
                n,
                design_records.raw.mean(),
                format_estimate(estimate_ratio(design_records.default, design_records.raw)),
            )
    table = pd.DataFrame(records)
    for title, rows in (
        ("every sample", table.dropna(axis=1)),
        ("the peers' samples", table.dropna()),
    ):
        means = rows.groupby(["rows", "design"]).mean()
        logs = np.log(means.div(means.raw, axis=0).clip(lower=MIN_REGRET_RATIO))
        print(f"\nRelative to the raw tree, in geometric mean, on {title}:")
        print(
            np.exp(pd.concat([logs.groupby("rows").mean(), logs.mean().to_frame("all").T])).round(2)
        )
    print("\nTargets: 0.7 in geometric mean, 1.3 on each design, and below every peer.")


def print_ihdp_regret(options):
    """Print the regret ratio on Hill's IHDP response surface B, with the mean effect as cost."""
    from econml.data.dgps import ihdp_surface_B

    regrets = []
    for index in range(options.replications[0]):
        y, w, x, effect = ihdp_surface_B(options.seed + index)
        compute_regret = make_regret_function(
            x := x[:, 1:].astype(float), np.outer(effect - effect.mean(), [0, 1])
        )
        regrets.append(
            [
                compute_regret(tree.predict(x))
                for tree in fit_default_and_raw_trees(x, w, y, effect.mean())
            ]
        )
    print("Default / raw:", format_estimate(estimate_ratio(*np.transpose(regrets))), "Target: 0.4.")


def print_single_leaf_rate(options):
    """Print how often the default tree is a single leaf when the effect is constant."""
    generators = np.random.default_rng(options.seed).spawn(options.replications[0])
    constant = Design(lambda x: np.full(len(x), 0.093))  # two standard errors, at 2,000 rows
    is_single_leaf = [
        fit_default_and_raw_trees(*constant(rng, 2000)[:3])[0].feature[0] < 0 for rng in generators
    ]
    print(
        "One action for a constant effect:",
        format_estimate(estimate_mean(is_single_leaf)),
        "Target: 0.85.",
    )


def print_sixteen_arm_table(options):
    """Print the fraction of rows assigned to the only effective arm of 16, by its propensity."""
    propensities = np.geomspace(0.3, 0.005, 16)
    propensities = np.r_[
        0.3, 0.005 + (propensities[1:] - 0.005) * 0.625 / (propensities[1:] - 0.005).sum()
    ]
    print_header("share of the arm that works", "rows that get it", "with raw scores")
    for arm in 1, 4, 7:
        results = []
        for rng in np.random.default_rng([options.seed, arm]).spawn(options.replications[0]):
            x, w = rng.normal(size=(5000, 4)), rng.choice(16, 5000, p=propensities)
            y = sample_binary_outcome(rng, 0.3 + 0.15 * (w == arm))
            scores = jp.action_scores(KEY, x, w, y, 16, propensities=propensities)
            trees = fit_default_tree(x, scores), jp.fit_tree(x, scores, progress=False)
            results.append([np.mean(tree.predict(x) == arm) for tree in trees])
        print_row(
            propensities[arm], *(format_estimate(estimate_mean(c)) for c in np.transpose(results))
        )
    print("\nTarget: 0.9.")


def print_hillstrom_visit_rates(options):
    """Print held-out visit rates on Kevin Hillstrom's e-mail experiment, read from `--data`."""
    frame, results = pd.read_csv(options.data), []
    covariates = ["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]
    arguments = {"outcome": "visit", "treatment": "segment", "covariates": covariates}
    for seed in range(options.seed, options.seed + options.replications[0]):
        test_frame = frame.drop((sample := frame.sample(5000, random_state=seed)).index)
        report = jp.learn_policy(sample, **arguments, progress=False)
        reports = report, report.refit(shrink=False)
        results.append(
            [
                test_frame.visit[candidate.predict(test_frame) == test_frame.segment].mean()
                for candidate in reports
            ]
        )
    for name, values in zip(
        ["default", "raw", "difference"],
        [*np.transpose(results), -np.diff(results)[:, 0]],
        strict=True,
    ):
        print("Rate of visits,", name, format_estimate(estimate_mean(values)))


def main():
    tables = {
        "suite": print_suite_table,
        "ihdp": print_ihdp_regret,
        "one-action": print_single_leaf_rate,
        "sixteen-arms": print_sixteen_arm_table,
        "hillstrom": print_hillstrom_visit_rates,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 2000, 10_000])
    parser.add_argument("--replications", type=int, nargs="+", default=[40, 24, 10])
    parser.add_argument(
        "--peers", type=int, nargs="+", default=[6, 3, 1], help="replication counts for the peers"
    )
    parser.add_argument("--data")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
