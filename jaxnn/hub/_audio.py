"""From waves to the log-mel spectrograms that Whisper was trained on (Radford et al., 2022)."""

import math
from collections.abc import Mapping

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Unchecked
from jaxnn.hub._images import PROCESSOR
from jaxnn.hub._source import parsed, refuse_unknown

_BUILT = {"feature_size": 80, "sampling_rate": 16_000, "hop_length": 160, "n_fft": 400}
_BUILT |= {"chunk_length": 30, "padding_value": 0}
# They follow from the others.
_HARMLESS = (
    "feature_extractor_type",
    "processor_class",
    "mel_filters",
    "n_samples",
    "nb_max_frames",
    "return_attention_mask",
)


def prepare(waves: Unchecked, rate: int, files: Mapping[str, bytes]) -> np.ndarray:
    given = parsed(PROCESSOR, files.get(PROCESSOR, b"{}"))
    if given.get("feature_extractor_type") != "WhisperFeatureExtractor":
        raise ValueError(f"the checkpoint has no {PROCESSOR} that says how to prepare sound.")
    given = {key: v for key, v in given.items() if (key, v) != ("padding_side", "right")}
    refuse_unknown(PROCESSOR, given, {*_BUILT, *_HARMLESS})
    settings, rate = _BUILT | given, checks.count("rate", rate)
    own_rate, size = settings["sampling_rate"], settings["n_fft"]
    if not len(waves):
        raise ValueError("waves is empty.")
    filters, spectrograms = _mel_filters(settings["feature_size"], size, own_rate), []
    window = np.hanning(size + 1)[:-1]
    for i, wave in enumerate(waves if np.ndim(waves[0]) else [waves]):
        wave = _as_wave(f"wave {i}", wave)
        if len(wave) > settings["chunk_length"] * rate:
            raise ValueError(
                f"wave {i} lasts {len(wave) / rate:.2f} seconds, but the model takes at most "
                f"{settings['chunk_length']}. Tiling it into pieces, best at its pauses."
            )
        wave = _resampled(wave, rate, own_rate)
        gap = settings["chunk_length"] * own_rate - len(wave)
        wave = np.pad(wave, (0, gap), constant_values=settings["padding_value"])
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(wave, size // 2, "reflect"), size)
        power = abs(np.fft.rfft(frames[:: settings["hop_length"]][:-1] * window)) ** 2
        levels = np.log10((power @ filters).clip(1e-10))
        spectrograms.append(np.float32((levels.clip(levels.max() - 8) + 4) / 4))
    return np.stack(spectrograms)


def _as_wave(name: str, given: Unchecked) -> np.ndarray:
    """One channel of floats from -1 to 1."""
    wave = np.asarray(given)
    if wave.dtype in (np.int16, np.int32):  # As a WAV file has them.
        wave = wave / (np.iinfo(wave.dtype).max + 1)
    has_shape = (wave.ndim == 1 and len(wave) > 8) or (wave.ndim == 2 and wave.shape[1] <= 8)
    if not has_shape or wave.dtype.kind != "f" or not abs(wave).max(initial=0) <= 16:
        raise ValueError(
            f"{name} must have the shape (samples,) or (samples, channels), with floats from -1 to "
            f"1 or integers of 16 or 32 bits, but is {wave.dtype} of shape {wave.shape}. Put a "
            "single wave of several channels in a list."
        )
    return np.asarray(wave, np.float64).reshape(len(wave), -1).mean(axis=1)


def _resampled(wave: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    from scipy.signal import resample_poly  # Slow to import.

    common = math.gcd(rate, wanted)
    return np.asarray(resample_poly(wave, wanted // common, rate // common))


def _mel_filters(count: int, size: int, rate: int) -> np.ndarray:
    """Slaney's triangles of equal area, up to 8 kHz. His scale is linear up to 1 kHz, at 15."""
    growth = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(8) / growth, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * growth))
    hertz = np.linspace(0, rate // 2, size // 2 + 1)[:, None]
    rising, falling = (
        (hertz - edges[:-2]) / np.diff(edges)[:-1],
        (edges[2:] - hertz) / np.diff(edges)[1:],
    )
    return np.minimum(rising, falling).clip(0) * 2 / (edges[2:] - edges[:-2])
