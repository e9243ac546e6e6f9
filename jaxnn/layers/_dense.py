"""The dense (fully connected) layer, `x @ weight + bias`, as a pair of functions and as a class.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
"""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY
from typing import overload

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnn._backend.cpu import fast_init
from jaxnn._backend.cpu.dense import matmul
from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import checks, value_checks
from jaxnn._core.arrays import as_array, broadcast_add, common_float_dtype
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    AnyArray,
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    ParamDict,
    Params,
    Shape,
    State,
)
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context, check_has_feature_axis
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import apply_per_time_step


@api_boundary
def init_dense(
    key: Array,
    in_features: int | np.integer,
    out_features: int | np.integer,
    *,
    weight_init: WeightInit = "he_normal",
    use_bias: bool = True,
    dtype: DTypeLike | None = None,
) -> dict[str, Array]:
    """Creates the params of `dense`.

    Args:
        key: A random key.
        in_features: The number of input features.
        out_features: The number of output features.
        weight_init: How to sample the initial weight, in one of three forms.

            - A name: `"he_normal"`, `"he_uniform"`, `"glorot_normal"`, `"glorot_uniform"`,
              `"lecun_normal"`, `"orthogonal"`, `"zeros"`, `"small_uniform"` (uniform on [0, 0.01))
              or `"small_normal"` (0.01 times a standard normal).
            - A pair `(name, scale)`, such as `("orthogonal", 0.01)`, which multiplies the weight by
              `scale`. Three more names are valid only in a pair: `"normal"`, `"uniform"` (on
              [-1, 1)) and `"truncated_normal"` (a standard normal restricted to [-2, 2]).
            - A function `(key, shape, dtype)`, such as `jax.nn.initializers.lecun_uniform()`. A
              model that holds a function cannot be saved.
        use_bias: Whether to include a bias, which starts at zero.
        dtype: The floating-point dtype of the params. None uses JAX's default.

    Returns:
        A dict with `weight` of shape `(in_features, out_features)` and, if `use_bias`, `bias` of
        shape `(out_features,)`.

    >>> params = init_dense(jax.random.key(0), 2, 3)
    >>> params["weight"].shape, params["bias"].shape
    ((2, 3), (3,))
    """
    shape = checks.integer("in_features", in_features), checks.integer("out_features", out_features)
    weight_init = initializers.check_weight_init(weight_init)
    dtype = _check_float_dtype(dtype)
    use_bias = checks.flag("use_bias", use_bias)
    return init_weight_and_bias(key, shape, weight_init, use_bias, dtype)


@overload
def dense(params: ParamDict, x: ArrayLike) -> Array: ...
@overload
def dense(params: ParamDict, x: Padded) -> Padded: ...
@jit_eager_calls(2)
def dense(params: ParamDict, x: ArrayLike | Padded) -> Array | Padded:
    """Applies `x @ weight + bias` along the last axis.

    Args:
        params: `weight` of shape `(in, out)` and, optionally, `bias` of shape `(out,)`.
        x: An array or a `Padded` of shape `(..., in)`.

    Returns:
        Outputs of shape `(..., out)`, as a `Padded` if `x` is a `Padded`.

    >>> params = {"weight": [[1.0], [2.0]], "bias": [0.5]}
    >>> dense(params, [[3.0, 4.0]]).tolist()  # 3 * 1 + 4 * 2 + 0.5
    [[11.5]]
    """
    if isinstance(x, Padded):
        return apply_per_time_step(functools.partial(dense, params), x)
    x, weight, bias = _check_arguments(params, x)
    return add_bias(matmul(x, weight), bias)


class Dense(Layer):
    """A fully connected layer, `x @ weight + bias`.

    It maps `(..., in_features)` to `(..., out_features)`. Its params are `weight` of shape
    `(in_features, out_features)` and `bias` of shape `(out_features,)`.

    Args:
        in_features: The number of input features.
        out_features: The number of output features.
        weight_init: The weight's initializer, as in `init_dense`.
        use_bias: Whether to add a bias, which starts at zero.

    Raises:
        ValueError: The last axis of the inputs does not have size `in_features`.

    >>> layer = Dense(2, 3)
    >>> params = layer.init(jax.random.key(0))
    >>> layer.apply(params, np.ones((5, 2))).shape
    (5, 3)
    """

    in_features: int
    out_features: int
    _: KW_ONLY
    weight_init: WeightInit = "he_normal"
    use_bias: bool = True

    def __post_init__(self) -> None:
        # A layer is a frozen dataclass, so the checked values are stored with `set_fields`.
        set_fields(self, weight_init=initializers.check_weight_init(self.weight_init))
        check_integer_fields(self, "in_features", "out_features")
        set_fields(self, use_bias=checks.flag("use_bias", self.use_bias))

    def init(self, key: Array) -> Params:
        sizes = self.in_features, self.out_features
        return init_dense(key, *sizes, weight_init=self.weight_init, use_bias=self.use_bias)

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # Examples and time steps are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # Raises for padded sequences of shape `(batch, time)`, whose last axis is not features.
        check_has_feature_axis(x, context)
        return dense(params, x), state

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that `apply` runs on inputs: integers must be exact in float32."""
        return value_checks.feature_rule(x)


def init_weight_and_bias(
    key: Array, shape: Shape, weight_init: WeightInit, use_bias: bool, dtype: DTypeLike = float
) -> dict[str, Array]:
    """Creates a random `weight` of this shape and, if `use_bias`, a `bias` of `shape[-1]` zeros."""
    weight = initializers.init_weight(weight_init, checks.random_key(key), shape, dtype)
    if not use_bias:
        return {"weight": weight}
    return {"weight": weight, "bias": fast_init.zeros_on_same_device(weight, shape[-1])}


def add_bias(y: Array, bias: Array | None) -> Array:
    """Returns `y + bias`, or `y` if there is no bias. The bias's gradient is summed in float32."""
    if bias is None:
        return y
    checks.shape("bias", bias.shape, y.shape[-1:])
    return broadcast_add(y, bias)


def promote_dense_arguments(params: ParamDict, x: Array) -> tuple[Array, Array, Array | None]:
    """Returns `(x, weight, bias)`, promoted to a common floating-point dtype."""
    arrays = {name: as_array(name, value) for name, value in params.items()}
    dtype = common_float_dtype(x, *arrays.values())
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    return value_checks.as_float(x, dtype), arrays["weight"], arrays.get("bias")


def _check_arguments(params: ParamDict, x: ArrayLike) -> tuple[Array, Array, Array | None]:
    """Checks the arguments of `dense`, and returns `(x, weight, bias)` in a common dtype."""
    checks.dict_keys("params", params, ["weight"], optional=["bias"])
    x, weight, bias = promote_dense_arguments(params, value_checks.as_features(x))
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape (in, out), but has shape {weight.shape}.")
    checks.feature_count(x.shape, weight.shape[0])
    return x, weight, bias


def _check_float_dtype(dtype: DTypeLike | None) -> DTypeLike:
    """Returns `dtype`, or JAX's default float for None. Raises if it is not floating-point."""
    if dtype is None:
        return jnp.result_type(float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, but got {dtype!r}.")
    return dtype
