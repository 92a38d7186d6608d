"""The Monte Carlo runner, which replicates a trial in batches over a grid of settings."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxpolicy.backend.arrays import Key, xp
from jaxpolicy.backend.devices import validate_mesh
from jaxpolicy.backend.host import is_inside_trace
from jaxpolicy.backend.progress import create_progress_bar
from jaxpolicy.core.checks import as_count
from jaxpolicy.simulation.batches import bind_trials, iterate_batches
from jaxpolicy.simulation.checkpoint import SharedCheckpoint, concatenate_batches
from jaxpolicy.simulation.grid import Grid, list_cells


def monte_carlo(
    trial: Callable[..., Any],
    key: Key,
    replications: int = 1000,
    grid: Grid | None = None,
    *,
    batch_size: int | None = None,
    memory: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """Run `trial(key, **cell)` repeatedly in each cell of `grid`, and stack its outputs.

    Replication i receives `jax.random.fold_in(key, i)` in every cell, for any `batch_size`.

    >>> def trial(key, n):
    ...     return jax.random.normal(key, (n,)).mean()
    >>> monte_carlo(trial, jax.random.key(0), 50, grid={"n": [10, 40]}).shape
    (2, 50)

    Args:
        trial: Any function that JAX can trace. It may return any pytree of arrays.
        key: The PRNG key from which each replication's key is derived.
        replications: The number of replications per cell.
        grid: A mapping from names to lists of values, whose Cartesian product gives the cells, or a
            list of cells. Values are static, except JAX arrays, which are traced.
        batch_size: The number of replications that a device runs at once. By default it is chosen
            to fit in `memory`.
        memory: The memory budget of one batch, in bytes. The default is half of an accelerator's
            memory, or the size of a CPU's cache.
        checkpoint: The path of a file that stores each completed batch. Running the study again
            resumes it, or extends it to more replications. A different key, grid or output
            structure raises an error. A change to what `trial` computes is not detected, so delete
            the file after one.
        mesh: The devices among which the replications are sharded. Every process of the mesh must
            make the same call, and receives all results. Only the first opens `checkpoint`.
        progress: Whether to show a progress bar if the study lasts more than a few seconds.

    Returns:
        The pytree that `trial` returns. Each leaf gains a leading axis per name in `grid` (or one
        axis for a list of cells), followed by an axis of length `replications`.
    """
    replications = as_count("replications", replications, minimum=1)
    batch_size = None if batch_size is None else as_count("batch_size", batch_size, minimum=1)
    cells, grid_shape = list_cells(grid)
    mesh = validate_mesh(mesh, key, cells)
    cell_trials = bind_trials(trial, key, cells, mesh)
    outputs = [cell_trial.compute_output_shapes() for cell_trial in cell_trials]
    for cell, output in zip(cells, outputs, strict=True):
        if jax.tree.flatten(output) != jax.tree.flatten(outputs[0]):
            raise ValueError(
                f"trial returns other shapes or types for {cell} than for {cells[0]}. Return the "
                "same pytree structure, shapes and dtypes in every cell of grid."
            )

    if is_inside_trace():
        if checkpoint is not None:
            raise ValueError(
                "checkpoint must be None when monte_carlo is traced. Call it outside jit."
            )
        indices = jnp.arange(replications, dtype=jnp.uint32)
        by_cell = [cell_trial.run_replications(indices, batch_size) for cell_trial in cell_trials]
        return jax.tree.map(lambda *leaves: _stack_cells(leaves, grid_shape), *by_cell)

    leaf_shapes, structure = jax.tree.flatten(outputs[0])
    with contextlib.ExitStack() as stack:
        store = None
        if checkpoint is not None:
            store = stack.enter_context(contextlib.closing(SharedCheckpoint(checkpoint, mesh)))
            store.register_study(key, cells, outputs[0])
        progress_bar = create_progress_bar(progress, total=len(cells) * replications)
        stack.enter_context(progress_bar)
        by_cell = []
        for cell_index, cell_trial in enumerate(cell_trials):
            batches = store.load_batches(cell_index, leaf_shapes) if store else []
            completed_count = sum(len(leaves[0]) for leaves in batches)
            progress_bar.update(min(completed_count, replications))
            remaining = range(completed_count, replications)
            for leaves in iterate_batches(cell_trial, remaining, batch_size, memory):
                if store:
                    store.save_batch(cell_index, completed_count, leaves)
                batches.append(leaves)
                completed_count += len(leaves[0])
                progress_bar.update(len(leaves[0]))
            cell_leaves = concatenate_batches(batches, leaf_shapes)
            by_cell.append([leaf[:replications] for leaf in cell_leaves])
    stacked = [_stack_cells(leaves, grid_shape) for leaves in zip(*by_cell, strict=True)]
    return jax.device_put(jax.tree.unflatten(structure, stacked))


def _stack_cells(by_cell: tuple[Any, ...], grid_shape: tuple[int, ...]) -> Any:
    return xp.stack(by_cell).reshape(*grid_shape, *by_cell[0].shape)
