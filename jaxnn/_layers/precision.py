"""What a layer's arrays become under `LowPrecision`, and how its gradient keeps its sums wide."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded, traces
from jaxnn._core.arrays import is_float, is_narrow, widen
from jaxnn._core.types import Array, Inputs, Leaf, PyTree, Unchecked

# The derivative of each of these adds up the copies that it makes of a smaller operand.
_COPYING = frozenset(
    ["broadcast_in_dim", "gather", "tile", "add", "sub", "mul", "div", "max", "min", "pow", "clamp"]
)


def _map_floats(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf) if _is_float(leaf) else leaf, tree)


def _is_float(leaf: Leaf) -> bool:
    return hasattr(leaf, "dtype") and is_float(leaf)


def cast(tree: PyTree, dtype: str) -> PyTree:
    return _map_floats(lambda leaf: jnp.asarray(leaf).astype(dtype), tree)


def widened(tree: PyTree) -> PyTree:
    return _map_floats(lambda leaf: widen(leaf) if is_narrow(leaf) else leaf, tree)


def has_narrow_floats(tree: PyTree) -> bool:
    return any(map(is_narrow, jax.tree.leaves(tree)))


def has_wide_integers(x: Inputs) -> bool:
    """Whether 16 bits would merge some of the inputs: bfloat16 counts only to 256."""
    dtypes = (jnp.result_type(leaf) for leaf in jax.tree.leaves(padded.plain(x)))
    return any(jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize > 1 for dtype in dtypes)


@jax.custom_jvp
def with_derivative_of(value: Array, other: Array) -> Array:
    """`value`, whose derivative is that of `other`."""
    return value


with_derivative_of.defjvp(lambda pair, changes: (with_derivative_of(*pair), changes[1]))


def with_wide_sums(function: Callable[[], PyTree], arguments: PyTree) -> PyTree:
    """`function()`, whose gradient sums in float32 wherever it copies a 16-bit array.

    The gradient of a broadcast is a sum in the broadcast's own type, and in bfloat16 a sum of ones
    stops at 256. So the function is traced, and each such operation is done in float32 and then
    rounded, which gives the same values. The `arguments` that it returns keep their identity.
    """
    passed_in, results = set(map(id, jax.tree.leaves(arguments))), []

    def is_new(leaf: Leaf) -> bool:
        return isinstance(leaf, jax.core.Tracer) and id(leaf) not in passed_in

    def new_arrays() -> list[Array]:
        results.append(function())
        return list(filter(is_new, jax.tree.leaves(results[0])))

    arrays = iter(_evaluate(jax.make_jaxpr(new_arrays)()))
    return jax.tree.map(lambda leaf: next(arrays) if is_new(leaf) else leaf, results[0])


def _evaluate(program: traces.Program, *arguments: Array) -> list[Array]:
    jaxpr = traces.bare(program)
    known = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))
    for equation in jaxpr.eqns:
        results = _apply(equation, traces.read(known, equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return traces.read(known, jaxpr.outvars)


def _apply(equation: traces.Equation, operands: list[Array]) -> Sequence[Array]:
    name, options = equation.primitive.name, equation.params
    if name == "jit":
        return _evaluate(options["jaxpr"], *operands)
    if name == "scan":
        return _scan(equation, operands)
    if name == "remat2":
        return jax.checkpoint(
            lambda *inputs: _evaluate(options["jaxpr"], *inputs),
            prevent_cse=options["prevent_cse"],
            policy=options["policy"],
        )(*operands)
    narrow: Unchecked = equation.outvars[0].aval if name in _COPYING else None
    copies = is_narrow(narrow) and (
        name == "gather" or any(np.shape(operand) != narrow.shape for operand in operands)
    )
    if copies:
        operands = widened(
            [jnp.asarray(a, v.aval.dtype) for a, v in zip(operands, equation.invars, strict=True)]
        )
    results = traces.apply(equation, operands)
    return [results[0].astype(narrow.dtype)] if copies else results


def _scan(equation: traces.Equation, operands: list[Array]) -> list[Array]:
    """Every iteration reads the loop's constants, so their gradient is a sum over iterations."""
    body = equation.params["jaxpr"]

    def unstacked(outer: Sequence[Leaf], inner: Sequence[Leaf]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, traces.bare(body).outvars)
    fixed = unstacked(equation.invars, traces.bare(body).invars) - carried
    constants = widened(operands[:fixed])

    def step(carry: list[Array], x: list[Array]) -> PyTree:
        pairs = zip(constants, operands[:fixed], strict=True)
        inputs = [wide.astype(old.dtype) if is_narrow(old) else old for wide, old in pairs]
        outputs = _evaluate(body, *inputs, *carry, *x)
        return outputs[:carried], outputs[carried:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(
        step, operands[fixed : fixed + carried], operands[fixed + carried :], **options
    )
    return [*carry, *stacked]
