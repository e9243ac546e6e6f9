"""Tests a layer of your own against the laws that the built-in layers keep."""

import jax

from jaxnn._core.types import Inputs
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import short_name
from jaxnn.testing import _programs as programs
from jaxnn.testing import _traits as traits
from jaxnn.testing import _values as values
from jaxnn.testing._subject import BrokenLaw, Subject

__all__ = ["check_layer"]


def check_layer(layer: Layer, x: Inputs, *, causal: bool | None = None) -> None:
    """Runs `layer` on `x` in many ways, and raises if it breaks one of the laws 13 to 20.

    It also verifies the traits that the layer claims. With `rowwise=False`, law 13 does not apply.

    A layer with no traits that cannot take a `Padded` is given the array, as it would be with them.
    A pass is evidence, not proof: the laws are tried at one set of random params.

    Args:
        layer: Any layer.
        x: A small batch of at least two different rows. Pass a `Padded` to test the laws of
            sequences, and integers to test those of ids.
        causal: Whether a step must not depend on a later one. None reads `layer.causal`.

    Raises:
        AssertionError: It names the law, and what broke it. It is a `ValueError` too.

    >>> import numpy as np
    >>> class Centered(Layer):
    ...     def forward(self, params, state, x, context):
    ...         return x - x.mean(axis=0, keepdims=True), state
    >>> try:
    ...     check_layer(Centered(), np.eye(3))
    ... except AssertionError as error:
    ...     print(error)
    Centered() breaks law 13: at inference, a row's outputs depend on the other rows.
    """
    require_layer("layer", layer)
    causal = _says_causal(layer) if causal is None else causal
    with jax.default_matmul_precision("highest"):
        subject = Subject(layer, x)
        laws = [
            (13, values.rows_stay_apart),
            (14, values.padding_never_shows),
            (15, values.empty_gives_zeros),
            *([(16, values.is_causal)] if causal else []),
            (16, values.pieces_equal_the_whole),
            (17, programs.bad_ids_are_loud),
            (18, programs.is_wide_enough),
            (19, values.derivatives_agree),
            (20, programs.weights_are_found),
        ]
        for number, law in laws:
            if breach := next(law(subject), None):
                raise BrokenLaw(f"{short_name(layer)} breaks law {number}: {breach}")
        if breach := next(traits.claims_hold(subject), None):
            raise BrokenLaw(f"{short_name(layer)} breaks its traits: {breach}")


def _says_causal(layer: Layer) -> bool:
    return getattr(layer, "causal", False) is True or getattr(layer, "padding", None) == "causal"
