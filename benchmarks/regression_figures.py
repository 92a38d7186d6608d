"""Record `learn_policy`'s results for every kind of treatment and option, and compare two records.

To check that a change preserves behavior, run `python -m benchmarks.regression_figures record
FILE` before and after it, then `python -m benchmarks.regression_figures compare BEFORE AFTER`.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression, LogisticRegression

import jaxpolicy as jp

ROW_COUNT = 2000
TOLERANCE = 1e-3  # relative to the largest magnitude in each result


def make_frame(row_count=ROW_COUNT, seed=0):
    """Return a frame with a treatment and an outcome column for each kind of study."""
    rng = np.random.default_rng(seed)
    a, b, c, noise, shock, hidden = rng.normal(size=(6, row_count))
    store, region = rng.integers(80, size=row_count), rng.choice(list("nesw"), row_count)
    store_effect = np.random.default_rng(1).normal(size=80)[store]
    effect, baseline = a + 0.5 * (region == "n") - 0.1, b + np.sin(c)
    propensity = 1 / (1 + np.exp(-0.6 * b))
    treated, offered = rng.random(row_count) < propensity, rng.random(row_count) < 0.5
    arm, dose = rng.integers(3, size=row_count), 10 + 0.5 * b + shock
    columns = {"a": a, "b": b, "c": c, "region": region, "week": rng.integers(30, size=row_count)}
    columns |= {"gappy": np.where(rng.random(row_count) < 0.1, np.nan, a + c)}
    columns |= {"store": [f"s{index}" for index in store], "unit_cost": rng.random(row_count)}
    columns |= {"weight": rng.choice([0, 1, 3], row_count, p=[0.05, 0.6, 0.35])}
    columns |= {"treated": treated, "propensity": propensity, "offered": offered, "hidden": hidden}
    columns |= {"arm": np.array(["control", "mail", "call"])[arm], "dose": dose, "push": shock}
    columns["outlet"] = np.where(a > 1, [f"u{row}" for row in range(row_count)], columns["store"])
    treatments = {
        "restricted": treated & (c < 0.8),
        "store_treated": store_effect + shock > 0,
        "store_dose": dose + store_effect,
        "heaped_dose": np.maximum(dose, 9),
        "complied": 2 * offered + hidden > 1,
        "pushed_dose": dose + hidden,
    }
    for name, values in (treatments | {"treated": treated, "dose": dose}).items():
        confounder = 2 * store_effect if name.startswith("store") else 0
        centered = values - 10 if "dose" in name else values
        columns |= {name: values, f"y_{name}": baseline + effect * centered + confounder + noise}
    columns["y_arm"] = baseline + np.choose(arm, [0, effect, b]) + noise
    columns["y_missing"] = np.where(hidden + b > 1.5, np.nan, columns["y_treated"])
    columns["y_binary"], columns["y_large"] = columns["y_treated"] > 0, columns["y_dose"] + 1e9
    event_time = rng.exponential(np.exp(0.5 * treated * effect + 0.2 * b))
    censoring_time = rng.exponential(3, row_count)
    columns |= {"time": np.minimum(event_time, censoring_time), "died": event_time < censoring_time}
    return pd.DataFrame(columns)


def define_case(treatment, methods=(), row_count=ROW_COUNT, **options):
    roles = {"outcome": f"y_{treatment}", "covariates": ["a", "b", "c", "region"]}
    return row_count, roles | {"treatment": treatment} | options, methods


METHODS = {
    "evaluate": lambda report, frame: report.evaluate(make_frame(seed=1)).records(),
    "evaluate_leaves": lambda report, frame: report.evaluate_leaves(make_frame(seed=1)).records(),
    "compare": lambda report, frame: report.compare(report, report.policy.actions[1]).records(),
    "predict_effects": lambda report, frame: report.predict_effects(frame[:20]),
    "allocate": lambda report, frame: list(map(str, report.allocate(frame[:200], 0.2))),
    "allocation_gains": lambda report, frame: report.allocation_gains().records(),
    "effects_by": lambda report, frame: report.effects_by("region").records(),
    "projection": lambda report, frame: report.projection(["a", "region"]).records(),
    "targeting_test": lambda report, frame: report.targeting_test(19).targeting_pays,
    "cost_curve": lambda report, frame: report.cost_curve([0, 0.5]).records(),
    "budget_curve": lambda report, frame: report.budget_curve([0.2]).records(),
    "qini_curve": lambda report, frame: report.qini_curve().records()[::10],
    "stability": lambda report, frame: report.stability(5).agreement,
    "bounds": lambda report, frame: report.bounds(draws=20).lower_bound,
    "sensitivity": lambda report, frame: report.sensitivity(like="b").records(),
    "balance": lambda report, frame: report.balance().records(),
    "refit": lambda report, frame: report.refit(depth=1, cost=0.3).gain.records(),
    "dose_response": lambda report, frame: report.dose_response([9.5, 10.5]).records(),
    "diagnose": lambda report, frame: report.diagnose().records(),
}
WITH_STORE = ["a", "b", "c", "store"]
ESTIMATORS = {"outcome_model": LinearRegression(), "propensity_model": LogisticRegression()}
CASES = {
    "binary": define_case("treated", list(METHODS)[:-2], cost=0.2),
    "binary outcome": define_case("treated", outcome="y_binary", seed=3),
    "no effect": define_case("offered", outcome="y_dose", propensities=0.5),
    "known propensities": define_case("treated", ["evaluate"], propensities="propensity"),
    "raw scores": define_case("treated", shrink=False, minimize=True, cost="unit_cost"),
    "weights": define_case("restricted", ["allocate"], weights="weight", repeats=2),
    "clusters": define_case("treated", ["qini_curve"], clusters="store"),
    "two-way clusters": define_case("treated", clusters=["store", "week"]),
    "missing covariates": define_case("treated", covariates=["gappy", "b"], min_leaf_size=200),
    "depths": define_case("treated", depth=range(3), policy_features=["a", "region"]),
    "depth 3": define_case("treated", depth=3, policy_features=["region", "week"]),
    "max_share": define_case("restricted", ["allocation_gains"], max_share=0.2),
    "budget": define_case("treated", cost="unit_cost", budget=0.1),
    "scikit-learn": define_case("treated", ["evaluate"], **ESTIMATORS),
    "odds_ratio": define_case("treated", ["evaluate"], odds_ratio=1.5),
    "missing outcomes": define_case(
        "treated", ["evaluate", "sensitivity"], outcome="y_missing", missing_outcomes="adjust"
    ),
    "censored mean": define_case("treated", outcome="time", event="died", horizon=1.5),
    "survival probability": define_case(
        "treated", outcome="time", event="died", horizon=1, survival="chance"
    ),
    "adjusted actions": define_case(
        "store_treated", ["evaluate", "sensitivity"], covariates=WITH_STORE
    ),
    "three arms": define_case("arm", ["predict_effects"], cost={"call": 0.2}),
    "capped arms": define_case("arm", max_share={"call": 0.1, "mail": 0.3}),
    "nudge": define_case("dose", ["evaluate", "dose_response", "diagnose", "sensitivity"]),
    "lowered dose": define_case("dose", outcome="y_large", directions=["lower"], cost=0.1),
    "adjusted dose": define_case("store_dose", ["dose_response"], covariates=WITH_STORE),
    "singleton levels": define_case(
        "store_dose", covariates=["a", "b", "outlet"], policy_features=["a"], max_share=0.3
    ),
    "point mass": define_case("heaped_dose", ["stability"]),
    "other models": define_case(
        "dose", outcome_model=jp.SeriesOutcome(1.0), riesz_model=jp.RieszRegression()
    ),
    "shifts": define_case("dose", ["predict_effects", "compare"], shifts=[0.5, "-5%"], cost=0.1),
    "rule on the dose": define_case(
        "dose", ["evaluate", "evaluate_leaves"], shifts=[-0.5], policy_features=["a", "dose"]
    ),
    "levels": define_case("heaped_dose", ["cost_curve", "allocate"], levels=[9, 10, 11], cost=0.1),
    "capped levels": define_case("dose", levels=[9, 11], max_share=0.4),
    "payoff": define_case(
        "dose", ["dose_response", "sensitivity"], payoff=lambda price, units: (price - 4) * units
    ),
    "instrument": define_case("complied", ["evaluate", "balance"], instrument="offered"),
    "continuous instrument": define_case("pushed_dose", instrument="push"),
    "210,000 rows": define_case("treated", row_count=210_000),
}


def record_case(row_count, options, methods):
    frame = make_frame(row_count)
    report = jp.learn_policy(frame, progress=False, **options)
    results = {name: getattr(report, name).records() for name in ("effect", "gain", "leaves")}
    results |= {"gain_over_best": report.gain_over_best.records(), "tree": str(report.policy)}
    results |= {"means": list(report.means.values()), "robustness": report.robustness_value}
    results |= {"depths": [gain.records() for gain in report.depths.values()]}
    results |= {"notes": report.notes, "exclusions": list(map(str, report.exclusions))}
    return results | {name: METHODS[name](report, frame) for name in methods}


def record_cases(path, filters):
    records = {}
    for name, case in CASES.items():
        if any(part in name for part in filters):
            records[name] = record_case(*case)
            path.write_text(json.dumps(records, default=lambda array: array.tolist()))


def flatten_json(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in flatten_json(item)]
    return [value]


def measure_difference(before, after):
    """Return the largest relative difference, or infinity if any text or length differs."""
    both = flatten_json(before), flatten_json(after)
    labels = [[None if isinstance(leaf, float) else leaf for leaf in leaves] for leaves in both]
    if labels[0] != labels[1]:
        return np.inf
    first, second = (
        np.nan_to_num([leaf for leaf in leaves if isinstance(leaf, float)], posinf=0, neginf=0)
        for leaves in both
    )
    return abs(first - second).max(initial=0) / abs(first).max(initial=1e-12)


def compare_records(before_path, after_path):
    before, after = (json.loads(path.read_text()) for path in (before_path, after_path))
    differences = {
        f"{case}: {name}": measure_difference(before[case][name], result)
        for case, results in after.items()
        for name, result in results.items()
    }
    changed = {name: value for name, value in differences.items() if value > TOLERANCE}
    for name, value in changed.items():
        print(f"{name} differs by {value:.2g}")
    print(f"{len(changed)} of {len(differences)} results in {len(after)} cases changed.")
    print(f"The largest relative difference is {max(differences.values()):.2g}.")
    return bool(changed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("path", type=Path)
    parser.add_argument("arguments", nargs="*", help="case filters, or the second file to compare")
    options = parser.parse_args()
    if options.command == "record":
        record_cases(options.path, options.arguments or [""])
    else:
        sys.exit(compare_records(options.path, Path(options.arguments[0])))


if __name__ == "__main__":
    main()
