"""Keeps a large carry as it was at a report, while the loop updates it in place."""

import contextlib
import functools
import signal
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import IO

import jax
import numpy as np

from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import Array, PyTree


def saved(tree: PyTree) -> Callable[[], PyTree]:
    """A function that gives `tree` back on its devices.

    An accelerator's arrays go to the host's memory. On CPU that is the very memory to be spared,
    so there they go to a temporary file if there is room for one.
    """
    leaves, structure = jax.tree.flatten(tree)
    if next(iter(leaves[0].devices())).platform == "cpu":
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            restore = _saved(leaves, structure, stack.enter_context(tempfile.TemporaryFile()))
            weakref.finalize(restore, stack.pop_all().close)
            return restore
    return _saved(leaves, structure, None)


def _saved(leaves: list[Array], structure: PyTree, file: IO[bytes] | None) -> Callable[[], PyTree]:
    def restore() -> PyTree:
        return jax.tree.unflatten(structure, [restore_leaf() for restore_leaf in restorers])

    restorers = [_saved_leaf(leaf, file) for leaf in leaves]
    return restore


def _saved_leaf(leaf: Array, file: IO[bytes] | None) -> Callable[[], Array]:
    array, impl = key_bits(leaf), jax.random.key_impl(leaf) if is_key(leaf) else None
    shape, sharding, is_committed = array.shape, array.sharding, array.committed
    # Reading an array keeps it from being updated in place, so a copy is read.
    shards = [
        (s.device, _stored(np.asarray(s.data.copy()), file)) for s in array.addressable_shards
    ]

    def restore() -> Array:
        arrays = [
            jax.device_put(read(), device if is_committed else None) for device, read in shards
        ]
        whole = (
            jax.make_array_from_single_device_arrays(shape, sharding, arrays)
            if is_committed
            else arrays[0]
        )
        return whole if impl is None else jax.random.wrap_key_data(whole, impl=impl)

    return restore


def _stored(array: np.ndarray, file: IO[bytes] | None) -> Callable[[], np.ndarray]:
    if file is None:
        return lambda: array
    offset = file.seek(0, 2)
    file.write(array.reshape(-1).view(np.uint8).data)
    file.flush()  # A full disk must show now.
    return functools.partial(_read, file, offset, array.nbytes, array.dtype, array.shape)


def _read(file: IO[bytes], offset: int, size: int, dtype: np.dtype, shape: PyTree) -> np.ndarray:
    file.seek(offset)
    return np.frombuffer(bytearray(file.read(size)), np.uint8).view(dtype).reshape(shape)


@contextlib.contextmanager
def interrupts_delayed() -> Iterator[None]:
    """Ctrl-C waits for a call whose arguments are used up. A second one does not wait."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, signal.default_int_handler) is not note
    if was_interrupted:
        raise KeyboardInterrupt
