"""Size thresholds and heuristics for speed and memory that apply to every kind of device.

None of them changes a result beyond rounding. `cpu/rules.py` and `gpu/rules.py` have those that
differ by platform. A "row" is one example of a batch, and a "tile" is a slice of a batch's rows
that compiled code processes at once, to save memory or to stay in cache.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax

from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, PyTree

# XLA reduces a short last axis slowly, so up to this many classes are handled as separate columns.
MAX_CLASSES_BY_COLUMN = 12
# Up to this many classes, the softmax's `exp` is computed by column too, which makes evaluating an
# MLP of widths 2-64-3 a third faster. With more classes the gradient gets slower, because XLA
# recomputes the row's maximum for each column.
MAX_CLASSES_EXP_BY_COLUMN = 4
# A `Repeat` layer (a stack of equal blocks) is unrolled if it has up to this many, because a loop
# copies every activation that it saves for the backward pass.
MAX_ALWAYS_UNROLLED_BLOCKS = 4
# A data set on the host is sent to the device in pieces of about this many elements.
PIECE_ELEMENTS = 2**23
# Reading through this many unwanted elements of a file costs about as much as starting a new read.
MAX_SKIPPED_ELEMENTS = 2**14
# On CPU, training copies an entire data set to the device, unless it is larger than this.
MAX_DATASET_BYTES_ON_DEVICE = 2**29
# Training generates shuffled row indices in blocks of 1 to 16 times this size, depending on the
# size of the data. The cap keeps their memory bounded.
SHUFFLE_ROWS = 2**16
# One call of the compiled training loop aims to last this long, which bounds the wait after Ctrl-C.
CALL_SECONDS = 0.2
# A loader's small batches go to the device in stacks of up to this many, and wait this long at
# most for the stack to fill.
MAX_STACKED_BATCHES = 128
MAX_STACKING_SECONDS = 0.02

# Params and optimizer state above this size are donated to the training loop. Smaller ones are
# copied by each call, so that an earlier result stays valid at almost no cost.
IN_PLACE_BYTES = 2**26
# By default, a param with fewer elements than this is replicated instead of sharded.
MIN_SHARDED_ELEMENTS = 2**10


class KernelOptions(NamedTuple):
    """Facts about the target device, which layers use to choose an implementation.

    Entry points such as `fit` and `predict` fill these in. A direct call of a layer has the
    defaults, where None means that the answer is unknown until the code is lowered.
    """

    cpu: bool | None = None  # Whether the target is a CPU.
    has_cudnn: bool | None = None  # Whether the target can run cuDNN's fused attention.
    keep: gpu_rules.RematPolicy = "all"  # The activations to save for the backward pass.


def _platform_rules(cpu: bool) -> ModuleType:
    return cpu_rules if cpu else gpu_rules


def max_dataset_bytes_on_device(free_bytes: int | None) -> int:
    """Returns the size of the largest data set that training copies to the device in full.

    `free_bytes` is the device's free memory, or None if the device does not report it.
    """
    return MAX_DATASET_BYTES_ON_DEVICE if free_bytes is None else free_bytes // 4


def is_too_large_to_copy(state_bytes: int) -> bool:
    """Returns whether a training state of this size is donated to the loop instead of copied."""
    return state_bytes > IN_PLACE_BYTES


def steps_per_stop_check(*, cpu: bool, is_large: bool) -> int:
    """Returns how many training steps the compiled loop runs between checks of when to stop."""
    return int(_platform_rules(cpu).steps_per_stop_check(is_large=is_large))


def shuffled_steps(rows: int, batch_size: int, num_runs: int) -> int:
    """Returns the number of training steps whose shuffled row indices are generated at once.

    The number is capped, so that a short training run generates few indices that it never uses.
    `num_runs` is the number of models that train side by side, as in `jaxnn.sweep`.
    """
    max_rows = min(max(rows, SHUFFLE_ROWS), 16 * SHUFFLE_ROWS // num_runs)
    return 1024 if batch_size == rows else max(1, min(1024, max_rows // batch_size))


def batches_per_stack(batch_elements: int, memory_bytes: int | None) -> int:
    """Returns how many of a loader's batches to send at once, or 0 if stacking would not pay."""
    max_elements = min(2**18, (memory_bytes or 2**40) // 256)  # It must not crowd out the step.
    count = min(MAX_STACKED_BATCHES, max_elements // batch_elements)
    return count if count >= 8 else 0


def reports_per_call(elements_per_report: int) -> int:
    """Returns how many reports (sets of metrics) one call of the training loop can record."""
    return max(1, min(1024, 2**18 // elements_per_report))


def steps_per_call(last_steps: int, last_seconds: float) -> int:
    """Returns the maximum training steps for the loop's next call, given the last call's timing."""
    return max(1, min(64 * last_steps, int(last_steps * CALL_SECONDS / (last_seconds + 1e-9))))


def training_tile_size(
    rows: int, widest: int, total: int, num_params: int, *, positions: int
) -> int:
    """Returns the tile size for the forward and backward pass of a batch on a CPU.

    Tiles keep the activations in cache, and the logits of a large vocabulary small. But every tile
    also accumulates a gradient as large as the params. To keep that overhead low, a tile's
    activations should be at least as large as the params.

    Args:
        rows: The batch size.
        widest: The elements per row in the largest activation.
        total: The elements per row in all activations.
        num_params: The number of elements in the params.
        positions: The time steps or pixels per row. With more than one, the tile is halved. Such a
            model saves many activations, and memory for over 32 MB of them must be requested from
            the operating system again in every call, which takes a fifth of a transformer's step.
    """
    rows_in_cache = cpu_rules.GRADIENT_TILE_ELEMENTS // widest // (2 if positions > 1 else 1)
    num_tiles = round(rows / max(rows_in_cache, num_params // total, 1))
    return rows if num_tiles < 2 else gpu_rules.largest_divisor_near(rows, -(-rows // num_tiles))


def is_large_head(output_elements: int) -> bool:
    """Returns whether a batch's outputs are so large that tiling just the last layer pays off."""
    return output_elements >= 2**22


def time_steps_per_logits_tile(time_steps: int, logits_per_step: int, *, cpu: bool) -> int:
    """Returns for how many time steps at once `jaxnn.log_probs` computes the logits."""
    max_logits = 2**23 if cpu else 2**28
    return gpu_rules.largest_divisor_near(time_steps, max(1, max_logits // logits_per_step))


def even_tile_size(rows: int, max_size: int, *, cpu: bool) -> int:
    """Returns a tile size of at most `max_size` that covers `rows` with the fewest equal tiles."""
    if rows <= min(max_size, cpu_rules.MAX_UNTILED_ROWS):
        return rows
    max_size = min(max_size, rows)
    multiple = _platform_rules(cpu).row_multiple(max_size)
    num_tiles = -(-rows // (max_size - max_size % multiple))
    return -(-rows // (num_tiles * multiple)) * multiple


def runs_per_group(elements_per_run: int, *, cpu: bool) -> int:
    """Returns how many training runs of a `jaxnn.sweep` take their steps together under `vmap`.

    `elements_per_run` counts all the arrays in one training step of one run.
    """
    return max(1, _platform_rules(cpu).SWEEP_GROUP_ELEMENTS // elements_per_run)


def attention_blocks(
    batch_heads: int,
    num_queries: int,
    num_keys: int,
    *,
    causal: bool,
    cpu: bool,
    has_dropout: bool = False,
) -> tuple[int, int | None]:
    """Returns `(segment_size, block_size)`, both in numbers of queries.

    Causal attention splits its queries into segments, so that each segment can skip all later keys.
    To save memory, a segment is split further into blocks, whose scores the backward pass
    recomputes. `block_size` is None if all the scores are small enough to keep instead.
    `batch_heads` is the batch size times the number of heads.
    """
    rules = _platform_rules(cpu)
    num_segments = rules.num_causal_segments(num_queries) if causal else 1
    scores_per_query = batch_heads * num_keys
    if scores_per_query * num_queries <= rules.MAX_SAVED_SCORES:
        return max(1, -(-num_queries // num_segments)), None
    # Each block reads all the keys, so give it 128 queries unless its scores get too large. With
    # dropout the size is not raised, because that would change the masks that a seed gives.
    min_size = 32
    if not has_dropout:
        min_size = max(32, min(128, 2**19 // num_keys, 2**25 // scores_per_query))
    block_size = max(min_size, rules.SCORES_PER_BLOCK // scores_per_query)
    block_size = 1 << (block_size.bit_length() - 1)  # Round down to a power of two.
    return -(-num_queries // (num_segments * block_size)) * block_size, block_size


def for_platform(function: Callable[[bool], PyTree], cpu: bool | None) -> PyTree:
    """Returns `function(cpu)`. If `cpu` is None, traces both cases and lets lowering pick one."""
    if cpu is not None:
        return function(cpu)
    return jax.lax.platform_dependent(cpu=lambda: function(True), default=lambda: function(False))


def prevent_fusion(array: Array) -> Array:
    """Makes an accelerator write a small array to memory, instead of fusing it into its consumers.

    A fused dropout mask would be generated again in each kernel that reads it. And if the means of
    a layer norm are fused, the compiler searches so many tilings that BERT takes minutes to build.
    """
    if in_plain_mode(array):  # `jaxnn.plain()` turns optimizations off.
        return array
    return for_platform(lambda cpu: array if cpu else jax.lax.optimization_barrier(array), None)
