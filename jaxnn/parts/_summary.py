"""`summary`: a table of a model's layers with their parameter counts, output shapes and FLOPs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core import jaxprs, padded, paths, text_tables
from jaxnn._core.arrays import abstract_like, total_size
from jaxnn._core.inputs import as_inputs
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.boundary import api_boundary
from jaxnn._model.call import LayerCall, Proceed, run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import LayerPath, abstract_params, abstract_state, parts_of, short_name
from jaxnn.layers._containers import Sequential
from jaxnn.layers._stacked import Stacked
from jaxnn.parts._selection import LayerId

_SCOPE_PREFIX = "jaxnn_layer_"


@api_boundary
def summary(model: Layer, x: Inputs | None = None) -> str:
    """Returns a printable table of a model's layers, with their paths and parameter counts.

    It allocates no parameters, so it works for a model of any size. The paths in the first column
    select layers, as in `parts.find`.

    Args:
        model: Any layer.
        x: Example inputs, or their `jax.ShapeDtypeStruct`. If given, the table also has each
            layer's output shape, and the FLOPs of its matmuls and convolutions in one forward pass
            over all of `x`. A container's FLOPs include those of its sublayers.

    >>> from jaxnn import mlp
    >>> print(summary(mlp([2, 64, 3]), np.ones((10, 2))))
    Layer                  Parameters    Output  FLOPs
    0  Dense(2, 64)               192  (10, 64)  2,560
    1  Activation('relu')           0  (10, 64)      0
    2  Dense(64, 3)               195   (10, 3)  3,840
    Total                         387   (10, 3)  6,400
    """
    require_layer("model", model)
    lines = list(_list_layers(model, path=(), outer_copies=1))
    lines.append(_Line("Total", layer_id=((), model), num_params=_count_params(model)))
    header = ["Layer", "Parameters"]
    rows = [[line.title, f"{line.num_params:,}"] for line in lines]
    if x is not None:
        profile = _Profile(model, x)
        header += ["Output", "FLOPs"]
        for row, line in zip(rows, lines, strict=True):
            row.append(profile.output_shapes.get(line.layer_id, "not run"))
            row.append(f"{profile.get_flops(line.layer_id):,}")
    return text_tables.as_text([header, *rows])


class _Line(NamedTuple):
    """One line of the table."""

    title: str
    layer_id: LayerId  # `(path, layer)`. A wrapper and the layer inside it share a path.
    num_params: int


def _list_layers(layer: Layer, path: LayerPath, outer_copies: int) -> Iterator[_Line]:
    """Yields a line for `layer` and for every layer inside it.

    A `Stacked` layer (`Repeat` or `Ensemble`) holds several copies of its sublayer. `outer_copies`
    is how many copies of `layer` the `Stacked` layers around it make. Parameter counts include all
    copies.
    """
    title, copies = short_name(layer), 1
    if isinstance(layer, Stacked):
        copies = layer._num_copies()
        title += f" ({copies} copies)"
    is_root_sequential = not path and isinstance(layer, Sequential)
    if not is_root_sequential:  # Its line would repeat the total.
        title = f"{paths.join(path)}  {title}".lstrip()
        yield _Line(title, (path, layer), outer_copies * _count_params(layer))
    for name, sublayer in parts_of(layer).items():
        sublayer_path = path if name is None else (*path, name)  # None is a wrapper's sublayer.
        yield from _list_layers(sublayer, sublayer_path, outer_copies * copies)


def _count_params(layer: Layer) -> int:
    return total_size(abstract_params(layer))


class _Profile:
    """The output shape and FLOPs of each layer, found by tracing the model without running it.

    During the trace, this object is a hook that intercepts every layer call, and puts it in a
    numbered `jax.named_scope`. An equation's FLOPs are added to each layer whose scope it is in.
    """

    def __init__(self, model: Layer, x: Inputs) -> None:
        self.output_shapes: dict[LayerId, str] = {}
        self._scope_numbers: dict[LayerId, int] = {}
        self._flops_by_scope = Counter[int]()

        def run(params: Params, state: State, x: Inputs, key: Array) -> Inputs:
            return run_model(model, params, state, x, Context(key=key)._with_hook(self))[0]

        is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))
        x = abstract_like(x if is_abstract else as_inputs("x", x))
        key = jax.eval_shape(jax.random.key, 0)
        # `plain()` turns optimizations off, so the counts are those of each layer's formula.
        with plain(), jax.disable_jit(False):
            jaxpr = jax.make_jaxpr(run)(abstract_params(model), abstract_state(model), x, key)
            self._count_flops(jaxpr)

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        layer_id = call.context._path, call.layer
        number = self._scope_numbers.setdefault(layer_id, len(self._scope_numbers))
        with jax.named_scope(f"{_SCOPE_PREFIX}{number}"):
            y, state = proceed(call)
        self.output_shapes[layer_id] = str(jax.tree.map(np.shape, padded.strip_lengths(y)))
        return y, state

    def get_flops(self, layer_id: LayerId) -> int:
        """Returns the FLOPs of a layer and its sublayers, or 0 if it never ran."""
        if layer_id not in self._scope_numbers:
            return 0
        return self._flops_by_scope[self._scope_numbers[layer_id]]

    def _count_flops(
        self, jaxpr: jaxprs.AnyJaxpr, repeats: int = 1, outer_scopes: str = ""
    ) -> None:
        """Adds up the FLOPs in `jaxpr`, which runs `repeats` times if it is the body of a scan."""
        for equation in jaxprs.open_jaxpr(jaxpr).eqns:
            scopes = f"{outer_scopes}/{equation.source_info.name_stack}"
            for number in set(re.findall(rf"{_SCOPE_PREFIX}(\d+)", scopes)):
                self._flops_by_scope[int(number)] += repeats * jaxprs.flops(equation)
            for body in jaxprs.sub_jaxprs(equation):
                self._count_flops(body, repeats * equation.params.get("length", 1), scopes)
