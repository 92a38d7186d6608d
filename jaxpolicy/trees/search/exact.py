"""Exact search at any depth: recursive branch and bound, with a kernel as the base case.

With concrete inputs, the outer loops run in Python over compiled steps, so they can report progress
and enforce a time limit. With traced inputs, the same loops are `lax.while_loop`s.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpolicy.backend.arrays import Numeric
from jaxpolicy.backend.devices import count_devices, shard_leading_axis
from jaxpolicy.backend.host import is_inside_trace, run_eager_while_loop
from jaxpolicy.backend.platforms import get_platform
from jaxpolicy.core.pytree import index_tree, select_tree
from jaxpolicy.trees.search import bisection, cost_model
from jaxpolicy.trees.search.bisection import SearchState
from jaxpolicy.trees.search.depth_two import run_depth_two_search
from jaxpolicy.trees.search.monitor import SearchMonitor
from jaxpolicy.trees.search.nodes import Nodes, Subtrees
from jaxpolicy.trees.search.objective import Objective
from jaxpolicy.trees.search.scan import sort_rows
from jaxpolicy.trees.search.splits import Splits
from jaxpolicy.trees.search.stumps import solve_leaves, solve_stumps
from jaxpolicy.trees.search.table import solve_table

_solve_leaves = jax.jit(solve_leaves, static_argnames="depth")
_solve_stumps = jax.jit(solve_stumps)
_solve_table = jax.jit(solve_table, static_argnames="depth")
_select_lower_regret = jax.jit(
    lambda first, second: select_tree(first.regret < second.regret, first, second)
)


def solve_nodes(
    splits: Splits,
    objective: Objective,
    nodes: Nodes,
    depth: int,
    monitor: SearchMonitor,
    work_budget: Numeric,
    incumbent: Subtrees | None = None,
) -> tuple[Subtrees, Numeric]:
    """Return the best subtree of `depth` for each of `nodes`, and the work done.

    The search stops after the step that exhausts `work_budget`. `incumbent` is an optional initial
    solution.
    """
    if (
        depth == 0
        or objective.action_count == 1
        or not (len(splits.sort_order) or len(splits.tabulated_cuts))
    ):
        return _solve_leaves(objective, nodes, depth), np.float32(0)
    if depth == 1 or cost_model.should_use_table(splits, objective, depth):
        work_done = np.float32(len(nodes) * cost_model.estimate_node_work(splits, objective, depth))
        if depth > 1:
            return _solve_table(splits, objective, nodes, depth), work_done
        sorted_rows = sort_rows(splits, objective, len(nodes))
        return _solve_stumps(splits, objective, sorted_rows, nodes), work_done

    probe_count = cost_model.choose_probe_count(splits, objective, len(nodes), depth)
    problem = splits, objective, nodes
    is_eager_root = depth == monitor.depth > 2 and not is_inside_trace()
    thread_count = get_platform().thread_count if is_eager_root and not monitor.mesh else 1
    probe_count *= thread_count * count_devices(monitor.mesh)
    search = bisection.initialize_search(
        *problem, work_budget, depth=depth, probe_count=probe_count
    )
    if incumbent is not None:
        search = dataclasses.replace(search, best=_select_lower_regret(incumbent, search.best))

    def take_step(search: SearchState) -> SearchState:
        probes, children = bisection.select_probes(*problem, search, probe_count=probe_count)

        def solve_children(nodes: Nodes) -> tuple[Subtrees, Numeric]:
            return solve_nodes(
                splits, objective, nodes, depth - 1, monitor, search.work_budget / thread_count
            )

        if monitor.mesh:
            subtrees, work_done = _solve_sharded(
                splits, objective, children, search.work_budget, depth - 1, monitor.mesh
            )
        elif thread_count == 1:
            subtrees, work_done = solve_children(children)
        else:
            subtrees, work_done = _concatenate_results(
                monitor.map_in_threads(solve_children, _partition_nodes(children, thread_count))
            )
        search = bisection.update_search_state(
            objective, nodes, search, probes, subtrees, work_done
        )
        return monitor.check_progress(search, depth)

    if depth == 2:
        search = run_depth_two_search(*problem, search, probe_count, monitor)
    else:
        search = run_eager_while_loop(lambda search: search.is_running, take_step, search)
    return search.best, search.work_done


@jax.jit(static_argnames=("depth", "mesh"))
def _solve_sharded(
    splits: Splits, objective: Objective, nodes: Nodes, work_budget: Numeric, depth: int, mesh: Mesh
) -> tuple[Subtrees, Numeric]:
    """Solve `nodes` across `mesh`. Each device solves its shard, and synchronizes at the end."""

    def solve_shard(
        nodes: Nodes, splits: Splits, objective: Objective, work_budget: Numeric
    ) -> tuple:
        monitor = SearchMonitor(depth)
        subtrees, work_done = solve_nodes(
            splits, objective, nodes, depth, monitor, work_budget / mesh.size
        )
        return subtrees, jnp.atleast_1d(work_done)

    subtrees, work_done = shard_leading_axis(
        mesh, solve_shard, nodes, splits, objective, work_budget
    )
    return subtrees, work_done.sum()


@jax.jit(static_argnames="part_count")
def _partition_nodes(nodes: Nodes, part_count: int) -> list[Nodes]:
    size = len(nodes) // part_count
    return [index_tree(nodes, slice(part * size, (part + 1) * size)) for part in range(part_count)]


@jax.jit
def _concatenate_results(parts: list[tuple[Subtrees, Numeric]]) -> tuple[Subtrees, Numeric]:
    subtrees, work_done = zip(*parts, strict=True)
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *subtrees), sum(work_done)
