"""The checks of `check_layer` that inspect a layer's jaxpr or its params.

Each `check_*` function takes a harness (the layer with its params and inputs), and yields a message
for every violation. The caller puts the layer's name first, so "it" in a message is the layer.

To find a pattern in a jaxpr, a rule gives each equation's result a "mark": a string that says what
the value is, computed from the marks of the operands. `jaxprs.propagate` applies the rule from
inputs to outputs.
"""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._core import jaxprs, padded
from jaxnn._core.arrays import cast_floats, is_float
from jaxnn._core.jaxprs import Equation, Mark
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._model.call import Hook, LayerCall, Proceed, run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import inherited_traits, runs_user_code
from jaxnn._training.frozen import check_no_hidden_frozen
from jaxnn.layers._wrappers import LowPrecision
from jaxnn.testing._harness import LayerHarness


def _collect_marks(
    harness: LayerHarness,
    layer: Layer,
    rule: jaxprs.Rule,
    *,
    mark_ids: bool,
    hooks: tuple[Hook, ...] = (),
) -> set[Mark]:
    """Returns every mark that `rule` assigns in the jaxpr of a forward pass in training mode.

    With `mark_ids`, integer inputs start with the mark "id".
    """
    context = dataclasses.replace(Context(key=harness.key, training=True), _hooks=hooks)
    seen = set()

    def forward(values: Inputs, params: Params) -> PyTree:
        x = jax.tree.map(
            lambda a, b: Padded(a, b.lengths) if padded.is_padded(b) else a, values, harness.x
        )
        return run_model(layer, params, harness.state, x, context)

    def recording_rule(primitive: str, marks: list[Mark], equation: Equation) -> Mark:
        mark = rule(primitive, marks, equation)
        seen.add(mark)
        return mark

    values = padded.strip_lengths(harness.x)
    jaxpr = jax.make_jaxpr(forward)(values, harness.params)
    input_marks = [
        "id" if mark_ids and array.dtype.kind in "iu" else None for array in jax.tree.leaves(values)
    ]
    param_marks = [None] * len(jax.tree.leaves(harness.params))
    jaxprs.propagate(jaxpr, [*input_marks, *param_marks], recording_rule)
    return seen


def _track_ids(primitive: str, marks: list[Mark], equation: Equation) -> Mark:
    """Marks how integer ids are used.

    The marks are "id", "float id" (an id that has been cast to a float), "range" (an `arange`), and
    "lookup" or "float id lookup" for the result of indexing with an id or with a float id.
    """
    if primitive in ("gather", "dynamic_slice") and (index := jaxprs.first_mark(marks[1:])):
        return {"id": "lookup", "float id": "float id lookup"}.get(index)
    if primitive == "iota":
        return "range"
    id_mark = jaxprs.first_mark([mark for mark in marks if mark in ("id", "float id")])
    if primitive == "eq" and id_mark and "range" in marks:  # A one-hot encoding.
        return "lookup"
    only_moves_data = primitive in jaxprs.DATA_MOVEMENT_PRIMITIVES
    if not id_mark or equation.outvars[0].aval.dtype == bool:
        return "range" if "range" in marks and only_moves_data else None
    if is_float(equation.outvars[0].aval):
        return "float id" if only_moves_data else None
    return None if primitive == "rem" else id_mark  # Any id is valid after a modulo.


def check_invalid_ids(harness: LayerHarness) -> Iterator[str]:
    """Checks that ids are never cast to floats, and that an id out of range gives NaN."""
    marks = _collect_marks(harness, harness.layer, _track_ids, mark_ids=True)
    if "float id lookup" in marks:
        yield "its ids are cast to a float, which cannot tell large ids apart."
    if "lookup" not in marks:
        return
    for bad_id in (-1, 2**30):

        def fill_with_bad_id(value: Inputs, bad_id: int = bad_id) -> Inputs:
            if padded.is_padded(value):
                return Padded(fill_with_bad_id(value.values), value.lengths)
            return np.full(value.shape, bad_id, np.int32) if value.dtype.kind in "iu" else value

        y = harness.infer(jax.tree.map(fill_with_bad_id, harness.x, is_leaf=padded.is_padded))
        if not any(np.isnan(array).any() for array in jax.tree.leaves(y)):
            yield f"the bad id {bad_id} gives plausible outputs. Use Embedding, which gives NaN."


def _track_16bit_math(primitive: str, marks: list[Mark], equation: Equation) -> Mark:
    """Marks the computations that lose too much precision in 16 bits.

    It finds "a softmax" (exp, then a sum), "a norm" (a square, a sum, then a root) and "angles"
    (the sine or cosine of a position, as in rotary embeddings). Other marks are intermediate steps.
    """
    result, operand_mark = equation.outvars[0].aval, jaxprs.first_mark(marks)
    is_16bit = is_float(result) and result.dtype.itemsize < 4
    is_square = primitive in ("square", "integer_pow") or (
        primitive == "mul" and equation.invars[0] is equation.invars[1]
    )
    if is_16bit and is_square:
        return "square"
    if is_16bit and primitive == "exp":
        return "exp"
    if primitive == "iota":
        return "position"
    if primitive in ("sin", "cos") and "position" in marks:
        return "angles" if is_16bit else None
    if primitive in ("sqrt", "rsqrt") and "sum of squares" in marks:
        return "a norm"
    if primitive == "reduce_sum" and operand_mark in ("exp", "square"):
        return "a softmax" if operand_mark == "exp" else "sum of squares"
    keeps_mark = primitive in jaxprs.DATA_MOVEMENT_PRIMITIVES or primitive in ("add", "mul", "div")
    return operand_mark if keeps_mark else None


def _pass_16bit_inputs(call: LayerCall, proceed: Proceed) -> OutputsAndState:
    """Hook (a wrapper around every layer call) that casts custom layers' inputs to bfloat16.

    jaxnn itself passes float32 to a custom layer, but other code that calls the layer might not.
    """

    def forward(params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return call.layer.forward(params, state, cast_floats(x, "bfloat16"), context)

    # A layer that declares `Traits(float32=True)` always computes in float32.
    may_get_16bit = runs_user_code(call.layer) and not inherited_traits(call.layer).float32
    return proceed(call._replace(method=forward) if may_get_16bit else call)


def check_precision(harness: LayerHarness) -> Iterator[str]:
    """Checks that norms, softmax, angles and running statistics use at least float32."""
    if any(is_float(leaf) and leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(harness.state)):
        yield "it keeps running statistics in a dtype with fewer than 32 bits."
    marks = _collect_marks(
        harness,
        LowPrecision(harness.layer),  # Runs the layer in 16 bits.
        _track_16bit_math,
        mark_ids=False,
        hooks=(_pass_16bit_inputs,),
    )
    for what in marks & {"a softmax", "a norm", "angles"}:
        yield f"given 16-bit inputs, it computes {what} in 16 bits. Convert to float32 first."


def check_tied_and_frozen_params(harness: LayerHarness) -> Iterator[str]:
    """Checks that `init` duplicates no random matrix, and that no `Frozen` sublayer is hidden.

    If custom code calls a `Frozen` that is not listed as a sublayer, training would update it.
    """
    leaves = jax.tree.leaves(harness.initial_params)
    matrices = [np.asarray(leaf) for leaf in leaves if np.ndim(leaf) > 1]
    # Matrices are compared by their sorted values, which catches a transposed copy too. A matrix
    # with few distinct values is not random, and may be repeated.
    fingerprints = [
        np.sort(matrix, axis=None).tobytes() for matrix in matrices if len(np.unique(matrix)) > 3
    ]
    if len(set(fingerprints)) < len(fingerprints):
        yield (
            "init returns two copies of one array, which training would update separately. To tie "
            "them, keep one and use it twice. Otherwise initialize each with a different key."
        )
    try:
        variables = Variables(harness.params, harness.state, harness.key)
        check_no_hidden_frozen(
            trace_model(harness.layer, variables, Rows(harness.x), training=True)
        )
    except ValueError as error:
        yield str(error)
