"""Where a checkpoint's record and tensors are kept. The default is a single file."""

import contextlib
import os
from typing import Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core.types import AnyArray, FilePath
from jaxnn._files import disk, formats, storage
from jaxnn._files.formats import Shardings, StoredCheckpoint


class Store(Protocol):
    @property
    def path(self) -> FilePath: ...

    def claim(self, stack: contextlib.ExitStack) -> None:
        """Holds the right to write until `stack` closes. Only the first process calls this."""

    def latest(self) -> StoredCheckpoint | None: ...

    def write(
        self, record: formats.CheckpointRecord, tensors: dict[str, AnyArray], step: int
    ) -> None:
        """Every process calls this. The tensors may be updated in place once it returns."""

    def is_writing(self) -> bool: ...

    def wait(self) -> None:
        """Until the last write is whole. It raises if that failed."""


class FileStore:
    """One safetensors file, which the first process writes."""

    def __init__(self, path: FilePath, mesh: Mesh | None) -> None:
        self.path, self.mesh = path, mesh

    def claim(self, stack: contextlib.ExitStack) -> None:
        self._require_folder()
        stack.enter_context(disk.claiming(self.path))

    def _require_folder(self) -> None:
        if not os.path.isdir(os.path.dirname(os.path.realpath(self.path))):
            raise FileNotFoundError(f"the folder of the checkpoint {self.path} does not exist.")

    def latest(self) -> StoredCheckpoint | None:
        self._require_folder()
        if not os.path.exists(self.path):
            return None
        with storage.read(self.path, "checkpoint") as file:
            tensors = file.tensors()
            shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in tensors.items()}

            def read(shardings: Shardings) -> dict[str, AnyArray]:
                return {
                    name: devices.put(np.array(tensors[name]), where) if where else tensors[name]
                    for name, where in shardings.items()
                }

            return StoredCheckpoint(file.record["runs"], shapes, read)

    def write(
        self, record: formats.CheckpointRecord, tensors: dict[str, AnyArray], step: int
    ) -> None:
        arrays = {name: devices.to_host(tensor) for name, tensor in tensors.items()}
        with devices.raise_in_all_processes(self.mesh):
            if devices.is_first_process(self.mesh):
                storage.write(self.path, "checkpoint", record, arrays)

    def is_writing(self) -> bool:
        return False

    def wait(self) -> None:
        pass
