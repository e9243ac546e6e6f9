"""What layers keep from one token to the next, while `generate` traces a model."""

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnn._core.types import Array, PyTree


class Uncached(Exception):
    """The model cannot take one step at a time."""


class Cache:
    """An entry for each call of a layer, in the order of the calls, so no layer threads it.

    Args:
        steps: How many steps may follow the prompts.
        earlier: The entries of the pass before. None: this is the pass over the prompts.
        slices: Shared between the passes, for `unstacked`.
    """

    def __init__(
        self, steps: int, earlier: list[PyTree] | None, slices: dict[int, tuple[Array, list[Array]]]
    ) -> None:
        self.steps, self.entries = steps, list[PyTree]()
        self._earlier, self._slices, self._level = earlier, slices, get_opaque_trace_state()

    def take(self) -> PyTree:
        """What this call put here in the pass before, or None. It must `put` the next."""
        if self._level != get_opaque_trace_state():
            raise Uncached("it runs a layer under vmap, scan or jit")
        return None if self._earlier is None else self._earlier[len(self.entries)]

    def put(self, entry: PyTree) -> None:
        self.entries.append(entry)

    def unstacked(self, tree: PyTree, count: int) -> list[PyTree]:
        """The `count` trees along the first axis. Arrays are cut once, not for each token."""
        for array in jax.tree.leaves(tree):
            if id(array) not in self._slices:
                self._slices[id(array)] = array, list(array)
        return [jax.tree.map(lambda a, i=i: self._slices[id(a)][1][i], tree) for i in range(count)]
