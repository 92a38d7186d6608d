"""Estimate the power of a 600-row experiment to show that targeting beats any constant policy."""

import jax
import jax.numpy as jnp

import jaxpolicy as jp

ROW_COUNT, REPLICATION_COUNT = 600, 100


def run_trial(key, effect):
    """Simulate one experiment and return whether the gain from targeting is significant.

    The CATE is `effect` where the first covariate is positive, and `-effect` elsewhere.
    """
    x_key, w_key, noise_key, fit_key = jax.random.split(key, 4)
    x, w = jax.random.normal(x_key, (ROW_COUNT, 2)), jax.random.bernoulli(w_key, 0.5, (ROW_COUNT,))
    y = effect * w * jnp.sign(x[:, 0]) + jax.random.normal(noise_key, (ROW_COUNT,))
    scores = jp.action_scores(
        fit_key, x, w, y, propensities=0.5, outcome_means=jnp.zeros((ROW_COUNT, 2))
    )
    cross_validated = jp.honest_value(
        lambda training_weights: jp.fit_tree(x, scores, 1, weights=training_weights).predict(x),
        scores,
    )
    return cross_validated.gain_over_best.interval()[0] > 0


effects = jnp.array([0.0, 0.2, 0.4, 0.6, 0.8])  # a JAX array, so the grid compiles only once
rejections = jp.monte_carlo(run_trial, jax.random.key(0), REPLICATION_COUNT, {"effect": effects})
power = rejections.mean(axis=1)
for effect, rejection_rate in zip(effects, power, strict=True):
    std_error = (rejection_rate * (1 - rejection_rate) / REPLICATION_COUNT) ** 0.5
    print(f"Effect {effect:.1f}: power {rejection_rate:.0%} ± {std_error:.0%}")
