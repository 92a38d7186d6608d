"""Test data with closed-form nuisances, and helpers that the score tests share."""

import dataclasses

import jax
import numpy as np
from jax.tree_util import Partial

KEY = jax.random.key(0)


def make_linear_data(seed=0, row_count=500):
    """Return (x, w, y) with `row_count` rows, where w given x is N(x0, 1) and dm/dw is 1 + x0."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2))
    w = x[:, 0] + rng.normal(size=row_count)
    return x, w, (1 + x[:, 0]) * w + 2 * x[:, 0] + x[:, 1] + rng.normal(size=row_count)


def compute_rmse(first, second):
    """Return the root mean squared difference between `first` and `second`."""
    return np.sqrt(np.mean((np.asarray(first) - second) ** 2))


@dataclasses.dataclass(frozen=True)
class OracleModel:
    """A `Model` whose `fit` ignores the data and returns `function`."""

    function: object

    def fit(self, key, x, w, y, weights):
        return Partial(self.function)
