"""Gives a fused kernel all the derivatives of its plain formula.

cuDNN's attention has one derivative, in reverse mode. Here it is wrapped in a primitive of its own,
whose derivative is a linear operation. Transposed, as `grad` does, that is the kernel's backward
pass. Anything else, such as forward mode or a second derivative, takes the plain formula.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxnn._core.arrays import is_float
from jaxnn._core.jaxprs import AnyJaxpr
from jaxnn._core.types import AnyArray, Array, PyTree

NAME = "jaxnn_kernel"


class Kernel(Protocol):
    """Two ways to one array. The float inputs come first. It must be hashable."""

    def fast(self, *inputs: Array) -> Array: ...

    def plain(self, *inputs: Array) -> Array: ...

    def mapped(self) -> "Kernel":
        """The kernel to use under `vmap`."""


def call(kernel: Kernel, *inputs: Array) -> Array:
    floats = sum(map(is_float, inputs))
    return _Stage(kernel, "value", len(inputs), floats).bind("value", *inputs)[0]


@dataclasses.dataclass(frozen=True)
class _Stage:
    """One of four operations. What `forward` saves is the output, and then the kernel's own.

    | `name`   | Operands                              | Results               |
    | value    | inputs                                | output                |
    | forward  | inputs                                | saved                 |
    | tangent  | inputs, saved, the floats' changes    | the output's change   |
    | backward | inputs, saved, the output's cotangent | the floats' gradients |
    """

    kernel: Kernel
    name: str
    inputs: int
    floats: int
    maps: int = 0  # How many leading axes `vmap` has added to every operand.

    def bind(self, name: str, *operands: Array) -> Sequence[Array]:
        """JAX must find the program among the options, to see that cuDNN needs the devices."""
        stage = dataclasses.replace(self, name=name)
        program = _traced(stage, *map(jax.typeof, operands))
        return _primitive.bind(*operands, stage=stage, program=program)

    def results(self, *operands: Array, is_plain: bool = False) -> Sequence[Array]:
        function = self._plain if is_plain or self.name == "tangent" else self._fast
        for _ in range(self.maps):
            function = jax.vmap(function)
        return function(*operands)

    def _plain(self, *operands: Array) -> Sequence[Array]:
        """It never reads what was saved, and of `forward`'s results it gives only the output."""
        floats, others = operands[: self.floats], operands[self.floats : self.inputs]

        def formula(*floats: Array) -> Array:
            return self.kernel.plain(*floats, *others)

        if self.name == "tangent":
            return [jax.jvp(formula, floats, operands[-self.floats :])[1]]
        if self.name == "backward":
            return list(jax.vjp(formula, *floats)[1](operands[-1]))
        return [formula(*floats)]

    def _fast(self, *operands: Array) -> Sequence[Array]:
        inputs, others = operands[: self.inputs], operands[self.floats : self.inputs]
        if self.name == "value":
            return [self.kernel.fast(*inputs)]
        output, pull_back = jax.vjp(
            lambda *floats: self.kernel.fast(*floats, *others), *inputs[: self.floats]
        )
        leaves, structure = jax.tree.flatten(pull_back)
        known = set(map(id, inputs))
        made = {id(a): a for a in (output, *leaves) if jnp.size(a) and id(a) not in known}
        if self.name == "forward":
            return [output, *(a for a in made.values() if a is not output)]
        # The saved arrays take the place of those just traced, so the compiler leaves those out.
        order = dict.fromkeys([id(output), *made])
        saved = dict(zip(order, operands[self.inputs : -1], strict=True))
        pull_back = jax.tree.unflatten(structure, [saved.get(id(leaf), leaf) for leaf in leaves])
        return list(pull_back(operands[-1]))


@functools.lru_cache(maxsize=256)
def _traced(stage: _Stage, *operands: AnyArray) -> AnyJaxpr:
    return jax.make_jaxpr(stage.results)(*operands)


def _results(*operands: Array, stage: _Stage, program: AnyJaxpr) -> Sequence[Array]:
    return core.jaxpr_as_fun(program)(*operands)


def _jvp(
    operands: Sequence[Array], changes: Sequence[AnyArray], *, stage: _Stage, **_: AnyJaxpr
) -> PyTree:
    moving = [i for i, operand in enumerate(operands) if is_float(operand)]
    changes = [ad.instantiate_zeros(changes[i]) for i in moving]
    if stage.name == "value":
        saved = stage.bind("forward", *operands)
        return saved[:1], stage.bind("tangent", *operands, *saved, *changes)

    def formula(*moved: Array) -> Sequence[Array]:
        given = dict(enumerate(operands)) | dict(zip(moving, moved, strict=True))
        return stage.results(*given.values(), is_plain=True)

    results = stage.bind(stage.name, *operands)
    changes = jax.jvp(formula, [operands[i] for i in moving], changes)[1]
    unread = (ad.Zero(jax.typeof(a).to_tangent_aval()) for a in results[len(changes) :])
    return results, [*changes, *unread]


def _transposed(
    cotangents: Sequence[AnyArray], *operands: AnyArray, stage: _Stage, **_: AnyJaxpr
) -> list[Array | None]:
    """`tangent` and `backward` are linear in their last operands, and each other's transpose."""
    count, other = (stage.floats, "backward") if stage.name == "tangent" else (1, "tangent")
    fixed, linear = operands[:-count], operands[-count:]
    results = stage.bind(other, *fixed, *map(ad.instantiate_zeros, cotangents))
    wanted = map(ad.is_undefined_primal, linear)
    return [None] * len(fixed) + [a if w else None for a, w in zip(results, wanted, strict=True)]


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, stage: _Stage, **_: AnyJaxpr
) -> PyTree:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    operands = [batching.bdim_at_front(operand, axis, size) for operand, axis in pairs]
    mapped = dataclasses.replace(stage, kernel=stage.kernel.mapped(), maps=stage.maps + 1)
    results = mapped.bind(stage.name, *operands)
    return results, [0] * len(results)


_primitive = core.Primitive(NAME)
_primitive.multiple_results = True
_primitive.def_impl(_results)
_primitive.def_abstract_eval(lambda *_, stage, program: program.out_avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_results, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _batched
