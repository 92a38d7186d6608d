import numpy as np
import pytest

from jaxpolicy.backend import kernels
from jaxpolicy.backend.batching import map_blocks

rng = np.random.default_rng(0)
INDICES = rng.integers(7, size=(3, 101)).astype(np.int16)
ONE_HOT = INDICES[..., None] == np.arange(7)


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(kernels, "_INDICES_PER_BLOCK", 100)


@pytest.mark.parametrize("shape", [(), (2,), (3,), (4,)])
def test_histograms_sum_values_by_bin_index(shape):
    values = rng.normal(size=(*shape, 101))
    expected = np.einsum("wrp,...r->w...p", ONE_HOT, values)
    np.testing.assert_allclose(kernels.compute_histograms(INDICES, values, 7), expected)


@pytest.mark.parametrize("shift", [-1, 1])
def test_out_of_range_bin_index_raises_index_error(shift):
    with pytest.raises(IndexError):
        kernels.compute_histograms(INDICES + shift, np.ones(101), 7)


def test_table_lookups_sum_indexed_entries_per_row():
    tables = rng.normal(size=(3, 7))
    expected = np.einsum("wrp,wp->r", ONE_HOT, tables)
    np.testing.assert_allclose(kernels.sum_table_lookups(tables, INDICES), expected)


@pytest.mark.parametrize("axis", [0, -1])
def test_map_blocks_concatenates_results_along_row_axis(axis):
    def transform_rows(rows):
        return rows[:, 0] > 0, np.moveaxis(2 * rows, 0, axis)

    x = rng.normal(size=(9001, 2))
    np.testing.assert_equal(map_blocks(transform_rows, x, axis=axis), transform_rows(x))
