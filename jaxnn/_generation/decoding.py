"""The compiled loops that add one token at a time: with caches, or from the whole prefix."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import programs
from jaxnn._core import padded
from jaxnn._core.arrays import unpinned, widen
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Params, PyTree, State
from jaxnn._generation.sampling import Sampler
from jaxnn._layers.cache import Cache
from jaxnn._layers.calls import run_model
from jaxnn._layers.context import Context
from jaxnn._layers.protocol import Layer

_SKETCHES = 3


@dataclasses.dataclass(frozen=True)
class Decoder:
    body: Layer
    steps: int
    gives_probabilities: bool
    checked: bool  # Whether the user's code may make a cached step differ from the full pass.


class Request(NamedTuple):
    params: Params
    state: State
    prompts: Padded
    sampler: Sampler
    stop: Array


class Text(NamedTuple):
    tokens: Padded  # An id of -1 marks logits that were not finite, and ends its row.
    done: Array
    sketches: Array | None  # Of the logits behind each new token.


def _logits(decoder: Decoder, request: Request, ids: Padded, cache: Cache | None) -> Array:
    y = padded.plain(run_model(decoder.body, *request[:2], ids, Context(_cache=cache))[0])
    return jnp.log(y) if decoder.gives_probabilities else y


def _at(array: Array, steps: Array) -> Array:
    return jnp.take_along_axis(array, steps[..., None], axis=1, mode="clip")


def _sketch(logits: Array) -> Array:
    """The size of the logits and a few random sums of them, which any real difference changes."""
    logits = jnp.where(jnp.isfinite(logits), widen(logits), 0)
    count = logits.shape[-1]
    directions = np.random.default_rng(0).choice([-1, 1], (count, _SKETCHES)) / np.sqrt(count)
    sums = jnp.matmul(logits, directions.astype(logits.dtype), precision="highest")
    return jnp.concatenate([jnp.sqrt(jnp.square(logits).mean(-1, keepdims=True)), sums], axis=-1)


def _extend(
    decoder: Decoder,
    request: Request,
    logits: Array,
    carried: PyTree,
    advance: Callable[[Padded, PyTree], tuple[Array, PyTree]],
) -> Text:
    """`logits` follow the prompts, and `advance(tokens, carried)` gives those after `tokens`."""
    ids, rows = request.prompts, jnp.arange(len(logits))

    def add(text: Text, logits: Array, step: Array) -> Text:
        new, (values, lengths) = request.sampler.pick(logits, step), jax.tree.leaves(text.tokens)
        values = values.at[rows, lengths].set(jnp.where(text.done, 0, new))
        sketches = None if text.sketches is None else text.sketches.at[:, step].set(_sketch(logits))
        ends = (new < 0) | (new[:, None] == request.stop[None]).any(axis=1)
        return Text(
            Padded(values, lengths + (~text.done).astype(jnp.int32)), text.done | ends, sketches
        )

    def step(carry: PyTree) -> PyTree:
        text, carried, i = carry
        logits, carried = advance(text.tokens, carried)
        return add(text, logits, i), carried, i + 1

    like = jax.eval_shape(_sketch, logits)
    sketches = jnp.zeros((len(rows), decoder.steps, like.shape[-1]), like.dtype)
    empty = Padded(jnp.pad(ids.values, [(0, 0), (0, decoder.steps)]), ids.lengths)
    start = Text(empty, jnp.zeros(len(rows), bool), sketches if decoder.checked else None)
    return jax.lax.while_loop(
        lambda carry: (carry[2] < decoder.steps) & ~carry[0].done.all(),
        step,
        (add(start, logits, jnp.int32(0)), carried, jnp.int32(1)),
    )[0]


def _without_last(tokens: Padded, most: Array) -> Padded:
    return Padded(tokens.values[:, :-1].clip(0), jnp.minimum(tokens.lengths, most))


@programs.kept(16)
def cached(decoder: Decoder, request: Request) -> tuple[Padded, Array]:
    """The tokens, and by what share of the logits a step differs from the full pass, if checked."""
    return unpinned(functools.partial(_cached, decoder), request)


def _cached(decoder: Decoder, request: Request) -> tuple[Padded, Array]:
    prompts, slices = request.prompts, dict[int, PyTree]()
    cache = Cache(decoder.steps, None, slices)
    first = _at(_logits(decoder, request, prompts, cache), prompts.lengths[:, None] - 1)[:, 0]

    def advance(tokens: Padded, earlier: PyTree) -> tuple[Array, PyTree]:
        last = jnp.take_along_axis(tokens.values, tokens.lengths[:, None] - 1, axis=1).clip(0)
        cache = Cache(decoder.steps, earlier, slices)
        logits = _logits(decoder, request, Padded(last, np.ones(len(last), np.int32)), cache)
        return logits[:, 0], cache.entries

    tokens, _, sketches = _extend(decoder, request, first, cache.entries, advance)
    if sketches is None:
        return tokens, jnp.zeros(())
    whole = _logits(decoder, request, _without_last(tokens, tokens.lengths - 1), None)
    steps = prompts.lengths[:, None] - 1 + jnp.arange(decoder.steps, dtype=jnp.int32)[None]
    expected = _at(_sketch(whole), steps)
    gaps = abs(sketches - expected).max(axis=-1) / jnp.maximum(expected[..., 0], 1e-30)
    return tokens, jnp.where(steps < tokens.lengths[:, None] - 1, gaps, 0).max()


@programs.kept(16)
def recomputed(decoder: Decoder, request: Request) -> Padded:
    prompts = request.prompts

    def after(tokens: Padded) -> Array:
        return _at(_logits(decoder, request, tokens, None), tokens.lengths[:, None] - 1)[:, 0]

    def advance(tokens: Padded, _: None) -> tuple[Array, None]:
        return after(_without_last(tokens, prompts.lengths + decoder.steps - 1)), None

    unchecked = dataclasses.replace(decoder, checked=False)
    return _extend(unchecked, request, after(prompts), None, advance).tokens
