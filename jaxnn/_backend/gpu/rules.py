"""Size thresholds and heuristics for speed and memory on an accelerator (a GPU or a TPU).

A "row" is one example of a batch, and a "tile" is a slice of a batch's rows that compiled code
processes at once. An accelerator is fastest on the full batch, so it uses tiles only to save
memory. `tuning.py` picks between this module and `cpu/rules.py` for the names that both define.
"""

from typing import Literal

# A `Repeat` layer is a stack of equal blocks. This is what they save for the backward pass: all
# activations, the outputs of matmuls ("products", as in `jaxnn.Remat`), or each block's input.
RematPolicy = Literal["all", "products", "inputs"]

# `jaxnn.sweep` trains models together under `vmap`, until a step's arrays have this many elements.
SWEEP_GROUP_ELEMENTS = 2**28
# Attention saves up to this many scores for the backward pass. With more, it works on blocks of
# queries, and recomputes their scores.
MAX_SAVED_SCORES = 2**27
SCORES_PER_BLOCK = 2**26
# cuDNN takes a mask as a 16-bit bias for every row, query and key. A mask that is broadcast to more
# elements than this goes to the blocks instead, which never expand it.
MAX_EXPANDED_MASK_ELEMENTS = 2**28
# The rest of the memory is left for the compiler's workspace, and for errors in our estimates.
_USABLE_MEMORY_FRACTION = 0.85
# Assumed if a device does not report its memory, or is unknown until the code is lowered. It is
# about as much as the largest devices have.
_DEFAULT_MEMORY_BYTES = 2**37


def spare_bytes(memory_bytes: int | None, used_bytes: int) -> int:
    """Returns the memory that is left for activations on a device with `memory_bytes` in total."""
    return int(_USABLE_MEMORY_FRACTION * (memory_bytes or _DEFAULT_MEMORY_BYTES)) - used_bytes


def residual_bytes(matmul_output_bytes: int, keep: RematPolicy) -> int:
    """Estimates the bytes saved for the backward pass, from the size of all matmul outputs.

    With `keep="all"`, a transformer compiled for an H100 saves about twice its matmul outputs, so
    the factor of 3 errs on the high side.
    """
    return 3 * matmul_output_bytes if keep == "all" else matmul_output_bytes


def inference_tile_size(available_bytes: int, widest_bytes: int) -> int:
    """Returns the tile size for inference, if the largest activation has `widest_bytes` per row.

    Tiling costs a copy of the inputs, so a batch is not tiled as long as 8 such activations fit.
    """
    return max(1, available_bytes // (8 * widest_bytes))


def head_tile_size(rows: int, outputs_per_row: int, num_params: int) -> int:
    """Returns the tile size for the head (the last layer) and the loss in training.

    Each tile adds a gradient to all the head's params. That cost is small if the tile's outputs are
    12 times as large as the params. A tile of 2**27 outputs is enough to keep the device busy.
    """
    outputs_per_tile = min(max(2**27, 12 * num_params), 2**30)
    max_rows = max(1, outputs_per_tile // outputs_per_row)
    return rows if rows < 2 * max_rows else largest_divisor_near(rows, max_rows)


def largest_divisor_near(rows: int, max_size: int) -> int:
    """Returns the largest divisor of `rows` in `(max_size / 2, max_size]`, or else `max_size`.

    With a divisor as the tile size, no shorter last tile needs to be compiled.
    """
    sizes = range(min(rows, max_size), max_size // 2, -1)  # No divisor is larger than `rows`.
    return next((size for size in sizes if not rows % size), max_size)


def should_unroll_blocks(input_elements: int, num_blocks: int) -> bool:
    """Returns whether training should unroll the loop over the blocks of a `Repeat` layer.

    A loop copies each saved activation twice, in the forward and the backward pass, which makes
    GPT-2's training step take 1.4 times as long. Unrolled blocks take a second or more each to
    compile, which pays unless their input is tiny.
    """
    return input_elements >= 2**18 and num_blocks <= 64


def num_causal_segments(num_queries: int) -> int:
    """Returns 1: only a CPU splits the queries of causal attention to skip later keys."""
    return 1


def row_multiple(rows: int) -> int:
    """Returns 1: only on a CPU does a batch size need to divide evenly among threads."""
    return 1


def steps_per_stop_check(*, is_large: bool) -> int:
    """Returns how many training steps the compiled loop runs between tests of its condition.

    A GPU waits for the host at each test. But running several steps per test means compiling the
    step twice, which pays only if steps are short. `is_large` says whether the model is large.
    """
    return 1 if is_large else 16
