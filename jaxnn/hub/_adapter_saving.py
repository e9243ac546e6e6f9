"""`hub.save_adapter`, which writes a model's LoRA layers as an adapter in PEFT's format.

An adapter holds a low-rank update for some dense layers. It may also hold entire modules that were
trained in full (PEFT's `modules_to_save`). A `TensorMapping` links a model array, or one
transformer block's slice of a stacked array, to the names of its PyTorch module and tensor.
"""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict

import numpy as np

from jaxnn._core import paths
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import FilePath, Json, NumpyOrJaxArray
from jaxnn._files import disk
from jaxnn._model.structure import frozen_leaves
from jaxnn.hub import _config, _peft
from jaxnn.hub._adapter_base import check_base_is_unchanged
from jaxnn.hub._checkpoint import SHARD_INDEX_FILE, WEIGHTS_FILE
from jaxnn.hub._model_check import check_model_and_get_config
from jaxnn.hub._peft import LoraUpdate
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._tensor_mapping import TensorMapping, get_prefix_for_saving
from jaxnn.hub._writing import convert_to_tensors, to_json_bytes, write_tensors
from jaxnn.layers._edits import LoRA
from jaxnn.parts._selection import select_layers

# PEFT's `task_type` for each of jaxnn's heads, the tasks that a model's last layers can be for.
_TASK_TYPES = {
    "next_token": "CAUSAL_LM",
    "classes": "SEQ_CLS",
    "token_classes": "TOKEN_CLS",
    "answers": "QUESTION_ANS",
    "features": "FEATURE_EXTRACTION",
    "embedding": "FEATURE_EXTRACTION",
}
_CLASSIFIER_MODULES = "classifier", "score", "qa_outputs"


def save_adapter(folder: FilePath, pretrained: Pretrained) -> None:
    """Writes a model's LoRA layers as an adapter that PEFT and `hub.load_adapter` can open.

    PEFT is Hugging Face's library for fine-tuning. An adapter holds only what was trained, and the
    name of the base model. Layers that are trained in full, and a new classifier, are written as
    PEFT's `modules_to_save`. If writing fails, the folder stays as it was.

    Args:
        folder: The destination, which is created if necessary.
        pretrained: A `hub.Pretrained` whose model and params come from `parts.add_lora` or
            `hub.load_adapter`.

    Raises:
        ValueError: A frozen param differs from the checkpoint that the model was loaded from, so
            the adapter would not work on that base model. Also if the folder holds a full model.

    >>> import dataclasses, os
    >>> from jaxnn import hub, parts
    >>> base = hub.load("distilbert/distilgpt2")  # doctest: +SKIP
    >>> model, params = parts.add_lora(
    ...     base.model, base.params, "*/query", key=jax.random.key(0), rank=4
    ... )  # doctest: +SKIP
    >>> tuned = dataclasses.replace(base, model=model, params=params)  # doctest: +SKIP
    >>> hub.save_adapter("adapter", tuned)  # doctest: +SKIP
    >>> sorted(os.listdir("adapter"))  # doctest: +SKIP
    ['adapter_config.json', 'adapter_model.safetensors']
    """
    origin = pretrained._origin  # Describes the checkpoint that the model came from.
    # An adapter has no config, so it runs on the base model without the overrides of `hub.load`.
    base_config = pretrained.config | origin.overridden_config
    check_model_and_get_config(dataclasses.replace(pretrained, config=base_config))
    if any(os.path.exists(os.path.join(folder, name)) for name in (WEIGHTS_FILE, SHARD_INDEX_FILE)):
        raise ValueError(
            f"{os.fspath(folder)} holds a full model, to which other libraries would then add the "
            "adapter. Give the adapter a folder of its own."
        )
    prefix = get_prefix_for_saving(origin.family, origin.head)
    mappings = _peft.map_adapter_tensors(pretrained, prefix, use_module_names=True)
    updates = _get_updates_by_module(pretrained, mappings)
    if not updates:
        raise ValueError("the model has no LoRA. Use parts.add_lora, or hub.save.")
    task_config = _get_task_config(pretrained, mappings, set(updates))
    saved_in_full = _select_modules_to_save(
        pretrained, mappings, set(updates), include_classifier=task_config["task_type"] is not None
    )
    check_base_is_unchanged(pretrained, {mapping.array_id for mapping in saved_in_full})

    tensors = convert_to_tensors(saved_in_full, pretrained._variables)
    # Inference servers ignore PEFT's per-module ranks and scales, so write one rank and one scale.
    # Smaller ranks are padded with zeros, and differences in scale are multiplied into `lora_B`.
    rank = max(update.rank for update in updates.values())
    scale = next(iter(updates.values())).scale
    for module, update in updates.items():
        padding = (0, rank - update.rank), (0, 0)
        rescaled_b = update.b * np.float32(update.scale / scale)
        tensors[f"{module}.lora_A.weight"] = np.pad(update.a.T, padding)
        tensors[f"{module}.lora_B.weight"] = np.pad(rescaled_b, padding).T
    config = task_config | {
        "peft_type": "LORA",
        "base_model_name_or_path": origin.source_name,
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": max(
            nested.layer.dropout for nested in select_layers(pretrained.model, LoRA)
        ),
        "target_modules": [module.removeprefix(_peft.NAME_PREFIX) for module in updates],
        "modules_to_save": sorted(set(map(_get_module_to_save, saved_in_full))) or None,
        # True if the base checkpoint stores its weights as `(in, out)`, as GPT-2 does.
        "fan_in_fan_out": any(m.module in updates and m.axes == (0, 1) for m in mappings),
    }
    with disk.atomic_write_folder(folder) as staging_folder:
        (staging_folder / _peft.CONFIG_FILE).write_bytes(to_json_bytes(config))
        write_tensors(staging_folder / _peft.WEIGHTS_FILE, tensors)


def _is_in_classifier(mapping: TensorMapping) -> bool:
    return mapping.module.removeprefix(_peft.NAME_PREFIX).split(".")[0] in _CLASSIFIER_MODULES


def _get_module_to_save(mapping: TensorMapping) -> str:
    """Returns the array's entry in `modules_to_save`. A classifier's submodules share one entry."""
    name = mapping.module.removeprefix(_peft.NAME_PREFIX)
    return name.split(".")[0] if _is_in_classifier(mapping) else name


def _get_task_config(
    pretrained: Pretrained, mappings: list[TensorMapping], lora_modules: set[str]
) -> dict[str, Json]:
    """Returns the config keys that tell PEFT's `AutoPeftModel` which model class to load."""
    origin, config = pretrained._origin, pretrained._full_config
    task_type = _TASK_TYPES.get(origin.head)
    if config.get("is_encoder_decoder") and origin.head == "next_token":
        task_type = "SEQ_2_SEQ_LM"
    takes_images = origin.family.image_processor or _config.is_timm(config)
    takes_audio = "num_mel_bins" in config
    classifier_has_lora = any(m.module in lora_modules and _is_in_classifier(m) for m in mappings)
    # PEFT's task types are for text models, and they expect a classifier to be saved in full.
    if task_type and not (takes_images or takes_audio or classifier_has_lora):
        return {"task_type": task_type}
    auto_mapping = None
    if class_names := config.get("architectures"):
        auto_mapping = {"base_model_class": class_names[0], "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": auto_mapping}


def _get_updates_by_module(
    pretrained: Pretrained, mappings: list[TensorMapping]
) -> dict[str, LoraUpdate]:
    """Returns the low-rank update of each PyTorch module that has one."""
    arrays = leaves_by_path({"params": pretrained.params})
    layer_updates: dict[str, list[LoraUpdate]] = defaultdict(list)
    # `share` is a layer's position among the layers that one module fuses.
    for mapping in sorted(filter(_peft.is_dense_weight, mappings), key=lambda m: m.stored.share):
        layer_updates[mapping.module].append(_get_layer_update(mapping, arrays))
    module_updates = {module: _fuse_updates(updates) for module, updates in layer_updates.items()}
    return {module: update for module, update in module_updates.items() if update is not None}


def _get_layer_update(mapping: TensorMapping, arrays: dict[str, NumpyOrJaxArray]) -> LoraUpdate:
    """Returns the update of one block's dense layer, which has rank 0 if the layer has no LoRA."""
    layer = mapping.layer
    if not isinstance(layer, LoRA):
        in_features, out_features = mapping.shape
        return LoraUpdate(np.zeros((in_features, 0)), np.zeros((0, out_features)), 0)
    # `read` is set if the checkpoint stores the tensor in a custom layout.
    if mapping.stored.read or {"experts", "router"} & set(mapping.path.split("/")):
        raise ValueError(
            f"PEFT has a different layout for {mapping.path}, so an adapter cannot hold its LoRA. "
            "Use hub.save, which merges the LoRA into the weights."
        )
    layer_prefix = mapping.path.removesuffix("weight")
    a = np.asarray(arrays[f"{layer_prefix}lora_a"])[mapping.block]
    b = np.asarray(arrays[f"{layer_prefix}lora_b"])[mapping.block]
    is_used = a.any(axis=0)  # Drop the zeros with which `load_adapter` pads a smaller rank.
    return LoraUpdate(a[:, is_used], b[is_used], layer.alpha / layer.rank)


def _fuse_updates(updates: list[LoraUpdate]) -> LoraUpdate | None:
    """Combines the updates of the layers in one module, or returns None if all are empty.

    A module has several layers if it fuses them, as GPT-2 does with its query, key and value. The
    ranks then add up, and `b` is block diagonal so that each update reaches only its own outputs.
    """
    scale = next((update.scale for update in updates if update.rank), 0)
    if not scale:
        return None
    a = np.concatenate([np.float32(update.a) for update in updates], axis=1)
    b_rows = []
    for one_hot, update in zip(np.eye(len(updates), dtype=np.float32), updates, strict=True):
        b_rows.append(np.kron(one_hot, np.float32(update.b) * (update.scale / scale)))
    return LoraUpdate(a, np.vstack(b_rows), scale)


def _select_modules_to_save(
    pretrained: Pretrained,
    mappings: list[TensorMapping],
    lora_modules: set[str],
    *,
    include_classifier: bool,
) -> list[TensorMapping]:
    """Returns the mappings of the arrays that the adapter must store in full.

    These belong to the modules with a trainable or newly initialized param. `include_classifier`
    adds the classifier even if it is frozen, since PEFT expects one in an adapter with a task type.
    """
    param_paths = paths.leaf_paths({"params": pretrained.params})
    frozen_paths = {param_paths[i] for i in frozen_leaves(pretrained.model, pretrained.params)}
    changed_paths = (set(param_paths) - frozen_paths) | pretrained._origin.new_param_paths
    module_names = {
        _get_module_to_save(mapping)
        for mapping in mappings
        if mapping.path in changed_paths or (include_classifier and _is_in_classifier(mapping))
    }
    # PEFT matches these names as suffixes, so "classifier" also selects "pre_classifier".
    selected = [m for m in mappings if _get_module_to_save(m).endswith(tuple(module_names))]
    _peft.check_tied_embedding_is_frozen(pretrained, selected)
    for mapping in selected:
        is_bare_tensor = mapping.module == mapping.tensor  # Such as a ViT's class token.
        is_in_subfolder = "/" in mapping.module  # Such as a dense layer of sentence-transformers.
        if mapping.module in lora_modules or is_bare_tensor or is_in_subfolder:
            raise ValueError(
                f"{mapping.path} is trained or newly initialized, but an adapter can store "
                "such arrays only as entire modules that have no LoRA. Use hub.save."
            )
    return selected
