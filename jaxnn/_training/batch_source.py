"""Reads the user's batches for `fit_batches`, and groups them into epochs.

A pass is one complete iteration over the user's loader. By default an epoch is one pass. With
`steps_per_epoch`, an epoch is a fixed number of batches, and may span several passes. A batch is
yielded as `Rows`, which holds the checked `x`, `y` and sample weights.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import padded
from jaxnn._core.arrays import to_jax_dtype
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import AnyArray, Json
from jaxnn._data.rows import Rows, as_batch, rescale_sample_weights
from jaxnn._training import loader_state
from jaxnn._training.options import Options


class _Indexable(Protocol):
    """An object that Python can iterate over by calling `__getitem__` with 0, 1, 2 and so on."""

    def __getitem__(self, index: int, /) -> Any: ...


# An iterable of `(x, y)` or `(x, y, weights)`, or a function from the epoch number to an iterable.
Batches = Iterable[Any] | _Indexable | Callable[[int], Iterable[Any]]


def is_epoch_function(batches: object) -> bool:
    """Returns whether `batches` is a function from the epoch number to an iterable of batches."""
    return callable(batches) and not isinstance(batches, Iterable)


def check_batches(name: str, value: object) -> None:
    """Raises if `value` is neither an iterable of batches nor a function that returns one."""
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    if hasattr(value, "shape") or type(value) is dict or not (is_iterable or callable(value)):
        raise TypeError(
            f"{name} must be an iterable of (x, y) or (x, y, weights), or a function of the epoch "
            f"that returns one, but got a {type(value).__name__}."
        )


def _set_epoch(loader: object, epoch: int) -> None:
    """Calls `set_epoch` on the loader, its data set and its samplers, wherever it exists.

    Without that call, PyTorch's distributed samplers repeat the same order in every epoch.
    """
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
    candidates = loader, getattr(loader, "dataset", None), batch_sampler, *samplers
    for candidate in {id(candidate): candidate for candidate in candidates}.values():
        if callable(set_epoch := getattr(candidate, "set_epoch", None)):
            set_epoch(epoch)


def _copy_from_loader(array: AnyArray) -> AnyArray:
    """Copies an array, since a loader may refill its buffer while the device still reads it."""
    if not isinstance(array, jax.Array):
        return np.array(array)
    if not devices.is_cpu(array):
        return array.block_until_ready()
    return np.array(array) if len(array.devices()) == 1 else array.copy().block_until_ready()


def hash_rows(rows: Rows) -> list[str]:
    """Returns a hash of each row (example), in JAX's dtypes and without sequence padding."""
    rows, _ = rescale_sample_weights(rows)
    fields = padded.leaves(
        jax.tree.map(lambda a: to_jax_dtype(devices.to_host(a)), rows.as_tuple())
    )

    def hash_row(i: int | EllipsisType) -> str:
        sha = hashlib.sha256()
        for field in fields:
            values = padded.strip_lengths(field)[i]
            if padded.is_padded(field) and not rows.is_ragged:
                values = values[: int(field.lengths[i])]
            sha.update(repr(values.shape).encode() + np.asarray(values, "<f8").tobytes())
        return sha.hexdigest()[:12]

    if rows.is_ragged:  # Arrays of different lengths, such as a graph's, are hashed as one row.
        return [hash_row(...)]
    return [hash_row(i) for i in range(rows.size)]


class PassState(NamedTuple):
    """A saved position of a loader that supports `get_state` or `state_dict`."""

    loader_pass: int  # The number of the pass during which the state was saved.
    data: Json  # The loader's own state, encoded as JSON data.


class BatchSource:
    """A reader that yields each epoch's batches. Epochs must be read in order.

    Attributes:
        ragged: Whether a batch's arrays may differ in length, as a graph's nodes and edges do.
        state: The loader's position after the latest batch, or None if it cannot save its state.
        sizes_vary: Whether batches have differed in size, apart from the last of each pass.
        first_epoch: The number of epochs that earlier training calls have read.
        first_batch: The number of batches that those calls read. Used only with `steps_per_epoch`.
    """

    def __init__(self, batches: Batches, options: Options, *, ragged: bool) -> None:
        check_batches("batches", batches)
        self.batches, self.options, self.ragged, self.first_batch_size = batches, options, ragged, 0
        self.is_iterator = isinstance(batches, Iterator)
        if self.is_iterator and (options.epochs or 1) > 1 and not self.steps_per_epoch:
            raise ValueError(
                "batches is an iterator, which the first epoch would use up. Pass "
                "steps_per_epoch=, something that can be iterated again, or a function of the "
                "epoch."
            )
        self.state: PassState | None = None
        self.sizes_vary = False
        self.start_after(epochs=0, batches=0)

    def start_after(self, epochs: int, batches: int) -> None:
        """Continues after earlier calls that read `epochs` epochs and `batches` batches."""
        self.first_epoch, self.first_batch = epochs, batches
        num_skipped = 0 if self.is_iterator else batches  # An iterator keeps its own position.
        self._continuous_batches: Iterator[Rows] = itertools.islice(
            self._repeat_passes(state=None), num_skipped, None
        )

    @property
    def steps_per_epoch(self) -> int | None:
        return self.options.steps_per_epoch

    @property
    def is_continuous(self) -> bool:
        """Whether each epoch continues where the last stopped, rather than starting a new pass."""
        return bool(self.steps_per_epoch) and not is_epoch_function(self.batches)

    def read_epoch(
        self, number: int, step: int = 0, state: PassState | None = None
    ) -> Iterator[Rows]:
        """Yields epoch `number` from batch `step` on. `state` is the loader's state there."""
        if self.is_continuous and state:
            self._continuous_batches = self._repeat_passes(state)
        new_pass = self.read_pass(self.first_epoch + number, state)
        source, count = self._continuous_batches if self.is_continuous else new_pass, step
        steps_left = max(0, self.steps_per_epoch - step) if self.steps_per_epoch else None
        for batch in itertools.islice(source, steps_left):
            count += 1
            yield batch
        if count < (self.steps_per_epoch or 1) and not state:
            raise ValueError(
                f"the batches ran out in epoch {number}, after {count}"
                + (f" of its {self.steps_per_epoch} steps." if self.steps_per_epoch else " steps.")
                + " Pass more batches, or something that can be iterated again."
            )

    def _repeat_passes(self, state: PassState | None) -> Iterator[Rows]:
        """Yields the batches of one pass after another, until a pass is empty."""
        if state:
            yield from self.read_pass(state.loader_pass, state)
        for number in itertools.count(state.loader_pass + 1 if state else 0):
            batches = self.read_pass(number)
            if (first := next(batches, None)) is None:
                return
            yield first
            yield from batches

    def read_pass(self, number: int, state: PassState | None = None) -> Iterator[Rows]:
        """Yields the non-empty batches of pass `number`, starting from `state` if it is given."""
        batches, accessors = self._start_pass(number, state)  # Accessors get and set the state.
        # With drop_last, a short batch is yielded only once another batch has followed it.
        pending_short_batch, previous_size = None, None
        for i, batch in enumerate(batches):
            with error_prefix(f"batch {i}"):
                rows = as_batch("a batch", batch, ragged=self.ragged)
            if not (size := rows.size):
                continue
            self.sizes_vary |= previous_size not in (None, self.first_batch_size)
            previous_size = size
            rows, new_state = rows.map(_copy_from_loader), None
            # If the state cannot be encoded, a resumed run reads and skips batches instead.
            if accessors:
                with contextlib.suppress(TypeError):
                    new_state = PassState(number, loader_state.encode(accessors.get()))
            if pending_short_batch is not None:
                yield pending_short_batch
            self.first_batch_size, pending_short_batch = self.first_batch_size or size, None
            self.state = new_state
            if self.options.drop_last and size < self.first_batch_size:
                pending_short_batch = rows
            else:
                yield rows

    def _start_pass(
        self, number: int, state: PassState | None
    ) -> tuple[Iterator[Any], loader_state.Accessors | None]:
        """Returns an iterator for pass `number`, and the methods that save and restore its state.

        The methods belong to the loader if it has them, and otherwise to its iterator.
        """
        loader: Any = self.batches
        loader = loader(number) if is_epoch_function(loader) else loader
        if loader is self.batches:
            _set_epoch(loader, number)
        if (loader_accessors := loader_state.find_accessors(loader)) and state:
            loader_accessors.set(loader_state.decode(state.data))
        batches = iter(loader)
        accessors = loader_accessors or loader_state.find_accessors(batches)
        if state and not loader_accessors:
            if accessors is None:
                raise ValueError(
                    "the earlier run's loader saved its position, but this loader cannot restore "
                    "it. Pass the same kind of loader. To continue with other data, pass "
                    "dataclasses.replace(train_state, progress=None) as the params."
                )
            accessors.set(loader_state.decode(state.data))
        return batches, accessors
