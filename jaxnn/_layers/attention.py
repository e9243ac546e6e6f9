"""Multi-head attention."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import attention as backend
from jaxnn._backend import tuning
from jaxnn._core import checks
from jaxnn._core.arrays import common_float, pad_dims, wide_float, widen
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, Shape
from jaxnn._layers import rotary as rotation
from jaxnn._layers.cache import Cache
from jaxnn._layers.context import Context
from jaxnn._layers.dense import dense, dense_shapes, weight_and_bias
from jaxnn._layers.dropout import dropout as drop
from jaxnn._layers.fields import store, store_counts
from jaxnn._layers.temporal import Temporal, lengths_of, pack, unpack

_PARTS = ["query", "key", "value", "output"]


def attention(
    params: Params,
    x: Inputs,
    *,
    heads: int,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    rotary: float | Sequence[float] | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
) -> Inputs:
    """`softmax(scale * q @ k.T) @ v` for each head (Vaswani et al., 2017).

    The params, `x` and the options are those of `Attention`. The other sizes follow from the
    params. Dropout needs `key`. A `Padded` query gives a `Padded`.

    >>> params = Attention(8, 2).init(jax.random.key(0))
    >>> attention(params, np.ones((5, 3, 8)), heads=2, causal=True).shape
    (5, 3, 8)
    """
    checks.arrays_in("params", params, _PARTS)
    (features, width), (memory, narrower) = (np.shape(params[own]["weight"]) for own in _PARTS[:2])
    checks.divides("heads", checks.count("heads", heads), "the queries' width", width)
    checks.divides("a head's width", width // heads, "the keys' width", narrower)
    options: PyTree = {"scale": scale, "causal": causal, "window": window, "rotary": rotary}
    options |= {"kv_heads": narrower * heads // width, "head_features": width // heads}
    layer = Attention(features, heads, memory_features=memory, dropout=dropout, **options)
    return layer._compute(params, x, Context(key=checks.optional_key(key), training=True))


def _weighted_values(
    q: Array, k: Array, v: Array, visible: Array | None, key: Array | None = None, rate: float = 0.0
) -> Array:
    """For `q` of `(batch, kv heads, group, time, features)`, and `k` and `v` without the group."""
    wide = wide_float(q)
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=wide)
    scores = scores if visible is None else jnp.where(visible[:, None, None], scores, -jnp.inf)
    top = jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=jnp.finfo(wide).min)
    weights = jnp.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True)
    weights = weights if key is None else drop(key, weights, rate)
    y = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=wide)
    return (y / jnp.where(total == 0, 1, total)).astype(v.dtype)


class Attention(Temporal):
    """Multi-head attention from `(batch, time, features)` to the same shape.

    For cross-attention, `x` is `{"query": ..., "memory": ...}`, and either may be a `Padded`.
    Padding is never seen, and a query with nothing to see gives zeros. Memory grows linearly with
    the length.

    Its params are `query`, `key`, `value` and `output`: each a dense layer's, with a head's
    features side by side.

    Args:
        features: The width of the inputs and outputs.
        heads: How many heads of queries there are.
        kv_heads: How many heads of keys and values. Adjacent query heads share one. None: `heads`.
        head_features: Each head's width. None is `features // heads`.
        memory_features: The width of the memory. None is `features`.
        scale: The factor of the scores. None is `1 / sqrt(head_features)`.
        causal: Whether a query sees only the steps up to its own.
        window: How many steps a causal query sees, itself included. None is all.
        rotary: Rotary positions (Su et al., 2021): a base, such as 10000, or a tuple of
            frequencies. With `n` of those, feature `i` pairs with `i + n`, and the features from
            `2 * n` on stay as they are.
        dropout: The share of the attention weights that is dropped in training.
        use_bias: Whether the four dense layers have biases.

    Raises:
        ValueError: `heads` does not divide the width, or `kv_heads` does not divide `heads`.

    >>> layer = Attention(8, 4, kv_heads=2, causal=True, rotary=10_000)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    features: int
    heads: int
    _: KW_ONLY
    kv_heads: int | None = None
    head_features: int | None = None
    memory_features: int | None = None
    scale: float | None = None
    causal: bool = False
    window: int | None = None
    rotary: float | Sequence[float] | None = None
    dropout: float = 0.0
    use_bias: bool = True

    def __post_init__(self) -> None:
        optional = "kv_heads", "head_features", "memory_features", "window"
        given = (name for name in optional if getattr(self, name) is not None)
        store_counts(self, "features", "heads", *given)
        if self.head_features is None:
            checks.divides("heads", self.heads, "features", self.features, "Or set head_features.")
        checks.divides("kv_heads", self.kv_heads or 1, "heads", self.heads)
        store(
            self,
            scale=None if self.scale is None else checks.number("scale", self.scale, "finite"),
            causal=checks.flag("causal", self.causal),
            rotary=rotation.checked(self.rotary, self._width),
            dropout=checks.number("dropout", self.dropout, "at least 0 and below 1"),
            use_bias=checks.flag("use_bias", self.use_bias),
        )
        if self.window and not self.causal:
            raise ValueError("window counts back from a query, so it needs causal=True.")

    @property
    def _width(self) -> int:
        return self.head_features or self.features // self.heads

    def _weight_shapes(self) -> dict[str, Shape]:
        inner = self.heads * self._width
        shared = self.memory_features or self.features, (self.kv_heads or self.heads) * self._width
        shapes = (self.features, inner), shared, shared, (inner, self.features)
        return dict(zip(_PARTS, shapes, strict=True))

    def init(self, key: Array) -> Params:
        keys = jax.random.split(checks.random_key(key), len(_PARTS))
        return {
            name: weight_and_bias(own, shape, "glorot_uniform", self.use_bias)
            for own, (name, shape) in zip(keys, self._weight_shapes().items(), strict=True)
        }

    def _shapes(self) -> tuple[PyTree, PyTree]:
        shapes = self._weight_shapes().items()
        return {name: dense_shapes(shape, self.use_bias) for name, shape in shapes}, {}

    def _wants_whole_batches(self) -> bool:
        return self.dropout > 0

    def _reads_dicts(self) -> bool:
        return True

    def _project(self, params: Params, query: Array, memory: Array, starts: Leaf) -> list[Array]:
        """Scaled queries, keys and values, each of shape `(batch, time, heads, features)`."""
        q, k, v = (dense(params[name], query if name == "query" else memory) for name in _PARTS[:3])
        dtype, width = common_float(q, k, v), self._width
        q, k, v = (a.reshape(*a.shape[:2], a.shape[2] // width, width) for a in (q, k, v))
        q, k = (rotation.rotate(widen(own), self.rotary, starts) for own in (q, k))
        q *= width**-0.5 if self.scale is None else self.scale
        # A weight of 0 would not hide a NaN value. A NaN key reaches only the queries that see it.
        bad = jax.lax.stop_gradient(v * 0).sum(axis=-1, keepdims=True)
        return [a.astype(dtype) for a in (q, k + bad.astype(k.dtype), jnp.where(bad == 0, v, 0))]

    def _combine(self, params: Params, y: Array) -> Array:
        y = jnp.moveaxis(y, -2, 1)
        return dense(params["output"], y.reshape(*y.shape[:2], self.heads * self._width))

    def _compute(self, params: Params, x: Inputs, context: Context) -> Inputs:
        if isinstance(x, Mapping):
            checks.arrays_in("x", x, ["query", "memory"])
            (query, lengths), (memory, held) = unpack(x["query"], 1), unpack(x["memory"], 1)
            checks.shape("the memory's rows", memory.shape[:1], query.shape[:1])
        else:
            query, lengths = memory, held = unpack(x, 1)
        if (dropping := context.training and self.dropout > 0) and context.key is None:
            raise ValueError("dropout needs a key in training.")
        q, k, v = self._project(params, query, memory, None)
        if context._first_order and not dropping and self._fuses(q, k, held, x):
            y = backend.fused(q, k, v, scale=1.0, is_causal=self.causal).swapaxes(1, 2)
        else:
            y = self._attend(q, k, v, held, context.key if dropping else None)
        y = self._combine(params, y)
        if isinstance(x, Mapping):
            ends = jnp.full(len(y), memory.shape[1]) if held is None else jnp.asarray(held)
            oldest = np.arange(y.shape[1]) - (self.window or y.shape[1]) + 1
            y = jnp.where((oldest.clip(0)[None] < ends[:, None])[..., None], y, 0)
        return pack(y, lengths)

    def _fuses(self, q: Array, k: Array, held: Leaf, x: Inputs) -> bool:
        needs_no_mask = held is None or (self.causal and not isinstance(x, Mapping))
        return needs_no_mask and not self.window and backend.has_fused_kernel(q, k)

    def _attend(self, q: Array, k: Array, v: Array, held: Leaf, key: Array | None) -> Array:
        """Each query's mean of the values that it sees. `held` are the memory's lengths."""

        def attend(q: Array, k: Array, v: Array, first_query: Leaf, first_key: Leaf) -> Array:
            steps = (first_key + jnp.arange(k.shape[-2], dtype=int))[None, None]
            age = (first_query + jnp.arange(q.shape[-2], dtype=int))[None, :, None] - steps
            conditions = [
                *([] if held is None else [steps < pad_dims(held, 3).astype(steps.dtype)]),
                *([age >= 0] if self.causal else []),
                *([age < self.window] if self.window else []),
            ]
            visible = functools.reduce(jnp.logical_and, conditions) if conditions else None
            own = None if key is None else jax.random.fold_in(key, first_query)
            return _weighted_values(q, k, v, visible, own, self.dropout)

        heads = _grouped(q, k), k.swapaxes(1, 2), v.swapaxes(1, 2)
        blocks = functools.partial(backend.in_blocks, attend, *heads, causal=self.causal)
        # Dropout must draw the same mask on every back end.
        return tuning.for_platform(
            lambda cpu: blocks(window=self.window, cpu=cpu), None if key is None else True
        )

    def _step(self, params: Params, x: Inputs, cache: Cache) -> Inputs:
        if not self.causal or isinstance(x, Mapping):
            return super()._step(params, x, cache)
        earlier, (query, lengths) = cache.take(), unpack(x, 1)
        q, k, v = self._project(params, query, query, earlier and earlier[2])
        room = (
            earlier[0].shape[2] if earlier else min(self.window or np.inf, k.shape[1] + cache.steps)
        )
        # The cache is a ring: each slot has the latest step that equals it modulo the room.
        last = (earlier[2] if earlier else lengths_of(x) - 1)[:, None]
        steps = last - (last - jnp.arange(room, dtype=jnp.int32)[None]) % room
        if earlier:
            where = jnp.arange(len(q)), slice(None), last[:, 0] % room
            keys, values = earlier[0].at[where].set(k[:, 0]), earlier[1].at[where].set(v[:, 0])
            y = _weighted_values(_grouped(q, k), keys, values, steps[:, None] >= 0)
        else:
            index = pad_dims(steps.clip(0), 4)
            keys, values = (jnp.take_along_axis(a, index, 1).swapaxes(1, 2) for a in (k, v))
            y = self._attend(q, k, v, None, None)
        cache.put((keys, values, last[:, 0] + 1))
        return pack(self._combine(params, y), lengths)


def _grouped(q: Array, k: Array) -> Array:
    """The queries as `(batch, kv heads, group, time, features)`."""
    batch, time, heads, width = q.shape
    return jnp.moveaxis(q.reshape(batch, time, k.shape[2], heads // k.shape[2], width), 1, -2)
