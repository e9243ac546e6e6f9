"""A faster CPU forward pass for a `Sequential` of dense layers, activations and dropout.

This is the only place in `_engine` that looks at a layer's type to decide how to compute it.
"""

import jax.numpy as jnp

from jaxnn._backend.cpu import dense
from jaxnn._backend.cpu.rules import DenseLayout
from jaxnn._core.containers import is_tree
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Params
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn.layers._activation import ELEMENTWISE, Activation
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense, promote_dense_arguments
from jaxnn.layers._dropout import Dropout


def dense_widths(model: Layer, x: Inputs) -> list[int] | None:
    """Returns the input width followed by the output width of each dense layer.

    Returns None unless `x` is a matrix and `model` is a `Sequential` of only `Dense`, `Dropout`
    and elementwise `Activation` layers.
    """
    if type(model) is not Sequential or is_tree(x) or isinstance(x, Padded) or x.ndim != 2:
        return None
    widths = [x.shape[1]]
    for layer in model.layers:
        is_elementwise = type(layer) is Activation and layer.name in ELEMENTWISE
        if type(layer) is Dense and layer.in_features == widths[-1]:
            widths.append(layer.out_features)
        elif not (is_elementwise or type(layer) is Dropout):
            return None
    return widths


def run(model: Layer, params: Params, x: Array, context: Context, layout: DenseLayout) -> Array:
    """Computes the outputs of a model that `dense_widths` accepts.

    The layout "feature_major" holds the activations transposed, as `(features, batch)`. Any other
    layout keeps them as `(batch, features)` and computes very narrow matmuls as elementwise sums.
    """
    switch_layout = jnp.transpose if layout == "feature_major" else jnp.asarray
    matmul = dense.feature_major if layout == "feature_major" else dense.unrolled
    x = switch_layout(x)
    for i, (name, layer) in enumerate(parts_of(model).items()):
        if type(layer) is Dense:
            x = matmul(*promote_dense_arguments(params[name], x))
        elif type(layer) is Activation:
            x = layer.forward({}, {}, x, context)[0]  # The layer has no params and no state.
        elif context.training:
            # Dropout runs on `(batch, features)`, so that its mask is the same in every layout.
            x = switch_layout(layer.forward({}, {}, switch_layout(x), context.child(i))[0])
    return switch_layout(x)
