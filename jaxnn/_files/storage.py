"""Reads and writes the safetensors container that model files and checkpoints share.

A file holds named tensors, and a JSON object (the "record") in its metadata. A checksum covers
both. In the error messages here, "it" is the file: `explain_file_errors` puts its path in front.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxnn._backend import devices
from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import FilePath, Json, NumpyOrJaxArray, Shape
from jaxnn._files import disk, formats, migrations
from jaxnn._files.tensor_files import TensorFile

_MAX_HEADER_BYTES = 10**8  # safetensors cannot read a larger header.


def _compute_checksum(record: Json, tensors: Iterable[tuple[str, np.ndarray]]) -> str:
    """Returns the SHA-256 of the record and the tensors, which must be sorted by name."""
    sha = hashlib.sha256(json.dumps(record | {"checksum": None}, sort_keys=True).encode())
    for name, tensor in tensors:
        sha.update(repr((name, tensor.dtype.name, tensor.shape)).encode())
        sha.update(tensor.reshape(-1).view(np.uint8).data)
    return sha.hexdigest()


def _pack(leaf: NumpyOrJaxArray) -> tuple[np.ndarray, formats.Packing]:
    """Returns an array that safetensors can store, and what `_unpack` needs to restore `leaf`.

    A random key is stored as its uint32 data, and an unsupported dtype as bytes along a new axis.
    """
    array = devices.to_host(key_bits(leaf))
    # safetensors silently scrambles an array that is not C-contiguous.
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if is_key(leaf):
        return array, {"key": str(jax.random.key_impl(leaf))}
    is_standard = issubclass(array.dtype.type, np.integer | np.floating | np.bool_)
    if (is_standard and array.itemsize <= 8) or array.dtype == jnp.bfloat16:
        return array, {}
    return array[..., None].view(np.uint8), {"dtype": array.dtype.name}


def _unpack(array: np.ndarray, packing: formats.Packing) -> NumpyOrJaxArray:
    """Undoes `_pack`."""
    if "key" in packing:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=packing["key"])
    return array.view(jnp.dtype(packing["dtype"]))[..., 0] if packing else array


def write(
    path: FilePath, kind: formats.FileKind, record: Json, tensors: Mapping[str, NumpyOrJaxArray]
) -> None:
    """Writes the record and the tensors to `path` atomically, adding a version and a checksum."""
    packed = {name: _pack(tensor) for name, tensor in tensors.items()}
    arrays = {name: array for name, (array, _) in packed.items()}
    packings = {name: packing for name, (_, packing) in packed.items() if packing}
    common = formats.CommonFields(
        format_version=formats.VERSION, kind=kind, packed=packings, checksum=None
    )
    record = json.loads(json.dumps(common | record))  # Hash it as it will be read back.
    text = json.dumps(record | {"checksum": _compute_checksum(record, sorted(arrays.items()))})
    # Allow 128 bytes for each tensor's dtype, shape and offsets.
    header_bytes = len(json.dumps([text, *arrays])) + 128 * len(arrays)
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError(
            f"the metadata and the arrays' names take {header_bytes // 10**6} MB, but a "
            "safetensors file has room for 100 MB. Keep large data in arrays, or in a separate "
            "file."
        )
    content = safetensors.numpy.save(arrays, {"jaxnn": text})
    with disk.atomic_write(path) as file:
        file.write(content)


def check_version(version: object) -> None:
    """Raises unless this release can read files of that format version."""
    if version not in range(1, formats.VERSION + 1):
        raise ValueError(
            f"it has format version {version!r}, and this jaxnn reads up to version "
            f"{formats.VERSION}. Upgrade jaxnn to open a newer file."
        )


class Reader:
    """An open file, whose record and shapes can be checked before any tensor is read.

    Attributes:
        record: The file's record, upgraded to the current format.
        names: The names of the file's tensors.
    """

    def __init__(self, file: TensorFile, kind: formats.FileKind) -> None:
        text = file.metadata.get("jaxnn")
        if text is None:
            raise ValueError("it is a safetensors file, but jaxnn did not write it.")
        self._file, self._raw_record = file, json.loads(text)
        check_version(self._raw_record["format_version"])
        if (stored_kind := self._raw_record["kind"]) != kind:
            raise ValueError(
                f"it is a {stored_kind}. Open a model with jaxnn.load. Resume a checkpoint with "
                "jaxnn.fit or jaxnn.load_train_state."
            )
        self.record, self.names = migrations.upgrade_record(self._raw_record), file.names

    def shape(self, name: str) -> Shape:
        """Returns a tensor's shape, without the extra last axis that packing adds."""
        if name not in self.names:
            raise ValueError(f"the tensor {name!r} is missing.")
        shape = self._file.shape(name)
        return shape[:-1] if name in self.record["packed"] else shape

    def read_tensors(
        self, convert: Callable[[str, NumpyOrJaxArray], NumpyOrJaxArray] = lambda _, array: array
    ) -> dict[str, NumpyOrJaxArray]:
        """Reads every tensor, and verifies the file's checksum.

        `convert(name, tensor)` is applied to each tensor as soon as it is read, so that the model
        is never held in memory twice.
        """
        tensors = {}

        def read_and_convert() -> Iterator[tuple[str, np.ndarray]]:
            for name in sorted(self.names):
                array = self._file.read(name)
                yield name, array  # `_compute_checksum` hashes the array before it is converted.
                tensors[name] = convert(name, _unpack(array, self.record["packed"].get(name, {})))

        checksum = _compute_checksum(self._raw_record, read_and_convert())
        if migrations.has_checksum(self._raw_record) and self.record["checksum"] != checksum:
            raise ValueError("it is damaged: its content does not match its checksum.")
        return tensors


@contextlib.contextmanager
def read(path: FilePath, kind: formats.FileKind) -> Iterator[Reader]:
    """Opens a file for reading. Errors in the `with` block are reported as problems of the file."""
    disk.check_regular_file(path)
    with explain_file_errors(path, kind), contextlib.closing(TensorFile(path)) as file:
        yield Reader(file, kind)


@contextlib.contextmanager
def explain_file_errors(path: FilePath, kind: formats.FileKind) -> Iterator[None]:
    """Turns any error that a file's content causes into a `ValueError` that names the file."""
    problem = f"cannot use {os.fspath(path)} as a jaxnn {kind}"
    try:
        yield
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{problem}: it is truncated, or is no safetensors file ({error})."
        ) from error
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{problem}: its record is damaged ({error!r:.200}).") from error
