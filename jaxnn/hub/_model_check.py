"""Checks that a model, which the user may have edited, is still what its config describes.

Other libraries rebuild a model from its `config.json` alone. If the user has replaced an activation
function, say, then a saved checkpoint would load there without an error and give different outputs.
"""

from collections.abc import Iterator

from jaxnn._core import paths
from jaxnn._core.types import Json
from jaxnn._model.fields import fields
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import all_layers, holds_layers, original_layer, parts_of
from jaxnn.hub import _config
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub.layers._heads import Answers, Classifier
from jaxnn.hub.layers._inference_only import InferenceOnly
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._edits import FrozenArrays, LoRA
from jaxnn.layers._stacked import Repeat
from jaxnn.layers._wrappers import Frozen, LowPrecision, Remat

# Layer fields that the user may change freely, such as those for initialization and training.
# "balance" weights the experts' auxiliary loss, "problem" selects a classifier's default loss, and
# "_numbered" says whether a `Sequential` tells each layer its index.
_IGNORED_FIELDS = {
    "weight_init", "rate", "dropout", "attention_dropout", "drop_path", "momentum", "balance",
    "max_length", "problem", "pad_id", "frozen_id", "_numbered",
}  # fmt: skip

_LayerPath = tuple[object, ...]  # The names that lead from the model to one of its sublayers.


def check_model_and_get_config(pretrained: Pretrained) -> dict[str, Json]:
    """Returns the config with the current labels, and raises if it does not describe the model."""
    if not isinstance(pretrained, Pretrained):
        raise TypeError(f"pretrained must come from hub.load, but got {type(pretrained).__name__}.")
    # `origin` has the architecture (`family`) and the task (`head`) that the model was built for.
    origin, model = pretrained._origin, pretrained.model
    check_params_and_state(model, pretrained.params, pretrained.state)
    labels = _get_current_labels(pretrained)
    config = _config.replace_head(pretrained.config, origin.family, origin.head, labels)

    actual = dict(_describe_layers(model, path=()))
    expected = dict(_describe_layers(origin.build_model(config), path=()))
    for path in reversed([*expected, *actual]):  # In reverse, the innermost difference comes first.
        if actual.get(path) != expected.get(path):
            raise ValueError(
                f"the part {paths.join(path)!r} is not what the config describes, so other "
                "libraries would compute something else. Use jaxnn.save for such a model."
            )
    return config


def _get_current_labels(pretrained: Pretrained) -> tuple[str, ...] | None:
    """Returns one label for each output of the classifier, or None if there are no labels."""
    labels = pretrained.labels
    if labels is None:
        return None
    head_layers = [
        nested.layer
        for nested in all_layers(pretrained.model)
        if nested.path == ("head",) and isinstance(nested.layer, Dense)
    ]
    if head_layers and len(labels) != head_layers[0].out_features:
        num_classes = head_layers[0].out_features
        if tuple(labels) != _config.get_labels(pretrained.config):
            raise ValueError(f"there are {len(labels)} labels for a head of {num_classes} classes.")
        # The user replaced the classifier but kept the old labels, which no longer apply.
        return _config.make_default_labels(num_classes)
    return tuple(map(str, labels))


def _describe_layers(layer: Layer, path: _LayerPath) -> Iterator[tuple[_LayerPath, object]]:
    """Yields `(path, (class, fields))` for the layer and for every layer within it.

    The description omits LoRA, which saving merges or stores separately. It also omits whatever
    changes only how the model runs: freezing, rematerialization, precision, and rolling blocks into
    a `Repeat`.
    """
    sublayers = parts_of(layer)
    if isinstance(layer, Frozen | FrozenArrays | Remat | LowPrecision | InferenceOnly):
        yield from _describe_layers(layer.layer, path)
        return
    if isinstance(layer, Repeat):
        yield from _describe_layers(Sequential([layer.layer] * layer.times), path)
        return
    # `jaxnn.parts.replace` wraps a layer to swap its sublayers. `original_layer` unwraps it.
    original = layer.without_lora() if isinstance(layer, LoRA) else original_layer(layer)
    settings = {
        name: value
        for name, value in fields(original).items()
        if name not in _IGNORED_FIELDS and value is not None and not holds_layers(value)
    }
    # These two subclasses of `Sequential` are equivalent to it in a saved checkpoint.
    layer_class = Sequential if type(original) in (Answers, Classifier) else type(original)
    yield path, (layer_class, settings)
    for name, sublayer in sublayers.items():
        yield from _describe_layers(sublayer, (*path, "" if name is None else name))
