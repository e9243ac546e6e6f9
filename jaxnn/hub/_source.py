"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
import pathlib
from collections.abc import Collection, Iterable

from jaxnn._core.types import FilePath, Json, Unchecked
from jaxnn.hub._limits import MOST_CONFIG_BYTES, MOST_FILE_BYTES


class NotBuilt(ValueError):
    """A small file has a setting that jaxnn does not build."""


def library(name: str) -> Unchecked:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f'jaxnn.hub needs {name}. Install the extra: "pure-jaxnn[hub]".'
        ) from error


def parsed(name: str, content: bytes, kind: type = dict) -> Json:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}.") from error
    if not isinstance(value, kind):
        raise ValueError(f"{name} is damaged: it holds no {kind.__name__}.")
    return value


class Source:
    """It fetches one file at a time, and all from the same commit."""

    def __init__(self, source: FilePath, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(source), revision
        self._is_folder = os.path.isdir(source)
        self._location = os.path.abspath(source) if self._is_folder else self.name
        if self._is_folder and revision is not None:
            raise ValueError(f"revision is for a name on the hub, but {self.name} is a folder.")
        is_path = not isinstance(source, str) or source[:1] in "./~" or source.count("/") > 1
        if not self._is_folder and (is_path or os.path.exists(source)):
            raise FileNotFoundError(f"{self.name} is no folder, and no name on the hub.")

    def again(self) -> "Source":
        """The same folder or commit, wherever the working folder is now."""
        return Source(self._location, self._revision)

    def find(self, name: str, *, is_rare: bool = False) -> pathlib.Path | None:
        """Where the file is on this machine, or None if the checkpoint has none.

        Offline, only a file that `is_rare` is taken for absent if the cache does not know.
        """
        inner = pathlib.PureWindowsPath(name)  # It knows both kinds of slash.
        if inner.anchor or ".." in inner.parts:
            raise ValueError(f"it names the file {name!r}, which lies outside its folder.")
        if not self._is_folder:
            return self._download(name, is_rare)
        path = pathlib.Path(self.name, name)
        return path if path.is_file() else None

    def require(self, name: str) -> pathlib.Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.name} has no file {name}.")
        return path

    def contents(self, *names: str, is_rare: bool = False) -> dict[str, bytes]:
        """Of those that exist."""
        found = {name: path for name in names if (path := self.find(name, is_rare=is_rare))}
        for name, path in found.items():
            most = MOST_CONFIG_BYTES if name.endswith("config.json") else MOST_FILE_BYTES
            if (size := path.stat().st_size) > most:
                raise ValueError(f"{name} has {size:,} bytes, and the limit is {most:,}.")
        return {name: path.read_bytes() for name, path in found.items()}

    def config(self, name: str = "config.json") -> Json:
        self.require(name)
        return parsed(name, self.contents(name)[name])

    def within(self, folder: str, usual: Iterable[str]) -> dict[str, bytes]:
        """The files in a folder. The hub is only asked for the `usual` names."""
        inner = pathlib.Path(self.name, folder)
        names = [path.name for path in inner.glob("*")] if self._is_folder else usual
        return self.contents(*(f"{folder}/{name}" for name in names), is_rare=True)

    def _download(self, name: str, is_rare: bool) -> pathlib.Path | None:
        hub = library("huggingface_hub")
        errors = library("huggingface_hub.errors")
        try:
            path = pathlib.Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # If the network fails, a file that changes the model must not pass for absent.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            cached = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if status == 404 or cached is not None or (is_rare and hub.constants.HF_HUB_OFFLINE):
                return None
            raise FileNotFoundError(
                f"the hub cannot be reached, and the cache does not tell if {self.name} has a file "
                f"{name}. Load it once online, or pass a folder that holds all its files."
            ) from error
        except errors.EntryNotFoundError:
            return None
        self._revision = path.parents[name.count("/")].name  # The cache's folder for the commit.
        return path


def refuse_unknown(name: str, settings: Json, known: Collection[str]) -> None:
    """The rule for every small file: a key is built or known to be harmless, or else unset."""
    for key, value in settings.items():
        if value and key not in known and not key.startswith("_"):
            raise NotBuilt(f"its {name} has {key}={value!r:.80}, which jaxnn does not build.")
