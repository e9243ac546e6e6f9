"""Where the arrays of a `Run` lie, and how a function is applied to it."""

import dataclasses
from collections.abc import Callable

from jax.sharding import Mesh

from jaxnn._backend import devices, param_sharding
from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core.types import PyTree


@dataclasses.dataclass(frozen=True)
class Placement:
    """That of a single run. `sweep` has a subclass for arrays with a leading axis of runs."""

    mesh: Mesh | None
    layout: ParamSharding | None  # How the params are sharded, if they are.
    runs: int = 1

    @property
    def row_mesh(self) -> Mesh | None:
        """The devices that each batch is sharded over."""
        return self.mesh

    def each_run(self, function: Callable[..., PyTree], own: PyTree, *shared: PyTree) -> PyTree:
        """Within `jit`, calls `function(own, *shared)`, where `own` belongs to one run."""
        return function(own, *shared)

    def vectorized(self, function: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
        """`each_run` for a tree that `fetch` has given."""
        return function

    def first_run(self, tree: PyTree) -> PyTree:
        return tree

    def real_runs(self, tree: PyTree) -> PyTree:
        """Without any runs that `place` has added as padding."""
        return tree

    def place(self, tree: PyTree) -> PyTree:
        return param_sharding.place(tree, self.layout, self.mesh)

    def constrain(self, tree: PyTree) -> PyTree:
        """Within `jit`, shards all that has the shapes of sharded params as they are sharded."""
        return self.layout.constrain(tree, self.mesh) if self.layout and self.mesh else tree

    def fetch(self, tree: PyTree) -> PyTree:
        """The reverse of `place`. Arrays become ordinary ones, unless the params are sharded."""
        return self.real_runs(tree if self.layout else devices.to_local(tree, self.mesh))

    def on_users_mesh(self, tree: PyTree) -> PyTree:
        """Sharded results go back to the user's own mesh, which moves no data."""
        return self.layout.place(tree, self.layout.mesh) if self.layout else tree
