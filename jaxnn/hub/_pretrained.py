"""`Pretrained`, which holds a loaded model and turns text, images and audio into its inputs.

Token ids are returned as a `Padded`, which holds a batch of padded sequences with their lengths.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.errors import error_prefix
from jaxnn._core.padded import Padded, pad
from jaxnn._core.types import ArrayLike, FilePath, Json, MaybeNone, Params, PyTree, State
from jaxnn._model.fields import hide_private_fields
from jaxnn._model.layer import Layer
from jaxnn.hub import (
    _audio,
    _chat,
    _config,
    _generation_config,
    _images,
    _sentence_transformers,
    _text,
    _tokenizer,
)
from jaxnn.hub._origin import Origin
from jaxnn.hub._source import UnsupportedSettingError
from jaxnn.hub.family import Config

if TYPE_CHECKING:
    from PIL.Image import Image
    from tokenizers import Encoding, Tokenizer

Message: TypeAlias = Mapping[str, Any]
# Several conversations, or a single one. A conversation read from Parquet is an array of messages.
Conversations: TypeAlias = Iterable[Sequence[Message] | np.ndarray] | Sequence[Message]


@hide_private_fields
@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """A pretrained model with its params and preprocessing, as `hub.load` and `hub.init` return it.

    Pass its `model` and `params` to any function of jaxnn, such as `fit` or `generate`. Its methods
    convert text, images and audio to the model's inputs. A `Pretrained` is immutable. Use
    `dataclasses.replace` to get a copy with new params.

    Attributes:
        model: The model, which is an ordinary jaxnn layer.
        params: The model's parameters.
        state: The model's running statistics, such as those of batch norm.
        config: The checkpoint's `config.json`, updated for the head (task) that was requested.
        labels: The names of a classifier's classes, or None for other models.
        stop: The token ids that end a text, for the `stop` argument of `generate`.
        tokenizer: The tokenizer, or None if the checkpoint has none that jaxnn supports.

    >>> from jaxnn import hub
    >>> config = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 10}
    >>> pretrained = hub.init(config, key=jax.random.key(0), classes=["bad", "good"])
    >>> pretrained.labels
    ('bad', 'good')
    >>> pretrained.model.apply(pretrained.params, [[3, 1, 4]]).shape
    (1, 2)
    """

    model: Layer
    params: Params
    state: State
    config: dict[str, Any]
    labels: Sequence[str] | MaybeNone  # `MaybeNone` is None, but needs no check by the caller.
    stop: Sequence[int] | None
    tokenizer: Tokenizer | MaybeNone
    _origin: Origin  # The architecture, the head, and the checkpoint's files other than weights.

    def __repr__(self) -> str:
        return f"Pretrained({self._origin.source_name!r}, head={self._origin.head!r})"

    @property
    def start(self) -> tuple[int, ...] | MaybeNone:
        """The token ids that an encoder-decoder's output begins with, or None for other models.

        Whisper's second id is the language, which is English unless the checkpoint sets another.
        To detect the language from the audio, call `generate` with only `start[:1]` as the start of
        the output, and with the options in the property `generation`.
        """
        return _generation_config.get_start_ids(self._full_config, self._origin.files)

    @property
    def generation(self) -> dict[str, Any]:
        """The checkpoint's keyword arguments for `generate`, including `stop`.

        If they turn on sampling, also pass a `key` to `generate`.

        Raises:
            ValueError: The checkpoint has an unsupported setting, such as beam groups.
        """
        stop = {} if self.stop is None else {"stop": self.stop}
        return _generation_config.get_options(self._full_config, self._origin.files) | stop

    @property
    def _full_config(self) -> Config:
        """The config, with the architecture's defaults for the keys that it omits."""
        return _config.fill_defaults(self.config, self._origin.family)

    @property
    def _variables(self) -> dict[str, PyTree]:
        """The params and the state in one tree, whose paths are those of a `TensorMapping`."""
        return {"params": self.params, "state": self.state}

    @overload
    def encode(
        self,
        texts: Iterable[str],
        pairs: None = None,
        *,
        truncate: bool = False,
        max_length: int | np.integer | None = None,
    ) -> Padded: ...

    @overload
    def encode(
        self,
        texts: Iterable[str],
        pairs: Iterable[str] | None,
        *,
        truncate: bool = False,
        max_length: int | np.integer | None = None,
    ) -> Padded | dict[str, Padded]: ...

    def encode(
        self,
        texts: Iterable[str],
        pairs: Iterable[str] | None = None,
        *,
        truncate: bool = False,
        max_length: int | np.integer | None = None,
    ) -> Padded | dict[str, Padded]:
        """Tokenizes texts into the model's inputs, and adds the model's special tokens.

        Args:
            texts: The texts.
            pairs: A second text for each of `texts`, such as the passage for a question.
            truncate: Whether to cut each text to the length limit of the model or its tokenizer.
                Otherwise a text that is too long for the model raises.
            max_length: The number of tokens, including the special ones, to which a longer text or
                pair is cut. Shorter texts are not padded to it.

        Returns:
            The token ids, as a `Padded` of shape `(texts, time)`. With `pairs`, a model that has
            token types gets `{"ids": ..., "types": ...}`, where `types` tells the two texts apart.

        >>> from jaxnn import hub
        >>> bert = hub.load("distilbert/distilbert-base-uncased")  # doctest: +SKIP
        >>> ids = bert.encode(["Hello world", "Hi"])  # doctest: +SKIP
        >>> ids.values.tolist(), ids.lengths.tolist()  # doctest: +SKIP
        ([[101, 7592, 2088, 102], [101, 7632, 102, 0]], [4, 3])
        """
        origin, tokenizer = self._origin, self._require_tokenizer()
        texts = _text.as_text_list("texts", texts)
        # A sentence-transformers checkpoint may define a prefix, such as "query: ".
        texts = _sentence_transformers.prepend_prompt(texts, origin.files)
        model_limit = origin.get_max_length(self.config)
        limits = [checks.optional_integer("max_length", max_length)]
        if checks.flag("truncate", truncate):
            limits.append(model_limit)
            # `MODULES_FILE` marks sentence-transformers, whose limit covers the tokenizer too.
            if _sentence_transformers.MODULES_FILE not in origin.files:
                limits.append(origin.get_tokenizer_max_length(self.config))
        truncate_to = min(filter(None, limits), default=None)
        get_truncation_side = functools.partial(
            _tokenizer.get_truncation_side, self.config, origin.files
        )
        ids, types = _text.encode(
            tokenizer, texts, pairs, model_limit, truncate_to, get_truncation_side
        )

        num_types = self._full_config.get("type_vocab_size")
        if pairs is None or not num_types:
            return ids
        # A model with a single token type takes zeros, whatever the tokenizer gives.
        type_ids = types.values if num_types > 1 else np.zeros_like(types.values)
        return {"ids": ids, "types": Padded(type_ids, types.lengths)}

    def chat(
        self,
        conversations: Conversations,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        continue_last: bool = False,
    ) -> Padded:
        """Formats conversations with the model's chat template, as prompts for `generate`.

        The chat template is the checkpoint's rule for writing a list of messages as one text.

        Args:
            conversations: Each is a list of `{"role": ..., "content": ...}` messages. The tokens
                that open the assistant's reply are appended, unless the assistant spoke last.
            tools: The JSON schemas of the functions that the assistant may call.
            continue_last: Whether to leave the last message open, so that the model continues it.

        Returns:
            The token ids, as a `Padded` of shape `(conversations, time)`.

        >>> from jaxnn import hub
        >>> smol = hub.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> prompts = smol.chat([[{"role": "user", "content": "Hi"}]])  # doctest: +SKIP
        >>> smol.decode(prompts)[0].splitlines()[-3:]  # doctest: +SKIP
        ['user', 'Hi', 'assistant']
        """
        render = _chat.make_renderer(self.config, self._origin.files, tools)
        texts = []
        for messages in _chat.as_conversations(conversations):
            if checks.flag("continue_last", continue_last):
                texts.append(_chat.render_with_last_message_open(render, messages))
            else:
                needs_reply = messages[-1]["role"] != "assistant"
                texts.append(render(messages, add_generation_prompt=needs_reply))
        return pad([np.array(encoding.ids, np.int32) for encoding in self._encode_chats(texts)])

    def examples(
        self, conversations: Conversations, *, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> tuple[Padded, Padded, np.ndarray]:
        """Turns conversations into data for `fit` that trains only on the assistant's turns.

        Args:
            conversations: Each is a list of `{"role": ..., "content": ...}` messages.
            tools: The JSON schemas of the functions that the assistant may call.

        Returns:
            `(x, y, weights)`, each of shape `(conversations, time)`. `x` is the token ids, and `y`
            is the token that follows each. `weights` is True where `y` belongs to an assistant's
            turn, including the tokens that end the turn.

        Raises:
            ValueError: A conversation has no assistant turn, or the turn cannot be located in the
                template's output.

        >>> from jaxnn import hub
        >>> chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]
        >>> smol = hub.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> x, y, weights = smol.examples([chat])  # doctest: +SKIP
        >>> smol.decode([y.values[weights]])[0].strip()  # doctest: +SKIP
        'Hello!'
        """
        render = _chat.make_renderer(self.config, self._origin.files, tools)
        chats = _chat.as_conversations(conversations)
        texts = [render(messages, add_generation_prompt=False) for messages in chats]
        encodings = self._encode_chats(texts)
        added_tokens = self._require_tokenizer().get_added_tokens_decoder().values()
        added_texts = [token.content for token in added_tokens]
        weights = []
        for i, (messages, encoding) in enumerate(zip(chats, encodings, strict=True)):
            with error_prefix(f"conversation {i}"):
                spans = list(_chat.find_assistant_spans(render, messages, added_texts))
                if not spans:
                    raise ValueError("there is no assistant turn to train on.")
            weights.append(_chat.get_token_mask(encoding, spans)[1:])  # Shifted to line up with y.
        ids = [np.array(encoding.ids, np.int32) for encoding in encodings]
        return pad([row[:-1] for row in ids]), pad([row[1:] for row in ids]), pad(weights).values

    def _encode_chats(self, texts: list[str]) -> list[Encoding]:
        """Tokenizes the chat template's outputs, which already contain their special tokens."""
        encodings = list(self._require_tokenizer().encode_batch(texts, add_special_tokens=False))
        _text.check_lengths(encodings, self._origin.get_max_length(self.config))
        return encodings

    def decode(self, ids: Padded | Mapping[str, Padded] | ArrayLike) -> list[str]:
        """Converts token ids to text, and leaves out special tokens.

        Args:
            ids: A `Padded` or an array of shape `(texts, time)`, a list of id sequences, or a dict
                from the method `encode`. The placeholder ids -1 and -100 are skipped. Any other id
                that is not in the vocabulary raises.

        Returns:
            One text for each sequence.

        >>> from jaxnn import hub
        >>> bert = hub.load("distilbert/distilbert-base-uncased")  # doctest: +SKIP
        >>> bert.decode([[101, 7592, 2088, 102]])  # doctest: +SKIP
        ['hello world']
        """
        settings = _tokenizer.get_settings(self.config, self._origin.files)
        clean_up_spaces = bool(settings.get("clean_up_tokenization_spaces"))
        return _text.decode(self._require_tokenizer(), ids, clean_up_spaces=clean_up_spaces)

    def prepare_audio(
        self, waves: Sequence[ArrayLike] | np.ndarray | jax.Array, rate: int | np.integer
    ) -> np.ndarray:
        """Converts waveforms to the log-mel spectrograms that a speech model's encoder takes.

        Args:
            waves: Arrays of shape `(samples,)` or `(samples, channels)`, with floats from -1 to 1
                or a WAV file's integers. A waveform that is too long for the model raises.
            rate: The sample rate in hertz. The waveforms are resampled to the model's rate.

        Returns:
            An array of shape `(waves, frames, features)`.

        >>> from jaxnn import hub
        >>> one_second = np.zeros(44_100)
        >>> whisper = hub.load("openai/whisper-tiny")  # doctest: +SKIP
        >>> whisper.prepare_audio([one_second], rate=44_100).shape  # doctest: +SKIP
        (1, 3000, 80)
        """
        return _audio.prepare(waves, rate, self._origin.files)

    def prepare(
        self, images: Iterable[FilePath | Image | ArrayLike] | FilePath | Image
    ) -> np.ndarray:
        """Resizes, crops and normalizes images as the checkpoint expects.

        Args:
            images: Paths, Pillow images, or arrays of integers from 0 to 255 with the channels
                last. Their sizes may differ. Each image is rotated according to its EXIF data, and
                transparent pixels become white.

        Returns:
            An array of shape `(images, height, width, channels)`.

        >>> from jaxnn import hub
        >>> image = np.zeros((480, 640, 3), np.uint8)
        >>> resnet = hub.load("timm/resnet18.a1_in1k")  # doctest: +SKIP
        >>> resnet.prepare([image]).shape  # doctest: +SKIP
        (1, 224, 224, 3)
        """
        transform = _images.get_transform(self.config, self._origin.family, self._origin.files)
        return _images.prepare(images, transform)

    def _require_tokenizer(self) -> Tokenizer:
        """Returns the tokenizer, or raises an error that says why there is none."""
        if self.tokenizer is None:
            with error_prefix(self._origin.source_name):
                self._origin.build_tokenizer(self.config)  # Raises for an unsupported setting.
            raise ValueError(
                f"{self._origin.source_name} has no tokenizer.json, vocab.txt, or vocab.json with "
                "merges.txt. Give it a tokenizers.Tokenizer with dataclasses.replace."
            )
        return self.tokenizer


def make_pretrained(
    origin: Origin,
    config: dict[str, Json],
    labels: tuple[str, ...] | None,
    model: Layer,
    params: Params,
    state: State,
) -> Pretrained:
    """Returns a `Pretrained` with the tokenizer and stop ids that the checkpoint's files define."""
    full_config = _config.fill_defaults(config, origin.family)
    stop = _generation_config.get_stop_ids(full_config, origin.files)
    tokenizer = None
    # The model is useful without a tokenizer, so defer this error until `encode` needs one.
    with contextlib.suppress(UnsupportedSettingError):
        tokenizer = origin.build_tokenizer(config)
    return Pretrained(model, params, state, config, labels, stop, tokenizer, origin)


@dataclasses.dataclass(frozen=True, eq=False)
class _StaticFields:
    """The fields of a `Pretrained` that hold no arrays, in a wrapper that is hashed by identity."""

    fields: dict[str, Any]


def _flatten(pretrained: Pretrained) -> tuple[tuple[Params, State], _StaticFields]:
    static = _StaticFields(vars(pretrained) | {"params": None, "state": None})
    return (pretrained.params, pretrained.state), static


def _unflatten(static: _StaticFields, children: tuple[Params, State]) -> Pretrained:
    params, state = children
    return Pretrained(**static.fields | {"params": params, "state": state})


# `Pretrained` is a pytree, so that `hub.init` works under `jax.eval_shape`.
jax.tree_util.register_pytree_node(Pretrained, _flatten, _unflatten)
