"""One call of a layer. Every layer is run by `run_layer`, built-in or not.

Between layers, sequences travel as a `Padded` with zeros in its padding, so nothing ever has to
infer which axis is time. What a layer returns is what counts: a `Padded` has steps, and an array
has none. Only a layer with no parts may get the bare array, and only if it is known to be safe.

A feature that changes how layers run, such as 16-bit precision or a carry, is a `Hook`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxnn._core import jaxprs, masked_rows, padded, proof, sums
from jaxnn._core.arrays import (
    abstract_like,
    cast_floats,
    common_float_dtype,
    is_low_precision,
    upcast_tree,
)
from jaxnn._core.errors import error_prefix, explain_padded_errors
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    AnyContext,
    AnyLayer,
    Array,
    Inputs,
    OutputsAndState,
    Params,
    PartName,
    State,
)
from jaxnn._model import structure


class LayerCall(NamedTuple):
    """A layer with all its arguments."""

    layer: AnyLayer
    params: Params
    state: State
    x: Inputs
    context: AnyContext
    name: PartName = None  # Among the parts of its container.
    # What takes the place of `layer.forward`, with the same arguments.
    method: Callable[[Params, State, Inputs, AnyContext], OutputsAndState] | None = None


Proceed = Callable[[LayerCall], OutputsAndState]


class Hook(Protocol):
    """Gets every call within some layer. It may change the call, and what `proceed` gives."""

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState: ...


def run_layer(call: LayerCall) -> OutputsAndState:
    """The layer's outputs and new state."""
    proceed: Proceed = forward
    for hook in reversed(call.context._hooks):
        proceed = functools.partial(hook, proceed=proceed)
    return proceed(call)


def forward(call: LayerCall) -> OutputsAndState:
    """The call itself, once the hooks have seen it."""
    layer, x = call.layer, call.x
    if padded.is_padded(x) and _gets_the_array(call):
        y, state = _run_method(call, x.values)
        y = _with_output_steps(layer, x, y)
    else:
        y, state = _run_method(call, x)
    return padded.zero_padding(y), call.state if structure.settings_of(layer).frozen else state


def run_model(
    model: AnyLayer, params: Params, state: State, x: Inputs, context: AnyContext
) -> OutputsAndState:
    """The whole model on inputs from outside. A row of impossible length gives NaN."""
    y, state = run_layer(LayerCall(model, params, state, padded.zero_padding(x), context))
    return padded.nan_for_bad_lengths(y, x), state


def run_part(
    name: PartName, part: AnyLayer, params: Params, state: State, x: Inputs, context: AnyContext
) -> OutputsAndState:
    """A part of the container that has `context`. Errors and profiles get the part's name."""
    mask = context._mask_without_padding()
    if mask is not None and context.real_steps is not None and not padded.has_padding(x):
        mask = masked_rows.any_time_step(jnp.asarray(mask, bool))  # The time axis is gone.
    path = context._path if name is None else (*context._path, name)
    inner = dataclasses.replace(context, mask=mask, real_steps=None, _path=path, _entry=None)
    with contextlib.ExitStack() as scopes:
        if name is not None:
            scopes.enter_context(
                error_prefix(f"{structure.part_label(path)}, {structure.short_name(part)}")
            )
            scopes.enter_context(jax.named_scope(f"{name}_{type(part).__name__}"))
        return run_layer(LayerCall(part, params, state, padded.zero_padding(x), inner, name))


def _run_method(call: LayerCall, x: Inputs) -> OutputsAndState:
    """Runs the layer's code on `x`, which is `call.x` or its array."""
    layer, params, context = call.layer, call.params, call.context._entered(call.x, x)
    method, arrays = (
        call.method or layer.forward,
        jax.tree.leaves((params, padded.strip_lengths(x))),
    )
    if not structure.runs_user_code(layer):
        return method(params, call.state, x, context)
    with explain_padded_errors():
        if structure.parts_of(layer) or not any(map(is_low_precision, arrays)):
            return method(params, call.state, x, context)
        # The gradient of a broadcast is a sum in the broadcast's own type, and in bfloat16 a sum
        # of ones stops at 256. Built-in layers see to that themselves.
        y, state = method(upcast_tree(params), call.state, upcast_tree(x), context)
    return cast_floats(y, common_float_dtype(*map(abstract_like, arrays))), state


def _gets_the_array(call: LayerCall) -> bool:
    layer = call.layer
    if layer._is_container or structure.parts_of(layer):
        return False
    return structure.traits_of(layer) is not None or _is_proven_stepwise(call)


def _is_proven_stepwise(call: LayerCall) -> bool:
    """Whether no step reaches another step's outputs or the state. Then padding cannot show."""

    def run(values: Array, real_steps: Array, mask: Array) -> OutputsAndState:
        context = dataclasses.replace(call.context, mask=mask, real_steps=real_steps, _hooks=())
        context = context._entered(values, values)
        return call.layer.forward(
            upcast_tree(call.params), call.state, upcast_tree(values), context
        )

    values = padded.abstract_with_length(call.x.values, proof.symbolic_length(call.x))
    steps = jax.ShapeDtypeStruct(values.shape[:2], bool)
    if not (proven := proof.prove_stepwise(run, (values, steps, steps))):
        return False
    outputs = jax.tree.leaves(proven.results[0])
    # Code that reads the real steps may write to the padding, as -inf is written before a softmax.
    # Zeroing would undo that, unless `output_steps` says that there are no steps to zero.
    writes_padding = any(jaxprs.depends_on(proven.program, [1])[: len(outputs)])
    if writes_padding and call.layer.output_steps(call.x.real_steps) is not None:
        return False
    return all(proof.time_axes(array) == [1] for array in outputs)


def _with_output_steps(layer: AnyLayer, x: Padded, y: Inputs) -> Inputs:
    """What a layer gave for the array of `x`, with the steps that its `output_steps` says."""
    if padded.has_padding(y):
        return y
    before = x.real_steps
    if (after := layer.output_steps(before)) is not before:
        return padded.attach_lengths(y, after)
    return x if y is x.values else padded.attach_lengths(y, before, x.lengths)


def mask_over_steps(mask: Array | None, real_steps: Array) -> Array:
    """The mask for padded inputs, whose padding counts in no statistic."""
    if mask is not None and mask.shape[:2] != real_steps.shape:
        mask = masked_rows.any_time_step(mask)
    return sums.mask_weights(real_steps, None if mask is None else mask.astype(bool))
