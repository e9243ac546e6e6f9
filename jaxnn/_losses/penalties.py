"""Penalties on the weights, for the `penalty` option."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import widen
from jaxnn._core.types import Array, Params, Penalty
from jaxnn._layers.containers import Sequential
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import owners


@dataclasses.dataclass(frozen=True)
class _Norm:
    """Equal by value, so that an equal penalty compiles nothing again."""

    strength: float
    squared: bool
    model: Layer | None

    def __post_init__(self) -> None:
        strength = checks.number("strength", self.strength, "finite and at least 0")
        object.__setattr__(self, "strength", float(strength))

    def __call__(self, params: Params, model: Layer | None = None) -> Array:
        model = model or self.model or Sequential([])
        require_layer("model", model)
        pairs = zip(jax.tree.leaves(params), owners(model, params), strict=True)
        matrices = [widen(leaf) for leaf, place in pairs if jnp.ndim(leaf) - place.stacked >= 2]
        # w * sign(w), unlike abs(w), has no gradient at 0.
        terms = ((w * (w if self.squared else jnp.sign(w))).sum() for w in matrices)
        return self.strength * jnp.asarray(sum(terms))


def l1_penalty(strength: float, model: Layer | None = None) -> Penalty:
    """`strength * sum(abs(w))` over the same arrays as `l2_penalty`.

    >>> float(l1_penalty(0.5)({"weight": jnp.full((2, 1), -3.0)}))
    3.0
    """
    return _Norm(strength, False, model)


def l2_penalty(strength: float, model: Layer | None = None) -> Penalty:
    """`strength * sum(w ** 2)` over params with two or more axes, so no biases or norm scales.

    Args:
        strength: At least 0.
        model: Tells which axes a `Repeat` or `Ensemble` has added, which do not count. Training
            supplies it, unless the penalty is inside a function of your own.

    >>> float(l2_penalty(0.5)({"weight": jnp.full((2, 1), 3.0), "bias": jnp.ones(1)}))
    9.0
    """
    return _Norm(strength, True, model)


def for_model(penalty: Penalty | None, model: Layer) -> Penalty | None:
    if not (penalty is None or callable(penalty)):
        raise TypeError(f"penalty must be a function, such as l2_penalty(1e-4), not {penalty!r}.")
    if isinstance(penalty, _Norm) and penalty.model is None:
        return dataclasses.replace(penalty, model=model)
    return penalty


def is_built_in(penalty: Penalty | None) -> bool:
    return isinstance(penalty, _Norm | None)
