"""Sharding and replication across the devices of a mesh, which may span several processes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpolicy.backend.arrays import Array
from jaxpolicy.backend.host import is_key, is_traced

T = TypeVar("T")


def validate_mesh(mesh: Mesh | None, *inputs: Any) -> Mesh | None:
    """Validate `mesh`, and convert its axes to automatic unless explicit axes are already in use.

    Explicit axes become part of the result types, so they are kept only if a traced leaf of
    `inputs` or the ambient mesh has them.
    """
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    input_meshes = [
        jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(inputs) if is_traced(leaf)
    ]
    if any(other.explicit_axes for other in (*input_meshes, jax.sharding.get_abstract_mesh())):
        return mesh
    return Mesh(mesh.devices, mesh.axis_names)


def unshard_array(array: Array) -> Array:
    """Replicate `array` on every device if its type is sharded, as sorts and gathers require."""
    sharding = jax.typeof(array).sharding
    return (
        jax.reshard(array, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else array
    )


def count_devices(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def is_multi_process(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def is_first_process(mesh: Mesh | None) -> bool:
    """Return whether this process owns the first device of `mesh`, or `mesh` is None."""
    return mesh is None or mesh.devices.flat[0].process_index == jax.process_index()


def broadcast_from_first_process(value: Any, mesh: Mesh | None) -> Any:
    """Return the first process's `value`, a scalar or NumPy array, on every process of `mesh`.

    `value` must have the same shape on all processes.
    """
    if mesh is None or not is_multi_process(mesh):
        return value
    array = np.asarray(value)
    raw_bytes = np.frombuffer(array.tobytes(), np.uint8)  # JAX does not cast bytes to 32 bits
    device_bytes = jax.make_array_from_callback(
        (mesh.size, len(raw_bytes)),
        NamedSharding(mesh, PartitionSpec(mesh.axis_names)),
        lambda _: raw_bytes[None],
    )
    array = np.asarray(replicate_tree(device_bytes, mesh))[0].view(array.dtype).reshape(array.shape)
    return array if isinstance(value, np.ndarray) else array.item()


def replicate_tree(tree: T, mesh: Mesh | None) -> T:
    """Copy `tree` to every device of `mesh`, or return it unchanged if `mesh` is None."""
    return tree if mesh is None else jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def shard_rows(tree: T, row_count: int, mesh: Mesh) -> T:
    """Shard each leaf of `tree` over `mesh` along its first axis of length `row_count`.

    Leaves with no such axis are replicated.
    """

    def shard_leaf(leaf: Any) -> Any:
        axis = leaf.shape.index(row_count) if row_count in np.shape(leaf) else None
        axes = [] if axis is None else [*[None] * axis, mesh.axis_names]
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        if is_traced(leaf):
            return jax.device_put(leaf, sharding)
        if is_key(leaf):
            return jax.random.wrap_key_data(
                shard_leaf(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf)
            )
        # `device_put` would transfer the whole array between processes to compare their copies.
        return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(shard_leaf, tree)


def constrain_replicated(tree: T, mesh: Mesh) -> T:
    """Constrain the jitted output `tree` to be replicated, so that every process can read it."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def shard_leading_axis(
    mesh: Mesh | None, function: Callable[..., T], items: Any, *shared_args: Any
) -> T:
    """Return `function(items, *shared_args)`, with the leading axis of `items` sharded on `mesh`.

    `items` is padded to a multiple of the device count by repeating its last element. The results
    are concatenated along their leading axis and replicated on every device.
    """
    if mesh is None:
        return function(items, *shared_args)

    def pad_leaf(leaf: Array) -> Array:
        leaf = jnp.pad(leaf, [(0, -len(leaf) % mesh.size)] + [(0, 0)] * (leaf.ndim - 1), "edge")
        if mesh.explicit_axes:  # explicit sharding is part of the type and never changes implicitly
            return jax.reshard(leaf, NamedSharding(mesh, PartitionSpec(mesh.explicit_axes)))
        return leaf

    def run_shard(items: Any, shared_args: tuple) -> T:
        return jax.lax.all_gather(function(items, *shared_args), mesh.axis_names, tiled=True)

    sharded_spec, replicated_spec = PartitionSpec(mesh.axis_names), PartitionSpec()
    sharded_function = jax.shard_map(
        run_shard,
        mesh=mesh,
        in_specs=(sharded_spec, replicated_spec),
        out_specs=replicated_spec,
        check_vma=False,
    )
    return sharded_function(jax.tree.map(pad_leaf, items), jax.tree.map(unshard_array, shared_args))
