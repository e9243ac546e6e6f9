"""Computes the log-probability that a language model gives to each token of a text.

The logits of all tokens, of shape `(batch, time, vocabulary)`, are often too large for memory. So
this finds the model's head (the last layer, which computes the logits) and runs it again on a few
time steps at a time. Nothing then uses the model's full logits, and the compiler removes them.
A `Padded` is a batch of padded sequences with their lengths.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, overload

import jax
from jax.extend.core import jaxpr_as_fun

from jaxnn._backend import tuning
from jaxnn._core import padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.containers import is_tree, reject_tree
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Inputs,
    NumpyOrJaxArray,
    OutputsAndState,
    Params,
    PyTree,
    State,
)
from jaxnn._data.rows import Rows
from jaxnn._engine import final_activation, heads
from jaxnn._engine.tiles import Tiling, map_tiles
from jaxnn._evaluation.predict import predict
from jaxnn._files.architecture import register_built_in
from jaxnn._model import extras
from jaxnn._model.boundary import api_boundary
from jaxnn._model.call import LayerCall
from jaxnn._model.capturing import is_capturing
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.structure import model_traits
from jaxnn._model.traits import Traits
from jaxnn.layers._wrappers import Wrapper, state_if_changed
from jaxnn.losses._functions import softmax_cross_entropy


@overload
def log_probs(model: Model, params: Params, ids: ArrayLike, *, state: State = None) -> Array: ...


@overload
def log_probs(
    model: Model, params: Params, ids: Mapping[str, Inputs], *, state: State = None
) -> Inputs: ...


@overload
def log_probs(model: Model, params: Params, ids: Padded, *, state: State = None) -> Padded: ...


@api_boundary
def log_probs(model: Model, params: Params, ids: Inputs, *, state: State = None) -> Inputs:
    """Returns the log-probability of each token, given the tokens before it.

    The result is differentiable. If the logits come straight from the model's last layer, they are
    computed a few time steps at a time. Neither the forward nor the backward pass then holds them
    all in memory.

    Args:
        model: Maps ids of shape `(batch, time)` to logits of shape `(batch, time, vocabulary)`.
        params: The model's parameters.
        ids: Token ids of shape `(batch, time)`, as an array or a `Padded`. If the model takes a
            dict, pass that dict with the ids under the key `"ids"`. A dict without that key is
            treated as several texts, and gives a dict of results.
        state: The running statistics, if the model has any.

    Returns:
        Log-probabilities of shape `(batch, time - 1)`, since the first token is not predicted.
        The result is a `Padded` if the ids are.

    >>> from jaxnn import Embedding
    >>> params = {"weight": np.log([[0.9, 0.1], [0.5, 0.5]])}  # Row i: the logits after token i.
    >>> scores = log_probs(Embedding(2, 2), params, [[0, 0, 1, 0]])
    >>> print(np.exp(scores).round(2))
    [[0.9 0.1 0.5]]
    """
    layer, x = LogProbs(as_layer(model)), as_inputs("ids", ids)
    if is_traced((params, state, x)):
        scores = layer.apply(params, x, state=state)
    else:
        scores = predict(layer, params, x, state=state)

    def attach_lengths(array: Array, tokens: Inputs) -> Array | Padded:
        return Padded(array, _decrement(tokens.lengths)) if padded.is_padded(tokens) else array

    return jax.tree.map(attach_lengths, scores, _get_ids(x))


@register_built_in("LogProbs")
class LogProbs(Wrapper, _is_library_code=True):
    """A layer that outputs a language model's `log_probs`, for training with a custom loss.

    It maps ids of shape `(batch, time)` to log-probabilities of shape `(batch, time - 1)`. Given a
    dict of texts without the key `"ids"`, such as `{"chosen": ..., "rejected": ...}`, it returns a
    dict with the result for each text.

    Args:
        layer: The language model, which returns logits. `LogProbs` uses its params unchanged.

    >>> from jaxnn import Embedding
    >>> params = {"weight": np.log([[0.9, 0.1], [0.5, 0.5]])}  # Row i: the logits after token i.
    >>> scores = LogProbs(Embedding(2, 2)).apply(params, {"chosen": [[0, 0]], "rejected": [[0, 1]]})
    >>> print(np.exp(scores["chosen"]).round(2), np.exp(scores["rejected"]).round(2))
    [[0.9]] [[0.1]]
    """

    def traits(self) -> Traits:
        return Traits()  # Examples are independent, and padding does not affect the outputs.

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None  # No final softmax or sigmoid to split off.

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if not isinstance(x, Mapping) or _is_dict_with_ids(x):
            return self._score_text(params, state, x, context)
        scores = {}
        for i, name in enumerate(sorted(x)):
            scores[name], state = self.forward(params, state, x[name], context.child(i))
        return scores, state

    def _score_text(
        self, params: Params, state: State, x: Inputs, context: Context
    ) -> OutputsAndState:
        """Returns the log-probabilities for one batch of ids, and the model's new state."""
        tokens = _get_ids(x)
        reject_tree("ids", tokens)
        # The length is not an `int` if it is symbolic, as under `jax.export`.
        if tokens.ndim != 2 or (isinstance(tokens.shape[1], int) and tokens.shape[1] < 2):
            raise ValueError(
                "ids must have shape (batch, time) with at least 2 time steps, but have shape "
                f"{tokens.shape}."
            )
        ids, labels = padded.strip_lengths(tokens)[:, :-1], padded.strip_lengths(tokens)[:, 1:]
        if padded.is_padded(tokens):
            ids = Padded(ids, _decrement(tokens.lengths))
        model_inputs = x | {"ids": ids} if _is_dict_with_ids(x) else ids
        head, features, state = self._run_until_head(params, state, model_inputs, context)
        if features.shape[:-1] != labels.shape:
            raise ValueError(
                f"log_probs needs logits of shape (batch, time, vocabulary), but for ids of shape "
                f"{labels.shape} the model gives {features.shape[:-1]} before its last axis."
            )
        if head is None:
            scores = -softmax_cross_entropy(features, labels)
        else:
            run_head = functools.partial(_log_probs_from_head, head, features, labels)
            # Calls `run_head(cpu)`, where `cpu` says whether the code is compiled for a CPU.
            scores = tuning.for_platform(run_head, context._kernels.cpu)
        return Padded(scores, ids.lengths) if padded.is_padded(tokens) else scores, state

    def _run_until_head(
        self, params: Params, state: State, x: Inputs, context: Context
    ) -> tuple[_Head | None, Array, State]:
        """Runs the model, and returns its head, the head's input, and the model's new state.

        If the model has no head that can run on a few time steps at a time, returns None and the
        logits in place of the first two.
        """
        # The model sees one time step fewer than this layer, so a mask per time step may not fit.
        mask = context._mask_without_padding()
        if mask is not None and mask.ndim > 1 and mask.shape[1] != _get_ids(x).shape[1]:
            mask = mask.any(axis=1)
        # `real_steps`, the mask of the padding, is for the longer sequences too, so it is reset.
        context = dataclasses.replace(context, mask=mask, real_steps=None)
        candidates: list[LayerCall] = []  # The calls of sublayers that could be the head.

        def run(params: Params) -> PyTree:
            recorder = heads.HeadRecorder()
            # Side outputs, such as auxiliary losses, have to leave this function as results.
            (y, new_state), side_outputs = extras.collect_if_wanted(
                # A wrapper's only sublayer has the name None.
                lambda inner: inner.run(None, self.layer, params, state, x),
                context._with_hook(recorder),
            )
            if is_tree(y):
                keys = f" with keys {list(y)}" if isinstance(y, Mapping) else ""
                raise TypeError(
                    f"log_probs needs logits, but the model returns a {type(y).__name__}{keys}."
                )
            candidates[:] = recorder.calls
            arguments = [(call.params, padded.strip_lengths(call.x)) for call in candidates]
            # `heads.find_output_index` needs the logits first, and the candidates' outputs next.
            return (
                padded.strip_lengths(y),
                recorder.outputs,
                arguments,
                state_if_changed(new_state, state),
                side_outputs,
            )

        if is_capturing(context):  # Activations for `parts.capture` cannot leave an inner trace.
            jaxpr, results = None, run(params)
        else:
            jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(params)
            leaves = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(params))
            results = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        logits, _, arguments, new_state, side_outputs = results
        extras.add(context, side_outputs)
        state = state if new_state is None else new_state

        _, activation = self.layer._split_final_activation()
        if activation in ("softmax", "sigmoid") or (
            jaxpr and final_activation.find_in_jaxpr(jaxpr)
        ):
            raise ValueError(
                "log_probs needs logits, but the model ends in a softmax or sigmoid. Remove it."
            )
        # The head is the candidate whose output is the model's output.
        index = heads.find_output_index(jaxpr, len(candidates)) if jaxpr else None
        if index is None or in_plain_mode(logits):  # Plain mode, as in export, has no fast paths.
            return None, logits, state
        call = candidates[index]
        if not model_traits(call.layer).stepwise:  # The layer may mix time steps.
            return None, logits, state
        # The recorded call holds tracers of the inner trace, so its arrays are replaced.
        head_params, features = arguments[index]
        head_context = dataclasses.replace(
            context, _hooks=call.context._hooks, _path=call.context._path
        )
        head = _Head(call._replace(params=head_params, context=head_context), logits.shape[-1])
        return head, features, state


class _Head(NamedTuple):
    """The call of the model's last layer, which can be repeated on other inputs."""

    call: LayerCall
    vocabulary_size: int


def _log_probs_from_head(head: _Head, features: Array, labels: Array, cpu: bool) -> Array:
    """Runs the head on a few time steps at a time, and returns the log-probabilities of `labels`.

    The loop goes over time and not over the batch, so a sharded batch stays on its devices.
    """
    batch_size, time = labels.shape

    @jax.checkpoint
    def score(params: Params, tile: Rows) -> Array:
        logits = heads.rerun_call(head.call, params, tile.x.swapaxes(0, 1))
        return -softmax_cross_entropy(logits, tile.y.T).T

    # `map_tiles` loops over slices ("tiles") of the first axis, so time is moved to that axis.
    # Its function returns a value to sum (none here) and a value to concatenate.
    tiling = Tiling(
        tuning.time_steps_per_logits_tile(time, batch_size * head.vocabulary_size, cpu=cpu)
    )
    time_major = Rows(features.swapaxes(0, 1), labels.T)
    _, scores = map_tiles(
        lambda tile, *_: (None, score(head.call.params, tile)), time_major, tiling
    )
    return scores.T


def _is_dict_with_ids(x: object) -> bool:
    return isinstance(x, Mapping) and "ids" in x


def _get_ids(x: Inputs) -> Inputs:
    return x["ids"] if _is_dict_with_ids(x) else x


def _decrement(lengths: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Subtracts 1 from each length, except that 0 stays 0."""
    return lengths - (lengths > 0).astype(lengths.dtype)
