"""What a layer is told about the pass that it runs in."""

import dataclasses

import jax

from jaxnn._core import dead_rows, padded, sums
from jaxnn._core.types import Array, Inputs
from jaxnn._layers.cache import Cache

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """What a layer knows about the pass it runs in.

    Args:
        key: This layer's own random key, or None.
        training: Whether to drop out and to update running statistics.
        mask: Which rows, or steps, count in statistics across rows. None is all.
        real_steps: Which steps of padded sequences exist, as booleans of shape `(batch, time)`.
            A step of weight 0 still exists. None: the input is not padded.
    """

    key: Array | None = None
    training: bool = dataclasses.field(default=False, metadata=_STATIC)
    mask: Array | None = None
    real_steps: Array | None = None
    # The float type of an enclosing `LowPrecision`.
    _low: str | None = dataclasses.field(default=None, metadata=_STATIC, repr=False)
    # Whether only `fit`'s own gradient, and no other derivative, can be taken of this pass.
    _first_order: bool = dataclasses.field(default=False, metadata=_STATIC, repr=False)
    _cache: Cache | None = dataclasses.field(default=None, metadata=_STATIC, repr=False)
    # Where a dict of inputs holds a `Padded` that the user's code passed as a plain array.
    _implied: frozenset[str] = dataclasses.field(default=frozenset(), metadata=_STATIC, repr=False)

    def child(self, i: int | Array) -> "Context":
        """The context for sub-layer `i`, with a key of its own."""
        if self.key is None:
            return self
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, i))


def over_steps(context: Context, real_steps: Array) -> Context:
    """The context for padded inputs, whose padding counts in no statistic."""
    mask = context.mask
    if mask is not None and mask.shape[:2] != real_steps.shape:
        mask = dead_rows.any_step(mask)
    mask = sums.only(real_steps, None if mask is None else mask.astype(bool))
    return dataclasses.replace(context, mask=mask, real_steps=real_steps)


def as_passed(x: Inputs, context: Context) -> tuple[Inputs, Context]:
    """A dict of inputs as the user's code passed it, for other code of the user's."""
    if not context._implied:
        return x, context

    def entry(path: jax.tree_util.KeyPath, own: Inputs) -> Inputs:
        return padded.plain(own) if jax.tree_util.keystr(path) in context._implied else own

    x = jax.tree.map_with_path(entry, x, is_leaf=padded.is_padded)
    return x, dataclasses.replace(context, _implied=frozenset())


def require_features(x: Array, context: Context) -> None:
    """For a layer that mixes the entries of the last axis."""
    if context.real_steps is not None and x.ndim < 3:
        raise ValueError(
            f"it would mix padding with real steps, since time is the last axis of {x.shape}. "
            "Give each step a feature axis, with values[..., None] or an Embedding."
        )
