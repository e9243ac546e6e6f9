"""`hub.load_adapter`, which adds a LoRA adapter in PEFT's format to a pretrained model.

An adapter holds a low-rank update for some dense layers. It may also hold entire modules that were
trained in full (PEFT's `modules_to_save`).

A `Repeat` layer stacks the arrays of its identical blocks. A `TensorMapping` links one block's
slice of such an array to a tensor in the file, and its `array_id` is `(array's path, block index)`.
"""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict

import jax
import numpy as np

from jaxnn._core import paths
from jaxnn._core.errors import error_prefix
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import FilePath
from jaxnn._model.structure import all_layers
from jaxnn.hub import _peft
from jaxnn.hub._checkpoint import CheckpointTensors
from jaxnn.hub._model_check import check_model_and_get_config
from jaxnn.hub._peft import LoraUpdate
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._source import Source
from jaxnn.hub._tensor_mapping import ArrayId, TensorMapping, detect_prefix
from jaxnn.hub.family import Config
from jaxnn.layers._edits import FrozenArrays, LoRA
from jaxnn.parts._lora import insert_lora
from jaxnn.parts._rebuilding import tree_from_paths

# The config keys that jaxnn implements, or that do not affect a trained adapter's outputs. Any
# other key must be falsy.
_KNOWN_SETTINGS = {
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias",
    "init_lora_weights", "target_modules", "exclude_modules", "modules_to_save", "lora_dropout",
    "layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type", "inference_mode",
    "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "runtime_config",
    "megatron_core", "qalora_group_size", "eva_config",
}  # fmt: skip
_ALLOWED_VALUES: Config = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The other initializations, such as PiSSA, also modify the base model's weights.
    "init_lora_weights": [True, False, "gaussian", "orthogonal", "eva"],
}
_DEFAULT_RANK_AND_ALPHA = 8


def load_adapter(pretrained: Pretrained, source: FilePath) -> Pretrained:
    """Adds a saved LoRA adapter to a pretrained model.

    The adapter may come from `hub.save_adapter`, or from PEFT, Hugging Face's library for
    fine-tuning. It can be trained further, and the base model is frozen, as in `parts.add_lora`.
    The modules that the adapter lists in `modules_to_save` are trainable too.

    Args:
        pretrained: The base model that the adapter was trained on.
        source: A name on the Hugging Face hub, or a local folder.

    Returns:
        A copy of `pretrained` whose model and params include the adapter.

    Raises:
        ValueError: The adapter has an unsupported feature, such as DoRA, or does not fit the model.

    >>> from jaxnn import hub
    >>> folder = "adapter"  # The example of hub.save_adapter writes it.
    >>> base = hub.load("distilbert/distilgpt2")  # doctest: +SKIP
    >>> tuned = hub.load_adapter(base, folder)  # doctest: +SKIP
    >>> query = tuned.params["blocks"]["attention"]["query"]  # doctest: +SKIP
    >>> query["lora_a"].shape  # (blocks, features, rank)  # doctest: +SKIP
    (6, 768, 4)
    """
    check_model_and_get_config(pretrained)  # Raises if the model no longer matches its config.
    if any(isinstance(nested.layer, LoRA) for nested in all_layers(pretrained.model)):
        raise ValueError("the model has an adapter already. Use jaxnn.parts.merge_lora first.")
    location = Source(source)
    with error_prefix(location.name), CheckpointTensors(location) as tensors:
        config = location.read_config(_peft.CONFIG_FILE)
        _check_config(config)
        tensors.open_file(_peft.WEIGHTS_FILE)
        updates, trained, frozen = _match_tensors(pretrained, tensors, config)
        full_arrays = frozen | trained
        tensors.check_and_mark_used(full_arrays.values())
        _peft.check_tied_embedding_is_frozen(pretrained, list(trained.values()))
        unused = sorted(name for name in tensors.unused if not name.endswith("batches_tracked"))
        if unused or not updates:
            raise ValueError(
                f"the model has no layer for {', '.join(unused[:5]) or 'this adapter'}. jaxnn only "
                "supports LoRA on dense layers, and an adapter with a classifier needs "
                "hub.load(..., classes=, key=)."
            )
        # Start from copies of the model's arrays, since the adapter may replace only some blocks.
        arrays = leaves_by_path(pretrained._variables)
        new_arrays = {path: np.array(arrays[path]) for path, _ in full_arrays}
        for mapping in full_arrays.values():
            tensors.read_into(new_arrays[mapping.path], mapping)
    frozen_paths, dropout = {path for path, _ in frozen}, config.get("lora_dropout") or 0.0
    return _add_adapter(pretrained, updates, new_arrays, frozen_paths, dropout)


def _check_config(config: Config) -> None:
    for key, value in config.items():
        has_unsupported_value = key in _ALLOWED_VALUES and value not in _ALLOWED_VALUES[key]
        if has_unsupported_value or (key not in _KNOWN_SETTINGS and value):
            raise ValueError(
                f"the adapter's config has {key}={value!r}, which jaxnn does not support."
            )


def _match_tensors(
    pretrained: Pretrained, tensors: CheckpointTensors, config: Config
) -> tuple[dict[ArrayId, LoraUpdate], dict[ArrayId, TensorMapping], dict[ArrayId, TensorMapping]]:
    """Finds the array of the model that each of the adapter's tensors belongs to.

    Returns:
        The low-rank update of each adapted weight, the arrays that the adapter stores because they
        were trained in full, and the arrays that it stores although they are frozen.
    """
    names = [name.removeprefix(_peft.NAME_PREFIX) for name in tensors.unused]
    prefix = detect_prefix(pretrained._origin.family, names)
    updates, trained, frozen = {}, {}, {}
    # An adapter may name a module as transformers does in memory, or as the checkpoint does.
    for use_module_names in (True, False):
        mappings = _peft.map_adapter_tensors(pretrained, prefix, use_module_names=use_module_names)
        for mapping in mappings:
            if mapping.tensor in tensors:
                trained[mapping.array_id] = mapping
            # If the output layer has LoRA, PEFT also stores that layer's frozen weight.
            base_layer_name = mapping.tensor.replace(mapping.module, f"{mapping.module}.base_layer")
            if base_layer_name in tensors:
                frozen[mapping.array_id] = mapping._replace(tensor=base_layer_name)
            if _peft.is_dense_weight(mapping) and f"{mapping.module}.lora_A.weight" in tensors:
                updates[mapping.array_id] = _read_update(tensors, mapping, config)
    return updates, trained, frozen


def _get_module_setting(config: Config, module: str, key: str, overrides_key: str) -> float:
    """Returns `config[key]`, unless a regex in `config[overrides_key]` matches `module`."""
    module = module.removeprefix(_peft.NAME_PREFIX)
    for pattern, value in (config.get(overrides_key) or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return config.get(key, _DEFAULT_RANK_AND_ALPHA)


def _read_update(tensors: CheckpointTensors, mapping: TensorMapping, config: Config) -> LoraUpdate:
    """Reads the low-rank update of one dense layer, in jaxnn's layout."""
    module = mapping.module
    if mapping.stored.read:
        raise ValueError(
            f"the family reads {module} with a custom read= function, so LoRA for that module "
            "cannot be loaded."
        )
    rank = _get_module_setting(config, module, "r", "rank_pattern")
    alpha = _get_module_setting(config, module, "lora_alpha", "alpha_pattern")
    in_features, out_features = mapping.shape
    shapes = {
        f"{module}.lora_A.weight": (rank, in_features),
        f"{module}.lora_B.weight": (out_features * mapping.num_fused, rank),
    }
    for name, shape in shapes.items():
        if name not in tensors or tensors.shape(name) != shape:
            raise ValueError(f"the model and the config need a tensor {name} of shape {shape}.")
    a, b = (tensors.read(name).astype(np.float32).T for name in shapes)
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    # Fused layers, such as query, key and value, share `a`. Each takes its own columns of `b`.
    return LoraUpdate(a, np.split(b, mapping.num_fused, axis=1)[mapping.fused_index], scale)


def _stack_updates(
    update_by_block: dict[tuple[int, ...], LoraUpdate], weight_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Returns `lora_a`, `lora_b` and the LoRA options for a weight that stacks several blocks.

    All blocks of a `Repeat` must have the same rank and scale. So smaller ranks are padded with
    zeros, which stay zero in training, and differences in scale are multiplied into `lora_b`.
    """
    *stacked_shape, in_features, out_features = weight_shape
    rank = max(update.rank for update in update_by_block.values())
    scale = next(iter(update_by_block.values())).scale
    a = np.zeros((*stacked_shape, in_features, rank), np.float32)
    b = np.zeros((*stacked_shape, rank, out_features), np.float32)
    for block, update in update_by_block.items():
        a[block][:, : update.rank] = update.a
        b[block][: update.rank] = update.b * (update.scale / scale)
    return a, b, {"rank": rank, "alpha": scale * rank}


def _add_adapter(
    pretrained: Pretrained,
    updates: dict[ArrayId, LoraUpdate],
    new_arrays: dict[str, np.ndarray],
    frozen_paths: set[str],
    dropout: float,
) -> Pretrained:
    """Returns the model with LoRA layers for `updates`, and with `new_arrays` in place.

    The new arrays, which are keyed by path, become trainable unless they are in `frozen_paths`.
    """
    updates_by_layer: dict[str, dict[tuple[int, ...], LoraUpdate]] = defaultdict(dict)
    for (weight_path, block), update in updates.items():
        updates_by_layer[weight_path.removesuffix("/weight")][block] = update
    old_arrays = leaves_by_path(pretrained._variables)
    # `insert_lora` takes a layer's path as a tuple, such as `("blocks", "up")`.
    path_tuples = {
        paths.join(["params", *nested.path]): nested.path for nested in all_layers(pretrained.model)
    }
    lora_options = {}
    for path, update_by_block in updates_by_layer.items():
        a, b, options = _stack_updates(update_by_block, old_arrays[f"{path}/weight"].shape)
        new_arrays |= {f"{path}/lora_a": a, f"{path}/lora_b": b}
        lora_options[path_tuples[path]] = options | {"dropout": dropout}

    # The key does not matter, because the adapter's arrays replace the random ones below.
    model, params = insert_lora(
        pretrained.model, pretrained.params, lora_options, jax.random.key(0), keep=()
    )
    assert isinstance(model, FrozenArrays)  # This wrapper lists the frozen params in `arrays`.
    trainable = new_arrays.keys() - frozen_paths
    still_frozen = tuple(path for path in model.arrays if f"params/{path}" not in trainable)
    model = dataclasses.replace(model, arrays=still_frozen)

    device_arrays = {
        path: jax.device_put(array, getattr(old_arrays.get(path), "sharding", None))
        for path, array in new_arrays.items()
    }
    variables = {"params": params, "state": pretrained.state}
    variables = tree_from_paths(variables, leaves_by_path(variables) | device_arrays)
    return dataclasses.replace(pretrained, model=model, **variables)
