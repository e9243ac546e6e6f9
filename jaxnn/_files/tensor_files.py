"""Reads a safetensors file one tensor at a time, into memory that JAX can use without a copy.

The `safetensors` library memory-maps the entire file and copies each tensor out of it, so both the
map and the copies count toward the process's memory. Here that library only validates the header,
and the tensors' bytes are read directly.
"""

import json
import math
import os

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxnn._core.types import FilePath, Shape

# Maps the dtype codes of safetensors to NumPy's names.
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
}
_ALIGNMENT = 64  # On CPU, JAX does not copy a buffer that is aligned to this many bytes.


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Returns an array like `np.empty`, aligned so that `jax.device_put` need not copy it."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class TensorFile:
    """An open safetensors file. Opening a damaged one raises `safetensors.SafetensorError`."""

    def __init__(self, path: FilePath, max_header_bytes: int | None = None) -> None:
        # All reads use this one handle, so they stay consistent if the file is replaced meanwhile.
        self._file = open(path, "rb")  # noqa: SIM115
        try:
            header_bytes = int.from_bytes(self._file.read(8), "little")
            # A header that claims to be larger than the file is left for safetensors to report.
            if (
                max_header_bytes
                and max_header_bytes < header_bytes <= os.fstat(self._file.fileno()).st_size
            ):
                raise ValueError(
                    f"the header of {os.path.basename(path)} has {header_bytes:,} bytes, and the "
                    f"limit is {max_header_bytes:,}."
                )
            # Opening the file with the library validates its header.
            with safetensors.safe_open(os.fspath(path), framework="numpy"):
                self._header = json.loads(self._file.read(header_bytes))
                self._data_start = 8 + header_bytes
        except BaseException:
            self.close()
            raise
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self.names = set(self._header)

    def close(self) -> None:
        self._file.close()

    def shape(self, name: str) -> Shape:
        return tuple(self._header[name]["shape"])

    def dtype(self, name: str) -> np.dtype:
        if (code := self._header[name]["dtype"]) not in _DTYPES:
            raise ValueError(f"the tensor {name!r} has the type {code}, which jaxnn cannot read.")
        return jnp.dtype(_DTYPES[code])

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        """Reads a tensor, or only the consecutive indices `rows` along its first axis."""
        shape, dtype, skipped_elements = self.shape(name), self.dtype(name), 0
        if rows is not None:
            shape, skipped_elements = (len(rows), *shape[1:]), rows.start * math.prod(shape[1:])
        array, offset = aligned_empty(shape, dtype), self._header[name]["data_offsets"][0]
        self._file.seek(self._data_start + offset + skipped_elements * dtype.itemsize)
        if self._file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            # "it" is the file. For jaxnn's own files, the caller puts the path in front.
            raise ValueError(f"it is truncated, within the tensor {name!r}.")
        return array
