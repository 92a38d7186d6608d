"""Compute each row's influence on an estimate, including the nuisance fits, with one gradient."""

import jax
import jax.numpy as jnp

import jaxpolicy as jp

data = jp.designs.three_actions(jax.random.key(0), 1000)
x, is_treated = data.x[:, [4, 6]], data.w == 2


@jax.jit
@jax.value_and_grad
def estimate_effect(weights):
    scores = jp.action_scores(jax.random.key(1), x, is_treated, data.y, weights=weights)
    return jp.average_effect(scores).value


weights = jnp.ones(1000)
estimate, influence = estimate_effect(weights)
row_index = abs(influence).argmax()
predicted = -influence[row_index] / 2
actual = estimate_effect(weights.at[row_index].set(0.5))[0] - estimate

print(f"The estimate is {estimate:.3f}, with a standard error of {jnp.linalg.norm(influence):.3f}.")
print(f"Row {row_index} has the largest influence.")
print(f"Halving its weight changes the estimate by {actual:.4f} (predicted: {predicted:.4f}).")
