"""The user's batches, epoch by epoch, fetched one ahead in a thread of their own."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxnn._core import padded
from jaxnn._core.errors import naming
from jaxnn._core.types import Unchecked
from jaxnn._data.rows import Rows, as_batch
from jaxnn._training.options import Options

Batches = Iterable[Unchecked] | Callable[[int], Iterable[Unchecked]]


def is_function(batches: Unchecked) -> bool:
    return callable(batches) and not isinstance(batches, Iterable)


def require_batches(name: str, value: Unchecked) -> None:
    iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    if hasattr(value, "shape") or not (iterable or callable(value)):
        raise TypeError(
            f"{name} must be an iterable of (x, y) or (x, y, weights), or a function of the epoch "
            f"that gives one, but got a {type(value).__name__}."
        )


def is_one_batch(value: Unchecked) -> bool:
    """Tells `(x, y)` from a short list of such pairs."""
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        return False
    first = value[0]
    if not isinstance(first, tuple | list) or len(first) not in (2, 3):
        return True
    return not (
        np.ndim(first[0])
        if hasattr(first[0], "shape")
        else isinstance(first[0], Mapping | padded.Padded)
    )


class Source:
    """Gives each epoch's batches as `Rows`. Epochs must be asked for in order."""

    def __init__(self, batches: Batches, options: Options, ragged: bool) -> None:
        self.ragged = ragged
        require_batches("batches", batches)
        self.batches, self.options = batches, options
        if isinstance(batches, Iterator) and options.epochs > 1 and not options.steps_per_epoch:
            raise ValueError(
                "batches is an iterator, which the first epoch would use up. Pass steps_per_epoch, "
                "something that can be iterated again, or a function of the epoch."
            )
        self.endless, self.size = self._again_and_again(), 0
        self.worker = ThreadPoolExecutor(1)

    def close(self) -> None:
        self.worker.shutdown(wait=False, cancel_futures=True)

    def epoch(self, number: int) -> Iterator[Rows]:
        """While the caller works on one batch, the next is fetched."""
        rows = self._epoch(number)
        coming = self.worker.submit(next, rows, None)
        while (batch := coming.result()) is not None:
            coming = self.worker.submit(next, rows, None)
            yield batch

    def _epoch(self, number: int) -> Iterator[Rows]:
        steps, count = self.options.steps_per_epoch, 0
        rows = self.endless if steps and not is_function(self.batches) else self._one_pass(number)
        for batch in itertools.islice(rows, steps):
            count += 1
            yield batch
        if count < (steps or 1):
            raise ValueError(
                f"the batches ran out in epoch {number}, after {count}"
                + (f" of its {steps} steps." if steps else " steps.")
                + " Pass more of them, or something that can be iterated again."
            )

    def _again_and_again(self) -> Iterator[Rows]:
        """With `steps_per_epoch`, an epoch goes on where the one before it stopped."""
        while (first := next(rows := self._one_pass(0), None)) is not None:
            yield first
            yield from rows

    def _one_pass(self, epoch: int) -> Iterator[Rows]:
        source: Unchecked = self.batches
        short = None
        for number, batch in enumerate(source(epoch) if is_function(source) else source):
            with naming(f"batch {number}"):
                rows = as_batch("a batch", batch, ragged=self.ragged)
            # A loader may fill the same buffer again.
            copies = rows.map(lambda a: a if isinstance(a, jax.Array) else np.array(a))
            if not rows.size:
                continue
            if short is not None:
                yield short
            self.size, short = self.size or rows.size, None
            if self.options.drop_last and rows.size < self.size:
                short = copies._replace(
                    exponent=rows.exponent
                )  # Until it proves not to be the last.
            else:
                yield copies._replace(exponent=rows.exponent)
