"""Tests of estimands with custom covariates, several corrections, or traced settings."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp
from tests.core_calls import KEY, LINEAR_OUTCOME


class SurrogateEffect(jp.Estimand):
    """The effect in a balanced experiment, from y given a surrogate and that fit given w."""

    columns = ("surrogate",)

    def fit(self, folds: jp.Folds, data: jp.Sample):
        covariates = data["surrogate"][:, None]
        outcome = folds.regress(LINEAR_OUTCOME, data.y, covariates=covariates)
        return outcome, folds.regress(LINEAR_OUTCOME, outcome(covariates), data.w)

    def predict(self, models, data):
        outcome, nested = models
        return outcome(data["surrogate"][:, None]), nested(data.x, 0), nested(data.x, 1)

    @staticmethod
    def score(fitted, row):
        index, untreated, treated = fitted
        weight, nested = 4 * row.w - 2, untreated + row.w * (treated - untreated)
        corrections = [(weight, index - nested)]
        return jp.Score(treated - untreated, weight, row.y - index, corrections=corrections)


class ScaledOutcome(jp.Estimand):
    def __init__(self, scale):
        self.scale, self.label = scale, "scaled"

    def fit(self, folds, data):
        return folds.regress(LINEAR_OUTCOME, data.y)

    def predict(self, models, data):
        return models(data.x), self.scale

    @staticmethod
    def score(fitted, row):
        mean, scale = fitted
        return jp.Score(scale * mean, scale, row.y - mean)


def test_custom_covariates_and_two_corrections_match_least_squares():
    x, shock, noise = np.random.default_rng(0).normal(size=(3, 1000))
    w = np.arange(1000) % 2
    surrogate = x + w + shock
    y = 3 * surrogate + noise
    data = {"x": x[:, None], "w": w, "y": y, "surrogate": surrogate}
    scores = jp.cross_fit(KEY, SurrogateEffect(), data)
    training = np.asarray(scores.folds) != 0
    index = np.polyval(np.polyfit(surrogate[training], y[training], 1), surrogate)
    terms = np.c_[np.ones(1000), w, x]
    slopes = np.linalg.lstsq(terms[training], index[training])[0]
    expected = slopes[1] + (4 * w - 2) * (y - terms @ slopes)
    np.testing.assert_allclose(scores.residual[~training], (y - index)[~training], atol=0.03)
    np.testing.assert_allclose(scores.rewards[~training, 1], expected[~training], atol=0.1)


def test_traced_setting_leaks_no_tracer_into_apply_scores():
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    data = {"x": x[:, None], "w": 0 * x, "y": y}
    scores = jax.jit(lambda scale: jp.cross_fit(KEY, ScaledOutcome(scale), data))(3.0)
    applied = jp.apply_scores(scores.nuisances, **data)
    assert jp.average_effect(applied).value == pytest.approx(3 * y.mean(), abs=1e-5)
