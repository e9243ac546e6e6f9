"""The schema of jaxnn's model files and checkpoints.

A file holds named tensors and one JSON object, called the record. The `TypedDict`s below describe
that record. Their keys are the file format, so they cannot be renamed without a new `VERSION`.
`migrations.py` reads the earlier versions. A run is the training of one model, and a sweep trains
many runs at once.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

import jax
from jax.sharding import Sharding

from jaxnn._core.types import Json, NumpyOrJaxArray

VERSION = 3
FileKind: TypeAlias = Literal["model", "checkpoint"]


class Packing(TypedDict):
    """How a tensor is encoded if safetensors does not support its dtype."""

    dtype: NotRequired[str]  # The real dtype. The tensor is stored as bytes on an extra last axis.
    key: NotRequired[str]  # If the tensor holds the data of random keys, their PRNG implementation.


class CommonFields(TypedDict):
    """The fields in every file's record, which is stored under the metadata key `jaxnn`."""

    format_version: int
    kind: FileKind
    packed: dict[str, Packing]  # By tensor name.
    checksum: str | None  # SHA-256 of the rest of the record and of every tensor.


class LayerRecord(TypedDict):
    """One layer. Its class name is under `layer` if it is built in, and else under `custom`."""

    layer: NotRequired[str]
    custom: NotRequired[str]
    fields: dict[str, Json]  # Scalars, lists and nested layers.


# A pytree as JSON: None, a tensor's name, {"dict": {...}}, {"list": [...]} or {"tuple": [...]}.
TreeRecord: TypeAlias = Json


class BaseColumnRecord(TypedDict):
    """The fields that a table's feature columns and its label column have in common."""

    name: str
    position: int  # The column's index in the table.
    unit: NotRequired[str]  # Such as "kg" or "%".
    missing: NotRequired[list[str]]  # The strings that mean "missing", replacing the defaults.
    not_missing: NotRequired[list[str]]  # The defaults, such as "NA", that are categories here.


class ColumnRecord(BaseColumnRecord):
    """A feature column of a table."""

    categories: list[str] | None  # None if the column holds numbers or dates.
    date: NotRequired[list[str]]  # The names of the features that are derived from a date.
    day_first: NotRequired[bool]  # Whether dates give the day before the month.


class LabelRecord(BaseColumnRecord):
    """The label column of a table."""

    classes: list[Json] | None  # None if the label is a number to predict.


class TableSchema(TypedDict):
    """How `read_table` parsed a table, so that new data can be parsed in the same way."""

    label: LabelRecord | None
    columns: list[ColumnRecord]
    header: bool  # Whether the first line has the column names.
    width: int  # The number of columns in the table.
    delimiter: NotRequired[str]
    decimal: NotRequired[str]  # The decimal mark, if it could be inferred from the file.


class ModelRecord(TypedDict):
    """The record of a model file, with one field for each argument of `save`."""

    model: LayerRecord | None
    params: TreeRecord
    state: TreeRecord
    scaler: TreeRecord  # The statistics with which `standardize` scales the inputs.
    schema: TableSchema | None
    metadata: Json


class Identity(TypedDict):
    """Fingerprints of a training run, which keep a different run from resuming its checkpoint.

    Attributes:
        exact: The options and data hashes that must match exactly. An error message quotes the key
            of the entry that differs.
        start: A fingerprint of the initial params and state: each array's norm, and four sums of
            its elements with different patterns of signs.
        first_batch: With a data loader, hashes of the rows of its first batch.
        environment: The library versions and the back end. `digest` is compared only if these
            match. Otherwise `objective` and `updates` are compared instead.
        digest: A hash of the jaxpr of one training step and of validation.
        example_shapes: The shapes of the batch with which that jaxpr was traced.
        example_digest: A hash of the first few training examples.
        objective: The training objective on those examples, at the stored params.
        updates: The optimizer's updates for a fixed gradient, at a few step counts.
        extremes: For "loss" and "optimizer", results for outputs and gradients from tiny to huge,
            which reach thresholds that the examples do not. A result that is not finite is 0. For
            "penalty", its value at fixed params. Some checkpoints lack this field.
    """

    exact: dict[str, Json]
    start: list[float] | None
    first_batch: list[str] | None
    environment: dict[str, Json]
    digest: str
    example_shapes: list[list[int]]
    example_digest: str
    objective: float
    updates: list[float]
    extremes: NotRequired[dict[str, list[float]]]


class LoaderState(TypedDict):
    """The saved position of a data loader that supports saving and restoring its state."""

    at: list[int]  # [epoch, number of batches that the loader had yielded in that epoch]
    loader_pass: int  # The index of the current pass over the loader.
    states: list[Json]  # The loader's own state: one per process, or a single one for all.
    largest: int  # The size of the largest batch so far.
    origin: str  # A hash of the first batch that the loader yielded.


class LoaderRecord(TypedDict):
    """What `fit_batches` needs in order to resume reading from a data loader."""

    first_epoch: int  # The number of epochs that earlier training calls consumed.
    first_batch: int  # The number of batches that earlier training calls consumed.
    steps_per_epoch: int | None
    weight_exponent: int | None  # Sample weights are divided by 2 to this power.
    state: LoaderState | None
    batch_size: NotRequired[int | None]  # Summed over the processes. None if the sizes vary.


class RunRecord(TypedDict):
    """One call of `fit`, or the runs of a sweep that share a model and a cross-validation fold."""

    identity: Identity
    optimizer: list[str] | None  # The names of the components of the optimizer's state.
    opt_state: list[str]  # The names of that state's tensors, in leaf order.
    key_impl: str  # The PRNG implementation.
    judge: int | None  # With early stopping, a hash of the criterion that picks the best params.
    loader: LoaderRecord | None


class CheckpointRecord(TypedDict):
    """The record of a checkpoint."""

    runs: list[RunRecord]


def run_prefix(index: int) -> str:
    """Returns the prefix of the tensor names of one run in a checkpoint.

    The rest of a name is `history/NAME`, or the tensor's path in the pytree of training state.
    """
    return f"runs/{index}/"


# Where to place each tensor, by name. None means a NumPy array on the host.
Shardings = Mapping[str, Sharding | None]
# Reads the tensors whose names are the keys of a `Shardings`, and places each one accordingly.
ReadFn = Callable[[Shardings], dict[str, Any]]


class StoredRun(NamedTuple):
    """One run of an open checkpoint, whose tensors are read on demand."""

    record: RunRecord
    shapes: dict[str, jax.ShapeDtypeStruct]  # By tensor name.
    read: ReadFn
    notice: str | None = None  # A warning to show before training resumes from this run.


class StoredCheckpoint(NamedTuple):
    """An open checkpoint, whose tensors are read on demand."""

    records: list[RunRecord]
    shapes: dict[str, jax.ShapeDtypeStruct]  # By tensor name.
    read: ReadFn

    def get_run(self, index: int) -> StoredRun:
        return self.select_prefix(run_prefix(index), self.records[index])

    def select_prefix(self, prefix: str, record: RunRecord) -> StoredRun:
        """Returns a run of the tensors whose names start with `prefix`, named without it."""

        def read(shardings: Shardings) -> dict[str, NumpyOrJaxArray]:
            tensors = self.read({prefix + name: sharding for name, sharding in shardings.items()})
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

        shapes = {
            name.removeprefix(prefix): shape
            for name, shape in self.shapes.items()
            if name.startswith(prefix)
        }
        return StoredRun(record, shapes, read)
