"""Rough costs on CPU, to decide whether a further compiled program will pay for itself.

They are fixed numbers and never a clock, so the same call always takes the same way.
"""

import math
import os

import numpy as np

# Work is counted in floating-point operations of a product. Writing an element costs this many.
FLOPS_PER_ELEMENT = 10
_WORK_A_SECOND = 1.2e11
_MOST_BUCKETS, _LATER_CALLS = 6, 30


def run_seconds(work: float, *, training: bool) -> float:
    return (4 if training else 1) * work / _WORK_A_SECOND


def compile_seconds(operations: int, *, training: bool) -> float:
    return (3 if training else 1) * (0.2 + operations / 480)


def has_much_padding(lengths: np.ndarray, time: int) -> bool:
    return bool(lengths.size and lengths.mean() < 0.8 * time)


def bucket_lengths(
    lengths: np.ndarray,
    time: int,
    seconds_a_step: float,
    seconds_a_program: float,
    *,
    training: bool,
) -> list[int]:
    """The lengths below `time` to cut rows to, from the longest.

    They leave the fewest steps, and are no more than can be compiled in the time that they save.
    Scoring is mostly done again and again, so while much padding is left, many calls count.
    """
    rows_up_to = np.bincount(lengths, minlength=time + 1).cumsum().tolist()
    rounded = set(map(_next_bucket_length, np.unique(lengths).tolist()))
    tops = [*sorted(length for length in rounded if length < time), time]
    # For the rows up to each length: the fewest steps with so many buckets, and the lower buckets.
    best = {top: (rows_up_to[top] * top, list[int]()) for top in tops}
    all_steps = best[time][0]
    for programs in range(1, _MOST_BUCKETS):
        better = {
            top: min(
                (
                    steps + (rows_up_to[top] - rows_up_to[low]) * top,
                    [low, *lower] if low < top else lower,
                )
                for low, (steps, lower) in best.items()
                if low <= top
            )
            for top in tops
        }
        calls = _LATER_CALLS if best[time][0] > 1.6 * lengths.sum() and not training else 1
        saved = calls * (all_steps - better[time][0]) * seconds_a_step
        if better[time][0] > 0.96 * best[time][0] or saved < programs * seconds_a_program:
            break
        best = better
    return best[time][1]


def _next_bucket_length(steps: int) -> int:
    """The next of 8, 12, 16, 20, 24, 28, 32, 40, 48 and so on: four to each doubling."""
    unit = max(4, 1 << max(0, (steps - 1).bit_length() - 3))
    return max(8, steps + -steps % unit)


def bucket_rows(batch: int, time: int, total: int, params: int, *, recurs: bool) -> int:
    """The rows of a training tile that is `time` steps long, where a row has `total` elements.

    Small tiles waste the least padding. But each adds its gradient to all the params, and a
    recurrent layer's loop takes nearly as long for one row as for many.
    """
    return batch if recurs else min(batch, max(math.ceil(192 / time), params // total))


def is_worth_threads(rows: int, work_a_row: int) -> bool:
    """Whether a training step is long beside the host's part in sharing it between two threads."""
    is_long = run_seconds(rows * work_a_row, training=True) >= 1.5e-3
    return is_long and rows >= 4 and (os.cpu_count() or 1) > 1
