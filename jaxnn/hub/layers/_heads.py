"""Subclasses of `Sequential` for text classification and for extractive question answering.

These tasks need behaviour that a plain list of layers cannot express: a default loss, pooling that
depends on the token ids, or masked logits. Inputs may be a `Padded`, which holds padded sequences
with their lengths. Saved model files refer to each class by its registered name and its fields, so
those must not change.
"""

from __future__ import annotations

import dataclasses
from dataclasses import KW_ONLY

import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Loss, OutputsAndState, Params, State
from jaxnn._files import architecture
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.hub.family import Head
from jaxnn.layers._containers import Sequential
from jaxnn.losses._functions import sigmoid_cross_entropy, squared_error

# The values of a config's `problem_type` whose loss is not the usual softmax cross-entropy.
_LOSS_BY_PROBLEM_TYPE: dict[str | None, Loss] = {
    "multi_label_classification": sigmoid_cross_entropy,
    "regression": squared_error,
}


@architecture.register_built_in("hub.Answers")
class Answers(Sequential, _is_library_code=True):
    """A question answering model, which gives each token logits for the answer's start and end.

    The softmax of these logits runs along the time axis, so padding gets a logit of `-inf`.
    """

    def traits(self) -> Traits:
        return Traits()  # The default traits declare that examples are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # If `x` arrived as the plain array of a `Padded`, `context.padded` restores its lengths.
        y, state = super().forward(params, state, context.padded(x), context)
        if padded.is_padded(y):
            y = y.filled(-jnp.inf)
        return y, state


@architecture.register_built_in("hub.Classifier")
class Classifier(Sequential, _is_library_code=True):
    """A `Sequential` text classifier that follows the conventions of transformers.

    It maps token ids of shape `(batch, time)` to logits of shape `(batch, classes)`.

    Args:
        layers: The layers by name, as in `Sequential`.
        problem: The config's `problem_type`, which selects the default loss of `fit` and
            `evaluate`. `"multi_label_classification"` selects sigmoid cross-entropy, and
            `"regression"` squared error. `hub.load` sets it from the config.
        pad_id: The id of the padding token. If given, the layer named `pool` sees each sequence
            only up to its last token that is not `pad_id`.

    >>> from jaxnn import Embedding, GlobalPool
    >>> model = Classifier({"embed": Embedding(3, 2), "pool": GlobalPool("last")}, pad_id=0)
    >>> params = {"embed": {"weight": np.array([[0.0, 0.0], [1.0, -1.0], [2.0, -2.0]])}, "pool": {}}
    >>> model.apply(params, [[1, 2, 0, 0]]).tolist()  # The vector of token 2.
    [[2.0, -2.0]]
    """

    _: KW_ONLY
    problem: str | None = None
    pad_id: int | None = None

    def traits(self) -> Traits:
        return Traits()

    def _default_loss(self) -> Loss | None:
        return _LOSS_BY_PROBLEM_TYPE.get(self.problem)

    @attaches_sequence_lengths  # Makes `x` a `Padded` again if a caller stripped its lengths.
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if self.pad_id is not None:
            ids = x.filled(self.pad_id) if padded.is_padded(x) else x
            is_token = ids != self.pad_id
            # The length up to the last token that is not padding, and at least 1.
            lengths = jnp.where(is_token, jnp.arange(ids.shape[1])[None] + 1, 1).max(axis=1)
            context = context._with_hook(_TruncateInputHook((*context._path, "pool"), lengths))
        return super().forward(params, state, x, context)


@dataclasses.dataclass(frozen=True, eq=False)
class _TruncateInputHook:
    """A hook that cuts the input sequences of the sublayer at `path` to at most `lengths`.

    A hook in the `Context` intercepts each call of a sublayer, and runs it with `proceed(call)`.
    """

    path: tuple[object, ...]
    lengths: Array

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        # Only the classifier's direct sublayers need this hook, so do not pass it further down.
        call = call._replace(context=call.context._without_hook(_TruncateInputHook))
        if call.context._path != self.path:
            return proceed(call)
        lengths = self.lengths
        if padded.is_padded(call.x):
            lengths = jnp.minimum(lengths, call.x.lengths)
        truncated = padded.zero_padding(Padded(padded.strip_lengths(call.x), lengths))
        return proceed(call._replace(x=truncated))


def convert_for_task(model: Layer, head: Head, problem_type: str | None) -> Layer:
    """Converts a `Sequential` to `Answers` or `Classifier` if the task (`head`) needs that."""
    if not isinstance(model, Sequential):
        return model
    if head == "answers":
        return Answers(model.layers, _names=model._names)
    if head != "classes" or problem_type not in _LOSS_BY_PROBLEM_TYPE:
        return model
    pad_id = getattr(model, "pad_id", None)
    return Classifier(model.layers, _names=model._names, problem=problem_type, pad_id=pad_id)
