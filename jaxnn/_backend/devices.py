"""Places arrays on a mesh and brings results back, in one process or several."""

import collections
import contextlib
import functools
import os
import pickle
from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxnn._core.arrays import is_concrete, is_key, is_traced
from jaxnn._core.types import AnyArray, PyTree, Unchecked

BATCH_AXIS = "jaxnn_share"
SPLIT, WHOLE = PartitionSpec(BATCH_AXIS), PartitionSpec()


def working_mesh(mesh: Mesh | None, data: AnyArray) -> Mesh | None:
    """The mesh to compute on: the same devices, with Auto axes, of which `BATCH_AXIS` is the first.

    Without `mesh`, data that is already spread over a mesh stays there.
    """
    if mesh is None:
        if isinstance(data, jax.core.Tracer):
            return None
        if not isinstance(getattr(data, "sharding", None), NamedSharding):
            return None
        mesh = data.sharding.mesh if isinstance(data.sharding.mesh, Mesh) else None
        return mesh and working_mesh(mesh, None)
    if not isinstance(mesh, Mesh) or not mesh.axis_names:
        raise TypeError(f"mesh must be a jax.sharding.Mesh with an axis, but got {mesh!r}.")
    return Mesh(mesh.devices, (BATCH_AXIS, *mesh.axis_names[1:]))


def with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names)


def device_of(arrays: PyTree) -> Unchecked:
    """The device, or one of those, that a call on `arrays` runs on. None: they are traced."""
    found = None
    for leaf in jax.tree.leaves(arrays):  # Every call passes here, so it takes one pass.
        if isinstance(leaf, jax.core.Tracer):
            return None
        is_placed = type(leaf) is jax.ShapeDtypeStruct and _has_devices(leaf.sharding)
        if found is None and (is_placed or getattr(leaf, "committed", False)):
            found = next(iter(leaf.sharding.device_set))
    return found or _default_device(jax.default_device.value)


@functools.cache
def _default_device(setting: Unchecked) -> Unchecked:
    return jax.local_devices(backend=setting)[0] if isinstance(setting, str | None) else setting


def _has_devices(sharding: Unchecked) -> bool:
    return sharding is not None and not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def memory_bytes(device: Unchecked) -> int | None:
    """All the memory of a device. None: it does not say."""
    if device.platform == "cpu":
        has_pages = hasattr(os, "sysconf")
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_pages else None
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # It is another process's, or can only be compiled for.
        return getattr(device, "device_memory_bytes_limit", None)


def free_bytes(mesh: Mesh | None, arrays: PyTree) -> int | None:
    """Of the device that a call runs on. None: it does not say, as a CPU does not."""
    stats = (mesh.local_devices[0] if mesh else device_of(arrays)).memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def may_be_sharded(tree: PyTree) -> bool:
    """Of a traced array, only the mesh is known."""
    return any(
        jax.typeof(leaf).sharding.mesh.size > 1
        if isinstance(leaf, jax.core.Tracer)
        else leaf.sharding.num_devices > 1
        for leaf in jax.tree.leaves(tree)
        if isinstance(leaf, jax.Array)
    )


def has_explicit_sharding(array: jax.Array) -> bool:
    """Whether it lies along an explicit mesh axis, where JAX refuses some reshapes and scatters."""
    return any(jax.typeof(array).sharding.spec)


def num_shards(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape[BATCH_AXIS]


def round_up_to_shards(count: int, mesh: Mesh | None) -> int:
    return count + -count % num_shards(mesh)


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def is_first_process(mesh: Mesh | None) -> bool:
    return not spans_processes(mesh) or jax.process_index() == 0


def num_processes(mesh: Mesh | None) -> int:
    return jax.process_count() if spans_processes(mesh) else 1


def num_local_shards(mesh: Unchecked) -> int:
    """How many shares of the rows each process holds alone. 0: some share is on several."""
    owners = [{device.process_index for device in np.ravel(share)} for share in mesh.devices]
    counts = collections.Counter(min(owner) for owner in owners)
    is_even = all(len(owner) == 1 for owner in owners) and len(set(counts.values())) == 1
    return min(counts.values()) if is_even else 0


def is_cpu(where: Mesh | jax.Array) -> bool:
    device: Unchecked = (
        where.devices.flat[0] if isinstance(where, Mesh) else min(where.devices(), key=id)
    )
    return bool(device.platform == "cpu")


@contextlib.contextmanager
def use_mesh(mesh: Mesh | None) -> Iterator[None]:
    """Sets aside any mesh of the caller's, whose axes would clash with the working mesh's."""
    if mesh is None or jax.sharding.get_abstract_mesh().empty:
        yield
    elif not is_traced(jnp.zeros(())):
        with jax.set_mesh(None):
            yield
    else:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            yield


def place(tree: PyTree, mesh: Mesh | None, spec: PartitionSpec = WHOLE) -> PyTree:
    """Puts arrays on the mesh. Every process holds the same values, and sends only its share."""
    if mesh is None:
        return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)
    return jax.tree.map(lambda leaf: put(leaf, NamedSharding(mesh, spec)), tree)


def put(leaf: AnyArray, sharding: jax.sharding.Sharding) -> AnyArray:
    if is_key(leaf) and not is_traced(leaf):
        data = put(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    if sharding.is_fully_addressable or is_traced(leaf):
        return jax.device_put(leaf, sharding)
    if is_concrete(leaf):
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
    if not leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
        return jax.device_put(leaf, sharding)
    shards = [shard.data for shard in leaf.addressable_shards]  # Only the mesh's names change.
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, shards)


def from_local_shards(tree: PyTree, mesh: Unchecked) -> PyTree:
    """The whole rows, of which each process gives only its own share."""
    sharding = NamedSharding(mesh, SPLIT)
    return jax.tree.map(
        lambda a: jax.make_array_from_process_local_data(sharding, np.asarray(a)), tree
    )


def to_host(leaf: AnyArray) -> np.ndarray:
    """The whole of an array, even one that spans processes. Every process must ask."""
    if is_concrete(leaf) or leaf.is_fully_replicated:
        return np.asarray(leaf)
    return np.asarray(_multihost().process_allgather(leaf, tiled=True))


def to_host_if_on_device(leaf: AnyArray) -> AnyArray:
    """`to_host` for an array on a device. Any other stays as it is, so a file is not read."""
    return to_host(leaf) if isinstance(leaf, jax.Array) else leaf


def to_local(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Turns results on a mesh into ordinary arrays, which mix with any others."""

    def fetch(leaf: AnyArray) -> AnyArray:
        if is_key(leaf):
            data = fetch(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return leaf if is_traced(leaf) else jnp.asarray(to_host(leaf))

    return tree if mesh is None else jax.tree.map(fetch, tree)


def gather_from_processes(value: PyTree, mesh: Mesh | None) -> list[PyTree]:
    """A small host value from each process, bit for bit."""
    if not spans_processes(mesh):
        return [value]
    raw, exchange = np.frombuffer(pickle.dumps(value), np.uint8), _multihost().process_allgather
    # Each size compiles a program, so it is a power of two.
    size = max(256, 1 << int(exchange(np.int32(len(raw))).max()).bit_length())
    return [pickle.loads(each.tobytes()) for each in exchange(np.pad(raw, (0, size - len(raw))))]


def shard_rows(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Has each device compute on its share of the rows, which need not divide evenly."""
    if mesh is None:
        return tree
    rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    return jax.lax.with_sharding_constraint(tree, rows)


@contextlib.contextmanager
def raise_in_all_processes(mesh: Mesh | None) -> Iterator[None]:
    """Turns an error in one process into an error in all, where the others would wait forever."""
    try:
        yield
    except Exception:
        gather_from_processes(True, mesh)
        raise
    if any(failed := gather_from_processes(False, mesh)):
        raise RuntimeError(f"process {failed.index(True)} failed. Its error has the cause.")


def _multihost() -> ModuleType:
    from jax.experimental import multihost_utils

    return multihost_utils
