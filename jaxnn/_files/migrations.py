"""Turns files of formats 1 and 2 into format 3. No other file knows that those formats exist.

In format 2, a checkpoint has `jobs` in the place of `runs`, and counts its position in batches.
Its tensors are `PART/I` for leaf I of each part of a run, with `jobN/` in front from the second run
on. A folder has no checksums. Format 1 has one job at the top of its record, and no checksum.
"""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import AnyArray, Json
from jaxnn._files.formats import (
    Identity,
    LoaderRecord,
    RunRecord,
    Shardings,
    StoredCheckpoint,
    StoredRun,
)

# Each part of a run, with its path in format 3.
_PARTS = {
    **{name: f"learner/train_state/{name}" for name in ("params", "state", "key", "step")},
    **{name: f"learner/{name}" for name in ("average", "weights_seen", "skips")},
    **{name: name for name in ("shuffle_key", "best", "stopped", "first_epoch")},
    "rounding": "learner/train_state/rounding",
    "setting": "learner/hyperparams",
    "evaluation_state": "learner/average_state",
    "best_loss": "best_value",
    "best_epoch": "best_report",
    "epochs_run": "reports",
    "failed": "diverged",
    "epoch_loss": "sums/loss",
    "epoch_terms": "sums",
}
_LATER_PARTS = ("first_epoch", "rounding", "skips")  # Where a file lacks them, they are zero.
# The exact fields that a file has only where they differ from these.
_OPTION_DEFAULTS = {
    **dict.fromkeys(("monitor", "ema", "micro_batch_size", "steps_per_epoch")),
    **dict.fromkeys(("report_every", "validate_every")),
    **dict.fromkeys(("drop_last", "use of augment", "use of after_step"), False),
    "min_delta": 0.0,
}
_NOTICE = (
    "was written by an earlier jaxnn, so only its data, options and architecture were compared. A "
    "change in your own layers, the loss or the optimizer goes unnoticed."
)


def has_checksum(record: Json, *, in_folder: bool = False) -> bool:
    return bool(record["format_version"] > (2 if in_folder else 1))


def upgraded(record: Json) -> Json:
    """The record of any file or folder, as one of format 3."""
    if record["format_version"] == 1:
        record = record | {"packed": {}}
        if record["kind"] == "checkpoint":
            record |= {"jobs": [{name: record[name] for name in ("epoch", "step", "identity")}]}
    if record["format_version"] > 2:
        return record
    if record.get("kind") == "model":
        return record | {"params": _with_renamed_loader_state(record["params"])}
    return record | {"runs": list(map(_run_record, record["jobs"]))}


def _with_renamed_loader_state(tree: Json, is_progress: bool = False) -> Json:
    """A saved `TrainState` had its loader's state under `progress["bookmark"]`."""
    if not isinstance(tree, dict):
        return tree
    ((kind, items),) = tree.items()
    if kind != "dict":
        return {kind: list(map(_with_renamed_loader_state, items))}
    names = {"bookmark": "loader_state"} if is_progress else {}
    is_train_state = {"opt_state", "step", "progress"} <= items.keys()
    return {
        kind: {
            names.get(key, key): _with_renamed_loader_state(
                item, is_train_state and key == "progress"
            )
            for key, item in items.items()
        }
    }


def _run_record(job: Json) -> Json:
    old = job["identity"]
    exact = _OPTION_DEFAULTS | old["exact"]
    exact["set of tracked metrics"] = exact.pop("set of tracked figures", [])
    identity = Identity(
        exact=exact,
        start=old.get("start_signed"),
        first_batch=old.get("first_batch"),
        environment={},
        digest="",
        example_shapes=[],
        example_digest="",
        objective=float("nan"),
        updates=[],
    )
    first_epoch, first_batch = job.get("stream_start", [0, 0])
    loader = LoaderRecord(
        first_epoch=first_epoch,
        first_batch=first_batch,
        steps_per_epoch=exact["steps_per_epoch"],
        weight_exponent=job.get("weight_exponent"),
        state=job.get("bookmark"),
    )
    record = RunRecord(
        identity=identity,
        optimizer=job.get("optimizer"),
        opt_state=[],
        key_impl=job.get("key_impl", "rbg" if np.shape(exact["key"])[-1] == 4 else "threefry2x32"),
        judge=job.get("judge"),
        loader=None if exact["batch_size"] else loader,
    )
    return record | {"job": job}


def open_run(
    file: StoredCheckpoint,
    number: int,
    expected: Mapping[str, AnyArray],
    exact: dict[str, Json] | None,
) -> StoredRun:
    """One run of a checkpoint of any format.

    Args:
        file: The checkpoint.
        number: Of the run.
        expected: The tensors that the caller expects, in the order of the run's leaves. Earlier
            formats have only numbers, so they take their names from these.
        exact: The caller's exact fields, if it is going to compare them.
    """
    record: Json = file.records[number]
    if "job" not in record:
        return file.run(number)
    old = file.within(f"job{number}/" if number else "", record)
    renamed, made = _tensors(old, expected)
    opt_state = _numbered(old, "opt_state")
    names = [f"learner/train_state/{name}" for name in opt_state]
    renamed |= dict(zip(names, opt_state, strict=True))
    stored = record["identity"]["exact"]
    if np.shape(stored["key"])[1:] == (4,):  # A sweep's rbg keys became threefry keys in each step.
        stored = stored | {"key": _threefry(np.array(stored["key"], np.uint32)).tolist()}
        for name in ("shuffle_key", "learner/train_state/key"):
            if name in renamed:
                made[name] = _threefry(_on_host(old, renamed.pop(name)))
    if exact is not None and stored["model"] == _as_described_before(exact["model"]):
        stored = stored | {"model": exact["model"]}
    record = record | {"identity": record["identity"] | {"exact": stored}, "opt_state": names}
    shapes = {name: old.shapes[source] for name, source in renamed.items()}
    shapes |= {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in made.items()}
    return StoredRun(record, shapes, _reader(old, renamed, made), _NOTICE)


def _tensors(
    old: StoredRun, expected: Mapping[str, AnyArray]
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """By their new names: each stored tensor's old name, and the tensors that are made here."""
    job: Json = old.record["job"]  # type: ignore[typeddict-item]
    renamed = {name: name for name in old.shapes if name.startswith("history/")}
    if "steps" in job:  # It follows from the options.
        renamed.pop("history/step", None)
    made, left = dict[str, np.ndarray](), list(expected)
    for part, path in _PARTS.items():
        names = [name for name in left if f"{name}/".startswith(f"{path}/")]
        left, sources = [name for name in left if name not in set(names)], _numbered(old, part)
        if part == "evaluation_state" and not sources:  # It starts from the statistics that train.
            made |= {
                n: _on_host(old, s) for n, s in zip(names, _numbered(old, "state"), strict=False)
            }
        elif part in _LATER_PARTS and not sources:
            made |= {name: np.zeros(expected[name].shape, expected[name].dtype) for name in names}
        elif len(names) == len(sources):
            renamed |= dict(zip(names, sources, strict=True))
        else:  # The caller finds that these do not fit.
            renamed |= {f"{path}/unexpected {i}": source for i, source in enumerate(sources)}

    epoch, step = int(job["epoch"]), int(job["step"])
    if min(epoch, step, job.get("steps", 0)) < 0:
        raise ValueError("its record is damaged.")
    reports, stopped = (_on_host(old, f"{part}/0") for part in ("epochs_run", "stopped"))
    position = np.array([epoch, step, step * job["identity"]["exact"]["batch_size"]], np.int32)
    if reports.ndim:  # A sweep's runs stop at the end of an epoch, each by itself.
        position = np.where(stopped[:, None], np.outer(reports, [1, 0, 0]), position)
    counts = {"steps": job.get("steps", 0), "first_step": job.get("earlier_steps", 0)}
    made |= {name: np.full(reports.shape, count, np.int32) for name, count in counts.items()}
    return renamed, made | {"position": position.astype(np.int32)}


def _numbered(old: StoredRun, part: str) -> list[str]:
    return [f"{part}/{i}" for i in range(sum(name.startswith(f"{part}/") for name in old.shapes))]


def _on_host(old: StoredRun, name: str) -> np.ndarray:
    return np.array(old.read({name: None})[name])


def _threefry(bits: np.ndarray) -> np.ndarray:
    return bits[..., :2] + np.uint32(2) * bits[..., 2:]


def _reader(
    old: StoredRun, renamed: dict[str, str], made: dict[str, np.ndarray]
) -> Callable[[Shardings], dict[str, AnyArray]]:
    def read(shardings: Shardings) -> dict[str, AnyArray]:
        found = old.read({renamed[name]: to for name, to in shardings.items() if name in renamed})
        tensors = {name: found[renamed[name]] for name in shardings if name in renamed}
        for name in shardings.keys() & made.keys():
            where = shardings[name]
            tensors[name] = devices.put(made[name], where) if where else made[name]
        return tensors

    return read


def _as_described_before(value: Json) -> Json:
    """A model's description as format 2 has it. That left out some of what `hub.load` builds."""
    if not isinstance(value, list):
        return value
    if len(value) != 2 or not isinstance(value[1], dict):
        return list(map(_as_described_before, value))
    name, fields = value
    if name == "_ParallelLogits":
        fields = {"head" if key == "activation" else key: item for key, item in fields.items()}
    later = ["max_length"] if "kv_heads" in fields else []  # That of `Attention`.
    if name in ("Answers", "Classifier") and "layers" in fields:
        name, later = "Sequential", ["problem", "pad_id"]
    return [name, {k: _as_described_before(item) for k, item in fields.items() if k not in later}]
