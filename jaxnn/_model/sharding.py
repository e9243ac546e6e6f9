"""`shardings`: how to split a model's params over a mesh."""

import math
from collections.abc import Mapping

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import tuning
from jaxnn._core import paths
from jaxnn._core.types import PyTree, Shape
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import owners, params_outline

Rules = Mapping[str, PartitionSpec] | None


def shardings(model: Layer, mesh: Mesh, rules: Rules = None) -> PyTree:
    """A `NamedSharding` for each of a model's params.

    `jax.jit(model.init, out_shardings=shardings(model, mesh))(key)` makes such params. Training
    keeps them so, with their gradients, optimizer state and average.

    Args:
        model: Any layer.
        mesh: The devices. By default, each large array is split over the first axis, along its
            longest side that divides evenly.
        rules: A `PartitionSpec` for each pattern, such as `"query/weight"`. A pattern matches the
            end of an array's path, and the first match wins. A spec leaves out the axes that
            `Repeat` and `Ensemble` add.

    Raises:
        ValueError: A pattern matches nothing, or its spec does not fit an array.

    >>> from jaxnn import Dense
    >>> mesh = jax.make_mesh((1,), ("devices",))
    >>> tuple(shardings(Dense(64, 256), mesh)["weight"].spec)
    (None, 'devices')
    """
    require_layer("model", model)
    params = params_outline(model)
    return for_tree(params, [place.stacked for place in owners(model, params)], mesh, rules)


def for_tree(tree: PyTree, stacked: list[int], mesh: Mesh, rules: Rules) -> PyTree:
    """`stacked` has, for each leaf, the number of leading axes that are never split."""
    if not isinstance(mesh, Mesh) or not mesh.axis_names:
        raise TypeError(f"mesh must be a jax.sharding.Mesh with an axis, but got {mesh!r}.")
    names, rules = paths.of_leaves(tree), dict(rules or {})
    for pattern, spec in rules.items():
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"rules[{pattern!r}] must be a PartitionSpec, but got {spec!r}.")
        if not any(paths.matches(pattern, name) for name in names):
            raise paths.no_match(pattern, names)

    def sharding(name: str, shape: Shape, leading: int) -> NamedSharding:
        pattern = next((pattern for pattern in rules if paths.matches(pattern, name)), None)
        spec = _default(shape[leading:], mesh) if pattern is None else rules[pattern]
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
        structure, map(sharding, names, (leaf.shape for leaf in leaves), stacked)
    )


def _default(shape: Shape, mesh: Mesh) -> PartitionSpec:
    axis = mesh.axis_names[0]
    sides = [i for i, size in enumerate(shape) if size % mesh.shape[axis] == 0]
    if not sides or math.prod(shape) < tuning.SHARDED_ELEMENTS:
        return PartitionSpec()
    longest = max(sides, key=shape.__getitem__)
    return PartitionSpec(*(axis if i == longest else None for i in range(len(shape))))
