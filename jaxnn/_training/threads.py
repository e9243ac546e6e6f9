"""An alternative `run_chunk` for CPUs, in which two host threads each take half of every batch.

XLA shares the small operations on images and sequences badly between cores. Two halves keep both
cores busy, but only as two calls: within one compiled function, XLA runs them in turn.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxnn._backend.compiling import Compiled, compiled
from jaxnn._core.caching import Shapes
from jaxnn._core.tracing import Traced
from jaxnn._core.types import Array, Params, PyTree
from jaxnn._data.rows import Rows
from jaxnn._training.chunk import Chunk, Dataset
from jaxnn._training.gradients import Sums
from jaxnn._training.run import Constants, Run, with_frozen

# The jitted functions that have run, in this training call or an earlier one.
_HAVE_RUN = weakref.WeakSet[Compiled]()


class TwoThreads:
    """Runs chunks of steps. Their reports must come in chunks of their own.

    Args:
        run_chunk: The ordinary one, which finishes each step from the gradients of its halves.
        trace_step: Traces `take_step` and `gradient_of_half` for a batch.
        constants: Those of the run.
    """

    def __init__(
        self,
        run_chunk: Callable[[Run, Chunk], tuple[Run, PyTree]],
        trace_step: Callable[[Rows], tuple[Traced, Traced | None]],
        constants: Constants,
    ) -> None:
        self._run_chunk, self._trace_step, self._constants = run_chunk, trace_step, constants
        self._helper, self._compiled = ThreadPoolExecutor(1), dict[Shapes, Compiled]()

    def __call__(self, run: Run, chunk: Chunk) -> tuple[Run, None]:
        for step, batch in _batches(chunk):
            halves = self._both_halves(run, batch)
            one_step = Chunk(chunk.positions[step : step + 2], Dataset(batch), halves=halves)
            run, _ = self._run_chunk(run, one_step)
        return run, None

    def _both_halves(self, run: Run, batch: Rows) -> tuple[Sums, Sums]:
        if (shapes := Shapes(batch)) not in self._compiled:
            self._compiled[shapes] = compiled(_half_step, self._trace_step(batch)[1])
        function = functools.partial(self._compiled[shapes], run, self._constants.frozen_params)
        has_64_bits, device = jax.enable_x64.value, jax.default_device.value

        def compute(half: int) -> Sums:
            with jax.enable_x64(has_64_bits), jax.default_device(device):  # They are per thread.
                return jax.block_until_ready(function(batch, np.int32(half)))

        if function.func not in _HAVE_RUN:  # Two threads would each compile it.
            _HAVE_RUN.add(function.func)
            return compute(0), compute(1)
        jax.block_until_ready((run.steps, batch))  # Calls that wait for an input would queue up.
        second = self._helper.submit(compute, 1)
        return compute(0), second.result()


def _half_step(traced: Traced, run: Run, frozen_params: Params, batch: Rows, half: Array) -> Sums:
    return traced(with_frozen(run, frozen_params).learner, batch, half)


def _batches(chunk: Chunk) -> Iterator[tuple[int, Rows]]:
    """Each step's number and its batch."""
    if (segments := chunk.segments) is None:
        yield 0, chunk.batch(0)
        return
    data = dataclasses.replace(chunk, positions=None, segments=None)
    for j in range(segments.count):
        start, stop = segments.bounds[j : j + 2]
        for step in np.arange(start, stop, dtype=np.int32):
            is_short = bool(chunk.short_batch and segments.ends_short[j] and step == stop - 1)
            yield int(step), compiled(_batch, is_short)(data, step)


def _batch(is_short: bool, chunk: Chunk, step: Array) -> Rows:
    return chunk.batch(step, is_short=is_short)
