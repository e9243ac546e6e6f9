"""The modules that sentence-transformers puts after a text model: pooling, and what follows it."""

from collections.abc import Iterator, Mapping

from jaxnn._core.types import Unchecked
from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn.hub._family import Config, Names
from jaxnn.hub._layers import UnitLength
from jaxnn.hub._source import Source, library, parsed, refuse_unknown
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Parallel, Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._pooling import GlobalPool

MODULES = "modules.json"
_TEXT = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
_POOLS = {"cls": "first", "max": "max", "mean": "mean", "lasttoken": "last"}
# The older form has a flag for each mode. Several are joined in this order.
_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "Sigmoid": "sigmoid", "Identity": None}


# What the text model must be asked for, and give, if it is followed by pooling and if it is not.
_TASKS = {
    True: ("feature-extraction", "last_hidden_state", "token_embeddings"),
    False: ("sequence-classification", "logits", "scores"),
}
_KNOWN = {
    _TEXT: {
        *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
        *("module_output_name", "unpad_inputs"),
    },
    # A cross-encoder's `activation_fn` is left to the user, who gets its logits.
    _PROMPTS: {
        "prompts",
        "default_prompt_name",
        "similarity_fn_name",
        "model_type",
        "activation_fn",
    },
    "Pooling": {
        "word_embedding_dimension",
        "embedding_dimension",
        "include_prompt",
        "pooling_mode",
    },
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "Normalize": set(),
}


def check(files: Mapping[str, bytes]) -> None:
    """Refuses each setting that is not built."""
    for name in (_TEXT, _PROMPTS):
        refuse_unknown(name, parsed(name, files.get(name, b"{}")), _KNOWN[name])
    text, (task, output, given) = (
        parsed(_TEXT, files.get(_TEXT, b"{}")),
        _TASKS[makes_embeddings(files)],
    )
    modality = {"text": {"method": "forward", "method_output_name": output}}
    usual = {"transformer_task": task, "modality_config": modality, "module_output_name": given}
    refuse_unknown(
        _TEXT, {key: text[key] for key in usual if text.get(key, usual[key]) != usual[key]}, ()
    )
    for kind, folder, config in _modules(files):
        unusual = {
            key: value
            for key, value in config.items()
            if not key.startswith("pooling_mode_") and value != "sentence_embedding"
        }
        refuse_unknown(f"{folder}/config.json", unusual, _KNOWN.get(kind, unusual))


def read_files(source: Source) -> dict[str, bytes]:
    if not (files := source.contents(MODULES)):
        return {}
    configs = (f"{folder}/config.json" for _, folder, _ in _modules(files))
    return files | source.contents(_TEXT, _PROMPTS, *configs)


def _modules(files: Mapping[str, bytes]) -> Iterator[tuple[str, str, Config]]:
    """The kind, the folder and the config of each module after the text model."""
    for i, module in enumerate(parsed(MODULES, files.get(MODULES, b"[]"), list)):
        kind, folder = module["type"].split(".")[-1], module["path"]
        if not module["type"].startswith("sentence_transformers."):
            kind = module["type"]
        if i or kind != "Transformer" or folder:
            name = f"{folder}/config.json"
            yield kind, folder, parsed(name, files.get(name, b"{}"))


def makes_embeddings(files: Mapping[str, bytes]) -> bool:
    """A cross-encoder lists its text model alone."""
    return any(_modules(files))


def weight_folders(files: Mapping[str, bytes]) -> list[str]:
    return [f"{folder}/" for kind, folder, _ in _modules(files) if kind == "Dense"]


def names(files: Mapping[str, bytes]) -> Names:
    return {f"dense{i + 1}": f"{folder}linear" for i, folder in enumerate(weight_folders(files))}


def build(body: Layer, files: Mapping[str, bytes]) -> Layer:
    layers, dense = {str(name): part for name, part in parts_of(body).items()}, 0
    for kind, folder, config in _modules(files):
        if kind == "Pooling" and "pool" not in layers and config:
            if _prompt(files) and not config.get("include_prompt", True):
                raise ValueError("its pooling has include_prompt=False, which is not built.")
            layers["pool"] = _pool(config)
        elif kind == "Normalize" and "pool" in layers:
            layers[f"normalize{dense or ''}"] = UnitLength()
        elif kind == "Dense" and "pool" in layers and config:
            dense += 1
            sizes = config["in_features"], config["out_features"]
            layers[f"dense{dense}"] = Dense(*sizes, use_bias=config.get("bias", True))
            function = config.get("activation_function", "Tanh").split(".")[-1]
            if function not in _ACTIVATIONS:
                raise ValueError(f"its {folder} has the activation {function}, which is not built.")
            if name := _ACTIVATIONS[function]:
                layers[f"activation{dense}"] = Activation(name)
        else:
            raise ValueError(f"its module {kind} in {folder!r} is not built, or lacks its config.")
    return Sequential(layers)


def _pool(config: Config) -> Layer:
    flags = [key.removeprefix("pooling_mode_") for key in config if config[key] is True]
    modes = config.get("pooling_mode") or [
        *(mode for flag, mode in _FLAGS.items() if flag in flags),
        *(flag for flag in flags if flag not in _FLAGS and f"pooling_mode_{flag}" in config),
    ]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := [mode for mode in modes if mode not in _POOLS]:
        raise ValueError(f"its pooling_mode {unknown[0]} is not built.")
    pools = [GlobalPool(_POOLS[mode]) for mode in modes]
    return pools[0] if len(pools) == 1 else Parallel(pools)


def _prompt(files: Mapping[str, bytes]) -> str:
    settings = parsed(_PROMPTS, files.get(_PROMPTS, b"{}"))
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")


def with_prompt(texts: list[str], files: Mapping[str, bytes]) -> list[str]:
    return [_prompt(files) + text for text in texts]


def set_the_case(tokenizer: Unchecked, files: Mapping[str, bytes]) -> None:
    """As a first step of the tokenizer's own, so that its special tokens stay as they are."""
    if parsed(_TEXT, files.get(_TEXT, b"{}")).get("do_lower_case"):
        steps = library("tokenizers").normalizers
        tokenizer.normalizer = steps.Sequence(
            [steps.Lowercase(), *filter(None, [tokenizer.normalizer])]
        )


def max_length(files: Mapping[str, bytes], of_tokenizer: int | None) -> int | None:
    if MODULES not in files:
        return None
    return parsed(_TEXT, files.get(_TEXT, b"{}")).get("max_seq_length") or of_tokenizer
