"""A plain function in a model's place."""

from collections.abc import Callable

import jax

from jaxnn._core import padded
from jaxnn._core.types import Inputs, Params, State
from jaxnn._layers.base import Layer, Outputs
from jaxnn._layers.context import Context

Model = Layer | Callable[[Params, Inputs], Inputs]


class Function(Layer):
    """A pure function `(params, x) -> outputs`. With no context, it gets a `Padded` whole."""

    function: Callable[[Params, Inputs], Inputs]

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        return self.function(params, x), state

    def _run(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        return padded.cleaned(self.function(params, x)), state

    def _check(self, params: Params, state: State) -> None:
        if jax.tree.leaves(state):
            raise ValueError("a model that is a plain function takes no state. Subclass Layer.")


def as_layer(model: Model) -> Layer:
    if isinstance(model, Layer):
        return model
    if getattr(model, "__func__", None) is Layer.apply:  # Do not lose sight of a final softmax.
        return getattr(model, "__self__")  # noqa: B009
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a Layer or a function of (params, x), but got {model!r}.")
    return Function(model)
