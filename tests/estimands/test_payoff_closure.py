"""A payoff sees the current value of each variable that it reads."""

import numpy as np

import jaxpolicy as jp
from tests import core_calls


def test_changed_variable_changes_the_payoff():
    x, w, y = np.random.default_rng(0).normal(size=(3, 100))
    scores = jp.dose_scores(core_calls.KEY, x[:, None], w, y, **core_calls.LINEAR_MODEL_OPTIONS)
    settings = {}

    def compute_profit(price, sold):
        return (price - settings["unit_cost"]) * sold

    for unit_cost in 1.0, 5.0:
        settings["unit_cost"] = unit_cost
        profit = jp.with_payoff(scores, compute_profit, w).outcome
        np.testing.assert_allclose(profit, (w - unit_cost) * y, atol=1e-5)
