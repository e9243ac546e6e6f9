"""Names layers and params by paths such as `blocks/attention/query`, and matches path patterns."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence

import jax

from jaxnn._core.types import AnyArray, PyTree


def join(keys: Iterable[object]) -> str:
    """Joins dict keys and list indices into a path."""
    return "/".join(map(str, keys))


def leaf_paths(tree: PyTree) -> list[str]:
    """Returns the path of each leaf, in the order of `jax.tree.leaves`."""
    return [from_key_path(keys) for keys, _ in jax.tree.leaves_with_path(tree)]


def leaves_by_path(tree: PyTree) -> dict[str, AnyArray]:
    return {from_key_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def from_key_path(keys: jax.tree_util.KeyPath) -> str:
    """Converts a JAX key path to a string such as `blocks/0/weight`."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def matches(pattern: str, path: str) -> bool:
    """Returns whether `pattern` matches the last keys of `path`.

    The only wildcard is `*`, which matches any characters within one key.

    >>> matches("attention/q*", "blocks/attention/query"), matches("blocks", "blocks/attention")
    (True, False)
    """
    key_patterns, keys = pattern.split("/"), path.split("/")
    if len(key_patterns) > len(keys):
        return False
    return all(
        # The replacements escape the other wildcards of `fnmatch`.
        fnmatch.fnmatchcase(key, key_pattern.replace("[", "[[]").replace("?", "[?]"))
        for key, key_pattern in zip(keys[-len(key_patterns) :], key_patterns, strict=True)
    )


def no_match_error(selector: object, paths: Sequence[str]) -> ValueError:
    """Makes the error for a pattern or layer class that matches nothing. Suggests near paths."""
    depth = str(selector).count("/") + 1

    def similarity(path: str) -> float:
        suffix = join(path.split("/")[-depth:])
        return difflib.SequenceMatcher(None, str(selector), suffix).ratio()

    unique_paths = dict.fromkeys(filter(None, paths))
    nearest = sorted(unique_paths, key=similarity, reverse=True)[:5]
    return ValueError(
        f"{selector!r} matches nothing in the model. The nearest paths are {nearest}."
    )
