"""A `Sequential` whose head needs more than its layers say."""

import dataclasses
from dataclasses import KW_ONLY

import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs, Loss, OutputsAndState, Params, State
from jaxnn._files import architecture
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._containers import Sequential
from jaxnn.losses._functions import sigmoid_cross_entropy, squared_error

_LOSSES: dict[str | None, Loss] = {
    "multi_label_classification": sigmoid_cross_entropy,
    "regression": squared_error,
}


@architecture.register_built_in("hub.Answers")
class Answers(Sequential, _built_in=True):
    """Its logits are compared along time, so those of the padding are `-inf`."""

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y, state = super().forward(params, state, context.padded(x), context)
        return y.filled(-jnp.inf) if padded.is_padded(y) else y, state


@architecture.register_built_in("hub.Classifier")
class Classifier(Sequential, _built_in=True):
    """It has the default loss of its `problem`, and pools the last id that is not `pad_id`."""

    _: KW_ONLY
    problem: str | None = None
    pad_id: int | None = None

    def traits(self) -> Traits:
        return Traits()

    def _default_loss(self) -> Loss | None:
        return _LOSSES.get(self.problem)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if self.pad_id is not None:
            ids = x.filled(self.pad_id) if padded.is_padded(x) else x
            ends = jnp.where(ids != self.pad_id, jnp.arange(ids.shape[1])[None] + 1, 1).max(axis=1)
            context = context._with_hook(_PoolingAt((*context._path, "pool"), ends))
        return super().forward(params, state, x, context)


@dataclasses.dataclass(frozen=True, eq=False)
class _PoolingAt:
    """A hook that ends the sequences there for the part at `path`, and leaves other parts."""

    path: tuple[object, ...]
    ends: Inputs

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        call = call._replace(context=call.context._without_hook(_PoolingAt))
        if call.context._path != self.path:
            return proceed(call)
        ends = jnp.minimum(self.ends, call.x.lengths) if padded.is_padded(call.x) else self.ends
        return proceed(
            call._replace(x=padded.zero_padding(Padded(padded.strip_lengths(call.x), ends)))
        )


def for_head(model: Layer, head: str, problem: str | None) -> Layer:
    """What any family's model becomes for this head."""
    if not isinstance(model, Sequential):
        return model
    if head == "answers":
        return Answers(model.layers, _names=model._names)
    if head != "classes" or problem not in _LOSSES:
        return model
    pad_id = getattr(model, "pad_id", None)
    return Classifier(model.layers, _names=model._names, problem=problem, pad_id=pad_id)
