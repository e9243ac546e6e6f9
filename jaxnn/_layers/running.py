"""Runs a model for scoring and training. A plain stack of dense layers takes a tuned path."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import dense, tuning
from jaxnn._core import traces
from jaxnn._core.arrays import resized, structs
from jaxnn._core.types import Inputs, Leaf, Params, State
from jaxnn._layers.activations import ELEMENTWISE, Activation
from jaxnn._layers.base import Layer, Outputs, run
from jaxnn._layers.containers import Sequential
from jaxnn._layers.context import Context
from jaxnn._layers.dense import Dense, dense_operands
from jaxnn._layers.dropout import Dropout
from jaxnn._layers.places import is_built_in, places


def dense_widths(model: Layer, x: Inputs) -> list[int] | None:
    """The widths of a plain stack of dense layers on a matrix. Other models keep their layout."""
    if type(model) is not Sequential or len(getattr(x, "shape", ())) != 2:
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


def forward(
    model: Layer, params: Params, state: State, x: Inputs, context: Context, layout: tuning.Layout
) -> Outputs:
    """Runs the model. A layout other than "plain" is for models that have `dense_widths`."""
    if layout == "plain":
        return run(model, params, state, x, context)
    flip = jnp.transpose if layout == "feature_major" else jnp.asarray
    x = flip(x)
    for i, (_, layer) in enumerate(model._places()):
        if type(layer) is Dense:
            x = getattr(dense, layout)(*dense_operands(params[i], x))
        elif type(layer) is Activation:
            x = layer.forward({}, {}, x, context)[0]
        elif context.training:  # Dropout draws the same mask in every layout.
            x = flip(layer.forward({}, {}, flip(x), context.child(i))[0])
    return flip(x), state


class Footprint(NamedTuple):
    """The elements that one row takes up."""

    widest: int
    total: int
    positions: int = 1  # How many rows it gives the largest product.
    convolves: bool = False  # Whether that product is a convolution.


def footprint(model: Layer, params: Params, state: State, x: Inputs, key: Leaf) -> Footprint:
    if widths := dense_widths(model, x):
        return Footprint(max(widths), sum(widths))
    rows = 1009  # Rare as a layer's width, so it marks the arrays that grow with the rows.
    probe, context = resized(x, rows), Context(key=key)
    program = jax.make_jaxpr(functools.partial(run, model))(
        *structs((params, state)), probe, context
    )
    sizes, products = [array.size // rows for array in jax.tree.leaves(probe)], []
    total = sum(sizes)
    for equation, times in traces.equations(program):
        for array in (variable.aval for variable in equation.outvars):
            if any(size and size % rows == 0 for size in getattr(array, "shape", ())):
                sizes.append(array.size // rows)
                if (name := equation.primitive.name).startswith(("dot", "conv_")):
                    total += times * sizes[-1]
                    positions = math.prod(array.shape[:-1]) // rows
                    products.append((times * sizes[-1], positions, name.startswith("conv_")))
    widest = max(1, *sizes)
    _, positions, convolves = max(products, default=(0, 1, False))
    return Footprint(widest, max(widest, total), positions, convolves)


def trains_in_tiles(model: Layer, state: State) -> bool:
    """Whether a batch's gradient is sure to be the sum of its rows' own."""
    whole = any(place.layer._wants_whole_batches() for place in places(model))
    return is_built_in(model) and not whole and not jax.tree.leaves(state)
