"""Looks inside a model."""

import math
from collections.abc import Iterator

import jax

from jaxnn._arrays import as_data, narrow
from jaxnn._models.base import Context, Layer, checked_state, require_layer, shapes
from jaxnn._models.containers import Residual, Sequential
from jaxnn._types import Array, ArrayLike, Params, State


def layer_outputs(
    model: Layer, params: Params, x: ArrayLike, *, state: State = None
) -> list[Array]:
    """The output of each layer of a `Sequential`, in inference. Any other model is one layer."""
    require_layer("model", model)
    return _layer_outputs(model, params, state, narrow(as_data("x", x)))


@jax.jit
def _layer_outputs(model: Layer, params: Params, state: State, x: Array) -> list[Array]:
    if isinstance(model, Sequential) and type(model).forward is Sequential.forward:
        return model._trace(params, checked_state(model, params, state), x, Context())[0]
    return [model.apply(params, x, state=state)]


def summary(model: Layer) -> str:
    """A printable table of the layers and their parameter counts. It allocates no parameters.

    >>> from jaxnn import mlp
    >>> print(summary(mlp([2, 64, 3])))
    Layer                  Parameters
    0  Dense(2, 64)               192
    1  Activation('relu')           0
    2  Dense(64, 3)               195
    Total                         387
    """
    require_layer("model", model)
    rows = [(title, f"{_parameters(layer):,}") for title, layer in _titles(model, "")]
    rows = [("Layer", "Parameters"), *rows, ("Total", f"{_parameters(model):,}")]
    left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{title:<{left}}  {count:>{right}}" for title, count in rows)


def _parameters(layer: Layer) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes(layer)[0]))


def _titles(layer: Layer, path: str) -> Iterator[tuple[str, Layer]]:
    if not isinstance(layer, Sequential | Residual):
        yield f"{path}  {layer!r}".lstrip(), layer
        return
    if path:
        yield f"{path}  {type(layer).__name__}", layer
    for i, child in enumerate(layer.layers if isinstance(layer, Sequential) else [layer.layer]):
        yield from _titles(child, f"{path}.{i}".lstrip("."))
