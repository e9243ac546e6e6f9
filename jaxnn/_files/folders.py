"""Defines `CheckpointFolder`, for checkpoints that Orbax writes in the background, shard by shard.

Each checkpoint is a subfolder that is named after its training step. It holds the tensors, and a
JSON "record" that describes the training run and lists the tensors' shapes and checksums.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import hashlib
import json
import logging
import os
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.types import FilePath, Json, NumpyOrJaxArray
from jaxnn._files import checksums, disk, formats, migrations, storage
from jaxnn._files.formats import Shardings, StoredCheckpoint
from jaxnn._files.stores import FileStore, Store

# The two subfolders of a checkpoint, which Orbax calls items.
_RECORD_ITEM, _TENSORS_ITEM = "jaxnn", "tensors"


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """A folder of checkpoints that Orbax writes in the background. Pass it as `checkpoint=`.

    Each process writes its own shards, and a run may resume on a different number of devices. This
    requires jaxnn's `orbax` extra.

    Args:
        path: A folder that every process can access. It is created if it does not exist.
        keep: How many of the most recent checkpoints to keep.
    """

    path: FilePath
    _: dataclasses.KW_ONLY
    keep: int = 2

    def __post_init__(self) -> None:
        checks.integer("keep", self.keep)
        if "://" in os.fspath(self.path):
            raise ValueError(f"{self.path} is a URL. Name a folder on a mounted file system.")


def make_store(checkpoint: FilePath | CheckpointFolder, mesh: Mesh | None) -> Store:
    """Returns the object that reads and writes checkpoints for the user's `checkpoint=`."""
    if isinstance(checkpoint, CheckpointFolder):
        return FolderStore(checkpoint, mesh)
    return FileStore(checkpoint, mesh)


def _import_orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError(
            'a CheckpointFolder needs Orbax. Install jaxnn with the extra "orbax".'
        ) from error
    logging.getLogger("absl").addFilter(_should_log)
    return orbax.checkpoint


def _should_log(record: logging.LogRecord) -> bool:
    """Drops the warning about OCDBT (a storage format not used here) that Orbax logs per write."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _to_orbax_key(name: str) -> str:
    """Escapes a tensor name, which may be any text, since Orbax uses each key as a folder name."""
    key = re.sub(r"[^a-z0-9_/]", lambda match: f"%{ord(match[0]):x}%", name).replace("/", "-")
    return key if len(key) <= 255 else hashlib.sha256(key.encode()).hexdigest()


def _make_checksum_error(folder: pathlib.Path, what: str) -> ValueError:
    return ValueError(
        f"{folder} is damaged: {what} does not match its checksum. To resume from the previous "
        "checkpoint, move this folder away."
    )


class FolderStore:
    """The `Store` (checkpoint reader and writer) for a `CheckpointFolder`.

    Orbax writes each checkpoint under a temporary name, and renames it once it is complete.
    """

    def __init__(self, folder: CheckpointFolder, mesh: Mesh | None) -> None:
        self.path, self.keep, self.mesh = pathlib.Path(folder.path).absolute(), folder.keep, mesh
        self.ocp = _import_orbax()

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Locks the folder against other runs until `stack` closes."""
        self.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(disk.write_lock(self.path / _RECORD_ITEM))

    @functools.cached_property
    def _multiprocessing_options(self) -> Any:
        """Tells Orbax which processes take part, so that a process training alone never waits."""
        if devices.spans_processes(self.mesh) or jax.process_count() == 1:
            return self.ocp.options.MultiprocessingOptions()
        process = jax.process_index()
        return self.ocp.options.MultiprocessingOptions(
            primary_host=process,
            active_processes={process},
            barrier_sync_key_prefix=f"jaxnn{process}",
        )

    def _make_tensor_handler(self) -> Any:
        # Weights hardly compress. Plain files, unlike OCDBT, are not buffered in memory first.
        return self.ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,
            use_compression=False,
            multiprocessing_options=self._multiprocessing_options,
        )

    def _list_steps(self) -> list[int]:
        """Returns the training steps that have a checkpoint, in ascending order."""
        names = os.listdir(self.path) if self.path.exists() else []
        steps = sorted(int(name) for name in names if name.isascii() and name.isdigit())
        # Check only the latest, since a run may have been killed while deleting an older one.
        if steps and not (self.path / str(steps[-1]) / _RECORD_ITEM).is_dir():
            # `latest` adds the path of the checkpoint folder in front of this message.
            raise ValueError(f"jaxnn did not write its subfolder {steps[-1]}. Nothing was changed.")
        return steps

    def latest(self) -> StoredCheckpoint | None:
        """Opens the most recent checkpoint, or returns None if there is none."""
        with storage.explain_file_errors(self.path, "checkpoint"):
            if not (steps := self._list_steps()):
                return None
            folder = self.path / str(steps[-1])
            record = json.loads((folder / _RECORD_ITEM / "metadata").read_text())
            storage.check_version(record["format_version"])
            expected_checksums = None
            if migrations.has_checksum(record, in_folder=True):
                if record["checksum"] != checksums.record_checksum(record):
                    raise _make_checksum_error(folder, "its record")
                expected_checksums = record["tensor_checksums"]
            shapes = {
                name: jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
                for name, (shape, dtype) in record["tensors"].items()
            }
            read = functools.partial(self._read, folder, shapes, expected_checksums)
            # "runs" has one description for `fit`, or one per model and fold for a sweep.
            return StoredCheckpoint(migrations.upgrade_record(record)["runs"], shapes, read)

    def _read(
        self,
        folder: pathlib.Path,
        shapes: Mapping[str, jax.ShapeDtypeStruct],
        expected_checksums: Mapping[str, int] | None,
        shardings: Shardings,
    ) -> dict[str, NumpyOrJaxArray]:
        """Reads the tensors that `shardings` names, and verifies their checksums."""
        from etils import epath  # A dependency of Orbax.

        ocp = self.ocp
        restore_args = {}
        for name, sharding in shardings.items():
            if not shapes[name].size:
                continue  # Empty tensors are not stored.
            restore_args[_to_orbax_key(name)] = (
                ocp.ArrayRestoreArgs(sharding=sharding, global_shape=shapes[name].shape)
                if sharding
                else ocp.RestoreArgs(restore_type=np.ndarray)
            )
        # Orbax reads only the keys of the first argument. Its zeros are placeholders.
        args = ocp.args.PyTreeRestore(
            dict.fromkeys(restore_args, 0), restore_args=restore_args, partial_restore=True
        )
        restored = {}
        try:
            if restore_args:
                handler = self._make_tensor_handler()
                restored = handler.restore(epath.Path(folder / _TENSORS_ITEM), args=args)
        except Exception as error:  # Orbax and TensorStore raise many exception types.
            raise ValueError(
                f"{folder} cannot be read ({error!s:.300}). To resume from the previous "
                "checkpoint, move this folder away."
            ) from error

        def get_tensor(name: str) -> NumpyOrJaxArray:
            if _to_orbax_key(name) in restore_args:
                return restored[_to_orbax_key(name)]
            empty, sharding = np.zeros(shapes[name].shape, shapes[name].dtype), shardings[name]
            return devices.put(empty, sharding) if sharding else empty

        tensors = {name: get_tensor(name) for name in shardings}
        if expected_checksums is not None:
            for name, checksum in checksums.tensor_checksums(tensors).items():
                if checksum != expected_checksums[name]:
                    raise _make_checksum_error(folder, f"the tensor {name!r}")
        return tensors

    @functools.cached_property
    def _manager(self) -> Any:
        """Orbax's manager. It is created at the first write, so a rejected folder is untouched."""
        ocp, multiprocessing_options = self.ocp, self._multiprocessing_options
        options = ocp.CheckpointManagerOptions(
            max_to_keep=self.keep,
            create=False,
            cleanup_tmp_directories=True,
            save_root_metadata=False,
            multiprocessing_options=multiprocessing_options,
        )
        handlers = {
            _RECORD_ITEM: ocp.JsonCheckpointHandler(
                multiprocessing_options=multiprocessing_options
            ),
            _TENSORS_ITEM: self._make_tensor_handler(),
        }
        return ocp.CheckpointManager(self.path, options=options, item_handlers=handlers)

    def write(
        self, record: formats.CheckpointRecord, tensors: Mapping[str, NumpyOrJaxArray], step: int
    ) -> None:
        """Starts writing a checkpoint in the background."""
        shapes = {name: [list(a.shape), a.dtype.name] for name, a in tensors.items()}
        full_record: Json = {"format_version": formats.VERSION, "tensors": shapes, **record}
        full_record["tensor_checksums"] = checksums.tensor_checksums(tensors)
        full_record = json.loads(json.dumps(full_record))  # Hash it as it will be read back.
        full_record["checksum"] = checksums.record_checksum(full_record)
        arrays = {
            _to_orbax_key(name): _to_writable(array)
            for name, array in tensors.items()
            if array.size
        }
        args = self.ocp.args
        items = {_RECORD_ITEM: args.JsonSave(full_record), _TENSORS_ITEM: args.PyTreeSave(arrays)}
        with self._explain_write_errors():
            latest = self._manager.latest_step()
            # A folder number is never reused, even for a second checkpoint at the same step.
            folder_number = step if latest is None else max(step, latest + 1)
            self._manager.save(folder_number, args=args.Composite(**items), force=True)

    def is_writing(self) -> bool:
        """Returns whether a background write is still in progress."""
        return "_manager" in vars(self) and bool(self._manager.is_saving_in_progress())

    def wait(self) -> None:
        """Blocks until the last write has finished, and raises if it failed."""
        if "_manager" in vars(self):
            with self._explain_write_errors():
                self._manager.wait_until_finished()
                self._manager.check_for_errors()

    @contextlib.contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        """Turns any failure into an `OSError`, and discards the manager that failed."""
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            vars(self).pop("_manager", None)
            is_disk_full = os.strerror(errno.ENOSPC) in str(error)
            raise OSError(
                errno.ENOSPC if is_disk_full else errno.EIO,
                f"the checkpoint could not be written, and the earlier ones are whole "
                f"({os.strerror(errno.ENOSPC) if is_disk_full else error!s:.500})",
                os.fspath(self.path),
            ) from error


def _to_writable(array: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Copies a process-local JAX array to the host if there are several processes.

    Orbax rejects such an array in a multi-process program.
    """
    is_local = isinstance(array, jax.Array) and array.is_fully_addressable
    return np.array(array) if is_local and jax.process_count() > 1 else array
