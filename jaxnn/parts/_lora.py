"""Low-rank adaptation (LoRA, Hu et al., 2021): adding, merging and removing low-rank updates.

LoRA fine-tunes a model by freezing its weights, and training two small matrices per dense layer.
Those two matrices are the layer's adapter.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxnn._core import paths
from jaxnn._core.arrays import upcast
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Array, Params
from jaxnn._model.boundary import api_boundary
from jaxnn._model.fields import fields
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import LayerPath, abstract_params, all_layers, frozen_leaves
from jaxnn.layers._dense import Dense
from jaxnn.layers._edits import FrozenArrays, LoRA
from jaxnn.parts._rebuilding import rebuild, transfer_params, tree_from_paths
from jaxnn.parts._selection import Where, path_prefix, select_arrays, select_layers


@api_boundary
def add_lora(
    model: Layer,
    params: Params,
    where: Where,
    *,
    key: Array,
    rank: int,
    alpha: float | None = None,
    dropout: float = 0.0,
    keep: Where = (),
) -> tuple[Layer, Params]:
    """Adds a low-rank update to each `Dense` in the selected layers, and freezes everything else.

    This is LoRA (Hu et al., 2021), which fine-tunes a large model by training few params. Each
    adapted layer gets an adapter: the matrices `lora_a` of shape `(in, rank)` and `lora_b` of shape
    `(rank, out)`. It adds `alpha / rank * x @ lora_a @ lora_b` to its outputs. `lora_b` starts at
    zero, so the outputs are unchanged until training begins.

    Args:
        model: Any layer.
        params: The model's params.
        where: The layers to adapt, such as `"attention/*"`, as in `parts.find`.
        key: A random key for initializing `lora_a`.
        rank: The rank of the update.
        alpha: Scales the update by `alpha / rank`. Defaults to `rank`.
        dropout: The dropout rate for the inputs of each update, in training.
        keep: Other layers or arrays that stay trainable, such as a new output layer, as in
            `parts.freeze`.

    Returns:
        The new model and params.

    >>> from jaxnn import Dense
    >>> model, key = Dense(4, 3), jax.random.key(0)
    >>> model, params = add_lora(model, model.init(key), Dense, key=key, rank=2)
    >>> jax.tree.map(np.shape, params)
    {'bias': (3,), 'lora_a': (4, 2), 'lora_b': (2, 3), 'weight': (4, 3)}
    """
    _check_params(model, params)
    dense_paths = set[LayerPath]()
    for selected in select_layers(model, where):
        for nested in all_layers(selected.layer):
            if type(nested.layer) is Dense:  # Not a subclass, which may compute something else.
                dense_paths.add((*selected.path, *nested.path))
    if not dense_paths:
        raise ValueError(f"{where!r} selects no plain Dense layer, and only those can get LoRA.")
    options = {"rank": rank, "alpha": rank if alpha is None else alpha, "dropout": dropout}
    return insert_lora(model, params, dict.fromkeys(dense_paths, options), key, keep)


@api_boundary
def merge_lora(model: Layer, params: Params) -> tuple[Layer, Params]:
    """Adds each low-rank update to its layer's weight, and removes the adapters.

    A 16-bit weight becomes float32, so that the update is not lost to rounding.

    Args:
        model: A model with adapters, as in `parts.add_lora`.
        params: The adapted model's params.

    Returns:
        The model as it was before `add_lora`, and params with which it gives the adapted outputs.

    >>> from jaxnn import Dense
    >>> model, params = Dense(1, 1, use_bias=False), {"weight": np.array([[1.0]])}
    >>> model, params = add_lora(model, params, Dense, key=jax.random.key(0), rank=1)
    >>> params |= {"lora_a": np.array([[2.0]]), "lora_b": np.array([[3.0]])}  # As if trained.
    >>> model, params = merge_lora(model, params)
    >>> model, params["weight"].tolist()  # 1 + 2 * 3
    (Dense(1, 1, use_bias=False), [[7.0]])
    """
    _check_params(model, params)
    arrays = leaves_by_path(params)
    for nested in select_layers(model, LoRA):
        lora: Any = nested.layer
        prefix = path_prefix(nested.path)
        weight, a, b = (
            upcast(jnp.asarray(arrays[prefix + name])) for name in ("weight", "lora_a", "lora_b")
        )
        update = jnp.matmul(a, b, precision="highest")
        arrays[f"{prefix}weight"] = weight + lora.alpha / lora.rank * update
    return without_lora(model, tree_from_paths(abstract_params(model), arrays))


@api_boundary
def without_lora(model: Layer, params: Params) -> tuple[Layer, Params]:
    """Removes the adapters, and discards their low-rank updates.

    Args:
        model: A model with adapters, as in `parts.add_lora`.
        params: The adapted model's params.

    Returns:
        The model as it was before `add_lora`, and its arrays from `params`, which are not copied.

    >>> from jaxnn import Dense
    >>> model, key = Dense(4, 3), jax.random.key(0)
    >>> model, params = add_lora(model, model.init(key), Dense, key=key, rank=2)
    >>> model, params = without_lora(model, params)
    >>> model, list(params)
    (Dense(4, 3), ['bias', 'weight'])
    """
    _check_params(model, params)
    select_layers(model, LoRA)  # Raises if the model has no adapter.

    def remove_adapter(_path: LayerPath, _before_rebuild: Layer, layer: Layer) -> Layer:
        if isinstance(layer, FrozenArrays) and layer.for_lora:
            # This is the wrapper with which `add_lora` froze the other params.
            return layer.layer
        return layer.without_lora() if isinstance(layer, LoRA) else layer

    # `rebuild` calls its function on every layer, innermost first, and swaps in the result.
    base_model = rebuild(model, remove_adapter)
    return base_model, tree_from_paths(abstract_params(base_model), leaves_by_path(params))


def insert_lora(
    model: Layer,
    params: Params,
    options: Mapping[LayerPath, Mapping[str, Any]],
    key: Array,
    keep: Where,
) -> tuple[Layer, Params]:
    """Implements `add_lora`, given the options of `LoRA` for the path of each `Dense`."""

    def add_adapter(path: LayerPath, _before_rebuild: Layer, layer: Layer) -> Layer:
        if path in options and type(layer) is Dense:
            return LoRA(**fields(layer), **options[path])
        return layer

    # Keeps the existing arrays, and initializes `lora_a` and `lora_b`.
    adapted, params = transfer_params(rebuild(model, add_adapter), params, key)
    array_paths = paths.leaf_paths(params)
    lora_paths = select_arrays(adapted, ["lora_a", "lora_b"])
    for i in frozen_leaves(adapted, params):
        if array_paths[i] in lora_paths:
            raise ValueError(
                f"{array_paths[i]} would never train, since it is inside a Frozen layer. "
                "Remove that wrapper."
            )
    frozen = set(array_paths) - lora_paths - select_arrays(adapted, keep)
    return FrozenArrays(adapted, tuple(sorted(frozen)), for_lora=True), params


def _check_params(model: Layer, params: Params) -> None:
    """Raises unless `params` have the structure and shapes that `model` expects."""
    check_params_and_state(model, params, model.init_state())
