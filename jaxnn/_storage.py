"""One safetensors file with a JSON record: the container of model files and checkpoints."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxnn._types import Path, Shape

FORMAT_VERSION = 1


def write(path: Path, kind: str, record: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """Replaces the file in one step, so that a crash or a failed write leaves the old one whole."""
    metadata = {"jaxnn": json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **record})}
    # safetensors silently scrambles an array that is not C-contiguous.
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    content = safetensors.numpy.save(arrays, metadata)
    target = os.path.realpath(path)
    draft = f"{target}.{secrets.token_hex(4)}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        error.filename, error.filename2 = os.fspath(path), None
        raise
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


class Reader:
    """An open file. Its record and shapes can be checked before any tensor is read."""

    def __init__(self, file: Any, kind: str) -> None:
        self._file = file
        text = (file.metadata() or {}).get("jaxnn")
        if text is None:
            raise ValueError("it is a safetensors file, but jaxnn did not write it.")
        self.record: dict[str, Any] = json.loads(text)
        version = self.record["format_version"]
        if version != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version!r}, and this jaxnn reads version "
                f"{FORMAT_VERSION}. Upgrade jaxnn to open a newer file."
            )
        if self.record["kind"] != kind:
            raise ValueError(f"it is a {self.record['kind']}. Use load for a model, fit to resume.")
        self.names = set(file.keys())

    def shape(self, name: str) -> Shape:
        if name not in self.names:
            raise ValueError(f"the tensor {name!r} is missing.")
        return tuple(self._file.get_slice(name).get_shape())

    def tensor(self, name: str) -> np.ndarray:
        return np.asarray(self._file.get_tensor(name))


@contextlib.contextmanager
def read(path: Path, kind: str) -> Iterator[Reader]:
    """Opens a file. Whatever is wrong with its content becomes a ValueError that names it."""
    problem = f"cannot use {os.fspath(path)} as a jaxnn {kind}"
    with open(path, "rb"):  # For the usual errors about a missing file or a folder.
        pass
    try:
        with safetensors.safe_open(os.fspath(path), framework="numpy") as file:
            yield Reader(file, kind)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{problem}: it is truncated, or no safetensors file ({error})."
        ) from error
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{problem}: its record is damaged ({error!r:.200}).") from error
