"""The wrapper around a model whose config asks for a kind of training that jaxnn does not have.

Saved model files refer to the class by its registered name and its fields, so those must not
change.
"""

from jaxnn._core.types import Inputs, OutputsAndState, Params, State
from jaxnn._files import architecture
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.traits import Traits
from jaxnn.layers._wrappers import Wrapper


@architecture.register_built_in("hub.InferenceOnly")
class InferenceOnly(Wrapper):
    """Runs `layer` unchanged at inference, and raises a `ValueError` with `reason` in training."""

    reason: str

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if context.training:
            raise ValueError(self.reason)
        return context.run(None, self.layer, params, state, x)
