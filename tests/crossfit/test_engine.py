"""Tests of `cross_fit` with custom estimands, extra columns and fold labels, and of `levels`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxpolicy as jp
from jaxpolicy.backend import batching
from tests.core_calls import LINEAR_MODEL_OPTIONS, LINEAR_OUTCOME, LinearOutcome
from tests.estimands.samples import KEY, OracleModel, make_linear_data
from tests.estimands.test_actions import ROW_COUNT, make_binary_data, make_three_arm_data
from tests.estimands.test_instrument import make_instrument_data


class EffectOnTreated(jp.Estimand):
    """The effect on the treated, with the known propensity as an extra column."""

    columns = ("propensity",)

    def fit(self, folds, data):
        return folds.regress(LINEAR_OUTCOME, data.y, weight_multiplier=1 - data.w)

    def predict(self, models, data):
        return models(data.x)

    @staticmethod
    def score(untreated_mean, row):
        odds = row["propensity"] / (1 - row["propensity"])
        return jp.Score(0, row.w - (1 - row.w) * odds, row.y - untreated_mean)


def make_treated_data(seed=0):
    x, w, y = make_binary_data(seed, propensity_function=lambda x: expit(x[:, 1]))
    return {"x": x, "w": 1.0 * w, "y": y, "propensity": expit(x[:, 1])}


def test_custom_estimand_is_cross_fit_on_supplied_folds():
    data, fold = make_treated_data(), np.array(list("abc"))[np.arange(ROW_COUNT) % 3]
    scores = jp.cross_fit(KEY, EffectOnTreated(), data, fold)
    np.testing.assert_array_equal(scores.folds, np.arange(ROW_COUNT) % 3)
    design, expected = np.c_[np.ones(ROW_COUNT), data["x"]], np.zeros(ROW_COUNT)
    for name in "abc":
        is_training = (fold != name) & (data["w"] == 0)
        slopes = np.linalg.solve(
            design[is_training].T @ design[is_training] + np.eye(3),
            design[is_training].T @ data["y"][is_training],
        )
        weight = np.where(data["w"], 1, -np.exp(data["x"][:, 1]))
        expected += (fold == name) * weight * (data["y"] - design @ slopes)
    np.testing.assert_allclose(scores.rewards[:, 1], expected, atol=1e-3)


def test_custom_estimand_supports_intervals_trees_and_apply_scores():
    data, new_data = make_treated_data(), make_treated_data(1)
    scores = jp.cross_fit(KEY, EffectOnTreated(), data)
    effect, truth = jp.average_effect(scores), np.mean(data["w"] * (1 + data["x"][:, 1]))
    assert abs(effect.value - truth) < 3 * effect.std_error < 0.2
    tree = jp.fit_tree(data["x"], scores, depth=1, cost=data["propensity"])
    assert tree.feature[0] == 1
    assert abs(tree.threshold[0]) < 0.6
    new_effect = jp.average_effect(jp.apply_scores(scores.nuisances, **new_data))
    assert abs(new_effect.value - truth) < 3 * new_effect.std_error
    with pytest.raises(ValueError, match="column 'propensity' is missing"):
        jp.apply_scores(scores.nuisances, new_data["x"], new_data["w"], new_data["y"])


def test_custom_estimand_supports_vmap_and_grad():
    def estimate_effect(data):
        return jp.average_effect(jp.cross_fit(KEY, EffectOnTreated(), data)).value

    samples = [make_treated_data(seed) for seed in range(2)]
    batch = jax.tree.map(lambda *columns: np.stack(columns), *samples)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(estimate_effect)))(batch)
    np.testing.assert_allclose(values, [*map(estimate_effect, samples)], atol=1e-5)
    # The estimate is linear in the outcome.
    np.testing.assert_allclose((gradients["y"] * batch["y"]).sum(axis=1), values, atol=1e-4)


def test_levels_match_closed_form():
    x, w, y, means, propensities = make_three_arm_data()
    expected = means + (w[:, None] == np.arange(3)) * (y[:, None] - means) / propensities
    scores = jp.action_scores(
        KEY, x, w, y + 1e9, 3, outcome_means=means + 1e9, propensities=propensities
    )
    np.testing.assert_allclose(scores.with_cost(0.5)[:99].levels, expected[:99] + 1e9, 0, 1e-3)

    x, w, y = make_linear_data()
    models = OracleModel(lambda x, w: w), OracleModel(lambda x, w: w - x[0])
    scores = jp.cross_fit(KEY, jp.Nudge(["raise"], *models), {"x": x, "w": w, "y": y})
    np.testing.assert_allclose(scores.levels, y[:, None] + scores.rewards, atol=1e-5)


def test_instrument_levels_estimate_mean_potential_outcomes():
    levels = np.asarray(jp.instrument_scores(KEY, *make_instrument_data()).levels)
    assert (abs(levels.mean(axis=0) - [0, 1]) < 3 * levels.std(axis=0) / len(levels) ** 0.5).all()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (
            {"clusters": np.arange(ROW_COUNT) // 10},
            {"folds": np.arange(ROW_COUNT) % 2},
            "split a cluster",
        ),
        ({}, {"folds": np.zeros(ROW_COUNT)}, "number of folds.*at least 2"),
        ({}, {"folds": np.arange(9)}, "unequal lengths: folds"),
        ({}, {"folds": np.arange(ROW_COUNT) % 2, "repeats": 2}, "repeats must be 1"),
        (
            {"weights": np.arange(ROW_COUNT) % 2},
            {"folds": np.arange(ROW_COUNT) % 2},
            "contains every row",
        ),
        ({"propensity": np.full(ROW_COUNT, np.nan)}, {}, "propensity has missing"),
        ({"propensity": 1.7e9 + np.arange(ROW_COUNT)}, {}, "propensity loses precision"),
        (
            {"cluster": np.arange(ROW_COUNT)},
            {},
            "does not accept the column cluster.*clusters, propensity",
        ),
        ({"propensity": np.ones(7)}, {}, "unequal lengths: propensity"),
    ],
)
def test_invalid_input_raises_descriptive_error(columns, options, message):
    with pytest.raises(ValueError, match=message):
        jp.cross_fit(KEY, EffectOnTreated(), make_treated_data() | columns, **options)


def test_score_receives_boolean_and_integer_columns_without_float_cast():
    class LookupEstimand(EffectOnTreated):
        columns = "group", "flag"
        score = staticmethod(
            lambda _, row: jp.Score(jnp.array([3, 5])[row["group"]] * ~row["flag"], 0, 0)
        )

    data = make_treated_data() | {
        "propensity": None,
        "group": np.arange(ROW_COUNT) % 2,
        "flag": np.arange(ROW_COUNT) == 2,
    }
    assert jp.cross_fit(KEY, LookupEstimand(), data).rewards[:4, 1].tolist() == [3, 5, 0, 5]


def test_non_static_score_method_raises_type_error():
    class InstanceMethodEstimand(EffectOnTreated):
        def score(self, fitted, row): ...

    with pytest.raises(TypeError, match="staticmethod"):
        jp.cross_fit(KEY, InstanceMethodEstimand(), make_treated_data())


def test_pytree_structure_is_independent_of_settings():
    def compute_shift_scores(shift):
        return jp.dose_scores(
            KEY,
            *make_linear_data(),
            shifts=shift,
            **LINEAR_MODEL_OPTIONS | {"outcome_model": LinearOutcome()},
        )

    chex.assert_trees_all_equal_structs(compute_shift_scores(0.1), compute_shift_scores(0.2))
    custom_scores = [jp.cross_fit(KEY, EffectOnTreated(), make_treated_data()) for _ in range(2)]
    chex.assert_trees_all_equal_structs(*custom_scores)
    chex.assert_trees_all_equal_structs(
        jp.average_effect(custom_scores[0]), jp.Estimate(1.0, 1.0, 0)
    )


def test_traits_are_read_from_model_attributes():
    assert jp.Traits.from_model(LINEAR_OUTCOME) == jp.Traits()
    assert jp.Traits.from_model(jp.MinimaxWeights()) == jp.Traits(
        shift_invariant=True, in_sample=True
    )


def test_fit_memory_is_bounded_for_prime_row_count():
    def measure_temp_megabytes(row_count):
        x = jax.ShapeDtypeStruct((row_count, 2), float)
        column = jax.ShapeDtypeStruct((row_count,), float)
        lowered = jax.jit(jp.SeriesOutcome(1.0).fit).lower(KEY, x, column, column, column)
        return lowered.compile().memory_analysis().temp_size_in_bytes / 1e6

    assert measure_temp_megabytes(40_009) < 100


def test_overlapping_blocks_count_each_row_once(monkeypatch):
    monkeypatch.setattr(batching, "_ROWS_PER_BLOCK", 16)
    design, weights = np.random.default_rng(0).random((3, 53)), np.arange(53.0)
    gram = batching.compute_weighted_gram(design, weights)
    np.testing.assert_allclose(gram, design * weights @ design.T, rtol=1e-5)
    np.testing.assert_allclose(batching.vmap_rows(jnp.cumsum, design.T), design.T.cumsum(1), 1e-5)
