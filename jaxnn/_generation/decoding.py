"""The decoding step of `generate`, and the compiled loops that repeat it.

There are two ways to get the logits for the next token. The fast way feeds the model one token and
a "carry", the pytree that holds its key-value caches and recurrent states. The slow way is a "full
pass", which runs the model on the entire text so far. `fallback.py` chooses between them.

Token ids are held in a `Padded`: an array `values` of shape `(batch, time)`, and the `lengths` of
its rows. A row is one text of the batch, and a step generates one token for each row. With beam
search (see `beams.py`), the same loops hold a `Beams` in place of a `Text`.
"""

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
from jaxnn._core.types import Array, Inputs, NumpyOrJaxArray, Params, PyTree, Scalar, State
from jaxnn._data import batches
from jaxnn._generation import beams
from jaxnn._generation.advance import advance_model
from jaxnn._generation.beams import Beams, GetLogits
from jaxnn._generation.sampling import Sampler
from jaxnn._generation.stops import has_stopped
from jaxnn._model.advancing import NoRestarts
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer


@dataclasses.dataclass(frozen=True)
class DecodeConfig:
    """The static arguments of decoding. Changing any of them compiles the loop again."""

    model: Layer
    # The context length: the most tokens that the model reads. The text can have one token more,
    # because the last token is never fed back.
    room: int
    outputs_probabilities: bool  # Whether the model ends in a softmax.
    verify: bool  # Whether to compare the logits from the carry with those of a full pass.
    takes_padded: bool  # If False, all prompts have one length, and the model gets a plain array.
    cpu: bool | None  # Whether the code is for a CPU. None if that is unknown while tracing.
    process: Callable[[Padded, Array], Array] | None = None  # The user's logits processor.
    beams: int = 1

    @property
    def _has_user_code(self) -> bool:
        """Tells the compile cache to trace again, since user code may read changed globals."""
        is_user_process = getattr(self.process, "_has_user_code", self.process is not None)
        return self.model._has_user_code or is_user_process

    def make_context(self) -> Context:
        return dataclasses.replace(Context(room=self.room), _kernels=KernelOptions(cpu=self.cpu))


class DecodeInputs(NamedTuple):
    """The array arguments of decoding. Changing their values does not recompile."""

    params: Params
    state: State
    prompts: Padded
    steps: Array | np.int32  # The maximum number of new tokens.
    given: dict[str, Inputs] | None  # The model's other inputs, such as the source to translate.
    sampler: Sampler
    stops: Array  # The stop sequences, from `stops.make_stops`.
    carry: PyTree = None  # The carry for any text that comes before the prompts.
    length_penalty: Scalar = 1.0

    def model_inputs(self, ids: Padded, takes_padded: bool = True) -> Inputs:
        """Returns the `x` to call the model with: `ids`, together with any `given` inputs."""
        x = ids if takes_padded else ids.values
        return x if self.given is None else self.given | {"ids": x}


class Text(NamedTuple):
    """The prompts with the tokens generated so far."""

    tokens: Padded  # An id of -1 marks logits that were not finite, and ends its row.
    done: NumpyOrJaxArray  # Whether each row has ended.


# The text so far, the carry, and the next step's index.
LoopState = tuple[Text | Beams, PyTree, Array]


def init_text(config: DecodeConfig, prompts: Padded) -> Text | Beams:
    tokens = batches.pad_time_axis(prompts, config.room + 1)
    if config.beams > 1:
        return beams.init_beams(tokens, config.beams)
    return Text(tokens, np.zeros(len(prompts), bool))


def check_logits_were_finite(ids: NumpyOrJaxArray) -> None:
    """Raises if any id is -1, which marks logits that were not finite. Does nothing under `jit`."""
    if is_traced(ids):
        return
    marked = np.argwhere(np.asarray(ids) < 0)
    if marked.size:
        row, step = marked[0]
        raise FloatingPointError(
            f"the logits for step {step} of row {row} are not finite. Look for an id out of range, "
            "a position past max_length, params that are not finite, or a process= function or "
            "no_repeat_ngram_size= that allows no token."
        )


def prefill(config: DecodeConfig, inputs: DecodeInputs) -> PyTree:
    """Returns the carry after all tokens of the prompts except the last.

    The first decoding step feeds the last token. So no outputs are needed here, and the compiler
    skips the logits.
    """
    carry = inputs.carry if inputs.prompts.shape[1] == 1 else _read_prompts(config, inputs)
    text = init_text(config, inputs.prompts)
    if isinstance(text, Beams):
        return beams.fork_carry(functools.partial(next_logits, config, inputs), text, carry)
    return carry


def _read_prompts(config: DecodeConfig, inputs: DecodeInputs) -> PyTree:
    prompts = Padded(inputs.prompts.values[:, :-1], inputs.prompts.lengths - 1)
    x = inputs.model_inputs(prompts, config.takes_padded)
    context = config.make_context()
    _, carry = advance_model(
        config.model,
        inputs.params,
        inputs.state,
        inputs.carry,
        x,
        context,
        is_verified=config.verify,
    )
    return carry


def next_logits(
    config: DecodeConfig, inputs: DecodeInputs, tokens: Padded, carry: PyTree
) -> tuple[Array, PyTree]:
    """Feeds each row's last token, and returns `(batch, vocabulary)` logits and the new carry."""
    ids = jnp.take_along_axis(tokens.values, tokens.lengths[:, None] - 1, axis=1)
    x = inputs.model_inputs(Padded(ids.clip(0), jnp.ones_like(tokens.lengths)), config.takes_padded)
    context = config.make_context()
    if inputs.carry is None:
        # A user can restart a row by zeroing it in a carry. The user passed no carry here, so the
        # layers can skip their check for restarts, which would copy the carry.
        context = context._with_hook(NoRestarts())
    outputs, carry = advance_model(
        config.model, inputs.params, inputs.state, carry, x, context, is_verified=config.verify
    )
    return _to_logits(config, outputs[:, 0]), carry


def take_step(
    config: DecodeConfig, inputs: DecodeInputs, get_logits: GetLogits, loop: LoopState
) -> tuple[LoopState, Array]:
    """Generates one token for each row or beam. Also returns the model's logits."""
    text, carry, step = loop
    process = functools.partial(_process_logits, config, inputs)
    if isinstance(text, Text):
        logits, carry = get_logits(text.tokens, carry)
        ids = inputs.sampler.sample(process(text.tokens, logits), step)
        return (_append_token(text, ids, inputs, step), carry, step + 1), logits
    logits, carry = beams.next_logits(get_logits, text, carry)
    log_probs = jax.nn.log_softmax(upcast(logits))
    # A `process` that forbids every token must not hide NaN, which fills all of a softmax.
    log_probs = jnp.where(
        jnp.isnan(log_probs[..., :1]), jnp.nan, beams.map_beams(process, text, log_probs)
    )
    is_last = step + 1 == inputs.steps
    text, parents = beams.extend(
        text, log_probs, step, is_last, inputs.stops, inputs.length_penalty
    )
    return (text, beams.reorder_carry(carry, parents), step + 1), logits


def _process_logits(
    config: DecodeConfig, inputs: DecodeInputs, tokens: Padded, logits: Array
) -> Array:
    """Applies the options against repetition, and then the user's `process`."""
    so_far = Padded(jnp.asarray(tokens.values).clip(0), tokens.lengths)
    logits = inputs.sampler.penalize_repeats(upcast(logits), so_far)
    logits = inputs.sampler.forbid_repeated_ngrams(logits, so_far)
    if config.process is None:
        return logits
    with explain_padded_errors():
        processed = config.process(so_far, logits)
    checks.shape("the result of process=", np.shape(processed), logits.shape)
    return upcast(processed)


def _append_token(text: Text, ids: Array, inputs: DecodeInputs, step: Array) -> Text:
    """Appends one of `ids` to each row of `text` that has not ended."""
    lengths = text.tokens.lengths
    values = text.tokens.values.at[jnp.arange(len(ids)), lengths].set(jnp.where(text.done, 0, ids))
    tokens = Padded(values, lengths + (~text.done).astype(jnp.int32))
    return Text(tokens, text.done | (ids < 0) | has_stopped(tokens, step + 1, inputs.stops))


def decode_with_carry(config: DecodeConfig, inputs: DecodeInputs) -> tuple[Padded, Array]:
    """Generates all tokens in one loop, feeding the model one token at a time.

    Returns:
        The prompts with their new tokens, and the result of `error_against_full_pass`. That error
        is 0 if `config.verify` is False.
    """

    def run(inputs: DecodeInputs) -> tuple[Padded, Array]:
        carry = prefill(config, inputs)
        get_logits = functools.partial(next_logits, config, inputs)
        text, all_logits = _decode_loop(config, inputs, carry, get_logits)
        if all_logits is None:
            return text.tokens, jnp.zeros(())
        return text.tokens, _error_against_full_pass(config, inputs, text, all_logits)

    return call_with_auto_axes(run, inputs)  # Lets the compiler choose the shardings.


def decode_with_full_passes(config: DecodeConfig, inputs: DecodeInputs) -> Padded:
    """Generates all tokens in one loop, running the model on the entire text for each token."""

    def run(inputs: DecodeInputs) -> Padded:
        def get_logits(tokens: Padded, _carry: None) -> tuple[Array, None]:
            ids = _drop_last_column(tokens, inputs.prompts.lengths + inputs.steps - 1)
            return _full_pass(config, inputs, ids, ids.lengths[:, None] - 1)[:, 0], None

        text, _ = _decode_loop(
            dataclasses.replace(config, verify=False), inputs, carry=None, get_logits=get_logits
        )
        return text.tokens

    return call_with_auto_axes(run, inputs)


def decode_with_unpadded_full_passes(config: DecodeConfig, inputs: DecodeInputs) -> Padded:
    """Works like `decode_with_full_passes`, for a model that does not accept a `Padded`.

    The input is longer for each token, so each token needs its own compilation.
    """
    text, prompt_length = init_text(config, inputs.prompts), inputs.prompts.shape[1]
    for step in range(int(inputs.steps)):
        text = compiled(_unpadded_step, config, prompt_length + step)(inputs, text, np.int32(step))
    return text.tokens


def _unpadded_step(
    config: DecodeConfig, length: int, inputs: DecodeInputs, text: Text | Beams, step: Array
) -> Text | Beams:
    def get_logits(tokens: Padded, _carry: None) -> tuple[Array, None]:
        ids = Padded(tokens.values[:, :length].clip(0), jnp.full(len(tokens), length))
        return _full_pass(config, inputs, ids, ids.lengths[:, None] - 1)[:, 0], None

    (text, _, _), _ = take_step(config, inputs, get_logits, (text, None, step))
    return text


def _decode_loop(
    config: DecodeConfig, inputs: DecodeInputs, carry: PyTree, get_logits: GetLogits
) -> tuple[Text | Beams, Array | None]:
    """Appends tokens until every row has ended, or `inputs.steps` tokens have been added.

    Returns:
        The text and, if `config.verify`, the logits of all steps, stacked along axis 1.
    """
    step_once = functools.partial(take_step, config, inputs, get_logits)

    def step_and_record(state: tuple[LoopState, Array | None]) -> tuple[LoopState, Array | None]:
        loop, all_logits = state
        new_loop, logits = step_once(loop)
        return new_loop, None if all_logits is None else all_logits.at[:, loop[2]].set(logits)

    def should_continue(state: tuple[LoopState, Array | None]) -> Array:
        (text, _, step), _ = state
        return (step < inputs.steps) & ~text.done.all()

    loop = jax.tree.map(jnp.asarray, init_text(config, inputs.prompts)), carry, jnp.int32(0)
    prompt_length, all_logits = inputs.prompts.values.shape[1], None
    if config.verify:
        _, logits = jax.eval_shape(step_once, loop)
        max_steps = config.room + 1 - prompt_length
        all_logits = jnp.zeros((len(logits), max_steps, *logits.shape[1:]), logits.dtype)
    if prompt_length == 1:  # Nothing was prefilled, so a first step has to create the carry.
        (text, carry, step), all_logits = step_and_record((loop, all_logits))
        if isinstance(text, Beams):
            carry = beams.fork_carry(get_logits, text, carry)
        loop = text, carry, step
    (text, _, _), all_logits = jax.lax.while_loop(
        should_continue, step_and_record, (loop, all_logits)
    )
    return text, all_logits


def error_against_full_pass(
    config: DecodeConfig, inputs: DecodeInputs, text: Text | Beams, logits: Array
) -> Array:
    """Returns the largest relative difference between `logits` and those of a full pass.

    `text` is the finished text, and `logits` has the logits of all its steps, along axis 1.
    """
    run = functools.partial(_error_against_full_pass, config)
    return call_with_auto_axes(run, inputs, text, logits)


def _error_against_full_pass(
    config: DecodeConfig, inputs: DecodeInputs, text: Text | Beams, logits: Array
) -> Array:
    get_errors = functools.partial(_error_of_each_row, config, inputs)
    if isinstance(text, Beams):  # A short result may have won only because longer beams were wrong.
        return beams.map_texts(get_errors, text, logits).max()
    return get_errors(text.tokens, logits).max()


def _error_of_each_row(
    config: DecodeConfig, inputs: DecodeInputs, tokens: Padded, logits: Array
) -> Array:
    steps = jnp.arange(logits.shape[1], dtype=jnp.int32)
    positions = inputs.prompts.lengths[:, None] - 1 + steps[None]
    expected = _full_pass(config, inputs, _drop_last_column(tokens, tokens.lengths - 1), positions)
    errors = _max_relative_error(upcast(logits), upcast(expected))
    return jnp.where(positions < tokens.lengths[:, None] - 1, errors, 0).max(axis=1)


def _max_relative_error(logits: Array, expected: Array) -> Array:
    """Returns the largest error along the last axis, relative to a logit's size plus the mean size.

    The mean leaves out huge logits, such as -1e9 for a banned token, which would hide every error.
    """
    sizes = abs(expected)
    is_ordinary = sizes < 1e4
    mean_size = jnp.where(is_ordinary, sizes, 0).sum(-1) / jnp.maximum(is_ordinary.sum(-1), 1)
    errors = abs(logits - expected) / (sizes + mean_size[..., None] + 1e-30)
    return jnp.where(logits == expected, 0, jnp.nan_to_num(errors, nan=1.0)).max(axis=-1)


def _full_pass(config: DecodeConfig, inputs: DecodeInputs, ids: Padded, positions: Array) -> Array:
    """Runs the model on all of `ids`, and returns the logits at each row's `positions`."""
    x = inputs.model_inputs(ids, config.takes_padded)
    outputs, _ = run_model(config.model, inputs.params, inputs.state, x, config.make_context())
    outputs = padded.strip_lengths(outputs)
    outputs = jnp.take_along_axis(outputs, positions[..., None], axis=1, mode="clip")
    return _to_logits(config, outputs)


def _drop_last_column(tokens: Padded, max_lengths: Array) -> Padded:
    """Cuts the text to the `room` columns that the model reads, and replaces any id -1 by 0."""
    return Padded(tokens.values[:, :-1].clip(0), jnp.minimum(tokens.lengths, max_lengths))


def _to_logits(config: DecodeConfig, outputs: Array) -> Array:
    return jnp.log(outputs) if config.outputs_probabilities else outputs
