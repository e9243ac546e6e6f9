"""Layers for pretrained image models: vision transformers and ResNets.

In a `Composite`, `parts` names the sublayers, and `call` applies them with `run(name, x)`. Saved
model files refer to each class by its registered name and its fields, so those must not change.
`Traits()` declares that a layer treats the examples of a batch independently.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxnn._core.arrays import broadcast_add, upcast
from jaxnn._core.types import Array, OutputsAndState, Params, State
from jaxnn._files import architecture
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers import resize
from jaxnn.layers._composite import Composite, PartRunner
from jaxnn.layers._convolution import Conv


@architecture.register_built_in("hub.PatchEmbedding")
class PatchEmbedding(Composite):
    """A vision transformer's input layer, which turns images into a class token and patch tokens.

    Images of shape `(batch, image_height, image_width, channels)` become tokens of shape
    `(batch, 1 + patches, width)`, with position embeddings added. The first token is the class
    token, a learned vector that is the same for every image. The params are the convolution
    `patches`, the class `token` and the `positions`.

    Args:
        channels: The number of image channels.
        width: The number of output features.
        patch: The height and width of a patch, in pixels.
        size: The height and width of the images that the position embeddings are for.
        resizes: Whether to interpolate the position embeddings for images of other sizes.
            Otherwise such images raise an error.

    >>> layer = PatchEmbedding(3, 8, patch=(2, 2), size=(4, 4), resizes=False)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((1, 4, 4, 3))).shape
    (1, 5, 8)
    """

    channels: int
    width: int
    patch: tuple[int, int]
    size: tuple[int, int]
    resizes: bool

    def parts(self) -> dict[str, Layer]:
        conv = Conv(self.channels, self.width, self.patch, stride=self.patch, padding="valid")
        return {"patches": conv}

    @property
    def _grid(self) -> tuple[int, int]:
        """The number of patches along the height and the width of an image of `size`."""
        return self.size[0] // self.patch[0], self.size[1] // self.patch[1]

    def init(self, key: Array) -> Params:
        shape = (1, 1 + self._grid[0] * self._grid[1], self.width)
        positions = 0.02 * jax.random.normal(jax.random.fold_in(key, 1), shape)
        return super().init(key) | {"token": jnp.zeros((1, 1, self.width)), "positions": positions}

    def traits(self) -> Traits:
        return Traits()

    def call(self, run: PartRunner, x: Array) -> Array:
        patches, positions = run("patches", x), run.params["positions"]
        batch, *grid, _ = patches.shape
        patch_positions = positions[:, 1:].reshape(1, *self._grid, self.width)
        if tuple(grid) != self._grid:
            if not self.resizes:
                raise ValueError(
                    f"the model takes images of size {self.size}, but got {x.shape[1:3]}."
                )
            patch_positions = resize(upcast(patch_positions), grid, method="cubic")
        patches = broadcast_add(patches, patch_positions.astype(patches.dtype))
        patches = patches.reshape(batch, grid[0] * grid[1], self.width)
        class_token = upcast(run.params["token"] + positions[:, :1])
        class_token = jnp.broadcast_to(class_token, (batch, 1, self.width))
        return jnp.concatenate([class_token.astype(patches.dtype), patches], axis=1)


@architecture.register_built_in("hub.TokenAndMean")
class TokenAndMean(Layer):
    """DINOv2's pooling, which concatenates the class token and the mean of the patch tokens.

    Inputs of shape `(batch, 1 + patches, width)` give outputs of shape `(batch, 2 * width)`.

    >>> TokenAndMean().apply({}, [[[1.0], [2.0], [4.0]]]).tolist()
    [[1.0, 3.0]]
    """

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1), state

    def output_steps(self, real_steps: Array) -> None:
        """Maps the inputs' padding mask to the outputs'. None says that they have no time axis."""
        return None


@architecture.register_built_in("hub.Shortcut")
class Shortcut(Composite):
    """A ResNet block, which computes `activation(main(x) + shortcut(x))`.

    The output has the shape of `main(x)`, which for images is `(batch, height, width, channels)`.

    Args:
        main: The residual branch.
        shortcut: The layer that projects `x` to the shape of `main(x)`, or None for the identity.
        activation: The layer that is applied to the sum.

    >>> from jaxnn import Activation, Conv
    >>> main, shortcut = Conv(3, 8, (3, 3), stride=2), Conv(3, 8, (1, 1), stride=2)
    >>> block = Shortcut(main, shortcut, Activation("relu"))
    >>> block.apply(block.init(jax.random.key(0)), np.ones((1, 4, 4, 3))).shape
    (1, 2, 2, 8)
    """

    main: Layer
    shortcut: Layer | None
    activation: Layer

    def parts(self) -> dict[str, Layer]:
        shortcut: dict[str, Layer] = {"shortcut": self.shortcut} if self.shortcut else {}
        return {"main": self.main, **shortcut, "activation": self.activation}

    def traits(self) -> Traits:
        # The addition treats positions independently too. Sublayers declare their own traits.
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Array) -> Array:
        return run("activation", run("main", x) + (run("shortcut", x) if self.shortcut else x))
