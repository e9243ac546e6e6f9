"""Resizes, crops and normalizes images in the way that a checkpoint was trained with.

transformers keeps these settings in a processor's file, and timm in the model's config.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxnn._core.types import Json
from jaxnn.hub._config import is_timm
from jaxnn.hub._source import (
    AuxFiles,
    check_known_settings,
    import_optional,
    parse_processor_settings,
)
from jaxnn.hub.family import Config, Family

if TYPE_CHECKING:
    from PIL.Image import Image

_PILLOW_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
# The default settings of each supported image processor class in transformers. "resample" is a
# number from `_PILLOW_FILTERS`, and "crop_pct" is the fraction of a side that the crop keeps.
_PROCESSOR_DEFAULTS: dict[str, Config] = {
    "ViT": {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5},
    "ConvNext": {
        "size": 384,
        "resample": 3,
        "crop_pct": 0.875,
        "image_mean": 0.5,
        "image_std": 0.5,
    },
    "Bit": {
        "size": 224,
        "resample": 3,
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
_KNOWN_SETTINGS = {
    "do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct", "do_rescale",
    "rescale_factor", "do_normalize", "image_mean", "image_std", "default_to_square",
    # The rest do not affect the pixels of an image that has been converted to RGB.
    "image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb",
    "data_format", "input_data_format", "return_tensors", "device", "disable_grouping",
}  # fmt: skip


class Transform(NamedTuple):
    """The preprocessing steps for an image: resize, center crop, rescale and normalize.

    Attributes:
        size: The target length of the shorter side, or `(height, width)`, or None to not resize.
        resample: Pillow's number for the resampling filter.
        crop: The `(height, width)` of the center crop, or None to not crop.
        rescale_factor: The factor for the pixel values, which start out from 0 to 255.
        mean: The value, or the value for each channel, that is subtracted after rescaling.
        std: The value, or the value for each channel, to divide by.
        channels: 1 converts the image to grayscale, and any other number converts it to RGB.
        rounds_crop_to_even: Whether a crop offset of half a pixel is rounded to the nearest even
            integer, as timm does. Otherwise it is rounded down.
    """

    size: int | tuple[int, int] | None
    resample: int
    crop: tuple[int, int] | None
    rescale_factor: float
    mean: float | list[float]
    std: float | list[float]
    channels: int
    rounds_crop_to_even: bool = False


def get_transform(config: Config, family: Family, files: AuxFiles) -> Transform:
    """Reads the preprocessing from the model's config or from the checkpoint's other `files`."""
    if is_timm(config):
        return _get_timm_transform(config["pretrained_cfg"])
    file_name, settings = parse_processor_settings(files, "image_processor")
    settings = {k: v for k, v in settings.items() if v is not None}
    class_name = str(
        settings.get("image_processor_type")
        or settings.get("feature_extractor_type")
        or family.image_processor
    )
    processor = class_name.split("ImageProcessor")[0].split("FeatureExtractor")[0]
    if processor not in _PROCESSOR_DEFAULTS:
        raise ValueError(
            f"the checkpoint's {file_name} has {class_name}, which jaxnn does not support."
        )
    check_known_settings(file_name, settings, _KNOWN_SETTINGS)
    settings = {**_PROCESSOR_DEFAULTS[processor], **settings}

    size = crop = None
    if settings.get("do_resize", True):
        is_square = settings.get("default_to_square", processor == "ViT")
        size = _parse_size(settings["size"], is_square=is_square)
    if settings.get("do_center_crop"):
        crop = _parse_size(settings["crop_size"], is_square=True)
    if processor == "ConvNext" and isinstance(size, int):
        # Below 384 pixels, ConvNext resizes to a larger image and crops. Otherwise it stretches.
        if size < 384:
            size, crop = int(size / settings["crop_pct"]), (size, size)
        else:
            size, crop = (size, size), None
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = 0, 1
    if settings.get("do_normalize", True):
        mean, std = settings["image_mean"], settings["image_std"]
    channels = config.get("num_channels", 3)
    return Transform(size, settings["resample"], crop, factor, mean, std, channels)


def _parse_size(size: Json, *, is_square: bool) -> Any:
    """Converts a size setting to `(height, width)`, or to an integer for the shorter side.

    `is_square` says whether a bare integer means both sides, and not the shorter side.
    """
    if isinstance(size, int):
        return (size, size) if is_square else size
    if isinstance(size, list):
        return tuple(size)
    keys = {key for key in size if size[key] is not None}
    if keys == {"shortest_edge"}:
        return size["shortest_edge"]
    if keys != {"height", "width"}:
        raise ValueError(
            f"the checkpoint's image processor has the size {size}, which jaxnn does not support."
        )
    return size["height"], size["width"]


def _get_timm_transform(settings: Config) -> Transform:
    channels, height, width = settings["input_size"]
    crop_mode = settings.get("crop_mode", "center")
    if crop_mode != "center" or height != width:
        raise ValueError(
            f"the config has crop_mode {crop_mode!r} at {height} by {width} pixels, but jaxnn only "
            "supports square center crops."
        )
    return Transform(
        size=int(height / settings.get("crop_pct", 0.875)),
        resample=_PILLOW_FILTERS[settings["interpolation"]],
        crop=(height, width),
        rescale_factor=1 / 255,
        mean=settings["mean"],
        std=settings["std"],
        channels=channels,
        rounds_crop_to_even=True,
    )


def prepare(images: Any, transform: Transform) -> np.ndarray:
    """Transforms one or more paths, Pillow images or arrays into a float32 batch, channels last."""
    if isinstance(images, str | os.PathLike | import_optional("PIL.Image").Image):
        images = [images]
    # A 3-D array with a last axis of at most 4 is one image with channels, not a grayscale batch.
    if hasattr(images, "shape") and len(np.shape(images)) == 3 and images.shape[-1] <= 4:
        images = [images]
    arrays = [_apply_transform(_as_pillow_image(image), transform) for image in images]
    shapes = {array.shape for array in arrays}
    if len(shapes) != 1:
        raise ValueError(
            f"the prepared images must all have the same shape, but have {sorted(shapes)}."
        )
    return np.stack(arrays)


def _as_pillow_image(image: Any) -> Image:
    """Converts a path, Pillow image or array to an 8-bit image, rotated as its EXIF data says."""
    pillow = import_optional("PIL.Image")
    if isinstance(image, str | os.PathLike):
        with pillow.open(image) as opened:
            return _as_pillow_image(opened)
    if isinstance(image, pillow.Image):
        if image.mode.startswith(("I", "F")):  # Pillow would clip these 16- or 32-bit pixels.
            raise ValueError(f"an image has the mode {image.mode}. Convert it to 8 bits first.")
        return import_optional("PIL.ImageOps").exif_transpose(image)
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))
    if not has_valid_shape or array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise ValueError(
            "an image must have integers from 0 to 255 with the channels last, but got "
            f"{array.dtype} of shape {array.shape}."
        )
    return pillow.fromarray(array.astype(np.uint8))


def _apply_transform(image: Image, transform: Transform) -> np.ndarray:
    if image.has_transparency_data:  # Show the image on a white background, as a web page would.
        pillow = import_optional("PIL.Image")
        background = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(background, image.convert("RGBA"))
    image = image.convert("L" if transform.channels == 1 else "RGB")
    size = transform.size
    if isinstance(size, int):
        width, height = (int(size * side / min(image.size)) for side in image.size)
        image = image.resize((width, height), transform.resample)
    elif size:
        image = image.resize(size[::-1], transform.resample)  # Pillow takes `(width, height)`.
    if transform.crop:
        height, width = transform.crop
        margins = image.width - width, image.height - height
        left, top = (round(m / 2) if transform.rounds_crop_to_even else m // 2 for m in margins)
        image = image.crop((left, top, left + width, top + height))
    pixels = np.atleast_3d(np.asarray(image)) * transform.rescale_factor
    return ((pixels - transform.mean) / transform.std).astype(np.float32)
