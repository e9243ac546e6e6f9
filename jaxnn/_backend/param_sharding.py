"""Keeps params sharded the way the user sharded them.

Arrays that mirror the params, such as gradients, optimizer moments and moving averages, get the
sharding of the param that they belong to.
"""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices
from jaxnn._core import paths
from jaxnn._core.types import Array, Params, PyTree, Shape


@dataclasses.dataclass(frozen=True)
class ParamSharding:
    """A record of how the user has sharded each param over a mesh."""

    mesh: Mesh
    # The path (such as "0/weight"), shape and spec of each param, longest path first so that
    # `_find_spec` picks the most specific match.
    specs: tuple[tuple[str, Shape, PartitionSpec], ...]

    @classmethod
    def from_params(
        cls, params: Params, mesh: Mesh | None = None, stacked: int = 0
    ) -> "ParamSharding | None":
        """Reads the sharding of `params`. Returns None unless they are sharded over one mesh.

        Args:
            params: A pytree of arrays.
            mesh: If given, the result is also None unless the params are on the same devices.
            stacked: The number of leading axes of each array to ignore, as when the params of
                several training runs are stacked.
        """
        leaves = jax.tree.leaves(params)
        shardings = [_sharding_if_partitioned(leaf) for leaf in leaves]
        meshes = {sharding.mesh for sharding in shardings if sharding}
        if len(meshes) != 1:
            return None
        param_mesh = cast(Mesh, meshes.pop())
        if mesh is not None and not (isinstance(mesh, Mesh) and _same_devices(mesh, param_mesh)):
            return None
        specs = []
        for path, leaf, sharding in zip(paths.leaf_paths(params), leaves, shardings, strict=True):
            axes = tuple(sharding.spec) if sharding else ()
            specs.append((path, np.shape(leaf)[stacked:], PartitionSpec(*axes[stacked:])))
        if not any(any(spec) for *_, spec in specs):
            return None
        return cls(param_mesh, tuple(sorted(specs, key=lambda item: -len(item[0]))))

    def _find_spec(self, path: str, shape: Shape) -> PartitionSpec:
        """Returns the spec of the param that the array at `path` mirrors, or a replicated spec.

        An array mirrors a param if its path ends with the param's path, and its shape ends with
        the param's shape. For example, Adam's "mu/0/weight" mirrors "0/weight".
        """
        for param_path, param_shape, spec in self.specs:
            extra_axes = len(shape) - len(param_shape)
            path_matches = f"/{path}".endswith(f"/{param_path}".rstrip("/"))
            if path_matches and shape[extra_axes:] == param_shape:
                return PartitionSpec(*[None] * extra_axes, *spec) if any(spec) else PartitionSpec()
        return PartitionSpec()

    def shardings(self, tree: PyTree, mesh: Mesh) -> PyTree:
        """Returns a `NamedSharding` on `mesh` for each leaf of `tree`.

        `mesh` is `self.mesh`, or a mesh of the same devices with renamed axes.
        """
        new_names = dict(zip(self.mesh.axis_names, mesh.axis_names, strict=True))

        def get_sharding(key_path: jax.tree_util.KeyPath, leaf: Array) -> NamedSharding:
            spec = self._find_spec(paths.from_key_path(key_path), np.shape(leaf))
            return NamedSharding(mesh, PartitionSpec(*jax.tree.map(new_names.get, tuple(spec))))

        return jax.tree.map_with_path(get_sharding, tree)

    def place(self, tree: PyTree, mesh: Mesh) -> PyTree:
        """Puts the arrays of `tree` on `mesh`, each sharded like the param that it mirrors."""
        return jax.tree.map(devices.put, tree, self.shardings(tree, mesh))

    def constrain(self, tree: PyTree, mesh: Mesh) -> PyTree:
        """Applies the same shardings as `place` to traced arrays, as sharding constraints."""
        return jax.lax.with_sharding_constraint(tree, self.shardings(tree, mesh))


def _sharding_if_partitioned(leaf: object) -> NamedSharding | None:
    """Returns the sharding of `leaf`, or None if it is a tracer or is not split over a mesh."""
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    if type(sharding) is NamedSharding and isinstance(sharding.mesh, Mesh):
        return sharding if any(sharding.spec) else None
    return None


def _same_devices(a: Mesh, b: Mesh) -> bool:
    return np.array_equal(a.device_ids, b.device_ids)


def place(tree: PyTree, sharding: ParamSharding | None, mesh: Mesh | None) -> PyTree:
    """Puts arrays on `mesh`, if there is one. They are replicated if `sharding` is None."""
    if mesh is None:
        return tree
    return sharding.place(tree, mesh) if sharding else devices.place(tree, mesh)


def is_explicit(mesh: Mesh) -> bool:
    """Returns whether any axis of `mesh` has the type Explicit."""
    return AxisType.Explicit in mesh.axis_types


def call_keeping_sharding(
    function: Callable[..., tuple[PyTree, PyTree]], state: PyTree, *arguments: PyTree
) -> PyTree:
    """Calls `function(state, *arguments)`, which returns `(new_state, aux)`.

    If `state` is sharded over Explicit mesh axes, they are treated as Auto axes during the call.
    `new_state` then gets the sharding of `state`, and `aux` is replicated.
    """
    shardings = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, state)
    # The type of an array shows only its sharding over Explicit axes.
    explicit = next((s for s in jax.tree.leaves(shardings) if any(s.spec)), None)
    if explicit is None:
        return function(state, *arguments)
    state_shardings = jax.tree.map(lambda s: NamedSharding(explicit.mesh, s.spec), shardings)
    out_sharding = state_shardings, NamedSharding(explicit.mesh, PartitionSpec())
    return jax.sharding.auto_axes(function, out_sharding=out_sharding)(state, *arguments)
