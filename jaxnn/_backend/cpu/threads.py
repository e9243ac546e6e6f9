"""Runs one compiled program twice at once, from two host threads.

XLA shares the small operations on images and sequences badly between cores. Two halves of a
batch keep both cores busy, but only as two calls: within one program XLA runs them in turn.
"""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxnn._backend.programs import Compiled
from jaxnn._core.outlines import outline_key
from jaxnn._core.types import PyTree


class Halves:
    """Calls `program(*arguments, half)` for the halves 0 and 1, and gives both results."""

    def __init__(self, program: Compiled) -> None:
        self._program, self._helper = program, ThreadPoolExecutor(1)
        self._compiled: dict[PyTree, Compiled] = {}

    def __call__(self, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        # JAX's settings belong to a thread, so the helper gets a program that is compiled already.
        if (key := outline_key(arguments)) not in self._compiled:
            self._compiled[key] = self._program.lower(*arguments, np.int32(0)).compile()
        compiled, has_64_bits = self._compiled[key], jax.enable_x64.value

        def run(half: int) -> PyTree:
            with jax.enable_x64(has_64_bits):
                return jax.block_until_ready(compiled(*arguments, np.int32(half)))

        jax.block_until_ready(arguments)  # Calls that must wait for an input would queue up.
        second = self._helper.submit(run, 1)
        return run(0), second.result()
