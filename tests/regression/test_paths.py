"""Tests of elastic-net paths, bases and design matrices against R and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import eval_hermitenorm, factorial

import jaxpolicy as jp
from benchmarks.glmnet_paths import REFERENCE, fit_elastic_net_path
from jaxpolicy.regression.designs import KroneckerDesign
from jaxpolicy.regression.hermite import evaluate_hermite, fit_hermite_basis
from jaxpolicy.regression.splines import NaturalSpline


def format_test_id(fit):
    return f"{fit['family']}-{fit['l1_ratio']}-{fit['standardize']}"


@pytest.mark.parametrize("fit", REFERENCE["fits"], ids=format_test_id)
def test_paths_and_cross_validation_match_glmnet(fit):
    path = fit_elastic_net_path(fit, fold=np.array(REFERENCE["fold"]))
    is_solved = ~np.isnan(path.deviance)
    assert is_solved.sum() > 6
    for field in "coefficients", "deviance", "deviance_error":
        expected = np.array(fit[field])[is_solved]
        np.testing.assert_allclose(getattr(path, field)[is_solved], expected, atol=1e-4, rtol=0)
    for rule in "minimum", "one_standard_error":
        assert path.select_index(rule) == fit[rule]


@pytest.mark.parametrize("fit", [REFERENCE["fits"][i] for i in (0, 5, 8)], ids=format_test_id)
def test_default_penalty_grid_matches_glmnet(fit):
    path = fit_elastic_net_path(fit, penalties=None)
    np.testing.assert_allclose(path.penalties[::9], fit["penalties"], rtol=1e-6)
    np.testing.assert_allclose(path.coefficients[::9], fit["coefficients"], atol=1e-4)


def test_natural_spline_basis_matches_r():
    knots, points, expected = map(jnp.array, REFERENCE["spline"].values())
    spline = NaturalSpline.from_knots(knots)
    np.testing.assert_allclose(jax.vmap(spline)(points), expected, atol=1e-5)


def test_hermite_polynomials_match_scipy_and_terms_are_scaled_by_degree():
    x, degrees = np.random.default_rng(0).normal(size=(200, 3)), np.arange(5)
    expected = eval_hermitenorm(degrees, x[..., None]) / np.sqrt(factorial(degrees))
    np.testing.assert_allclose(evaluate_hermite(jnp.array(x), 4), expected, atol=1e-4)
    terms = fit_hermite_basis(jnp.array(x), jnp.ones(200), 3, standardize=False)(x)
    expected_scales = np.repeat(1 / (np.sqrt([3, 6, 10]) * [1, 2, 3]), [3, 6, 10])
    np.testing.assert_allclose(terms.std(axis=0), expected_scales, rtol=1e-4)


def test_kronecker_design_matches_dense_matrix():
    rng = np.random.default_rng(0)
    row_terms, bin_terms, weights, coefficients = map(rng.random, [(7, 3), (5, 2), (7, 5), (4, 6)])
    dense = np.einsum("kb,nr->nkbr", bin_terms, row_terms).reshape(35, 6)
    design = KroneckerDesign(jnp.array(row_terms), jnp.array(bin_terms))
    predictor, gram = design.predict(coefficients), design.compute_gram(weights)
    np.testing.assert_allclose(predictor.reshape(4, 35), coefficients @ dense.T, rtol=1e-5)
    np.testing.assert_allclose(gram, dense.T * weights.ravel() @ dense, rtol=1e-5)


@pytest.mark.parametrize("options", [{"l1_ratio": 2}, {"rule": "best"}, {"folds": 1}])
def test_invalid_option_raises_error_with_its_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jp.ElasticNet(**options)
