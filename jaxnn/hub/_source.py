"""Finds and reads the files of a checkpoint, in a local folder or on the Hugging Face hub."""

import importlib
import json
import os
import pathlib
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType

from jaxnn._core.types import FilePath, Json
from jaxnn.hub._limits import MAX_CONFIG_BYTES, MAX_FILE_BYTES

# The contents, by file name, of a checkpoint's auxiliary files: those other than the weights and
# the model's config.json, such as the tokenizer's files.
AuxFiles = Mapping[str, bytes]
# The files that say how to prepare images or audio. The second nests the settings under a key.
PREPROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"


class UnsupportedSettingError(ValueError):
    """An error for a setting that jaxnn does not support, in a file such as the tokenizer's."""


def import_optional(name: str) -> ModuleType:
    """Imports an optional dependency of `jaxnn.hub`, or raises an error that says how to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f'jaxnn.hub needs {name}. Install the extra: "pure-jaxnn[hub]".'
        ) from error


def parse_json(name: str, content: bytes, expected_type: type = dict) -> Json:
    """Parses the content of the file `name`, and raises if it is not JSON of the expected type."""
    try:
        value = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}.") from error
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} is damaged: it does not hold a {expected_type.__name__}.")
    return value


def parse_settings(files: AuxFiles, name: str) -> dict[str, Json]:
    """Returns the JSON object in the file `name`, or an empty dict if there is no such file."""
    return parse_json(name, files.get(name, b"{}"))


def parse_processor_settings(files: AuxFiles, *keys: str) -> tuple[str, dict[str, Json]]:
    """Returns the name of the file that says how to prepare images or audio, and its settings.

    As in transformers, settings under one of `keys` in `PROCESSOR_FILE` take precedence.
    """
    processor = parse_settings(files, PROCESSOR_FILE)
    for key in keys:
        if isinstance(processor.get(key), dict):
            return PROCESSOR_FILE, processor[key]
    if PREPROCESSOR_FILE not in files:
        raise ValueError(
            f"the checkpoint has no {PREPROCESSOR_FILE}, nor a {PROCESSOR_FILE} with the key "
            f"{keys[0]}, to say how to prepare these inputs."
        )
    return PREPROCESSOR_FILE, parse_settings(files, PREPROCESSOR_FILE)


def check_known_settings(name: str, settings: Mapping[str, Json], known: Collection[str]) -> None:
    """Raises if the file `name` sets an unknown key, since ignoring it could change the results.

    `known` lists the keys that jaxnn implements or can safely ignore. Any other key is only
    allowed if its value is falsy or its name starts with an underscore.
    """
    for key, value in settings.items():
        if value and key not in known and not key.startswith("_"):
            raise UnsupportedSettingError(
                f"the checkpoint's {name} has {key}={value!r:.80}, which jaxnn does not support."
            )


class Source:
    """The location of a checkpoint: a local folder, or a repository on the Hugging Face hub.

    Files on the hub are downloaded one at a time as they are needed, all from the same commit.
    """

    def __init__(self, source: FilePath, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(source), revision
        self._is_folder = os.path.isdir(source)
        self._location = os.path.abspath(source) if self._is_folder else self.name
        if self._is_folder and revision is not None:
            raise ValueError(f"revision= is for a name on the hub, but {self.name} is a folder.")
        is_path = not isinstance(source, str) or source[:1] in "./~" or source.count("/") > 1
        if not self._is_folder and (is_path or os.path.exists(source)):
            raise FileNotFoundError(f"{self.name} is neither a folder nor a name on the hub.")

    def resolve(self) -> "Source":
        """Returns a copy that is pinned to the folder's absolute path, or to the current commit."""
        return Source(self._location, self._revision)

    def find(self, name: str, *, is_rare: bool = False) -> pathlib.Path | None:
        """Returns the local path of a file, or None if the checkpoint has no such file.

        In offline mode, the download cache may have no record of whether the file exists. That
        raises, except that a file with `is_rare` (few checkpoints have it) counts as absent.
        """
        relative_path = pathlib.PureWindowsPath(name)  # This class splits at both kinds of slash.
        if relative_path.anchor or ".." in relative_path.parts:
            raise ValueError(
                f"the checkpoint names the file {name!r}, which lies outside its folder."
            )
        if not self._is_folder:
            return self._download(name, is_rare)
        path = pathlib.Path(self.name, name)
        return path if path.is_file() else None

    def require(self, name: str) -> pathlib.Path:
        """Returns the local path of a file, and raises if the checkpoint has no such file."""
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.name} has no file {name}.")
        return path

    def read_files(self, *names: str, is_rare: bool = False) -> dict[str, bytes]:
        """Returns the contents of those named files that exist, and raises if one is too large."""
        found = {name: path for name in names if (path := self.find(name, is_rare=is_rare))}
        for name, path in found.items():
            max_bytes = MAX_CONFIG_BYTES if name.endswith("config.json") else MAX_FILE_BYTES
            if (size := path.stat().st_size) > max_bytes:
                raise ValueError(f"{name} has {size:,} bytes, and the limit is {max_bytes:,}.")
        return {name: path.read_bytes() for name, path in found.items()}

    def read_processor_files(self) -> dict[str, bytes]:
        """Reads the files that say how to prepare images or audio."""
        return self.read_files(PREPROCESSOR_FILE) | self.read_files(PROCESSOR_FILE, is_rare=True)

    def read_config(self, name: str = "config.json") -> dict[str, Json]:
        self.require(name)
        return parse_json(name, self.read_files(name)[name])

    def read_subfolder(self, folder: str, names_on_hub: Iterable[str]) -> dict[str, bytes]:
        """Reads all files in a subfolder. On the hub, only `names_on_hub` are tried."""
        names = names_on_hub
        if self._is_folder:
            names = [path.name for path in pathlib.Path(self.name, folder).glob("*")]
        return self.read_files(*(f"{folder}/{name}" for name in names), is_rare=True)

    def _download(self, name: str, is_rare: bool) -> pathlib.Path | None:
        hub = import_optional("huggingface_hub")
        errors = import_optional("huggingface_hub.errors")
        try:
            path = pathlib.Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # After a network failure, a file that changes the model must not be treated as absent.
            # The cache returns None if it has no record, and a marker if the file is known absent.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            cached = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if status == 404 or cached is not None or (is_rare and hub.constants.HF_HUB_OFFLINE):
                return None
            raise FileNotFoundError(
                f"the hub cannot be reached, and the cache does not record whether {self.name} has "
                f"a file {name}. Load it once online, or pass a folder that holds all its files."
            ) from error
        except errors.EntryNotFoundError:
            return None
        # The cache names the checkpoint's folder after the commit. Pin later downloads to it.
        self._revision = path.parents[name.count("/")].name
        return path
