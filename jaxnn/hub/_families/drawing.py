"""Initializers that several families share."""

import jax

from jaxnn._core.types import Array, Shape
from jaxnn.hub._family import Config, Initializer


def padded_table(deviation: float, pad_id: int | None) -> Initializer:
    """PyTorch's embeddings start with zeros in the row of the padding."""

    def draw(key: Array, shape: Shape) -> Array:
        table = deviation * jax.random.normal(key, shape)
        return table if pad_id is None else table.at[pad_id].set(0)

    return draw


def words(config: Config, path: str) -> Initializer | None:
    if path not in ("embed/weight", "embed/words/weight"):
        return None
    return padded_table(config["initializer_range"], config.get("pad_token_id"))
