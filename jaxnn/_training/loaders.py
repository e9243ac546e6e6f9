"""The user's batches for `fit_batches`: resumed, checked, filled up and placed."""

import collections
import functools
import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sized

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.errors import naming
from jaxnn._core.types import Json, Unchecked
from jaxnn._core.weights import shifted
from jaxnn._data import batches as batching
from jaxnn._data import shares
from jaxnn._data.rows import Rows, as_batch, is_one_batch
from jaxnn._evaluation import totals
from jaxnn._evaluation.evaluate_batches import checked_batches, tally_batches, with_common_length
from jaxnn._files.formats import Bookmark, JobRecord
from jaxnn._model.structure import promises
from jaxnn._training import epochs, feeds, user_code
from jaxnn._training.carry import Carry
from jaxnn._training.feeds import Block, Position, Reached
from jaxnn._training.setup import Setup
from jaxnn._training.sources import Batches, Place, Source, is_function, require_batches, row_hashes

_MOST_HASHES = 4096  # Of the first batch's rows, in a checkpoint.


class LoaderBlocks:
    """A loader's batches as the host feed takes them. Making one reads and checks the first.

    Attributes:
        start: Where the run begins. After a `TrainState`, that may be within an epoch.
    """

    def __init__(self, batches: Batches, setup: Setup) -> None:
        self.setup, self.options = setup, setup.options
        self.source = Source(batches, self.options, ragged=promises(setup.task.body).mixes_rows)
        self.source.begin_after(setup.progress("epoch") or 0, setup.progress("batches") or 0)
        self.exponent = setup.progress("weight_exponent")  # Set by the first live batch.
        self.largest = 0  # The most rows in a batch so far.
        self._steps = 0  # How many of this run's steps lie before `coming`, once it is resumed.
        self.coming: Iterator[Rows]
        self._read_first()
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
        self.start = self._after_the_earlier_run()

    def _read_first(self) -> None:
        self._begin(0)
        self.first = next(self.coming)
        self.coming = itertools.chain([self.first], self.coming)
        vars(self).pop("first_hashes", None)

    @functools.cached_property
    def first_hashes(self) -> list[str]:
        """Of the first batch's rows. They do not depend on how processes share it."""
        every = devices.gather(row_hashes(self.first), self.setup.mesh)
        return sorted(set(itertools.chain(*every)))[:_MOST_HASHES]

    def gives_rows(self, hashes: list[str]) -> bool:
        """Whether the first batch has these rows. A loader that shuffles may give them later."""
        if hashes == self.first_hashes or not isinstance(self.source.batches, Sized):
            return hashes == self.first_hashes
        missing = set(hashes)
        for rows in self.source.one_pass(self.source.earlier_epochs):
            if not (missing := missing.difference(row_hashes(rows))):
                break
        self.source.begin_after(self.source.earlier_epochs, self.source.earlier_batches)
        self._begin(0)
        return not set.intersection(*devices.gather(missing, self.setup.mesh))

    def _after_the_earlier_run(self) -> Position:
        """An iterator is taken where it stands, unless it is the earlier run's from its start."""
        bookmark, source = self.setup.bookmark(), self.source
        step = 0 if source.is_iterator else self.setup.progress("epoch_step") or 0
        is_within_a_pass = step or source.is_endless
        if bookmark and (
            bookmark["origin"] == self._origin if source.is_iterator else is_within_a_pass
        ):
            self._go_to(bookmark, Position(0, step))
        if step and not self.config.counts_steps:  # The first epoch must not be an empty rest.
            self._skip_to(Position(0, step))
            if (following := next(self.coming, None)) is None:
                source.earlier_epochs += 1
                source.earlier_batches += source.steps or 0 if source.is_endless else 0
                self._begin(0)
                return Position(0, 0)
            self.coming = itertools.chain([following], self.coming)
        self._steps = self.at.step - step
        return Position(0, step)

    @property
    def _origin(self) -> str:
        return hashlib.sha256("".join(self.first_hashes).encode()).hexdigest()[:16]

    def _go_to(self, bookmark: Bookmark, at: Position) -> bool:
        """False if the shares of the processes are others now. The batches are then drawn again."""
        states, mesh = bookmark["states"], self.setup.mesh
        mine = jax.process_index() if len(states) > 1 else 0
        if len(states) != (devices.processes(mesh) if self.options.per_process else 1):
            return False
        self._begin(*at, Place(bookmark["loader_pass"], states[mine]))
        self.largest = bookmark["largest"]
        return True

    def stored(self, reached: Reached) -> dict[str, Json]:
        """What a checkpoint needs to go on from there. Every process must ask."""
        source = self.source
        record: dict[str, Json] = {
            "weight_exponent": self.exponent,
            "stream_start": [source.earlier_epochs, source.earlier_batches],
        }
        if isinstance(reached.bookmark, dict):  # No batch was drawn since it was read.
            return record | {"bookmark": reached.bookmark}
        if all(every := devices.gather(reached.bookmark, self.setup.mesh)):
            at, place, largest = every[0]
            states = [one[1].state for one in (every if self.options.per_process else every[:1])]
            record["bookmark"] = Bookmark(
                at=list(at),
                loader_pass=place.loader_pass,
                states=states,
                largest=largest,
                origin=self._origin,
            )
        return record

    def _checked_validation(self, validation: Unchecked) -> Unchecked:
        if is_one_batch(validation) and self.options.per_process:
            with devices.failing_together(self.setup.mesh):
                rows = as_batch("validation", validation, ragged=self.source.ragged)
            # Each process may pass the whole of it, or its own share.
            if len(set(devices.gather(pickle.dumps(rows.map(np.array)), self.setup.mesh))) > 1:
                return tuple((shares.joined(rows, self.setup.mesh) or rows).as_given())
        elif isinstance(validation, Iterator) and self.options.entries > 1:
            raise ValueError(
                "validation is an iterator, but it is read more than once. Pass a list."
            )
        elif validation is not None and not is_one_batch(validation):
            require_batches("validation", validation)
        return validation

    def _begin(self, epoch: int, step: int = 0, place: Place | None = None) -> None:
        self.at = Position(epoch, step)
        self.coming = shares.in_step(self.source.epoch(epoch, step, place), self.setup.mesh)

    def take_up(self, record: JobRecord) -> None:
        """Takes what a checkpoint says of the run before it, which the start may contradict."""
        source, earlier = self.source, record.get("stream_start", [0, 0])
        if earlier != [source.earlier_epochs, source.earlier_batches]:
            source.begin_after(earlier[0], earlier[1])
            if not source.is_iterator:
                self._read_first()

    def resume(self, record: JobRecord) -> None:
        self.exponent, bookmark = record["weight_exponent"], record.get("bookmark")
        if bookmark and self._go_to(bookmark, Position(*bookmark["at"])):
            self._steps = record.get("steps", 0)

    def epoch(self, carry: Carry, start: Position) -> Iterator[Block]:
        if is_function(self.source.batches) and not (start.step and self.at == start):
            # A resumed run does not read the earlier epochs, and must fill batches the same way.
            self.largest = self.first.size
        self._skip_to(start)
        for step, rows in enumerate(self.coming, start.step):
            count = rows.size * (
                devices.processes(self.setup.mesh) if self.options.per_process else 1
            )
            with naming(f"in batch {step} of epoch {start.epoch}"):
                rows = self._placed(rows)
                route, place = self.setup.decide(rows).route, self.source.place
            bookmark = place and (Position(start.epoch, step + 1), place, self.largest)
            yield Block(rows, route=route, size=count, bookmark=bookmark)
        self._begin(start.epoch + 1)

    def _skip_to(self, position: Position) -> None:
        """After a checkpoint, draws what the earlier process drew, so that the source agrees."""
        if is_function(self.source.batches) and self.at.epoch < position.epoch:
            self._begin(position.epoch)
        while self.at.epoch < position.epoch:
            self._pass_over(self.coming)
            if not self.config.counts_steps:
                self._pass_over_validation()
            self._begin(self.at.epoch + 1)
        self._pass_over(itertools.islice(self.coming, max(0, position.step - self.at.step)))
        self.at = position

    def _pass_over(self, batches: Iterable[Rows]) -> None:
        for rows in batches:
            self.largest = max(self.largest, rows.size)
            self._steps += 1
            every = self.options.validate_every
            if every and self._steps > 0 and not self._steps % every:
                self._pass_over_validation()

    def _pass_over_validation(self) -> None:
        """It may share the source's generator of random numbers."""
        if self.validation is not None and self.validation_rows is None:
            collections.deque(self._validation_batches(self.at.epoch), maxlen=0)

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
        source = source(self.source.earlier_epochs + epoch) if is_function(source) else source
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
            if total is None or not total.sums["loss"]["loss"].weight.any():
                raise ValueError("the batches hold no rows of weight above 0, or are used up.")
        return total
