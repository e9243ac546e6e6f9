"""What a layer is told about the pass that it runs in, and how it runs its parts."""

import dataclasses
import functools
import zlib
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._layers.carries import PartCarries, Position
from jaxnn._layers.protocol import Layer, Name, Outputs
from jaxnn._layers.steps import Lost
from jaxnn._layers.structure import Path

if TYPE_CHECKING:
    from jaxnn._layers.calls import Frame, Intercept


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["key", "mask", "real_steps", "_live_rows"],
    meta_fields=[
        *("training", "room", "_low", "_may_fuse", "_path", "_intercept", "_watched", "_advancing"),
        *("_masked_by_row", "_frozen_paths", "_replacements", "_shapes_only", "_wrappers"),
    ],
    drop_fields=["_frame", "_position", "_carries"],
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
    """

    key: Array | None = None
    training: bool = False
    mask: Array | None = None
    real_steps: Array | None = None
    room: int | None = None
    # The rows of weight above 0, if the others were not replaced and may hold bad ids.
    _live_rows: Array | None = dataclasses.field(default=None, repr=False)
    # The float type of an enclosing `LowPrecision`.
    _low: str | None = dataclasses.field(default=None, repr=False)
    # Whether attention may use cuDNN, which has only a first derivative and runs only on a GPU.
    _may_fuse: bool = dataclasses.field(default=False, repr=False)
    _path: Path = dataclasses.field(default=(), repr=False)
    _wrappers: int = dataclasses.field(default=0, repr=False)  # The layers around it at that path.
    # Gets each call of a layer in its place, to watch or replace it.
    _intercept: "Intercept | None" = dataclasses.field(default=None, repr=False)
    # The paths whose outputs `capture` wants. Unless it is None, containers hide nothing in a loop.
    _watched: frozenset[Path] | None = dataclasses.field(default=None, repr=False)
    # Whether this is a pass of `advance`, and what that keeps for the running layer.
    _advancing: bool = dataclasses.field(default=False, repr=False)
    _position: Position | None = dataclasses.field(default=None, repr=False)
    _carries: PartCarries | None = dataclasses.field(default=None, repr=False)
    # The layers that use and keep their statistics, and other parts for the running container.
    _frozen_paths: frozenset[Path] = dataclasses.field(default=frozenset(), repr=False)
    _replacements: tuple[tuple[Name, Layer], ...] = dataclasses.field(default=(), repr=False)
    # The layers whose inputs lack the steps that the mask weighs. They get a mask of rows.
    _masked_by_row: frozenset[tuple[Path, Layer]] = dataclasses.field(
        default=frozenset(), repr=False
    )
    # Whether this trace is made only to see how shapes follow a sequence's length.
    _shapes_only: bool = dataclasses.field(default=False, repr=False)
    _frame: "Frame | None" = dataclasses.field(default=None, repr=False)

    @property
    def position(self) -> Array:
        """Each row's count of earlier steps, of shape `(batch,)`. Outside `advance` it is zeros."""
        if self._position is not None:
            return self._position.read()
        if self._frame is None or self._advancing:
            raise ValueError("this context has no position. Read it before passing the context on.")
        return jnp.zeros(jax.tree.leaves(self._frame.x)[0].shape[0], jnp.int32)

    def child(self, i: int | Array) -> "Context":
        """The same context with a key of its own, for copy or repetition number `i`."""
        if self.key is None:
            return self
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, i))

    def run(self, name: Name, part: Layer, params: Params, state: State, x: Inputs) -> Outputs:
        """Runs a part of a container, with its padding, precision, key and path.

        Args:
            name: The part's key in `parts()`. A named part gets a random key of its own, and with
                None it gets the container's. In a loop, use `context.child(i).run`.
            part: The layer.
            params: The part's own params.
            state: The part's own state.
            x: Its inputs. A plain array gets the padding that it came with.

        Returns:
            The part's outputs and new state. Given a `Padded`, it returns one while its time axis
            lasts. Given a plain array, it returns a plain array.
        """
        from jaxnn._layers.calls import run_part  # It is built on this module.

        number = zlib.crc32(name.encode()) >> 1 if isinstance(name, str) else name
        context = self if number is None else self.child(number)
        return run_part(name, part, params, state, x, context)

    def padded(self, x: Inputs) -> Inputs:
        """The inputs of `forward`, with a `Padded` in the place of each array that has steps."""
        frame = self._valid_frame()

        def with_steps(entry: Inputs) -> Inputs:
            known = frame.steps.recall(entry) if frame else None
            if frame and isinstance(known, Lost):
                raise frame.steps.unknown_steps(known)
            if padded.is_padded(entry) or padded.is_padded(known):
                return entry if known is None else known
            return padded.with_steps(entry, self.real_steps, frame.lengths if frame else None)

        return padded.cleaned(jax.tree.map(with_steps, x, is_leaf=padded.is_padded))

    def unpadded(self, y: Inputs) -> Inputs:
        """The reverse of `padded`, for the outputs of `forward`. The engine keeps their steps."""
        if frame := self._valid_frame():
            for entry in padded.entries(y):
                frame.steps.remember(entry)
        return y if self.real_steps is None else padded.plain(y)

    def _valid_frame(self) -> "Frame | None":
        """What the engine knows of this call, unless the layer has put in other steps since."""
        return self._frame if self._frame and self._frame.real_steps is self.real_steps else None


def require_features(x: Array, context: Context) -> None:
    """For a layer that mixes the entries of the last axis."""
    if context.real_steps is not None and x.ndim < 3:
        raise ValueError(
            f"it would mix padding with real steps, since time is the last axis of {x.shape}. "
            "Give each step a feature axis, with values[..., None] or an Embedding."
        )
