"""From images as users have them to the arrays that a checkpoint was trained on."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxnn._core.types import Json, Unchecked
from jaxnn.hub._config import is_timm
from jaxnn.hub._family import Config, Family
from jaxnn.hub._source import library, parsed, refuse_unknown

PROCESSOR = "preprocessor_config.json"
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}  # Pillow's numbers.
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_DEFAULTS: dict[str, Config] = {
    "ViT": {"size": 224, "resample": 2, **_HALVES},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875, **_HALVES},
    "Bit": {
        **{"size": 224, "resample": 3, "do_center_crop": True, "crop_size": 224},
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}


_KNOWN = {
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct", "do_rescale"),
    *("rescale_factor", "do_normalize", "image_mean", "image_std", "default_to_square"),
    # These change no pixel of an image that has been made RGB.
    *("image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb"),
    *("data_format", "input_data_format", "return_tensors", "device", "disable_grouping"),
}


class Recipe(NamedTuple):
    size: int | tuple[int, int] | None  # The shorter side, or the height and width.
    resample: int
    crop: tuple[int, int] | None
    factor: float
    mean: Json
    deviation: Json
    channels: int
    rounds_to_even: bool = False  # For a crop that cannot be centred. Otherwise it rounds down.


def recipe(config: Config, family: Family, files: Mapping[str, bytes]) -> Recipe:
    if is_timm(config):
        return _timm_recipe(config["pretrained_cfg"])
    if PROCESSOR not in files:
        raise ValueError(f"the checkpoint has no {PROCESSOR}, which says how to prepare images.")
    settings = {k: v for k, v in parsed(PROCESSOR, files[PROCESSOR]).items() if v is not None}
    named = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    named = str(named or family.image_processor)
    kind = named.split("ImageProcessor")[0].split("FeatureExtractor")[0]
    if kind not in _DEFAULTS:
        raise ValueError(f"its {PROCESSOR} has {named}, which is not built.")
    refuse_unknown(PROCESSOR, settings, _KNOWN)
    settings = {**_DEFAULTS[kind], **settings}
    square = settings.get("default_to_square", kind == "ViT")
    size = _size(settings["size"], square=square) if settings.get("do_resize", True) else None
    crop = _size(settings["crop_size"], square=True) if settings.get("do_center_crop") else None
    if kind == "ConvNext" and isinstance(size, int):
        whole = size, size
        size, crop = (int(size / settings["crop_pct"]), whole) if size < 384 else (whole, None)
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, deviation = (
        (settings["image_mean"], settings["image_std"])
        if settings.get("do_normalize", True)
        else (0, 1)
    )
    return Recipe(
        size, settings["resample"], crop, factor, mean, deviation, config.get("num_channels", 3)
    )


def _size(size: Json, *, square: bool) -> Unchecked:
    if isinstance(size, int):
        return (size, size) if square else size
    if isinstance(size, list):
        return tuple(size)
    if (sides := {key for key in size if size[key] is not None}) == {"shortest_edge"}:
        return size["shortest_edge"]
    if sides != {"height", "width"}:
        raise ValueError(f"its {PROCESSOR} has the size {size}, which is not built.")
    return size["height"], size["width"]


def _timm_recipe(settings: Config) -> Recipe:
    channels, height, width = settings["input_size"]
    if (mode := settings.get("crop_mode", "center")) != "center" or height != width:
        raise ValueError(f"its crop_mode {mode!r} at {height} by {width} pixels is not built.")
    size = int(height / settings.get("crop_pct", 0.875))
    resample = _FILTERS[settings["interpolation"]]
    return Recipe(
        size, resample, (height, width), 1 / 255, settings["mean"], settings["std"], channels, True
    )


def prepare(images: Unchecked, recipe: Recipe) -> np.ndarray:
    if isinstance(images, str | os.PathLike | library("PIL.Image").Image):
        images = [images]
    if len(np.shape(images) if hasattr(images, "shape") else ()) == 3 and images.shape[-1] <= 4:
        images = [images]  # One image with channels, and no batch of grey ones.
    arrays = [_prepared(_opened(image), recipe) for image in images]
    if len(shapes := {array.shape for array in arrays}) != 1:
        raise ValueError(f"the images must come to one size, but have the shapes {sorted(shapes)}.")
    return np.stack(arrays)


def _opened(image: Unchecked) -> Unchecked:
    pillow = library("PIL.Image")
    if isinstance(image, str | os.PathLike):
        with pillow.open(image) as opened:
            return _opened(opened)
    if isinstance(image, pillow.Image):
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            raise ValueError(f"an image has the mode {image.mode}. Convert it to 8 bits first.")
        return library("PIL.ImageOps").exif_transpose(image)
    array = np.asarray(image)
    array = array[..., 0] if array.ndim == 3 and array.shape[-1] == 1 else array
    has_layout = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))
    if not has_layout or array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise ValueError(
            "an image must have integers from 0 to 255 with the channels last, but got "
            f"{array.dtype} of shape {array.shape}."
        )
    return pillow.fromarray(array.astype(np.uint8))


def _prepared(image: Unchecked, recipe: Recipe) -> np.ndarray:
    if image.has_transparency_data:  # As it looks on a page.
        white = library("PIL.Image").new("RGBA", image.size, "white")
        image = library("PIL.Image").alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if recipe.channels == 1 else "RGB")
    if isinstance(size := recipe.size, int):
        image = image.resize([int(size * n / min(image.size)) for n in image.size], recipe.resample)
    elif size:
        image = image.resize(size[::-1], recipe.resample)
    if recipe.crop:
        height, width = recipe.crop
        gaps = image.width - width, image.height - height
        left, top = (round(gap / 2) if recipe.rounds_to_even else gap // 2 for gap in gaps)
        image = image.crop((left, top, left + width, top + height))
    pixels = np.atleast_3d(np.asarray(image)) * recipe.factor
    return ((pixels - recipe.mean) / recipe.deviation).astype(np.float32)
