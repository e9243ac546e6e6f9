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
    """The base class of layers and models. Subclass it to write a layer of your own.

    A subclass declares its options as fields, and defines `forward`. If it has parameters, it also
    defines `init`. The layer itself holds only the options: its params and state are separate
    pytrees, which you pass to `apply`.

    Every subclass becomes a frozen dataclass that is compared and hashed by value, and that JAX
    treats as static. You can therefore pass a model to a jitted function as an ordinary argument,
    and passing an equal model does not recompile the function.

    >>> import jaxnn
    >>> class Scale(jaxnn.Layer):
    ...     features: int
    ...
    ...     def init(self, key):
    ...         return {"scale": jnp.full((1, self.features), 2.0)}
    ...
    ...     def forward(self, params, state, x, context):
    ...         return params["scale"] * x, state
    >>> layer = Scale(features=2)
    >>> print(layer.apply(layer.init(jax.random.key(0)), np.array([[1.0, 3.0]])))
    [[2. 6.]]
    """

    def init(self, key: Array) -> Params:
        """Returns a pytree of newly initialized parameters, given a random key."""
        return {}

    def init_state(self) -> State:
        """Returns the initial state: arrays that are not trained, such as running statistics."""
        return {}

    def forward(
        self, params: Params, state: State, x: Inputs, context: Context, /
    ) -> OutputsAndState:
        """Computes the outputs and the new state. This is the only method that a layer must define.

        Do not call it yourself: `apply`, `fit` and the other functions call it for you.

        If the input is a `Padded` (sequences with their lengths), `x` depends on the kind of layer:

        - A layer that has parts (sublayers) receives the `Padded`, and returns a `Padded` if its
          outputs still have a time axis.
        - A layer without parts receives just the array if it declares `traits`, or if jaxnn can
          tell from its code that time steps are independent. `context.real_steps` then marks the
          padding.
        - Any other layer receives the `Padded`.

        Args:
            params: The layer's parameters, with the structure that `init` returns.
            state: The layer's state, with the structure that `init_state` returns.
            x: The inputs, of shape `(batch, ...)`.
            context: The random key, whether this is training, and other facts about this pass.

        Returns:
            A pair of the outputs, of shape `(batch, ...)`, and the new state. A layer without state
            returns `state` unchanged.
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
        """Returns the layer's `Traits`, which let jaxnn run it faster. None is always safe.

        A subclass that overrides `forward`, `output_steps` or `Composite.call` does not inherit the
        traits of its base class, since they may not hold for the new code.
        """
        return None

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        """Runs the layer on the next time steps of a sequence, for `jaxnn.advance` and `generate`.

        The default runs `forward` and advances each part. That is right for containers, and for
        layers that treat time steps independently. A layer that mixes time steps overrides it, and
        keeps what it needs to remember of the earlier time steps in a "carry".

        Args:
            params: The layer's parameters.
            state: The layer's state, which `advance` cannot update.
            carry: What the previous call returned, such as a hidden state or a key-value cache, or
                None at the start. The first axis of each array must be the batch. A carry of zeros
                should also mean the start.
            x: The next time steps, of shape `(batch, time, ...)`. Padding (False in
                `context.real_steps`) must not change `carry`.
            context: Its `position` counts each row's earlier time steps, and its `room` is the
                maximum length that a sequence will reach.

        Returns:
            The outputs for these time steps, and the next carry.

        >>> import jaxnn
        >>> class RunningSum(jaxnn.Layer):
        ...     def forward(self, params, state, x, context):
        ...         return x.cumsum(axis=1), state
        ...
        ...     def advance(self, params, state, carry, x, context):
        ...         y = x.cumsum(axis=1) + (0 if carry is None else carry)
        ...         return y, y[:, -1:]
        >>> x = np.ones((1, 2, 1))  # Two time steps.
        >>> y, carry = jaxnn.advance(RunningSum(), {}, x)
        >>> y, carry = jaxnn.advance(RunningSum(), {}, x, carry)
        >>> print(y[0, :, 0])
        [3. 4.]
        """
        return advancing.advance_with_forward(self, params, state, carry, x, context)

    @final
    @api_boundary
    def apply(
        self, params: Params, x: Inputs, *, state: State = None, key: Array | None = None
    ) -> Inputs:
        """Runs the model on a batch in inference mode. For training mode, use `apply_training`.

        The call is compiled with `jax.jit`, so the model is traced once for each input shape.

        Args:
            params: The model's parameters.
            x: Inputs of shape `(batch, ...)`: an array, a `Padded`, or a pytree of them, such as a
                dict or a tuple.
            state: The model's state, such as batch norm's running statistics. Leave it out if the
                model has none.
            key: A random key, for layers that sample at inference. Dropout stays off.

        Returns:
            The outputs, as ordinary arrays of shape `(batch, ...)`. For `Padded` inputs, they are
            zero in the padding.

        >>> import jaxnn
        >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
        >>> model.apply(model.init(key), np.ones((4, 2))).shape
        (4, 2)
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
