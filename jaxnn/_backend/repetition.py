"""Runs the identical blocks of a `jaxnn.Repeat` layer, such as a transformer's, as a `lax.scan`.

There are two choices: whether to unroll the loop over the blocks, and which activations to save for
the backward pass. By default JAX saves nearly every intermediate array of every block. A CPU takes
longer to write those to memory than to recompute the cheap ones, and an accelerator may not have
the memory for them.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.extend import core

from jaxnn._backend import tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import kernels as gpu_kernels
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._backend.tuning import KernelOptions
from jaxnn._backend.varying import vary_along, varying_axes
from jaxnn._core import jaxprs
from jaxnn._core.arrays import has_same_leaves, total_size
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import PyTree

Block = Callable[..., PyTree]  # The body of a `lax.scan`.
# Users see these strings when they print a `jaxnn.Plan`.
LoopKind = Literal[
    "unrolled", "a loop", "a loop that saves matmul outputs", "a loop that saves block inputs"
]
# The `jax.named_scope` by which the cost model (`_engine/cost.py`) finds the loop in a jaxpr.
SCOPE = "jaxnn_blocks"

# The primitives that a CPU recomputes. Data movement means reshapes, slices, casts and the like.
_CHEAP_PRIMITIVES = jaxprs.DATA_MOVEMENT_PRIMITIVES | {
    *("add", "add_any", "sub", "mul", "div", "neg", "max", "min", "select_n", "abs", "sign"),
    *("square", "integer_pow", "sqrt", "rsqrt", "exp", "logistic", "tanh", "erf", "erfc"),
    *("split", "concatenate", "pad", "iota"),
}


def choose_loop(
    num_blocks: int, input_elements: int, *, training: bool, kernels: KernelOptions
) -> tuple[LoopKind, str]:
    """Returns how to run blocks whose input has `input_elements` elements, and the reason.

    `kernels.keep` says which activations there is memory to save: "all", "products" (the outputs
    of matmuls), or only each block's input. `kernels.cpu` is None if the platform is unknown.
    """
    if training and kernels.keep != "all":
        reason = "the backward pass recomputes everything else, to save memory"
        if kernels.keep == "products":
            return "a loop that saves matmul outputs", reason
        return "a loop that saves block inputs", reason
    if num_blocks <= tuning.MAX_ALWAYS_UNROLLED_BLOCKS:
        limit = tuning.MAX_ALWAYS_UNROLLED_BLOCKS
        return "unrolled", f"a loop gains nothing for up to {limit} blocks"
    rules = cpu_rules if kernels.cpu else gpu_rules
    if training and rules.should_unroll_blocks(input_elements, num_blocks):
        return "unrolled", "a loop would copy every activation that the backward pass needs"
    if training and kernels.cpu and cpu_rules.should_recompute_blocks(input_elements, num_blocks):
        return "a loop that saves matmul outputs", "the rest is faster to recompute than to store"
    return "a loop", "the block is compiled only once"


def scan(
    block: Block, x: PyTree, stacked: PyTree, *, training: bool, kernels: KernelOptions
) -> PyTree:
    """Computes `jax.lax.scan(block, x, stacked)` in the way that `choose_loop` picks."""
    num_blocks = len(jax.tree.leaves(stacked)[0])
    x = _vary_like_outputs(block, x, stacked)
    inputs = jax.tree.leaves(x)
    # Plain mode turns optimizations off. It applies under `jaxnn.plain()` and to symbolic shapes.
    if in_plain_mode() or any(map(in_plain_mode, inputs)):
        unroll = num_blocks <= tuning.MAX_ALWAYS_UNROLLED_BLOCKS
        with jax.named_scope(SCOPE):
            return jax.lax.scan(block, x, stacked, unroll=unroll)

    def choose(cpu: bool) -> LoopKind:
        options = kernels._replace(cpu=cpu)
        return choose_loop(num_blocks, total_size(inputs), training=training, kernels=options)[0]

    def run(cpu: bool) -> PyTree:
        kind, body = choose(cpu), block
        if kind == "a loop that saves matmul outputs":
            policy = _is_expensive if cpu else is_matmul
            body = _checkpoint(block, policy, even_if_recurrent=not cpu)
        elif kind == "a loop that saves block inputs":
            body = _checkpoint(block, policy=None, even_if_recurrent=True)
        return jax.lax.scan(body, x, stacked, unroll=kind == "unrolled")

    # If the platform is unknown but makes no difference, one trace serves for all platforms.
    is_same_everywhere = kernels.cpu is None and choose(cpu=True) == choose(cpu=False)
    return tuning.for_platform(run, False if is_same_everywhere else kernels.cpu)


def _vary_like_outputs(block: Block, x: PyTree, stacked: PyTree) -> PyTree:
    """Under `shard_map`, declares `x` as varying along the mesh axes that the block's outputs do.

    Only a trace can tell which those are. A block with sharded params may sum over the devices.
    """
    mesh_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    inputs, treedef = jax.tree.flatten(x)
    if all(varying_axes(array) == mesh_axes for array in inputs):  # Also outside `shard_map`.
        return x
    output_axes: list[frozenset[str]] = []

    def trace_first_block(x: PyTree, stacked: PyTree) -> None:
        y, _ = block(x, jax.tree.map(lambda array: array[0], stacked))
        output_axes[:] = map(varying_axes, jax.tree.leaves(y))

    jax.make_jaxpr(trace_first_block)(x, stacked)
    cast = jax.tree.unflatten(treedef, map(vary_along, output_axes, inputs))
    return x if has_same_leaves(cast, x) else _vary_like_outputs(block, cast, stacked)


def _checkpoint(
    block: Block, policy: Callable[..., bool] | None, *, even_if_recurrent: bool
) -> Block:
    """Wraps `block` in `jax.checkpoint`, unless recomputing the block would do harm.

    A block with side effects is never wrapped, because a print must happen only once. A block with
    a recurrent layer is wrapped only if `even_if_recurrent`, because running all its time steps
    again costs more time than it saves.
    """

    def run(*arguments: PyTree) -> PyTree:
        jaxpr, output_shapes = jax.make_jaxpr(block, return_shape=True)(*arguments)
        compute = core.jaxpr_as_fun(jaxpr)
        is_recurrent = any(
            _is_scan_with_carry(equation) for equation, _ in jaxprs.walk_equations(jaxpr)
        )
        if (even_if_recurrent or not is_recurrent) and not jaxpr.effects:
            compute = jax.checkpoint(compute, prevent_cse=False, policy=policy)
        outputs = compute(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return run


def _is_scan_with_carry(equation: jaxprs.Equation) -> bool:
    """Returns True for a scan such as a recurrent layer's, and False for one from `lax.map`."""
    return equation.primitive.name == "scan" and jaxprs.num_carry(equation) > 0


def _is_expensive(primitive: core.Primitive, *_: object, **__: object) -> bool:
    """A `jax.checkpoint` policy that saves all outputs except those of `_CHEAP_PRIMITIVES`."""
    return primitive.name not in _CHEAP_PRIMITIVES


def is_matmul(primitive: core.Primitive, *_: object, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves the outputs of matmuls, convs and fused attention.

    Matmuls with batch dimensions are not saved: attention's scores are among them, and grow
    quadratically with the sequence length.
    """
    if primitive.name != "dot_general":
        return primitive.name in ("conv_general_dilated", gpu_kernels.PRIMITIVE_NAME)
    _, (batch_dimensions, _) = params["dimension_numbers"]
    return not batch_dimensions
