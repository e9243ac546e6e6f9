"""`Pretrained`: a published model with its params, and the way from raw data to its inputs."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs, Json, Params, State, Unchecked
from jaxnn._model.layer import Layer
from jaxnn.hub import _config, _images, _sentences, _text
from jaxnn.hub._family import Config, Family, Names


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """What is needed to write a model back as it came."""

    source: str
    family: Family
    head: str
    files: dict[str, bytes]  # The small ones, such as the tokenizer's.
    pooler: dict[str, np.ndarray]  # Unused here, but a part of the body for transformers.
    fresh: frozenset[str]  # The paths of the params that are not the checkpoint's.

    def build(self, config: Config) -> Layer:
        complete = _config.completed(config, self.family)
        if self.head == "embedding" and _sentences.MODULES in self.files:
            return _sentences.build(self.family.build(complete, "features"), self.files)
        return self.family.build(complete, self.head)

    def names(self, config: Config) -> Names:
        of_family = self.family.names(_config.completed(config, self.family), self.head)
        return {**of_family, **_sentences.names(self.files)}

    def max_length(self, config: Config) -> int | None:
        complete, of_family = _config.completed(config, self.family), self.family.max_length
        limits = [of_family(complete) if of_family else None, _sentences.max_length(self.files)]
        return min(filter(None, limits), default=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """What `hub.load` gives. For new params, use `dataclasses.replace`.

    Attributes:
        model: An ordinary layer.
        params: Its parameters.
        state: Its running statistics.
        config: The checkpoint's `config.json`, with the head that was asked for.
        labels: The names of a classifier's classes, and otherwise None.
        stop: The ids that end a text, for `generate`.
        tokenizer: A `tokenizers.Tokenizer`, or None if the checkpoint has none.
    """

    model: Layer
    params: Params
    state: State
    config: dict[str, Json]
    labels: tuple[str, ...] | None
    stop: tuple[int, ...] | None
    tokenizer: Unchecked
    _origin: Origin

    def __repr__(self) -> str:
        return f"Pretrained({self._origin.source!r}, head={self._origin.head!r})"

    def encode(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, *, truncate: bool = False
    ) -> Inputs:
        """The model's inputs for these texts, with its special tokens.

        Args:
            texts: A list of texts.
            pairs: A second text for each, such as the passage for a question.
            truncate: Whether to cut what is too long for the model. Otherwise that raises.

        Returns:
            The ids as a `Padded`. For pairs, a model that tells the two texts apart takes
            `{"ids": ..., "types": ...}`.
        """
        texts = _sentences.prepared(_text.as_texts("texts", texts), self._origin.files)
        limit = self._origin.max_length(self.config)
        ids, types = _text.encode(self._tokenizer(), texts, pairs, limit, truncate)
        kinds = _config.completed(self.config, self._origin.family).get("type_vocab_size")
        if pairs is None or not kinds:
            return ids
        return {"ids": ids, "types": Padded(types.values * (kinds > 1), types.lengths)}

    def chat(self, conversations: Sequence[Sequence[Mapping[str, str]]]) -> Padded:
        """The ids of each conversation in the model's own template, ready for its reply.

        A conversation is a list of `{"role": ..., "content": ...}`. One that ends with the
        assistant's turn is left closed, as for training.
        """
        texts = _text.rendered(conversations, self._origin.files)
        limit = self._origin.max_length(self.config)
        return _text.encode(self._tokenizer(), texts, None, limit, False, special=False)[0]

    def decode(self, ids: Inputs) -> list[str]:
        """The text of each row of a `Padded`, an array or a list, without special tokens."""
        return list(self._tokenizer().decode_batch(_text.as_rows(ids), skip_special_tokens=True))

    def prepare(self, images: Sequence[Unchecked]) -> np.ndarray:
        """Resizes, crops and normalizes images as the checkpoint expects.

        Args:
            images: Paths, Pillow images, or arrays of integers from 0 to 255 with the channels
                last. Their sizes may differ.

        Returns:
            An array of shape `(images, height, width, channels)`.
        """
        origin = self._origin
        return _images.prepare(images, _images.recipe(self.config, origin.family, origin.files))

    def _tokenizer(self) -> Unchecked:
        if self.tokenizer is None:
            raise ValueError(
                f"{self._origin.source} has no tokenizer.json, vocab.txt, or vocab.json with "
                "merges.txt. Give it a tokenizers.Tokenizer with dataclasses.replace."
            )
        return self.tokenizer
