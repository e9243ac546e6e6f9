"""Converts between a pytree and a checkpoint's tensors, which are named by their tree paths."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import AnyArray, PyTree
from jaxnn._files import trees
from jaxnn._files.formats import StoredRun

OPT_STATE = "learner/train_state/opt_state"  # Prefixes the optimizer state's tensor names.


def flatten_with_names(tree: PyTree, prefix: str = "") -> dict[str, AnyArray]:
    """Returns the leaves by tensor name, in order. Random keys become their raw data."""
    return {
        trees.tensor_name(prefix, keys): _as_storable(leaf)
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def _as_storable(leaf: AnyArray) -> AnyArray:
    """Returns the raw data of a concrete or abstract random key, and any other leaf unchanged."""
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return jax.eval_shape(key_bits, leaf) if is_abstract and is_key(leaf) else key_bits(leaf)


def names_within(names: Sequence[str], prefix: str) -> list[str]:
    """Returns the names that equal `prefix` or lie below it in the tree."""
    return [name for name in names if f"{name}/".startswith(f"{prefix}/")]


def read_tree(
    stored: StoredRun,
    names: Sequence[str],
    like: PyTree,
    sharding_of: Callable[[int], Sharding | None],
) -> PyTree | None:
    """Reads tensors of the checkpoint `stored` into the structure and dtypes of `like`.

    Leaf `i` is the tensor `names[i]`, placed with `sharding_of(i)`, where None means the default
    device. The result is None if a tensor is missing or has the wrong shape.
    """
    leaves, structure = jax.tree.flatten(like)
    shapes = [getattr(stored.shapes.get(name), "shape", None) for name in names]
    if shapes != [_as_storable(leaf).shape for leaf in leaves]:
        return None
    tensors = stored.read({name: sharding_of(i) for i, name in enumerate(names)})

    def convert(name: str, leaf: AnyArray) -> AnyArray:
        tensor, dtype = tensors.pop(name), _as_storable(leaf).dtype
        array = jnp.asarray(np.array(tensor, dtype)) if isinstance(tensor, np.ndarray) else tensor
        if is_key(leaf):
            return jax.random.wrap_key_data(array, dtype=leaf.dtype)
        return array.astype(dtype)

    return jax.tree.unflatten(structure, map(convert, names, leaves))
