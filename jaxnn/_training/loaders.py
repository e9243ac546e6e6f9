"""The user's batches for `fit_batches`: read epoch by epoch, checked, filled up and placed."""

import collections
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.errors import naming
from jaxnn._core.types import Leaf, Unchecked
from jaxnn._core.weights import shifted
from jaxnn._data import batches as batching
from jaxnn._data import shares
from jaxnn._data.rows import Rows, as_batch, is_one_batch
from jaxnn._evaluation import totals
from jaxnn._evaluation.evaluate_batches import checked_batches, tally_batches, with_common_length
from jaxnn._model.structure import promises
from jaxnn._training import epochs, feeds, user_code
from jaxnn._training.carry import Carry
from jaxnn._training.feeds import Block, Position
from jaxnn._training.setup import Setup

Batches = Iterable[Unchecked] | Callable[[int], Iterable[Unchecked]]


def _is_function(batches: Unchecked) -> bool:
    return callable(batches) and not isinstance(batches, Iterable)


def _require_batches(name: str, value: Unchecked) -> None:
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


def _copied(array: Leaf) -> Leaf:
    """A loader may fill the same buffer again, and an array on a device may still be reading it."""
    if not isinstance(array, jax.Array):
        return np.array(array)
    if not devices.is_cpu(array):
        return array.block_until_ready()
    return np.array(array) if len(array.devices()) == 1 else array.copy().block_until_ready()


class Loader:
    """Gives each epoch's batches as `Rows`. Epochs must be asked for in order."""

    def __init__(self, batches: Batches, setup: Setup) -> None:
        _require_batches("batches", batches)
        self.batches, self.options = batches, setup.options
        self.ragged, self.first_size = promises(setup.task.body).mixes_rows, 0
        if isinstance(batches, Iterator) and self.options.epochs > 1 and not self.steps:
            raise ValueError(
                "batches is an iterator, which the first epoch would use up. Pass steps_per_epoch, "
                "something that can be iterated again, or a function of the epoch."
            )
        self.begin_after(setup.progress("epoch") or 0, setup.progress("batches") or 0)

    def begin_after(self, epochs: int, batches: int) -> None:
        """Goes on from a run that took so many epochs, and so many batches by `steps_per_epoch`."""
        self.earlier_epochs, self.earlier_batches = epochs, batches
        passed_over = 0 if isinstance(self.batches, Iterator) else batches
        self._endless = itertools.islice(self._again_and_again(), passed_over, None)

    @property
    def steps(self) -> int | None:
        return self.options.steps_per_epoch

    @property
    def is_endless(self) -> bool:
        """Whether an epoch goes on where the one before it stopped."""
        return bool(self.steps) and not _is_function(self.batches)

    def epoch(self, number: int) -> Iterator[Rows]:
        source = self._endless if self.is_endless else self._one_pass(self.earlier_epochs + number)
        count = 0
        for batch in itertools.islice(source, self.steps):
            count += 1
            yield batch
        if count < (self.steps or 1):
            raise ValueError(
                f"the batches ran out in epoch {number}, after {count}"
                + (f" of its {self.steps} steps." if self.steps else " steps.")
                + " Pass more of them, or something that can be iterated again."
            )

    def _again_and_again(self) -> Iterator[Rows]:
        for number in itertools.count():
            batches = self._one_pass(number)
            if (first := next(batches, None)) is None:
                return
            yield first
            yield from batches

    def _one_pass(self, epoch: int) -> Iterator[Rows]:
        source: Unchecked = self.batches
        source = source(epoch) if _is_function(source) else source
        if source is self.batches:
            _set_epoch(source, epoch)
        held_back = None  # With drop_last, a short batch waits until it proves not to be the last.
        for number, batch in enumerate(source):
            with naming(f"batch {number}"):
                rows = as_batch("a batch", batch, ragged=self.ragged)
            if not rows.size:
                continue
            rows = rows.map(_copied)._replace(exponent=rows.exponent)
            if held_back is not None:
                yield held_back
            self.first_size, held_back = self.first_size or rows.size, None
            if self.options.drop_last and rows.size < self.first_size:
                held_back = rows
            else:
                yield rows


class LoaderBlocks:
    """A loader's batches as the host feed takes them. Making one reads and checks the first."""

    def __init__(self, loader: Loader, setup: Setup) -> None:
        self.loader, self.setup, self.options = loader, setup, setup.options
        self.exponent = setup.progress("weight_exponent")  # Set by the first live batch.
        self.largest = 0  # The most rows in a batch so far.
        self.coming: Iterator[Rows]
        self._begin(0)
        self.first = next(self.coming)
        self.coming = itertools.chain([self.first], self.coming)
        self.validation = self._checked_validation(self.options.validation)
        with devices.failing_together(setup.mesh):
            self.validation_rows = None
            if is_one_batch(self.validation):
                self.validation_rows = setup.validation_rows(self.validation)
            setup.trace_user_code(self.first, self.validation_rows)
            with naming("in batch 0"):
                setup.check(self.first)
            setup.check_validation(self.validation_rows)
            self.config = setup.loop_config(self.first, self.validation_rows, rows=0)
        self._validate_rows = feeds.in_pieces(self.config, self.validation_rows)

    def _checked_validation(self, validation: Unchecked) -> Unchecked:
        if is_one_batch(validation) and self.options.per_process:
            with devices.failing_together(self.setup.mesh):
                rows = as_batch("validation", validation, ragged=self.loader.ragged)
            # Each process may pass the whole of it, or its own share.
            if len(set(devices.gather(pickle.dumps(rows.map(np.array)), self.setup.mesh))) > 1:
                return tuple((shares.joined(rows, self.setup.mesh) or rows)[:3])
        elif isinstance(validation, Iterator) and self.options.epochs > 1:
            raise ValueError(
                "validation is an iterator, but each epoch needs all of it. Pass a list."
            )
        elif validation is not None and not is_one_batch(validation):
            _require_batches("validation", validation)
        return validation

    def _begin(self, epoch: int) -> None:
        self.at = Position(epoch, 0)
        self.coming = shares.in_step(self.loader.epoch(epoch), self.setup.mesh)

    def resume(self, earlier_epochs: int, earlier_batches: int, exponent: int | None) -> None:
        """Takes what a checkpoint says of the run before it, which the start may contradict."""
        self.exponent, loader = exponent, self.loader
        if (earlier_epochs, earlier_batches) != (loader.earlier_epochs, loader.earlier_batches):
            loader.begin_after(earlier_epochs, earlier_batches)
            if not isinstance(loader.batches, Iterator):
                self._begin(0)

    def progress(self, epochs: int) -> dict[str, int]:
        """What a later call needs to go on after so many epochs of this one."""
        progress = {} if self.exponent is None else {"weight_exponent": self.exponent}
        if self.loader.is_endless:
            progress["batches"] = self.loader.earlier_batches + epochs * (self.loader.steps or 0)
        return progress

    def epoch(self, carry: Carry, start: Position) -> Iterator[Block]:
        if _is_function(self.loader.batches):
            # A resumed run does not read the earlier epochs, and must fill batches the same way.
            self.largest = self.first.size
        self._skip_to(start)
        for step, rows in enumerate(self.coming, start.step):
            with naming(f"in batch {step} of epoch {start.epoch}"):
                rows = self._placed(rows)
                block = Block(rows, route=self.setup.decide(rows).route)
            yield block
        self._begin(start.epoch + 1)

    def _skip_to(self, position: Position) -> None:
        """After a checkpoint, draws what the earlier process drew, so that the source agrees."""
        if _is_function(self.loader.batches) and self.at.epoch < position.epoch:
            self._begin(position.epoch)
        while self.at.epoch < position.epoch:
            self._pass_over(self.coming)
            if self.validation is not None and self.validation_rows is None:
                # It may share the source's generator of random numbers.
                collections.deque(self._validation_batches(self.at.epoch), maxlen=0)
            self._begin(self.at.epoch + 1)
        self._pass_over(itertools.islice(self.coming, position.step))

    def _pass_over(self, batches: Iterable[Rows]) -> None:
        for rows in batches:
            self.largest = max(self.largest, rows.size)

    def _placed(self, rows: Rows) -> Rows:
        config, mesh = self.config, self.config.mesh
        is_share = self.options.per_process and devices.spans_processes(mesh)
        if is_share and not self._can_stay_where_it_is(rows):
            rows, is_share = shares.joined(rows, mesh) or rows, False
        with devices.failing_together(mesh):
            rows = self._at_one_scale(rows)
            if config.fills:
                rows = with_common_length(config.task, self.setup.trained, rows, self.first)
            if config.fills and not is_share:
                self.largest = max(self.largest, rows.size)
                size = batching.filled_size(rows.size, self.first.size, self.largest)
                rows = batching.filled(rows, devices.round_up(size, mesh))
            self.setup.check(rows)
        if is_share:
            return devices.place_shares(rows.ready(), mesh)
        is_even = not rows.size % devices.shares(mesh) and not rows.is_ragged
        return devices.place(rows.ready(), mesh, devices.SPLIT if is_even else devices.WHOLE)

    def _can_stay_where_it_is(self, share: Rows) -> bool:
        """Whether each process's share goes straight to its own devices."""
        if share.is_ragged:
            raise ValueError("per_process cannot join batches whose arrays differ in length.")
        local = devices.local_shares(self.config.mesh)
        has_own_scale = any(devices.gather(share.exponent is not None, self.config.mesh))
        return bool(local) and not share.size % local and not has_own_scale

    def _at_one_scale(self, rows: Rows) -> Rows:
        """Extreme weights come divided by a power of 2, which must be the same for all batches."""
        exponent = int(rows.exponent or 0)
        if self.exponent is None and (rows.weights is None or np.any(rows.weights)):
            self.exponent = exponent
        if self.exponent in (exponent, None):
            return rows
        weights = np.ones(rows.size) if rows.weights is None else np.asarray(rows.weights, float)
        return rows._replace(weights=shifted(weights, (self.exponent or 0) - exponent))

    def _validation_batches(self, epoch: int) -> Iterator[Rows]:
        source = self.validation
        source = source(self.loader.earlier_epochs + epoch) if _is_function(source) else source
        batches = checked_batches(source, self.config.task)
        if self.options.per_process and devices.spans_processes(self.config.mesh):
            return shares.of_all_processes(batches, self.config.mesh)
        return shares.in_step(batches, self.config.mesh)

    def validate(self, carry: Carry, epoch: int) -> totals.Total | None:
        if self.validation is None or self.validation_rows is not None:
            return self._validate_rows(carry, epoch)
        config, trained = self.config, epochs.for_validation(self.config, carry)
        with user_code.validating(self.options):
            batches = self._validation_batches(epoch)
            total = tally_batches(config.task, self.setup.target, trained, batches)
            if total is None or not total.sums["loss"]["loss"].weight:
                raise ValueError("the batches hold no rows of weight above 0, or are used up.")
        return total
