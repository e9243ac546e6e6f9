"""The laws that show in a layer's traced program, or in its params."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._core import jaxprs, padded
from jaxnn._core.arrays import cast_floats, is_float
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._model.call import Hook, LayerCall, Proceed, run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import runs_user_code, settings_of
from jaxnn._training.frozen import check_no_hidden_frozen
from jaxnn.layers._wrappers import LowPrecision
from jaxnn.testing._subject import Subject


def _marks_seen(
    subject: Subject,
    layer: Layer,
    rule: jaxprs.Rule,
    *,
    mark_inputs: bool,
    hooks: tuple[Hook, ...] = (),
) -> set[jaxprs.Mark]:
    """Every mark that `rule` gives in a training pass. Integer inputs may start as "id"."""
    context, seen = Context(key=subject.key, training=True, _hooks=hooks), set()

    def forward(values: Inputs, params: Params) -> PyTree:
        x = jax.tree.map(
            lambda a, b: Padded(a, b.lengths) if padded.is_padded(b) else a, values, subject.x
        )
        return run_model(layer, params, subject.state, x, context)

    def recorded(name: str, marks: list[jaxprs.Mark], equation: jaxprs.Equation) -> jaxprs.Mark:
        seen.add(mark := rule(name, marks, equation))
        return mark

    values = padded.strip_lengths(subject.x)
    program = jax.make_jaxpr(forward)(values, subject.params)
    start = [
        "id" if mark_inputs and a.dtype.kind in "iu" else None for a in jax.tree.leaves(values)
    ]
    jaxprs.propagate(program, [*start, *[None] * len(jax.tree.leaves(subject.params))], recorded)
    return seen


def _ids(name: str, marks: list[jaxprs.Mark], equation: jaxprs.Equation) -> jaxprs.Mark:
    if name in ("gather", "dynamic_slice") and (index := jaxprs.first_mark(marks[1:])):
        return "rounded lookup" if index == "rounded" else "lookup" if index == "id" else None
    if name == "iota":
        return "range"
    given = jaxprs.first_mark([mark for mark in marks if mark in ("id", "rounded")])
    if name == "eq" and given and "range" in marks:  # One-hot rows.
        return "lookup"
    if not given or equation.outvars[0].aval.dtype == bool:
        return "range" if "range" in marks and name in jaxprs.MOVES else None
    if is_float(equation.outvars[0].aval):
        return "rounded" if name in jaxprs.MOVES else None
    return None if name == "rem" else given  # A hash takes any id.


def bad_ids_are_loud(subject: Subject) -> Iterator[str]:
    seen = _marks_seen(subject, subject.layer, _ids, mark_inputs=True)
    if "rounded lookup" in seen:
        yield "its ids pass through a float, which merges large ones."
    for bad in (-1, 2**30) if "lookup" in seen else ():

        def spoiled(entry: Inputs, bad: int = bad) -> Inputs:
            if padded.is_padded(entry):
                return Padded(spoiled(entry.values), entry.lengths)
            return np.full(entry.shape, bad, np.int32) if entry.dtype.kind in "iu" else entry

        y = subject.infer(jax.tree.map(spoiled, subject.x, is_leaf=padded.is_padded))
        if not any(np.isnan(array).any() for array in jax.tree.leaves(y)):
            yield f"the id {bad} gives plausible outputs. Use Embedding, which gives NaN."


def _precision(name: str, marks: list[jaxprs.Mark], equation: jaxprs.Equation) -> jaxprs.Mark:
    result, given = equation.outvars[0].aval, jaxprs.first_mark(marks)
    is_narrow = is_float(result) and result.dtype.itemsize < 4
    squares = name in ("square", "integer_pow") or (
        name == "mul" and equation.invars[0] is equation.invars[1]
    )
    if is_narrow and (squares or name == "exp"):
        return "square" if squares else "exp"
    if name == "iota" or (name in ("sin", "cos") and "position" in marks):
        return "position" if name == "iota" else "angles" if is_narrow else None
    steps = {("reduce_sum", "exp"): "a softmax", ("reduce_sum", "square"): "spread"}
    if name in ("sqrt", "rsqrt") and "spread" in marks:
        return "a norm"
    carries = name in jaxprs.MOVES or name in ("add", "mul", "div")
    return steps.get((name, given or ""), given if carries else None)


def _in_16_bits(call: LayerCall, proceed: Proceed) -> OutputsAndState:
    """The engine gives the user's code float32, but other code that calls it need not."""

    def forward(params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return call.layer.forward(params, state, cast_floats(x, "bfloat16"), context)

    is_exposed = runs_user_code(call.layer) and not settings_of(call.layer).float32
    return proceed(call._replace(method=forward) if is_exposed else call)


def is_wide_enough(subject: Subject) -> Iterator[str]:
    if any(is_float(leaf) and leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(subject.state)):
        yield "it keeps running statistics in a type narrower than float32."
    seen = _marks_seen(
        subject, LowPrecision(subject.layer), _precision, mark_inputs=False, hooks=(_in_16_bits,)
    )
    for what in seen & {"a softmax", "a norm", "angles"}:
        yield f"given 16-bit inputs, it computes {what} in 16 bits. Convert to float32 first."


def weights_are_found(subject: Subject) -> Iterator[str]:
    matrices = [np.asarray(leaf) for leaf in jax.tree.leaves(subject.fresh) if np.ndim(leaf) > 1]
    random = [
        np.sort(matrix, axis=None).tobytes() for matrix in matrices if len(np.unique(matrix)) > 3
    ]
    if len(set(random)) < len(random):
        yield (
            "init gives two copies of one array, which training would move apart. To tie them, "
            "keep one and use it twice. Otherwise give each a key of its own."
        )
    try:
        variables = Variables(subject.params, subject.state, subject.key)
        check_no_hidden_frozen(
            trace_model(subject.layer, variables, Rows(subject.x), training=True)
        )
    except ValueError as error:
        yield str(error)
