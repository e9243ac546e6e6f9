"""The dense layer."""

import functools
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxnn._backend.cpu import fast_init
from jaxnn._backend.cpu.dense import matmul
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import as_array, broadcast_add, common_float_dtype
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, Shape, State
from jaxnn._model.context import Context, require_features
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._initializers import WeightInit, draw
from jaxnn.layers._sequences import over_features


def init_dense(
    key: Array,
    in_features: int,
    out_features: int,
    *,
    weight_init: WeightInit = "he_normal",
    use_bias: bool = True,
    dtype: DTypeLike | None = None,
) -> Params:
    """Makes the parameters of `dense`.

    Args:
        key: A random key.
        in_features: The width of the inputs.
        out_features: The width of the outputs.
        weight_init: `he_normal`, `he_uniform`, `glorot_normal`, `glorot_uniform`, `lecun_normal`,
            `small_uniform` (uniform on [0, 0.01)), `small_normal` (0.01 times standard normal),
            `orthogonal` or `zeros`. A pair such as `("orthogonal", 0.01)` multiplies by its number.
            Only in a pair there are also `normal`, `truncated_normal`, which is a standard normal
            within -2 and 2, and `uniform`, from -1 to 1.
        use_bias: Whether to include a bias, which starts at zero.
        dtype: A float type. None is JAX's default.

    Returns:
        `weight` of shape `(in, out)` and, optionally, `bias` of shape `(out,)`.

    >>> init_dense(jax.random.key(0), 2, 3)["weight"].shape
    (2, 3)
    """
    shape = checks.count("in_features", in_features), checks.count("out_features", out_features)
    weight_init = initializers.checked(weight_init)
    dtype = jnp.result_type(float) if dtype is None else dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, but got {dtype!r}.")
    return weight_and_bias(key, shape, weight_init, checks.flag("use_bias", use_bias), dtype)


def weight_and_bias(
    key: Array, shape: Shape, weight_init: WeightInit, use_bias: bool, dtype: DTypeLike = float
) -> Params:
    weight = draw(weight_init, checks.random_key(key), shape, dtype)
    return {"weight": weight} | (
        {"bias": fast_init.zeros_on_same_device(weight, shape[-1])} if use_bias else {}
    )


def with_bias(y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    checks.shape("bias", bias.shape, y.shape[-1:])
    return broadcast_add(y, bias)


def dense_operands(params: Params, x: Array) -> tuple[Array, Array, Array | None]:
    """The inputs, weight and bias in one float type."""
    arrays = {name: as_array(name, value) for name, value in params.items()}
    dtype = common_float_dtype(x, *arrays.values())
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    return value_checks.as_float(x, dtype), arrays["weight"], arrays.get("bias")


def dense(params: Params, x: Inputs) -> Inputs:
    """Applies `x @ weight + bias` along the last axis.

    Args:
        params: `weight` of shape `(in, out)` and, optionally, `bias` of shape `(out,)`.
        x: An array or a `Padded` of shape `(..., in)`.

    Returns:
        Outputs of shape `(..., out)`.

    >>> dense({"weight": [[1.0], [2.0]], "bias": [0.5]}, [[3.0, 4.0]]).tolist()
    [[11.5]]
    """
    if padded.is_padded(x):
        return over_features(functools.partial(dense, params), x)
    checks.dict_keys("params", params, ["weight"], optional=["bias"])
    x, weight, bias = dense_operands(params, value_checks.as_features(x))
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape (in, out), but has shape {weight.shape}.")
    checks.feature_count(x.shape, weight.shape[0])
    return with_bias(matmul(x, weight), bias)


class Dense(Layer, _built_in=True):
    """`x @ weight + bias`, from `(..., in_features)` to `(..., out_features)`.

    Its params are `weight` of shape `(in_features, out_features)`, and `bias`.

    Args:
        in_features: The width of the inputs.
        out_features: The width of the outputs.
        weight_init: As in `init_dense`.
        use_bias: Whether to add a bias, which starts at zero.

    Raises:
        ValueError: The inputs have another width.

    >>> layer = Dense(2, 3)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 2))).shape
    (5, 3)
    """

    in_features: int
    out_features: int
    _: KW_ONLY
    weight_init: WeightInit = "he_normal"
    use_bias: bool = True

    def __post_init__(self) -> None:
        set_fields(self, weight_init=initializers.checked(self.weight_init))
        check_count_fields(self, "in_features", "out_features")
        set_fields(self, use_bias=checks.flag("use_bias", self.use_bias))

    def init(self, key: Array) -> Params:
        sizes = self.in_features, self.out_features
        return init_dense(key, *sizes, weight_init=self.weight_init, use_bias=self.use_bias)

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        require_features(x, context)
        return dense(params, x), state

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return value_checks.feature_rule(x)
