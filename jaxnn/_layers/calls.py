"""One call of a layer: what the engine does before and after `forward`, alike for every layer.

Between layers, a padded sequence travels as a `Padded` with zeros in its padding. `forward` gets
the plain array, with the steps in its context, and its outputs become a `Padded` again.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import dead_rows, padded, sums, traces
from jaxnn._core.arrays import structs
from jaxnn._core.errors import UnknownSteps, naming
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Array, Inputs, Leaf, Params, State, Unchecked
from jaxnn._layers import precision
from jaxnn._layers.carries import Pending
from jaxnn._layers.context import Context
from jaxnn._layers.protocol import BUILT_IN_CLASSES, Layer, Name, Outputs
from jaxnn._layers.steps import Lost, Retrace, Site, StepTracker
from jaxnn._layers.structure import (
    part_label,
    parts_of,
    promises,
    settings_of,
    title,
    traits_of,
    unedited,
)

Forward = Callable[[Unchecked, Params, State, Inputs, Context], Outputs]


class Call(NamedTuple):
    """A layer with all its arguments."""

    layer: Layer
    params: Params
    state: State
    x: Inputs  # With a `Padded` for each array that has steps.
    context: Context
    # In a dict, the entries that came as plain arrays although they have steps, and those whose
    # steps were lost. `forward` gets both as they came.
    implied: frozenset[int] = frozenset()
    lost: frozenset[int] = frozenset()
    method: Forward | None = None  # A base class's `forward`, in the place of the layer's own.
    # In `advance`, what takes the place of `forward`. Its second result is a carry, not a state.
    step: Callable[["Call", Inputs, Context], Outputs] | None = None

    def run(self) -> Outputs:
        """The outputs and new state. The padding still holds what the layer left there."""
        settings = settings_of(self.layer)
        call = _in_precision(self, settings.float32)
        is_narrow = call.context._low or precision.has_narrow_floats((call.params, call.x))
        if is_narrow and type(unedited(self.layer)) not in BUILT_IN_CLASSES:
            y, state = precision.with_wide_sums(lambda: _forward(call), call[1:4])
        else:
            y, state = _forward(call)
        if isinstance(state, Pending):
            return y, state.after(self.x, y)
        return y, self.state if settings.frozen and not self.step else state

    def forward(self, x: Inputs, context: Context) -> Outputs:
        if self.step:
            return self.step(self, x, context)
        method = self.method or type(self.layer).forward
        return method(self.layer, self.params, self.state, x, context)


Intercept = Callable[[Call], Outputs]


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """What the engine knows during one call of `forward`."""

    call: Call
    level: object  # Changes within a transformation, such as `scan`.
    x: Inputs  # As `forward` got it.
    steps: StepTracker
    real_steps: Array | None
    lengths: Leaf
    mask: Array | None  # As `forward` got it, without the padding.
    batch_mask: Array | None  # As it came from the weights.

    @property
    def layer(self) -> Layer:
        return self.call.layer


def run_model(model: Layer, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
    """The whole model on inputs from outside. A row of impossible length gives NaN."""
    y, state = run_layer(Call(model, params, state, padded.cleaned(x), context))
    return padded.poison_bad_lengths(y, x), state


def run_layer(call: Call) -> Outputs:
    context = call.context
    if context.mask is not None and (context._path, call.layer) in context._masked_by_row:
        call = call._replace(context=_masked_by_row(context))
    if context.training and context._path in context._frozen_paths and _has_statistics(call):
        call = call._replace(context=dataclasses.replace(call.context, training=False))
    y, state = context._intercept(call) if context._intercept else call.run()
    return padded.cleaned(y), state


def _has_statistics(call: Call) -> bool:
    return bool(jax.tree.leaves(call.state)) and not parts_of(call.layer)


def run_part(
    name: Name,
    part: Layer,
    params: Params,
    state: State,
    x: Inputs,
    context: Context,
    *,
    once: bool = False,
) -> Outputs:
    """`Context.run`, with the key that `context` has. With `once`, it is `Run.once`."""
    if not context._advancing:
        return call_part(name, part, params, state, x, context, run_layer)
    from jaxnn._layers import advancing  # It is built on this module.

    how = advancing.run_once if once else advancing.run_with_carry
    return call_part(name, part, params, state, x, context, lambda call: how(name, call, context))


def call_part(
    name: Name,
    part: Layer,
    params: Params,
    state: State,
    x: Inputs,
    context: Context,
    run: Callable[[Call], Outputs],
) -> Outputs:
    """Gives a part's inputs their steps and its call a context, and has `run` make that call."""
    frame, part = context._valid_frame(), dict(context._replacements).get(name, part)
    with contextlib.ExitStack() as scopes:
        if name is not None:
            scopes.enter_context(naming(f"{part_label((*context._path, name))}, {title(part)}"))
            scopes.enter_context(jax.named_scope(f"{name}_{type(part).__name__}"))
        call = _with_input_steps(Call(part, params, state, x, context), name)
        y, state = run(call._replace(context=_for_part(context, name, call.x)))
    if frame:
        frame.steps.note(("out of", name), y, complete=padded.has_padding(call.x))
    return y if padded.has_padding(x) else padded.plain(y), state


def tracks_steps(forward: Forward) -> Unchecked:
    """Lets a container follow its arrays' steps even where the user's code calls its `forward`."""

    @functools.wraps(forward)
    def entered(layer: Layer, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        frame = context._valid_frame()
        if frame and unedited(frame.layer) is layer and frame.x is x:  # The engine has called it.
            return forward(layer, params, state, x, context)
        outside = dataclasses.replace(context, real_steps=None, _frame=None, _carries=None)
        call = Call(layer, params, state, context.padded(x), outside, method=forward)
        x, inside = _enter(call)
        y, state = call.forward(x, inside)
        if padded.has_padding(call.x) and inside._frame and _is_forecast(layer):
            y = _tracked_outputs(y, inside._frame)
        return context.unpadded(padded.cleaned(y)), state

    vars(entered)["tracks_steps"] = True
    return entered


def _masked_by_row(context: Context) -> Context:
    mask = None if context.mask is None else dead_rows.any_step(jnp.asarray(context.mask, bool))
    return dataclasses.replace(context, mask=mask)


def _for_part(context: Context, name: Name, x: Inputs) -> Context:
    frame = context._valid_frame()
    part_context = dataclasses.replace(
        context,
        mask=frame.batch_mask if frame and context.mask is frame.mask else context.mask,
        real_steps=None,
        _path=context._path if name is None else (*context._path, name),
        _wrappers=context._wrappers + 1 if name is None else 0,
        _frame=None,
        _position=None,
        _carries=None,
        _replacements=(),
    )
    time_is_gone = context.real_steps is not None and not padded.has_padding(x)
    return _masked_by_row(part_context) if time_is_gone else part_context


def _with_input_steps(call: Call, name: Name) -> Call:
    """Gives each plain array among a part's inputs the steps that it has."""
    frame = call.context._valid_frame()
    if frame is None:
        return call._replace(x=call.context.padded(call.x))
    passed, structure = jax.tree.flatten(call.x, is_leaf=padded.is_padded)
    is_dict = not jax.tree_util.treedef_is_leaf(structure)
    said = promises(call.layer)
    # Padding that nobody can locate is harmless to a part that computes each step alone. Rows with
    # no time axis are harmless too, unless the part takes statistics over them.
    minds = not (said.stepwise and said.rowwise) and (
        said.reads_mask or any(np.ndim(padded.plain(entry)) > 2 for entry in passed)
    )
    entries = frame.steps.attach(("into", name), call.x, find_lost=minds)
    lost = frozenset(i for i, entry in enumerate(entries) if isinstance(entry, Lost))
    if lost and minds and not is_dict:
        raise frame.steps.unknown_steps(entries[0])
    x = jax.tree.unflatten(
        structure, [passed[i] if i in lost else entry for i, entry in enumerate(entries)]
    )
    if not is_dict:
        return call._replace(x=padded.cleaned(x))
    implied = frozenset(
        i
        for i, entry in enumerate(entries)
        if padded.is_padded(entry) and not padded.is_padded(passed[i])
    )
    x = jax.tree.unflatten(
        structure,
        [
            entry if i in implied else padded.cleaned(entry)
            for i, entry in enumerate(padded.entries(x))
        ],
    )
    return call._replace(x=x, implied=implied, lost=lost)


def _in_precision(call: Call, float32: bool) -> Call:
    """Under `LowPrecision`, casts a layer's params and inputs. A container's parts do their own."""
    low = call.context._low
    if low and float32:
        full = dataclasses.replace(call.context, _low=None)
        return call._replace(x=precision.widened(call.x), context=full)
    if not low or parts_of(call.layer) or precision.has_wide_integers(call.x):
        return call
    return call._replace(params=precision.cast(call.params, low), x=precision.cast(call.x, low))


def _enter(call: Call, timeless: frozenset[Site] = frozenset()) -> tuple[Inputs, Context]:
    """The inputs and the context as `forward` gets them."""
    x, context = call.x, call.context
    retrace = None if context._shapes_only else functools.partial(_retrace, call)
    steps, mask, real_steps, lengths = StepTracker(x, retrace, timeless), context.mask, None, None
    if padded.is_padded(x):
        x, real_steps, lengths = x.values, x.real_steps, x.lengths
        mask = mask_over_steps(mask, real_steps)
    elif call.implied or call.lost:
        entries, structure = jax.tree.flatten(x, is_leaf=padded.is_padded)
        for i in call.lost:
            steps.remember(Lost(entries[i]))
        x = jax.tree.unflatten(
            structure, [e.values if i in call.implied else e for i, e in enumerate(entries)]
        )
    frame = Frame(call, get_opaque_trace_state(), x, steps, real_steps, lengths, mask, context.mask)
    return x, dataclasses.replace(context, mask=mask, real_steps=real_steps, _frame=frame)


def mask_over_steps(mask: Array | None, real_steps: Array) -> Array:
    """The mask for padded inputs, whose padding counts in no statistic."""
    if mask is not None and mask.shape[:2] != real_steps.shape:
        mask = dead_rows.any_step(mask)
    return sums.only(real_steps, None if mask is None else mask.astype(bool))


def _forward(call: Call) -> Outputs:
    x, context = _enter(call)
    y, state = call.forward(x, context)
    assert context._frame is not None
    if padded.has_padding(call.x):
        y = _with_output_steps(y, context._frame)
    return y, state


def _is_forecast(layer: Layer) -> bool:
    return getattr(unedited(layer).output_steps, "is_forecast", False)


def _with_output_steps(y: Inputs, frame: Frame) -> Inputs:
    """The layer's own `output_steps` decides. Without one, a container's outputs are tracked."""
    layer, steps, before = frame.layer, frame.steps, frame.real_steps
    is_container = (
        parts_of(layer) or steps.ran_parts or hasattr(unedited(layer).forward, "tracks_steps")
    )
    is_tracked = _is_forecast(layer) and bool(is_container)
    if before is None or padded.has_padding(y):  # output_steps is not about dicts of sequences.
        return _tracked_outputs(y, frame) if is_tracked else y
    if is_tracked and all(steps.recall(array) is not None for array in jax.tree.leaves(y)):
        return _tracked_outputs(y, frame)
    try:
        after = layer.output_steps(before)
    except UnknownSteps:
        return _tracked_outputs(y, frame)
    if after is not before:
        return padded.with_steps(y, after)
    if is_tracked:
        return _tracked_outputs(y, frame)
    if _is_forecast(layer) and traits_of(layer) is None and not steps.goes_by_sizes:
        # Nothing says that it keeps the steps, and its sizes may fit by chance.
        for entry in steps.attach(("output",), y, find_lost=False):
            if not padded.is_padded(entry):
                raise padded.no_such_steps(np.shape(jax.tree.leaves(entry)[0]), before.shape)
    known: Inputs = steps.recall(y)
    is_same = padded.is_padded(known) and known.lengths is frame.lengths
    return known if is_same else padded.with_steps(y, after, frame.lengths)


def _tracked_outputs(y: Inputs, frame: Frame) -> Inputs:
    passed, structure = jax.tree.flatten(y, is_leaf=padded.is_padded)
    has_room = any(np.ndim(padded.plain(entry)) > 2 for entry in passed)
    entries = frame.steps.attach(("output",), y, find_lost=has_room)
    for entry in entries:
        if isinstance(entry, Lost) and entry.array.ndim > 2:
            with naming(f"the outputs of {type(frame.layer).__name__}"):
                raise frame.steps.unknown_steps(entry)
    return jax.tree.unflatten(structure, [e.array if isinstance(e, Lost) else e for e in entries])


def _retrace(call: Call, x: Inputs, timeless: frozenset[Site]) -> Retrace | None:
    mask: Unchecked = call.context.mask
    if mask is not None:
        mask = jax.ShapeDtypeStruct(mask.shape[:1], bool)
    context = Context(
        key=structs(call.context.key),
        training=call.context.training,
        mask=mask,
        _low=call.context._low,
        _shapes_only=True,
    )
    fixed = call.layer, call.method, call.implied, timeless
    return _kept_retrace(fixed, x, call.params, call.state, context)


@by_outline
def _kept_retrace(
    fixed: tuple[Layer, Forward | None, frozenset[int], frozenset[Site]],
    x: Inputs,
    params: Params,
    state: State,
    context: Context,
) -> Retrace | None:
    layer, method, implied, timeless = fixed
    shapes, traced_sites = {}, list[Site]()

    def arrays_seen(x: Inputs, params: Params, state: State, context: Context) -> list[Array]:
        context = dataclasses.replace(context, _intercept=_cut)
        call = Call(layer, params, state, x, context, implied, method=method)
        x, context = _enter(call, timeless)
        assert context._frame is not None
        steps = context._frame.steps
        steps.note(("output",), call.forward(x, context)[0])
        shapes.update({site: np.shape(array) for site, (array, _) in steps.seen.items()})
        traced_sites.extend(site for site, (_, is_here) in steps.seen.items() if is_here)
        return [steps.seen[site][0] for site in traced_sites]

    try:
        program = jax.make_jaxpr(arrays_seen)(x, params, state, context)
    except Exception:  # The code takes only some lengths.
        return None
    is_sequence = jax.tree.leaves(padded.map_padded(lambda _: (True, False), x))
    reached = traces.depends_on(program, [i for i, flag in enumerate(is_sequence) if flag is True])
    unrelated = {
        site for site, is_reached in zip(traced_sites, reached, strict=True) if not is_reached
    }
    return Retrace(shapes, frozenset(shapes.keys() - unrelated))


def _cut(call: Call) -> Outputs:
    """Hides that a part's outputs come from a sequence, if they have no steps."""
    y, state = call.run()
    if padded.has_padding(call.x) and not padded.has_padding(y):
        return jax.tree.map(jnp.zeros_like, y), state
    return y, state
