"""Chooses the `Plan` of a call. Every choice is made here, and comes with its reason.

A choice depends on shapes, traits, the proof and the target device. It never depends on a value
that the user's code gave for some sample, so every plan gives the result of `plain()`.
"""

import dataclasses

import jax

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import costs
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._backend.gpu.attention import has_cudnn
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import padded
from jaxnn._core.arrays import total_size
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Inputs
from jaxnn._data.rows import Rows, reject_batch_size_for_ragged
from jaxnn._engine import buckets, cost, heads
from jaxnn._engine.cost import Cost, MemoryBudget
from jaxnn._engine.dense_stack import dense_widths
from jaxnn._engine.masking import Masking
from jaxnn._engine.model_trace import ModelTrace, keeps_rows_apart
from jaxnn._engine.plan import Background, Plan
from jaxnn._engine.target import Target
from jaxnn._engine.task import Task
from jaxnn._engine.tiles import Bucket, Tiling
from jaxnn._model.structure import all_layers, model_traits, traits_of
from jaxnn.losses import _user_losses as user_losses

BATCH_STATISTICS = (
    "micro_batch_size cannot give the whole batch's gradient for a layer with batch statistics, "
    "such as BatchNorm. Use LayerNorm or GroupNorm, or freeze the layer."
)
_PLAIN = "plain() asks for the plain formulas"
_SHARDED = "the batch is sharded over devices"
_NO_TRAITS = "some layer or the loss has not declared rowwise traits"
_SAMPLES = "the model draws random numbers, and other tiles would draw others"
_DECLARED = "traits declare that rows stay apart, and a tile fits the cache or memory"


def takes_padding_rows(trace: ModelTrace, task: Task | None) -> bool:
    """Whether all the code has declared that a row outside the mask changes nothing."""
    if task is not None and (not task.loss_is_rowwise or trace.extras_of_the_batch):
        return False
    return model_traits(trace.model).ignores_masked_rows


@dataclasses.dataclass(frozen=True)
class Planner:
    trace: ModelTrace
    task: Task | None  # None: only the outputs are wanted.
    rows: Rows  # All that are scored, or one training batch.
    target: Target
    most_rows: int | None = None  # The user's `batch_size`, or in training `micro_batch_size`.
    piece_rows: int | None = None  # In scoring, how many rows the host sends at once.
    lengths_from: Rows | None = None  # The rows whose lengths choose the buckets, if any may.
    may_use_threads: bool = False

    def plan(self) -> Plan:
        trace, why = self.trace, dict[str, str]()
        two_threads, why["threads"] = self._threads()
        tiling, why["tiles"] = (
            self._training_tiles(two_threads) if trace.training else self._scoring_tiles()
        )
        by_length, why["buckets"] = self._buckets(tiling)
        tiling = tiling._replace(buckets=by_length)
        head, why["head"] = self._head(tiling)
        layout, why["layout"] = self._dense_layout(tiling)
        fuses_attention, why["attention"] = self._fuses_attention()
        gathers, why["devices"] = self._gathers()
        sequences = filter(padded.is_padded, padded.leaves(trace.outputs if by_length else ()))
        return Plan(
            Background(trace, why),
            self.target,
            tiling,
            Masking.of(self.task, trace, self.rows),
            KernelOptions(self.target.cpu, fuses_attention, self._kept_by_blocks(tiling, head)),
            layout,
            head,
            two_threads,
            gathers,
            output_steps=tuple(sequence.shape[1] for sequence in sequences),
            collects=self.task is not None and bool(trace.extras),
        )

    @property
    def _cost(self) -> Cost:
        return cost.estimate(self.trace)

    @property
    def _budget(self) -> MemoryBudget:
        return MemoryBudget.of(self.trace, self.target)

    def _scoring_tiles(self) -> tuple[Tiling, str]:
        rows, target, row = self.rows, self.target, self._cost
        is_declared = takes_padding_rows(self.trace, self.task)
        if rows.is_ragged:
            reject_batch_size_for_ragged(self.most_rows)
            return Tiling(), "the arrays differ in their numbers of rows"
        if self.most_rows and (row.samples or not is_declared):
            return Tiling(self.most_rows), "batch_size asks for them"
        if in_plain_mode() or row.samples:
            return Tiling(), _PLAIN if in_plain_mode() else _SAMPLES
        if self.task is not None and self.trace.extras_of_the_batch:
            return Tiling(), self._rows_meet_in_extras()
        cpu, shards = bool(target.cpu), devices.num_shards(target.mesh)
        # Each device tiles its own shard of what the host sends, unless the params are sharded.
        shard = (self.piece_rows or rows.size) // (1 if target.layout else shards)
        most = _cached_rows(row) if cpu else self._budget.scored_rows()
        most = self.most_rows or most * (shards if target.layout else 1)
        widths = cpu and not self.most_rows and dense_widths(self.trace.model, rows.x)
        if widths and cpu_rules.is_faster_untiled(widths, shard):
            return Tiling(shard, exact=False), "a tile of such wide inputs costs more than it gains"
        tiling = Tiling(tuning.even_tile_size(shard, most, cpu=cpu), exact=False)
        if is_declared:
            return tiling, _DECLARED
        if min(most, shard) >= rows.size:
            return Tiling(), "they fit one tile"
        if culprit := self._may_mix_rows(tiling.rows or 0, derivatives=target.device is None):
            return Tiling(), f"the {culprit} is neither declared nor proven to keep rows apart"
        return tiling, "rows are proven to stay apart, and a tile fits the cache or memory"

    def _rows_meet_in_extras(self) -> str:
        return f"the rows meet in the side output {self.trace.extras_of_the_batch[0]!r}"

    def _may_mix_rows(self, tile: int, *, derivatives: bool) -> str | None:
        """Which of the model and the loss may give other results for tiles of this size."""
        if not keeps_rows_apart(self.trace, tile, derivatives):
            return "model"
        arrays = {"scores": self.trace.outputs, "y": self.rows.y}
        if self.task and not _loss_keeps_rows_apart(self.task, tile, derivatives, **arrays):
            return "loss"
        return None

    def _why_not_split(self) -> str | None:
        """Why a training batch cannot be split unasked. That takes declared traits."""
        assert self.task is not None
        if in_plain_mode() or self.target.shards_rows:
            return _PLAIN if in_plain_mode() else _SHARDED
        if not (model_traits(self.trace.model).rowwise and self.task.loss_is_rowwise):
            return _NO_TRAITS
        if jax.tree.leaves(self.trace.variables.state):
            return "the model has running statistics"
        if self.trace.extras_of_the_batch:
            return self._rows_meet_in_extras()
        return _SAMPLES if self._cost.samples else None

    def _training_tiles(self, two_threads: bool) -> tuple[Tiling, str]:
        row, why = self._cost, self._why_not_split()
        size = batch = -(-self.rows.size // 2) if two_threads else self.rows.size
        if self.most_rows and self.most_rows < self.rows.size:
            self._refuse_unsafe_micro_batches(self.most_rows)
            if row.samples or self.trace.extras_of_the_batch or not in_plain_mode():
                size = min(size, self.most_rows)
        if why or (row.recurs and self.target.cpu):
            if size < batch:
                return Tiling(size), "micro_batch_size asks for them"
            return Tiling(), why or "a recurrent loop takes nearly as long for few rows as for many"
        size = self._gradient_rows(row, size) if self.target.cpu else self._rows_in_memory(size)
        if size >= batch:
            return Tiling(), "smaller tiles would gain nothing"
        return Tiling(size), _DECLARED

    def _gradient_rows(self, row: Cost, most: int) -> int:
        sizes = row.widest, row.total, total_size(self.trace.variables.params)
        return tuning.gradient_rows(most, *sizes, positions=row.positions, convolves=row.convolves)

    def _rows_in_memory(self, most: int) -> int:
        """An accelerator takes a batch whole if it fits, at least with its head in tiles."""
        head = self._head(Tiling())[0]
        if most == self.rows.size <= self._budget.trained_rows("all", head.rows if head else None):
            return most
        fitting = self._budget.trained_rows()
        return most if fitting >= most else gpu_rules.even_divisor(most, max(1, fitting))

    def _kept_by_blocks(self, tiling: Tiling, head: heads.Head | None) -> gpu_rules.RematPolicy:
        """What an accelerator's `Repeat` keeps. Keeping all would keep sharded params whole."""
        if in_plain_mode() or self.target.cpu or not self.trace.training:
            return "all"
        rows, head_rows = tiling.rows or self.rows.size, head.rows if head else None
        if not self.target.layout and self._budget.trained_rows("all", head_rows) >= rows:
            return "all"
        return "products" if self._budget.trained_rows("products", head_rows) >= rows else "inputs"

    def _refuse_unsafe_micro_batches(self, size: int) -> None:
        if self.rows.is_ragged:
            reject_batch_size_for_ragged(size)
        for name in self.trace.extras_of_the_batch:
            if name in self.trace.extras.losses:
                raise ValueError(
                    f"the added loss {name!r} is made of the whole batch, so micro_batch_size "
                    "would change its gradient. Add one value for each row, or use a smaller "
                    "batch_size with optax.MultiSteps."
                )
        for place in all_layers(self.trace.model):
            traits = traits_of(place.layer)
            if traits and traits.rowwise is None and not place.frozen:
                raise ValueError(BATCH_STATISTICS)
        for tile in {size, self.rows.size % size or size}:
            if culprit := self._may_mix_rows(tile, derivatives=True):
                raise ValueError(
                    f"the {culprit} is neither declared nor proven to compute each row alone, so "
                    "micro_batch_size might change the gradient. If it does, give it Traits(). If "
                    "its rows interact, save memory with a smaller batch_size or with Remat."
                )

    def _threads(self) -> tuple[bool, str]:
        if not (self.may_use_threads and self.target.cpu) or self.target.mesh:
            return False, "two are only for training one small model on a CPU"
        if why := self._why_not_split():
            return False, why
        row = self._cost
        if (row.recurs or row.positions > 1) and costs.is_worth_threads(self.rows.size, row.work):
            return True, "XLA shares the work on images and sequences badly between cores"
        return False, "XLA shares this work between cores well enough"

    def _buckets(self, tiling: Tiling) -> tuple[tuple[Bucket, ...], str]:
        training = self.trace.training
        if not padded.has_padding(self.rows.x):
            return (), "the inputs have no padding"
        if in_plain_mode():
            return (), _PLAIN
        if self.rows.term_weights is not None:
            return (), "the terms have weights of their own"
        if self.lengths_from is None or not self.target.cpu or self.target.layout:
            return (), "they are only for one run on a CPU, with all the lengths in sight"
        if training and (why := self._why_not_split()):
            return (), why
        if not training and (tiling.exact or not takes_padding_rows(self.trace, self.task)):
            return (), _SAMPLES if self._cost.samples else _NO_TRAITS
        most = min(self.most_rows or self.rows.size, self.rows.size)
        params = total_size(self.trace.variables.params)

        def tile_rows(row: Cost, time: int) -> int:
            if not training:
                return min(most, _cached_rows(row))
            rows = costs.bucket_rows(most, time, row.total, params, recurs=row.recurs)
            return min(rows, self._gradient_rows(row, most))

        if chosen := buckets.worth_compiling(self.trace, self.lengths_from, tile_rows):
            return chosen, "leaving out the padding saves more time than compiling them takes"
        return (), "compiling them would take longer than the padding does, as far as is known"

    def _head(self, tiling: Tiling) -> tuple[heads.Head | None, str]:
        if not self.trace.training or self.task is None or tiling != Tiling():
            return None, "only a training batch that is taken whole has its head apart"
        if in_plain_mode() or self.target.shards_rows:
            return None, _PLAIN if in_plain_mode() else _SHARDED
        if not self.task.loss_is_rowwise:
            return None, "the loss has not declared rowwise traits"
        if head := heads.find(self.trace, bool(self.target.cpu)):
            return head, "its outputs are too large to hold whole"
        return None, "the model does not end in a rowwise layer with large outputs"

    def _dense_layout(self, tiling: Tiling) -> tuple[cpu_rules.DenseLayout, str]:
        if in_plain_mode():
            return "plain", _PLAIN
        if not (self.target.cpu and (widths := dense_widths(self.trace.model, self.rows.x))):
            return "plain", "others are only for a stack of dense layers on a CPU"
        rule = cpu_rules.training_layout if self.trace.training else cpu_rules.scoring_layout
        rows = min(tiling.rows or self.rows.size, self.rows.size)
        return rule(widths, rows), f"it is the quickest for these widths and {rows} rows"

    def _gathers(self) -> tuple[bool, str]:
        if (layout := self.target.layout) is None:
            return False, "the mesh shards the rows" if self.target.mesh else "no mesh is given"
        shards = layout.mesh.devices.shape[0]
        if in_plain_mode() or layout.mesh.size > shards or self.rows.size % shards:
            return False, "the params are sharded"
        return True, "the params are sharded, and each layer gathers its own"

    def _fuses_attention(self) -> tuple[bool | None, str]:
        device = self.target.device
        if in_plain_mode():
            return False, _PLAIN
        if self.target.cpu or (device and not has_cudnn(device)):
            return False, "cuDNN's needs an NVIDIA GPU from Ampere on"
        why = "cuDNN takes 16 bits and heads of up to 128, with no dropout, bias or adjust_scores"
        return True if device else None, why


def _cached_rows(row: Cost) -> int:
    """How many rows a CPU scores at once, so that their activations stay in its cache."""
    return cpu_rules.tile_rows(row.widest, positions=row.positions, convolves=row.convolves)


@memoize_by_shape
def _loss_keeps_rows_apart(
    task: Task, tile: int, derivatives: bool, *, scores: Inputs, y: Inputs
) -> bool:
    return user_losses.keeps_rows_apart(task.loss, scores, y, tile, derivatives=derivatives)
