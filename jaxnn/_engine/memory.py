"""What fits on an accelerator, as estimated from the model's trace."""

from typing import NamedTuple

import jax

from jaxnn._backend import devices
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._backend.gpu.rules import Keep
from jaxnn._core.types import PyTree
from jaxnn._engine.footprint import held
from jaxnn._engine.model_traces import ModelTrace
from jaxnn._engine.route import Head, Target
from jaxnn._model.structure import frozen_leaves


class Budget(NamedTuple):
    """For one device."""

    traced: ModelTrace
    spare: int  # The bytes beside the params, and in training their gradient and two moments.
    shares: int  # How many devices share the rows.

    @classmethod
    def of(cls, traced: ModelTrace, target: Target) -> "Budget":
        params = traced.trained.params
        frozen, leaves = frozen_leaves(traced.model, params), jax.tree.leaves(params)
        trained = [leaf for i, leaf in enumerate(leaves) if traced.training and i not in frozen]
        taken = _bytes(params) + 3 * _bytes(trained)
        mesh = target.mesh or (target.layout.mesh if target.layout else None)
        taken //= mesh.size if mesh and target.layout else 1
        shares = mesh.devices.shape[0] if mesh else 1
        memory = target.device and devices.memory_bytes(target.device)
        return cls(traced, gpu_rules.spare_bytes(memory, taken), shares)

    def scored_rows(self) -> int:
        return gpu_rules.scored_rows(self.spare, held(self.traced).widest)

    def trained_rows(self, keep: Keep = "all", head: Head | None = None) -> int:
        """How many rows' gradient fits on all the devices."""
        row = held(self.traced)
        outside = row.products - row.in_blocks
        if head is not None:
            outside -= min(outside, row.widest) * (self.traced.rows - head.rows) // self.traced.rows
        needed = gpu_rules.kept_bytes(outside, "all") + gpu_rules.kept_bytes(row.in_blocks, keep)
        return self.shares * max(0, self.spare) // max(1, needed)


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
