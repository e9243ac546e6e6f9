"""Saves a model with its architecture, and loads it without running any code from the file."""

import dataclasses
import json
from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices
from jaxnn._core.types import AnyArray, FilePath, Json, Params, PyTree, State, Unchecked
from jaxnn._files import architecture, formats, storage, trees
from jaxnn._model import sharding
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.sharding import Rules


@dataclasses.dataclass(frozen=True, eq=False)
class SavedModel:
    """What `load` returns: the arguments that `save` was given."""

    model: Unchecked  # A `Layer`, or None for a bare pytree.
    params: Params
    state: State
    schema: Json
    scaler: PyTree
    metadata: Json


def save(
    path: FilePath,
    model: Layer | None,
    params: Params,
    *,
    state: State = None,
    schema: Json = None,
    scaler: PyTree = None,
    metadata: Json = None,
) -> None:
    """Writes one safetensors file, which replaces any file at `path` in a single step.

    Args:
        path: Where to write.
        model: The architecture. A custom layer's fields must be numbers, strings, None, layers,
            or tuples of them. None stores `params` alone.
        params: Dicts, lists and tuples of arrays. With no model, any pytree of arrays.
        state: The running statistics, if the model has any.
        schema: A `Table.schema`.
        scaler: From `fit_scaler`.
        metadata: Any JSON data. Arrays and tuples come back as lists.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/tree.safetensors", None, {"scale": np.ones(2)})
    ...     load(f"{folder}/tree.safetensors").params["scale"].tolist()
    [1.0, 1.0]
    """
    if model is not None:
        require_layer("model", model)
    tensors: dict[str, AnyArray] = {}
    record = formats.ModelRecord(
        model=architecture.describe(model, {}),
        params=trees.flatten(params, "params", tensors, any_node=model is None),
        state=trees.flatten(state, "state", tensors),
        scaler=trees.flatten(scaler, "scaler", tensors),
        schema=_plain("schema", schema),
        metadata=_plain("metadata", metadata),
    )
    if model is not None:
        checked_state(model, params, state)
    storage.write(path, "model", record, tensors)


def load(
    path: FilePath,
    *,
    custom_layers: Iterable[type[Layer]] = (),
    like: PyTree = None,
    mesh: Mesh | None = None,
    rules: Rules = None,
) -> SavedModel:
    """Reads a file that `save` wrote.

    The scaler comes back as NumPy arrays. So do float64 params, unless `jax.enable_x64` is on.

    Args:
        path: The file.
        custom_layers: The classes of your own layers in it.
        like: A pytree whose structure the params get, such as an Equinox module. Its leaves must
            have the stored shapes and dtypes. Functions among them are kept.
        mesh: Reads the params straight into `shardings(model, mesh, rules)`.
        rules: As in `shardings`.

    Raises:
        ValueError: The file is damaged, foreign or newer, or does not fit `like`.
    """
    custom = architecture.Classes()
    for kind in custom_layers:
        if not (isinstance(kind, type) and issubclass(kind, Layer)):
            raise TypeError(f"custom_layers must hold subclasses of Layer, but got {kind!r}.")
        architecture.enter(custom, kind)
    if rules is not None and mesh is None:
        raise ValueError("rules say how to split the params over a mesh, so they need mesh=.")
    with storage.read(path, "model") as file:
        record: formats.ModelRecord = file.record
        model, unused = architecture.build(record["model"], custom), set(file.names)
        nodes = record["params"], record["state"], record["scaler"]

        def outline(name: str) -> jax.ShapeDtypeStruct:
            shape = file.shape(name)
            unused.remove(name)
            return jax.ShapeDtypeStruct(shape, np.float32)

        params, state, _ = (trees.unflatten(node, outline) for node in nodes)
        if model is not None:
            require_layer("the model", model)
            checked_state(model, params, state)
        if unused:
            raise ValueError(f"the tensor {min(unused)!r} belongs to no layer.")
        targets = {} if mesh is None else _shardings(model, params, record["params"], mesh, rules)

        def placed(name: str, array: AnyArray) -> AnyArray:
            if name.startswith("scaler"):
                return array
            if mesh is None:
                return _to_device(array)
            return devices.put(array, targets.get(name, NamedSharding(mesh, PartitionSpec())))

        tensors = file.tensors(placed)
        params, state, scaler = (trees.unflatten(node, tensors.__getitem__) for node in nodes)
        if like is not None:
            params = trees.shaped_like(like, "params", tensors, record["params"])
            if left := [name for name in tensors if name.startswith("params")]:
                raise ValueError(f"it has the leaf {min(left)}, which like lacks.")
        return SavedModel(model, params, state, record["schema"], scaler, record["metadata"])


def _shardings(
    model: Layer | None, outline: Params, record: Json, mesh: Mesh, rules: Rules
) -> dict[str, NamedSharding]:
    """By the name of each tensor of the params."""
    names = jax.tree.leaves(trees.unflatten(record, str))
    return dict(
        zip(names, jax.tree.leaves(sharding.for_tree(outline, model, mesh, rules)), strict=True)
    )


def _to_device(array: AnyArray) -> AnyArray:
    is_host = isinstance(array, np.ndarray)
    return (
        jax.device_put(array, may_alias=True)
        if is_host and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        else array
    )


def _plain(name: str, value: Json) -> Json:
    def listed(item: Json) -> Json:
        if not isinstance(item, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name} must be JSON data, but holds a {type(item).__name__}.")
        return item.tolist()

    return json.loads(json.dumps(value, default=listed))
