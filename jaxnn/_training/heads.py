"""Finds a model's head: a last part with large outputs, such as the logits of a vocabulary.

If the head computes each row alone, it can go in tiles with the loss, whatever lies before it. The
model runs as usual while its parts are watched. Nothing then reads the head's whole outputs, so
the compiler leaves them out.
"""

from typing import NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnn._backend import tuning
from jaxnn._core import padded, traces
from jaxnn._core.arrays import is_float, total_size
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._layers import precision
from jaxnn._layers.calls import Call, run_layer
from jaxnn._layers.context import Context
from jaxnn._layers.protocol import Layer, Outputs
from jaxnn._layers.structure import promises
from jaxnn._scoring.footprint import footprint
from jaxnn._scoring.model_traces import Trained


class Head(NamedTuple):
    layer: Layer
    state: State  # It holds no array.
    training: bool
    low: str | None
    tile_rows: int

    def __call__(self, params: Params, x: Inputs, key: Array) -> Inputs:
        context = Context(key=key, training=self.training, _low=self.low)
        return precision.widened(run_layer(Call(self.layer, params, self.state, x, context))[0])


class HeadFinder:
    """Intercepts the calls of one pass, and keeps those that could be a head."""

    head: Head | None = None

    def start(self) -> None:
        self.level = get_opaque_trace_state()
        self.calls: list[Call] = []
        self.outputs: list[Array] = []

    def __call__(self, call: Call) -> Outputs:
        y, state = call.run()
        y = padded.cleaned(y)
        x, array = padded.plain(call.x), padded.plain(y)
        if (
            isinstance(x, jax.Array)
            and isinstance(array, jax.Array)
            and is_float(x)
            and x.shape[:1] == array.shape[:1]
            and array.size > x.size
            and promises(call.layer).rowwise
            and not jax.tree.leaves(call.state)
            and get_opaque_trace_state() == self.level
        ):
            self.calls.append(call)
            self.outputs.append(array)
        return y, state

    def finds(self, model: Layer, trained: Trained, x: Inputs, scores: Inputs, cpu: bool) -> bool:
        """After the pass: whether it ended in a head that is worth tiling, which is then `head`."""
        if isinstance(scores, dict) or not tuning.is_large_head(padded.plain(scores).size):
            return False
        if (number := _last_call(model, trained, x)) is None:
            return False
        self.call = call = self.calls[number]
        if padded.is_padded(scores) != padded.is_padded(call.x):
            return False
        alone = Trained(call.params, call.state, trained.key, trained.version)
        row, rows = footprint(call.layer, alone, call.x, training=True), len(call.x)
        params = total_size(call.params)
        size = tuning.gradient_rows(
            rows, row.widest, row.total, params, cpu=cpu, positions=row.positions
        )
        if size < rows and not row.draws:
            self.head = Head(call.layer, call.state, call.context.training, call.context._low, size)
        return self.head is not None

    def arguments(self, x: Inputs) -> tuple[Params, Inputs]:
        """The head's params and inputs, for the model's inputs `x`."""
        return self.call.params, padded.poison_bad_lengths(self.call.x, x)


@by_outline
def _last_call(model: Layer, trained: Trained, x: Inputs) -> int | None:
    """The number of the innermost candidate whose outputs are the model's, but for their type."""
    finder = HeadFinder()

    def outputs(trained: Trained, x: Inputs) -> list[Array]:
        finder.start()
        context = Context(key=trained.key, training=True, _intercept=finder)
        y, _ = run_layer(Call(model, trained.params, trained.state, padded.cleaned(x), context))
        return [padded.plain(y), *finder.outputs]

    program = traces.bare(jax.make_jaxpr(outputs)(trained, x))
    last, *candidates = program.outvars
    sources = [last]
    for equation in reversed(program.eqns):
        if equation.primitive.name == "convert_element_type" and equation.outvars[0] is sources[-1]:
            sources.append(equation.invars[0])
    return next((i for i, c in enumerate(candidates) if any(c is s for s in sources)), None)
