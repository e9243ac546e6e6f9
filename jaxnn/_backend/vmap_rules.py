"""Keeps a `custom_jvp` right under `vmap`."""

import jax

from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import PyTree


def mapped_axis_first(tree: PyTree) -> PyTree:
    """The same arrays. Under `vmap`, each then has the mapped axis first.

    JAX takes it for granted that a function and its derivative rule put that axis in one place. If
    they differ, `grad` of `vmap` is wrong, in silence where two sizes are equal. So both end with
    this. It works because JAX batches a reshape by moving the mapped axis to the front.
    """
    if in_plain_mode():
        return tree
    return jax.tree.map(lambda a: jax.lax.reshape(jax.lax.reshape(a, (1, *a.shape)), a.shape), tree)
