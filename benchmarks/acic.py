"""Compare with grf and LightGBM on ACIC 2016 (partial overlap): `python -m benchmarks.acic`.

The data are from Dorie, Hill, Shalit, Scott and Cervone, as distributed in the causallib package.
"""

import argparse

import numpy as np
from causallib.datasets import load_acic16

import jaxpolicy as jp
from benchmarks import peers
from benchmarks.measure import print_header, print_row


def evaluate_instance(instance, include_peers):
    """Return the fraction of rows in the population, and each method's metrics on `instance`.

    The metrics are the error of the average effect, whether its interval covers the true effect,
    and the regret. Every method uses the same exact tree search.
    """
    dataset = load_acic16(instance)
    x, w, y = dataset.X.astype(float), dataset.a.to_numpy(), dataset.y.to_numpy()
    effect = np.diff(dataset.po.to_numpy(), axis=1)[:, 0]
    cost = effect.mean()
    arguments = {"outcome": "y", "treatment": "w", "covariates": [*x], "cost": cost}
    report = jp.learn_policy(x.assign(w=w, y=y), **arguments, progress=False)
    population_mask, features = report.population, x.to_numpy()
    true_rewards = np.outer(effect - cost, [0, 1])
    best_value = float(jp.fit_tree(features[population_mask], true_rewards[population_mask]).value)

    def compute_metrics(value, low, high, actions, target):
        regret = best_value - (actions * (effect - cost))[population_mask].mean()
        return float(value - target), bool(low <= target <= high), regret

    jaxpolicy_result = report.effect.value, *report.effect.interval(), report.predict(x)
    metrics_by_method = {
        "jaxpolicy": compute_metrics(*jaxpolicy_result, effect[population_mask].mean())
    }
    if include_peers:
        forest_rewards = peers.compute_grf_rewards(features, w, y)
        peer_scores = {"LightGBM": peers.compute_lightgbm_scores(features, w, y)}
        peer_scores["grf"] = None if forest_rewards is None else forest_rewards[0]
        for name, scores in peer_scores.items():
            if scores is not None:
                mean, tree = jp.average_effect(scores), jp.fit_tree(features, scores, cost=cost)
                actions = np.asarray(tree.predict(features))
                metrics_by_method[name] = compute_metrics(
                    mean.value, *mean.interval(), actions, effect.mean()
                )
    return population_mask.mean(), metrics_by_method


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", type=int, nargs="*", default=range(1, 11))
    parser.add_argument("--alone", action="store_true", help="skip the peer packages")
    options = parser.parse_args()
    print_header("instance", "population", "method", "error", "covers", "regret")
    for instance in options.instances:
        population_fraction, metrics_by_method = evaluate_instance(instance, not options.alone)
        for method, metrics in metrics_by_method.items():
            print_row(instance, f"{population_fraction:.0%}", method, *metrics)
    print("\nThe peers' errors are for all the rows. Every regret is for the population.")
    print("Targets: 65% of the rows, 8 of 10 covered, and a mean regret of 0.02.")


if __name__ == "__main__":
    main()
