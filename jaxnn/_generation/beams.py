"""Beam search: which continuations survive a step, and how their caches follow them.

A row is one prompt, and its beams are the continuations that are still being extended. The model
runs under `vmap` over the beams, so it sees the same rows as in greedy search. Whatever does not
depend on the new tokens, such as an encoder's outputs, then exists only once for each row.

The rules are those of Hugging Face transformers with `early_stopping=False`, so the tokens agree.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu.staging import trace_once
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, PyTree, Scalar
from jaxnn._generation.stops import has_stopped

# Maps the text so far and the carry (the model's caches) to the next logits and the new carry.
GetLogits = Callable[[Padded, PyTree], tuple[Array, PyTree]]


class Beams(NamedTuple):
    """The state of a beam search. Every array has the batch as its first axis.

    A text's "path" has, for each step, the index of the beam whose logits gave the text its token.
    """

    tokens: Padded  # The best finished text. An id of -1 marks a search that failed.
    path: Array  # The path of `tokens`, with shape `(batch, time)`.
    finished_scores: Array  # The best `(batch, beams)` scores of finished texts, best first.
    beam_ids: Array  # The texts of the beams, with shape `(batch, beams, time)`.
    beam_paths: Array  # Their paths, with the same shape.
    beam_length: Array  # All beams of a row have one length.
    beam_scores: Array  # The sums of log-probabilities, best first. A dead beam has `-inf`.
    done: Array  # Whether the result in `tokens` is final.


def init_beams(prompts: Padded, beams: int) -> Beams:
    """Starts from `prompts`, which are padded to the final length. Only one beam is alive."""
    ids = prompts.values[:, None].repeat(beams, axis=1)
    paths, no_scores = np.zeros(ids.shape, np.int32), np.full(ids.shape[:2], -np.inf, np.float32)
    scores, done = no_scores.copy(), np.zeros(len(ids), bool)
    scores[:, 0] = 0
    return Beams._make((prompts, paths[:, 0], no_scores, ids, paths, prompts.lengths, scores, done))


def map_beams(function: Callable[..., Array], beams: Beams, *arrays: Array) -> Array:
    """Calls `function(texts, *arrays)` for each beam. Axis 1 of arrays and result is the beam."""

    def call(ids: Array, *arrays: Array) -> Array:
        return function(Padded(ids, beams.beam_length), *arrays)

    return jax.vmap(call, in_axes=1, out_axes=1)(beams.beam_ids, *arrays)


def extend(
    beams: Beams,
    log_probs: Array,
    step: Array,
    is_last: Array,
    stops: Array,
    length_penalty: Scalar,
) -> tuple[Beams, Array]:
    """Extends the beams by a token, given `log_probs` of shape `(batch, beams, vocabulary)`.

    Returns:
        The new state, and the index of the beam that each new beam continues, as `(batch, beams)`.
    """
    # A stop ends at most one continuation of a beam, so this many tokens leave enough that go on.
    count = min(log_probs.shape[1] + len(stops), log_probs.shape[2])
    top_log_probs, top_ids = _top_k(log_probs.astype(jnp.float32), count)
    is_invalid = ~(log_probs < jnp.inf).all(axis=2)
    extend_row = functools.partial(_extend_row, step, is_last, stops, length_penalty)
    return jax.vmap(extend_row)(beams, top_log_probs, top_ids, is_invalid)


def _extend_row(
    step: Array,
    is_last: Array,
    stops: Array,
    length_penalty: Scalar,
    old: Beams,
    log_probs: Array,
    new_ids: Array,
    is_invalid: Array,
) -> tuple[Beams, Array]:
    """Does `extend` for one row, given the likeliest `new_ids` of each beam."""
    num_beams, is_alive = len(old.beam_scores), old.beam_scores > -jnp.inf
    scores = jnp.where(
        (is_alive & ~is_invalid)[:, None], old.beam_scores[:, None] + log_probs, -jnp.inf
    )

    # The candidates, best first.
    scores, order = jax.lax.top_k(scores.ravel(), scores.size)
    parents, length = order // new_ids.shape[1], old.beam_length + 1
    ids = old.beam_ids[parents].at[:, old.beam_length].set(new_ids.ravel()[order])
    paths = old.beam_paths[parents].at[:, step].set(parents)
    ends = has_stopped(Padded(ids, jnp.full(len(ids), length)), step + 1, stops) | is_last

    # A candidate that ends only counts if it is among the `num_beams` best.
    divisor = (step + 1).astype(jnp.float32) ** jnp.asarray(length_penalty, jnp.float32)
    final_scores = jnp.where(ends, scores / divisor, -jnp.inf)[:num_beams]
    finished_scores, _ = jax.lax.top_k(jnp.append(old.finished_scores, final_scores), num_beams)
    beam_scores, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), num_beams)
    # The search is over once the best beam, if it ended here, would not rank among the finished.
    is_over = beam_scores[0] / divisor <= finished_scores[-1]
    has_failed = (is_alive & is_invalid).any() | (is_over & (finished_scores[0] == -jnp.inf))

    best = final_scores.argmax()
    best_ids = jnp.where(has_failed, ids[best].at[old.beam_length].set(-1), ids[best])
    is_new_result = ~old.done & (has_failed | (final_scores[best] > old.finished_scores[0]))
    *result, path = jax.tree.map(
        functools.partial(jnp.where, is_new_result),
        (best_ids, length, paths[best]),
        (old.tokens.values, old.tokens.lengths, old.path),
    )
    tokens = jax.tree.unflatten(jax.tree.structure(old.tokens), result)  # It has no batch axis.
    done = old.done | is_over | has_failed
    new = Beams(tokens, path, finished_scores, ids[kept], paths[kept], length, beam_scores, done)
    return new, parents[kept]


def _top_k(x: Array, k: int) -> tuple[Array, Array]:
    """Calls `lax.top_k` on a matrix, for which a CPU selects without sorting whole rows."""
    values, indices = jax.lax.top_k(x.reshape(-1, x.shape[-1]), k)
    return values.reshape(*x.shape[:-1], k), indices.reshape(*x.shape[:-1], k)


def map_texts(function: Callable[[Padded, Array], Array], beams: Beams, logits: Array) -> Array:
    """Calls `function(texts, their_logits)` for the result and for each of the last beams.

    `logits` has shape `(batch, steps, beams, vocabulary)`. Each call gets those from which its
    texts' tokens were chosen, with shape `(batch, steps, vocabulary)`.
    """

    def call(texts: Padded, paths: Array) -> Array:
        paths = paths[:, : logits.shape[1], None, None]
        return function(texts, jnp.take_along_axis(logits, paths, axis=2)[:, :, 0])

    for_beams = map_beams(call, beams, beams.beam_paths)
    return jnp.column_stack([call(beams.tokens, beams.path), for_beams])


class _PerBeam(NamedTuple):
    """An array of a carry that differs between beams, with shape `(beams, batch, ...)`."""

    array: Array


def _is_per_beam(node: object) -> bool:
    return isinstance(node, _PerBeam)


def _count_per_beam(carry: PyTree) -> int:
    return sum(map(_is_per_beam, jax.tree.leaves(carry, is_leaf=_is_per_beam)))


def next_logits(get_logits: GetLogits, beams: Beams, carry: PyTree) -> tuple[Array, PyTree]:
    """Returns logits of shape `(batch, beams, vocabulary)`, and the new carry.

    In both carries, the arrays that differ between beams are wrapped in `_PerBeam`.
    """
    structures = []

    def run_beam(ids: Array, carry: PyTree) -> PyTree:
        carry = jax.tree.map(
            lambda a: a.array if _is_per_beam(a) else a, carry, is_leaf=_is_per_beam
        )
        logits, carry = get_logits(Padded(ids, beams.beam_length), carry)
        arrays, structure = jax.tree.flatten(carry)
        structures.append(structure)
        is_mapped = _are_mapped(arrays, ids)
        own = {i: _PerBeam(array) for i, array in enumerate(arrays) if is_mapped[i]}
        return logits, own, {i: array for i, array in enumerate(arrays) if i not in own}

    axes = jax.tree.map(lambda a: 0 if _is_per_beam(a) else None, carry, is_leaf=_is_per_beam)
    logits, own, shared = jax.vmap(run_beam, (1, axes), (1, 0, None))(beams.beam_ids, carry)
    return logits, jax.tree.unflatten(structures[0], [a for _, a in sorted((own | shared).items())])


def _are_mapped(arrays: list[Array], mapped_array: Array) -> list[bool]:
    """Returns whether the enclosing `vmap`, which maps `mapped_array`, maps each of `arrays`."""
    answers = []
    probe = jax.custom_batching.custom_vmap(lambda _: ())

    @probe.def_vmap
    def record(_size: int, is_mapped: PyTree, _arrays: PyTree) -> PyTree:
        answers.append(is_mapped[0][1:])
        return (), ()

    probe(jax.lax.stop_gradient([mapped_array, *arrays]))
    return list(answers[0])


def fork_carry(get_logits: GetLogits, beams: Beams, carry: PyTree) -> PyTree:
    """Gives each beam a copy of those arrays of `carry` that later steps will make differ.

    After that, a step keeps the shapes of the carry, as a compiled loop requires.
    """

    def fork(array: PyTree, later: PyTree) -> PyTree:
        if _is_per_beam(array) or not _is_per_beam(later):
            return array
        return _PerBeam(jnp.broadcast_to(array, (beams.beam_ids.shape[1], *array.shape)))

    while carry is not None:  # A difference may take several steps to reach an array.
        _, later = jax.eval_shape(functools.partial(next_logits, get_logits), beams, carry)
        forked = jax.tree.map(fork, carry, later, is_leaf=_is_per_beam)
        if _count_per_beam(forked) == _count_per_beam(carry):
            break
        carry = forked
    return carry


# A large model on CPU then reorders one array per compiled call. One call for all of them would
# allocate a temporary copy of the entire cache for every token.
@trace_once
def _take_beams(array: Array, parents: Array) -> Array:
    return array[parents.T, jnp.arange(len(parents))[None]]


def reorder_carry(carry: PyTree, parents: Array) -> PyTree:
    """Gives each beam the carry of the beam that it continues. Shared arrays are not touched."""

    def reorder(node: PyTree) -> PyTree:
        return _PerBeam(_take_beams(node.array, parents)) if _is_per_beam(node) else node

    return jax.tree.map(reorder, carry, is_leaf=_is_per_beam)
