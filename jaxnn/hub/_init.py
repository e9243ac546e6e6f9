"""`hub.init`, which builds a published architecture with random params, to train from scratch."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._core import checks, paths
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array, FilePath, Params
from jaxnn._model.layer import Layer
from jaxnn._model.sharding import shardings
from jaxnn._model.structure import leaf_owners
from jaxnn.hub import _config
from jaxnn.hub._origin import Origin, choose_head_and_read_files
from jaxnn.hub._pretrained import Pretrained, make_pretrained
from jaxnn.hub._source import Source
from jaxnn.hub.family import Config, Family, Head


def init(
    config: Mapping[str, Any] | FilePath,
    *,
    key: Array,
    head: Head | None = None,
    classes: int | np.integer | Sequence[str] | np.ndarray | None = None,
    mesh: Mesh | None = None,
    family: Family | None = None,
) -> Pretrained:
    """Builds a published architecture with random params, initialized as in transformers or timm.

    Under `jax.eval_shape`, it gives the shapes of the params without allocating them.

    Args:
        config: A `config.json` as a dict, or a folder or a name on the hub. From a folder or a
            name, the tokenizer and other settings are read too, but not the weights.
        key: The random key for the params.
        head: The task that the model's last layers are for, as in `hub.load`. If it is None and the
            config lacks `"architectures"`, a language model gets the head that predicts tokens.
        classes: The number of classes or their names, which makes the model a classifier.
        mesh: The devices over which the params are sharded as they are initialized.
        family: A `hub.Family`, for an architecture that is not built into jaxnn.

    Returns:
        A `hub.Pretrained`, which holds the model and its params.

    >>> from jaxnn import hub
    >>> config = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 10}
    >>> gpt = hub.init(config, key=jax.random.key(0))
    >>> gpt.params["embed"]["weight"].shape
    (10, 8)
    """
    key, new_labels = checks.random_key(key), _config.as_labels(classes)
    source = None if isinstance(config, Mapping) else Source(config)
    source_name = source.name if source else "the model"
    with error_prefix(source_name):
        config = source.read_config() if source else _config.copy_as_json(config)
        family = _config.get_family(config, family)
        # A classifier that the config does not describe is new, so it needs a number of classes.
        if head in _config.CLASSIFIER_HEADS and head != _config.get_checkpoint_head(config, family):
            new_labels = new_labels or _config.make_default_labels(len(_config.get_labels(config)))
        requested_head: str | None = head
        if not (head or new_labels or config.get("architectures")):
            requested_head = _get_language_model_head(family)

        is_new_classifier = new_labels is not None
        if source:
            head, files = choose_head_and_read_files(
                source, config, family, requested_head, is_new_classifier=is_new_classifier
            )
        else:
            head, files = _config.choose_head(config, family, requested_head, is_new_classifier), {}
        config, labels = _config.replace_head_and_get_labels(config, family, head, new_labels)
        origin = Origin(source_name, family, head, files)  # Kept so that the model can be saved.
        model = origin.build_model(config)
        full_config = _config.fill_defaults(config, family)
        init_params = functools.partial(_init_params, model, family, full_config)
        params = jax.jit(init_params, out_shardings=mesh and shardings(model, mesh))(key)
        return make_pretrained(origin, config, labels, model, params, model.init_state())


def _get_language_model_head(family: Family) -> str | None:
    """Returns the family's head `"next_token"` or `"masked_token"`, or None if it has neither."""
    return next((head for head in family.architectures.values() if head.endswith("_token")), None)


def _init_params(model: Layer, family: Family, config: Config, key: Array) -> Params:
    """Initializes each param by the family's rule, or else as the model's own layers do."""
    default_params = model.init(key)  # Under `jit`, the compiler drops the ones that are replaced.
    owners = leaf_owners(model, default_params)
    owner_by_path = dict(zip(paths.leaf_paths(default_params), owners, strict=True))

    def init_leaf(key_path: jax.tree_util.KeyPath, default: Array) -> Array:
        path = paths.from_key_path(key_path)
        path_without_indices = paths.join(name for name in path.split("/") if not name.isdigit())
        # `draw` returns the architecture's own initializer for this param, or None.
        initializer = family.draw(config, path_without_indices) if family.draw else None
        stddev = config.get("initializer_range")
        # The leading axes along which a `Repeat` layer stacks its blocks do not count.
        is_matrix = default.ndim - owner_by_path[path].num_stacked_axes > 1
        if initializer is None and stddev and is_matrix:
            initializer = jax.nn.initializers.normal(stddev)
        if initializer is None:
            return default
        path_hash = zlib.crc32(path.encode()) >> 1  # The shift makes it fit in an int32.
        array = initializer(jax.random.fold_in(key, path_hash), default.shape)
        return jnp.asarray(array, default.dtype)

    return jax.tree.map_with_path(init_leaf, default_params)
