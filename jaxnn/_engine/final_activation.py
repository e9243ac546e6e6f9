"""Detects from a jaxpr that a model ends in a softmax or a sigmoid.

A loss that takes logits would silently apply such an activation a second time. To detect it, each
value in the jaxpr gets a "mark": a string that says what the value is known to be, such as "exp"
or "softmax". `jaxprs.propagate` computes the marks from the inputs to the outputs.
"""

import functools

from jax.extend import core

from jaxnn._core import jaxprs
from jaxnn._core.arrays import is_float
from jaxnn._core.jaxprs import AnyJaxpr, Equation, Mark
from jaxnn._core.tracing import Computation
from jaxnn._engine.model_trace import ModelTrace

_PROBABILITY_MARKS = ("softmax", "sigmoid")
# Primitives whose result still counts as a probability: reshaping, selecting, clipping, and the
# sums that make up a mean.
_PROBABILITY_PRESERVING = jaxprs.DATA_MOVEMENT_PRIMITIVES | {
    *("select_n", "clamp", "max", "min", "concatenate", "stack", "gather", "add"),
    *("reduce_sum", "reduce_max", "reduce_min"),
}
# Maps (primitive, *marks of its operands) to the mark of its result. "value" marks any other float.
# Constants have no mark, so ("add", "exp") is `1 + exp(x)`, and the rule after it is `1 / ...`.
_PATTERNS = {
    ("exp", "log_softmax"): "softmax",
    ("reduce_sum", "exp"): "sum_exp",
    ("div", "exp", "sum_exp"): "softmax",
    ("add", "exp"): "one_plus_exp",
    ("div", "one_plus_exp"): "sigmoid",
    ("log", "sum_exp"): "logsumexp",
    ("abs", "sum_exp"): "sum_exp",
    ("add", "logsumexp", "value"): "logsumexp",
    ("sub", "value", "logsumexp"): "log_softmax",
}


def _may_leave_unit_interval(equation: Equation) -> bool:
    """Returns whether a `mul` or `div` has a constant that can move a value out of [0, 1]."""
    constants = (v.val for v in equation.invars if isinstance(v, core.Literal))
    if equation.primitive.name == "mul":
        return not all(0 <= constant <= 1 for constant in constants)
    return not all(constant >= 1 for constant in constants)


def _mark_result(primitive: str, marks: list[Mark], equation: Equation) -> Mark:
    """Returns the mark of an equation's result, given the marks of its operands."""
    if primitive == "select_n":
        marks = marks[1:]  # Ignore the predicate.
    elif primitive == "gather":
        marks = marks[:1]  # Ignore the indices.
    known_marks = [mark for mark in marks if mark]  # Drops constants and integers.
    if not known_marks:
        return None
    if matched := _PATTERNS.get((primitive, *known_marks)):
        return matched
    # A fraction of a probability, as in a mean or a mixture, is still a probability. A multiple,
    # such as `30 * sigmoid(x)`, is a capped logit.
    is_scaling = primitive == "mul" or (primitive == "div" and marks[0] and not marks[1])
    is_fraction = is_scaling and not _may_leave_unit_interval(equation)
    all_probabilities = len(set(known_marks)) == 1 and known_marks[0] in _PROBABILITY_MARKS
    if all_probabilities and (is_fraction or primitive in _PROBABILITY_PRESERVING):
        return known_marks[0]
    if primitive in jaxprs.DATA_MOVEMENT_PRIMITIVES:
        return known_marks[0]
    return {"exp": "exp", "logistic": "sigmoid"}.get(primitive, "value")


def find_in_trace(trace: ModelTrace) -> str | None:
    """Returns the activation of the model's first output: "softmax", "sigmoid" or None."""
    return _find_in_computation(trace.traced.computation)


@functools.lru_cache(maxsize=128)
def _find_in_computation(computation: Computation) -> str | None:
    return find_in_jaxpr(computation.jaxpr)


def find_in_jaxpr(jaxpr: AnyJaxpr) -> str | None:
    """Returns the activation of the jaxpr's first output: "softmax", "sigmoid" or None."""
    # Integer inputs get no mark, so that dividing by a sequence's length still counts as a mean.
    marks = ["value" if is_float(v.aval) else None for v in jaxprs.open_jaxpr(jaxpr).invars]
    output_mark = jaxprs.propagate(jaxpr, marks, _mark_result)[0]
    return output_mark if output_mark in _PROBABILITY_MARKS else None
