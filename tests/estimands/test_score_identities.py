"""Scores and their diagnostics satisfy closed-form identities when the nuisances are known."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxpolicy as jp

ROW_COUNT, KEY = 2000, jax.random.key(0)
RNG = np.random.default_rng(0)
X, (CONFOUNDER, NOISE) = RNG.normal(size=(ROW_COUNT, 1)), RNG.normal(size=(2, ROW_COUNT))
PROPENSITY = 0.1 + 0.8 * expit(2 * X[:, 0])
Z = RNG.random(ROW_COUNT) < PROPENSITY
W = 1.0 * (2 * Z + CONFOUNDER > 1)
Y = X[:, 0] + 2 * W + CONFOUNDER + NOISE
WEIGHTS, CLUSTERS = RNG.uniform(0.2, 1, ROW_COUNT), np.arange(ROW_COUNT) // 4


@dataclasses.dataclass(frozen=True)
class FixedModel:
    function: object

    def fit(self, key, x, w, y, weights):
        return jax.tree_util.Partial(self.function)


def test_overlap_reports_the_kish_size_of_the_inverse_propensity_weights():
    scores = jp.action_scores(KEY, X, Z, Y, propensities=PROPENSITY, weights=WEIGHTS)
    arm_weights = WEIGHTS * np.array([~Z / (1 - PROPENSITY), Z / PROPENSITY])
    expected = arm_weights.sum(axis=1) ** 2 / (arm_weights**2).sum(axis=1)
    np.testing.assert_allclose(scores.support.overlap.effective_rows, expected, rtol=1e-4)


def test_instrument_levels_include_the_residual_correction():
    """The level of arm a is E[y | x] + (a - E[w | x]) (tau + g r) + r, for the residual r."""
    treatment_mean = 0.16 + 0.68 * PROPENSITY
    outcome_mean = X[:, 0] + 2 * treatment_mean
    scores = jp.instrument_scores(
        KEY,
        X,
        W,
        Y,
        Z,
        propensities=PROPENSITY,
        treatment_means=np.tile([0.16, 0.84], (ROW_COUNT, 1)),
        outcome_means=outcome_mean,
    )
    residual = Y - outcome_mean - (W - treatment_mean) * scores.plug_in[:, 1]
    effect = scores.plug_in[:, 1] + scores.riesz[:, 1] * residual
    expected = [outcome_mean + (arm - treatment_mean) * effect + residual for arm in (0, 1)]
    np.testing.assert_allclose(scores.levels, np.transpose(expected), atol=1e-4)


def test_true_density_corrects_a_wrong_outcome_model_at_a_dose_level():
    """E[y(1)] is 1, whereas the rows with a dose near 1 have a mean outcome of 2.2."""
    x, noise = np.random.default_rng(1).normal(size=(2, 30_000))
    w = x / 2 + noise
    estimand = jp.Levels(
        [1.0],
        FixedModel(lambda x, w: 0 * w),
        FixedModel(lambda x, w: jax.scipy.stats.norm.logpdf(w, x[0] / 2)),
    )
    scores = jp.cross_fit(KEY, estimand, {"x": x[:, None], "w": w, "y": w + 3 * x})
    assert scores.levels[:, 1].mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("compute_scores", "arrays"),
    [
        (jp.action_scores, (X, W, Y)),
        (jp.dose_scores, (X, CONFOUNDER, Y)),
        (jp.instrument_scores, (X, W, Y, Z)),
    ],
    ids=["actions", "dose", "instrument"],
)
def test_weights_and_clusters_propagate_to_the_scores(compute_scores, arrays):
    scores = compute_scores(KEY, *arrays, weights=WEIGHTS, clusters=CLUSTERS, folds=2)
    np.testing.assert_allclose(scores.weights, WEIGHTS / WEIGHTS.max(), rtol=1e-5)
    np.testing.assert_array_equal(scores.clusters, CLUSTERS)
