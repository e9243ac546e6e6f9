"""Reads a safetensors file one tensor at a time, straight into memory that JAX can take over.

The library maps the whole file and copies each tensor out, so that both count as the process's
memory. It still checks the header, which is all that is read here beside the tensors' bytes.
"""

import json
import math
import os

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxnn._core.types import FilePath, Shape

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
}
_ALIGNMENT = 64  # On CPU, JAX uses memory that is so aligned without copying it.


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """`np.empty`, which `jax.device_put` need not copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class TensorFile:
    """An open file. It raises `safetensors.SafetensorError` if the file is damaged."""

    def __init__(self, path: FilePath, most_header_bytes: int | None = None) -> None:
        # One handle serves to the end, so a file that is replaced meanwhile is still read whole.
        self._file = open(path, "rb")  # noqa: SIM115
        try:
            size = int.from_bytes(self._file.read(8), "little")
            if (
                most_header_bytes
                and most_header_bytes < size <= os.fstat(self._file.fileno()).st_size
            ):
                raise ValueError(
                    f"the header of {os.path.basename(path)} has {size:,} bytes, and the limit is "
                    f"{most_header_bytes:,}."
                )
            with safetensors.safe_open(os.fspath(path), framework="numpy"):
                self._entries, self._start = json.loads(self._file.read(size)), 8 + size
        except BaseException:
            self.close()
            raise
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self.names = set(self._entries)

    def close(self) -> None:
        self._file.close()

    def shape(self, name: str) -> Shape:
        return tuple(self._entries[name]["shape"])

    def dtype(self, name: str) -> np.dtype:
        if (code := self._entries[name]["dtype"]) not in _DTYPES:
            raise ValueError(f"the tensor {name!r} has the type {code}, which jaxnn cannot read.")
        return jnp.dtype(_DTYPES[code])

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        """The tensor, or these consecutive rows of it."""
        shape, dtype, skipped = self.shape(name), self.dtype(name), 0
        if rows is not None:
            shape, skipped = (len(rows), *shape[1:]), rows.start * math.prod(shape[1:])
        array, start = aligned_empty(shape, dtype), self._entries[name]["data_offsets"][0]
        self._file.seek(self._start + start + skipped * dtype.itemsize)
        if self._file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise ValueError(f"it is truncated, within the tensor {name!r}.")
        return array
