"""`Context`, which tells a layer about the forward pass and lets it run its sublayers ("parts").

A `Padded` holds sequences padded to one length, and their true lengths. A layer may be given only
its array, with the lengths "stripped". The context then attaches them again for the sublayers.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import masked_rows, padded, sums
from jaxnn._core.types import Array, ArrayLike, Inputs, OutputsAndState, Params, PartName, State
from jaxnn._model.carries import PositionCounter, batch_size_of
from jaxnn._model.collector import Collector, Extras
from jaxnn._model.fields import hide_private_fields
from jaxnn._model.sublayers import as_sublayer

HookT = TypeVar("HookT")
Method = TypeVar("Method", bound=Callable[..., OutputsAndState])
LayerPath = tuple[str | int, ...]  # The keys that lead to a layer in the params and the state.


class Part(Protocol):
    """Any `Layer`, as the `part` argument of `Context.run`."""

    def _run_as_part(
        self, name: PartName, params: Params, state: State, x: Inputs, context: Context
    ) -> OutputsAndState: ...


class _LayerInput(NamedTuple):
    """The input of the running layer, recorded so that its lengths can be attached again."""

    x: Inputs  # The input before any lengths were stripped.
    is_stripped: bool  # Whether `x` is a `Padded` of which the layer received only the array.
    real_steps: Array | None  # This and `mask` are as the layer got them, to detect changes.
    mask: Array | None
    mask_without_padding: Array | None  # `mask` before the padded time steps were masked too.


@hide_private_fields
@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["key", "mask", "real_steps", "_unmasked_rows", "index", "_batch_norm_warmup"],
    meta_fields=["training", "room", "_path", "_hooks", "_kernels"],
    drop_fields=["_input", "_position"],
)
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """What a custom layer needs to know about the current pass, given to `Layer.forward`.

    jaxnn makes the context for you. A layer reads its fields, such as `key` and `training`. The
    layer also uses it to run sublayers, and to add losses or log values.

    Args:
        key: A random key for this layer alone, or None if the caller gave no key.
        training: Whether to apply dropout and update running statistics.
        mask: Booleans of shape `(batch,)` or `(batch, time)` that are true for the rows, or the
            time steps, that count in batch statistics such as those of batch norm. None means that
            all count.
        real_steps: For padded sequences, booleans of shape `(batch, time)` that are false in the
            padding. A time step with sample weight 0 is still real. None if there is no padding.
        room: In `advance` (incremental decoding), the maximum length of a sequence, if known.
        index: The index of the current block in the innermost `Repeat`, or 0. It may be traced.

    >>> import jaxnn
    >>> class HalveInTraining(jaxnn.Layer):
    ...     def forward(self, params, state, x, context):
    ...         return x / 2 if context.training else x, state
    >>> x = np.array([[1.0, 3.0]])
    >>> y, state = jaxnn.apply_training(HalveInTraining(), {}, x)
    >>> print(y, HalveInTraining().apply({}, x))
    [[0.5 1.5]] [[1. 3.]]
    """

    key: Array | None = None
    training: bool = False
    mask: Array | None = None
    real_steps: Array | None = None
    room: int | None = None
    index: Array | int = 0
    # A lower bound on this batch's fraction in the running statistics. It is large in early steps.
    _batch_norm_warmup: Array | None = dataclasses.field(default=None, repr=False)
    # Which rows have nonzero sample weight. Set only if the other rows may hold invalid token ids.
    _unmasked_rows: Array | None = dataclasses.field(default=None, repr=False)
    # Where the running layer is in the model.
    _path: LayerPath = dataclasses.field(default=(), repr=False)
    # Functions that wrap every layer call, the first outermost. See `Hook` in `call.py`.
    _hooks: tuple[Callable[..., OutputsAndState], ...] = dataclasses.field(default=(), repr=False)
    # Which device-specific kernels the layers may use.
    _kernels: KernelOptions = dataclasses.field(default=KernelOptions(), repr=False)
    _input: _LayerInput | None = dataclasses.field(default=None, repr=False)
    # The source of `position`. It is set only in `advance`.
    _position: PositionCounter | None = dataclasses.field(default=None, repr=False)

    if TYPE_CHECKING:  # Editors show this signature, which leaves out the private fields.

        def __init__(
            self,
            *,
            key: Array | None = None,
            training: bool = False,
            mask: ArrayLike | None = None,
            real_steps: ArrayLike | None = None,
            room: int | None = None,
            index: Array | int = 0,
        ) -> None: ...

    @property
    def position(self) -> Array:
        """The number of time steps of each sequence that earlier calls of `advance` have seen.

        It has shape `(batch,)`, and is zero outside `advance`.
        """
        if self._position is not None:
            return self._position.read()
        if self._input is None:
            raise ValueError(
                "context.position is not available here. Read it before passing the context on."
            )
        return jnp.zeros(batch_size_of(self._input.x), jnp.int32)

    def add_loss(self, name: str, value: ArrayLike) -> None:
        """Adds an auxiliary loss, such as a VAE's KL term, to the training objective.

        `fit` and `evaluate` report it under `name`, separately from `"loss"`, and
        `apply_with_extras` returns it. `apply`, `predict`, `advance` and `generate` ignore it.

        Args:
            name: The name to report. Values that are added under the same name are summed.
            value: A scalar, or one value per example, of shape `(batch,)`.
        """
        self._add_extras(Extras.from_loss(name, value))

    def log(self, name: str, value: ArrayLike) -> None:
        """Records an array of any shape, without affecting training.

        `fit` and `evaluate` report its mean over the batches under `name`.
        """
        self._add_extras(Extras.from_log(name, value))

    def child(self, i: int | Array) -> Context:
        """Returns this context with a new random key for iteration `i` of a loop."""
        if self.key is None:
            return self
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, i))

    def run(
        self,
        name: PartName,
        part: Part | Callable[[Any], Inputs],
        params: Params,
        state: State,
        x: Inputs,
    ) -> OutputsAndState:
        """Runs a sublayer (a "part"), and takes care of its random key, padding and precision.

        `Composite` is a shorter way to write most layers that have sublayers.

        Args:
            name: The sublayer's name in `parts()`, which is folded into its random key. None passes
                this context's key on unchanged. In a loop, use `context.child(i).run`.
            part: The layer to run, or a function of `x`.
            params: The part's params.
            state: The part's state.
            x: The part's inputs.

        Returns:
            The part's outputs and new state. If `x` is a `Padded` and the outputs still have a time
            axis, they are a `Padded` too.

        >>> import jaxnn
        >>> class Negate(jaxnn.Layer):
        ...     inner: jaxnn.Layer
        ...
        ...     def parts(self):
        ...         return {"inner": self.inner}
        ...
        ...     def init(self, key):
        ...         return {"inner": self.inner.init(key)}
        ...
        ...     def forward(self, params, state, x, context):
        ...         y, _ = context.run("inner", self.inner, params["inner"], {}, x)
        ...         return -y, state
        >>> model = Negate(jaxnn.Activation("relu"))
        >>> print(model.apply(model.init(jax.random.key(0)), np.array([[1.0, 3.0]])))
        [[-1. -3.]]
        """
        key_index = zlib.crc32(name.encode()) >> 1 if isinstance(name, str) else name  # 31 bits.
        context = self if key_index is None else self.child(key_index)
        layer: Part = as_sublayer("part", part)
        y, state = layer._run_as_part(name, params, state, self.padded(x), context)
        return y if padded.has_padding(x) else self.unpadded(y), state

    def padded(self, x: Inputs) -> Inputs:
        """Returns the array `x`, of shape `(batch, time, ...)`, as a `Padded`.

        This is for a layer that received only the array of a `Padded`, and that calls a function
        which needs the lengths. They are taken from `real_steps`. In any other layer, `x` is
        returned unchanged.
        """
        if not self._lengths_are_stripped():
            return x
        recorded = self._input
        if recorded and recorded.real_steps is not self.real_steps:
            recorded = None  # The layer has replaced `real_steps`, so those lengths are outdated.
        if recorded and x is recorded.x.values:
            return recorded.x
        lengths = recorded.x.lengths if recorded else None

        def attach_lengths(array: Inputs) -> Inputs:
            if padded.is_padded(array):
                return array
            return padded.attach_lengths(array, self.real_steps, lengths)

        return padded.zero_padding(jax.tree.map(attach_lengths, x, is_leaf=padded.is_padded))

    def unpadded(self, y: Inputs) -> Inputs:
        """Reverses `padded`, so that `forward` returns an array if it received an array."""
        return padded.strip_lengths(y) if self._lengths_are_stripped() else y

    def _lengths_are_stripped(self) -> bool:
        """Whether the layer has a plain array, whose padding only `real_steps` describes."""
        if self.real_steps is None:
            return False
        recorded = self._input
        if recorded is None:
            return True
        return recorded.is_stripped or recorded.real_steps is not self.real_steps

    def _entered(self, x: Inputs, received: Inputs) -> Context:
        """Returns the context for a layer with the input `x`.

        `received` is what the layer's code gets: `x` itself, or the array of the `Padded` `x`.
        """
        mask, real_steps, is_padded = self.mask, self.real_steps, padded.is_padded(x)
        if is_padded:
            real_steps = x.real_steps
            mask = mask_over_steps(mask, real_steps)
        recorded = _LayerInput(
            x, received is not x, real_steps if is_padded else None, mask, self.mask
        )
        return dataclasses.replace(self, mask=mask, real_steps=real_steps, _input=recorded)

    def _mask_without_padding(self) -> Array | None:
        """Returns the mask from the sample weights alone, for a part that has its own lengths."""
        recorded = self._input
        if recorded and recorded.mask is self.mask:
            return recorded.mask_without_padding
        return self.mask

    def _add_extras(self, extras: Extras | None) -> None:
        """Records auxiliary losses and logs, if the caller of the model is collecting them."""
        if extras and (collector := self._find_hook(Collector)):
            collector.add(extras)

    def _find_hook(self, hook_type: type[HookT]) -> HookT | None:
        return next((hook for hook in self._hooks if isinstance(hook, hook_type)), None)

    def _with_hook(self, hook: Callable[..., OutputsAndState]) -> Context:
        """Replaces the hook of the same type, or else adds `hook` as the outermost one."""
        hooks = tuple(hook if type(old) is type(hook) else old for old in self._hooks)
        if not self._find_hook(type(hook)):
            hooks = (hook, *hooks)
        return dataclasses.replace(self, _hooks=hooks)

    def _without_hook(self, hook_type: type) -> Context:
        hooks = tuple(hook for hook in self._hooks if not isinstance(hook, hook_type))
        return dataclasses.replace(self, _hooks=hooks)


def mask_over_steps(mask: Array | None, real_steps: Array) -> Array:
    """Combines the mask for batch statistics with the padding mask, since padding never counts."""
    if mask is not None and mask.shape[:2] != real_steps.shape:
        mask = masked_rows.any_time_step(mask)
    return sums.apply_mask(real_steps, None if mask is None else mask.astype(bool))


def attaches_sequence_lengths(method: Method) -> Method:
    """Decorates a container's `forward` or `advance`, so that its input keeps its lengths.

    A user's layer that received the plain array of a `Padded` may call a container's method
    directly. The decorator then attaches the lengths from `context.real_steps` to the input, and
    strips them from the output again.
    """

    @functools.wraps(method)
    def wrapper(layer: object, *args: Any, **kwargs: Any) -> OutputsAndState:
        if kwargs:
            args = inspect.signature(method).bind(layer, *args, **kwargs).args[1:]
        *leading, x, context = args
        if not context._lengths_are_stripped():
            return method(layer, *args)
        x = context.padded(x)
        outer = dataclasses.replace(context, mask=context._mask_without_padding(), real_steps=None)
        y, state_or_carry = method(layer, *leading, x, outer._entered(x, x))
        return padded.strip_lengths(padded.zero_padding(y)), state_or_carry

    return cast(Method, wrapper)


def check_has_feature_axis(x: Inputs, context: Context | None = None) -> None:
    """Raises if the last axis of `x`, which the layer mixes, is the time axis of padded data."""
    has_steps = padded.is_padded(x) or (context is not None and context.real_steps is not None)
    if has_steps and x.ndim < 3:
        raise ValueError(
            "the layer would mix padding with real steps, since time is the last axis of "
            f"{x.shape}. Give each time step a feature axis, with x[..., None] or an Embedding."
        )
