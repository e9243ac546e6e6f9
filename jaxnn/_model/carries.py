"""Bookkeeping for carries: what layers remember of earlier time steps, such as a KV cache.

`Layer.advance` runs a layer incrementally, as in text generation. Each call takes the last call's
carry and one segment, which is the next few time steps of each sequence.
A container's carry has the same structure as its params, with one entry for each sublayer ("part").
A layer that reads `context.position` also has its position, the number of earlier time steps,
stored in its carry.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded
from jaxnn._core.containers import is_tree
from jaxnn._core.errors import NotCausalError
from jaxnn._core.types import AnyArray, Array, Inputs, Params, PartName, PyTree

POSITION = "@position"  # The key under which a layer's position is added to its carry.
_INNER_CARRY = "@carry"  # A carry that is not a dict is put under this key, beside the position.


def position_key(wrapper_depth: int) -> str:
    """Returns the key for a layer's position in its carry.

    A wrapper shares its carry with the layer that it wraps, so each level needs a different key.
    """
    return f"{POSITION} {wrapper_depth}" if wrapper_depth else POSITION


def with_position(carry: PyTree, key: str, position: Array) -> PyTree:
    """Adds a position to a layer's carry."""
    if carry is None or (type(carry) is dict and carry and all(type(k) is str for k in carry)):
        return (carry or {}) | {key: position}
    return {_INNER_CARRY: carry, key: position}


def split_position(carry: PyTree, key: str) -> tuple[Array | None, PyTree]:
    """Reverses `with_position`. Returns the position, or None, and the layer's own carry."""
    if not isinstance(carry, Mapping) or key not in carry:
        return None, carry
    rest = {name: value for name, value in carry.items() if name != key}
    return carry[key], rest[_INNER_CARRY] if list(rest) == [_INNER_CARRY] else rest or None


def batch_size_of(x: Inputs) -> int:
    return next(array.shape[0] for array in jax.tree.leaves(x) if np.ndim(array))


class PositionCounter:
    """Counts each sequence's earlier time steps, and notes whether the layer reads that count.

    Args:
        start: The counts before this segment, or None at the start of the sequences.
        x: The layer's input for this segment.
    """

    def __init__(self, start: Array | None, x: Inputs) -> None:
        self._start, self._x, self.is_read = start, x, False

    def read(self) -> AnyArray:
        """Returns the counts before this segment, with shape `(batch,)`."""
        self.is_read = True
        if self._start is not None:
            return self._start
        # NumPy zeros are not traced by `jit`, so a layer can raise if the first segment exceeds its
        # maximum length. NumPy cannot take the symbolic batch size of `jax.export`, though.
        rows = batch_size_of(self._x)
        return (jnp if jax.export.is_symbolic_dim(rows) else np).zeros(rows, np.int32)

    def next_position(self, y: Inputs) -> Array:
        """Returns the counts after this segment.

        If the input is a pytree, whose arrays may differ in length, the output `y` gives it.
        """
        arrays = padded.leaves(y if is_tree(self._x) else self._x)
        # Prefer a `Padded` (sequences with their lengths), and then the array with the most axes.
        sequence = max(arrays, key=lambda array: (padded.is_padded(array), np.ndim(array)))
        steps = sequence.lengths if padded.is_padded(sequence) else sequence.shape[1]
        return jnp.asarray(self.read()) + jnp.asarray(steps, jnp.int32)


class PartCarries:
    """Splits a container's carry among its parts, and joins their new carries.

    A part that the container calls several times has a list with one carry per call. A wrapper
    gives its inner layer the name None, and such an unnamed part gets the entire carry.

    Args:
        carry: The container's carry.
        count_calls: Returns how often the container calls a part. It is used only to tell a list of
            carries from one carry that is a list.
    """

    def __init__(self, carry: PyTree, count_calls: Callable[[PartName], int]) -> None:
        self._carry, self._count_calls = carry, count_calls
        self.new: dict[PartName, list[PyTree]] = defaultdict(list)  # One new carry per call.

    def get(self, name: PartName) -> PyTree:
        """Returns the carry for the next call of a part."""
        carry = self._carry
        if name is not None and carry is not None:
            if isinstance(name, str):
                fits = isinstance(carry, Mapping)
            else:
                fits = isinstance(carry, list | tuple) and name < len(carry)
            if not fits:
                raise ValueError(
                    "a container's carry must mirror its params, with None for a part that carries "
                    f"nothing, but got {jax.tree.map(jnp.shape, carry)}."
                )
            carry = carry.get(name) if isinstance(name, str) else carry[name]
        if isinstance(carry, list) and self._count_calls(name) > 1:
            if len(carry) != self._count_calls(name):
                raise ValueError(
                    f"the part runs {self._count_calls(name)} times, but has {len(carry)} carries."
                )
            return carry[len(self.new[name])]
        return carry

    def container_carry(self, all_part_names: list[PartName], params: Params) -> PyTree:
        """Returns the new carries in the structure of `params`, or None if no part has one."""
        by_name: dict[PartName, PyTree] = dict.fromkeys(self.new)
        for name, per_call in self.new.items():
            if jax.tree.leaves(per_call):
                by_name[name] = per_call[0] if len(per_call) == 1 else per_call
        given = self._carry if isinstance(self._carry, Mapping) and None not in by_name else {}
        if unused := [k for k, v in given.items() if k not in by_name and v is not None]:
            raise ValueError(f"the carry has {unused[0]!r}, but no such part was run.")
        with_carry = [name for name, carry in by_name.items() if carry is not None]
        if not with_carry or with_carry == [None]:
            return by_name.get(None)
        if None in with_carry:
            raise NotCausalError(
                "this layer's carry cannot hold both the carry of its unnamed part (the key None "
                "in parts()) and those of its named parts. Replace the key None with a name."
            )
        if isinstance(params, list | tuple):
            return [by_name.get(i) for i in range(len(params))]
        return {
            name: by_name.get(name) for name in [*all_part_names, *with_carry] if name is not None
        }
