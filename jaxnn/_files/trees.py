"""Pytrees as JSON data, with a tensor's name in each array's place."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxnn._core.arrays import abstract_like, reject_masked_array
from jaxnn._core.types import AnyArray, PyTree
from jaxnn._files.formats import TreeRecord

_SCALARS = (bool, int, float, complex)


def _children(tree: PyTree) -> tuple[list[tuple[str, PyTree]], PyTree]:
    """A node's children with their keys as text, and its structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in pairs], structure


def _within(name: str, key: str) -> str:
    return f"{name}/{key.replace('%', '%25').replace('/', '%2F')}"


def tensor_name(prefix: str, path: jax.tree_util.KeyPath) -> str:
    """The name of the leaf at this path, such as `params/0/weight`."""
    keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return functools.reduce(_within, keys, prefix).removeprefix("/")


def last_key(name: str) -> str:
    return name.rpartition("/")[2].replace("%2F", "/").replace("%25", "%")


def flatten(
    tree: PyTree, name: str, tensors: dict[str, AnyArray], *, any_node: bool = False
) -> TreeRecord:
    """With `any_node`, a node of another type is stored as a dict, and a function is left out."""
    if type(tree) in (list, tuple):
        items = [
            flatten(child, f"{name}/{i}", tensors, any_node=any_node)
            for i, child in enumerate(tree)
        ]
        return {type(tree).__name__: items}
    is_dict = type(tree) is dict and all(type(key) is str for key in tree)
    if is_dict or (any_node and tree is not None and not jax.tree_util.all_leaves([tree])):
        pairs = tree.items() if is_dict else _children(tree)[0]
        return {
            "dict": {k: flatten(v, _within(name, k), tensors, any_node=any_node) for k, v in pairs}
        }
    if tree is None or (any_node and callable(tree)):
        return None
    is_array = isinstance(tree, (jax.Array, np.ndarray, np.generic, *_SCALARS))
    if not is_array or getattr(getattr(tree, "dtype", None), "kind", "f") in "OUSMm":
        raise TypeError(
            f"{name} is a {type(tree).__name__}. Only arrays of numbers, lists, tuples and dicts "
            "with string keys can be saved with a model, and any pytree of arrays with model=None."
        )
    reject_masked_array(name, tree)
    tensors[name] = tree
    return name


def unflatten(node: TreeRecord, leaf: Callable[[str], AnyArray]) -> PyTree:
    if node is None or isinstance(node, str):
        return node and leaf(node)
    ((kind, items),) = node.items()
    if kind == "dict":
        return {key: unflatten(item, leaf) for key, item in items.items()}
    return {"list": list, "tuple": tuple}[kind](unflatten(item, leaf) for item in items)


def shaped_like(
    like: PyTree, name: str, tensors: dict[str, AnyArray], record: TreeRecord
) -> PyTree:
    """The tensors in the structure of `like`. Each is taken out of `tensors`.

    A dataclass's field that is marked "as stored" gets what the file has there, or None.
    """
    if dataclasses.is_dataclass(like) and not isinstance(like, type):
        free = [field.name for field in dataclasses.fields(like) if field.metadata.get("as stored")]
        if free:
            stored = {key: unflatten(_entry(record, key), tensors.pop) for key in free}
            rest = _shaped_like(
                dataclasses.replace(like, **dict.fromkeys(free)), name, tensors, record
            )
            return dataclasses.replace(rest, **stored)
    return _shaped_like(like, name, tensors, record)


def _entry(record: TreeRecord, key: str) -> TreeRecord:
    if not isinstance(record, dict):
        return None
    (items,) = record.values()
    by_key = items if isinstance(items, dict) else {str(i): item for i, item in enumerate(items)}
    return by_key.get(key)


def _shaped_like(
    like: PyTree, name: str, tensors: dict[str, AnyArray], record: TreeRecord
) -> PyTree:
    if like is not None and not jax.tree_util.all_leaves([like]):
        pairs, structure = _children(like)
        return jax.tree.unflatten(
            structure,
            [
                shaped_like(child, _within(name, key), tensors, _entry(record, key))
                for key, child in pairs
            ],
        )
    if like is None or callable(like):
        return like
    if name not in tensors:
        raise ValueError(f"like has the leaf {name}, which the file lacks.")
    stored = tensors.pop(name)
    if abstract_like(stored) != abstract_like(like):
        raise ValueError(
            f"{name} has shape {stored.shape} and dtype {stored.dtype} in the file, but "
            f"{abstract_like(like).shape} and {abstract_like(like).dtype} in like."
        )
    return np.asarray(stored).item() if type(like) in _SCALARS else stored
