"""Initializes token embeddings, and finds their padding token, as transformers does."""

import jax

from jaxnn.hub.family import Config, Initializer


def get_padding_id(config: Config) -> int | None:
    """Returns the token whose embedding is not trained through the inputs, if there is one."""
    pad_id, count = config.get("pad_token_id"), config["vocab_size"]
    # Some configs have -1, which PyTorch counts from the end.
    return pad_id % count if pad_id is not None and -count <= pad_id < count else None


def make_embedding_initializer(stddev: float, pad_id: int | None) -> Initializer:
    """Returns a normal initializer that zeroes the padding token's row, as PyTorch does."""

    def init(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        table = stddev * jax.random.normal(key, shape)
        return table if pad_id is None else table.at[pad_id].set(0)

    return init


def get_embedding_initializer(config: Config, path: str) -> Initializer | None:
    """Returns the initializer if the param at `path` is the token embedding table, or else None."""
    if path not in ("embed/weight", "embed/words/weight"):
        return None
    return make_embedding_initializer(config["initializer_range"], config.get("pad_token_id"))
