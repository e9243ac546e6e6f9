"""Converts texts to token ids and back, with a tokenizer from the `tokenizers` library.

A batch of token ids is a `Padded`, which holds padded sequences with their lengths.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxnn._core.padded import Padded, pad

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

# The spaces before punctuation and contractions, which transformers removes if a tokenizer's
# config sets `clean_up_tokenization_spaces`.
_EXTRA_SPACES = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)| (') ")
_PLACEHOLDER_IDS = (-1, -100)  # These mark positions without a token, such as ignored labels.


def as_text_list(argument_name: str, texts: Iterable[str]) -> list[str]:
    """Returns a non-empty list of strings, given either one string or an iterable of strings."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts:
        raise ValueError(f"{argument_name} is empty.")
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{argument_name}[{i}] must be a string, but is {text!r}.")
    return texts


def encode(
    tokenizer: Tokenizer,
    texts: list[str],
    pairs: Iterable[str] | None,
    max_length: int | None,
    truncate_to: int | None,
    get_truncation_side: Callable[[], str],
) -> tuple[Padded, Padded]:
    """Returns the token ids, and the token types that tell the two texts of a pair apart.

    Args:
        tokenizer: The tokenizer, which is not modified.
        texts: The texts.
        pairs: A second text for each of `texts`, or None.
        max_length: The model's limit in tokens. A text that is longer after truncation is an error.
        truncate_to: The number of tokens to cut each text to, or None to cut nothing.
        get_truncation_side: Returns `"left"` or `"right"`. It may parse a large file, so it is only
            called if a text needs cutting.
    """
    inputs: list[Any] = texts
    if pairs is not None:
        pairs = as_text_list("pairs", pairs)
        if len(pairs) != len(texts):
            raise ValueError(f"there are {len(texts)} texts, but {len(pairs)} pairs.")
        inputs = list(zip(texts, pairs, strict=True))
    encodings = tokenizer.encode_batch(inputs)
    if truncate_to and max(map(len, encodings)) > truncate_to:
        # With no room for the text, the tokenizer would drop all of it or cut nothing.
        num_special = tokenizer.num_special_tokens_to_add(pairs is not None)
        if truncate_to <= num_special:
            raise ValueError(
                f"max_length={truncate_to} leaves no room beside the {num_special} special tokens."
            )
        truncating_tokenizer = copy_tokenizer(tokenizer)
        truncating_tokenizer.enable_truncation(truncate_to, direction=get_truncation_side())
        encodings = truncating_tokenizer.encode_batch(inputs)
    check_lengths(encodings, max_length, advice=" Pass truncate=True to cut it.")
    ids = [np.array(encoding.ids, np.int32) for encoding in encodings]
    types = [np.array(encoding.type_ids, np.int32) for encoding in encodings]
    return pad(ids), pad(types)


def copy_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    copy = type(tokenizer).from_str(tokenizer.to_str())
    copy.encode_special_tokens = tokenizer.encode_special_tokens  # `to_str` omits this flag.
    return copy


def check_lengths(encodings: Sequence[Encoding], max_length: int | None, advice: str = "") -> None:
    """Raises if a text has more than `max_length` tokens. `advice` is appended to the message."""
    for i, encoding in enumerate(encodings):
        if max_length and len(encoding) > max_length:
            raise ValueError(
                f"text {i} has {len(encoding)} tokens, but the model takes at most "
                f"{max_length}.{advice}"
            )


def decode(tokenizer: Tokenizer, ids: object, *, clean_up_spaces: bool) -> list[str]:
    """Returns the text of each sequence of ids, without special tokens and placeholder ids."""
    rows = [[i for i in row if i not in _PLACEHOLDER_IDS] for row in _as_id_lists(ids)]
    # The tokenizer would silently skip an unknown id.
    for i in sorted({i for row in rows for i in row}):
        if not 0 <= i < 2**32 or tokenizer.id_to_token(i) is None:
            raise ValueError(f"the tokenizer has no token for the id {i}.")
    texts = list(tokenizer.decode_batch(rows, skip_special_tokens=True))
    # Byte-pair encoding preserves a text's original spaces, so transformers skips the clean-up.
    if clean_up_spaces and type(tokenizer.model).__name__ != "BPE":
        return [_EXTRA_SPACES.sub(r"\1", text) for text in texts]
    return texts


def _as_id_lists(ids: Any) -> list[list[int]]:
    """Converts a `Padded`, a 2-D array, nested lists or `{"ids": ...}` to lists without padding."""
    ids = ids["ids"] if isinstance(ids, Mapping) else ids
    if isinstance(ids, Padded):
        values, lengths = np.asarray(ids.values), np.asarray(ids.lengths)
        ids = [row[:length] for row, length in zip(values, lengths, strict=True)]
    rows = [np.asarray(row) for row in ids]
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise TypeError("decode() takes one sequence of ids per text, such as [[3, 1, 4]].")
    return [row.tolist() for row in rows]
