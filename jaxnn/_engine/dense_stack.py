"""A faster forward pass on CPU for a plain stack of dense layers.

This is the one place where the type of a layer decides how it is computed.
"""

import jax.numpy as jnp

from jaxnn._backend.cpu import dense
from jaxnn._backend.cpu.rules import DenseLayout
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs, Params
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn.layers._activation import ELEMENTWISE, Activation
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense, dense_operands
from jaxnn.layers._dropout import Dropout


def dense_widths(model: Layer, x: Inputs) -> list[int] | None:
    """The widths of a plain stack of dense layers on a matrix. Other models keep their layout."""
    if type(model) is not Sequential or isinstance(x, dict | Padded) or x.ndim != 2:
        return None
    widths = [x.shape[1]]
    for layer in model.layers:
        if type(layer) is Dense and layer.in_features == widths[-1]:
            widths.append(layer.out_features)
        elif not (
            type(layer) is Dropout or (type(layer) is Activation and layer.name in ELEMENTWISE)
        ):
            return None
    return widths


def run(model: Layer, params: Params, x: Inputs, context: Context, layout: DenseLayout) -> Inputs:
    """The outputs of a model that has `dense_widths`."""
    flip = jnp.transpose if layout == "feature_major" else jnp.asarray
    matmul = dense.feature_major if layout == "feature_major" else dense.unrolled
    x = flip(x)
    for i, (name, layer) in enumerate(parts_of(model).items()):
        if type(layer) is Dense:
            x = matmul(*dense_operands(params[name], x))
        elif type(layer) is Activation:
            x = layer.forward({}, {}, x, context)[0]
        elif context.training:  # Dropout draws the same mask in every layout.
            x = flip(layer.forward({}, {}, flip(x), context.child(i))[0])
    return flip(x)
