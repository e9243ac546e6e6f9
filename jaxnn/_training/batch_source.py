"""Draws the user's batches for `fit_batches`, pass by pass and epoch by epoch."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import padded
from jaxnn._core.arrays import to_jax_dtype
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import AnyArray, Json, Unchecked
from jaxnn._data.rows import Rows, as_batch, with_scaled_weights
from jaxnn._training import loader_state
from jaxnn._training.options import Options

Batches = Iterable[Unchecked] | Callable[[int], Iterable[Unchecked]]


def is_function(batches: Unchecked) -> bool:
    return callable(batches) and not isinstance(batches, Iterable)


def require_batches(name: str, value: Unchecked) -> None:
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    if hasattr(value, "shape") or type(value) is dict or not (is_iterable or callable(value)):
        raise TypeError(
            f"{name} must be an iterable of (x, y) or (x, y, weights), or a function of the epoch "
            f"that gives one, but got a {type(value).__name__}."
        )


def _set_epoch(loader: Unchecked, epoch: int) -> None:
    """PyTorch's distributed samplers repeat one order unless they are told the epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
    holders = loader, getattr(loader, "dataset", None), batch_sampler, *samplers
    for holder in {id(holder): holder for holder in holders}.values():
        if callable(set_epoch := getattr(holder, "set_epoch", None)):
            set_epoch(epoch)


def _copied(array: AnyArray) -> AnyArray:
    """A loader may fill the same buffer again, and an array on a device may still be reading it."""
    if not isinstance(array, jax.Array):
        return np.array(array)
    if not devices.is_cpu(array):
        return array.block_until_ready()
    return np.array(array) if len(array.devices()) == 1 else array.copy().block_until_ready()


def row_hashes(rows: Rows) -> list[str]:
    """One for each row, of its values as JAX will see them, and without any padding."""
    rows, _ = with_scaled_weights(rows)
    entries = padded.leaves(
        jax.tree.map(lambda a: to_jax_dtype(devices.to_host(a)), rows.as_given())
    )

    def of_row(i: Unchecked) -> str:
        sha = hashlib.sha256()
        for entry in entries:
            values = padded.strip_lengths(entry)[i]
            if padded.is_padded(entry) and not rows.is_ragged:
                values = values[: int(entry.lengths[i])]
            sha.update(repr(values.shape).encode() + np.asarray(values, "<f8").tobytes())
        return sha.hexdigest()[:12]

    return list(map(of_row, [...] if rows.is_ragged else range(rows.size)))


class PassState(NamedTuple):
    """The state of a loader that can store it, within one of its passes."""

    loader_pass: int
    data: Json


class BatchSource:
    """Gives each epoch's batches as `Rows`. Epochs must be asked for in order.

    Attributes:
        state: Where the loader stood after the batch that was given last, if it can tell.
    """

    def __init__(self, batches: Batches, options: Options, *, ragged: bool) -> None:
        require_batches("batches", batches)
        self.batches, self.options, self.ragged, self.first_size = batches, options, ragged, 0
        self.is_iterator = isinstance(batches, Iterator)
        if self.is_iterator and (options.epochs or 1) > 1 and not self.steps:
            raise ValueError(
                "batches is an iterator, which the first epoch would use up. Pass steps_per_epoch, "
                "something that can be iterated again, or a function of the epoch."
            )
        self.state: PassState | None = None
        self.begin_after(0, 0)

    def begin_after(self, epochs: int, batches: int) -> None:
        """Goes on from a run that took so many epochs, and so many batches by `steps_per_epoch`."""
        self.first_epoch, self.first_batch = epochs, batches
        passed_over = 0 if self.is_iterator else batches
        self._endless: Iterator[Rows] = itertools.islice(
            self._again_and_again(None), passed_over, None
        )

    @property
    def steps(self) -> int | None:
        return self.options.steps_per_epoch

    @property
    def is_endless(self) -> bool:
        """Whether an epoch goes on where the one before it stopped."""
        return bool(self.steps) and not is_function(self.batches)

    def epoch(self, number: int, step: int = 0, state: PassState | None = None) -> Iterator[Rows]:
        """Its batches from `step` on, where the loader stood at `state`."""
        if self.is_endless and state:
            self._endless = self._again_and_again(state)
        one_pass = self.one_pass(self.first_epoch + number, state)
        source, count = self._endless if self.is_endless else one_pass, step
        for batch in itertools.islice(source, self.steps and max(0, self.steps - step)):
            count += 1
            yield batch
        if count < (self.steps or 1) and not state:
            raise ValueError(
                f"the batches ran out in epoch {number}, after {count}"
                + (f" of its {self.steps} steps." if self.steps else " steps.")
                + " Pass more of them, or something that can be iterated again."
            )

    def _again_and_again(self, state: PassState | None) -> Iterator[Rows]:
        if state:
            yield from self.one_pass(state.loader_pass, state)
        for number in itertools.count(state.loader_pass + 1 if state else 0):
            batches = self.one_pass(number)
            if (first := next(batches, None)) is None:
                return
            yield first
            yield from batches

    def one_pass(self, number: int, state: PassState | None = None) -> Iterator[Rows]:
        batches, accessors = self._opened(number, state)
        held_back = None  # With drop_last, a short batch waits until it proves not to be the last.
        for i, batch in enumerate(batches):
            with error_prefix(f"batch {i}"):
                rows = as_batch("a batch", batch, ragged=self.ragged)
            if not rows.size:
                continue
            rows, after = rows.map(_copied), None
            with contextlib.suppress(TypeError):  # Without a state, the batches are drawn again.
                after = accessors and PassState(number, loader_state.encoded(accessors.get()))
            if held_back is not None:
                yield held_back
            self.first_size, held_back = self.first_size or rows.size, None
            self.state = after
            if self.options.drop_last and rows.size < self.first_size:
                held_back = rows
            else:
                yield rows

    def _opened(
        self, number: int, state: PassState | None
    ) -> tuple[Iterator[Unchecked], loader_state.Accessors | None]:
        """The position is the loader's own, or else that of its iterator."""
        loader: Unchecked = self.batches
        loader = loader(number) if is_function(loader) else loader
        if loader is self.batches:
            _set_epoch(loader, number)
        if (own := loader_state.accessors(loader)) and state:
            own.set(loader_state.decoded(state.data))
        batches = iter(loader)
        accessors = own or loader_state.accessors(batches)
        if state and not own:
            if accessors is None:
                raise ValueError(
                    "the earlier run's loader kept its own position, and this one cannot take it. "
                    "Pass the same kind. To go on with other data, pass "
                    "dataclasses.replace(train_state, progress=None) as the params."
                )
            accessors.set(loader_state.decoded(state.data))
        return batches, accessors
