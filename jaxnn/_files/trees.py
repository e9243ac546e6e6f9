"""Splits a pytree into named tensors and a JSON record of its structure, and joins them again.

A tensor's name is its path in the tree, such as `params/0/weight`. The record has that name in
place of each array, as in `{"list": [{"dict": {"weight": "params/0/weight"}}]}`.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxnn._core.arrays import abstract_like, reject_masked_array
from jaxnn._core.types import NumpyOrJaxArray, PyTree
from jaxnn._files.formats import TreeRecord

_SCALAR_TYPES = (bool, int, float, complex)
_NON_NUMERIC_DTYPE_KINDS = "OUSMm"  # Objects, strings, bytes, dates and durations.


def _is_container(tree: PyTree) -> bool:
    """Returns whether `tree` is a pytree node other than None, as opposed to a leaf."""
    return tree is not None and not jax.tree_util.all_leaves([tree])


def _flatten_one_level(tree: PyTree) -> tuple[list[tuple[str, PyTree]], PyTree]:
    """Returns a node's direct children as `(key as a string, child)` pairs, and its treedef."""
    pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in pairs], treedef


def _join(name: str, key: str) -> str:
    """Appends a key to a tensor name, percent-encoding any `%` or `/` in the key."""
    return f"{name}/{key.replace('%', '%25').replace('/', '%2F')}"


def tensor_name(prefix: str, path: jax.tree_util.KeyPath) -> str:
    """Returns the name of the leaf at `path`, such as `params/0/weight`."""
    keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return functools.reduce(_join, keys, prefix).removeprefix("/")


def last_key(name: str) -> str:
    """Returns the last key of a tensor name, decoded."""
    return name.rpartition("/")[2].replace("%2F", "/").replace("%25", "%")


def flatten(
    tree: PyTree, name: str, tensors: dict[str, NumpyOrJaxArray], *, allow_any_node: bool = False
) -> TreeRecord:
    """Returns the record of `tree`, and adds its arrays to `tensors` under the prefix `name`.

    By default the only containers are lists, tuples and dicts with string keys. With
    `allow_any_node`, any other pytree node is stored as a dict, and a function is stored as None.
    """

    def flatten_child(child: PyTree, child_name: str) -> TreeRecord:
        return flatten(child, child_name, tensors, allow_any_node=allow_any_node)

    if type(tree) in (list, tuple):
        items = [flatten_child(child, f"{name}/{i}") for i, child in enumerate(tree)]
        return {type(tree).__name__: items}
    is_dict = type(tree) is dict and all(type(key) is str for key in tree)
    if is_dict or (allow_any_node and _is_container(tree)):
        pairs = tree.items() if is_dict else _flatten_one_level(tree)[0]
        return {"dict": {key: flatten_child(child, _join(name, key)) for key, child in pairs}}
    if tree is None or (allow_any_node and callable(tree)):
        return None
    is_array = isinstance(tree, (jax.Array, np.ndarray, np.generic, *_SCALAR_TYPES))
    dtype_kind = getattr(getattr(tree, "dtype", None), "kind", "f")
    if not is_array or dtype_kind in _NON_NUMERIC_DTYPE_KINDS:
        raise TypeError(
            f"{name} is a {type(tree).__name__}. Only arrays of numbers, lists, tuples and dicts "
            "with string keys can be saved with a model. For other pytrees, pass model=None."
        )
    reject_masked_array(name, tree)
    tensors[name] = tree
    return name


def unflatten(record: TreeRecord, get_leaf: Callable[[str], object]) -> PyTree:
    """Rebuilds a pytree from its record, calling `get_leaf` with the name of each tensor."""
    if record is None or isinstance(record, str):
        return record and get_leaf(record)
    ((node_type, children),) = record.items()
    if node_type == "dict":
        return {key: unflatten(child, get_leaf) for key, child in children.items()}
    container = {"list": list, "tuple": tuple}[node_type]
    return container(unflatten(child, get_leaf) for child in children)


def unflatten_like(
    like: PyTree, name: str, tensors: dict[str, NumpyOrJaxArray], record: TreeRecord
) -> PyTree:
    """Rebuilds a pytree in the structure of `like`, removing each tensor it uses from `tensors`.

    `name` is the tree's prefix in the tensor names. A dataclass field with the metadata
    `{"as stored": True}` need not match `like`. It gets whatever the file holds there, or None.
    """
    if dataclasses.is_dataclass(like) and not isinstance(like, type):
        as_stored = [f.name for f in dataclasses.fields(like) if f.metadata.get("as stored")]
        if as_stored:
            stored = {key: unflatten(_get_child(record, key), tensors.pop) for key in as_stored}
            other_fields = dataclasses.replace(like, **dict.fromkeys(as_stored))
            rebuilt = _unflatten_node_like(other_fields, name, tensors, record)
            return dataclasses.replace(rebuilt, **stored)
    return _unflatten_node_like(like, name, tensors, record)


def _get_child(record: TreeRecord, key: str) -> TreeRecord:
    """Returns the record of the child with this key or index, or None if there is none."""
    if not isinstance(record, dict):
        return None
    (children,) = record.values()
    if not isinstance(children, dict):
        children = {str(i): child for i, child in enumerate(children)}
    return children.get(key)


def _unflatten_node_like(
    like: PyTree, name: str, tensors: dict[str, NumpyOrJaxArray], record: TreeRecord
) -> PyTree:
    """Rebuilds one container or leaf for `unflatten_like`, checking a leaf's shape and dtype."""
    if _is_container(like):
        pairs, treedef = _flatten_one_level(like)
        children = [
            unflatten_like(child, _join(name, key), tensors, _get_child(record, key))
            for key, child in pairs
        ]
        return jax.tree.unflatten(treedef, children)
    if like is None or callable(like):
        return like
    if name not in tensors:
        raise ValueError(f"like= has the leaf {name}, which the file lacks.")
    stored = tensors.pop(name)
    if abstract_like(stored) != abstract_like(like):
        raise ValueError(
            f"{name} has shape {stored.shape} and dtype {stored.dtype} in the file, but "
            f"{abstract_like(like).shape} and {abstract_like(like).dtype} in the like= argument."
        )
    return np.asarray(stored).item() if type(like) in _SCALAR_TYPES else stored
