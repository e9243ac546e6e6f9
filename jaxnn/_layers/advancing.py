"""Runs a layer on further steps of a sequence, with what it carried from the steps before."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import padded
from jaxnn._core.arrays import is_untouched, pad_dims, structs
from jaxnn._core.errors import NotCausal
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs, Params, PyTree, State
from jaxnn._layers import calls
from jaxnn._layers.calls import Call
from jaxnn._layers.carries import PartCarries, Pending, Position, position_key, split_position
from jaxnn._layers.context import Context
from jaxnn._layers.protocol import BUILT_IN_CLASSES, Layer, Name, Outputs
from jaxnn._layers.structure import has_own_advance, parts_of, traits_of, unedited


def advance_layer(
    layer: Layer, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
) -> tuple[Inputs, PyTree]:
    """`calls.run_layer` for further steps. `x` has a `Padded` for each array that has padding."""
    return calls.run_layer(_advancing(Call(layer, params, state, x, context), carry))


def advance_part(
    name: Name,
    part: Layer,
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    context: Context,
) -> tuple[Inputs, PyTree]:
    """`calls.run_part` for a container that hands out its parts' carries itself."""
    return calls.call_part(
        name, part, params, state, x, context, lambda c: calls.run_layer(_advancing(c, carry))
    )


def _advancing(call: Call, carry: PyTree) -> Call:
    """The call whose second result is the new carry."""
    context = dataclasses.replace(call.context, _advancing=True)
    return call._replace(context=context, step=functools.partial(_step, carry))


def _step(carry: PyTree, call: Call, x: Inputs, context: Context) -> tuple[Inputs, PyTree]:
    layer, first = call.layer, padded.entries(call.x)[0]
    key = position_key(context._wrappers)
    earlier, carry = split_position(carry, key)
    position = Position(earlier, padded.plain(first).shape[0])
    context = dataclasses.replace(context, _position=position)
    if has_own_advance(layer):
        y, carry = layer.advance(call.params, call.state, carry, x, context)
    else:
        y, carry = through_forward(layer, call.params, call.state, carry, x, context)
    if not position.is_read:
        return y, carry
    return y, Pending(carry, position.read(), key)


def through_forward(
    layer: Layer, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
) -> tuple[Inputs, PyTree]:
    """What `advance` does unless it is overridden: `forward`, in which each part advances."""
    frame, traits = context._valid_frame(), traits_of(layer)
    if frame is None or unedited(frame.layer) is not unedited(layer):  # The user's code calls it.
        return advance_part(None, layer, params, state, carry, x, context)
    is_built_in = type(unedited(layer)) in BUILT_IN_CLASSES
    if is_built_in and traits is not None and not traits.stepwise:
        raise not_causal(layer)

    def runs_of(name: Name) -> int:
        return 1 if is_built_in else _runs(frame.call, name)

    carries = PartCarries(carry, runs_of)
    y, new_state = layer.forward(params, state, x, dataclasses.replace(context, _carries=carries))
    if not is_untouched(new_state, state):
        raise ValueError(
            "advance cannot update running statistics. Freeze the layer, use LayerNorm, or leave "
            "out training=True."
        )
    return y, carries.gathered(list(parts_of(layer)), params)


def not_causal(layer: Layer) -> NotCausal:
    return NotCausal(
        f"{layer!r} is not causal, so it cannot take a sequence piece by piece. If its inputs are "
        "whole, as an encoder's are, apply it with run.once."
    )


def run_with_carry(name: Name, call: Call, parent: Context) -> Outputs:
    """A part that its container runs with `context.run`, while the container advances."""
    carries, frame = parent._carries, parent._frame
    if carries is not None and frame is not None and frame.level == get_opaque_trace_state():
        y, carry = calls.run_layer(_advancing(call, carries.take(name)))
        carries.new[name].append(carry)
        return y, call.state
    y, carry = calls.run_layer(_advancing(call, None))
    if jax.tree.leaves(carry):
        raise NotCausal(
            "its carry would be lost, since it runs under scan, vmap or jit, or within a layer's "
            "own advance. Override advance, and call the part's advance from there."
        )
    return y, call.state


def run_once(name: Name, call: Call, parent: Context) -> Outputs:
    """A part that gets its inputs whole. Its outputs are its carry."""
    assert parent._carries is not None
    whole = call._replace(context=dataclasses.replace(call.context, _advancing=False))
    y = kept_from_the_start(lambda: calls.run_layer(whole)[0], parent._carries.take(name), parent)
    parent._carries.new[name].append(y)
    return padded.cleaned(y), call.state


def kept_from_the_start(compute: Callable[[], PyTree], kept: PyTree, context: Context) -> PyTree:
    """What `compute` gave when each row began. A row whose carry was zeroed begins again."""
    is_new = context.position == 0
    if kept is None:
        return compute()

    def renewed() -> PyTree:
        return jax.tree.map(lambda a, b: jnp.where(pad_dims(is_new, a.ndim), a, b), compute(), kept)

    return jax.lax.cond(is_new.any(), renewed, lambda: kept)


def _runs(call: Call, name: Name) -> int:
    context = Context(key=structs(call.context.key), training=call.context.training)
    return _counted_runs((call.layer, call.implied), call.params, call.state, call.x, context)[name]


@by_outline
def _counted_runs(
    fixed: tuple[Layer, frozenset[int]], params: Params, state: State, x: Inputs, context: Context
) -> Counter[Name]:
    """How often a plain `forward` runs each of its parts."""
    counts, depth = Counter[Name](), [0]

    def count(call: Call) -> Outputs:
        if not depth[0]:
            counts[call.context._path[-1] if call.context._path else None] += 1
        depth[0] += 1
        result = call.run()
        depth[0] -= 1
        return result

    def forward(params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        context = dataclasses.replace(context, _intercept=count)
        return Call(fixed[0], params, state, x, context, fixed[1]).run()

    jax.eval_shape(forward, params, state, x, context)
    return counts
