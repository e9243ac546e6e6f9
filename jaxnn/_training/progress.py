"""`TrainState.progress`: the view of a `Run` from which a later call goes on as if unbroken.

Users save it in model files, so the names of its entries are part of the file format.
"""

import json

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import paths
from jaxnn._core.types import PyTree
from jaxnn._files.formats import LoaderRecord, LoaderState
from jaxnn._training.options import Options
from jaxnn._training.run import Position, Run

Progress = dict[str, PyTree]


def of_run(
    run: Run, judge: int | None, reports_per_validation: int, loader: LoaderRecord | None
) -> Progress:
    """Pytrees become flat dicts by path, so that they can be saved whatever types the params have.

    Args:
        run: The run so far.
        judge: With patience, a hash of what decides the best params.
        reports_per_validation: How many reports make one unit of patience.
        loader: What the host knows of a loader.
    """
    learner, progress = run.learner, Progress()
    epoch, step, row = np.moveaxis(devices.to_host(run.position), -1, 0)
    numbers = {"epoch": devices.to_host(run.first_epoch) + epoch}
    if step.any():
        numbers |= {"epoch_step": step, "row": row}
    if loader is not None:
        numbers |= _of_loader(loader, int(epoch), int(step))
    if learner.average is not None:
        progress["average"] = paths.leaves_by_path(learner.average.params)
        progress["average_steps"] = learner.average.steps
    if learner.average_state is not None:
        progress["state"] = paths.leaves_by_path(learner.average_state)
    if run.best is not None and judge is not None:
        progress |= {"best": paths.leaves_by_path(run.best), "best_loss": run.best_value}
        waited = devices.to_host(run.reports) - 1 - devices.to_host(run.best_report)
        numbers["waited"] = np.maximum(0, waited) // reports_per_validation
        numbers["judge"] = np.full_like(epoch, judge)
    optional = {"weights_seen": learner.weights_seen, "skips": learner.skips}
    progress |= {name: arrays for name, arrays in optional.items() if arrays is not None}
    return progress | jax.tree.map(jax.device_put, numbers)


def _of_loader(loader: LoaderRecord, epoch: int, step: int) -> Progress:
    numbers: Progress = {"epoch": np.int32(loader["first_epoch"] + epoch)}
    if loader["weight_exponent"] is not None:
        numbers["weight_exponent"] = np.int32(loader["weight_exponent"])
    if each := loader["steps_per_epoch"]:
        numbers["batches"] = np.int32(loader["first_batch"] + epoch * each)
    if loader["state"] and (step or each):  # A new pass over the loader needs no state.
        numbers["loader_state"] = np.frombuffer(json.dumps(loader["state"]).encode(), np.uint8)
    return numbers


def number_in(progress: Progress, name: str) -> int | None:
    return int(devices.to_host(progress[name]).max()) if name in progress else None


def loader_state_in(progress: Progress) -> LoaderState | None:
    stored = progress.get("loader_state")
    return None if stored is None else json.loads(devices.to_host(stored).tobytes())


def to_go_on_from(
    progress: Progress, epoch: np.ndarray, position: Position, judge: int | None, options: Options
) -> Progress:
    """What `new_run` needs, for a run that starts at `position` after so many earlier epochs.

    The earlier best params count only if the same metric on the same data decides. If patience had
    run out, the user has asked to go on all the same, so it starts again.
    """
    numbers = {"epoch": epoch, "epoch_step": position.step, "row": position.row}
    start: Progress = {name: np.full_like(epoch, n, np.int32) for name, n in numbers.items()}
    if "best" not in progress or not (devices.to_host(progress["judge"]) == judge).all():
        return start
    waited = devices.to_host(progress["waited"])
    waited = np.where(waited >= (options.patience or 0), 0, waited)
    start["best_report"] = np.int32(-1 - waited * options.reports_per_validation)
    return start | {"best": progress["best"], "best_loss": progress["best_loss"]}
