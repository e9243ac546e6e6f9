"""From texts to ids, and back."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxnn._core.padded import Padded, pad
from jaxnn._core.types import Inputs, Unchecked

# The spaces that `clean_up_tokenization_spaces` takes out.
_LOOSE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)| (') ")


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
    cut: tuple[int, Callable[[], str]] | None,
) -> tuple[Padded, Padded]:
    """The ids, and which of a pair's texts each belongs to. `cut` is a length and its side."""
    if pairs is not None and len(pairs := as_texts("pairs", pairs)) != len(texts):
        raise ValueError(f"there are {len(texts)} texts, but {len(pairs)} pairs.")
    inputs = texts if pairs is None else list(zip(texts, pairs, strict=True))
    rows = tokenizer.encode_batch(inputs)
    if cut and max(map(len, rows)) > cut[0]:
        cutter = copy_of(tokenizer)  # The user's own stays as it is.
        cutter.enable_truncation(cut[0], direction=cut[1]())
        rows = cutter.encode_batch(inputs)
    refuse_long(rows, limit, " Pass truncate=True to cut it.")
    ids, types = ([np.array(getattr(r, n), np.int32) for r in rows] for n in ("ids", "type_ids"))
    return pad(ids), pad(types)


def copy_of(tokenizer: Unchecked) -> Unchecked:
    copy = type(tokenizer).from_str(tokenizer.to_str())
    copy.encode_special_tokens = tokenizer.encode_special_tokens
    return copy


def refuse_long(rows: Sequence[Unchecked], limit: int | None, advice: str = "") -> None:
    for i, row in enumerate(rows):
        if limit and len(row) > limit:
            raise ValueError(
                f"text {i} has {len(row)} tokens, but the model takes at most {limit}.{advice}"
            )


def decode(tokenizer: Unchecked, ids: Inputs, *, cleans_up: bool) -> list[str]:
    rows = [[i for i in row if i not in (-1, -100)] for row in _as_rows(ids)]
    for i in sorted({i for row in rows for i in row}):
        if not 0 <= i < 2**32 or tokenizer.id_to_token(i) is None:
            raise ValueError(f"the tokenizer has no token for the id {i}.")
    texts = list(tokenizer.decode_batch(rows, skip_special_tokens=True))
    # Byte pairs keep a text's own spaces, so transformers leaves those alone too.
    if cleans_up and type(tokenizer.model).__name__ != "BPE":
        return [_LOOSE.sub(r"\1", text) for text in texts]
    return texts


def _as_rows(ids: Inputs) -> list[list[int]]:
    ids = ids["ids"] if isinstance(ids, Mapping) else ids
    if isinstance(ids, Padded):
        ids = [
            row[:n] for row, n in zip(np.asarray(ids.values), np.asarray(ids.lengths), strict=True)
        ]
    rows = [np.asarray(row) for row in ids]
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise TypeError("decode takes rows of ids, such as [[3, 1, 4]], and gives a text for each.")
    return [row.tolist() for row in rows]
