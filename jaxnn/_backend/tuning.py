"""Every choice that depends on the back end or on sizes. None changes a result beyond rounding.

The figures come from two x86 cores with JAX 0.10. An accelerator gets plain layouts and the
largest tiles that are safe for its memory.
"""

import contextlib
import contextvars
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

import jax

from jaxnn._backend import devices
from jaxnn._core.arrays import total_size
from jaxnn._core.types import PyTree

Layout: TypeAlias = Literal["plain", "feature_major", "unrolled"]
_PLAIN = contextvars.ContextVar("plain formulas", default=False)

# XLA reduces a short last axis slowly, so up to this many classes are separate columns.
FEW_CLASSES = 16
# Up to here the softmax terms are computed by column too: scoring 2-64-3 gains a third. With more,
# the gradient loses, because XLA finds the row's maximum again for each column.
VERY_FEW_CLASSES = 4
# A dense layer with so few inputs is quicker as a fused sum than as a matmul.
FEW_INPUTS = 4
# So few vectors are not worth rearranging a large table of words for.
FEW_VECTORS = 8
# A window with more entries than this along an axis is gathered, which compiles sooner than slices.
FEW_TAPS = 32
# A Repeat of so few is written out, since a loop copies all that it keeps for the gradient.
FEW_BLOCKS = 4
# Host data crosses to the device in pieces of about this many elements.
PIECE_ELEMENTS = 2**23
# Reading through this many elements of a file costs about as much as a read of its own.
SKIPPED_ELEMENTS = 2**14
# On CPU, training copies a host data set to the device whole, unless it is larger than this.
RESIDENT_BYTES = 2**29
# Training shuffles this many rows at a time, so memory does not grow with the data.
SHUFFLE_ROWS = 2**16
# One compiled training call aims to last this long, which bounds the wait after Ctrl-C.
CALL_SECONDS = 0.2
# Params and optimizer state above this size are updated in place. That needs a snapshot for each
# epoch, which would slow a small model down.
IN_PLACE_BYTES = 2**26
# Arrays up to this size are joined to be searched for NaN, which compiles one reduction for all.
JOINED_ELEMENTS = 2**17
# By default, an array with fewer elements is not worth splitting over devices.
SHARDED_ELEMENTS = 2**10


def resident_bytes(free: int | None) -> int:
    """How much host data training keeps on a device that has `free` bytes, if it says."""
    return RESIDENT_BYTES if free is None else free // 4


def is_updated_in_place(carried_bytes: int) -> bool:
    return carried_bytes > IN_PLACE_BYTES


def steps_between_waits(*, cpu: bool, is_large: bool) -> int:
    """A GPU waits for the host on each turn of a loop whose length is not fixed. That matters only
    beside short steps, which are worth compiling twice."""
    return 1 if cpu or is_large else 16


def tile_rows(width: int, *, cpu: bool, positions: int, convolves: bool) -> int:
    """How many rows to score at once, where the widest activation has `width` elements a row.

    On CPU a tile's activations stay in cache up to about 4 MB, which makes 2-64-3 five times as
    fast as one untiled pass. Much smaller tiles are not shared between threads, unless each row
    is many `positions` of an image or a sequence. XLA fuses convolutions and tiles them itself,
    which takes up to 1.6 times as long on a few rows.
    """
    if cpu and convolves:
        return max(2**22 // width, 1)
    if cpu and positions > 1:
        return max(2**18 // width, min(512 // positions, 2**24 // width), 1)
    if cpu:
        return min(max(2**20 // width, min(512, 2**24 // width), 1), 2**17)
    return max(2**27 // width, 1)


def gradient_rows(
    rows: int, widest: int, total: int, params: int, *, cpu: bool, positions: int
) -> int:
    """How many of a batch's rows go through the model and back at once.

    A row has `widest` elements in one layer, and `total` in all. Tiles keep activations in cache,
    and a large vocabulary's logits small. Each adds its own gradient to all the `params`, so it
    must hold at least as many elements. Where a row is many `positions`, twice the rows gain more
    in the products than they lose in the cache, so they are taken while memory stays modest.
    """
    most = max((2**18 if cpu else 2**27) // widest, params // total, 1)
    if positions > 1 and most * widest <= 2**23:
        most *= 2
    if rows < 4 * most:
        return rows
    return next((size for size in range(most, most // 2, -1) if not rows % size), most)


def thread_rows(rows: int, widest: int, total: int, params: int) -> int:
    """`gradient_rows` for a thread with one core to itself. XLA would share out a larger tile."""
    most = max(2**17 // widest, params // total, 1)
    return next((size for size in range(most, most // 2, -1) if not rows % size), most)


def recomputes_blocks(x: PyTree, times: int) -> bool:
    """Whether `times` blocks with inputs like `x` keep more for their gradient than a cache holds.

    Keeping less then makes a transformer of 8 blocks train 1.4 times as fast.
    """
    leaves = jax.tree.leaves(x)
    return not any(map(is_plain, leaves)) and times * total_size(leaves) >= 2**18


def is_large_head(elements: int) -> bool:
    """Whether a batch's outputs are so many that tiling the last layer alone is worth a loop."""
    return elements >= 2**22


def shared_rows(rows: int) -> int:
    """What about so many rows should be a multiple of, on CPU.

    XLA does not vectorize a loop that its threads cannot share equally: an odd number of rows takes
    five times as long on two cores. Up to 1,024 rows run on one thread.
    """
    unit = 1
    for threads in range(2, (os.cpu_count() or 1) + 1) if rows > 1024 else ():
        if math.lcm(unit, threads) <= rows // 16:
            unit = math.lcm(unit, threads)
    return unit


def even_tiles(rows: int, most: int, *, cpu: bool) -> tuple[int, int]:
    """How many tiles of at most `most` rows cover `rows`, and their one size."""
    most = min(most, rows)
    unit = shared_rows(most) if cpu else 1
    tiles = -(-rows // (most - most % unit))
    return tiles, -(-rows // (tiles * unit)) * unit


def group_runs(elements: int, *, cpu: bool) -> int:
    """How many runs of a sweep step together, where one run's step holds `elements` in all."""
    return max(1, (2**23 if cpu else 2**28) // elements)


def patch_rows(rows: int, elements: int) -> int:
    """How many rows a convolution takes at once on CPU, where a row's patches have `elements`."""
    most = max(1, 2**20 // max(1, elements))
    return rows if rows <= 2 * most else -(-rows // -(-rows // most))


def attention_blocks(
    lanes: int, queries: int, keys: int, *, causal: bool, cpu: bool
) -> tuple[int, int | None]:
    """The queries in a part with its own range of keys, and in a block that is computed twice.

    `lanes` is the rows times the heads. A block of None: the scores are small enough to keep.
    """
    parts = min(4, max(1, queries // 64)) if causal and cpu else 1
    if lanes * queries * keys <= (2**22 if cpu else 2**27):
        return max(1, -(-queries // parts)), None
    block = 1 << max(5, ((2**20 if cpu else 2**26) // (lanes * keys)).bit_length() - 1)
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
    unit = min(64, 2**33 // (rows * params)) if decodes_in_stages(params) else 1
    unit = 1 << max(0, unit - 1).bit_length()
    return rounded_length(steps + -steps % unit)


def cache_length(steps: int, rows: int, params: int) -> int:
    """The room to decode in. A large model reads 256 cached steps far sooner than its params."""
    return rounded_length(max(steps, 256 // rows) if decodes_in_stages(params) else steps)


def decodes_in_stages(params: int) -> bool:
    """Whether a CPU takes so long to read the params that calls from the host cost nothing."""
    return params >= 2**22


def is_read_in_halves(inputs: int, outputs: int) -> bool:
    """Whether decoding reads a weight with two cores, which gains a tenth."""
    return inputs % 2 == 0 and inputs * outputs >= 2**16 and (os.cpu_count() or 1) > 1


def is_better_whole(widths: Sequence[int], rows: int) -> bool:
    """A tile of the inputs is a copy, which for wide ones costs more than narrow layers gain."""
    inner = max(widths[1:], default=0)
    return widths[0] >= 4 * inner >= 256 and rows * inner <= 2**23


def scoring_layout(widths: Sequence[int], rows: int) -> Layout:
    """Feature-major doubles the speed of 2-4-4-3, and is level at width 32, or 64 with few rows.

    Unrolled gains 30% on 2-64-3 with many rows, and takes twice as long with 300.
    """
    if max(widths) <= (32 if rows > 4096 else 64):
        return "feature_major"
    return "unrolled" if rows > 4096 else "plain"


def folds_bias(inputs: int, outputs: int) -> bool:
    """A row of ones is cheaper than summing far more outputs: 2-64-3 trains 1.7 times as fast."""
    return outputs >= 8 * inputs


def training_layout(widths: Sequence[int], rows: int) -> Layout:
    """Feature-major pays where the rows outnumber the features, most of all under `vmap`."""
    return "feature_major" if max(widths) <= min(64, rows // 2) else "plain"


@contextlib.contextmanager
def plain_formulas() -> Iterator[None]:
    """Turns all tuning off for what is traced within."""
    token = _PLAIN.set(True)
    try:
        yield
    finally:
        _PLAIN.reset(token)


def is_plain(array: PyTree = None) -> bool:
    """Whether to use a layer's plain formula. No rule on sizes can decide on a symbolic one."""
    return _PLAIN.get() or any(map(jax.export.is_symbolic_dim, getattr(array, "shape", ())))


def on_cpu(arrays: PyTree) -> bool | None:
    """Whether a call on `arrays` runs on CPU. None: they are traced, so lowering will tell."""
    device = devices.target(arrays)
    return None if device is None else bool(device.platform == "cpu")


def for_platform(function: Callable[[bool], PyTree], cpu: bool | None) -> PyTree:
    """Calls `function(cpu)`. For None, the platform that the code is compiled for decides."""
    if cpu is not None:
        return function(cpu)
    return jax.lax.platform_dependent(cpu=lambda: function(True), default=lambda: function(False))
