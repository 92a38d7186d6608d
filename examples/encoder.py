"""Train an encoder end to end through a soft policy, on minibatches of doubly robust scores.

The scores are computed from the raw covariates and held fixed. If gradients flowed into the scores,
the encoder would learn to discard confounders, because confounding bias can inflate the objective.
"""

import jax
import jax.numpy as jnp
import optax

import jaxpolicy as jp

COST = 0.23  # close to the average derivative, so that no constant policy has a gain
data_key, fit_key, init_key, batch_key, test_key = jax.random.split(jax.random.key(0), 5)
data = jp.designs.gaussian_dose(data_key, 10_000)
scores = jp.dose_scores(fit_key, data.x, data.w, data.y).with_cost(COST)


def encode_covariates(encoder, x):
    return jnp.tanh(x @ encoder)


encoder = 0.3 * jax.random.normal(init_key, (6, 6))
head = jp.SoftPolicy.linear(encode_covariates(encoder, data.x))


def predict_probabilities(parameters, x):
    encoder, head_parameters = parameters
    return head.with_parameters(head_parameters).probabilities(encode_covariates(encoder, x))


def compute_loss(parameters, row_indices):
    probabilities = predict_probabilities(parameters, data.x[row_indices])
    return -jp.policy_value(probabilities, scores[row_indices]).value


optimizer = optax.adam(0.02)


def update_parameters(state, row_indices):
    parameters, optimizer_state = state
    gradients = jax.grad(compute_loss)(parameters, row_indices)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return (optax.apply_updates(parameters, updates), optimizer_state), None


initial_parameters = encoder, head.parameters
minibatches = jax.random.randint(batch_key, (1000, 256), 0, len(scores))
(trained_parameters, _), _ = jax.lax.scan(
    update_parameters, (initial_parameters, optimizer.init(initial_parameters)), minibatches
)

test_data = jp.designs.gaussian_dose(test_key, 50_000)
gain = test_data.derivative - COST
before, after = (
    (predict_probabilities(p, test_data.x)[:, 1] * gain).mean()
    for p in (initial_parameters, trained_parameters)
)
print(f"True value on test rows: {before:.4f} before training, and {after:.4f} after.")
print(f"Raising everyone's dose is worth {gain.mean():.4f}.")
