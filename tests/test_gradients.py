"""Tests of gradients through the models, with missing values, ties, constants and zero weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpolicy as jp
from jaxpolicy.regression.boosting import fit_boosted_trees
from jaxpolicy.regression.families import LINEAR
from tests import core_calls

HAS_ZERO_WEIGHT = np.arange(core_calls.ROW_COUNT) < 5


def make_degenerate_inputs():
    x, w, y, weights = core_calls.make_inputs()
    incomplete_column = jnp.where(np.arange(core_calls.ROW_COUNT) % 9 == 0, jnp.nan, x[:, 1])
    return (
        jnp.c_[x[:, 0], incomplete_column, x[:, 1] > 0, np.ones(core_calls.ROW_COUNT)],
        w,
        y,
        weights * ~HAS_ZERO_WEIGHT,
    )


def assert_gradient_matches_finite_differences(function, arguments, directions):
    compute_value_and_gradient = jax.jit(jax.value_and_grad(function))
    _, gradient = compute_value_and_gradient(arguments)
    for index, direction in enumerate(directions):
        forward_value, backward_value = (
            compute_value_and_gradient(
                (*arguments[:index], arguments[index] + h * direction, *arguments[index + 1 :])
            )[0]
            for h in (1e-6, -1e-6)
        )
        directional_derivative = float((gradient[index] * direction).sum())
        assert directional_derivative != 0
        assert directional_derivative == pytest.approx(
            float(forward_value - backward_value) / 2e-6, rel=1e-5
        ), index
    return gradient


def make_directions():
    x, w, y, weights = core_calls.make_inputs(1)
    return jnp.c_[x, 0 * x], w, y, weights * ~HAS_ZERO_WEIGHT, 1.0


@pytest.mark.slow
def test_default_dose_scores_gradient_matches_finite_differences():
    def estimate_effect(data):
        options = {"folds": 2, "clusters": np.arange(core_calls.ROW_COUNT) // 2}
        return core_calls.sum_estimate(
            jp.average_effect(core_calls.compute_dose_scores(*data, options))
        )

    with jax.enable_x64():
        gradient = assert_gradient_matches_finite_differences(
            estimate_effect, make_degenerate_inputs(), make_directions()[:4]
        )
    assert not any(np.asarray(part)[HAS_ZERO_WEIGHT].any() for part in gradient)


MODEL_FACTORIES = {
    "ridge": lambda penalty: jp.SeriesOutcome(penalty),
    "lasso": lambda penalty: jp.HermiteOutcome(2, jp.ElasticNet(size=penalty / 30)),
    "network": lambda penalty: jp.TrainedOutcome(
        training=jp.Training(20, 32, weight_decay=penalty)
    ),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_fixed_penalty_gradient_matches_finite_differences(name):
    def estimate_effect(data):
        return core_calls.make_effect_function(outcome_model=MODEL_FACTORIES[name](data[4]))(
            *data[:4]
        )

    with jax.enable_x64():
        x, w, y, weights = make_degenerate_inputs()
        _, *other_directions = make_directions()
        arguments = core_calls.make_inputs()[0], w, y, weights, jnp.ones(())
        assert_gradient_matches_finite_differences(
            estimate_effect, arguments, [x[:, :1], *other_directions]
        )


def test_boosted_leaf_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2))

    def summarize_predictions(data):
        return (
            fit_boosted_trees(x, *data, np.arange(600) % 4 == 0, LINEAR)(x) * x[:, 0] * x[:, 1]
        ).mean()

    with jax.enable_x64():
        arguments = 3 * np.sign(x[:, 0] * x[:, 1]) + rng.normal(size=600), x[:, 0] / 9, np.ones(600)
        assert_gradient_matches_finite_differences(
            summarize_predictions, arguments, rng.normal(size=(3, 600))
        )


def test_tree_value_gradient_satisfies_envelope_theorem():
    x, w, y, weights = core_calls.make_inputs()
    rewards = jnp.c_[w / 9, y]
    gradient = jax.grad(lambda rewards: jp.fit_tree(x, rewards, weights=weights).value)(rewards)
    action_indicators = np.eye(2)[jp.fit_tree(x, rewards, weights=weights).predict(x)]
    np.testing.assert_allclose(
        gradient, action_indicators * weights[:, None] / weights.sum(), atol=1e-7
    )
