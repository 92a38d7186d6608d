"""`shrink_effects` recovers the CATE from noisy scores, using only the rows of positive weight."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp

ROW_COUNT = 2000
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(ROW_COUNT, 3)), 2 * RNG.normal(size=ROW_COUNT)
CODES = RNG.integers(6, size=ROW_COUNT)


def shrink_noisy_effect(effect, x=X, **options):
    return np.asarray(jp.shrink_effects(x, np.c_[0 * NOISE, effect + NOISE], **options))[:, 1]


def assert_recovers_effect(estimate, effect, is_interior=slice(None)):
    """Assert that `estimate` is calibrated, and has half the squared error of a trivial estimate.

    The trivial estimate is the true mean, or zero if `effect` is constant. Rows next to a
    discontinuity keep their raw scores by design, so the error counts only `is_interior` rows.
    """
    assert estimate.mean() == pytest.approx(effect.mean(), abs=0.05)
    if is_heterogeneous := np.ptp(effect) > 0:
        assert np.polyfit(effect, estimate, 1)[0] == pytest.approx(1, abs=0.25)
    trivial_error = effect.var() if is_heterogeneous else np.mean(effect**2)
    assert np.mean((estimate - effect)[is_interior] ** 2) < trivial_error / 2


@pytest.mark.parametrize(
    ("effect", "is_interior"),
    [
        (np.full(ROW_COUNT, 0.3), slice(None)),
        (X[:, 0] / 2, slice(None)),
        (0.8 * (X[:, 1] > 0.5), abs(X[:, 1] - 0.5) > 0.25),
        (np.sign(X[:, 0] * X[:, 2]) / 2, abs(X[:, [0, 2]]).min(axis=1) > 0.25),
    ],
    ids=["constant", "slope", "step", "checkerboard"],
)
def test_shrinkage_removes_noise_and_recovers_the_effect(effect, is_interior):
    estimate = shrink_noisy_effect(effect)
    assert np.mean((estimate - effect) ** 2) < 0.3 * NOISE.var()
    assert_recovers_effect(estimate, effect, is_interior)


def test_effect_is_recovered_with_categories_missing_values_and_many_columns():
    x = np.c_[RNG.normal(size=(ROW_COUNT, 20)), CODES, np.where(X[:, 0] > 1, np.nan, X[:, 1])]
    effect = np.array([1, -1, 0, 1, -1, 0])[CODES] / 2 + (X[:, 0] > 1)
    estimate = shrink_noisy_effect(effect, x, categories={20: 6})
    assert np.mean((estimate - effect) ** 2) < 0.12 * NOISE.var()
    assert_recovers_effect(estimate, effect)


def test_zero_weight_rows_do_not_affect_the_fit():
    is_active = np.arange(ROW_COUNT) % 3 > 0
    first, second = (
        shrink_noisy_effect(X[:, 0] + offset * ~is_active, weights=is_active) for offset in (0, 50)
    )
    np.testing.assert_array_equal(first, second)
    assert_recovers_effect(first[is_active], X[is_active, 0])


def test_duplicate_rows_in_a_cluster_add_no_evidence():
    clusters = np.arange(ROW_COUNT) // 20
    scores = np.c_[0 * NOISE, NOISE[clusters]]
    unclustered_std, clustered_std = (
        jp.shrink_effects(X[clusters], scores, clusters=labels)[:, 1].std()
        for labels in (None, clusters)
    )
    assert clustered_std < unclustered_std / 3


def test_jit_and_vmap_agree_with_eager_calls():
    batch = np.stack([np.c_[0 * NOISE, slope * X[:, 0] + NOISE] for slope in (0.2, 1e6)])
    batched_rewards = jax.jit(jax.vmap(jp.shrink_effects, (None, 0)))(X, batch)
    for rewards, scores in zip(batched_rewards, batch, strict=True):
        expected = jp.shrink_effects(X, scores)
        assert np.std(rewards - expected) < 0.02 * expected.std()


def test_mean_is_preserved_when_the_effect_depends_on_the_propensity():
    rng = np.random.default_rng(1)
    is_member = rng.random(8000) < 0.5
    propensity, effect = np.where(is_member, 0.5, 0.08), np.where(is_member, 1, -2)
    x, w = rng.normal(size=(8000, 1)), rng.random(8000) < propensity
    y = w * effect + rng.normal(size=8000)
    nuisances = {"propensities": propensity, "outcome_means": np.zeros((8000, 2))}
    scores = jp.action_scores(jax.random.key(0), x, w, y, **nuisances)
    assert jp.shrink_effects(x, scores)[:, 1].mean() == pytest.approx(effect.mean(), abs=0.15)
