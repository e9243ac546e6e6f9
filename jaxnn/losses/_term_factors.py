"""Recovers the coefficients with which a loss adds up its named terms.

A loss may return a dict of per-example terms, such as `{"a": a, "b": b, "loss": a + 0.1 * b}`,
where `"loss"` is the training objective. If the user gives `a` and `b` different sample weights,
each term must be averaged with its own weights before the terms are added. That needs the factors
1 and 0.1, which this file reads from the loss's jaxpr. A factor is any scalar that does not depend
on the outputs or the targets: a Python number, or an array that the loss closes over or computes.
"""

from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs, padded
from jaxnn._core.arrays import abstract_like
from jaxnn._core.types import AnyArray, Inputs, Loss
from jaxnn.losses import _user_losses as user_losses

_Operand = core.Var | core.Literal
_Constants = dict[core.Var, AnyArray]


def find_term_factors(
    loss: Loss, outputs: Inputs, targets: Inputs, weighted_terms: Collection[str]
) -> dict[str, AnyArray]:
    """Returns a factor per term, such that the objective is `sum(factor * weighted mean of term)`.

    Args:
        loss: The loss function.
        outputs: The loss's first argument. Only its shapes and dtypes are used.
        targets: The loss's second argument. Only its shapes and dtypes are used.
        weighted_terms: The names of the terms that have their own sample weights.
    """
    # Time sources are found only for padded sequences and a loss that treats time steps
    # independently. Such a loss is called on the bare arrays, without their lengths.
    if user_losses.find_time_sources(loss, outputs, targets) is not None:
        outputs, targets = padded.strip_lengths((outputs, targets))

    def compute_terms(outputs: Inputs, targets: Inputs) -> user_losses.Terms:
        return padded.strip_lengths(user_losses.call_checked(loss, outputs, targets))

    trace = jax.make_jaxpr(compute_terms, return_shape=True)
    closed_jaxpr, term_shapes = trace(*abstract_like((outputs, targets)))
    if unknown := set(weighted_terms) - set(term_shapes):
        raise ValueError(
            f"weights= has the key {min(unknown)!r}, but the loss's terms are {list(term_shapes)}."
            " A key must name one of those, or a built-in metric that is listed in metrics=."
        )
    if "loss" in weighted_terms:  # The objective has its own weights, so it is averaged directly.
        return {"loss": 1.0}
    if "loss" not in term_shapes:  # The objective is the plain sum of the terms.
        return dict.fromkeys(term_shapes, 1.0)

    jaxpr = jaxprs.open_jaxpr(closed_jaxpr)
    # JAX flattens a dict in the order of its sorted keys.
    outvars = dict(zip(sorted(term_shapes), jaxpr.outvars, strict=True))
    objective = outvars.pop("loss")
    term_names = {id(variable): name for name, variable in outvars.items()}
    producers = {id(equation.outvars[0]): equation for equation in jaxpr.eqns if equation.outvars}
    constants = _compute_constants(closed_jaxpr)
    factor_by_term: dict[str, AnyArray] = {}
    for name, factor in _expand_sum(objective, 1.0, term_names, producers, constants):
        factor_by_term[name] = factor_by_term.get(name, 0.0) + factor
    return factor_by_term


def _compute_constants(closed_jaxpr: jaxprs.AnyJaxpr) -> _Constants:
    """Returns the value of each variable that depends on none of the jaxpr's arguments."""
    jaxpr = jaxprs.open_jaxpr(closed_jaxpr)
    values = dict(zip(jaxpr.constvars, closed_jaxpr.consts, strict=True))
    for equation in jaxpr.eqns:
        is_known = all(isinstance(v, core.Literal) or v in values for v in equation.invars)
        if is_known and not equation.effects:
            results = jaxprs.eval_equation(equation, jaxprs.read_operands(values, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
    return values


def _expand_sum(
    variable: _Operand,
    factor: AnyArray,
    term_names: dict[int, str],
    producers: dict[int, jaxprs.Equation],
    constants: _Constants,
) -> Iterator[tuple[str, AnyArray]]:
    """Yields `(term name, factor)` pairs that add up to `factor * variable`.

    Args:
        variable: A variable or a literal of the jaxpr.
        factor: The number that `variable` is multiplied by in the objective.
        term_names: The name of each term, keyed by the `id` of its variable.
        producers: The equation that computes each variable, keyed by the variable's `id`.
        constants: The result of `_compute_constants`.

    Raises:
        ValueError: `variable` is not a linear combination of the terms.
    """
    if name := term_names.get(id(variable)):
        yield name, factor
        return
    if isinstance(variable, core.Literal) and not np.any(variable.val):  # `sum` starts from 0.
        return
    equation = producers.get(id(variable))
    summands = _split_linear_equation(equation, factor, constants) if equation else None
    if summands is None:
        raise ValueError(
            'with weights for each term, "loss" must be a sum of the other terms, each times a '
            'number, such as a + 0.1 * b. Write it in that form, omit "loss" to get the plain sum '
            'of the terms, or give "loss" weights of its own.'
        )
    for operand, operand_factor in summands:
        yield from _expand_sum(operand, operand_factor, term_names, producers, constants)


def _split_linear_equation(
    equation: jaxprs.Equation, factor: AnyArray, constants: _Constants
) -> list[tuple[_Operand, AnyArray]] | None:
    """Splits `factor` times the equation's output into summands, or returns None if nonlinear."""
    match equation.primitive.name, equation.invars:
        case "add", [a, b]:
            return [(a, factor), (b, factor)]
        case "sub", [a, b]:
            return [(a, factor), (b, -factor)]
        case "neg", [a]:
            return [(a, -factor)]
        case "convert_element_type", [a]:
            return [(a, factor)]
        case "mul", [a, b] if (scalar := _as_scalar(a, constants)) is not None:
            return [(b, factor * scalar)]
        case "mul", [a, b] if (scalar := _as_scalar(b, constants)) is not None:
            return [(a, factor * scalar)]
        case "div", [a, b] if (scalar := _as_scalar(b, constants)) is not None:
            return [(a, factor / scalar)]
    return None


def _as_scalar(operand: _Operand, constants: _Constants) -> AnyArray | None:
    """Returns the value of a constant that has one element, or None for any other operand."""
    value = operand.val if isinstance(operand, core.Literal) else constants.get(operand)
    if value is None or np.size(value) != 1:
        return None
    return jnp.asarray(value).astype(float).reshape(())
