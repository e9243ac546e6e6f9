"""What a config says of positions: rotary frequencies, the longest text, and windows."""

import math

import numpy as np

from jaxnn.hub._family import Config


def frequencies(config: Config, features: int) -> tuple[float | tuple[float, ...], float]:
    """`Attention`'s `rotary` for heads of so many features, and a factor for the scores."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta") or config.get("rope_theta") or 10_000
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"its config has rope_type={kind!r}, which jaxnn does not build.")
    if rope.get("partial_rotary_factor", 1) != 1 or any(isinstance(v, dict) for v in rope.values()):
        raise ValueError(f"its config has rope_parameters={rope!r}, which jaxnn does not build.")
    if kind == "default":
        return base, 1.0
    speeds = base ** -(np.arange(0, features, 2) / features)
    longest = config["max_position_embeddings"]
    key = "original_max_position_embeddings"
    trained = config.get(key) or rope.get(key) or longest
    factor, score_factor = rope.get("factor") or longest / trained, 1.0
    # Each frequency is a mix of itself, by the share `kept`, and of itself slowed by `factor`.
    if kind == "linear":
        kept = np.zeros_like(speeds)
    elif kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((trained * speeds / (2 * math.pi) - low) / (high - low)).clip(0, 1)
    else:
        kept = _yarn_shares(rope, base, features, trained)
        score_factor = _yarn_gain(rope, factor) ** 2
    return tuple((speeds * (kept + (1 - kept) / factor)).tolist()), score_factor


def max_length(config: Config) -> int:
    """Stretched frequencies serve longer texts than the config's own number may say."""
    rope, longest = (
        config.get("rope_scaling") or config.get("rope_parameters") or {},
        config["max_position_embeddings"],
    )
    if (rope.get("rope_type") or rope.get("type")) not in ("yarn", "linear"):
        return int(longest)
    key = "original_max_position_embeddings"
    return max(
        longest, int((config.get(key) or rope.get(key) or longest) * (rope.get("factor") or 1))
    )


def of_layer_type(config: Config, kind: str, base: float, scaling: Config | None) -> Config:
    """The config as one kind of block reads it. Older configs have only `base` and `scaling`."""
    own = (config.get("rope_parameters") or {}).get(kind) or {}
    return {
        **config,
        "rope_scaling": None,
        "rope_parameters": {"rope_theta": base, **own, **(scaling or {})},
    }


def is_sliding(config: Config, block: int, usual: bool) -> bool:
    """Whether a block has a window. `usual` counts if the config has no `layer_types`."""
    if not (kinds := config.get("layer_types")):
        return usual
    if len(kinds) <= block or kinds[block] not in ("full_attention", "sliding_attention"):
        raise ValueError(f"its config has layer_types={kinds!r:.80}, which jaxnn does not build.")
    return bool(kinds[block] == "sliding_attention")


def _yarn_shares(rope: Config, base: float, features: int, trained: int) -> np.ndarray:
    """Peng et al. (2023): pairs that turned often in training are kept, and slow ones stretched."""
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    fast, slow = features / 2 * np.log(trained / (2 * math.pi * turns)) / math.log(base)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, features - 1)
    return 1 - ((np.arange(features // 2) - fast) / (slow - fast or 0.001)).clip(0, 1)


def _yarn_gain(rope: Config, factor: float) -> float:
    """What multiplies the queries, and the keys too."""

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)
