"""The series basis, the step search and the single index recover planted functions."""

import jax
import numpy as np

import jaxpolicy as jp
from jaxpolicy.regression.single_index import fit_single_index

ROW_COUNT = 3000


def compute_series_error(mean_function):
    """Return the out-of-sample RMSE of `SeriesOutcome`, fit to `mean_function(x)` plus noise."""
    rng = np.random.default_rng(0)
    x, new_x = rng.uniform(-1.5, 1.5, (2, ROW_COUNT, 3))
    w, y = rng.normal(size=ROW_COUNT), mean_function(x) + rng.normal(size=ROW_COUNT) / 4
    model = jp.SeriesOutcome().fit(jax.random.key(0), x, w, y, np.ones(ROW_COUNT))
    return np.sqrt(np.mean((model(new_x, w) - mean_function(new_x)) ** 2))


def test_series_recovers_a_three_way_interaction():
    assert compute_series_error(lambda x: x.prod(axis=1)) < 0.06


def test_series_recovers_a_step():
    assert compute_series_error(lambda x: 1.0 * (x[:, 1] > 0.4)) < 0.07


def test_single_index_locates_a_threshold_better_than_least_squares():
    x = np.random.default_rng(0).normal(size=(ROW_COUNT, 5))
    true_index = x @ [1, 0.5, 0, -0.3, 0]
    target = 1.0 * (true_index > 0.8)
    index_error, least_squares_error = (
        1 - np.corrcoef(index, true_index)[0, 1]
        for index in (
            fit_single_index(x, target, np.ones(ROW_COUNT)),
            x @ np.linalg.lstsq(x, target - target.mean())[0],
        )
    )
    assert index_error < least_squares_error / 5
