"""Test frames with every column type, and policies that cover every kind of split on them."""

import numpy as np
import pandas as pd

import jaxpolicy as jp
from jaxpolicy.data.arms import Arms
from jaxpolicy.data.columns import Frame, Kind
from jaxpolicy.data.dose import ShiftedDose
from jaxpolicy.data.variables import Variable, encode_variables
from jaxpolicy.deploy.thresholds import shorten_thresholds

SPECIAL_CHARACTERS = 'it\'s "odd" `x` \\N -- ; &lt; ü\n.'
LABELS = ["a", "B's", SPECIAL_CHARACTERS, "x) OR (1=1", "${env:HOME}"]
ARMS = Arms("The treatment", "offer", ("no", SPECIAL_CHARACTERS, "yes"))
SHIFTS = ShiftedDose("dose", (0.0, 0.5, -1.0), ((), ((0, 2), (3, 8.5)), ((1.25, 9),)))
PERCENTAGE_SHIFTS = ShiftedDose("dose", ("0%", "10%"), ((), ((0, 8.2),)))


def make_mixed_frame(seed, row_count=300, labels=LABELS):
    """Return a frame with one column of each supported type and 10% missing values."""
    rng = np.random.default_rng(seed)
    time_offsets = pd.to_timedelta(rng.integers(3_000_000, size=row_count), "us")
    adjacent_floats = 0.46854978225277916 + 2.0**-54 * rng.integers(-4, 4, row_count)
    frame = pd.DataFrame(
        {
            SPECIAL_CHARACTERS: rng.normal(size=row_count) * 10.0 ** rng.integers(-20, 20),
            "adjacent floats": adjacent_floats,
            "tenths": rng.integers(3560, 3580, row_count) / 10,
            "float32": rng.random(row_count).astype("float32"),
            "large float32": (2**24 + 2 * rng.integers(20, size=row_count)).astype("float32"),
            "select": pd.array(rng.integers(2**60, 2**60 + 2000, row_count), "Int64"),
            "flag": pd.array(rng.random(row_count) < 0.5, "boolean"),
            "label": rng.choice(labels, row_count),
            "code": pd.Categorical(rng.integers(len(labels), size=row_count)),
            "timestamp": pd.Timestamp("2024-02-29 23:59:58") + time_offsets,
            "zoned": pd.Timestamp("1969-12-31 20:00", tz="America/Lima") + 3600 * time_offsets,
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(20, size=row_count), "D"),
            "duration": pd.to_timedelta(
                rng.integers(-1005, -995, row_count) * rng.choice([-1, 1], row_count), "ms"
            ),
            "dose": rng.integers(20, size=row_count) / 2,
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.1)


def fit_random_policy(frame, seed=0, treatment=ARMS):
    """Fit a policy on `frame` to random rewards, and check that rounding preserves its actions."""
    table = Frame(frame)
    features = tuple(Variable.from_column(table.read_column(name), len(frame)) for name in frame)
    rewards = np.random.default_rng(seed).normal(size=(len(frame), len(treatment.actions)))
    x = encode_variables(features, table)
    categories = {j: len(f.labels) for j, f in enumerate(features) if f.labels}
    tree = jp.fit_tree(x, rewards, categories=categories)
    policy = jp.Policy(shorten_thresholds(tree, x, features), features, treatment)
    np.testing.assert_array_equal(policy.predict_leaf_actions(table), tree.predict(x))
    return policy


def generate_cases(column, seed_count=6):
    """Yield a policy that splits on `column` and a test frame, for each of `seed_count` seeds.

    The frame contains the training rows, unseen labels, missing values and values equal to the
    policy's thresholds.
    """
    for seed in range(seed_count):
        frame = make_mixed_frame(seed)
        training = frame[[column]] if seed % 3 else frame[[column]].ffill().bfill()
        policy = fit_random_policy(
            training, seed, [ARMS, ARMS, SHIFTS, PERCENTAGE_SHIFTS][seed % 4]
        )
        new_frame = make_mixed_frame(seed, labels=[*LABELS, "new", " "])
        if policy.features[0].kind == Kind.NUMBER and new_frame[column].dtype == float:
            new_frame.loc[:2, column] = np.where(
                abs(t := policy.tree.threshold[:3]) < np.inf, t, np.nan
            )
        codes = pd.CategoricalDtype(range(len(LABELS) + 2))
        combined = pd.concat(
            [part.astype({"code": codes}) for part in (frame, new_frame)], ignore_index=True
        )
        yield policy, combined[[*dict.fromkeys([column, "dose"])]]


def assert_matches_policy(policy, frame, evaluate):
    """Assert that `evaluate(doses)` matches `policy.predict`, or `policy.doses` if `doses`."""
    assert list(evaluate(False)) == policy.predict(frame).tolist()
    if isinstance(policy.treatment, ShiftedDose):
        actual = pd.Series(list(evaluate(True)), dtype="Float64").to_numpy(float, na_value=np.nan)
        np.testing.assert_allclose(actual, policy.doses(frame), rtol=1e-12)
