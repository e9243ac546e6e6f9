"""Bases for the layers that share their answers to the engine's questions."""

from jaxnn._core import values
from jaxnn._core.types import Leaf
from jaxnn._layers.base import Layer


class Stepwise(Layer):
    """A layer that computes in floats, on the last axis."""

    def _is_stepwise(self) -> bool:
        return True

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        return values.feature_rule(x)


class Transparent(Layer):
    """A layer that leaves the values as they are at inference, so its neighbours decide on them."""
