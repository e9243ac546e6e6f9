"""The `Activation` layer, which applies an activation function chosen by name.

This file also has helpers for a model's final activation: a softmax, log-softmax or sigmoid at its
very end. Training and evaluation split that activation off and compute the loss from the logits,
which is more precise than computing it from probabilities.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, Literal, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, value_checks
from jaxnn._core.arrays import accumulation_dtype, common_float_dtype, upcast
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context, check_has_feature_axis
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from jaxnn.layers._dropout import IDENTITY

ActivationName: TypeAlias = Literal[
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "relu": relu,
    "leaky_relu": leaky_relu,
    "elu": elu,
    "gelu": gelu,
    "silu": silu,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
}
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    **ELEMENTWISE,
    "softmax": softmax,
    "log_softmax": log_softmax,
}
# The activations that are split off when they are a model's last layer.
FINAL_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
# The activations that output probabilities, so that an ensemble's mean is a probability too.
PROBABILITY_ACTIVATIONS = ("softmax", "sigmoid")


class Activation(Layer):
    """A layer that applies one of the activation functions of `jax.nn`. It has no params.

    Args:
        name: The function's name, such as `"relu"`, `"gelu"` (the tanh approximation), `"silu"`,
            `"sigmoid"` or `"softmax"`.
        options: The function's keyword arguments, such as `{"approximate": False}` for the exact
            GELU.

    Raises:
        ValueError: The name or an option is unknown. The message lists the valid choices.

    >>> Activation("leaky_relu", options={"negative_slope": 0.5}).apply({}, [-2.0, 2.0]).tolist()
    [-1.0, 2.0]
    """

    name: ActivationName
    _: KW_ONLY
    options: Mapping[str, Any] | tuple[tuple[str, Any], ...] | None = None

    def __post_init__(self) -> None:
        checks.choice("an activation's name", self.name, ACTIVATIONS)
        set_fields(self, options=_freeze_options(self.name, dict(self.options or {})))

    def __repr__(self) -> str:
        options = f", options={dict(self.options)}" if self.options else ""
        return f"{type(self).__name__}({self.name!r}{options})"

    def traits(self) -> Traits | None:
        axis = dict(self.options or {}).get("axis", -1)
        # Axis 0 is the batch axis, and so is -2 or -3 for inputs of that rank.
        may_include_batch_axis = axis is None or any(a < 1 and a != -1 for a in np.ravel(axis))
        if may_include_batch_axis:
            return None  # Any `Traits` would declare that a batch's examples are independent.
        # `stepwise` declares that time steps are independent. `float32` turns off mixed precision.
        return Traits(stepwise=axis == -1, float32=self.name in FINAL_ACTIVATIONS)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        x, options = value_checks.as_features(x), dict(self.options or {})
        function, dtype = ACTIVATIONS[self.name], common_float_dtype(x)
        if self.name in ELEMENTWISE:
            return function(value_checks.as_float(x, dtype), **options), state

        # Softmax and log-softmax sum over an axis. The sum must skip padding and use float32.
        check_has_feature_axis(x, context)  # Raises if the last axis is a padded time axis.
        is_padded = context.real_steps is not None  # Only padded sequences have this mask.
        if is_padded and options.get("axis", -1) != -1:
            raise ValueError("on padded sequences this layer can only act on the last axis.")
        y = function(value_checks.as_float(x, accumulation_dtype(x)), **options)
        return y.astype(dtype), state

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that rejects integer inputs too large for float32 to hold exactly."""
        return value_checks.feature_rule(x)

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        """Returns `(identity, name)` if this is a final activation, and else `(self, None)`."""
        if self.name not in FINAL_ACTIVATIONS:
            return self, None
        if self.options not in (None, (("axis", -1),)):
            raise ValueError(f"a final {self.name} must act on the last axis, but got {self!r}.")
        return IDENTITY, self.name


def apply_final_activation(name: str | None, logits: Inputs) -> Inputs:
    """Turns logits into a model's outputs, given the name of its final activation or None."""
    if name is None:
        return logits
    layer = Activation(cast(ActivationName, name))
    outputs, _ = Context().run(name=None, part=layer, params={}, state={}, x=logits)
    return outputs


def ensemble_mean_logits(activation: str, member_logits: Array) -> Array:
    """Returns the logits of an ensemble's mean probabilities, computed in log space.

    Args:
        activation: `"softmax"` or `"sigmoid"`, which turns the logits into probabilities.
        member_logits: Shape `(members, ...)`, with the logits of each member of the ensemble.
    """
    logits = upcast(member_logits)
    if activation == "softmax":
        return _logsumexp_over_members(log_softmax(logits)) - math.log(len(logits))
    log_positive = _logsumexp_over_members(jax.nn.log_sigmoid(logits))
    log_negative = _logsumexp_over_members(jax.nn.log_sigmoid(-logits))
    return log_positive - log_negative


def _logsumexp_over_members(log_probs: Array) -> Array:
    # Where every member has -inf, the gradient of a plain logsumexp would be NaN.
    is_masked = (log_probs == -jnp.inf).all(axis=0)
    safe_log_probs = jnp.where(is_masked[None], 0, log_probs)
    return jnp.where(is_masked, -jnp.inf, jax.nn.logsumexp(safe_log_probs, 0))


def _freeze_options(name: str, options: dict[str, Any]) -> tuple[tuple[str, Any], ...] | None:
    """Checks an activation's keyword arguments, and returns them as sorted, hashable pairs."""
    valid = list(inspect.signature(ACTIVATIONS[name]).parameters)[1:]  # All but `x`.
    if unknown := sorted(options.keys() - set(valid)):
        raise ValueError(f"{name} has no option {unknown[0]!r}. Its options are {valid}.")
    pairs = [
        (option, tuple(value) if isinstance(value, list) else value)
        for option, value in options.items()
    ]
    return tuple(sorted(pairs)) or None
