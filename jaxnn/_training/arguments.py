"""Checks the model and the initial params of `fit` or `sweep`, before any data is looked at."""

import dataclasses

import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core.types import Params, State
from jaxnn._engine.task import Task, make_task
from jaxnn._model.function import Model
from jaxnn._training import learner
from jaxnn._training.options import Options
from jaxnn._training.progress import Progress
from jaxnn._training.state import (
    TrainState,
    as_arrays,
    get_initial_state,
    warn_about_shared_weights,
)


@dataclasses.dataclass(frozen=True)
class CheckedArgs:
    """The checked arguments of a training call, apart from the data and the optimizer."""

    task: Task  # The model, the loss and the metrics.
    options: Options
    initial: Params  # The user's `params` argument: params, or a `TrainState` to continue from.
    params: Params  # The params within `initial`.
    state: State  # The initial running statistics.
    layout: ParamSharding | None  # How the params are sharded, if they are.

    @property
    def mesh(self) -> Mesh | None:
        """The mesh of the sharded params, or else the `mesh` option."""
        return devices.working_mesh(
            self.layout.mesh if self.layout else self.options.mesh, data=None
        )

    @property
    def progress(self) -> Progress:
        """What an earlier call saved for resuming, such as its epoch. Empty for a new run."""
        return (self.initial.progress or {}) if isinstance(self.initial, TrainState) else {}

    @property
    def previous_steps(self) -> np.ndarray:
        """The number of training steps that earlier calls have taken."""
        return devices.to_host(self.initial.step if isinstance(self.initial, TrainState) else 0)

    @property
    def initial_for_learner(self) -> Params:
        """`initial`, with only the `progress` needed to set up the state that a step updates."""
        if not self.progress:
            return self.initial
        kept = {key: self.progress[key] for key in learner.PROGRESS_KEYS if key in self.progress}
        return dataclasses.replace(self.initial, progress=kept)


def check_args(model: Model, initial: Params, options: Options) -> CheckedArgs:
    """Checks the model, and converts `initial` (params or a `TrainState`) to JAX arrays."""
    task = make_task(model, options.loss, options.metrics)
    if isinstance(initial, TrainState):
        if options.state is not None:
            raise ValueError("a TrainState already holds the running statistics. Leave out state=.")
        initial = as_arrays("the TrainState", initial)
        params, state = initial.params, initial.state
    else:
        warn_about_shared_weights(task.model, initial)  # One array used twice would not stay tied.
        initial = params = as_arrays("params", initial)
        state = as_arrays("state", get_initial_state(task.model, options.state))
    return CheckedArgs(
        task, options, initial, params, state, ParamSharding.from_params(params, options.mesh)
    )
