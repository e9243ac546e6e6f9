"""Reads a checkpoint's safetensors files into a model's arrays, without a second copy in memory.

A `TensorMapping` links a tensor to a model array, or to one block's slice of an array that stacks
repeated blocks. Its `stored.read`, if set, is a custom function that converts the tensor's layout.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxnn._core import checks
from jaxnn._core.types import Json, Shape
from jaxnn._files.tensor_files import TensorFile
from jaxnn.hub._limits import MAX_HEADER_BYTES
from jaxnn.hub._source import Source, parse_json
from jaxnn.hub._tensor_mapping import TensorMapping
from jaxnn.hub.family import Config, Family

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
_LEGACY_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_ELEMENTS_PER_READ = 2**18  # Few enough that transposing them stays within the CPU's cache.


class CheckpointTensors:
    """The tensors of a checkpoint by name, from any number of open safetensors files.

    Attributes:
        unused: The names of the tensors that have not yet been read or matched to a model array.
            Loading checks it at the end, so that no tensor is silently ignored.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files: list[TensorFile] = []
        # For each tensor, its file and its name within that file.
        self._locations: dict[str, tuple[TensorFile, str]] = {}
        self.unused: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files:
            file.close()

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def open_weights(self, folder: str) -> None:
        """Opens the weights in a subfolder, which are either one file or shards with an index.

        `folder` is empty or ends in a slash, and is prepended to the names of these tensors.
        """
        if self._source.find(folder + WEIGHTS_FILE):
            return self.open_file(folder + WEIGHTS_FILE, folder)
        index_path = self._source.find(folder + SHARD_INDEX_FILE)
        if not index_path:
            raise FileNotFoundError(
                f"{self._source.name} has no {folder}{WEIGHTS_FILE} and no index of shards. "
                "Pickled weights, such as pytorch_model.bin, can run code and are never opened: "
                "convert them with transformers' save_pretrained()."
            )
        shards = parse_json(SHARD_INDEX_FILE, index_path.read_bytes()).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise ValueError(f"{SHARD_INDEX_FILE} is damaged: it has no weight_map.")
        for shard in sorted(set(shards.values())):
            self.open_file(folder + shard, folder)

    def open_file(self, file_name: str, name_prefix: str = "") -> None:
        """Opens one safetensors file, and prepends `name_prefix` to its tensors' names."""
        try:
            file = TensorFile(self._source.require(file_name), MAX_HEADER_BYTES)
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{file_name} is damaged, or was not fully downloaded: {error}."
            ) from error
        self._files.append(file)
        for name_in_file in file.names:
            name = name_prefix + name_in_file
            for old, new in _LEGACY_NAMES.items():
                name = name.replace(old, new)
            if name in self:
                raise ValueError(
                    f"the tensor {name} is stored twice, the second time in {file_name}."
                )
            self._locations[name] = file, name_in_file
            self.unused.add(name)

    def add_alias(self, name: str, existing_name: str) -> None:
        self._locations[name] = self._locations[existing_name]

    def shape(self, name: str) -> Shape:
        file, name_in_file = self._locations[name]
        return file.shape(name_in_file)

    def read(self, name: str) -> np.ndarray:
        """Reads an entire tensor, and marks it as used."""
        file, name_in_file = self._locations[name]
        self.unused.discard(name)
        return file.read(name_in_file)

    def _read_in_slices(self, name: str, rows: range) -> Iterator[np.ndarray]:
        """Reads the indices `rows` of a tensor's first axis, a few at a time."""
        file, name_in_file = self._locations[name]
        step = max(1, _ELEMENTS_PER_READ // max(1, math.prod(self.shape(name)[1:])))
        return (file.read(name_in_file, rows[i : i + step]) for i in range(0, len(rows), step))

    def are_equal(self, first: str, second: str) -> bool:
        """Returns whether the two named tensors have the same shape and values."""
        if self.shape(first) != self.shape(second):
            return False
        rows = range(self.shape(first)[0])
        slices = self._read_in_slices(first, rows), self._read_in_slices(second, rows)
        return all(map(np.array_equal, *slices))

    def check_and_mark_used(self, mappings: Iterable[TensorMapping]) -> None:
        """Raises unless each mapping's tensor exists, has the right shape and is floating point."""
        for mapping in mappings:
            name = mapping.tensor
            if name not in self:
                raise ValueError(f"the checkpoint lacks the tensor {name}, for {mapping.path}.")
            # With a custom `read` function, the shape can only be checked after the conversion.
            if not mapping.stored.read and self.shape(name) != mapping.tensor_shape:
                raise ValueError(
                    f"the tensor {name} has shape {self.shape(name)}, but the model needs "
                    f"{mapping.tensor_shape}."
                )
            file, name_in_file = self._locations[name]
            dtype = file.dtype(name_in_file)
            if not jnp.issubdtype(dtype, jnp.floating):
                raise ValueError(
                    f"the tensor {name} is {dtype}, but jaxnn does not support quantization."
                )
            self.unused.discard(name)

    def read_into(self, array: np.ndarray, mapping: TensorMapping) -> None:
        """Reads the mapping's tensor into its block of `array`, converting the layout and dtype."""
        name = mapping.tensor
        block_index: Any = *mapping.block, ...  # The ellipsis gives a view even of a scalar.
        if mapping.stored.read:
            tensor = self.read(name)
            if mapping.num_fused > 1:
                tensor = np.split(tensor, mapping.num_fused)[mapping.fused_index]
            values = mapping.stored.read(tensor)
            checks.shape(f"the result of read= for {name}", np.shape(values), mapping.shape)
            array[block_index] = values
            return

        target = array[block_index].transpose(mapping.axes)  # A view in the checkpoint's layout.
        if not target.ndim:
            target[...] = self.read(name)
            return
        # If the tensor fuses several layers, such as q, k and v, read only this layer's outputs.
        num_outputs = target.shape[mapping.output_axis]
        start, stop = mapping.fused_index * num_outputs, (mapping.fused_index + 1) * num_outputs
        has_outputs_first = mapping.output_axis == 0
        rows = range(start, stop) if has_outputs_first else range(len(target))
        offset = 0
        for tensor_slice in self._read_in_slices(name, rows):
            values = tensor_slice if has_outputs_first else tensor_slice[..., start:stop]
            try:
                with np.errstate(over="raise"):
                    target[offset : offset + len(values)] = values
            except FloatingPointError:
                raise ValueError(f"{name} has values too large for {array.dtype}.") from None
            offset += len(values)


def resolve_tied_tensors(
    tensors: CheckpointTensors, config: Config, family: Family, prefix: str
) -> dict[str, Json]:
    """Makes each tied tensor readable under both of its names, since a file may store either.

    Tied tensors are those that `tie_word_embeddings` makes equal, such as the token embedding and
    the output layer's weight. `family.ties` maps each copy's name to its original's, with `{base}`
    standing for `prefix`.

    Returns:
        The keys to change in the config. If the checkpoint stores both tensors of a pair and they
        differ, these keys untie the model. Otherwise there are none.
    """
    pairs = [[name.format(base=prefix) for name in pair] for pair in (family.ties or {}).items()]
    stored_twice = [pair for pair in pairs if all(name in tensors for name in pair)]
    is_tied = config.get("tie_word_embeddings")
    for copy, original in pairs:
        if copy in tensors and original not in tensors and is_tied:
            tensors.add_alias(original, copy)
        elif original in tensors and copy not in tensors and (is_tied or copy.endswith("bias")):
            tensors.add_alias(copy, original)
        tensors.unused -= {copy, original}
    if not is_tied or all(tensors.are_equal(*pair) for pair in stored_twice):
        return {}
    changes: dict[str, Json] = {"tie_word_embeddings": False}
    if config.get("model_type") == "t5":
        # T5 scales its outputs whenever its config says "tied", even if the tensors differ.
        changes["scale_decoder_outputs"] = config.get("scale_decoder_outputs", True)
    return changes
