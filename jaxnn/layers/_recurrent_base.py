"""The code that LSTM and GRU share: params, input checks, one time step and the loop over time.

The carry is the tuple of arrays passed from one time step to the next: `(hidden, cell)` for an LSTM
and `(hidden,)` for a GRU. Users hold the same arrays in a dict. A `Padded` is a batch of padded
sequences with their lengths.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import recurrence
from jaxnn._backend.recurrence import CellState
from jaxnn._backend.varying import vary_along, varying_axes
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import (
    accumulation_dtype,
    as_array,
    common_float_dtype,
    is_float,
    match_dtypes,
    tree_where,
    upcast,
)
from jaxnn._core.padded import Padded
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import (
    Array,
    ArrayLike,
    HasShapeAndDtype,
    Inputs,
    OutputsAndState,
    ParamDict,
    Params,
    PyTree,
    Shape,
    State,
)
from jaxnn._model.advancing import not_causal_error
from jaxnn._model.context import Context
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._dense import add_bias
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import SequenceLayer, real_steps_mask, split_lengths, with_lengths


class RecurrentCell(NamedTuple):
    """One kind of recurrent cell, in the form that `recurrence.scan_cell` loops over.

    Attributes:
        update: Returns the next carry, given the carry and the gates' pre-activations.
        num_gates: The number of gates, whose weights are concatenated along the last axis.
        carry_names: The name of each array in the carry. The first array is also the output.
        bias_names: The keys of the biases in the params.
    """

    update: Callable[[CellState, PyTree], CellState]
    num_gates: int
    carry_names: tuple[str, ...]
    bias_names: tuple[str, ...]

    def param_shapes(self, in_features: int, features: int) -> dict[str, Shape]:
        width = self.num_gates * features
        weights = {"input_weight": (in_features, width), "hidden_weight": (features, width)}
        return {**weights, **dict.fromkeys(self.bias_names, (width,))}

    def preactivations(
        self, params: Params, hidden: Array, x: Array
    ) -> Array | tuple[Array, Array]:
        """Computes the gates' pre-activations. A GRU gets the input and hidden terms separately."""
        matmul = functools.partial(jnp.matmul, preferred_element_type=hidden.dtype)
        from_input = add_bias(matmul(x, params["input_weight"]), upcast(params["bias"]))
        from_hidden = matmul(hidden.astype(x.dtype), params["hidden_weight"])
        if "hidden_bias" not in self.bias_names:
            return from_input + from_hidden
        return from_input, add_bias(from_hidden, upcast(params["hidden_bias"]))

    def step(self, carry: CellState, sums: PyTree, real: Array | None) -> CellState:
        """Takes one time step from the pre-activations. `real` is False for padding."""
        new_carry = self.update(carry, sums)
        if real is None:
            return new_carry
        # Padding leaves the carry unchanged. With `reverse`, the padding comes first, so the carry
        # is still zero at each sequence's last real time step.
        return tree_where(real[:, None], new_carry, carry)


def init_recurrence(
    cell: RecurrentCell, key: Array, in_features: object, features: object, weight_init: WeightInit
) -> dict[str, Array]:
    """Creates random weights and biases of zero for `cell`."""
    keys = jax.random.split(checks.random_key(key))
    weight_init = initializers.check_weight_init(weight_init)
    sizes = checks.integer("in_features", in_features), checks.integer("features", features)
    shapes = cell.param_shapes(*sizes)
    weights = {
        name: initializers.init_weight(weight_init, weight_key, shapes[name], float)
        for name, weight_key in zip(["input_weight", "hidden_weight"], keys, strict=True)
    }
    return weights | {name: jnp.zeros(shapes[name]) for name in cell.bias_names}


def run_time_step(
    cell: RecurrentCell, params: ParamDict, carry: Mapping[str, ArrayLike] | None, x: ArrayLike
) -> tuple[dict[str, Array], Array]:
    """Runs `cell` on one time step, and returns the next carry dict and the output."""
    if padded.is_padded(x) or isinstance(x, Mapping):
        raise TypeError(
            "a cell takes (params, carry, x), where x is an array with one time step, but x is a "
            f"{type(x).__name__}. For entire sequences, use lstm, gru or advance."
        )
    params, x = _promote_arguments(cell, params, value_checks.as_features(x))
    old = _check_carry(cell, params, carry, x)
    state = tuple(array.astype(accumulation_dtype(x)) for array in old)
    new = cell.update(state, cell.preactivations(params, state[0], x))
    # `lax.scan` requires the carry to keep its dtype.
    return dict(zip(cell.carry_names, match_dtypes(new, old), strict=True)), new[0].astype(x.dtype)


def run_recurrence(
    cell: RecurrentCell,
    params: ParamDict,
    x: ArrayLike | Padded,
    reverse: bool,
    carry: Mapping[str, ArrayLike] | None = None,
) -> tuple[Array | Padded, dict[str, Array]]:
    """Runs `cell` over `x`, from `carry` or from zeros. Returns the outputs and the final carry."""
    values, lengths = split_lengths(x, spatial_ndim=1)
    params, values = _promote_arguments(cell, params, values)
    real_steps = real_steps_mask(values, lengths)  # `(batch, time)` booleans, False at padding.
    time_major = values.swapaxes(0, 1)
    one_step = jax.ShapeDtypeStruct((values.shape[0], values.shape[2]), values.dtype)
    state = _check_carry(cell, params, carry, one_step)
    state = tuple(array.astype(accumulation_dtype(values)) for array in state)
    # Under `shard_map`, the params are cast too, so that their gradient is summed over the devices
    # once and not at every time step.
    mesh_axes = varying_axes((params, state, time_major, real_steps))
    params, state, time_major = vary_along(mesh_axes, (params, state, time_major))

    # `jaxnn.plain()` turns optimizations off. `.fun` is the scan without its custom derivative.
    scan = recurrence.scan_cell.fun if in_plain_mode() else recurrence.scan_cell
    reverse = checks.flag("reverse", reverse)
    real_time_major = None if real_steps is None else real_steps.T
    state, y = scan(cell, reverse, params, state, time_major, real_time_major)
    outputs = with_lengths(y.swapaxes(0, 1).astype(values.dtype), lengths)
    return outputs, dict(zip(cell.carry_names, state, strict=True))


def _promote_arguments(
    cell: RecurrentCell, params: ParamDict, x: Array
) -> tuple[dict[str, Array], Array]:
    """Checks the shapes of `params` and `x`, and returns both in their common float dtype."""
    checks.dict_keys("params", params, ["input_weight", "hidden_weight", *cell.bias_names])
    arrays = {name: as_array(name, value) for name, value in params.items()}
    in_features, features = len(arrays["input_weight"]), len(arrays["hidden_weight"])
    for name, shape in cell.param_shapes(in_features, features).items():
        checks.shape(name, arrays[name].shape, shape)
    checks.feature_count(x.shape, in_features)
    dtype = common_float_dtype(x, *arrays.values())
    return {name: a.astype(dtype) for name, a in arrays.items()}, value_checks.as_float(x, dtype)


def _check_carry(
    cell: RecurrentCell, params: Params, carry: Mapping[str, ArrayLike] | None, x: HasShapeAndDtype
) -> CellState:
    """Returns the arrays of a carry dict, or zeros for None. `x` is one time step of the inputs."""
    shape = *x.shape[:-1], len(params["hidden_weight"])
    if carry is None:
        return (jnp.zeros(shape, accumulation_dtype(x)),) * len(cell.carry_names)
    checks.dict_keys("the carry", carry, list(cell.carry_names))
    arrays = tuple(as_array(name, carry[name]) for name in cell.carry_names)
    for name, array in zip(cell.carry_names, arrays, strict=True):
        checks.shape(f"for a time step of shape {x.shape}, carry[{name!r}]", array.shape, shape)
    return tuple(array if is_float(array) else upcast(array) for array in arrays)


class RecurrentLayer(SequenceLayer):
    """The base class of `LSTM` and `GRU`, which differ only in their cell."""

    in_features: int
    features: int
    _: KW_ONLY
    reverse: bool = False
    weight_init: WeightInit = "glorot_uniform"

    def __post_init__(self) -> None:
        check_integer_fields(self, "in_features", "features")
        set_fields(self, reverse=checks.flag("reverse", self.reverse))
        set_fields(self, weight_init=initializers.check_weight_init(self.weight_init))

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        self._reject_hidden_state(state, x)
        # `x` arrives as a plain array. The context attaches any lengths, and removes them again.
        y, _ = run_recurrence(self._get_cell(), params, context.padded(x), self.reverse)
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # `x` holds the next time steps of each sequence. Between calls, the carry is a dict.
        if self.reverse:
            raise not_causal_error(self)
        y, carry = run_recurrence(self._get_cell(), params, context.padded(x), False, carry)
        return context.unpadded(y), carry

    def _get_cell(self) -> RecurrentCell:
        raise NotImplementedError

    def _reject_hidden_state(self, state: State, x: Array | Padded) -> None:
        """Raises if `state`, which is meant for running statistics, looks like a hidden state."""
        batch_shape = np.shape(jax.tree.leaves(x)[0])[:1]
        hidden_shape = *batch_shape, self.features
        looks_hidden = any(np.shape(leaf)[-2:] == hidden_shape for leaf in jax.tree.leaves(state))
        if looks_hidden and not jax.tree.leaves(self.init_state()):
            raise ValueError(
                f"{self!r} starts each sequence from zeros, and would ignore the hidden state "
                "passed as `state`. That argument is for running statistics. "
                "To carry a hidden state between calls, use jaxnn.advance."
            )
