"""Reads the settings for rotary position embeddings (RoPE) and sliding windows from a config.

transformers keeps the RoPE settings under `rope_parameters`. Older configs have `rope_scaling` and
`rope_theta` instead. RoPE scaling lowers some frequencies, so that a model can take longer texts
than it was trained on.
"""

import math

import numpy as np

from jaxnn.hub.family import Config


def _get_rope_settings(config: Config) -> Config:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _get_training_length(config: Config, rope: Config) -> int:
    """Returns the context length that the model was trained with, before any RoPE scaling."""
    key = "original_max_position_embeddings"
    return config.get(key) or rope.get(key) or config["max_position_embeddings"]


def compute_frequencies(config: Config, head_dim: int) -> tuple[float | tuple[float, ...], float]:
    """Returns the `rotary=` argument of `jaxnn.Attention`, and a factor for the attention scores.

    Without RoPE scaling, `rotary` is the base `rope_theta`. With scaling, it is a frequency for
    each of the `head_dim // 2` pairs of features.
    """
    rope = _get_rope_settings(config)
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"the config has rope_type={rope_type!r}, which jaxnn does not support.")
    # Nested settings, with one dict per layer type, need `get_config_for_layer_type` first.
    is_nested = any(isinstance(value, dict) for value in rope.values())
    if rope.get("partial_rotary_factor", 1) != 1 or is_nested:
        raise ValueError(f"the config has rope_parameters={rope!r}, which jaxnn does not support.")
    if rope_type == "default":
        return theta, 1.0

    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    training_length = _get_training_length(config, rope)
    factor = rope.get("factor") or config["max_position_embeddings"] / training_length
    score_factor = 1.0
    # Each frequency `f` becomes `w * f + (1 - w) * f / factor`, where `w` is `unscaled_weight`.
    if rope_type == "linear":
        unscaled_weight = np.zeros_like(frequencies)
    elif rope_type == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        rotations = training_length * frequencies / (2 * math.pi)
        unscaled_weight = ((rotations - low) / (high - low)).clip(0, 1)
    else:
        unscaled_weight = _compute_yarn_weights(rope, theta, head_dim, training_length)
        # The factor applies to both the queries and the keys, so the scores get its square.
        score_factor = _compute_yarn_attention_factor(rope, factor) ** 2
    scaled = frequencies * (unscaled_weight + (1 - unscaled_weight) / factor)
    return tuple(scaled.tolist()), score_factor


def get_max_length(config: Config) -> int:
    """Returns the maximum text length, which RoPE scaling may raise above the config's number."""
    rope, max_positions = _get_rope_settings(config), config["max_position_embeddings"]
    if (rope.get("rope_type") or rope.get("type")) not in ("yarn", "linear"):
        return int(max_positions)
    return max(max_positions, int(_get_training_length(config, rope) * (rope.get("factor") or 1)))


def get_config_for_layer_type(
    config: Config, layer_type: str, theta: float, scaling: Config | None
) -> Config:
    """Returns the config with only the RoPE settings that apply to one type of block.

    Args:
        config: A config whose `rope_parameters` may have separate settings for each layer type.
        layer_type: `"full_attention"` or `"sliding_attention"`.
        theta: The base for this layer type in an older config without `rope_parameters`.
        scaling: The `rope_scaling` for this layer type in such an older config.
    """
    settings = (config.get("rope_parameters") or {}).get(layer_type) or {}
    return {
        **config,
        "rope_scaling": None,
        "rope_parameters": {"rope_theta": theta, **settings, **(scaling or {})},
    }


def uses_sliding_window(config: Config, block_index: int, *, default: bool) -> bool:
    """Returns whether a block has a sliding window, or `default` if the config does not say."""
    layer_types = config.get("layer_types")
    if not layer_types:
        return default
    supported = ("full_attention", "sliding_attention")
    if len(layer_types) <= block_index or layer_types[block_index] not in supported:
        raise ValueError(
            f"the config has layer_types={layer_types!r:.80}, which jaxnn does not support."
        )
    return bool(layer_types[block_index] == "sliding_attention")


def _compute_yarn_weights(
    rope: Config, theta: float, head_dim: int, training_length: int
) -> np.ndarray:
    """Computes the weight of each unscaled frequency in YaRN (Peng et al., 2023).

    Feature pairs that rotate more than `beta_fast` times within the training length get the weight
    1, and pairs that rotate fewer than `beta_slow` times get 0. A linear ramp lies between them.
    """
    rotations = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    # The indices of the feature pairs at which the ramp starts and ends.
    start, end = (
        head_dim / 2 * np.log(training_length / (2 * math.pi * rotations)) / math.log(theta)
    )
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, head_dim - 1)
    ramp_width = (end - start) or 0.001  # Avoids a division by zero.
    return 1 - ((np.arange(head_dim // 2) - start) / ramp_width).clip(0, 1)


def _compute_yarn_attention_factor(rope: Config, factor: float) -> float:
    """Computes the number by which YaRN multiplies both the queries and the keys."""

    def get_magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return get_magnitude(rope["mscale"]) / get_magnitude(rope["mscale_all_dim"])
    return get_magnitude(1)
