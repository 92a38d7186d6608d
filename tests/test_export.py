"""Tests of CUDA lowering and of the accelerator code paths, which run without a GPU."""

import re

import jax
import pytest

from jaxpolicy.backend import platforms
from tests import core_calls
from tests.trees.brute_force import make_random_problem
from tests.trees.test_exactness import assert_optimal

FUNCTIONS = core_calls.FAST_FUNCTIONS | core_calls.SLOW_FUNCTIONS


@pytest.fixture(scope="module", autouse=True)
def _use_accelerator_settings():
    """Patch in the accelerator's batch sizes and loops, and clear the traces that cache them."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "CPU", platforms.ACCELERATOR)
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_function_lowers_for_cuda_without_callbacks_or_tf32(name):
    exported = jax.export.export(jax.jit(FUNCTIONS[name]), platforms=["cuda"])(
        *core_calls.make_inputs()
    )
    mlir_text = exported.mlir_module()
    custom_calls = set(re.findall(r"custom_call @([\w.]+)", mlir_text))
    assert not [call for call in custom_calls if re.search("callback|lapack", call)]
    assert not exported.ordered_effects + exported.unordered_effects
    dot_operations = [line for line in mlir_text.splitlines() if "stablehlo.dot_general" in line]
    assert [line[:200] for line in dot_operations if "HIGHEST" not in line] == []


@pytest.mark.parametrize(
    ("depth", "row_count", "level_counts"), [(2, 60, (0, 2, 4)), (3, 40, (2, 3, 2))]
)
def test_accelerator_kernels_find_optimal_tree(depth, row_count, level_counts):
    assert_optimal(make_random_problem(0, row_count, level_counts), depth)
