"""The studies whose checkpoints are stored in `fixtures/`, and the script that writes them.

A fixture is a gzipped SQL dump named `STUDY.WRITER.sql.gz`. It must be written by the version
that WRITER names, so run this from a checkout of that version:

    PYTHONPATH=CURRENT_CHECKOUT python -m tests.simulation.stored_studies WRITER STUDY...
"""

import contextlib
import dataclasses
import functools
import gzip
import sqlite3
import sys
import tempfile
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxpolicy as jp

KEY = jax.random.key(5)
FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")


@dataclasses.dataclass
class Options:
    model: object
    row_count: int = 100


@dataclasses.dataclass(slots=True)
class SlottedOptions:
    model: object


def make_config_grid():
    models = [
        jp.SeriesOutcome(),
        jp.SeriesOutcome(2.0),
        jp.Stacked(),
        jp.Balanced(jp.FromDensity(jp.SeriesDensity())),
        jp.RieszRegression(),
        jp.MinimaxWeights(),
        jp.TrainedOutcome(training=jp.Training(steps=5)),
        jp.paper_recipe(),
        Options(jp.Stacked()),
    ]
    return [{"model": model} for model in models] + [
        {"design": jp.designs.gaussian_dose},
        {"design": functools.partial(jp.designs.instrument, effect="product")},
    ]


def make_estimand_grid():
    return {"estimand": [jp.Nudge(), jp.Shift([0.5]), jp.Actions(3), jp.Instrument()]}


def make_internal_grid(shift=0.0):
    """Return a grid whose format 1 fingerprint includes private names and function defaults."""
    x = np.arange(6.0).reshape(3, 2) + shift
    values = [jp.rank_features(x), jp.fit_tree, SlottedOptions(jp.Stacked())]
    return {"value": values}


GRIDS = {
    "config_grid": make_config_grid,
    "estimand_grid": make_estimand_grid,
    "internal_grid": make_internal_grid,
}


def compute_estimates(key):
    """Return results whose paths are all public."""
    x, y = jax.random.normal(key, (2, 64))
    w, means = np.arange(64) % 2, jnp.c_[x, -x] / 4
    scores = jp.action_scores(key, x[:, None], w, y, outcome_means=means, propensities=0.5, folds=2)
    honest = jp.honest_value(lambda rows: (x > 0) * 1, scores, 2)
    return {"effect": jp.average_effect(scores), "scores": scores, "honest": honest}


def compute_default_results(key):
    """Return scores with each default nuisance model, and the other results of version 0.2.0."""
    data = jp.designs.gaussian_dose(key, 64)
    x, w, y, z = data.x[:, :2], data.w, data.y, np.arange(64) % 2
    scores = jp.dose_scores(key, x, w, y, folds=2)
    estimates = jp.Estimate(w[:3], w[3:6], jnp.zeros(3, int))
    rewards = jnp.c_[w, y]
    tree = jp.fit_tree(x, rewards, depth=1)
    return {
        "data": (data, jp.designs.instrument(key, 4), jp.designs.three_actions(key, 4)),
        "nudge": scores,
        "shifts": jp.dose_scores(key, x, w, y, shifts=[0.3], folds=2),
        "actions": jp.action_scores(key, x, z, y, folds=2),
        "instrument": jp.instrument_scores(key, x, w, y, z, folds=2),
        "continuous instrument": jp.instrument_scores(key, x, w, y, data.x[:, 2], folds=2),
        "diagnostics": jp.diagnose(scores, x, w),
        "bound": jp.uniform_bound(key, x, scores, 1, level=0.5, draws=3),
        "summary": jp.summarize(estimates, 0.0),
        "features": jp.rank_features(x),
        "trees": (tree, jp.SoftTree.from_tree(tree, x), jp.SoftPolicy.network(key, x)),
    }


def compute_optional_models(key):
    """Return each fitted model that is not a default, and an elastic-net path."""
    x, (w, y) = jax.random.normal(key, (64, 2)), jax.random.normal(key, (2, 64))
    training, weights = jp.Training(steps=2, batch_size=8), jnp.ones(64)
    configs = [
        jp.HermiteOutcome(),
        jp.FromDensity(jp.LindseyDensity()),
        jp.RieszRegression(),
        jp.TrainedOutcome(training=training),
        jp.TrainedRiesz(training=training),
        jp.TrainedDensity(training=training),
    ]
    results = [config.fit(key, x, w, y, weights) for config in configs]
    return results, jp.ElasticNet(folds=3).path(x, y, weights=weights, fold=np.arange(64) % 3)


def compute_levels(key):
    x, (w, y) = jax.random.normal(key, (64, 2)), jax.random.normal(key, (2, 64))
    return jp.cross_fit(key, jp.Levels([0.0, 0.5]), {"x": x, "w": w, "y": y}, 2)


def compute_marker(path):
    """Return an integer that identifies the key path `path`, and that float32 holds exactly."""
    return zlib.crc32(jax.tree_util.keystr(path).encode()) % 2**24


def make_marker_trial(compute_results):
    """Return a trial with the output structure of `compute_results`, and markers as its values.

    It compiles quickly and its batches compress well, and changes to the estimators' arithmetic
    do not affect it.
    """

    @functools.cache
    def compute_shapes():
        return jax.eval_shape(compute_results, KEY)

    def fill_leaf(path, leaf):
        return jnp.full(leaf.shape, np.array(compute_marker(path)).astype(leaf.dtype))

    return lambda key: jax.tree.map_with_path(fill_leaf, compute_shapes())


TRIALS = {
    "estimates": compute_estimates,
    "default_results": make_marker_trial(compute_default_results),
    "optional_models": make_marker_trial(compute_optional_models),
    "levels": make_marker_trial(compute_levels),
}


def dump_database(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return "\n".join(database.iterdump())


def restore_database(fixture_path, path):
    """Create the SQLite file `path` from the SQL dump at `fixture_path`, and return `path`."""
    content = fixture_path.read_bytes()
    script = gzip.decompress(content) if fixture_path.suffix == ".gz" else content
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script.decode())
    return path


def write_fixture(study, writer):
    """Write the fixture of `study`. Writer "0.2.0-resumed" is 0e55b38, resuming "0.2.0"."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "study.db"
        if writer.endswith("-resumed"):
            original = f"{study}.{writer.removesuffix('-resumed')}.sql.gz"
            restore_database(FIXTURE_DIRECTORY / original, path)
        trial = TRIALS.get(study, lambda key, **cell: 1.0)
        grid = GRIDS[study]() if study in GRIDS else None
        replication_count = 2 if study == "estimates" else 1
        jp.monte_carlo(trial, KEY, replication_count, grid, batch_size=1, checkpoint=path)
        content = gzip.compress(dump_database(path).encode(), mtime=0)
    (FIXTURE_DIRECTORY / f"{study}.{writer}.sql.gz").write_bytes(content)


if __name__ == "__main__":
    # A pickle includes the module of its class, which must not be `__main__` here.
    from tests.simulation import stored_studies

    for name in sys.argv[2:]:
        stored_studies.write_fixture(name, writer=sys.argv[1])
