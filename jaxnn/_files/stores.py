"""The interface for reading and writing checkpoints, and its default: a single file.

A checkpoint consists of named tensors and a JSON record that describes the training run.
`folders.py` has the other implementation, which uses Orbax.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core.types import FilePath, NumpyOrJaxArray
from jaxnn._files import disk, formats, storage
from jaxnn._files.formats import Shardings, StoredCheckpoint


class Store(Protocol):
    """Reads and writes the checkpoints at one path."""

    @property
    def path(self) -> FilePath: ...

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Locks out other training runs until `stack` closes. Only one JAX process calls this."""

    def latest(self) -> StoredCheckpoint | None:
        """Opens the most recent checkpoint, or returns None if there is none."""

    def write(
        self, record: formats.CheckpointRecord, tensors: Mapping[str, NumpyOrJaxArray], step: int
    ) -> None:
        """Writes a checkpoint, possibly in the background. Every process must call this.

        Once it returns, the caller may donate or overwrite the tensors.
        """

    def is_writing(self) -> bool:
        """Returns whether a background write is still in progress."""

    def wait(self) -> None:
        """Blocks until the last write has finished, and raises if it failed."""


class FileStore:
    """A `Store` that keeps one safetensors file, which the first process writes synchronously."""

    def __init__(self, path: FilePath, mesh: Mesh | None) -> None:
        disk.check_regular_file(path)
        self.path, self.mesh = path, mesh

    def lock(self, stack: contextlib.ExitStack) -> None:
        self._check_folder_exists()
        stack.enter_context(disk.write_lock(self.path))
        disk.remove_unfinished_writes(self.path)

    def _check_folder_exists(self) -> None:
        if not os.path.isdir(os.path.dirname(os.path.realpath(self.path))):
            raise FileNotFoundError(f"the folder of the checkpoint {self.path} does not exist.")

    def latest(self) -> StoredCheckpoint | None:
        self._check_folder_exists()
        if not os.path.exists(self.path):
            return None
        with storage.read(self.path, kind="checkpoint") as file:
            tensors = file.read_tensors()
            shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in tensors.items()}

            def read(shardings: Shardings) -> dict[str, NumpyOrJaxArray]:
                """Returns the named tensors. Those with the sharding None stay on the host."""
                placed = {}
                for name, sharding in shardings.items():
                    tensor = tensors[name]
                    placed[name] = devices.put(np.array(tensor), sharding) if sharding else tensor
                return placed

            # "runs" has one record for a call of `fit`, and may have several for a sweep.
            return StoredCheckpoint(file.record["runs"], shapes, read)

    def write(
        self, record: formats.CheckpointRecord, tensors: Mapping[str, NumpyOrJaxArray], step: int
    ) -> None:
        arrays = {name: devices.to_host(tensor) for name, tensor in tensors.items()}
        with devices.raise_in_all_processes(self.mesh):
            if devices.is_first_process(self.mesh):
                storage.write(self.path, "checkpoint", record, arrays)

    def is_writing(self) -> bool:
        return False

    def wait(self) -> None:
        pass
