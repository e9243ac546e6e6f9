"""`Chunk`: the work that the host hands to the device in one call.

The host decides which rows each step takes and where each report falls. Epochs and steps, arrays
and loaders differ only in how a generator fills the chunks.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core.types import AnyArray, Array, PyTree
from jaxnn._data.rows import Rows
from jaxnn._engine.task import MetricSums
from jaxnn._training.gradients import Halves
from jaxnn._training.run import Position

NO_REPORT, REPORT, REPORT_WITHOUT_VALIDATION = range(3)


class Dataset(NamedTuple):
    """Rows on the device. With `numbers`, only those of them, so that folds can share one copy."""

    rows: Rows
    numbers: Array | None = None

    def take(self, index: Array) -> Rows:
        index = index if self.numbers is None else self.numbers[index]
        return self.rows.map(lambda array: array.at[index].get(mode="promise_in_bounds"))

    def whole(self) -> Rows:
        return self.rows if self.numbers is None else Dataset(self.rows).take(self.numbers)


class Segments(NamedTuple):
    """The schedule of a chunk. A segment is a stretch of steps that may end in a report.

    The arrays have a fixed length, of which `count` entries are used, so that one compiled function
    serves every schedule.
    """

    first: AnyArray  # The step at which the first segment starts.
    count: AnyArray
    bounds: AnyArray = (
        None  # Segment j has the steps from bounds[j] to bounds[j + 1]. None: one each.
    )
    ends_short: AnyArray = None  # Whether its last batch is the short one at the end of an epoch.
    reports: AnyArray = None  # Which kind of report follows it. None with `bounds`: none does.


class Amount(NamedTuple):
    """How much a chunk holds. Only the host reads this."""

    steps: int = 0
    rows: int = 0
    reports: tuple[int, ...] = ()  # The segments that end in one.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        *("positions", "data", "index", "batch_sizes", "segments"),
        *("held_out", "validation_sums", "weight_exponent", "halves"),
    ],
    meta_fields=["short_batch", "validates"],
    drop_fields=["amount"],
)
@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some training steps and reports. Without `segments`, it is one step, or else one report."""

    positions: AnyArray  # (steps + 1, 3): the `Position` before each step, and after the last.
    data: Dataset | None = None
    # For each step, the numbers of its rows in `data`, or the number of its batch if `data` is a
    # stack of batches. None: each step takes all of `data`.
    index: Array | None = None
    batch_sizes: AnyArray = None  # For each step, the rows that are no padding. None: all.
    short_batch: int = 0  # The rows of an epoch's last batch, if that is not padded to full size.
    segments: Segments | None = None
    validates: bool = False  # Whether a report here may need one of the next two.
    held_out: Dataset | None = None  # The validation data, if it fits on the device.
    validation_sums: MetricSums | None = None  # Otherwise, what the host has added up for it.
    weight_exponent: AnyArray = None  # The validation weights were divided by 2 to this power.
    halves: Halves = None  # For one step, the gradients that two threads have computed.
    amount: Amount = dataclasses.field(default_factory=Amount)

    @property
    def validation_inputs(self) -> tuple[PyTree, AnyArray]:
        return self.held_out or self.validation_sums, self.weight_exponent

    def batch(self, step: AnyArray, mesh: Mesh | None = None, *, is_short: bool = False) -> Rows:
        assert self.data is not None
        if self.index is None:
            return self.data.whole()
        index = self.index[step]
        batch = self.data.take(devices.shard_rows(index, mesh if index.ndim else None))
        if self.batch_sizes is not None:
            return batch._replace(real=jnp.arange(batch.size) < self.batch_sizes[step])
        return batch.cut(0, self.short_batch) if is_short else batch


def report_chunk(position: Position, *, validates: bool) -> Chunk:
    return Chunk(np.array([position], np.int32), validates=validates, amount=Amount(reports=(0,)))


@dataclasses.dataclass
class Pace:
    """The most steps in the next chunk. The driver adjusts it to how long a step takes."""

    steps: int = 1
