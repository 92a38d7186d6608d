"""Reproduce Athey and Wager's supplementary Table III.

Usage: `python -m benchmarks.table_three RECIPE`
"""

import argparse
import functools
from typing import NamedTuple

import jax

import jaxpolicy as jp
from benchmarks.measure import estimate_mean, format_estimate, print_header, print_row, time_calls
from benchmarks.regret import fit_default_tree

COST = 0.2
SAMPLE_SIZES = 600, 1800, 5400, 16_200
TEST_ROW_COUNT = 20_000
METHODS = "regression", "weighting", "doubly_robust"


class PublishedRow(NamedTuple):
    regression_bias: float
    weighting_bias: float
    bias: float
    rmse: float
    s: float
    value: float


class Setting(NamedTuple):
    design: object
    dose_basis: str
    oracle_score_std: float  # standard deviation of the oracle scores
    best_value: float  # value of the optimal depth-2 tree
    target_values: tuple
    published: tuple


# The table's caption swaps the two designs. These labels follow the authors' script.
SETTINGS = {
    "(56)": Setting(
        jp.designs.gaussian_dose,
        "quadratic",
        0.322,
        0.0381,
        (0.029, 0.034, 0.0366, 0.0372),
        (
            PublishedRow(-0.069, -0.062, -0.049, 0.050, 8.01, 0.018),
            PublishedRow(-0.040, -0.052, -0.026, 0.027, 6.26, 0.033),
            PublishedRow(-0.023, -0.053, -0.014, 0.014, 5.17, 0.035),
            PublishedRow(-0.015, -0.056, -0.009, 0.009, 5.25, 0.037),
        ),
    ),
    "(57)": Setting(
        jp.designs.non_gaussian_dose,
        "spline",
        0.287,
        0.0300,
        (0.022, 0.0268, 0.0286, 0.0294),
        (
            PublishedRow(-0.056, -0.132, -0.035, 0.037, 4.59, 0.014),
            PublishedRow(-0.035, -0.095, -0.017, 0.019, 2.97, 0.024),
            PublishedRow(-0.022, -0.081, -0.010, 0.010, 2.60, 0.028),
            PublishedRow(-0.012, -0.073, -0.006, 0.006, 2.54, 0.029),
        ),
    ),
}
RECIPES = {
    "default": lambda setting: {},
    "paper": lambda setting: jp.paper_recipe(setting.dose_basis),
    "riesz": lambda setting: {"riesz_model": jp.RieszRegression()},
    "minimax": lambda setting: {"riesz_model": jp.MinimaxWeights()},
}


@functools.cache
def make_trial(name, recipe, n):
    """Return a function of a PRNG key that runs one replication of design `name` with `n` rows.

    That function returns one estimate per entry of `METHODS`, and the true values of the default
    and raw trees.
    """
    setting = SETTINGS[name]

    def run_trial(key):
        data_key, fit_key, test_key = jax.random.split(key, 3)
        data, test_data = setting.design(data_key, n), setting.design(test_key, TEST_ROW_COUNT)
        scores = jp.dose_scores(fit_key, data.x, data.w, data.y, **RECIPES[recipe](setting))

        def compute_true_value(tree):
            return (tree.predict(test_data.x) * (test_data.derivative - COST)).mean()

        estimates = [jp.average_effect(scores, method=method) for method in METHODS]
        net_scores = scores.with_cost(COST)
        return (
            estimates,
            compute_true_value(fit_default_tree(data.x, net_scores)),
            compute_true_value(jp.fit_tree(data.x, net_scores)),
        )

    return run_trial


def print_rows(name, recipe, size_index, replication_count, key):
    setting, n = SETTINGS[name], SAMPLE_SIZES[size_index]
    run_trial, published = make_trial(name, recipe, n), setting.published[size_index]
    first_seconds, warm_seconds, _ = time_calls(
        lambda: jp.monte_carlo(run_trial, key, 1), min_seconds=0
    )
    estimates, *values = jp.monte_carlo(run_trial, key, replication_count)
    truth = setting.design(key, 1).average_derivative
    regression, weighting, robust = (jp.summarize(estimate, truth) for estimate in estimates)
    metrics = regression.bias, weighting.bias, robust.bias, robust.rmse, robust.s
    values = list(map(estimate_mean, values))
    ratio = float(robust.rmse.value) / (setting.oracle_score_std / n**0.5)
    regrets = [
        f"{(setting.best_value - value.value) / (setting.best_value - published.value):.2f}"
        for value in values
    ]
    texts = map(format_estimate, [*metrics, *values])
    print_row(
        name, n, *texts, ", ".join(regrets), ratio, robust.failed, first_seconds, warm_seconds
    )
    if recipe == "paper":
        print_row("published", n, *published, *[""] * 6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument(
        "--replications", type=int, nargs=4, help="one count per sample size; 0 skips that size"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    counts = options.replications or ([40, 40, 10, 10] if options.recipe == "paper" else [200] * 4)
    print_header(
        *["design", "n", "regression bias", "weighting bias", "bias", "RMSE", "S", "policy value"],
        *[
            "of raw tree",
            "regrets / published",
            "RMSE / bound",
            "failed",
            "first (s)",
            "warm (s)",
        ],
    )
    for name in SETTINGS:
        for size_index, replication_count in enumerate(counts):
            if replication_count:
                print_rows(
                    name,
                    options.recipe,
                    size_index,
                    replication_count,
                    jax.random.key(options.seed),
                )
    if options.recipe == "default":
        targets = "; ".join(
            f"{name}: {setting.target_values}" for name, setting in SETTINGS.items()
        )
        print(
            f"\nTarget: RMSE / bound at most 1.15, S from 0.85 to 1.15, "
            f"and raw values of {targets}."
        )
        print("The default tree's regret should be at most a third of the published one.")


if __name__ == "__main__":
    main()
