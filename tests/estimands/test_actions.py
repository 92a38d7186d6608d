"""Tests of the AIPW scores of discrete actions: formula, cross-fitting, overlap and errors."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import jaxpolicy as jp
from tests.estimands.samples import KEY, OracleModel, compute_rmse

ROW_COUNT = 1500


def make_binary_data(seed=0, propensity_function=lambda x: expit(x[:, 0])):
    """Return (x, w, y) under `propensity_function`, with a CATE of 1 + x1 and an ATE of 1."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, 2))
    w = rng.random(ROW_COUNT) < propensity_function(x)
    return x, w, 2 * x[:, 0] + w * (1 + x[:, 1]) + rng.normal(size=ROW_COUNT)


def make_three_arm_data(seed=0):
    """Return (x, w, y) for three actions, followed by the true outcome means and propensities."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, 2))
    propensities = softmax(x[:, :1] * [0, 0.5, -0.5], axis=1)
    means = x[:, :1] + x[:, 1:] * [0, 1, 2]
    w = (rng.random((ROW_COUNT, 1)) > propensities.cumsum(axis=1)).sum(axis=1)
    return x, w, means[np.arange(ROW_COUNT), w] + rng.normal(size=ROW_COUNT), means, propensities


def test_precomputed_nuisances_match_closed_form_aipw():
    x, w, y, means, propensities = make_three_arm_data()
    arm_scores = means + (w[:, None] == np.arange(3)) * (y[:, None] - means) / propensities
    nuisances = {"outcome_means": means + 1e9, "propensities": propensities}
    scores = jp.action_scores(KEY, x, w, y + 1e9, 3, **nuisances)
    np.testing.assert_allclose(scores.rewards, arm_scores - arm_scores[:, :1], atol=1e-4)
    rescored = jp.apply_scores(scores.nuisances, x, w, y + 1e9, **nuisances)
    np.testing.assert_allclose(rescored.rewards, scores.rewards)
    with pytest.raises(ValueError, match="for the new rows too"):
        jp.apply_scores(scores.nuisances, x, w, y)

    model = OracleModel(lambda x, action: x[0] + x[1] * action)
    model_scores = jp.action_scores(KEY, x, w, y, 3, outcome_model=model, propensities=propensities)
    np.testing.assert_allclose(model_scores.rewards, scores.rewards, atol=1e-4)


def test_default_models_recover_three_arm_nuisances_on_new_rows():
    scores = jp.action_scores(KEY, *make_three_arm_data()[:3], num_actions=3)
    x, w, y, means, propensities = make_three_arm_data(seed=1)
    new_scores = jp.apply_scores(scores.nuisances, x, w, y)
    inverse_weights = (w[:, None] == np.arange(3)) / propensities
    assert compute_rmse(new_scores.plug_in, means - means[:, :1]) < 0.2
    assert compute_rmse(new_scores.riesz, inverse_weights - inverse_weights[:, :1]) < 0.4


def test_stacked_model_outperforms_series_on_checkerboard_confounding():
    def compute_checkerboard(x):
        return np.sign(np.sin(2.5 * x[:, 0])) * np.sign(x[:, 1])

    x, w, y = make_binary_data(propensity_function=lambda x: expit(compute_checkerboard(x)))
    y = y + 3 * compute_checkerboard(x)
    stacked, series = (
        jp.action_scores(KEY, x, w, y, outcome_model=model, propensity_model=model)
        for model in (jp.Stacked(), jp.SeriesOutcome())
    )
    assert stacked.residual.std() < 0.7 * series.residual.std()
    assert abs(jp.average_effect(stacked).value - 1) < abs(jp.average_effect(series).value - 1) / 3


def test_out_of_fold_predictions_ignore_held_out_outcomes():
    x, w, y = make_binary_data()
    before = jp.action_scores(KEY, x, w, y)
    is_held_out = np.asarray(before.folds == 1)
    after = jp.action_scores(KEY, x, w, np.where(is_held_out, 5 - 3 * y, y))
    np.testing.assert_array_equal(after.plug_in[is_held_out], before.plug_in[is_held_out])
    assert not np.allclose(after.plug_in[~is_held_out], before.plug_in[~is_held_out], atol=0.1)


def test_zero_weight_rows_are_ignored_with_known_propensities():
    x, w, y = make_binary_data(propensity_function=lambda x: 0.3)
    is_active = np.arange(ROW_COUNT) % 40 > 0
    scores = jp.action_scores(
        KEY, x, np.where(is_active, w, 7), y, weights=is_active, propensities=0.3
    )
    subset = jp.action_scores(
        KEY, x[is_active], w[is_active], y[is_active], propensities=[0.7, 0.3]
    )
    np.testing.assert_allclose(scores[is_active].rewards, subset.rewards, atol=0.02)
    np.testing.assert_allclose(
        subset.riesz[:, 1], np.where(w[is_active], 1 / 0.3, -1 / 0.7), rtol=1e-6
    )
    np.testing.assert_allclose(
        subset.support.overlap.effective_rows, np.bincount(w[is_active]), 1e-4
    )


@pytest.mark.slow
def test_jit_and_vmap_match_eager_calls_and_isolate_a_failure():
    def estimate_effect(*data):
        return jp.average_effect(jp.action_scores(KEY, *data))

    samples = [make_binary_data(), make_binary_data(propensity_function=lambda x: x[:, 0] > 0)]
    x, w, y = map(np.stack, zip(*samples, strict=True))
    effects = jax.jit(jax.vmap(estimate_effect))(x, w, y)
    eager = estimate_effect(*samples[0])
    np.testing.assert_allclose(effects.value, [eager.value, np.nan], atol=5e-3)
    assert effects.status.tolist() == [0, jp.Status.NO_OVERLAP]


def test_large_region_without_overlap_is_excluded_from_population():
    x, w, y = make_binary_data(propensity_function=lambda x: 0.5 * (x[:, 1] < 0.5))
    scores, has_overlap = jp.action_scores(KEY, x, w, y), x[:, 1] < 0.5
    assert np.mean(scores.population == has_overlap) > 0.97
    effect = jp.average_effect(scores)
    assert abs(effect.value - 1 - x[has_overlap, 1].mean()) < 3 * effect.std_error < 0.3
    assert f"for {100 * np.mean(scores.population):.3g}% of the rows" in str(effect)


def test_small_region_without_overlap_adds_bias_allowance():
    x, w, y = make_binary_data(propensity_function=lambda x: 0.5 * (x[:, 0] < 2.2))
    propensities = np.where(x[:, 0] < 2.2, 0.5, 1e-3)
    scores = jp.action_scores(KEY, x, w, y, propensities=propensities)
    unmatched_fraction = np.mean(x[:, 0] >= 2.2)
    np.testing.assert_allclose(scores.support.overlap.unmatched, [0, unmatched_fraction], atol=1e-6)
    effect, standard_error = (
        jp.average_effect(scores),
        scores.rewards[:, 1].std() / np.sqrt(ROW_COUNT),
    )
    assert float(effect.std_error) == pytest.approx(float(standard_error), rel=1e-3)
    assert effect.bias_allowance == effect.bias_parts["overlap"]
    expected = np.hypot(standard_error, unmatched_fraction * scores.residual.std())
    assert float(effect.interval()[1] - effect.value) == pytest.approx(1.96 * expected, rel=0.05)
    assert jp.policy_value(1 * (x[:, 0] < 1.5), scores).bias_allowance == 0


def test_strong_prognostic_covariate_does_not_increase_total_error():
    x, w, y = make_binary_data(propensity_function=lambda x: expit(2 * x[:, 0]))
    weak, strong = (jp.action_scores(KEY, x, w, y + slope * x[:, 1]) for slope in (0, 30))
    assert jp.average_effect(strong).total_error < 1.2 * jp.average_effect(weak).total_error


def test_interval_covers_zero_when_arm_has_no_events():
    x, w = make_binary_data()[0], np.arange(ROW_COUNT) < 25
    y = ~w & (np.arange(ROW_COUNT) % 25 == 0)
    low, high = jp.average_effect(jp.action_scores(KEY, x, w, y)).interval()
    assert low < 0 < high < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_interval_covers_effect_in_small_cluster_randomized_trial(seed):
    rng, clusters = np.random.default_rng(seed), np.arange(ROW_COUNT) % 20
    x, w = rng.normal(size=(20, 2))[clusters], rng.permutation(np.arange(20) % 2)[clusters]
    y = w + x[:, 0] + rng.normal(size=20)[clusters] / 2 + rng.normal(size=ROW_COUNT)
    effect = jp.average_effect(jp.action_scores(KEY, x, w, y, clusters=clusters))
    assert abs(effect.value - 1) < 3 * effect.std_error < 2.5


X, W, Y = make_binary_data()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"w": 2 * W}, "indices from 0 to 1"),
        ({"w": np.r_[np.nan, W[1:]]}, "action w has missing"),
        ({"num_actions": 3}, "Too few rows have action 2"),
        ({"w": np.arange(ROW_COUNT) < 4}, "Too few rows have action 1"),
        (
            {"w": np.arange(ROW_COUNT) < 100, "clusters": np.arange(ROW_COUNT) // 50},
            "few clusters have action 1",
        ),
        ({"w": X[:, 0] + X[:, 1] > 0}, "no overlap"),
        ({"propensities": np.r_[1 - W[0], np.full(ROW_COUNT - 1, 0.5)]}, "given propensity is 0"),
        ({"weights": np.r_[1e5, np.ones(ROW_COUNT - 1)]}, "too few effective rows"),
        ({"clusters": np.arange(ROW_COUNT).clip(max=100)}, "too few effective clusters"),
        ({"propensities": 1.2}, "from 0 to 1"),
        ({"propensities": [0.5, 0.4]}, "sum to one"),
        ({"propensities": np.ones(7)}, "propensities has shape"),
        ({"propensities": 0.5, "propensity_model": jp.Stacked()}, "not both"),
        ({"outcome_means": np.full((ROW_COUNT, 2), np.nan)}, "outcome_means has missing"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        jp.action_scores(KEY, **{"x": X, "w": W, "y": Y} | overrides)
