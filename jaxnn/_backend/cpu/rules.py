"""Size thresholds and heuristics for speed on a CPU, measured on two x86 cores with JAX 0.10.

A "row" is one example of a batch, and a "tile" is a slice of a batch's rows that compiled code
processes at once, to stay in cache. "A 2-64-3 MLP" has 2 inputs, 64 hidden units and 3 outputs.
"""

import math
import os
from collections.abc import Sequence
from typing import Literal, TypeAlias

# How an MLP is computed. "plain" is `x @ weight`, and the others are functions in `dense.py`:
# "feature_major" transposes the activations, and "unrolled" turns tiny matmuls into sums.
DenseLayout: TypeAlias = Literal["plain", "feature_major", "unrolled"]

# In training, the largest activation of a tile should have about this many elements.
GRADIENT_TILE_ELEMENTS = 2**18
# `jaxnn.sweep` trains models together under `vmap`, until a step's arrays have this many elements.
SWEEP_GROUP_ELEMENTS = 2**23
# When more kernels than this are ready at once, XLA wakes another thread. That takes 10
# microseconds, which is a third of a tiny network's training step.
MAX_KERNELS_ON_ONE_THREAD = 8
# An optimizer's update is checked for NaN before it is applied. For up to this many params, storing
# the update in between is faster than computing it twice.
MAX_COPIED_PARAMS = 2**16
# Attention saves up to this many scores for the backward pass. With more, it works on blocks of
# queries, and recomputes their scores.
MAX_SAVED_SCORES = 2**22
SCORES_PER_BLOCK = 2**20
# A dense layer with up to this many inputs is faster as a fused elementwise sum than as a matmul.
MAX_UNROLLED_INPUTS = 4
# Up to this many rows are not tiled just to divide them evenly among threads (see `row_multiple`).
MAX_UNTILED_ROWS = 2**13
# With up to this many classes, XLA vectorizes across the rows, so `row_multiple` applies.
MAX_CLASSES_VECTORIZED_ACROSS_ROWS = 40
# For up to this many vectors `x`, `table @ x.T` beats `x @ table.T` with a large embedding table.
MAX_VECTORS_FOR_TABLE_FIRST = 8
# A convolution with a larger kernel gathers its patches, which compiles faster than many slices.
MAX_SLICED_KERNEL_SIZE = 32


def inference_tile_size(widest: int, *, positions: int, convolves: bool) -> int:
    """Returns the tile size for inference.

    A tile's activations stay in cache up to about 4 MB, which makes a 2-64-3 MLP five times as fast
    as one pass over all rows.

    Args:
        widest: The elements per row in the largest activation.
        positions: The time steps or pixels per row. XLA does not split a small tile over threads,
            so a tile needs many rows unless each row has many positions.
        convolves: Whether the largest matmul is a convolution. XLA fuses and tiles those itself,
            and takes up to 1.6 times as long if it gets only a few rows at a time.
    """
    if convolves:
        return max(2**22 // widest, 1)
    if positions > 1:
        return max(2**18 // widest, min(512 // positions, 2**24 // widest), 1)
    return min(max(2**20 // widest, min(512, 2**24 // widest), 1), 2**17)


def num_causal_segments(num_queries: int) -> int:
    """Returns into how many segments causal attention splits its queries, to skip later keys."""
    return min(4, max(1, num_queries // 64))


def steps_per_stop_check(*, is_large: bool) -> int:
    """Returns 1: unlike a GPU, a CPU can test a loop's condition after every step for free."""
    return 1


def should_unroll_blocks(input_elements: int, num_blocks: int) -> bool:
    """Returns whether training should unroll the loop over the blocks of a `Repeat` layer.

    A transformer of 5 or 6 blocks then trains 1.2 to 1.4 times as fast, and compiles about as soon.
    """
    return num_blocks <= 8 and input_elements >= 2**12


def should_recompute_blocks(input_elements: int, num_blocks: int) -> bool:
    """Returns whether the blocks of a `Repeat` layer should recompute their cheap activations.

    That pays once the saved activations outgrow the cache, and makes a transformer of 8 blocks
    train 1.4 times as fast. `input_elements` is the size of one block's input.
    """
    return num_blocks * input_elements >= 2**16


def row_multiple(rows: int) -> int:
    """Returns a number that a batch size near `rows` should be a multiple of.

    XLA does not vectorize a loop that it cannot divide evenly among its threads: on two cores, an
    odd number of rows takes five times as long.
    """
    if rows <= 1024:  # XLA runs these on one thread.
        return 1
    multiple = 1
    for threads in range(2, (os.cpu_count() or 1) + 1):
        if math.lcm(multiple, threads) <= rows // 16:
            multiple = math.lcm(multiple, threads)
    return multiple


def conv_tile_size(rows: int, patch_elements: int) -> int:
    """Returns the tile size for a convolution whose patches have `patch_elements` per row."""
    max_rows = max(1, 2**20 // max(1, patch_elements))
    if rows <= 2 * max_rows:
        return rows
    num_tiles = -(-rows // max_rows)
    return -(-rows // num_tiles)


def is_faster_untiled(widths: Sequence[int], rows: int) -> bool:
    """Returns whether an MLP with these layer widths, input first, is faster without tiles.

    Tiling copies the inputs. If they are much wider than the layers, that costs more than it gains.
    """
    widest_layer = max(widths[1:], default=0)
    return widths[0] >= 4 * widest_layer >= 256 and rows * widest_layer <= 2**23


def inference_layout(widths: Sequence[int], rows: int) -> DenseLayout:
    """Returns the fastest layout for inference with an MLP of these layer widths, input first.

    "feature_major" doubles the speed of a 2-4-4-3 MLP. It breaks even at a width of 32, or at 64 if
    there are few rows. The input may then be twice as wide, since only the first matmul reads it.
    "unrolled" gains 30% on a 2-64-3 MLP with many rows, but takes twice as long with 300 rows.
    """
    if rows <= 4096:
        return "feature_major" if max(widths[0] // 2, *widths[1:], 0) <= 64 else "plain"
    return "feature_major" if max(widths) <= 32 else "unrolled"


def training_layout(widths: Sequence[int], rows: int) -> DenseLayout:
    """Returns the fastest layout for training an MLP of these layer widths, input first.

    Feature-major pays where the rows outnumber the features, most of all under `vmap`.
    """
    return "feature_major" if max(widths) <= min(64, rows // 2) else "plain"


def should_put_bias_in_matmul(in_features: int, out_features: int) -> bool:
    """Returns whether to treat the bias as the weights of one more input, which is always 1.

    If the outputs far outnumber the inputs, that is cheaper than summing the bias's gradient
    separately: a 2-64-3 MLP trains 1.7 times as fast.
    """
    return out_features >= 8 * in_features
