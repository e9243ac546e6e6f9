"""Converts waveforms to the log-mel spectrograms that Whisper takes (Radford et al., 2022)."""

import math
from typing import Any

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import ArrayLike
from jaxnn.hub._source import AuxFiles, check_known_settings, parse_processor_settings

# The supported keys of the checkpoint's preprocessor config, with their default values.
_DEFAULT_SETTINGS = {
    "feature_size": 80,  # The number of mel bands.
    "sampling_rate": 16_000,
    "hop_length": 160,
    "n_fft": 400,
    "chunk_length": 30,  # The duration of the model's input, in seconds.
    "padding_value": 0,
}
# These follow from the settings above, or do not affect the spectrogram.
_IGNORED_SETTINGS = (
    "feature_extractor_type",
    "processor_class",
    "mel_filters",
    "n_samples",
    "nb_max_frames",
    "return_attention_mask",
)
_MAX_CHANNELS = 8
# Samples may overshoot -1 to 1 a little. Floats above this are integer samples that nobody scaled.
_MAX_AMPLITUDE = 16


def prepare(waves: Any, rate: object, files: AuxFiles) -> np.ndarray:
    """Returns spectrograms of shape `(waves, frames, mel bands)`, padded to the model's duration.

    Args:
        waves: A sequence of waveforms, or a single mono waveform.
        rate: The sample rate of the waveforms, in hertz.
        files: The contents of the checkpoint's auxiliary files, such as its preprocessor config.
    """
    file_name, settings = parse_processor_settings(files, "feature_extractor", "audio_processor")
    if settings.get("feature_extractor_type") != "WhisperFeatureExtractor":
        raise ValueError(f"the checkpoint's {file_name} does not say how to prepare audio.")
    if settings.get("padding_side") == "right":  # Any other side is rejected as unknown below.
        del settings["padding_side"]
    check_known_settings(file_name, settings, {*_DEFAULT_SETTINGS, *_IGNORED_SETTINGS})
    settings, rate = _DEFAULT_SETTINGS | settings, checks.integer("rate", rate)
    if not len(waves):
        raise ValueError("waves is empty.")

    model_rate, n_fft = settings["sampling_rate"], settings["n_fft"]
    seconds = settings["chunk_length"]
    mel_filters = _make_mel_filters(settings["feature_size"], n_fft, model_rate)
    window = np.hanning(n_fft + 1)[:-1]  # The periodic Hann window.
    is_single_wave = np.ndim(waves[0]) == 0
    spectrograms = []
    for i, wave in enumerate([waves] if is_single_wave else waves):
        wave = _as_mono_floats(f"wave {i}", wave)
        if len(wave) > seconds * rate:
            raise ValueError(
                f"wave {i} lasts {len(wave) / rate:.2f} seconds, but the model takes at most "
                f"{seconds}. Cut it into shorter segments, preferably at pauses."
            )
        wave = _resample(wave, rate, model_rate)
        num_missing = seconds * model_rate - len(wave)
        wave = np.pad(wave, (0, num_missing), constant_values=settings["padding_value"])
        centered = np.pad(wave, n_fft // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centered, n_fft)
        # `[:-1]` drops the last frame, as Whisper does.
        power = abs(np.fft.rfft(frames[:: settings["hop_length"]][:-1] * window)) ** 2
        log_mel = np.log10((power @ mel_filters).clip(1e-10))
        # Whisper keeps the top 80 dB (8 in log10), and rescales the values to roughly -1 to 1.
        spectrograms.append(np.float32((log_mel.clip(log_mel.max() - 8) + 4) / 4))
    return np.stack(spectrograms)


def _as_mono_floats(name: str, samples: ArrayLike) -> np.ndarray:
    """Validates a waveform, and returns the mean of its channels as floats from -1 to 1."""
    wave = np.asarray(samples)
    if wave.dtype in (np.int16, np.int32):  # The sample formats of WAV files.
        wave = wave / (np.iinfo(wave.dtype).max + 1)
    # A very short vector is more likely the channels of one sample than an entire waveform.
    is_mono = wave.ndim == 1 and len(wave) > _MAX_CHANNELS
    has_valid_shape = is_mono or (wave.ndim == 2 and wave.shape[1] <= _MAX_CHANNELS)
    is_valid = (
        has_valid_shape and wave.dtype.kind == "f" and abs(wave).max(initial=0) <= _MAX_AMPLITUDE
    )
    if not is_valid:
        raise ValueError(
            f"{name} must have the shape (samples,) or (samples, channels), with floats from -1 to "
            f"1 or integers of 16 or 32 bits, but is {wave.dtype} of shape {wave.shape}. Put a "
            "single wave of several channels in a list."
        )
    return np.asarray(wave, np.float64).reshape(len(wave), -1).mean(axis=1)


def _resample(wave: np.ndarray, rate: int, target_rate: int) -> np.ndarray:
    from scipy.signal import resample_poly  # Slow to import.

    divisor = math.gcd(rate, target_rate)
    return np.asarray(resample_poly(wave, target_rate // divisor, rate // divisor))


def _make_mel_filters(num_bands: int, n_fft: int, rate: int) -> np.ndarray:
    """Returns triangular filters of equal area up to 8 kHz, of shape `(n_fft // 2 + 1, num_bands)`.

    The filters are evenly spaced on Slaney's mel scale, which is linear up to 1 kHz (15 mels) and
    logarithmic above that.
    """
    log_step = math.log(6.4) / 27  # Above 1 kHz, 27 mels multiply the frequency by 6.4.
    mels = np.linspace(0, 15 + math.log(8) / log_step, num_bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))  # In hertz.
    frequencies = np.linspace(0, rate // 2, n_fft // 2 + 1)[:, None]
    rising = (frequencies - edges[:-2]) / np.diff(edges)[:-1]
    falling = (edges[2:] - frequencies) / np.diff(edges)[1:]
    return np.minimum(rising, falling).clip(0) * 2 / (edges[2:] - edges[:-2])
