"""The sizes that suit an accelerator. It is quickest on a whole batch, so only memory cuts one.

A name that `cpu/rules.py` has too means the same here.
"""

from typing import Literal

RematPolicy = Literal[
    "all", "products", "inputs"
]  # What a `Repeat` keeps of its blocks for the gradient.

GROUP_ELEMENTS = 2**28
KEPT_SCORES, BLOCK_SCORES = 2**27, 2**26
# What a plan may count on. The rest is for the compiler's workspace, and for errors of estimate.
_USABLE = 0.85
# For a device that does not say, as one that only lowering will tell: as much as the largest have.
UNKNOWN_MEMORY = 2**37


def spare_bytes(memory: int | None, taken: int) -> int:
    return int(_USABLE * (memory or UNKNOWN_MEMORY)) - taken


def residual_bytes(products: int, keep: RematPolicy) -> int:
    """About what a gradient keeps, where the results of all products take so many bytes.

    With all kept, a transformer compiled for an H100 holds about twice as much, so this errs high.
    """
    return 3 * products if keep == "all" else products


def scoring_rows(spare: int, widest: int) -> int:
    """How many rows to score at once, if one has `widest` bytes in its largest array.

    A tile costs a copy of its inputs, so there are none while a few such arrays fit.
    """
    return max(1, spare // (8 * widest))


def head_rows(rows: int, widest: int, params: int) -> int:
    """How many rows go through a head and its loss at once, if each has `widest` outputs.

    Each tile adds its own gradient to all the head's params. That is little beside outputs of 12
    times their size, and a tile of 2**27 outputs keeps the device busy.
    """
    most = max(1, min(max(2**27, 12 * params), 2**30) // widest)
    return rows if rows < 2 * most else even_divisor(rows, most)


def even_divisor(rows: int, most: int) -> int:
    """`most`, or a little less if that divides the rows, so that one program serves all tiles."""
    return next((size for size in range(most, most // 2, -1) if not rows % size), most)


def writes_blocks_out(elements: int, times: int) -> bool:
    """For the gradient of `times` blocks, whose input has so many elements.

    A loop copies all that it keeps, there and back, which takes GPT-2's step 1.4 times as long.
    Written out, blocks take a second or more each to compile. That pays unless they are tiny.
    """
    return elements >= 2**18 and times <= 64


def causal_parts(queries: int) -> int:
    return 1


def shared_rows(rows: int) -> int:
    return 1


def steps_between_waits(*, is_large: bool) -> int:
    """A GPU waits for the host on each turn of a loop whose length is not fixed.

    That matters only beside short steps, which are worth compiling twice.
    """
    return 1 if is_large else 16
