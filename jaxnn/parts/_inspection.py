"""Looks inside a model."""

from collections.abc import Iterator

import jax

from jaxnn._core import checks, padded
from jaxnn._core.arrays import total_size
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._layers.containers import Sequential
from jaxnn._layers.stacked import Stacked
from jaxnn._model.applying import accepted
from jaxnn._model.call import run_part
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import params_outline, parts_of, title


def layer_outputs(
    model: Layer, params: Params, x: Inputs, *, state: State = None, key: Array | None = None
) -> list[Inputs]:
    """The output of each layer of a `Sequential`, in inference. Any other model is one layer.

    The arguments are those of `Layer.apply`.

    >>> from jaxnn import mlp
    >>> model = mlp([2, 8, 3])
    >>> [y.shape for y in layer_outputs(model, model.init(jax.random.key(0)), np.ones((5, 2)))]
    [(5, 8), (5, 8), (5, 3)]
    """
    require_layer("model", model)
    if not isinstance(model, Sequential) or type(model).forward is not Sequential.forward:
        return [model.apply(params, x, state=state, key=key)]
    x = accepted(model, params, state, x)
    return _layer_outputs(model, params, state, x, checks.optional_key(key))


@jax.jit
def _layer_outputs(
    model: Sequential, params: Params, state: State, x: Inputs, key: Array | None
) -> list[Inputs]:
    state = checked_state(model, params, state)
    model._require_entries(params, state)
    outputs = []
    for i, (name, layer) in enumerate(parts_of(model).items()):
        x = run_part(name, layer, params[name], state[name], x, Context(key=key).child(i))[0]
        outputs.append(padded.plain(x))
    return outputs


def summary(model: Layer) -> str:
    """A printable table of the layers, their paths and their sizes. It allocates no parameters.

    >>> from jaxnn import mlp
    >>> print(summary(mlp([2, 64, 3])))
    Layer                  Parameters
    0  Dense(2, 64)               192
    1  Activation('relu')           0
    2  Dense(64, 3)               195
    Total                         387
    """
    require_layer("model", model)
    rows = [(text, f"{count:,}") for text, count in _lines(model, "", 1)]
    rows = [("Layer", "Parameters"), *rows, ("Total", f"{_parameters(model):,}")]
    left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{text:<{left}}  {count:>{right}}" for text, count in rows)


def _parameters(layer: Layer) -> int:
    return total_size(params_outline(layer))


def _lines(layer: Layer, path: str, copies: int) -> Iterator[tuple[str, int]]:
    """Each layer's title and parameters. Within a `Repeat` or `Ensemble` all copies count."""
    times = layer._count() if isinstance(layer, Stacked) else 1
    if path or not isinstance(layer, Sequential):
        text = title(layer) + (f" ({times} copies)" if isinstance(layer, Stacked) else "")
        yield f"{path}  {text}".lstrip(), copies * _parameters(layer)
    for key, child in parts_of(layer).items():
        yield from _lines(
            child, path if key is None else f"{path}/{key}".lstrip("/"), copies * times
        )
