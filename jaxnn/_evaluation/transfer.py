"""Transfers params and data from the host to the devices that an inference pass runs on."""

import itertools
from collections.abc import Callable, Iterator

from jaxnn._backend import param_sharding
from jaxnn._backend.compiling import Compiled, MemoryUse, memory_use
from jaxnn._core.types import PyTree
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import memory
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import Variables
from jaxnn._engine.plan import Plan


def place_variables(variables: Variables, hardware: Hardware) -> Variables:
    """Shards or replicates the params, state and key over the hardware's mesh, if it has one."""
    return param_sharding.place(variables, hardware.param_sharding, hardware.mesh)


def is_one_piece(rows: Rows, hardware: Hardware) -> bool:
    """Returns whether all the rows go to one device at once."""
    fits = not rows.on_host or rows.size <= batches.max_piece_rows(rows)
    return fits and hardware.mesh is None


def approve_one_piece(
    plan: Plan, make_function: Callable[[Plan], Compiled], variables: Variables, rows: Rows
) -> Callable[[Variables, Rows], PyTree]:
    """Returns a function of `(variables, rows)` that fits in memory, for rows of these types."""
    _, function = memory.approve_call(plan, make_function, variables, rows.load_and_cast())
    return batches.with_casts(function, rows)


def approve_pieces(
    plan: Plan,
    make_function: Callable[[Plan], Compiled],
    variables: Variables,
    rows: Rows,
    select: Callable[[Rows], Rows] = lambda piece: piece,
) -> tuple[Compiled, Iterator[Rows]]:
    """Returns a function of `(variables, select(piece))` that fits in memory, and the pieces.

    `make_function(plan)` is compiled for the first piece, which is the largest. If it does not fit,
    a smaller plan takes the place of `plan`.
    """

    def prepare(plan: Plan) -> tuple[tuple[Compiled, Iterator[Rows]], MemoryUse]:
        function, pieces = make_function(plan), iter_pieces(plan, rows)
        first = next(pieces)
        use = memory_use(function, variables, select(first))
        return (function, itertools.chain(iter([first]), pieces)), use

    return memory.approve(plan, prepare)[1]


def iter_pieces(plan: Plan, rows: Rows) -> Iterator[Rows]:
    """Yields the data in pieces: slices that are small enough to send to the device at once.

    `plan` says how the model is run: the device processes a piece in tiles of `plan.tiling.rows`
    rows (examples). If `plan.tiling.exact` forbids padding rows, every piece but the last holds a
    whole number of tiles. Otherwise (a multiple of 0) all pieces are padded to the same size.
    """
    size_multiple = min(plan.tiling.rows or rows.size, rows.size) if plan.tiling.exact else 0
    return batches.pieces(rows, plan.hardware.mesh, unpadded_multiple=size_multiple)
