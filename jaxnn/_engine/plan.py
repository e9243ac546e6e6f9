"""Defines `Plan`, the record of the execution choices for one call, such as `fit` or `predict`.

`planner.py` makes the choices, and compiled code only follows them. A row is one example of a
batch, and a tile is a slice of a batch's rows that is processed at once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxnn._backend import devices, repetition
from jaxnn._backend.compiling import MemoryUse
from jaxnn._backend.cpu.rules import DenseLayout
from jaxnn._backend.gpu.rules import RematPolicy
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import paths, text_tables
from jaxnn._core.plain_mode import PLAIN_MODE, in_plain_mode
from jaxnn._engine import cost
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.heads import Head
from jaxnn._engine.masking import Masking
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._engine.tiles import Tiling


class MemoryCaps(NamedTuple):
    """Limits on a plan's choices, which are set when a larger plan has not fitted in memory."""

    rows: int | None = None  # The most rows per tile.
    keep: RematPolicy = "all"  # The most that the blocks of a `Repeat` save for the backward pass.
    head_rows: int | None = None  # The most rows per tile of the last layer.


NO_CAPS = MemoryCaps()


class PlanInfo(NamedTuple):
    """Information that explains a plan, but does not affect the code that is compiled for it."""

    trace: ModelTrace
    reasons: dict[str, str]  # Why each choice was made, under the keys of `Plan.choices`.
    caps: MemoryCaps  # The limits that the plan was made under.
    # `Planner.smaller_plan`, which returns the plan to try if this one does not fit in memory.
    smaller_plan: Callable[[Plan, float], Plan | None]
    lower: Callable[[], jax.stages.Lowered] | None = None  # Lowers the planned computation.


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """A description of how jaxnn runs a model on some data, and of what that costs.

    You need a plan only to look into speed or memory. The function `plan` returns one without
    running the model, and `FitResult.plan` is the plan that `fit` used. `print(plan)` shows each
    choice with its reason, such as how many rows (examples) are computed at a time.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> plan = jaxnn.plan(model, model.init(key), x)
    >>> plan.flops  # 4 rows, times 4 weights, times one multiplication and one addition.
    32
    >>> plan.choices["tiles"][0]
    'none, 4 rows at once'
    """

    info: PlanInfo = dataclasses.field(compare=False)
    hardware: Hardware  # The device or mesh.
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    # How rows with a sample weight of 0 are kept from affecting the results.
    masking: Masking = dataclasses.field(default_factory=Masking)
    kernels: KernelOptions = dataclasses.field(default_factory=KernelOptions)
    dense_layout: DenseLayout = "plain"  # How a stack of dense layers is computed on CPU.
    head: Head | None = None  # The last layer, if it is tiled separately from the other layers.
    two_threads: bool = False  # Whether two host threads each take half of a training batch.
    gathers: bool = False  # Whether each layer all-gathers its sharded params before it runs.
    # The number of time steps in each padded output, before tiles are cut to skip the padding.
    output_steps: tuple[int, ...] = ()
    collects_side_outputs: bool = False  # Side outputs are the losses and logs that layers add.
    # Whether the plan was made under `jaxnn.plain()`, which turns all optimizations off.
    is_plain: bool = dataclasses.field(default_factory=in_plain_mode)

    @property
    def trace(self) -> ModelTrace:
        """The model's jaxpr and output shapes, on which the choices are based."""
        return self.info.trace

    @property
    def is_sharded_by_compiler(self) -> bool:
        """Whether each tile spans all devices. If not, each device tiles its own shard of rows."""
        # An `exact` tiling is one that adds no padding rows.
        return self.tiling.exact or self.hardware.param_sharding is not None

    def _with_lowering(self, lower: Callable[[], jax.stages.Lowered] | None) -> Plan:
        """Returns a copy of the plan whose `compiled` property calls `lower`."""
        return dataclasses.replace(self, info=self.info._replace(lower=lower))

    @functools.cached_property
    def choices(self) -> dict[str, tuple[str, str]]:
        """Maps the name of each choice to `(what was chosen, why)`.

        - `"tiles"`: how many rows are processed at a time.
        - `"buckets"`: how padded sequences are grouped by length, to skip their padding.
        - `"layout"`: how a stack of dense layers is computed on CPU.
        - `"head"`: whether the last layer and the loss process fewer rows at a time than the rest.
        - `"attention"`: whether attention may use cuDNN's fused kernel.
        - `"threads"`: how many host threads share a training batch.
        - `"devices"`: which devices are used, and what is sharded over them.
        - `"blocks"`: whether the blocks of a `Repeat` layer are unrolled or run in a loop.
        """
        tiling, head, hardware, rows = self.tiling, self.head, self.hardware, self.trace.num_rows
        buckets = (f"{b.length} time steps in tiles of {b.rows} rows" for b in tiling.buckets)
        chosen = {
            "tiles": f"none, {rows} rows at once",
            "buckets": ", ".join(buckets),
            "layout": self.dense_layout,
            "head": "not tiled separately",
            "attention": "plain" if self.kernels.has_cudnn is False else "fused",
            "threads": "two" if self.two_threads else "one",
            "devices": f"{hardware.mesh.size if hardware.mesh else 1} {hardware.device.platform}",
        }
        if (tiling.rows or rows) < rows:
            chosen["tiles"] = f"{tiling.rows} of {rows} rows at a time"
        if head:
            name = paths.join(head.path) or "the last layer"
            chosen["head"] = f"{name}, {head.rows} rows at a time"
        reasons = self.info.reasons
        choices = {name: (what or "none", reasons[name]) for name, what in chosen.items()}
        return choices | {"blocks": self._describe_blocks()}

    def _describe_blocks(self) -> tuple[str, str]:
        """Returns how the `Repeat` layer with the most blocks is run, and why."""
        # For each `Repeat`: its number of blocks, and the size of a block's input for the batch.
        repeats = cost.estimate(self.trace).repeats
        if not repeats:
            return "none", "the model has no Repeat layer"
        num_blocks, batch_elements = max(repeats)
        rows = self.trace.num_rows
        tile_elements = batch_elements * min(self.tiling.rows or rows, rows) // rows
        training = self.trace.training and not self.is_plain
        return repetition.choose_loop(
            num_blocks, tile_elements, training=training, kernels=self.kernels
        )

    @functools.cached_property
    def flops(self) -> int:
        """The floating-point operations in the matmuls of one training step or inference pass.

        Every iteration of a loop is counted. Values that are recomputed to save memory are not.
        """
        return cost.count_flops(self.trace)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """The training step (with its state donated) or the inference pass, compiled by JAX.

        It is compiled on first access, unless `jaxnn.plan` has done so to check its memory.
        """
        if self.info is None or self.info.lower is None:
            raise ValueError(
                "this plan was unpickled, so it cannot be compiled. Call jaxnn.plan for a new one."
            )
        with PLAIN_MODE(self.is_plain), devices.unset_user_mesh(self.hardware.mesh):
            return self.info.lower().compile()

    @property
    def memory(self) -> int:
        """The peak memory per device in bytes, as the compiler reports it for `compiled`."""
        return MemoryUse.from_compiled(self.compiled).total

    def __repr__(self) -> str:
        width = max(map(len, self.choices))
        lines = (f"{name:<{width}}  {what}: {why}" for name, (what, why) in self.choices.items())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [[name, *choice] for name, choice in self.choices.items()]
        return text_tables.as_html("Plan", [["choice", "value", "reason"], *rows], left=3)

    def __getstate__(self) -> dict[str, object]:
        """Keeps only `choices` and `flops`, so that a `FitResult` can be pickled.

        The fields hold jaxprs and devices, which cannot be pickled, so they become None.
        """
        fields = dict.fromkeys(field.name for field in dataclasses.fields(self))
        return fields | {"choices": self.choices, "flops": self.flops}
