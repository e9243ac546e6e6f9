"""`Plan`: the route that a call takes, as the user sees it."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxnn._backend import devices, repetition
from jaxnn._core import paths, tables
from jaxnn._core.arrays import structs
from jaxnn._core.formulas import PLAIN
from jaxnn._core.types import PyTree
from jaxnn._engine import footprint
from jaxnn._engine.plan import Decision
from jaxnn._engine.route import Target


class Plan:
    """How a call goes through a model, and what that costs. `print(plan)` shows the choices.

    `jaxnn.plan` makes one, and `fit` leaves one in its result.

    Attributes:
        choices: For `"tiles"`, `"buckets"`, `"layout"`, `"head"`, `"blocks"`, `"attention"`,
            `"threads"` and `"devices"`: what was chosen, and why.
    """

    def __init__(self, decision: Decision, lower: Callable[[], jax.stages.Lowered]) -> None:
        self._decision, self._lower, self._is_plain = decision, lower, PLAIN.value
        self.choices: dict[str, tuple[str, str]] = _choices(decision)

    @functools.cached_property
    def flops(self) -> int:
        """Of the products in one step or pass. Loops are counted, and recomputation is not."""
        return footprint.flops(self._decision.traced)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """The training step, with its state donated, or the pass. It is made on first use."""
        if self._lower is None:
            raise ValueError("this plan was unpickled, so it has no program. Call jaxnn.plan.")
        with PLAIN(self._is_plain), devices.using(self._decision.route.target.mesh):
            return self._lower().compile()

    @property
    def memory(self) -> int:
        """The peak bytes on each device, as the compiler plans them for `compiled`."""
        return peak_bytes(self.compiled)

    def __repr__(self) -> str:
        left = max(map(len, self.choices))
        lines = (f"{name:<{left}}  {what}: {why}" for name, (what, why) in self.choices.items())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [[name, *choice] for name, choice in self.choices.items()]
        return tables.as_html("Plan", [["choice", "taken", "why"], *rows], left=3)

    def __getstate__(self) -> dict[str, object]:
        """Programs and optimizers cannot be pickled, but a `FitResult` can."""
        return {"choices": self.choices, "flops": self.flops, "_lower": None}


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    sizes: PyTree = compiled.memory_analysis()
    arrays = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(arrays + sizes.temp_size_in_bytes)


def on_target(tree: PyTree, target: Target, spec: PartitionSpec | None = None) -> PyTree:
    """Outlines that lie where the arrays would: by `spec`, or else as the params do."""
    tree = structs(tree)
    if target.mesh and target.layout and spec is None:
        shardings = target.layout.shardings(tree, target.mesh)
        return jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), tree, shardings)
    where: jax.sharding.Sharding = jax.sharding.make_single_device_sharding(target.device)
    if target.mesh:
        where = NamedSharding(target.mesh, devices.WHOLE if spec is None else spec)
    return jax.tree.map(lambda leaf: leaf.update(sharding=where), tree)


def _choices(decision: Decision) -> dict[str, tuple[str, str]]:
    route, rows = decision.route, decision.traced.rows
    cut, head, target = route.cut, route.head, route.target
    is_whole = (cut.rows or rows) >= rows
    chosen = {
        "tiles": f"none, {rows} rows at once"
        if is_whole
        else f"{cut.rows} of {rows} rows at a time",
        "buckets": ", ".join(f"{b.time} steps by {b.rows} rows" for b in cut.buckets) or "none",
        "layout": route.dense_layout,
        "head": f"{paths.joined(head.path) or 'the last layer'}, {head.rows} rows at a time"
        if head
        else "with the rest",
        "attention": "plain" if route.kernels.has_cudnn is False else "fused",
        "threads": "two" if route.in_two_threads else "one",
        "devices": f"{target.mesh.size if target.mesh else 1} {target.device.platform}",
    }
    reasons = {name: (what, decision.reasons[name]) for name, what in chosen.items()}
    return reasons | {"blocks": _blocks(decision)}


def _blocks(decision: Decision) -> tuple[str, str]:
    """For the `Repeat` with the most blocks."""
    traced, route = decision.traced, decision.route
    if not (loops := footprint.loops_of_blocks(traced)):
        return "none", "the model has no Repeat"
    times, elements = max(loop[:2] for loop in loops)
    elements = elements * min(route.cut.rows or traced.rows, traced.rows) // traced.rows
    training = traced.training and not PLAIN.value
    return repetition.way(times, elements, training=training, kernels=route.kernels)
