"""The candidate splits of a tree, in the memory layout that the search uses.

An *ordering* assigns a rank to every row, and a *cut* is a threshold on that rank: rows whose rank
is at most the cut go left. A numeric feature gives one ordering, or two if its missing values can
be ranked first or last. A categorical feature gives one ordering with a single cut for each subset
of its categories.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxpolicy.backend.arrays import Array, sum_by_code, xp
from jaxpolicy.backend.batching import get_padded_length
from jaxpolicy.core.pytree import pytree, static_field
from jaxpolicy.trees.features import Column, Features, rank_column

MAX_EXACT_CATEGORIES = 8
NO_SPLIT = -1
_NO_CODE = -1
_ALIGNMENT = 4
_ALL_ROWS_RANGE = 0, 0, np.iinfo(np.int32).max


class Ordering(NamedTuple):
    """One ordering of the rows (scalar fields), or all orderings (array fields)."""

    column: Any
    cut_count: Any  # the number of cuts
    first_code: Any = _NO_CODE  # the code of missing values, if they are ranked first
    subset: Any = 0  # one bit per code that goes right; zero for an ordered feature


class _TableBlock(NamedTuple):
    """A tabulated column. The left side of each of its cuts is a union of ranges of codes."""

    orderings: list[Ordering]
    ranges: list[tuple[int, int, int]]
    unions: np.ndarray  # (cuts, ranges)


@pytree
class Splits:
    """All orderings and their cuts, in two groups.

    Columns with many distinct values are *scanned* in sorted order. They come first, and so do
    their orderings: those with missing values last and then, if `has_missing`, those with missing
    values first. The cuts of the other orderings are *tabulated*: enumerated individually.
    """

    codes: Array  # (columns, rows); padding rows have the code of a missing value
    feature: Array  # (columns,): the feature index of each column
    orderings: Ordering
    sort_order: Array  # (scanned columns, rows)
    level_counts: Array  # (scanned columns,)
    tabulated_cuts: Array  # (tabulated cuts, 2): (ordering, cut) pairs
    ranges: Array  # (ranges, 3): (column, min code, max code); the last range covers all rows
    # (tabulated cuts + 1, ranges): the ranges to the left of each cut; None for the identity.
    unions: Array | None
    has_missing: bool = static_field()  # whether a scanned column may have missing values
    has_subsets: bool = static_field()
    has_all_subsets: bool = static_field()  # false if some category subsets are omitted

    @property
    def row_count(self) -> int:
        return self.codes.shape[1]

    @property
    def scanned_ordering_count(self) -> int:
        return len(self.sort_order) * (1 + self.has_missing)

    def compute_ranks(self, ordering: Array, row_indices: Array | None = None) -> Array:
        """Return the rank of every row in each `ordering`.

        Given `row_indices`, return the rank of row `row_indices[i]` in `ordering[i]` instead.
        """
        column, _, first_code, subset = self.orderings
        if row_indices is None:
            codes, ordering = self.codes[column[ordering]], ordering[..., None]
        else:
            codes = self.codes[column[ordering], row_indices]
        if self.has_missing or len(self.tabulated_cuts):
            codes = xp.where(codes == first_code[ordering], 0, codes)
        if self.has_subsets:
            codes = xp.where(subset[ordering] > 0, (subset[ordering] >> codes) & 1, codes)
        return codes

    def compute_left_masks(self, splits: Array) -> Array:
        """Return the masks (..., rows) of the rows that go left under `splits` (..., 2)."""
        return self.compute_ranks(splits[..., 0]) <= splits[..., 1:]


def enumerate_splits(features: Features, rewards: Array, weights: Array) -> Splits:
    """Return the candidate splits of `features`.

    The weighted `rewards` (actions, rows) and `weights` are used only to order the categories of
    columns that have more than `MAX_EXACT_CATEGORIES`.
    """
    scanned: list[tuple[int, Column]] = []
    tabulated: list[tuple[int, Column]] = []
    subsets: list[tuple[int, Column]] = []
    has_all_subsets = True
    for feature, (column, category_count) in enumerate(
        zip(features.columns, features.categories, strict=True)
    ):
        level_count = (
            category_count if column.small_level_count is None else column.small_level_count
        )
        if category_count and level_count <= MAX_EXACT_CATEGORIES:
            subsets.append((feature, dataclasses.replace(column, small_level_count=level_count)))
            continue
        has_all_subsets &= not category_count
        for ordered in (
            _order_categories(column, category_count, rewards, weights)
            if category_count
            else [column]
        ):
            (scanned if ordered.small_level_count is None else tabulated).append((feature, ordered))

    has_missing = any(column.may_be_missing for _, column in scanned)
    orderings = [_order_missing_last(j, column) for j, (_, column) in enumerate(scanned)]
    if has_missing:
        orderings += [_order_missing_first(j, column) for j, (_, column) in enumerate(scanned)]
    first_tabulated = len(orderings)
    blocks = [
        _build_ordered_block(j, column) for j, (_, column) in enumerate(tabulated, len(scanned))
    ]
    first_subset = len(scanned) + len(tabulated)
    blocks += [
        _build_subset_block(j, column) for j, (_, column) in enumerate(subsets, first_subset)
    ]
    orderings += [ordering for block in blocks for ordering in block.orderings]
    cuts = [
        (i, cut)
        for i in range(first_tabulated, len(orderings))
        for cut in range(orderings[i].cut_count)
    ]
    cuts, ranges, unions = _build_table_layout(cuts, blocks)
    orderings += [Ordering(0, 0)] * (
        -len(orderings) % _ALIGNMENT if len(orderings) > first_tabulated else 0
    )

    row_count = get_padded_length(len(features))
    columns = scanned + tabulated + subsets
    padding = np.arange(len(features), row_count, dtype=np.int32)

    def stack_int32(arrays: Sequence[Array], *shape: int) -> Array:
        return xp.asarray(arrays, dtype=np.int32).reshape(-1, *shape)

    codes = [xp.append(column.codes, column.level_count + 0 * padding) for _, column in columns]
    return Splits(
        codes=stack_int32(codes, row_count),
        feature=np.array([feature for feature, _ in columns], np.int32),
        orderings=Ordering(*map(stack_int32, zip(*(orderings or [Ordering(0, 0)]), strict=True))),
        sort_order=stack_int32(
            [xp.append(column.order, padding) for _, column in scanned], row_count
        ),
        level_counts=stack_int32([column.level_count for _, column in scanned]),
        tabulated_cuts=np.array(cuts, np.int32).reshape(-1, 2),
        ranges=np.array(ranges, np.int32),
        unions=unions,
        has_missing=has_missing,
        has_subsets=bool(subsets),
        has_all_subsets=has_all_subsets,
    )


def _has_missing(column: Column) -> Array:
    return column.codes[column.order[-1]] == column.level_count


def _order_missing_last(column_index: int, column: Column) -> Ordering:
    return Ordering(column_index, column.level_count - 1 + _has_missing(column))


def _order_missing_first(column_index: int, column: Column) -> Ordering:
    return Ordering(
        column_index, (column.level_count - 1) * _has_missing(column), first_code=column.level_count
    )


def _build_ordered_block(column_index: int, column: Column) -> _TableBlock:
    """Return the table block of an ordered `column`, with missing values on either side."""
    assert column.small_level_count is not None
    level_count = column.small_level_count
    cut_count = max(level_count - 1 + column.may_be_missing, 0)
    orderings = [Ordering(column_index, cut_count)]
    ranges = [(column_index, 0, cut) for cut in range(cut_count)]
    if not column.may_be_missing or level_count < 2:
        return _TableBlock(orderings, ranges, np.eye(cut_count))
    orderings.append(Ordering(column_index, level_count - 1, first_code=level_count))
    with_missing = np.c_[np.eye(level_count - 1, cut_count), np.ones(level_count - 1)]
    unions = np.r_[np.eye(cut_count, cut_count + 1), with_missing]
    return _TableBlock(orderings, [*ranges, (column_index, level_count, level_count)], unions)


def _build_subset_block(column_index: int, column: Column) -> _TableBlock:
    """Return the table block of a categorical `column`, with one ordering per subset.

    Missing values form an additional category. The first category always goes left.
    """
    assert column.small_level_count is not None
    codes = np.arange(column.small_level_count + column.may_be_missing)
    subsets = np.arange(2, 1 << len(codes), 2)
    orderings = [Ordering(column_index, 1, subset=subset) for subset in subsets]
    if len(codes) <= 2:
        return _TableBlock(
            orderings, [(column_index, 0, 0)] * len(orderings), np.eye(len(orderings))
        )
    return _TableBlock(
        orderings, [(column_index, k, k) for k in codes.tolist()], ~subsets[:, None] >> codes & 1
    )


def _build_table_layout(
    cuts: list, blocks: list[_TableBlock]
) -> tuple[list, list, np.ndarray | None]:
    """Return the cuts, ranges and unions of `blocks`, padded to a multiple of `_ALIGNMENT`.

    Padding lets data sets with slightly different level counts share one compiled executable.
    """
    ranges = [codes for block in blocks for codes in block.ranges]
    cut_padding, range_padding = (-(len(x) + 1) % _ALIGNMENT if cuts else 0 for x in (cuts, ranges))
    unions = None
    if any(len(block.orderings) > 1 for block in blocks):
        parts = [block.unions for block in blocks]
        unions = scipy.linalg.block_diag(*parts, np.zeros((0, range_padding)), 1).astype(bool)
        unions = unions[np.r_[: len(cuts), [len(cuts) - 1] * cut_padding, -1].astype(int)]
    padded_ranges = [*ranges, *ranges[-1:] * range_padding, _ALL_ROWS_RANGE]
    return cuts + cuts[-1:] * cut_padding, padded_ranges, unions


def _order_categories(
    column: Column, category_count: int, rewards: Array, weights: Array
) -> Iterator[Column]:
    """Yield `column` ranked by its categories' mean reward difference, for each action pair."""
    total_weight = sum_by_code(column.codes, weights, category_count + 1)
    total_weight = xp.where(total_weight > 0, total_weight, 1)
    means = [
        sum_by_code(column.codes, reward, category_count + 1) / total_weight for reward in rewards
    ]
    for first, second in itertools.combinations(means, 2):
        ranked = rank_column((first - second)[column.codes])
        yield dataclasses.replace(ranked, may_be_missing=False)
