"""What jaxnn's files hold. These names are the format: no private name of the code is.

A field that is added later needs a default, which `upgraded` gives to the files that lack it.
"""

from typing import Literal, NotRequired, TypeAlias, TypedDict

from jaxnn._core.types import Json

VERSION = 2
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
    """What tells one run from another. The keys within are the words of a refusal."""

    exact: dict[str, Json]  # The data and the options.
    start: list[float]  # Sums of the sizes of the starting params and state.
    start_positive: list[float] | None  # The same for their positive parts.
    start_signed: NotRequired[list[float]]  # For each array, its norm and four signed sums.
    first_batch: NotRequired[list[str]]  # For a stream, hashes of that batch's rows.
    environment: dict[str, Json] | None  # Where the digests were made. They hold only there.
    digests: dict[str, str]  # Of each traced function.
    probes: dict[str, list[float]]  # What the functions give on fixed inputs.
    example: list[list[int]] | None  # For a stream, the shapes at which they were tried.


class Bookmark(TypedDict):
    """Where a loader that keeps its own position stood after some batch."""

    at: list[int]  # The epoch, and the batches that it had given.
    loader_pass: int
    states: list[Json]  # One for each process, or one for all.
    largest: int  # The most rows in a batch so far.
    origin: str  # A hash of the first batch that the loader gave.


class JobRecord(TypedDict):
    """Runs that train together: a whole `fit`, or one model and fold of a sweep."""

    identity: NotRequired[Identity]  # Every file has it.
    epoch: int  # The completed epochs.
    step: int  # The completed steps of the next one.
    weight_exponent: int | None  # A stream's weights are divided by 2 to this power.
    # The epochs and the batches that a stream gave to the run that this one went on from.
    stream_start: NotRequired[list[int]]
    bookmark: NotRequired[Bookmark]
    # For a run by steps: the history's entries, the steps of this run, and those before it.
    entries: NotRequired[int]
    steps: NotRequired[int]
    earlier_steps: NotRequired[int]
    judge: NotRequired[int]  # With patience, a hash of what decides the best params.
    optimizer: NotRequired[list[str]]  # The names of its state's parts.
    key_impl: NotRequired[str]


class CheckpointRecord(TypedDict):
    jobs: list[JobRecord]


# A job's tensors are `history/NAME`, and `PART/I` for leaf I of each of these parts. Positions,
# unlike field names, outlast a renaming in optax. Job N above 0 has `jobN/` in front.
RUN_PARTS = (
    *("params", "state", "opt_state", "key", "step", "shuffle_key", "setting", "best"),
    *("best_loss", "best_epoch", "epochs_run", "epoch_loss", "stopped", "failed"),
    # Each of these is empty unless the run needs it.
    *("epoch_terms", "first_epoch", "average", "weights_seen", "evaluation_state"),
    *("rounding", "skips"),
)
# The entries of `exact` that a file has only where they differ from these.
OPTION_DEFAULTS: dict[str, Json] = {
    "monitor": None,
    "min_delta": 0.0,
    "ema": None,
    "micro_batch_size": None,
    "drop_last": False,
    "use of augment": False,
    "steps_per_epoch": None,
    "report_every": None,
    "validate_every": None,
    "use of after_step": False,
    "set of tracked figures": [],
}


def upgraded(record: Json) -> Json:
    """A record of any released version, as one of the current version."""
    if record["format_version"] == 1:
        record = record | {"packed": {}, "checksum": None}
        if record["kind"] == "checkpoint":
            new: Json = {
                "start_positive": None,
                "environment": None,
                "digests": {},
                "example": None,
            }
            job = {name: record[name] for name in ("epoch", "step")} | {"weight_exponent": None}
            record |= {"jobs": [job | {"identity": record["identity"] | new}]}
    return record
