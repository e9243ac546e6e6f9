"""Places arrays on a device mesh and fetches results back, in one process or several.

jaxnn shards the rows (examples) of a batch over the first axis of the user's mesh. Wherever a
function takes `mesh`, None means a single device. Auto and Explicit are JAX's types of mesh axes.
"""

import collections
import contextlib
import functools
import os
import pickle
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxnn._core.arrays import is_concrete, is_key, is_traced
from jaxnn._core.types import AnyArray, PyTree

Device: TypeAlias = Any  # A `jax.Device`, which type checkers do not accept as a type.

BATCH_AXIS = "jaxnn_share"  # The name that `working_mesh` gives to the first axis of a mesh.
SHARDED_LEADING_AXIS = PartitionSpec(BATCH_AXIS)  # The rows are sharded over the devices.
REPLICATED = PartitionSpec()  # The array is replicated on every device.


def working_mesh(mesh: Mesh | None, data: object) -> Mesh | None:
    """Returns the mesh that jaxnn computes on, or None for a single device.

    The result has the devices of `mesh`, but its first axis is named `BATCH_AXIS` and all its axes
    are Auto, because JAX cannot index along an Explicit axis. If `mesh` is None and the array
    `data` is already on a mesh, that mesh is used.
    """
    if mesh is None:
        if isinstance(data, jax.core.Tracer):
            return None
        sharding = getattr(data, "sharding", None)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return working_mesh(sharding.mesh, data=None)
        return None
    if not isinstance(mesh, Mesh) or not mesh.axis_names:
        raise TypeError(f"mesh must be a jax.sharding.Mesh with an axis, but got {mesh!r}.")
    return Mesh(mesh.devices, (BATCH_AXIS, *mesh.axis_names[1:]))


def with_auto_axes(mesh: Mesh) -> Mesh:
    """Returns a copy of `mesh` in which every axis has the type Auto, the default of `Mesh`."""
    return Mesh(mesh.devices, mesh.axis_names)


def device_of(arrays: PyTree) -> Device:
    """Returns a device on which a computation on `arrays` would run, or None if any is a tracer."""
    device = None
    for leaf in jax.tree.leaves(arrays):  # One pass only, since every call of a model runs this.
        if isinstance(leaf, jax.core.Tracer):
            return None
        is_placed = type(leaf) is jax.ShapeDtypeStruct and _has_concrete_devices(leaf.sharding)
        if device is None and (is_placed or getattr(leaf, "committed", False)):
            device = next(iter(leaf.sharding.device_set))
    return device or _default_device(jax.default_device.value)


@functools.cache
def _default_device(setting: Device | str | None) -> Device:
    """Resolves the value of `jax.default_device`: a device, the name of a platform, or None."""
    return jax.local_devices(backend=setting)[0] if isinstance(setting, str | None) else setting


def _has_concrete_devices(sharding: object) -> bool:
    return sharding is not None and not isinstance(getattr(sharding, "mesh", None), AbstractMesh)


def memory_bytes(device: Device) -> int | None:
    """Returns the total memory of a device, or None if the device does not report it."""
    if device.platform == "cpu":
        if not hasattr(os, "sysconf"):
            return None
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # The device is in another process, or is compile-only.
        return getattr(device, "device_memory_bytes_limit", None)


def memory_limit(device: Device, mesh: Mesh | None) -> int | None:
    """Returns the memory of the smallest device of `mesh`, or without a mesh, that of `device`.

    Processes that planned for different limits would run different collectives, and hang. So the
    first call for a mesh that spans processes must be made by all of them.
    """
    if mesh is None:
        return memory_bytes(device)
    return _smallest_in_all_processes(mesh) if spans_processes(mesh) else _smallest_local(mesh)


def _smallest_local(mesh: Mesh) -> int | None:
    # A device of another process reports the size of its card, and not the part that JAX may use.
    return min(filter(None, map(memory_bytes, mesh.local_devices)), default=None)


@functools.cache  # The limits never change, and `train_step` must not wait for the other processes.
def _smallest_in_all_processes(mesh: Mesh) -> int | None:
    with jax.core.eval_context(), unset_user_mesh(mesh):  # The caller may be under `jit`.
        return min(filter(None, gather_from_processes(_smallest_local(mesh), mesh)), default=None)


def free_bytes(mesh: Mesh | None, arrays: PyTree) -> int | None:
    """Returns the least free memory among this process's devices of `mesh`.

    Without a mesh, it is that of the device of `arrays`. Returns None if the devices do not report
    their memory, which is the case for a CPU.
    """
    local_devices = mesh.local_devices if mesh else [device_of(arrays)]
    all_stats = (device.memory_stats() or {} for device in local_devices)
    free = (s["bytes_limit"] - s["bytes_in_use"] for s in all_stats if "bytes_limit" in s)
    return min(free, default=None)


def may_be_sharded(tree: PyTree) -> bool:
    """Returns whether any array in `tree` may be on several devices.

    For a tracer only the mesh is known, so any mesh of several devices counts.
    """
    for leaf in jax.tree.leaves(tree):
        if not isinstance(leaf, jax.Array):
            continue
        if isinstance(leaf, jax.core.Tracer):
            num_devices = jax.typeof(leaf).sharding.mesh.size
        else:
            num_devices = leaf.sharding.num_devices
        if num_devices > 1:
            return True
    return False


def has_explicit_sharding(array: jax.Array) -> bool:
    """Returns whether `array` is sharded over an Explicit mesh axis.

    JAX rejects some reshapes and scatters of such an array.
    """
    return any(jax.typeof(array).sharding.spec)


def num_shards(mesh: Mesh | None) -> int:
    """Returns the number of shards into which a batch is split on a `working_mesh`."""
    return 1 if mesh is None else mesh.shape[BATCH_AXIS]


def round_up_to_shards(count: int, mesh: Mesh | None) -> int:
    """Rounds `count` up to a multiple of `num_shards(mesh)`."""
    return count + -count % num_shards(mesh)


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def is_first_process(mesh: Mesh | None) -> bool:
    """Returns True in process 0, and in any process if `mesh` does not span processes."""
    return not spans_processes(mesh) or jax.process_index() == 0


def num_processes(mesh: Mesh | None) -> int:
    return jax.process_count() if spans_processes(mesh) else 1


def num_local_shards(mesh: Mesh | None) -> int:
    """Returns the number of shards of a batch that each process of `mesh` holds.

    Returns 0 if a shard is on the devices of several processes, or if the processes hold different
    numbers of shards.
    """
    assert mesh is not None
    owners = [{device.process_index for device in np.ravel(shard)} for shard in mesh.devices]
    counts = collections.Counter(min(processes) for processes in owners)
    is_even = all(len(processes) == 1 for processes in owners) and len(set(counts.values())) == 1
    return min(counts.values()) if is_even else 0


def is_cpu(mesh_or_array: Mesh | jax.Array) -> bool:
    """Returns whether the devices of a mesh or an array are CPUs."""
    device: Device
    if isinstance(mesh_or_array, Mesh):
        device = mesh_or_array.devices.flat[0]
    else:
        device = min(mesh_or_array.devices(), key=id)  # Any device of the set will do.
    return bool(device.platform == "cpu")


@contextlib.contextmanager
def unset_user_mesh(mesh: Mesh | None) -> Iterator[None]:
    """Allows computing on `mesh` by unsetting any mesh that the user set with `jax.set_mesh`.

    The axes of the user's mesh would clash with those of a `working_mesh`.
    """
    if mesh is None or jax.sharding.get_abstract_mesh().empty:
        yield
    elif not is_traced(jnp.zeros(())):  # Under `jit`, even a constant is a tracer.
        with jax.set_mesh(None):
            yield
    else:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            yield


def place(tree: PyTree, mesh: Mesh | None, spec: PartitionSpec = REPLICATED) -> PyTree:
    """Puts the arrays of `tree` on `mesh`. Without a mesh, moves host arrays to the default device.

    Every process must pass the same values, but transfers only the shards of its own devices.
    """
    if mesh is None:
        return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)
    return jax.tree.map(lambda leaf: put(leaf, NamedSharding(mesh, spec)), tree)


def put(leaf: AnyArray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Works like `jax.device_put`, also for random keys and shardings that span processes."""
    if is_key(leaf) and not is_traced(leaf):
        data = put(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    if sharding.is_fully_addressable or is_traced(leaf):
        return jax.device_put(leaf, sharding)
    if is_concrete(leaf):  # This process can read the entire array.
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
    if not leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
        return jax.device_put(leaf, sharding)
    # Every shard is already on the right device. Only the names of the mesh axes change.
    shards = [shard.data for shard in leaf.addressable_shards]
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, shards)


def from_local_shards(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Builds a global batch on `mesh`, for which each process passes only its own rows."""
    assert mesh is not None
    sharding = NamedSharding(mesh, SHARDED_LEADING_AXIS)
    return jax.tree.map(
        lambda a: jax.make_array_from_process_local_data(sharding, np.asarray(a)), tree
    )


def to_host(leaf: AnyArray) -> np.ndarray:
    """Returns an entire array as NumPy. If it spans processes, every process must call this."""
    if is_concrete(leaf) or leaf.is_fully_replicated:
        return np.asarray(leaf)
    return np.asarray(_multihost_utils().process_allgather(leaf, tiled=True))


def to_host_if_on_device(leaf: AnyArray) -> AnyArray:
    """Applies `to_host` to a JAX array only, so that an array backed by a file is not read."""
    return to_host(leaf) if isinstance(leaf, jax.Array) else leaf


def to_local(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Copies arrays from a mesh to the default device, where they can be mixed with any others."""

    def fetch(leaf: jax.Array) -> jax.Array:
        if is_key(leaf):
            data = fetch(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return leaf if is_traced(leaf) else jnp.asarray(to_host(leaf))

    return tree if mesh is None else jax.tree.map(fetch, tree)


def gather_from_processes(value: PyTree, mesh: Mesh | None) -> list[PyTree]:
    """Returns an exact copy of every process's `value`, a small object that can be pickled."""
    if not spans_processes(mesh):
        return [value]
    allgather = _multihost_utils().process_allgather
    pickled = np.frombuffer(pickle.dumps(value), np.uint8)
    max_length = int(allgather(np.int32(len(pickled))).max())
    # Each new buffer size needs a compilation, so the size is rounded up to a power of two.
    buffer_size = max(256, 1 << max_length.bit_length())
    buffers = allgather(np.pad(pickled, (0, buffer_size - len(pickled))))
    return [pickle.loads(buffer.tobytes()) for buffer in buffers]


def shard_rows(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Constrains traced arrays to be sharded by rows. The rows need not divide evenly."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    return jax.lax.with_sharding_constraint(tree, sharding)


@contextlib.contextmanager
def raise_in_all_processes(mesh: Mesh | None) -> Iterator[None]:
    """Raises in every process if the block raises in any, so that the others do not hang."""
    try:
        yield
    except Exception:
        gather_from_processes(True, mesh)  # Tells the other processes that this one has failed.
        raise
    has_failed = gather_from_processes(False, mesh)
    if any(has_failed):
        raise RuntimeError(
            f"process {has_failed.index(True)} failed. See that process's error for the cause."
        )


def _multihost_utils() -> ModuleType:
    """Imports JAX's multi-process helpers on first use, as most programs never need them."""
    from jax.experimental import multihost_utils

    return multihost_utils
