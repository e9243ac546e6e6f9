"""`advance`: a model on further steps of a sequence."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.cpu import staging
from jaxnn._core import checks, padded
from jaxnn._core.arrays import (
    abstract_like,
    call_with_auto_axes,
    is_traced,
    to_jax_dtype,
    total_size,
)
from jaxnn._core.errors import SequenceLengthError, entry_point
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, Inputs, Params, PyTree, State, Unchecked
from jaxnn._data import batches
from jaxnn._model import apply
from jaxnn._model.advancing import CarryHook, advance_part
from jaxnn._model.capturing import CaptureHook
from jaxnn._model.carries import POSITION
from jaxnn._model.context import Context
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import all_layers, is_built_in


@entry_point
def advance(
    model: Model,
    params: Params,
    x: Inputs,
    carry: PyTree = None,
    *,
    room: int | None = None,
    state: State = None,
    key: Array | None = None,
    training: bool = False,
) -> tuple[Inputs, PyTree]:
    """Runs a causal model on further steps of its sequences. The pieces give what the whole gives.

    A carry is a pytree with the rows on each leaf's first axis. So `jax.tree.map` reorders one or
    stops its gradient, and zeroing a row restarts it. A container's carry mirrors its params, with
    None for a part that carries nothing, and a list for a `Repeat`, an `Ensemble` or a part that
    runs twice. You may make one: an `LSTM`'s is `{"hidden", "cell"}`, and a `GRU`'s `{"hidden"}`.

    Args:
        model: A `Layer`.
        params: The model's parameters.
        x: Any number of further steps: an array, a `Padded`, or a dict of them.
        carry: What the call before gave. None starts.
        room: The most steps that a sequence will have in all. Attention without a window needs it
            at the start.
        state: The running statistics, if the model has any.
        key: For dropout, and for layers that sample.
        training: Whether dropout is on. It raises if statistics would change.

    Returns:
        The outputs for the new steps, as `apply` gives them, and the next carry.

    Raises:
        ValueError: A layer is not causal, or is yours and is neither declared nor proven to be
            stepwise and has no `advance`. Or a sequence has passed `room` or a `max_length`, in
            which case its row gives NaN under `jit`.

    >>> from jaxnn import GRU
    >>> layer, x = GRU(3, 8), np.ones((5, 4, 3))
    >>> params = layer.init(jax.random.key(0))
    >>> _, carry = advance(layer, params, x[:, :3])
    >>> rest, _ = advance(layer, params, x[:, 3:], carry)
    >>> np.allclose(rest, layer.apply(params, x)[:, 3:], atol=1e-6)
    True
    """
    layer, x = as_layer(model), as_inputs("x", x)
    apply.check_input_values(layer, x)
    x, key = jax.tree.map(to_jax_dtype, x), checks.optional_key(key)
    for array in jax.tree.leaves(padded.strip_lengths(x)):
        if array.ndim < 2 and not isinstance(x, dict):
            raise ValueError(f"x must have shape (batch, time, ...), but has shape {array.shape}.")
    options = checks.optional_count("room", room), checks.flag("training", training)
    if device := not training and staging_device(params, (params, state, carry, x, key)):
        y, new_carry, has_nan = _in_stages(layer, options, params, state, carry, x, key, device)
    else:
        y, new_carry, has_nan = _compiled(layer, options, params, state, carry, x, key)
    if not is_traced(has_nan) and has_nan is not None and has_nan:
        refuse_what_passes_the_room(layer, options[0], params, state, carry, x)
    return y, new_carry


def advance_model(
    model: Layer,
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    context: Context,
    *,
    is_checked: bool = False,
) -> tuple[Inputs, PyTree]:
    """If `is_checked`, the caller compares the outputs with a full pass, and needs no proof."""
    context = dataclasses.replace(
        context, _hooks=(*context._hooks, CarryHook(is_checked=is_checked))
    )
    y, carry = advance_part(model, params, state, carry, x, context)
    return padded.strip_lengths(padded.nan_for_bad_lengths(y, x)), carry


def staging_device(params: Params, arrays: PyTree) -> Unchecked:
    """The CPU device on which to run a model in stages, or None if one program is better."""
    if in_plain_mode() or not cpu_rules.decodes_in_stages(total_size(params)):
        return None
    device = devices.device_of((arrays, jnp.zeros(())))  # Under jit, even a constant is traced.
    is_one_cpu = device is not None and device.platform == "cpu"
    return device if is_one_cpu and not devices.may_be_sharded(arrays) else None


def _in_stages(
    model: Layer,
    options: tuple[int | None, bool],
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    key: Array | None,
    device: Unchecked,
) -> tuple[Inputs, PyTree, Array | None]:
    """`_compiled` for a large model on CPU. Lengths are rounded up where that cannot show."""
    time = 0 if isinstance(x, dict) else x.shape[1]
    is_rounded = time > 1 and is_built_in(model) and jnp.issubdtype(x.dtype, jnp.integer)
    if is_rounded:
        x = x if padded.is_padded(x) else Padded(x, np.full(len(x), time, np.int32))
        x = batches.pad_time_axis(x, tuning.prompt_length(time, len(x), total_size(params)))
    # As fixed arrays, since the caller's own must stay as they are.
    run = staging.StagedRunner((model, options), (params, state, carry, x, key), device)
    y, carry, has_nan = run(_of_fixed, ())
    if is_rounded:  # On the host, since a device would compile a slice for each new length.
        y = jax.tree.map(lambda array: jax.device_put(np.asarray(array)[:, :time]), y)
    return y, carry, has_nan


def _of_fixed(static: PyTree, fixed: PyTree, _moving: PyTree) -> PyTree:
    return _advanced(*static, *fixed)


def _advanced(
    model: Layer,
    options: tuple[int | None, bool],
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    key: Array | None,
) -> tuple[Inputs, PyTree, Array | None]:
    """The last result says if a model that counts steps gave NaN, as one past its limit does."""

    def run(params: Params, state: State, carry: PyTree, x: Inputs, key: Array | None) -> PyTree:
        context = Context(key=key, room=options[0], training=options[1])
        return advance_model(model, params, state, carry, x, context)

    y, carry = call_with_auto_axes(run, params, checked_state(model, params, state), carry, x, key)
    if not any(_is_position(path) for path, _ in jax.tree.leaves_with_path(carry)):
        return y, carry, None
    return y, carry, jnp.any(jnp.array([jnp.isnan(array).any() for array in jax.tree.leaves(y)]))


_compiled = jax.jit(_advanced, static_argnums=1)


def refuse_past_the_limit(model: Layer, carry: PyTree, more: np.ndarray) -> None:
    """For so many more steps of each row. A limit that only decoding has shows in no full pass."""
    limits = (place.layer._max_decoding_length() for place in all_layers(model))
    counts = (a for path, a in jax.tree.leaves_with_path(carry) if _is_position(path))
    longest = (more + np.asarray(next(counts, 0))).max()
    if longest > (limit := min(filter(None, limits), default=longest)):
        raise SequenceLengthError(
            f"a sequence of {longest} steps is longer than the model's limit of {limit}."
        )


def _is_position(path: jax.tree_util.KeyPath) -> bool:
    return bool(path) and str(getattr(path[-1], "key", "")).startswith(POSITION)


def refuse_what_passes_the_room(
    model: Layer, room: int | None, params: Params, state: State, carry: PyTree, x: Inputs
) -> None:
    """Traces the model with the positions and lengths in sight, so that a layer can raise."""

    def forward(params: Params, state: State, traced: PyTree, key: Array) -> PyTree:
        seen_carry = jax.tree.map_with_path(
            lambda path, a, real: np.asarray(real) if _is_position(path) else a, traced[0], carry
        )
        seen_x = jax.tree.map(
            lambda a, real: (
                Padded(a.values, np.asarray(real.lengths)) if padded.is_padded(a) else a
            ),
            traced[1],
            x,
            is_leaf=padded.is_padded,
        )
        context = Context(key=key, room=room, _hooks=(CaptureHook(),))
        return advance_model(
            model, params, checked_state(model, params, state), seen_carry, seen_x, context
        )

    try:
        jax.eval_shape(forward, *abstract_like((params, state, (carry, x))), jax.random.key(0))
    except SequenceLengthError:
        raise
    except (ValueError, TypeError):  # The NaN has another cause.
        pass
