"""Runs a model on a sequence one segment at a time, as decoding does.

To "advance" a layer is to run it on the next segment. Between segments, it keeps a "carry", such as
an LSTM's hidden state or a key-value cache. A layer that mixes time steps overrides `Layer.advance`
to update its carry. Any other layer just runs its `forward`, while `CarryHook` gives each of its
sublayers ("parts") the right carry. That is only correct if the layer's own code treats time steps
independently, which it must declare with `Traits(stepwise=True)` or `stepwise_proof.py` must prove.

A hook intercepts each call of a part, and `proceed(call)` makes the call. A row's "position" is the
number of time steps that its earlier segments had.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxnn._core.arrays import append_axes, has_same_leaves
from jaxnn._core.errors import NotCausalError
from jaxnn._core.types import Inputs, OutputsAndState, Params, PartName, PyTree, State
from jaxnn._model import stepwise_proof
from jaxnn._model.call import LayerCall, Proceed, forward, run_part
from jaxnn._model.carries import (
    PartCarries,
    PositionCounter,
    position_key,
    split_position,
    with_position,
)
from jaxnn._model.collector import MarkerHook
from jaxnn._model.context import Context
from jaxnn._model.protocol import LayerLike
from jaxnn._model.structure import (
    original_layer,
    overrides_advance,
    parts_of,
    runs_user_code,
    short_name,
    traits_of,
)


@dataclasses.dataclass(frozen=True, eq=False)
class CarryHook:
    """Wraps the calls of one container's parts, to advance each part and record its new carry.

    Attributes:
        carries: The carries of the container's parts. None where no part may have a carry.
        container_call: The call of the container itself.
        wrapper_depth: How many wrappers directly enclose the container, or -1 outside the model. A
            wrapper shares its carry with its only part, whose name is None.
        is_verified: Whether the caller compares the outputs with a pass over the entire sequence,
            in which case no proof is needed.
        trace_state: JAX's trace state at the container, to detect a part inside a transformation.
    """

    carries: PartCarries | None = None
    container_call: LayerCall | None = None
    wrapper_depth: int = -1
    is_verified: bool = False
    trace_state: object = dataclasses.field(default_factory=get_opaque_trace_state)

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        carries = self.carries if self.trace_state == get_opaque_trace_state() else None
        carry = carries.get(call.name) if carries else None
        if call.context._find_hook(stepwise_proof.WholeInputHook):
            y = new_carry = _run_once(call, proceed, carry)
        else:
            y, new_carry = self._advance(call, proceed, carry)
        if carries:
            carries.new[call.name].append(new_carry)
        elif jax.tree.leaves(new_carry):
            raise NotCausalError(
                "this sublayer's carry would be lost, since it runs under scan, vmap or jit, or "
                "within a layer's own advance(). Override advance() in the container, and call the "
                "sublayer's advance() from there."
            )
        return y, call.state

    def _advance(self, call: LayerCall, proceed: Proceed, carry: PyTree) -> tuple[Inputs, PyTree]:
        """Advances one part. If the part reads its position, the position joins its carry."""
        depth = self.wrapper_depth + 1 if call.name is None else 0
        start, carry = split_position(carry, position_key(depth))
        layer, position, new_carries = call.layer, PositionCounter(start, call.x), []
        context = call.context._with_hook(CarryHook(None, call, depth, self.is_verified))

        def run(params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
            method = type(layer).advance if overrides_advance(layer) else advance_with_forward
            y, new_carry = method(layer, params, state, carry, x, context)
            new_carries.append(new_carry)  # Hooks pass on only the outputs and the state.
            return y, state

        context = dataclasses.replace(context, _position=position)
        y, _ = proceed(call._replace(context=context, method=run))
        if not position.is_read:
            return y, new_carries[0]
        return y, with_position(new_carries[0], position_key(depth), position.next_position(y))


class NoRestarts(MarkerHook):
    """Marks a call in which no row starts a new sequence, so `run.once` recomputes nothing."""


def advance_part(
    part: LayerLike, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
) -> tuple[Inputs, PyTree]:
    """Advances an entire model, or one part of a container that manages carries itself."""
    carries = PartCarries(carry, count_calls=lambda _: 1)  # One part, named None, is called once.
    outer = context._find_hook(CarryHook) or CarryHook()
    hook = CarryHook(carries, outer.container_call, outer.wrapper_depth, outer.is_verified)
    y, _ = run_part(None, part, params, state, context.padded(x), context._with_hook(hook))
    return context.unpadded(y), carries.new[None][0]


def advance_with_forward(
    layer: LayerLike, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
) -> tuple[Inputs, PyTree]:
    """Implements the default `Layer.advance`: runs `forward`, in which each part advances."""
    hook = context._find_hook(CarryHook)
    call = hook.container_call if hook else None
    if hook is None or call is None or original_layer(call.layer) is not original_layer(layer):
        # User code has called `layer.advance` directly, so the hook is not yet set up for it.
        # `original_layer` undoes any replacement of sublayers by `jaxnn.parts`.
        return advance_part(layer, params, state, carry, x, context)
    traits = traits_of(layer)
    is_stepwise = traits is not None and traits.stepwise
    if not is_stepwise and not runs_user_code(layer) and not parts_of(layer):
        raise not_causal_error(layer)
    carries = PartCarries(carry, lambda name: _count_part_calls(call)[name])
    inner = context._with_hook(CarryHook(carries, call, hook.wrapper_depth, hook.is_verified))
    y, new_state = layer.forward(params, state, x, inner)
    if not has_same_leaves(new_state, state):
        raise ValueError(
            "advance() cannot update running statistics. Freeze the layer, use LayerNorm, or "
            "leave out training=True."
        )
    needs_proof = not (is_stepwise or hook.is_verified or overrides_advance(layer))
    if needs_proof and not stepwise_proof.is_proven_stepwise(call):
        raise NotCausalError(
            f"the code of {short_name(layer)} is not proven to treat time steps independently, so "
            "running it on segments might not match running it on the entire sequence. If its "
            "steps are independent, declare Traits(stepwise=True). If it mixes steps, give it an "
            "advance of its own."
        )
    return y, carries.container_carry(list(parts_of(layer)), params)


def not_causal_error(layer: LayerLike) -> NotCausalError:
    return NotCausalError(
        f"{layer!r} is not causal, so it cannot run on a sequence one segment at a time. If it "
        "always gets its entire input, as an encoder does, apply it with run.once."
    )


def _run_once(call: LayerCall, proceed: Proceed, stored: PyTree) -> Inputs:
    """Implements `run.once`, with which a container runs a part such as an encoder only once.

    The part gets its entire input, and its outputs are stored as its carry.
    """
    context = dataclasses.replace(call.context._without_hook(CarryHook), _position=None)
    return compute_once_per_sequence(
        lambda: proceed(call._replace(context=context))[0], stored, call.context
    )


def compute_once_per_sequence(
    compute: Callable[[], PyTree], stored: PyTree, context: Context
) -> PyTree:
    """Returns `compute()` for the rows that start a sequence, and `stored` for the other rows.

    `stored` is the previous call's result, or None in the first call. A row whose carry the user
    has set to zeros starts a new sequence.
    """
    is_starting = context.position == 0
    if stored is None:
        return compute()
    if context._find_hook(NoRestarts):
        return stored

    def update_starting_rows() -> PyTree:
        return jax.tree.map(
            lambda new, old: jnp.where(append_axes(is_starting, new.ndim), new, old),
            compute(),
            stored,
        )

    return jax.lax.cond(is_starting.any(), update_starting_rows, lambda: stored)


def _count_part_calls(call: LayerCall) -> Counter[PartName]:
    """Counts how often the layer's `forward` calls each of its parts."""
    is_composite = hasattr(call.layer, "call")  # A `Composite` runs its parts from `call`.
    if not runs_user_code(call.layer) and not is_composite:
        return Counter(list(parts_of(call.layer)))
    counts = Counter[PartName]()

    def count(part: LayerCall, proceed: Proceed) -> OutputsAndState:
        counts[part.name] += 1
        return proceed(part._replace(context=dataclasses.replace(part.context, _hooks=())))

    context = dataclasses.replace(call.context, _hooks=(count,), _position=None)
    jax.eval_shape(lambda: forward(call._replace(context=context)))
    return counts
