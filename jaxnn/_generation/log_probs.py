"""`log_probs` and `LogProbs`: how likely a language model finds each token of a text."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxnn._backend import tuning
from jaxnn._core import padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.errors import entry_point
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._engine import final_activation, heads
from jaxnn._engine.tiles import Tiling, over_tiles
from jaxnn._evaluation.predict import predict
from jaxnn._files.architecture import register_built_in
from jaxnn._model import extras
from jaxnn._model.call import LayerCall
from jaxnn._model.capturing import is_capturing
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.structure import model_traits
from jaxnn._model.traits import Traits
from jaxnn.layers._wrappers import Wrapper, state_if_changed
from jaxnn.losses._functions import softmax_cross_entropy


@entry_point
def log_probs(model: Model, params: Params, ids: Inputs, *, state: State = None) -> Inputs:
    """Each token's log-probability given those before it. It is differentiable.

    If the model ends in a layer that gives its logits, those are never held whole, in the backward
    pass either.

    Args:
        model: From ids of shape `(rows, time)` to logits of shape `(rows, time, vocabulary)`.
        params: The model's parameters.
        ids: An array or a `Padded`. For a model that takes a dict, that dict with its `"ids"`.
        state: The running statistics, if the model has any.

    Returns:
        Shape `(rows, time - 1)`, since the first token has none. A `Padded` gives a `Padded`.

    >>> from jaxnn import pad, transformer
    >>> model = transformer(10, 8, 1, 2)
    >>> log_probs(model, model.init(jax.random.key(0)), pad([[3, 1, 4], [5, 9]])).lengths.tolist()
    [2, 1]
    """
    layer, x = LogProbs(as_layer(model)), as_inputs("ids", ids)
    if is_traced((params, state, x)):
        scores = layer.apply(params, x, state=state)
    else:
        scores = predict(layer, params, x, state=state)

    def with_lengths(array: Array, text: Inputs) -> Inputs:
        return Padded(array, _one_shorter(text.lengths)) if padded.is_padded(text) else array

    return jax.tree.map(with_lengths, scores, x["ids"] if _has_ids(x) else x)


@register_built_in("LogProbs")
class LogProbs(Wrapper, _built_in=True):
    """`log_probs` as a layer, for `fit` and losses of your own. It has the params of `layer`.

    For a dict with no `"ids"`, such as `{"chosen": ..., "rejected": ...}`, it scores each entry.

    >>> from jaxnn import transformer
    >>> model = LogProbs(transformer(10, 8, 1, 2))
    >>> model.apply(model.init(jax.random.key(0)), [[3, 1, 4]]).shape
    (1, 2)
    """

    def traits(self) -> Traits:
        return Traits()

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if not isinstance(x, Mapping) or _has_ids(x):
            return self._scored(params, state, x, context)
        scores = {}
        for i, name in enumerate(sorted(x)):
            scores[name], state = self.forward(params, state, x[name], context.child(i))
        return scores, state

    def _scored(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        text = x["ids"] if _has_ids(x) else x
        if text.ndim != 2 or (isinstance(text.shape[1], int) and text.shape[1] < 2):
            raise ValueError(
                f"ids need the shape (rows, time), with 2 steps, but have {text.shape}."
            )
        ids, labels = padded.strip_lengths(text)[:, :-1], padded.strip_lengths(text)[:, 1:]
        before = Padded(ids, _one_shorter(text.lengths)) if padded.is_padded(text) else ids
        inputs = x | {"ids": before} if _has_ids(x) else before
        head, hidden, state = self._up_to_the_head(params, state, inputs, context)
        if hidden.shape[:-1] != labels.shape:
            raise ValueError(
                f"log_probs needs logits of shape (rows, time, vocabulary), but for ids of shape "
                f"{labels.shape} the model gives {hidden.shape[:-1]} before its last axis."
            )
        if head is None:
            scores = -softmax_cross_entropy(hidden, labels)
        else:
            in_tiles = functools.partial(_in_tiles, head, hidden, labels)
            scores = tuning.for_platform(in_tiles, context._kernels.cpu)
        return Padded(scores, before.lengths) if padded.is_padded(text) else scores, state

    def _up_to_the_head(
        self, params: Params, state: State, x: Inputs, context: Context
    ) -> tuple["_Head | None", Array, State]:
        """The model's head and its inputs. Without one, None and the logits."""
        mask = context._mask_without_padding()
        if (
            mask is not None
            and mask.ndim > 1
            and mask.shape[1] != (x["ids"] if _has_ids(x) else x).shape[1]
        ):
            mask = mask.any(axis=1)
        context, calls = dataclasses.replace(context, mask=mask, real_steps=None), list[LayerCall]()

        def run(params: Params) -> PyTree:
            recorder = heads.HeadRecorder()
            (y, new_state), added = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, params, state, x),
                context._with_hook(recorder),
            )
            if isinstance(y, Mapping):
                raise TypeError(f"log_probs needs logits, but the model gives the dict {list(y)}.")
            calls[:] = recorder.calls
            arguments = [(call.params, padded.strip_lengths(call.x)) for call in calls]
            return (
                padded.strip_lengths(y),
                recorder.outputs,
                arguments,
                state_if_changed(new_state, state),
                added,
            )

        if is_capturing(context):  # What is captured cannot leave a trace of its own.
            program, (logits, _, arguments, new_state, added) = None, run(params)
        else:
            program, outline = jax.make_jaxpr(run, return_shape=True)(params)
            results = jax.tree.unflatten(
                jax.tree.structure(outline), jaxpr_as_fun(program)(*jax.tree.leaves(params))
            )
            logits, _, arguments, new_state, added = results
        extras.add(context, added)
        state = state if new_state is None else new_state
        if self.layer._split_final_activation()[1] in ("softmax", "sigmoid") or (
            program and final_activation.find_in_jaxpr(program)
        ):
            raise ValueError("log_probs needs logits, but the model ends in a softmax or sigmoid.")
        number = heads.which_is_first(program, len(calls)) if program else None
        if (
            number is None
            or in_plain_mode(logits)
            or not model_traits(calls[number].layer).stepwise
        ):
            return None, logits, state
        call, (head_params, hidden) = calls[number], arguments[number]
        inner = dataclasses.replace(context, _hooks=call.context._hooks, _path=call.context._path)
        return (
            _Head(call._replace(params=head_params, context=inner), logits.shape[-1]),
            hidden,
            state,
        )


def _has_ids(x: Inputs) -> bool:
    return isinstance(x, Mapping) and "ids" in x


def _one_shorter(lengths: AnyArray) -> AnyArray:
    return lengths - (lengths > 0).astype(lengths.dtype)


class _Head(NamedTuple):
    call: LayerCall
    vocabulary: int


def _in_tiles(head: _Head, hidden: Array, labels: Array, cpu: bool) -> Array:
    """Some steps of all rows at a time, so that rows which lie on other devices stay there."""
    rows, steps = labels.shape

    @jax.checkpoint
    def scores(params: Params, tile: Rows) -> Array:
        logits = heads.run_again(head.call, params, tile.x.swapaxes(0, 1))
        return -softmax_cross_entropy(logits, tile.y.T).T

    cut = Tiling(tuning.head_steps(steps, rows * head.vocabulary, cpu=cpu))
    by_step = Rows(hidden.swapaxes(0, 1), labels.T)
    return over_tiles(lambda tile, *_: (None, scores(head.call.params, tile)), by_step, cut)[1].T
