"""The built-in layers. Each only calls its function."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
import numpy as np

from jaxnn import _checks, _layers
from jaxnn._activations import ACTIVATIONS
from jaxnn._arrays import as_array, common_float
from jaxnn._initializers import INITIALIZERS
from jaxnn._models.base import Context, Layer
from jaxnn._types import Array, Params, PyTree, State


def store(layer: Layer, **values: Any) -> None:
    """Replaces fields by their checked, canonical form during construction."""
    vars(layer).update(values)


class Dense(Layer):
    """`dense` as a layer. The options are those of `init_dense`."""

    in_features: int
    out_features: int
    _: KW_ONLY
    weight_init: str = "he_normal"
    use_bias: bool = True

    def __post_init__(self) -> None:
        _checks.choice("weight_init", self.weight_init, INITIALIZERS)
        store(
            self,
            in_features=_checks.count("in_features", self.in_features),
            out_features=_checks.count("out_features", self.out_features),
            use_bias=_checks.flag("use_bias", self.use_bias),
        )

    def __repr__(self) -> str:
        bias = "" if self.use_bias else ", use_bias=False"
        init = "" if self.weight_init == "he_normal" else f", weight_init={self.weight_init!r}"
        return f"{type(self).__name__}({self.in_features}, {self.out_features}{init}{bias})"

    def init(self, key: Array) -> Params:
        sizes = self.in_features, self.out_features
        return _layers.init_dense(key, *sizes, weight_init=self.weight_init, use_bias=self.use_bias)

    def _shapes(self) -> tuple[PyTree, PyTree]:
        if type(self) is not Dense:
            return super()._shapes()
        # Tracing a random initializer would add to every cold start.
        sizes = {"weight": (self.in_features, self.out_features), "bias": (self.out_features,)}
        names = ["weight", "bias"] if self.use_bias else ["weight"]
        return {name: jax.ShapeDtypeStruct(sizes[name], np.float32) for name in names}, {}

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        return _layers.dense(params, x), state


class Activation(Layer):
    """One of JAX's activations, by name. `options` are its keyword arguments.

    >>> Activation("leaky_relu", options={"negative_slope": 0.5}).apply({}, [-2.0, 2.0]).tolist()
    [-1.0, 2.0]
    """

    name: str
    _: KW_ONLY
    options: Mapping[str, Any] | tuple[tuple[str, Any], ...] | None = None

    def __post_init__(self) -> None:
        _checks.choice("an activation's name", self.name, ACTIVATIONS)
        options = dict(self.options or {})
        known = list(inspect.signature(ACTIVATIONS[self.name]).parameters)[1:]
        if unknown := sorted(options.keys() - set(known)):
            raise ValueError(f"{self.name} has no option {unknown[0]!r}. Its options are {known}.")
        pairs = ((name, tuple(v) if isinstance(v, list) else v) for name, v in options.items())
        store(self, options=tuple(sorted(pairs)) or None)

    def __repr__(self) -> str:
        options = f", options={dict(self.options)}" if self.options else ""
        return f"{type(self).__name__}({self.name!r}{options})"

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        x = as_array("x", x)
        return ACTIVATIONS[self.name](x.astype(common_float(x)), **dict(self.options or {})), state


class Dropout(Layer):
    """`dropout` in training, and nothing otherwise. `rate` is the share dropped."""

    rate: float

    def __post_init__(self) -> None:
        store(self, rate=_checks.number("rate", self.rate, "at least 0 and below 1"))

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        if not context.training or self.rate == 0:
            return x, state
        if context.key is None:
            raise ValueError(
                "dropout needs a key in training. Use Context(key=key, training=True)."
            )
        return _layers.dropout(context.key, x, self.rate), state


class LayerNorm(Layer):
    """`layer_norm` as a layer."""

    features: int
    _: KW_ONLY
    eps: float = 1e-5

    def __post_init__(self) -> None:
        eps = _checks.number("eps", self.eps, "finite and at least 0")
        store(self, features=_checks.count("features", self.features), eps=eps)

    def init(self, key: Array) -> Params:
        return _layers.init_layer_norm(self.features)

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        return _layers.layer_norm(params, x, eps=self.eps), state


class BatchNorm(Layer):
    """`batch_norm` as a layer. Its running statistics are the model's state."""

    features: int
    _: KW_ONLY
    momentum: float = 0.9
    eps: float = 1e-5

    def __post_init__(self) -> None:
        store(
            self,
            features=_checks.count("features", self.features),
            momentum=_checks.number("momentum", self.momentum, "from 0 to 1"),
            eps=_checks.number("eps", self.eps, "finite and at least 0"),
        )

    def init(self, key: Array) -> Params:
        return _layers.init_batch_norm(self.features)[0]

    def init_state(self) -> State:
        return _layers.init_batch_norm(self.features)[1]

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        options: dict[str, Any] = {"momentum": self.momentum, "eps": self.eps, "mask": context.mask}
        return _layers.batch_norm(params, state, x, training=context.training, **options)


class Flatten(Layer):
    """Joins every axis but the first, which holds the rows."""

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        if x.ndim < 2:
            raise ValueError(f"expected inputs of shape (rows, ...), but got shape {x.shape}.")
        return x.reshape(x.shape[0], math.prod(x.shape[1:])), state
