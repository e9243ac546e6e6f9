"""A route: how rows go through a model. `plan.py` chooses it, and compiled code only follows it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu.rules import DenseLayout
from jaxnn._backend.layouts import Layout
from jaxnn._backend.tuning import Kernels
from jaxnn._core.arrays import is_traced
from jaxnn._core.types import Leaf, Params, PyTree, Unchecked
from jaxnn._model.layer import Layer
from jaxnn._model.structure import Path


class Target(NamedTuple):
    """Where a call runs."""

    device: Unchecked  # Or one of the mesh's. None: the call is traced.
    cpu: bool | None  # None: lowering will tell.
    mesh: Mesh | None = None
    layout: Layout | None = None  # That of sharded params.
    is_spread: bool = False  # Whether the rows of a batch may lie on several devices.

    @classmethod
    def of(cls, x: Leaf, params: Params, mesh: Mesh | None = None) -> "Target":
        layout = Layout.of(params, mesh)
        mesh = devices.working_mesh(layout.mesh if layout else mesh, x)
        if mesh is not None:
            return cls.on(mesh.devices.flat[0], mesh, layout)
        is_placed = isinstance(x, jax.Array) and (is_traced(x) or x.committed)
        return cls.on(devices.target(x if is_placed else (x, params)))

    @classmethod
    def on(
        cls, device: Unchecked, mesh: Mesh | None = None, layout: Layout | None = None
    ) -> "Target":
        cpu = None if device is None else bool(device.platform == "cpu")
        return cls(device, cpu, mesh, layout, is_spread=mesh is not None and mesh.size > 1)

    def run(self, function: Callable[["Target"], PyTree]) -> PyTree:
        """`function` of this target. If that is not known yet, it is traced for each kind."""
        return tuning.for_platform(lambda cpu: function(self._replace(cpu=cpu)), self.cpu)


class Bucket(NamedTuple):
    time: int  # The steps that are kept.
    rows: int  # In a tile.


class Cut(NamedTuple):
    """Into which pieces rows are cut. The default leaves them whole."""

    rows: int | None = None  # The most in a piece.
    exact: bool = True  # Whether the last piece is just the rest. Otherwise it is filled up.
    buckets: tuple[Bucket, ...] = ()  # From the longest, which keeps all steps.


class Head(NamedTuple):
    """A model's last layer, which goes in tiles with the loss because its outputs are large."""

    path: Path
    layer: Layer
    number: int  # Of that call, among those of this layer at this path.
    rows: int  # In a tile.


class Weighing(NamedTuple):
    """What may be done about inputs of weight 0, so that a NaN there reaches no gradient."""

    axes: int = 1  # How many of the weights' leading axes are axes of the inputs too.
    replaces_rows: bool = False  # Whether no live row can read a dead one.
    replaces_steps: bool = False  # The same for steps.


class Route(NamedTuple):
    target: Target
    cut: Cut = Cut()
    weighing: Weighing = Weighing()
    dense_layout: DenseLayout = "plain"
    head: Head | None = None
    in_two_threads: bool = False  # Whether two host threads each take half of a training batch.
    kernels: Kernels = Kernels()
    gathers: bool = False  # Whether each layer gathers its sharded params, and the rows stay put.
    output_steps: tuple[int, ...] = ()  # Of each `Padded` among the outputs, before any bucket.
    collects: bool = False  # Whether the model has side outputs, and they are wanted.

    @property
    def is_unsplit(self) -> bool:
        """Whether the compiler shares out each piece. Otherwise each device cuts its own rows."""
        return self.cut.exact or self.target.layout is not None
