"""What `hub` needs to know of an architecture, and where each array then lies in a checkpoint."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core import paths
from jaxnn._core.types import Array, Json, Shape
from jaxnn._model.layer import Layer
from jaxnn._model.structure import abstract_params, abstract_state, leaf_owners
from jaxnn.layers._convolution import Conv
from jaxnn.layers._dense import Dense

Config = Mapping[str, Json]
Initializer = Callable[..., Array]
_TORCH_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}


@dataclasses.dataclass(frozen=True)
class Stored:
    """Where a part lies in a checkpoint, if a name alone does not say it.

    Args:
        name: As in `Family.names`.
        share: `(i, n)` if the module's outputs are those of `n` parts, of which this is number `i`.
        outputs_first: Whether a dense weight is stored as `(out, in)`, as PyTorch's `Linear` is.
        first: The module's number for block 0.
        read: For another layout: a function from a tensor to one block's array, in NumPy. It takes
            the place of all transposing, and gets each tensor that the name stands for. With
            `share`, it gets that share of the tensor's first axis.
        write: The reverse, for `save`.
    """

    name: str
    _: dataclasses.KW_ONLY
    share: tuple[int, int] = (0, 1)
    outputs_first: bool = True
    first: int = 0
    read: Callable[[np.ndarray], np.ndarray] | None = None
    write: Callable[[np.ndarray], np.ndarray] | None = None

    def __post_init__(self) -> None:
        if self.write and not self.read:
            raise ValueError("Stored needs read= beside write=.")


Names = Mapping[str, str | Stored]


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """An architecture: how to build it from a config, and what its tensors are called.

    A head is `"features"`, `"embedding"`, `"classes"`, `"token_classes"`, `"answers"`,
    `"next_token"` or `"masked_token"`.

    Args:
        build: `build(config, head)` gives the model. A classifier's last layer is named `head`, and
            has `config["num_labels"]` outputs.
        names: `names(config, head)` gives the module in the file for each part's path, or the
            tensor for an array's path. Leave block numbers out of a path, and put `{}` in the name.
            `{base}` stands for `prefix`. Layouts and array names follow from the layers' types.
        architectures: The head for each class that a config may name. The first for a head is
            the one that `save` writes.
        prefix: What begins the body's tensors in a checkpoint with a head, such as `"bert."`.
        head_prefixes: The heads for which that is another.
        defaults: The values of the keys that a config lacks.
        fixed: For each key that would change the maths and is not built, the only allowed value.
        leftovers: Patterns of the tensors that may go unused.
        head_modules: Modules that may go unused as a whole, since another head was asked for.
        ties: For each tensor that `tie_word_embeddings` makes a copy, its original.
        module_names: Like `names`, for the parts that PEFT calls otherwise than the file does.
        max_length: `max_length(config)` is the most tokens that a text may have.
        image_processor: The kind that a checkpoint has if it names none: `"ViT"`, `"Bit"` or
            `"ConvNext"`.
        draw: For `hub.init`, `draw(config, path)` gives an initializer `(key, shape) -> array` for
            the param at a path without block numbers. With None, matrices are normal with the
            config's `initializer_range` if it has one, and the rest starts as in jaxnn.
    """

    build: Callable[[Config, str], Layer]
    names: Callable[[Config, str], Names]
    architectures: Mapping[str, str]
    _: dataclasses.KW_ONLY
    prefix: str = ""
    head_prefixes: Mapping[str, str] | None = None
    defaults: Config | None = None
    fixed: Config | None = None
    leftovers: tuple[str, ...] = ()
    head_modules: tuple[str, ...] = ()
    ties: Mapping[str, str] | None = None
    module_names: Callable[[Config, str], Names] | None = None
    max_length: Callable[[Config], int] | None = None
    image_processor: str | None = None
    draw: Callable[[Config, str], Initializer | None] | None = None


def written_prefix(family: Family, head: str) -> str:
    if head in ("features", "embedding"):
        return ""
    return (family.head_prefixes or {}).get(head, family.prefix)


def prefix_among(family: Family, names: list[str]) -> str:
    known = [family.prefix, *(family.head_prefixes or {}).values()]
    return next((prefix for prefix in known if any(n.startswith(prefix) for n in names)), "")


class Site(NamedTuple):
    """One block's share of an array of the model, and the tensor that holds it."""

    path: str  # It begins with "params/" or "state/".
    block: tuple[int, ...]  # Along the axes that `Repeat` adds.
    shape: Shape  # Without those axes.
    layer: Layer
    module: str
    tensor: str
    axes: tuple[int, ...]  # Transposing by these gives the file's layout.
    share: tuple[int, int]
    stored: Stored

    @property
    def output_axis(self) -> int:
        """In the file's layout."""
        return self.axes.index(len(self.axes) - 1) if self.axes else 0

    @property
    def tensor_shape(self) -> Shape:
        sizes = (self.shape[axis] for axis in self.axes)
        return tuple(n * self.share[1] if i == self.output_axis else n for i, n in enumerate(sizes))


def outlines(model: Layer) -> dict[str, Json]:
    return {"params": abstract_params(model), "state": abstract_state(model)}


def sites(model: Layer, names: Names, prefix: str) -> Iterator[Site]:
    """For every array of the model but LoRA's."""
    for kind, outline in outlines(model).items():
        every = paths.leaf_paths(outline), jax.tree.leaves(outline), leaf_owners(model, outline)
        for path, leaf, place in zip(*every, strict=True):
            *keys, array = (key for key in path.split("/") if not key.isdigit())
            if array.startswith("lora_"):
                continue
            exact = names.get(paths.join([*keys, array]))
            if not (entry := exact or names.get(paths.join(keys))):
                raise ValueError(f"the family names no tensor for {path}.")
            stored = Stored(entry) if isinstance(entry, str) else entry
            shape, numbers = leaf.shape[place.stacked :], [k for k in place.path if type(k) is int]
            axes = (
                _axes(place.layer, len(shape), stored) if array == "weight" else range(len(shape))
            )
            for index in np.ndindex(leaf.shape[: place.stacked]):
                blocks = (number + stored.first for number in (*numbers, *index))
                module = stored.name.format(*blocks, base=prefix)
                tensor = module if exact else f"{module}.{_TORCH_NAMES.get(array, array)}"
                where = f"{kind}/{path}", index, shape, place.layer
                yield Site(*where, module, tensor, tuple(axes), stored.share, stored)


def _axes(layer: Layer, rank: int, stored: Stored) -> tuple[int, ...]:
    """PyTorch's layout of a weight: the outputs, the inputs, and then any window."""
    if isinstance(layer, Dense | Conv) and stored.outputs_first:
        return rank - 1, rank - 2, *range(rank - 2)
    return tuple(range(rank))
