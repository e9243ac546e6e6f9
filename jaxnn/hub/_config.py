"""Reads and updates the architecture, task and class labels in a checkpoint's `config.json`.

A `Family` describes one architecture, such as Llama. A head is the task that a model's last layers
are for, such as `"classes"`. The head `"features"` adds no layers, and `"embedding"` pools the
features. Configs come in two formats: that of transformers, and that of timm.
"""

import json
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, cast

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Json
from jaxnn.hub import _limits
from jaxnn.hub._families import FAMILIES
from jaxnn.hub.family import Config, Family, Head

CLASSIFIER_HEADS = ("classes", "token_classes")
# Keys that would change the outputs of any family, each with its only supported value.
_FIXED_VALUES: Config = {
    "quantization_config": None,
    "auto_map": None,  # This key points to custom code in the model's repository.
    "pruned_heads": {},
    "per_layer_config": {},
    "add_cross_attention": False,
}

# Keys that families read although a config may lack them, and that have no default.
_OPTIONAL_KEYS = "problem_type", "classifier_dropout", "pad_token_id"


def is_timm(config: Config) -> bool:
    return "architecture" in config and config.get("model_type") in (None, "timm_wrapper")


def copy_as_json(config: object) -> dict[str, Json]:
    """Returns a deep copy of a mapping, with the types that it would have if read from a file."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict of the config's keys, but got {config!r}.")
    return json.loads(json.dumps(dict(config)))


def get_family(config: Config, custom_family: Family | None) -> Family:
    """Returns the user's family or the built-in one, and checks that it supports the config."""
    if custom_family is not None and not isinstance(custom_family, Family):
        raise TypeError(f"family must be a hub.Family, but got {custom_family!r}.")
    model_type = "timm" if is_timm(config) else config.get("model_type")
    family = custom_family or FAMILIES.get(str(model_type))
    if family is None:
        raise ValueError(
            f"the config's model_type is {model_type!r}, but the known families are "
            f"{', '.join(FAMILIES)}. For another, pass a hub.Family as family=."
        )
    fixed_values = {**_FIXED_VALUES, **(family.fixed or {})}
    if custom_family:
        del fixed_values["auto_map"]  # The user's family replaces the repository's custom code.
    for key, value in fixed_values.items():
        if config.get(key) not in (None, value):
            raise ValueError(f"the config has {key}={config[key]!r}, which jaxnn does not support.")
    _limits.check_sizes(config, family.defaults or {})  # Rejects absurdly large models.
    return family


def get_overridden_values(config: Config, family: Family, overrides: Config) -> dict[str, Json]:
    """Returns the values that `overrides` replace. It raises for a key that may be misspelled."""
    known = dict.fromkeys(_OPTIONAL_KEYS)
    for values in (family.fixed, family.training, family.defaults, config):
        known |= values or {}
    if unknown := overrides.keys() - known.keys():
        key = min(unknown)
        similar = "".join(f" Did you mean {name!r}?" for name in get_close_matches(key, known, 1))
        raise ValueError(f"config= has the key {key!r}, which this model's config lacks.{similar}")
    return {key: known[key] for key in overrides}


def find_overrides_for_training(config: Config, supported: Config) -> dict[str, Json]:
    """Returns the changes that give the config the `supported` values, which may be nested."""
    overrides = {}
    for key, value in supported.items():
        if isinstance(value, Mapping):
            if nested := find_overrides_for_training(config.get(key) or {}, value):
                overrides[key] = config[key] | nested
        elif config.get(key) not in (None, value):
            overrides[key] = value
    return overrides


def get_checkpoint_head(config: Config, family: Family) -> str | None:
    """Returns the head that the checkpoint was saved with, or None if jaxnn does not support it."""
    if is_timm(config):
        return "classes" if config.get("num_classes", 1000) else "features"
    class_names = config.get("architectures")
    return family.architectures.get(class_names[0]) if class_names else "features"


def choose_head(config: Config, family: Family, head: str | None, is_new_classifier: bool) -> Head:
    """Returns the head to build, and raises if the checkpoint cannot provide it.

    Args:
        config: The checkpoint's config.
        family: The checkpoint's architecture.
        head: The head that the user asked for, or None for the checkpoint's own.
        is_new_classifier: Whether the user passed `classes=` to get a new classifier.
    """
    checkpoint_head = get_checkpoint_head(config, family)
    unique_heads = dict.fromkeys([*family.architectures.values(), "embedding"])
    checks.choice("head", head, [None, *unique_heads])
    if is_new_classifier and head is None:
        head = "classes"
    # A checkpoint that classifies each token stays a token classifier.
    if head == "classes" and checkpoint_head == "token_classes":
        head = checkpoint_head
    head = head or checkpoint_head
    if head is None:
        raise ValueError(
            f"jaxnn does not support the head of {config['architectures'][0]}. To load the model "
            "without its head, pass head='features'."
        )
    if head not in (*family.architectures.values(), "features", "embedding"):
        raise ValueError(f"this model family has no head {head!r}.")
    if is_new_classifier and head not in CLASSIFIER_HEADS:
        raise ValueError(f"classes= makes a classifier, so it cannot be used with head={head!r}.")
    if head in CLASSIFIER_HEADS and head != checkpoint_head and not is_new_classifier:
        raise ValueError(
            "the checkpoint has no such classifier. To make a new one, pass classes= and key=."
        )
    return cast(Head, head)


def make_default_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{i}" for i in range(count))


def as_labels(classes: Any) -> tuple[str, ...] | None:
    """Returns the labels for the argument `classes`, which is a count, a list of names or None."""
    if classes is None:
        return None
    if isinstance(classes, int | np.integer) or getattr(classes, "ndim", None) == 0:
        return make_default_labels(checks.integer("classes", classes))
    # A set has no order, and a string would count as its letters. `np.ndim` gives 0 for both.
    if np.ndim(classes) != 1 or not all(isinstance(name, str) for name in classes):
        raise TypeError(
            "classes must be an integer or a list of strings, such as ['neg', 'pos'], but got "
            f"{classes!r:.80}."
        )
    labels = tuple(map(str, classes))
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(
            f"classes must name each class once, but got {classes!r:.80}. For the labels of a data "
            "set, pass sorted(set(labels))."
        )
    return labels


def get_labels(config: Config) -> tuple[str, ...]:
    """Returns the name of each class, with names such as `LABEL_0` where the config has none."""
    if is_timm(config):
        names, count = config.get("label_names"), config.get("num_classes", 1000)
        if isinstance(names, dict):  # The keys are class indices, and some may be missing.
            return tuple(names.get(str(i), f"LABEL_{i}") for i in range(count))
        return tuple(names or make_default_labels(count))
    id2label = config.get("id2label")
    if not id2label:
        return make_default_labels(config.get("num_labels", 2))
    if set(id2label) != set(map(str, range(len(id2label)))):
        raise ValueError(f"the config's id2label must have the ids 0 to {len(id2label) - 1}.")
    return tuple(id2label[str(i)] for i in range(len(id2label)))


def replace_head(
    config: Config, family: Family, head: Head, labels: tuple[str, ...] | None
) -> dict[str, Json]:
    """Returns a copy of the config for the same model with this head and these labels."""
    if is_timm(config):
        return _replace_timm_labels(config, labels or ())
    # transformers has no model class for pooled embeddings.
    saved_head = "features" if head == "embedding" else head
    class_names = [name for name, task in family.architectures.items() if task == saved_head]
    # Several classes may give features, as T5Model and T5EncoderModel do. Keep the config's choice.
    old_names = config.get("architectures")
    keeps_names = saved_head == "features" and old_names and set(old_names) <= set(class_names)
    new_config = {**config, "architectures": old_names if keeps_names else class_names[:1]}
    if labels is None:
        return new_config
    if len(labels) != len(get_labels(config)):
        new_config.pop("problem_type", None)  # This key chose the loss of the old classifier.
    new_config.pop("num_labels", None)
    return new_config | {
        "id2label": {str(i): label for i, label in enumerate(labels)},
        "label2id": {label: i for i, label in enumerate(labels)},
    }


def _replace_timm_labels(config: Config, labels: tuple[str, ...]) -> dict[str, Json]:
    new_config = {key: value for key, value in config.items() if not key.startswith("label_")}
    new_config["num_classes"] = len(labels)
    if "num_classes" in (config.get("model_args") or {}):
        new_config["model_args"] = config["model_args"] | {"num_classes": len(labels)}
    if labels and labels != make_default_labels(len(labels)):
        new_config["label_names"] = list(labels)
    return new_config


def replace_head_and_get_labels(
    config: Config, family: Family, head: Head, new_labels: tuple[str, ...] | None
) -> tuple[dict[str, Json], tuple[str, ...] | None]:
    """Returns the config with this head, and the labels if the head is a classifier.

    `new_labels` are those of a new classifier, or None to keep the checkpoint's labels.
    """
    labels = (new_labels or get_labels(config)) if head in CLASSIFIER_HEADS else None
    if new_labels:  # `problem_type` chose the loss of the old classifier.
        config = {key: value for key, value in config.items() if key != "problem_type"}
    return replace_head(config, family, head, labels), labels


def fill_defaults(config: Config, family: Family) -> Config:
    """Returns the config with the family's defaults and `num_labels` filled in."""
    num_labels = len(get_labels(config))
    return _FullConfig({**(family.defaults or {}), **config, "num_labels": num_labels})


class _FullConfig(dict[str, Json]):
    """A config that raises a readable `ValueError` for a missing key, in place of a `KeyError`."""

    def __missing__(self, key: str) -> Json:
        raise ValueError(f"the config lacks the key {key}.")
