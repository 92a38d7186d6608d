"""The scan kernel: the best split on the scanned columns, for a batch of nodes at once.

A prefix sum is sequential, so each sorted column is divided into segments that are processed in
parallel. The first pass computes the segment totals, and the second computes the gains, starting
from each segment's offset. Node membership is packed into the bits of a word, so that one gather
serves 32 nodes. Nodes are the last axis of every sum: in any other layout, XLA does not vectorize a
kernel that processes several rows.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.batching import find_largest_divisor, map_in_batches
from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.core.pytree import pytree
from jaxpolicy.trees.search.objective import SplitObjective, Sums, reduce_maximum, take_maximum
from jaxpolicy.trees.search.splits import Splits

T = TypeVar("T")

_WORD_BITS = 32
_MIN_STRIDE = 2
_MAX_SUMS_PER_KERNEL = 128  # larger kernels are slow to compile


@pytree
class SortedRows:
    """The row statistics in the sort order of each scanned column, in cache-sized groups."""

    order: Array  # (groups, strides, rows per stride, columns, segments)
    statistics: Array  # adds a statistics axis before `columns`; zero at missing values
    cut_mask: Array  # shaped like `order`; 0 where a cut can follow the row, else -inf


@jax.jit(static_argnames="node_count")
def sort_rows(
    splits: Splits, objective: SplitObjective, node_count: int = _WORD_BITS
) -> SortedRows | None:
    """Return the row layout for scanning `node_count` nodes, or None if no column is scanned."""
    if not len(splits.sort_order):
        return None
    statistics = objective.compute_statistics()
    max_stride = max(_MAX_SUMS_PER_KERNEL // len(statistics), _MIN_STRIDE)
    stride = find_largest_divisor(
        get_platform().unroll_factor,
        max_stride if node_count > 1 or get_platform().is_accelerator else 1,
    )
    max_segment_length = 64 if get_platform().is_accelerator else 256
    segment_length = math.gcd(
        splits.row_count, min(max(1 << splits.row_count.bit_length() // 2, 64), max_segment_length)
    )
    segment_count = splits.row_count // segment_length
    element_count = len(statistics) * min(node_count, _WORD_BITS) * segment_count
    group_size = find_largest_divisor(
        len(splits.sort_order),
        get_platform().get_working_set_size(objective.member_count) // element_count,
    )
    order, ends_tie, observed = (
        array.reshape(-1, group_size, segment_count, segment_length // stride, stride).transpose(
            0, 3, 4, 1, 2
        )
        for array in (splits.sort_order, *compute_sorted_flags(splits))
    )
    statistics = jnp.moveaxis(jnp.where(observed, statistics[:, order], 0), 0, 3)
    return SortedRows(order, statistics, jnp.where(ends_tie, 0, -jnp.inf).astype(statistics.dtype))


def scan_columns(
    splits: Splits,
    objective: SplitObjective,
    sorted_rows: SortedRows,
    masks: Array,
    total: Array,
    leaf_size_slack: Array,
) -> tuple[Array, Array]:
    """Return each node's maximum gain (nodes,) and best split (nodes, 2) on the scanned columns.

    `masks` has shape (nodes, rows), and `total` holds the node sums, as (statistics, nodes).
    """
    node_count = len(masks)
    width = find_largest_divisor(node_count, _WORD_BITS)
    bits = jnp.uint32(1) << jnp.arange(width, dtype=jnp.uint32)
    masks = masks.reshape(-1, width, splits.row_count)
    # Use a loop: XLA would fuse a reduction into the gathers and repeat it for each column.
    words = jax.lax.fori_loop(
        0,
        width,
        lambda lane, words: words | jnp.where(masks[:, lane], bits[lane], 0),
        jnp.zeros((len(masks), splits.row_count), jnp.uint32),
        unroll=get_platform().unroll_factor,
    )

    def scan_word(inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        word, total, leaf_size_slack = inputs
        scan_group = functools.partial(
            _scan_group, objective, splits.has_missing, bits, word, total, leaf_size_slack
        )
        return map_in_batches(scan_group, sorted_rows, max_batch_size=1)

    by_word = (
        words,
        total.reshape(len(total), -1, width).swapaxes(0, 1),
        leaf_size_slack.reshape(-1, width),
    )
    batch_size = get_platform().get_batch_size(
        get_platform().get_working_set_size(objective.member_count)
        // (width * sorted_rows.statistics[0, 0, 0].size)
    )
    gain, missing_first, column, position = (
        array.swapaxes(1, 2).reshape(node_count, -1)
        for array in map_in_batches(scan_word, by_word, batch_size)
    )
    best = jnp.arange(node_count), gain.argmax(axis=1)
    column = best[1] * sorted_rows.order.shape[3] + column[best]
    cut = splits.codes[column, splits.sort_order[column, position[best]]]
    ordering = column + len(splits.sort_order) * missing_first[best]
    return gain[best], jnp.stack([ordering, cut], axis=1, dtype=jnp.int32)


def compute_sorted_flags(splits: Splits) -> tuple[Array, Array]:
    """Return two flags per sorted row and scanned column: a cut can follow; it is not missing."""
    codes = jnp.take_along_axis(splits.codes[: len(splits.sort_order)], splits.sort_order, axis=1)
    return codes < jnp.roll(codes, -1, axis=1), codes < splits.level_counts[:, None]


def _scan_group(
    objective: SplitObjective,
    has_missing: bool,
    bits: Array,
    word: Array,
    total: Array,
    leaf_size_slack: Array,
    sorted_rows: SortedRows,
) -> tuple[Array, ...]:
    """Return each node's best (gain, missing_first, column, position) in one group of columns.

    The prefix sums have shape (statistics, columns * segments, nodes).
    """
    column_count, segment_count = sorted_rows.order.shape[2:]
    membership = word[sorted_rows.order].reshape(*sorted_rows.order.shape[:2], -1, 1)
    statistics = sorted_rows.statistics.reshape(*sorted_rows.statistics.shape[:3], -1, 1)
    cut_mask = sorted_rows.cut_mask.reshape(membership.shape)
    zero = jnp.zeros((len(total), column_count * segment_count, len(bits)), total.dtype)
    sums, _ = jax.lax.scan(
        lambda sums, stride: (_add_stride(bits, sums, *stride), None),
        zero,
        (membership, statistics),
    )
    sums = sums.reshape(len(total), column_count, segment_count, -1)
    cumulative, total = jnp.cumsum(sums, axis=2), total[:, None]
    offsets = [cumulative - sums]
    if has_missing:
        offsets.append(offsets[0] + (total - cumulative[:, :, -1])[:, :, None])
    offsets = [offset.reshape(zero.shape) for offset in offsets]

    def compute_gain(offset: Array, sums: Sums) -> Array:
        # Add offsets last: a small term added to a large sum would be rounded at each step.
        left = [*map(operator.add, offset, sums)]
        right = [*map(operator.sub, total, left)]
        return objective.compute_split_gain(left, right, leaf_size_slack)

    def evaluate_row(state: tuple, membership: Array, statistics: Array, cut_mask: Array) -> tuple:
        sums, best = state
        best = take_maximum(
            best, reduce_maximum(compute_gain(offset, sums) for offset in offsets) + cut_mask
        )
        # Update each statistic separately, or XLA materializes the stack after every row.
        masked = (_mask_statistics(bits, membership, statistic) for statistic in statistics)
        return [*map(operator.sub, sums, masked)], best

    def scan_stride(state: tuple, stride: tuple[Array, ...]) -> tuple[tuple, None]:
        # Iterate backward from the end of the stride, so that the sums are updated in place.
        sums = _add_stride(bits, state[0], *stride[:2])
        _, best = _reduce_unrolled(evaluate_row, ([*sums], state[1]), stride, reverse=True)
        return (sums, best), None

    initial_state = zero, jnp.full_like(zero[0], -jnp.inf)
    (_, best), _ = jax.lax.scan(scan_stride, initial_state, (membership, statistics, cut_mask))

    # Recomputing the best segment is cheaper than tracking the argmax in every segment.
    best_segment, lanes = best.argmax(axis=0), jnp.arange(len(bits))
    membership, statistics, cut_mask = (
        part.reshape(-1, *part.shape[2:-1])[..., best_segment]
        for part in (membership, statistics, cut_mask)
    )
    prefix_sums = jnp.cumsum(_mask_statistics(bits, membership, statistics.swapaxes(0, 1)), axis=1)
    gains = jnp.vstack(
        [compute_gain(offset[:, best_segment, lanes], prefix_sums) + cut_mask for offset in offsets]
    )
    missing_first, step = jnp.divmod(gains.argmax(axis=0), len(cut_mask))
    column, segment = jnp.divmod(best_segment, segment_count)
    return gains.max(axis=0), missing_first, column, segment * len(cut_mask) + step


def _add_stride(bits: Array, sums: jax.Array, *stride: Array) -> jax.Array:
    return _reduce_unrolled(lambda sums, *row: sums + _mask_statistics(bits, *row), sums, stride)


def _mask_statistics(bits: Array, membership: Array, statistics: Array) -> Array:
    """Return `statistics` for the nodes whose bit is set in `membership`, and 0 for the others."""
    return jnp.where(membership & bits > 0, statistics, 0)


def _reduce_unrolled(step: Callable[..., T], state: T, stride: tuple, reverse: bool = False) -> T:
    """Reduce with `step` over the rows of `stride` in one kernel, whose sums stay in registers."""

    def apply_step(state: T, row: tuple) -> tuple[T, None]:
        return step(state, *row), None

    return jax.lax.scan(apply_step, state, stride, reverse=reverse, unroll=True)[0]
