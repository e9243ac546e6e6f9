"""Maps each array of a jaxnn model to the tensor that holds it in a PyTorch-style checkpoint.

The mapping is not one to one. A `Repeat` layer stacks the arrays of all its blocks along a leading
axis, while a checkpoint has a tensor per block. A checkpoint may also fuse several layers, such as
the query, key and value projections, into one tensor. Loading and saving use the same mappings.

A `Family` describes one architecture, such as BERT. A `Head` names the task of the last layers.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core import paths
from jaxnn._core.types import PyTree, Shape
from jaxnn._model.layer import Layer
from jaxnn._model.structure import abstract_params, abstract_state, leaf_owners
from jaxnn.hub.family import Family, Head, Names, Stored
from jaxnn.layers._convolution import Conv
from jaxnn.layers._dense import Dense

# jaxnn's name of an array, and PyTorch's name where it differs.
_TORCH_ARRAY_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}

# The `path` and `block` of a `TensorMapping`, which together identify one block's array.
ArrayId = tuple[str, tuple[int, ...]]


class TensorMapping(NamedTuple):
    """Links one block's slice of a model array to the checkpoint tensor that holds it.

    Attributes:
        path: The path of the array in the model, which begins with `params/` or `state/`.
        block: The index along the leading axes that `Repeat` adds, or `()` if there are none.
        shape: The shape of the array without those axes.
        layer: The layer that owns the array.
        module: The name of the PyTorch module in the checkpoint.
        tensor: The name of the tensor in the checkpoint.
        axes: Transposing the slice by these axes gives the checkpoint's layout.
        stored: The family's description of how the tensor is stored.
    """

    path: str
    block: tuple[int, ...]
    shape: Shape
    layer: Layer
    module: str
    tensor: str
    axes: tuple[int, ...]
    stored: Stored

    @property
    def array_id(self) -> ArrayId:
        return self.path, self.block

    @property
    def fused_index(self) -> int:
        """The position of this layer among the layers that the tensor fuses."""
        return self.stored.share[0]

    @property
    def num_fused(self) -> int:
        """The number of layers that the tensor fuses along its output axis, which is usually 1."""
        return self.stored.share[1]

    @property
    def output_axis(self) -> int:
        """The axis of the checkpoint's tensor that holds the layer's output features."""
        return self.axes.index(len(self.axes) - 1) if self.axes else 0

    @property
    def tensor_shape(self) -> Shape:
        """The shape that the checkpoint's tensor must have."""
        shape = [self.shape[axis] for axis in self.axes]
        if shape:
            shape[self.output_axis] *= self.num_fused
        return tuple(shape)


def get_prefix_for_saving(family: Family, head: Head) -> str:
    """Returns the prefix, such as `"bert."`, of the tensors that are not part of the head."""
    if head in ("features", "embedding"):  # These models have no head, and so no prefix.
        return ""
    return (family.head_prefixes or {}).get(head, family.prefix)


def detect_prefix(family: Family, tensor_names: list[str]) -> str:
    """Returns the first of the family's prefixes that a tensor name starts with, or else `""`."""
    for prefix in [family.prefix, *(family.head_prefixes or {}).values()]:
        if any(name.startswith(prefix) for name in tensor_names):
            return prefix
    return ""


def get_abstract_variables(model: Layer) -> dict[str, PyTree]:
    """Returns the model's params and state, with a `ShapeDtypeStruct` for each array."""
    return {"params": abstract_params(model), "state": abstract_state(model)}


def map_tensors(model: Layer, names: Names, prefix: str) -> Iterator[TensorMapping]:
    """Yields a mapping for each block of each array of the model, except for LoRA's arrays.

    Args:
        model: The model whose params and state are mapped.
        names: The checkpoint's name for each path in the model, as `Family.names` returns them.
        prefix: The text that replaces `{base}` in those names.
    """
    for collection, tree in get_abstract_variables(model).items():
        per_leaf = paths.leaf_paths(tree), jax.tree.leaves(tree), leaf_owners(model, tree)
        for path, leaf, owner in zip(*per_leaf, strict=True):
            *layer_keys, array_name = (key for key in path.split("/") if not key.isdigit())
            if array_name.startswith("lora_"):
                continue
            # A family names either this one array's tensor, or the module of the entire layer.
            array_entry = names.get(paths.join([*layer_keys, array_name]))
            entry = array_entry or names.get(paths.join(layer_keys))
            if not entry:
                raise ValueError(
                    f"the family names no tensor for {path}. Add it to names= of the hub.Family."
                )
            stored = Stored(entry) if isinstance(entry, str) else entry

            stacked_shape = leaf.shape[: owner.num_stacked_axes]
            shape = leaf.shape[owner.num_stacked_axes :]
            if array_name == "weight":
                axes = _get_weight_axes(owner.layer, len(shape), stored)
            else:
                axes = tuple(range(len(shape)))
            # Blocks in a `Sequential` have their index in the path, and not along a stacked axis.
            path_indices = [key for key in owner.path if type(key) is int]
            torch_name = _TORCH_ARRAY_NAMES.get(array_name, array_name)
            for block in np.ndindex(stacked_shape):
                # `stored.first` is the checkpoint's index of the model's block 0.
                indices = (index + stored.first for index in (*path_indices, *block))
                module = stored.name.format(*indices, base=prefix)
                tensor = module if array_entry else f"{module}.{torch_name}"
                yield TensorMapping(
                    f"{collection}/{path}", block, shape, owner.layer, module, tensor, axes, stored
                )


def _get_weight_axes(layer: Layer, ndim: int, stored: Stored) -> tuple[int, ...]:
    """Returns the transpose from jaxnn's `(*kernel, in, out)` to PyTorch's `(out, in, *kernel)`."""
    if isinstance(layer, Dense | Conv) and stored.outputs_first:
        return ndim - 1, ndim - 2, *range(ndim - 2)
    return tuple(range(ndim))
