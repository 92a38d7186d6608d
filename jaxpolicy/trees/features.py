"""Rank transformation of the features. The search depends on them only through their ranks."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Numeric, xp
from jaxpolicy.backend.host import is_traced, with_numpy_promotion
from jaxpolicy.backend.platforms import CORE_COUNT
from jaxpolicy.core.checks import Checks, as_count, as_rows
from jaxpolicy.core.pytree import pytree, static_field
from jaxpolicy.core.status import Status
from jaxpolicy.trees.values import Values

MAX_TABULATED_LEVELS = 32
_MIN_ROWS_FOR_THREADS = 20_000


@pytree
class Column:
    """The dense ranks and the sort order of one feature."""

    codes: Array  # the dense rank of each row; `level_count` where the value is missing
    order: Array  # the row indices, sorted by code
    level_count: Array  # the number of distinct nonmissing values
    small_level_count: int | None = (
        static_field()
    )  # `level_count`, if it is concrete and small enough
    may_be_missing: bool = static_field()


@pytree
class Features:
    """A feature matrix with the ranks of each column, as returned by `rank_features`."""

    values: Values
    columns: tuple[Column, ...]
    status: Array
    categories: tuple[int, ...] = static_field()  # the category count per column; zero if ordered

    def __len__(self) -> int:
        return self.values.rounded.shape[-2]

    def __getitem__(self, rows: np.ndarray) -> "Features":
        """Return the features of the selected `rows`, reranked. The values must be concrete."""
        return rank_features(self.values.to_numpy()[rows], index_category_counts(self.categories))


def index_category_counts(counts: Iterable[int]) -> dict[int, int]:
    """Return `{column: count}` for the nonzero `counts`, as `rank_features` expects."""
    return {column: count for column, count in enumerate(counts) if count}


@with_numpy_promotion
def rank_features(x: Any, categories: Mapping[int, int] | None = None) -> Features:
    """Rank `x` once, for `fit_tree` and `Tree.predict`.

    Both accept raw arrays, so this is needed only at a `jit` boundary: `jit` casts an array
    argument to 32 bits, and hides the number of distinct values per column. `Features` preserves
    both the precision and those counts.

    Args:
        x: Shape (rows, features). NaN marks a missing value.
        categories: A mapping from each categorical column's index to its number of categories.
            Such a column holds the codes 0, 1, 2 and so on.

    Returns:
        `Features`, which can be passed in place of `x`.

    Examples:
        >>> len(jp.rank_features([[0.5, 2], [0.1, 0]], categories={1: 3}))
        2
    """
    x = as_rows("x", x, ndim=2)
    if 0 in x.shape:
        raise ValueError(f"x needs at least one row and one column, but has shape {x.shape}.")
    checks = Checks()
    counts = read_category_counts(x, categories or {}, checks)
    if is_traced(x):
        ranked = jax.vmap(rank_column, in_axes=1)(x)
        columns = [jax.tree.map(lambda leaf, j=j: leaf[j], ranked) for j in range(x.shape[1])]
    elif len(x) < _MIN_ROWS_FOR_THREADS:
        columns = list(map(rank_column, x.T))
    else:
        with ThreadPoolExecutor(CORE_COUNT) as pool:  # NumPy releases the GIL while sorting
            columns = list(pool.map(rank_column, x.T))
    return Features(Values.from_array(x), tuple(columns), checks.status, counts)


def rank_column(values: Array) -> Column:
    """Return the dense ranks of the vector `values`, with NaN ranked last."""
    values = xp.array(values)  # contiguous, which sorts faster
    order = xp.argsort(values)  # NaN sorts last
    ascending = values[order]
    observed = ascending == ascending
    is_new_level = (ascending[1:] != ascending[:-1]) & observed[:-1]
    ranks = xp.cumsum(xp.concatenate([np.zeros(1, bool), is_new_level]), dtype=np.int32)
    level_count = ranks[-1] + observed[-1]
    if is_traced(values):
        codes: Array = jnp.empty_like(ranks).at[order].set(ranks, unique_indices=True)
        is_floating = bool(jnp.issubdtype(values.dtype, jnp.floating))
        return Column(codes, order.astype(jnp.int32), level_count, None, is_floating)
    codes = np.empty_like(ranks)
    codes[order] = ranks
    small_level_count = int(level_count) if level_count <= MAX_TABULATED_LEVELS else None
    return Column(codes, order.astype(np.int32), level_count, small_level_count, not observed[-1])


def read_category_counts(
    x: Array, categories: Mapping[int, int], checks: Checks
) -> tuple[int, ...]:
    """Validate `categories` against `x`, and return the count per column (zero if ordered)."""
    if not isinstance(categories, Mapping):
        raise TypeError(
            "categories must map each categorical column's index to its category count."
        )
    counts = [0] * x.shape[1]
    for index, count in categories.items():
        if index not in range(x.shape[1]):
            raise ValueError(f"categories names column {index!r}, but x has {x.shape[1]} columns.")
        counts[index] = as_count(f"categories[{index}]", count, minimum=1)
        codes = x[:, index]
        checks.require(
            (codes != codes) | is_category(codes, count),
            Status.BAD_OPTION,
            f"Column {index} of x is categorical, so it must hold NaN or 0 to {count - 1}.",
        )
    return tuple(counts)


def is_category(codes: Array, count: Numeric) -> Array:
    """Return whether each of `codes` is an integer in [0, `count`)."""
    return (codes >= 0) & (codes < count) & (codes == xp.floor(codes))
