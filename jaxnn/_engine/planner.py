"""Makes every execution choice for a call, and records each one with its reason in a `Plan`.

The main choice is whether to split a batch's rows (examples) into tiles: slices that are processed
one after another, to save memory or stay in cache. That is safe only if the model and the loss are
independent across rows. Either they declare this in their `Traits`, or analysis of their jaxpr
proves it. No choice depends on running the user's code on sample data, so every plan gives the
same result as `plain()`, which turns all the optimizations off.

"Side outputs" or "extras" are the losses and logs that layers add. Those in `batch_level_extras`
may combine several rows. Data is "ragged" if its arrays have different numbers of rows. The "head"
is the model's last layer.
"""

import dataclasses
from collections.abc import Iterator
from typing import get_args

import jax

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import costs
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._backend.gpu.attention import has_cudnn
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import padded
from jaxnn._core.arrays import abstract_like, total_size
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Inputs
from jaxnn._data.rows import Rows, reject_batch_size_for_ragged
from jaxnn._engine import buckets, cost, heads
from jaxnn._engine.cost import Cost, MemoryBudget
from jaxnn._engine.dense_stack import dense_widths
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.masking import choose_masking
from jaxnn._engine.model_trace import ModelTrace, find_log_that_is_no_mean, is_row_independent
from jaxnn._engine.plan import NO_CAPS, MemoryCaps, Plan, PlanInfo
from jaxnn._engine.task import Task
from jaxnn._engine.tiles import Bucket, Tiling
from jaxnn._model.structure import all_layers, model_traits, traits_of
from jaxnn.losses import _user_losses as user_losses

BATCH_STATISTICS_ERROR = (
    "micro_batch_size cannot give the full batch's gradient for a layer with batch statistics, "
    "such as BatchNorm, or with any other state that each batch updates. Use LayerNorm or "
    "GroupNorm, freeze the layer, or leave out micro_batch_size."
)
# Reasons that several choices share. `print(plan)` shows them.
_REASON_PLAIN = "plain() turns optimizations off"
_REASON_SHARDED = "the batch is sharded over devices"
_REASON_NO_TRAITS = "a layer or the loss does not declare Traits(rowwise=True)"
_REASON_RANDOM = "the model uses random numbers, which splitting the batch would change"
_REASON_DECLARED = "rows are declared to be independent, and this many fit in cache or memory"
_REASON_CAPPED = "the compiler reported that more rows would not fit in memory"
_REMAT_POLICIES = get_args(gpu_rules.RematPolicy)  # From the most memory to the least.


def allows_padding_rows(trace: ModelTrace, task: Task | None) -> bool:
    """Returns whether a batch may be filled up to a fixed size with padding rows, which are masked.

    That requires the model and the loss to declare that masked rows have no effect.
    """
    if task is not None and (not task.loss_is_rowwise or trace.batch_level_extras):
        return False
    return model_traits(trace.model).ignores_masked_rows


@dataclasses.dataclass(frozen=True)
class Planner:
    """The facts about one call that its plan depends on. `plan()` makes the choices.

    Most `_choose_*` methods return a pair of the choice and the reason to show to the user.

    Attributes:
        trace: The model, traced on `rows`.
        task: The loss and metrics, or None if only the model's outputs are needed.
        rows: All the data to evaluate, or one training batch.
        hardware: The device or mesh to run on.
        max_rows: The user's limit on the rows per tile: `batch_size` at inference, and
            `micro_batch_size` in training.
        piece_rows: At inference, how many rows the host sends to the devices at once.
        lengths_from: The data whose sequence lengths determine the buckets (groups of rows of
            similar length). None disables buckets.
        may_use_threads: Whether a training batch may be split between two host threads.
        caps: Limits that `smaller_plan` has set, to save memory.
    """

    trace: ModelTrace
    task: Task | None
    rows: Rows
    hardware: Hardware
    max_rows: int | None = None
    piece_rows: int | None = None
    lengths_from: Rows | None = None
    may_use_threads: bool = False
    caps: MemoryCaps = NO_CAPS

    def plan(self) -> Plan:
        """Makes all the choices, and returns them as a `Plan`."""
        trace, reasons = self.trace, dict[str, str]()
        two_threads, reasons["threads"] = self._choose_two_threads()
        if trace.training:
            tiling, reasons["tiles"] = self._choose_training_tiles(two_threads)
        else:
            tiling, reasons["tiles"] = self._choose_inference_tiles()
        if self.caps.rows and tiling.rows:
            reasons["tiles"] = _REASON_CAPPED
        length_buckets, reasons["buckets"] = self._choose_buckets(tiling)
        tiling = tiling._replace(buckets=length_buckets)
        head, reasons["head"] = self._choose_head(tiling)
        dense_layout, reasons["layout"] = self._choose_dense_layout(tiling)
        fuses_attention, reasons["attention"] = self._choose_fused_attention()
        gathers_params, reasons["devices"] = self._choose_gather_params()
        sequences = filter(padded.is_padded, padded.leaves(trace.outputs if length_buckets else ()))
        keep = max(
            self._choose_remat_policy(tiling, head), self.caps.keep, key=_REMAT_POLICIES.index
        )
        # The compile cache keeps the plan, which therefore must not refer to the data.
        without_data = dataclasses.replace(self, rows=abstract_like(self.rows), lengths_from=None)
        return Plan(
            PlanInfo(trace, reasons, self.caps, without_data.smaller_plan),
            self.hardware,
            tiling,
            choose_masking(self.task, trace, self.rows),
            KernelOptions(self.hardware.cpu, fuses_attention, keep),
            dense_layout,
            head,
            two_threads,
            gathers_params,
            # Buckets truncate sequences, so record the outputs' full number of time steps.
            output_steps=tuple(sequence.shape[1] for sequence in sequences),
            collects_side_outputs=self.task is not None and bool(trace.extras),
        )

    def smaller_plan(self, plan: Plan, fraction: float) -> Plan | None:
        """Returns the next plan that needs less memory and gives the same result, or None.

        Args:
            plan: The result of `plan()`, which does not fit in memory.
            fraction: How much of that plan's temporary memory there is room for.
        """
        if in_plain_mode():
            return None
        for caps in self._tighter_caps(plan, fraction):
            try:
                smaller = self.with_caps(caps).plan()
            except ValueError:  # Micro-batches of that size are not proven to be safe.
                continue
            # A lower cap on the rows does nothing if no smaller tile is proven to be safe.
            saves_otherwise = caps._replace(rows=self.caps.rows) != self.caps
            if saves_otherwise or self._tile_size(smaller) < self._tile_size(plan):
                return smaller
        return None

    def with_caps(self, caps: MemoryCaps) -> "Planner":
        """Returns a planner for the same call, whose plan stays within `caps`."""
        if caps == NO_CAPS:
            return self
        max_rows = self.max_rows
        if self.trace.training and caps.rows:  # The tiles are checked like any micro-batches.
            max_rows = min(caps.rows, max_rows or caps.rows)
        return dataclasses.replace(
            self, caps=caps, max_rows=max_rows, lengths_from=None, may_use_threads=False
        )

    def _tile_size(self, plan: Plan) -> int:
        return min(plan.tiling.rows or self.rows.size, self.rows.size)

    def _tighter_caps(self, plan: Plan, fraction: float) -> Iterator[MemoryCaps]:
        """Yields the ways to save memory, starting with the one that costs the least time."""

        def shrink(size: int) -> int:
            # Each attempt is a compilation, so the size is at least halved.
            max_size = max(1, int(size * min(fraction, 0.5)))
            return gpu_rules.largest_divisor_near(self.rows.size, max_size)

        caps, trace, tile_size = self.caps, self.trace, self._tile_size(plan)
        fewer_rows = [caps._replace(rows=shrink(tile_size))] if tile_size > 1 else []
        if not trace.training or self._reason_not_to_split() is None:
            yield from fewer_rows
        if not trace.training:
            return
        if self._row_cost.repeats and plan.kernels.keep != _REMAT_POLICIES[-1]:
            yield caps._replace(keep=_REMAT_POLICIES[_REMAT_POLICIES.index(plan.kernels.keep) + 1])
        if plan.head and plan.head.rows > 1:
            yield caps._replace(head_rows=shrink(plan.head.rows))
        # These depend on the size of the tiles, even where `micro_batch_size` is allowed.
        has_state = bool(jax.tree.leaves(trace.variables.state))
        if not (self._row_cost.uses_randomness or trace.batch_level_extras or has_state):
            yield from fewer_rows

    @property
    def _row_cost(self) -> Cost:
        return cost.estimate(self.trace)

    @property
    def _budget(self) -> MemoryBudget:
        return MemoryBudget.from_trace(self.trace, self.hardware)

    def _choose_inference_tiles(self) -> tuple[Tiling, str]:
        rows, hardware, row_cost = self.rows, self.hardware, self._row_cost
        is_declared = allows_padding_rows(self.trace, self.task)
        # `Tiling()` means no tiles. With `exact=False`, padding rows fill up the last tile.
        if rows.is_ragged:
            reject_batch_size_for_ragged(self.max_rows)
            return Tiling(), "the arrays have different numbers of rows"
        if self.max_rows and (row_cost.uses_randomness or not is_declared):
            return Tiling(self.max_rows), "batch_size sets the size"
        if in_plain_mode() or row_cost.uses_randomness:
            return Tiling(), _REASON_PLAIN if in_plain_mode() else _REASON_RANDOM
        if self.task is not None and self.trace.batch_level_extras:
            return Tiling(), self._side_output_reason()
        on_cpu, num_shards = bool(hardware.cpu), devices.num_shards(hardware.mesh)
        # Each device tiles its own shard of the rows that the host sends. If the params are sharded
        # (`hardware.param_sharding`), each tile spans all the devices instead.
        shard_size = (self.piece_rows or rows.size) // (
            1 if hardware.param_sharding else num_shards
        )
        max_rows = _max_rows_in_cache(row_cost) if on_cpu else self._budget.max_inference_rows()
        max_rows = self.max_rows or max_rows * (num_shards if hardware.param_sharding else 1)
        if self.caps.rows:
            max_rows = min(max_rows, self.caps.rows)
        elif on_cpu and not self.max_rows:
            widths = dense_widths(self.trace.model, rows.x)
            if widths and is_declared and cpu_rules.is_faster_untiled(widths, shard_size):
                return Tiling(shard_size, exact=False), "tiling is slower for inputs this wide"
        tiling = Tiling(tuning.even_tile_size(shard_size, max_rows, cpu=on_cpu), exact=False)
        if is_declared:
            return tiling, _REASON_DECLARED
        if min(max_rows, shard_size) >= rows.size:
            return Tiling(), "all the rows fit in one tile"
        # With no device, the call is being traced, so the caller may differentiate it.
        derivatives = hardware.device is None
        culprit = self._find_row_mixing(tiling.rows or 0, derivatives=derivatives)
        if culprit and tiling.rows == 1:  # The proof often fails for a single row.
            tiling, culprit = (
                tiling._replace(rows=2),
                self._find_row_mixing(2, derivatives=derivatives),
            )
        if culprit:
            reason = f"the {culprit} is neither declared nor proven to be independent across rows"
            return Tiling(), reason
        return tiling, "rows are proven to be independent, and this many fit in cache or memory"

    def _side_output_reason(self) -> str:
        """Names a loss or log, added by a layer, that prevents splitting the batch."""
        return f"the side output {self.trace.batch_level_extras[0]!r} depends on the full batch"

    def _find_row_mixing(self, tile_size: int, *, derivatives: bool) -> str | None:
        """Returns which of "model" and "loss" might give other results in tiles, or None.

        With `derivatives`, custom derivative rules must keep the rows independent too.
        """
        if not is_row_independent(self.trace, tile_size, derivatives):
            return "model"
        if self.task and not _is_loss_row_independent(
            self.task, tile_size, derivatives, scores=self.trace.outputs, y=self.rows.y
        ):
            return "loss"
        return None

    def _reason_not_to_split(self) -> str | None:
        """Returns why a training batch cannot be split automatically, or None if it can.

        Automatic splitting requires declared traits. A proof is not enough.
        """
        assert self.task is not None
        if in_plain_mode() or self.hardware.shards_rows:
            return _REASON_PLAIN if in_plain_mode() else _REASON_SHARDED
        if not (model_traits(self.trace.model).rowwise and self.task.loss_is_rowwise):
            return _REASON_NO_TRAITS
        if jax.tree.leaves(self.trace.variables.state):
            return "the model has running statistics"
        if self.trace.batch_level_extras:
            return self._side_output_reason()
        return _REASON_RANDOM if self._row_cost.uses_randomness else None

    def _choose_training_tiles(self, two_threads: bool) -> tuple[Tiling, str]:
        row_cost, reason = self._row_cost, self._reason_not_to_split()
        rows_per_thread = (self.rows.size + 1) // 2 if two_threads else self.rows.size
        tile_size, micro_batches = rows_per_thread, Tiling()
        if self.max_rows and self.max_rows < self.rows.size:
            micro_batches = self._choose_micro_batches(self.max_rows)
            # `plain()` ignores micro_batch_size, unless that would change the results.
            if row_cost.uses_randomness or self.trace.batch_level_extras or not in_plain_mode():
                tile_size = min(tile_size, micro_batches.rows or tile_size)
        if reason or (row_cost.recurrent_steps and self.hardware.cpu):
            if tile_size < rows_per_thread:
                return micro_batches._replace(rows=tile_size), "micro_batch_size sets the size"
            return Tiling(), reason or "a recurrent layer is hardly faster on fewer rows"
        if self.hardware.cpu:
            tile_size = self._cpu_training_tile_size(row_cost, tile_size)
        else:
            tile_size = self._accelerator_training_tile_size(tile_size)
        if tile_size >= rows_per_thread:
            return Tiling(), "splitting the batch would gain nothing"
        return Tiling(tile_size), _REASON_DECLARED

    def _cpu_training_tile_size(self, row_cost: Cost, max_rows: int) -> int:
        return tuning.training_tile_size(
            max_rows,
            row_cost.max_elements,
            row_cost.total_elements,
            total_size(self.trace.variables.params),
            positions=row_cost.positions,
        )

    def _accelerator_training_tile_size(self, max_rows: int) -> int:
        """Returns a size that fits in memory. Tiling nothing, or only the head, is preferred."""
        head = self._choose_head(Tiling())[0]
        head_rows = head.rows if head else None
        # "all" is the remat policy that saves every value for the backward pass.
        if max_rows == self.rows.size <= self._budget.max_training_rows("all", head_rows):
            return max_rows
        rows_that_fit = self._budget.max_training_rows()
        if rows_that_fit >= max_rows:
            return max_rows
        return gpu_rules.largest_divisor_near(max_rows, max(1, rows_that_fit))

    def _choose_remat_policy(
        self, tiling: Tiling, head: heads.Head | None
    ) -> gpu_rules.RematPolicy:
        """Chooses what the blocks of a `Repeat` save for the backward pass on an accelerator.

        The options are "all" values, matmul results ("products"), or only each block's "inputs".
        """
        if in_plain_mode() or self.hardware.cpu or not self.trace.training:
            return "all"
        rows, head_rows = tiling.rows or self.rows.size, head.rows if head else None
        for policy in _REMAT_POLICIES[:-1]:
            if self._budget.max_training_rows(policy, head_rows) >= rows:
                return policy
        return "inputs"

    def _choose_micro_batches(self, size: int) -> Tiling:
        """Returns tiles of `size` rows, or raises if they might change the gradient or a log.

        Each size that will run needs its own proof, and the proof often fails for a single row. The
        last tile may then overlap the one before it, and a `size` of 1 may become 2.
        """
        if self.rows.is_ragged:
            reject_batch_size_for_ragged(size)
        for name in self.trace.batch_level_extras:
            if name in self.trace.extras.losses:
                raise ValueError(
                    f"the added loss {name!r} is made of the whole batch, so micro_batch_size "
                    "would change its gradient. Add one value for each row, or use a smaller "
                    "batch_size with optax.MultiSteps."
                )
        for node in all_layers(self.trace.model):
            traits = traits_of(node.layer)
            # `rowwise=None` declares that unmasked rows interact, as in batch norm.
            if traits and traits.rowwise is None and not node.frozen:
                raise ValueError(BATCH_STATISTICS_ERROR)
        sizes = [1, 2] if size == 1 else [size]
        candidates = [Tiling(rows, exact) for rows in sizes for exact in (True, False)]
        if self.trace.batch_level_extras:  # The overlapping rows would count twice in a log.
            candidates = [tiling for tiling in candidates if tiling.exact]
        problems = []
        for tiling in candidates:
            if not (problem := self._find_micro_batch_problem(tiling)):
                return tiling
            problems.append(problem)
        raise ValueError(problems[0])

    def _find_micro_batch_problem(self, tiling: Tiling) -> str | None:
        """Returns why these tiles might not give the full batch's results, or None if they do."""
        size = tiling.rows or self.rows.size
        last_size = (self.rows.size % size or size) if tiling.exact else size
        for tile_size in sorted({size, last_size}, reverse=True):
            if culprit := self._find_row_mixing(tile_size, derivatives=True):
                return (
                    f"the {culprit} is neither declared nor proven to be independent across rows, "
                    "so micro_batch_size might change the gradient. If it is independent, declare "
                    "that with Traits(). If its rows interact, save memory with a smaller "
                    "batch_size or with Remat."
                )
            if name := find_log_that_is_no_mean(self.trace, tile_size):
                return (
                    f"the log {name!r} is not proven to be a mean over the rows, so "
                    "micro_batch_size might change it. Log a mean over the rows, such as "
                    "h.max(axis=1).mean(), or leave out micro_batch_size."
                )
        return None

    def _choose_two_threads(self) -> tuple[bool, str]:
        if not (self.may_use_threads and self.hardware.cpu) or self.hardware.mesh:
            return False, "two threads are used only to train a single small model on a CPU"
        if reason := self._reason_not_to_split():
            return False, reason
        row_cost = self._row_cost
        is_image_or_sequence = row_cost.recurrent_steps or row_cost.positions > 1
        sizes = self.rows.size, row_cost.operations, row_cost.recurrent_steps
        if is_image_or_sequence and costs.is_worth_threads(*sizes):
            return True, "XLA makes poor use of several cores for images and sequences"
        return False, "XLA already makes good use of the cores for this model"

    def _choose_buckets(self, tiling: Tiling) -> tuple[tuple[Bucket, ...], str]:
        training = self.trace.training
        if not padded.has_padding(self.rows.x):
            return (), "the inputs have no padding"
        if in_plain_mode():
            return (), _REASON_PLAIN
        if self.rows.term_weights is not None:
            return (), "the terms of the loss have separate weights"
        if self.lengths_from is None or not self.hardware.cpu or self.hardware.param_sharding:
            return (), "buckets need a single run on a CPU, and all lengths known in advance"
        if training and (reason := self._reason_not_to_split()):
            return (), reason
        if not training and (tiling.exact or not allows_padding_rows(self.trace, self.task)):
            return (), _REASON_RANDOM if self._row_cost.uses_randomness else _REASON_NO_TRAITS
        max_rows = min(self.max_rows or self.rows.size, self.rows.size)
        num_params = total_size(self.trace.variables.params)

        def tile_size_fn(row_cost: Cost, length: int) -> int:
            if not training:
                return min(max_rows, _max_rows_in_cache(row_cost))
            rows = costs.bucket_rows(
                max_rows,
                length,
                row_cost.total_elements,
                num_params,
                is_recurrent=row_cost.recurrent_steps > 0,
            )
            return min(rows, self._cpu_training_tile_size(row_cost, max_rows))

        if chosen := buckets.choose_buckets(self.trace, self.lengths_from, tile_size_fn):
            return chosen, "skipping the padding saves more time than compiling the buckets takes"
        return (), "compiling buckets is not expected to pay off"

    def _choose_head(self, tiling: Tiling) -> tuple[heads.Head | None, str]:
        """Chooses whether to tile the head (the last layer) separately from the other layers."""
        if not self.trace.training or self.task is None or tiling != Tiling():
            return None, "this applies only in training, when the batch itself is not tiled"
        if in_plain_mode() or self.hardware.shards_rows:
            return None, _REASON_PLAIN if in_plain_mode() else _REASON_SHARDED
        if not self.task.loss_is_rowwise:
            return None, "the loss does not declare Traits(rowwise=True)"
        if head := heads.find_head(self.trace, bool(self.hardware.cpu)):
            head = head._replace(rows=min(head.rows, self.caps.head_rows or head.rows))
            return head, "its outputs for the full batch would take too much memory"
        return None, "the model does not end in a row-independent layer with large outputs"

    def _choose_dense_layout(self, tiling: Tiling) -> tuple[cpu_rules.DenseLayout, str]:
        if in_plain_mode():
            return "plain", _REASON_PLAIN
        widths = dense_widths(self.trace.model, self.rows.x) if self.hardware.cpu else None
        if not widths:
            return "plain", "other layouts apply only to a stack of dense layers on a CPU"
        rule = cpu_rules.training_layout if self.trace.training else cpu_rules.inference_layout
        rows = min(tiling.rows or self.rows.size, self.rows.size)
        return rule(widths, rows), f"it is the fastest for these layer widths and {rows} rows"

    def _choose_gather_params(self) -> tuple[bool, str]:
        """Chooses whether each layer all-gathers its sharded params before it runs."""
        param_sharding = self.hardware.param_sharding
        if param_sharding is None:
            return False, _REASON_SHARDED if self.hardware.mesh else "no mesh was given"
        mesh = param_sharding.mesh
        num_shards = mesh.devices.shape[0]
        if in_plain_mode() or not 1 < num_shards == mesh.size or self.rows.size % num_shards:
            return False, "the params are sharded"
        return True, "the params are sharded, and each layer gathers its own before it runs"

    def _choose_fused_attention(self) -> tuple[bool | None, str]:
        """Chooses whether attention may use cuDNN. None means that the device is not yet known."""
        device = self.hardware.device
        if in_plain_mode():
            return False, _REASON_PLAIN
        if self.hardware.cpu or (device and not has_cudnn(device)):
            return False, "fused attention (cuDNN) needs an NVIDIA Ampere GPU or newer"
        reason = (
            "cuDNN is used for 16-bit attention with a head size of at most 128, and with no "
            "dropout, bias or adjust_scores"
        )
        return (True if device else None), reason


def _max_rows_in_cache(row_cost: Cost) -> int:
    """Returns how many rows a CPU can run at inference with their activations in its cache."""
    return cpu_rules.inference_tile_size(
        row_cost.max_elements, positions=row_cost.positions, convolves=row_cost.is_convolution
    )


@memoize_by_shape
def _is_loss_row_independent(
    task: Task, tile_size: int, derivatives: bool, *, scores: Inputs, y: Inputs
) -> bool:
    return user_losses.is_row_independent(task.loss, scores, y, tile_size, derivatives=derivatives)
