"""Speeds up training on CPU by letting two host threads each differentiate half of every batch.

XLA parallelizes the small operations of image and sequence models poorly. Two halves keep two cores
busy, but only as two separate calls: within one compiled function, XLA runs them in turn.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxnn._backend.compiling import Compiled, MemoryUse, compiled, memory_use
from jaxnn._core.caching import Shapes
from jaxnn._core.tracing import Traced
from jaxnn._core.types import Array, Params, PyTree
from jaxnn._data.rows import Rows
from jaxnn._training.chunk import Chunk, DeviceData
from jaxnn._training.gradients import GradientSums
from jaxnn._training.run import LoopConstants, Run, with_frozen

# The jitted functions that have run, in this training call or an earlier one.
_ALREADY_COMPILED = weakref.WeakSet[Compiled]()


class TwoThreads:
    """A replacement for `loop.run_chunk` that computes each gradient in two threads.

    A call takes a `Run` (the pytree that training changes) through a `Chunk` (consecutive training
    steps). It cannot report metrics, so the caller must send each report as a separate chunk.

    Args:
        run_chunk: The ordinary compiled loop, which finishes each step from the two gradients.
        trace_step: Traces `take_step` and `half_batch_gradient` for a batch.
        constants: The run's constants, which include the frozen params.
    """

    def __init__(
        self,
        run_chunk: Callable[[Run, Chunk], tuple[Run, PyTree]],
        trace_step: Callable[[Rows], tuple[Traced, Traced | None]],
        constants: LoopConstants,
    ) -> None:
        self._run_chunk, self._trace_step, self._constants = run_chunk, trace_step, constants
        self._executor, self._compiled = ThreadPoolExecutor(1), dict[Shapes, Compiled]()

    def __call__(self, run: Run, chunk: Chunk) -> tuple[Run, None]:
        for step, batch in _iter_batches(chunk):
            halves = self._both_halves(run, batch)
            # The two positions are those in the training data before and after this step.
            one_step = Chunk(chunk.positions[step : step + 2], DeviceData(batch), halves=halves)
            run, _ = self._run_chunk(run, one_step)
        return run, None

    def memory_use(self, run: Run, batch: Rows) -> MemoryUse:
        """Compiles the gradient of half of `batch`, and returns the memory of both threads."""
        function = compiled(_half_step, self._trace_step(batch)[1])
        use = memory_use(function, run, self._constants.frozen_params, batch, np.int32(0))
        return use._replace(temporary=2 * use.temporary)

    def _both_halves(self, run: Run, batch: Rows) -> tuple[GradientSums, GradientSums]:
        """Computes the gradients of the two halves of `batch`, in parallel where possible."""
        if (shapes := Shapes(batch)) not in self._compiled:
            self._compiled[shapes] = compiled(_half_step, self._trace_step(batch)[1])
        function = functools.partial(self._compiled[shapes], run, self._constants.frozen_params)
        has_64_bits, device = jax.enable_x64.value, jax.default_device.value

        def compute(half: int) -> GradientSums:
            # These JAX settings are thread-local.
            with jax.enable_x64(has_64_bits), jax.default_device(device):
                return jax.block_until_ready(function(batch, np.int32(half)))

        # On the first call, two threads would both compile the function.
        if function.func not in _ALREADY_COMPILED:
            _ALREADY_COMPILED.add(function.func)
            return compute(0), compute(1)
        # Calls whose inputs are not ready would be queued, and run one after the other.
        jax.block_until_ready((run.steps, batch))
        second = self._executor.submit(compute, 1)
        return compute(0), second.result()


def _half_step(
    traced: Traced, run: Run, frozen_params: Params, batch: Rows, half: Array
) -> GradientSums:
    """Calls the traced `half_batch_gradient` for half 0 or 1. `learner` holds the params."""
    return traced(with_frozen(run, frozen_params).learner, batch, half)


def _iter_batches(chunk: Chunk) -> Iterator[tuple[int, Rows]]:
    """Yields the index and the batch of each step in the chunk."""
    # An interval is a range of steps, which may end with an epoch's smaller ("short") last batch.
    if (intervals := chunk.intervals) is None:  # The chunk is a single step.
        yield 0, chunk.batch(0)
        return
    data = dataclasses.replace(chunk, positions=None, intervals=None)
    for j in range(intervals.count):
        start, stop = intervals.bounds[j : j + 2]
        for step in np.arange(start, stop, dtype=np.int32):
            is_short = bool(chunk.short_batch_size and intervals.ends_short[j] and step == stop - 1)
            yield int(step), compiled(_get_batch, is_short)(data, step)


def _get_batch(is_short: bool, chunk: Chunk, step: Array) -> Rows:
    return chunk.batch(step, is_short=is_short)
