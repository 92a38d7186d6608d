"""Depth-2 search: bisection in one compiled loop, with a sweep where the bounds prune poorly."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpolicy.backend.arrays import Array, Boolean
from jaxpolicy.backend.devices import shard_leading_axis
from jaxpolicy.backend.host import run_eager_while_loop
from jaxpolicy.core.pytree import pytree
from jaxpolicy.trees.search import bisection, cost_model
from jaxpolicy.trees.search.bisection import SearchState
from jaxpolicy.trees.search.monitor import SearchMonitor
from jaxpolicy.trees.search.nodes import Nodes, Subtrees
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.scan import SortedRows, sort_rows
from jaxpolicy.trees.search.splits import Splits
from jaxpolicy.trees.search.stumps import solve_stumps
from jaxpolicy.trees.search.sweep import sweep_ordering

# Above this many open intervals per action, sweeping an ordering is cheaper than bisecting it.
_SWEEP_INTERVAL_THRESHOLD = 40


@pytree
class _DepthTwoState:
    search: SearchState
    is_unswept: Array  # one flag per scanned ordering
    sweep_target: Array  # the unswept ordering with the most open intervals
    should_sweep: Boolean


def run_depth_two_search(
    splits: Splits,
    objective: Objective,
    nodes: Nodes,
    search: SearchState,
    probe_count: int,
    monitor: SearchMonitor,
) -> SearchState:
    """Advance `search` until no interval is open, or its work budget or time limit is reached."""
    problem, mesh = (splits, objective, nodes), monitor.mesh
    sorted_rows = sort_rows(splits, objective)

    def advance_search(state: _DepthTwoState) -> _DepthTwoState:
        state = _run_bisection(
            *problem,
            sorted_rows,
            state,
            monitor.work_between_checks,
            probe_count=probe_count,
            mesh=mesh,
        )
        if len(state.is_unswept):
            run_sweep = functools.partial(_run_sweep, *problem, mesh=mesh)
            state = run_eager_while_loop(lambda state: state.should_sweep, run_sweep, state)
        return dataclasses.replace(state, search=monitor.check_progress(state.search, depth=2))

    # Only the root is swept. Other nodes come in batches, for which the scan is faster.
    is_unswept = np.ones(splits.scanned_ordering_count if len(nodes) == 1 else 0, bool)
    state = _DepthTwoState(search, is_unswept, np.zeros((), np.int32), np.False_)
    return run_eager_while_loop(lambda state: state.search.is_running, advance_search, state).search


@jax.jit(static_argnames=("probe_count", "mesh"))
def _run_bisection(
    splits: Splits,
    objective: Objective,
    nodes: Nodes,
    sorted_rows: SortedRows | None,
    state: _DepthTwoState,
    work_quota: float,
    *,
    probe_count: int,
    mesh: Mesh | None,
) -> _DepthTwoState:
    """Take bisection steps until the search ends, a sweep is due, or `work_quota` is used up."""
    stump_work = cost_model.estimate_node_work(splits, objective, depth=1)
    step_work = np.float32(2 * probe_count * stump_work)
    max_work = state.search.work_done + work_quota

    def solve_shard(
        shard: Nodes, splits: Splits, objective: Objective, sorted_rows: SortedRows
    ) -> Subtrees:
        return solve_stumps(splits, objective, sorted_rows, shard)

    def take_step(state: _DepthTwoState) -> _DepthTwoState:
        probes, children = bisection.select_probes(
            splits, objective, nodes, state.search, probe_count=probe_count
        )
        stumps = shard_leading_axis(mesh, solve_shard, children, splits, objective, sorted_rows)
        search = bisection.update_search_state(
            objective, nodes, state.search, probes, stumps, step_work
        )
        if not len(state.is_unswept):
            return dataclasses.replace(state, search=search)
        is_open = bisection.is_open(objective, nodes, search.best, search.pool)
        open_counts = jax.ops.segment_sum(
            is_open.astype(int), search.pool.ordering, len(state.is_unswept)
        )
        open_counts = jnp.where(state.is_unswept, open_counts, 0)
        max_open_count = _SWEEP_INTERVAL_THRESHOLD * objective.action_count
        should_sweep = search.is_running & (open_counts.max() > max_open_count)
        return _DepthTwoState(
            search, state.is_unswept, open_counts.argmax().astype(jnp.int32), should_sweep
        )

    def should_continue(state: _DepthTwoState) -> Boolean:
        return (
            state.search.is_running
            & ~jnp.asarray(state.should_sweep)
            & (state.search.work_done <= max_work)
        )

    return jax.lax.while_loop(should_continue, take_step, state)


@jax.jit(static_argnames="mesh")
def _run_sweep(
    splits: Splits, objective: Objective, nodes: Nodes, state: _DepthTwoState, *, mesh: Mesh | None
) -> _DepthTwoState:
    """Sweep `state.sweep_target`, tighten the bounds of its intervals, and count the work."""
    ordering = state.sweep_target
    bounds = sweep_ordering(splits, objective, ordering, mesh)
    search = bisection.tighten_bounds(objective, nodes, state.search, ordering, bounds)
    sweep_work = cost_model.estimate_sweep_work(splits, objective)
    search = dataclasses.replace(
        search, work_done=search.work_done + sweep_work, work_budget=search.work_budget - sweep_work
    )
    is_unswept = state.is_unswept & (jnp.arange(len(state.is_unswept)) != ordering)
    return _DepthTwoState(search, is_unswept, ordering, np.False_)
