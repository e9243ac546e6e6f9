"""Defines the public `TrainState`, and checks the params and state that training starts from."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, paths
from jaxnn._core.arrays import as_array, is_concrete, is_key
from jaxnn._core.types import Array, Optimizer, Params, PyTree, State
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import abstract_state, all_layers, frozen_leaves, short_name
from jaxnn._training import optimizers
from jaxnn._training.frozen import require_floats, without_frozen_leaves
from jaxnn._training.rounding import init_remainders


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainState:
    """A pytree of everything that training passes from one step to the next.

    `init_train_state` makes the first one, and `train_step` returns the next. `fit` returns the
    last one as `result.train_state`, and accepts one in place of `params` to continue a run.

    Args:
        params: The model's parameters.
        state: The model's state, such as batch norm's running statistics.
        opt_state: The optimizer's state, in at least float32.
        key: The run's random key. Each step derives its own key from this key and `step`.
        step: The number of steps taken so far, as an int32 scalar.
        frozen: The indices, in `jax.tree.leaves(params)`, of the params of `Frozen` layers.
        progress: What `fit` saves so that a later call continues exactly: the position in the data,
            the best params and any moving average. `train_step` leaves it unchanged.
        rounding: For each trainable 16-bit param, by path, the float32 amount that rounding to 16
            bits removed. Each step adds it back, so the params train as a float32 copy would.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> optimizer = optax.sgd(1)
    >>> train_state = jaxnn.init_train_state(model, model.init(key), optimizer, key=key)
    >>> train_state, losses = jaxnn.train_step(model, optimizer, train_state, x, y)
    >>> print(train_state.step, train_state.params["weight"].shape)
    1 (2, 2)
    """

    params: Params
    state: State
    opt_state: PyTree
    key: Array
    step: Array
    frozen: tuple[int, ...] = dataclasses.field(default=(), kw_only=True, metadata={"static": True})
    # "as stored" makes `load(like=...)` read these fields from the file, whatever `like` holds.
    progress: PyTree = dataclasses.field(default=None, kw_only=True, metadata={"as stored": True})
    rounding: dict[str, Array] | None = dataclasses.field(
        default=None, kw_only=True, metadata={"as stored": True}
    )


def get_trainable_params(train_state: TrainState) -> Params:
    """Returns the params with None in place of each frozen one."""
    return without_frozen_leaves(train_state.params, train_state.frozen)


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """Converts every leaf to a JAX array. `name` is used in error messages."""

    def convert(leaf: PyTree) -> Array:
        if is_key(leaf):
            return leaf
        if callable(leaf):
            raise TypeError(
                f"{name} must hold only arrays, but has the function {leaf!r}. For an Equinox "
                "module, pass the arrays from eqx.partition(module, eqx.is_array), and call "
                "eqx.combine inside the model."
            )
        return jnp.asarray(leaf) if np.iscomplexobj(leaf) else as_array(name, leaf)

    arrays = jax.tree.map(convert, tree)
    # A Python scalar's weak type would change after one step, and cause a recompilation.
    return jax.tree.map(lambda a: a.astype(a.dtype) if jax.typeof(a).weak_type else a, arrays)


@api_boundary
def init_train_state(
    model: Model, params: Params, optimizer: Optimizer, *, key: Array, state: State = None
) -> TrainState:
    """Returns the `TrainState` before the first step, for use with `train_step`.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The initial parameters.
        optimizer: An optax optimizer.
        key: The random key for dropout and other random layers.
        state: The model's initial state, such as running statistics. The default is
            `model.init_state()`.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> train_state = jaxnn.init_train_state(model, model.init(key), optax.sgd(1), key=key)
    >>> print(train_state.step, train_state.params["weight"].shape)
    0 (2, 2)
    """
    layer = as_layer(model)
    optimizers.check_optimizer(optimizer)
    warn_about_shared_weights(layer, params)
    params = as_arrays("params", params)
    state = check_params_and_state(layer, params, get_initial_state(layer, state))
    frozen = frozen_leaves(layer, params)
    trainable_params = without_frozen_leaves(params, frozen)
    require_floats(trainable_params)
    state = as_arrays("state", state)
    opt_state = optimizers.init_opt_state(optimizer, trainable_params)
    key = checks.random_key(key)
    step = jnp.zeros((), jnp.int32)
    return TrainState(
        params,
        state,
        opt_state,
        key,
        step,
        frozen=frozen,
        rounding=init_remainders(trainable_params),
    )


def get_initial_state(model: Layer, state: State) -> State:
    """Returns `state`, or the model's default if it is None.

    Raises if a frozen layer would get default statistics, which training would never correct.
    """
    if state is not None:
        return state
    for node in all_layers(model):
        if node.frozen and jax.tree.leaves(abstract_state(node.layer)):
            raise ValueError(
                f"the frozen {short_name(node.layer)} has running statistics, which training "
                "does not update, so it needs state=. Pass the state that goes with its params, "
                "or model.init_state() if it is untrained."
            )
    return model.init_state()


def check_same_frozen_params(model: Layer, train_state: TrainState) -> None:
    """Raises if `train_state` was created for a model with different frozen params."""
    if train_state.frozen != frozen_leaves(model, train_state.params):
        raise ValueError(
            "this TrainState has other frozen parts than the model, so its optimizer state does "
            "not fit. Start a new run from its .params and .state."
        )


def warn_about_shared_weights(model: Layer, params: Params) -> None:
    """Warns if two leaves are one array. They look tied, but each gets its own update."""
    frozen, first_use = frozen_leaves(model, params), dict[object, str]()
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        if i in frozen or np.ndim(leaf) < 2 or not is_concrete(leaf):
            continue
        # A NumPy view, such as a transpose, has another identity but the same memory.
        memory = (leaf.ctypes.data, leaf.size) if isinstance(leaf, np.ndarray) else id(leaf)
        name = paths.from_key_path(path)
        # A constant array, such as all zeros, is not reported.
        if first_use.setdefault(memory, name) != name and leaf.size and leaf.min() != leaf.max():
            return checks.warn(
                f"{first_use[memory]} and {name} are one array, but training will move them apart. "
                "To tie weights, keep one part and run it twice in a Composite. To start two "
                "layers alike on purpose, give one a copy."
            )
