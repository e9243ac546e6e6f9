"""Builds the tokenizer that transformers would from a checkpoint's files.

transformers takes only the vocabulary and the added ends from `tokenizer.json`. How a text is
cleaned and split follows from the tokenizer's class and its settings.
"""

import json
from collections.abc import Mapping

from jaxnn._core.types import Json, Unchecked
from jaxnn.hub._family import Config
from jaxnn.hub._source import NotBuilt, Source, library, parsed, refuse_unknown

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
SPECIAL, ADDED = "special_tokens_map.json", "added_tokens.json"
AS_IT_IS = "PreTrainedTokenizerFast"  # The class that takes all of `tokenizer.json`.
_VOCABULARIES = "vocab.txt", "vocab.json", "merges.txt"
_PIECES = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"  # Only passed on.
Files = Mapping[str, bytes]

_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ENDS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = _ENDS | {"sep": "</s>", "cls": "<s>", "pad": "<pad>", "mask": "<mask>"}
# The classes that are built, with the special tokens that each has unless its files say otherwise.
_CLASSES: dict[str, dict[str, str]] = {
    **dict.fromkeys(("Bert", "DistilBert"), _BERT),
    **dict.fromkeys(("Roberta", "XLMRoberta"), _ROBERTA),
    **dict.fromkeys(("GPT2", "Whisper"), dict.fromkeys(_ENDS, "<|endoftext|>")),
    "MPNet": _ROBERTA | {"unk": "[UNK]"},
    "Qwen2": dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>"),
    "Llama": _ENDS,
    "T5": {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    "Gemma": {name: f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "PreTrained": {},
}
_OF_A_FAMILY = {
    **{"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"},
    **{"gpt2": "GPT2", "whisper": "Whisper", "mpnet": "MPNet", "t5": "T5", "gemma3_text": "Gemma"},
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2"),
}
# For these, the class that the files name does not count.
_ALWAYS = {"qwen2": "Qwen2"} | dict.fromkeys(("modernbert", "mistral", "mixtral"), "PreTrained")
_BUILT = {
    *("tokenizer_class", "added_tokens_decoder", "additional_special_tokens", "chat_template"),
    *("extra_special_tokens", "model_specific_special_tokens", "split_special_tokens", "legacy"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "max_len"),
    *("add_bos_token", "add_eos_token", "model_max_length", "truncation_side", "extra_ids"),
    *("clean_up_tokenization_spaces", "language", "task", "predict_timestamps"),
}
# Of padding, of the place the files came from, or no longer read by transformers.
_HARMLESS = {
    *("padding_side", "pad_to_multiple_of", "pad_token_type_id", "padding", "max_length", "stride"),
    *("truncation", "truncation_strategy", "model_input_names", "return_attention_mask", "errors"),
    *(
        "return_token_type_ids",
        "name_or_path",
        "processor_class",
        "backend",
        "is_local",
        "use_fast",
    ),
    *("local_files_only", "from_slow", "vocab_size", "vocab_file", "merges_file", "tokenizer_file"),
    *("special_tokens_map_file", "full_tokenizer_file", "tokenizer_type", "trim_offsets"),
    *("do_basic_tokenize", "never_split", "sp_model_kwargs", "spaces_between_special_tokens"),
    *("use_default_system_prompt", "keep_accents", "device_map", "trust_remote_code", "cache_dir"),
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_files(source: Source) -> dict[str, bytes]:
    files = source.contents(TOKENIZER) or source.contents(*_VOCABULARIES, is_rare=True)
    files = files or source.contents(*_PIECES, is_rare=True)
    return files | source.contents(SETTINGS, SPECIAL) | source.contents(ADDED, is_rare=True)


def _settings(files: Files) -> dict[str, Json]:
    own, special = (parsed(name, files.get(name, b"{}")) for name in (SETTINGS, SPECIAL))
    return special | own if "added_tokens_decoder" in own else own | special


def _kind(config: Config, options: Config) -> str:
    family = str(config.get("model_type"))
    named = options.get("tokenizer_class") or config.get("tokenizer_class") or ""
    named = named.replace("TokenizersBackend", AS_IT_IS).removesuffix("Fast")
    return (
        _ALWAYS.get(family)
        or named.removesuffix("Tokenizer")
        or _OF_A_FAMILY.get(family, "PreTrained")
    )


def settings(config: Config, files: Files) -> dict[str, Json]:
    """With its class's special tokens, and each of those as plain text."""
    options = _settings(files)
    usual = {f"{k}_token": text for k, text in _CLASSES.get(_kind(config, options), {}).items()}
    named = options.get("extra_special_tokens") or options.get("model_specific_special_tokens")
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in (usual | (named if isinstance(named, dict) else {}) | options).items()
    }


def special_tokens(options: Config) -> dict[str, str]:
    return {
        key: text for key, text in options.items() if key.endswith("_token") and type(text) is str
    }


def build(config: Config, files: Files, *, is_own_family: bool) -> Unchecked:
    """None if there are no files to build one from. A family of the user's may have any class."""
    if not files.keys() & {TOKENIZER, "vocab.txt", "merges.txt"}:
        return None
    options = settings(config, files)
    kind = _kind(config, options)
    if not is_own_family:
        refuse_unknown(SETTINGS, options, {*_BUILT, *_HARMLESS, *special_tokens(options)})
        if kind not in _CLASSES:
            raise NotBuilt(f"its tokenizer_class is {kind}Tokenizer, which jaxnn does not build.")
    try:
        if TOKENIZER in files:
            tokenizer = library("tokenizers").Tokenizer.from_buffer(files[TOKENIZER])
        else:
            tokenizer = _from_vocabulary(files)
    except Exception as error:  # The library raises no narrower class.
        raise ValueError(f"its tokenizer's files are damaged: {error}") from error
    _set_the_splitting(tokenizer, kind, options)
    _add_tokens(tokenizer, files, kind, options)
    if TOKENIZER not in files:
        _set_the_ends(tokenizer, kind, options)
    tokenizer.encode_special_tokens = bool(options.get("split_special_tokens"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def truncation_side(config: Config, files: Files) -> str:
    if side := settings(config, files).get("truncation_side"):
        return str(side)
    of_file = parsed(TOKENIZER, files.get(TOKENIZER, b"{}")).get("truncation") or {}
    return str(of_file.get("direction", "right")).lower()


def _from_vocabulary(files: Files) -> Unchecked:
    """Older checkpoints have only a list of word pieces, or byte pairs with their merges."""
    tokenizers = library("tokenizers")
    if "vocab.txt" in files:
        words = files["vocab.txt"].decode().removesuffix("\n").split("\n")
        numbers = {word.rstrip("\r"): i for i, word in enumerate(words)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers, unk_token="[UNK]"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = tokenizers.decoders.WordPiece()
        return tokenizer
    lines = files["merges.txt"].decode().splitlines()
    merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    made = tokenizers.ByteLevelBPETokenizer(json.loads(files["vocab.json"]), merges)
    return tokenizers.Tokenizer.from_str(made.to_str())


def _set_the_splitting(tokenizer: Unchecked, kind: str, options: Config) -> None:
    tokenizers, spaced = library("tokenizers"), options.get("add_prefix_space")
    cut, normalizers, decoders = (
        tokenizers.pre_tokenizers,
        tokenizers.normalizers,
        tokenizers.decoders,
    )
    if kind in ("Bert", "DistilBert", "MPNet"):
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            strip_accents=options.get("strip_accents"),
            lowercase=options.get("do_lower_case", True),
        )
    elif kind in ("GPT2", "Roberta", "Whisper"):
        tokenizer.normalizer, tokenizer.pre_tokenizer = None, cut.ByteLevel(bool(spaced))
    elif kind == "Qwen2":
        words = cut.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = cut.Sequence(
            [words, cut.ByteLevel(bool(spaced), use_regex=False)]
        )
    elif kind == "Llama" and "ByteLevel" not in f"{tokenizer.pre_tokenizer}{tokenizer.decoder}":
        scheme = "never" if spaced is False else "always" if options.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = cut.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(
            steps + [decoders.Strip(" ", 1)] * (spaced is not False)
        )
    elif kind in ("T5", "XLMRoberta"):
        scheme = "never" if spaced is False and kind != "T5" else "always"
        is_list = isinstance(tokenizer.normalizer, normalizers.Sequence)
        steps = list(tokenizer.normalizer) if is_list else [tokenizer.normalizer]
        tokenizer.normalizer = next(
            (s for s in steps if isinstance(s, normalizers.Precompiled)), None
        )
        tokenizer.pre_tokenizer = cut.Sequence(
            [cut.WhitespaceSplit(), cut.Metaspace(prepend_scheme=scheme)]
        )
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _add_tokens(tokenizer: Unchecked, files: Files, kind: str, options: Config) -> None:
    """Those that the settings list, with their ids, and then any special one that is missing."""
    added_token, special = library("tokenizers").AddedToken, special_tokens(options).values()
    if (listed := options.get("added_tokens_decoder")) is None:
        numbers = parsed(ADDED, files.get(ADDED, b"{}"))
        listed = {
            i: {"content": text}
            for text, i in numbers.items()
            if tokenizer.token_to_id(text) is None
        }
    have = {token.content: repr(token) for token in tokenizer.get_added_tokens_decoder().values()}
    tokens = [added_token(**listed[number]) for number in sorted(listed, key=int)]
    for token in tokens:
        token.special |= token.content in special
    tokenizer.add_tokens([token for token in tokens if have.get(token.content) != repr(token)])
    further = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    further = [
        each["content"] if isinstance(each, dict) else each
        for each in further
        if isinstance(further, list)
    ]
    unlisted = have.keys() - {*(token.content for token in tokens), *special, *further}
    if "added_tokens_decoder" in options and unlisted and kind != "PreTrained":
        raise NotBuilt(
            f"its {SETTINGS} has an added_tokens_decoder without {min(unlisted)!r}, which its "
            f"{TOKENIZER} adds. transformers would leave that out. Make the two files agree."
        )
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens(
        [text for text in (*special, *further) if text and text not in known]
    )


def _set_the_ends(tokenizer: Unchecked, kind: str, options: Config) -> None:
    """Without `tokenizer.json`, the class says which tokens go around a text."""
    processors = library("tokenizers").processors

    def ends(*names: str) -> list[tuple[str, int]]:
        return [(options[name], tokenizer.token_to_id(options[name])) for name in names]

    if kind in ("Bert", "DistilBert"):
        tokenizer.post_processor = processors.BertProcessing(*ends("sep_token", "cls_token"))
    elif kind in ("Roberta", "MPNet"):
        tokenizer.post_processor = processors.RobertaProcessing(*ends("sep_token", "cls_token"))
    elif wanted := [
        n for n in ("bos_token", "eos_token") if options.get(f"add_{n}") and options.get(n)
    ]:
        first, last = ([options[n]] if n in wanted else [] for n in ("bos_token", "eos_token"))
        one, other = [*first, "$A", *last], [f"{part}:1" for part in (*first, "$B", *last)]
        tokenizer.post_processor = processors.TemplateProcessing(
            one, one + other, list(set(ends(*wanted)))
        )
