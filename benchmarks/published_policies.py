"""Evaluate trees on two published designs: `python -m benchmarks.published_policies DESIGN`."""

import argparse

import jax
import jax.numpy as jnp

import jaxpolicy as jp
from benchmarks.measure import estimate_mean, format_estimate, print_header, print_row

TEST_ROW_COUNT = 20_000
INSTRUMENT_SIZES = 500, 1000, 2000, 4000, 8000, 16_000
INSTRUMENT_VALUES = {
    "additive": (0.069, 0.111, 0.165, 0.220, 0.279, 0.310),
    "product": (0.041, 0.078, 0.213, 0.377, 0.458, 0.477),
}
THREE_ACTION_REGRETS = {1000: 0.149, 1500: 0.095, 2000: 0.070, 2500: 0.050}


def run_instrument_trial(key, n, effect):
    """Return the test mean of (2 pi - 1) tau for trees fit to estimated and to oracle scores."""
    data_key, fit_key, test_key = jax.random.split(key, 3)
    data = jp.designs.instrument(data_key, n, effect)
    test_data = jp.designs.instrument(test_key, TEST_ROW_COUNT, effect)
    scores = jp.instrument_scores(fit_key, data.x, data.w, data.y, data.z)
    trees = (jp.fit_tree(data.x, r) for r in (scores, jnp.outer(data.true_scores, jnp.arange(2))))
    return [((2 * tree.predict(test_data.x) - 1) * test_data.effect).mean() for tree in trees]


def run_three_action_trial(key, n, best_tree):
    """Return the regret relative to `best_tree` of trees fit to estimated and to oracle scores."""
    data_key, fit_key, test_key = jax.random.split(key, 3)
    data, test_data = (
        jp.designs.three_actions(*x) for x in [(data_key, n), (test_key, TEST_ROW_COUNT)]
    )
    scores = jp.action_scores(fit_key, data.x, data.w, data.y, num_actions=3)

    def compute_true_value(tree):
        return test_data.means[jnp.arange(TEST_ROW_COUNT), tree.predict(test_data.x)].mean()

    trees = (jp.fit_tree(data.x, rewards) for rewards in (scores, data.true_scores))
    return [compute_true_value(best_tree) - compute_true_value(tree) for tree in trees]


def print_cell(name, published, run_trial, options, **cell):
    """Print a table row with the `published` value and the means of `run_trial(key, **cell)`."""
    results, failure_count = [], 0
    for index in range(options.replications):
        try:
            results.append(
                run_trial(jax.random.fold_in(jax.random.key(options.seed), index), **cell)
            )
        except ValueError:
            failure_count += 1
    summaries = (format_estimate(estimate_mean(values)) for values in jnp.array(results).T)
    print_row(name, cell["n"], published, *summaries, failure_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("design", choices=["instrument", "three-actions"])
    parser.add_argument("--replications", type=int, default=100)
    parser.add_argument("--most-rows", dest="max_rows", type=int, default=16_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_header("measure", "n", "published", "ours", "true scores", "refused")
    if options.design == "instrument":
        for effect, values in INSTRUMENT_VALUES.items():
            for n, value in zip(INSTRUMENT_SIZES, values, strict=True):
                if n <= options.max_rows:
                    print_cell(
                        f"value, {effect}", value, run_instrument_trial, options, n=n, effect=effect
                    )
    else:
        population = jp.designs.three_actions(jax.random.key(0), 100_000)
        best_tree = jp.fit_tree(population.x, population.means)
        for n, regret in THREE_ACTION_REGRETS.items():
            if n <= options.max_rows:
                print_cell(
                    "regret", regret, run_three_action_trial, options, n=n, best_tree=best_tree
                )


if __name__ == "__main__":
    main()
