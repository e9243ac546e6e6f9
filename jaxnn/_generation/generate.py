"""`generate`: its checks, and the choice between cached and recomputed steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import is_low_precision, is_traced, total_size
from jaxnn._core.errors import NotCausalError, entry_point, error_prefix
from jaxnn._core.padded import Padded, pad
from jaxnn._core.types import Array, Inputs, Params, PyTree, Scalar, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows, as_rows, require_nonempty
from jaxnn._engine import final_activation
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._engine.target import Target
from jaxnn._generation import decoding, host_loop
from jaxnn._generation.advance import (
    refuse_past_the_limit,
    refuse_what_passes_the_room,
    staging_device,
)
from jaxnn._generation.decoding import Decoder, Request
from jaxnn._generation.host_loop import OnToken
from jaxnn._generation.sampling import make_sampler
from jaxnn._generation.stops import as_stops
from jaxnn._model.apply import check_input_lengths, check_inputs
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import (
    all_layers,
    is_built_in,
    overrides_advance,
    parts_of,
    runs_user_code,
    traits_of,
)
from jaxnn.layers._wrappers import LowPrecision

_SOME = value_checks.ValueRule(
    lambda v: v < 1, "but a prompt needs a token. Begin it with a start id."
)


@entry_point
def generate(
    model: Model,
    params: Params,
    prompts: Inputs,
    *,
    steps: int,
    key: Array | None = None,
    temperature: Scalar = 1.0,
    top_k: int | None = None,
    top_p: Scalar | None = None,
    stop: int | Sequence[int | Sequence[int]] | None = None,
    state: State = None,
    given: Mapping[str, Inputs] | None = None,
    on_token: OnToken | None = None,
    min_p: Scalar | None = None,
    repetition_penalty: Scalar | None = None,
    process: Callable[[Padded, Array], Array] | None = None,
    carry: PyTree = None,
) -> Padded:
    """Continues each prompt, one token at a time.

    It is built on `advance`, so a token takes the same time however many came before, attention
    aside. Where code of your own has no traits, one full pass over the text checks the steps. If
    they differ, or a layer is not causal, it warns and recomputes each prefix. Where no check is
    needed, lengths are rounded up to a few sizes, so most new prompts compile nothing.

    Prompts of one length that are no `Padded` reach your code as plain arrays, if it takes them.

    Args:
        model: From ids of shape `(batch, time)` to logits of shape `(batch, time, vocabulary)`.
            It may end in a softmax.
        params: The model's parameters.
        prompts: Ids: a `Padded`, an array of shape `(batch, time)`, or lists of any lengths.
        steps: The most new tokens for a row.
        key: For sampling. None takes the most likely token.
        temperature: What the logits are divided by.
        top_k: Samples from this many of the most likely tokens.
        top_p: Of those, samples from the fewest whose probabilities add up to this.
        stop: An id, or a list of ids and of sequences of ids, of which any ends a row once it is
            generated. It is kept, and counts in the row's length.
        state: The running statistics, if the model has any.
        given: Further inputs with a row for each prompt, such as an encoder's. The model then gets
            `given | {"ids": tokens}`.
        on_token: Is called with each step's new ids, as a NumPy array of shape `(batch,)` with -1
            for rows that have ended. If the steps need the check above, the calls wait for it.
            It may return a boolean for each row, which is True to end that row.
        min_p: Leaves out the tokens that are less than this share as likely as the likeliest.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            ids in a row's prompt and new text.
        process: `process(ids, logits) -> logits` runs on the device, after that penalty and before
            the temperature. `ids` is a `Padded` of the prompts and the new text so far.
        carry: What `advance` gave for the text before the prompts. It stays valid, and its `room`
            must hold the new text too.

    Returns:
        Each prompt and what follows it, with room for `time + steps` ids.

    Raises:
        ValueError: A sampling option has no key, a prompt is empty, an id is out of range, or the
            text would pass a layer's `max_length` or the carry's room.
        TypeError: `on_token` is given under `jit` or `vmap`.
        FloatingPointError: Some logits are NaN. Under `jit`, the row then ends in -1.

    >>> from jaxnn import transformer
    >>> model = transformer(10, 8, 1, 2)
    >>> generate(model, model.init(jax.random.key(0)), [[3, 1, 4], [5]], steps=4).lengths.tolist()
    [7, 5]
    """
    steps = checks.count("steps", steps, least=0)
    sampler = make_sampler(key, temperature, top_k, top_p, min_p, repetition_penalty)
    checks.optional_function("process", process)
    body, ending = as_layer(model)._split_final_activation()
    if given is not None and (not isinstance(given, Mapping) or "ids" in given):
        raise TypeError('given must be a dict of further inputs, without the key "ids".')
    has_padding = padded.is_padded(prompts)
    variables, prompts = Variables(params, checked_state(body, params, state)), _as_prompts(prompts)
    time, size = prompts.shape[1], total_size(params)
    # The text behind a carry is not at hand for a full pass, so that needs what `advance` needs.
    is_checked = carry is None and _needs_check(body)
    _check_carry(carry, len(prompts))
    has_padding = has_padding or (not is_traced(prompts.lengths) and (prompts.lengths < time).any())
    rows = as_rows(prompts if given is None else {**given, "ids": prompts})
    # A built-in model gives the same either way, and with a `Padded` its lengths can be rounded.
    takes_padded = (
        bool(has_padding) or is_built_in(body) or not _takes(body, variables, _with_plain_ids(rows))
    )
    may_round = not (is_checked or is_traced((variables, prompts, given, sampler, carry)))
    if may_round and takes_padded and given is None and steps:
        length = tuning.prompt_length(time - 1, len(prompts), size) + 1  # The last goes in alone.
        longer = Rows(batches.pad_time_axis(prompts, length))
        rows, prompts = (longer, longer.x) if _takes(body, variables, longer) else (rows, prompts)
    seen = rows if takes_padded else _with_plain_ids(rows)
    check_inputs(body, params, variables.state, seen.x)
    traced, x = trace_model(body, variables, seen), rows.ready().x
    vocabulary = _vocabulary(traced, prompts)
    if (hidden := final_activation.find_in_trace(traced)) == "sigmoid" or ending == "sigmoid":
        raise ValueError(
            "generate needs logits over the vocabulary, but the model ends in a sigmoid."
        )
    stops = as_stops(stop, vocabulary)
    ids = x if given is None else x.pop("ids")
    ids = Padded(*(jnp.asarray(a.astype(np.int32)) for a in (ids.filled(0), ids.lengths)))
    if not steps:
        return ids
    request = Request(
        params,
        variables.state,
        ids,
        np.int32(steps),
        None if given is None else x,
        sampler,
        stops,
        carry,
    )
    with error_prefix(f"with {steps} more steps"):
        longest = jax.ShapeDtypeStruct((len(ids), time + steps - 1), np.int32)
        x = request.inputs(Padded(longest, prompts.lengths + steps - 1), takes_padded)
        check_input_lengths(body, params, variables.state, x)
        if not is_traced((prompts.lengths, carry)):
            refuse_past_the_limit(body, carry, np.asarray(prompts.lengths) + steps - 1)
    if on_token is not None and is_traced((request, jnp.zeros(()))):
        raise TypeError("on_token runs on the host. Call generate outside jit and vmap.")
    room = max(time + steps - 1, ids.values.shape[1] - 1)
    room = tuning.cache_length(room, len(ids), size) if may_round else room
    cpu = Target.on(devices.device_of((request, jnp.zeros(())))).cpu  # Under jit, even 0 is traced.
    decoder = Decoder(body, room, hidden == "softmax", is_checked, takes_padded, cpu, process)
    try:
        text = _decode(decoder, request, on_token)
        decoding.refuse_broken(text.values)
    except FloatingPointError:
        if carry is not None:  # A text that passes the carry's room gives NaN.
            with error_prefix(f"with {steps} more steps"):
                refuse_what_passes_the_room(body, None, params, variables.state, carry, x)
        raise
    if room + 1 == time + steps:
        return text
    if is_traced(text):
        return Padded(text.values[:, : time + steps], text.lengths)
    # On the host, since a device would compile a slice for each new length.
    return Padded(jax.device_put(devices.to_host(text.values)[:, : time + steps]), text.lengths)


def _check_carry(carry: PyTree, rows: int) -> None:
    for shape in map(np.shape, jax.tree.leaves(carry)):
        if shape[:1] != (rows,):
            raise ValueError(
                f"the carry must have a row for each of the {rows} prompts, but has an array of "
                f"shape {shape}. To share one, repeat each of its arrays along the first axis."
            )


def _with_plain_ids(rows: Rows) -> Rows:
    x = rows.x
    return Rows(x | {"ids": x["ids"].values} if isinstance(x, dict) else x.values)


def _takes(body: Layer, variables: Variables, rows: Rows) -> bool:
    """Whether the model can be traced for these ids, which mean the same as some other form."""
    try:
        trace_model(body, variables, rows)
    except (TypeError, ValueError, AttributeError):
        return False
    return True


def _as_prompts(prompts: Inputs) -> Padded:
    if isinstance(prompts, list | tuple):
        prompts = pad(prompts)
    x = require_nonempty(as_rows(prompts)).x
    array = padded.strip_lengths(x)
    if isinstance(x, dict) or array.ndim != 2 or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            "prompts must be integer ids of shape (batch, time), such as [[3, 1, 4]], but got "
            f"{jax.tree.map(lambda a: f'{a.dtype}{list(a.shape)}', array)}."
        )
    x = x if padded.is_padded(x) else Padded(x, np.full(len(x), x.shape[1], np.int32))
    value_checks.check_values("prompts.lengths", x.lengths, _SOME)
    value_checks.check_values("prompts", x, value_checks.id_rule(array, 2**31 - 1))
    return x


def _vocabulary(traced: ModelTrace, ids: Padded) -> int:
    shape = jax.tree.map(np.shape, padded.strip_lengths(traced.outputs))
    if isinstance(shape, dict) or shape[:-1] != ids.values.shape:
        raise ValueError(
            f"generate needs logits of shape (batch, time, vocabulary), but for ids of shape "
            f"{ids.values.shape} the model gives {shape}."
        )
    return int(shape[-1])


def _needs_check(model: Layer) -> bool:
    """Whether some layer has not declared what makes its pieces equal its whole."""

    def is_known(layer: Layer) -> bool:
        traits = traits_of(layer)
        refuses_by_itself = not runs_user_code(layer) and not parts_of(layer)  # It is not causal.
        return traits is not None and (
            traits.stepwise or overrides_advance(layer) or refuses_by_itself
        )

    return not all(is_known(place.layer) for place in all_layers(model))


def _decode(decoder: Decoder, request: Request, on_token: OnToken | None) -> Padded:
    if on_token is None:
        return _sure_text(decoder, request)
    if not decoder.is_checked:
        with contextlib.suppress(NotCausalError):
            return host_loop.decode(decoder, request, on_token)[0]
    text = _sure_text(decoder, request)
    first = devices.to_host(request.prompts.lengths)
    return host_loop.report_afterwards(on_token, text, first, int(request.steps))


def _with_carry(decoder: Decoder, request: Request) -> tuple[Padded, Array]:
    if staging_device(request.params, request) is not None:
        return host_loop.decode(decoder, request, None)
    return compiled(decoding.with_carry, decoder)(request)


def _sure_text(decoder: Decoder, request: Request) -> Padded:
    """From steps with a carry if those are shown to be right, and otherwise from whole prefixes."""
    reason = "the model's own code makes a single step differ from the full pass"
    try:
        # An accelerator's products round to fewer bits by default, which would blur the check.
        precision = jax.default_matmul_precision("highest")
        with precision if decoder.is_checked else contextlib.nullcontext():
            text, gap = _with_carry(decoder, request)
    except (TypeError, ValueError, IndexError) as error:
        if request.carry is not None or not (
            decoder.is_checked or isinstance(error, NotCausalError)
        ):
            raise
        reason = (
            str(error) if isinstance(error, NotCausalError) else f"a single step fails ({error})."
        )
    else:
        if not decoder.is_checked:
            return text
        if is_traced(agrees := gap <= _tolerance(decoder.body, request.params)):
            return jax.lax.cond(agrees, lambda: text, lambda: _recomputed(decoder, request))
        if agrees:
            return text
    text = _recomputed(decoder, request)
    checks.warn(
        f"generate recomputes the whole prefix for each token, which is slow: {reason.rstrip('.')}."
    )
    return text


def _recomputed(decoder: Decoder, request: Request) -> Padded:
    """With a `Padded`, one program serves every length."""
    variables = Variables(request.params, request.state)
    longest = padded.abstract_with_length(request.prompts, decoder.room)
    if decoder.takes_padded or _takes(decoder.body, variables, Rows(request.inputs(longest))):
        decoder = dataclasses.replace(decoder, takes_padded=True)
        return compiled(decoding.recomputed, decoder)(request)
    return decoding.recomputed_at_each_length(decoder, request)


def _tolerance(model: Layer, params: Params) -> float:
    is_coarse = any(isinstance(place.layer, LowPrecision) for place in all_layers(model))
    return 5e-2 if is_coarse or any(map(is_low_precision, jax.tree.leaves(params))) else 2e-4
