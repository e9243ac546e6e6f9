"""Checks that a model's frozen params still equal those of the checkpoint it was loaded from.

A LoRA adapter stores only the name of its base model, and not the base model's weights. If those
weights have changed since loading, the saved adapter would silently give different outputs.
"""

from collections.abc import Collection

import numpy as np

from jaxnn._core.paths import leaves_by_path
from jaxnn.hub import _sentence_transformers
from jaxnn.hub._checkpoint import CheckpointTensors, resolve_tied_tensors
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._tensor_mapping import ArrayId, TensorMapping, detect_prefix, map_tensors

_ADVICE = "Save the full model with hub.save. Further adapters can use it as their base."


def check_base_is_unchanged(pretrained: Pretrained, stored_in_adapter: Collection[ArrayId]) -> None:
    """Reopens the base checkpoint, and raises if an array of the model differs from its tensor.

    Args:
        pretrained: The model with its LoRA layers.
        stored_in_adapter: The arrays that the adapter stores in full, which may differ from the
            checkpoint. Each is a path and, if it stacks repeated blocks, the index of one block.
    """
    origin = pretrained._origin  # Where the model was loaded from, and its architecture.
    if origin.weights_source is None:
        raise ValueError(
            f"the model comes from hub.init, so an adapter has no base checkpoint. {_ADVICE}"
        )
    arrays = leaves_by_path(pretrained._variables)
    with CheckpointTensors(origin.weights_source) as tensors:
        for folder in ["", *_sentence_transformers.get_weight_folders(origin.files)]:
            tensors.open_weights(folder)
        prefix = detect_prefix(origin.family, list(tensors.unused))
        resolve_tied_tensors(tensors, pretrained._full_config, origin.family, prefix)
        for mapping in map_tensors(
            pretrained.model, origin.get_checkpoint_names(pretrained.config), prefix
        ):
            if mapping.array_id in stored_in_adapter:
                continue
            array = np.asarray(arrays[mapping.path][mapping.block])
            if not _equals_stored_tensor(array, tensors, mapping):
                raise ValueError(
                    f"{mapping.path} differs from its value in {origin.source_name}, so the "
                    "adapter would give different outputs on that base model. The cause may be an "
                    "earlier adapter that was merged, or weight decay that was not masked with "
                    f"jaxnn.parts.trainable. {_ADVICE}"
                )


def _equals_stored_tensor(
    array: np.ndarray, tensors: CheckpointTensors, mapping: TensorMapping
) -> bool:
    """Returns whether one block's array equals the tensor that `mapping` links it to."""
    if mapping.tensor not in tensors:
        return False
    # A custom `read` function may change the shape.
    if not mapping.stored.read and tensors.shape(mapping.tensor) != mapping.tensor_shape:
        return False
    stored_array = np.empty_like(array)
    tensors.read_into(stored_array, mapping._replace(block=()))  # This array has no block axes.
    return np.array_equal(array, stored_array, equal_nan=True)
