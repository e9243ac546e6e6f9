"""Penalties on the weights, for the `penalty` option."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn import _checks
from jaxnn._arrays import widen
from jaxnn._types import Array, Params

Penalty = Callable[[Params], Array]


@dataclasses.dataclass(frozen=True)
class _Norm:
    """Equal by value, so that an equal penalty compiles nothing again."""

    strength: float
    squared: bool

    def __call__(self, params: Params) -> Array:
        matrices = [widen(leaf) for leaf in jax.tree.leaves(params) if jnp.ndim(leaf) >= 2]
        # w * sign(w), unlike abs(w), has no gradient at 0.
        terms = ((w * (w if self.squared else jnp.sign(w))).sum() for w in matrices)
        return self.strength * jnp.asarray(sum(terms))


def l1_penalty(strength: float) -> Penalty:
    """`strength * sum(abs(w))` over params with two or more axes, so no biases or norm scales."""
    return _Norm(float(_checks.number("strength", strength, "finite and at least 0")), False)


def l2_penalty(strength: float) -> Penalty:
    """`strength * sum(w ** 2)` over params with two or more axes, so no biases or norm scales.

    >>> float(l2_penalty(0.5)({"weight": jnp.full((2, 1), 3.0), "bias": jnp.ones(1)}))
    9.0
    """
    return _Norm(float(_checks.number("strength", strength, "finite and at least 0")), True)
