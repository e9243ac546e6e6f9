"""Sharded params come to the rows: each layer gathers its own, just before it runs."""

import dataclasses

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxnn._core import padded
from jaxnn._core.types import Array, Inputs, Outputs
from jaxnn._model.call import Call, Proceed
from jaxnn._model.structure import parts_of


@dataclasses.dataclass(frozen=True)
class Gathering:
    """A hook. It runs within that of `LowPrecision`, so the params travel in 16 bits.

    Left alone, the compiler would often move the activations, which are far larger.
    """

    rows: int  # Of the batch.

    def __call__(self, call: Call, proceed: Proceed) -> Outputs:
        if parts_of(call.layer) or not jax.tree.leaves(call.params):
            return proceed(call)
        params = jax.tree.map(lambda array: _placed(array, is_split=False), call.params)
        y, state = proceed(call._replace(params=params, x=self._by_rows(call.x)))
        return self._by_rows(y), state

    def _by_rows(self, tree: Inputs) -> Inputs:
        def split(entry: Inputs) -> Inputs:
            if entry.shape[:1] != (self.rows,):
                return entry
            if not padded.is_padded(entry):
                return _placed(entry, is_split=True)
            return padded.marked_clean(padded.Padded(split(entry.values), entry.lengths))

        return jax.tree.map(
            lambda entry: split(entry) if hasattr(entry, "shape") else entry,
            tree,
            is_leaf=padded.is_padded,
        )


def _placed(array: Array, *, is_split: bool) -> Array:
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty or not mesh.are_all_axes_auto:
        return array
    spec = (
        PartitionSpec(mesh.axis_names[0] if is_split else None) if array.ndim else PartitionSpec()
    )
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))
