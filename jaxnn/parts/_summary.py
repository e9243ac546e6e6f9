"""`summary`: a model's layers with their sizes, output shapes and FLOPs."""

import re
from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._core import jaxprs, padded, paths, text_tables
from jaxnn._core.arrays import abstract_like, total_size
from jaxnn._core.errors import entry_point
from jaxnn._core.inputs import as_inputs
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.call import LayerCall, Proceed, run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import LayerPath, abstract_params, abstract_state, parts_of, short_name
from jaxnn.layers._containers import Sequential
from jaxnn.layers._stacked import Stacked

Spot = tuple[LayerPath, Layer]


@entry_point
def summary(model: Layer, x: Inputs = None) -> str:
    """A printable table of the layers, their paths and their sizes. It allocates no parameters.

    With inputs `x`, or their `jax.ShapeDtypeStruct`, it also has each layer's output shape and the
    FLOPs of its products, in a pass over all of `x`. A container's include those of its parts.

    >>> from jaxnn import mlp
    >>> print(summary(mlp([2, 64, 3]), np.ones((10, 2))))
    Layer                  Parameters    Output  FLOPs
    0  Dense(2, 64)               192  (10, 64)  2,560
    1  Activation('relu')           0  (10, 64)      0
    2  Dense(64, 3)               195   (10, 3)  3,840
    Total                         387   (10, 3)  6,400
    """
    require_layer("model", model)
    lines = [*_lines(model, (), 1), ("Total", ((), model), _parameters(model))]
    table = [["Layer", "Parameters"], *([text, f"{count:,}"] for text, _, count in lines)]
    if x is not None:
        seen = _Pass(model, x)
        table[0] += ["Output", "FLOPs"]
        for row, (_, spot, _) in zip(table[1:], lines, strict=True):
            row += [seen.shapes.get(spot, "not run"), f"{seen.flops_at(spot):,}"]
    return text_tables.as_text(table)


def _parameters(layer: Layer) -> int:
    return total_size(abstract_params(layer))


def _lines(layer: Layer, path: LayerPath, copies: int) -> Iterator[tuple[str, Spot, int]]:
    """Each layer's title and parameters. Within a `Repeat` or `Ensemble` all copies count."""
    times = layer._count() if isinstance(layer, Stacked) else 1
    if path or not isinstance(layer, Sequential):
        text = short_name(layer) + (f" ({times} copies)" if isinstance(layer, Stacked) else "")
        yield f"{paths.join(path)}  {text}".lstrip(), (path, layer), copies * _parameters(layer)
    for key, child in parts_of(layer).items():
        yield from _lines(child, path if key is None else (*path, key), copies * times)


class _Pass:
    """Traces a model under itself as a hook, which marks each layer's operations in the trace."""

    def __init__(self, model: Layer, x: Inputs) -> None:
        self.shapes, self._numbers, self._flops = (
            dict[Spot, str](),
            dict[Spot, int](),
            Counter[int](),
        )
        is_outline = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))

        def run(params: Params, state: State, x: Inputs, key: Array) -> Inputs:
            return run_model(model, params, state, x, Context(key=key, _hooks=(self,)))[0]

        x, key = (
            abstract_like(x if is_outline else as_inputs("x", x)),
            jax.eval_shape(jax.random.key, 0),
        )
        with plain(), jax.disable_jit(False):
            self._count(jax.make_jaxpr(run)(abstract_params(model), abstract_state(model), x, key))

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        spot = call.context._path, call.layer
        with jax.named_scope(f"jaxnn_spot_{self._numbers.setdefault(spot, len(self._numbers))}"):
            y, state = proceed(call)
        self.shapes[spot] = str(jax.tree.map(np.shape, padded.strip_lengths(y)))
        return y, state

    def _count(self, program: jaxprs.AnyJaxpr, times: int = 1, around: str = "") -> None:
        for equation in jaxprs.open_jaxpr(program).eqns:
            scopes = f"{around}/{equation.source_info.name_stack}"
            for number in set(re.findall(r"jaxnn_spot_(\d+)", scopes)):
                self._flops[int(number)] += times * jaxprs.flops(equation)
            for body in jaxprs.sub_jaxprs(equation):
                self._count(body, times * equation.params.get("length", 1), scopes)

    def flops_at(self, spot: Spot) -> int:
        return self._flops[self._numbers.get(spot, -1)]
