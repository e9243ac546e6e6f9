"""The loop over the blocks of a `Repeat`, and what it keeps for its gradient.

JAX would keep nearly every intermediate array of every block, and a CPU takes longer to write those
to memory than to work the cheap ones out again. So only the results of the others are kept.
"""

from collections.abc import Callable

import jax
from jax.extend import core

from jaxnn._backend import tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core import traces
from jaxnn._core.types import PyTree, Unchecked

Block = Callable[..., PyTree]

_CHEAP = traces.MOVES | {
    *("add", "add_any", "sub", "mul", "div", "neg", "max", "min", "select_n", "abs", "sign"),
    *("square", "integer_pow", "sqrt", "rsqrt", "exp", "logistic", "tanh", "erf", "erfc"),
    *("split", "concatenate", "pad", "iota"),
}


def scan(block: Block, x: PyTree, copies: PyTree, *, training: bool, cpu: bool | None) -> PyTree:
    """`jax.lax.scan`. In training on CPU, the gradient may work out parts of `block` again."""
    times = len(jax.tree.leaves(copies)[0])
    if times <= tuning.FEW_BLOCKS:
        return jax.lax.scan(block, x, copies, unroll=True)
    if not (training and cpu_rules.recomputes_blocks(x, times)):
        return jax.lax.scan(block, x, copies)
    return tuning.for_platform(
        lambda cpu: jax.lax.scan(_keeping_little(block) if cpu else block, x, copies), cpu
    )


def _keeping_little(block: Block) -> Block:
    def run(*arguments: PyTree) -> PyTree:
        program, outline = jax.make_jaxpr(block, return_shape=True)(*arguments)
        compute = core.jaxpr_as_fun(program)
        # A recurrence would have to take all its steps again, which costs more than it saves.
        recurs = any(_carries_state(equation) for equation, _ in traces.equations(program))
        if not recurs and not program.effects:  # A callback or a print must happen once.
            compute = jax.checkpoint(compute, prevent_cse=False, policy=_is_worth_keeping)
        results = compute(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outline), results)

    return run


def _carries_state(equation: traces.Equation) -> bool:
    """Whether it is a loop with a result that is not stacked, as a recurrent layer's state."""
    return equation.primitive.name == "scan" and traces.carried_count(equation) > 0


def _is_worth_keeping(primitive: Unchecked, *_: object, **__: object) -> bool:
    return primitive.name not in _CHEAP
