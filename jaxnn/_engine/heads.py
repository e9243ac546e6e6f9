"""Finds a model's head: a last layer whose outputs are large, such as logits over a vocabulary.

If the head is independent across rows (the examples of a batch), then the head and the loss can run
on a few rows (a "tile") at a time, whatever the earlier layers do. The model runs as usual while a
hook, which wraps every layer call, records the head's arguments. The head is then run again on each
tile. Nothing reads the head's outputs for the full batch, so the compiler never computes them.
"""

import dataclasses
from typing import NamedTuple, cast

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnn._backend import tuning
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._core import jaxprs, padded
from jaxnn._core.arrays import abstract_like, is_float, total_size
from jaxnn._core.caching import memoize
from jaxnn._core.containers import is_tree
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._data.rows import Rows
from jaxnn._engine import cost
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._model.call import LayerCall, Proceed, forward, run_layer
from jaxnn._model.context import Context
from jaxnn._model.extras import Collector
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, model_traits


class Head(NamedTuple):
    """Identifies the layer call that is a model's head, and gives its tile size."""

    path: LayerPath  # Where the layer is in the model.
    layer: Layer
    call_index: int  # Which call is the head, if this layer is called several times at this path.
    rows: int  # Number of rows per tile.


class HeadRecorder:
    """Hook that records each layer call that could be the head, along with its outputs."""

    def __init__(self) -> None:
        self.trace_state = get_opaque_trace_state()
        self.calls: list[LayerCall] = []
        self.outputs: list[Array] = []

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        y, state = proceed(call)
        inputs, outputs = padded.strip_lengths(call.x), padded.strip_lengths(y)
        if (
            isinstance(inputs, jax.Array)
            and isinstance(outputs, jax.Array)
            and is_float(inputs)
            and inputs.shape[:1] == outputs.shape[:1]
            and outputs.size > inputs.size
            and model_traits(call.layer).rowwise  # Declared to be independent across rows.
            and not jax.tree.leaves(call.state)
            # Tracers from inside a nested transformation, such as a scan, must not escape it.
            and get_opaque_trace_state() == self.trace_state
        ):
            self.calls.append(call)
            self.outputs.append(outputs)
        return y, state

    def find_calls(self, path: object, layer: object) -> list[LayerCall]:
        """Returns the recorded calls of `layer` at `path`, in order."""
        return [call for call in self.calls if (call.context._path, call.layer) == (path, layer)]

    def get_call(self, head: Head) -> LayerCall:
        """Returns the recorded call that `head` identifies."""
        return self.find_calls(head.path, head.layer)[head.call_index]


def rerun_call(call: LayerCall, params: Params, x: Inputs) -> Inputs:
    """Repeats a recorded call with the given params, on a tile `x` of its inputs."""
    # Remove the hook that collects layers' losses and logs, since the first call added them.
    context = call.context._without_hook(HeadRecorder)._without_hook(Collector)
    # Both masks of zero-weight rows have the size of the full batch, so they do not fit a tile.
    context = dataclasses.replace(context, mask=None, _unmasked_rows=None)
    y, _ = forward(call._replace(params=params, x=x, context=context))
    return padded.upcast_to_float32(y)


@memoize
def find_head(trace: ModelTrace, on_cpu: bool) -> Head | None:
    """Returns the head of the traced model, or None if it has none that is worth tiling."""
    outputs = trace.outputs
    if is_tree(outputs) or not tuning.is_large_head(padded.strip_lengths(outputs).size):
        return None
    call = _find_output_call(trace)
    if call is None or padded.is_padded(outputs) != padded.is_padded(call.x):
        return None
    variables = trace.variables._replace(params=call.params, state=call.state)
    row_cost = cost.estimate(trace_model(call.head.layer, variables, Rows(call.x), training=True))
    num_params = total_size(call.params)
    if on_cpu:
        tile_size = tuning.training_tile_size(
            trace.num_rows,
            row_cost.max_elements,
            row_cost.total_elements,
            num_params,
            positions=row_cost.positions,  # Time steps or pixels per row.
        )
    else:
        tile_size = gpu_rules.head_tile_size(trace.num_rows, row_cost.max_elements, num_params)
    if tile_size >= trace.num_rows or row_cost.uses_randomness:
        return None
    return call.head._replace(rows=tile_size)


class _Candidate(NamedTuple):
    """A layer call that could be the head, with its arguments as abstract values."""

    head: Head  # Its `rows` is 0 until `find_head` chooses the tile size.
    params: Params
    state: State
    x: Inputs


def _find_output_call(trace: ModelTrace) -> _Candidate | None:
    """Returns the innermost recorded call that produces the model's outputs, ignoring casts."""
    candidates: list[_Candidate] = []

    def run_and_record(variables: Variables, x: Inputs) -> list[Array]:
        recorder = HeadRecorder()
        context = Context(key=variables.key, training=True)._with_hook(recorder)
        x = padded.zero_padding(x)
        y, _ = run_layer(LayerCall(trace.model, variables.params, variables.state, x, context))
        for call in recorder.calls:
            same_layer_calls = recorder.find_calls(call.context._path, call.layer)
            call_index = list(map(id, same_layer_calls)).index(id(call))
            head = Head(call.context._path, cast(Layer, call.layer), call_index, rows=0)
            candidates.append(_Candidate(head, *abstract_like((call.params, call.state, call.x))))
        return [padded.strip_lengths(y), *recorder.outputs]

    jaxpr = jax.make_jaxpr(run_and_record)(trace.variables, trace.x)
    index = find_output_index(jaxpr, len(candidates))
    return None if index is None else candidates[index]


def find_output_index(jaxpr: jaxprs.AnyJaxpr, num_candidates: int) -> int | None:
    """Returns the index of the candidate that is the model's output, ignoring dtype casts.

    The jaxpr must return the model's output followed by `num_candidates` candidate outputs.
    Returns None if no candidate matches.
    """
    jaxpr = jaxprs.open_jaxpr(jaxpr)  # Unwraps a `ClosedJaxpr`.
    output, *candidates = jaxpr.outvars[: 1 + num_candidates]
    sources = [output]  # The output, then each variable that it was cast from.
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name == "convert_element_type" and equation.outvars[0] is sources[-1]:
            sources.append(equation.invars[0])
    for index, candidate in enumerate(candidates):
        if any(candidate is source for source in sources):
            return index
    return None
