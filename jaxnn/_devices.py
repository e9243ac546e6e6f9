"""Places arrays on a mesh and brings results back, in one process or several."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._arrays import is_readable, is_traced
from jaxnn._types import PyTree

AXIS = "jaxnn_share"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def working_mesh(mesh: Mesh | None, data: Any) -> Mesh | None:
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


def unpinned(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function`, leaving Explicit axes to the compiler. Each device gets the whole result.

    JAX refuses to slice, sort or scatter along rows that are split over an Explicit axis.
    """
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.core.Tracer) and any((split := jax.typeof(leaf).sharding).spec):
            whole = NamedSharding(split.mesh, WHOLE)
            return jax.sharding.auto_axes(function, out_sharding=whole)(*arguments)
    return function(*arguments)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def place(tree: PyTree, mesh: Mesh | None, spec: PartitionSpec = WHOLE) -> PyTree:
    """Puts arrays on the mesh. Every process holds the same values, and sends only its share."""
    if mesh is None:
        return jax.tree.map(jnp.asarray, tree)
    sharding = NamedSharding(mesh, spec)

    def put(leaf: Any) -> Any:
        if not (mesh.is_multi_process and is_readable(leaf)):
            return jax.device_put(leaf, sharding)
        if is_key(leaf):
            data = put(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

    return jax.tree.map(put, tree)


def to_host(leaf: Any) -> np.ndarray:
    """The whole of an array, even one that spans processes. Every process must ask."""
    if is_readable(leaf) or leaf.is_fully_replicated:
        return np.asarray(leaf)
    return np.asarray(_multihost().process_allgather(leaf, tiled=True))


def to_local(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Turns results on a mesh into ordinary arrays, which mix with any others."""

    def fetch(leaf: Any) -> Any:
        if is_key(leaf):
            data = fetch(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return leaf if is_traced(leaf) else jnp.asarray(to_host(leaf))

    return tree if mesh is None else jax.tree.map(fetch, tree)


def gather(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Stacks small host arrays from every process, bit for bit."""

    def stack(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        if not spans_processes(mesh):
            return leaf[None]
        # As bytes, because JAX would round 64-bit values.
        raw = _multihost().process_allgather(np.frombuffer(leaf.tobytes(), np.uint8))
        return np.frombuffer(np.asarray(raw).tobytes(), leaf.dtype).reshape(-1, *leaf.shape)

    return jax.tree.map(stack, tree)


@contextlib.contextmanager
def failing_together(mesh: Mesh | None) -> Iterator[None]:
    """Turns an error in one process into an error in all, where the others would wait forever."""
    try:
        yield
    except Exception:
        gather(True, mesh)
        raise
    if (failed := gather(False, mesh)).any():
        raise RuntimeError(f"process {failed.argmax()} failed. Its error has the cause.")


def _multihost() -> Any:
    from jax.experimental import multihost_utils

    return multihost_utils
