"""Atomic writes, which never damage existing files, and locks for checkpoint paths."""

import contextlib
import errno
import hashlib
import os
import pathlib
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from jaxnn._core.types import FilePath


@contextlib.contextmanager
def _report_errors_for(path: FilePath) -> Iterator[None]:
    """Makes any `OSError` name the user's `path`, rather than a temporary file."""
    try:
        yield
    except OSError as error:
        error.filename, error.filename2 = os.fspath(path), None
        raise


def check_not_url(path: FilePath) -> None:
    """Raises for a URL, which would otherwise name a local folder such as `gs:`."""
    # `pathlib` shortens the `//` of a URL to one slash. A single letter is a drive on Windows.
    if re.match(r"[A-Za-z][A-Za-z0-9+]+:[/\\]|.*://", os.fspath(path)):
        raise ValueError(f"{os.fspath(path)} is a URL. Name a path on a mounted file system.")


def check_regular_file(path: FilePath) -> None:
    """Raises if `path` is a URL, a directory, a pipe or a device. It need not exist."""
    check_not_url(path)
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{os.fspath(path)} is a pipe or a device. Name a regular file.")


def _make_sibling_path(path: FilePath, suffix: str) -> str:
    """Returns the path of a hidden file next to `path`. Hashing the name keeps it short."""
    folder, name = os.path.split(os.path.realpath(path))
    name_hash = hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
    return os.path.join(folder, f".jaxnn-{name_hash}{suffix}")


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Yields a temporary file that atomically replaces `path` when the block ends.

    If the write fails, any existing file at `path` stays intact.
    """
    check_regular_file(path)
    target = os.path.realpath(path)
    temporary = _make_sibling_path(path, f"-{secrets.token_hex(4)}.tmp")
    try:
        with _report_errors_for(path):
            with open(temporary, "xb") as file:
                if os.path.exists(target):
                    os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        with contextlib.suppress(OSError):  # Not every system can sync a folder.
            folder = os.open(os.path.dirname(target), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def remove_unfinished_writes(path: FilePath) -> None:
    """Deletes the temporary files that `atomic_write(path)` left in processes that were killed."""
    folder, prefix = os.path.split(_make_sibling_path(path, "-"))
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if re.fullmatch(re.escape(prefix) + r"[0-9a-f]{8}\.tmp", name):
                os.remove(os.path.join(folder, name))


@contextlib.contextmanager
def atomic_write_folder(folder: FilePath, stale: Iterable[str] = ()) -> Iterator[pathlib.Path]:
    """Yields a temporary folder whose files are moved into `folder` when the block ends.

    Existing files are replaced, and those that `stale` names are deleted. If anything fails,
    every change is rolled back.
    """
    check_not_url(folder)
    folder = pathlib.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    scratch = pathlib.Path(tempfile.mkdtemp(prefix=".jaxnn-", dir=folder))
    staging, backup = scratch / "new", scratch / "old"
    moves: list[tuple[pathlib.Path, pathlib.Path]] = []

    def move(source: pathlib.Path, target: pathlib.Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.rename(source, target)
        moves.append((source, target))

    try:
        staging.mkdir()
        yield staging
        new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for name in {*new, *map(pathlib.Path, stale)}:
            check_regular_file(folder / name)
            if os.path.lexists(folder / name):
                move(folder / name, backup / name)
        for name in new:
            move(staging / name, folder / name)
    except BaseException:
        for source, target in reversed(moves):
            os.rename(target, source)  # If the rollback fails too, the old files stay in `backup`.
        shutil.rmtree(scratch)
        raise
    shutil.rmtree(scratch)


@contextlib.contextmanager
def write_lock(path: FilePath) -> Iterator[None]:
    """Holds an exclusive lock on writing `path`, and raises if another training run has it.

    The operating system releases the lock if the process dies.
    """
    import filelock  # Imported here because it is slow to import.

    lock = filelock.FileLock(_make_sibling_path(path, ".lock"), blocking=False)
    with _report_errors_for(path):
        with contextlib.suppress(FileNotFoundError):
            os.stat(path)  # Raises early if the file name is too long.
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(
                f"another run that is still alive uses the checkpoint {os.fspath(path)}. Stop it, "
                "or choose another path."
            ) from None
    try:
        yield
    finally:
        # Remove the lock file before releasing it, while no other run can have acquired it.
        with contextlib.suppress(OSError):
            os.remove(lock.lock_file)
        lock.release()
