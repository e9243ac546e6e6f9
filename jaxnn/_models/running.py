"""How evaluation and training run a model: without its final activation, in a tuned layout."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxnn import _rows, _tuning
from jaxnn._activations import ELEMENTWISE
from jaxnn._arrays import is_float, pad_dims
from jaxnn._layers import dense_operands
from jaxnn._models.base import Context, Layer
from jaxnn._models.builtin import Activation, BatchNorm, Dense, Dropout, Flatten, LayerNorm
from jaxnn._models.containers import Residual, Sequential
from jaxnn._types import Array, Params, State

Model = Layer | Callable[[Params, Any], Array]

_HEADS = ("softmax", "log_softmax", "sigmoid")
_IDENTITY = Dropout(0.0)


class Function(Layer):
    """A pure function `(params, x) -> outputs` in a model's place."""

    function: Callable[[Params, Any], Array]

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        return self.function(params, x), state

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


def split_head(model: Layer) -> tuple[Layer, str | None]:
    """The model up to its logits, with params of the same structure, and the activation after."""
    if type(model) is Activation and model.name in _HEADS:
        if model.options not in (None, (("axis", -1),)):
            raise ValueError(f"a final {model.name} must act on the last axis, but got {model!r}.")
        return _IDENTITY, model.name
    if isinstance(model, Sequential) and type(model).forward is Sequential.forward:
        layers = list(model.layers)
        for i in reversed(range(len(layers))):
            if type(layers[i]) not in (Dropout, Flatten):
                layers[i], head = split_head(layers[i])
                if head and i + 1 < len(layers):
                    raise ValueError(f"put the final {head} last, after {layers[i + 1]!r}.")
                return (Sequential(layers), head) if head else (model, None)
    return model, None


def _keeps_steps_apart(model: Layer) -> bool:
    """Whether the model is known to treat each step of a sequence as a row of its own."""
    if type(model) is Sequential:
        return all(map(_keeps_steps_apart, model.layers))
    if type(model) is Residual:
        return _keeps_steps_apart(model.layer)
    return type(model) in (Dense, Activation, Dropout, LayerNorm, BatchNorm)


def stand_ins(x: Array, live: Array) -> tuple[Array, Array]:
    """A live sequence and a live step of `x`, for `without_dead_rows`."""
    step = _rows.first_live(x, _rows.live_rows(x, live))
    return _rows.first_live(x, live.any(axis=tuple(range(1, live.ndim)))), step


def without_dead_rows(model: Layer, x: Array, live: Array, donors: tuple[Array, Array]) -> Array:
    """Replaces dead rows before the model, where a NaN would reach the weights' gradient."""
    steps = _rows.live_rows(x, live)
    if steps.ndim == 1 or _keeps_steps_apart(model):
        return _rows.replace_dead(x, steps, donors[1])
    # The model may read a dead step as context for live ones, so a usable step must stay.
    x = _rows.replace_dead(x, steps.any(axis=tuple(range(1, steps.ndim))), donors[0])
    return jnp.where(pad_dims(steps, x.ndim) | jnp.isfinite(x), x, donors[1])


def dense_widths(model: Layer, x: Any) -> list[int] | None:
    """The widths of a plain stack of dense layers on a matrix. Other models keep their layout."""
    if type(model) is not Sequential or x.ndim != 2:
        return None
    widths = [x.shape[1]]
    for layer in model.layers:
        if type(layer) is Dense and layer.in_features == widths[-1]:
            widths.append(layer.out_features)
        elif not (_is_elementwise(layer) or type(layer) is Dropout):
            return None
    return widths


def _is_elementwise(layer: Layer) -> bool:
    return type(layer) is Activation and layer.name in ELEMENTWISE


def forward(
    model: Any, params: Params, state: State, x: Array, context: Context, layout: _tuning.Layout
) -> tuple[Array, State]:
    """`model.forward`. A layout other than "plain" is for models that have `dense_widths`."""
    if layout == "plain":
        return model.forward(params, state, x, context)
    flip = jnp.transpose if layout == "feature_major" else jnp.asarray
    x = flip(x)
    for i, layer in enumerate(model.layers):
        if type(layer) is Dense:
            x = (_feature_major_dense if layout == "feature_major" else _unrolled_dense)(
                params[i], x
            )
        elif type(layer) is Activation:
            x = layer.forward({}, {}, x, context)[0]
        elif context.training:  # Dropout draws the same mask in every layout.
            x = flip(layer.forward({}, {}, flip(x), context.child(i))[0])
    return flip(x), state


def _feature_major_dense(params: Params, x: Array) -> Array:
    x, weight, bias = dense_operands(params, x)
    return weight.T @ x if bias is None else weight.T @ x + bias[:, None]


def _unrolled_dense(params: Params, x: Array) -> Array:
    # In a narrower type each partial sum would be rounded, which a matmul does not do.
    full_precision = is_float(x) and x.dtype.itemsize >= 4
    x, weight, bias = dense_operands(params, x)
    if len(weight) <= _tuning.FEW_INPUTS and full_precision:
        terms = (x[:, i : i + 1] * weight[i : i + 1] for i in range(len(weight)))
        y = functools.reduce(jnp.add, terms)
    else:
        y = x @ weight
    return y if bias is None else y + bias[None]
