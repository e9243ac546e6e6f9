"""A decoding loop in Python, which makes one compiled call for each token.

`generate` normally compiles the entire loop (see `decoding.py`). It uses this loop instead in two
cases: to call the user's `on_token` after each token, and to run a large model on CPU as a series
of separately compiled stages (see `staging.py`).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded
from jaxnn._core.arrays import call_with_auto_axes
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, PyTree
from jaxnn._generation import decoding, staging
from jaxnn._generation.decoding import DecodeConfig, DecodeInputs, LoopState

OnToken = Callable[[np.ndarray], object]


def decode(
    config: DecodeConfig, inputs: DecodeInputs, on_token: OnToken | None
) -> tuple[Padded, Array]:
    """Generates the tokens, and calls `on_token` after each step.

    Returns:
        The prompts with their new tokens, and the largest relative difference between the logits
        and those of a pass over the entire text. That is 0 if `config.verify` is False.
    """
    # The prompts are left out, so that a new prompt length causes no recompilation of the step.
    omitted: Any = None
    run = _make_runner(config, inputs._replace(prompts=omitted))
    prompts = _copy_to_host(inputs.prompts)
    text = decoding.init_text(config, prompts)
    if isinstance(run, staging.StagedRunner):  # Trace the step while the prefill is compiling.
        carry_shapes = run.prepare(_prefill, prompts)
        run.prepare(_step, (text, carry_shapes, np.int32(0)))

    loop, all_logits = (text, run(_prefill, prompts), np.int32(0)), []
    for step in range(int(inputs.steps)):
        loop, logits = run(_step, loop)
        all_logits.append(logits)
        text = _copy_to_host(loop[0])  # It must be a copy, as the next step reuses the memory.
        if on_token:
            should_end = _call_on_token(on_token, text.tokens, prompts.lengths + step)
            if should_end.any():
                text = text._replace(done=text.done | should_end)
                loop = loop[0]._replace(done=text.done.copy()), *loop[1:]
        if text.done.all():
            break

    tokens = jax.device_put(text.tokens)
    if not config.verify:
        return tokens, jnp.zeros(())
    get_error = compiled(decoding.error_against_full_pass, config)
    return tokens, get_error(inputs, text, jnp.stack(all_logits, axis=1))


def replay_on_token(
    on_token: OnToken, tokens: Padded, prompt_lengths: np.ndarray, steps: int
) -> Padded:
    """Calls `on_token` for each step of a finished text, and truncates the rows that it ends."""
    lengths = devices.to_host(tokens.lengths)
    for step in range(steps):
        positions = prompt_lengths + step
        should_end = _call_on_token(on_token, Padded(tokens.values, lengths), positions)
        lengths = np.where(should_end, positions + 1, lengths)
    return padded.zero_padding(Padded(tokens.values, jnp.asarray(lengths, jnp.int32)))


def _call_on_token(on_token: OnToken, tokens: Padded, positions: np.ndarray) -> np.ndarray:
    """Calls `on_token` with each row's id at `positions`, or -1 for a row that ended earlier.

    Returns a boolean for each row, which is True if `on_token` asks to end it. Any result of
    `on_token` other than booleans is ignored.
    """
    values, lengths = jax.tree.map(devices.to_host, (tokens.values, tokens.lengths))
    ids, is_active = values[np.arange(len(values)), positions], positions < lengths
    is_reached = np.arange(values.shape[1]) <= positions[:, None]
    decoding.check_logits_were_finite(np.where(is_reached, values, 0))
    result: Any = on_token(np.where(is_active, ids, -1)) if is_active.any() else None
    leaves = jax.tree.leaves(result)
    if not leaves or not all(np.asarray(leaf).dtype == bool for leaf in leaves):
        return np.zeros_like(is_active)
    checks.shape("the booleans that on_token returns", np.shape(result) or ids.shape, ids.shape)
    return is_active & np.asarray(result)


def _copy_to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: np.array(devices.to_host(array)), tree)


def _prefill(config: DecodeConfig, inputs: DecodeInputs, prompts: Padded) -> PyTree:
    """Runs the model on the prompts, and returns the carry from which decoding starts."""
    return decoding.prefill(config, inputs._replace(prompts=prompts))


def _step(
    config: DecodeConfig, inputs: DecodeInputs, loop: LoopState
) -> tuple[LoopState, Array | None]:
    """Appends one token. Also returns the logits, if they are to be verified."""
    get_logits = functools.partial(decoding.next_logits, config, inputs)
    loop, logits = decoding.take_step(config, inputs, get_logits, loop)
    return loop, logits if config.verify else None


def _make_runner(config: DecodeConfig, inputs: DecodeInputs) -> Callable[..., PyTree]:
    """Returns `run`, where `run(f, state)` is a compiled call of `f(config, inputs, state)`.

    `f` is `_prefill` or `_step`.
    """
    device = staging.find_staging_device(inputs.params, inputs)  # None if stages are not used.
    if device is not None:
        return staging.StagedRunner(config, inputs, device)
    inputs = devices.place(inputs, mesh=None)
    jitted = {f: compiled(_call, f, config, donate=f is _step) for f in (_prefill, _step)}
    return lambda f, state: jitted[f](state, inputs)


def _call(
    function: Callable[..., PyTree], config: DecodeConfig, state: PyTree, inputs: DecodeInputs
) -> PyTree:
    """Calls `function(config, inputs, state)`. `state` precedes `inputs`, so it can be donated."""
    return call_with_auto_axes(lambda *arguments: function(config, *arguments), inputs, state)
