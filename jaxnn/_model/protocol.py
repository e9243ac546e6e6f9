"""The interface of a layer, as a structural type for the modules that `Layer` itself imports.

`Layer.apply` and `Layer.advance` call the code that runs layers, so that code cannot import `Layer`
without a cycle. It depends on `LayerLike` instead. The methods are documented on `Layer`.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._core.value_checks import ValueRule
from jaxnn._model.context import Context
from jaxnn._model.traits import Traits

# The type of a layer's parts (sublayers). It is always `Layer`. As a type parameter, it lets
# functions such as `parts_of` return a `Layer` to callers that pass a `Layer`.
LayerT = TypeVar("LayerT", bound="LayerLike[Any]", covariant=True)


class LayerLike(Protocol[LayerT]):
    """The methods of `Layer` that are needed to inspect and run a model."""

    _is_container: ClassVar[bool]  # Whether a layer without parts gets a `Padded` input as it is.

    @property
    def _has_user_code(self) -> bool: ...

    def __hash__(self) -> int: ...

    def init(self, key: Array) -> Params: ...

    def init_state(self) -> State: ...

    def forward(
        self, params: Params, state: State, x: Inputs, context: Context, /
    ) -> OutputsAndState: ...

    # Runs the next time steps of a sequence. `carry` is what earlier calls kept, as in a KV cache.
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]: ...

    # Maps the `(batch, time)` mask of non-padding time steps from the inputs to the outputs.
    def output_steps(self, real_steps: Array) -> Array | None: ...

    def parts(self) -> Mapping[Any, LayerT | Callable[[Any], Inputs]]: ...

    def traits(self) -> Traits | None: ...

    def _input_rule(self, x: AnyArray) -> ValueRule | None: ...

    def _calls_user_function(self) -> bool: ...

    def _limits_length(self) -> bool: ...

    def _unedited(self) -> LayerT: ...  # The layer as it was before any part was replaced.

    def _frozen_param_paths(self) -> tuple[str, ...]: ...
