"""Gradient boosting matches a NumPy implementation that tries every split by brute force."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import expit

from jaxpolicy.regression.boosting import fit_boosted_trees
from jaxpolicy.regression.families import LINEAR, LOGISTIC

ROW_COUNT, DEPTH, LEARNING_RATE, LEAF_PENALTY = 600, 4, 0.4, 5


def assign_bins(x):
    """Return bin 0 for NaN, and otherwise one of 63 bins of the logistic transform of `x`."""
    return np.where(np.isnan(x), 0, 1 + np.minimum(np.floor(63 * expit(1.6 * x)), 62))


def fit_oblivious_tree(bins, gradients, hessians):
    """Return each row's value under a greedy tree that has one split per level."""

    def fit_leaves(leaves):
        gradient, hessian = (np.bincount(leaves, part) for part in (gradients, hessians))
        values = gradient / (hessian + LEAF_PENALTY)
        return values @ gradient, values[leaves]

    leaves = np.zeros(len(bins), int)
    for _ in range(DEPTH):
        splits = itertools.product(bins.T, range(64))
        candidates = [2 * leaves + (column > threshold) for column, threshold in splits]
        leaves = max(candidates, key=lambda candidate: round(fit_leaves(candidate)[0], 9))
    return LEARNING_RATE * fit_leaves(leaves)[1]


def fit_reference(x, y, offset, weights, is_validation, is_logistic):
    """Return the boosted correction to `offset` at the iteration of lowest validation loss."""

    def compute_deviance(predictor):
        if is_logistic:
            return 2 * (np.logaddexp(0, predictor) - y * predictor)
        return (y - predictor) ** 2

    bins, training_weights = assign_bins(x), weights * ~is_validation
    min_improvement = 3 * np.average(compute_deviance(offset), weights=weights)
    predictors, improvements = [offset], [0]
    for tree_count in range(1, 97):
        mean = expit(predictors[-1]) if is_logistic else predictors[-1]
        hessians = training_weights * (mean * (1 - mean) if is_logistic else 1)
        tree = fit_oblivious_tree(bins, training_weights * (y - mean), hessians)
        predictors.append(predictors[-1] + tree)
        decrease = compute_deviance(offset) - compute_deviance(predictors[-1])
        improvements.append(weights * is_validation @ decrease)
        is_significant = max(improvements) > min_improvement
        if tree_count - np.argmax(improvements) >= (8 if is_significant else 3):
            break
    return predictors[np.argmax(improvements) if is_significant else 0] - offset


@pytest.mark.parametrize(
    ("is_logistic", "signal", "is_jitted"),
    [(False, 2, False), (True, 2, False), (False, 0, False), (True, 2, True)],
)
def test_predictions_match_the_reference(is_logistic, signal, is_jitted):
    rng = np.random.default_rng(0)
    x, offset = rng.normal(size=(ROW_COUNT, 3)), rng.normal(size=ROW_COUNT) / 2
    x[::8, 2] = np.nan
    predictor = offset + signal * ((x[:, 0] > 0.3) * np.sign(x[:, 1]) + np.isnan(x[:, 2]))
    y = predictor + rng.logistic(size=ROW_COUNT)
    y = 1.0 * (y > 0) if is_logistic else y
    weights = rng.uniform(0.2, 2, ROW_COUNT) * (np.arange(ROW_COUNT) % 11 > 0)
    arrays = x, y, offset, weights, rng.random(ROW_COUNT) < 0.25

    def predict_correction(*arrays):
        return fit_boosted_trees(*arrays, LOGISTIC if is_logistic else LINEAR)(arrays[0])

    with jax.enable_x64():  # so that rounding cannot reorder nearly tied splits
        actual = (jax.jit(predict_correction) if is_jitted else predict_correction)(*arrays)
    expected = fit_reference(*arrays, is_logistic)
    assert expected.any() == bool(signal)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
