"""Defines `Chunk`, the training steps and reports that the device runs in one compiled call.

A report is one item of the training history: the mean metrics since the previous report, plus the
validation metrics. The host decides which rows (examples) each step trains on and when to report.
So training by epochs or by steps, on arrays or on a loader, differs only in how the chunks are
filled.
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
from jaxnn._training.gradients import HalfBatchSums
from jaxnn._training.run import DataPosition

# What can follow an interval of training steps. These are the values in `Intervals.reports`.
NO_REPORT, REPORT, REPORT_WITHOUT_VALIDATION = range(3)


class DeviceData(NamedTuple):
    """A data set on the device, or a subset of its rows."""

    rows: Rows
    # The rows in the subset, or None for all. Cross-validation folds share one copy of `rows`.
    indices: Array | None = None

    def take(self, index: Array) -> Rows:
        """Returns the subset's rows at `index`, which must be in bounds."""
        index = index if self.indices is None else self.indices[index]
        return self.rows.map(lambda array: array.at[index].get(mode="promise_in_bounds"))

    def all_rows(self) -> Rows:
        """Returns every row of the subset."""
        return self.rows if self.indices is None else DeviceData(self.rows).take(self.indices)


class Intervals(NamedTuple):
    """A chunk's schedule: intervals of consecutive steps, each of which may end in a report.

    The arrays are padded to a fixed length, so that one compiled function serves every schedule.
    They are NumPy arrays on the host, and tracers inside the compiled function.

    Attributes:
        first: The step at which the first interval starts.
        count: The number of intervals in use.
        bounds: Interval `j` covers the steps from `bounds[j]` up to `bounds[j + 1]`. None means
            that each interval is a single step followed by a report.
        ends_short: For each interval, whether it ends with an epoch's smaller last batch.
        reports: For each interval, the kind of report that follows it. If this is None while
            `bounds` is set, the chunk has no reports.
    """

    first: AnyArray
    count: AnyArray
    bounds: AnyArray = None
    ends_short: AnyArray = None
    reports: AnyArray = None


class ChunkSize(NamedTuple):
    """The number of steps, rows and reports in a chunk. Only the host reads this."""

    steps: int = 0
    rows: int = 0
    reports: tuple[int, ...] = ()  # The indices of the intervals that end in a report.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        "positions",
        "data",
        "index",
        "batch_sizes",
        "intervals",
        "validation_data",
        "validation_sums",
        "weight_exponent",
        "halves",
    ],
    meta_fields=["short_batch_size", "validates"],
    drop_fields=["size"],
)
@dataclasses.dataclass(frozen=True)
class Chunk:
    """The training steps and reports of one compiled call.

    A chunk without `intervals` is a single step if it has `data`, and otherwise a single report.

    Attributes:
        positions: The `(epoch, step, row)` in the data before each step and after the last, of
            shape `(steps + 1, 3)`.
        data: The training data.
        index: For each step, the indices of its rows in `data`, or the index of its batch if `data`
            is a stack of batches. None means that each step uses all of `data`.
        batch_sizes: For each step, the number of rows that are not padding. None means no padding.
        short_batch_size: The size of an epoch's last batch if it is smaller and unpadded, else 0.
        intervals: Which steps to take, and after which of them to report.
        validates: Whether a report may need `validation_data` or `validation_sums`.
        validation_data: The validation data, if it fits on the device.
        validation_sums: If that data does not fit, the metric sums that the host accumulated on it.
        weight_exponent: The validation sample weights were divided by `2**weight_exponent`.
        halves: For a single step, the gradients of the two halves of its batch, if two host threads
            have already computed them.
        size: The number of steps, rows and reports. It is not passed to the compiled function.
    """

    positions: AnyArray
    data: DeviceData | None = None
    index: AnyArray = None
    batch_sizes: np.ndarray | None = None
    short_batch_size: int = 0
    intervals: Intervals | None = None
    validates: bool = False
    validation_data: DeviceData | None = None
    validation_sums: MetricSums | None = None
    weight_exponent: np.int32 | None = None
    halves: HalfBatchSums = None
    size: ChunkSize = dataclasses.field(default_factory=ChunkSize)

    @property
    def validation_inputs(self) -> tuple[PyTree, np.int32 | None]:
        """The arguments of the traced validation function, apart from the model's variables."""
        return self.validation_data or self.validation_sums, self.weight_exponent

    def batch(self, step: int | Array, mesh: Mesh | None = None, *, is_short: bool = False) -> Rows:
        """Returns the batch for one of the chunk's steps, sharded over `mesh`."""
        assert self.data is not None
        if self.index is None:
            return self.data.all_rows()
        index = self.index[step]
        batch = self.data.take(devices.shard_rows(index, mesh if index.ndim else None))
        if self.batch_sizes is not None:
            # `real` is false for the padding rows.
            return batch._replace(real=jnp.arange(batch.size) < self.batch_sizes[step])
        return batch.cut(0, self.short_batch_size) if is_short else batch


def make_report_chunk(position: DataPosition, *, validates: bool) -> Chunk:
    """Returns a chunk with one report and no training steps."""
    return Chunk(np.array([position], np.int32), validates=validates, size=ChunkSize(reports=(0,)))


@dataclasses.dataclass
class StepLimit:
    """The maximum number of steps in the next chunk. `driver.py` adapts it to the step time."""

    steps: int = 1
