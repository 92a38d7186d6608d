"""Wrappers for peer packages. Each returns None if its package is not installed.

A `solve_*` function returns the seconds that its fit took and the predicted actions. The tree of a
`fit_*` function splits only on the first `test_x.shape[1]` columns.
"""

import functools
import importlib.util
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import time_calls

# STreeD needs one binary column per threshold, and does not finish on a continuous feature.
_MAX_BINARY_COLUMNS = 500
_R_SCRIPT_TEMPLATE = """
read <- function(name) {{
    numbers <- readBin(name, "double", file.size(name) / 8)
    matrix(numbers[-1], numbers[1], byrow = TRUE)
}}
writeBin(as.double({{ {} }}), "result")
"""
_FASTPOLICYTREE = """
library(policytree); library(fastpolicytree)
x <- read("x"); rewards <- read("rewards"); depth <- read("depth")[1]; times <- c()
while (sum(times) < 1)
    times <- c(times, system.time(tree <- fastpolicytree(x, rewards, depth))[["elapsed"]])
c(median(times), predict(tree, x) - 1)
"""
_GRF = """
library(policytree); library(fastpolicytree)
x <- read("x"); w <- read("w")[, 1]; y <- read("y")[, 1]; test_x <- read("test_x")
clusters <- if (file.exists("clusters")) read("clusters")[, 1]
seconds <- system.time({
    forest <- grf::causal_forest(x, y, w, clusters = clusters)
    tree <- fastpolicytree(x[, seq(ncol(test_x))], double_robust_scores(forest), 2)
})[["elapsed"]]
c(seconds, grf::average_treatment_effect(forest), predict(tree, test_x) - 1)
"""


_GRF_REWARDS = """
x <- read("x"); w <- read("w")[, 1]; y <- read("y")[, 1]
clusters <- if (file.exists("clusters")) read("clusters")[, 1]
forest <- if (max(w) > 1) grf::multi_arm_causal_forest(x, y, factor(w), clusters = clusters) else
    grf::causal_forest(x, y, w, clusters = clusters)
c(grf::get_scores(forest), predict(forest)$predictions)
"""


_GRF_SURVIVAL = """
x <- read("x"); w <- read("w")[, 1]; y <- read("y")[, 1]; event <- read("event")[, 1]
grf::get_scores(grf::causal_survival_forest(x, y, w, event, horizon = read("horizon")[1]))
"""


_SEQUENTIAL_RATE = """
x <- read("x"); w <- read("w")[, 1]; y <- read("y")[, 1]
scores <- grf::get_scores(grf::causal_forest(x, y, w)); fold <- sample(seq_along(y)) %% 5
z <- sapply(1:4, function(k) {
    earlier <- grf::causal_forest(x[fold < k, ], y[fold < k], w[fold < k])
    priority <- predict(earlier, x[fold == k, ])$predictions
    with(grf::rank_average_treatment_effect.fit(scores[fold == k], priority), estimate / std.err)
})
2 * pnorm(-abs(sum(z, na.rm = TRUE)) / 2)
"""


class FitResult(NamedTuple):
    seconds: float
    effect: float
    std_error: float
    actions: np.ndarray  # predicted for the test rows


@functools.cache
def _has_r_package(name):
    command = ["Rscript", "-e", f"library({name})"]
    return shutil.which("Rscript") and subprocess.run(command, capture_output=True).returncode == 0


def _run_r(code, **arrays):
    """Run the R `code`, which loads `arrays` with `read(name)`, and return its result vector."""
    with tempfile.TemporaryDirectory() as directory:
        for file_name, array in arrays.items():
            if array is not None:
                np.append(float(len(array)), array).tofile(Path(directory, file_name))
        Path(directory, "fit.R").write_text(_R_SCRIPT_TEMPLATE.format(code))
        subprocess.run(["Rscript", "fit.R"], cwd=directory, check=True, capture_output=True)
        return np.fromfile(Path(directory, "result"))


def solve_fastpolicytree(x, rewards, depth):
    if not _has_r_package("fastpolicytree"):
        return None
    result = _run_r(_FASTPOLICYTREE, x=x, rewards=rewards, depth=[depth])
    return result[0], result[1:].astype(int)


def fit_grf(data, test_x):
    """Fit a grf causal forest to `data`, and fastpolicytree to its doubly robust scores."""
    if not _has_r_package("fastpolicytree"):  # which needs grf
        return None
    result = _run_r(_GRF, x=data.x, w=data.w, y=data.y, clusters=data.clusters, test_x=test_x)
    return FitResult(*result[:3], result[3:])


def compute_grf_rewards(x, w, y, clusters=None):
    """Return a causal forest's scores and out-of-bag CATEs, each (row_count, action_count)."""
    if not _has_r_package("grf"):
        return None
    result = _run_r(_GRF_REWARDS, x=x, w=w, y=y, clusters=clusters).reshape(2, -1, len(x))
    return np.pad(result.swapaxes(1, 2), [(0, 0), (0, 0), (1, 0)])


def compute_grf_survival_scores(x, w, y, event, horizon):
    """Return a causal survival forest's scores, with shape (row_count, 2)."""
    if not _has_r_package("grf"):
        return None
    return np.outer(_run_r(_GRF_SURVIVAL, x=x, w=w, y=y, event=event, horizon=[horizon]), [0, 1])


def compute_sequential_rate_p_value(x, w, y):
    """Return the p-value of grf's RATE heterogeneity test, with Wager's sequential validation."""
    return _run_r(_SEQUENTIAL_RATE, x=x, w=w, y=y)[0] if _has_r_package("grf") else None


def compute_lightgbm_scores(x, w, y):
    """Return five-fold cross-fitted AIPW scores, with default LightGBM nuisance models."""
    if not importlib.util.find_spec("lightgbm"):
        return None
    from lightgbm import LGBMClassifier, LGBMRegressor

    in_arm, fold = w[:, None] == np.unique(w), np.random.default_rng(0).permutation(len(w)) % 5
    means, propensities = np.zeros((2, *in_arm.shape))
    with warnings.catch_warnings(action="ignore"):
        for held_out in (fold == k for k in range(5)):
            model = LGBMClassifier(verbose=-1).fit(x[~held_out], w[~held_out])
            propensities[held_out] = model.predict_proba(x[held_out]).clip(0.01, 0.99)
            for arm, training_mask in enumerate(in_arm.T & ~held_out):
                model = LGBMRegressor(verbose=-1).fit(x[training_mask], y[training_mask])
                means[held_out, arm] = model.predict(x[held_out])
    return means + in_arm * (y[:, None] - means) / propensities


def fit_econml(data, test_x):
    """Fit EconML's `DRPolicyTree` to `data`.

    With `honest=False` the leaves contain every row, so the mean leaf value is the average effect.
    """
    if not importlib.util.find_spec("econml"):
        return None
    from econml.policy import DRPolicyTree

    start = time.perf_counter()
    tree = DRPolicyTree(max_depth=2, honest=False, random_state=0)
    features, controls = np.hsplit(data.x, [test_x.shape[1]])
    with warnings.catch_warnings(action="ignore"):
        tree.fit(
            data.y,
            data.w,
            X=features,
            W=controls if controls.size else None,
            groups=getattr(data, "clusters", None),
        )
    seconds = time.perf_counter() - start
    return FitResult(seconds, tree.predict_value(features).mean(), np.nan, tree.predict(test_x))


def solve_streed(x, rewards, depth):
    """Fit STreeD on binarized features. The time excludes the binarization."""
    thresholds = [(j, value) for j, column in enumerate(x.T) for value in np.unique(column)[:-1]]
    if len(thresholds) > _MAX_BINARY_COLUMNS or not importlib.util.find_spec("pystreed"):
        return None
    from pystreed import STreeDInstanceCostSensitiveClassifier as Solver

    binary = np.column_stack([x[:, j] <= value for j, value in thresholds]).astype(np.intc)
    regrets = rewards.max(axis=1, keepdims=True) - rewards
    return _fit_and_predict(functools.partial(Solver, max_depth=depth), binary, regrets)


def solve_contree(x, rewards, depth):
    """Fit ConTree, which takes class labels and so requires `rewards` to be 0 or 1."""
    if not importlib.util.find_spec("pycontree"):
        return None
    from pycontree import ConTree

    return _fit_and_predict(functools.partial(ConTree, max_depth=depth), x, rewards.argmax(axis=1))


def _fit_and_predict(make_solver, x, target):
    """Return the lesser of a solver's first and warm fit times, and its predictions for `x`."""

    def fit_solver():
        solver = make_solver()
        solver.fit(x, target)
        return solver

    first_seconds, warm_seconds, solver = time_calls(fit_solver)
    return min(first_seconds, warm_seconds), solver.predict(x)
