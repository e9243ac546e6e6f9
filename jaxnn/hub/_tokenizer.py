"""Builds the same tokenizer from a checkpoint's files as transformers would.

Loading `tokenizer.json` is not enough. transformers takes only the vocabulary and the
post-processor (which adds the start and end tokens) from that file. How a text is normalized and
split follows from the tokenizer's class, such as `BertTokenizer`, and from `tokenizer_config.json`.

In this file, `class_name` is the name of that class without its suffix, such as `"Bert"`.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from jaxnn._core.types import Json
from jaxnn.hub._source import (
    AuxFiles,
    Source,
    UnsupportedSettingError,
    check_known_settings,
    import_optional,
    parse_settings,
)
from jaxnn.hub.family import Config

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
_VOCABULARY_FILES = "vocab.txt", "vocab.json", "merges.txt"
# jaxnn cannot build a tokenizer from these. It reads them only so that `hub.save` can copy them.
_SENTENCEPIECE_FILES = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"

GENERIC_CLASS = "PreTrainedTokenizerFast"  # This class uses `tokenizer.json` unchanged.

_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_LLAMA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"sep": "</s>", "cls": "<s>", "pad": "<pad>", "mask": "<mask>"}
_GPT2_TOKENS = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
# The supported classes, each with the special tokens that it has unless the files override them.
_DEFAULT_SPECIAL_TOKENS: dict[str, dict[str, str]] = {
    "Bert": _BERT_TOKENS,
    "DistilBert": _BERT_TOKENS,
    "Roberta": _ROBERTA_TOKENS,
    "XLMRoberta": _ROBERTA_TOKENS,
    "GPT2": _GPT2_TOKENS,
    "Whisper": _GPT2_TOKENS,
    "MPNet": _ROBERTA_TOKENS | {"unk": "[UNK]"},
    "Qwen2": dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>"),
    "Llama": _LLAMA_TOKENS,
    "T5": {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    "Gemma": {name: f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "PreTrained": {},  # `GENERIC_CLASS`.
}
# The class for each `model_type`, if the files name no class.
_DEFAULT_CLASSES = {
    "bert": "Bert",
    "distilbert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "gpt2": "GPT2",
    "whisper": "Whisper",
    "mpnet": "MPNet",
    "t5": "T5",
    "gemma3_text": "Gemma",
    "qwen3": "Qwen2",
    "qwen3_moe": "Qwen2",
}
# For these values of `model_type`, transformers ignores the class that the files name.
_FORCED_CLASSES = {
    "qwen2": "Qwen2",
    "modernbert": "PreTrained",
    "mistral": "PreTrained",
    "mixtral": "PreTrained",
}
_SUPPORTED_SETTINGS = {
    "tokenizer_class", "added_tokens_decoder", "additional_special_tokens", "chat_template",
    "extra_special_tokens", "model_specific_special_tokens", "split_special_tokens", "legacy",
    "do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "max_len",
    "add_bos_token", "add_eos_token", "model_max_length", "truncation_side", "extra_ids",
    "clean_up_tokenization_spaces", "language", "task", "predict_timestamps",
}  # fmt: skip
# These concern padding or where the files came from, or transformers no longer reads them.
_IGNORED_SETTINGS = {
    "padding_side", "pad_to_multiple_of", "pad_token_type_id", "padding", "max_length", "stride",
    "truncation", "truncation_strategy", "model_input_names", "return_attention_mask", "errors",
    "return_token_type_ids", "name_or_path", "processor_class", "backend", "is_local", "use_fast",
    "local_files_only", "from_slow", "vocab_size", "vocab_file", "merges_file", "tokenizer_file",
    "special_tokens_map_file", "full_tokenizer_file", "tokenizer_type", "trim_offsets",
    "do_basic_tokenize", "never_split", "sp_model_kwargs", "spaces_between_special_tokens",
    "use_default_system_prompt", "keep_accents", "device_map", "trust_remote_code", "cache_dir",
}  # fmt: skip
_QWEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_files(source: Source) -> dict[str, bytes]:
    """Returns the contents of the checkpoint's tokenizer files, by name."""
    # Offline, a file with `is_rare` counts as absent if the download cache has no record of it.
    vocabulary_files = (
        source.read_files(TOKENIZER_FILE)
        or source.read_files(*_VOCABULARY_FILES, is_rare=True)
        or source.read_files(*_SENTENCEPIECE_FILES, is_rare=True)
    )
    return (
        vocabulary_files
        | source.read_files(SETTINGS_FILE, SPECIAL_TOKENS_FILE)
        | source.read_files(ADDED_TOKENS_FILE, is_rare=True)
    )


def _merge_settings_files(files: AuxFiles) -> dict[str, Json]:
    """Merges `SETTINGS_FILE` and `SPECIAL_TOKENS_FILE`. The latter wins in the older format."""
    settings = parse_settings(files, SETTINGS_FILE)
    special_tokens = parse_settings(files, SPECIAL_TOKENS_FILE)
    is_newer_format = "added_tokens_decoder" in settings
    return special_tokens | settings if is_newer_format else settings | special_tokens


def _get_class_name(config: Config, settings: Config) -> str:
    model_type = str(config.get("model_type"))
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
    declared = declared.replace("TokenizersBackend", GENERIC_CLASS)
    return (
        _FORCED_CLASSES.get(model_type)
        or declared.removesuffix("Fast").removesuffix("Tokenizer")
        or _DEFAULT_CLASSES.get(model_type, "PreTrained")
    )


def get_settings(config: Config, files: AuxFiles) -> dict[str, Json]:
    """Returns the tokenizer's settings, with its class's default special tokens filled in.

    A file may describe a special token by a dict. Here each is reduced to its text.
    """
    file_settings = _merge_settings_files(files)
    default_tokens = _DEFAULT_SPECIAL_TOKENS.get(_get_class_name(config, file_settings), {})
    settings = {f"{role}_token": text for role, text in default_tokens.items()}
    extra_tokens = file_settings.get("extra_special_tokens") or file_settings.get(
        "model_specific_special_tokens"
    )
    if isinstance(extra_tokens, dict):
        settings |= extra_tokens
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in (settings | file_settings).items()
    }


def get_special_tokens(settings: Config) -> dict[str, str]:
    """Returns the text of each named special token, as in `{"eos_token": "</s>"}`."""
    return {
        key: text for key, text in settings.items() if key.endswith("_token") and type(text) is str
    }


def build(config: Config, files: AuxFiles, *, is_custom_family: bool) -> Tokenizer | None:
    """Returns the tokenizer, or None if the checkpoint has no files to build one from.

    An unknown class or setting raises, unless `is_custom_family` says that the user supplied the
    model's architecture.
    """
    if not files.keys() & {TOKENIZER_FILE, "vocab.txt", "merges.txt"}:
        return None
    settings = get_settings(config, files)
    class_name = _get_class_name(config, settings)
    if not is_custom_family:
        known = {*_SUPPORTED_SETTINGS, *_IGNORED_SETTINGS, *get_special_tokens(settings)}
        check_known_settings(SETTINGS_FILE, settings, known)
        if class_name not in _DEFAULT_SPECIAL_TOKENS:
            raise UnsupportedSettingError(
                f"the checkpoint's tokenizer_class is {class_name}Tokenizer, which jaxnn does not "
                "support."
            )
    try:
        if TOKENIZER_FILE in files:
            tokenizer = import_optional("tokenizers").Tokenizer.from_buffer(files[TOKENIZER_FILE])
        else:
            tokenizer = _build_from_vocabulary(files)
    except Exception as error:  # The tokenizers library raises a plain `Exception`.
        raise ValueError(f"the tokenizer's files are damaged: {error}") from error
    _set_normalizer_and_pre_tokenizer(tokenizer, class_name, settings)
    _add_tokens(tokenizer, files, class_name, settings)
    if TOKENIZER_FILE not in files:
        _set_post_processor(tokenizer, class_name, settings)
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def get_truncation_side(config: Config, files: AuxFiles) -> str:
    """Returns `"left"` or `"right"`: the end from which a text that is too long loses tokens."""
    if side := get_settings(config, files).get("truncation_side"):
        return str(side)
    truncation = parse_settings(files, TOKENIZER_FILE).get("truncation") or {}
    return str(truncation.get("direction", "right")).lower()


def _build_from_vocabulary(files: AuxFiles) -> Tokenizer:
    """Builds a WordPiece or byte-pair tokenizer from the files of an older checkpoint."""
    tokenizers = import_optional("tokenizers")
    if "vocab.txt" in files:
        lines = files["vocab.txt"].decode().removesuffix("\n").split("\n")
        token_ids = {line.rstrip("\r"): i for i, line in enumerate(lines)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(token_ids, unk_token="[UNK]"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = tokenizers.decoders.WordPiece()
        return tokenizer
    lines = files["merges.txt"].decode().splitlines()
    merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    byte_pair_tokenizer = tokenizers.ByteLevelBPETokenizer(json.loads(files["vocab.json"]), merges)
    return tokenizers.Tokenizer.from_str(byte_pair_tokenizer.to_str())


def _set_normalizer_and_pre_tokenizer(
    tokenizer: Tokenizer, class_name: str, settings: Config
) -> None:
    """Overrides the normalizer, pre-tokenizer and decoder as this class does in transformers."""
    tokenizers = import_optional("tokenizers")
    normalizers, pre_tokenizers = tokenizers.normalizers, tokenizers.pre_tokenizers
    decoders = tokenizers.decoders
    add_prefix_space = settings.get("add_prefix_space")  # None selects the class's default.

    if class_name in ("Bert", "DistilBert", "MPNet"):
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    elif class_name in ("GPT2", "Roberta", "Whisper"):
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(add_prefix_space))
    elif class_name == "Qwen2":
        split = pre_tokenizers.Split(tokenizers.Regex(_QWEN_SPLIT_PATTERN), "isolated")
        byte_level = pre_tokenizers.ByteLevel(bool(add_prefix_space), use_regex=False)
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    elif class_name == "Llama" and not _is_byte_level(tokenizer):
        decoder_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if add_prefix_space is False:
            scheme = "never"
        else:
            scheme = "always" if settings.get("legacy") else "first"
            decoder_steps.append(decoders.Strip(" ", 1))  # Removes one leading space.
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        tokenizer.decoder = decoders.Sequence(decoder_steps)
    elif class_name in ("T5", "XLMRoberta"):
        scheme = "never" if add_prefix_space is False and class_name != "T5" else "always"
        # Of the file's normalizers, keep only SentencePiece's precompiled character map.
        old: Any = tokenizer.normalizer
        steps = list(old) if isinstance(old, normalizers.Sequence) else [old]
        precompiled = (step for step in steps if isinstance(step, normalizers.Precompiled))
        tokenizer.normalizer = next(precompiled, None)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    return "ByteLevel" in f"{tokenizer.pre_tokenizer}{tokenizer.decoder}"


def _add_tokens(tokenizer: Tokenizer, files: AuxFiles, class_name: str, settings: Config) -> None:
    """Adds the tokens that the settings list, in order of id, and then any other special ones."""
    added_token_class = import_optional("tokenizers").AddedToken
    special_texts = get_special_tokens(settings).values()
    token_specs = settings.get("added_tokens_decoder")  # The arguments of each token, by its id.
    if token_specs is None:
        token_specs = {
            token_id: {"content": text}
            for text, token_id in parse_settings(files, ADDED_TOKENS_FILE).items()
            if tokenizer.token_to_id(text) is None
        }
    listed = [added_token_class(**token_specs[i]) for i in sorted(token_specs, key=int)]
    for token in listed:
        token.special |= token.content in special_texts
    # A token's `repr` includes its flags, so a token whose flags differ is added again.
    existing = {t.content: repr(t) for t in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in listed if existing.get(token.content) != repr(token)])

    # Only a list needs handling here. A dict's tokens are named, and so are in `special_texts`.
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    extra_texts = []
    if isinstance(extra, list):
        extra_texts = [token["content"] if isinstance(token, dict) else token for token in extra]
    listed_texts = {*(token.content for token in listed), *special_texts, *extra_texts}
    unlisted = existing.keys() - listed_texts
    if "added_tokens_decoder" in settings and unlisted and class_name != "PreTrained":
        raise UnsupportedSettingError(
            f"the checkpoint's {SETTINGS_FILE} has an added_tokens_decoder without "
            f"{min(unlisted)!r}, which its {TOKENIZER_FILE} adds. transformers would leave that "
            "token out. Make the two files agree."
        )
    added_texts = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens(
        [text for text in (*special_texts, *extra_texts) if text and text not in added_texts]
    )


def _set_post_processor(tokenizer: Tokenizer, class_name: str, settings: Config) -> None:
    """Sets the special tokens that go around each text, if there is no `tokenizer.json`."""
    processors = import_optional("tokenizers").processors

    def get_texts_and_ids(*names: str) -> list[tuple[str, int | None]]:
        return [(settings[name], tokenizer.token_to_id(settings[name])) for name in names]

    if class_name in ("Bert", "DistilBert"):
        sep, cls = get_texts_and_ids("sep_token", "cls_token")
        tokenizer.post_processor = processors.BertProcessing(sep, cls)
        return
    if class_name in ("Roberta", "MPNet"):
        sep, cls = get_texts_and_ids("sep_token", "cls_token")
        tokenizer.post_processor = processors.RobertaProcessing(sep, cls)
        return
    enabled = [
        name
        for name in ("bos_token", "eos_token")
        if settings.get(f"add_{name}") and settings.get(name)
    ]
    if enabled:
        bos = [settings["bos_token"]] if "bos_token" in enabled else []
        eos = [settings["eos_token"]] if "eos_token" in enabled else []
        # In a template, `$A` and `$B` are the two texts of a pair, and `:1` sets the type id to 1.
        first_text = [*bos, "$A", *eos]
        second_text = [f"{item}:1" for item in (*bos, "$B", *eos)]
        tokenizer.post_processor = processors.TemplateProcessing(
            first_text, first_text + second_text, list(set(get_texts_and_ids(*enabled)))
        )
