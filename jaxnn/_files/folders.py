"""`CheckpointFolder`: checkpoints that Orbax writes in the background, shard by shard."""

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
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.types import AnyArray, FilePath, Json, Unchecked
from jaxnn._files import checksums, disk, formats, migrations, storage
from jaxnn._files.formats import Shardings, StoredCheckpoint
from jaxnn._files.stores import FileStore, Store

_RECORD, _TENSORS = "jaxnn", "tensors"  # The items of a checkpoint, each a folder.


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """For `checkpoint=`: Orbax writes it in the background, and each process its own shards.

    It needs the extra `orbax`. A run may resume on another number of devices.

    Args:
        path: A folder that all processes see. It is made if it does not exist.
        keep: How many of the latest checkpoints stay in it.
    """

    path: FilePath
    _: dataclasses.KW_ONLY
    keep: int = 2

    def __post_init__(self) -> None:
        checks.count("keep", self.keep)
        if "://" in os.fspath(self.path):
            raise ValueError(f"{self.path} is a URL. Name a folder on a mounted file system.")


def store_for(checkpoint: FilePath | CheckpointFolder, mesh: Mesh | None) -> Store:
    if isinstance(checkpoint, CheckpointFolder):
        return FolderStore(checkpoint, mesh)
    return FileStore(checkpoint, mesh)


def _orbax() -> Unchecked:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError(
            'a CheckpointFolder needs Orbax. Install jaxnn with the extra "orbax".'
        ) from error
    logging.getLogger("absl").addFilter(_is_news)
    return orbax.checkpoint


def _is_news(record: logging.LogRecord) -> bool:
    """At each write Orbax warns that it has no files to merge, of a kind that is not used here."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _key(name: str) -> str:
    """Orbax makes a folder of each key. A name may be any text, of any length."""
    key = re.sub(r"[^a-z0-9_/]", lambda odd: f"%{ord(odd[0]):x}%", name).replace("/", "-")
    return key if len(key) <= 255 else hashlib.sha256(key.encode()).hexdigest()


def _damaged(folder: pathlib.Path, what: str) -> ValueError:
    return ValueError(
        f"{folder} is damaged: {what} does not match its checksum. To go on from the checkpoint "
        "before it, move it away."
    )


class FolderStore:
    """Each checkpoint is a folder named by its step, which Orbax renames once it is whole."""

    def __init__(self, folder: CheckpointFolder, mesh: Mesh | None) -> None:
        self.path, self.keep, self.mesh = pathlib.Path(folder.path).absolute(), folder.keep, mesh
        self.ocp = _orbax()

    def claim(self, stack: contextlib.ExitStack) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(disk.claiming(self.path / _RECORD))

    @functools.cached_property
    def _processes(self) -> Unchecked:
        """A run on one process's own devices must not wait for the others."""
        if devices.spans_processes(self.mesh) or jax.process_count() == 1:
            return self.ocp.options.MultiprocessingOptions()
        me = jax.process_index()
        return self.ocp.options.MultiprocessingOptions(me, {me}, f"jaxnn{me}")

    def _handler(self) -> Unchecked:
        # Weights hardly compress, and with plain files no write is gathered in memory first.
        return self.ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, use_compression=False, multiprocessing_options=self._processes
        )

    def _steps(self) -> list[int]:
        names = os.listdir(self.path) if self.path.exists() else []
        steps = sorted(int(name) for name in names if name.isascii() and name.isdigit())
        # Only the latest tells, since a kill may have come while an older one was being deleted.
        if steps and not (self.path / str(steps[-1]) / _RECORD).is_dir():
            raise ValueError(f"jaxnn did not write its folder {steps[-1]}. It was left alone.")
        return steps

    def latest(self) -> StoredCheckpoint | None:
        with storage.explain_file_errors(self.path, "checkpoint"):
            if not (steps := self._steps()):
                return None
            folder = self.path / str(steps[-1])
            record = json.loads((folder / _RECORD / "metadata").read_text())
            storage.check_version(record["format_version"])
            sums = None
            if migrations.has_checksum(record, in_folder=True):
                if record["checksum"] != checksums.of_record(record):
                    raise _damaged(folder, "its record")
                sums = record["tensor_checksums"]
            shapes = {
                name: jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
                for name, (shape, dtype) in record["tensors"].items()
            }
            read = functools.partial(self._read, folder, shapes, sums)
            return StoredCheckpoint(migrations.upgraded(record)["runs"], shapes, read)

    def _read(
        self, folder: pathlib.Path, shapes: Json, sums: Json, shardings: Shardings
    ) -> dict[str, AnyArray]:
        from etils import epath  # Orbax brings it.

        ocp = self.ocp
        ways = {
            _key(name): ocp.ArrayRestoreArgs(sharding=where, global_shape=shapes[name].shape)
            if where
            else ocp.RestoreArgs(restore_type=np.ndarray)
            for name, where in shardings.items()
            if shapes[name].size
        }
        arguments = ocp.args.PyTreeRestore(
            dict.fromkeys(ways, 0), restore_args=ways, partial_restore=True
        )
        try:
            found = (
                self._handler().restore(epath.Path(folder / _TENSORS), args=arguments)
                if ways
                else {}
            )
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise ValueError(
                f"{folder} cannot be read ({error!s:.300}). To go on from the one before it, "
                "move it away."
            ) from error

        def empty(name: str) -> AnyArray:
            array, where = np.zeros(shapes[name].shape, shapes[name].dtype), shardings[name]
            return devices.put(array, where) if where else array

        tensors = {
            name: found[_key(name)] if _key(name) in ways else empty(name) for name in shardings
        }
        if sums is not None:
            for name, checksum in checksums.of_tensors(tensors).items():
                if checksum != sums[name]:
                    raise _damaged(folder, f"the tensor {name!r}")
        return tensors

    @functools.cached_property
    def _manager(self) -> Unchecked:
        """It is made for the first write, so a folder that is refused stays as it is."""
        ocp = self.ocp
        options = ocp.CheckpointManagerOptions(
            max_to_keep=self.keep,
            create=False,
            cleanup_tmp_directories=True,
            save_root_metadata=False,
            multiprocessing_options=self._processes,
        )
        handlers = {
            _RECORD: ocp.JsonCheckpointHandler(multiprocessing_options=self._processes),
            _TENSORS: self._handler(),
        }
        return ocp.CheckpointManager(self.path, options=options, item_handlers=handlers)

    def write(
        self, record: formats.CheckpointRecord, tensors: dict[str, AnyArray], step: int
    ) -> None:
        shapes = {name: [list(a.shape), a.dtype.name] for name, a in tensors.items()}
        whole: Json = {"format_version": formats.VERSION, "tensors": shapes, **record}
        whole = json.loads(json.dumps(whole | {"tensor_checksums": checksums.of_tensors(tensors)}))
        whole["checksum"] = checksums.of_record(whole)
        arrays = {_key(name): self._writable(a) for name, a in tensors.items() if a.size}
        args = self.ocp.args
        items = {_RECORD: args.JsonSave(whole), _TENSORS: args.PyTreeSave(arrays)}
        with self._writing():
            latest = self._manager.latest_step()
            number = step if latest is None else max(step, latest + 1)
            self._manager.save(number, args=args.Composite(**items), force=True)

    def _writable(self, array: AnyArray) -> AnyArray:
        """Among several processes, Orbax takes no array that lies on one's own devices alone."""
        is_local = isinstance(array, jax.Array) and array.is_fully_addressable
        return np.array(array) if is_local and jax.process_count() > 1 else array

    def is_writing(self) -> bool:
        return "_manager" in vars(self) and bool(self._manager.is_saving_in_progress())

    def wait(self) -> None:
        if "_manager" in vars(self):
            with self._writing():
                self._manager.wait_until_finished()
                self._manager.check_for_errors()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            vars(self).pop("_manager", None)
            is_full = os.strerror(errno.ENOSPC) in str(error)
            raise OSError(
                errno.ENOSPC if is_full else errno.EIO,
                f"the checkpoint could not be written, and the earlier ones are whole "
                f"({os.strerror(errno.ENOSPC) if is_full else error!s:.500})",
                os.fspath(self.path),
            ) from error
