"""Chooses how to shard each of a model's params over a device mesh."""

from __future__ import annotations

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
    """Chooses how to split a model's params over devices, for a model too large for one device.

    `jax.jit(model.init, out_shardings=shardings(model, mesh))(key)` initializes sharded params.
    Training keeps that sharding for the params, their gradients, the optimizer's state and the
    moving average of `ema=`.

    Args:
        model: Any layer.
        mesh: The device mesh. By default, each large array is sharded over the mesh's first axis,
            along the array's longest axis that divides evenly. The params of `Experts` are sharded
            by expert if the number of experts divides evenly.
        rules: Overrides the default with a `PartitionSpec` for each path pattern, such as
            `"query/weight"`. A pattern matches the end of an array's path, or of the path of a
            layer that contains the array. A match of the array itself wins over a match of a layer,
            and otherwise the first match wins. A spec leaves out the leading axes that `Repeat` and
            `Ensemble` add. It does include the axis of experts, so
            `{"experts": PartitionSpec("x")}` shards the experts over the mesh axis `"x"`.

    Returns:
        A pytree with the structure of the params, and a `NamedSharding` in place of each array.

    Raises:
        ValueError: If a pattern matches nothing, or its spec does not fit an array.

    >>> import jaxnn
    >>> mesh = jax.make_mesh((1,), ("devices",))
    >>> specs = jaxnn.shardings(jaxnn.Dense(64, 256), mesh)
    >>> tuple(specs["weight"].spec), tuple(specs["bias"].spec)  # The small bias is replicated.
    ((None, 'devices'), ())
    """
    require_layer("model", model)
    return shardings_for_tree(abstract_params(model), model, mesh, rules)


def _leading_axes(model: Layer | None, tree: PyTree) -> list[tuple[int, bool]]:
    """Returns `(num_axes, has_experts)` for each leaf.

    The first `num_axes` axes come from containers such as `Repeat`, and are never sharded.
    `has_experts` says whether the next axis indexes the experts of an `Experts` layer.
    """
    if model is None:
        return [(0, False)] * len(jax.tree.leaves(tree))
    expert_banks = [nested for nested in all_layers(model) if nested.layer._shards_stacked_axis]

    def leading_axes(owner: NestedLayer[Layer]) -> tuple[int, bool]:
        for bank in expert_banks:
            if owner.path[: len(bank.path)] == bank.path:
                return bank.num_stacked_axes, True
        return owner.num_stacked_axes, False

    return list(map(leading_axes, leaf_owners(model, tree)))


def _matches(pattern: str, path: str) -> bool:
    """Whether the pattern matches the array at `path`, or a layer that contains that array."""
    keys = path.split("/")
    return any(paths.matches(pattern, paths.join(keys[:n])) for n in range(len(keys), 0, -1))


def shardings_for_tree(tree: PyTree, model: Layer | None, mesh: Mesh, rules: Rules) -> PyTree:
    """Implements `shardings` for the model's params or, if `model` is None, for any pytree."""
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
        # A pattern that matches the array itself wins over one that matches a layer around it.
        direct = [pattern for pattern in rules if paths.matches(pattern, name)]
        pattern = next(iter(direct + [p for p in rules if _matches(p, name)]), None)
        spec = (
            _default_spec(shape[leading:], mesh, has_experts) if pattern is None else rules[pattern]
        )
        try:
            # An empty spec stays empty. The two calls below raise if the spec does not fit.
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


def _default_spec(shape: Shape, mesh: Mesh, has_experts: bool) -> PartitionSpec:
    """Shards the experts axis, or else the longest axis that divides evenly, of a large array."""
    axis = mesh.axis_names[0]
    divisible = [i for i, size in enumerate(shape) if size % mesh.shape[axis] == 0]
    if not divisible or math.prod(shape) < tuning.MIN_SHARDED_ELEMENTS:
        return PartitionSpec()
    longest = 0 if has_experts and 0 in divisible else max(divisible, key=shape.__getitem__)
    return PartitionSpec(*(axis if i == longest else None for i in range(len(shape))))
