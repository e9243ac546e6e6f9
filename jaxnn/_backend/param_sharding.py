"""Keeps sharded params sharded, with all that has their shapes: gradients, moments and averages."""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices
from jaxnn._core import paths
from jaxnn._core.types import AnyArray, Params, PyTree, Shape


@dataclasses.dataclass(frozen=True)
class ParamSharding:
    """How the user has laid the params out over a mesh."""

    mesh: Mesh
    specs: tuple[tuple[str, Shape, PartitionSpec], ...]  # By path, with the longest first.

    @classmethod
    def of(
        cls, params: Params, mesh: Mesh | None = None, stacked: int = 0
    ) -> "ParamSharding | None":
        """None unless some array is split, over `mesh` if one is given.

        The first `stacked` axes of each array are left out.
        """
        leaves = jax.tree.leaves(params)
        meshes = {sharding.mesh for sharding in map(_split_sharding, leaves) if sharding}
        if len(meshes) != 1:
            return None
        found = cast(Mesh, meshes.pop())
        if mesh is not None and not (isinstance(mesh, Mesh) and _has_same_devices(mesh, found)):
            return None
        specs = [
            (path, np.shape(leaf)[stacked:], PartitionSpec(*tuple(spec)[stacked:]))
            for path, leaf in zip(paths.leaf_paths(params), leaves, strict=True)
            for spec in [getattr(_split_sharding(leaf), "spec", ())]
        ]
        if not any(any(spec) for *_, spec in specs):
            return None
        return cls(found, tuple(sorted(specs, key=lambda entry: -len(entry[0]))))

    def _spec(self, path: str, shape: Shape) -> PartitionSpec:
        """That of the param whose path ends this one. It may have gained leading axes."""
        for ending, param_shape, spec in self.specs:
            extra = len(shape) - len(param_shape)
            if f"/{path}".endswith(f"/{ending}".rstrip("/")) and shape[extra:] == param_shape:
                return PartitionSpec(*[None] * extra, *spec) if any(spec) else PartitionSpec()
        return PartitionSpec()

    def shardings(self, tree: PyTree, mesh: Mesh) -> PyTree:
        """For each leaf of any tree, on the user's mesh or on its working twin."""
        names = dict(zip(self.mesh.axis_names, mesh.axis_names, strict=True))

        def sharding(keys: jax.tree_util.KeyPath, leaf: AnyArray) -> NamedSharding:
            spec = self._spec(paths.from_key_path(keys), np.shape(leaf))
            return NamedSharding(mesh, PartitionSpec(*jax.tree.map(names.get, tuple(spec))))

        return jax.tree.map_with_path(sharding, tree)

    def place(self, tree: PyTree, mesh: Mesh) -> PyTree:
        return jax.tree.map(devices.put, tree, self.shardings(tree, mesh))

    def constrain(self, tree: PyTree, mesh: Mesh) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, self.shardings(tree, mesh))


def _split_sharding(leaf: AnyArray) -> NamedSharding | None:
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    if type(sharding) is NamedSharding and isinstance(sharding.mesh, Mesh):
        return sharding if any(sharding.spec) else None
    return None


def _has_same_devices(a: Mesh, b: Mesh) -> bool:
    return np.array_equal(a.device_ids, b.device_ids)


def place(tree: PyTree, layout: ParamSharding | None, mesh: Mesh | None) -> PyTree:
    """Puts arrays on the working mesh: as the layout says, or else whole on each device."""
    if mesh is None:
        return tree
    return layout.place(tree, mesh) if layout else devices.place(tree, mesh)


def is_explicit(mesh: Mesh) -> bool:
    return AxisType.Explicit in mesh.axis_types


def call_keeping_sharding(
    function: Callable[..., tuple[PyTree, PyTree]], first: PyTree, *rest: PyTree
) -> PyTree:
    """Calls `function`, whose first result is a new `first`, leaving Explicit axes to the compiler.

    If `first` is not split over such an axis, this is a plain call.
    """
    types = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding, first)
    split = next((sharding for sharding in jax.tree.leaves(types) if any(sharding.spec)), None)
    if split is None:
        return function(first, *rest)
    results = jax.tree.map(lambda sharding: NamedSharding(split.mesh, sharding.spec), types)
    whole = NamedSharding(split.mesh, PartitionSpec())
    return jax.sharding.auto_axes(function, out_sharding=(results, whole))(first, *rest)
