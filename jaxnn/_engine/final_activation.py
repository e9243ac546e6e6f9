"""Finds a softmax or sigmoid at the end of a model's own code, which a loss might apply again."""

import functools

from jax.extend import core

from jaxnn._core import jaxprs
from jaxnn._core.arrays import is_float
from jaxnn._core.jaxprs import AnyJaxpr, Equation, Mark
from jaxnn._core.tracing import Computation
from jaxnn._engine.model_trace import ModelTrace

_PROBABILITIES = ("softmax", "sigmoid")
# These leave a probability one: selecting, clipping, and the steps of a mean.
_KEEPING = jaxprs.MOVES | {
    *("select_n", "clamp", "max", "min", "concatenate", "stack", "gather", "add"),
    *("reduce_sum", "reduce_max", "reduce_min"),
}
_FORMULAS = {
    ("exp", "log_softmax"): "softmax",
    ("reduce_sum", "exp"): "total",
    ("div", "exp", "total"): "softmax",
    ("add", "exp"): "one_plus",
    ("div", "one_plus"): "sigmoid",
    ("log", "total"): "log_total",
    ("abs", "total"): "total",
    ("add", "log_total", "value"): "log_total",
    ("sub", "value", "log_total"): "log_softmax",
}


def _enlarges(equation: Equation) -> bool:
    """Whether a product or a quotient has a constant that can take a probability out of [0, 1]."""
    constants = (v.val for v in equation.invars if isinstance(v, core.Literal))
    is_product = equation.primitive.name == "mul"
    return any(not 0 <= c <= 1 if is_product else not c >= 1 for c in constants)


def _mark(name: str, marks: list[Mark], equation: Equation) -> Mark:
    marks = {"select_n": marks[1:], "gather": marks[:1]}.get(name, marks)  # Without what picks.
    inputs = [mark for mark in marks if mark]
    if not inputs:
        return None
    if known := _FORMULAS.get((name, *inputs)):
        return known
    # A share of a probability is one too, as in a mean or a mixture. A multiple is a capped logit.
    scaled = (name == "mul" or (name == "div" and marks[0] and not marks[1])) and not _enlarges(
        equation
    )
    if len(set(inputs)) == 1 and inputs[0] in _PROBABILITIES and (scaled or name in _KEEPING):
        return inputs[0]
    if name in jaxprs.MOVES:
        return inputs[0]
    return {"exp": "exp", "logistic": "sigmoid"}.get(name, "value")


def find_in_trace(trace: ModelTrace) -> str | None:
    """The softmax or sigmoid that gives a model's first output, if its own code ends in one."""
    return _of_computation(trace.traced.computation)


@functools.lru_cache(maxsize=128)
def _of_computation(computation: Computation) -> str | None:
    return find_in_jaxpr(computation.jaxpr)


def find_in_jaxpr(jaxpr: AnyJaxpr) -> str | None:
    # Integers count for nothing, so that a mean over a sequence's length is still a mean.
    marks = ["value" if is_float(v.aval) else None for v in jaxprs.open_jaxpr(jaxpr).invars]
    found = jaxprs.propagate(jaxpr, marks, _mark)[0]
    return found if found in _PROBABILITIES else None
