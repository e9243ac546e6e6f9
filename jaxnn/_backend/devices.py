"""Places arrays on a mesh and brings results back, in one process or several."""

import contextlib
import pickle
from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._core.arrays import is_key, is_readable, is_traced
from jaxnn._core.types import Leaf, PyTree

AXIS = "jaxnn_share"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def working_mesh(mesh: Mesh | None, data: Leaf) -> Mesh | None:
    """The mesh to compute on: the same devices, with Auto axes, of which `AXIS` is the first.

    Without `mesh`, data that is already spread over a mesh stays there.
    """
    if mesh is None:
        if not isinstance(data, jax.Array) or isinstance(data, jax.core.Tracer):
            return None
        if not isinstance(data.sharding, NamedSharding):
            return None
        mesh = data.sharding.mesh if isinstance(data.sharding.mesh, Mesh) else None
        return mesh and working_mesh(mesh, None)
    if not isinstance(mesh, Mesh) or not mesh.axis_names:
        raise TypeError(f"mesh must be a jax.sharding.Mesh with an axis, but got {mesh!r}.")
    return Mesh(mesh.devices.reshape(len(mesh.devices), -1), (AXIS, "jaxnn_copy"))


def may_be_spread(tree: PyTree) -> bool:
    if is_traced(tree):
        return jax.device_count() > 1
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return any(len(array.sharding.device_set) > 1 for array in arrays)


def is_split_by_type(array: jax.Array) -> bool:
    """Whether it lies along an explicit mesh axis, where JAX refuses some reshapes and scatters."""
    return any(jax.typeof(array).sharding.spec)


def shares(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape[AXIS]


def round_up(count: int, mesh: Mesh | None) -> int:
    return count + -count % shares(mesh)


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def is_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")


@contextlib.contextmanager
def using(mesh: Mesh | None) -> Iterator[None]:
    """Sets aside any mesh of the caller's, whose axes would clash with the working mesh's."""
    if mesh is None or jax.sharding.get_abstract_mesh().empty:
        yield
    else:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            yield


def place(tree: PyTree, mesh: Mesh | None, spec: PartitionSpec = WHOLE) -> PyTree:
    """Puts arrays on the mesh. Every process holds the same values, and sends only its share."""
    if mesh is None:
        return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)
    sharding = NamedSharding(mesh, spec)

    def put(leaf: Leaf) -> Leaf:
        if not (mesh.is_multi_process and is_readable(leaf)):
            return jax.device_put(leaf, sharding)
        if is_key(leaf):
            data = put(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

    return jax.tree.map(put, tree)


def to_host(leaf: Leaf) -> np.ndarray:
    """The whole of an array, even one that spans processes. Every process must ask."""
    if is_readable(leaf) or leaf.is_fully_replicated:
        return np.asarray(leaf)
    return np.asarray(_multihost().process_allgather(leaf, tiled=True))


def to_local(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Turns results on a mesh into ordinary arrays, which mix with any others."""

    def fetch(leaf: Leaf) -> Leaf:
        if is_key(leaf):
            data = fetch(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return leaf if is_traced(leaf) else jnp.asarray(to_host(leaf))

    return tree if mesh is None else jax.tree.map(fetch, tree)


def gather(value: PyTree, mesh: Mesh | None) -> list[PyTree]:
    """A small host value from each process, bit for bit."""
    if not spans_processes(mesh):
        return [value]
    raw, exchange = np.frombuffer(pickle.dumps(value), np.uint8), _multihost().process_allgather
    longest = int(exchange(np.int32(len(raw))).max())
    return [pickle.loads(own.tobytes()) for own in exchange(np.pad(raw, (0, longest - len(raw))))]


def split_rows(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Has each device compute on its share of the rows, which need not divide evenly."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, SPLIT))


@contextlib.contextmanager
def failing_together(mesh: Mesh | None) -> Iterator[None]:
    """Turns an error in one process into an error in all, where the others would wait forever."""
    try:
        yield
    except Exception:
        gather(True, mesh)
        raise
    if any(failed := gather(False, mesh)):
        raise RuntimeError(f"process {failed.index(True)} failed. Its error has the cause.")


def _multihost() -> ModuleType:
    from jax.experimental import multihost_utils

    return multihost_utils
