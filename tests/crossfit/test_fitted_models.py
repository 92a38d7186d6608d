"""Tests of `Scores.models`, `compute_aipw` and `compute_dose_score` against known values."""

import jax
import numpy as np
import pytest
from scipy.stats import norm

import jaxpolicy as jp

KEY, ROW_COUNT = jax.random.key(0), 2000
RNG = np.random.default_rng(0)
U, NOISE, SHOCK = RNG.normal(size=(3, ROW_COUNT))
X = np.c_[1e9 + U, RNG.normal(size=ROW_COUNT)]  # far from zero, so the models see it centered
DOSE = 300 + U / 2 + SHOCK
Y = 5000 + U + 2 * (DOSE - 300) + NOISE / 2
ROW = np.array([1e9 + 0.5, 0.0])


@pytest.fixture(scope="module")
def dose_scores():
    return jp.dose_scores(KEY, X, DOSE, Y)


def test_dose_models_are_in_the_units_of_the_data(dose_scores):
    models = dose_scores.models
    assert models.predict_outcome(ROW, 300.5) == pytest.approx(5001.5, abs=0.1)
    assert models.predict_log_density(ROW, 301) == pytest.approx(norm.logpdf(0.75), abs=0.1)
    assert jax.grad(models.predict_outcome, 1)(ROW, 300.5) == pytest.approx(2, abs=0.1)
    assert jax.grad(models.predict_log_density, 1)(ROW, 301.0) == pytest.approx(-0.75, abs=0.15)


def test_each_fold_reproduces_its_residuals_and_their_mean_is_the_default(dose_scores):
    models, folds = dose_scores.models, np.asarray(dose_scores.folds)
    by_fold = np.array([models.get_fold(fold).predict_outcome(X, DOSE) for fold in range(5)])
    held_out = by_fold[folds, np.arange(ROW_COUNT)]
    np.testing.assert_allclose(Y - held_out, dose_scores.residual, atol=1e-4)
    np.testing.assert_allclose(by_fold.mean(axis=0), models.predict_outcome(X, DOSE), atol=1e-4)


def test_dose_formula_on_the_fitted_models_reproduces_the_scores():
    x, w, y = X - [1e9, 0], DOSE - 300, Y - 5000
    scores = jp.dose_scores(KEY, x, w, y, riesz_model=jp.FromDensity(jp.SeriesDensity()))

    def score_row(models, fold, *row):
        models = models.get_fold(fold)
        return jp.compute_dose_score(models.predict_outcome, models.predict_log_density, *row)

    score_rows = jax.jit(jax.vmap(score_row, (None, 0, 0, 0, 0)))
    actual = score_rows(scores.models, scores.folds, x, w, y)
    np.testing.assert_allclose(actual, scores.rewards[:, 1], atol=2e-3)


def test_aipw_formula_on_the_fitted_models_reproduces_the_levels():
    w = np.digitize(U / 2 + SHOCK, [-0.5, 0.5])
    y = 5000 + U + w + NOISE
    scores = jp.action_scores(KEY, X, w, y, 3)
    models, rows = scores.models.get_fold(2), np.asarray(scores.folds) == 2
    means = np.transpose([models.predict_outcome(X[rows], action) for action in range(3)])
    levels = jp.compute_aipw(w[rows], y[rows], means, models.predict_propensity(X[rows]))
    np.testing.assert_allclose(levels, scores.levels[rows], rtol=1e-5)
    expected = np.diff(norm.cdf([-np.inf, -0.5, 0.5, np.inf], 0.25))
    np.testing.assert_allclose(scores.models.predict_propensity(ROW), expected, atol=0.06)
    with pytest.raises(ValueError, match="action's index"):
        models.predict_outcome(ROW, 3)


def test_aipw_formula_takes_one_row_and_flags_an_unknown_action():
    assert jp.compute_aipw(0, 2.0, [1.0, 5.0], [0.25, 0.75]).tolist() == [5.0, 5.0]
    assert jp.compute_aipw([1], [2.0], [[1.0, 5.0]], [0.0, 1.0]).tolist() == [[1.0, 2.0]]
    assert np.isnan(jp.compute_aipw(2, 2.0, [1.0, 5.0], [0.5, 0.5])).all()


def test_instrument_models_give_the_structural_effect():
    z = np.arange(ROW_COUNT) % 4 == 0
    w = 1.0 * (3 * z + SHOCK > 1.5)
    models = jp.instrument_scores(KEY, X, w, 5000 + 2 * w + SHOCK, z).models
    effect = models.predict_outcome(ROW, 1) - models.predict_outcome(ROW, 0)
    assert effect == pytest.approx(2, abs=0.3)
    np.testing.assert_allclose(models.predict_propensity(ROW), [0.75, 0.25], atol=0.05)


def test_levels_use_the_model_of_a_point_mass():
    w = np.maximum(DOSE, 299)
    y = 2 * (w - 300) + 5 * (w == 299) + NOISE / 2
    models = jp.cross_fit(KEY, jp.Levels([299, 301]), {"x": X, "w": w, "y": y}).models
    assert models.predict_outcome(ROW, 299) == pytest.approx(3, abs=0.3)
    assert models.predict_outcome(ROW, 301) == pytest.approx(2, abs=0.3)


def test_missing_models_and_wrong_shapes_are_errors(dose_scores):
    with pytest.raises(TypeError, match="no propensity model"):
        dose_scores.models.predict_propensity(ROW)
    with pytest.raises(ValueError, match=r"shapes \(2,\)"):
        dose_scores.models.predict_outcome(ROW[:1], 300)
    with pytest.raises(ValueError, match="from 0 to 4"):
        dose_scores.models.get_fold(5).predict_outcome(ROW, 300)
