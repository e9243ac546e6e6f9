"""Types for describing a model architecture to `hub.load`, `hub.init` and `hub.save`.

A family is one architecture, such as Llama or BERT. It builds a jaxnn model from a checkpoint's
`config.json`, and says which tensor of the checkpoint holds each array of that model.
`hub.layers` has building blocks for the model.

Two kinds of names meet here. A *path* such as `"blocks/attention/query"` leads through the jaxnn
model to a part (a named sublayer), or on to one of its arrays. A *module name* such as
`"model.layers.0.self_attn.q_proj"` is PyTorch's name for the same layer in the checkpoint.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxnn._model.layer import Layer

__all__ = ["Config", "Family", "Head", "Initializer", "Names", "Stored"]

Config: TypeAlias = Mapping[str, Any]
"""A parsed `config.json`, such as `{"model_type": "gpt2", "n_layer": 12}`.

Before the functions of a `hub.Family` get a config, jaxnn adds the family's `defaults` for any
missing keys, and the number of classes as `"num_labels"`.
"""

Head: TypeAlias = Literal[
    "features", "embedding", "classes", "token_classes", "answers", "next_token", "masked_token"
]
"""The task that a model's last layers are for, such as `"classes"`, as in `hub.load`."""

Initializer: TypeAlias = Callable[..., jax.Array]
"""A function `(key, shape) -> array`, such as `jax.nn.initializers.normal(0.02)`."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """How a checkpoint stores one sublayer of the model, if its name alone does not say enough.

    Use it in place of a string in the `names` of a `hub.Family`. The example describes GPT-2, which
    stores its query, key and value weights side by side, in one tensor of shape `(in, 3 * out)`.

    Args:
        name: The name of the module or tensor in the checkpoint. `{}` stands for the block index
            and `{base}` for the `prefix` of the `hub.Family`.
        share: `(i, n)` if the module concatenates `n` sublayers along its output axis, and this
            sublayer is number `i`, counted from 0. For a fused query, key and value projection, the
            key has `(1, 3)`.
        outputs_first: Whether a dense weight is stored as `(out, in)`, as in `torch.nn.Linear`.
        first: The number that the checkpoint gives to the model's first block.
        read: For any other layout, a NumPy function that converts a stored tensor to the array of
            one block. It is called for each tensor that `name` matches, and nothing else is then
            transposed. With `share`, it gets slice `i` of `n` along the tensor's first axis.
        write: The inverse of `read`, which `hub.save` needs.

    >>> names = {
    ...     f"attention/{part}": Stored("h.{}.attn.c_attn", share=(i, 3), outputs_first=False)
    ...     for i, part in enumerate(["query", "key", "value"])
    ... }
    >>> key = names["attention/key"]
    >>> key.name.format(0), key.share  # Block 0 takes the middle third of this module.
    ('h.0.attn.c_attn', (1, 3))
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
            raise ValueError("Stored got write= without read=. Pass both.")


Names: TypeAlias = Mapping[str, str | Stored]
"""Maps paths in the jaxnn model to names in the checkpoint, as in `hub.Family`.

For example, `{"embed": "embed_tokens", "blocks/mlp/up": "layers.{}.mlp.up_proj"}`.
"""


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A model architecture: how to build it from a config, and what its tensors are called.

    Pass a `Family` as `family=` to `hub.load` or `hub.init`, for an architecture that is not built
    into jaxnn. `hub.layers` has building blocks for the model.

    A head is the task that the last layers are for, such as `"classes"` or `"next_token"`, as in
    `hub.load`. The layers before the head are called the body.

    A path, such as `"blocks/attention/query"`, leads through the named sublayers of the jaxnn
    model. A module name, such as `"layers.0.self_attn.q_proj"`, is PyTorch's name for the same
    layer in the checkpoint.

    Args:
        build: `build(config, head)` returns the model. A classifier's last layer must be named
            `head`, and have `config["num_labels"]` outputs.
        names: `names(config, head)` maps the path of each part (named sublayer) to its module name
            in the checkpoint, or the path of a single array to its tensor name. Leave block indices
            out of a path, and write `{}` for them in the name. `{base}` stands for `prefix`. Where
            a name is not enough, give a `hub.Stored`. The layouts and names of a module's tensors
            follow from the type of the layer.
        architectures: Maps each class name that may appear under `"architectures"` in a config to
            its head. `hub.save` writes the first class name that is listed for the head.
        prefix: The prefix of the body's tensors in a checkpoint that has a head, such as `"bert."`.
        head_prefixes: Maps a head to the prefix that it uses in place of `prefix`.
        defaults: Values for the keys that a config omits.
        fixed: The only supported value of each config key that would change the outputs but that
            `build` does not implement. Loading a config with another value raises.
        training: Like `fixed`, for the keys that change only training. A config with another value
            loads, and its model raises once it is trained.
        float32: `fnmatch` patterns of the paths of params that stay in float32 under
            `dtype="float16"`, because the outputs of their layers would overflow.
        leftovers: `fnmatch` patterns of the tensors that the model may leave unused.
        head_modules: The modules that belong to a head. Such a module may go entirely unused if
            another head was requested.
        ties: Maps each tied tensor to the tensor that it equals if `tie_word_embeddings` is set.
        module_names: Like `names`, but only for the parts whose module name in a PEFT adapter
            differs from the name in the checkpoint.
        max_length: `max_length(config)` returns the maximum number of tokens in a text.
        image_processor: The kind of image processor to assume if the checkpoint names none.
        draw: For `hub.init`, `draw(config, path)` returns the initializer `(key, shape) -> array`
            of the param at `path`, which has no block indices. If `draw` is None or returns None, a
            matrix is normal with the config's `initializer_range` as its standard deviation. Other
            params, and all params of a config without that key, use the layer's own initializer.

    >>> from jaxnn import Dense, Sequential, hub
    >>> linear = Family(
    ...     build=lambda config, head: Sequential({"layer": Dense(config["width"], 2)}),
    ...     names=lambda config, head: {"layer": "linear"},
    ...     architectures={"LinearModel": "features"},
    ... )
    >>> hub.init({"width": 3}, key=jax.random.key(0), family=linear).params["layer"]["weight"].shape
    (3, 2)
    """

    build: Callable[[Config, Head], Layer]
    names: Callable[[Config, Head], Names]
    architectures: Mapping[str, str]
    _: dataclasses.KW_ONLY
    prefix: str = ""
    head_prefixes: Mapping[str, str] | None = None
    defaults: Config | None = None
    fixed: Config | None = None
    training: Config | None = None
    float32: tuple[str, ...] = ()
    leftovers: tuple[str, ...] = ()
    head_modules: tuple[str, ...] = ()
    ties: Mapping[str, str] | None = None
    module_names: Callable[[Config, Head], Names] | None = None
    max_length: Callable[[Config], int] | None = None
    image_processor: Literal["ViT", "Bit", "ConvNext"] | None = None
    draw: Callable[[Config, str], Initializer | None] | None = None
