"""`generate`: its checks, and the choice between cached and recomputed steps."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import as_data, is_traced, structs
from jaxnn._core.errors import naming
from jaxnn._core.padded import Padded, pad
from jaxnn._core.types import Array, Inputs, Params, Scalar, State
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._generation import decoding
from jaxnn._generation.decoding import Decoder, Request
from jaxnn._generation.sampling import make_sampler
from jaxnn._layers.applying import check_inputs, refuse_bad_lengths
from jaxnn._layers.cache import Uncached
from jaxnn._layers.function import Model, as_layer
from jaxnn._layers.norms import GroupNorm
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import Layer
from jaxnn._layers.sequences import SequenceLayer
from jaxnn._layers.structure import is_built_in, places
from jaxnn._layers.wrappers import LowPrecision
from jaxnn._scoring import data_checks
from jaxnn._scoring.model_traces import Trained, outputs_like

_SOME = values.Rule(lambda v: v < 1, "but a prompt needs a token. Begin it with a start id.")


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
    stop: int | Sequence[int] | None = None,
    state: State = None,
) -> Padded:
    """Continues each prompt, one token at a time. It compiles once for a shape.

    `Attention`, `LSTM`, `GRU`, a causal `Conv` and `PositionEmbedding` keep caches by themselves,
    in a `Composite` too. Where code of your own runs, one full pass checks the cached steps. If
    they differ, or a layer is not causal, `generate` warns and recomputes each prefix.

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
        stop: An id, or several, that ends a row. It is kept, and counts in the row's length.
        state: The running statistics, if the model has any.

    Returns:
        Each prompt and what follows it, with room for `time + steps` ids.

    Raises:
        ValueError: A sampling option has no key, a prompt is empty, an id is out of range, or the
            text would pass a `PositionEmbedding`'s `max_length`.
        FloatingPointError: Some logits are NaN. Under `jit`, the row then ends in -1.

    >>> from jaxnn import transformer
    >>> model = transformer(10, 8, 1, 2)
    >>> generate(model, model.init(jax.random.key(0)), [[3, 1, 4], [5]], steps=4).lengths.tolist()
    [7, 5]
    """
    steps, sampler = (
        checks.count("steps", steps, least=0),
        make_sampler(key, temperature, top_k, top_p),
    )
    body, head = as_layer(model)._split_head()
    trained, prompts = Trained(params, checked_state(body, params, state)), _as_prompts(prompts)
    check_inputs(body, params, trained.state, prompts)
    rows = Rows(prompts).ready()
    vocabulary = _vocabulary(body, trained, rows)
    if (hidden := data_checks.hidden_head(body, trained, rows.x)) == "sigmoid" or head == "sigmoid":
        raise ValueError(
            "generate needs logits over the vocabulary, but the model ends in a sigmoid."
        )
    stops = as_data("stop", np.zeros(0, int) if stop is None else stop).ravel()
    values.refuse("stop", stops, values.id_rule(stops, vocabulary))
    ids = jax.tree.map(lambda a: jnp.asarray(a, jnp.int32), padded.cleaned(rows.x))
    if not steps:
        return ids
    with naming(f"with {steps} more steps"):
        longest = jax.ShapeDtypeStruct((len(ids), ids.values.shape[1] + steps - 1), np.int32)
        refuse_bad_lengths(
            body, params, trained.state, Padded(longest, prompts.lengths + steps - 1)
        )
    decoder = Decoder(body, steps, hidden == "softmax", not is_built_in(body))
    text = _decode(decoder, Request(*trained[:2], ids, sampler, jnp.asarray(stops, jnp.int32)))
    if not is_traced(text) and (broken := np.argwhere(np.asarray(text.values) < 0)).size:
        raise FloatingPointError(
            f"the logits for step {broken[0, 1]} of row {broken[0, 0]} are not finite. Look for an "
            "id out of range, a position past max_length, or params that are not finite."
        )
    return text


def _as_prompts(prompts: Inputs) -> Padded:
    if isinstance(prompts, list | tuple):
        prompts = pad(prompts)
    x = refuse_empty(as_rows(prompts)).x
    array = padded.plain(x)
    if isinstance(x, dict) or array.ndim != 2 or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            "prompts must be integer ids of shape (batch, time), such as [[3, 1, 4]], but got "
            f"{jax.tree.map(lambda a: f'{a.dtype}{list(a.shape)}', array)}."
        )
    x = x if padded.is_padded(x) else Padded(x, np.full(len(x), x.shape[1], np.int32))
    values.refuse("prompts.lengths", x.lengths, _SOME)
    values.refuse("prompts", x, values.id_rule(array, 2**31 - 1))
    return x


def _vocabulary(body: Layer, trained: Trained, rows: Rows) -> int:
    shape = jax.tree.map(np.shape, padded.plain(outputs_like(body, trained, rows.x)))
    if isinstance(shape, dict) or shape[:-1] != rows.x.values.shape:
        raise ValueError(
            f"generate needs logits of shape (batch, time, vocabulary), but for ids of shape "
            f"{rows.x.values.shape} the model gives {shape}."
        )
    return int(shape[-1])


def _require_causal(model: Layer) -> None:
    """Raises for a built-in layer that mixes steps and keeps no cache."""
    for layer in (place.layer for place in places(model)):
        if isinstance(layer, SequenceLayer | GroupNorm) and not hasattr(layer, "_decode"):
            raise Uncached(f"{layer!r} is not causal")


def _decode(decoder: Decoder, request: Request) -> Padded:
    try:
        _require_causal(decoder.body)
        # An accelerator's products round to fewer bits by default, which would blur the check.
        with (
            jax.default_matmul_precision("highest") if decoder.checked else contextlib.nullcontext()
        ):
            text, gap = decoding.cached(decoder)(request)
    except Exception as error:
        if not (decoder.checked or isinstance(error, Uncached)):
            raise
        reason = str(error) if isinstance(error, Uncached) else f"a single step fails ({error})"
    else:
        low = any(isinstance(place.layer, LowPrecision) for place in places(decoder.body))
        narrow = any(leaf.dtype.itemsize < 4 for leaf in structs(jax.tree.leaves(request.params)))
        exact = not low and not narrow
        agrees = gap <= (2e-4 if exact else 5e-2)
        if not decoder.checked or (not is_traced(agrees) and agrees):
            return text
        if is_traced(agrees):
            return jax.lax.cond(agrees, lambda: text, lambda: decoding.recomputed(decoder)(request))
        reason = "the model's own code makes a cached step differ from the full pass"
    text = decoding.recomputed(decoder)(request)
    checks.warn(f"generate recomputes the whole prefix for each token, which is slow: {reason}.")
    return text
