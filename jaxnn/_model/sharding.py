"""`shardings`: how to split a model's params over a mesh."""

import math
from collections.abc import Mapping

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import tuning
from jaxnn._core import paths
from jaxnn._core.types import PyTree, Shape
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import NestedLayer, abstract_params, all_layers, leaf_owners

Rules = Mapping[str, PartitionSpec] | None


def shardings(model: Layer, mesh: Mesh, rules: Rules = None) -> PyTree:
    """A `NamedSharding` for each of a model's params.

    `jax.jit(model.init, out_shardings=shardings(model, mesh))(key)` makes such params. Training
    keeps them so, with their gradients, optimizer state and average.

    Args:
        model: Any layer.
        mesh: The devices. By default, each large array is split over the first axis, along its
            longest side that divides evenly. `Experts` are split by expert, if that divides evenly.
        rules: A `PartitionSpec` for each pattern, such as `"query/weight"`. A pattern matches the
            end of an array's path or of a part's around it, and the first match wins. A spec
            leaves out the axes that `Repeat` and `Ensemble` add. That of the experts is its first,
            so `{"experts": PartitionSpec("x")}` splits them over the axis `"x"`.

    Raises:
        ValueError: A pattern matches nothing, or its spec does not fit an array.

    >>> from jaxnn import Dense
    >>> mesh = jax.make_mesh((1,), ("devices",))
    >>> tuple(shardings(Dense(64, 256), mesh)["weight"].spec)
    (None, 'devices')
    """
    require_layer("model", model)
    return for_tree(abstract_params(model), model, mesh, rules)


def _leading_axes(model: Layer | None, tree: PyTree) -> list[tuple[int, bool]]:
    """For each leaf, how many axes are never split, and whether the next is one of experts."""
    if model is None:
        return [(0, False)] * len(jax.tree.leaves(tree))
    banks = [place for place in all_layers(model) if place.layer._shards_stacked_axis]

    def of(place: NestedLayer) -> tuple[int, bool]:
        around = (bank for bank in banks if place.path[: len(bank.path)] == bank.path)
        return next(((bank.stacked, True) for bank in around), (place.stacked, False))

    return list(map(of, leaf_owners(model, tree)))


def _matches(pattern: str, path: str) -> bool:
    keys = path.split("/")
    return any(paths.matches(pattern, paths.join(keys[:n])) for n in range(len(keys), 0, -1))


def for_tree(tree: PyTree, model: Layer | None, mesh: Mesh, rules: Rules) -> PyTree:
    """For a model's params, or with no model for any tree."""
    if not isinstance(mesh, Mesh) or not mesh.axis_names:
        raise TypeError(f"mesh must be a jax.sharding.Mesh with an axis, but got {mesh!r}.")
    names, rules = paths.leaf_paths(tree), dict(rules or {})
    for pattern, spec in rules.items():
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"rules[{pattern!r}] must be a PartitionSpec, but got {spec!r}.")
        if not any(_matches(pattern, name) for name in names):
            raise paths.no_match_error(pattern, names)

    def sharding(name: str, shape: Shape, axes: tuple[int, bool]) -> NamedSharding:
        leading, has_experts = axes
        # One that names the array itself comes before one that names a part around it.
        naming = [pattern for pattern in rules if paths.matches(pattern, name)]
        pattern = next(iter(naming + [p for p in rules if _matches(p, name)]), None)
        spec = _default(shape[leading:], mesh, has_experts) if pattern is None else rules[pattern]
        try:
            result = NamedSharding(mesh, PartitionSpec(*[None] * leading * any(spec), *spec))
            result.check_compatible_aval(shape)
            result.shard_shape(shape)
        except (ValueError, KeyError) as error:
            raise ValueError(
                f"rules[{pattern!r}] = {spec} does not fit {name}, of shape {shape[leading:]}, on "
                f"a mesh of shape {dict(mesh.shape)}."
            ) from error
        return result

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, map(sharding, names, (leaf.shape for leaf in leaves), _leading_axes(model, tree))
    )


def _default(shape: Shape, mesh: Mesh, has_experts: bool) -> PartitionSpec:
    axis = mesh.axis_names[0]
    sides = [i for i, size in enumerate(shape) if size % mesh.shape[axis] == 0]
    if not sides or math.prod(shape) < tuning.SHARDED_ELEMENTS:
        return PartitionSpec()
    longest = 0 if has_experts and 0 in sides else max(sides, key=shape.__getitem__)
    return PartitionSpec(*(axis if i == longest else None for i in range(len(shape))))
