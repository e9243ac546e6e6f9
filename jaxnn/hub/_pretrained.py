"""`Pretrained`: a published model with its params, and the way from raw data to its inputs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.errors import error_prefix
from jaxnn._core.padded import Padded, pad
from jaxnn._core.types import Inputs, Json, Params, State, Unchecked
from jaxnn._model.layer import Layer
from jaxnn.hub import (
    _audio,
    _chat,
    _config,
    _generating,
    _heads,
    _images,
    _sentences,
    _text,
    _tokenizer,
)
from jaxnn.hub._families import FAMILIES
from jaxnn.hub._family import Config, Family, Names
from jaxnn.hub._source import Source

Conversations = Sequence[Sequence[Mapping[str, Json]]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """What is needed to write a model back as it came."""

    source: str
    family: Family
    head: str
    files: dict[str, bytes]  # The small ones, such as the tokenizer's.
    pooler: dict[str, np.ndarray]  # Unused here, but a part of the body for transformers.
    fresh: frozenset[str]  # The paths of the params that are not the checkpoint's.
    weights_at: Source | None = None  # None: they were drawn afresh.

    def build(self, config: Config) -> Layer:
        complete = _config.completed(config, self.family)
        if self.head == "embedding" and _sentences.MODULES in self.files:
            return _sentences.build(self.family.build(complete, "features"), self.files)
        model = self.family.build(complete, self.head)
        return _heads.for_head(model, self.head, config.get("problem_type"))

    def tokenizer(self, config: Config) -> Unchecked:
        """None if there are no files for one. It raises if they ask for what is not built."""
        is_own = self.family not in FAMILIES.values()
        if (tokenizer := _tokenizer.build(config, self.files, is_own_family=is_own)) is not None:
            _sentences.set_the_case(tokenizer, self.files)
        return tokenizer

    def usual_length(self, config: Config) -> int | None:
        """The tokenizer's, which may be below what the model takes."""
        options = _tokenizer.settings(config, self.files)
        return int(options.get("model_max_length") or options.get("max_len") or 0) or None

    def names(self, config: Config) -> Names:
        of_family = self.family.names(_config.completed(config, self.family), self.head)
        return {**of_family, **_sentences.names(self.files)}

    def max_length(self, config: Config) -> int | None:
        complete, of_family = _config.completed(config, self.family), self.family.max_length
        limits = [
            of_family(complete) if of_family else None,
            _sentences.max_length(self.files, self.usual_length(config)),
        ]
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
        tokenizer: A `tokenizers.Tokenizer`, or None if the checkpoint has none that is built.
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

    @property
    def start(self) -> tuple[int, ...] | None:
        """The ids that an encoder-decoder's text begins with, and otherwise None.

        Whisper's second id is the language, which is English unless the checkpoint says otherwise.
        From `start[:1]`, the options in `generation` find the language from the sound.
        """
        return _generating.start_ids(self._complete, self._origin.files)

    @property
    def generation(self) -> dict[str, Json]:
        """The checkpoint's own options for `generate`, with `stop`. Sampling needs a `key` too.

        Raises:
            ValueError: It asks for what is not built, such as a beam search.
        """
        stop = {} if self.stop is None else {"stop": self.stop}
        return _generating.options(self._complete, self._origin.files) | stop

    @property
    def _complete(self) -> Config:
        return _config.completed(self.config, self._origin.family)

    def encode(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, *, truncate: bool = False
    ) -> Inputs:
        """The model's inputs for these texts, with its special tokens.

        Args:
            texts: A list of texts.
            pairs: A second text for each, such as the passage for a question.
            truncate: Whether to cut what is longer than the model or its tokenizer is meant for.
                Otherwise a text that the model cannot take raises.

        Returns:
            The ids as a `Padded`. For pairs, a model that tells the two texts apart takes
            `{"ids": ..., "types": ...}`.
        """
        origin, tokenizer = self._origin, self._tokenizer()
        texts = _sentences.with_prompt(_text.as_texts("texts", texts), origin.files)
        limit = origin.max_length(self.config)
        usual = None if _sentences.MODULES in origin.files else origin.usual_length(self.config)
        most = checks.flag("truncate", truncate) and min(filter(None, (limit, usual)), default=0)
        side = functools.partial(_tokenizer.truncation_side, self.config, origin.files)
        ids, types = _text.encode(tokenizer, texts, pairs, limit, (most, side) if most else None)
        kinds = self._complete.get("type_vocab_size")
        if pairs is None or not kinds:
            return ids
        return {"ids": ids, "types": Padded(types.values * (kinds > 1), types.lengths)}

    def chat(
        self,
        conversations: Conversations,
        *,
        tools: Sequence[Mapping[str, Json]] | None = None,
        continue_last: bool = False,
    ) -> Padded:
        """The ids of each conversation in the model's own template, ready for its reply.

        Args:
            conversations: Each is a list of `{"role": ..., "content": ...}`. One that ends with the
                assistant's turn is left closed.
            tools: The JSON schemas of the functions that the assistant may call.
            continue_last: Leaves the last message open, for the model to go on with it.
        """
        render = _chat.renderer(self.config, self._origin.files, tools)
        texts = [
            _chat.left_open(render, messages)
            if checks.flag("continue_last", continue_last)
            else render(messages, messages[-1]["role"] != "assistant")
            for messages in _chat.as_conversations(conversations)
        ]
        return pad([np.array(row.ids, np.int32) for row in self._encoded_chats(texts)])

    def examples(
        self, conversations: Conversations, *, tools: Sequence[Mapping[str, Json]] | None = None
    ) -> tuple[Padded, Padded, np.ndarray]:
        """`(x, y, weights)` for `fit`, in which only the assistant's turns and their ends count.

        Raises:
            ValueError: A conversation has no such turn, or the template does not show where it is.
        """
        render = _chat.renderer(self.config, self._origin.files, tools)
        every = _chat.as_conversations(conversations)
        rows = self._encoded_chats([render(messages, False) for messages in every])
        tags = [token.content for token in self._tokenizer().get_added_tokens_decoder().values()]
        weights = []
        for i, (messages, row) in enumerate(zip(every, rows, strict=True)):
            with error_prefix(f"conversation {i}"):
                spans = list(_chat.assistant_spans(render, messages, tags))
                if not spans:
                    raise ValueError("it has no turn of the assistant's.")
            weights.append(_chat.tokens_within(row, spans)[1:])
        ids = [np.array(row.ids, np.int32) for row in rows]
        return pad([row[:-1] for row in ids]), pad([row[1:] for row in ids]), pad(weights).values

    def _encoded_chats(self, texts: list[str]) -> list[Unchecked]:
        rows = list(self._tokenizer().encode_batch(texts, add_special_tokens=False))
        _text.refuse_long(rows, self._origin.max_length(self.config))
        return rows

    def decode(self, ids: Inputs) -> list[str]:
        """The text of each row of a `Padded`, an array or a list, without special tokens.

        The marks -1 and -100 are skipped. Any other id that the tokenizer lacks raises.
        """
        options = _tokenizer.settings(self.config, self._origin.files)
        cleans_up = bool(options.get("clean_up_tokenization_spaces"))
        return _text.decode(self._tokenizer(), ids, cleans_up=cleans_up)

    def prepare_audio(self, waves: Sequence[Unchecked], rate: int) -> np.ndarray:
        """What the encoder of a speech model takes, of shape `(waves, frames, features)`.

        Args:
            waves: Arrays of shape `(samples,)` or `(samples, channels)`, with floats from -1 to 1
                or a WAV file's integers. One that is longer than the model takes raises.
            rate: Their samples a second. They are resampled to the model's.
        """
        return _audio.prepare(waves, rate, self._origin.files)

    def prepare(self, images: Sequence[Unchecked]) -> np.ndarray:
        """Resizes, crops and normalizes images as the checkpoint expects.

        Args:
            images: Paths, Pillow images, or arrays of integers from 0 to 255 with the channels
                last. Their sizes may differ. An image is turned as its EXIF data says, and what is
                transparent becomes white.

        Returns:
            An array of shape `(images, height, width, channels)`.
        """
        origin = self._origin
        return _images.prepare(images, _images.recipe(self.config, origin.family, origin.files))

    def _tokenizer(self) -> Unchecked:
        if self.tokenizer is None:
            with error_prefix(self._origin.source):
                self._origin.tokenizer(self.config)  # It raises if a setting was refused.
            raise ValueError(
                f"{self._origin.source} has no tokenizer.json, vocab.txt, or vocab.json with "
                "merges.txt. Give it a tokenizers.Tokenizer with dataclasses.replace."
            )
        return self.tokenizer


@dataclasses.dataclass(frozen=True, eq=False)
class _Rest:
    """All of a `Pretrained` but its arrays."""

    fields: dict[str, Unchecked]


# So that `hub.init` works under `jax.eval_shape`.
jax.tree_util.register_pytree_node(
    Pretrained,
    lambda p: ((p.params, p.state), _Rest(vars(p) | {"params": None, "state": None})),
    lambda rest, arrays: Pretrained(**rest.fields | {"params": arrays[0], "state": arrays[1]}),
)
