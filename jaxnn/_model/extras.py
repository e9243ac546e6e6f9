"""Collects a model's side outputs ("extras"): what its layers pass to `add_loss` and `log`.

A caller that wants the extras runs the model with `collect`. A traced array cannot escape from a
`scan`, `vmap` or `checkpoint` as a side effect. A container that uses one of those therefore calls
`collect_if_wanted` inside the transformation, returns the extras along with its outputs, and
passes them to `add` outside.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from jaxnn._core.types import Array
from jaxnn._model.collector import Collector, Extras, loss_shape_error
from jaxnn._model.context import Context

Result = TypeVar("Result")


def collect(function: Callable[[Context], Result], context: Context) -> tuple[Result, Extras]:
    """Returns `function(context)`, and the extras that layers added during that call."""
    collector = Collector()
    return function(context._with_hook(collector)), collector.extras()


def collect_if_wanted(
    function: Callable[[Context], Result], context: Context
) -> tuple[Result, Extras | None]:
    """Like `collect`, but the extras are None if there are none or no caller is collecting."""
    if context._find_hook(Collector) is None:
        return function(context), None
    result, extras = collect(function, context)
    return result, extras or None


def add(context: Context, extras: Extras | None) -> None:
    """Passes extras from `collect_if_wanted` on to the enclosing `collect`."""
    context._add_extras(extras)


def reduce_over_copies(stacked: Extras | None, reduce: Callable[..., Array]) -> Extras | None:
    """Reduces the losses over a leading axis of repeated blocks or ensemble members.

    The logs keep that axis.
    """
    if stacked is None:
        return None
    losses = {name: reduce(values, axis=0) for name, values in stacked.losses.items()}
    return dataclasses.replace(stacked, losses=losses)


def check(extras: Extras, rows: int) -> None:
    """Raises if an extra was lost, or has a bad name or shape. `rows` is the batch size."""
    if extras._lost:  # The names that were added inside a JAX transformation of the user's.
        raise ValueError(
            f"{extras._lost[0]!r} would be lost, since it is added inside your own scan, vmap, "
            "checkpoint, cond, grad or jit. Use jaxnn.Repeat, jaxnn.Ensemble, jaxnn.Remat or a "
            "Python loop, or return the value from the transformed function and add it outside."
        )
    if both := extras.losses.keys() & extras.logs.keys():
        raise ValueError(f"{min(both)!r} names both an added loss and a log. Rename one.")
    for name, value in extras.losses.items():
        if value.shape not in ((), (rows,)):
            raise loss_shape_error(name, value.shape)
