"""The sizes that suit an accelerator: the largest that are safe for its memory.

Each name means what it means in `cpu/rules.py`.
"""

GRADIENT_ELEMENTS, GROUP_ELEMENTS = 2**27, 2**28
KEPT_SCORES, BLOCK_SCORES = 2**27, 2**26


def tile_rows(width: int, *, positions: int, convolves: bool) -> int:
    return max(2**27 // width, 1)


def causal_parts(queries: int) -> int:
    return 1


def shared_rows(rows: int) -> int:
    return 1


def steps_between_waits(*, is_large: bool) -> int:
    """A GPU waits for the host on each turn of a loop whose length is not fixed.

    That matters only beside short steps, which are worth compiling twice.
    """
    return 1 if is_large else 16
