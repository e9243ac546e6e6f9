"""Multi-head attention, as the functions `init_attention` and `attention` and as a layer.

`_attention_projections.py` projects the inputs to queries, keys and values, and the result back to
outputs. The formula in between is in `_attention_formula.py`, decoding with a key-value cache is in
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
import numpy as np

from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import checks, padded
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
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn._model.traits import Traits
from jaxnn.layers._attention_checks import (
    AttentionOptions,
    check_attention_fields,
    check_biases,
    check_options,
    check_sizes,
    infer_head_features,
    parse_inputs,
)
from jaxnn.layers._attention_decoding import attend_with_cache
from jaxnn.layers._attention_projections import Projections
from jaxnn.layers._dense import Dense, dense, init_dense
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._norms import RMSNorm, rms_norm
from jaxnn.layers._sequences import Lengths, SequenceLayer

_PROJECTIONS = ["query", "key", "value", "output"]
_NORMS = ["query_norm", "key_norm"]


@api_boundary
def init_attention(
    key: Array,
    features: int | np.integer,
    heads: int | np.integer,
    *,
    kv_heads: int | None = None,
    head_features: int | None = None,
    memory_features: int | None = None,
    use_bias: bool = True,
    key_bias: bool | None = None,
    output_bias: bool | None = None,
    qk_norm_eps: float | None = None,
    weight_init: WeightInit = "glorot_uniform",
) -> dict[str, dict[str, Array]]:
    """Creates the params of `attention`.

    Args:
        key: A random key.
        features: The width of the inputs and outputs.
        heads: The number of query heads. Pass the same number to `attention`.
        kv_heads: The number of key and value heads, which divides `heads`. Defaults to `heads`.
        head_features: The width of each head. Defaults to `features // heads`.
        memory_features: The width of the memory in cross-attention. Defaults to `features`.
        use_bias: Whether the four dense layers have biases.
        key_bias: Whether the `key` layer has a bias. Defaults to `use_bias`.
        output_bias: Whether the `output` layer has a bias. Defaults to `use_bias`.
        qk_norm_eps: If given, adds `query_norm` and `key_norm`, the params of an `rms_norm` of each
            head. Params do not store the number, so pass it to `attention` too.
        weight_init: The initializer of the four dense layers, as in `init_dense`.

    Returns:
        A dict with the params of a `dense` under each of `query`, `key`, `value` and `output`.
        With the default sizes, each has a `weight` of shape `(features, features)`. In general,
        `query` has `heads * head_features` outputs, and `key` and `value` have
        `kv_heads * head_features`.

    >>> params = init_attention(jax.random.key(0), 8, 4, kv_heads=2)
    >>> {name: part["weight"].shape for name, part in params.items()}
    {'query': (8, 8), 'key': (8, 4), 'value': (8, 4), 'output': (8, 8)}
    """
    shapes = check_sizes(features, heads, kv_heads, head_features, memory_features)
    has_bias, keys = check_biases(use_bias, key_bias, output_bias), _split_key(key)
    params = {
        name: init_dense(keys[name], *shape, weight_init=weight_init, use_bias=has_bias[name])
        for name, shape in shapes.items()
    }
    if qk_norm_eps is not None:
        checks.number("qk_norm_eps", qk_norm_eps, "finite and at least 0")
        params |= {name: {"scale": jnp.ones(shapes["query"][1] // int(heads))} for name in _NORMS}
    return params


def _split_key(key: Array) -> dict[str, Array]:
    """Returns each sublayer's random key. The two norms reuse those of `query` and `key`."""
    keys = list(jax.random.split(checks.random_key(key), len(_PROJECTIONS)))
    return dict(zip(_PROJECTIONS + _NORMS, keys + keys[:2], strict=True))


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
@jit_eager_calls(2)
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
    """Applies multi-head attention (Vaswani et al., 2017).

    It projects the inputs to queries, keys and values, computes `dot_product_attention`, and
    projects the result back.

    Args:
        params: Params as `init_attention` returns them. All sizes but `heads` are inferred from
            their shapes.
        x: An array or a `Padded` of shape `(batch, time, features)`, or a dict with `"query"` and
            optional entries for cross-attention, a mask or a bias, as in `Attention`.
        heads: The number of query heads.
        scale: The factor on the scores. Defaults to `1 / sqrt(head_features)`.
        causal: Whether a query sees only its own and earlier time steps.
        window: The size of a sliding window, as in `Attention`.
        rotary: The base or the frequencies of rotary position embeddings, as in `rotary`.
        dropout: The fraction of the attention weights to drop.
        key: A random key, which dropout requires.
        qk_norm_eps: The `eps` of the query and key norms, if `params` has them. Defaults to that of
            `rms_norm`.

    Returns:
        Outputs of shape `(batch, time, features)`, as a `Padded` if the query is a `Padded`.

    >>> params = init_attention(jax.random.key(0), 8, 2)
    >>> attention(params, np.ones((5, 3, 8)), heads=2, causal=True).shape
    (5, 3, 8)
    """
    has_norms = qk_norm_eps is not None or (isinstance(params, Mapping) and "key_norm" in params)
    norms = _NORMS if has_norms else []
    checks.dict_keys("params", params, _PROJECTIONS + norms)
    heads = checks.integer("heads", heads)
    head_features = infer_head_features(params, heads)
    options = check_options(heads, head_features, scale, causal, window, rotary, dropout)
    norm = rms_norm if qk_norm_eps is None else functools.partial(rms_norm, eps=qk_norm_eps)

    def run(name: str, x: Array, lengths: Lengths) -> Array:
        function: Any = norm if name in _NORMS else dense
        return padded.strip_lengths(function(params[name], _with_zero_padding(x, lengths)))

    projections = Projections(run, parse_inputs(x, heads), options._replace(norms=tuple(norms)))
    y = projections.attend(Context(key=checks.optional_key(key), training=True))  # With dropout.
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
        rotary: Turns on rotary position embeddings (Su et al., 2021) for the queries and keys. It
            is a base, such as 10000, or a tuple of frequencies, as in `rotary`.
        dropout: The fraction of the attention weights to drop in training.
        use_bias: Whether the four dense layers have biases.
        qk_norm_eps: Adds the sublayers `query_norm` and `key_norm`, which apply an `RMSNorm` with
            this `eps` to each head before the rotary embedding.
        output_bias: Whether the `output` layer has a bias. Defaults to `use_bias`.
        weight_init: The initializer of the four dense layers, as in `init_dense`.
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
        has_bias = check_biases(self.use_bias, self.key_bias, self.output_bias)
        parts: dict[PartName, Layer] = {
            name: Dense(*shape, weight_init=self.weight_init, use_bias=has_bias[name])
            for name, shape in self._weight_shapes().items()
        }
        if self.qk_norm_eps is not None:
            parts |= dict.fromkeys(_NORMS, RMSNorm(self._head_width, eps=self.qk_norm_eps))
        if self.qk_norm:
            parts |= dict.fromkeys(_NORMS, self.qk_norm)
        return parts

    def init(self, key: Array) -> Params:
        # This equals `init_attention`, unless `qk_norm` or a subclass brings other sublayers.
        parts = parts_of(self)
        return {name: parts[name].init(k) for name, k in _split_key(key).items() if name in parts}

    def traits(self) -> Traits:
        # Even default traits declare that examples are independent, and that padding is ignored.
        return Traits()

    @attaches_sequence_lengths  # Turns a plain `x` and `context.real_steps` into a `Padded`.
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return self._projections(params, x, context).attend(context), state

    @attaches_sequence_lengths
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # `x` holds the next time steps of each sequence, and `carry` is the key-value cache.
        projections = self._projections(params, x, context)
        _, inputs, options = projections
        if inputs.mask is not None or inputs.bias is not None:
            raise NotCausalError(
                "advance() takes no mask or bias. Use causal=, window= or adjust_scores()."
            )
        # Decoding needs either causal self-attention or non-causal cross-attention.
        if self.causal == inputs.is_cross:
            raise not_causal_error(self)
        start = context.position  # The number of earlier time steps in each sequence.
        q, project_kv = projections.queries(start), projections.keys_and_values
        y, carry = attend_with_cache(q, project_kv, carry, start, inputs, options, context)
        return projections.outputs(y), carry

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

    def _weight_shapes(self) -> dict[str, tuple[int, int]]:
        optional_sizes = self.kv_heads, self.head_features, self.memory_features
        return check_sizes(self.features, self.heads, *optional_sizes)

    def _shared_options(self) -> AttentionOptions:
        """Returns the options that the function `attention` has too."""
        options = self.scale, self.causal, self.window, self.rotary, self.dropout
        return check_options(self.heads, self._head_width, *options)

    def _projections(self, params: Params, x: Inputs, context: Context) -> Projections:
        parts = parts_of(self)
        # The mask for batch statistics may not have the shape of both the query and the memory.
        context = dataclasses.replace(context, mask=None)

        def run(name: str, x: Array, lengths: Lengths) -> Array:
            y, _ = context.run(name, parts[name], params[name], {}, _with_zero_padding(x, lengths))
            return padded.strip_lengths(y)

        adjusts_scores = type(self).adjust_scores is not Attention.adjust_scores
        options = self._shared_options()._replace(
            norms=tuple(name for name in _NORMS if name in parts),
            max_length=self.max_length,
            adjust_scores=functools.partial(self.adjust_scores, params) if adjusts_scores else None,
        )
        return Projections(run, parse_inputs(x, self.heads), options)


def _with_zero_padding(x: Array, lengths: Lengths) -> Array | Padded:
    """Attaches any lengths to `x`, whose padding must already be zero."""
    return x if lengths is None else padded.mark_zero_padded(Padded(x, lengths))
