"""Tests of the trained models, on a design where dm/dw is 1 + x0 and g is w - x0."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jaxpolicy as jp
from tests.estimands.samples import KEY, compute_rmse, make_linear_data

X, W, Y = make_linear_data(row_count=2000)


def assert_scores_accurate(scores, max_effect_error, max_riesz_error):
    assert compute_rmse(scores.plug_in[:, 1], 1 + X[:, 0]) < max_effect_error
    assert compute_rmse(scores.riesz[:, 1], W - X[:, 0]) < max_riesz_error
    effect = jp.average_effect(scores)
    assert abs(effect.value - 1) < 3 * effect.std_error


@pytest.mark.parametrize("riesz", [jp.TrainedRiesz(), jp.FromDensity(jp.TrainedDensity())])
def test_built_in_networks_handle_large_offsets_and_missing_values(riesz):
    incomplete_column = np.where(np.arange(2000) % 7 == 0, np.nan, X[:, 1])
    x = np.c_[1e9 + 1e3 * X[:, 0], incomplete_column]
    scores = jp.dose_scores(
        KEY, x, W, Y + 1e8, outcome_model=jp.TrainedOutcome(), riesz_model=riesz, folds=3
    )
    assert_scores_accurate(scores, 0.35, 0.3)


class OutcomeModule(eqx.Module):
    layers: eqx.nn.MLP

    def __call__(self, x, w):
        return self.layers(jnp.append(w, x))


class RieszModule(linen.Module):
    @linen.compact
    def __call__(self, x, w):
        return linen.Dense(1)(jnp.append(w, x))


def test_equinox_and_flax_modules_work_without_adapter():
    outcome = jp.TrainedOutcome(OutcomeModule(eqx.nn.MLP(3, "scalar", 32, 1, jax.nn.silu, key=KEY)))
    riesz = jp.TrainedRiesz(apply=RieszModule().apply, init=RieszModule().init)
    scores = jp.dose_scores(KEY, X, W, Y, outcome_model=outcome, riesz_model=riesz, folds=3)
    assert_scores_accurate(scores, 0.35, 0.2)
    reapplied = jp.apply_scores(scores.nuisances, X, W, Y)
    assert_scores_accurate(reapplied, 0.35, 0.2)


def test_score_matching_fits_unnormalized_density():
    def compute_log_density(parameters, x, w):
        return -jnp.exp(parameters["log_precision"]) * (w - x @ parameters["slopes"]) ** 2 / 2

    model = jp.TrainedDensity(
        {"log_precision": jnp.ones(()), "slopes": jnp.zeros(2)}, compute_log_density
    )
    fitted = model.fit(KEY, *map(jnp.asarray, (X, W, Y)), jnp.ones(2000)).parameters.tree
    np.testing.assert_allclose(fitted["slopes"], [1, 0], atol=0.1)
    assert abs(fitted["log_precision"]) < 0.15


def test_changing_an_outcome_leaves_predictions_for_its_fold_unchanged():
    model = jp.TrainedOutcome(training=jp.Training(steps=40))
    x, w, y = make_linear_data(row_count=200)
    options = {"outcome_model": model, "propensities": 0.5, "folds": 2}
    before = jp.action_scores(KEY, x, w > 0, y, **options)
    after = jp.action_scores(KEY, x, w > 0, y + 50 * (np.arange(200) == 5), **options)
    same_fold = np.asarray(before.folds == before.folds[5])
    np.testing.assert_array_equal(before.plug_in[same_fold], after.plug_in[same_fold])
    assert compute_rmse(before.plug_in[~same_fold], after.plug_in[~same_fold]) > 0
