"""What jaxnn's files hold. These names are the format, and `migrations.py` reads earlier ones."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

import jax
from jax.sharding import Sharding

from jaxnn._core.types import AnyArray, Json

VERSION = 3
Kind: TypeAlias = Literal["model", "checkpoint"]


class Packing(TypedDict):
    """How to read a tensor whose type safetensors lacks."""

    dtype: NotRequired[str]  # It is stored as bytes, along an extra last axis.
    key: NotRequired[str]  # It holds the bits of random keys of this implementation.


class Envelope(TypedDict):
    """What the record of every file has. The record is JSON, in the metadata's key `jaxnn`."""

    format_version: int
    kind: Kind
    packed: dict[str, Packing]  # By the tensor's name.
    checksum: str | None  # SHA-256 of the rest of the record and of every tensor.


class LayerRecord(TypedDict):
    """The name is under `layer` for a built-in class, and under `custom` for a user's."""

    layer: NotRequired[str]
    custom: NotRequired[str]
    fields: dict[str, Json]  # Scalars, lists and layers.


# None, a tensor's name, or one of {"dict": {...}}, {"list": [...]} and {"tuple": [...]}.
TreeRecord: TypeAlias = Json


class CellsRecord(TypedDict):
    name: str
    position: int
    unit: NotRequired[str]  # Such as "kg" or "%".
    missing: NotRequired[list[str]]  # The cells that mean missing, in place of the usual ones.


class ColumnRecord(CellsRecord):
    categories: list[str] | None  # None: it holds numbers or dates.
    date: NotRequired[list[str]]  # The names of the features that a date gives.
    day_first: NotRequired[bool]


class LabelRecord(CellsRecord):
    classes: list[Json] | None  # None: it holds numbers.


class TableSchema(TypedDict):
    label: LabelRecord | None
    columns: list[ColumnRecord]
    header: bool
    width: int
    delimiter: NotRequired[str]
    decimal: NotRequired[str]  # The decimal mark, if the file showed it.


class ModelRecord(TypedDict):
    model: LayerRecord | None
    params: TreeRecord
    state: TreeRecord
    scaler: TreeRecord
    schema: TableSchema | None
    metadata: Json


class Identity(TypedDict):
    """What tells one run from another."""

    exact: dict[str, Json]  # The data and the options. The keys are the words of a refusal.
    start: list[float] | None  # For each starting array, its norm and four signed sums.
    first_batch: list[str] | None  # For a loader, hashes of that batch's rows.
    environment: dict[str, Json]  # The versions and the back end. The digest holds only for those.
    digest: str  # Of the traced training step and validation.
    example_shapes: list[list[int]]  # Of the batch that was traced.
    example_digest: str  # Of the run's first rows.
    objective: float  # On those rows, at the stored params.
    updates: list[float]  # What the optimizer makes of a fixed gradient, at a few step counts.


class LoaderState(TypedDict):
    """The state of a loader that can store it, after some batch."""

    at: list[int]  # The epoch, and the batches that the loader had given in it.
    loader_pass: int
    states: list[Json]  # One for each process, or one for all.
    largest: int  # The most rows in a batch so far.
    origin: str  # A hash of the first batch that the loader gave.


class LoaderRecord(TypedDict):
    first_epoch: int  # The epochs and the batches that the loader gave to earlier calls.
    first_batch: int
    steps_per_epoch: int | None
    weight_exponent: int | None  # The weights are divided by 2 to this power.
    state: LoaderState | None


class RunRecord(TypedDict):
    """A whole `fit`, or the runs of a sweep that share a model and a fold."""

    identity: Identity
    optimizer: list[str] | None  # The names of the parts of its state.
    opt_state: list[str]  # The names of that state's tensors, in order.
    key_impl: str
    judge: int | None  # With patience, a hash of what decides the best params.
    loader: LoaderRecord | None


class CheckpointRecord(TypedDict):
    runs: list[RunRecord]


def run_prefix(number: int) -> str:
    """After it, a tensor's name is `history/NAME`, or its path in the `Run` of `_training`."""
    return f"runs/{number}/"


Shardings = Mapping[str, Sharding | None]  # By a tensor's name. None is the host.


class StoredRun(NamedTuple):
    record: RunRecord
    shapes: dict[str, jax.ShapeDtypeStruct]  # Of every tensor.
    read: Callable[[Shardings], dict[str, AnyArray]]  # It gives those tensors, placed so.
    notice: str | None = None  # What the user should know before going on from it.


class StoredCheckpoint(NamedTuple):
    """An open checkpoint."""

    records: list[RunRecord]
    shapes: dict[str, jax.ShapeDtypeStruct]
    read: Callable[[Shardings], dict[str, AnyArray]]

    def run(self, number: int) -> StoredRun:
        return self.within(run_prefix(number), self.records[number])

    def within(self, prefix: str, record: RunRecord) -> StoredRun:
        """The tensors whose names begin so, by the rest of their names."""

        def read(shardings: Shardings) -> dict[str, AnyArray]:
            found = self.read({prefix + name: where for name, where in shardings.items()})
            return {name.removeprefix(prefix): tensor for name, tensor in found.items()}

        shapes = {n.removeprefix(prefix): a for n, a in self.shapes.items() if n.startswith(prefix)}
        return StoredRun(record, shapes, read)
