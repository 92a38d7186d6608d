"""Tests of the default models on the NumPy and JAX back ends, and of training-row subsampling."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxpolicy as jp
from jaxpolicy.core.checks import Checks
from jaxpolicy.crossfit import sample
from jaxpolicy.nuisance.hazard import SeriesHazard
from jaxpolicy.nuisance.inputs import fit_input_basis
from jaxpolicy.nuisance.training_rows import select_training_rows, subsample_weights
from jaxpolicy.regression.smooths import fit_orthonormal_basis

KEY = jax.random.key(0)
SUBSAMPLING_MODELS = [jp.SeriesOutcome, jp.SeriesDensity, jp.Stacked, SeriesHazard]


@dataclasses.dataclass(frozen=True)
class RowCounter:
    """A custom model that predicts its number of training rows with positive weight."""

    def fit(self, key, x, w, y, weights):
        return jax.tree_util.Partial(predict_constant, (weights > 0).sum().astype(w.dtype))


@dataclasses.dataclass(frozen=True)
class ConfigurableRowCounter(RowCounter):
    subsample_above: int | None = None
    takes_numpy: bool = False


def predict_constant(constant, x, w):
    return constant + 0 * w


def select_weights(model, row_count):
    """Return the weights that `model` is fit with, given `row_count` rows of weight one."""
    x, w, y = make_mixed_data(row_count)
    return select_training_rows(model, x, w, y, np.ones(row_count, np.float32), None)[3]


def make_mixed_data(row_count, seed=0):
    """Return x, w and y, where x has continuous, binary and skewed, partly missing columns."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 4)).astype(np.float32)
    w = (x[:, 0] + rng.normal(size=row_count)).astype(np.float32)
    y = w * x[:, 1] + 3 * (x[:, 2] > 0.3) * (x[:, 0] > 0) + rng.normal(size=row_count)
    x[:, 2], x[:, 3] = x[:, 2] > 0.3, np.where(rng.random(row_count) < 0.1, np.nan, np.exp(x[:, 3]))
    return x, w, y.astype(np.float32)


def test_numpy_fit_on_selected_rows_matches_jax_fit_with_zero_weights():
    x, w, y = make_mixed_data(800)
    weights, clusters = np.arange(800, dtype=np.float32) % 3, np.arange(800) // 4
    mask = weights > 0
    host_fit = jp.Stacked().fit(KEY, x[mask], w[mask], y[mask], weights[mask], clusters[mask])
    assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(host_fit))
    fit_and_predict = jax.jit(lambda *data: jp.Stacked().fit(KEY, *data)(data[0], data[1]))
    np.testing.assert_allclose(
        host_fit(x, w), fit_and_predict(x, w, y, weights, clusters), atol=2e-3
    )
    np.testing.assert_allclose(jax.vmap(host_fit)(x, w), host_fit(x, w), atol=1e-4)


def test_new_row_count_does_not_recompile_models():
    def compute_scores(row_count):
        x, w, y = make_mixed_data(row_count)
        return jp.dose_scores(KEY, x, w, y), jp.action_scores(KEY, x, w > 0, y)

    def record_compilation(event, seconds, fun_name="", **_):
        compiled_names.append(fun_name) if "backend_compile" in event else None

    compute_scores(500)
    compiled_names = []
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        compute_scores(3111)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert set(compiled_names) <= {"jit(_score_rows)"}


def test_subsample_is_uniform_over_periodic_row_orders():
    target, weights = np.random.default_rng(0).normal(size=80_000), np.ones(80_000)
    subsampled = subsample_weights(weights, [target, 0 * target], 10_000)
    for period in 2, 7, 24:
        by_phase = np.bincount(np.arange(80_000) % period, subsampled) * period / 80_000
        np.testing.assert_allclose(by_phase, 0.5, atol=0.01)
    assert subsample_weights(weights, [target], 80_000).all()


def test_rare_event_disables_subsampling():
    event = 1.0 * (np.arange(80_000) % 100 == 0)
    assert subsample_weights(np.ones(80_000), [event], 10_000).all()


@pytest.mark.parametrize("model_class", SUBSAMPLING_MODELS)
def test_subsample_above_sets_number_of_training_rows(model_class):
    assert model_class().subsample_above == 20_000
    assert len(select_weights(model_class(), 20_000)) == 20_000
    assert len(select_weights(model_class(), 40_000)) == pytest.approx(40_000 / 2 ** (1 / 3), abs=9)
    assert len(select_weights(model_class(subsample_above=5_000), 40_000)) == pytest.approx(
        20_000, abs=9
    )
    assert len(select_weights(model_class(subsample_above=None), 40_000)) == 40_000


def test_fixed_and_tuned_penalties_select_same_rows():
    x, w, y = make_mixed_data(40_000)
    inputs = x, w, y, np.ones(40_000, np.float32), np.arange(40_000)
    tuned_rows = select_training_rows(jp.SeriesOutcome(), *inputs)[4]
    fixed_weights = select_training_rows(jp.SeriesOutcome(1.0), *inputs)[3]
    assert len(tuned_rows) < len(fixed_weights) == 40_000
    np.testing.assert_array_equal(np.flatnonzero(fixed_weights), tuned_rows)


@pytest.mark.parametrize("model_class", SUBSAMPLING_MODELS)
@pytest.mark.parametrize("invalid", [0, -1, 2.5, True, "all"])
def test_invalid_subsample_above_raises_error(model_class, invalid):
    with pytest.raises(ValueError, match="subsample_above"):
        model_class(subsample_above=invalid)


def test_invalid_subsample_above_of_custom_model_raises_error():
    with pytest.raises(ValueError, match="subsample_above"):
        select_weights(ConfigurableRowCounter(subsample_above=0), 100)


@pytest.mark.parametrize("model_class", SUBSAMPLING_MODELS)
def test_subsample_above_is_static(model_class):
    model = model_class(subsample_above=100)
    assert jax.tree.leaves(model) == []
    assert jax.jit(lambda model: model)(model) == model


@pytest.mark.parametrize(
    ("density", "expected"),
    [(jp.SeriesDensity(100), 100), (jp.SeriesDensity(None), None), (jp.TrainedDensity(), None)],
)
def test_wrapper_models_forward_subsample_above(density, expected):
    assert jp.FromDensity(density).subsample_above == expected
    assert jp.Balanced(jp.FromDensity(density)).subsample_above == expected


def test_takes_numpy_drops_zero_weight_rows_without_subsampling():
    x, w, y = make_mixed_data(60_000)
    weights, model = np.arange(60_000) % 2.0, ConfigurableRowCounter(takes_numpy=True)
    selected_w = select_training_rows(model, x, w, y, weights, None)[1]
    np.testing.assert_array_equal(selected_w, w[1::2])


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize(
    ("model", "expected_row_count"),
    [
        (RowCounter(), 800),
        (ConfigurableRowCounter(subsample_above=100), 400),
        (ConfigurableRowCounter(subsample_above=100, takes_numpy=True), 400),
    ],
)
def test_cross_fitting_applies_subsample_above_of_custom_model(
    model, expected_row_count, is_jitted
):
    def predict_row_counts(x, w, y):
        options = {"outcome_model": model, "propensities": 0.5, "folds": 2}
        scores = jp.action_scores(KEY, x, w > 0, y, **options)
        return y - scores.residual

    x, w, y = make_mixed_data(1600)
    row_counts = (jax.jit(predict_row_counts) if is_jitted else predict_row_counts)(x, w, y)
    np.testing.assert_allclose(row_counts, expected_row_count, atol=5)


def test_subsampled_fit_scores_all_rows_and_recovers_average_effect():
    x, w, y = make_mixed_data(60_000)
    scores = jp.dose_scores(KEY, x, w, y + 0.5 * w)
    effect = jp.average_effect(scores)
    assert np.all(scores.weights > 0)
    assert float(effect.value) == pytest.approx(0.5 + x[:, 1].mean(), abs=0.02)


def test_basis_of_aggregated_discrete_column_matches_float64_fit():
    rng = np.random.default_rng(0)
    x = np.c_[rng.random(40_000) < 0.3, rng.poisson(2, 40_000), np.ones(40_000)].astype(np.float32)
    x[::7, 1], weights = np.nan, rng.integers(3, size=40_000).astype(np.float32)
    aggregated = fit_input_basis(x, weights)
    expected = fit_orthonormal_basis(x.astype(float), weights.astype(float), np.arange(3) == 0)
    np.testing.assert_allclose(aggregated(x[:200]), expected(x[:200].astype(float)), atol=5e-3)


def test_columnwise_read_of_large_input_gives_same_sample(monkeypatch):
    x, w, y = make_mixed_data(300)
    data = {"x": x + np.array([0, 1e6, 0, 0]), "w": w, "y": y, "weights": np.arange(300) % 3}
    expected = sample.read_sample(data, Checks(), "xwy")
    monkeypatch.setattr("jaxpolicy.backend.column_blocks.LARGE_ROW_COUNT", 0)
    np.testing.assert_equal(vars(sample.read_sample(data, Checks(), "xwy")), vars(expected))
    assert expected.origins[1] == pytest.approx(1e6, abs=1)
