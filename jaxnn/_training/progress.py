"""Writes and reads `TrainState.progress`, which lets a later call continue a run exactly.

It is a dict of arrays taken from the `Run` (the pytree that training changes). Users save it in
model files, so its keys are part of the file format. Each key is present only if it is needed:

- `epoch`, `epoch_step`, `row`: the completed epochs, and the batches and examples read since then.
- `average`, `average_steps`, `state`: the moving average of the params, its number of updates, and
  the model's running statistics (as in batch norm) for the averaged params.
- `best`, `best_loss`, `waited`: the best params and state, their value of the monitored metric
  (negated if higher is better), and the number of validations since then.
- `judge`: a hash of the metric and data that selected the best params.
- `batches`, `loader_state`: the number of batches read from a data loader, and its saved state.
- `batch_size`: the size of the loader's batches, to which those two refer.
- `weights_seen`, `weight_exponent`: a loader's running sum and count of sample weights. The weights
  are divided by `2**weight_exponent`.
- `skips`: the number of steps that `optax.MultiSteps` has skipped.
"""

import json

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import paths
from jaxnn._core.types import PyTree
from jaxnn._files.formats import LoaderRecord, LoaderState
from jaxnn._training.options import Options
from jaxnn._training.run import DataPosition, Run

Progress = dict[str, PyTree]


def from_run(
    run: Run, monitor_hash: int | None, reports_per_validation: int, loader: LoaderRecord | None
) -> Progress:
    """Returns the progress dict of a run.

    Pytrees are flattened to dicts keyed by path, so that they can be saved whatever container types
    the params use.

    Args:
        run: The run so far.
        monitor_hash: With early stopping, a hash of the metric and data that select the best
            params.
        reports_per_validation: How many reports (items of the history) there are per validation.
        loader: The data loader's position, for `fit_batches`.
    """
    learner, progress = run.learner, Progress()  # The learner is what each training step updates.
    epoch, step, row = np.moveaxis(devices.to_host(run.position), -1, 0)
    numbers = {"epoch": devices.to_host(run.first_epoch) + epoch}
    if step.any() or row.any():
        numbers |= {"epoch_step": step, "row": row}
    if loader is not None:
        numbers |= _from_loader(loader, int(epoch), int(step))
    if learner.average is not None:
        progress["average"] = paths.leaves_by_path(learner.average.params)
        progress["average_steps"] = learner.average.steps
    if learner.average_state is not None:
        progress["state"] = paths.leaves_by_path(learner.average_state)
    if run.best is not None and monitor_hash is not None:
        progress |= {"best": paths.leaves_by_path(run.best), "best_loss": run.best_value}
        waited = devices.to_host(run.reports) - 1 - devices.to_host(run.best_report)
        numbers["waited"] = np.maximum(0, waited) // reports_per_validation
        numbers["judge"] = np.full_like(epoch, monitor_hash)
    optional = {"weights_seen": learner.weights_seen, "skips": learner.skips}
    progress |= {name: arrays for name, arrays in optional.items() if arrays is not None}
    return progress | jax.tree.map(jax.device_put, numbers)


def _from_loader(loader: LoaderRecord, epoch: int, step: int) -> Progress:
    """Returns the items of the progress dict that describe a data loader's position."""
    numbers: Progress = {"epoch": np.int32(loader["first_epoch"] + epoch)}
    if loader["weight_exponent"] is not None:
        numbers["weight_exponent"] = np.int32(loader["weight_exponent"])
    if steps_per_epoch := loader["steps_per_epoch"]:
        numbers["batches"] = np.int32(loader["first_batch"] + epoch * steps_per_epoch)
    if not (step or steps_per_epoch):  # A new pass over the loader needs nothing more.
        return numbers
    if batch_size := loader.get("batch_size"):
        numbers["batch_size"] = np.int32(batch_size)
    if loader["state"]:
        numbers["loader_state"] = np.frombuffer(json.dumps(loader["state"]).encode(), np.uint8)
    return numbers


def get_int(progress: Progress, name: str) -> int | None:
    """Returns `progress[name]` as an int (for a sweep, the maximum over its runs), or None."""
    return int(devices.to_host(progress[name]).max()) if name in progress else None


def get_loader_state(progress: Progress) -> LoaderState | None:
    """Returns the data loader's saved state, or None if there is none."""
    stored = progress.get("loader_state")
    return None if stored is None else json.loads(devices.to_host(stored).tobytes())


def get_initial_values(
    progress: Progress,
    epoch: np.ndarray,
    position: DataPosition,
    monitor_hash: int | None,
    options: Options,
) -> Progress:
    """Returns the values from which `init_run` starts, at `position` after `epoch` epochs.

    The earlier best params are kept only if the same metric on the same data selects them. If the
    patience had run out, the user has chosen to continue anyway, so the count restarts.
    """
    numbers = {"epoch": epoch, "epoch_step": position.step, "row": position.row}
    initial: Progress = {name: np.full_like(epoch, n, np.int32) for name, n in numbers.items()}
    if "best" not in progress or not (devices.to_host(progress["judge"]) == monitor_hash).all():
        return initial
    waited = devices.to_host(progress["waited"])
    waited = np.where(waited >= (options.patience or 0), 0, waited)
    # A negative report index places the best params before this call's first report.
    initial["best_report"] = np.int32(-1 - waited * options.reports_per_validation)
    return initial | {"best": progress["best"], "best_loss": progress["best_loss"]}
