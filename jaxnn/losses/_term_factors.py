"""Which terms of a loss make up its objective, where each term has weights of its own."""

import functools
from collections.abc import Collection

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs, padded
from jaxnn._core.arrays import abstract_like
from jaxnn._core.types import Inputs, Loss, Unchecked
from jaxnn.losses import _user_losses as user_losses


def factors(
    loss: Loss, outputs: Inputs, targets: Inputs, weighed: Collection[str]
) -> dict[str, float]:
    """The objective is the sum of these terms' weighted means, each times its factor.

    Unless `"loss"` has weights itself, the factors are read from how the loss adds it up.
    """
    if user_losses.steps_of_terms(loss, outputs, targets) is not None:
        outputs, targets = padded.strip_lengths((outputs, targets))

    def terms(outputs: Inputs, targets: Inputs) -> user_losses.Terms:
        return padded.strip_lengths(user_losses.call_checked(loss, outputs, targets))

    program, outline = jax.make_jaxpr(terms, return_shape=True)(*abstract_like((outputs, targets)))
    if unknown := set(weighed) - set(outline):
        raise ValueError(
            f"weights has the key {min(unknown)!r}, but the loss's terms are {list(outline)}."
        )
    if "loss" in weighed:
        return {"loss": 1.0}
    if "loss" not in outline:
        return dict.fromkeys(outline, 1.0)
    results = dict(zip(sorted(outline), jaxprs.open_jaxpr(program).outvars, strict=True))
    whole, found = results.pop("loss"), dict[str, float]()
    names = {id(variable): name for name, variable in results.items()}
    sources = {id(e.outvars[0]): e for e in jaxprs.open_jaxpr(program).eqns if e.outvars}
    _unfold(whole, 1.0, names, sources, found)
    return dict(sorted(found.items()))


def _unfold(
    variable: Unchecked,
    factor: float,
    names: dict[int, str],
    sources: dict[int, jaxprs.Equation],
    found: dict[str, float],
) -> None:
    """Adds to `found` the terms that `factor * variable` is a sum of."""
    if name := names.get(id(variable)):
        found[name] = found.get(name, 0.0) + factor
        return
    unfold = functools.partial(_unfold, names=names, sources=sources, found=found)
    equation = sources.get(id(variable))
    operation, operands = (equation.primitive.name, equation.invars) if equation else ("", [])
    numbers = [_number(operand) for operand in [variable, *operands]]
    if operation in ("add", "sub"):
        unfold(operands[0], factor)
        unfold(operands[1], factor if operation == "add" else -factor)
    elif operation in ("neg", "convert_element_type"):
        unfold(operands[0], -factor if operation == "neg" else factor)
    elif operation == "mul" and numbers[1] is not None:
        unfold(operands[1], factor * numbers[1])
    elif operation in ("mul", "div") and numbers[2] is not None:
        unfold(operands[0], factor * numbers[2] if operation == "mul" else factor / numbers[2])
    elif numbers[0] != 0:
        raise ValueError(
            'with weights for each term, "loss" must be a sum of the other terms, each times a '
            "number, such as a + 0.1 * b. Write it so, leave it out to get their plain sum, or "
            'give "loss" weights of its own.'
        )


def _number(operand: Unchecked) -> float | None:
    is_number = isinstance(operand, core.Literal) and not np.ndim(operand.val)
    return float(operand.val) if is_number else None
