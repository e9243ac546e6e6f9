"""A pytree as a checkpoint's tensors, each named by its path, and back."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import AnyArray, PyTree
from jaxnn._files import trees
from jaxnn._files.formats import StoredRun

OPT_STATE = "learner/train_state/opt_state"


def by_name(tree: PyTree, prefix: str = "") -> dict[str, AnyArray]:
    """In the order of the leaves. Random keys become their bits."""
    return {
        trees.tensor_name(prefix, keys): _bits(leaf)
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def _bits(leaf: AnyArray) -> AnyArray:
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return jax.eval_shape(key_bits, leaf) if is_abstract and is_key(leaf) else key_bits(leaf)


def names_within(names: Sequence[str], prefix: str) -> list[str]:
    return [name for name in names if f"{name}/".startswith(f"{prefix}/")]


def read(
    stored: StoredRun,
    names: Sequence[str],
    like: PyTree,
    sharding_of: Callable[[int], Sharding | None],
) -> PyTree | None:
    """The tensors of these names as the leaves of `like`, in its dtypes. None: they do not fit.

    `sharding_of(i)` says where leaf `i` goes. None is the default device.
    """
    leaves, structure = jax.tree.flatten(like)
    shapes = [getattr(stored.shapes.get(name), "shape", None) for name in names]
    if shapes != [_bits(leaf).shape for leaf in leaves]:
        return None
    tensors = stored.read({name: sharding_of(i) for i, name in enumerate(names)})

    def converted(name: str, leaf: AnyArray) -> AnyArray:
        tensor, dtype = tensors.pop(name), _bits(leaf).dtype
        array = jnp.asarray(np.array(tensor, dtype)) if isinstance(tensor, np.ndarray) else tensor
        if is_key(leaf):
            return jax.random.wrap_key_data(array, dtype=leaf.dtype)
        return array.astype(dtype)

    return jax.tree.unflatten(structure, map(converted, names, leaves))
