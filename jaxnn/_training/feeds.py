"""How data reaches the loop: it is all on the device, or the host sends it block by block."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxnn._backend import devices, layouts, tuning
from jaxnn._backend.cpu import threads
from jaxnn._core.arrays import narrow, structs
from jaxnn._core.types import Leaf, PyTree
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine.route import Route
from jaxnn._evaluation import totals
from jaxnn._training import loop
from jaxnn._training.carry import Carry, Constants, LoopConfig, with_frozen

History = dict[str, np.ndarray]  # The epoch axis is the first.


class Position(NamedTuple):
    epoch: int
    step: int  # Within the epoch.


class Advance(NamedTuple):
    carry: Carry
    position: Position
    steps: int  # How many were taken.
    history: History  # Of the epochs that ended.


class Feed(Protocol):
    def advance(self, carry: Carry, constants: Constants, start: Position, budget: int) -> Advance:
        """Takes up to `budget` steps."""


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
    if exponent and "confusion_matrix" in (metric.name for metric in config.task.named_metrics):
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
        self.program = loop.advance(config)  # Held here, since a sweep may need very many.

    def advance(self, carry: Carry, constants: Constants, start: Position, budget: int) -> Advance:
        carry, more = self.program(
            carry, constants, *self.data, np.array([*start, budget], np.int32)
        )
        epoch, step, history = jax.tree.map(devices.to_host, more)
        ended = int(epoch) - start.epoch
        history = {name: figures[:ended] for name, figures in history.items()}
        return Advance(
            carry,
            Position(int(epoch), int(step)),
            ended * self.config.steps + int(step) - start.step,
            _in_users_units(self.config, history, self.exponent),
        )


class Block(NamedTuple):
    """What the host sends at once: one batch, or a stack of them with the range still to take."""

    rows: Rows
    span: range | None = None
    route: Route | None = None  # None is that of the loop's config.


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
        self.end_epoch = loop.end_epoch(config)
        self.program_for = functools.cache(functools.partial(_steps_along, config))
        self.position: Position | None = None  # Where `coming` stands.
        self.coming: Iterator[Block] = iter(())
        self.ready: list[Block | None] = []  # At most one that was read ahead. None is the end.

    def advance(self, carry: Carry, constants: Constants, start: Position, budget: int) -> Advance:
        if start != self.position:
            self.coming, self.ready = self.blocks.epoch(carry, start), []
        self.position, taken = None, 0
        while taken < budget:
            block = self.ready.pop() if self.ready else next(self.coming, None)
            if block is None:
                return self._ended(carry, constants, start.epoch, taken)
            carry, count = self._train_on(block, carry, constants, budget - taken)
            taken += count
            if self.prefetch and not self.ready:
                self.ready.append(next(self.coming, None))
            jax.block_until_ready(carry.train_state.step)
        self.position = Position(start.epoch, start.step + taken)
        if start.step + taken == self.config.steps:
            return self._ended(carry, constants, start.epoch, taken)
        failed = loop.has_failed(with_frozen(carry, constants.frozen_params))
        return Advance(carry._replace(failed=failed), self.position, taken, {})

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

    def _ended(self, carry: Carry, constants: Constants, epoch: int, taken: int) -> Advance:
        total = self.validate(with_frozen(carry, constants.frozen_params), epoch)
        sums = total and place_runs(self.config, totals.for_device(total))
        carry, figures = self.end_epoch(carry, constants, sums)
        history = {name: devices.to_host(figure)[None] for name, figure in figures.items()}
        history = _in_users_units(self.config, history, total and total.exponent)
        self.position = None
        return Advance(carry, Position(epoch + 1, 0), taken, history)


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
