"""Every choice of route is made here, with its reason.

A choice depends on shapes, traits, the proof and the target device. It never depends on a value
that the user's code gave for some sample, so every route gives the result of `plain()`.
"""

from typing import NamedTuple

import jax

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import costs
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._backend.gpu.attention import has_cudnn
from jaxnn._backend.gpu.rules import Keep
from jaxnn._backend.tuning import Kernels
from jaxnn._core import padded
from jaxnn._core.arrays import total_size
from jaxnn._core.formulas import is_plain
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs
from jaxnn._data import batches
from jaxnn._data.rows import Rows, refuse_batches_of_ragged
from jaxnn._engine import buckets, forward, heads
from jaxnn._engine.footprint import Footprint, footprint
from jaxnn._engine.memory import Budget
from jaxnn._engine.model_traces import ModelTrace, Trained, Version, keeps_rows_apart, trace
from jaxnn._engine.route import Bucket, Cut, Head, Route, Target
from jaxnn._engine.task import Task
from jaxnn._engine.weighing import weighing_for
from jaxnn._losses import user_losses
from jaxnn._model.layer import Layer
from jaxnn._model.structure import places, promises, traits_of

BATCH_STATISTICS = (
    "micro_batch_size cannot give the whole batch's gradient for a layer with batch statistics, "
    "such as BatchNorm. Use LayerNorm or GroupNorm, or freeze the layer."
)
_PLAIN = "plain() asks for the plain formulas"
_NO_TRAITS = "some layer or the loss has not declared rowwise traits"
_DRAWS = "the model draws random numbers, and other pieces would draw others"


class Job(NamedTuple):
    """What a route is wanted for."""

    model: Layer
    task: Task | None  # None: only the outputs are wanted.
    trained: Trained
    rows: Rows  # All that are scored, or one training batch.
    target: Target
    training: bool = False
    most_rows: int | None = None  # The user's `batch_size`, or in training `micro_batch_size`.
    epoch: Rows | None = None  # The rows whose lengths choose the buckets. None: there are none.
    may_use_threads: bool = False


class Decision(NamedTuple):
    route: Route
    reasons: dict[str, str]  # For each choice, by its name in `Plan.choices`.
    traced: ModelTrace


def choose(job: Job) -> Decision:
    traced, why = trace(job.model, job.trained, job.rows, training=job.training), dict[str, str]()
    in_two_threads, why["threads"] = _threads(job, traced)
    cut, why["tiles"] = (
        _training_cut(job, traced, in_two_threads) if job.training else _scoring_cut(job, traced)
    )
    by_length, why["buckets"] = _buckets(job, traced, cut)
    cut = cut._replace(buckets=by_length)
    head, why["head"] = _head(job, traced, cut)
    layout, why["layout"] = _dense_layout(job, min(cut.rows or job.rows.size, job.rows.size))
    fuses, why["attention"] = _fuses_attention(job)
    kernels = Kernels(job.target.cpu, fuses, _keep(job, traced, cut, head))
    gathers, why["devices"] = _gathers(job)
    sequences = filter(padded.is_padded, padded.entries(traced.outputs if by_length else ()))
    steps = tuple(sequence.shape[1] for sequence in sequences)
    weighing = weighing_for(job.task, traced, job.trained.version, job.rows)
    route = Route(job.target, cut, weighing, layout, head, in_two_threads, kernels, gathers, steps)
    route = route._replace(collects=job.task is not None and bool(traced.extras))
    return Decision(route, why, traced)


def takes_filler(traced: ModelTrace, task: Task | None) -> bool:
    """Whether all the code has declared that a row outside the mask changes nothing."""
    if task is not None and (not task.loss_is_rowwise or traced.extras_of_the_batch):
        return False
    return promises(traced.model).ignores_masked_rows


def _scoring_cut(job: Job, traced: ModelTrace) -> tuple[Cut, str]:
    rows, target, row = job.rows, job.target, footprint(traced)
    is_declared = takes_filler(traced, job.task)
    if rows.is_ragged:
        refuse_batches_of_ragged(job.most_rows)
        return Cut(), "the arrays differ in their numbers of rows"
    if job.most_rows and (row.draws or not is_declared):
        return Cut(job.most_rows), "batch_size asks for them"
    if is_plain() or row.draws:
        return Cut(), _PLAIN if is_plain() else _DRAWS
    if job.task is not None and traced.extras_of_the_batch:
        return Cut(), _meet_in_extras(traced)
    cpu, shares = bool(target.cpu), devices.shares(target.mesh)
    # Each device cuts its own share of what the host sends at once, unless the params are sharded.
    share = batches.piece_size(rows, target.mesh) // (1 if target.layout else shares)
    if cpu:
        most = cpu_rules.tile_rows(row.widest, positions=row.positions, convolves=row.convolves)
    else:
        most = Budget.of(traced, target).scored_rows()
    most = job.most_rows or most * (shares if target.layout else 1)
    widths = cpu and not job.most_rows and forward.dense_widths(job.model, rows.x)
    if widths and cpu_rules.is_better_whole(widths, share):
        return Cut(share, exact=False), "a tile of such wide inputs would cost more than it gains"
    tiles = Cut(tuning.even_tile(share, most, cpu=cpu), exact=False)
    if is_declared:
        return tiles, "traits declare that rows stay apart, and a tile fits the cache or memory"
    if min(most, share) >= rows.size:
        return Cut(), "they fit one tile"
    if culprit := _not_apart(job, traced, tiles.rows or 0, derivatives=target.device is None):
        return Cut(), f"the {culprit} is neither declared nor proven to keep rows apart"
    return tiles, "rows are proven to stay apart, and a tile fits the cache or memory"


def _meet_in_extras(traced: ModelTrace) -> str:
    return f"the rows meet in the side output {traced.extras_of_the_batch[0]!r}"


def _not_apart(job: Job, traced: ModelTrace, piece: int, *, derivatives: bool) -> str | None:
    """Which of the model and the loss may give other results for pieces of this size."""
    if not keeps_rows_apart(traced, piece, derivatives=derivatives):
        return "model"
    if job.task is None:
        return None
    question = job.task, job.trained.version, piece, derivatives
    return None if _loss_keeps_rows_apart(question, traced.outputs, job.rows.y) else "loss"


@by_outline
def _loss_keeps_rows_apart(
    fixed: tuple[Task, Version, int, bool], scores: Inputs, y: Inputs
) -> bool:
    task, _, piece, derivatives = fixed
    return user_losses.keeps_rows_apart(task.loss, scores, y, piece, derivatives=derivatives)


def _why_not_split(job: Job, traced: ModelTrace) -> str | None:
    """Why a training batch cannot be split unasked. That takes declared traits."""
    assert job.task is not None
    if is_plain():
        return _PLAIN
    if job.target.is_spread:
        return "the batch is shared out over devices"
    if not (promises(job.model).rowwise and job.task.loss_is_rowwise):
        return _NO_TRAITS
    if jax.tree.leaves(job.trained.state):
        return "the model has running statistics"
    if traced.extras_of_the_batch:
        return _meet_in_extras(traced)
    return _DRAWS if footprint(traced).draws else None


def _training_cut(job: Job, traced: ModelTrace, in_two_threads: bool) -> tuple[Cut, str]:
    row = footprint(traced)
    batch = -(-job.rows.size // 2) if in_two_threads else job.rows.size
    size, why = batch, _why_not_split(job, traced)
    if job.most_rows and job.most_rows < job.rows.size:
        _refuse_unsafe_micro_batches(job, traced, job.most_rows)
        pieces_show = row.draws or traced.extras_of_the_batch
        size = min(size, job.most_rows) if pieces_show or not is_plain() else size
    if why or (row.recurs and job.target.cpu):
        why = why or "a recurrent loop takes nearly as long for few rows as for many"
        return (Cut(size), "micro_batch_size asks for them") if size < batch else (Cut(), why)
    size = _gradient_rows(job, row, size) if job.target.cpu else _rows_in_memory(job, traced, size)
    if size >= batch:
        return Cut(), "smaller tiles would gain nothing"
    return Cut(size), "traits declare that rows stay apart, and a tile fits the cache or memory"


def _gradient_rows(job: Job, row: Footprint, most: int) -> int:
    params = total_size(job.trained.params)
    return tuning.gradient_rows(
        most, row.widest, row.total, params, positions=row.positions, convolves=row.convolves
    )


def _rows_in_memory(job: Job, traced: ModelTrace, most: int) -> int:
    """An accelerator takes a batch whole if it fits, at least with its head in tiles."""
    budget = Budget.of(traced, job.target)
    if most == job.rows.size <= budget.trained_rows(head=_head(job, traced, Cut())[0]):
        return most
    fitting = budget.trained_rows()
    return most if fitting >= most else gpu_rules.even_divisor(most, max(1, fitting))


def _keep(job: Job, traced: ModelTrace, cut: Cut, head: Head | None) -> Keep:
    """What an accelerator's `Repeat` keeps. Sharded params would be kept whole, if all were."""
    if is_plain() or job.target.cpu or not job.training:
        return "all"
    budget, rows = Budget.of(traced, job.target), cut.rows or job.rows.size
    if not job.target.layout and budget.trained_rows("all", head) >= rows:
        return "all"
    return "products" if budget.trained_rows("products", head) >= rows else "inputs"


def _refuse_unsafe_micro_batches(job: Job, traced: ModelTrace, size: int) -> None:
    if job.rows.is_ragged:
        refuse_batches_of_ragged(size)
    for name in traced.extras_of_the_batch:
        if name in traced.extras.losses:
            raise ValueError(
                f"the added loss {name!r} is made of the whole batch, so micro_batch_size would "
                "change its gradient. Add one value for each row, or use a smaller batch_size "
                "with optax.MultiSteps."
            )
    for place in places(job.model):
        traits = traits_of(place.layer)
        if traits and traits.rowwise is None and not place.frozen:
            raise ValueError(BATCH_STATISTICS)
    for piece in {size, job.rows.size % size or size}:
        if culprit := _not_apart(job, traced, piece, derivatives=True):
            raise ValueError(
                f"the {culprit} is neither declared nor proven to compute each row alone, so "
                "micro_batch_size might change the gradient. If it does, give it Traits(). If its "
                "rows interact, save memory with a smaller batch_size or with Remat."
            )


def _threads(job: Job, traced: ModelTrace) -> tuple[bool, str]:
    if not (job.training and job.may_use_threads and job.target.cpu) or job.target.mesh:
        return False, "two are only for training one small model on a CPU"
    if why := _why_not_split(job, traced):
        return False, why
    row = footprint(traced)
    if (row.recurs or row.positions > 1) and costs.is_worth_threads(job.rows.size, row.work):
        return True, "XLA shares the work on images and sequences badly between cores"
    return False, "XLA shares this work between cores well enough"


def _buckets(job: Job, traced: ModelTrace, cut: Cut) -> tuple[tuple[Bucket, ...], str]:
    if not padded.has_padding(job.rows.x):
        return (), "the inputs have no padding"
    if is_plain():
        return (), _PLAIN
    if job.rows.term_weights is not None:
        return (), "the terms have weights of their own"
    if job.epoch is None or not job.target.cpu or job.target.layout:
        return (), "they are only for one run on a CPU, with all the lengths in sight"
    if why := _why_not_split(job, traced) if job.training else None:
        return (), why
    if not job.training and (cut.exact or not takes_filler(traced, job.task)):
        return (), _DRAWS if footprint(traced).draws else _NO_TRAITS
    most, params = (
        min(job.most_rows or job.rows.size, job.rows.size),
        total_size(job.trained.params),
    )

    def tile_rows(row: Footprint, time: int) -> int:
        if job.training:
            rows = costs.bucket_rows(most, time, row.total, params, recurs=row.recurs)
            return min(rows, _gradient_rows(job, row, most))
        rows = cpu_rules.tile_rows(row.widest, positions=row.positions, convolves=row.convolves)
        return min(most, rows)

    if chosen := buckets.worth_compiling(traced, job.epoch, tile_rows):
        return chosen, "leaving out the padding saves more time than compiling them takes"
    return (), "compiling them would take longer than the padding does, as far as is known"


def _head(job: Job, traced: ModelTrace, cut: Cut) -> tuple[Head | None, str]:
    if not job.training or job.task is None or cut != Cut():
        return None, "only a training batch that is taken whole has its head apart"
    if is_plain() or job.target.is_spread:
        return None, _PLAIN if is_plain() else "the batch is shared out over devices"
    if not job.task.loss_is_rowwise:
        return None, "the loss has not declared rowwise traits"
    if head := heads.find(traced, cpu=bool(job.target.cpu)):
        return head, "its outputs are too large to hold whole"
    return None, "the model does not end in a rowwise layer with large outputs"


def _dense_layout(job: Job, rows: int) -> tuple[cpu_rules.DenseLayout, str]:
    if is_plain():
        return "plain", _PLAIN
    if not (job.target.cpu and (widths := forward.dense_widths(job.model, job.rows.x))):
        return "plain", "others are only for a stack of dense layers on a CPU"
    rule = cpu_rules.training_layout if job.training else cpu_rules.scoring_layout
    return rule(widths, rows), f"it is the quickest for these widths and {rows} rows"


def _gathers(job: Job) -> tuple[bool, str]:
    layout = job.target.layout
    if layout is None:
        return False, "the mesh shares out the rows" if job.target.mesh else "no mesh is given"
    shares = layout.mesh.devices.shape[0]
    if is_plain() or layout.mesh.size > shares or job.rows.size % shares:
        return False, "the params are sharded"
    return True, "the params are sharded, and each layer gathers its own"


def _fuses_attention(job: Job) -> tuple[bool | None, str]:
    if is_plain():
        return False, _PLAIN
    if job.target.cpu or (job.target.device and not has_cudnn(job.target.device)):
        return False, "cuDNN's needs an NVIDIA GPU from Ampere on"
    why = "cuDNN takes 16 bits and heads of up to 128, with no dropout, bias or adjust_scores"
    return True if job.target.device else None, why
