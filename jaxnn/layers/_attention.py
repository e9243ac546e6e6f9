"""Multi-head attention."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import attention as backend
from jaxnn._core import checks, padded
from jaxnn._core.arrays import accumulation_dtype, as_array, common_float_dtype, upcast
from jaxnn._core.attention_mask import AttentionMask
from jaxnn._core.errors import NotCausalError
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    AnyArray,
    Array,
    Inputs,
    OutputsAndState,
    Params,
    PartName,
    PyTree,
    Shape,
    State,
)
from jaxnn._model.advancing import compute_once_per_sequence, not_causal_error
from jaxnn._model.capturing import CaptureHook
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import parts_of
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers import _key_cache as key_cache
from jaxnn.layers import _rotary as rotation
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import IDENTITY
from jaxnn.layers._dropout import dropout as drop
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._key_cache import KeysAndValues
from jaxnn.layers._norms import RMSNorm
from jaxnn.layers._sequences import SequenceLayer, check_max_length, lengths_or_all, pack, unpack

_PROJECTIONS, _NORMS = ["query", "key", "value", "output"], ["query_norm", "key_norm"]
WEIGHTS = "weights"  # The name under which `capture` finds the attention weights.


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
    qk_norm_eps: float | None = None,
) -> Inputs:
    """`softmax(scale * q @ k.T) @ v` for each head (Vaswani et al., 2017).

    The params, `x` and the options are those of `Attention`. The other sizes follow from the
    params. Dropout needs `key`. A `Padded` query gives a `Padded`.

    >>> params = Attention(8, 2).init(jax.random.key(0))
    >>> attention(params, np.ones((5, 3, 8)), heads=2, causal=True).shape
    (5, 3, 8)
    """
    checks.dict_keys("params", params, _PROJECTIONS + (_NORMS if qk_norm_eps is not None else []))
    (features, width), (memory, narrower) = (
        np.shape(params[name]["weight"]) for name in _PROJECTIONS[:2]
    )
    checks.divides("heads", checks.count("heads", heads), "the queries' width", width)
    checks.divides("a head's width", width // heads, "the keys' width", narrower)
    options: PyTree = {"scale": scale, "causal": causal, "window": window, "rotary": rotary}
    options |= {"kv_heads": narrower * heads // width, "head_features": width // heads}
    layer = Attention(
        features, heads, memory_features=memory, dropout=dropout, qk_norm_eps=qk_norm_eps, **options
    )
    return layer.forward(params, {}, x, Context(key=checks.optional_key(key), training=True))[0]


class Attention(SequenceLayer, _built_in=True):
    """Multi-head attention from `(batch, time, features)` to the same shape.

    For cross-attention, `x` is `{"query": ..., "memory": ...}`, and either may be a `Padded`.
    Padding is never seen, and a query with nothing to see gives zeros. Memory grows linearly with
    the length.

    That dict may also have a `"mask"`, which is True where a key is visible, and a `"bias"` for the
    scores, with or without a memory. Both broadcast to `(batch, heads, queries, keys)`, and one of
    three axes is `(batch, queries, keys)`. The mask joins the padding, `causal` and `window`.

    A `"distance_bias"` of shape `(batch, heads, 2 * n + 1)` is added by the key's position minus
    the query's, from `-n` to `n`. Farther keys get its ends. It alone works in `advance`.

    Its parts are the `Dense` layers `query`, `key`, `value` and `output`, with a head's features
    side by side.

    Args:
        features: The width of the inputs and outputs.
        heads: How many heads of queries there are.
        kv_heads: How many heads of keys and values. Adjacent query heads share one. None: `heads`.
        head_features: Each head's width. None is `features // heads`.
        memory_features: The width of the memory. None is `features`.
        scale: The factor of the scores. None is `1 / sqrt(head_features)`.
        causal: Whether a query sees only the steps up to its own.
        window: How many steps a query sees up to its own, itself included. Unless it is causal, it
            sees as many from its own on. None is all.
        rotary: Rotary positions (Su et al., 2021): a base, such as 10000, or a tuple of
            frequencies. With `n` of those, feature `i` pairs with `i + n`, and the features from
            `2 * n` on stay as they are.
        dropout: The share of the attention weights that is dropped in training.
        use_bias: Whether the four dense layers have biases.
        qk_norm_eps: Adds the parts `query_norm` and `key_norm`: an `RMSNorm` of each head with this
            `eps`, before the rotary positions.
        output_bias: Whether the part `output` has a bias. None follows `use_bias`.
        weight_init: As in `init_dense`, for the four dense layers.
        max_length: The most steps that `advance` and `generate` go to. Past it they raise.
        key_bias: Whether the part `key` has a bias. None follows `use_bias`.
        qk_norm: Like `qk_norm_eps`, with any layer for each head's features.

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
    qk_norm_eps: float | None = None
    output_bias: bool | None = None
    weight_init: WeightInit = "glorot_uniform"
    max_length: int | None = None
    key_bias: bool | None = None
    qk_norm: Layer | None = None

    def __post_init__(self) -> None:
        optional = "kv_heads", "head_features", "memory_features", "window", "max_length"
        chosen = (name for name in optional if getattr(self, name) is not None)
        check_count_fields(self, "features", "heads", *chosen)
        if self.head_features is None:
            checks.divides("heads", self.heads, "features", self.features, "Or set head_features.")
        checks.divides("kv_heads", self.kv_heads or 1, "heads", self.heads)
        set_fields(
            self,
            scale=None if self.scale is None else checks.number("scale", self.scale, "finite"),
            causal=checks.flag("causal", self.causal),
            rotary=rotation.checked(self.rotary, self._width),
            dropout=checks.number("dropout", self.dropout, "at least 0 and below 1"),
            use_bias=checks.flag("use_bias", self.use_bias),
            weight_init=initializers.checked(self.weight_init),
        )
        if self.qk_norm_eps is not None:
            set_fields(
                self,
                qk_norm_eps=checks.number("qk_norm_eps", self.qk_norm_eps, "finite and at least 0"),
            )
        for name in ("output_bias", "key_bias"):
            if getattr(self, name) is not None:
                set_fields(self, **{name: checks.flag(name, getattr(self, name))})
        if self.qk_norm is not None:
            require_layer("qk_norm", self.qk_norm)
            if self.qk_norm_eps is not None:
                raise ValueError("give either qk_norm or qk_norm_eps.")

    @property
    def _width(self) -> int:
        return self.head_features or self.features // self.heads

    def parts(self) -> dict[PartName, Layer]:
        inner, shared = self.heads * self._width, (self.kv_heads or self.heads) * self._width
        memory = self.memory_features or self.features
        project = functools.partial(Dense, weight_init=self.weight_init, use_bias=self.use_bias)
        output_bias = self.use_bias if self.output_bias is None else self.output_bias
        key_bias = self.use_bias if self.key_bias is None else self.key_bias
        parts: dict[PartName, Layer] = {
            "query": project(self.features, inner),
            "key": project(memory, shared, use_bias=key_bias),
            "value": project(memory, shared),
            "output": project(inner, self.features, use_bias=output_bias),
        }
        if self.qk_norm_eps is not None:
            parts |= dict.fromkeys(_NORMS, RMSNorm(self._width, eps=self.qk_norm_eps))
        return parts | (dict.fromkeys(_NORMS, self.qk_norm) if self.qk_norm else {})

    def init(self, key: Array) -> Params:
        keys = jax.random.split(checks.random_key(key), len(_PROJECTIONS))
        parts, names = parts_of(self), enumerate(_PROJECTIONS + _NORMS)
        return {name: parts[name].init(keys[i % 4]) for i, name in names if name in parts}

    def traits(self) -> Traits:
        return Traits()

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        inputs = _Inputs.of(x, self.heads)
        q = self._queries(params, inputs, context)
        k, v = self._keys_and_values(params, inputs, context)

        def attend(
            q: Array, k: Array, v: Array, first_query: AnyArray, first_key: AnyArray
        ) -> Array:
            """For a block of queries and keys, which begin at those steps."""
            queries, keys = _steps(first_query, q), _steps(first_key, k)
            scores = self._scores(params, q, k, queries, keys, inputs)
            if inputs.bias is not None:
                scores += _block_of(inputs.bias, queries, keys).astype(scores.dtype)
            visible = self._visible(queries, keys, inputs)
            return self._softmax_and_combine(scores, visible, v, first_query, context)

        def in_blocks() -> Array:
            heads = backend.group_queries(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)
            if _weights_are_watched(context):
                return backend.merge_heads(attend(*heads, 0, 0))
            return self._over_heads(attend, heads, context, is_ordered=True)

        return self._output(
            params, self._mixed(in_blocks, q, k, v, inputs, context), inputs, context
        ), state

    def _over_heads(
        self,
        attend: backend.AttendFunction,
        heads: Sequence[Array],
        context: Context,
        *,
        is_ordered: bool,
    ) -> Array:
        """If the keys are in order, those that no query of a block sees can be left out."""
        y = backend.attend_in_blocks(
            attend,
            *heads,
            causal=self.causal and is_ordered,
            window=self.window if self.causal and is_ordered else None,
            drops=context.training and self.dropout > 0,
            cpu=context._kernels.cpu,
        )
        return backend.merge_heads(y)

    def _mixed(
        self,
        in_blocks: Callable[[], Array],
        q: Array,
        k: Array,
        v: Array,
        inputs: "_Inputs",
        context: Context,
    ) -> Array:
        """A fused kernel never holds the scores, so it cannot serve code that changes them."""
        is_adjusted = type(self).adjust_scores is not Attention.adjust_scores
        drops = context.training and self.dropout > 0
        is_adjusted |= inputs.bias is not None or inputs.distance_bias is not None
        is_two_sided = self.window is not None and not self.causal
        if is_adjusted or drops or is_two_sided or _weights_are_watched(context):
            return in_blocks()
        # The padding comes last, so no real step of a causal sequence sees its own.
        lengths = None if self.causal and not inputs.is_cross else inputs.memory_lengths
        visible = AttentionMask(self.causal, self.window, lengths, inputs.mask)
        return backend.fused_attention_or(in_blocks, q, k, v, visible, context._kernels)

    def adjust_scores(self, params: Params, scores: Array, queries: Array, keys: Array) -> Array:
        """Override this for ALiBi, a relative bias or a soft cap. By default it changes nothing.

        It comes after the scale, and before the bias and the masks. It gets one block at a time, so
        memory still grows linearly with the length, and it serves `advance` and `generate` too.

        Args:
            params: The layer's, with any arrays that a subclass's `init` added.
            scores: Shape `(batch, heads, q, k)`, in float32 at least.
            queries: The queries' positions, of shape `(batch, q)`.
            keys: The keys' positions, of shape `(batch, k)`.
        """
        return scores

    def _part(
        self, name: str, params: Params, x: Inputs, lengths: AnyArray, context: Context
    ) -> Array:
        x = x if lengths is None else padded.mark_zero_padded(Padded(x, lengths))
        inner = dataclasses.replace(context, mask=None)
        return padded.strip_lengths(inner.run(name, parts_of(self)[name], params[name], {}, x)[0])

    def _heads(
        self,
        name: str,
        params: Params,
        x: Array,
        lengths: AnyArray,
        context: Context,
        starts: AnyArray,
    ) -> Array:
        """Projected inputs of shape `(batch, time, heads, features)`, turned by their positions."""
        y = self._part(name, params, x, lengths, context)
        dtype = y.dtype
        y = y.reshape(*y.shape[:2], y.shape[2] // self._width, self._width)
        if name == "value":
            return y
        if f"{name}_norm" in parts_of(self):
            y = self._part(f"{name}_norm", params, y, lengths, context)
        y = rotation.rotate(upcast(y), self.rotary, starts)
        if name == "query":
            y *= self._width**-0.5 if self.scale is None else self.scale
        return y.astype(dtype)

    def _queries(
        self, params: Params, inputs: "_Inputs", context: Context, starts: AnyArray = None
    ) -> Array:
        return self._heads("query", params, inputs.query, inputs.query_lengths, context, starts)

    def _keys_and_values(
        self, params: Params, inputs: "_Inputs", context: Context, starts: AnyArray = None
    ) -> tuple[Array, Array]:
        arguments = params, inputs.memory, inputs.memory_lengths, context, starts
        k, v = self._heads("key", *arguments), self._heads("value", *arguments)
        if (
            not (self.causal or self.window) and inputs.mask is None
        ):  # Then all real steps are seen.
            return k, v
        # A weight of 0 would not hide a NaN value. A NaN key reaches only the queries that see it.
        return k + jax.lax.stop_gradient(v * 0).astype(k.dtype), _finite(v)

    def _scores(
        self, params: Params, q: Array, k: Array, queries: Array, keys: Array, inputs: "_Inputs"
    ) -> Array:
        """`q` has shape `(batch, kv heads, group, time, features)`, and `k` has no group."""
        q, k = (array.astype(common_float_dtype(q, k)) for array in (q, k))
        scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=accumulation_dtype(q))
        scores = jax.lax.collapse(scores, 1, 3)
        positions = (jnp.broadcast_to(p, (q.shape[0], p.shape[1])) for p in (queries, keys))
        adjusted = self.adjust_scores(params, scores, *positions)
        checks.shape("what adjust_scores gives", adjusted.shape, scores.shape)
        if inputs.distance_bias is not None:
            adjusted += _by_distance(inputs.distance_bias, queries, keys).astype(adjusted.dtype)
        return adjusted.astype(scores.dtype)

    def _visible(self, queries: Array, keys: Array, inputs: "_Inputs") -> Array | None:
        """Which keys each query sees, to broadcast against the scores. None is all."""
        mask = None if inputs.mask is None else _block_of(inputs.mask, queries, keys)
        return AttentionMask(self.causal, self.window, inputs.memory_lengths, mask).as_mask(
            queries, keys
        )

    def _softmax_and_combine(
        self,
        scores: Array,
        visible: Array | None,
        v: Array,
        first_query: AnyArray,
        context: Context,
    ) -> Array:
        """`softmax(scores) @ v` over the visible keys. A query that sees none gives zeros."""
        if visible is not None:
            scores = jnp.where(visible, scores, -jnp.inf)
        lowest = jnp.finfo(scores.dtype).min
        top = jnp.maximum(jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True), lowest)
        weights = jnp.exp(scores - top)
        total = weights.sum(axis=-1, keepdims=True)
        total = jnp.where(total == 0, 1.0, total)
        if _weights_are_watched(context):
            weights = context.run(WEIGHTS, IDENTITY, {}, {}, weights / total)[0]
            total = jnp.ones_like(total)
        if context.training and self.dropout:
            if context.key is None:
                raise ValueError("dropout needs a key in training.")
            weights = drop(jax.random.fold_in(context.key, first_query), weights, self.dropout)
        batch, shared = v.shape[:2]
        weights, total = (
            a.reshape(batch, shared, self.heads // shared, *a.shape[2:]) for a in (weights, total)
        )
        y = jnp.einsum(
            "bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=total.dtype
        )
        # Dividing last is cheaper: there are fewer features than keys.
        return (y / total).astype(v.dtype)

    def _output(self, params: Params, y: Array, inputs: "_Inputs", context: Context) -> Inputs:
        lengths = inputs.query_lengths
        y = self._part("output", params, padded.strip_lengths(pack(y, lengths)), lengths, context)
        if inputs.is_cross or inputs.mask is not None:
            # Not even the output's bias is left where there was nothing to see.
            visible = self._visible(_steps(0, y), _steps(0, inputs.memory), inputs)
            y = y if visible is None else jnp.where(visible.any(axis=(1, 3))[..., None], y, 0.0)
        return y if lengths is None else padded.mark_zero_padded(Padded(y, lengths))

    @takes_padded
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        inputs = _Inputs.of(x, self.heads)
        if inputs.mask is not None or inputs.bias is not None:
            raise NotCausalError(
                "advance takes no mask or bias. Use causal, window or adjust_scores."
            )
        if self.causal == inputs.is_cross:
            raise not_causal_error(self)
        start = context.position
        q = self._queries(params, inputs, context, start)
        if inputs.is_cross:
            kept = compute_once_per_sequence(
                lambda: KeysAndValues.of(*self._keys_and_values(params, inputs, context))._asdict(),
                carry,
                context,
            )
            cache = seen = KeysAndValues(**kept)
            keys, seen_inputs = _steps(0, cache.keys), inputs
        else:
            k, v = self._keys_and_values(params, inputs, context, start)
            new = KeysAndValues.of(k, v)
            old = KeysAndValues(**carry) if carry else None
            lengths = lengths_or_all(inputs.query, inputs.query_lengths)
            cache, seen, keys = key_cache.extended(
                old, new, start, lengths, self.window, context.room
            )
            seen_inputs = inputs._replace(memory_lengths=None)

        def attend(
            q: Array, k: Array, v: Array, first_query: AnyArray, first_key: AnyArray
        ) -> Array:
            queries = start[:, None] + _steps(first_query, q)
            block = jax.lax.dynamic_slice_in_dim(keys, first_key, k.shape[-2], axis=1)
            scores = self._scores(params, q, k, queries, block.clip(0), inputs)
            visible = self._visible(queries, block, seen_inputs)
            exists = block[:, None, None] >= 0
            visible = exists if visible is None else visible & exists
            return self._softmax_and_combine(scores, visible, v, first_query, context)

        is_first = carry is None and not inputs.is_cross  # Then the keys are this piece's alone.
        heads = backend.group_queries(q, seen.keys.shape[1]), *seen
        in_blocks = functools.partial(self._over_heads, attend, heads, context, is_ordered=is_first)
        y = self._mixed(in_blocks, q, k, v, inputs, context) if is_first else in_blocks()
        if not inputs.is_cross and not (self.window and cache.size >= self.window):
            advice = f"has passed room={cache.size}. Start with more room."
            y = check_max_length(y, start + lengths, cache.size, advice)
        if not inputs.is_cross and self.max_length:
            advice = f"is longer than the model's limit of {self.max_length}."
            y = check_max_length(y, start + lengths, self.max_length, advice)
        return self._output(params, y, inputs, context), cache._asdict()

    def _max_decoding_length(self) -> int | None:
        return self.max_length


class _Inputs(NamedTuple):
    """Arrays with zeros in any padding, and their lengths or None."""

    query: Array
    query_lengths: AnyArray
    memory: Array
    memory_lengths: AnyArray
    is_cross: bool
    mask: Array | None  # Both of these have four axes.
    bias: Array | None
    distance_bias: Array | None

    @classmethod
    def of(cls, x: Inputs, heads: int) -> "_Inputs":
        x = x if isinstance(x, Mapping) else {"query": x}
        checks.dict_keys("x", x, ["query"], optional=["memory", "mask", "bias", "distance_bias"])
        query = memory = unpack(x["query"], 1)
        if "memory" in x:
            memory = unpack(x["memory"], 1)
            checks.shape("the memory's rows", memory[0].shape[:1], query[0].shape[:1])
        scores = query[0].shape[0], heads, query[0].shape[1], memory[0].shape[1]
        mask, bias = (_for_scores(name, x.get(name), scores) for name in ("mask", "bias"))
        if (by_distance := x.get("distance_bias")) is not None:
            by_distance = upcast(as_array("distance_bias", by_distance))
            odd = by_distance.shape[-1] // 2 * 2 + 1
            checks.shape("the distance_bias", by_distance.shape, (*scores[:2], odd))
        return cls(*query, *memory, "memory" in x, mask, bias, by_distance)


def _by_distance(bias: Array, queries: Array, keys: Array) -> Array:
    reach = bias.shape[-1] // 2
    index = (keys[:, None] - queries[..., None]).clip(-reach, reach) + reach
    index = jnp.broadcast_to(index, (bias.shape[0], *index.shape[1:]))
    return jax.vmap(functools.partial(jnp.take, axis=1, mode="clip"))(bias, index)


@jax.custom_jvp
def _finite(values: Array) -> Array:
    """With zeros in the place of NaN and infinity. Its derivative needs no such pass."""
    return jnp.where(jnp.isfinite(values), values, jnp.zeros_like(values))


_finite.defjvp(lambda primals, tangents: (_finite(*primals), tangents[0]))


def _for_scores(name: str, value: Inputs, scores: Shape) -> Array | None:
    if value is None:
        return None
    array = as_array(name, value)
    if (array.dtype == bool) != (name == "mask"):
        raise TypeError(
            f"the {name} has dtype {array.dtype}. A mask is boolean, with True where a key is "
            "visible, and a bias has numbers to add to the scores."
        )
    shape = array.shape
    array = array[:, None] if array.ndim == 3 else jnp.expand_dims(array, range(4 - array.ndim))
    if array.ndim != 4 or any(
        size not in (1, full) for size, full in zip(array.shape, scores, strict=True)
    ):
        raise ValueError(
            f"the {name} has shape {shape}, but must broadcast to (batch, heads, queries, keys) = "
            f"{scores}. With three axes, it is (batch, queries, keys)."
        )
    return upcast(array) if name == "bias" else array


def _steps(first: AnyArray, array: Array) -> Array:
    """The positions of the steps on the last axis but one, with a leading axis of 1."""
    return (first + jnp.arange(array.shape[-2], dtype=jnp.int32)).astype(jnp.int32)[None]


def _block_of(array: Array, queries: Array, keys: Array) -> Array:
    if array.shape[2] > 1:
        array = jnp.take(array, queries[0], axis=2, mode="clip")
    if array.shape[3] > 1:
        array = jax.lax.dynamic_slice_in_dim(array, keys[0, 0], keys.shape[1], axis=3)
    return array


def _weights_are_watched(context: Context) -> bool:
    return (*context._path, WEIGHTS) in (context._find_hook(CaptureHook) or CaptureHook()).paths
