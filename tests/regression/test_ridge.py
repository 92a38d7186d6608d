"""Tests of the empirical Bayes ridge against direct optimization and known coefficients."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from jaxpolicy.regression import ridge
from jaxpolicy.regression.families import LINEAR, LOGISTIC


def fit_coefficients(terms, y, family, loadings):
    prior = ridge.Prior(jnp.zeros(len(terms)), jnp.asarray(loadings, "float32"))
    weights = jnp.ones(len(y))
    is_logistic = family is LOGISTIC
    return ridge.fit_ridge(jnp.asarray(terms), jnp.asarray(y), weights, prior, family, is_logistic)


def test_fixed_prior_gives_posterior_mode():
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(4, 80))
    y = 1.0 * (terms[0] + rng.logistic(size=80) > 0)

    def compute_loss(b):
        return (np.logaddexp(0, b @ terms) - y * (b @ terms)).sum() + b @ b / 2

    coefficients = fit_coefficients(terms, y, LOGISTIC, np.zeros((4, 1)))
    np.testing.assert_allclose(coefficients, minimize(compute_loss, np.zeros(4)).x, atol=1e-4)


def test_tuning_shrinks_only_the_group_of_zero_coefficients():
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(43, 120))
    y = terms[:3].sum(axis=0) + rng.normal(size=120)
    coefficients = fit_coefficients(terms, y, LINEAR, 3 * np.eye(2)[1 * (np.arange(43) >= 3)])
    least_squares = np.linalg.lstsq(terms.T, y)[0]
    assert np.linalg.norm(coefficients[3:]) < np.linalg.norm(least_squares[3:]) / 3
    np.testing.assert_allclose(jax.device_get(coefficients[:3]), 1, atol=0.3)
