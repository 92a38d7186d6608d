"""Branch and bound over the root cut, for a batch of nodes.

Along an ordering, the minimum regret of the left child is nondecreasing, and that of the right
child is nonincreasing. The regret at any cut between two probed cuts is therefore at least the left
regret of the first plus the right regret of the second. Each step probes the intervals with the
lowest bounds and subdivides them.

Minimum counts break this monotonicity, because a child with more rows has more feasible splits.
Each probe therefore relaxes them by `leaf_size_slack`: the number of rows that could join the child
before the adjacent probed cut. A cut that was probed with positive slack returns to the pool as an
interval of width 1, unless its bound prunes it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxpolicy.backend.arrays import Array, Boolean, Numeric
from jaxpolicy.backend.batching import map_in_batches
from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.core.pytree import index_tree, pytree, select_tree
from jaxpolicy.trees.search.intervals import (
    Intervals,
    count_reserved_slots,
    create_pool,
    minimize_over_intervals,
)
from jaxpolicy.trees.search.nodes import Nodes, Subtrees, join_subtrees
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.splits import Splits
from jaxpolicy.trees.search.stumps import solve_leaves

_MAX_CPU_PROBE_BATCH = 4


@pytree
class SearchState:
    """The state of the branch and bound for a batch of nodes."""

    best: Subtrees  # the incumbent and the lower bound of each node
    pool: Intervals
    work_done: Numeric
    work_budget: Numeric  # the remaining work
    is_running: Boolean  # true while an interval is open and `work_budget` is not exhausted


@pytree
class Probes:
    """The cuts that one step evaluates, each between a lower and an upper unprobed interval."""

    span: Intervals  # covers the lower interval, the cut and the upper interval
    cut: jax.Array
    previous: Array  # the index of the preceding probe in the same parent interval, or -1
    is_last: Array  # whether it is the last probe in its parent interval
    is_strict: Array  # whether no slack was added, so that its subtrees are valid candidates
    parent_slots: Array  # the pool slots of the subdivided intervals


@jax.jit(static_argnames=("depth", "probe_count"))
def initialize_search(
    splits: Splits,
    objective: Objective,
    nodes: Nodes,
    work_budget: Numeric,
    *,
    depth: int,
    probe_count: int,
) -> SearchState:
    """Return the initial state, with a single leaf as each node's incumbent.

    The first step runs regardless of `work_budget`.
    """
    best = solve_leaves(objective, nodes, depth)
    pool = create_pool(splits, len(nodes), probe_count, best.regret.dtype)
    return SearchState(best, pool, np.float32(0), work_budget, np.True_)


@jax.jit(static_argnames="probe_count")
def select_probes(
    splits: Splits, objective: Objective, nodes: Nodes, search: SearchState, *, probe_count: int
) -> tuple[Probes, Nodes]:
    """Select `probe_count` cuts, and return them with their child nodes.

    The left and right children of probe i are nodes 2i and 2i + 1.
    """
    pool = search.pool
    threshold = _compute_pruning_threshold(objective, nodes, search.best)
    gap = threshold[pool.node] - pool.bound
    is_open = pool.bound < threshold[pool.node]
    usable_slots = len(gap) - count_reserved_slots(splits, probe_count)
    is_pool_full = is_open.sum() + 3 * probe_count > usable_slots
    gap = jnp.minimum(gap, 1)
    # With minimum counts, only intervals of width 1 guarantee a candidate, so they go first.
    priority = gap + (pool.width == 1) if len(objective.count_indicators) else gap
    priority = jnp.where(is_pool_full, -pool.width, priority).astype(jnp.float32)
    _, parent_slots = jax.lax.top_k(jnp.where(is_open, priority, -jnp.inf), probe_count)

    # If there are more lanes than open intervals, an interval gets several probes.
    interval_count = jnp.clip(is_open.sum(dtype=jnp.int32), 1, probe_count)
    lane = jnp.arange(probe_count, dtype=jnp.int32)
    probe_index, interval_index = jnp.divmod(lane, interval_count)
    slots = parent_slots[interval_index]
    parent = index_tree(pool, slots)
    lanes_per_interval = (probe_count - interval_index + interval_count - 1) // interval_count
    probes_per_interval = jnp.clip(parent.width, 1, lanes_per_interval)
    stride, remainder = jnp.divmod(parent.width + 1, probes_per_interval + 1)
    previous_cut, cut, next_cut = (
        parent.first - 1 + i * stride + jnp.minimum(i, remainder)
        for i in (probe_index, probe_index + 1, probe_index + 2)
    )
    span = dataclasses.replace(parent, first=previous_cut + 1, last=next_cut - 1)
    span = span.with_empty((probe_index >= probes_per_interval) | ~is_open[slots])

    def build_children(probe: tuple[Intervals, Array]) -> tuple[Array, Array]:
        span, cut = probe
        ranks = splits.compute_ranks(span.ordering)
        masks = nodes.masks[span.node] & ((ranks > cut) == np.array([[False], [True]]))
        if not len(objective.count_indicators):
            return masks, jnp.zeros(2, gap.dtype)
        could_cross = masks & (ranks > span.first) & (ranks <= span.last)
        return masks, could_cross.sum(axis=1, dtype=gap.dtype)[::-1]

    # On a CPU this must be a loop, or XLA recomputes the probe's cut for every row.
    cpu_batch_size = min(probe_count // 2, _MAX_CPU_PROBE_BATCH)
    batch_size = probe_count if get_platform().is_accelerator else cpu_batch_size
    masks, leaf_size_slack = map_in_batches(build_children, (span, cut), batch_size)
    cutoff = threshold[span.node, None] - jnp.stack([span.right_bound, span.left_bound], axis=1)
    children = Nodes(
        masks=masks.reshape(-1, splits.row_count),
        leaf_size_slack=(nodes.leaf_size_slack[span.node, None] + leaf_size_slack).ravel(),
        cutoff=jnp.where(span.width[:, None] > 0, cutoff, 0).ravel(),
    )
    previous = jnp.where(probe_index > 0, lane - interval_count, -1)
    is_strict = (span.width > 0) & (leaf_size_slack == 0).all(axis=1)
    is_last = probe_index == probes_per_interval - 1
    return Probes(span, cut, previous, is_last, is_strict, parent_slots), children


@jax.jit
def update_search_state(
    objective: Objective,
    nodes: Nodes,
    search: SearchState,
    probes: Probes,
    children: Subtrees,
    step_work: Numeric,
) -> SearchState:
    """Update the incumbents and the pool from `children`, the solved subtrees of `probes`."""
    span, cut = probes.span, probes.cut
    is_within_budget = step_work < search.work_budget
    left, right = (index_tree(children, slice(side, None, 2)) for side in (0, 1))

    regret = left.regret + right.regret + objective.split_cost
    is_candidate = probes.is_strict & (span.node == jnp.arange(len(nodes))[:, None])
    regrets = jnp.where(is_candidate, regret, jnp.inf)
    heaps = join_subtrees(jnp.stack([span.ordering, cut], axis=1), left.splits, right.splits)
    candidates = Subtrees(heaps[regrets.argmin(axis=1)], regrets.min(axis=1), search.best.bound)
    best = select_tree(candidates.regret < search.best.regret, candidates, search.best)

    left_bound = jnp.maximum(left.bound, span.left_bound)
    right_bound = jnp.maximum(right.bound, span.right_bound)
    previous_bound = jnp.where(probes.previous >= 0, left_bound[probes.previous], span.left_bound)
    is_resolved = probes.is_strict & is_within_budget  # else the child searches stopped early
    replace_span = functools.partial(dataclasses.replace, span)
    lower = replace_span(last=cut - 1, left_bound=previous_bound, right_bound=right_bound)
    upper = replace_span(first=cut + 1, left_bound=left_bound)
    at_cut = replace_span(first=cut, last=cut, left_bound=left_bound, right_bound=right_bound)
    subintervals = [lower, upper.with_empty(~probes.is_last), at_cut.with_empty(is_resolved)]
    new_intervals = jax.tree.map(lambda *parts: jnp.concatenate(parts), *subintervals)
    new_intervals = new_intervals.with_empty(jnp.tile(span.width <= 0, len(subintervals)))
    pool = dataclasses.replace(search.pool, last=search.pool.last.at[probes.parent_slots].set(-1))
    pool = pool.insert(new_intervals, is_open(objective, nodes, best, pool))
    search = SearchState(
        best, pool, search.work_done + step_work, search.work_budget - step_work, is_within_budget
    )
    return _update_lower_bounds(objective, nodes, search)


def tighten_bounds(
    objective: Objective, nodes: Nodes, search: SearchState, ordering: Array, bounds: Array
) -> SearchState:
    """Apply the per-cut lower `bounds` to the open intervals of `ordering`.

    The cut with the lowest bound is inserted as an interval of width 1, to be probed next.
    """
    pool = search.pool
    was_open = is_open(objective, nodes, search.best, pool)
    is_selected = was_open & (pool.ordering == ordering)
    min_bounds = minimize_over_intervals(bounds, pool, is_selected)
    slot = jnp.argmin(jnp.where(is_selected, min_bounds, jnp.inf), keepdims=True)
    best_interval, cuts = index_tree(pool, slot), jnp.arange(len(bounds), dtype=jnp.int32)
    inside = (cuts >= best_interval.first) & (cuts <= best_interval.last)
    cut = jnp.argmin(jnp.where(inside, bounds, jnp.inf), keepdims=True).astype(jnp.int32)
    best_interval = dataclasses.replace(best_interval, first=cut, last=cut)
    best_interval = best_interval.with_empty(~jnp.isfinite(min_bounds[slot]))
    # Cuts that tie with the best one must be pruned, although sweep and scan round differently.
    min_bounds += 2 * jnp.finfo(min_bounds.dtype).eps
    joint_bound = jnp.where(is_selected, min_bounds, pool.joint_bound)
    pool = dataclasses.replace(pool, joint_bound=joint_bound)
    search = dataclasses.replace(search, pool=pool.insert(best_interval, was_open))
    return _update_lower_bounds(objective, nodes, search)


def is_open(objective: Objective, nodes: Nodes, best: Subtrees, pool: Intervals) -> Array:
    """Return whether each interval in `pool` may still contain an improving root cut."""
    return pool.bound < _compute_pruning_threshold(objective, nodes, best)[pool.node]


def _compute_pruning_threshold(objective: Objective, nodes: Nodes, best: Subtrees) -> jax.Array:
    """Return, per node, the total regret of the two children at or above which a cut is pruned."""
    return jnp.minimum(best.regret, nodes.cutoff) - objective.split_cost


def _update_lower_bounds(objective: Objective, nodes: Nodes, search: SearchState) -> SearchState:
    """Recompute each node's lower bound from the pool, and stop if no interval is open."""
    threshold = _compute_pruning_threshold(objective, nodes, search.best)
    min_bound = threshold.at[search.pool.node].min(search.pool.bound)
    best = dataclasses.replace(search.best, bound=min_bound + objective.split_cost)
    is_running = search.is_running & jnp.any(min_bound < threshold)
    return dataclasses.replace(search, best=best, is_running=is_running)
