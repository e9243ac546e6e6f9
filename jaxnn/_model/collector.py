"""Holds the side outputs of a forward pass: what layers pass to `context.add_loss` and `log`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxnn._core.arrays import require_real_loss, upcast
from jaxnn._core.errors import LossShapeError
from jaxnn._core.padded import is_padded
from jaxnn._core.types import Array, ArrayLike, OutputsAndState, Shape
from jaxnn._model.fields import hide_private_fields


class MarkerHook:
    """A hook (a wrapper around each layer call) that changes nothing.

    It is only a way to put an object in the `Context`, where layers look it up.
    """

    def __call__(self, call: Any, proceed: Callable[..., OutputsAndState]) -> OutputsAndState:
        return proceed(call)


@hide_private_fields
@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["losses", "logs"], meta_fields=["_lost"]
)
@dataclasses.dataclass(frozen=True)
class Extras:
    """The auxiliary losses and logs that the layers added during one forward pass.

    Attributes:
        losses: For each name, the sum of the losses added under it: a scalar, or one per example.
        logs: The logged arrays by name. A name that was logged several times, as by repeated
            blocks, has its values stacked along a new leading axis.
    """

    losses: dict[str, Array]
    logs: dict[str, Array]
    # The names of values that were added inside a JAX transformation, and so could not be kept.
    _lost: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.losses or self.logs or self._lost)

    @classmethod
    def from_loss(cls, name: str, value: ArrayLike) -> Extras:
        array = _as_side_output(name, value)
        if array.ndim > 1:
            raise loss_shape_error(name, array.shape)
        require_real_loss(f"the added loss {name!r}", array)
        return cls({name: array}, {})

    @classmethod
    def from_log(cls, name: str, value: ArrayLike) -> Extras:
        return cls({}, {name: jax.lax.stop_gradient(_as_side_output(name, value))})


class Collector(MarkerHook):
    """Accumulates the side outputs of the layers that run while it is in their `Context`."""

    def __init__(self) -> None:
        self._trace_state = get_opaque_trace_state()
        self._losses: dict[str, Array] = {}
        self._logs: dict[str, list[Array]] = {}
        self._lost: tuple[str, ...] = ()

    def add(self, new: Extras) -> None:
        self._lost += new._lost
        if get_opaque_trace_state() != self._trace_state:
            # The values are tracers of an inner `scan`, `vmap` or similar, and must not escape it.
            self._lost += (*new.losses, *new.logs)
            return
        for name, value in new.losses.items():
            if name in self._losses:
                earlier = self._losses[name]
                if earlier.ndim and value.ndim and earlier.shape != value.shape:
                    raise loss_shape_error(name, f"{earlier.shape} and also {value.shape}")
                value = earlier + value
            self._losses[name] = value
        for name, value in new.logs.items():
            self._logs.setdefault(name, []).append(value)

    def extras(self) -> Extras:
        """Returns everything that has been added so far."""
        logs: dict[str, Array] = {}
        for name, values in self._logs.items():
            if len({value.shape for value in values}) > 1:  # Unequal shapes cannot be stacked.
                logs |= {f"{name}/{i}": value for i, value in enumerate(values)}
            else:
                logs[name] = jnp.stack(values) if len(values) > 1 else values[0]
        return Extras(dict(self._losses), logs, self._lost)


def _as_side_output(name: object, value: ArrayLike) -> Array:
    """Checks the name, and converts the value to floats of at least 32 bits."""
    # These names are taken in the training history.
    if not isinstance(name, str) or name == "loss" or name.startswith("val_"):
        raise ValueError(
            'an added loss or a log needs a name other than "loss" that does not start with '
            f'"val_", but got {name!r}.'
        )
    if is_padded(value):
        raise TypeError(f"{name!r} is a Padded. Reduce its time axis first, as global_pool does.")
    return upcast(jnp.asarray(value))


def loss_shape_error(name: str, shape: Shape | str) -> ValueError:
    return LossShapeError(
        f"the added loss {name!r} must be a scalar or one value for each row of x, but has shape "
        f"{shape}. Take the mean or the sum over its other axes."
    )
