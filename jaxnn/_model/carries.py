"""The carries of one call of `advance`: the layer's position, and what its parts keep."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded
from jaxnn._core.errors import NotCausalError
from jaxnn._core.types import AnyArray, Array, Inputs, Params, PartName, PyTree

# A layer that reads its position gains this key in its carry. Any carry that is no dict moves
# under the second.
POSITION, _REST = "@position", "@carry"


def position_key(wrappers: int) -> str:
    """A wrapper's carry is that of the layer within, so each of them needs a key of its own."""
    return f"{POSITION} {wrappers}" if wrappers else POSITION


def split_position(carry: PyTree, key: str) -> tuple[Array | None, PyTree]:
    if not isinstance(carry, Mapping) or key not in carry:
        return None, carry
    rest = {name: value for name, value in carry.items() if name != key}
    return carry[key], rest[_REST] if list(rest) == [_REST] else rest or None


def with_position(carry: PyTree, key: str, position: Array) -> PyTree:
    if carry is None or (type(carry) is dict and carry and all(type(k) is str for k in carry)):
        return (carry or {}) | {key: position}
    return {_REST: carry, key: position}


class PositionCounter:
    """Each row's count of earlier steps. It is kept only for a layer that reads it."""

    def __init__(self, earlier: AnyArray, x: Inputs) -> None:
        self._earlier, self._x, self.is_read = earlier, x, False

    @staticmethod
    def rows_of(x: Inputs) -> int:
        return next(array.shape[0] for array in jax.tree.leaves(x) if np.ndim(array))

    def read(self) -> Array:
        self.is_read = True
        if self._earlier is not None:
            return self._earlier
        # On the host where that can be, so that a layer sees a first piece that is too long.
        rows = self.rows_of(self._x)
        return (jnp if jax.export.is_symbolic_dim(rows) else np).zeros(rows, np.int32)

    def after(self, y: Inputs) -> Array:
        """The count after this piece. Of a dict of inputs, the outputs tell which has the steps."""
        entries = padded.leaves(y if isinstance(self._x, dict) else self._x)
        sequence = max(entries, key=lambda entry: (padded.is_padded(entry), np.ndim(entry)))
        steps = sequence.lengths if padded.is_padded(sequence) else sequence.shape[1]
        return jnp.asarray(self.read()) + jnp.asarray(steps, jnp.int32)


class PartCarries:
    """Hands each part of a container its carry, and gathers the new ones.

    Args:
        carry: The container's.
        runs_of: How often a call runs each part. It is asked only where a list leaves doubt.
    """

    def __init__(self, carry: PyTree, runs_of: Callable[[PartName], int]) -> None:
        self._carry, self._runs_of = carry, runs_of
        self.new: dict[PartName, list[PyTree]] = defaultdict(list)

    def take(self, name: PartName) -> PyTree:
        carry = self._carry
        if name is not None and carry is not None:
            fits = (
                isinstance(carry, Mapping)
                if isinstance(name, str)
                else isinstance(carry, list | tuple)
            )
            if not fits or (isinstance(name, int) and name >= len(carry)):
                raise ValueError(
                    "a container's carry must mirror its params, with None for a part that carries "
                    f"nothing, but got {jax.tree.map(jnp.shape, carry)}."
                )
            carry = carry.get(name) if isinstance(name, str) else carry[name]
        if isinstance(carry, list) and self._runs_of(name) > 1:
            if len(carry) != self._runs_of(name):
                raise ValueError(
                    f"the part runs {self._runs_of(name)} times, but has {len(carry)} carries."
                )
            return carry[len(self.new[name])]
        return carry

    def gathered(self, names: list[PartName], params: Params) -> PyTree:
        """In the form of the params, or None if nothing is carried."""
        by_name = {
            name: (runs[0] if len(runs) == 1 else runs) if jax.tree.leaves(runs) else None
            for name, runs in self.new.items()
        }
        given = self._carry if isinstance(self._carry, Mapping) and None not in by_name else {}
        if unused := [k for k, v in given.items() if k not in by_name and v is not None]:
            raise ValueError(f"the carry has {unused[0]!r}, but no such part was run.")
        carrying = [name for name, carry in by_name.items() if carry is not None]
        if not carrying or carrying == [None]:
            return by_name.get(None)
        if None in carrying:
            raise NotCausalError(
                "a part with no name carries something beside named ones. Name it."
            )
        if isinstance(params, list | tuple):
            return [by_name.get(i) for i in range(len(params))]
        return {name: by_name.get(name) for name in [*names, *carrying] if name is not None}
