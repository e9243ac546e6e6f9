"""Tests that a custom layer follows the same laws as the built-in layers."""

from __future__ import annotations

import jax

from jaxnn._core.types import Inputs
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import short_name
from jaxnn.testing import _jaxpr_checks as jaxpr_checks
from jaxnn.testing import _trait_checks as trait_checks
from jaxnn.testing import _value_checks as value_checks
from jaxnn.testing._harness import LayerCheckError, LayerHarness

__all__ = ["check_layer"]


def check_layer(layer: Layer, x: Inputs, *, causal: bool | None = None) -> None:
    """Runs `layer` on `x` in many ways, and raises if it breaks one of the laws for layers.

    Call it in your tests for each layer that you write. A row is one example of a batch, and a
    `Padded` holds padded sequences with their lengths. The laws, which every built-in layer
    follows, are these:

    - **Independent rows.** At inference, rows do not affect each other. In training, a row of
      sample weight 0 affects nothing. A layer whose rows interact by design
      (`Traits(rowwise=False)`) is exempt.
    - **Padding has no effect.** The padding of a sequence affects no output, gradient or statistic.
    - **Empty sequences.** A sequence of length 0 gives zeros and finite gradients.
    - **Causality.** A causal layer ignores later time steps, and decoding with `advance` matches
      `forward`.
    - **Token ids.** An id that is out of range gives NaN, and ids are never cast to floats.
    - **Precision.** Norms, softmax, rotary angles and running statistics use at least float32.
    - **Transformations.** `jit`, `vmap`, forward mode and second derivatives work.
    - **Tied and frozen params.** Tied weights are a single array, and training can tell which
      params are frozen.

    The properties that the layer declares in `traits()` are verified too. If it declares none and
    rejects a `Padded`, it is tested on the bare array, as a layer with traits would receive it.

    Passing is evidence rather than proof, since the checks use one set of random params.

    Args:
        layer: Any layer.
        x: A small batch of shape `(batch, ...)`, with at least two different rows. Pass a `Padded`
            to test the laws about sequences, and integers to test the law about ids.
        causal: Whether to check that no time step depends on a later one. By default this is
            checked if `layer.causal` is True or `layer.padding` is `"causal"`.

    Raises:
        AssertionError: If a check fails. The message names the law and how the layer broke it. The
            exception is also a `ValueError`.

    >>> class Centered(Layer):
    ...     def forward(self, params, state, x, context):
    ...         return x - x.mean(axis=0, keepdims=True), state
    >>> try:
    ...     check_layer(Centered(), np.eye(3))
    ... except AssertionError as error:
    ...     print(error)
    Centered() breaks the law "independent rows": at inference, one row's outputs depend on others.
    """
    require_layer("layer", layer)
    causal = _declares_causal(layer) if causal is None else causal
    with jax.default_matmul_precision("highest"):
        harness = LayerHarness(layer, x)
        # Each check is a generator that yields a message for every violation that it finds.
        checks = [
            ("independent rows", value_checks.check_rows_independent),
            ("padding has no effect", value_checks.check_padding_has_no_effect),
            ("empty sequences", value_checks.check_empty_sequence),
            *([("causality", value_checks.check_causal)] if causal else []),
            ("causality", value_checks.check_advance_matches_forward),
            ("token ids", jaxpr_checks.check_invalid_ids),
            ("precision", jaxpr_checks.check_precision),
            ("transformations", value_checks.check_derivatives),
            ("tied and frozen params", jaxpr_checks.check_tied_and_frozen_params),
        ]
        for law, check in checks:
            if violation := next(check(harness), None):
                raise LayerCheckError(f'{short_name(layer)} breaks the law "{law}": {violation}')
        if violation := next(trait_checks.check_traits(harness), None):
            raise LayerCheckError(f"{short_name(layer)} breaks its traits: {violation}")


def _declares_causal(layer: Layer) -> bool:
    return getattr(layer, "causal", False) is True or getattr(layer, "padding", None) == "causal"
