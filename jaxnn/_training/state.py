"""What a run carries from step to step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, paths
from jaxnn._core.arrays import as_array, is_concrete, is_key
from jaxnn._core.types import Array, Optimizer, Params, PyTree, State
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import abstract_state, all_layers, frozen_leaves, short_name
from jaxnn._training import optimizers
from jaxnn._training.frozen import require_floats, trainable
from jaxnn._training.rounding import nothing_dropped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainState:
    """All that a run carries from step to step. It is a pytree.

    Args:
        params: The model's parameters.
        state: The model's running statistics.
        opt_state: The optimizer's state, in float32 at least.
        key: The run's random key. Each step folds in `step`.
        step: How many steps have been taken.
        frozen: The positions, among the leaves of `params`, of those in a `Frozen`.
        progress: What `fit` leaves here so that a later call is the unbroken run: the place in
            the data, the best params and any average. `train_step` passes it through.
        rounding: For trained params of under 32 bits, what rounding has dropped from them. With it,
            they train as a float32 copy would.
    """

    params: Params
    state: State
    opt_state: PyTree
    key: Array
    step: Array
    frozen: tuple[int, ...] = dataclasses.field(default=(), kw_only=True, metadata={"static": True})
    # `load(like=)` takes these fields from the file, whatever `like` has there.
    progress: PyTree = dataclasses.field(default=None, kw_only=True, metadata={"as stored": True})
    rounding: PyTree = dataclasses.field(default=None, kw_only=True, metadata={"as stored": True})


def as_arrays(name: str, tree: PyTree) -> PyTree:
    # A Python scalar's weak type would change after one step, and compile the loop again.
    arrays = jax.tree.map(lambda leaf: leaf if is_key(leaf) else as_array(name, leaf), tree)
    return jax.tree.map(lambda a: a.astype(a.dtype) if jax.typeof(a).weak_type else a, arrays)


def init_train_state(
    model: Model, params: Params, optimizer: Optimizer, *, key: Array, state: State = None
) -> TrainState:
    """The `TrainState` before the first step. `state=None` starts from `model.init_state()`."""
    layer = as_layer(model)
    optimizers.check(optimizer)
    warn_of_shared_weights(layer, params)
    params = as_arrays("params", params)
    state = checked_state(layer, params, first_state(layer, state))
    frozen = frozen_leaves(layer, params)
    free = trainable(params, frozen)
    require_floats(free)
    arrays = (
        as_arrays("state", state),
        optimizers.init_opt_state(optimizer, free),
        checks.random_key(key),
    )
    step = jnp.zeros((), jnp.int32)
    return TrainState(params, *arrays, step, frozen=frozen, rounding=nothing_dropped(free))


def first_state(model: Layer, state: State) -> State:
    """The statistics to start from. Training never mends those of a frozen layer."""
    if state is not None:
        return state
    for place in all_layers(model):
        if place.frozen and jax.tree.leaves(abstract_state(place.layer)):
            raise ValueError(
                f"the frozen {short_name(place.layer)} has running statistics, which training leaves "
                "as they are, so it needs state=. Pass the state that goes with its params, or "
                "model.init_state() if it is untrained."
            )
    return model.init_state()


def refuse_other_frozen(model: Layer, train_state: TrainState) -> None:
    if train_state.frozen != frozen_leaves(model, train_state.params):
        raise ValueError(
            "this TrainState has other frozen parts than the model, so its optimizer state does "
            "not fit. Start afresh from its .params and .state."
        )


def warn_of_shared_weights(model: Layer, params: Params) -> None:
    """One array at two leaves looks like tied weights, but each leaf gets its own update."""
    frozen, first_use = frozen_leaves(model, params), dict[object, str]()
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        if i in frozen or np.ndim(leaf) < 2 or not is_concrete(leaf):
            continue
        # A NumPy view, such as a transpose, has another identity but the same memory.
        memory = (leaf.ctypes.data, leaf.size) if isinstance(leaf, np.ndarray) else id(leaf)
        name = paths.from_key_path(path)
        if first_use.setdefault(memory, name) != name and leaf.size and leaf.min() != leaf.max():
            return checks.warn(
                f"{first_use[memory]} and {name} are one array, but training will move them apart. "
                "To tie weights, keep one part and run it twice in a Composite. To start two "
                "layers alike on purpose, give one a copy."
            )
