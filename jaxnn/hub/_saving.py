"""`hub.save`, which writes a checkpoint for transformers, sentence-transformers or timm.

`pretrained._origin` records the architecture and the checkpoint's auxiliary files, such as the
tokenizer's. Saving copies those files, and rewrites only the ones that the user's changes affect.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pathlib
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxnn import parts
from jaxnn._core.arrays import common_float_dtype
from jaxnn._core.types import FilePath, Json
from jaxnn._files import disk
from jaxnn._model.structure import all_layers
from jaxnn.hub import (
    _chat,
    _config,
    _generation_config,
    _peft,
    _sentence_transformers,
    _source,
    _tokenizer,
)
from jaxnn.hub._checkpoint import SHARD_INDEX_FILE, WEIGHTS_FILE
from jaxnn.hub._model_check import check_model_and_get_config
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._source import UnsupportedSettingError, parse_json, parse_settings
from jaxnn.hub._tensor_mapping import get_prefix_for_saving, map_tensors
from jaxnn.hub._writing import convert_to_tensors, to_json_bytes, write_tensors
from jaxnn.layers._edits import LoRA

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# If another model has left one of these files in the folder, it would be loaded with the new model.
_FILES_LOADED_WITH_A_MODEL = (
    _tokenizer.TOKENIZER_FILE,
    _tokenizer.SETTINGS_FILE,
    _tokenizer.SPECIAL_TOKENS_FILE,
    _tokenizer.ADDED_TOKENS_FILE,
    _peft.CONFIG_FILE,
    _chat.TEMPLATE_FILE,
    _generation_config.FILE,
    _source.PREPROCESSOR_FILE,
    _source.PROCESSOR_FILE,
    _sentence_transformers.MODULES_FILE,
)


def save(folder: FilePath, pretrained: Pretrained) -> None:
    """Writes a checkpoint that both `hub.load` and the model's original library can open.

    The original library is transformers, sentence-transformers or timm. Any LoRA layers are merged
    into the weights that are written. If writing fails, the folder stays as it was.

    Args:
        folder: The destination, which is created if necessary. The only files in it that are
            deleted are those that the new files replace.
        pretrained: The result of `hub.load` or `hub.init`. Its params, state, model, labels, stop
            token ids or tokenizer may have been changed with `dataclasses.replace`.

    Raises:
        ValueError: The model was edited in a way that its config cannot describe, or the folder
            has a file of another model that would be loaded with this one.

    >>> import os, tempfile
    >>> from jaxnn import hub
    >>> config = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 10}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     hub.save(folder, hub.init(config, key=jax.random.key(0)))
    ...     sorted(os.listdir(folder))
    ['config.json', 'model.safetensors']
    """
    config, origin = check_model_and_get_config(pretrained), pretrained._origin
    model, params = pretrained.model, pretrained.params
    if any(isinstance(nested.layer, LoRA) for nested in all_layers(model)):
        model, params = parts.merge_lora(model, params)

    prefix = get_prefix_for_saving(origin.family, origin.head)
    mappings = map_tensors(model, origin.get_checkpoint_names(config), prefix)
    tensors = convert_to_tensors(mappings, {"params": params, "state": pretrained.state})
    for copy, original in (origin.family.ties or {}).items():
        # `ties` pairs tensors that may be shared, such as the output weight and the embedding. An
        # untied model may have only the first, but transformers expects both.
        if copy in tensors:
            tensors.setdefault(original.format(base=prefix), tensors[copy])
    # Other libraries load all tensors in one dtype, so the config must name the widest.
    dtype = common_float_dtype(*jax.tree.leaves(params))
    # Write back the tensors of a BERT-style pooler that the model did not use.
    tensors |= {name: array.astype(dtype) for name, array in origin.pooler_tensors.items()}
    if not _config.is_timm(config):
        config = {key: value for key, value in config.items() if key != "torch_dtype"}
        config["dtype"] = dtype.name

    config, generation_files = _update_stop_ids(pretrained, config)
    files = origin.files | generation_files | _get_changed_tokenizer_files(pretrained, config)
    files["config.json"] = to_json_bytes(config)
    for name in _FILES_LOADED_WITH_A_MODEL:
        if name not in files and os.path.exists(pathlib.Path(folder, name)):
            raise ValueError(
                f"{os.fspath(folder)} has a {name}, which does not belong to this model but would "
                "be loaded with it. Choose another folder, or remove that file."
            )

    with disk.atomic_write_folder(folder, _list_replaced_shards(folder)) as staging_folder:
        for name, content in files.items():
            (staging_folder / name).parent.mkdir(exist_ok=True, parents=True)
            (staging_folder / name).write_bytes(content)
        # A tensor's name starts with its subfolder. The top folder comes last, and takes the rest.
        for subfolder in [*_sentence_transformers.get_weight_folders(origin.files), ""]:
            names = [name for name in tensors if name.startswith(subfolder)]
            folder_tensors = {name.removeprefix(subfolder): tensors.pop(name) for name in names}
            write_tensors(staging_folder / subfolder / WEIGHTS_FILE, folder_tensors)


def _list_replaced_shards(folder: FilePath) -> list[str]:
    """Returns the index of sharded weights in `folder`, if any, and the shards that it lists.

    The single new weights file replaces them. Other files with similar names are the user's.
    """
    index = pathlib.Path(folder, SHARD_INDEX_FILE)
    if not index.is_file():
        return []
    shards = parse_json(SHARD_INDEX_FILE, index.read_bytes()).get("weight_map")
    listed = list(shards.values()) if isinstance(shards, dict) else []
    present = (path.name for path in pathlib.Path(folder).glob("*.safetensors"))
    return [SHARD_INDEX_FILE, *(name for name in present if name in listed)]


def _update_stop_ids(
    pretrained: Pretrained, config: dict[str, Json]
) -> tuple[dict[str, Json], dict[str, bytes]]:
    """Puts `pretrained.stop` into the config and any generation config file, and returns both."""
    origin, stop = pretrained._origin, pretrained.stop
    if isinstance(stop, list | tuple) and any(np.ndim(item) > 0 for item in stop):
        raise ValueError(
            "a stop sequence cannot be saved, since a checkpoint stores only single stop ids. "
            "Remove it from pretrained.stop."
        )
    stop_ids = [] if stop is None else np.ravel(stop).tolist()
    full_config = _config.fill_defaults(config, origin.family)
    if stop_ids == list(_generation_config.get_stop_ids(full_config, origin.files) or ()):
        return config, {}

    change = {"eos_token_id": stop_ids[0] if len(stop_ids) == 1 else (stop_ids or None)}
    if _generation_config.FILE not in origin.files:
        return config | change, {}
    settings = parse_settings(origin.files, _generation_config.FILE)
    settings.pop("_from_model_config", None)  # The file is no longer derived from the config.
    return config | change, {_generation_config.FILE: to_json_bytes(settings | change)}


def _get_changed_tokenizer_files(
    pretrained: Pretrained, config: dict[str, Json]
) -> dict[str, bytes]:
    """Returns the files to replace so that the checkpoint reloads with `pretrained.tokenizer`."""
    origin, tokenizer = pretrained._origin, pretrained.tokenizer
    if tokenizer is None:
        return {}
    settings = parse_settings(origin.files, _tokenizer.SETTINGS_FILE)
    settings.pop("added_tokens_decoder", None)  # The new tokenizer.json lists the added tokens.
    generic_settings = settings | {"tokenizer_class": _tokenizer.GENERIC_CLASS}
    tokenizer_file = {_tokenizer.TOKENIZER_FILE: tokenizer.to_str().encode()}
    # Try the smallest change first: none, a new tokenizer.json, and then also a tokenizer_class
    # under which transformers uses tokenizer.json unchanged.
    candidates = [
        {},
        tokenizer_file | {_tokenizer.SETTINGS_FILE: to_json_bytes(settings)},
        tokenizer_file | {_tokenizer.SETTINGS_FILE: to_json_bytes(generic_settings)},
    ]
    expected = _describe_tokenizer(tokenizer)
    for files in candidates:
        with contextlib.suppress(UnsupportedSettingError):
            new_origin = dataclasses.replace(origin, files=origin.files | files)
            reloaded = new_origin.build_tokenizer(config)
            if reloaded is not None and _describe_tokenizer(reloaded) == expected:
                return files
    raise ValueError(
        "this tokenizer would be different after loading, because the checkpoint's settings add "
        "tokens or processing steps to it. Save with tokenizer=None, and write the tokenizer's "
        "files yourself."
    )


def _describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Json]:
    """Returns the tokenizer as JSON, without the padding and truncation that loading resets."""
    return json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
