"""`Start`: the model of a training call, and the checked arrays that it starts from."""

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
from jaxnn._training.state import TrainState, as_arrays, first_state, warn_of_shared_weights


@dataclasses.dataclass(frozen=True)
class Start:
    task: Task
    options: Options
    given: Params  # Params, or a `TrainState` to go on from.
    params: Params
    state: State
    layout: ParamSharding | None  # How the params are sharded, if they are.

    @classmethod
    def of(cls, model: Model, given: Params, options: Options) -> "Start":
        task = make_task(model, options.loss, options.metrics)
        if isinstance(given, TrainState):
            if options.state is not None:
                raise ValueError("a TrainState has its own state. Leave out state=.")
            given = as_arrays("the TrainState", given)
            params, state = given.params, given.state
        else:
            warn_of_shared_weights(task.body, given)
            given = params = as_arrays("params", given)
            state = as_arrays("state", first_state(task.body, options.state))
        return cls(task, options, given, params, state, ParamSharding.of(params, options.mesh))

    @property
    def mesh(self) -> Mesh | None:
        return devices.working_mesh(self.layout.mesh if self.layout else self.options.mesh, None)

    @property
    def progress(self) -> Progress:
        return self.given.progress or {} if isinstance(self.given, TrainState) else {}

    @property
    def steps(self) -> np.ndarray:
        """How many training steps earlier calls have taken."""
        return devices.to_host(self.given.step if isinstance(self.given, TrainState) else 0)

    @property
    def for_learner(self) -> Params:
        """`given`, with only that part of its progress that the device needs for a `Learner`."""
        if not self.progress:
            return self.given
        kept = {
            name: self.progress[name] for name in learner.FROM_PROGRESS if name in self.progress
        }
        return dataclasses.replace(self.given, progress=kept)
