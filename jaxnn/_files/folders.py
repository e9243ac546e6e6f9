"""Defines `CheckpointFolder`, for checkpoints that Orbax writes in the background, shard by shard.

Each checkpoint is a subfolder that is named after its training step. It holds the tensors, and a
JSON "record" that describes the training run and lists the tensors' shapes and checksums.

The user may keep other files anywhere in the folder. So Orbax only ever writes to a hidden staging
folder, and this module gives a finished checkpoint its name and deletes the old ones.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import hashlib
import itertools
import json
import logging
import os
import pathlib
import re
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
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
_RECORD_FILE = f"{_RECORD_ITEM}/metadata"
_ITEMS_FILE = "_CHECKPOINT_METADATA"  # Orbax lists a checkpoint's items in this file.
# What Orbax writes besides the tensors and the record, in a checkpoint or in its items.
_ORBAX_FILES = _ITEMS_FILE, "_METADATA", "_sharding", "array_metadatas", "commit_success.txt"
_STAGING_FOLDER = ".jaxnn-checkpoint.tmp"
_SUFFIX = "-jaxnn"  # Follows a checkpoint's number if the user has a folder of that name.


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """A folder of training checkpoints, for large models and for runs on several machines.

    Pass it as `checkpoint=` to `fit`, `fit_batches` or `sweep`, in place of a file name. The Orbax
    library then writes each checkpoint in the background, to a subfolder that is named after its
    training step. Each process writes its own shards of the arrays, and a run may resume on a
    different number of devices. This requires jaxnn's `orbax` extra.

    Args:
        path: A folder that every process can access. It is created if it does not exist. Other
            files in it are left alone.
        keep: How many of the most recent checkpoints to keep.

    >>> import os
    >>> from jaxnn import fit, mlp
    >>> model, key = mlp([2, 2]), jax.random.key(0)
    >>> x, y, folder = np.eye(2), [0, 1], CheckpointFolder("run", keep=1)
    >>> _ = fit(model, model.init(key), x, y, key=key, steps=3, checkpoint=folder)  # doctest: +SKIP
    >>> os.listdir("run")  # doctest: +SKIP
    ['3']
    """

    path: FilePath
    _: dataclasses.KW_ONLY
    keep: int = 2

    def __post_init__(self) -> None:
        checks.integer("keep", self.keep)
        disk.check_not_url(self.path)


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


def _make_damage_error(folder: pathlib.Path, problem: str) -> ValueError:
    return ValueError(
        f"{folder} is damaged: {problem}. To resume from the previous checkpoint, move this folder "
        "away."
    )


def _is_checkpoint(folder: pathlib.Path) -> bool:
    """Returns whether jaxnn wrote a checkpoint to `folder`, even if its record is now lost."""
    if os.path.isfile(folder / _RECORD_FILE):
        return True
    try:
        return _RECORD_ITEM in json.loads((folder / _ITEMS_FILE).read_bytes())["item_handlers"]
    except (OSError, ValueError, LookupError, TypeError):
        return all(os.path.isdir(folder / item) for item in (_RECORD_ITEM, _TENSORS_ITEM))


def _read_record(folder: pathlib.Path) -> Json:
    """Returns a checkpoint's record, or raises a `ValueError` that says what is wrong with it."""
    try:
        record = json.loads((folder / _RECORD_FILE).read_bytes())
    except FileNotFoundError:
        raise _make_damage_error(folder, f"its record, {_RECORD_FILE}, is missing") from None
    except ValueError:
        record = None
    if not isinstance(record, dict) or not {"format_version", "tensors"} <= record.keys():
        raise _make_damage_error(folder, f"its record, {_RECORD_FILE}, is empty or unreadable")
    storage.check_version(record["format_version"])
    has_checksum = migrations.has_checksum(record, in_folder=True)
    if has_checksum and record.get("checksum") != checksums.record_checksum(record):
        raise _make_damage_error(folder, "its record does not match its checksum")
    return record


def _delete_checkpoint(folder: pathlib.Path) -> None:
    """Deletes the files that a checkpoint's record accounts for, and the folders that end up empty.

    The record goes last, so that a later call finishes the work if this process is killed.
    """
    folders = folder / _TENSORS_ITEM, folder / _RECORD_ITEM, folder
    if any(map(os.path.islink, folders)):
        return
    try:
        keys = map(_to_orbax_key, _read_record(folder)["tensors"])
    except (ValueError, OSError):
        return
    paths = [folder / _TENSORS_ITEM / key for key in keys]
    paths += [parent / name for parent in folders for name in _ORBAX_FILES]
    for path in (*paths, folder / _RECORD_FILE):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for path in folders:
        with contextlib.suppress(OSError):  # It holds files of the user's.
            path.rmdir()


class FolderStore:
    """The `Store` (checkpoint reader and writer) for a `CheckpointFolder`."""

    def __init__(self, folder: CheckpointFolder, mesh: Mesh | None) -> None:
        self.path, self.keep, self.mesh = pathlib.Path(folder.path).absolute(), folder.keep, mesh
        self.ocp = _import_orbax()
        self._pending: Future[None] | None = None  # The write in the background.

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

    def _list_checkpoints(self) -> list[tuple[int, pathlib.Path]]:
        """Returns the number and the folder of each checkpoint, from the oldest to the latest."""
        names = os.listdir(self.path) if self.path.exists() else []
        return sorted(
            (int(name.removesuffix(_SUFFIX)), self.path / name)
            for name in names
            if re.fullmatch(f"(0|[1-9][0-9]*)({_SUFFIX})?", name)
            and _is_checkpoint(self.path / name)
        )

    def latest(self) -> StoredCheckpoint | None:
        """Opens the most recent checkpoint, or returns None if there is none."""
        with storage.explain_file_errors(self.path, "checkpoint"):
            if not (checkpoints := self._list_checkpoints()):
                return None
            _, folder = checkpoints[-1]
            record, expected_checksums = _read_record(folder), None
            if migrations.has_checksum(record, in_folder=True):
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
            raise _make_damage_error(folder, f"it cannot be read ({error!s:.300})") from error

        def get_tensor(name: str) -> NumpyOrJaxArray:
            if _to_orbax_key(name) in restore_args:
                return restored[_to_orbax_key(name)]
            empty, sharding = np.zeros(shapes[name].shape, shapes[name].dtype), shardings[name]
            return devices.put(empty, sharding) if sharding else empty

        tensors = {name: get_tensor(name) for name in shardings}
        if expected_checksums is not None:
            for name, checksum in checksums.tensor_checksums(tensors).items():
                # The checksum only covers the bits, and not how they are interpreted.
                found = checksum, tensors[name].shape, tensors[name].dtype
                if found != (expected_checksums[name], shapes[name].shape, shapes[name].dtype):
                    problem = f"the tensor {name!r} does not match its checksum"
                    raise _make_damage_error(folder, problem)
        return tensors

    def _make_checkpointer(self) -> Any:
        ocp, options = self.ocp, {"multiprocessing_options": self._multiprocessing_options}
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        registry.add(_RECORD_ITEM, ocp.args.JsonSave, ocp.JsonCheckpointHandler(**options))
        registry.add(_TENSORS_ITEM, ocp.args.PyTreeSave, self._make_tensor_handler())
        handler = ocp.CompositeCheckpointHandler(
            handler_registry=registry, composite_options=ocp.CompositeOptions(**options)
        )
        return ocp.AsyncCheckpointer(handler, **options)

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
        staged = self.path / _STAGING_FOLDER / str(step)
        with devices.raise_in_all_processes(self.mesh):
            self.wait()
            if devices.is_first_process(self.mesh):
                shutil.rmtree(staged.parent, ignore_errors=True)  # A killed run may have left it.
                with self._explain_write_errors():
                    staged.parent.mkdir(exist_ok=True)
        with self._explain_write_errors():
            checkpointer = self._make_checkpointer()
            checkpointer.save(staged, args=args.Composite(**items))  # Copies the tensors.
        executor = ThreadPoolExecutor(1)
        self._pending = executor.submit(self._finish_write, checkpointer, staged, step)
        executor.shutdown(wait=False)

    def _finish_write(self, checkpointer: Any, staged: pathlib.Path, step: int) -> None:
        """Waits for Orbax, moves the checkpoint into place, and deletes those beyond `keep`."""
        checkpointer.close()
        checkpointer.check_for_errors()
        if not devices.is_first_process(self.mesh):
            return
        earlier = self._list_checkpoints()
        # A number is never reused, even for a second checkpoint at the same step.
        first = max(step, earlier[-1][0] + 1) if earlier else step
        for name in (f"{n}{suffix}" for n in itertools.count(first) for suffix in ("", _SUFFIX)):
            if not os.path.lexists(self.path / name):
                try:
                    staged.rename(self.path / name)
                    break
                except OSError:
                    if not os.path.lexists(self.path / name):  # Else a callback has just made it.
                        raise
        shutil.rmtree(staged.parent, ignore_errors=True)
        for _, folder in earlier[::-1][self.keep - 1 :]:
            _delete_checkpoint(folder)

    def is_writing(self) -> bool:
        """Returns whether a background write is still in progress."""
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        """Blocks until the last write has finished, and raises if it failed."""
        if self._pending is not None:
            self._pending.exception()  # Waits. After Ctrl-C, the write is still pending.
            finished, self._pending = self._pending, None
            with self._explain_write_errors():
                finished.result()

    @contextlib.contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        """Turns any failure into an `OSError`."""
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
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
