"""Tests of the dose scores: formula, cross-fitting, invariances, JAX transformations and errors."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpolicy as jp
from tests.estimands.samples import KEY, OracleModel, compute_rmse, make_linear_data


def test_scores_match_the_closed_form():
    x, w, y = make_linear_data()
    scores = jp.dose_scores(
        KEY,
        x,
        w,
        y,
        outcome_model=OracleModel(lambda x, w: x[0] * jnp.sin(w) + w**2),
        riesz_model=jp.FromDensity(OracleModel(lambda x, w: -jnp.log(jnp.cosh(w - x[0])))),
        directions=["raise", "lower"],
    )
    slope, representer = x[:, 0] * np.cos(w) + 2 * w, np.tanh(w - x[:, 0])
    expected = slope + representer * (y - x[:, 0] * np.sin(w) - w**2)
    np.testing.assert_allclose(scores.plug_in[:, 1], slope, atol=1e-5)
    np.testing.assert_allclose(scores.riesz[:, 1], representer, atol=1e-5)
    np.testing.assert_allclose(scores.rewards, np.outer(expected, [0, 1, -1]), atol=1e-4)
    rescored = jp.apply_scores(scores.nuisances, x, w, y)
    np.testing.assert_allclose(rescored.rewards, scores.rewards, atol=1e-5)


def test_default_models_recover_derivative_and_riesz_representer():
    x, w, y = make_linear_data()
    scores = jp.dose_scores(KEY, x, w, y)
    assert compute_rmse(scores.plug_in[:, 1], 1 + x[:, 0]) < 0.2
    assert compute_rmse(scores.riesz[:, 1], w - x[:, 0]) < 0.35

    x, w, y = make_linear_data(seed=1)
    new_scores = jp.apply_scores(scores.nuisances, x, w, y)
    assert compute_rmse(new_scores.plug_in[:, 1], 1 + x[:, 0]) < 0.2


def test_out_of_fold_predictions_ignore_held_out_outcomes():
    x, w, y = make_linear_data()
    before = jp.dose_scores(KEY, x, w, y)
    is_held_out = np.asarray(before.folds == 2)
    after = jp.dose_scores(KEY, x, w, np.where(is_held_out, 50 - 9 * y, y))
    np.testing.assert_array_equal(after.plug_in[is_held_out], before.plug_in[is_held_out])
    np.testing.assert_array_equal(after.riesz[is_held_out], before.riesz[is_held_out])
    fitted = [(scores.outcome - scores.residual)[is_held_out] for scores in (before, after)]
    np.testing.assert_allclose(*fitted, atol=1e-4)
    assert not np.allclose(after.plug_in[~is_held_out], before.plug_in[~is_held_out], atol=0.1)


def test_scores_are_equivariant_to_affine_rescaling():
    x, w, y = make_linear_data()
    expected = jp.dose_scores(KEY, x, w, y).rewards
    scores = jp.dose_scores(KEY, x * [1e-6, 60] + [0, 1.8e9], 1e3 * w - 1e9, 1e-2 * y + 1e7)
    np.testing.assert_allclose(1e5 * scores.rewards, expected, atol=0.02)


def test_scores_ignore_zero_weight_rows_and_weight_scale():
    x, w, y = make_linear_data()
    weights = np.random.default_rng(0).uniform(0.5, 2, 500) * (np.arange(500) % 20 > 0)
    is_active = weights > 0
    scores = jp.dose_scores(KEY, x, w, np.where(is_active, y, np.nan), weights=1e9 * weights)
    subset = jp.dose_scores(
        KEY, x[is_active], w[is_active], y[is_active], weights=weights[is_active]
    )
    np.testing.assert_allclose(scores[is_active].rewards, subset.rewards, atol=0.01)


def test_duplicate_rows_within_cluster_do_not_reduce_standard_error():
    x, w, y = (np.repeat(array, 4, axis=0) for array in make_linear_data(row_count=125))
    clusters = np.repeat([f"shop {i}" for i in range(125)], 4)
    scores = jp.dose_scores(KEY, x, w, y, clusters=clusters)
    assert np.ptp(scores.folds.reshape(125, 4), axis=1).max() == 0
    cluster_scores = scores.rewards[::4, 1]
    expected = cluster_scores.std(ddof=1) / np.sqrt(125)
    assert jp.average_effect(scores).std_error == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.slow
def test_jit_and_vmap_match_eager_calls_and_isolate_a_failure():
    samples = [make_linear_data(seed) for seed in range(3)]
    x, w, y = map(np.stack, zip(*samples, strict=True))
    y[1, 7] = np.nan
    effects = jax.jit(jax.vmap(lambda *data: jp.average_effect(jp.dose_scores(KEY, *data))))(
        x, w, y
    )
    eager = [jp.average_effect(jp.dose_scores(KEY, *sample)).value for sample in samples]
    np.testing.assert_allclose(effects.value, [eager[0], np.nan, eager[2]], atol=1e-3)
    assert effects.status.tolist() == [0, jp.Status.NOT_FINITE, 0]


@dataclasses.dataclass(frozen=True)
class TrainingMean:
    def fit(self, key, x, w, y, weights):
        return jax.tree_util.Partial(lambda mean, x, w: mean, jnp.average(y, weights=weights))


def test_repeats_average_out_of_fold_predictions_over_independent_splits():
    x, w, y = make_linear_data()
    models = {"outcome_model": TrainingMean(), "riesz_model": OracleModel(lambda x, w: w - x[0])}

    def predict_out_of_fold(y, repeats):
        return y - jp.dose_scores(KEY, x, w, y, repeats=repeats, **models).residual

    assert np.std(predict_out_of_fold(y, 16)) < np.std(predict_out_of_fold(y, 1)) / 2
    perturbed_y = y + 400 * (np.arange(500) == 7)
    differences = predict_out_of_fold(perturbed_y, 16) - predict_out_of_fold(y, 16)
    assert abs(differences[7]) < 1e-3
    assert float(np.delete(differences, 7).mean()) == pytest.approx(400 / 499, rel=1e-3)


def test_poisson_dose_has_bounded_standard_error_and_covers_effect():
    x, _, _ = make_linear_data()
    rng = np.random.default_rng(1)
    w = rng.poisson(0.7, 500)
    y = w + x[:, 0] + rng.normal(size=500)
    for shifts in None, 1:
        effect = jp.average_effect(jp.dose_scores(KEY, x, w, y, shifts=shifts))
        assert abs(effect.value - 1) < 3 * effect.std_error < 1.2


def test_dose_outlier_does_not_trigger_determined_dose_status():
    x, w, y = make_linear_data()
    assert jp.dose_scores(KEY, x, np.r_[99_999, w[1:]], y).status == jp.Status.OK


def test_with_cost_composes_with_row_indexing():
    scores = jp.dose_scores(KEY, *make_linear_data())
    net_scores = scores.with_cost(0.2)[np.array([5, 3])]
    np.testing.assert_allclose(
        net_scores.rewards, np.array(scores.rewards)[[5, 3]] - [0, 0.2], atol=1e-6
    )
    assert len(net_scores) == 2


X, W, Y = make_linear_data()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"w": W[:-1]}, "unequal lengths: w has 499"),
        ({"y": np.r_[Y[:-1], np.nan]}, "outcome y has missing.*position 499"),
        ({"w": np.r_[np.inf, W[1:]]}, "dose w has missing or infinite"),
        ({"x": np.c_[X[:, 0], np.r_[np.inf, W[1:]]]}, "covariates x have infinite"),
        ({"w": np.ones(500)}, "dose w is constant"),
        ({"w": X[:, 0] - 2 * X[:, 1]}, "determine the dose"),
        ({"x": X[:9], "w": W[:9], "y": Y[:9]}, "too few rows"),
        ({"clusters": np.arange(500) % 3}, "too few clusters"),
        ({"directions": ["up"]}, "directions must be"),
        ({"folds": 1}, "folds must be"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        jp.dose_scores(KEY, **{"x": X, "w": W, "y": Y} | overrides)


@pytest.mark.slow
def test_blockwise_computation_matches_unblocked_scores(monkeypatch):
    def compute_rewards(y):
        return jp.dose_scores(KEY, X, W, y).rewards

    expected = compute_rewards(Y)
    monkeypatch.setattr("jaxpolicy.backend.batching._ROWS_PER_BLOCK", 128)
    monkeypatch.setattr("jaxpolicy.backend.batching._ROWS_PER_CACHE_BLOCK", 100)
    monkeypatch.setattr("jaxpolicy.backend.column_blocks._MAX_UNBLOCKED_SIZE", 50)
    monkeypatch.setattr("jaxpolicy.backend.column_blocks._VALUES_PER_CACHE_BLOCK", 50)
    for module in "estimands.dose", "regression.steps":
        monkeypatch.setattr(f"jaxpolicy.{module}.LARGE_ROW_COUNT", 50)
    jax.clear_caches()
    for function in compute_rewards, jax.jit(compute_rewards):
        np.testing.assert_allclose(function(Y), expected, atol=5e-3)
    jax.clear_caches()
