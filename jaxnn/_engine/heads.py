"""A model's head: a last layer with large outputs, such as the logits of a vocabulary.

If the head computes each row alone, it can go in tiles with the loss, whatever lies before it. The
model runs as usual while a hook keeps the head's arguments. Nothing then reads the head's whole
outputs, so the compiler leaves them out.
"""

import dataclasses
from typing import NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnn._backend import tuning
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._core import jaxprs, padded
from jaxnn._core.arrays import abstract_like, is_float, total_size
from jaxnn._core.caching import memoize
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params
from jaxnn._data.rows import Rows
from jaxnn._engine import cost
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._model.call import LayerCall, Proceed, forward, run_layer
from jaxnn._model.context import Context
from jaxnn._model.extras import Collector
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, model_traits


class Head(NamedTuple):
    path: LayerPath
    layer: Layer
    number: int  # Of its call, among the calls of this layer at this path.
    rows: int  # In a tile.


class HeadRecorder:
    """A hook that keeps the calls of one pass that could be its head, with their outputs."""

    def __init__(self) -> None:
        self.level = get_opaque_trace_state()
        self.calls: list[LayerCall] = []
        self.outputs: list[Array] = []

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        y, state = proceed(call)
        x, array = padded.strip_lengths(call.x), padded.strip_lengths(y)
        if (
            isinstance(x, jax.Array)
            and isinstance(array, jax.Array)
            and is_float(x)
            and x.shape[:1] == array.shape[:1]
            and array.size > x.size
            and model_traits(call.layer).rowwise
            and not jax.tree.leaves(call.state)
            and get_opaque_trace_state() == self.level
        ):
            self.calls.append(call)
            self.outputs.append(array)
        return y, state

    def calls_like(self, path: object, layer: object) -> list[LayerCall]:
        return [call for call in self.calls if (call.context._path, call.layer) == (path, layer)]

    def call_of(self, head: Head) -> LayerCall:
        return self.calls_like(head.path, head.layer)[head.number]


def run_again(call: LayerCall, params: Params, x: Inputs) -> Inputs:
    """The outputs of a recorded call, for other params and some of its rows."""
    context = call.context._without_hook(HeadRecorder)._without_hook(Collector)
    context = dataclasses.replace(context, mask=None, _unmasked_rows=None)
    return padded.upcast_inputs(forward(call._replace(params=params, x=x, context=context))[0])


@memoize
def find(trace: ModelTrace, cpu: bool) -> Head | None:
    """The model's head, if it has one that is worth tiling."""
    scores = trace.outputs
    if isinstance(scores, dict) or not tuning.is_large_head(padded.strip_lengths(scores).size):
        return None
    if (last := _last_call(trace)) is None or padded.is_padded(scores) != padded.is_padded(last.x):
        return None
    alone = trace.variables._replace(params=last.params, state=last.state)
    row = cost.estimate(trace_model(last.head.layer, alone, Rows(last.x), training=True))
    params = total_size(last.params)
    if cpu:
        sizes = trace.rows, row.widest, row.total, params
        size = tuning.gradient_rows(*sizes, positions=row.positions, convolves=row.convolves)
    else:
        size = gpu_rules.head_rows(trace.rows, row.widest, params)
    return last.head._replace(rows=size) if size < trace.rows and not row.samples else None


class _LastCall(NamedTuple):
    head: Head
    params: Params  # This and the rest are abstract.
    state: Params
    x: Inputs


def _last_call(trace: ModelTrace) -> _LastCall | None:
    """The innermost recorded call whose outputs are the model's, but for their type."""
    candidates: list[_LastCall] = []

    def outputs(variables: Variables, x: Inputs) -> list[Array]:
        recorder = HeadRecorder()
        context = Context(key=variables.key, training=True, _hooks=(recorder,))
        y, _ = run_layer(
            LayerCall(
                trace.model, variables.params, variables.state, padded.zero_padding(x), context
            )
        )
        for call in recorder.calls:
            alike = recorder.calls_like(call.context._path, call.layer)
            head = Head(call.context._path, call.layer, list(map(id, alike)).index(id(call)), 0)
            candidates.append(_LastCall(head, *abstract_like((call.params, call.state, call.x))))
        return [padded.strip_lengths(y), *recorder.outputs]

    program = jax.make_jaxpr(outputs)(trace.variables, trace.x)
    number = which_is_first(program, len(candidates))
    return None if number is None else candidates[number]


def which_is_first(program: jaxprs.AnyJaxpr, count: int) -> int | None:
    """Of the `count` results after a program's first, the one that it is, but for its type."""
    program = jaxprs.open_jaxpr(program)
    last, *results = program.outvars[: 1 + count]
    sources = [last]
    for equation in reversed(program.eqns):
        if equation.primitive.name == "convert_element_type" and equation.outvars[0] is sources[-1]:
            sources.append(equation.invars[0])
    return next((i for i, result in enumerate(results) if any(result is s for s in sources)), None)
