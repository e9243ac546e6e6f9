"""The entry point `generate`, which continues prompts with a language model.

This file validates the arguments and chooses the shapes to compile for. The decoding itself starts
in `fallback.py`. Token ids are held in a `Padded`: an array `values` of shape `(batch, time)`, and
the `lengths` of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import is_traced, total_size
from jaxnn._core.containers import is_tree
from jaxnn._core.errors import error_prefix
from jaxnn._core.padded import Padded, pad
from jaxnn._core.types import Array, ArrayLike, Inputs, Params, PyTree, Scalar, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows, as_rows, require_nonempty
from jaxnn._engine import final_activation
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._generation import decoding, fallback, sizes
from jaxnn._generation.advance import check_decoding_limit, raise_if_too_long
from jaxnn._generation.decoding import DecodeConfig, DecodeInputs
from jaxnn._generation.sampling import make_sampler
from jaxnn._generation.stops import make_stops
from jaxnn._model.apply import check_input_lengths, check_inputs
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model, as_layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import is_built_in

# The first argument finds the bad values, and the second ends the error message about them.
_NONEMPTY_PROMPT_RULE = value_checks.ValueRule(
    lambda lengths: lengths < 1, "but a prompt needs a token. Begin it with a start id."
)


@api_boundary
def generate(
    model: Model,
    params: Params,
    prompts: ArrayLike | Padded,
    *,
    steps: int | np.integer,
    key: Array | None = None,
    temperature: Scalar | np.floating = 1.0,
    top_k: int | np.integer | None = None,
    top_p: Scalar | np.floating | None = None,
    stop: ArrayLike | Sequence[ArrayLike] | None = None,
    state: State = None,
    given: Mapping[str, Inputs] | None = None,
    on_token: Callable[[np.ndarray], object] | None = None,
    min_p: Scalar | np.floating | None = None,
    repetition_penalty: Scalar | np.floating | None = None,
    process: Callable[[Padded, Array], Array] | None = None,
    carry: PyTree = None,
    beams: int | np.integer = 1,
    length_penalty: Scalar | np.floating = 1.0,
    no_repeat_ngram_size: int | np.integer | None = None,
) -> Padded:
    """Continues each prompt with a language model, one token at a time.

    The model reads each token once and keeps a cache, as in `advance`. So, apart from attention,
    each token takes the same time however long the text is. Lengths are rounded up to a few sizes,
    so most new prompts need no compilation.

    Unless a custom layer declares with `Traits` how it treats time steps, it might give wrong
    outputs one token at a time. For a model with such a layer, `generate` verifies the logits
    against one pass over the entire text, and does not round the lengths. If the logits differ, or
    if a layer is not causal, `generate` warns and runs the model on the entire text for each token,
    which is slow.

    A custom layer receives a plain array if it accepts one, provided that the prompts have equal
    lengths and are not a `Padded`. Otherwise it receives a `Padded`.

    Args:
        model: Maps ids of shape `(batch, time)` to logits of shape `(batch, time, vocabulary)`.
            It may end in a softmax.
        params: The model's parameters.
        prompts: Token ids: a `Padded`, an array of shape `(batch, time)`, or a list of lists that
            may differ in length. A single prompt is repeated for all the rows of `given`.
        steps: The maximum number of new tokens per row.
        key: A random key for sampling. If None, the most likely token or beam is chosen.
        temperature: The logits are divided by this before sampling.
        top_k: Samples only from this many of the most likely tokens.
        top_p: After `top_k`, samples only from the fewest tokens whose probabilities sum to this.
        stop: An id, or a list of ids and sequences of ids. A row ends as soon as it generates any
            of them. The stop ids stay in the row, and count toward its length.
        state: The running statistics, if the model has any.
        given: Further inputs with one row per prompt, such as the input of an encoder. The model
            is then called with the dict `given | {"ids": tokens}`.
        on_token: Called after each step with the new ids, as a NumPy array of shape `(batch,)`
            that has -1 for rows that have ended. It may return one boolean per row, where True
            ends that row. If the logits need verifying, all calls wait until the text is final.
        min_p: Excludes tokens whose probability is below this fraction of the highest one.
        repetition_penalty: For the ids that are already in a row, including its prompt, positive
            logits are divided by this, and negative logits are multiplied by it.
        process: A function `process(ids, logits) -> logits` that runs on the device, after the
            options against repetition and before the temperature. `ids` is a `Padded` of the text
            so far, and `logits` has shape `(batch, vocabulary)`.
        carry: The cache that `advance` returned for text that comes before the prompts. It is not
            modified. Its capacity in tokens, the `room=` of `advance`, must also cover the prompts
            and the new tokens.
        beams: Above 1, a beam search keeps this many continuations of each row, and returns the
            best, as Hugging Face transformers does with `early_stopping=False`. The model and
            `process` then run under `vmap` over the beams. `repetition_penalty` and `process` get
            log-probabilities in place of logits, and a beam that is allowed no token is dropped.
        length_penalty: Finished beams are ranked by their log-probability divided by
            `new_tokens ** length_penalty`, so higher values favour longer texts. It has no effect
            with `beams=1`.
        no_repeat_ngram_size: Forbids any token that would repeat a run of this many ids in its row,
            including the prompt.

    Returns:
        A `Padded` of shape `(batch, time + steps)`, with each prompt followed by its new tokens.

    Raises:
        ValueError: If a sampling option is given without `key`, `beams` is given with `key` or
            `on_token`, a prompt is empty, an id is out of range, or the text would get longer than
            a layer's `max_length` or the carry's `room`.
        TypeError: If `on_token` is given under `jit` or `vmap`.
        FloatingPointError: If some logits are NaN. Under `jit`, the row ends in -1 instead.

    >>> from jaxnn import Embedding
    >>> model = Embedding(5, 5)  # A toy model: row i of its table holds the logits after token i.
    >>> params = {"weight": np.roll(np.eye(5), 1, axis=1)}  # It counts 0, 1, 2, 3, 4, 0, 1, ...
    >>> text = generate(model, params, [[0, 1], [3]], steps=3, stop=0)
    >>> text.values.tolist()
    [[0, 1, 2, 3, 4], [3, 4, 0, 0, 0]]
    >>> text.lengths.tolist()  # The second row ended at the stop id, and the rest is padding.
    [5, 3]
    """
    steps = checks.integer("steps", steps, minimum=0)
    sampler = make_sampler(
        key, temperature, top_k, top_p, min_p, repetition_penalty, no_repeat_ngram_size
    )
    beams = checks.integer("beams", beams)
    length_penalty = checks.number("length_penalty", length_penalty, "finite")
    if beams > 1 and key is not None:
        raise ValueError("beam search does not sample. Leave out either key= or beams=.")
    if beams > 1 and on_token is not None:
        raise ValueError(
            "beam search knows its tokens only at the end. Leave out either on_token= or beams=."
        )
    checks.optional_function("process", process)
    layer, removed_activation = as_layer(model)._split_final_activation()
    if given is not None and (not isinstance(given, Mapping) or "ids" in given):
        raise TypeError('given= must be a dict of further inputs, without the key "ids".')
    was_padded = padded.is_padded(prompts)
    state = check_params_and_state(layer, params, state)
    variables = Variables(params, state)
    prompts = _as_prompts(prompts)
    if given and len(prompts) == 1:
        num_rows = jax.tree.leaves(as_rows(dict(given)).x)[0].shape[0]
        prompts = jax.tree.map(lambda array: array.repeat(max(1, num_rows), axis=0), prompts)
    batch_size, time, num_params = len(prompts), prompts.shape[1], total_size(params)
    # The text before a carry is unknown, so it cannot be verified. With a carry, custom layers must
    # meet the stricter requirements of `advance` instead.
    verify = carry is None and fallback.needs_verification(layer)
    _check_carry(carry, batch_size)

    # Choose whether the model gets a `Padded` or a plain array. A built-in model gives the same
    # result for both, and a `Padded` is preferred because its length can be rounded up.
    lengths_differ = not is_traced(prompts.lengths) and bool((prompts.lengths < time).any())
    batch = as_rows(prompts if given is None else {**given, "ids": prompts})
    takes_padded = (
        was_padded
        or lengths_differ
        or is_built_in(layer)
        or not fallback.can_trace(layer, variables, _with_plain_ids(batch))
    )
    can_round_lengths = not (
        verify or is_traced((variables, prompts, given, sampler, carry, length_penalty))
    )
    if can_round_lengths and takes_padded and given is None and steps:
        # The last token of a prompt is fed separately, so round up the length without it.
        length = sizes.prompt_length(time - 1, batch_size, num_params) + 1
        longer = Rows(batches.pad_time_axis(prompts, length))
        if fallback.can_trace(layer, variables, longer):
            batch, prompts = longer, longer.x

    # Check the inputs and outputs of the model.
    model_batch = batch if takes_padded else _with_plain_ids(batch)
    check_inputs(layer, params, state, model_batch.x)
    traced, x = trace_model(layer, variables, model_batch), batch.load_and_cast().x
    vocabulary_size = _get_vocabulary_size(traced, prompts)
    # A final activation in custom code cannot be removed, but it shows in the jaxpr.
    remaining_activation = final_activation.find_in_trace(traced)
    if "sigmoid" in (removed_activation, remaining_activation):
        raise ValueError(
            "generate needs logits over the vocabulary, but the model ends in a sigmoid. Remove it."
        )
    stops = make_stops(stop, vocabulary_size)
    ids = x if given is None else x.pop("ids")
    ids = Padded(*(jnp.asarray(a.astype(np.int32)) for a in (ids.filled(0), ids.lengths)))
    if not steps:
        return ids
    other_inputs = None if given is None else x
    inputs = DecodeInputs(
        params, state, ids, np.int32(steps), other_inputs, sampler, stops, carry, length_penalty
    )

    # Check that the model can read the longest possible text. It never reads the last token.
    max_input_length, error_context = time + steps - 1, f"with {steps} more steps"
    with error_prefix(error_context):
        abstract_ids = jax.ShapeDtypeStruct((batch_size, max_input_length), np.int32)
        longest_ids = Padded(abstract_ids, prompts.lengths + steps - 1)
        longest_x = inputs.model_inputs(longest_ids, takes_padded)
        check_input_lengths(layer, params, state, longest_x)
        if not is_traced((prompts.lengths, carry)):
            check_decoding_limit(layer, carry, np.asarray(prompts.lengths) + steps - 1)
    # The constant detects an enclosing `jit`, under which even a constant is a tracer.
    if on_token is not None and is_traced((inputs, jnp.zeros(()))):
        raise TypeError("on_token runs on the host. Call generate outside jit and vmap.")

    # `room` is the number of tokens that the model's cache must hold.
    room = max(max_input_length, ids.values.shape[1] - 1)
    if can_round_lengths:
        room = sizes.cache_length(room, batch_size * beams, num_params)
    config = DecodeConfig(
        layer,
        room,
        outputs_probabilities=remaining_activation == "softmax",
        verify=verify,
        takes_padded=takes_padded,
        cpu=Hardware.from_device(devices.device_of((inputs, jnp.zeros(())))).cpu,
        process=process,
        beams=beams,
    )
    try:
        tokens = fallback.decode(config, inputs, on_token)
        decoding.check_logits_were_finite(tokens.values)
    except FloatingPointError:
        if carry is not None:  # A text that outgrows the carry's cache gives NaN, so look for that.
            with error_prefix(error_context):
                raise_if_too_long(
                    layer, room=None, params=params, state=state, carry=carry, x=longest_x
                )
        raise
    return _trim_padding(tokens, time + steps)


def _as_prompts(prompts: Inputs) -> Padded:
    """Validates the user's prompts, and converts them to a `Padded`."""
    if isinstance(prompts, list | tuple):
        prompts = pad(prompts)
    x = require_nonempty(as_rows(prompts)).x
    array = padded.strip_lengths(x)
    if is_tree(x) or array.ndim != 2 or not jnp.issubdtype(array.dtype, jnp.integer):
        found = jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", array)
        raise TypeError(
            "prompts must be integer ids of shape (batch, time), such as [[3, 1, 4]], but got "
            f"{found}."
        )
    x = x if padded.is_padded(x) else Padded(x, np.full(len(x), x.shape[1], np.int32))
    value_checks.check_values("prompts.lengths", x.lengths, _NONEMPTY_PROMPT_RULE)
    # The vocabulary size is not known yet, so only check that the ids fit in an int32.
    value_checks.check_values("prompts", x, value_checks.id_rule(array, count=2**31 - 1))
    return x


def _check_carry(carry: PyTree, batch_size: int) -> None:
    for shape in map(np.shape, jax.tree.leaves(carry)):
        if shape[:1] != (batch_size,):
            raise ValueError(
                f"the carry must have a row for each of the {batch_size} prompts, but has an array "
                f"of shape {shape}. To use one carry for all prompts, repeat each of its arrays "
                "along the first axis."
            )


def _with_plain_ids(batch: Rows) -> Rows:
    """Replaces the `Padded` ids in `batch` with their array of values."""
    x = batch.x
    return Rows(x | {"ids": x["ids"].values} if isinstance(x, dict) else x.values)


def _get_vocabulary_size(traced: ModelTrace, ids: Padded) -> int:
    """Returns the size of the model's last output axis. Raises if the outputs are not logits."""
    shape = jax.tree.map(np.shape, padded.strip_lengths(traced.outputs))
    if is_tree(traced.outputs) or shape[:-1] != ids.values.shape:
        raise ValueError(
            f"generate needs logits of shape (batch, time, vocabulary), but for ids of shape "
            f"{ids.values.shape} the model gives {shape}."
        )
    return int(shape[-1])


def _trim_padding(tokens: Padded, length: int) -> Padded:
    """Cuts off the extra padding that rounding up the lengths has added."""
    if tokens.shape[1] == length:
        return tokens
    if is_traced(tokens):
        return Padded(tokens.values[:, :length], tokens.lengths)
    # The host slices, because a device would compile a slice for each new length.
    return Padded(jax.device_put(devices.to_host(tokens.values)[:, :length]), tokens.lengths)
