"""How data reaches the loop: it is all on the device, or the host sends it block by block."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxnn._backend import devices, layouts, tuning
from jaxnn._backend.cpu import threads
from jaxnn._core.arrays import narrow, structs
from jaxnn._core.types import Leaf, PyTree, Unchecked
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine.route import Route
from jaxnn._evaluation import totals
from jaxnn._training import loop
from jaxnn._training.carry import Carry, Constants, LoopConfig, with_frozen

History = dict[str, np.ndarray]  # The axis of entries is the first.


class Position(NamedTuple):
    epoch: int
    step: int  # Within the epoch.


class Reached(NamedTuple):
    """How far a run has come."""

    entries: int  # Of the history.
    position: Position  # In the data.
    steps: int = 0  # Only a run by steps counts them.
    bookmark: Unchecked = None


class Advance(NamedTuple):
    carry: Carry
    position: Position
    steps: int  # How many were taken.
    history: History  # Of the epochs that ended, unless the run counts steps.
    rows: int = 0  # In those steps.
    bookmark: Unchecked = None  # Where a loader stood after the last of them.


class Feed(Protocol):
    def advance(
        self, carry: Carry, constants: Constants, start: Position, budget: int, reads_on: bool
    ) -> Advance:
        """Takes up to `budget` steps. Only if it `reads_on` may it draw a batch beyond them."""

    def validate(self, carry: Carry, epoch: int, /) -> totals.Total | None:
        """The statistics of the validation data. The carry has its frozen params."""


def end_entry(
    config: LoopConfig, carry: Carry, constants: Constants, validation: totals.Total | None
) -> tuple[Carry, History]:
    sums = validation and place_runs(config, totals.for_device(validation))
    carry, figures = loop.end_epoch(config)(carry, constants, sums)
    history = {name: devices.to_host(figure)[None] for name, figure in figures.items()}
    return carry, _in_users_units(config, history, validation and validation.exponent)


def _rows_before(config: LoopConfig, position: Position) -> int:
    each_epoch = min(config.rows, config.steps * config.batch)
    return position.epoch * each_epoch + min(each_epoch, position.step * config.batch)


def for_arrays(config: LoopConfig, train: Rows, validation: Rows | None) -> Feed:
    if config.objective.route.in_two_threads or not fits_the_device(config, train, validation):
        return host_feed(config, train, validation)
    return DeviceFeed(
        config,
        loop.Data(place_for_training(config, train)),
        validation and loop.Data(place_for_validation(config, validation)),
        validation and validation.exponent,
    )


def fits_the_device(config: LoopConfig, train: Rows, validation: Rows | None) -> bool:
    """A full batch must go to the device in any case."""
    most = tuning.resident_bytes(devices.free_bytes(config.mesh, train.arrays))
    most = min(devices.gather(most, config.mesh))

    def fits(rows: Rows) -> bool:
        on_host = structs([array for array in rows.arrays if not isinstance(array, jax.Array)])
        return rows.is_ragged or sum(a.size * a.dtype.itemsize for a in on_host) <= most

    return (config.is_full_batch or fits(train)) and (validation is None or fits(validation))


def _pieces(config: LoopConfig, rows: Rows, size: int | None, whole: int) -> Iterator[Rows]:
    for piece in batches.pieces(rows, config.row_mesh, size, whole=whole):
        yield piece if config.row_mesh else devices.place(piece, config.mesh)


def place_for_training(config: LoopConfig, rows: Rows, *, is_drawn_from: bool = False) -> Rows:
    """Where batches are drawn, any device may need any row. A full batch is shared out."""
    is_even = config.fills or not rows.size % devices.shares(config.row_mesh)
    is_split = config.is_full_batch and is_even and not is_drawn_from and not rows.is_ragged
    return next(_pieces(config, rows, rows.size, whole=int(not is_split)))


def _validation_route(config: LoopConfig) -> Route:
    assert config.validation_route is not None
    return config.validation_route


def place_for_validation(config: LoopConfig, rows: Rows) -> Rows:
    return next(_pieces(config, rows, rows.size, whole=int(_validation_route(config).is_unsplit)))


def place_runs(config: LoopConfig, tree: PyTree) -> PyTree:
    """For a tree like the carry, which has a leading axis of runs in a sweep."""
    if config.splits_runs:
        return devices.place(tree, config.mesh, devices.SPLIT)
    return layouts.place(tree, config.layout, config.mesh)


def _in_users_units(config: LoopConfig, history: History, exponent: Leaf) -> History:
    if (
        exponent
        and history
        and "confusion_matrix" in (metric.name for metric in config.task.named_metrics)
    ):
        name = "val_confusion_matrix"
        return history | {name: np.asarray(in_users_units(history[name], exponent))}
    return history


class DeviceFeed:
    """Keeps the data on the device, so that one call can run many epochs.

    `exponent` is that of the validation weights.
    """

    def __init__(
        self, config: LoopConfig, train: loop.Data, validation: loop.Data | None, exponent: Leaf
    ) -> None:
        self.config, self.data, self.exponent = config, (train, validation), exponent
        # Steps and epochs share one program, and so their bits. Only a full batch has no branch
        # at the end of its epochs. It is held here, since a sweep may need very many.
        has_own = config.counts_steps and config.steps == 1
        self.program = loop.advance(dataclasses.replace(config, counts_steps=has_own))

    def advance(
        self, carry: Carry, constants: Constants, start: Position, budget: int, reads_on: bool
    ) -> Advance:
        carry, more = self.program(
            carry, constants, *self.data, np.array([*start, budget], np.int32)
        )
        epoch, step, history = jax.tree.map(devices.to_host, more)
        config, end = self.config, Position(int(epoch), int(step))
        ended = end.epoch - start.epoch
        history = {} if config.counts_steps else {n: each[:ended] for n, each in history.items()}
        return Advance(
            carry,
            end,
            ended * config.steps + end.step - start.step,
            _in_users_units(config, history, self.exponent),
            _rows_before(config, end) - _rows_before(config, start),
        )

    def validate(self, carry: Carry, epoch: int) -> totals.Total | None:
        if (held_out := self.data[1]) is None:
            return None
        sums = loop.validate(self.config)(carry, held_out.whole(), np.int32(0))
        return totals.Total(sums, self.exponent)


class Block(NamedTuple):
    """What the host sends at once: one batch, or a stack of them with the range still to take."""

    rows: Rows
    span: range | None = None
    route: Route | None = None  # None is that of the loop's config.
    size: int = 0  # The real rows of a loader's batch.
    bookmark: Unchecked = None  # Where the loader stood after it.


class Blocks(Protocol):
    def epoch(self, carry: Carry, start: Position) -> Iterator[Block]:
        """The blocks from `start` to the end of its epoch, ready on the device."""


Validate = Callable[[Carry, int], totals.Total | None]  # Of the whole carry and the epoch.


class HostFeed:
    """Sends blocks of batches, from large arrays and from loaders alike.

    A compiled call returns before the device has finished. So with `prefetch`, the host reads the
    next block in that time, with no thread of its own.
    """

    def __init__(
        self, config: LoopConfig, blocks: Blocks, validate: Validate, prefetch: bool = True
    ) -> None:
        self.config, self.blocks, self.validate, self.prefetch = config, blocks, validate, prefetch
        self.program_for = functools.cache(functools.partial(_steps_along, config))
        self.position: Position | None = None  # Where `coming` stands.
        self.coming: Iterator[Block] = iter(())
        # At most one that was read ahead. None is the epoch's end, and an error is the loader's.
        self.ready: list[Block | BaseException | None] = []

    def advance(
        self, carry: Carry, constants: Constants, start: Position, budget: int, reads_on: bool
    ) -> Advance:
        if start != self.position:
            self.coming, self.ready = self.blocks.epoch(carry, start), []
        config, self.position, has_ended = self.config, None, False
        taken, rows, bookmark = 0, 0, None
        while taken < budget:
            block = self.ready.pop() if self.ready else self._read()
            if isinstance(block, BaseException):
                if not taken:
                    raise block
                self.ready.append(block)  # The steps so far are handed over first.
                break
            if has_ended := block is None:
                break
            assert block is not None
            carry, count = self._train_on(block, carry, constants, budget - taken)
            taken, rows, bookmark = taken + count, rows + block.size, block.bookmark
            if self.prefetch and not self.ready and (reads_on or taken < budget):
                self.ready.append(self._read())
            jax.block_until_ready(carry.train_state.step)
        end, history = Position(start.epoch, start.step + taken), History()
        rows = rows or _rows_before(config, end) - _rows_before(config, start)
        if has_ended or 0 < end.step == config.steps:
            end = Position(start.epoch + 1, 0)
        else:
            self.position = end
        whole = with_frozen(carry, constants.frozen_params)
        if end.step or config.counts_steps:
            carry = carry._replace(failed=loop.has_failed(whole))
        else:
            carry, history = end_entry(config, carry, constants, self.validate(whole, start.epoch))
        return Advance(carry, end, taken, history, rows, bookmark)

    def _read(self) -> Block | BaseException | None:
        try:
            return next(self.coming, None)
        except (KeyboardInterrupt, Exception) as error:
            return error

    def _train_on(
        self, block: Block, carry: Carry, constants: Constants, most: int
    ) -> tuple[Carry, int]:
        take_steps = self.program_for(block.route or self.config.objective.route)
        if block.span is None:
            return take_steps(carry, constants, block.rows, None)[0], 1
        now, later = block.span[:most], block.span[most:]
        if later:
            self.ready.append(block._replace(span=later))
        span = np.array([now.start, now.stop], np.int32)
        return take_steps(carry, constants, block.rows, span)[0], len(now)


def _steps_along(config: LoopConfig, route: Route) -> Callable[..., tuple[Carry, None]]:
    return (_in_two_threads if route.in_two_threads else loop.take_steps)(config.along(route))


def _in_two_threads(config: LoopConfig) -> Callable[..., tuple[Carry, None]]:
    """What `loop.take_steps` does, with the host in the loop."""
    both_halves, finish = threads.Halves(loop.half_step(config)), loop.finish_step(config)

    def take_steps(
        carry: Carry, constants: Constants, rows: Rows, span: Leaf
    ) -> tuple[Carry, None]:
        for i in [None] if span is None else np.arange(*span, dtype=np.int32):
            carry, _ = finish(carry, constants, rows, i, both_halves(carry, constants, rows, i))
        return carry, None

    return take_steps


def host_feed(config: LoopConfig, train: Rows, validation: Rows | None) -> HostFeed:
    return HostFeed(config, ArrayBlocks(config, train), in_pieces(config, validation))


def in_pieces(config: LoopConfig, validation: Rows | None) -> Validate:
    """Validation on arrays that stay on the host."""
    program = loop.validate(config)

    def validate(carry: Carry, _epoch: int) -> totals.Total | None:
        if validation is None:
            return None
        route = _validation_route(config)
        whole = (route.cut.rows or validation.size) if route.cut.exact else int(route.is_unsplit)
        parts = (
            totals.Total(program(carry, piece, np.int32(number)), int(validation.exponent or 0))
            for number, piece in enumerate(_pieces(config, validation, None, whole))
        )
        return functools.reduce(totals.add, parts, None)

    return validate


class ArrayBlocks:
    """Gathers batches from arrays on the host, in the order that `DeviceFeed` would take them."""

    def __init__(self, config: LoopConfig, train: Rows) -> None:
        self.config = config
        self.train = train.map(devices.off_device)
        self.order_of = functools.cache(functools.partial(loop.row_order, config))

    def epoch(self, carry: Carry, start: Position) -> Iterator[Block]:
        # Copies, since the carry's own arrays are updated in place.
        return self._blocks(carry.shuffle_key.copy(), carry.first_epoch + start.epoch, start.step)

    def _blocks(self, keys: jax.Array, epochs: jax.Array, first_step: int) -> Iterator[Block]:
        config = self.config
        shuffled_at_once = loop.block_steps(config, epochs.size)
        fitting = batches.piece_rows(self.train) // (config.batch * epochs.size)
        size = max(1, min(fitting, shuffled_at_once))
        steps = shuffled_at_once - shuffled_at_once % size
        for first in range(first_step, config.steps, steps):
            order = devices.to_host(self.order_of(steps)(keys, epochs, np.int32(first)))
            for step in range(first, min(first + steps, config.steps), size):
                yield from self._gathered(order[..., step - first : step - first + size, :], step)

    def _gathered(self, order: np.ndarray, first_step: int) -> Iterator[Block]:
        """`order` has the rows of each step on its last axis, after any axis of runs."""
        config, size = self.config, order.shape[-2]
        count = min(size, config.steps - first_step)
        rest = 0 if config.drop_last else config.rows % config.batch
        # Where there is no filler, the last batch has a shape of its own.
        has_short = bool(rest) and not config.fills and first_step + count == config.steps
        real = None
        if config.fills and (rest or config.slots != config.batch):
            steps = np.arange(first_step, first_step + size).clip(max=config.steps - 1)
            real = np.broadcast_to(
                [loop.batch_slots(config, step)[1] for step in steps], order.shape
            )
        if count > has_short:
            yield Block(self._placed(order, real), range(count - has_short))
        if has_short:
            yield Block(self._placed(order[..., count - 1 : count, :rest], None), range(1))

    def _placed(self, order: np.ndarray, real: np.ndarray | None) -> Rows:
        rows = self.train.map(lambda array: narrow(array[order]))._replace(real=real)
        spec = PartitionSpec(*[None] * (order.ndim - 1), devices.AXIS)
        if self.config.splits_runs:
            spec = devices.SPLIT
        elif order.shape[-1] % devices.shares(self.config.mesh):
            spec = devices.WHOLE
        return devices.place(rows, self.config.mesh, spec)
