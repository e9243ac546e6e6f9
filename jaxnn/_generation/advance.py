"""Runs a causal model on a sequence one segment at a time, as in streaming or decoding.

Between segments, the layers keep what they need in a "carry": a pytree that holds, for example, a
recurrent layer's hidden state or an attention layer's key-value cache. `room` is the maximum length
of a sequence, and a `Padded` is a batch of padded sequences with their lengths.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.devices import Device
from jaxnn._core import checks, padded
from jaxnn._core.arrays import (
    abstract_like,
    call_with_auto_axes,
    is_traced,
    to_jax_dtype,
    total_size,
)
from jaxnn._core.containers import is_tree
from jaxnn._core.errors import SequenceLengthError
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Inputs, Params, PyTree, State
from jaxnn._data import batches
from jaxnn._generation import sizes, staging
from jaxnn._model import apply
from jaxnn._model.advancing import CarryHook, advance_part
from jaxnn._model.boundary import api_boundary
from jaxnn._model.call import Hook
from jaxnn._model.capturing import CaptureHook
from jaxnn._model.carries import POSITION
from jaxnn._model.context import Context
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import all_layers, is_built_in


@overload
def advance(
    model: Model,
    params: Params,
    x: Mapping[str, Inputs],
    carry: PyTree = None,
    *,
    room: int | np.integer | None = None,
    state: State = None,
    key: Array | None = None,
    training: bool = False,
) -> tuple[Inputs, PyTree]: ...


@overload
def advance(
    model: Model,
    params: Params,
    x: ArrayLike | Padded,
    carry: PyTree = None,
    *,
    room: int | np.integer | None = None,
    state: State = None,
    key: Array | None = None,
    training: bool = False,
) -> tuple[Array, PyTree]: ...


@api_boundary
def advance(
    model: Model,
    params: Params,
    x: Inputs,
    carry: PyTree = None,
    *,
    room: int | np.integer | None = None,
    state: State = None,
    key: Array | None = None,
    training: bool = False,
) -> tuple[Inputs, PyTree]:
    """Runs a causal model on the next time steps of a batch of sequences.

    A model is causal if no output depends on later time steps. Feeding it a sequence in segments
    gives the same outputs as feeding it all at once. Between calls, you keep the model's memory of
    earlier time steps, which is called the carry. It holds the hidden states of recurrent layers
    and the key-value caches of attention layers.

    The carry is a pytree whose arrays all have the batch as their first axis. So you can use
    `jax.tree.map` to reorder its sequences or to stop its gradient, and zeroing a row restarts that
    sequence. A container's carry has the structure of its params, with None for a sublayer that
    carries nothing, and a list for a `Repeat`, an `Ensemble` or a sublayer that runs twice. You can
    also build a carry by hand: an `LSTM` takes a dict with the keys `"hidden"` and `"cell"`, and a
    `GRU` only `"hidden"`.

    Args:
        model: A `Layer`.
        params: The model's parameters.
        x: The next time steps, with shape `(batch, time, ...)`: an array, a `Padded`, or a
            pytree of them.
        carry: The carry that the previous call returned, or None to start new sequences.
        room: The maximum total length of a sequence. The key-value cache is allocated for this many
            time steps. Attention without a sliding window needs it in the first call.
        state: The running statistics, if the model has any.
        key: A random key, for dropout and for layers that sample.
        training: Whether dropout is on. It is an error if a layer would update its statistics.

    Returns:
        The outputs for the new time steps, of shape `(batch, time, ...)`, and the next carry. As
        with `model.apply`, the outputs are plain arrays even if `x` is a `Padded`, with zeros at
        padded time steps.

    Raises:
        ValueError: A layer is not causal. A custom layer has no `advance` method, and neither its
            `Traits` nor its jaxpr show that time steps are independent. A sequence gets longer than
            `room` or a layer's `max_length`; under `jit`, that row gives NaN instead.

    >>> from jaxnn import GRU
    >>> layer, x = GRU(3, 2), np.ones((1, 4, 3))
    >>> params = layer.init(jax.random.key(0))
    >>> _, carry = advance(layer, params, x[:, :3])  # The first three time steps.
    >>> y, carry = advance(layer, params, x[:, 3:], carry)  # The fourth.
    >>> print(np.asarray(y[0, -1]).round(2))
    [-0.46  0.27]
    >>> print(np.asarray(layer.apply(params, x)[0, -1]).round(2))  # All four at once.
    [-0.46  0.27]
    """
    layer, x = as_layer(model), as_inputs("x", x)
    apply.check_input_values(layer, x)
    x, key = jax.tree.map(to_jax_dtype, x), checks.optional_key(key)
    for array in jax.tree.leaves(padded.strip_lengths(x)):
        if array.ndim < 2 and not is_tree(x):
            raise ValueError(f"x must have shape (batch, time, ...), but has shape {array.shape}.")
    room, training = checks.optional_integer("room", room), checks.flag("training", training)

    arrays = params, state, carry, x, key
    # Only a large model on a CPU gets a device here. It is compiled in stages, not as a whole.
    device = None if training else staging.find_staging_device(params, arrays)
    if device is None:
        y, new_carry, has_nan = _jitted_advance(layer, room, training, *arrays)
    else:
        y, new_carry, has_nan = _advance_in_stages(layer, room, device, *arrays)
    if has_nan is not None and not is_traced(has_nan) and has_nan:
        raise_if_too_long(layer, room, params, state, carry, x)
    return y, new_carry


def advance_model(
    model: Layer,
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    context: Context,
    *,
    is_verified: bool = False,
) -> tuple[Inputs, PyTree]:
    """Returns the outputs and the next carry, like `advance` but without checks or compilation.

    For a custom layer without an `advance` method, an analysis of its jaxpr must normally prove
    that time steps are independent. `is_verified` skips that proof, for a caller that compares the
    outputs with a pass over the entire sequence.
    """
    # A hook wraps every layer call. This one gives each layer its carry, and collects the new one.
    hooks: tuple[Hook, ...] = (*context._hooks, CarryHook(is_verified=is_verified))
    context = dataclasses.replace(context, _hooks=hooks)
    y, carry = advance_part(model, params, state, carry, x, context)
    return padded.strip_lengths(padded.nan_for_bad_lengths(y, x)), carry


def _advance(
    model: Layer,
    room: int | None,
    training: bool,
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    key: Array | None,
) -> tuple[Inputs, PyTree, Array | None]:
    """Returns the outputs, the next carry, and whether any output is NaN.

    Compiled code cannot raise, so a sequence that is too long gives NaN. The NaN flag is None for a
    model that does not track positions, since such a model has no limit on the length.
    """

    def run(params: Params, state: State, carry: PyTree, x: Inputs, key: Array | None) -> PyTree:
        context = Context(key=key, room=room, training=training)
        return advance_model(model, params, state, carry, x, context)

    # Lets the compiler choose shardings, since JAX cannot slice along an explicitly sharded axis.
    y, carry = call_with_auto_axes(
        run, params, check_params_and_state(model, params, state), carry, x, key
    )
    if not any(_is_position(path) for path, _ in jax.tree.leaves_with_path(carry)):
        return y, carry, None
    return y, carry, jnp.any(jnp.array([jnp.isnan(array).any() for array in jax.tree.leaves(y)]))


# The model needs no entry in `static_argnums`, because a `Layer` is a pytree without leaves.
_jitted_advance = jax.jit(_advance, static_argnums=(1, 2))


def _advance_in_stages(
    model: Layer,
    room: int | None,
    device: Device,
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    key: Array | None,
) -> tuple[Inputs, PyTree, Array | None]:
    """Computes `_advance` for a large model on CPU, as a series of separately compiled stages."""
    time = 0 if is_tree(x) else x.shape[1]
    # Token ids are padded to one of a few lengths, so that a new length rarely compiles. Only
    # built-in layers are sure to give the same result with padding.
    should_pad = time > 1 and is_built_in(model) and jnp.issubdtype(x.dtype, jnp.integer)
    if should_pad:
        x = x if padded.is_padded(x) else Padded(x, np.full(len(x), time, np.int32))
        x = batches.pad_time_axis(x, sizes.prompt_length(time, len(x), total_size(params)))
    # The caller's arrays are the runner's constants, since it donates the argument of each call.
    runner = staging.StagedRunner((model, room), (params, state, carry, x, key), device)
    y, carry, has_nan = runner(_advance_for_runner, state=())
    if should_pad:  # The host slices, because a device would compile a slice for each new length.
        y = jax.tree.map(lambda array: jax.device_put(np.asarray(array)[:, :time]), y)
    return y, carry, has_nan


def _advance_for_runner(config: tuple[Layer, int | None], arrays: PyTree, _: PyTree) -> PyTree:
    """Calls `_advance` without training, in the signature that a `StagedRunner` expects."""
    model, room = config
    return _advance(model, room, False, *arrays)


def _is_position(path: jax.tree_util.KeyPath) -> bool:
    """Returns whether `path` leads to a carry's count of the time steps that each row has had."""
    return bool(path) and str(getattr(path[-1], "key", "")).startswith(POSITION)


def check_decoding_limit(model: Layer, carry: PyTree, new_steps: np.ndarray) -> None:
    """Raises if `new_steps[i]` more time steps take row `i` past a layer's limit for decoding.

    Some layers have a maximum length only when they decode, so tracing a pass over the entire
    sequence does not reveal it.
    """
    limits = (nested.layer._max_decoding_length() for nested in all_layers(model))
    positions = (a for path, a in jax.tree.leaves_with_path(carry) if _is_position(path))
    longest = (new_steps + np.asarray(next(positions, 0))).max()
    limit = min(filter(None, limits), default=longest)
    if longest > limit:
        raise SequenceLengthError(
            f"a sequence of {longest} steps is longer than the model's limit of {limit}."
        )


def raise_if_too_long(
    model: Layer, room: int | None, params: Params, state: State, carry: PyTree, x: Inputs
) -> None:
    """Raises if advancing by `x` exceeds `room` or a layer's `max_length`.

    This finds the cause of NaN outputs. It traces the model again with the positions and lengths as
    concrete values, so that the layer whose limit is exceeded can raise its own error.
    """

    def concrete_position(path: jax.tree_util.KeyPath, tracer: Array, value: Array) -> PyTree:
        return np.asarray(value) if _is_position(path) else tracer

    def concrete_lengths(traced: Inputs, value: Inputs) -> Inputs:
        if not padded.is_padded(traced):
            return traced
        return Padded(traced.values, np.asarray(value.lengths))

    def run(
        params: Params, state: State, traced_carry: PyTree, traced_x: Inputs, key: Array
    ) -> PyTree:
        traced_carry = jax.tree.map_with_path(concrete_position, traced_carry, carry)
        traced_x = jax.tree.map(concrete_lengths, traced_x, x, is_leaf=padded.is_padded)
        # This hook keeps containers from using `scan` or `jit`, which would hide the values again.
        context = Context(key=key, room=room)._with_hook(CaptureHook())
        state = check_params_and_state(model, params, state)
        return advance_model(model, params, state, traced_carry, traced_x, context)

    try:
        jax.eval_shape(run, *abstract_like((params, state, carry, x)), jax.random.key(0))
    except SequenceLengthError:
        raise
    except (ValueError, TypeError):  # The NaN has another cause.
        pass
