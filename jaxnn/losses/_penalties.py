"""Penalties on the weights, for the `penalty` option."""

import contextvars
import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import checks, paths
from jaxnn._core.arrays import upcast
from jaxnn._core.types import Array, Params, Penalty
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import all_layers, leaf_owners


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
        pairs = zip(
            jax.tree.leaves(params), _stacked_axes(model or self.model, params), strict=True
        )
        matrices = [upcast(leaf) for leaf, stacked in pairs if jnp.ndim(leaf) - stacked >= 2]
        # w * sign(w), unlike abs(w), has no gradient at 0.
        terms = ((w * (w if self.squared else jnp.sign(w))).sum() for w in matrices)
        return self.strength * jnp.asarray(sum(terms))


@dataclasses.dataclass(frozen=True)
class _InTraining:
    """The user's own penalty, within which a built-in one can find the model."""

    penalty: Penalty
    model: Layer

    def __call__(self, params: Params) -> Array:
        token = _TRAINED.set((self.model, params))
        try:
            return self.penalty(params)
        finally:
            _TRAINED.reset(token)


_TRAINED = contextvars.ContextVar[tuple[Layer, Params] | None]("jaxnn_trained", default=None)


def _stacked_axes(model: Layer | None, params: Params) -> list[int]:
    """For each leaf, how many leading axes a `Repeat` or an `Ensemble` has added."""
    leaves = jax.tree.leaves(params)
    if model is not None:
        require_layer("model", model)
        return [place.stacked for place in leaf_owners(model, params)]
    if (trained := _TRAINED.get()) is None:
        return [0] * len(leaves)
    axes = _stacked_axes(*trained)
    if paths.leaf_paths(params) == paths.leaf_paths(trained[1]):
        return axes
    by_identity = dict(zip(map(id, jax.tree.leaves(trained[1])), axes, strict=True))
    if any(id(leaf) not in by_identity for leaf in leaves):
        raise ValueError(
            "this penalty got arrays that are not the model's own params, so it cannot tell a "
            "stack of biases from a matrix. Give it model=, the layer that they belong to."
        )
    return [by_identity[id(leaf)] for leaf in leaves]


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
            supplies it, so only a loop of your own needs it.

    >>> float(l2_penalty(0.5)({"weight": jnp.full((2, 1), 3.0), "bias": jnp.ones(1)}))
    9.0
    """
    return _Norm(strength, True, model)


def for_model(penalty: Penalty | None, model: Layer) -> Penalty | None:
    if not (penalty is None or callable(penalty)):
        raise TypeError(f"penalty must be a function, such as l2_penalty(1e-4), not {penalty!r}.")
    if isinstance(penalty, _Norm) and penalty.model is None:
        return dataclasses.replace(penalty, model=model)
    if penalty and not is_built_in(penalty) and any(place.stacked for place in all_layers(model)):
        return _InTraining(penalty, model)
    return penalty


def is_built_in(penalty: Penalty | None) -> bool:
    return isinstance(penalty, _Norm | None)
