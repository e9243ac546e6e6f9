"""Tokenizers and chat templates."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxnn._core import checks
from jaxnn._core.padded import Padded, pad
from jaxnn._core.types import Inputs, Json, Unchecked
from jaxnn.hub._family import Config
from jaxnn.hub._source import Source, library, parsed

TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_GENERATION = "generation_config.json"
_ADDED = "added_tokens.json"
_VOCABULARIES = "vocab.txt", "vocab.json", "merges.txt"
FILES = TOKENIZER, _SETTINGS, _SPECIAL, _TEMPLATE, _GENERATION, _ADDED, *_VOCABULARIES


def read_files(source: Source) -> dict[str, bytes]:
    files = source.contents(TOKENIZER) or source.contents(*_VOCABULARIES, _ADDED)
    return files | source.contents(_SETTINGS, _SPECIAL, _TEMPLATE, _GENERATION)


def settings(files: Mapping[str, bytes]) -> dict[str, Json]:
    """With each special token as plain text."""
    both = {k: v for n in (_SPECIAL, _SETTINGS) for k, v in parsed(n, files.get(n, b"{}")).items()}
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in both.items()
    }


def stop_ids(config: Config, files: Mapping[str, bytes]) -> tuple[int, ...] | None:
    for_generation = parsed(_GENERATION, files.get(_GENERATION, b"{}")).get("eos_token_id")
    ids = np.ravel(
        config.get("eos_token_id", []) if for_generation is None else for_generation
    ).tolist()
    return tuple(i for i in ids if i is not None and i < config.get("vocab_size", np.inf)) or None


def read_tokenizer(config: Config, files: Mapping[str, bytes]) -> Unchecked:
    if not files.keys() & {TOKENIZER, "vocab.txt", "merges.txt"}:
        return None
    tokenizers, options = library("tokenizers"), settings(files)
    try:
        if TOKENIZER in files:
            tokenizer = tokenizers.Tokenizer.from_buffer(files[TOKENIZER])
        else:
            tokenizer = _from_vocabulary(config, files, options)
    except Exception as error:  # The library raises no narrower class.
        raise ValueError(f"its tokenizer's files are damaged: {error}") from error
    if isinstance(normalizer := tokenizer.normalizer, tokenizers.normalizers.BertNormalizer):
        # As in transformers, the settings outrank the tokenizer's own file.
        normalizer.lowercase = options.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = options.get("strip_accents", normalizer.strip_accents)
        chinese = options.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
        normalizer.handle_chinese_chars = chinese
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _from_vocabulary(config: Config, files: Mapping[str, bytes], options: Config) -> Unchecked:
    """Older checkpoints have only a list of word pieces, or byte pairs with their merges."""
    tokenizers = library("tokenizers")
    if "vocab.txt" in files:
        words = files["vocab.txt"].decode().removesuffix("\n").split("\n")
        made = tokenizers.BertWordPieceTokenizer({w.rstrip("\r"): i for i, w in enumerate(words)})
    else:
        lines = files["merges.txt"].decode().splitlines()
        merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        spaced = bool(options.get("add_prefix_space"))
        made = tokenizers.ByteLevelBPETokenizer(json.loads(files["vocab.json"]), merges, spaced)
    tokenizer = tokenizers.Tokenizer.from_str(made.to_str())
    if config.get("model_type") == "roberta":
        ends = [(token, tokenizer.token_to_id(token)) for token in ("</s>", "<s>")]
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(*ends)
    named = [
        value for key, value in options.items() if key.endswith("_token") and type(value) is str
    ]
    usual = ["<|endoftext|>", "<s>", "</s>", "<pad>", "<mask>"] if "merges.txt" in files else []
    tokenizer.add_special_tokens([t for t in named + usual if tokenizer.token_to_id(t) is not None])
    added = {i: {"content": text} for text, i in json.loads(files.get(_ADDED, b"{}")).items()}
    added |= {int(i): token for i, token in options.get("added_tokens_decoder", {}).items()}
    tokenizer.add_tokens([tokenizers.AddedToken(**added[i]) for i in sorted(added)])
    return tokenizer


def as_texts(name: str, texts: Unchecked) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts:
        raise ValueError(f"{name} is empty.")
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{i}] must be text, but is {text!r}.")
    return texts


def encode(
    tokenizer: Unchecked,
    texts: list[str],
    pairs: Sequence[str] | None,
    limit: int | None,
    truncate: bool,
    special: bool = True,
) -> tuple[Padded, Padded]:
    """The ids, and which of a pair's texts each belongs to."""
    if pairs is not None and len(pairs := as_texts("pairs", pairs)) != len(texts):
        raise ValueError(f"there are {len(texts)} texts, but {len(pairs)} pairs.")
    inputs = texts if pairs is None else list(zip(texts, pairs, strict=True))
    checks.flag("truncate", truncate)
    rows = tokenizer.encode_batch(inputs, add_special_tokens=special)
    if limit and (long := [i for i, row in enumerate(rows) if len(row) > limit]):
        if not truncate:
            advice = " Pass truncate=True to cut it." if special else ""
            raise ValueError(
                f"text {long[0]} has {len(rows[long[0]])} tokens, but the model takes at most "
                f"{limit}.{advice}"
            )
        cutter = type(tokenizer).from_str(tokenizer.to_str())  # The user's own stays as it is.
        cutter.enable_truncation(limit)
        rows = cutter.encode_batch(inputs)
    ids, types = ([np.array(getattr(r, n), np.int32) for r in rows] for n in ("ids", "type_ids"))
    return pad(ids), pad(types)


def as_rows(ids: Inputs) -> list[list[int]]:
    ids = ids["ids"] if isinstance(ids, Mapping) else ids
    if isinstance(ids, Padded):
        ids = [
            row[:n] for row, n in zip(np.asarray(ids.values), np.asarray(ids.lengths), strict=True)
        ]
    rows = [np.asarray(row) for row in ids]
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise TypeError("decode takes rows of ids, such as [[3, 1, 4]], and gives a text for each.")
    return [row.tolist() for row in rows]


def rendered(conversations: Unchecked, files: Mapping[str, bytes]) -> list[str]:
    options = settings(files)
    text = files[_TEMPLATE].decode() if _TEMPLATE in files else options.get("chat_template")
    if isinstance(text, list):
        text = next((each["template"] for each in text if each["name"] == "default"), None)
    if not text:
        raise ValueError("the checkpoint has no chat template. Use encode.")
    conversations = list(conversations)
    if conversations and isinstance(conversations[0], Mapping):
        conversations = [conversations]
    for messages in conversations or [[]]:
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise TypeError(
                'a conversation is a list such as [{"role": "user", "content": "Hello"}], but got '
                f"{messages!r}."
            )
    tokens = {key: value for key, value in options.items() if key.endswith("_token") and value}
    try:
        template = _sandboxed(text)
        return [
            template.render(
                tokens, messages=each, add_generation_prompt=each[-1]["role"] != "assistant"
            )
            for each in conversations
        ]
    except library("jinja2").TemplateError as error:
        raise ValueError(f"the chat template failed: {error}") from error


def _sandboxed(text: str) -> Unchecked:
    """The template, with the helpers that transformers gives one."""

    def refuse(message: str) -> None:
        raise library("jinja2").TemplateError(message)

    environment = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    # The tag `generation` only marks the assistant's words, so an empty scope can take its place.
    return environment.from_string(re.sub(r"({%[-+]?\s*(?:end)?)generation\b", r"\1with", text))
