"""`Layer`, the base class of every built-in and user-defined layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, final

from jaxnn._core.errors import UnknownPaddingError
from jaxnn._core.types import (
    AnyArray,
    Array,
    Inputs,
    Loss,
    OutputsAndState,
    Params,
    PartName,
    PyTree,
    State,
)
from jaxnn._core.value_checks import ValueRule
from jaxnn._model import advancing, apply, call, display
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context
from jaxnn._model.static_dataclass import StaticDataclass
from jaxnn._model.structure import has_user_forward, parts_of, traits_of
from jaxnn._model.traits import Traits


class Layer(StaticDataclass):
    """The base class of layers and models. A subclass declares fields and overrides `forward`.

    A layer holds only its options. Its params and state are separate pytrees, made by `init` and
    `init_state`. Every subclass becomes a frozen dataclass that is compared and hashed by value,
    and is registered as a static pytree. A model can therefore be passed to a jitted function as an
    ordinary argument, and passing an equal model does not recompile.

    >>> class Scale(Layer):
    ...     factor: float
    ...
    ...     def forward(self, params, state, x, context):
    ...         return self.factor * x, state
    >>> Scale(2.0).apply({}, [1.0, 2.0]).tolist()
    [2.0, 4.0]
    """

    def init(self, key: Array) -> Params:
        """Returns newly initialized parameters."""
        return {}

    def init_state(self) -> State:
        """Returns the initial state: arrays that are not trained, such as running statistics."""
        return {}

    def forward(
        self, params: Params, state: State, x: Inputs, context: Context, /
    ) -> OutputsAndState:
        """Returns the outputs and the new state. This is the only method that a layer must define.

        If the input is a `Padded` (sequences with their lengths), `x` depends on the kind of layer:

        - A layer that has parts (sublayers) receives the `Padded`, and returns a `Padded` if its
          outputs still have a time axis.
        - A layer without parts receives just the array if it declares `traits`, or if its jaxpr
          shows that time steps are independent. The padding mask is then `context.real_steps`.
        - Any other layer receives the `Padded`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def output_steps(self, real_steps: Array) -> Array | None:
        """Returns the padding mask of the outputs, given the padding mask of the inputs.

        Override it in a layer that receives the plain array of a `Padded` and changes the time
        axis, as a strided convolution does. By default the mask is unchanged.

        Args:
            real_steps: Booleans of shape `(batch, time)`, which are false in the padding.

        Returns:
            The same kind of mask for the outputs, or None if the outputs have no time axis.
        """
        if any(part.output_steps(real_steps) is not real_steps for part in parts_of(self).values()):
            raise UnknownPaddingError(
                f"the output lengths of {self!r} are only known once it has run. Return that layer "
                "from the parts() method of its container, and run it with context.run."
            )
        return real_steps

    def parts(self) -> Mapping[Any, LayerOrFunction]:
        """Returns the sublayers, which `forward` runs with `context.run`.

        Each key is the string or list index under which the part's params are found in this
        layer's params. A wrapper whose params are simply those of its one part uses the key None.
        A part may also be a function of `x`.
        """
        return {}

    def traits(self) -> Traits | None:
        """Declares properties that let jaxnn run the layer faster. None is always safe.

        A subclass that overrides `forward`, `output_steps` or `Composite.call` (that class's
        simpler form of `forward`) does not inherit the traits of its base class.
        """
        return None

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        """Runs the layer on the next time steps of a sequence, as in decoding.

        The default runs `forward` and advances each part. That is right for containers, and for
        layers that treat time steps independently. A layer that mixes time steps overrides it.

        Args:
            params: The layer's parameters.
            state: The layer's state, which `advance` cannot update.
            carry: What the previous call returned, such as a hidden state or a key-value cache, or
                None at the start. The first axis of each array must be the batch. A carry of zeros
                should also mean the start.
            x: The next time steps. Padding (False in `context.real_steps`) must not change `carry`.
            context: Its `position` counts each row's earlier time steps, and its `room` is the
                maximum length that a sequence will reach.

        Returns:
            The outputs for these time steps, and the next carry.
        """
        return advancing.advance_with_forward(self, params, state, carry, x, context)

    @final
    @api_boundary
    def apply(
        self, params: Params, x: Inputs, *, state: State = None, key: Array | None = None
    ) -> Inputs:
        """Runs the model in inference mode under `jax.jit`, so it is traced once for each shape.

        Args:
            params: The model's parameters.
            x: An array, a `Padded`, or a pytree of them, such as a dict or a tuple.
            state: The running statistics, if the model has any.
            key: A random key, for layers that sample at inference. Dropout stays off.

        Returns:
            The outputs as plain arrays. For `Padded` inputs they are zero at padded time steps.
        """
        return apply.apply(self, params, x, state, key)

    if not TYPE_CHECKING:  # Type checkers still report a call of a layer, before it runs.

        def __call__(self, *arguments: object, **options: object) -> None:
            raise TypeError(
                f"a {type(self).__name__} holds no params, so it cannot be called. Use "
                "model.apply(params, x), with params = model.init(key). Inside Composite.call, "
                'use run("name", x).'
            )

        __call__.only_raises = True  # For `checks.is_function`.

    def __str__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _run_as_part(
        self, name: PartName, params: Params, state: State, x: Inputs, context: Context
    ) -> OutputsAndState:
        """Runs this layer for `Context.run`, which cannot import `call.py` without a cycle."""
        return call.run_part(name, self, params, state, x, context)

    # Built-in layers override the following to help with checks and with the default loss.

    # Whether the layer receives a `Padded` as it is, even if the layer has no parts.
    _is_container: ClassVar[bool] = False

    # Whether the leading axis along which the layer stacks its parts' params may be sharded.
    _shards_stacked_axis: ClassVar[bool] = False

    def _default_loss(self) -> Loss | None:
        """Returns the loss to use by default, or None if the final activation decides."""
        return None

    def _preserves_length(self) -> bool:
        """Whether the layer's own code is known to output as many time steps as it receives."""
        traits = traits_of(self)
        return traits is not None and traits.stepwise

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        """Returns the model without its final softmax or sigmoid, and that activation's name.

        The returned model takes the same params. The name is None if there is no such activation.
        """
        return self, None

    def _input_rule(self, x: AnyArray) -> ValueRule | None:
        """Returns the rule that this layer's inputs must obey, such as the range of valid ids."""
        return None

    def _calls_user_function(self) -> bool:
        """Whether a built-in `forward` only calls a function that the user gave the layer."""
        return False

    def _limits_length(self) -> bool:
        """Whether the layer raises `SequenceLengthError` for sequences of some lengths."""
        return False

    def _max_decoding_length(self) -> int | None:
        """Returns a maximum sequence length that applies only in `advance` and `generate`."""
        return None

    # The layers that `jaxnn.parts` inserts into a model override the following two.

    def _unedited(self) -> Layer:
        """Returns the original layer if this is an edited stand-in for it, and otherwise `self`."""
        return self

    def _frozen_param_paths(self) -> tuple[str, ...]:
        """Returns the paths of individual arrays in the params that training must not update."""
        return ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if has_user_forward(cls):
            # These describe a built-in `forward`, so they may be wrong for the user's override.
            for name in ("_split_final_activation", "_input_rule", "_preserves_length"):
                setattr(cls, name, vars(cls).get(name, vars(Layer)[name]))


# What a container takes as a sublayer. It wraps a function of `x` in an `Activation`.
LayerOrFunction: TypeAlias = Layer | Callable[[Any], Inputs]
# A field that is given a `LayerOrFunction`, and holds a `Layer` once `__post_init__` has run.
SublayerField: TypeAlias = Layer | Any


def require_layer(name: str, value: object) -> None:
    """Raises a `TypeError` that names the argument unless `value` is a `Layer`."""
    if not isinstance(value, Layer):
        raise TypeError(
            f"{name} must be a Layer, such as Dense(2, 3) or Activation('relu'), but got {value!r}."
        )
