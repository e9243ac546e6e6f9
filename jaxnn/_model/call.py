"""Calls one layer, and handles padded sequences at its boundary. Every layer runs through here.

Between layers, sequences of different lengths travel as a `Padded` with zeros in its padding, so no
code has to guess which axis is time: a `Padded` has a time axis, and a plain array has none. A
layer receives the plain array of a `Padded` only if it has no sublayers ("parts") and is known not
to leak the padding into its outputs. Its outputs then get their lengths attached again.

`real_steps` is a `(batch, time)` mask that is False in the padding. `context.mask` is also False
where the sample weight is 0. A feature that changes how layers run, such as 16-bit precision or
decoding, is a `Hook`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxnn._core import jaxprs, masked_rows, padded, proof
from jaxnn._core.arrays import (
    abstract_like,
    cast_floats,
    common_float_dtype,
    is_low_precision,
    upcast_tree,
)
from jaxnn._core.errors import error_prefix, explain_padded_errors
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PartName, State
from jaxnn._model import structure
from jaxnn._model.context import Context
from jaxnn._model.protocol import LayerLike


class LayerCall(NamedTuple):
    """A layer with all the arguments of one call."""

    layer: LayerLike
    params: Params
    state: State
    x: Inputs
    context: Context
    name: PartName = None  # The layer's key among the parts of its container.
    # A function to call instead of `layer.forward`, with the same arguments.
    method: Callable[[Params, State, Inputs, Context], OutputsAndState] | None = None


Proceed = Callable[[LayerCall], OutputsAndState]


class Hook(Protocol):
    """Wraps every layer call that has the hook in its `Context`, as middleware does.

    A hook runs the layer with `proceed(call)`. It may change the call first, or the result after.
    """

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState: ...


def run_model(
    model: LayerLike, params: Params, state: State, x: Inputs, context: Context
) -> OutputsAndState:
    """Runs a model on the user's inputs. A sequence with an invalid length gets NaN outputs."""
    y, state = run_layer(LayerCall(model, params, state, padded.zero_padding(x), context))
    return padded.nan_for_bad_lengths(y, x), state


def run_part(
    name: PartName, part: LayerLike, params: Params, state: State, x: Inputs, context: Context
) -> OutputsAndState:
    """Runs a sublayer with its container's `context`, and names it in errors and profiles."""
    mask = context._mask_without_padding()
    if mask is not None and context.real_steps is not None and not padded.has_padding(x):
        # The container's input had a time axis but `x` has none, so mask rows instead of steps.
        mask = masked_rows.any_time_step(jnp.asarray(mask, bool))
    # A wrapper's only part has the name None, and shares the wrapper's path.
    path = context._path if name is None else (*context._path, name)
    inner = dataclasses.replace(context, mask=mask, real_steps=None, _path=path, _input=None)
    with contextlib.ExitStack() as scopes:
        if name is not None:
            label = f"{structure.part_label(path)}, {structure.short_name(part)}"
            scopes.enter_context(error_prefix(label))
            scopes.enter_context(jax.named_scope(f"{name}_{type(part).__name__}"))
        return run_layer(LayerCall(part, params, state, padded.zero_padding(x), inner, name))


def run_layer(call: LayerCall) -> OutputsAndState:
    """Runs a layer inside all the hooks of its context."""
    proceed: Proceed = forward
    for hook in reversed(call.context._hooks):
        proceed = functools.partial(hook, proceed=proceed)
    return proceed(call)


def forward(call: LayerCall) -> OutputsAndState:
    """Runs a layer without applying hooks to this call. Its parts' calls still get the hooks."""
    layer, x = call.layer, call.x
    if padded.is_padded(x) and _can_take_plain_array(call):
        y, state = _run_method(call, x.values)
        y = _attach_output_lengths(layer, x, y)
    else:
        y, state = _run_method(call, x)
    return padded.zero_padding(y), call.state if structure.inherited_traits(layer).frozen else state


def _run_method(call: LayerCall, x: Inputs) -> OutputsAndState:
    """Runs the layer's own code on `x`, which is `call.x` or the array of that `Padded`."""
    # `_entered` records the input's padding in the context.
    layer, params, context = call.layer, call.params, call.context._entered(call.x, x)
    method = call.method or layer.forward
    arrays = jax.tree.leaves((params, padded.strip_lengths(x)))
    if not structure.runs_user_code(layer):
        return method(params, call.state, x, context)
    with explain_padded_errors():
        if structure.parts_of(layer) or not any(map(is_low_precision, arrays)):
            return method(params, call.state, x, context)
        # The gradient of a broadcast is a sum in the broadcast's dtype, and in bfloat16 a sum of
        # ones stops at 256. Built-in layers avoid such sums, but user code needs float32.
        y, state = method(upcast_tree(params), call.state, upcast_tree(x), context)
    return cast_floats(y, common_float_dtype(*map(abstract_like, arrays))), state


def _can_take_plain_array(call: LayerCall) -> bool:
    """Whether it is safe to give the layer the array of a `Padded` without its lengths."""
    layer = call.layer
    if layer._is_container or structure.parts_of(layer):
        return False
    # Declaring any traits is a promise that the padding does not affect the other time steps.
    return structure.traits_of(layer) is not None or _is_proven_stepwise(call)


def _is_proven_stepwise(call: LayerCall) -> bool:
    """Whether the layer's jaxpr shows that no time step affects another step or the state."""

    def run(values: Array, real_steps: Array, mask: Array, key: Array | None) -> OutputsAndState:
        context = dataclasses.replace(
            call.context, key=key, mask=mask, real_steps=real_steps, _hooks=()
        )
        context = context._entered(values, values)
        params = upcast_tree(call.params)
        return call.layer.forward(params, call.state, upcast_tree(values), context)

    values = padded.abstract_with_length(call.x.values, proof.symbolic_length(call.x))
    step_mask = jax.ShapeDtypeStruct(values.shape[:2], bool)
    arrays, key = (values, step_mask, step_mask), abstract_like(call.context.key)
    proven = proof.prove_stepwise(run, (*arrays, key), known=proof.input_statuses(arrays, key))
    if not proven:
        return False
    outputs = jax.tree.leaves(proven.results[0])
    # Code that reads `real_steps` may write to the padding on purpose, such as -inf before a
    # softmax. Zeroing the padding would undo that, unless the outputs have no time axis to zero.
    # Input 1 of the jaxpr is `real_steps`.
    reads_real_steps = any(jaxprs.depends_on(proven.jaxpr, inputs=[1])[: len(outputs)])
    if reads_real_steps and call.layer.output_steps(call.x.real_steps) is not None:
        return False
    return all(proof.time_axes(array) == [1] for array in outputs)


def _attach_output_lengths(layer: LayerLike, x: Padded, y: Inputs) -> Inputs:
    """Makes the outputs `y` a `Padded`. `layer.output_steps` maps the input's mask to theirs."""
    if padded.has_padding(y):
        return y
    input_steps = x.real_steps
    if (output_steps := layer.output_steps(input_steps)) is not input_steps:
        return padded.attach_lengths(y, output_steps)
    return x if y is x.values else padded.attach_lengths(y, input_steps, x.lengths)
