"""Mixed precision: casts the params and inputs of the layers inside a `LowPrecision` wrapper.

A hook is called around every layer call, and runs the layer with `proceed(call)`. The hooks in a
call's `context` apply to the layer's sublayers, which are called its parts.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.arrays import cast_floats
from jaxnn._core.types import Inputs, OutputsAndState
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.structure import inherited_traits, parts_of, runs_user_code


@dataclasses.dataclass(frozen=True)
class PrecisionHook:
    """Wraps each layer call, to give built-in layers 16-bit arrays and user code float32 ones.

    The gradient of a broadcast is a sum in the broadcast's dtype, which is inaccurate in 16 bits.
    Built-in layers compute such sums in float32, but user code cannot be assumed to.

    Attributes:
        dtype: The 16-bit dtype.
        caller_is_user_code: Whether the calling layer is user code, which needs float32 outputs.
    """

    dtype: str
    caller_is_user_code: bool = False

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        y, state = proceed(self._cast_arguments(call))
        return padded.upcast_to_float32(y) if self.caller_is_user_code else y, state

    def _cast_arguments(self, call: LayerCall) -> LayerCall:
        layer, params, x, context = call.layer, call.params, call.x, call.context
        if inherited_traits(layer).float32:  # The layer opts out, for its sublayers too.
            context = context._without_hook(PrecisionHook)
            return call._replace(x=padded.upcast_to_float32(x), context=context)
        hook_for_parts = PrecisionHook(self.dtype, runs_user_code(layer))
        call = call._replace(context=context._with_hook(hook_for_parts))
        if runs_user_code(layer):
            return call._replace(x=padded.upcast_to_float32(x))
        # A container's arrays are cast later, when its sublayers are called.
        if parts_of(layer) or _has_large_integers(x):
            return call
        return call._replace(params=cast_floats(params, self.dtype), x=cast_floats(x, self.dtype))


def _has_large_integers(x: Inputs) -> bool:
    """Whether `x` has integers of over 8 bits. bfloat16 holds integers exactly only up to 256."""
    dtypes = (jnp.result_type(leaf) for leaf in jax.tree.leaves(padded.strip_lengths(x)))
    return any(jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize > 1 for dtype in dtypes)
