"""Works around wrong gradients of a `jax.custom_jvp` function under `vmap`."""

import jax

from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import PyTree


def move_vmap_axis_first(tree: PyTree) -> PyTree:
    """Returns the same values, but makes `vmap` store each array with its mapped axis first.

    JAX assumes that a `custom_jvp` function and its JVP rule put the mapped axis in the same
    position. If they do not, `grad` of `vmap` is wrong, and there is no error if the two axes
    happen to have the same size. So pass the results of both through this function. It works
    because JAX batches a reshape by moving the mapped axis to the front.
    """
    if in_plain_mode():  # Layers then run only their reference formulas, as for export.
        return tree
    return jax.tree.map(lambda a: jax.lax.reshape(jax.lax.reshape(a, (1, *a.shape)), a.shape), tree)
