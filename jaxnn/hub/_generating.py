"""What a checkpoint says of generating: its first ids, its stops and its options."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Json
from jaxnn.hub._family import Config
from jaxnn.hub._source import parsed, refuse_unknown

FILE = "generation_config.json"
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None}  # With their defaults.
_BUILT = {
    *_SAMPLING,
    *("do_sample", "repetition_penalty", "suppress_tokens", "begin_suppress_tokens"),
    *("eos_token_id", "decoder_start_token_id", "forced_decoder_ids", "lang_to_id", "task_to_id"),
    *("is_multilingual", "no_timestamps_token_id", "language", "task"),
}
# Of lengths, which `steps` gives, of speed, of beams, and of Whisper's timestamps.
_HARMLESS = {
    *("bos_token_id", "pad_token_id", "transformers_version", "max_length", "max_new_tokens"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
    *("output_scores", "return_dict_in_generate", "early_stopping", "length_penalty"),
    *("alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule"),
}
_NEUTRAL = (
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
    "typical_p",
    "encoder_repetition_penalty",
)


def _settings(config: Config, files: Mapping[str, bytes]) -> dict[str, Json]:
    """Without a file of their own, they are in the config."""
    if FILE in files:
        return dict(parsed(FILE, files[FILE]))
    known = {*_BUILT, *_NEUTRAL, "no_repeat_ngram_size", "bad_words_ids", "min_length"}
    return {key: value for key, value in config.items() if key in known}


def stop_ids(config: Config, files: Mapping[str, bytes]) -> tuple[int, ...] | None:
    own = _settings(config, files).get("eos_token_id")
    ids = np.ravel(config.get("eos_token_id", []) if own is None else own).tolist()
    return tuple(i for i in ids if i is not None and i < config.get("vocab_size", np.inf)) or None


def start_ids(config: Config, files: Mapping[str, bytes]) -> tuple[int, ...] | None:
    settings = _settings(config, files)
    first = settings.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    if first is None or not config.get("is_encoder_decoder"):
        return None
    forced = dict(settings.get("forced_decoder_ids") or [])
    if languages := settings.get("is_multilingual") and settings.get("lang_to_id"):
        named = settings.get("language") or ""
        code = {"english": "en", "": "en"}.get(named.lower(), named).strip("<|>")
        if f"<|{code}|>" not in languages:
            raise ValueError(
                f"its {FILE} has language={named!r}. Give its code there, such as 'en'."
            )
        task = settings.get("task")
        forced[1] = languages[f"<|{code}|>"] if named else forced.get(1) or languages["<|en|>"]
        forced[2] = (
            forced[2]
            if forced.get(2) and not task
            else settings["task_to_id"][task or "transcribe"]
        )
    ids = [first, *(forced[i] for i in sorted(forced) if forced[i] is not None)]
    no_times = settings.get("no_timestamps_token_id")
    return (*ids, no_times) if no_times is not None and no_times not in ids else tuple(ids)


def options(config: Config, files: Mapping[str, bytes]) -> dict[str, Json]:
    settings = {key: value for key, value in _settings(config, files).items() if value is not None}
    unusual = {key: value for key, value in settings.items() if key not in _NEUTRAL or value != 1}
    refuse_unknown(FILE, unusual, _BUILT | _HARMLESS)
    chosen: dict[str, Json] = {}
    if settings.get("do_sample"):
        every = {key: settings.get(key, usual) for key, usual in _SAMPLING.items()}
        chosen = {
            key: v for key, v in every.items() if v and (key == "top_k" or key == "min_p" or v != 1)
        }
    if settings.get("repetition_penalty", 1) != 1:
        chosen["repetition_penalty"] = settings["repetition_penalty"]
    never, not_first = (tuple(settings.get(f"{p}suppress_tokens", ())) for p in ("", "begin_"))
    start = start_ids(config, files)
    if not_first and start is None:
        raise ValueError(f"its {FILE} has begin_suppress_tokens, which needs an encoder-decoder.")
    if never or not_first:
        languages = (
            tuple(settings.get("lang_to_id", {}).values())
            if settings.get("is_multilingual")
            else ()
        )
        chosen["process"] = _Suppressing(never, not_first, start or (), languages)
    return chosen


@dataclasses.dataclass(frozen=True)
class _Suppressing:
    """A `process`. It completes a `start` that was cut short, with the likeliest language."""

    never: tuple[int, ...] = dataclasses.field(repr=False)
    not_first: tuple[int, ...]
    start: tuple[int, ...]
    languages: tuple[int, ...] = dataclasses.field(repr=False)

    def __call__(self, ids: Padded, logits: Array) -> Array:
        every, lengths = np.arange(logits.shape[-1]), ids.lengths[:, None]
        is_out = jnp.asarray(np.isin(every, self.never)[None])
        is_out = is_out | ((lengths == len(self.start)) & np.isin(every, self.not_first)[None])
        for position, forced in enumerate(self.start[1:], 1):
            allowed = self.languages if forced in self.languages else [forced]
            is_out = jnp.where(lengths == position, ~np.isin(every, allowed)[None], is_out)
        return jnp.where(is_out, -jnp.inf, logits)
