"""The file names and module names of a LoRA adapter in the format of Hugging Face's PEFT library.

An adapter holds a low-rank update for some dense layers of a base model. It may also hold entire
modules that were trained in full, such as a classifier. PEFT calls those `modules_to_save`.
"""

from typing import NamedTuple

import numpy as np

from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._tensor_mapping import TensorMapping, map_tensors
from jaxnn.layers._dense import Dense

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
NAME_PREFIX = "base_model.model."  # Every tensor name in an adapter starts with this.


class LoraUpdate(NamedTuple):
    """A low-rank update, which adds `scale * x @ a @ b` to the outputs of a dense layer."""

    a: np.ndarray  # Shape `(in, rank)`.
    b: np.ndarray  # Shape `(rank, out)`.
    scale: float

    @property
    def rank(self) -> int:
        return len(self.b)


def map_adapter_tensors(
    pretrained: Pretrained, prefix: str, *, use_module_names: bool
) -> list[TensorMapping]:
    """Links each array of the model to the name that it would have in an adapter.

    Args:
        pretrained: The model.
        prefix: The prefix of the tensors outside the head (the last, task-specific layers), such
            as `"bert."`.
        use_module_names: Whether to use the names of the PyTorch modules, for the layers that
            transformers renames as it loads them. Otherwise the base checkpoint's names are used.
    """
    # `origin` describes the base checkpoint: its architecture (`family`) and its task (`head`).
    origin = pretrained._origin
    names = dict(origin.get_checkpoint_names(pretrained.config))
    if use_module_names and origin.family.module_names:
        names |= origin.family.module_names(pretrained._full_config, origin.head)
    mappings = map_tensors(pretrained.model, names, NAME_PREFIX + prefix)
    # `map_tensors` adds no prefix to the head's names, so make every name start with `NAME_PREFIX`.
    return [
        mapping._replace(
            module=NAME_PREFIX + mapping.module.removeprefix(NAME_PREFIX),
            tensor=NAME_PREFIX + mapping.tensor.removeprefix(NAME_PREFIX),
        )
        for mapping in mappings
    ]


def is_dense_weight(mapping: TensorMapping) -> bool:
    return isinstance(mapping.layer, Dense) and mapping.path.endswith("/weight")


def check_tied_embedding_is_frozen(
    pretrained: Pretrained, fully_trained: list[TensorMapping]
) -> None:
    """Raises if `fully_trained` includes an embedding table that the output layer is tied to."""
    origin = pretrained._origin
    is_language_model = origin.head.endswith("_token")  # "next_token" or "masked_token".
    if not (pretrained._full_config.get("tie_word_embeddings") and is_language_model):
        return
    # The values of `ties` name the embedding tensors, with `{base}` in place of the prefix.
    for name_pattern in (origin.family.ties or {}).values():
        name = name_pattern.format(base="")
        if any(mapping.tensor.endswith(name) for mapping in fully_trained):
            raise ValueError(f"{name} is trained, and PEFT would untie it from the output layer.")
