"""The published designs match their reference values, and the default estimator is efficient."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp


@pytest.mark.parametrize(
    ("design", "derivative", "bound"),
    [(jp.designs.gaussian_dose, 0.2285, 0.322), (jp.designs.non_gaussian_dose, 0.2214, 0.287)],
)
def test_dose_designs_match_reference_values(design, derivative, bound):
    data = design(jax.random.key(0), 400_000)
    assert data.average_derivative == pytest.approx(derivative, abs=2e-4)
    assert data.derivative.mean() == pytest.approx(derivative, abs=1e-3)
    assert data.true_scores.std() == pytest.approx(bound, abs=3e-3)
    assert np.mean(data.riesz * data.y) == pytest.approx(derivative, abs=4e-3)


@pytest.mark.slow
def test_default_estimator_is_near_the_efficiency_bound():
    def run_trial(key):
        data_key, fit_key = jax.random.split(key)
        data = jp.designs.gaussian_dose(data_key, 1800)
        scores = jp.dose_scores(fit_key, data.x, data.w, data.y)
        return jp.average_effect(scores), data.true_scores.mean()

    estimates, oracle = jp.monte_carlo(run_trial, jax.random.key(0), 30)
    # Added in quadrature to the oracle's error of 0.0076, this limit gives an RMSE of 0.009.
    assert np.sqrt(np.mean((estimates.value - oracle) ** 2)) < 0.0048
    assert estimates.std_error.mean() == pytest.approx(0.0076, rel=0.15)
