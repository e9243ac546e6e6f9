"""The `Activation` layer, which applies a named activation or any function of `x`.

This file also has helpers for a model's final activation: a softmax, log-softmax or sigmoid at its
very end. Training and evaluation split that activation off and compute the loss from the logits,
which is more precise than computing it from probabilities.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, Literal, TypeAlias, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import activations
from jaxnn._core import checks, value_checks
from jaxnn._core.arrays import upcast
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context, check_has_feature_axis
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.sublayers import register_function_layer
from jaxnn._model.traits import Traits, function_traits
from jaxnn.activations._functions import apply_in_float32
from jaxnn.layers._dropout import IDENTITY

# Each is a function of `jax.nn`.
ActivationName: TypeAlias = Literal[
    "celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "identity", "leaky_relu", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu",
    "sigmoid", "silu", "soft_sign", "softmax", "softplus", "sparse_plus", "sparse_sigmoid",
    "squareplus", "swish", "tanh",
]  # fmt: skip
_NAMES: tuple[str, ...] = get_args(ActivationName)
ELEMENTWISE = frozenset(_NAMES) - {"glu", "softmax", "log_softmax"}
# The activations that are split off when they are a model's last layer.
FINAL_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
# The activations that output probabilities, so that an ensemble's mean is a probability too.
PROBABILITY_ACTIVATIONS = ("softmax", "sigmoid")


@register_function_layer
class Activation(Layer):
    """A layer that applies an activation function, or any other function of `x`. It has no params.

    A container wraps each function that it is given in this layer, so
    `Sequential([Dense(2, 8), jax.nn.mish])` needs no `Activation`. The activations of jaxnn and of
    `jax.nn` are stored by name. They keep the shape of their inputs, except that `"glu"` halves
    the last axis. Any other function is treated like the `forward` of a custom layer, and cannot
    be saved.

    Args:
        name: A function of `x`, or the name of one in `jax.nn`: `"softmax"`, `"log_softmax"`,
            `"glu"`, or any elementwise activation, such as `"relu"`, `"silu"`, `"mish"` or `"gelu"`
            (the tanh approximation).
        options: The function's keyword arguments, such as `{"approximate": False}` for the exact
            GELU.

    Raises:
        ValueError: The name or an option is unknown. The message lists the valid choices.

    >>> layer = Activation("leaky_relu", options={"negative_slope": 0.5})
    >>> layer.apply({}, [-2.0, 2.0]).tolist()
    [-1.0, 2.0]
    >>> Activation(jax.nn.mish)
    Activation('mish')
    >>> Activation(lambda h: 2 * h).apply({}, [1.0, 2.0]).tolist()
    [2.0, 4.0]
    """

    name: ActivationName | Callable[..., Inputs]
    _: KW_ONLY
    options: Mapping[str, Any] | tuple[tuple[str, Any], ...] | None = None

    def __post_init__(self) -> None:
        function, options = self.name, dict(self.options or {})
        if (
            isinstance(function, functools.partial)
            and not function.args
            and _name_of(function.func)
        ):
            options = function.keywords | options
            function = function.func
        name = _name_of(function) or function
        if callable(name) and not isinstance(name, Layer):
            _reject_weights(name)
        else:
            checks.choice("an activation's name", name, _NAMES)
            _check_options(str(name), options)
        pairs = [(key, tuple(v) if isinstance(v, list) else v) for key, v in options.items()]
        set_fields(self, name=name, options=tuple(sorted(pairs)) or None)

    def __repr__(self) -> str:
        name = getattr(self.name, "__name__", repr(self.name))
        options = f", options={dict(self.options)}" if self.options else ""
        return f"{type(self).__name__}({name}{options})"

    def traits(self) -> Traits | None:
        if callable(self.name):
            return function_traits(self.name)  # None, unless it has a `traits` attribute.
        axis = dict(self.options or {}).get("axis", -1)
        # Axis 0 is the batch axis, and so is -2 or -3 for inputs of that rank.
        may_include_batch_axis = axis is None or any(a < 1 and a != -1 for a in np.ravel(axis))
        if may_include_batch_axis:
            return None  # Any `Traits` would declare that a batch's examples are independent.
        # `stepwise` declares that time steps are independent. `float32` turns off mixed precision.
        return Traits(stepwise=axis == -1, float32=self.name in FINAL_ACTIVATIONS)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        options = dict(self.options or {})
        if callable(self.name):
            return self.name(x, **options), state
        if self.name not in ELEMENTWISE:  # The function works along an axis.
            check_has_feature_axis(x, context)  # Raises if the last axis is a padded time axis.
            axis = options.get("axis", -1)
            if context.real_steps is not None and axis != -1:  # Only padded data has this mask.
                raise ValueError("on padded sequences this layer can only act on the last axis.")
            if self.name == "glu" and np.shape(x)[axis] % 2:
                raise ValueError(f"glu halves axis {axis}, which is odd in shape {np.shape(x)}.")
        if self.name in activations.__all__:
            return getattr(activations, self.name)(x, **options), state
        return apply_in_float32(functools.partial(getattr(jax.nn, self.name), **options), x), state

    def _calls_user_function(self) -> bool:
        return callable(self.name)

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that rejects integer inputs too large for float32 to hold exactly."""
        return None if callable(self.name) else value_checks.feature_rule(x)

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        """Returns `(identity, name)` if this is a final activation, and else `(self, None)`."""
        if callable(self.name) or self.name not in FINAL_ACTIVATIONS:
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
        return _logsumexp_over_members(jax.nn.log_softmax(logits)) - math.log(len(logits))
    log_positive = _logsumexp_over_members(jax.nn.log_sigmoid(logits))
    log_negative = _logsumexp_over_members(jax.nn.log_sigmoid(-logits))
    return log_positive - log_negative


def _logsumexp_over_members(log_probs: Array) -> Array:
    # Where every member has -inf, the gradient of a plain logsumexp would be NaN.
    is_masked = (log_probs == -jnp.inf).all(axis=0)
    safe_log_probs = jnp.where(is_masked[None], 0, log_probs)
    return jnp.where(is_masked, -jnp.inf, jax.nn.logsumexp(safe_log_probs, 0))


def _name_of(function: object) -> str | None:
    """Returns the name of an activation of jaxnn or of `jax.nn`, and None for anything else."""
    for name in _NAMES if callable(function) else ():
        if function in (getattr(jax.nn, name), getattr(activations, name, None)):
            return name
    return None


def _check_options(name: str, options: Mapping[str, Any]) -> None:
    valid = list(inspect.signature(getattr(jax.nn, name)).parameters)[1:]  # All but `x`.
    if unknown := sorted(options.keys() - set(valid)):
        raise ValueError(f"{name} has no option {unknown[0]!r}. Its options are {valid}.")


def _reject_weights(function: object) -> None:
    """Raises for a callable that holds arrays, such as a module of Equinox or Flax."""
    if any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(function)):
        raise TypeError(
            f"a function layer has no params, so the arrays in this {type(function).__name__} "
            "would not be trained. Subclass Layer, and return the arrays from its init."
        )
