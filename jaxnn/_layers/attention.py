"""Multi-head attention."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import attention as backend
from jaxnn._core import checks
from jaxnn._core.arrays import common_float, pad_dims, wide_float, widen
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, Shape, State
from jaxnn._layers import rotary as rotation
from jaxnn._layers.cache import Cache, Uncached
from jaxnn._layers.context import Context
from jaxnn._layers.dense import dense, weight_and_bias
from jaxnn._layers.dropout import dropout as drop
from jaxnn._layers.fields import store, store_counts
from jaxnn._layers.protocol import Outputs, Traits
from jaxnn._layers.sequences import SequenceLayer, lengths_of, pack, unpack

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
    (features, width), (memory, narrower) = (
        np.shape(params[name]["weight"]) for name in _PARTS[:2]
    )
    checks.divides("heads", checks.count("heads", heads), "the queries' width", width)
    checks.divides("a head's width", width // heads, "the keys' width", narrower)
    options: PyTree = {"scale": scale, "causal": causal, "window": window, "rotary": rotary}
    options |= {"kv_heads": narrower * heads // width, "head_features": width // heads}
    layer = Attention(features, heads, memory_features=memory, dropout=dropout, **options)
    return layer.forward(params, {}, x, Context(key=checks.optional_key(key), training=True))[0]


def _softmax_and_combine(
    scores: Array, v: Array, visible: Array | None, key: Array | None = None, rate: float = 0.0
) -> Array:
    """`softmax(scores) @ v` over the visible keys. A query that sees none gives zeros."""
    if visible is not None:
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    lowest = jnp.finfo(scores.dtype).min
    top = jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=lowest)
    weights = jnp.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True)
    if key is not None:
        weights = drop(key, weights, rate)
    y = jnp.einsum(
        "bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=scores.dtype
    )
    # Dividing last is cheaper, since there are fewer features than keys.
    return (y / jnp.where(total == 0, 1, total)).astype(v.dtype)


def _scores(q: Array, k: Array) -> Array:
    """For `q` of shape `(batch, kv heads, group, time, features)`, and `k` without the group."""
    return jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=wide_float(q))


class Attention(SequenceLayer, _built_in=True):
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
        chosen = (name for name in optional if getattr(self, name) is not None)
        store_counts(self, "features", "heads", *chosen)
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
            name: weight_and_bias(part_key, shape, "glorot_uniform", self.use_bias)
            for part_key, (name, shape) in zip(keys, self._weight_shapes().items(), strict=True)
        }

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        x = context.padded(x)
        if context._cache:
            return context.unpadded(self._decode(params, x, context._cache)), state
        is_cross = isinstance(x, Mapping)
        (query, query_lengths), (memory, memory_lengths) = _query_and_memory(x)
        dropout_key = self._dropout_key(context)

        def attend(q: Array, k: Array, v: Array, first_query: Leaf, first_key: Leaf) -> Array:
            """For a block of queries and keys, which begin at those steps."""
            queries = first_query + jnp.arange(q.shape[-2], dtype=int)
            keys = first_key + jnp.arange(k.shape[-2], dtype=int)
            visible = self._visible(queries, keys, memory_lengths)
            key = None if dropout_key is None else jax.random.fold_in(dropout_key, first_query)
            return _softmax_and_combine(_scores(q, k), v, visible, key, self.dropout)

        q, k, v = self._project(params, query, memory)
        needs_no_mask = not self.window and (
            memory_lengths is None or (self.causal and not is_cross)
        )
        y = backend.attention(
            attend,
            q,
            k,
            v,
            causal=self.causal,
            window=self.window,
            drops=dropout_key is not None,
            may_fuse=context._may_fuse and needs_no_mask,
        )
        y = self._project_output(params, y)
        if is_cross:  # Not even the output's bias is left where there was nothing to see.
            y = jnp.where(self._sees_any(y, memory, memory_lengths)[..., None], y, 0)
        return context.unpadded(pack(y, query_lengths)), state

    def _project(
        self, params: Params, query: Array, memory: Array, starts: Leaf = None
    ) -> list[Array]:
        """Scaled queries, keys and values, each of shape `(batch, time, heads, features)`."""
        q, k, v = (dense(params[name], query if name == "query" else memory) for name in _PARTS[:3])
        dtype, width = common_float(q, k, v), self._width
        q, k, v = (a.reshape(*a.shape[:2], a.shape[2] // width, width) for a in (q, k, v))
        q, k = (rotation.rotate(widen(a), self.rotary, starts) for a in (q, k))
        q *= width**-0.5 if self.scale is None else self.scale
        # A weight of 0 would not hide a NaN value. A NaN key reaches only the queries that see it.
        bad = jax.lax.stop_gradient(v * 0).sum(axis=-1, keepdims=True)
        return [a.astype(dtype) for a in (q, k + bad.astype(k.dtype), jnp.where(bad == 0, v, 0))]

    def _project_output(self, params: Params, y: Array) -> Array:
        """For `y` whose last two axes are time and features."""
        y = jnp.moveaxis(y, -2, 1)
        return dense(params["output"], y.reshape(*y.shape[:2], self.heads * self._width))

    def _visible(self, queries: Array, keys: Array, lengths: Leaf) -> Array | None:
        """Which of the keys at these steps each query sees: `(batch, queries, keys)`, or all."""
        keys, conditions = keys[None, None], []
        age = queries[None, :, None] - keys
        if lengths is not None:
            conditions.append(keys < pad_dims(lengths, 3).astype(keys.dtype))
        if self.causal:
            conditions.append(age >= 0)
        if self.window:
            conditions.append(age < self.window)
        return functools.reduce(jnp.logical_and, conditions) if conditions else None

    def _sees_any(self, query: Array, memory: Array, lengths: Leaf) -> Array:
        ends = jnp.full(len(query), memory.shape[1]) if lengths is None else jnp.asarray(lengths)
        oldest = np.arange(query.shape[1]) - (self.window or query.shape[1]) + 1
        return oldest.clip(0)[None] < ends[:, None]

    def _dropout_key(self, context: Context) -> Array | None:
        if not (context.training and self.dropout):
            return None
        if context.key is None:
            raise ValueError("dropout needs a key in training.")
        return context.key

    def _decode(self, params: Params, x: Inputs, cache: Cache) -> Inputs:
        """`forward` for the steps after those in the cache: the prompts, and then one by one."""
        if not self.causal or isinstance(x, Mapping):
            raise Uncached(f"{self!r} is not causal")
        earlier, (query, lengths) = cache.take(), unpack(x, 1)
        q, k, v = self._project(params, query, query, earlier.length if earlier else None)
        if earlier:
            room, last = earlier.keys.shape[2], earlier.length
        else:
            room, last = min(self.window or np.inf, k.shape[1] + cache.steps), lengths_of(x) - 1
        # The cache is a ring: each slot has the latest step that equals it modulo the room.
        steps = last[:, None] - (last[:, None] - jnp.arange(room, dtype=jnp.int32)[None]) % room
        if not earlier:
            index = pad_dims(steps.clip(0), 4)
            keys, values = (jnp.take_along_axis(a, index, 1).swapaxes(1, 2) for a in (k, v))
            cache.put(_KeysAndValues(keys, values, last + 1))
            return Attention.forward(self, params, {}, x, Context())[0]
        slot = jnp.arange(len(q)), slice(None), last % room
        keys, values = earlier.keys.at[slot].set(k[:, 0]), earlier.values.at[slot].set(v[:, 0])
        cache.put(_KeysAndValues(keys, values, last + 1))
        y = _softmax_and_combine(_scores(backend.grouped(q, k), keys), values, steps[:, None] >= 0)
        return pack(self._project_output(params, y), lengths)


class _KeysAndValues(NamedTuple):
    keys: Array
    values: Array
    length: Array  # Of each row so far.


def _query_and_memory(x: Inputs) -> tuple[tuple[Array, Leaf], tuple[Array, Leaf]]:
    """Each as an array, with its lengths or None."""
    if not isinstance(x, Mapping):
        return (unpack(x, 1),) * 2
    checks.arrays_in("x", x, ["query", "memory"])
    query, memory = unpack(x["query"], 1), unpack(x["memory"], 1)
    checks.shape("the memory's rows", memory[0].shape[:1], query[0].shape[:1])
    return query, memory
