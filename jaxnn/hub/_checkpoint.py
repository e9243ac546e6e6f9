"""A checkpoint's tensors, and reading them into a model's arrays without a second copy."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxnn._core import checks
from jaxnn._core.types import Shape, Unchecked
from jaxnn._files.tensor_files import TensorFile
from jaxnn.hub._family import Site
from jaxnn.hub._limits import MOST_HEADER_BYTES
from jaxnn.hub._source import Source, parsed

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_CHUNK = 2**18  # Elements read at once. A transposition of so many stays in the CPU's cache.


class Checkpoint:
    """The tensors of any number of files, by name. `unused` has those not yet accounted for."""

    def __init__(self, source: Source) -> None:
        self._source, self._files = source, list[TensorFile]()
        self._places: dict[str, tuple[TensorFile, str]] = {}
        self.unused = set[str]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files:
            file.close()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def add_model(self, folder: str = "") -> None:
        """The single file, or else the shards of the index. The names gain `folder` in front."""
        if self._source.find(folder + WEIGHTS):
            return self.add_file(folder + WEIGHTS, folder)
        if not (index := self._source.find(folder + INDEX)):
            raise FileNotFoundError(
                f"{self._source.name} has no {folder}{WEIGHTS} and no index of shards. Pickled "
                "weights, such as pytorch_model.bin, can run code and are never opened: convert "
                "them with save_pretrained in transformers."
            )
        shards = parsed(INDEX, index.read_bytes()).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise ValueError(f"{INDEX} is damaged: it has no weight_map.")
        for shard in sorted(set(shards.values())):
            self.add_file(folder + shard, folder)

    def add_file(self, name: str, folder: str = "") -> None:
        try:
            self._files.append(file := TensorFile(self._source.require(name), MOST_HEADER_BYTES))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{name} is damaged, or was not fully downloaded: {error}.") from error
        for stored in file.names:
            tensor = folder + stored
            for old, new in _OLD_ENDINGS.items():
                tensor = tensor.replace(old, new)
            if tensor in self:
                raise ValueError(f"the tensor {tensor} is stored twice, the second time in {name}.")
            self._places[tensor] = file, stored
            self.unused.add(tensor)

    def alias(self, name: str, existing: str) -> None:
        self._places[name] = self._places[existing]

    def shape(self, name: str) -> Shape:
        file, stored = self._places[name]
        return file.shape(stored)

    def read(self, name: str) -> np.ndarray:
        file, stored = self._places[name]
        self.unused.discard(name)
        return file.read(stored)

    def _chunks(self, name: str, rows: range) -> Iterator[np.ndarray]:
        file, stored = self._places[name]
        step = max(1, _CHUNK // max(1, math.prod(self.shape(name)[1:])))
        return (file.read(stored, rows[i : i + step]) for i in range(0, len(rows), step))

    def are_equal(self, first: str, second: str) -> bool:
        if self.shape(first) != self.shape(second):
            return False
        both = (self._chunks(name, range(self.shape(name)[0])) for name in (first, second))
        return all(map(np.array_equal, *both))

    def check(self, sites: Iterable[Site]) -> None:
        """Raises unless each site's tensor is there and fits. It counts those as used."""
        for site in sites:
            if site.tensor not in self:
                raise ValueError(f"it lacks the tensor {site.tensor}, for {site.path}.")
            if not site.stored.read and self.shape(site.tensor) != site.tensor_shape:
                raise ValueError(
                    f"the tensor {site.tensor} has shape {self.shape(site.tensor)}, but the model "
                    f"needs {site.tensor_shape}."
                )
            file, stored = self._places[site.tensor]
            if not jnp.issubdtype(dtype := file.dtype(stored), jnp.floating):
                raise ValueError(f"the tensor {site.tensor} is {dtype}: quantization is not built.")
            self.unused.discard(site.tensor)

    def fill(self, array: np.ndarray, site: Site) -> None:
        """Reads the site's tensor into its place in `array`, a few rows at a time."""
        whole_block: Unchecked = *site.block, ...
        if site.stored.read:
            tensor, (number, shares) = self.read(site.tensor), site.share
            values = site.stored.read(np.split(tensor, shares)[number] if shares > 1 else tensor)
            checks.shape(f"what read gives for {site.tensor}", np.shape(values), site.shape)
            array[whole_block] = values
            return
        target = array[whole_block].transpose(site.axes)
        if not target.ndim:
            target[...] = self.read(site.tensor)
            return
        size, done = target.shape[site.output_axis], 0
        its_outputs = range(site.share[0] * size, (site.share[0] + 1) * size)
        for chunk in self._chunks(
            site.tensor, range(len(target)) if site.output_axis else its_outputs
        ):
            values = chunk[..., its_outputs.start : its_outputs.stop] if site.output_axis else chunk
            try:
                with np.errstate(over="raise"):
                    target[done : done + len(values)] = values
            except FloatingPointError:
                raise ValueError(f"{site.tensor} is too large for {array.dtype}.") from None
            done += len(values)
