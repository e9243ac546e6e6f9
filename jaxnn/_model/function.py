"""Lets a plain function `(params, x) -> outputs` be used wherever a model is expected."""

from collections.abc import Callable

from jaxnn._core.errors import describe_mismatch
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import NoInitError
from jaxnn._model.traits import Traits, function_traits

Model = Layer | Callable[[Params, Inputs], Inputs]


class FunctionModel(Layer):
    """A layer that calls a pure function `(params, x) -> outputs`."""

    function: Callable[[Params, Inputs], Inputs]
    # Containers receive sequences as a `Padded` (values with lengths) instead of a plain array. A
    # function needs that too, since it has no `context` to read the padding mask from.
    _is_container = True

    def init(self, key: Array) -> Params:
        raise NoInitError("a model that is a plain function cannot initialize itself. Pass params.")

    def traits(self) -> Traits | None:
        # The function's `traits` attribute may declare, for example, that rows are independent.
        return function_traits(self.function)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return self.function(params, x), state


def as_layer(model: Model) -> Layer:
    """Returns the model as a `Layer`, wrapping it if it is a function."""
    if isinstance(model, Layer):
        return model
    if getattr(model, "__func__", None) is Layer.apply:
        # Unwrap the bound method `layer.apply`, so that a final softmax can still be recognized.
        return getattr(model, "__self__")  # noqa: B009
    if not callable(model) or isinstance(model, type):
        raise TypeError(describe_mismatch("model", "a Layer or a function of (params, x)", model))
    return FunctionModel(model)
