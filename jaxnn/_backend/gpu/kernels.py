"""Makes a fused GPU kernel work under every JAX transformation.

cuDNN's attention supports only one reverse-mode derivative. Here a kernel is wrapped in a new
primitive whose JVP is a linear operation. When `grad` transposes that operation, it becomes the
kernel's fused backward pass. Every other derivative, such as forward mode or a second derivative,
is computed from a reference implementation in ordinary JAX.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxnn._core.arrays import is_float
from jaxnn._core.types import Array, PyTree

PRIMITIVE_NAME = "jaxnn_kernel"
# A kernel puts its rows on an axis of the CUDA grid, which has this limit. Under `vmap`, the mapped
# axes count as rows too.
MAX_ROWS = 65_535

_Mode = Literal["value", "forward", "tangent", "backward"]


class Kernel(Protocol):
    """A hashable pair of implementations of one function. Its float inputs must come first.

    The first axis of the output and of every input indexes rows, which are independent.
    """

    def fused(self, *inputs: Array) -> Array:
        """Runs the fast implementation, which only needs to support `jax.vjp` and `jax.vmap`."""

    def reference(self, *inputs: Array) -> Array:
        """Computes the same result with ordinary JAX operations."""

    def for_vmap(self) -> "Kernel":
        """Returns the kernel to use under `vmap`."""


def call(kernel: Kernel, *inputs: Array) -> Array:
    """Returns `kernel.fused(*inputs)`, in a form that can be differentiated in any way."""
    num_floats = sum(map(is_float, inputs))
    return _Operation(kernel, "value", len(inputs), num_floats).bind("value", *inputs)[0]


@dataclasses.dataclass(frozen=True)
class _Operation:
    """The static parameters of the primitive, which does one of four things, chosen by `mode`.

    | `mode`   | Operands                                  | Results                        |
    |----------|-------------------------------------------|--------------------------------|
    | value    | inputs                                    | output                         |
    | forward  | inputs                                    | residuals                      |
    | tangent  | inputs, residuals, float inputs' tangents | output's tangent               |
    | backward | inputs, residuals, output's cotangent     | float inputs' cotangents       |

    The residuals are the output, followed by the other arrays that the fused backward pass needs.
    """

    kernel: Kernel
    mode: _Mode
    num_inputs: int
    num_floats: int  # The first `num_floats` inputs are floats.
    num_mapped_axes: int = 0  # How many leading axes `vmap` has added to every operand.

    def bind(self, mode: _Mode, *operands: Array) -> Sequence[Array]:
        """Applies the primitive to `operands`, with the same kernel but in the given `mode`."""
        operation = dataclasses.replace(self, mode=mode)
        # JAX searches the jaxprs among a primitive's params for calls that need the device list
        # for lowering, as cuDNN's does. So the traced `body` is passed as a param.
        body = _trace(operation, *map(jax.typeof, operands))
        return _primitive.bind(*operands, operation=operation, body=body)

    def compute(self, *operands: Array, use_reference: bool = False) -> Sequence[Array]:
        """Computes the results for `self.mode`. The mode "tangent" always uses the reference."""
        if use_reference or self.mode == "tangent":
            function = self._compute_reference
        else:
            function = self._compute_fused
        for axis in reversed(range(self.num_mapped_axes)):
            inner_rows = math.prod(operands[0].shape[axis + 1 : self.num_mapped_axes + 1])
            max_size = max(1, MAX_ROWS // max(1, inner_rows))
            function = functools.partial(_call_in_slices, jax.vmap(function), max_size)
        return function(*operands)

    def _compute_reference(self, *operands: Array) -> Sequence[Array]:
        """Uses `kernel.reference`, which needs no residuals. So "forward" gives only the output."""
        floats, others = operands[: self.num_floats], operands[self.num_floats : self.num_inputs]

        def reference(*floats: Array) -> Array:
            return self.kernel.reference(*floats, *others)

        if self.mode == "tangent":
            return [jax.jvp(reference, floats, operands[-self.num_floats :])[1]]
        if self.mode == "backward":
            _, vjp = jax.vjp(reference, *floats)
            return list(vjp(operands[-1]))
        return [reference(*floats)]

    def _compute_fused(self, *operands: Array) -> Sequence[Array]:
        inputs = operands[: self.num_inputs]
        fused = functools.partial(_call_in_slices, self.kernel.fused, MAX_ROWS)
        if self.mode == "value":
            return [fused(*inputs)]
        floats, others = inputs[: self.num_floats], inputs[self.num_floats :]
        output, vjp = jax.vjp(lambda *floats: fused(*floats, *others), *floats)
        # `vjp` is a pytree, whose leaves are the arrays that the backward pass reads.
        leaves, treedef = jax.tree.flatten(vjp)
        # Keying by `id` drops duplicates. The inputs are left out, since they are operands anyway.
        input_ids = set(map(id, inputs))
        residuals = {id(a): a for a in (output, *leaves) if jnp.size(a) and id(a) not in input_ids}
        if self.mode == "forward":
            return [output, *(a for a in residuals.values() if a is not output)]
        # The residuals among the operands replace those that were just traced. The forward pass
        # above is then dead code, which the compiler removes.
        residual_ids = dict.fromkeys([id(output), *residuals])
        saved = dict(zip(residual_ids, operands[self.num_inputs : -1], strict=True))
        vjp = jax.tree.unflatten(treedef, [saved.get(id(leaf), leaf) for leaf in leaves])
        return list(vjp(operands[-1]))


def _call_in_slices(function: Callable[..., PyTree], max_size: int, *operands: Array) -> PyTree:
    """Calls `function` on slices of at most `max_size` along the first axis, and joins them."""
    size = len(operands[0])
    if size <= max_size:
        return function(*operands)
    results = [
        function(*(operand[start : start + max_size] for operand in operands))
        for start in range(0, size, max_size)
    ]
    return jax.tree.map(lambda *slices: jnp.concatenate(slices), *results)


@functools.lru_cache(maxsize=256)
def _trace(operation: _Operation, *abstract_operands: object) -> core.ClosedJaxpr:
    return jax.make_jaxpr(operation.compute)(*abstract_operands)


def _impl(*operands: Array, operation: _Operation, body: core.ClosedJaxpr) -> Sequence[Array]:
    return core.jaxpr_as_fun(body)(*operands)


def _jvp_rule(
    operands: Sequence[Array], tangents: Sequence[Any], *, operation: _Operation, **_: object
) -> PyTree:
    float_indices = [i for i, operand in enumerate(operands) if is_float(operand)]
    tangents = [ad.instantiate_zeros(tangents[i]) for i in float_indices]
    if operation.mode == "value":
        residuals = operation.bind("forward", *operands)
        return residuals[:1], operation.bind("tangent", *operands, *residuals, *tangents)

    # Any other mode is already part of a derivative, so this is a higher derivative.
    def reference(*floats: Array) -> Sequence[Array]:
        all_operands = list(operands)
        for i, value in zip(float_indices, floats, strict=True):
            all_operands[i] = value
        return operation.compute(*all_operands, use_reference=True)

    results = operation.bind(operation.mode, *operands)
    result_tangents = jax.jvp(reference, [operands[i] for i in float_indices], tangents)[1]
    # The reference never reads the residuals that follow the output, so their tangents can be zero.
    zeros = (ad.Zero(jax.typeof(a).to_tangent_aval()) for a in results[len(result_tangents) :])
    return results, [*result_tangents, *zeros]


def _transpose_rule(
    cotangents: Sequence[Any], *operands: Any, operation: _Operation, **_: object
) -> list[Array | None]:
    """Turns the mode "tangent" into "backward", or the reverse.

    Both are linear in their last operands, and each is the transpose of the other.
    """
    is_tangent = operation.mode == "tangent"
    num_linear = operation.num_floats if is_tangent else 1
    nonlinear, linear = operands[:-num_linear], operands[-num_linear:]
    results = operation.bind(
        "backward" if is_tangent else "tangent", *nonlinear, *map(ad.instantiate_zeros, cotangents)
    )
    linear_cotangents = [
        result if ad.is_undefined_primal(operand) else None
        for result, operand in zip(results, linear, strict=True)
    ]
    return [None] * len(nonlinear) + linear_cotangents


def _batching_rule(
    operands: Sequence[Array], axes: Sequence[int | None], *, operation: _Operation, **_: object
) -> PyTree:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    operands = [batching.bdim_at_front(operand, axis, size) for operand, axis in pairs]
    mapped = dataclasses.replace(
        operation, kernel=operation.kernel.for_vmap(), num_mapped_axes=operation.num_mapped_axes + 1
    )
    results = mapped.bind(operation.mode, *operands)
    return results, [0] * len(results)


_primitive = core.Primitive(PRIMITIVE_NAME)
_primitive.multiple_results = True
_primitive.def_impl(_impl)
_primitive.def_abstract_eval(lambda *_, operation, body: body.out_avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_impl, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp_rule
ad.primitive_transposes[_primitive] = _transpose_rule
batching.primitive_batchers[_primitive] = _batching_rule
