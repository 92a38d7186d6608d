"""Tests of soft policies on synthetic rewards whose optimal policy is known."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import linen

import jaxpolicy as jp

KEY = jax.random.key(0)


def simulate_rewards(compute_cate, seed=0, row_count=2000):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3))
    return x, np.c_[np.zeros(row_count), compute_cate(x) + rng.normal(size=row_count)]


def compute_relative_value(policy, compute_cate, transform_features=lambda x: x):
    """Return the value of `policy` on test rows, as a fraction of the optimal value."""
    x, _ = simulate_rewards(compute_cate, seed=1)
    return (
        np.mean(np.asarray(policy.predict(transform_features(x))) * compute_cate(x))
        / np.maximum(compute_cate(x), 0).mean()
    )


def compute_linear_cate(x):
    return x[:, 0] - x[:, 1] + 0.5


def compute_radial_cate(x):
    return 1.5 - x[:, 0] ** 2 - x[:, 1] ** 2


def compute_quadrant_cate(x):
    return np.where((x[:, 0] > -0.3) & (x[:, 2] < 0.5), 1.0, -1.0)


def test_linear_policy_learns_oblique_boundary_at_any_scale():
    x, rewards = simulate_rewards(compute_linear_cate)

    def transform_features(x):
        return x * [1e-3, 1e4, 1] + [0, 1.7e12, 0]

    initial_policy = jp.SoftPolicy.linear(transform_features(x))
    policy = jp.train_policy(KEY, initial_policy, transform_features(x), 1e-6 * rewards)
    assert compute_relative_value(policy, compute_linear_cate, transform_features) > 0.98
    np.testing.assert_allclose(
        policy.probabilities(transform_features(x)).sum(axis=1), 1, atol=1e-6
    )


def test_zero_weight_rows_do_not_affect_training():
    x, rewards = simulate_rewards(compute_linear_cate, row_count=300)
    initial_policy, weights = jp.SoftPolicy.linear(x), np.arange(300) % 3 > 0
    rewards_with_nan = np.where(weights[:, None], rewards, np.nan)
    weighted_policy = jp.train_policy(KEY, initial_policy, x, rewards_with_nan, weights=weights)
    subset_policy = jp.train_policy(KEY, initial_policy, x[weights], rewards[weights])
    np.testing.assert_allclose(
        weighted_policy.probabilities(x), subset_policy.probabilities(x), atol=1e-4
    )


def make_linen_policy(x):
    module = linen.Sequential([linen.Dense(32), linen.tanh, linen.Dense(2)])
    return jp.SoftPolicy.of(module.init(KEY, x[0]), module.apply)


def make_nnx_policy(x):
    # flax.nnx may not support the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 32, rngs=rngs), nnx.tanh, nnx.Linear(32, 2, rngs=rngs)
    return jp.SoftPolicy.of(nnx.Sequential(*layers))


@pytest.mark.parametrize(
    "make_policy",
    [
        lambda x: jp.SoftPolicy.network(KEY, x),
        lambda x: jp.SoftPolicy.of(eqx.nn.MLP(3, 2, 32, 1, key=KEY)),
        make_linen_policy,
        make_nnx_policy,
    ],
    ids=["builtin", "equinox", "linen", "nnx"],
)
def test_network_from_each_library_learns_radial_boundary(make_policy):
    x, rewards = simulate_rewards(compute_radial_cate)
    training = jp.Training(optimizer=optax.adam(0.01))
    assert (
        compute_relative_value(
            jp.train_policy(KEY, make_policy(x), x, rewards, training=training), compute_radial_cate
        )
        > 0.85
    )


def test_randomly_initialized_soft_tree_hardens_to_near_optimal_tree():
    x, rewards = simulate_rewards(compute_quadrant_cate)
    soft = jp.train_policy(KEY, jp.SoftTree.random(KEY, x), x, rewards)
    tree, optimal_tree = soft.harden(x, rewards), jp.fit_tree(x, rewards)
    assert compute_relative_value(tree, compute_quadrant_cate) > 0.9
    chosen_rewards = rewards[np.arange(len(x)), tree.predict(x)]
    assert float(tree.value) == pytest.approx(chosen_rewards.mean(), rel=1e-5)
    assert tree.value - 1e-6 <= optimal_tree.value <= tree.value + tree.gap
    assert not tree.certified


@pytest.mark.parametrize("seed", range(4))
def test_from_tree_and_harden_round_trip_preserves_predictions(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[1.7e9 + rng.integers(500, size=400), rng.integers(5, size=400), rng.random(400)]
    x[rng.random(x.shape) < 0.15] = np.nan
    rewards = rng.normal(size=(400, 3)) + np.c_[x[:, 1] % 2 == 1, np.isnan(x[:, 2]), np.zeros(400)]
    tree = jp.fit_tree(x, rewards, categories={1: 5}, leaf_penalty=0.02 * seed)
    soft = jp.SoftTree.from_tree(tree, x, actions=3)
    assert np.mean(soft.predict(x) == tree.predict(x)) > 0.97
    hardened = soft.harden(x, rewards)
    np.testing.assert_array_equal(hardened.predict(x), tree.predict(x))
    assert float(hardened.value) == pytest.approx(float(tree.value))


def test_optimizer_receives_original_parameter_structure():
    def compute_logits(parameters, row):
        return jax.numpy.array([parameters["frozen"], parameters["slope"] * row[0]])

    x, rewards = simulate_rewards(compute_linear_cate, row_count=300)
    optimizers = {"frozen": optax.set_to_zero(), "slope": optax.lion(0.01)}
    training = jp.Training(
        20, optimizer=optax.multi_transform(optimizers, {k: k for k in optimizers})
    )
    initial_policy = jp.SoftPolicy.of({"frozen": 0.0, "slope": 0.0}, compute_logits)
    trained = jp.train_policy(KEY, initial_policy, x, rewards, training=training).parameters
    assert trained["frozen"] == 0
    assert trained["slope"] > 0.1
    with pytest.raises(ValueError, match="nothing can be trained"):
        jp.train_policy(
            KEY, jp.SoftPolicy.of({"frozen": 0, "slope": 0}, compute_logits), x, rewards
        )


def test_action_mismatch_and_nonfinite_parameters_raise_errors():
    x, rewards = simulate_rewards(compute_linear_cate, row_count=300)
    with pytest.raises(ValueError, match="there are 2 actions"):
        jp.train_policy(KEY, jp.SoftPolicy.linear(x, actions=3), x, rewards)
    x[0, 0] = np.nan
    with pytest.raises(ValueError, match="Training gave missing"):
        jp.train_policy(KEY, jp.SoftPolicy.of(np.ones((2, 3)), jax.numpy.matmul), x, rewards)
