"""The compiled loops that add one token at a time: with a carry, or from the whole prefix."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.compiling import compiled
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core import checks, padded
from jaxnn._core.arrays import call_with_auto_axes, is_traced, upcast
from jaxnn._core.errors import explain_padded_errors
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, Inputs, Params, PyTree, State
from jaxnn._data import batches
from jaxnn._generation.advance import advance_model
from jaxnn._generation.sampling import Sampler
from jaxnn._generation.stops import has_stopped
from jaxnn._model.advancing import NoRestarts
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer


@dataclasses.dataclass(frozen=True)
class Decoder:
    body: Layer
    room: int  # The most steps that the model gets in all. The text has one more.
    gives_probabilities: bool
    is_checked: bool  # Whether the user's code may make a step differ from the full pass.
    takes_padded: bool  # Otherwise all prompts have one length, and the model gets plain ids.
    cpu: bool | None
    process: Callable[[Padded, Array], Array] | None = None

    @property
    def _has_user_code(self) -> bool:
        return self.body._has_user_code or self.process is not None

    def context(self) -> Context:
        return Context(room=self.room, _kernels=KernelOptions(self.cpu))


class Request(NamedTuple):
    params: Params
    state: State
    prompts: Inputs  # A `Padded`.
    steps: AnyArray
    given: dict[str, Inputs] | None
    sampler: Sampler
    stop: Array
    carry: PyTree = None  # Of the text before the prompts.

    def inputs(self, ids: Padded, takes_padded: bool = True) -> Inputs:
        x = ids if takes_padded else ids.values
        return x if self.given is None else self.given | {"ids": x}


class Text(NamedTuple):
    tokens: Padded  # An id of -1 marks logits that were not finite, and ends its row.
    done: AnyArray

    @property
    def last(self) -> Padded:
        """Each row's latest token, as the next step's input."""
        ids = jnp.take_along_axis(self.tokens.values, self.tokens.lengths[:, None] - 1, axis=1)
        return Padded(ids.clip(0), jnp.ones_like(self.tokens.lengths))


def first_text(prompts: Padded, room: int) -> Text:
    return Text(batches.pad_time_axis(prompts, room + 1), np.zeros(len(prompts), bool))


def refuse_broken(ids: AnyArray) -> None:
    if not is_traced(ids) and (broken := np.argwhere(np.asarray(ids) < 0)).size:
        raise FloatingPointError(
            f"the logits for step {broken[0, 1]} of row {broken[0, 0]} are not finite. Look for an "
            "id out of range, a position past max_length, params that are not finite, or a "
            "process that allows no token."
        )


def with_next_token(
    decoder: Decoder, text: Text, logits: Array, request: Request, step: Array
) -> Text:
    so_far = Padded(jnp.asarray(text.tokens.values).clip(0), text.tokens.lengths)
    logits = request.sampler.penalized(upcast(logits), so_far)
    if decoder.process is not None:
        with explain_padded_errors():
            processed = decoder.process(so_far, logits)
        checks.shape("what process gives", np.shape(processed), logits.shape)
        logits = upcast(processed)
    new, lengths = request.sampler.pick(logits, step), text.tokens.lengths
    values = text.tokens.values.at[jnp.arange(len(new)), lengths].set(jnp.where(text.done, 0, new))
    tokens = Padded(values, lengths + (~text.done).astype(jnp.int32))
    return Text(tokens, text.done | (new < 0) | has_stopped(tokens, step + 1, request.stop))


def _as_logits(decoder: Decoder, outputs: Array) -> Array:
    return jnp.log(outputs) if decoder.gives_probabilities else outputs


def carry_before_the_last(decoder: Decoder, request: Request) -> PyTree:
    """Of the prompts without their last tokens. No outputs are used, so no logits are computed."""
    if request.prompts.shape[1] == 1:
        return request.carry
    prompts = Padded(request.prompts.values[:, :-1], request.prompts.lengths - 1)
    x = request.inputs(prompts, decoder.takes_padded)
    arguments = request.params, request.state, request.carry, x
    return advance_model(
        decoder.body, *arguments, decoder.context(), is_checked=decoder.is_checked
    )[1]


def next_logits(
    decoder: Decoder, request: Request, text: Text, carry: PyTree
) -> tuple[Array, PyTree]:
    arguments = (
        request.params,
        request.state,
        carry,
        request.inputs(text.last, decoder.takes_padded),
    )
    context = (
        decoder.context()._with_hook(NoRestarts()) if request.carry is None else decoder.context()
    )
    outputs, carry = advance_model(decoder.body, *arguments, context, is_checked=decoder.is_checked)
    return _as_logits(decoder, outputs[:, 0]), carry


def _full_pass(decoder: Decoder, request: Request, ids: Padded, steps: Array) -> Array:
    """The logits at these steps of each row."""
    outputs, _ = run_model(
        decoder.body,
        request.params,
        request.state,
        request.inputs(ids, decoder.takes_padded),
        decoder.context(),
    )
    outputs = jnp.take_along_axis(
        padded.strip_lengths(outputs), steps[..., None], axis=1, mode="clip"
    )
    return _as_logits(decoder, outputs)


def _extend(
    decoder: Decoder,
    request: Request,
    carry: PyTree,
    logits_after: Callable[[Text, PyTree], tuple[Array, PyTree]],
) -> tuple[Text, Array | None]:
    """The finished text and, if the decoder is checked, the logits behind each new token."""

    def step(loop: PyTree) -> PyTree:
        text, carry, kept, i = loop
        logits, carry = logits_after(text, carry)
        kept = None if kept is None else kept.at[:, i].set(logits)
        return with_next_token(decoder, text, logits, request, i), carry, kept, i + 1

    text, kept = first_text(request.prompts, decoder.room), None
    time = request.prompts.values.shape[1]
    if decoder.is_checked:
        like = jax.eval_shape(logits_after, text, carry)[0]
        kept = jnp.zeros((len(like), decoder.room + 1 - time, like.shape[-1]), like.dtype)
    loop = jax.tree.map(jnp.asarray, text), carry, kept, jnp.int32(0)
    if time == 1:  # This step makes the carry that the loop needs.
        loop = step(loop)
    text, _, kept, _ = jax.lax.while_loop(
        lambda loop: (loop[3] < request.steps) & ~loop[0].done.all(), step, loop
    )
    return text, kept


def _without_last(tokens: Padded, most: Array) -> Padded:
    return Padded(tokens.values[:, :-1].clip(0), jnp.minimum(tokens.lengths, most))


def with_carry(decoder: Decoder, request: Request) -> tuple[Padded, Array]:
    """The tokens, and by what share a step's logits differ from the full pass's, if checked."""
    return call_with_auto_axes(functools.partial(_with_carry, decoder), request)


def _with_carry(decoder: Decoder, request: Request) -> tuple[Padded, Array]:
    carry = carry_before_the_last(decoder, request)
    text, logits = _extend(
        decoder, request, carry, functools.partial(next_logits, decoder, request)
    )
    if logits is None:
        return text.tokens, jnp.zeros(())
    return text.tokens, _gap(decoder, request, text.tokens, logits)


def _gap(decoder: Decoder, request: Request, tokens: Padded, logits: Array) -> Array:
    new_steps = jnp.arange(logits.shape[1], dtype=jnp.int32)
    steps = request.prompts.lengths[:, None] - 1 + new_steps[None]
    expected = _full_pass(decoder, request, _without_last(tokens, tokens.lengths - 1), steps)
    gaps = _relative_gaps(upcast(logits), upcast(expected))
    return jnp.where(steps < tokens.lengths[:, None] - 1, gaps, 0).max()


def gap_to_full_pass(decoder: Decoder, request: Request, tokens: Padded, logits: Array) -> Array:
    return call_with_auto_axes(functools.partial(_gap, decoder), request, tokens, logits)


def _relative_gaps(logits: Array, expected: Array) -> Array:
    """Each entry is judged by its own size and the typical one, which a huge mask cannot widen."""
    sizes = abs(expected)
    is_ordinary = sizes < 1e4
    typical = jnp.where(is_ordinary, sizes, 0).sum(-1) / jnp.maximum(is_ordinary.sum(-1), 1)
    gaps = abs(logits - expected) / (sizes + typical[..., None] + 1e-30)
    return jnp.where(logits == expected, 0, jnp.nan_to_num(gaps, nan=1.0)).max(axis=-1)


def recomputed(decoder: Decoder, request: Request) -> Padded:
    def run(request: Request) -> Padded:
        def logits_after(text: Text, _: None) -> tuple[Array, None]:
            ids = _without_last(text.tokens, request.prompts.lengths + request.steps - 1)
            return _full_pass(decoder, request, ids, ids.lengths[:, None] - 1)[:, 0], None

        unchecked = dataclasses.replace(decoder, is_checked=False)
        return _extend(unchecked, request, None, logits_after)[0].tokens

    return call_with_auto_axes(run, request)


def recomputed_at_each_length(decoder: Decoder, request: Request) -> Padded:
    """`recomputed` for a model that takes no `Padded`. Each longer prefix is a new program."""
    text, time = first_text(request.prompts, decoder.room), request.prompts.shape[1]
    for step in range(int(request.steps)):
        text = compiled(_one_more, decoder, time + step)(request, text, np.int32(step))
    return text.tokens


def _one_more(decoder: Decoder, time: int, request: Request, text: Text, step: Array) -> Text:
    ids = Padded(text.tokens.values[:, :time].clip(0), jnp.full(len(text.done), time))
    logits = _full_pass(decoder, request, ids, ids.lengths[:, None] - 1)[:, 0]
    return with_next_token(decoder, text, logits, request, step)
