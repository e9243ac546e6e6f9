"""Paths such as `blocks/attention/query`, and the patterns that select them."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence

import jax

from jaxnn._core.types import AnyArray, PyTree


def join(keys: Iterable[object]) -> str:
    return "/".join(map(str, keys))


def leaf_paths(tree: PyTree) -> list[str]:
    return [from_key_path(keys) for keys, _ in jax.tree.leaves_with_path(tree)]


def leaves_by_path(tree: PyTree) -> dict[str, AnyArray]:
    return {from_key_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def from_key_path(keys: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def matches(pattern: str, path: str) -> bool:
    """A pattern matches the end of a path, whole keys at a time. `*` stays within one key."""
    wanted, keys = pattern.split("/"), path.split("/")
    return len(wanted) <= len(keys) and all(
        fnmatch.fnmatchcase(key, one.replace("[", "[[]").replace("?", "[?]"))
        for key, one in zip(keys[-len(wanted) :], wanted, strict=True)
    )


def no_match_error(what: object, paths: Sequence[str]) -> ValueError:
    """The error for a selector that matches none of these paths. It lists the nearest."""
    depth = str(what).count("/") + 1

    def likeness(path: str) -> float:
        ending = join(path.split("/")[-depth:])
        return difflib.SequenceMatcher(None, str(what), ending).ratio()

    nearest = sorted(dict.fromkeys(filter(None, paths)), key=likeness, reverse=True)[:5]
    return ValueError(f"{what!r} matches nothing in the model. The nearest paths are {nearest}.")
