"""One safetensors file with a JSON record: the container of model files and checkpoints."""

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
from jaxnn._core.types import AnyArray, FilePath, Json, Shape
from jaxnn._files import disk, formats, migrations
from jaxnn._files.tensor_files import TensorFile

_MOST_HEADER_BYTES = 10**8  # safetensors reads no more.


def _checksum(record: Json, tensors: Iterable[tuple[str, np.ndarray]]) -> str:
    """The tensors must come in the order of their names."""
    sha = hashlib.sha256(json.dumps(record | {"checksum": None}, sort_keys=True).encode())
    for name, tensor in tensors:
        sha.update(repr((name, tensor.dtype.name, tensor.shape)).encode())
        sha.update(tensor.reshape(-1).view(np.uint8).data)
    return sha.hexdigest()


def _packed(leaf: AnyArray) -> tuple[np.ndarray, formats.Packing]:
    array = devices.to_host(key_bits(leaf))
    # safetensors silently scrambles an array that is not C-contiguous.
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if is_key(leaf):
        return array, {"key": str(jax.random.key_impl(leaf))}
    is_plain = issubclass(array.dtype.type, np.integer | np.floating | np.bool_)
    if (is_plain and array.itemsize <= 8) or array.dtype == jnp.bfloat16:
        return array, {}
    return array[..., None].view(np.uint8), {"dtype": array.dtype.name}


def write(
    path: FilePath, kind: formats.Kind, record: Json, tensors: Mapping[str, AnyArray]
) -> None:
    pairs = {name: _packed(tensor) for name, tensor in tensors.items()}
    arrays = {name: array for name, (array, _) in pairs.items()}
    packed = {name: packing for name, (_, packing) in pairs.items() if packing}
    envelope = formats.Envelope(
        format_version=formats.VERSION, kind=kind, packed=packed, checksum=None
    )
    record = json.loads(json.dumps(envelope | record))
    text = json.dumps(record | {"checksum": _checksum(record, sorted(arrays.items()))})
    if (size := len(json.dumps([text, *arrays])) + 128 * len(arrays)) > _MOST_HEADER_BYTES:
        raise ValueError(
            f"the metadata and the arrays' names take {size // 10**6} MB, and a safetensors file "
            "has room for 100. Keep large data in arrays, or in a file of its own."
        )
    content = safetensors.numpy.save(arrays, {"jaxnn": text})
    with disk.atomic_write(path) as file:
        file.write(content)


def check_version(version: Json) -> None:
    if version not in range(1, formats.VERSION + 1):
        raise ValueError(
            f"it has format version {version!r}, and this jaxnn reads up to version "
            f"{formats.VERSION}. Upgrade jaxnn to open a newer file."
        )


class Reader:
    """An open file. Its record and shapes can be checked before any tensor is read."""

    def __init__(self, file: TensorFile, kind: formats.Kind) -> None:
        text = file.metadata.get("jaxnn")
        if text is None:
            raise ValueError("it is a safetensors file, but jaxnn did not write it.")
        self._file, self._written = file, json.loads(text)
        check_version(self._written["format_version"])
        if (found := self._written["kind"]) != kind:
            raise ValueError(
                f"it is a {found}. Use load for a model, and fit or load_train_state to resume."
            )
        self.record, self.names = migrations.upgraded(self._written), file.names

    def shape(self, name: str) -> Shape:
        if name not in self.names:
            raise ValueError(f"the tensor {name!r} is missing.")
        shape = self._file.shape(name)
        return shape[:-1] if name in self.record["packed"] else shape

    def tensors(
        self, convert: Callable[[str, AnyArray], AnyArray] = lambda _, a: a
    ) -> dict[str, AnyArray]:
        """Each tensor is converted as soon as it is read, so that no second copy of all is held."""
        tensors = {}

        def read() -> Iterator[tuple[str, np.ndarray]]:
            for name in sorted(self.names):
                yield name, (array := self._file.read(name))
                tensors[name] = convert(name, _unpacked(array, self.record["packed"].get(name, {})))

        checksum = _checksum(self._written, read())
        if migrations.has_checksum(self._written) and self.record["checksum"] != checksum:
            raise ValueError("it is damaged: its content does not match its checksum.")
        return tensors


def _unpacked(array: np.ndarray, packing: formats.Packing) -> AnyArray:
    if "key" in packing:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=packing["key"])
    return array.view(jnp.dtype(packing["dtype"]))[..., 0] if packing else array


@contextlib.contextmanager
def read(path: FilePath, kind: formats.Kind) -> Iterator[Reader]:
    disk.refuse_special(path)
    with explain_file_errors(path, kind), contextlib.closing(TensorFile(path)) as file:
        yield Reader(file, kind)


@contextlib.contextmanager
def explain_file_errors(path: FilePath, kind: formats.Kind) -> Iterator[None]:
    """Whatever is wrong with a file's content becomes a ValueError that names the file."""
    problem = f"cannot use {os.fspath(path)} as a jaxnn {kind}"
    try:
        yield
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{problem}: it is truncated, or no safetensors file ({error})."
        ) from error
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{problem}: its record is damaged ({error!r:.200}).") from error
