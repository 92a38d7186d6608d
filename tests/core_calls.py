"""Wrappers that express each public array function as a map from (x, w, y, weights) to a scalar."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxpolicy as jp

KEY = jax.random.key(0)
ROW_COUNT = 128
_RNG = np.random.default_rng(0)
INSTRUMENT = (_RNG.random(ROW_COUNT) < 0.5) * 1.0
ACTION = (_RNG.random(ROW_COUNT) < 0.5) * 1
SHORT_TRAINING = jp.Training(steps=20, batch_size=32)


def make_inputs(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, 2))
    w = x[:, 0] / 2 + 3 * INSTRUMENT + rng.normal(size=ROW_COUNT)
    y = (1 + x[:, 0]) * w / 3 + x[:, 1] * ACTION + rng.normal(size=ROW_COUNT)
    return tuple(map(jnp.asarray, (x, w, y, 0.5 + rng.random(ROW_COUNT))))


def _predict_linear(slopes, x, w):
    return (slopes * jnp.hstack([1, w, x])).sum()


class LinearOutcome:
    """A ridge regression that compiles quickly, for tests that do not depend on the model."""

    def fit(self, key, x, w, y, weights):
        design = jnp.c_[jnp.ones_like(w), w, x]
        gram = (weights[:, None, None] * design[:, None] * design[..., None]).sum(axis=0)
        moments = (weights * y * design.T).sum(axis=1)
        slopes = jnp.linalg.solve(gram + jnp.eye(len(gram)), moments)
        return jax.tree_util.Partial(_predict_linear, slopes)


class LinearRiesz:
    """The Riesz representer (w - E[w | x]) / 3 of a Gaussian dose with a linear mean."""

    def fit(self, key, x, w, y, weights):
        slopes = LINEAR_OUTCOME.fit(key, x, 0 * w, -w, weights).args[0]
        return jax.tree_util.Partial(_predict_linear, slopes.at[1].set(1) / 3)


LINEAR_OUTCOME = LinearOutcome()
LINEAR_MODEL_OPTIONS = {"outcome_model": LINEAR_OUTCOME, "riesz_model": LinearRiesz(), "folds": 2}


def sum_estimate(estimate):
    return (estimate.value + estimate.std_error).sum()


def compute_dose_scores(x, w, y, weights, models=LINEAR_MODEL_OPTIONS):
    return jp.dose_scores(KEY, x, w, y, weights=weights, **models)


def make_effect_function(**models):
    return lambda *data: sum_estimate(
        jp.average_effect(compute_dose_scores(*data, LINEAR_MODEL_OPTIONS | models))
    )


def estimate_action_effect(x, w, y, weights, **models):
    scores = jp.action_scores(KEY, x, ACTION, y, weights=weights, **models)
    return sum_estimate(jp.average_effect(scores))


def estimate_instrument_effect(x, w, y, weights, **models):
    scores = jp.instrument_scores(KEY, x, w, y, INSTRUMENT, weights=weights, folds=2, **models)
    return sum_estimate(jp.average_effect(scores))


def evaluate_applied_scores(x, w, y, weights):
    scores = jp.apply_scores(compute_dose_scores(x, w, y, weights).nuisances, x[::-1], w, y)
    resampled = scores.with_cost(0.1)[:100:][np.arange(ROW_COUNT) % 100]
    return sum_estimate(jp.policy_value(ACTION, resampled))


def evaluate_tree(x, w, y, weights, **options):
    tree = jp.fit_tree(x, jnp.c_[w / 9, y], weights=weights, **options)
    return tree.value + (tree.predict(x) * y).mean()


def evaluate_policy_fit(x, w, y, weights):
    fit = jp.fit_policy(KEY, x, jnp.c_[w / 9, y], depth=1, weights=weights)
    gains = sum_estimate(fit.gain) + sum_estimate(fit.gain_over_best)
    return gains + (fit.tree.predict(x) * y).mean()


def evaluate_soft_policy(x, w, y, weights):
    rewards = jnp.c_[w / 9, y]
    initial_policy = jp.SoftTree.from_tree(jp.fit_tree(x, rewards, depth=1), x, softness=1.0)
    policy = jp.train_policy(
        KEY, initial_policy, x, rewards, weights=weights, training=SHORT_TRAINING
    )
    return (policy.probabilities(x) * rewards).mean() + policy.harden(x, rewards).value


def sum_diagnostics(x, w, y, weights):
    diagnostics = jp.diagnose(compute_dose_scores(x, w, y, weights), x, w)
    return (
        diagnostics.outcome_r_squared
        + diagnostics.riesz_loss[0]
        + sum_estimate(diagnostics.imbalance)
    )


def run_monte_carlo(x, w, y, weights):
    def run_trial(key):
        value = (weights * y * jax.random.normal(key, y.shape)).mean()
        return jp.Estimate(value, w.std(), jnp.int32(0))

    return sum_estimate(jp.summarize(jp.monte_carlo(run_trial, KEY, 5), x.mean()).rmse)


def estimate_honest_value(x, w, y, weights):
    scores = compute_dose_scores(x, w, y, weights)
    value = jp.honest_value(
        lambda fold_weights: jp.fit_tree(x, scores, 1, weights=fold_weights).predict(x), scores, 2
    )
    bound = jp.uniform_bound(KEY, x, scores, 1, level=0.5, draws=3)
    return sum_estimate(value.gain) + sum_estimate(value.gain_over_best) + bound.lower_bound


def sum_elastic_net_path(x, w, y, weights):
    path = jp.ElasticNet(0.5, folds=3).path(
        jnp.c_[x, w],
        y,
        weights=weights,
        fold=np.arange(ROW_COUNT) % 3,
        penalties=jnp.array([0.6, 0.3, 0.05]) * weights.mean(),
    )
    return path.coefficients.sum() + path.deviance.sum()


FAST_FUNCTIONS = {
    "dose_scores": make_effect_function(),
    "action_scores": lambda *data: estimate_action_effect(
        *data, outcome_model=LINEAR_OUTCOME, propensities=0.5
    ),
    "apply_scores": evaluate_applied_scores,
    "fit_tree": lambda *data: evaluate_tree(*data, depth=1),
    "soft policies": evaluate_soft_policy,
    "diagnose": sum_diagnostics,
    "monte_carlo": run_monte_carlo,
    "ElasticNet.path": sum_elastic_net_path,
    "honest_value, uniform_bound": estimate_honest_value,
}
SLOW_FUNCTIONS = {
    "default dose_scores": make_effect_function(outcome_model=None, riesz_model=None),
    "default action_scores": estimate_action_effect,
    "default instrument_scores": estimate_instrument_effect,
    "shifts": make_effect_function(shifts=[0.3]),
    "paper_recipe": make_effect_function(**jp.paper_recipe()),
    "RieszRegression": make_effect_function(riesz_model=jp.RieszRegression()),
    "MinimaxWeights": make_effect_function(riesz_model=jp.MinimaxWeights()),
    "trained models": make_effect_function(
        outcome_model=jp.TrainedOutcome(training=SHORT_TRAINING),
        riesz_model=jp.FromDensity(jp.TrainedDensity(training=SHORT_TRAINING)),
    ),
    "depth 2": evaluate_tree,
    "depth 3": lambda *data: evaluate_tree(*data, depth=3, min_leaf_size=5),
    "depth 5": lambda *data: evaluate_tree(*data, depth=5),
    "rademacher_complexity": lambda *data: (
        jp.rademacher_complexity(KEY, data[0], compute_dose_scores(*data)).value
    ),
    "budget": lambda *data: evaluate_tree(*data, max_share=0.3),
    "fit_policy": evaluate_policy_fit,
}
