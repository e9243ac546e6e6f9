"""Saves a model with its architecture, and loads it without running any code from the file."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import _devices, _storage
from jaxnn._arrays import as_data
from jaxnn._models import builtin, containers
from jaxnn._models.base import Layer, checked_state, fields, require_layer
from jaxnn._types import Params, Path, PyTree, State

MAX_NESTING = 32

_BUILT_IN: dict[str, type[Layer]] = {
    "Activation": builtin.Activation,
    "BatchNorm": builtin.BatchNorm,
    "Dense": builtin.Dense,
    "Dropout": builtin.Dropout,
    "Flatten": builtin.Flatten,
    "LayerNorm": builtin.LayerNorm,
    "Residual": containers.Residual,
    "Sequential": containers.Sequential,
}
_TREES = ("params", "state", "scaler")
_SCALARS = (bool, int, float, str, type(None))


@dataclasses.dataclass(frozen=True, eq=False)
class SavedModel:
    """What `load` returns: the arguments that `save` was given."""

    model: Layer
    params: Params
    state: State
    schema: dict[str, Any] | None
    scaler: Any
    metadata: Any


def save(
    path: Path,
    model: Layer,
    params: Params,
    *,
    state: State = None,
    schema: dict[str, Any] | None = None,
    scaler: Any = None,
    metadata: Any = None,
) -> None:
    """Writes one safetensors file, which replaces any file at `path` in a single step.

    Args:
        path: Where to write.
        model: The architecture. A custom layer's fields must be numbers, strings, None, layers,
            or tuples of them.
        params: Dicts, lists and tuples of arrays.
        state: The running statistics, if the model has any.
        schema: A `Table.schema`.
        scaler: From `fit_scaler`.
        metadata: Any JSON data. Arrays and tuples come back as lists.
    """
    require_layer("model", model)
    record = {"model": _describe(model, 0)}
    checked_state(model, params, state)
    tensors: dict[str, np.ndarray] = {}
    for name, tree in zip(_TREES, (params, state, scaler), strict=True):
        record[name] = _flatten(tree, name, tensors)
    record |= {"schema": _plain("schema", schema), "metadata": _plain("metadata", metadata)}
    _storage.write(path, "model", record, tensors)


def load(path: Path, *, custom_layers: Iterable[type[Layer]] = ()) -> SavedModel:
    """Reads a file that `save` wrote. `custom_layers` are the classes of your own layers in it.

    The scaler comes back as NumPy arrays. So do float64 params, unless `jax.enable_x64` is on.
    """
    custom = list(custom_layers)
    if not all(isinstance(kind, type) and issubclass(kind, Layer) for kind in custom):
        raise TypeError(f"custom_layers must hold subclasses of Layer, but got {custom}.")
    with _storage.read(path, "model") as file:
        record, unused = file.record, set(file.names)
        model = _build(record["model"], {kind.__name__: kind for kind in custom}, 0)
        require_layer("the model", model)

        def outline(name: str) -> jax.ShapeDtypeStruct:
            shape = file.shape(name)
            unused.remove(name)
            return jax.ShapeDtypeStruct(shape, np.float32)

        params, state, _ = (_unflatten(record[name], outline) for name in _TREES)
        checked_state(model, params, state)
        if unused:
            raise ValueError(f"the tensor {min(unused)!r} belongs to no layer.")
        params, state, scaler = (_unflatten(record[name], file.tensor) for name in _TREES)
        params, state = jax.tree.map(_to_device, (params, state))
        return SavedModel(model, params, state, record["schema"], scaler, record["metadata"])


def _to_device(array: np.ndarray) -> Any:
    return (
        jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
    )


def _deeper(depth: int) -> int:
    if depth >= MAX_NESTING:
        raise ValueError(f"layers are nested deeper than the limit of {MAX_NESTING}.")
    return depth + 1


def _describe(value: Any, depth: int) -> Any:
    if isinstance(value, Layer):
        name = type(value).__name__
        own = {field: _describe(item, _deeper(depth)) for field, item in fields(value).items()}
        return {"layer" if _BUILT_IN.get(name) is type(value) else "custom": name, "fields": own}
    if type(value) is tuple:
        return [_describe(item, depth) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in _SCALARS:
        raise TypeError(
            f"a layer's field {value!r} cannot be saved. Store a name, and look it up in forward."
        )
    return value


def _build(node: Any, custom: dict[str, type[Layer]], depth: int) -> Any:
    if isinstance(node, list):
        return tuple(_build(item, custom, depth) for item in node)
    if not isinstance(node, dict):
        return node
    name, known = (node["custom"], custom) if "custom" in node else (node["layer"], _BUILT_IN)
    if name not in known:
        advice = "Pass its class in custom_layers." if "custom" in node else "Upgrade jaxnn."
        raise ValueError(f"it has the unknown layer {name!r}. {advice}")
    own = {field: _build(item, custom, _deeper(depth)) for field, item in node["fields"].items()}
    declared: Any = known[name]
    derived = {field.name for field in dataclasses.fields(declared) if not field.init}
    return declared(**{field: item for field, item in own.items() if field not in derived})


def _flatten(tree: PyTree, name: str, tensors: dict[str, np.ndarray]) -> Any:
    """The tree as JSON data, with a tensor's name in each array's place."""
    if type(tree) is dict and all(type(key) is str for key in tree):
        escaped = {key: key.replace("%", "%25").replace("/", "%2F") for key in tree}
        return {"dict": {k: _flatten(v, f"{name}/{escaped[k]}", tensors) for k, v in tree.items()}}
    if type(tree) in (list, tuple):
        items = [_flatten(item, f"{name}/{i}", tensors) for i, item in enumerate(tree)]
        return {type(tree).__name__: items}
    if tree is None:
        return None
    if not isinstance(tree, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
        raise TypeError(
            f"{name} is a {type(tree).__name__}. Only arrays, lists, tuples and dicts with string "
            "keys can be saved."
        )
    tensors[name] = _devices.to_host(as_data(name, tree))
    return name


def _unflatten(node: Any, leaf: Callable[[str], Any]) -> PyTree:
    if node is None or isinstance(node, str):
        return node and leaf(node)
    ((kind, items),) = node.items()
    if kind == "dict":
        return {key: _unflatten(item, leaf) for key, item in items.items()}
    return {"list": list, "tuple": tuple}[kind](_unflatten(item, leaf) for item in items)


def _plain(name: str, value: Any) -> Any:
    def listed(item: Any) -> Any:
        if not isinstance(item, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name} must be JSON data, but holds a {type(item).__name__}.")
        return item.tolist()

    return json.loads(json.dumps(value, default=listed))
