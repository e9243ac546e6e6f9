"""Sends rows and params to the devices that a plan names."""

from collections.abc import Iterator

from jaxnn._backend import param_sharding
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine.model_trace import Variables
from jaxnn._engine.plan import Plan
from jaxnn._engine.target import Target


def on_mesh(variables: Variables, target: Target) -> Variables:
    return param_sharding.place(variables, target.layout, target.mesh)


def pieces_for(plan: Plan, rows: Rows) -> Iterator[Rows]:
    """Pieces that are ready for the device. With exact tiles, each piece holds whole tiles."""
    whole = min(plan.tiling.rows or rows.size, rows.size) if plan.tiling.exact else 0
    return batches.pieces(rows, plan.target.mesh, whole=whole)
