"""Finds, swaps, freezes, adapts and watches the parts of any model.

A part's path is its keys in the params joined by `/`, such as `blocks/attention/query`. Wrappers
and `Repeat` add nothing to it, and `summary` shows it. Each `where` is one of these, or a list:

- A pattern, which matches the end of a path, whole keys at a time. `*` stays within one key. It
  selects the outermost layer at that path.
- A `Layer` class, or a function `(path, layer) -> bool`, which selects the layer that it matches.

One that matches nothing raises, and lists the nearest paths.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxnn._core import checks, padded, paths
from jaxnn._core.arrays import upcast
from jaxnn._core.errors import entry_point
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Array, Inputs, Params, PyTree, State, Unchecked
from jaxnn._model.apply import checked_inputs
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.fields import fields
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import (
    LayerPath,
    abstract_params,
    abstract_state,
    all_layers,
    frozen_leaves,
    is_built_in,
    leaf_owners,
)
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import DropPath
from jaxnn.layers._edits import FrozenArrays, LoRA
from jaxnn.layers._stacked import Repeat
from jaxnn.parts import _rebuilding as rebuilding
from jaxnn.parts import _selection as selection
from jaxnn.parts._capture import Patch, Watcher
from jaxnn.parts._rebuilding import fill_in, rebuild
from jaxnn.parts._selection import Where

__all__ = [
    "add_lora",
    "capture",
    "find",
    "freeze",
    "mask",
    "matrices",
    "merge_lora",
    "replace",
    "trainable",
    "unroll",
    "without_lora",
]


def find(model: Layer, where: Where) -> dict[str, Layer]:
    """The selected layers by path, in the model's order.

    >>> from jaxnn import transformer
    >>> list(find(transformer(10, 8, 2, 2), ["query", "value"]))
    ['2/0/1/query', '2/0/1/value']
    """
    found: dict[str, Layer] = {}
    for place in selection.layers(model, where):
        found.setdefault(paths.join(place.path), place.layer)
    return found


def replace(
    model: Layer,
    params: Params,
    where: Where,
    make: Callable[[Layer], Layer],
    *,
    key: Array | None = None,
    state: State = None,
) -> tuple[Layer, Params, State]:
    """Puts `make(layer)` in the place of each selected layer.

    Arrays whose paths and shapes still fit are kept. The others are made from `key`, and are not
    frozen by an earlier `freeze`.

    Returns:
        The new model, params and state.

    >>> from jaxnn import mlp
    >>> model, key = mlp([2, 8, 3]), jax.random.key(0)
    >>> replace(model, model.init(key), "2", lambda old: Dense(8, 5), key=key)[0].layers[2]
    Dense(8, 5)
    """
    chosen = {(place.path, place.layer) for place in selection.layers(model, where)}
    state = checked_state(model, params, state)

    def change(path: LayerPath, old: Layer, layer: Layer) -> Layer:
        if (path, old) in chosen:
            require_layer(f"what make gives for {paths.join(path)!r}", layer := make(layer))
        return layer

    new, new_params = _with_params(rebuild(model, change), params, key)
    fresh_state = leaves_by_path(new.init_state())
    fresh_state = {
        path: fresh_state[path] for path in rebuilding.missing(abstract_state(new), state)
    }
    return new, new_params, fill_in(abstract_state(new), leaves_by_path(state) | fresh_state)


def _with_params(model: Layer, old: Params, key: Array | None) -> tuple[Layer, Params]:
    fresh = rebuilding.fresh_params(model, rebuilding.missing(abstract_params(model), old), key)
    params = fill_in(abstract_params(model), leaves_by_path(old) | fresh)
    kept = leaves_by_path(params).keys() - fresh.keys()
    return _with_frozen_paths(model, lambda path: [path] if path in kept else []), params


def _with_frozen_paths(model: Layer, new_paths: Callable[[str], list[str]]) -> Layer:
    """After an edit, each frozen array's path from the model's root becomes `new_paths(path)`."""

    def change(path: LayerPath, _: Layer, layer: Layer) -> Layer:
        if not isinstance(layer, FrozenArrays):
            return layer
        prefix = paths.join([*path, ""])
        moved = (new for old in layer.arrays for new in new_paths(prefix + old))
        return dataclasses.replace(layer, arrays=tuple(new.removeprefix(prefix) for new in moved))

    return rebuild(model, change)


def freeze(model: Layer, where: Where = "*", *, keep: Where = ()) -> Layer:
    """The model, for the same params, with the selected ones left out of training.

    `keep` wins over `where`, and either may name an array, such as `"bias"`. Dropout stays on
    everywhere. A layer whose params are all frozen uses and keeps its running statistics.

    >>> from jaxnn import mlp
    >>> freeze(mlp([2, 8, 3]), keep=["2", "bias"]).arrays
    ('0/weight',)
    """
    frozen = selection.arrays(model, where) - selection.arrays(model, keep)
    return FrozenArrays(model, tuple(sorted(frozen)))


def mask(model: Layer, where: Where) -> PyTree:
    """A tree like the params, with True at the selected arrays, for `optax.masked` and the like.

    >>> mask(Dense(2, 3), "bias")
    {'bias': True, 'weight': False}
    """
    chosen = selection.arrays(model, where)
    return jax.tree.map_with_path(
        lambda keys, _: paths.from_key_path(keys) in chosen, abstract_params(model)
    )


def matrices(model: Layer) -> PyTree:
    """`mask` for the params of two or more axes, not counting those that stacking adds.

    >>> matrices(Repeat(Dense(2, 2), 3))
    {'bias': False, 'weight': True}
    """
    require_layer("model", model)
    leaves, structure = jax.tree.flatten(outline := abstract_params(model))
    pairs = zip(leaves, leaf_owners(model, outline), strict=True)
    return jax.tree.unflatten(structure, [leaf.ndim - place.stacked >= 2 for leaf, place in pairs])


def trainable(model: Layer) -> PyTree:
    """`mask` for the params that training changes.

    In a loop of your own, `optax.masked(optimizer, trainable(model))` keeps weight decay and
    optimizer state away from the frozen ones, whose gradients are zero.

    >>> trainable(freeze(Dense(2, 3), "weight"))
    {'bias': True, 'weight': False}
    """
    require_layer("model", model)
    leaves, structure = jax.tree.flatten(outline := abstract_params(model))
    frozen = set(frozen_leaves(model, outline))
    return jax.tree.unflatten(structure, [i not in frozen for i in range(len(leaves))])


def unroll(model: Layer, params: Params, *, state: State = None) -> tuple[Layer, Params, State]:
    """Makes each `Repeat` a `Sequential`, so that one block can be treated apart.

    Returns:
        The new model, params and state. Each block's path has its number.

    >>> model = Repeat(Dense(2, 2), 3)
    >>> len(unroll(model, model.init(jax.random.key(0)))[1])
    3
    """
    require_layer("model", model)
    state = checked_state(model, params, state)
    while repeat := next((p for p in all_layers(model) if type(p.layer) is Repeat), None):
        model, params, state = _unrolled(
            model, params, state, repeat.path, repeat.layer, repeat.stacked
        )
    return model, params, state


def _unrolled(
    model: Layer, params: Params, state: State, at: LayerPath, repeat: Unchecked, axis: int
) -> tuple[Layer, Params, State]:
    within = (place.layer for place in all_layers(repeat.layer))
    numbered = not is_built_in(repeat.layer) or any(type(layer) is DropPath for layer in within)
    blocks, prefix = (
        Sequential([repeat.layer] * repeat.times, _numbered=numbered),
        paths.join([*at, ""]),
    )

    def new_paths(path: str) -> list[str]:
        if not path.startswith(prefix):
            return [path]
        return [f"{prefix}{i}/{path.removeprefix(prefix)}" for i in range(repeat.times)]

    def unstacked(tree: PyTree, outline: PyTree) -> PyTree:
        arrays: dict[str, Array] = {}
        for path, array in leaves_by_path(tree).items():
            copies = (
                jnp.unstack(jnp.asarray(array), axis=axis) if path.startswith(prefix) else [array]
            )
            arrays.update(zip(new_paths(path), copies, strict=True))
        return fill_in(outline, arrays)

    def change(path: LayerPath, old: Layer, layer: Layer) -> Layer:
        if (path, old) == (at, repeat):
            return blocks
        if isinstance(layer, FrozenArrays) and layer != old:  # It is around the Repeat.
            around = paths.join([*path, ""])
            moved = (new for array in layer.arrays for new in new_paths(around + array))
            return dataclasses.replace(layer, arrays=tuple(p.removeprefix(around) for p in moved))
        return layer

    new = rebuild(model, change)
    return new, unstacked(params, abstract_params(new)), unstacked(state, abstract_state(new))


@entry_point
def capture(
    model: Layer,
    params: Params,
    x: Inputs,
    where: Where,
    *,
    patch: Mapping[Unchecked, Patch] | None = None,
    state: State = None,
    key: Array | None = None,
    training: bool = False,
) -> tuple[Inputs, dict[str, Inputs]]:
    """`model.apply`, with the outputs of the selected parts.

    It works under `jit`, `grad` and `vmap`.
    Within a `Repeat` or an `Ensemble`, a value has a leading axis of the copies. A part that runs
    twice gives a list. An `Attention`'s path followed by `/weights` gives its weights, of shape
    `(batch, heads, queries, keys)`.

    Args:
        model: Any layer.
        params: Its parameters.
        x: As in `apply`.
        where: The parts to capture. `[]` is none.
        patch: For each `where`, a function from a part's outputs to what takes their place. If it
            has an argument `index`, that is the number of the copy. Captured values are patched.
        state: The running statistics, if the model has any.
        key: For layers that sample, and in training for dropout.
        training: Whether to run as `apply_training` does. The new statistics are dropped.

    Returns:
        The outputs, and the captured values by path.

    >>> model = Sequential({"hidden": Dense(2, 4), "head": Dense(4, 3)})
    >>> capture(model, model.init(jax.random.key(0)), np.ones((5, 2)), "hidden")[1]["hidden"].shape
    (5, 4)
    """
    require_layer("model", model)
    watcher, x = Watcher(model, where, patch or {}), checked_inputs(model, params, state, x)
    params, state, x = jax.tree.map(jnp.asarray, (params, checked_state(model, params, state), x))
    context = Context(
        key=checks.optional_key(key), training=checks.flag("training", training), _hooks=(watcher,)
    )
    return padded.strip_lengths(run_model(model, params, state, x, context)[0]), watcher.captured()


def add_lora(
    model: Layer,
    params: Params,
    where: Where,
    *,
    key: Array,
    rank: int,
    alpha: float | None = None,
    keep: Where = (),
) -> tuple[Layer, Params]:
    """Gives each `Dense` in the selected layers a low-rank update, and freezes all else.

    Each gains `lora_a` of shape `(in, rank)` and `lora_b` of shape `(rank, out)`, which starts at
    zero, so the outputs do not change. It adds `alpha / rank * x @ lora_a @ lora_b`.

    Args:
        model: Any layer.
        params: Its parameters.
        where: The layers to adapt.
        key: For `lora_a`.
        rank: The width of the update.
        alpha: None is `rank`.
        keep: What else stays trainable, such as a new head.

    Returns:
        The new model and params.

    >>> model, key = Dense(64, 64), jax.random.key(0)
    >>> add_lora(model, model.init(key), Dense, key=key, rank=2)[1]["lora_a"].shape
    (64, 2)
    """
    checked_state(model, params, model.init_state())
    targets = set[LayerPath]()
    for place in selection.layers(model, where):
        within = {(*place.path, *p.path) for p in all_layers(place.layer) if type(p.layer) is Dense}
        targets |= within
    if not targets:
        raise ValueError(f"{where!r} selects no plain Dense layer, and only those can get LoRA.")
    options = {"rank": rank, "alpha": rank if alpha is None else alpha}
    return with_lora(model, params, dict.fromkeys(targets, options), key, keep)


def with_lora(
    model: Layer, params: Params, options: Mapping[LayerPath, Unchecked], key: Array, keep: Where
) -> tuple[Layer, Params]:
    """`options` has the rank and alpha for each path."""

    def change(path: LayerPath, _: Layer, layer: Layer) -> Layer:
        is_target = path in options and type(layer) is Dense
        return LoRA(**fields(layer), **options[path]) if is_target else layer

    adapted, params = _with_params(rebuild(model, change), params, key)
    every, trained = paths.leaf_paths(params), selection.arrays(adapted, ["lora_a", "lora_b"])
    if held := [every[i] for i in frozen_leaves(adapted, params) if every[i] in trained]:
        raise ValueError(f"{held[0]} would never train, since it lies in a Frozen. Take that off.")
    frozen = set(every) - trained - selection.arrays(adapted, keep)
    return FrozenArrays(adapted, tuple(sorted(frozen)), for_lora=True), params


def merge_lora(model: Layer, params: Params) -> tuple[Layer, Params]:
    """Adds each low-rank update to its weight. One of 16 bits becomes float32, to hold the sum.

    Returns:
        The model as it was before `add_lora`, and params with which it gives the adapted outputs.
    """
    checked_state(model, params, model.init_state())
    arrays = leaves_by_path(params)
    for place in selection.layers(model, LoRA):
        lora: Unchecked = place.layer
        weight, a, b = (paths.join([*place.path, name]) for name in ("weight", "lora_a", "lora_b"))
        update = jnp.matmul(upcast(arrays[a]), upcast(arrays[b]), precision="highest")
        arrays[weight] = upcast(arrays[weight]) + lora.alpha / lora.rank * update
    return without_lora(model, fill_in(abstract_params(model), arrays))


def without_lora(model: Layer, params: Params) -> tuple[Layer, Params]:
    """The model as it was before `add_lora`, with the very arrays that it has in `params`.

    >>> model, key = Dense(4, 4), jax.random.key(0)
    >>> without_lora(*add_lora(model, model.init(key), Dense, key=key, rank=2))[0]
    Dense(4, 4)
    """
    checked_state(model, params, model.init_state())
    selection.layers(model, LoRA)  # It raises if there is none.

    def change(_path: LayerPath, _old: Layer, layer: Layer) -> Layer:
        if isinstance(layer, FrozenArrays) and layer.for_lora:
            return layer.layer
        return layer.without_lora() if isinstance(layer, LoRA) else layer

    plain = rebuild(model, change)
    return plain, fill_in(abstract_params(plain), leaves_by_path(params))
