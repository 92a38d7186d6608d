"""A randomized experiment in which a coupon's effect is 1 for members and -1 for others."""

import numpy as np
import pandas as pd

import jaxpolicy as jp

ROLES = {"outcome": "spend", "treatment": "offer", "covariates": ["age", "member"]}


def make_coupon_frame(seed=0, row_count=1000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"age": rng.integers(18, 80, row_count), "member": rng.random(row_count) < 0.5}
    )
    frame["offer"] = rng.choice(["none", "coupon"], row_count)
    frame["spend"] = (frame.offer == "coupon") * (2 * frame.member - 1) + rng.normal(size=row_count)
    return frame


def learn_report(frame, **options):
    return jp.learn_policy(frame, **ROLES | options)
