"""Gives the initial carry of a loop the type that `jax.shard_map` requires.

Inside `shard_map`, an array's type says along which mesh axes its value varies between devices. A
loop's carry must keep its type, so a carry that starts equal on all devices, such as zeros, has to
be declared as varying if the loop mixes it with sharded data.
"""

import jax

from jaxnn._core.types import Array, PyTree


def varying_axes(tree: PyTree) -> frozenset[str]:
    """Returns the mesh axes along which any array of `tree` varies. Outside `shard_map`, none."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(each.varying for each in types))


def vary_along(axes: frozenset[str], tree: PyTree) -> PyTree:
    """Returns the same values, with every array declared as varying along `axes`."""

    def cast(array: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree) if axes else tree
