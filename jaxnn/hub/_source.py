"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
import pathlib

from jaxnn._core.types import Json, Path, Unchecked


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

    def __init__(self, source: Path, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(source), revision
        self._is_folder = os.path.isdir(source)
        if self._is_folder and revision is not None:
            raise ValueError(f"revision is for a name on the hub, but {self.name} is a folder.")
        is_path = not isinstance(source, str) or source[:1] in "./~" or source.count("/") > 1
        if not self._is_folder and (is_path or os.path.exists(source)):
            raise FileNotFoundError(f"{self.name} is no folder, and no name on the hub.")

    def find(self, name: str) -> pathlib.Path | None:
        """Where the file is on this machine, or None if the checkpoint has none."""
        inner = pathlib.PureWindowsPath(name)  # It knows both kinds of slash.
        if inner.anchor or ".." in inner.parts:
            raise ValueError(f"it names the file {name!r}, which lies outside its folder.")
        if not self._is_folder:
            return self._download(name)
        path = pathlib.Path(self.name, name)
        return path if path.is_file() else None

    def require(self, name: str) -> pathlib.Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.name} has no file {name}.")
        return path

    def contents(self, *names: str) -> dict[str, bytes]:
        """Of those that exist."""
        return {name: path.read_bytes() for name in names if (path := self.find(name))}

    def _download(self, name: str) -> pathlib.Path | None:
        hub = library("huggingface_hub")
        errors = library("huggingface_hub.errors")
        try:
            path = pathlib.Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # If the network fails, a file that changes the model must not pass for absent.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            cached = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if status == 404 or cached is not None or hub.constants.HF_HUB_OFFLINE:
                return None
            raise
        except errors.EntryNotFoundError:
            return None
        self._revision = path.parents[name.count("/")].name  # The cache's folder for the commit.
        return path
