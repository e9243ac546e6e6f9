"""Supports checkpoints of sentence-transformers, which put pooling and other layers after a model.

Such a checkpoint lists its modules in `modules.json`. The first is the transformer, and each
further module has a subfolder with its own config. An embedding model has pooling, and then perhaps
dense layers and normalization. A cross-encoder, which scores pairs of texts, has no further module.

The argument `files` holds the contents of the checkpoint's JSON and tokenizer files, by name.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn.hub._source import (
    AuxFiles,
    Source,
    check_known_settings,
    import_optional,
    parse_json,
    parse_settings,
)
from jaxnn.hub.family import Config, Names
from jaxnn.hub.layers._scaling import UnitLength
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Parallel, Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._pooling import GlobalPool

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MODULES_FILE = "modules.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
_PROMPTS_FILE = "config_sentence_transformers.json"

# Maps each `pooling_mode` to the mode of `GlobalPool`.
_POOLING_MODES: dict[str, Literal["first", "max", "mean", "last"]] = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "lasttoken": "last",
}
# Older configs have a flag `pooling_mode_<key>` for each mode. If several flags are set, the pooled
# vectors are concatenated in this order.
_POOLING_MODE_BY_FLAG = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
# Maps PyTorch's class names to jaxnn's activations.
_ACTIVATIONS: dict[str, Literal["tanh", "relu", "sigmoid"] | None] = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "Identity": None,
}

_KNOWN_FILE_SETTINGS = {
    _TRANSFORMER_FILE: {
        "max_seq_length",
        "do_lower_case",
        "transformer_task",
        "modality_config",
        "module_output_name",
        "unpad_inputs",
    },
    _PROMPTS_FILE: {
        "prompts",
        "default_prompt_name",
        "similarity_fn_name",
        "model_type",
        "activation_fn",  # jaxnn returns a cross-encoder's logits, and leaves this to the user.
    },
}
_KNOWN_MODULE_SETTINGS = {
    "Pooling": {
        "word_embedding_dimension",
        "embedding_dimension",
        "include_prompt",
        "pooling_mode",
    },
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "Normalize": set(),
}


class _Module(NamedTuple):
    """One entry of `modules.json`, with the config from its subfolder."""

    class_name: str
    folder: str
    config: Config


def read_files(source: Source) -> dict[str, bytes]:
    """Returns the files of sentence-transformers by name, or `{}` for any other checkpoint."""
    files = source.read_files(MODULES_FILE)
    if not files:
        return {}
    module_configs = (f"{module.folder}/config.json" for module in _iter_modules(files))
    return files | source.read_files(_TRANSFORMER_FILE, _PROMPTS_FILE, *module_configs)


def _iter_modules(files: AuxFiles) -> Iterator[_Module]:
    """Yields each module except the initial transformer."""
    for i, entry in enumerate(parse_json(MODULES_FILE, files.get(MODULES_FILE, b"[]"), list)):
        class_name, folder = entry["type"], entry["path"]
        # A class from another package keeps its full name, so that it matches no supported class.
        if class_name.startswith("sentence_transformers."):
            class_name = class_name.split(".")[-1]
        is_initial_transformer = i == 0 and class_name == "Transformer" and not folder
        if not is_initial_transformer:
            yield _Module(class_name, folder, parse_settings(files, f"{folder}/config.json"))


def is_embedding_model(files: AuxFiles) -> bool:
    """Returns whether any module follows the transformer, which is not so for a cross-encoder."""
    return any(_iter_modules(files))


def check_settings(files: AuxFiles) -> None:
    """Raises if the files have a setting that jaxnn does not support."""
    for name, known in _KNOWN_FILE_SETTINGS.items():
        check_known_settings(name, parse_settings(files, name), known)

    # These settings select the transformer's task and output. Only the defaults are supported.
    if is_embedding_model(files):
        task, model_output, module_output = (
            "feature-extraction",
            "last_hidden_state",
            "token_embeddings",
        )
    else:
        task, model_output, module_output = "sequence-classification", "logits", "scores"
    defaults = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": model_output}},
        "module_output_name": module_output,
    }
    settings = parse_settings(files, _TRANSFORMER_FILE)
    changed = {
        key: settings[key] for key in defaults if key in settings and settings[key] != defaults[key]
    }
    check_known_settings(_TRANSFORMER_FILE, changed, known=())  # Raises unless it is empty.

    for class_name, folder, config in _iter_modules(files):
        if class_name not in _KNOWN_MODULE_SETTINGS:
            continue  # `append_modules` rejects the entire module.
        # `_make_pooling` checks the pooling flags. "sentence_embedding" is the default name for a
        # module's input and output.
        to_check = {
            key: value
            for key, value in config.items()
            if not key.startswith("pooling_mode_") and value != "sentence_embedding"
        }
        check_known_settings(f"{folder}/config.json", to_check, _KNOWN_MODULE_SETTINGS[class_name])


def get_weight_folders(files: AuxFiles) -> list[str]:
    """Returns the subfolder of each module that has weights, with a trailing slash."""
    return [f"{module.folder}/" for module in _iter_modules(files) if module.class_name == "Dense"]


def get_names(files: AuxFiles) -> Names:
    """Maps each dense layer that `append_modules` adds to its name in the checkpoint."""
    folders = get_weight_folders(files)
    return {f"dense{i + 1}": f"{folder}linear" for i, folder in enumerate(folders)}


def append_modules(body: Layer, files: AuxFiles) -> Layer:
    """Returns the layers of the transformer `body`, followed by a layer for each further module."""
    layers = {str(name): layer for name, layer in parts_of(body).items()}  # Its sublayers.
    num_dense = 0
    for class_name, folder, config in _iter_modules(files):
        if class_name == "Pooling" and "pool" not in layers and config:
            # `include_prompt=False` would leave the prompt's tokens out of the pooling.
            if _get_default_prompt(files) and not config.get("include_prompt", True):
                raise ValueError(
                    "the pooling module has include_prompt=False, which jaxnn does not support."
                )
            layers["pool"] = _make_pooling(config)
        elif class_name == "Normalize" and "pool" in layers:
            layers[f"normalize{num_dense or ''}"] = UnitLength()
        elif class_name == "Dense" and "pool" in layers and config:
            num_dense += 1
            sizes = config["in_features"], config["out_features"]
            layers[f"dense{num_dense}"] = Dense(*sizes, use_bias=config.get("bias", True))
            torch_name = config.get("activation_function", "Tanh").split(".")[-1]
            if torch_name not in _ACTIVATIONS:
                raise ValueError(
                    f"the module in {folder} has the activation {torch_name}, which jaxnn does not "
                    "support."
                )
            if activation := _ACTIVATIONS[torch_name]:
                layers[f"activation{num_dense}"] = Activation(activation)
        else:
            raise ValueError(
                f"the module {class_name} in {folder!r} is not supported, or lacks its config."
            )
    return Sequential(layers)


def _make_pooling(config: Config) -> Layer:
    modes = config.get("pooling_mode") or _get_modes_from_flags(config) or ["mean"]
    if isinstance(modes, str):
        modes = [modes]
    if unknown := [mode for mode in modes if mode not in _POOLING_MODES]:
        raise ValueError(f"jaxnn does not support the pooling_mode {unknown[0]}.")
    pools = [GlobalPool(_POOLING_MODES[mode]) for mode in modes]
    return pools[0] if len(pools) == 1 else Parallel(pools)


def _get_modes_from_flags(config: Config) -> list[str]:
    """Returns the pooling modes that an older config turns on with its `pooling_mode_*` flags."""
    flags = [key.removeprefix("pooling_mode_") for key in config if config[key] is True]
    modes = [mode for flag, mode in _POOLING_MODE_BY_FLAG.items() if flag in flags]
    # Any other flag, such as "lasttoken", has the same name as its mode.
    return modes + [
        flag
        for flag in flags
        if flag not in _POOLING_MODE_BY_FLAG and f"pooling_mode_{flag}" in config
    ]


def _get_default_prompt(files: AuxFiles) -> str:
    settings = parse_settings(files, _PROMPTS_FILE)
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")


def prepend_prompt(texts: list[str], files: AuxFiles) -> list[str]:
    """Puts the checkpoint's default prompt, such as `"query: "`, before each text."""
    return [_get_default_prompt(files) + text for text in texts]


def add_lowercasing(tokenizer: Tokenizer, files: AuxFiles) -> None:
    """Makes the tokenizer lowercase its input, if the checkpoint sets `do_lower_case`.

    Lowercasing the texts beforehand would also change any special tokens in them, such as `[SEP]`.
    """
    if parse_settings(files, _TRANSFORMER_FILE).get("do_lower_case"):
        normalizers = import_optional("tokenizers").normalizers
        existing_steps = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing_steps])


def get_max_length(files: AuxFiles, tokenizer_max_length: int | None) -> int | None:
    """Returns the length limit of sentence-transformers, or None for any other checkpoint."""
    if MODULES_FILE not in files:
        return None
    return parse_settings(files, _TRANSFORMER_FILE).get("max_seq_length") or tokenizer_max_length
