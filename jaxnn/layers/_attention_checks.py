"""Checks the options and the inputs of attention, and converts them to one standard form."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import as_array, as_numpy_or_jax, upcast
from jaxnn._core.containers import reject_tree
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Inputs, ParamDict, Scalar, Shape
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.layer import require_layer
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._sequences import Lengths, split_lengths


class AttentionOptions(NamedTuple):
    """The checked settings of one attention call. `Attention` describes them."""

    heads: int
    head_features: int
    scale: Scalar
    causal: bool
    window: int | None
    rotary: Any = None  # A base, a tuple of frequencies, or None.
    dropout: float = 0.0
    norms: tuple[str, ...] = ()  # Which of the sublayers `query_norm` and `key_norm` exist.
    max_length: int | None = None
    # `adjust_scores(scores, query_positions, key_positions)`, if a subclass overrides that method.
    adjust_scores: Callable[[Array, Array, Array], Array] | None = None


class AttentionInputs(NamedTuple):
    """The checked inputs of one attention call.

    Attributes:
        query: Shape `(batch, queries, ...)`, with zeros in any padding.
        query_lengths: The length of each query sequence, or None if there is no padding.
        memory: The source of the keys and values. In self-attention it is `query`.
        memory_lengths: The length of each memory sequence, or None if there is no padding.
        is_cross: Whether the caller gave a separate memory (cross-attention).
        mask: True where a key is visible. Its four axes broadcast to the scores.
        bias: Added to the scores. Its four axes broadcast to them too.
        distance_bias: A bias for each query-to-key distance from `-n` to `n`, of shape
            `(batch, heads, 2 * n + 1)`.
    """

    query: Array
    query_lengths: Lengths
    memory: Array
    memory_lengths: Lengths
    is_cross: bool
    mask: Array | None
    bias: Array | None
    distance_bias: Array | None


def parse_inputs(x: Inputs, heads: int) -> AttentionInputs:
    """Checks `x`, which is either the query sequences or a dict with a `"query"` entry."""
    x = x if isinstance(x, Mapping) else {"query": x}
    checks.dict_keys("x", x, ["query"], optional=["memory", "mask", "bias", "distance_bias"])
    query, query_lengths = split_lengths(x["query"], spatial_ndim=1)
    memory, memory_lengths = query, query_lengths
    is_cross = "memory" in x
    if is_cross:
        memory, memory_lengths = split_lengths(x["memory"], spatial_ndim=1)
        checks.shape("the memory's batch axis", memory.shape[:1], query.shape[:1])

    batch = query.shape[0]
    scores_shape = batch, heads, query.shape[1], memory.shape[1]
    mask = check_mask_or_bias("mask", x.get("mask"), scores_shape)
    bias = check_mask_or_bias("bias", x.get("bias"), scores_shape)
    distance_bias = x.get("distance_bias")
    if distance_bias is not None:
        distance_bias = upcast(as_array("distance_bias", distance_bias))
        max_distance = distance_bias.shape[-1] // 2
        checks.shape("the distance_bias", distance_bias.shape, (batch, heads, 2 * max_distance + 1))
    return AttentionInputs(
        query, query_lengths, memory, memory_lengths, is_cross, mask, bias, distance_bias
    )


def check_mask_or_bias(name: str, value: ArrayLike | None, scores_shape: Shape) -> Array | None:
    """Returns the mask or bias with four axes. Raises unless it broadcasts to the scores."""
    if value is None:
        return None
    array = as_array(name, value)
    must_be_boolean = name == "mask"
    if (array.dtype == bool) != must_be_boolean:
        raise TypeError(
            f"the {name} has dtype {array.dtype}. A mask must be boolean, with True where a key is "
            "visible, and a bias must hold numbers to add to the scores."
        )
    given_shape = array.shape
    array = array[:, None] if array.ndim == 3 else jnp.expand_dims(array, range(4 - array.ndim))
    broadcasts = array.ndim == 4 and all(
        size in (1, full_size) for size, full_size in zip(array.shape, scores_shape, strict=True)
    )
    if not broadcasts:
        raise ValueError(
            f"the {name} has shape {given_shape}, but must broadcast to (batch, heads, queries, "
            f"keys) = {scores_shape}."
            + (" Three axes are read as (batch, queries, keys)." if len(given_shape) == 3 else "")
        )
    return upcast(array) if name == "bias" else array


def split_head_lengths(name: str, x: ArrayLike | Padded) -> tuple[Array, Lengths]:
    """Checks that `x` has a heads axis, and returns its floats, with zero padding, and lengths."""
    reject_tree(name, x)
    x = x if isinstance(x, Padded) else as_numpy_or_jax(name, x)
    if x.ndim != 4:
        raise ValueError(
            f"{name} must have shape (batch, time, heads, features), but has shape {x.shape}. "
            "To split the features into heads, use x.reshape(batch, time, heads, -1), inside "
            "each_step if x is a Padded. For a single sequence, use x[None]."
        )
    return split_lengths(x, spatial_ndim=None)


def check_rotary(name: str, value: Any, head_features: int) -> Any:
    """Checks a rotary base or a sequence of frequencies, and returns a number or a tuple."""
    if not isinstance(value, list | tuple) and np.ndim(value) == 0:
        base = checks.number(f"{name}, such as 10000,", value, "finite and above 0")
        if head_features % 2:
            raise ValueError(
                f"rotary embeddings rotate pairs of features, but a head has {head_features} "
                "features. Use an even number of features per head."
            )
        return base
    if not 0 < 2 * len(value) <= head_features:
        raise ValueError(
            f"{name}= takes 1 to {head_features // 2} frequencies, but got {len(value)}."
        )
    return tuple(checks.number("a rotary frequency", each, "finite") for each in value)


def check_options(
    heads: int,
    head_features: int,
    scale: object,
    causal: object,
    window: object,
    rotary: object = None,
    dropout: object = 0.0,
) -> AttentionOptions:
    """Checks the options that the attention functions and the layer have in common."""
    return AttentionOptions(
        heads,
        head_features,
        scale=head_features**-0.5 if scale is None else checks.number("scale", scale, "finite"),
        causal=checks.flag("causal", causal),
        window=checks.optional_integer("window", window),
        rotary=None if rotary is None else check_rotary("rotary", rotary, head_features),
        dropout=float(checks.number("dropout", dropout, "at least 0 and below 1")),
    )


def check_sizes(
    features: object,
    heads: object,
    kv_heads: object,
    head_features: object,
    memory_features: object,
) -> dict[str, tuple[int, int]]:
    """Checks an attention layer's sizes, and returns the weight's shape for each projection."""
    features, heads = checks.integer("features", features), checks.integer("heads", heads)
    if head_features is None:
        checks.divides("heads", heads, "features", features, hint="Or set head_features=.")
    head_features = checks.optional_integer("head_features", head_features) or features // heads
    memory_features = checks.optional_integer("memory_features", memory_features) or features
    kv_heads = checks.optional_integer("kv_heads", kv_heads) or heads
    checks.divides("kv_heads", kv_heads, "heads", heads)
    return {
        "query": (features, heads * head_features),
        "key": (memory_features, kv_heads * head_features),
        "value": (memory_features, kv_heads * head_features),
        "output": (heads * head_features, features),
    }


def check_biases(use_bias: object, key_bias: object, output_bias: object) -> dict[str, bool]:
    """Checks an attention layer's bias options, and returns whether each projection has a bias."""
    use_bias = checks.flag("use_bias", use_bias)
    return {
        "query": use_bias,
        "key": use_bias if key_bias is None else checks.flag("key_bias", key_bias),
        "value": use_bias,
        "output": use_bias if output_bias is None else checks.flag("output_bias", output_bias),
    }


def check_attention_fields(layer: Any) -> None:
    """Checks the fields of a new `Attention`, and stores them as plain Python values.

    `layer` is untyped because its fields are not yet validated, and may hold anything.
    """
    optional_sizes = "kv_heads", "head_features", "memory_features", "window", "max_length"
    given_sizes = [name for name in optional_sizes if getattr(layer, name) is not None]
    check_integer_fields(layer, "features", "heads", *given_sizes)
    layer._weight_shapes()  # Raises if the heads do not divide.
    options = layer._shared_options()
    set_fields(
        layer,
        scale=None if layer.scale is None else options.scale,
        causal=options.causal,
        rotary=options.rotary,
        dropout=options.dropout,
        use_bias=checks.flag("use_bias", layer.use_bias),
        weight_init=initializers.check_weight_init(layer.weight_init),
    )
    if layer.qk_norm_eps is not None:
        eps = checks.number("qk_norm_eps", layer.qk_norm_eps, "finite and at least 0")
        set_fields(layer, qk_norm_eps=eps)
    for name in ("output_bias", "key_bias"):
        if (has_bias := getattr(layer, name)) is not None:
            set_fields(layer, **{name: checks.flag(name, has_bias)})
    if layer.qk_norm is not None:
        require_layer("qk_norm", layer.qk_norm)
        if layer.qk_norm_eps is not None:
            raise ValueError("give either qk_norm or qk_norm_eps, not both.")


def infer_head_features(params: ParamDict, heads: int) -> int:
    """Returns the width of each head. Raises unless the projections in `params` fit together."""
    for name in ("query", "key", "value"):
        checks.dict_keys(f"params[{name!r}]", params[name], ["weight"], optional=["bias"])
    _, query_width = np.shape(params["query"]["weight"])
    key_shape = np.shape(params["key"]["weight"])
    checks.shape("the value weight", np.shape(params["value"]["weight"]), key_shape)
    checks.divides("heads", heads, "the queries' width", query_width)
    head_features: int = query_width // heads
    checks.divides("a head's width", head_features, "the keys' width", key_shape[1])
    checks.divides("kv_heads", key_shape[1] // head_features, "heads", heads)
    return head_features
