"""Checks the options and the inputs of `Attention`, and converts them to one standard form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import as_array, upcast
from jaxnn._core.types import Array, ArrayLike, Inputs, ParamDict, Shape
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.layer import require_layer
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._rotary import check_rotary
from jaxnn.layers._sequences import Lengths, split_lengths


class AttentionInputs(NamedTuple):
    """The checked inputs of one attention call.

    Attributes:
        query: Shape `(batch, queries, features)`, with zeros in any padding.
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
    mask = _check_mask_or_bias("mask", x.get("mask"), scores_shape)
    bias = _check_mask_or_bias("bias", x.get("bias"), scores_shape)
    distance_bias = x.get("distance_bias")
    if distance_bias is not None:
        distance_bias = upcast(as_array("distance_bias", distance_bias))
        max_distance = distance_bias.shape[-1] // 2
        checks.shape("the distance_bias", distance_bias.shape, (batch, heads, 2 * max_distance + 1))
    return AttentionInputs(
        query, query_lengths, memory, memory_lengths, is_cross, mask, bias, distance_bias
    )


def _check_mask_or_bias(name: str, value: ArrayLike | None, scores_shape: Shape) -> Array | None:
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
            f"keys) = {scores_shape}. Three axes are read as (batch, queries, keys)."
        )
    return upcast(array) if name == "bias" else array


def check_attention_fields(layer: Any) -> None:
    """Checks the fields of a new `Attention`, and stores them as plain Python values.

    `layer` is untyped because its fields are not yet validated, and may hold anything.
    """
    optional_sizes = "kv_heads", "head_features", "memory_features", "window", "max_length"
    given_sizes = [name for name in optional_sizes if getattr(layer, name) is not None]
    check_integer_fields(layer, "features", "heads", *given_sizes)
    if layer.head_features is None:
        checks.divides(
            "heads", layer.heads, "features", layer.features, hint="Or set head_features=."
        )
    checks.divides("kv_heads", layer.kv_heads or 1, "heads", layer.heads)
    set_fields(
        layer,
        scale=None if layer.scale is None else checks.number("scale", layer.scale, "finite"),
        causal=checks.flag("causal", layer.causal),
        rotary=check_rotary(layer.rotary, layer._head_width),
        dropout=checks.number("dropout", layer.dropout, "at least 0 and below 1"),
        use_bias=checks.flag("use_bias", layer.use_bias),
        weight_init=initializers.check_weight_init(layer.weight_init),
    )
    if layer.qk_norm_eps is not None:
        eps = checks.number("qk_norm_eps", layer.qk_norm_eps, "finite and at least 0")
        set_fields(layer, qk_norm_eps=eps)
    if layer.output_bias is not None:
        set_fields(layer, output_bias=checks.flag("output_bias", layer.output_bias))
    if layer.key_bias is not None:
        set_fields(layer, key_bias=checks.flag("key_bias", layer.key_bias))
    if layer.qk_norm is not None:
        require_layer("qk_norm", layer.qk_norm)
        if layer.qk_norm_eps is not None:
            raise ValueError("give either qk_norm or qk_norm_eps, not both.")


def infer_sizes(params: ParamDict, heads: int) -> dict[str, Any]:
    """Returns the size arguments of the `Attention` layer that `params` fit."""
    features, query_width = np.shape(params["query"]["weight"])
    memory_features, key_width = np.shape(params["key"]["weight"])
    checks.divides("heads", checks.integer("heads", heads), "the queries' width", query_width)
    checks.divides("a head's width", query_width // heads, "the keys' width", key_width)
    return {
        "features": features,
        "heads": heads,
        "kv_heads": key_width * heads // query_width,
        "head_features": query_width // heads,
        "memory_features": memory_features,
    }
