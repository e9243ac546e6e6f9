"""Decodes with a cache where that gives the right text, and falls back to recomputing otherwise.

The fast way to decode feeds the model one token at a time, with a "carry" that holds its key-value
caches and recurrent states. That is wrong for a model that is not causal. It can also be wrong for
a custom layer that mixes time steps, say with a `cumsum`, without carrying anything. So for such
layers the logits are verified against a "full pass", which runs the model on the entire text. If
they differ, the text is generated again with one full pass per token.
"""

import contextlib
import dataclasses

import jax

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_low_precision, is_traced
from jaxnn._core.errors import NotCausalError
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Params
from jaxnn._data.rows import Rows
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._generation import decoding, host_loop, staging
from jaxnn._generation.decoding import DecodeConfig, DecodeInputs
from jaxnn._generation.host_loop import OnToken
from jaxnn._model.layer import Layer
from jaxnn._model.structure import (
    all_layers,
    overrides_advance,
    parts_of,
    runs_user_code,
    traits_of,
)
from jaxnn.layers._wrappers import LowPrecision


def needs_verification(model: Layer) -> bool:
    """Returns whether a layer of `model` might give wrong outputs if fed one token at a time."""

    def is_trusted(layer: Layer) -> bool:
        traits = traits_of(layer)  # The properties that the layer declares about itself.
        if traits is None:
            return False
        # A built-in layer without sublayers raises an error by itself if it is not causal.
        is_built_in_leaf = not runs_user_code(layer) and not parts_of(layer)
        # `stepwise` means independent time steps. `advance` is the method that updates a carry.
        return traits.stepwise or overrides_advance(layer) or is_built_in_leaf

    return not all(is_trusted(nested.layer) for nested in all_layers(model))


def can_trace(model: Layer, variables: Variables, batch: Rows) -> bool:
    """Returns whether `model` accepts inputs in this form, such as a `Padded` or a plain array."""
    try:
        trace_model(model, variables, batch)
    except (TypeError, ValueError, AttributeError):
        return False
    return True


def decode(config: DecodeConfig, inputs: DecodeInputs, on_token: OnToken | None) -> Padded:
    """Returns the prompts with their new tokens, and calls `on_token` for each step."""
    if on_token is None:
        return _decode_with_fallback(config, inputs)
    if not config.verify:
        with contextlib.suppress(NotCausalError):
            tokens, _ = host_loop.decode(config, inputs, on_token)
            return tokens
    # `on_token` must not see tokens that may turn out to be wrong, so it waits for the final text.
    tokens = _decode_with_fallback(config, inputs)
    prompt_lengths = devices.to_host(inputs.prompts.lengths)
    return host_loop.replay_on_token(on_token, tokens, prompt_lengths, int(inputs.steps))


def _decode_with_fallback(config: DecodeConfig, inputs: DecodeInputs) -> Padded:
    """Decodes with a carry. If that fails or is wrong, decodes with full passes and warns."""
    try:
        # By default an accelerator's matmuls round to fewer bits, which would blur the comparison.
        precision = jax.default_matmul_precision("highest")
        with precision if config.verify else contextlib.nullcontext():
            tokens, logits_error = _decode_with_carry(config, inputs)
    except (TypeError, ValueError, IndexError) as error:
        is_not_causal = isinstance(error, NotCausalError)
        # If the user passed a carry, the text before the prompts is unknown, so no full pass works.
        if inputs.carry is not None or not (config.verify or is_not_causal):
            raise
        reason = str(error) if is_not_causal else f"the model fails on a single token ({error})"
    else:
        if not config.verify:
            return tokens
        agrees = logits_error <= _tolerance(config.model, inputs.params)
        if is_traced(agrees):
            return jax.lax.cond(
                agrees, lambda: tokens, lambda: _decode_with_full_passes(config, inputs)
            )
        if agrees:
            return tokens
        reason = (
            "a custom layer gives other outputs for one token at a time than for the entire text. "
            "Give that layer an advance method that matches its forward pass"
        )
    tokens = _decode_with_full_passes(config, inputs)
    checks.warn(
        f"generate recomputes the whole prefix for each token, which is slow: {reason.rstrip('.')}."
    )
    return tokens


def _decode_with_carry(config: DecodeConfig, inputs: DecodeInputs) -> tuple[Padded, Array]:
    """Returns the tokens and, if `config.verify`, the logits' error against a full pass."""
    if staging.find_staging_device(inputs.params, inputs) is not None:
        # A large model on CPU is compiled in several stages, which a Python loop calls.
        return host_loop.decode(config, inputs, on_token=None)
    return compiled(decoding.decode_with_carry, config)(inputs)


def _decode_with_full_passes(config: DecodeConfig, inputs: DecodeInputs) -> Padded:
    """Uses `Padded` ids if the model accepts them, since one compilation then fits all lengths."""
    variables = Variables(inputs.params, inputs.state)
    # `room` is the maximum number of tokens that the model reads.
    longest = padded.abstract_with_length(inputs.prompts, config.room)
    if config.takes_padded or can_trace(
        config.model, variables, Rows(inputs.model_inputs(longest))
    ):
        config = dataclasses.replace(config, takes_padded=True)
        return compiled(decoding.decode_with_full_passes, config)(inputs)
    return decoding.decode_with_unpadded_full_passes(config, inputs)


def _tolerance(model: Layer, params: Params) -> float:
    """Returns the largest relative error in the logits that counts as rounding."""
    computes_in_16_bits = any(
        isinstance(nested.layer, LowPrecision) for nested in all_layers(model)
    )
    has_16_bit_params = any(map(is_low_precision, jax.tree.leaves(params)))
    return 5e-2 if computes_in_16_bits or has_16_bit_params else 2e-4
