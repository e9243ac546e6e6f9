"""Places the arrays of a training run on devices, with one interface for `fit` and `sweep`.

A run is the training of one set of params. `fit` has a single run. `sweep` trains many at once, so
its arrays have a leading axis of runs. The methods that handle that axis do nothing here, and
`sweep_runs.SweepPlacement` overrides them.
"""

import dataclasses
from collections.abc import Callable

from jax.sharding import Mesh

from jaxnn._backend import devices, param_sharding
from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core.types import PyTree


@dataclasses.dataclass(frozen=True)
class DevicePlacement:
    """The devices that hold a single run's arrays, and how the params are sharded over them."""

    mesh: Mesh | None
    layout: ParamSharding | None  # How the params are sharded, if they are.
    num_runs: int = 1

    @property
    def row_mesh(self) -> Mesh | None:
        """The mesh that the rows (examples) of each batch are sharded over."""
        return self.mesh

    def map_runs(self, function: Callable[..., PyTree], per_run: PyTree, *shared: PyTree) -> PyTree:
        """Calls `function(per_run, *shared)` for each run. Use it inside `jit`."""
        return function(per_run, *shared)

    def vectorize(self, function: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
        """Returns `function` mapped over the runs, for use on a tree that `fetch` returned."""
        return function

    def take_first_run(self, tree: PyTree) -> PyTree:
        """Returns the arrays of the first run, without an axis of runs."""
        return tree

    def drop_padding_runs(self, tree: PyTree) -> PyTree:
        """Removes any copies of a run that `place` added to fill all the devices."""
        return tree

    def place(self, tree: PyTree) -> PyTree:
        """Puts `tree` on the devices, sharding the arrays that correspond to sharded params."""
        return param_sharding.place(tree, self.layout, self.mesh)

    def constrain(self, tree: PyTree) -> PyTree:
        """Inside `jit`, gives each array the sharding of the param that it corresponds to."""
        return self.layout.constrain(tree, self.mesh) if self.layout and self.mesh else tree

    def fetch(self, tree: PyTree) -> PyTree:
        """Reverses `place`. The arrays leave the mesh, unless the params are sharded."""
        return tree if self.layout else devices.to_local(tree, self.mesh)

    def to_user_mesh(self, tree: PyTree) -> PyTree:
        """Swaps jaxnn's internal `Mesh` for the user's, which has the same devices."""
        return self.layout.place(tree, self.layout.mesh) if self.layout else tree
