"""Answers questions about a model's structure: its sublayers, their traits and their param shapes.

A layer lists its sublayers ("parts") in `Layer.parts`, and declares properties in `Layer.traits`,
such as whether it treats the rows (examples) of a batch independently. The functions here check
and cache what those methods return, and combine the results over an entire model.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple

import jax

from jaxnn._core import paths
from jaxnn._core.caching import Shapes, memoize
from jaxnn._core.types import Params, PartName, PyTree
from jaxnn._model.context import LayerPath
from jaxnn._model.fields import fields
from jaxnn._model.protocol import LayerLike, LayerT
from jaxnn._model.static_dataclass import BUILT_IN_CLASSES, StaticDataclass
from jaxnn._model.sublayers import as_sublayer
from jaxnn._model.traits import Traits


class NoInitError(TypeError):
    """The model is a plain function with no `init`, so the shapes of its params are unknown."""


@memoize
def abstract_params(layer: LayerLike) -> PyTree:
    """Returns the params that the layer expects, with a `ShapeDtypeStruct` for each array."""
    has_user_init = _defining_class(type(original_layer(layer)), "init") not in BUILT_IN_CLASSES
    if has_user_init or not layer._has_user_code:
        return _trace_init(layer)
    # `memoize` soon drops results that involve user code. But a built-in `init` only assembles the
    # params of the parts, so its result stays valid as long as the parts' shapes are the same.
    parts = parts_of(layer).items()
    return _cached_trace_init(layer, tuple((name, Shapes(abstract_params(p))) for name, p in parts))


def _trace_init(layer: LayerLike) -> PyTree:
    return jax.eval_shape(lambda: layer.init(jax.random.key(0)))


@functools.lru_cache(maxsize=1024)
def _cached_trace_init(layer: LayerLike, _shapes_of_parts: Hashable) -> PyTree:
    # Tracing `init` takes a millisecond per array, which is too long to repeat in every call.
    return _trace_init(layer)


@memoize
def abstract_state(layer: LayerLike) -> PyTree:
    """Returns the state that the layer expects, with a `ShapeDtypeStruct` for each array."""
    return jax.eval_shape(lambda: layer.init_state())


@memoize
def parts_of(layer: LayerLike[LayerT]) -> dict[PartName, LayerT]:
    """Returns `layer.parts()`, after checking its keys and making its functions layers."""
    parts = layer.parts()
    if not isinstance(parts, Mapping) or not all(isinstance(name, PartName) for name in parts):
        raise TypeError(
            f"{type(layer).__name__}.parts must return a dict of layers by their keys in the "
            f"params, but gave {parts!r}."
        )
    return {name: as_sublayer(f"the part {name!r}", part) for name, part in parts.items()}


def original_layer(layer: LayerLike[LayerT]) -> LayerT:
    """Returns the layer as it was before the module `jaxnn.parts` replaced any of its parts."""
    return layer._unedited()


def _check_part_names(layer: LayerLike) -> None:
    """Raises if a part has params, but its name is not a key of the layer's params."""
    named = {name: part for name, part in parts_of(layer).items() if name is not None}
    if not named or type(layer) in BUILT_IN_CLASSES:
        return
    params = abstract_params(layer)
    keys = list(params if isinstance(params, Mapping) else range(len(params or ())))
    for name, part in named.items():
        if name not in keys and jax.tree.leaves(abstract_params(part)):
            raise ValueError(
                f"{type(layer).__name__}.parts has the key {name!r}, but its params have {keys}. "
                "Name each part by its key in what init returns, or None if it uses the layer's "
                "params directly."
            )


def _defining_class(cls: type, *methods: str) -> type:
    """Returns the first class in the method resolution order that defines any of `methods`."""
    return next(base for base in cls.__mro__ if any(name in vars(base) for name in methods))


def has_user_forward(cls: type) -> bool:
    """Whether the `forward` of a layer class was written by the user."""
    return _defining_class(cls, "forward") not in BUILT_IN_CLASSES


def runs_user_code(layer: LayerLike) -> bool:
    """Whether the layer's own `forward` or `call` was written by the user, ignoring its parts."""
    layer = original_layer(layer)
    is_overridden = _defining_class(type(layer), "forward", "call") not in BUILT_IN_CLASSES
    return is_overridden or layer._calls_user_function()


def _is_outdated(layer: LayerLike, method: str) -> bool:
    """Whether a subclass has overridden what the layer computes, but has inherited `method`."""
    # `output_steps` says which output time steps are padding, so it is part of the computation.
    latest = _defining_class(type(layer), method, "forward", "call", "output_steps")
    return method not in vars(latest)


def _checked_traits(layer: LayerLike) -> Traits | None:
    traits = layer.traits()
    if not isinstance(traits, Traits | None):
        raise TypeError(
            f"{type(layer).__name__}.traits must return jaxnn.Traits or None, but gave {traits!r}."
        )
    return traits


@memoize
def traits_of(layer: LayerLike) -> Traits | None:
    """Returns the layer's traits, or None if they were declared for a base class's computation."""
    return None if _is_outdated(layer, "traits") else _checked_traits(layer)


@memoize
def inherited_traits(layer: LayerLike) -> Traits:
    """Returns the traits to read `float32`, `stacked` and `frozen` from.

    Those three say how to treat the layer, and make no claim about its code. So unlike `traits_of`,
    this keeps them when a subclass overrides `forward`.
    """
    return _checked_traits(original_layer(layer)) or Traits()


@memoize
def overrides_advance(layer: LayerLike) -> bool:
    """Whether the layer has an `advance` (incremental decoding) written for its own `forward`."""
    layer = original_layer(layer)
    # Tests that the defining class is not `Layer`, the only direct subclass of `StaticDataclass`.
    is_overridden = StaticDataclass not in _defining_class(type(layer), "advance").__bases__
    return is_overridden and not _is_outdated(layer, "advance")


class NestedLayer(NamedTuple, Generic[LayerT]):
    """A layer inside a model, with the effects of the containers around it."""

    layer: LayerT
    path: LayerPath
    num_stacked_axes: int  # The leading axes that containers such as `Repeat` add to its params.
    frozen: bool  # Whether training leaves the layer's params unchanged.


def _walk(
    layer: LayerLike, path: LayerPath, num_stacked: int, frozen: bool
) -> Iterator[NestedLayer]:
    _check_part_names(layer)
    settings, parts = inherited_traits(layer), parts_of(layer)
    inside = num_stacked + settings.stacked, frozen or settings.frozen
    # A container's settings apply to its parts, and not to any arrays that it has beside them.
    yield NestedLayer(layer, path, *((num_stacked, frozen) if parts else inside))
    for name, part in parts.items():
        yield from _walk(part, path if name is None else (*path, name), *inside)


@memoize
def all_layers(model: LayerLike[LayerT]) -> tuple[NestedLayer[LayerT], ...]:
    """Returns the model and all the layers in it, with each layer before its parts."""
    frozen_paths = _frozen_param_paths(model)

    def all_arrays_are_frozen(nested: NestedLayer) -> bool:
        if not frozen_paths or parts_of(nested.layer):
            return False
        names = paths.leaf_paths(abstract_params(nested.layer))
        return bool(names) and all(paths.join([*nested.path, n]) in frozen_paths for n in names)

    return tuple(
        nested._replace(frozen=nested.frozen or all_arrays_are_frozen(nested))
        for nested in _walk(model, path=(), num_stacked=0, frozen=False)
    )


@memoize
def _frozen_param_paths(model: LayerLike) -> frozenset[str]:
    """Returns the paths of the arrays that were frozen one by one, and not as part of a layer."""
    return frozenset(
        paths.join([*nested.path, name])
        for nested in _walk(model, path=(), num_stacked=0, frozen=False)
        for name in nested.layer._frozen_param_paths()
    )


class ModelTraits(NamedTuple):
    """The traits of all of a model's layers, combined."""

    declared: bool  # Every layer declares traits.
    rowwise: bool  # Every layer treats the rows of a batch independently.
    stepwise: bool  # Every layer treats time steps independently.
    reads_mask: bool  # Some layer computes batch statistics over the rows in `context.mask`.
    mixes_rows: bool  # Some layer declares that rows interact by design, as a graph's nodes do.

    @property
    def ignores_masked_rows(self) -> bool:
        """Whether a masked row cannot affect other rows, so that padding rows can be added."""
        return self.declared and not self.mixes_rows


@memoize
def model_traits(model: LayerLike) -> ModelTraits:
    per_layer = [traits_of(nested.layer) for nested in all_layers(model)]
    declared = [traits for traits in per_layer if traits is not None]
    all_declared = len(declared) == len(per_layer)
    return ModelTraits(
        all_declared,
        rowwise=all_declared and all(traits.rowwise for traits in declared),
        stepwise=all_declared and all(traits.stepwise for traits in declared),
        # `rowwise=None` declares that rows interact only through batch statistics.
        reads_mask=any(traits.rowwise is None for traits in declared),
        mixes_rows=any(traits.rowwise is False for traits in declared),
    )


@memoize
def is_built_in(model: LayerLike) -> bool:
    """Whether every layer of the model is one of jaxnn's own classes, with jaxnn's own formula."""
    layers = [original_layer(nested.layer) for nested in all_layers(model)]
    return all(type(layer) in BUILT_IN_CLASSES and not runs_user_code(layer) for layer in layers)


def leaf_owners(model: LayerLike[LayerT], params: Params) -> list[NestedLayer[LayerT]]:
    """Returns, for each leaf of `params`, the innermost layer that it belongs to."""
    by_path = {nested.path: nested for nested in all_layers(model)}

    def owner(keys: Sequence[object]) -> NestedLayer[LayerT]:
        path: tuple[Any, ...] = tuple(getattr(k, "idx", getattr(k, "key", None)) for k in keys)
        return next(by_path[path[:n]] for n in range(len(path), -1, -1) if path[:n] in by_path)

    return [owner(keys) for keys, _ in jax.tree.leaves_with_path(params)]


def frozen_leaves(model: LayerLike, params: Params) -> tuple[int, ...]:
    """Returns the indices, in `jax.tree.leaves(params)`, of the arrays that must not be trained."""
    frozen_paths = _frozen_param_paths(model)
    if not frozen_paths and not any(nested.frozen for nested in all_layers(model)):
        return ()
    pairs = zip(paths.leaf_paths(params), leaf_owners(model, params), strict=True)
    return tuple(i for i, (path, owner) in enumerate(pairs) if owner.frozen or path in frozen_paths)


def holds_layers(value: object) -> bool:
    """Whether a field's value is a layer, or a tuple that contains one."""
    if type(value) is tuple:
        return any(map(holds_layers, value))
    return isinstance(value, StaticDataclass)


def short_name(layer: LayerLike) -> str:
    """Returns the layer's `repr`, or only its class name if the `repr` would list sublayers."""
    layer = original_layer(layer)
    lists_sublayers = parts_of(layer) and holds_layers(tuple(fields(layer).values()))
    return type(layer).__name__ if lists_sublayers else repr(layer)


def part_label(path: LayerPath) -> str:
    """Returns how error messages refer to a sublayer, such as `layer 2` or `part 'head'`."""
    if isinstance(path[-1], int):
        return f"layer {paths.join(path)}"
    return f"part {paths.join(path)!r}"
