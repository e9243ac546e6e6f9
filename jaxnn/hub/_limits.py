"""Size limits that keep a damaged or hostile checkpoint from exhausting memory or time.

Each limit is far above what any published model needs.
"""

import re

from jaxnn.hub.family import Config

MAX_HEADER_BYTES = 2**24  # For the header of one safetensors file.
MAX_CONFIG_BYTES = 2**24  # For a file whose name ends in config.json.
MAX_FILE_BYTES = 2**27  # For any other file except the weights, such as tokenizer.json.
MAX_LABELS = 2**20
# Maps a pattern of config keys to their maximum value. The first matching pattern applies.
_MAX_SIZES = {
    r"(num|n|encoder|decoder)_(hidden_|decoder_)?layers?|depths?": 2**10,
    r"num_(local_)?experts(_per_tok)?": 2**13,
    r".*heads?": 2**12,
    r"head_dim|d_kv|relative_attention_(num_buckets|max_distance)": 2**14,
    r"num_labels|num_classes": MAX_LABELS,
    r"vocab_size|max_\w+_(positions|embeddings)|n_positions": 2**27,
    r"hidden_sizes?|n_embd|d_model|dim|embedding_size|num_mel_bins": 2**17,
    r"(moe_)?intermediate_size|hidden_dim|n_inner|d_ff|\w+_ffn_dim|(image|patch)_size": 2**21,
}
_ALWAYS_CHECKED_KEYS = "num_labels", "num_classes", "head_dim", "num_key_value_heads"
_KEYS_THAT_MAY_BE_ZERO = "num_classes", "num_labels", "num_experts", "num_local_experts"


def _get_max_size(key: str) -> int | None:
    """Returns the maximum value of a config key, or None if the key is not a size."""
    return next((size for pattern, size in _MAX_SIZES.items() if re.fullmatch(pattern, key)), None)


def check_sizes(config: Config, defaults: Config) -> None:
    """Raises if a size in the config is not an integer within its limits.

    `defaults` is the architecture's default config. Only its keys and `_ALWAYS_CHECKED_KEYS` are
    checked, because an unknown key might match a pattern without being a size.
    """
    for key in {*defaults, *_ALWAYS_CHECKED_KEYS} & set(config):
        if (max_size := _get_max_size(key)) is None:
            continue
        min_size, value = 0 if key in _KEYS_THAT_MAY_BE_ZERO else 1, config[key]
        for size in value if isinstance(value, list) else [value]:
            if size is not None and not (type(size) is int and min_size <= size <= max_size):
                raise ValueError(
                    f"the config has {key}={size!r}, but that must be an integer from {min_size} "
                    f"to the limit of {max_size:,}."
                )


def check_sizes_against_tensors(config: Config, num_tensors: int, largest_axis: int) -> None:
    """Raises if the config describes a larger model than the checkpoint's tensors could hold.

    Each block and each expert needs a tensor. The number of classes, if above 1000, may not exceed
    `largest_axis`, the longest axis of any tensor. This check runs before the model is built.
    """
    for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_local_experts"):
        count = config.get(key)
        if isinstance(count, int) and count > num_tensors:
            raise ValueError(
                f"the config has {key}={count}, but the checkpoint has only {num_tensors} tensors."
            )
    for key in ("num_labels", "num_classes"):
        count = config.get(key) or 0
        if count > max(1000, largest_axis):
            raise ValueError(f"the config has {key}={count}, but no tensor has that many outputs.")
