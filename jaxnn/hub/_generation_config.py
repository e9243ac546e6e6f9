"""Translates a checkpoint's `generation_config.json` into arguments for `jaxnn.generate`.

The argument `config` is the model's `config.json`, and `files` holds the contents of the
checkpoint's auxiliary files (all but the config and the weights), by name.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Json
from jaxnn.hub._languages import get_language_code
from jaxnn.hub._source import (
    AuxFiles,
    UnsupportedSettingError,
    check_known_settings,
    parse_settings,
)
from jaxnn.hub.family import Config

FILE = "generation_config.json"
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None}
_SUPPORTED_SETTINGS = {
    *_SAMPLING_DEFAULTS,
    "do_sample", "repetition_penalty", "suppress_tokens", "begin_suppress_tokens",
    "eos_token_id", "decoder_start_token_id", "forced_decoder_ids", "lang_to_id", "task_to_id",
    "is_multilingual", "no_timestamps_token_id", "language", "task",
    "num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size",
}  # fmt: skip
# These concern the output length (which the `steps` of `generate` sets), speed, or Whisper's
# timestamps.
_IGNORED_SETTINGS = {
    "bos_token_id", "pad_token_id", "transformers_version", "max_length", "max_new_tokens",
    "use_cache", "cache_implementation", "output_attentions", "output_hidden_states",
    "output_scores", "return_dict_in_generate",
    "alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id",
    "assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind",
    "num_assistant_tokens", "num_assistant_tokens_schedule",
}  # fmt: skip
# These are only supported with the value 1, at which they have no effect.
_NO_OP_AT_ONE = (
    "num_beam_groups",
    "num_return_sequences",
    "typical_p",
    "encoder_repetition_penalty",
)


def _get_settings(config: Config, files: AuxFiles) -> dict[str, Json]:
    """Returns the generation settings from their own file, or else from the model's config."""
    if FILE in files:
        return parse_settings(files, FILE)
    # These are passed on so that `get_options` rejects them.
    unsupported = (
        "bad_words_ids", "min_length", "encoder_no_repeat_ngram_size", "forced_bos_token_id",
        "forced_eos_token_id", "diversity_penalty", "exponential_decay_length_penalty",
    )  # fmt: skip
    keys = {*_SUPPORTED_SETTINGS, *_NO_OP_AT_ONE, *unsupported}
    return {key: value for key, value in config.items() if key in keys}


def get_stop_ids(config: Config, files: AuxFiles) -> tuple[int, ...] | None:
    """Returns the end-of-text ids that lie within the vocabulary, or None if there are none."""
    eos = _get_settings(config, files).get("eos_token_id")
    ids = np.ravel(config.get("eos_token_id", []) if eos is None else eos).tolist()
    return tuple(i for i in ids if i is not None and i < config.get("vocab_size", np.inf)) or None


def get_start_ids(config: Config, files: AuxFiles) -> tuple[int, ...] | None:
    """Returns the ids that an encoder-decoder's output begins with, or None for other models.

    For Whisper these are the start token, the language, the task and the "no timestamps" token.
    """
    settings = _get_settings(config, files)
    first_id = settings.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    if first_id is None or not config.get("is_encoder_decoder"):
        return None
    id_by_position = dict(settings.get("forced_decoder_ids") or [])
    if settings.get("is_multilingual") and settings.get("lang_to_id"):
        # Position 1 holds Whisper's language, and position 2 its task.
        id_by_position[1] = _get_language_id(settings, id_by_position.get(1))
        task = settings.get("task")
        if task or not id_by_position.get(2):
            id_by_position[2] = settings["task_to_id"][task or "transcribe"]
    forced_ids = [id_by_position[position] for position in sorted(id_by_position)]
    ids = [first_id, *(i for i in forced_ids if i is not None)]
    no_timestamps_id = settings.get("no_timestamps_token_id")
    if no_timestamps_id is not None and no_timestamps_id not in ids:
        ids.append(no_timestamps_id)
    return tuple(ids)


def _get_language_id(settings: Config, forced_id: int | None) -> int:
    """Returns Whisper's token for the `language` setting, or else `forced_id`, or else English."""
    language, language_ids = settings.get("language") or "", settings["lang_to_id"]
    token = f"<|{get_language_code(language or 'en')}|>"
    if token not in language_ids:
        raise ValueError(
            f"the checkpoint's {FILE} has language={language!r}, which the model does not know. "
            "Replace it by a language's name or code, such as 'english' or 'en'."
        )
    return forced_id if forced_id and not language else language_ids[token]


def get_options(config: Config, files: AuxFiles) -> dict[str, Json]:
    """Returns keyword arguments for `generate`, other than `stop`. An unknown setting raises."""
    settings = {k: v for k, v in _get_settings(config, files).items() if v is not None}
    effective = {k: v for k, v in settings.items() if k not in _NO_OP_AT_ONE or v != 1}
    check_known_settings(FILE, effective, _SUPPORTED_SETTINGS | _IGNORED_SETTINGS)

    options: dict[str, Json] = {}
    if settings.get("num_beams", 1) != 1:
        options["beams"] = settings["num_beams"]
        for key in ("do_sample", "early_stopping"):
            if settings.get(key):
                raise UnsupportedSettingError(
                    f"the checkpoint's {FILE} has {key}={settings[key]!r} together with num_beams, "
                    "which jaxnn does not support. Pass beams= and stop= to generate yourself."
                )
    if settings.get("do_sample"):
        for key, default in _SAMPLING_DEFAULTS.items():
            value = settings.get(key, default)
            has_no_effect = not value or (key in ("temperature", "top_p") and value == 1)
            if not has_no_effect:
                options[key] = value
    for key, neutral in (
        ("repetition_penalty", 1),
        ("length_penalty", 1),
        ("no_repeat_ngram_size", 0),
    ):
        if settings.get(key, neutral) != neutral:
            options[key] = settings[key]

    suppressed = tuple(settings.get("suppress_tokens", ()))
    suppressed_at_start = tuple(settings.get("begin_suppress_tokens", ()))
    start_ids = get_start_ids(config, files)
    if suppressed_at_start and start_ids is None:
        raise ValueError(
            f"the checkpoint's {FILE} has begin_suppress_tokens, which jaxnn only supports for an "
            "encoder-decoder."
        )
    if suppressed or suppressed_at_start:
        language_ids = settings.get("lang_to_id", {}) if settings.get("is_multilingual") else {}
        options["process"] = _SuppressTokens(
            suppressed, suppressed_at_start, start_ids or (), tuple(language_ids.values())
        )
    return options


@dataclasses.dataclass(frozen=True)
class _SuppressTokens:
    """A logits processor for `generate(process=...)` that sets forbidden tokens' logits to `-inf`.

    It also forces the output to begin with `start_ids`, if the prompt has only some of them.
    Where a start id is one of Whisper's language tokens, it allows any language token, so that the
    model detects the language.

    Attributes:
        suppressed: The ids that are never generated.
        suppressed_at_start: The ids that may not come directly after `start_ids`.
        start_ids: The ids that an encoder-decoder's output begins with.
        language_ids: The ids of all language tokens.
    """

    suppressed: tuple[int, ...] = dataclasses.field(repr=False)
    suppressed_at_start: tuple[int, ...]
    start_ids: tuple[int, ...]
    language_ids: tuple[int, ...] = dataclasses.field(repr=False)
    _has_user_code = False  # It reads no globals, so `generate` need not trace it on every call.

    def __call__(self, ids: Padded, logits: Array) -> Array:
        vocabulary, lengths = np.arange(logits.shape[-1]), ids.lengths[:, None]
        is_banned = jnp.asarray(np.isin(vocabulary, self.suppressed)[None])
        is_at_start = lengths == len(self.start_ids)
        is_banned = is_banned | (is_at_start & np.isin(vocabulary, self.suppressed_at_start)[None])
        for position, start_id in enumerate(self.start_ids[1:], 1):
            allowed = self.language_ids if start_id in self.language_ids else [start_id]
            is_other_token = ~np.isin(vocabulary, allowed)[None]
            is_banned = jnp.where(lengths == position, is_other_token, is_banned)
        return jnp.where(is_banned, -jnp.inf, logits)
