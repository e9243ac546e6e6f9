"""Finds a softmax or sigmoid that would be applied twice, in the traced program."""

from jaxnn._core import traces
from jaxnn._core.traces import Equation, Mark, Program

_PROBABILITIES = ("softmax", "sigmoid")
# These leave a probability one: selecting, clipping, and the steps of a mean.
_KEEPING = traces.MOVES | {"select_n", "clamp", "max", "min", "concatenate", "add", "reduce_sum"}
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


def _ending(name: str, marks: list[Mark], _: Equation) -> Mark:
    inputs = [mark for mark in (marks[1:] if name == "select_n" else marks) if mark]
    if not inputs:
        return None
    if known := _FORMULAS.get((name, *inputs)):
        return known
    scaled = name in ("div", "mul") and len(inputs) == 1 and (name == "mul" or marks[0])
    if len(set(inputs)) == 1 and inputs[0] in _PROBABILITIES and (scaled or name in _KEEPING):
        return inputs[0]
    if name in traces.MOVES:
        return inputs[0]
    return {"exp": "exp", "logistic": "sigmoid"}.get(name, "value")


def final_activation(model: Program, inputs: int) -> str | None:
    """The softmax or sigmoid that gives a program's first result, if one does."""
    ending = traces.flow(model, ["value"] * inputs, _ending)[0]
    return ending if ending in _PROBABILITIES else None


def _reading(name: str, marks: list[Mark], _: Equation) -> Mark:
    if "squashed" in marks:
        return "squashed"
    if "exp" in marks:
        return "squashed" if name in ("log", "log1p") else "exp"
    if "raw" not in marks:
        return None
    if name in ("exp", "logistic"):
        return "exp"
    shifts = name in ("sub", "neg", "abs", "reduce_max", "reduce_min", "div", "mul")
    return "raw" if shifts or name in _KEEPING else None


def takes_logits(loss: Program, inputs: int) -> bool:
    """Whether a loss takes the logarithm of exponentials of its first argument."""
    return "squashed" in traces.flow(loss, ["raw", *[None] * (inputs - 1)], _reading)
