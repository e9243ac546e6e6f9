"""`Traits`, with which a layer or a loss declares properties that allow faster execution."""

from __future__ import annotations

import dataclasses
import functools

from jaxnn._core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """Promises that a custom layer or loss makes about its code, so that jaxnn can run it faster.

    Traits are optional. A layer returns them from its `traits` method, and a loss declares them
    with `loss.traits = Traits(...)`. jaxnn trusts them, so test a layer's traits with
    `testing.check_layer`.

    Any `Traits`, even the default, also promises that a sequence's padding never affects the
    outputs at other time steps. A container's traits describe its own code, and not its sublayers.

    Args:
        rowwise: How the rows (examples) of a batch interact. True means that they are independent,
            so a batch may be split or have padding rows added. None means that rows interact, as in
            batch norm, but the layer ignores those where `context.mask` is false. False means that
            rows interact by design, as the nodes of a graph do, so the layer always gets the batch
            exactly as it was given.
        stepwise: Whether the output at each time step depends only on the input at that time step.
        float32: Whether the layer computes in float32 even inside a `LowPrecision` wrapper.
        stacked: How many leading axes the layer adds to its sublayers' params. `Repeat` adds one.
        frozen: Whether training leaves the params and state of the layer's sublayers unchanged.

    >>> import jaxnn
    >>> class Double(jaxnn.Layer):
    ...     def traits(self):
    ...         return jaxnn.Traits(stepwise=True)
    ...
    ...     def forward(self, params, state, x, context):
    ...         return jnp.add(x, x), state  # `x` is an ordinary array, even for padded inputs.
    >>> print(Double().apply({}, jaxnn.pad([[1.0, 4.0], [9.0]])))
    [[ 2.  8.]
     [18.  0.]]
    """

    rowwise: bool | None = True
    stepwise: bool = False
    float32: bool = False
    stacked: int = 0
    frozen: bool = False

    def __post_init__(self) -> None:
        checks.integer("stacked", self.stacked, minimum=0)
        for name in ("rowwise", "stepwise", "float32", "frozen"):
            if name != "rowwise" or self.rowwise is not None:
                object.__setattr__(self, name, checks.flag(name, getattr(self, name)))


def function_traits(function: object) -> Traits | None:
    """Returns the traits that a loss or a model function declares in its `traits` attribute."""
    traits = getattr(function, "traits", None)
    if not isinstance(traits, Traits):
        return function_traits(function.func) if isinstance(function, functools.partial) else None
    # `functools.wraps` copies attributes, but a wrapper may not have the traits of what it wraps.
    is_copied = traits is getattr(getattr(function, "__wrapped__", None), "traits", None)
    return None if is_copied else traits
