"""How the blocks of a `Repeat` run: written out or in a loop, and what their gradient keeps.

JAX would keep nearly every intermediate array of every block. A CPU takes longer to write those to
memory than to work the cheap ones out again, and an accelerator may lack the memory.
"""

from collections.abc import Callable
from typing import Literal

import jax
from jax.extend import core

from jaxnn._backend import tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import kernels as fused
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import jaxprs
from jaxnn._core.arrays import total_size
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import PyTree, Unchecked

Block = Callable[..., PyTree]
Way = Literal["written out", "a loop", "a loop that keeps products", "a loop that keeps inputs"]
SCOPE = "jaxnn_blocks"  # By this name a plan finds the loop in a trace.

_CHEAP = jaxprs.MOVES | {
    *("add", "add_any", "sub", "mul", "div", "neg", "max", "min", "select_n", "abs", "sign"),
    *("square", "integer_pow", "sqrt", "rsqrt", "exp", "logistic", "tanh", "erf", "erfc"),
    *("split", "concatenate", "pad", "iota"),
}


def choose_loop(
    times: int, elements: int, *, training: bool, kernels: KernelOptions
) -> tuple[Way, str]:
    """For blocks whose input has so many elements. With the reason."""
    if training and kernels.keep != "all":
        chosen: Unchecked = f"a loop that keeps {kernels.keep}"
        return chosen, "the gradient works out the rest again, to save memory"
    if times <= tuning.FEW_BLOCKS:
        return "written out", f"a loop gains nothing for up to {tuning.FEW_BLOCKS} blocks"
    if training and kernels.cpu and cpu_rules.recomputes_blocks(elements, times):
        return "a loop that keeps products", "the rest is quicker worked out again than stored"
    if training and not kernels.cpu and gpu_rules.writes_blocks_out(elements, times):
        return "written out", "a loop would copy all that the gradient keeps"
    return "a loop", "it compiles one block for all"


def scan(
    block: Block, x: PyTree, copies: PyTree, *, training: bool, kernels: KernelOptions
) -> PyTree:
    """`jax.lax.scan` of `block`, in the way that suits the device."""
    times, leaves = len(jax.tree.leaves(copies)[0]), jax.tree.leaves(x)
    if in_plain_mode() or any(map(in_plain_mode, leaves)):
        with jax.named_scope(SCOPE):
            return jax.lax.scan(block, x, copies, unroll=times <= tuning.FEW_BLOCKS)

    def way_on(cpu: bool) -> Way:
        return choose_loop(
            times, total_size(leaves), training=training, kernels=kernels._replace(cpu=cpu)
        )[0]

    def run(cpu: bool) -> PyTree:
        chosen, body = way_on(cpu), block
        if chosen == "a loop that keeps products":
            body = _keeping(block, _is_costly if cpu else is_matmul, even_if_it_recurs=not cpu)
        elif chosen == "a loop that keeps inputs":
            body = _keeping(block, None, even_if_it_recurs=True)
        return jax.lax.scan(body, x, copies, unroll=chosen == "written out")

    is_the_same = kernels.cpu is None and way_on(True) == way_on(False)
    return tuning.for_platform(run, False if is_the_same else kernels.cpu)


def _keeping(block: Block, policy: Unchecked, *, even_if_it_recurs: bool) -> Block:
    def run(*arguments: PyTree) -> PyTree:
        program, outline = jax.make_jaxpr(block, return_shape=True)(*arguments)
        compute = core.jaxpr_as_fun(program)
        # A recurrence would have to take all its steps again, which costs more time than it saves.
        recurs = any(_carries_state(equation) for equation, _ in jaxprs.equations(program))
        if (even_if_it_recurs or not recurs) and not program.effects:  # A print must happen once.
            compute = jax.checkpoint(compute, prevent_cse=False, policy=policy)
        results = compute(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outline), results)

    return run


def _carries_state(equation: jaxprs.Equation) -> bool:
    """Whether it is a loop with a result that is not stacked, as a recurrent layer's state."""
    return equation.primitive.name == "scan" and jaxprs.num_carry(equation) > 0


def _is_costly(primitive: Unchecked, *_: object, **__: object) -> bool:
    return primitive.name not in _CHEAP


def is_matmul(primitive: Unchecked, *_: object, **options: Unchecked) -> bool:
    """A policy for `jax.checkpoint`. It leaves out attention's scores, which grow quadratically."""
    if primitive.name != "dot_general":
        return primitive.name in ("conv_general_dilated", fused.NAME)
    return not options["dimension_numbers"][1][0]
