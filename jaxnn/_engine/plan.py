"""`Plan`: how the rows of a call go through a model. Compiled code only follows it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxnn._backend import devices, repetition
from jaxnn._backend.cpu.rules import DenseLayout
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import paths, text_tables
from jaxnn._core.plain_mode import PLAIN_MODE, in_plain_mode
from jaxnn._core.types import PyTree
from jaxnn._engine import cost
from jaxnn._engine.heads import Head
from jaxnn._engine.masking import Masking
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._engine.target import Target
from jaxnn._engine.tiles import Tiling


class Background(NamedTuple):
    """What explains a plan, but has no effect on the code that is compiled for it."""

    trace: ModelTrace
    reasons: dict[str, str]  # By the names in `Plan.choices`.
    lower: Callable[[], jax.stages.Lowered] | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a call goes through a model, and what that costs. `print(plan)` shows the choices.

    `jaxnn.plan` makes one, and `fit` leaves one in its result.
    """

    background: Background = dataclasses.field(compare=False)
    target: Target
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    masking: Masking = dataclasses.field(default_factory=Masking)
    kernels: KernelOptions = dataclasses.field(default_factory=KernelOptions)
    dense_layout: DenseLayout = "plain"
    head: Head | None = None
    two_threads: bool = False  # Whether two host threads each take half of a training batch.
    gathers: bool = False  # Whether each layer gathers its sharded params, and the rows stay put.
    output_steps: tuple[int, ...] = ()  # The length of each `Padded` output, before any bucket.
    collects: bool = False  # Whether the model has side outputs, and they are wanted.
    is_plain: bool = dataclasses.field(default_factory=in_plain_mode)

    @property
    def trace(self) -> ModelTrace:
        return self.background.trace

    @property
    def is_sharded_by_compiler(self) -> bool:
        """Whether the compiler shards each tile. Otherwise each device tiles its own rows."""
        return self.tiling.exact or self.target.layout is not None

    def _lowered_by(self, lower: Callable[[], jax.stages.Lowered] | None) -> "Plan":
        return dataclasses.replace(self, background=self.background._replace(lower=lower))

    @functools.cached_property
    def choices(self) -> dict[str, tuple[str, str]]:
        """What was chosen, and why.

        The keys are `"tiles"`, `"buckets"`, `"layout"`, `"head"`, `"attention"`, `"threads"`,
        `"devices"` and `"blocks"`.
        """
        tiling, head, target, rows = self.tiling, self.head, self.target, self.trace.rows
        chosen = {
            "tiles": f"none, {rows} rows at once",
            "buckets": ", ".join(f"{b.time} steps by {b.rows} rows" for b in tiling.buckets),
            "layout": self.dense_layout,
            "head": "with the rest",
            "attention": "plain" if self.kernels.has_cudnn is False else "fused",
            "threads": "two" if self.two_threads else "one",
            "devices": f"{target.mesh.size if target.mesh else 1} {target.device.platform}",
        }
        if (tiling.rows or rows) < rows:
            chosen["tiles"] = f"{tiling.rows} of {rows} rows at a time"
        if head:
            name = paths.join(head.path) or "the last layer"
            chosen["head"] = f"{name}, {head.rows} rows at a time"
        reasons = self.background.reasons
        choices = {name: (what or "none", reasons[name]) for name, what in chosen.items()}
        return choices | {"blocks": self._blocks()}

    def _blocks(self) -> tuple[str, str]:
        """How the `Repeat` with the most blocks runs."""
        if not (repeats := cost.estimate(self.trace).repeats):
            return "none", "the model has no Repeat"
        (times, elements), rows = max(repeats), self.trace.rows
        elements = elements * min(self.tiling.rows or rows, rows) // rows
        training = self.trace.training and not self.is_plain
        return repetition.choose_loop(times, elements, training=training, kernels=self.kernels)

    @functools.cached_property
    def flops(self) -> int:
        """Of the matmuls in one step or pass. Loops are counted, and recomputation is not."""
        return cost.flops(self.trace)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """The training step, with its state donated, or the pass. It is made on first use."""
        if self.background is None or self.background.lower is None:
            raise ValueError("this plan was unpickled, so it has no program. Call jaxnn.plan.")
        with PLAIN_MODE(self.is_plain), devices.use_mesh(self.target.mesh):
            return self.background.lower().compile()

    @property
    def memory(self) -> int:
        """The peak bytes on each device, as the compiler plans them for `compiled`."""
        sizes: PyTree = self.compiled.memory_analysis()
        arrays = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        return int(arrays - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes)

    def __repr__(self) -> str:
        left = max(map(len, self.choices))
        lines = (f"{name:<{left}}  {what}: {why}" for name, (what, why) in self.choices.items())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [[name, *choice] for name, choice in self.choices.items()]
        return text_tables.as_html("Plan", [["choice", "taken", "why"], *rows], left=3)

    def __getstate__(self) -> dict[str, object]:
        """A jaxpr or a device cannot be pickled, but a `FitResult` can."""
        fields = dict.fromkeys(field.name for field in dataclasses.fields(self))
        return fields | {"choices": self.choices, "flops": self.flops}
