"""Writes files so that nothing is lost, and keeps two runs from sharing one."""

import contextlib
import errno
import hashlib
import os
import pathlib
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from jaxnn._core.types import FilePath


@contextlib.contextmanager
def _named(path: FilePath) -> Iterator[None]:
    """An error names the user's path, not a draft's."""
    try:
        yield
    except OSError as error:
        error.filename, error.filename2 = os.fspath(path), None
        raise


def refuse_special(path: FilePath) -> None:
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{os.fspath(path)} is a pipe or a device. Name a regular file.")


def _beside(path: FilePath, ending: str) -> str:
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(
        folder, f".jaxnn-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}{ending}"
    )


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A file that replaces `path` in one step, so that a failed write leaves the old one whole."""
    refuse_special(path)
    target, draft = os.path.realpath(path), _beside(path, f"-{secrets.token_hex(4)}.tmp")
    try:
        with _named(path):
            with open(draft, "xb") as file:
                if os.path.exists(target):
                    os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        with contextlib.suppress(OSError):  # Not every system can sync a folder.
            folder = os.open(os.path.dirname(target), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


@contextlib.contextmanager
def atomic_write_folder(folder: FilePath, outdated: Iterable[str]) -> Iterator[pathlib.Path]:
    """A draft folder, whose files then replace those in `folder`: all of them, or none.

    The files that match a pattern in `outdated` go too.
    """
    folder = pathlib.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    work = pathlib.Path(tempfile.mkdtemp(prefix=".jaxnn-", dir=folder))
    moves: list[tuple[pathlib.Path, pathlib.Path]] = []

    def move(source: pathlib.Path, target: pathlib.Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.rename(source, target)
        moves.append((source, target))

    try:
        (draft := work / "new").mkdir()
        yield draft
        new = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
        stale = [path.relative_to(folder) for each in outdated for path in folder.glob(each)]
        for name in {*new, *stale}:
            refuse_special(folder / name)
            if os.path.lexists(folder / name):
                move(folder / name, work / "old" / name)
        for name in new:
            move(draft / name, folder / name)
    except BaseException:
        for source, target in reversed(moves):
            os.rename(target, source)  # If even this fails, the old files stay in `work`.
        shutil.rmtree(work)
        raise
    shutil.rmtree(work)


@contextlib.contextmanager
def claiming(path: FilePath) -> Iterator[None]:
    """Holds the right to write `path`. The system takes it back from a process that dies."""
    import filelock  # Slow to import.

    refuse_special(path)
    lock = filelock.FileLock(_beside(path, ".lock"), blocking=False)
    with _named(path):
        with contextlib.suppress(FileNotFoundError):
            os.stat(path)  # It fails for a name that is too long.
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
        # Removed while it is held, so that no other run can have taken it.
        with contextlib.suppress(OSError):
            os.remove(lock.lock_file)
        lock.release()
