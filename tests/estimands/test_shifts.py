"""Tests of the scores for finite shifts of the dose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpolicy as jp
from tests.estimands.samples import KEY, OracleModel, compute_rmse, make_linear_data

TRUE_MODELS = {
    "outcome_model": OracleModel(lambda x, w: (1 + x[0]) * w + 2 * x[0] + x[1]),
    "riesz_model": OracleModel(lambda x, w: w - x[0]),
}


def compute_dose_changes(w, shifted):
    """Return `shifted - w`, or zero where `shifted` is outside the range of `w`."""
    return np.where((w.min() <= shifted) & (shifted <= w.max()), shifted - w, 0)


def test_effects_and_riesz_representers_match_closed_form():
    x, w, y = make_linear_data(row_count=4000)
    scores = jp.dose_scores(KEY, x, w, y, shifts=[0.5, "-10%"], **TRUE_MODELS)
    for action, shifted in (1, w + 0.5), (2, 0.9 * w):
        effect = (1 + x[:, 0]) * compute_dose_changes(w, shifted)
        np.testing.assert_allclose(scores.plug_in[:, action], effect, atol=1e-5)
    is_interior = abs(w) < 3
    ratios = [
        np.exp(((w - x[:, 0]) ** 2 - (source_dose - x[:, 0]) ** 2) / 2) / factor
        for source_dose, factor in [(w - 0.5, 1), (w / 0.9, 0.9)]
    ]
    assert compute_rmse(scores.riesz[is_interior, 1:], np.transpose(ratios)[is_interior] - 1) < 0.05


def test_riesz_representer_corrects_misspecified_outcome_model_on_bounded_dose():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(4000, 2)), rng.random(4000)
    y = 3 * w**2 + rng.normal(size=4000) / 4
    scores = jp.dose_scores(KEY, x, w, y, shifts=0.3, outcome_model=OracleModel(lambda x, w: w))
    effect, expected = jp.average_effect(scores), 1 - 0.3**3 - 0.7**3
    assert abs(effect.value - expected) < 3 * effect.std_error < 0.1
    assert jp.average_effect(scores, method="regression").value < expected - 0.3


def test_models_are_not_evaluated_outside_observed_dose_range():
    x, w, y = make_linear_data()

    def restrict_to_support(model):
        def evaluate_in_support(x, dose):
            return jnp.where(abs(dose) < 2.001, model.function(x, dose), jnp.nan)

        return OracleModel(evaluate_in_support)

    models = {name: restrict_to_support(model) for name, model in TRUE_MODELS.items()}
    scores = jp.dose_scores(KEY, x, w.clip(-2, 2), y, shifts=[0.7, "30%"], **models)
    assert np.isfinite(scores.rewards).all()
    np.testing.assert_array_equal(scores.plug_in[:, 1] == 0, (w > 1.3) | (w <= -2))


def test_percentage_shifts_apply_to_uncentered_dose():
    x, w, y = make_linear_data()
    scores = jp.dose_scores(KEY, x, w + 1e6, y, shifts=[0.5, "0.00005%"])
    np.testing.assert_allclose(scores.rewards[:, 2], scores.rewards[:, 1], atol=0.01)
    effect = jp.average_effect(scores)
    assert abs(effect.value - 0.5) < 3 * effect.std_error < 0.2
    x, w, y = make_linear_data(seed=1)
    new_scores = jp.apply_scores(scores.nuisances, x, w + 1e6, y)
    assert (
        compute_rmse(new_scores.plug_in[:, 1], (1 + x[:, 0]) * compute_dose_changes(w, w + 0.5))
        < 0.15
    )


def test_vmap_over_shifts_matches_eager_call_and_masks_invalid_shift():
    x, w, y = make_linear_data()

    def compute_rewards(shifts):
        return jp.dose_scores(KEY, x, w, y, shifts=shifts, **TRUE_MODELS).rewards

    batch = jax.jit(jax.vmap(compute_rewards))(jnp.array([0.5, 100, -0.2]))
    np.testing.assert_allclose(batch[::2, :, 1].T, compute_rewards([0.5, -0.2])[:, 1:], atol=1e-3)
    assert np.isnan(batch[1]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shifts": 100}, "within the observed range"),
        ({"shifts": "-100%"}, "above -100%"),
        ({"shifts": "ten"}, "percentage such as"),
        ({"shifts": [0]}, "not zero"),
        ({"shifts": 1, "directions": "raise"}, "not both"),
        ({"shifts": 4.0}, "conditional density is near zero"),
    ],
)
def test_invalid_shifts_raise_descriptive_error(options, message):
    with pytest.raises(ValueError, match=message):
        jp.dose_scores(KEY, *make_linear_data(), **options, **TRUE_MODELS)
