"""Tests of the instrumental variable scores, on data with an unobserved confounder."""

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxpolicy as jp
from tests.estimands.samples import KEY, OracleModel, compute_rmse

ROW_COUNT = 3000


def make_instrument_data(seed=0, binary_z=True, binary_w=True, strength=lambda x: 1):
    """Return (x, w, y, z) with a CATE of 1 + x1 and an ATE of 1.

    `strength(x)` multiplies the first-stage coefficient of z.
    """
    rng = np.random.default_rng(seed)
    x, confounder = rng.normal(size=(ROW_COUNT, 2)), rng.normal(size=ROW_COUNT)
    z = x[:, 0] / 2 + rng.logistic(size=ROW_COUNT)
    z = z > 0 if binary_z else z / 2
    w = 2 * strength(x) * z + confounder - 1
    w = w > 0 if binary_w else w
    return x, w, x[:, 0] + w * (1 + x[:, 1]) + confounder, z


@pytest.mark.parametrize("binary_z", [True, False])
@pytest.mark.parametrize("binary_w", [True, False])
def test_effect_is_recovered_under_unobserved_confounding(binary_z, binary_w):
    x, w, y, z = make_instrument_data(0, binary_z, binary_w)
    scores = jp.instrument_scores(KEY, x, w, y, z)
    effect = jp.average_effect(scores)
    assert abs(effect.value - 1) < 3 * effect.std_error < 0.25
    assert scores.support.strength.f_statistic > 300
    x, w, y, z = make_instrument_data(1, binary_z, binary_w)
    assert (
        compute_rmse(jp.apply_scores(scores.nuisances, x, w, y, z).plug_in[:, 1], 1 + x[:, 1]) < 0.4
    )


def test_regularized_riesz_representer_matches_closed_form():
    x, w, y, z = make_instrument_data(binary_w=False)
    propensity = expit(x[:, 0] / 2)
    nuisances = {
        "propensities": propensity,
        "propensity_model": OracleModel(lambda x, z: 2 * z - 1),
    }
    scores = jp.instrument_scores(KEY, x, w, y, z, directions=["raise", "lower"], **nuisances)
    precision = 4 * propensity * (1 - propensity)
    shrinkage = precision / (precision + precision.mean() * np.sqrt(400 / ROW_COUNT))
    expected = (z - propensity) / (propensity * (1 - propensity) * 2) * shrinkage / shrinkage.mean()
    np.testing.assert_allclose(scores.riesz, np.outer(expected, [0, 1, -1]), rtol=1e-3)
    assert float(scores.support.strength.compliance) == pytest.approx(2)


def test_precomputed_nuisances_are_used_and_required_for_new_rows():
    x, w, y, z = make_instrument_data(binary_w=False)
    propensity = expit(x[:, 0] / 2)
    nuisances = {
        "propensities": propensity,
        "treatment_means": np.tile([-1, 1], (ROW_COUNT, 1)),
        "outcome_means": x[:, 0] + (2 * propensity - 1) * (1 + x[:, 1]),
    }
    scores = jp.instrument_scores(KEY, x, w, y, z, **nuisances)
    residual = y - nuisances["outcome_means"] - (w - 2 * propensity + 1) * scores.plug_in[:, 1]
    np.testing.assert_allclose(scores.residual, residual, atol=1e-4)
    rescored = jp.apply_scores(scores.nuisances, x, w, y, z, **nuisances)
    assert compute_rmse(rescored.rewards, scores.rewards) < scores.rewards[:, 1].std() / 5
    with pytest.raises(ValueError, match="for the new rows too"):
        jp.apply_scores(scores.nuisances, x, w, y, z)


def test_effect_is_invariant_to_affine_recoding_of_instrument():
    x, w, y, z = make_instrument_data()
    codings = z, 1e9 - 3 * z
    effects = [jp.average_effect(jp.instrument_scores(KEY, x, w, y, coding)) for coding in codings]
    assert float(effects[0].value) == pytest.approx(float(effects[1].value), abs=5e-3)


def test_effect_is_recovered_with_skewed_instrument_or_heterogeneous_compliance():
    x, _, _, _ = make_instrument_data()
    z, confounder = np.random.default_rng(1).normal(size=(2, ROW_COUNT))
    z = np.r_[9999, np.exp(1.5 * z[1:])]
    skewed = x, (w := z.clip(max=200) + confounder), w + confounder, z
    for data in (
        skewed,
        make_instrument_data(binary_w=False, strength=lambda x: 0.15 + (x[:, 0] > 0)),
    ):
        effect = jp.average_effect(jp.instrument_scores(KEY, *data))
        assert abs(effect.value - 1) < 3 * effect.std_error < 0.75


def test_out_of_fold_predictions_ignore_held_out_outcomes():
    x, w, y, z = make_instrument_data()
    before = jp.instrument_scores(KEY, x, w, y, z)
    is_held_out = np.asarray(before.folds == 3)
    after = jp.instrument_scores(KEY, x, w, np.where(is_held_out, 5 - 3 * y, y), z)
    np.testing.assert_array_equal(after.plug_in[is_held_out], before.plug_in[is_held_out])


@pytest.mark.slow
def test_jit_and_vmap_match_eager_calls_and_isolate_a_failure():
    def estimate_effect(*data):
        return jp.average_effect(jp.instrument_scores(KEY, *data))

    samples = [
        make_instrument_data(),
        make_instrument_data(binary_z=False),
        make_instrument_data(strength=lambda x: 0),
    ]
    stacked = map(np.stack, zip(*samples, strict=True))
    effects = jax.jit(jax.vmap(estimate_effect))(*stacked)
    eager = [estimate_effect(*data).value for data in samples[:2]]
    np.testing.assert_allclose(effects.value, [*eager, np.nan], atol=0.01)
    assert effects.status.tolist() == [0, 0, jp.Status.WEAK_INSTRUMENT]


X, W, Y, Z = make_instrument_data()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_instrument_data(strength=lambda x: 0), "too weak.*F statistic"),
        (make_instrument_data(strength=lambda x: x[:, 1] > 0), "too weak.*compliance is near 0"),
        ((X, W, Y, np.ones(ROW_COUNT)), "instrument is constant"),
        ((X, W, Y, X[:, 0] > 0), "no overlap"),
        ((X, W, Y, X[:, 0]), "determine the instrument"),
        ((X, W, Y, np.arange(ROW_COUNT) < 3), "Too few rows have the higher value"),
        ((X, W, Y, Z[1:]), "unequal lengths: z"),
        ((X, W, Y, np.r_[np.nan, Z[1:]]), "instrument z has missing"),
    ],
)
def test_invalid_input_raises_descriptive_error(data, message):
    with pytest.raises(ValueError, match=message):
        jp.instrument_scores(KEY, *data)
