"""Simulated frames whose confounder is an observed but non-smooth function of the columns.

`benchmarks.confounding` labels each case by its function's name, without the prefix `make_`.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

START_DATE = pd.Timestamp("2021-01-01")


class Case(NamedTuple):
    """A simulated data set with its true effect, its confounder and its `learn_policy` options."""

    covariates: dict
    w: np.ndarray
    y: np.ndarray
    effect: Any  # the CATE of the last action: a scalar, or one value per row
    confounder: Any  # the column that an oracle would adjust for
    options: dict = {}  # noqa: RUF012
    extra_columns: dict = {}  # noqa: RUF012

    def to_frame(self):
        columns = self.covariates | self.extra_columns | {"confounder": self.confounder}
        return pd.DataFrame(columns | {"w": self.w, "y": self.y})


def simulate_binary_treatment(
    rng, covariates, confounder, effect=0.0, selection=1.0, outcome_slope=1.0, **options
):
    """Return a `Case` with a binary treatment whose logit is `selection * confounder`."""
    w = rng.random(len(confounder)) < expit(selection * confounder)
    y = outcome_slope * confounder + w * effect + rng.normal(size=len(w))
    return Case(covariates, w, y, effect, confounder, options)


def simulate_dose(
    rng, covariates, confounder, effect=-1.0, noise_scale=1.0, outcome_slope=1.0, **options
):
    """Return a `Case` whose dose is `confounder` plus normal noise with scale `noise_scale`."""
    w = confounder + noise_scale * rng.normal(size=len(confounder))
    y = outcome_slope * confounder + w * effect + rng.normal(size=len(w))
    return Case(covariates, w, y, effect, confounder, options)


def sample_categories(rng, n, level_count):
    """Return `n` category codes below `level_count`, and each row's normal category offset."""
    codes = rng.integers(0, level_count, n)
    return codes, rng.normal(size=level_count)[codes]


def to_labels(codes):
    return pd.Categorical.from_codes(codes, [f"L{k}" for k in range(codes.max() + 1)]).astype(str)


def sample_dates(rng, n, day_count):
    return START_DATE + pd.to_timedelta(rng.integers(0, day_count, n), "D")


def make_panel(rng, n):
    store, offset = sample_categories(rng, n, 50)
    return simulate_binary_treatment(
        rng, {"store": pd.Categorical(store)}, offset, outcome_slope=2, clusters="store"
    )


def make_weekends(rng, n):
    day = sample_dates(rng, n, 1095)
    return simulate_binary_treatment(rng, {"day": day}, 2.0 * (day.day_of_week >= 5) - 1)


def make_integer_stores(rng, n):
    store, offset = sample_categories(rng, n, n // 50)
    return simulate_binary_treatment(rng, {"store": store}, offset)


def make_postcodes(rng, n):
    code, offset = sample_categories(rng, n, n // 50)
    return simulate_dose(rng, {"postcode": to_labels(code)}, offset)


def make_large_accounts(rng, n):
    size = np.where(rng.random(n) < 0.1, rng.uniform(1e4, 5e4, n), rng.uniform(20, 100, n))
    return simulate_dose(rng, {"size": size}, size / 1e4, outcome_slope=10)


def make_tenure(rng, n):
    joined, gap = sample_dates(rng, n, 2000), rng.exponential(60, n).round()
    seen = joined + pd.to_timedelta(gap, "D")
    return simulate_dose(rng, {"joined": joined, "seen": seen}, np.log1p(gap), effect=0.0)


def make_kinked_dose(rng, n):
    a, b = rng.normal(size=(2, n))
    return simulate_dose(rng, {"a": a, "b": b}, np.maximum(a, b), noise_scale=0.2, outcome_slope=3)


def make_discount_or_none(rng, n):
    x = rng.normal(size=n)
    w = (rng.random(n) < expit(x)) * rng.uniform(5, 30, n)
    return Case({"x": x}, w, x + 2 * (w > 0) + rng.normal(size=n), 0.0, x)


def _simulate_dose_grid(rng, n, grid, shift, demand):
    """Return a `Case` whose dose is on the discrete `grid`, with response function `demand`."""
    x = rng.normal(size=n)
    grid_index = len(grid) / 3 + x + 2 * rng.normal(size=n)
    w = grid[grid_index.round().astype(int).clip(0, len(grid) - 1)]
    is_outside_grid = (w + shift > grid[-1] + 1e-9) | (w + shift < grid[0] - 1e-9)
    effect = np.where(is_outside_grid, 0, demand(w + shift) - demand(w))
    return Case({"x": x}, w, x + demand(w) + rng.normal(size=n), effect, x, {"shifts": [shift]})


def make_price_ladder(rng, n):
    grid = np.r_[8, 9, 9.5, 10:17, 18, 20] - 0.01
    return _simulate_dose_grid(rng, n, grid, 1, lambda price: -0.2 * price - 2 * (price > 10))


def make_ineligible(rng, n):
    x = rng.random(n)
    w, effect = (x > 0.3) & (rng.random(n) < 0.5), np.where(x > 0.3, 1.0, -2.0)
    return Case({"x": x}, w, x + w * effect + rng.normal(size=n), effect, x)


def make_rush_hours(rng, n):
    time = START_DATE + pd.to_timedelta(rng.integers(0, 400 * 86_400, n), "s")
    return simulate_dose(
        rng, {"time": time, "x": rng.normal(size=n)}, 1.5 * time.hour.isin([8, 9, 17])
    )


def make_shocks_on_days(rng, n):
    day, shock = sample_categories(rng, n, 300)
    time = START_DATE + pd.to_timedelta(86_400 * day + rng.integers(0, 86_400, n), "s")
    return simulate_binary_treatment(rng, {"time": time}, shock, effect=0.5)


def make_week_numbers(rng, n):
    week, offset = sample_categories(rng, n, 104)
    x = rng.normal(size=n)
    return simulate_dose(rng, {"week": 202_000 + week, "x": x}, offset + x, effect=-1 + 0.5 * x)


def make_five_rows_a_level(rng, n):
    code, offset = sample_categories(rng, n, n // 5)
    x = rng.normal(size=n)
    return simulate_binary_treatment(
        rng, {"customer": to_labels(code), "x": x}, offset + x / 2, effect=1.0
    )


def make_two_large_categories(rng, n):
    buyer, first_offset = sample_categories(rng, n, n // 8)
    item, second_offset = sample_categories(rng, n, n // 8)
    return simulate_dose(
        rng, {"buyer": to_labels(buyer), "item": to_labels(item)}, first_offset + second_offset
    )


def make_ratio_of_columns(rng, n):
    debt, income = np.exp(rng.normal(size=(2, n)))
    steep_ratio = np.tanh(4 * np.log(debt / income))
    return simulate_dose(
        rng, {"debt": debt, "income": income, "x": rng.normal(size=n)}, 2 * steep_ratio
    )


def make_checkerboard(rng, n):
    a, b, c = rng.random((3, n))
    checkerboard = 2 * ((np.floor(4 * a) + np.floor(4 * b)) % 2) - 1
    return simulate_binary_treatment(rng, {"a": a, "b": b, "c": c}, checkerboard)


def make_skewed_instrument(rng, n):
    x, unobserved = rng.normal(size=(2, n))
    z = np.exp(0.5 * x + rng.normal(size=n))
    w = np.log(z) + x + unobserved + rng.normal(size=n) / 2
    y = w + x + 2 * unobserved + rng.normal(size=n)
    return Case({"x": x}, w, y, 1.0, x, {"instrument": "z"}, {"z": z})


def make_wild_code_among_large_values(rng, n):
    size = np.where(rng.random(n) < 0.05, rng.uniform(2e3, 9e3, n), rng.uniform(1, 9, n))
    recorded_size = np.where(is_sentinel := rng.random(n) < 0.03, 1e9, size)
    return simulate_dose(
        rng, {"size": recorded_size}, np.where(is_sentinel, 0, size / 2e3), outcome_slope=3
    )


def make_always_treated(rng, n):
    age, x = rng.integers(20, 90, n), rng.normal(size=n)
    w, effect = (age >= 75) | (rng.random(n) < expit(x)), np.where(age >= 75, 3.0, 0.5)
    return Case(
        {"age": age, "x": x}, w, x + w * effect + rng.normal(size=n), effect, x + 9 * (age >= 75)
    )


def make_seasons(rng, n):
    day = sample_dates(rng, n, 3650)
    return simulate_binary_treatment(
        rng, {"day": day, "x": rng.normal(size=n)}, np.cos(day.day_of_year / 58.1), 1.0
    )


def make_paydays_in_local_time(rng, n):
    time = (START_DATE + pd.to_timedelta(rng.integers(0, 1500 * 86_400, n), "s")).tz_localize("UTC")
    time = time.tz_convert("Asia/Kolkata")
    return simulate_dose(rng, {"time": time}, 2.0 * time.day.isin([1, 2, 15, 16]))


def make_three_arms_by_clinic(rng, n):
    clinic, offset = sample_categories(rng, n, n // 60)
    w = (rng.random((n, 1)) > softmax(np.outer(offset, [-0.6, 0, 0.6]), axis=1).cumsum(1)).sum(1)
    y = offset + 0.5 * w + rng.normal(size=n)
    return Case({"clinic": clinic}, w, y, 1.0, offset, {"kind": "actions"})


def make_stores_and_weeks(rng, n):
    store, first_offset = sample_categories(rng, n, 40)
    week, second_offset = sample_categories(rng, n, 60)
    return simulate_dose(
        rng,
        {"store": store, "week": week},
        first_offset + second_offset,
        clusters=["store", "week"],
    )


def make_instrument_by_court(rng, n):
    court, offset = sample_categories(rng, n, n // 40)
    z, unobserved = rng.random(n) < expit(offset), rng.normal(size=n)
    w = 2 * z + unobserved + rng.normal(size=n) > 1
    y = w + offset + unobserved + rng.normal(size=n)
    return Case({"court": to_labels(court)}, w, y, 1.0, offset, {"instrument": "z"}, {"z": z})


def make_kinked_instrument(rng, n):
    a, b, unobserved = rng.normal(size=(3, n))
    z = np.minimum(a, b) + 0.3 * rng.normal(size=n)
    w = 2 * z + unobserved / 2 + rng.normal(size=n) / 2
    y = w + 3 * np.minimum(a, b) + unobserved
    return Case({"a": a, "b": b}, w, y, 1.0, np.minimum(a, b), {"instrument": "z"}, {"z": z})


def make_slanted_boundary(rng, n):
    x = rng.normal(size=(5, n))
    return simulate_dose(rng, dict(zip("abcde", x, strict=True)), 2.0 * (x[1] + 0.5 * x[3] > 0.3))


def make_lead_time(rng, n):
    booked, gap = sample_dates(rng, n, 900), rng.integers(0, 40, n)
    covariates = {"booked": booked, "stay": booked + pd.to_timedelta(gap, "D")}
    return simulate_binary_treatment(
        rng, covariates | {"x": rng.normal(size=n)}, 2.0 * (gap < 7) - 0.5, 0.3
    )


def make_capped_dose(rng, n):
    x = rng.normal(size=n)
    w = np.minimum(x + 1.5 * rng.normal(size=n), 1)
    return Case({"x": x}, w, x + 0.5 * w + 1.5 * (w == 1) + rng.normal(size=n), 0.5, x)


def make_cut_on_a_ladder(rng, n):
    grid = np.r_[10, 15, 20, 25, 27, 30, 35, 45, 50]
    return _simulate_dose_grid(
        rng, n, grid, -5, lambda price: -0.1 * price - (price >= 25) + (price == 27)
    )


BASE_CASES = [
    *[
        make_panel,
        make_weekends,
        make_integer_stores,
        make_postcodes,
        make_large_accounts,
        make_tenure,
        make_kinked_dose,
    ],
    *[make_discount_or_none, make_price_ladder, make_ineligible],
]
VARIANT_CASES = [
    *[
        make_rush_hours,
        make_shocks_on_days,
        make_week_numbers,
        make_five_rows_a_level,
        make_two_large_categories,
    ],
    *[
        make_ratio_of_columns,
        make_checkerboard,
        make_skewed_instrument,
        make_wild_code_among_large_values,
    ],
    make_always_treated,
]
# These cases were held out during development. Only `make_slanted_boundary` later led to a change.
HELD_OUT_CASES = [
    *[
        make_seasons,
        make_paydays_in_local_time,
        make_three_arms_by_clinic,
        make_stores_and_weeks,
        make_instrument_by_court,
    ],
    *[
        make_kinked_instrument,
        make_slanted_boundary,
        make_lead_time,
        make_capped_dose,
        make_cut_on_a_ladder,
    ],
]
