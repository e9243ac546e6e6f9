"""JAX's own activations, for arrays and for a `Padded`."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import common_float, pad_dims, wide_float, widen
from jaxnn._core.types import Array, Inputs, Leaf, Outputs, Params, State, Unchecked
from jaxnn._layers.dropout import IDENTITY
from jaxnn._model.context import Context, require_features
from jaxnn._model.fields import store
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits


def _for_padded_too(name: str) -> Callable[..., Inputs]:
    """The function of that name in `jax.nn`. On a `Padded`, only the real steps take part."""
    function = getattr(jax.nn, name)

    def activation(x: Inputs, *arguments: Unchecked, **options: Unchecked) -> Inputs:
        if not padded.is_padded(x):
            return function(x, *arguments, **options)
        if name.endswith("softmax"):  # It may be taken over the steps.
            given = inspect.signature(function).bind(x, *arguments, **options).arguments
            real, where = pad_dims(x.real_steps, x.ndim), padded.plain(given.get("where"))
            where = jnp.broadcast_to(real if where is None else real & where, x.shape)
            arguments, options = (), {"axis": given.get("axis", -1), "where": where}
        return padded.map_values(lambda array: function(array, *arguments, **options), x)

    activation.__name__ = activation.__qualname__ = name
    activation.__doc__ = f"`jax.nn.{name}`, for an array or a `Padded`."
    vars(activation)["__signature__"] = inspect.signature(function)
    return activation


relu, leaky_relu, elu, gelu = map(_for_padded_too, ["relu", "leaky_relu", "elu", "gelu"])
silu, tanh, sigmoid, softplus = map(_for_padded_too, ["silu", "tanh", "sigmoid", "softplus"])
softmax, log_softmax = map(_for_padded_too, ["softmax", "log_softmax"])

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
ENDINGS = ("softmax", "log_softmax", "sigmoid")
MIXED_ENDINGS = ("softmax", "sigmoid")  # A mean of their outputs is a probability too.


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
        store(self, options=tuple(sorted(pairs)) or None)

    def __repr__(self) -> str:
        options = f", options={dict(self.options)}" if self.options else ""
        return f"{type(self).__name__}({self.name!r}{options})"

    def traits(self) -> Traits | None:
        axis = dict(self.options or {}).get("axis", -1)
        if axis is None or any(each < 1 and each != -1 for each in np.ravel(axis)):
            return None  # It may act across the rows.
        return Traits(stepwise=axis == -1, float32=self.name in ENDINGS)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        x, options = values.features(x), dict(self.options or {})
        function, dtype = ACTIVATIONS[self.name], common_float(x)
        if self.name in ELEMENTWISE:
            return function(values.as_float(x, dtype), **options), state
        require_features(x, context)
        if context.real_steps is not None and options.get("axis", -1) != -1:
            raise ValueError("on padded sequences it can only act on the last axis.")
        return function(values.as_float(x, wide_float(x)), **options).astype(dtype), state

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        return values.feature_rule(x)

    def _split_ending(self) -> tuple[Layer, str | None]:
        if self.name not in ENDINGS:
            return self, None
        if self.options not in (None, (("axis", -1),)):
            raise ValueError(f"a final {self.name} must act on the last axis, but got {self!r}.")
        return IDENTITY, self.name


def activate(ending: str | None, logits: Inputs) -> Inputs:
    """The outputs of a model that was split into its logits and `ending`."""
    if ending is None:
        return logits
    return Context().run(None, Activation(ending), {}, {}, logits)[0]


def logits_of_mean(ending: str, members: Array) -> Array:
    """The logits of the mean over the first axis of `ending(members)`."""

    def log_total(logs: Array) -> Array:
        masked = (logs == -jnp.inf).all(axis=0)  # Its gradient would be NaN.
        return jnp.where(masked, -jnp.inf, jax.nn.logsumexp(jnp.where(masked[None], 0, logs), 0))

    members = widen(members)
    if ending == "softmax":
        return log_total(log_softmax(members)) - math.log(len(members))
    return log_total(jax.nn.log_sigmoid(members)) - log_total(jax.nn.log_sigmoid(-members))
