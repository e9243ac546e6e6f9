"""JAX's own activations, for arrays and for a `Padded`."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, value_checks
from jaxnn._core.arrays import accumulation_dtype, common_float_dtype, upcast
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, State, Unchecked
from jaxnn._model.context import Context, require_features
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

ActivationName = Literal[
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
FINAL_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
PROBABILITY_ACTIVATIONS = ("softmax", "sigmoid")  # A mean of their outputs is a probability too.


class Activation(Layer, _built_in=True):
    """One of JAX's activations, by name. `options` are its keyword arguments.

    Args:
        name: Such as `"relu"`, `"gelu"` (the tanh form), `"silu"`, `"sigmoid"` or `"softmax"`.
        options: Such as `{"approximate": False}` for the exact GELU.

    Raises:
        ValueError: The name is unknown. The message lists the known ones.

    >>> Activation("leaky_relu", options={"negative_slope": 0.5}).apply({}, [-2.0, 2.0]).tolist()
    [-1.0, 2.0]
    """

    name: str
    _: KW_ONLY
    options: Mapping[str, Unchecked] | tuple[tuple[str, Unchecked], ...] | None = None

    def __post_init__(self) -> None:
        checks.choice("an activation's name", self.name, ACTIVATIONS)
        options = dict(self.options or {})
        known = list(inspect.signature(ACTIVATIONS[self.name]).parameters)[1:]
        if unknown := sorted(options.keys() - set(known)):
            raise ValueError(f"{self.name} has no option {unknown[0]!r}. Its options are {known}.")
        pairs = ((name, tuple(v) if isinstance(v, list) else v) for name, v in options.items())
        set_fields(self, options=tuple(sorted(pairs)) or None)

    def __repr__(self) -> str:
        options = f", options={dict(self.options)}" if self.options else ""
        return f"{type(self).__name__}({self.name!r}{options})"

    def traits(self) -> Traits | None:
        axis = dict(self.options or {}).get("axis", -1)
        if axis is None or any(each < 1 and each != -1 for each in np.ravel(axis)):
            return None  # It may act across the rows.
        return Traits(stepwise=axis == -1, float32=self.name in FINAL_ACTIVATIONS)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        x, options = value_checks.as_features(x), dict(self.options or {})
        function, dtype = ACTIVATIONS[self.name], common_float_dtype(x)
        if self.name in ELEMENTWISE:
            return function(value_checks.as_float(x, dtype), **options), state
        require_features(x, context)
        if context.real_steps is not None and options.get("axis", -1) != -1:
            raise ValueError("on padded sequences it can only act on the last axis.")
        return function(value_checks.as_float(x, accumulation_dtype(x)), **options).astype(
            dtype
        ), state

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return value_checks.feature_rule(x)

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        if self.name not in FINAL_ACTIVATIONS:
            return self, None
        if self.options not in (None, (("axis", -1),)):
            raise ValueError(f"a final {self.name} must act on the last axis, but got {self!r}.")
        return IDENTITY, self.name


def apply_final_activation(ending: str | None, logits: Inputs) -> Inputs:
    """The outputs of a model that was split into its logits and `ending`."""
    if ending is None:
        return logits
    return Context().run(None, Activation(ending), {}, {}, logits)[0]


def logits_of_mean(ending: str, members: Array) -> Array:
    """The logits of the mean over the first axis of `ending(members)`."""

    def log_total(logs: Array) -> Array:
        masked = (logs == -jnp.inf).all(axis=0)  # Its gradient would be NaN.
        return jnp.where(masked, -jnp.inf, jax.nn.logsumexp(jnp.where(masked[None], 0, logs), 0))

    members = upcast(members)
    if ending == "softmax":
        return log_total(log_softmax(members)) - math.log(len(members))
    return log_total(jax.nn.log_sigmoid(members)) - log_total(jax.nn.log_sigmoid(-members))
