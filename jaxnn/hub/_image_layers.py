"""The composites that the image families share. Model files know them by name."""

import jax
import jax.numpy as jnp

from jaxnn._core.arrays import broadcast_add, common_float_dtype, upcast
from jaxnn._core.types import Array, OutputsAndState, Params, PartName, State
from jaxnn._files import architecture
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._composite import Composite, PartRunner
from jaxnn.layers._convolution import Conv


@architecture.register_built_in("hub.PatchEmbedding")
class PatchEmbedding(Composite):
    """From images to a class token and a step for each patch, with their positions added.

    The positions are stored for images of `size`. If `resizes`, they are interpolated for others.
    """

    channels: int
    width: int
    patch: tuple[int, int]
    size: tuple[int, int]
    resizes: bool

    def parts(self) -> dict[PartName, Layer]:
        return {
            "patches": Conv(
                self.channels, self.width, self.patch, stride=self.patch, padding="valid"
            )
        }

    @property
    def _grid(self) -> tuple[int, int]:
        return self.size[0] // self.patch[0], self.size[1] // self.patch[1]

    def init(self, key: Array) -> Params:
        steps = 1 + self._grid[0] * self._grid[1]
        positions = 0.02 * jax.random.normal(jax.random.fold_in(key, 1), (1, steps, self.width))
        return super().init(key) | {"token": jnp.zeros((1, 1, self.width)), "positions": positions}

    def traits(self) -> Traits:
        return Traits()

    def call(self, run: PartRunner, x: Array) -> Array:
        patches, positions = run("patches", x), run.params["positions"]
        rows, *grid, _ = patches.shape
        placed = positions[:, 1:].reshape(1, *self._grid, self.width)
        if tuple(grid) != self._grid:
            if not self.resizes:
                raise ValueError(
                    f"the model takes images of size {self.size}, but got {x.shape[1:3]}."
                )
            method = jax.image.ResizeMethod.CUBIC_PYTORCH
            placed = jax.image.resize(
                upcast(placed), (1, *grid, self.width), method, antialias=False
            )
        patches = broadcast_add(patches, placed.astype(patches.dtype)).reshape(
            rows, grid[0] * grid[1], self.width
        )
        token = jnp.broadcast_to(
            upcast(run.params["token"] + positions[:, :1]), (rows, 1, self.width)
        )
        return jnp.concatenate([token.astype(patches.dtype), patches], axis=1)


@architecture.register_built_in("hub.Scale")
class Scale(Layer):
    """A learned factor for each feature."""

    width: int

    def init(self, key: Array) -> Params:
        return {"scale": jnp.ones(self.width)}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        # In float32, since the gradient of the broadcast is a sum.
        y = upcast(x) * jnp.broadcast_to(upcast(params["scale"]), x.shape)
        return y.astype(common_float_dtype(x, params["scale"])), state


@architecture.register_built_in("hub.TokenAndMean")
class TokenAndMean(Layer):
    """The class token beside the mean of the patches."""

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1), state

    def output_steps(self, real_steps: Array) -> None:
        return None


@architecture.register_built_in("hub.Shortcut")
class Shortcut(Composite):
    """A ResNet's block: the activation of `main(x) + shortcut(x)`."""

    main: Layer
    shortcut: Layer | None
    activation: Layer

    def parts(self) -> dict[PartName, Layer]:
        shortcut: dict[PartName, Layer] = {"shortcut": self.shortcut} if self.shortcut else {}
        return {"main": self.main, **shortcut, "activation": self.activation}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def call(self, run: PartRunner, x: Array) -> Array:
        return run("activation", run("main", x) + (run("shortcut", x) if self.shortcut else x))
