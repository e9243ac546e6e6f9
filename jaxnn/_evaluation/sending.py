"""Sends rows and params to the devices that a route names."""

from collections.abc import Iterator

from jaxnn._backend import layouts
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine.model_traces import Trained
from jaxnn._engine.route import Route, Target


def on_mesh(trained: Trained, target: Target) -> Trained:
    return layouts.place(trained, target.layout, target.mesh)


def pieces_for(route: Route, rows: Rows) -> Iterator[Rows]:
    """Pieces that are ready for the device. With an exact cut, each holds whole batches."""
    whole = min(route.cut.rows or rows.size, rows.size) if route.cut.exact else 0
    return batches.pieces(rows, route.target.mesh, whole=whole)
