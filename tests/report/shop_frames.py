"""A dose frame whose optimal policy raises the discount for members and lowers it in the west."""

import numpy as np
import pandas as pd

ROLES = {"outcome": "spend", "treatment": "discount", "covariates": ["age", "member", "region"]}


def make_shop_frame(seed=0, row_count=1000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "member": rng.random(row_count) < 0.5,
            "region": rng.choice(["east", "north", "west"], row_count),
        }
    )
    frame["discount"] = 10 + frame.age / 30 + frame.member + rng.normal(size=row_count)
    frame["spend"] = (
        compute_true_slope(frame) * (frame.discount - 12)
        + frame.age / 20
        + rng.normal(size=row_count) / 2
    )
    return frame


def compute_true_slope(frame):
    return 2.0 * frame.member - 3.0 * (frame.region == "west")


def compute_true_gain(frame, actions, cost):
    sign = (actions == "raise") * 1 - (actions == "lower")
    return np.mean(sign * compute_true_slope(frame) - cost * abs(sign))
