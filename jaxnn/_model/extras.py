"""Side outputs: the losses and logs that layers add beside their outputs.

Whoever wants them runs the model under the hook `Collector`. No array can leave a loop or a
transformation by the side, so a container that uses one collects within it, returns what it has
`collected` with its outputs, and adds that again outside.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxnn._core.arrays import upcast
from jaxnn._core.padded import is_padded
from jaxnn._core.types import AnyContext, Array, OutputsAndState, PyTree, Unchecked
from jaxnn._model.call import LayerCall, Proceed


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["losses", "logs"], meta_fields=["_lost"]
)
@dataclasses.dataclass(frozen=True)
class Extras:
    """What the layers of one pass have added.

    Args:
        losses: By name, the sum of all that was added: a scalar, or one value for each row.
        logs: By name. What was logged several times, as in a `Repeat`, has a leading axis.
    """

    losses: dict[str, Array]
    logs: dict[str, Array]
    # The names of those that were added where they could not be collected.
    _lost: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.losses or self.logs or self._lost)


class Collector:
    """A hook that only holds what is added in the calls within."""

    def __init__(self) -> None:
        self._level = get_opaque_trace_state()
        self._losses, self._logs = dict[str, Array](), dict[str, list[Array]]()
        self._lost: tuple[str, ...] = ()

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        return proceed(call)

    def add(self, new: Extras) -> None:
        self._lost += new._lost
        if get_opaque_trace_state() != self._level:
            self._lost += (*new.losses, *new.logs)
            return
        for name, value in new.losses.items():
            self._losses[name] = self._losses[name] + value if name in self._losses else value
        for name, value in new.logs.items():
            self._logs.setdefault(name, []).append(value)

    def extras(self) -> Extras:
        logs: dict[str, Array] = {}
        for name, values in self._logs.items():
            if len({value.shape for value in values}) > 1:  # They cannot be stacked.
                logs |= {f"{name}/{i}": value for i, value in enumerate(values)}
            else:
                logs[name] = jnp.stack(values) if len(values) > 1 else values[0]
        return Extras(dict(self._losses), logs, self._lost)


def collect(function: Callable[[AnyContext], PyTree], context: AnyContext) -> PyTree:
    """`function(context)`, and the `Extras` that it added."""
    collector = Collector()
    return function(context._with_hook(collector)), collector.extras()


def collect_if_wanted(function: Callable[[AnyContext], PyTree], context: AnyContext) -> PyTree:
    """`collected`, for a container. The extras are None if nobody wants any, or there are none."""
    if context._find_hook(Collector) is None:
        return function(context), None
    result, extras = collect(function, context)
    return result, extras or None


def add(context: AnyContext, extras: Extras | None) -> None:
    if extras and (collector := context._find_hook(Collector)):
        collector.add(extras)


def reduce_over_copies(stacked: Extras | None, reduce: Callable[..., Array]) -> Extras | None:
    """For extras with a leading axis of blocks or members. The logs keep that axis."""
    if stacked is None:
        return None
    losses = {name: reduce(values, axis=0) for name, values in stacked.losses.items()}
    return dataclasses.replace(stacked, losses=losses)


def add_loss(context: AnyContext, name: str, value: Unchecked) -> None:
    array = _as_floats(name, value)
    if array.ndim > 1:
        raise _wrong_shape(name, array.shape)
    add(context, Extras({name: array}, {}))


def log(context: AnyContext, name: str, value: Unchecked) -> None:
    add(context, Extras({}, {name: jax.lax.stop_gradient(_as_floats(name, value))}))


def _as_floats(name: str, value: Unchecked) -> Array:
    if not isinstance(name, str) or name == "loss" or name.startswith("val_"):
        raise ValueError(
            f'a side output needs a name other than "loss", with no "val_" in front, not {name!r}.'
        )
    if is_padded(value):
        raise TypeError(f"{name!r} is a Padded. Reduce its steps first, as global_pool does.")
    return upcast(jnp.asarray(value))


def _wrong_shape(name: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the added loss {name!r} must be a scalar or one value for each row of x, but has shape "
        f"{shape}. Take the mean or the sum over its other axes."
    )


def check(extras: Extras, rows: int) -> None:
    """Raises unless all that was added to a whole model can be reported."""
    if extras._lost:
        raise ValueError(
            f"{extras._lost[0]!r} would be lost, since it is added under a scan, vmap, checkpoint, "
            "cond, grad or jit of your own. Use Repeat, Ensemble, Remat or a Python loop, or "
            "return the value from that function and add it outside."
        )
    if both := extras.losses.keys() & extras.logs.keys():
        raise ValueError(f"{min(both)!r} names both an added loss and a log. Rename one.")
    for name, value in extras.losses.items():
        if value.shape not in ((), (rows,)):
            raise _wrong_shape(name, value.shape)
