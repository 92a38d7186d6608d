"""A checkpoint rejects a study whose grid values or output paths have changed."""

import logging
import threading

import jax
import pandas as pd
import pytest

import jaxpolicy as jp

SLOPE, LOGGER = 1, logging.getLogger("study")


def make_closure(slope):
    return lambda x: slope * x


def make_class_closure(slope):
    class Settings:
        scale = slope

    return lambda x: LOGGER.debug("called") or Settings.scale * x


def run_study(path, value, name="mean"):
    def run_trial(key, value):
        return {name: jax.random.normal(key)}

    grid = [{"value": value}]
    return jp.monte_carlo(run_trial, jax.random.key(0), 3, grid, checkpoint=path)[name]


@pytest.mark.parametrize(
    ("make_value", "changed_value"),
    [
        (lambda: make_closure(2), make_closure(3)),
        (lambda: lambda x: x + 1, lambda x: x + 2),
        (lambda: make_class_closure(2), make_class_closure(3)),
        (lambda: {"a": 1}.get, {"a": 2}.get),
        (lambda: jax.jit(make_closure(2)), jax.jit(make_closure(3))),
        (lambda: pd.Series(range(999)), pd.Series(range(999)).replace(500, 0)),
        (lambda: jp.SeriesOutcome(1.0), jp.SeriesOutcome(2.0)),
    ],
)
def test_changed_grid_value_contents_are_rejected(make_value, changed_value, tmp_path):
    path = tmp_path / "study"
    assert (run_study(path, make_value()) == run_study(path, make_value())).all()
    with pytest.raises(ValueError, match="another grid"):
        run_study(path, changed_value)


def test_changed_global_and_renamed_output_are_rejected(tmp_path, monkeypatch):
    def scale_by_global(x):
        return SLOPE * x

    run_study(path := tmp_path / "study", scale_by_global)
    with pytest.raises(ValueError, match=r"another trial output.*output\['mean'\]"):
        run_study(path, scale_by_global, name="median")
    monkeypatch.setitem(globals(), "SLOPE", 2)
    with pytest.raises(ValueError, match="another grid"):
        run_study(path, scale_by_global)


def test_unpicklable_value_and_unwritable_path_raise_descriptive_errors(tmp_path):
    with pytest.raises(ValueError, match="cannot detect whether it has changed"):
        run_study(tmp_path / "study", threading.Lock())
    with pytest.raises(OSError, match=r"missing/study cannot be used"):
        run_study(tmp_path / "missing" / "study", 1)
