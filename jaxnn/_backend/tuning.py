"""The rules on sizes that all devices share. None changes a result beyond rounding.

`cpu/rules.py` and `gpu/rules.py` have the numbers and the rules that differ.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax

from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, PyTree

# XLA reduces a short last axis slowly, so up to this many classes are separate columns.
FEW_CLASSES = 12
# Up to here the softmax terms are computed by column too: scoring 2-64-3 gains a third. With more,
# the gradient loses, because XLA finds the row's maximum again for each column.
VERY_FEW_CLASSES = 4
# A Repeat of so few is written out, since a loop copies all that it keeps for the gradient.
FEW_BLOCKS = 4
# Host data crosses to the device in pieces of about this many elements.
PIECE_ELEMENTS = 2**23
# Reading through this many elements of a file costs about as much as a read of its own.
SKIPPED_ELEMENTS = 2**14
# On CPU, training copies a host data set to the device whole, unless it is larger than this.
RESIDENT_BYTES = 2**29
# Training shuffles 1 to 16 times this many rows at a time, so memory does not grow with the data.
SHUFFLE_ROWS = 2**16
# One compiled training call aims to last this long, which bounds the wait after Ctrl-C.
CALL_SECONDS = 0.2
# Params and optimizer state above this size are donated to the training loop. Smaller ones are
# copied by each call, so that an earlier result stays valid for free.
IN_PLACE_BYTES = 2**26
# Arrays up to this size are joined to be searched for NaN, which compiles one reduction for all.
JOINED_ELEMENTS = 2**13
# By default, an array with fewer elements is not worth splitting over devices.
SHARDED_ELEMENTS = 2**10


class KernelOptions(NamedTuple):
    """What a plan tells the layers. Outside of any plan, they take the defaults."""

    cpu: bool | None = None  # Whether the target is one. None: lowering will tell.
    has_cudnn: bool | None = None  # The same.
    keep: gpu_rules.RematPolicy = "all"  # What an accelerator has the memory for.


def rules(cpu: bool) -> ModuleType:
    return cpu_rules if cpu else gpu_rules


def resident_bytes(free: int | None) -> int:
    """How much host data training keeps on a device that has `free` bytes, if it says."""
    return RESIDENT_BYTES if free is None else free // 4


def is_updated_in_place(carried_bytes: int) -> bool:
    return carried_bytes > IN_PLACE_BYTES


def steps_between_waits(*, cpu: bool, is_large: bool) -> int:
    return int(rules(cpu).steps_between_waits(is_large=is_large))


def shuffled_steps(rows: int, batch_size: int, runs: int) -> int:
    """For how many steps the rows are shuffled at once. A short run wastes little of that."""
    most = min(max(rows, SHUFFLE_ROWS), 16 * SHUFFLE_ROWS // runs)
    return 1024 if batch_size == rows else max(1, min(1024, most // batch_size))


def reports_per_call(elements: int) -> int:
    """For how many reports one call has room, if each has so many numbers."""
    return max(1, min(1024, 2**18 // elements))


def steps_per_call(steps: int, seconds: float) -> int:
    """The most steps in the next call, after so many steps took so long."""
    return max(1, min(64 * steps, int(steps * CALL_SECONDS / (seconds + 1e-9))))


def gradient_rows(
    rows: int, widest: int, total: int, params: int, *, positions: int, convolves: bool
) -> int:
    """How many of a batch's rows go through the model and back at once, on a CPU.

    A row has `widest` elements in one layer, and `total` in all. Tiles keep activations in cache,
    and a large vocabulary's logits small. Each adds its own gradient to all the `params`, so it
    must hold at least as many elements. Where a row is many `positions`, twice the rows gain more
    in the products than they lose in the cache. A convolution's patches need the cache instead.
    """
    factor = 0.5 if convolves else 2 if positions > 1 else 1
    most = max(int(cpu_rules.GRADIENT_ELEMENTS // widest * factor), params // total, 1)
    tiles = round(rows / most)
    return rows if tiles < 2 else gpu_rules.even_divisor(rows, -(-rows // tiles))


def is_large_head(elements: int) -> bool:
    """Whether a batch's outputs are so many that tiling the last layer alone is worth a loop."""
    return elements >= 2**22


def head_steps(steps: int, logits_a_step: int, *, cpu: bool) -> int:
    """How many steps of all rows get their logits at once, where those are never held whole."""
    return gpu_rules.even_divisor(steps, max(1, (2**23 if cpu else 2**28) // logits_a_step))


def even_tile_size(rows: int, most: int, *, cpu: bool) -> int:
    """The one size of the fewest tiles of at most `most` rows that cover `rows`."""
    if rows <= min(most, cpu_rules.FEW_ROWS):
        return rows
    most = min(most, rows)
    unit = rules(cpu).shared_rows(most)
    tiles = -(-rows // (most - most % unit))
    return -(-rows // (tiles * unit)) * unit


def runs_per_group(elements: int, *, cpu: bool) -> int:
    """How many runs of a sweep step together, where one run's step holds `elements` in all."""
    return max(1, rules(cpu).GROUP_ELEMENTS // elements)


def attention_blocks(
    lanes: int, queries: int, keys: int, *, causal: bool, cpu: bool, drops: bool = False
) -> tuple[int, int | None]:
    """The queries in a part with its own range of keys, and in a block that is computed twice.

    `lanes` is the rows times the heads. A block of None: the scores are small enough to keep.
    """
    parts = rules(cpu).causal_parts(queries) if causal else 1
    if lanes * queries * keys <= rules(cpu).KEPT_SCORES:
        return max(1, -(-queries // parts)), None
    # Each block reads all the keys, so it has 128 queries while its scores stay modest. With
    # dropout, the blocks also decide what a seed draws.
    least = 32 if drops else max(32, min(128, 2**19 // keys, 2**25 // (lanes * keys)))
    block = 1 << max(least, rules(cpu).BLOCK_SCORES // (lanes * keys)).bit_length() - 1
    return -(-queries // (parts * block)) * block, block


def rounded_length(steps: int) -> int:
    """The next of 16, 24, 32, 48, 64, 96 and so on, so that few lengths are compiled."""
    unit = max(8, 1 << max(0, (steps - 1).bit_length() - 2))
    return max(16, steps + -steps % unit)


def prompt_length(steps: int, rows: int, params: int) -> int:
    """What to pad prompts to.

    A large model takes a second to compile for a new length. So its lengths are multiples of as
    many steps as it computes in about a tenth of a second, up to 64.
    """
    unit = min(64, 2**33 // (rows * params)) if cpu_rules.decodes_in_stages(params) else 1
    unit = 1 << max(0, unit - 1).bit_length()
    return rounded_length(steps + -steps % unit)


def cache_length(steps: int, rows: int, params: int) -> int:
    """The room to decode in. A large model reads 256 cached steps far sooner than its params."""
    return rounded_length(max(steps, 256 // rows) if cpu_rules.decodes_in_stages(params) else steps)


def for_platform(function: Callable[[bool], PyTree], cpu: bool | None) -> PyTree:
    """Calls `function(cpu)`. For None, the platform that the code is compiled for decides."""
    if cpu is not None:
        return function(cpu)
    return jax.lax.platform_dependent(cpu=lambda: function(True), default=lambda: function(False))


def prevent_fusion(array: Array) -> Array:
    """Has an accelerator write a small array to memory, where its compiler would fuse it.

    It would draw a random mask again in each kernel that reads it. And with a norm's means fused,
    it searches for tilings so long that BERT takes minutes to compile.
    """
    if in_plain_mode(array):
        return array
    return for_platform(lambda cpu: array if cpu else jax.lax.optimization_barrier(array), None)
