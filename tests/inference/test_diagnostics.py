"""Tests of `diagnose` on nuisance models with known misspecification."""

import numpy as np
import pytest

import jaxpolicy as jp
from tests.estimands.samples import KEY, OracleModel, make_linear_data

TRUE_OUTCOME_MODEL = OracleModel(lambda x, w: (1 + x[0]) * w + 2 * x[0] + x[1])


def compute_diagnostics(riesz_function, **options):
    x, w, y = make_linear_data(row_count=4000)
    models = {"outcome_model": TRUE_OUTCOME_MODEL, "riesz_model": OracleModel(riesz_function)}
    return jp.diagnose(jp.dose_scores(KEY, x, w, y, **models, **options), x, w)


def compute_imbalance_z_scores(diagnostics):
    return np.asarray(diagnostics.imbalance.value / diagnostics.imbalance.std_error)


def test_true_nuisance_models_have_expected_losses_and_no_imbalance():
    x, w, y = make_linear_data(row_count=4000)
    diagnostics = compute_diagnostics(lambda x, w: w - x[0], directions=["lower"])
    assert float(diagnostics.outcome_r_squared) == pytest.approx(1 - 1 / y.var(), abs=0.01)
    assert float(diagnostics.riesz_loss[0]) == pytest.approx(
        np.mean((w - x[:, 0]) ** 2) - 2, abs=1e-4
    )
    assert abs(compute_imbalance_z_scores(diagnostics)).max() < 3.5
    np.testing.assert_array_equal(diagnostics.largest_rows[0], np.argsort(-abs(w - x[:, 0]))[:10])


def test_riesz_model_that_omits_confounder_is_imbalanced_on_it():
    diagnostics = compute_diagnostics(lambda x, w: w / 2)
    constant, dose, _, confounder, other = compute_imbalance_z_scores(diagnostics)[0, :5]
    assert confounder > 10
    assert max(abs(constant), abs(dose), abs(other)) < 3.5
    assert float(diagnostics.riesz_loss[0]) == pytest.approx(-0.5, abs=0.05)


def test_diagnostics_are_computed_per_shift():
    diagnostics = compute_diagnostics(lambda x, w: w - x[0], shifts=[0.3, -0.5])
    np.testing.assert_allclose(diagnostics.riesz_loss, 1 - np.exp([0.3**2, 0.5**2]), atol=0.05)
    assert abs(compute_imbalance_z_scores(diagnostics)).max() < 3.5
