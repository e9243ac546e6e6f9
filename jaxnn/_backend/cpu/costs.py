"""Estimates run time and compile time on CPU, to decide whether an optimization pays for itself.

The main use is to choose buckets: groups of padded sequences of similar length, which are cut to
that length to skip padding. Each bucket needs its own compilation. The estimates use fixed numbers
and never a clock, so the same call always makes the same choice.
"""

import math
import os

import numpy as np

# Work is measured in the floating-point operations of a matmul. Writing an element costs this many.
FLOPS_PER_ELEMENT = 10
_FLOPS_PER_SECOND = 1.2e11
_MAX_BUCKETS = 6
# Inference is usually repeated, so a compilation may be paid off over this many calls.
_EXPECTED_INFERENCE_CALLS = 30


def run_seconds(forward_flops: float, *, training: bool) -> float:
    """Estimates the time of a forward pass, or with `training`, of an entire training step."""
    return (4 if training else 1) * forward_flops / _FLOPS_PER_SECOND


def compile_seconds(num_equations: int, *, training: bool) -> float:
    """Estimates the compile time of a model whose forward jaxpr has `num_equations` equations."""
    return (3 if training else 1) * (0.2 + num_equations / 480)


def has_much_padding(lengths: np.ndarray, padded_length: int) -> bool:
    """Returns whether more than a fifth of the time steps are padding."""
    return bool(lengths.size and lengths.mean() < 0.8 * padded_length)


def bucket_lengths(
    lengths: np.ndarray,
    padded_length: int,
    seconds_per_step: float,
    seconds_per_compile: float,
    *,
    training: bool,
) -> list[int]:
    """Chooses the bucket lengths that leave the fewest time steps to compute.

    Buckets are added one at a time, as long as they save more time than they take to compile.

    Args:
        lengths: The true length of each sequence.
        padded_length: The length to which all sequences are padded. It is always a bucket.
        seconds_per_step: The time to run one time step of one sequence.
        seconds_per_compile: The time to compile the model for one more bucket.
        training: Whether the buckets are for training instead of inference.

    Returns:
        The bucket lengths below `padded_length`, longest first.
    """
    # `rows_up_to[n]` is the number of sequences of at most `n` time steps.
    rows_up_to = np.bincount(lengths, minlength=padded_length + 1).cumsum().tolist()
    rounded = set(map(_round_up_bucket_length, np.unique(lengths).tolist()))
    candidates = [*sorted(length for length in rounded if length < padded_length), padded_length]

    # This is dynamic programming. For the sequences of up to `top` steps, with `top` as the longest
    # bucket, `best[top]` has the fewest time steps to compute, and the shorter buckets for that.
    best = {top: (rows_up_to[top] * top, list[int]()) for top in candidates}
    steps_without_buckets = best[padded_length][0]

    def with_one_more_bucket(top: int) -> tuple[int, list[int]]:
        options = [best[top]]
        for below, (steps, shorter) in best.items():
            if below < top:
                steps_in_top = (rows_up_to[top] - rows_up_to[below]) * top
                options.append((steps + steps_in_top, [below, *shorter]))
        return min(options)

    for extra_buckets in range(1, _MAX_BUCKETS):
        better = {top: with_one_more_bucket(top) for top in candidates}
        old_steps, new_steps = best[padded_length][0], better[padded_length][0]
        much_padding_remains = old_steps > 1.6 * lengths.sum()
        calls = _EXPECTED_INFERENCE_CALLS if much_padding_remains and not training else 1
        seconds_saved = calls * (steps_without_buckets - new_steps) * seconds_per_step
        # Stop if one more bucket saves under 4% of the time steps, or less than its compile time.
        if new_steps > 0.96 * old_steps or seconds_saved < extra_buckets * seconds_per_compile:
            break
        best = better
    return best[padded_length][1]


def _round_up_bucket_length(length: int) -> int:
    """Rounds up to one of 8, 12, 16, 20, 24, 28, 32, 40, 48 and so on: four sizes per doubling."""
    multiple = max(4, 1 << max(0, (length - 1).bit_length() - 3))
    return max(8, length + -length % multiple)


def bucket_rows(
    batch_size: int, length: int, elements_per_row: int, num_params: int, *, is_recurrent: bool
) -> int:
    """Returns how many sequences of a bucket of `length` time steps to train on at once.

    Small groups waste the least padding. But each group adds a gradient to all the params, so its
    activations (`elements_per_row` for each sequence) should be at least as large as the params.
    A recurrent model takes the full batch, since its loop over time takes nearly as long for
    one sequence as for many.
    """
    if is_recurrent:
        return batch_size
    # A group also gets at least 192 time steps in total.
    return min(batch_size, max(math.ceil(192 / length), num_params // elements_per_row))


def is_worth_threads(batch_size: int, flops_per_row: int, recurrent_steps: int) -> bool:
    """Returns whether a training step is long enough (1.5 ms) to gain from using two threads.

    `recurrent_steps` is the number of time steps of a recurrent model, or 0 for any other. A short
    time step is hardly faster on half the rows, so each must have enough work too.
    """
    flops = batch_size * flops_per_row
    is_long = run_seconds(flops, training=True) >= 1.5e-3 and flops >= 2**24 * recurrent_steps
    return is_long and batch_size >= 4 and (os.cpu_count() or 1) > 1
