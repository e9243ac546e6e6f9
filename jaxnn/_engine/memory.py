"""Has the compiler approve a plan's memory before anything runs.

The `Planner` chooses a plan from an estimate, which can be far off. So every entry point compiles
the function that it is about to run, and compares the memory that the compiler reports with the
device's. If it does not fit, the `Planner` gives the next smaller plan. A plan that fits costs no
extra compilation, since the function that was measured is the one that runs.

Every process compiles the same function and has the same `Hardware.memory`, so all take one plan.
"""

from collections.abc import Callable
from typing import TypeVar

from jaxnn._backend import devices
from jaxnn._backend.compiling import Compiled, MemoryUse, memory_use
from jaxnn._core.types import PyTree
from jaxnn._engine import cost
from jaxnn._engine.plan import Plan

Prepared = TypeVar("Prepared")


def approve(
    plan: Plan,
    prepare: Callable[[Plan], tuple[Prepared, MemoryUse]],
    make_room: Callable[[MemoryUse], bool] = lambda _: False,
) -> tuple[Plan, Prepared]:
    """Returns the first plan that fits in memory, starting with `plan`, or raises if none does.

    Args:
        plan: The plan that the estimate chose.
        prepare: Compiles what would run under a plan. It returns that, and the memory that it uses.
        make_room: Is tried before a smaller plan. It returns whether it has saved memory in a way
            that is no part of the plan, such as by training fewer of a sweep's runs at once.

    Returns:
        The approved plan, and what `prepare` returned for it.
    """
    limit = plan.hardware.memory
    while True:
        prepared, use = prepare(plan)
        if limit is None:
            return plan, prepared
        if plan.tiling.rows is None and not plan.trace.training:
            # The compiler leaves out what a CPU's libraries allocate for a matmul.
            matmul_bytes = cost.estimate(plan.trace).largest_undeclared_bytes
            matmul_bytes //= devices.num_shards(plan.hardware.mesh)
            if plan.hardware.cpu and matmul_bytes > limit:
                use = use._replace(temporary=max(use.temporary, matmul_bytes))
        if use.total <= limit:
            return plan, prepared
        if use.arrays >= limit:  # No plan makes the arguments or the results smaller.
            raise _out_of_memory(plan, use)
        if not make_room(use):
            smaller = plan.info.smaller_plan(plan, (limit - use.arrays) / use.temporary)
            if smaller is None:
                raise _out_of_memory(plan, use)
            plan = smaller


def approve_call(
    plan: Plan, make_function: Callable[[Plan], Compiled], *arrays: PyTree
) -> tuple[Plan, Compiled]:
    """Works like `approve`, for the call `make_function(plan)(*arrays)`."""

    def prepare(plan: Plan) -> tuple[Compiled, MemoryUse]:
        function = make_function(plan)
        return function, memory_use(function, *arrays)

    return approve(plan, prepare)


def _out_of_memory(plan: Plan, use: MemoryUse) -> ValueError:
    """Returns the error for the smallest plan that was tried, with its memory and the options."""
    limit, (tiles, reason) = plan.hardware.memory or 0, plan.choices["tiles"]
    message = (
        f"{'a training step' if plan.trace.training else 'running the model'} needs at least "
        f"{_format_bytes(use.total)} on each device (as the compiler reports in plan.memory), "
        f"but a device has {_format_bytes(limit)}. "
    )
    if use.arrays < limit:
        rows = tiles.removeprefix("none, ")
        message += f"The smallest plan takes {rows}: {reason}. "
    else:
        message += f"Its arguments and results alone take {_format_bytes(use.arrays)}. "
    if plan.trace.training:
        return ValueError(
            f"{message}For the activations, use a smaller batch_size, micro_batch_size, Remat "
            "around the blocks, or LowPrecision. For the params and the optimizer's state, shard "
            "them over a mesh with jaxnn.shardings, or freeze some layers."
        )
    return ValueError(
        f"{message}If your layers and loss are independent across rows, declare that with "
        "Traits(). Otherwise pass a smaller batch_size=, to run your code on batches of that size. "
        "For large data or outputs, pass fewer rows to each call. For large params, shard them "
        "over a mesh with jaxnn.shardings."
    )


def _format_bytes(count: int) -> str:
    gibibytes = count / 2**30
    return f"{gibibytes:,.2f} GiB" if gibibytes >= 1 else f"{gibibytes:.3g} GiB"
