"""Converts a model's arrays to a checkpoint's tensors, and writes safetensors and JSON files."""

import json
import pathlib
from collections import defaultdict
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Json, PyTree
from jaxnn.hub._tensor_mapping import TensorMapping


def to_json_bytes(value: Json) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode()


def write_tensors(path: pathlib.Path, tensors: dict[str, np.ndarray]) -> None:
    """Writes a safetensors file that PyTorch can open, with the usual permissions of a new file."""
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    # safetensors makes its files readable only by their owner, so restore the default permissions.
    path.touch()
    default_mode = path.stat().st_mode
    safetensors.numpy.save_file(contiguous, path, {"format": "pt"})
    path.chmod(default_mode)


def convert_to_tensors(
    mappings: Iterable[TensorMapping], variables: PyTree
) -> dict[str, np.ndarray]:
    """Returns the checkpoint's tensors by name, in PyTorch's layout.

    Args:
        mappings: Each links a model array to the tensor that holds it. An array that stacks several
            repeated blocks has one mapping per block.
        variables: The model's arrays, as `{"params": ..., "state": ...}`.
    """
    arrays = leaves_by_path(variables)
    mappings_by_tensor: dict[str, list[TensorMapping]] = defaultdict(list)
    # `share` is `(i, n)` for layer i of the n layers that one tensor fuses, such as q, k and v.
    for mapping in sorted(mappings, key=lambda mapping: mapping.stored.share):
        arrays[mapping.path] = np.asarray(arrays[mapping.path])  # Copy to the host only once.
        mappings_by_tensor[mapping.tensor].append(mapping)

    tensors = {name: _make_tensor(group, arrays) for name, group in mappings_by_tensor.items()}
    for name, group in mappings_by_tensor.items():
        if name.endswith(".running_mean"):
            # PyTorch's batch norm expects this counter, although it does not affect the outputs.
            tensors[f"{group[0].module}.num_batches_tracked"] = np.zeros((), np.int64)
    return tensors


def _make_tensor(mappings: list[TensorMapping], arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Builds one tensor from the arrays that map to it. There are several if it fuses layers."""
    first = mappings[0]
    if first.stored.read:  # A custom layout, with its own conversion functions.
        slices = [_apply_custom_write(m, arrays[m.path][m.block]) for m in mappings]
        if len(mappings) != first.num_fused:
            raise ValueError(
                f"several layers write {first.tensor}. Give each its own share= in hub.Stored."
            )
        axis = 0
    else:
        slices = [arrays[m.path][m.block].transpose(m.axes) for m in mappings]
        axis = first.output_axis
    return slices[0] if len(slices) == 1 else np.concatenate(slices, axis)


def _apply_custom_write(mapping: TensorMapping, array: np.ndarray) -> np.ndarray:
    """Converts an array with `Stored.write`, and checks that `Stored.read` inverts it."""
    read, write = mapping.stored.read, mapping.stored.write
    if read is None or write is None:
        raise ValueError(f"the hub.Stored for {mapping.tensor} has read= but no write=. Add one.")
    tensor = np.asarray(write(array), array.dtype)
    round_trip, tolerance = np.float64(read(tensor)), 8 * float(jnp.finfo(array.dtype).eps)
    if (
        np.shape(round_trip) != array.shape
        or (abs(round_trip - array) > tolerance * (1 + abs(array))).any()
    ):
        raise ValueError(f"in the hub.Stored for {mapping.tensor}, read= does not undo write=.")
    return tensor
