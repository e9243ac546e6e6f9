"""The device or mesh that a call runs on."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices, tuning
from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core.arrays import abstract_like
from jaxnn._core.types import AnyArray, Params, PyTree, Unchecked


class Target(NamedTuple):
    device: Unchecked  # With a mesh, its first device. None: the call is being traced.
    cpu: bool | None  # None: it is only known once the call is lowered.
    mesh: Mesh | None = None
    layout: ParamSharding | None = None  # How the params are sharded, if they are.
    shards_rows: bool = False  # Whether the rows of a batch may lie on several devices.

    @classmethod
    def of(cls, x: AnyArray, params: Params, mesh: Mesh | None = None) -> "Target":
        """Where these inputs and params are, unless the user has named a mesh."""
        layout = ParamSharding.of(params, mesh)
        mesh = devices.working_mesh(layout.mesh if layout else mesh, x)
        if mesh is not None:
            return cls.on(mesh.devices.flat[0], mesh, layout)
        is_placed = isinstance(x, jax.core.Tracer) or getattr(x, "committed", False)
        return cls.on(devices.device_of(x if is_placed else (x, params)))

    @classmethod
    def on(
        cls, device: Unchecked, mesh: Mesh | None = None, layout: ParamSharding | None = None
    ) -> "Target":
        cpu = None if device is None else bool(device.platform == "cpu")
        return cls(device, cpu, mesh, layout, shards_rows=mesh is not None and mesh.size > 1)

    def run(self, function: Callable[["Target"], PyTree]) -> PyTree:
        """Calls `function(target)`. If the platform is not known yet, it is traced for each."""
        if self.cpu is not None:
            return function(self)
        return tuning.for_platform(lambda cpu: function(self._replace(cpu=cpu)), None)

    def abstract(self, tree: PyTree, spec: PartitionSpec | None = None) -> PyTree:
        """`ShapeDtypeStruct`s on this target. They are sharded by `spec`, or else as params are."""
        tree = abstract_like(tree)
        if self.mesh and self.layout and spec is None:
            shardings = self.layout.shardings(tree, self.mesh)
            return jax.tree.map(lambda leaf, where: leaf.update(sharding=where), tree, shardings)
        where: jax.sharding.Sharding = jax.sharding.make_single_device_sharding(self.device)
        if self.mesh:
            where = NamedSharding(self.mesh, devices.WHOLE if spec is None else spec)
        return jax.tree.map(lambda leaf: leaf.update(sharding=where), tree)
