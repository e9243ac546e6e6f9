"""Runs a layer on further steps of a sequence, with what it carried from the steps before.

A layer that mixes steps has an `advance` of its own. Any other just runs its `forward`, in which
the hook `CarryHook` hands each part its carry. That is right only if the layer's own code computes
each step alone, which must be declared or proven.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxnn._core.arrays import append_axes, has_same_leaves
from jaxnn._core.errors import NotCausalError
from jaxnn._core.types import AnyLayer, Inputs, OutputsAndState, Params, PartName, PyTree, State
from jaxnn._model import stepwise_proof
from jaxnn._model.call import LayerCall, Proceed, forward, run_part
from jaxnn._model.carries import (
    PartCarries,
    PositionCounter,
    position_key,
    split_position,
    with_position,
)
from jaxnn._model.context import Context
from jaxnn._model.structure import (
    overrides_advance,
    parts_of,
    runs_user_code,
    short_name,
    traits_of,
    unedited,
)


@dataclasses.dataclass(frozen=True, eq=False)
class CarryHook:
    """A hook that advances each part of one container, and gathers the parts' new carries."""

    carries: PartCarries | None = None  # None: nothing may carry here.
    call: LayerCall | None = None  # That of the container.
    wrappers: int = -1  # How many layers around the container have its path.
    is_checked: bool = False  # Whether the caller compares the outputs with a full pass.
    level: object = dataclasses.field(default_factory=get_opaque_trace_state)

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        carries = self.carries if self.level == get_opaque_trace_state() else None
        old = carries.take(call.name) if carries else None
        if call.context._find_hook(stepwise_proof.WholeInputHook):
            y = new = _whole_outputs(call, proceed, old)
        else:
            y, new = self._advanced(call, proceed, old)
        if carries:
            carries.new[call.name].append(new)
        elif jax.tree.leaves(new):
            raise NotCausalError(
                "its carry would be lost, since it runs under scan, vmap or jit, or within a "
                "layer's own advance. Override advance, and call the part's advance from there."
            )
        return y, call.state

    def _advanced(self, call: LayerCall, proceed: Proceed, carry: PyTree) -> tuple[Inputs, PyTree]:
        wrappers = self.wrappers + 1 if call.name is None else 0
        earlier, carry = split_position(carry, position_key(wrappers))
        layer, position, new = call.layer, PositionCounter(earlier, call.x), []
        context = call.context._with_hook(CarryHook(None, call, wrappers, self.is_checked))

        def step(params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
            method = type(layer).advance if overrides_advance(layer) else advance_with_forward
            y, new_carry = method(layer, params, state, carry, x, context)
            new.append(new_carry)
            return y, state

        context = dataclasses.replace(context, _position=position)
        y, _ = proceed(call._replace(context=context, method=step))
        if not position.is_read:
            return y, new[0]
        return y, with_position(new[0], position_key(wrappers), position.after(y))


class NoRestarts:
    """A hook that only says that no row's carry has been zeroed, which spares copying it."""

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        return proceed(call)


def advance_part(
    part: AnyLayer, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
) -> tuple[Inputs, PyTree]:
    """Advances a model, or the part of a container that hands out the carries itself."""
    carries, outer = PartCarries(carry, lambda _: 1), context._find_hook(CarryHook) or CarryHook()
    hook = CarryHook(carries, outer.call, outer.wrappers, outer.is_checked)
    y, _ = run_part(None, part, params, state, context.padded(x), context._with_hook(hook))
    return context.unpadded(y), carries.new[None][0]


def advance_with_forward(
    layer: AnyLayer, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
) -> tuple[Inputs, PyTree]:
    """What `advance` does unless it is overridden: `forward`, in which each part advances."""
    hook = context._find_hook(CarryHook)
    if hook is None or hook.call is None or unedited(hook.call.layer) is not unedited(layer):
        return advance_part(layer, params, state, carry, x, context)  # The user's code calls it.
    call, traits = hook.call, traits_of(layer)
    is_stepwise = traits is not None and traits.stepwise
    if not is_stepwise and not runs_user_code(layer) and not parts_of(layer):
        raise not_causal_error(layer)
    carries = PartCarries(carry, lambda name: _runs_of_parts(call)[name])
    inner = context._with_hook(CarryHook(carries, call, hook.wrappers, hook.is_checked))
    y, new_state = layer.forward(params, state, x, inner)
    if not has_same_leaves(new_state, state):
        raise ValueError(
            "advance cannot update running statistics. Freeze the layer, use LayerNorm, or leave "
            "out training=True."
        )
    is_known = is_stepwise or hook.is_checked or overrides_advance(layer)
    if not is_known and not stepwise_proof.is_proven_stepwise(call):
        raise NotCausalError(
            f"the code of {short_name(layer)} is not proven to compute each step alone, so its pieces "
            "might differ from its whole. If it does, declare Traits(stepwise=True). If it mixes "
            "steps, give it an advance of its own."
        )
    return y, carries.gathered(list(parts_of(layer)), params)


def not_causal_error(layer: AnyLayer) -> NotCausalError:
    return NotCausalError(
        f"{layer!r} is not causal, so it cannot take a sequence piece by piece. If its inputs are "
        "whole, as an encoder's are, apply it with run.once."
    )


def _whole_outputs(call: LayerCall, proceed: Proceed, kept: PyTree) -> Inputs:
    """For a part that gets its inputs whole. Its outputs are its carry."""
    whole = dataclasses.replace(call.context._without_hook(CarryHook), _position=None)
    return compute_once_per_sequence(
        lambda: proceed(call._replace(context=whole))[0], kept, call.context
    )


def compute_once_per_sequence(
    compute: Callable[[], PyTree], kept: PyTree, context: Context
) -> PyTree:
    """What `compute` gave when each row began. A row whose carry was zeroed begins again."""
    is_new = context.position == 0
    if kept is None:
        return compute()
    if context._find_hook(NoRestarts):
        return kept

    def renewed() -> PyTree:
        return jax.tree.map(
            lambda a, b: jnp.where(append_axes(is_new, a.ndim), a, b), compute(), kept
        )

    return jax.lax.cond(is_new.any(), renewed, lambda: kept)


def _runs_of_parts(call: LayerCall) -> Counter[PartName]:
    """How often a plain `forward` runs each part. A list may be one carry, or one for each run."""
    if not runs_user_code(call.layer) and not hasattr(call.layer, "call"):
        return Counter(list(parts_of(call.layer)))
    counts = Counter[PartName]()

    def count(part: LayerCall, proceed: Proceed) -> OutputsAndState:
        counts[part.name] += 1
        return proceed(part._replace(context=dataclasses.replace(part.context, _hooks=())))

    context = dataclasses.replace(call.context, _hooks=(count,), _position=None)
    jax.eval_shape(lambda: forward(call._replace(context=context)))
    return counts
