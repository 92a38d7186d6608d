"""Density and Riesz models recover the closed forms of normal and log-normal doses."""

import jax
import numpy as np
from scipy import stats

import jaxpolicy as jp

ROW_COUNT, KEY = 3000, jax.random.key(0)
X, NOISE = np.random.default_rng(0).normal(size=(2, ROW_COUNT)).astype(np.float32)


def fit_and_predict(model, w):
    x = X[:, None]
    function = model.fit(KEY, x, w, 0 * w, np.ones_like(X))
    return jax.jit(jax.vmap(function))(x, w)


def compute_miscalibrated_riesz(x, w):
    return 2 * (w - x[0]) + 0.5


class MiscalibratedRiesz:
    def fit(self, key, x, w, y, weights):
        return jax.tree_util.Partial(compute_miscalibrated_riesz)


def test_series_density_matches_a_log_normal_density():
    w = 40 * np.exp(0.3 * X + 0.5 * NOISE)
    expected = stats.lognorm.logpdf(w, 0.5, scale=40 * np.exp(0.3 * X))
    assert np.mean(abs(fit_and_predict(jp.SeriesDensity(), w) - expected)) < 0.08


def test_balancing_corrects_the_scale_and_offset_of_a_riesz_representer():
    riesz = fit_and_predict(jp.Balanced(MiscalibratedRiesz()), X + NOISE)
    assert np.sqrt(np.mean((riesz - NOISE) ** 2)) < 0.15


def test_lindsey_density_has_the_score_of_a_normal_density():
    penalty = jp.ElasticNet(l1_ratio=0, size=1e-4)
    model = jp.FromDensity(jp.LindseyDensity("quadratic", degree=2, bins=60, penalty=penalty))
    riesz = jax.jit(fit_and_predict, static_argnums=0)(model, X + NOISE)
    assert np.sqrt(np.mean((riesz - NOISE) ** 2)) < 0.15
