"""Describes where a model runs: on one device or on a mesh, with or without sharded params."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices, tuning
from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core.arrays import abstract_like
from jaxnn._core.types import Params, PyTree


class Hardware(NamedTuple):
    """The device or mesh that a call such as `fit` or `predict` runs on.

    Attributes:
        device: The `jax.Device`, or the first one of the mesh. It is None while the call is being
            traced, as under `jax.jit`.
        cpu: Whether the device is a CPU. It is None if that is known only when the call is lowered.
        mesh: The mesh, if there is one.
        param_sharding: How the params are sharded, or None if they are not.
        shards_rows: Whether the rows (examples) of a batch may be sharded over several devices.
        memory: The bytes that the smallest device has, in any process. None if it is not known.
    """

    device: Any  # JAX gives type checkers no usable type for a device.
    cpu: bool | None
    mesh: Mesh | None = None
    param_sharding: ParamSharding | None = None
    shards_rows: bool = False
    memory: int | None = None

    @classmethod
    def from_arrays(cls, x: object, params: Params, mesh: Mesh | None = None) -> "Hardware":
        """Returns the hardware for `mesh` if it is given, or else for the devices of the arrays."""
        param_sharding = ParamSharding.from_params(params, mesh)
        # The same devices with Auto axes, of which the first is renamed to jaxnn's batch axis.
        mesh = devices.working_mesh(param_sharding.mesh if param_sharding else mesh, x)
        if mesh is not None:
            return cls.from_device(mesh.devices.flat[0], mesh, param_sharding)
        # Inputs that are traced or committed to a device take precedence over the params.
        x_decides = isinstance(x, jax.core.Tracer) or getattr(x, "committed", False)
        return cls.from_device(devices.device_of(x if x_decides else (x, params)))

    @classmethod
    def from_device(
        cls, device: Any, mesh: Mesh | None = None, param_sharding: ParamSharding | None = None
    ) -> "Hardware":
        """Returns the hardware for a given device, or for a mesh and its first device."""
        cpu = None if device is None else bool(device.platform == "cpu")
        memory = None if device is None else devices.memory_limit(device, mesh)
        return cls(device, cpu, mesh, param_sharding, mesh is not None and mesh.size > 1, memory)

    def run(self, function: Callable[["Hardware"], PyTree]) -> PyTree:
        """Returns `function(hardware)`.

        If the platform is not yet known, `function` is traced both for a CPU and for an
        accelerator, and lowering picks the right branch.
        """
        if self.cpu is not None:
            return function(self)
        return tuning.for_platform(lambda cpu: function(self._replace(cpu=cpu)), None)

    def prepare(self, make: Callable[["Hardware"], Callable[..., PyTree]]) -> Callable[..., PyTree]:
        """Returns the function `make(hardware)`, or one that traces both kinds, as `run` does."""
        if self.cpu is not None:
            return make(self)
        return lambda *arguments: self.run(lambda hardware: make(hardware)(*arguments))

    def abstract(self, tree: PyTree, spec: PartitionSpec | None = None) -> PyTree:
        """Returns `tree` as `ShapeDtypeStruct`s that are placed on this hardware.

        On a mesh they are sharded by `spec`, or like the params if `spec` is None.
        """
        tree = abstract_like(tree)
        if self.mesh and self.param_sharding and spec is None:
            shardings = self.param_sharding.shardings(tree, self.mesh)
            return jax.tree.map(lambda leaf, s: leaf.update(sharding=s), tree, shardings)
        sharding: jax.sharding.Sharding = jax.sharding.make_single_device_sharding(self.device)
        if self.mesh:
            sharding = NamedSharding(self.mesh, devices.REPLICATED if spec is None else spec)
        return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), tree)
