"""The sizes that suit a CPU. The figures come from two x86 cores with JAX 0.10."""

import math
import os
from collections.abc import Sequence
from typing import Literal, TypeAlias

DenseLayout: TypeAlias = Literal["plain", "feature_major", "unrolled"]

# The elements of the widest array in a training tile, and of all arrays in a step of a sweep.
GRADIENT_ELEMENTS, GROUP_ELEMENTS = 2**18, 2**23
# When more kernels than this are ready at once, XLA wakes another thread. That takes 10
# microseconds, which is a third of a tiny network's step.
KERNELS_ON_ONE_THREAD = 8
# With up to so many params, copying a checked update into place beats computing it again.
COPIED_PARAMS = 2**12
# Attention keeps scores up to the first size, and otherwise works in blocks of the second.
KEPT_SCORES, BLOCK_SCORES = 2**22, 2**20
# A dense layer with so few inputs is quicker as a fused sum than as a matmul.
FEW_INPUTS = 4
# So few rows are not cut only to give the threads equal shares: the loop would cost more.
FEW_ROWS = 2**13
# XLA vectorizes rows of up to so many classes across the rows, so `shared_rows` applies to them.
SHORT_ROWS = 40
# Rows of up to so many entries are summed sooner by a product with ones.
SHORT_SUMS = 64
# So few vectors are not worth rearranging a large table of words for.
FEW_VECTORS = 8
# How many terms of a product with a weight of 16 bits are added as it is read.
FOLDS = 8
# A window with more entries than this along an axis is gathered, which compiles sooner than slices.
FEW_TAPS = 32


def tile_rows(width: int, *, positions: int, convolves: bool) -> int:
    """How many rows to score at once, where the widest activation has `width` elements a row.

    A tile's activations stay in cache up to about 4 MB, which makes 2-64-3 five times as fast as
    one untiled pass. Much smaller tiles are not shared between threads, unless each row is many
    `positions` of an image or a sequence. XLA fuses convolutions and tiles them itself, which
    takes up to 1.6 times as long on a few rows.
    """
    if convolves:
        return max(2**22 // width, 1)
    if positions > 1:
        return max(2**18 // width, min(512 // positions, 2**24 // width), 1)
    return min(max(2**20 // width, min(512, 2**24 // width), 1), 2**17)


def causal_parts(queries: int) -> int:
    """In how many parts causal attention goes, each of which leaves out the keys after it."""
    return min(4, max(1, queries // 64))


def steps_between_waits(*, is_large: bool) -> int:
    return 1


def recomputes_blocks(elements: int, times: int) -> bool:
    """Whether `times` blocks of so many inputs keep more for their gradient than a cache holds.

    Keeping less then makes a transformer of 8 blocks train 1.4 times as fast.
    """
    return times * elements >= 2**18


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


def patch_rows(rows: int, elements: int) -> int:
    """How many rows a convolution takes at once on CPU, where a row's patches have `elements`."""
    most = max(1, 2**20 // max(1, elements))
    return rows if rows <= 2 * most else -(-rows // -(-rows // most))


def gains_from_pairs(lines: int, terms: int) -> bool:
    """Whether a convolution's outputs have so many terms that fewer products outweigh more sums.

    A small CNN then trains 1.1 to 1.2 times as fast.
    """
    return terms >= 128 and lines >= 6


def decodes_in_stages(params: int) -> bool:
    """Whether a CPU takes so long to read the params that calls from the host cost nothing."""
    return params >= 2**22


def is_read_in_halves(inputs: int, outputs: int) -> bool:
    """Whether decoding reads a weight with two cores, which gains a tenth."""
    return inputs % 2 == 0 and inputs * outputs >= 2**16 and (os.cpu_count() or 1) > 1


def is_read_in_folds(rows: int, inputs: int, outputs: int) -> bool:
    """Whether so few rows meet a weight of 16 bits that converting it would take longest."""
    return rows <= 4 and inputs % FOLDS == 0 and inputs * outputs >= 2**14


def is_faster_untiled(widths: Sequence[int], rows: int) -> bool:
    """A tile of the inputs is a copy, which for wide ones costs more than narrow layers gain."""
    inner = max(widths[1:], default=0)
    return widths[0] >= 4 * inner >= 256 and rows * inner <= 2**23


def scoring_layout(widths: Sequence[int], rows: int) -> DenseLayout:
    """Feature-major doubles the speed of 2-4-4-3, and is level at width 32, or 64 with few rows.

    With few rows the inputs may be twice as wide, since only the first product reads them.
    Unrolled gains 30% on 2-64-3 with many rows, and takes twice as long with 300.
    """
    if rows <= 4096:
        return "feature_major" if max(widths[0] // 2, *widths[1:], 0) <= 64 else "plain"
    return "feature_major" if max(widths) <= 32 else "unrolled"


def folds_bias(inputs: int, outputs: int) -> bool:
    """A row of ones is cheaper than summing far more outputs: 2-64-3 trains 1.7 times as fast."""
    return outputs >= 8 * inputs


def training_layout(widths: Sequence[int], rows: int) -> DenseLayout:
    """Feature-major pays where the rows outnumber the features, most of all under `vmap`."""
    return "feature_major" if max(widths) <= min(64, rows // 2) else "plain"
