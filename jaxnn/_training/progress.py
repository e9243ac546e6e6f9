"""`TrainState.progress`: what a later call needs, beside that state, to be the unbroken run."""

import json

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import paths
from jaxnn._core.types import PyTree
from jaxnn._files.formats import Bookmark, JobRecord
from jaxnn._training.carry import Carry
from jaxnn._training.options import Options

Progress = dict[str, PyTree]


def left_by(
    carry: Carry, record: JobRecord, *, steps_per_epoch: int | None, entries_a_validation: int
) -> Progress:
    """Trees are flat dicts by path, so that they can be saved whatever types the params have."""
    first_epoch, entries = map(devices.to_host, (carry.first_epoch, carry.epochs_run))
    numbers = {"epoch": first_epoch + (entries if "steps" not in record else record["epoch"])}
    if "stream_start" in record:
        numbers |= _of_a_stream(record, steps_per_epoch)
    if record["step"]:
        numbers["epoch_step"] = np.full_like(first_epoch, record["step"])
    progress = dict[str, PyTree]()
    if carry.average is not None:
        progress["average"] = paths.by_path(carry.average.params)
        progress["average_steps"] = carry.average.steps
    if carry.evaluation_state is not None:
        progress["state"] = paths.by_path(carry.evaluation_state)
    if carry.best is not None and "judge" in record:
        progress |= {"best": paths.by_path(carry.best), "best_loss": carry.best_loss}
        waited = np.maximum(0, entries - 1 - devices.to_host(carry.best_epoch))
        numbers["waited"] = waited // entries_a_validation
        numbers["judge"] = np.full_like(first_epoch, record["judge"])
    kept = {name: getattr(carry, name) for name in ("weights_seen", "skips")}
    progress |= {name: arrays for name, arrays in kept.items() if arrays is not None}
    return progress | jax.tree.map(jax.device_put, numbers)


def _of_a_stream(record: JobRecord, each: int | None) -> Progress:
    epochs, batches = record["stream_start"]
    numbers: Progress = {"epoch": np.int32(epochs + record["epoch"])}
    if record["weight_exponent"] is not None:
        numbers["weight_exponent"] = np.int32(record["weight_exponent"])
    if each:
        numbers["batches"] = np.int32(batches + record["epoch"] * each)
    if "bookmark" in record and (record["step"] or each):  # A new pass needs none.
        numbers["bookmark"] = np.frombuffer(json.dumps(record["bookmark"]).encode(), np.uint8)
    return numbers


def bookmark_in(progress: Progress) -> Bookmark | None:
    stored = progress.get("bookmark")
    return None if stored is None else json.loads(devices.to_host(stored).tobytes())


def for_this_run(progress: Progress, judge: int | None, options: Options) -> Progress:
    """The earlier best counts only if the same figure on the same data decides.

    If patience had run out, the user has asked to go on all the same, so it starts again.
    """
    progress = {name: value for name, value in progress.items() if name != "bookmark"}
    if "best" not in progress or not (devices.to_host(progress["judge"]) == judge).all():
        return {name: value for name, value in progress.items() if name != "best"}
    waited = devices.to_host(progress["waited"])
    waited = np.where(waited >= (options.patience or 0), 0, waited)
    return progress | {"best_epoch": jax.device_put(-1 - waited * options.entries_a_validation)}
