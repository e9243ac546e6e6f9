"""Decoding in which the host takes each step: for a large model on CPU, and for `on_token`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._backend.cpu import staging
from jaxnn._core import checks, padded
from jaxnn._core.arrays import call_with_auto_axes
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, PyTree, Unchecked
from jaxnn._generation import decoding
from jaxnn._generation.advance import staging_device
from jaxnn._generation.decoding import Decoder, Request, Text

OnToken = Callable[[np.ndarray], object]
Progress = tuple[Text, PyTree, Array]  # With the carry, and the number of the next step.


def decode(decoder: Decoder, request: Request, on_token: OnToken | None) -> tuple[Padded, Array]:
    """What `decoding.with_carry` gives."""
    run = _runner(request._replace(prompts=None, steps=None), decoder)
    prompts = jax.tree.map(lambda array: np.array(devices.to_host(array)), request.prompts)
    text = decoding.first_text(prompts, decoder.room)
    if isinstance(run, staging.StagedRunner):  # The step is traced as the prefill compiles.
        run.prepare(_step, (text, run.prepare(_prefill, prompts), np.int32(0)))
    progress, kept = (text, run(_prefill, prompts), np.int32(0)), []
    for step in range(int(request.steps)):
        progress, logits = run(_step, progress)
        kept.append(logits)
        # Copies, since the next step writes into this memory.
        text = jax.tree.map(lambda array: np.array(devices.to_host(array)), progress[0])
        if on_token and (ends := report(on_token, text.tokens, prompts.lengths + step)).any():
            text = text._replace(done=text.done | ends)
            progress = progress[0]._replace(done=text.done.copy()), *progress[1:]
        if text.done.all():
            break
    tokens = jax.device_put(text.tokens)
    if not decoder.is_checked:
        return tokens, jnp.zeros(())
    gap = compiled(decoding.gap_to_full_pass, decoder)
    return tokens, gap(request, tokens, jnp.stack(kept, axis=1))


def report(on_token: OnToken, tokens: Padded, positions: np.ndarray) -> np.ndarray:
    """Hands over each row's id at its position, and -1 for a row that had ended before.

    Returns the rows that `on_token` ends. Whatever else it gives is ignored.
    """
    values, lengths = jax.tree.map(devices.to_host, (tokens.values, tokens.lengths))
    ids, is_new = values[np.arange(len(values)), positions], positions < lengths
    decoding.refuse_broken(np.where(np.arange(values.shape[1]) <= positions[:, None], values, 0))
    answer: Unchecked = on_token(np.where(is_new, ids, -1)) if is_new.any() else None
    flags = jax.tree.leaves(answer)
    if not flags or not all(np.asarray(flag).dtype == bool for flag in flags):
        return np.zeros_like(is_new)
    checks.shape("the booleans that on_token gives", np.shape(answer) or ids.shape, ids.shape)
    return is_new & np.asarray(answer)


def report_afterwards(on_token: OnToken, text: Padded, first: np.ndarray, steps: int) -> Padded:
    """For a text that is finished, and whose prompts have the lengths `first`."""
    lengths = devices.to_host(text.lengths)
    for positions in (first + step for step in range(steps)):
        ends = report(on_token, Padded(text.values, lengths), positions)
        lengths = np.where(ends, positions + 1, lengths)
    return padded.zero_padding(Padded(text.values, jnp.asarray(lengths, jnp.int32)))


def _prefill(decoder: Decoder, request: Request, prompts: Padded) -> PyTree:
    return decoding.carry_before_the_last(decoder, request._replace(prompts=prompts))


def _step(decoder: Decoder, request: Request, progress: Progress) -> tuple[Progress, Array | None]:
    text, carry, step = progress
    logits, carry = decoding.next_logits(decoder, request, text, carry)
    text = decoding.with_next_token(decoder, text, logits, request, step)
    return (text, carry, step + 1), logits if decoder.is_checked else None


def _runner(request: Request, decoder: Decoder) -> Callable[..., PyTree]:
    """A function that calls `_prefill` or `_step`, compiled, on the arrays that change."""
    if device := staging_device(request.params, request):
        return staging.StagedRunner(decoder, request, device)
    request = devices.place(request, None)
    whole = {f: compiled(_whole, f, decoder, donate=f is _step) for f in (_prefill, _step)}
    return lambda function, moving: whole[function](moving, request)


def _whole(
    function: Callable[..., PyTree], decoder: Decoder, moving: PyTree, request: Request
) -> PyTree:
    return call_with_auto_axes(lambda *arguments: function(decoder, *arguments), request, moving)
