"""What the arrays of each layer become within a `LowPrecision`."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.arrays import cast_floats
from jaxnn._core.types import Inputs, OutputsAndState
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.structure import parts_of, runs_user_code, settings_of


@dataclasses.dataclass(frozen=True)
class PrecisionHook:
    """A hook that gives built-in layers 16-bit params and inputs, and the user's code float32.

    The gradient of a broadcast is a sum in the broadcast's own type. Built-in layers make such
    sums in float32 themselves, but nothing says that other code does.
    """

    dtype: str
    is_for_users_code: bool = False  # Whether that runs these calls, and so gets their outputs.

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        y, state = proceed(self._converted(call))
        return padded.upcast_inputs(y) if self.is_for_users_code else y, state

    def _converted(self, call: LayerCall) -> LayerCall:
        layer, params, x, context = call.layer, call.params, call.x, call.context
        if settings_of(layer).float32:
            return call._replace(
                x=padded.upcast_inputs(x), context=context._without_hook(PrecisionHook)
            )
        call = call._replace(
            context=context._with_hook(PrecisionHook(self.dtype, runs_user_code(layer)))
        )
        if runs_user_code(layer):
            return call._replace(x=padded.upcast_inputs(x))
        if parts_of(layer) or _has_wide_integers(x):  # A container's parts convert their own.
            return call
        return call._replace(params=cast_floats(params, self.dtype), x=cast_floats(x, self.dtype))


def _has_wide_integers(x: Inputs) -> bool:
    """Whether 16 bits would merge some of the inputs: bfloat16 counts only to 256."""
    dtypes = (jnp.result_type(leaf) for leaf in jax.tree.leaves(padded.strip_lengths(x)))
    return any(jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize > 1 for dtype in dtypes)
