"""Limits on what a checkpoint may ask for, far above any published model's."""

import re

from jaxnn.hub._family import Config

MOST_HEADER_BYTES = 2**24  # Of one safetensors file.
MOST_FILE_BYTES = 2**27  # Of a small file, such as the tokenizer's.
MOST_CONFIG_BYTES = 2**24
MOST_LABELS = 2**20
# For the keys that a pattern matches, the largest value. The first match counts.
_SIZES = {
    r"(num|n|encoder|decoder)_(hidden_|decoder_)?layers?|depths?": 2**10,
    r"num_(local_)?experts(_per_tok)?": 2**13,
    r".*heads?": 2**12,
    r"head_dim|d_kv|relative_attention_(num_buckets|max_distance)": 2**14,
    r"num_labels|num_classes": MOST_LABELS,
    r"vocab_size|max_\w+_(positions|embeddings)|n_positions": 2**27,
    r"hidden_sizes?|n_embd|d_model|dim|embedding_size|num_mel_bins": 2**17,
    r"(moe_)?intermediate_size|hidden_dim|n_inner|d_ff|\w+_ffn_dim|(image|patch)_size": 2**21,
}
_MAY_BE_ZERO = "num_classes", "num_labels", "num_experts", "num_local_experts"


def check_sizes(config: Config, keys: Config) -> None:
    """`keys` are those that the family knows. Another may only look like a size."""
    for key in {*keys, "num_labels", "num_classes", "head_dim", "num_key_value_heads"} & set(
        config
    ):
        most = next((most for form, most in _SIZES.items() if re.fullmatch(form, key)), None)
        least, value = int(key not in _MAY_BE_ZERO), config[key]
        for size in value if isinstance(value, list) else [value]:
            if most and size is not None and not (type(size) is int and least <= size <= most):
                raise ValueError(
                    f"its config has {key}={size!r}, but that must be a whole number from {least} "
                    f"to the limit of {most:,}."
                )


def check_against(config: Config, tensors: int, largest_axis: int) -> None:
    """Before a model is built: each block and expert has a tensor, and each class an output."""
    for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_local_experts"):
        if isinstance(count := config.get(key), int) and count > tensors:
            raise ValueError(f"its config has {key}={count}, but it has only {tensors} tensors.")
    for key in ("num_labels", "num_classes"):
        if (count := config.get(key) or 0) > max(1000, largest_axis):
            raise ValueError(f"its config has {key}={count}, but no tensor has so many outputs.")
