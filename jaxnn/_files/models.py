"""Saves a model with its architecture, and loads it without running any code from the file.

A model file is a safetensors file. Its metadata holds a JSON record of the layers and of the
structure of each pytree, with a tensor's name in place of each array.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices
from jaxnn._core.errors import describe_mismatch
from jaxnn._core.types import FilePath, Json, NumpyOrJaxArray, Params, PyTree, State
from jaxnn._files import architecture, formats, migrations, storage, trees
from jaxnn._model import sharding
from jaxnn._model.boundary import api_boundary
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.sharding import Rules


@dataclasses.dataclass(frozen=True, eq=False)
class SavedModel:
    """A model with its params and preprocessing, as `load` and `tabular.train` return it.

    Each attribute is the argument of that name to `save`, or None if none was passed. So
    `save(path, **vars(saved))` writes a `SavedModel` to a file.

    Attributes:
        model: The architecture.
        params: The model's parameters.
        state: The running statistics.
        schema: The `Table.schema` of the training data, to pass to `read_table` for new data.
        scaler: The feature means and scales from `fit_scaler`, to pass to `standardize`.
        metadata: The user's own JSON data.

    >>> import tempfile
    >>> from jaxnn import Dense
    >>> model = Dense(2, 3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/model.safetensors"
    ...     save(path, model, model.init(jax.random.key(0)), metadata={"epochs": 5})
    ...     saved = load(path)
    >>> saved.model, saved.params["weight"].shape, saved.metadata, saved.scaler
    (Dense(2, 3), (2, 3), {'epochs': 5}, None)
    """

    # `| Any` stands for `| None`, without making type checkers demand a None check at every use.
    model: Layer | Any
    params: Params
    state: State
    schema: dict[str, Any] | Any
    scaler: dict[str, np.ndarray] | Any
    metadata: Json


@api_boundary
def save(
    path: FilePath,
    model: Layer | None,
    params: Params,
    *,
    state: State = None,
    schema: Mapping[str, Json] | None = None,
    scaler: PyTree = None,
    metadata: Json = None,
) -> None:
    """Saves a model and its params to one safetensors file, which `load` reads.

    A file that is already at `path` is replaced only once the new file is complete.

    Args:
        path: Where to write.
        model: The architecture, or None to save only `params`. The fields of a custom layer must
            be numbers, strings, None, layers, or tuples of those.
        params: Nested dicts, lists and tuples of arrays. If `model` is None, any pytree of arrays.
        state: The running statistics, if the model has any.
        schema: The `Table.schema` of the training data, if it came from `read_table`.
        scaler: The result of `fit_scaler`, if the inputs were standardized.
        metadata: Any JSON data. Arrays and tuples in it are loaded back as lists.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/tree.safetensors", None, {"scale": np.ones(2)})
    ...     load(f"{folder}/tree.safetensors").params["scale"].tolist()
    [1.0, 1.0]
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{describe_mismatch('path', 'a file name', path)} The path comes first.")
    if callable(model) and not isinstance(model, Layer | type):
        raise TypeError(
            "a file holds no code, so a model that is a function cannot be saved. Save its params "
            "with save(path, None, params), and read them with load(path).params."
        )
    if not isinstance(model, Layer | None):
        raise TypeError(describe_mismatch("model", "a Layer or None", model))
    tensors: dict[str, NumpyOrJaxArray] = {}
    record = formats.ModelRecord(
        model=architecture.to_json(model, custom_classes={}),
        params=trees.flatten(params, "params", tensors, allow_any_node=model is None),
        state=trees.flatten(state, "state", tensors),
        scaler=trees.flatten(scaler, "scaler", tensors),
        schema=_to_json_data("schema", schema),
        metadata=_to_json_data("metadata", metadata),
    )
    if model is not None:
        check_params_and_state(model, params, state)
    storage.write(path, "model", record, tensors)


def load(
    path: FilePath,
    *,
    custom_layers: Iterable[type[Layer]] = (),
    like: PyTree = None,
    mesh: Mesh | None = None,
    rules: Rules = None,
) -> SavedModel:
    """Loads a model and its params from a file that `save` wrote.

    Loading never runs code from the file. To load a model from the Hugging Face hub, use
    `hub.load`.

    Args:
        path: The file to read.
        custom_layers: The classes of any layers of your own that the model contains.
        like: A pytree, such as an Equinox module, whose structure the loaded params should have.
            Its arrays must have the stored shapes and dtypes. Leaves that are functions are kept.
        mesh: A device mesh, over which the params are sharded as in `shardings`.
        rules: Maps parameter paths to `PartitionSpec`s, as in `shardings`. Requires `mesh`.

    Returns:
        A `SavedModel` with the model, its params, and whatever else was saved. Arrays are JAX
        arrays, except for the scaler, and for float64 params while `jax.enable_x64` is off. Those
        are NumPy arrays.

    Raises:
        ValueError: If the file is damaged, was not written by jaxnn, has a newer format, or does
            not match `like`.

    >>> import tempfile
    >>> from jaxnn import Dense
    >>> params = {"weight": np.array([[2.0], [3.0]]), "bias": np.array([1.0])}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/model.safetensors", Dense(2, 1), params)
    ...     saved = load(f"{folder}/model.safetensors")
    >>> saved.model.apply(saved.params, [[10.0, 100.0]]).tolist()
    [[321.0]]
    """
    custom_classes = architecture.LayerClasses()
    for cls in custom_layers:
        if not (isinstance(cls, type) and issubclass(cls, Layer)):
            raise TypeError(f"custom_layers must hold subclasses of Layer, but got {cls!r}.")
        architecture.add_custom_class(custom_classes, cls)
    if rules is not None and mesh is None:
        raise ValueError("rules say how to shard the params over a mesh, so they need mesh=.")
    with storage.read(path, "model") as file:
        record: formats.ModelRecord = file.record
        model = migrations.build_model(record, custom_classes)
        tree_records = record["params"], record["state"], record["scaler"]
        unused_names = set(file.names)

        # Check the shapes against the model before reading any tensor.
        def get_abstract_tensor(name: str) -> jax.ShapeDtypeStruct:
            shape = file.shape(name)
            unused_names.remove(name)
            return jax.ShapeDtypeStruct(shape, np.float32)

        params, state, _ = (trees.unflatten(tree, get_abstract_tensor) for tree in tree_records)
        if model is not None:
            if not isinstance(model, Layer):
                raise TypeError(describe_mismatch("the model", "a Layer", model))
            check_params_and_state(model, params, state)
        if unused_names:
            raise ValueError(f"the tensor {min(unused_names)!r} belongs to no layer.")
        shardings = {}
        if mesh is not None:
            shardings = _get_param_shardings(model, params, record["params"], mesh, rules)

        def place_tensor(name: str, array: NumpyOrJaxArray) -> NumpyOrJaxArray:
            if name.startswith("scaler"):
                return array
            if mesh is None:
                return _to_device(array)
            return devices.put(array, shardings.get(name, NamedSharding(mesh, PartitionSpec())))

        tensors = file.read_tensors(place_tensor)
        params, state, scaler = (trees.unflatten(t, tensors.__getitem__) for t in tree_records)
        if like is not None:
            # This removes the tensors that it uses from `tensors`.
            params = trees.unflatten_like(like, "params", tensors, record["params"])
            if leftover := [name for name in tensors if name.startswith("params")]:
                # `storage.read` adds a prefix that names the file, which is the message's "it".
                raise ValueError(f"it has the leaf {min(leftover)}, which like lacks.")
        return SavedModel(model, params, state, record["schema"], scaler, record["metadata"])


def _get_param_shardings(
    model: Layer | None,
    abstract_params: Params,
    params_record: formats.TreeRecord,
    mesh: Mesh,
    rules: Rules,
) -> dict[str, NamedSharding]:
    """Returns the sharding of each array of the params, by tensor name."""
    # Rebuilding the tree with `str` leaves each tensor's name in place of its array.
    names = jax.tree.leaves(trees.unflatten(params_record, str))
    shardings = jax.tree.leaves(sharding.shardings_for_tree(abstract_params, model, mesh, rules))
    return dict(zip(names, shardings, strict=True))


def _to_device(array: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Moves a NumPy array to the default device, unless JAX would reduce its precision."""
    if isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jax.device_put(array, may_alias=True)
    return array


def _to_json_data(name: str, value: object) -> Json:
    """Returns the argument `name` as it would be read back from JSON, with lists for arrays."""

    def array_to_list(item: object) -> Json:
        if not isinstance(item, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{name} must be JSON data, but holds a {type(item).__name__}.")
        return item.tolist()

    return json.loads(json.dumps(value, default=array_to_list))
