"""Multi-head attention, as the function `attention` and the layer `Attention`.

This file projects the inputs to queries, keys and values, and the result back to outputs. The
formula in between is in `_attention_formula.py`, decoding with a key-value cache is in
`_attention_decoding.py`, and the argument checks are in `_attention_checks.py`.

A `Padded` is a batch of sequences, padded at the end, together with their lengths.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, overload

import jax
import jax.numpy as jnp

from jaxnn._core import checks, padded
from jaxnn._core.arrays import upcast
from jaxnn._core.errors import NotCausalError
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    ParamDict,
    Params,
    PartName,
    PyTree,
    State,
)
from jaxnn._model.advancing import not_causal_error
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn._model.traits import Traits
from jaxnn.layers._attention_checks import (
    AttentionInputs,
    check_attention_fields,
    infer_sizes,
    parse_inputs,
)
from jaxnn.layers._attention_decoding import attend_with_cache
from jaxnn.layers._attention_formula import (
    AttentionOptions,
    attend,
    move_nans_to_keys,
    time_positions,
    visible_keys,
)
from jaxnn.layers._dense import Dense
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._norms import RMSNorm
from jaxnn.layers._rotary import apply_rotary
from jaxnn.layers._sequences import Lengths, SequenceLayer, with_lengths

_PROJECTIONS = ["query", "key", "value", "output"]
_NORMS = ["query_norm", "key_norm"]


@overload
def attention(
    params: ParamDict,
    x: ArrayLike,
    *,
    heads: int,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    rotary: float | Sequence[float] | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    qk_norm_eps: float | None = None,
) -> Array: ...
@overload
def attention(
    params: ParamDict,
    x: Mapping[str, object],
    *,
    heads: int,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    rotary: float | Sequence[float] | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    qk_norm_eps: float | None = None,
) -> Any: ...  # An array or a `Padded`, like `x["query"]`.
@overload
def attention(
    params: ParamDict,
    x: Padded,
    *,
    heads: int,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    rotary: float | Sequence[float] | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    qk_norm_eps: float | None = None,
) -> Padded: ...
def attention(
    params: ParamDict,
    x: ArrayLike | Padded | Mapping[str, object],
    *,
    heads: int,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    rotary: float | Sequence[float] | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    qk_norm_eps: float | None = None,
) -> Array | Padded:
    """Computes `softmax(scale * q @ k.T) @ v` for each head (Vaswani et al., 2017).

    Args:
        params: Params as `Attention.init` returns them. All sizes but `heads` are inferred from
            their shapes.
        x: An array or a `Padded` of shape `(batch, time, features)`, or a dict with `"query"` and
            the optional entries that `Attention` describes.
        heads: The number of query heads.
        scale: The factor on the scores. Defaults to `1 / sqrt(head_features)`.
        causal: Whether a query sees only its own and earlier time steps.
        window: The size of a sliding window, as in `Attention`.
        rotary: The base or the frequencies of rotary position embeddings, as in `Attention`.
        dropout: The fraction of the attention weights to drop.
        key: A random key, which dropout requires.
        qk_norm_eps: The `eps` of the query and key norms, if `params` has them.

    Returns:
        Outputs of shape `(batch, time, features)`, as a `Padded` if the query is a `Padded`.

    >>> params = Attention(8, 2).init(jax.random.key(0))
    >>> attention(params, np.ones((5, 3, 8)), heads=2, causal=True).shape
    (5, 3, 8)
    """
    checks.dict_keys("params", params, _PROJECTIONS + (_NORMS if qk_norm_eps is not None else []))
    layer = Attention(
        **infer_sizes(params, heads),
        scale=scale,
        causal=causal,
        window=window,
        rotary=rotary,
        dropout=dropout,
        qk_norm_eps=qk_norm_eps,
    )
    # The layer has no state, and `training=True` enables dropout.
    y, _ = layer.forward(params, {}, x, Context(key=checks.optional_key(key), training=True))
    # The outputs keep the query's lengths, but not the memory's, so a bad one must show here.
    memory = x.get("memory") if isinstance(x, Mapping) else None
    return padded.nan_for_bad_lengths(y, memory) if padded.is_padded(memory) else y


class Attention(SequenceLayer):
    """Multi-head attention from `(batch, time, features)` to the same shape.

    No query attends to padding, and a query with no visible key outputs zeros. Memory use grows
    linearly with the sequence length. The sublayers are the `Dense` layers `query`, `key`, `value`
    and `output`, in which the features of each head are contiguous.

    The input is an array, a `Padded`, or a dict with `"query"` and any of these entries:

    - `"memory"`: the sequence to attend to, for cross-attention. It and the query may each be a
      `Padded`.
    - `"mask"`: True where a key is visible. It applies on top of padding, `causal` and `window`.
    - `"bias"`: added to the scores. Like the mask, it broadcasts to
      `(batch, heads, queries, keys)`, or has the three axes `(batch, queries, keys)`.
    - `"distance_bias"`: a relative position bias of shape `(batch, heads, 2 * n + 1)`, indexed by
      the key's position minus the query's, from `-n` to `n`. Larger distances are clipped. Unlike
      a mask or a bias, it also works with `advance`, which decodes a few time steps per call.

    Args:
        features: The width of the inputs and outputs.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, each shared by a group of adjacent query
            heads. Defaults to `heads`.
        head_features: The width of each head. Defaults to `features // heads`.
        memory_features: The width of the memory. Defaults to `features`.
        scale: The factor on the scores. Defaults to `1 / sqrt(head_features)`.
        causal: Whether a query sees only its own and earlier time steps.
        window: The size of a sliding window. A query sees its own time step, the `window - 1`
            before it and, unless `causal`, the `window - 1` after it. Defaults to no limit.
        rotary: Rotary position embeddings (Su et al., 2021): a base, such as 10000, or a tuple of
            frequencies. A base gives half as many frequencies as a head has features. With `f` of
            them, feature `i` is paired with `i + f`, and features from `2 * f` on are not rotated.
        dropout: The fraction of the attention weights to drop in training.
        use_bias: Whether the four dense layers have biases.
        qk_norm_eps: Adds the sublayers `query_norm` and `key_norm`, which apply an `RMSNorm` with
            this `eps` to each head before the rotary embedding.
        output_bias: Whether the `output` layer has a bias. Defaults to `use_bias`.
        weight_init: The initializer of the four dense layers, as for `Dense`.
        max_length: The longest sequence that `advance` and `generate` accept. They raise beyond it.
        key_bias: Whether the `key` layer has a bias. Defaults to `use_bias`.
        qk_norm: Any layer to use as `query_norm` and `key_norm`, instead of giving `qk_norm_eps`.

    Raises:
        ValueError: `heads` does not divide `features`, or `kv_heads` does not divide `heads`.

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
        check_attention_fields(self)

    def parts(self) -> dict[PartName, Layer]:
        query_width = self.heads * self._head_width
        kv_width = (self.kv_heads or self.heads) * self._head_width
        memory_features = self.memory_features or self.features
        key_bias = self.use_bias if self.key_bias is None else self.key_bias
        output_bias = self.use_bias if self.output_bias is None else self.output_bias
        projection = functools.partial(Dense, weight_init=self.weight_init, use_bias=self.use_bias)
        parts: dict[PartName, Layer] = {
            "query": projection(self.features, query_width),
            "key": projection(memory_features, kv_width, use_bias=key_bias),
            "value": projection(memory_features, kv_width),
            "output": projection(query_width, self.features, use_bias=output_bias),
        }
        if self.qk_norm_eps is not None:
            parts |= dict.fromkeys(_NORMS, RMSNorm(self._head_width, eps=self.qk_norm_eps))
        if self.qk_norm:
            parts |= dict.fromkeys(_NORMS, self.qk_norm)
        return parts

    def init(self, key: Array) -> Params:
        keys = jax.random.split(checks.random_key(key), len(_PROJECTIONS))
        parts = parts_of(self)
        names = [name for name in _PROJECTIONS + _NORMS if name in parts]
        # The two norms reuse the random keys of the query and key projections.
        return {name: parts[name].init(keys[i % len(keys)]) for i, name in enumerate(names)}

    def traits(self) -> Traits:
        # Even default traits declare that examples are independent, and that padding is ignored.
        return Traits()

    @attaches_sequence_lengths  # Turns a plain `x` and `context.real_steps` into a `Padded`.
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        inputs = parse_inputs(x, self.heads)
        q = self._project_heads("query", params, inputs, context)
        k, v = self._project_keys_and_values(params, inputs, context)
        y = attend(q, k, v, inputs, self._formula_options(params), context)
        return self._project_output(params, y, inputs, context), state

    @attaches_sequence_lengths
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # `x` holds the next time steps of each sequence, and `carry` is the key-value cache.
        inputs = parse_inputs(x, self.heads)
        if inputs.mask is not None or inputs.bias is not None:
            raise NotCausalError(
                "advance() takes no mask or bias. Use causal=, window= or adjust_scores()."
            )
        # Decoding needs either causal self-attention or non-causal cross-attention.
        if self.causal == inputs.is_cross:
            raise not_causal_error(self)
        start = context.position  # The number of earlier time steps in each sequence.
        q = self._project_heads("query", params, inputs, context, start)
        project_kv = functools.partial(self._project_keys_and_values, params, inputs, context)
        y, carry = attend_with_cache(
            q, project_kv, carry, start, inputs, self._formula_options(params), context
        )
        return self._project_output(params, y, inputs, context), carry

    def adjust_scores(self, params: Params, scores: Array, queries: Array, keys: Array) -> Array:
        """Returns `scores` unchanged. Override it for ALiBi, a relative bias or a soft cap.

        It runs after scaling, and before the bias and the masks, in `advance` and `generate` too.
        It gets one block of scores at a time, so memory use stays linear in the sequence length.

        Args:
            params: The layer's params, including any arrays that a subclass's `init` added.
            scores: Shape `(batch, heads, q, k)`, in float32 or wider.
            queries: The positions of the queries, of shape `(batch, q)`.
            keys: The positions of the keys, of shape `(batch, k)`.
        """
        return scores

    @property
    def _head_width(self) -> int:
        return self.head_features or self.features // self.heads

    def _max_decoding_length(self) -> int | None:
        return self.max_length

    def _formula_options(self, params: Params) -> AttentionOptions:
        return AttentionOptions(
            heads=self.heads,
            causal=self.causal,
            window=self.window,
            dropout=self.dropout,
            max_length=self.max_length,
            adjust_scores=functools.partial(self.adjust_scores, params),
            overrides_adjust_scores=type(self).adjust_scores is not Attention.adjust_scores,
        )

    def _project_heads(
        self,
        name: str,
        params: Params,
        inputs: AttentionInputs,
        context: Context,
        start: Array | None = None,
    ) -> Array:
        """Computes the projection `name`, with shape `(batch, time, heads, head_features)`.

        Queries and keys are normalized, and rotated by their positions, which begin at `start` or
        at 0. Queries are also scaled.
        """
        x = inputs.query if name == "query" else inputs.memory
        lengths = inputs.query_lengths if name == "query" else inputs.memory_lengths
        y = self._run_sublayer(name, params, x, lengths, context)
        dtype = y.dtype
        y = y.reshape(*y.shape[:2], y.shape[2] // self._head_width, self._head_width)
        if name == "value":
            return y
        if f"{name}_norm" in parts_of(self):
            y = self._run_sublayer(f"{name}_norm", params, y, lengths, context)
        y = apply_rotary(upcast(y), self.rotary, start)
        if name == "query":
            y *= self._head_width**-0.5 if self.scale is None else self.scale
        return y.astype(dtype)

    def _project_keys_and_values(
        self, params: Params, inputs: AttentionInputs, context: Context, start: Array | None = None
    ) -> tuple[Array, Array]:
        k = self._project_heads("key", params, inputs, context, start)
        v = self._project_heads("value", params, inputs, context, start)
        hides_keys = self.causal or self.window or inputs.mask is not None
        # A NaN in `v` would reach hidden queries too, since 0 * NaN is NaN. One in `k` does not.
        return move_nans_to_keys(k, v) if hides_keys else (k, v)

    def _project_output(
        self, params: Params, y: Array, inputs: AttentionInputs, context: Context
    ) -> Array | Padded:
        lengths = inputs.query_lengths
        y = padded.strip_lengths(with_lengths(y, lengths))  # Zeroes the padding.
        y = self._run_sublayer("output", params, y, lengths, context)
        if inputs.is_cross or inputs.mask is not None:
            # A query with no visible key outputs zeros, without even the output layer's bias.
            positions = time_positions(0, y), time_positions(0, inputs.memory)  # Queries, keys.
            visible = visible_keys(*positions, inputs, self._formula_options(params))
            if visible is not None:
                y = jnp.where(visible.any(axis=(1, 3))[..., None], y, 0.0)
        return y if lengths is None else padded.mark_zero_padded(Padded(y, lengths))

    def _run_sublayer(
        self, name: str, params: Params, x: Array, lengths: Lengths, context: Context
    ) -> Array:
        """Runs the sublayer `name` on `x`, whose padding must already be zero."""
        sequences = x if lengths is None else padded.mark_zero_padded(Padded(x, lengths))
        # The mask for batch statistics may not have the shape of these sequences.
        context = dataclasses.replace(context, mask=None)
        y, _ = context.run(name, parts_of(self)[name], params[name], {}, sequences)  # No state.
        return padded.strip_lengths(y)
