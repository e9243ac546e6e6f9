"""What a layer is told about the pass that it runs in, and how it runs its parts."""

import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import padded
from jaxnn._core.types import (
    AnyLayer,
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    Params,
    PartName,
    State,
    Unchecked,
)
from jaxnn._model import extras
from jaxnn._model.call import Hook, mask_over_steps, run_part
from jaxnn._model.carries import PositionCounter
from jaxnn._model.structure import LayerPath

Kind = TypeVar("Kind")
Method = TypeVar("Method", bound=Callable[..., OutputsAndState])


class _Entry(NamedTuple):
    """How the running layer was entered."""

    x: Inputs  # With its lengths.
    is_bare: bool  # Whether the layer got only the array of that `Padded`.
    real_steps: Array | None
    mask: Array | None
    outer_mask: Array | None  # Before the padding was taken out of it.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["key", "mask", "real_steps", "_unmasked_rows", "index", "_batch_norm_warmup"],
    meta_fields=["training", "room", "_path", "_hooks", "_kernels"],
    drop_fields=["_entry", "_position"],
)
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """What a layer knows about the pass it runs in.

    Args:
        key: This layer's own random key, or None.
        training: Whether to drop out and to update running statistics.
        mask: Which rows, or steps, count in statistics across rows. None is all.
        real_steps: Which steps of padded sequences exist, as booleans of shape `(batch, time)`.
            A step of weight 0 still exists. None: the input is not padded.
        room: In `advance`, the most steps that a sequence will have in all, if that is known.
        index: The number of the block in the innermost `Repeat`, or 0. It may be traced.
    """

    key: Array | None = None
    training: bool = False
    mask: Array | None = None
    real_steps: Array | None = None
    room: int | None = None
    index: Array | int = 0
    # The least share that this batch gets in running statistics. It is large early in a run.
    _batch_norm_warmup: Array | None = dataclasses.field(default=None, repr=False)
    # The rows of weight above 0, if the others were not replaced and may hold bad ids.
    _unmasked_rows: Array | None = dataclasses.field(default=None, repr=False)
    _path: LayerPath = dataclasses.field(default=(), repr=False)
    _hooks: tuple[Hook, ...] = dataclasses.field(default=(), repr=False)  # The first is outermost.
    _kernels: KernelOptions = dataclasses.field(
        default=KernelOptions(), repr=False
    )  # What the plan allows.
    _entry: _Entry | None = dataclasses.field(default=None, repr=False)
    _position: PositionCounter | None = dataclasses.field(
        default=None, repr=False
    )  # Only in `advance`.

    @property
    def position(self) -> Array:
        """Each row's count of earlier steps, of shape `(batch,)`. Outside `advance` it is zeros."""
        if self._position is not None:
            return self._position.read()
        if self._entry is None:
            raise ValueError("this context has no position. Read it before passing the context on.")
        return jnp.zeros(PositionCounter.rows_of(self._entry.x), jnp.int32)

    def add_loss(self, name: str, value: ArrayLike) -> None:
        """Adds a scalar, or one value for each row, to the objective of training.

        It is a term of the history and of `evaluate`, and stays out of `"loss"`. What is added
        under one name is summed. `apply`, `predict`, `advance` and `generate` ignore it.
        """
        extras.add_loss(self, name, value)

    def log(self, name: str, value: ArrayLike) -> None:
        """Reports an array, whose mean over the batches joins the history and `evaluate`."""
        extras.log(self, name, value)

    def child(self, i: int | Array) -> "Context":
        """The same context with a key of its own, for copy or repetition number `i`."""
        if self.key is None:
            return self
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, i))

    def run(
        self, name: PartName, part: AnyLayer, params: Params, state: State, x: Inputs
    ) -> OutputsAndState:
        """Runs a part of a container, with its padding, precision, key and path.

        Args:
            name: The part's key in `parts()`. A named part gets a random key of its own, and with
                None it gets the container's. In a loop, use `context.child(i).run`.
            part: The layer.
            params: The part's own params.
            state: The part's own state.
            x: Its inputs.

        Returns:
            The part's outputs and new state. Given a `Padded`, it returns one while its time axis
            lasts.
        """
        number = zlib.crc32(name.encode()) >> 1 if isinstance(name, str) else name
        context = self if number is None else self.child(number)
        y, state = run_part(name, part, params, state, self.padded(x), context)
        return y if padded.has_padding(x) else self.unpadded(y), state

    def padded(self, x: Inputs) -> Inputs:
        """For a layer that got an array and `real_steps`: such an array as a `Padded`."""
        if not self._is_bare():
            return x
        entry = self._entry if self._entry and self._entry.real_steps is self.real_steps else None
        if entry and x is entry.x.values:
            return entry.x

        def with_steps(array: Inputs) -> Inputs:
            if padded.is_padded(array):
                return array
            return padded.attach_lengths(array, self.real_steps, entry.x.lengths if entry else None)

        return padded.zero_padding(jax.tree.map(with_steps, x, is_leaf=padded.is_padded))

    def unpadded(self, y: Inputs) -> Inputs:
        """The reverse of `padded`, for the outputs of `forward`."""
        return padded.strip_lengths(y) if self._is_bare() else y

    def _is_bare(self) -> bool:
        """Whether `real_steps` are those of a plain array, and do not travel with the data."""
        if self.real_steps is None:
            return False
        entry = self._entry
        return entry is None or entry.is_bare or entry.real_steps is not self.real_steps

    def _entered(self, x: Inputs, given: Inputs) -> "Context":
        """The context of a layer whose inputs are `x`, and that is `given` those or their array."""
        mask, real_steps = self.mask, self.real_steps
        if padded.is_padded(x):
            real_steps = x.real_steps
            mask = mask_over_steps(mask, real_steps)
        entry = _Entry(
            x, given is not x, real_steps if padded.is_padded(x) else None, mask, self.mask
        )
        return dataclasses.replace(self, mask=mask, real_steps=real_steps, _entry=entry)

    def _mask_without_padding(self) -> Array | None:
        """A part has lengths of its own, so it starts from the mask that the weights gave."""
        entry = self._entry
        return entry.outer_mask if entry and entry.mask is self.mask else self.mask

    def _find_hook(self, kind: type[Kind]) -> Kind | None:
        return next((hook for hook in self._hooks if isinstance(hook, kind)), None)

    def _with_hook(self, hook: Hook) -> "Context":
        """With `hook` in the place of the one of its type, or else before all others."""
        hooks = tuple(hook if type(old) is type(hook) else old for old in self._hooks)
        return dataclasses.replace(
            self, _hooks=hooks if self._find_hook(type(hook)) else (hook, *hooks)
        )

    def _without_hook(self, kind: type) -> "Context":
        hooks = tuple(hook for hook in self._hooks if not isinstance(hook, kind))
        return dataclasses.replace(self, _hooks=hooks)


def takes_padded(method: Method) -> Method:
    """For a container's method, which a layer may call with its own array and `real_steps`."""

    @functools.wraps(method)
    def joined(layer: AnyLayer, *arguments: Unchecked, **named: Unchecked) -> OutputsAndState:
        if named:
            arguments = inspect.signature(method).bind(layer, *arguments, **named).args[1:]
        *arrays, x, context = arguments
        if not context._is_bare():
            return method(layer, *arguments)
        x = context.padded(x)
        outer = dataclasses.replace(context, mask=context._mask_without_padding(), real_steps=None)
        y, rest = method(layer, *arrays, x, outer._entered(x, x))
        return padded.strip_lengths(padded.zero_padding(y)), rest

    result: Unchecked = joined
    return result


def require_features(x: Inputs, context: Context | None = None) -> None:
    """For a layer that mixes the entries of the last axis."""
    has_steps = padded.is_padded(x) or (context is not None and context.real_steps is not None)
    if has_steps and x.ndim < 3:
        raise ValueError(
            f"it would mix padding with real steps, since time is the last axis of {x.shape}. "
            "Give each step a feature axis, with x[..., None] or an Embedding."
        )
