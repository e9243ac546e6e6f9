"""L1 and L2 penalties on a model's weights, for the `penalty` option of `fit` and `train_step`.

They apply to params with two or more axes, and so skip biases and norm scales. `Repeat` and
`Ensemble` stack several copies of a layer's params along a leading axis, which makes a bias look
like a matrix. A penalty therefore needs the model, to tell which axes come from stacking.
"""

from __future__ import annotations

import contextvars
import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import checks, paths
from jaxnn._core.arrays import is_complex, upcast
from jaxnn._core.types import Array, Params, Penalty, Scalar
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import all_layers, leaf_owners

# The model and params being trained, set only during a call of `_UserPenaltyWithModel`.
_MODEL_IN_TRAINING = contextvars.ContextVar[tuple[Layer, Params] | None](
    "jaxnn_model_in_training", default=None
)


def l1_penalty(strength: float, model: Layer | None = None) -> Penalty:
    """Returns a function of the params that computes `strength * sum(abs(w))`.

    The sum covers the params with two or more axes, so it skips biases and norm scales.

    Args:
        strength: The penalty's coefficient, at least 0.
        model: The model that the params belong to. `Repeat` and `Ensemble` add an axis to their
            params, so the model is needed to tell a stack of biases from a matrix. `fit` and
            `train_step` supply it, so pass it only in a training loop of your own.

    Returns:
        A function from params to a scalar. Pass it as `penalty=` to `fit` or `train_step`, or add
        its result to your loss.

    >>> params = {"weight": jnp.array([[3.0], [-4.0]]), "bias": jnp.ones(1)}
    >>> float(l1_penalty(0.5)(params))  # 0.5 * (3 + 4)
    3.5
    """
    return _NormPenalty(strength, squared=False, model=model)


def l2_penalty(strength: float, model: Layer | None = None) -> Penalty:
    """Returns a function of the params that computes `strength * sum(abs(w) ** 2)`.

    The sum covers the params with two or more axes, so it skips biases and norm scales.

    Args:
        strength: The penalty's coefficient, at least 0.
        model: The model that the params belong to. `Repeat` and `Ensemble` add an axis to their
            params, so the model is needed to tell a stack of biases from a matrix. `fit` and
            `train_step` supply it, so pass it only in a training loop of your own.

    Returns:
        A function from params to a scalar. Pass it as `penalty=` to `fit` or `train_step`, or add
        its result to your loss.

    >>> params = {"weight": jnp.array([[3.0], [-4.0]]), "bias": jnp.ones(1)}
    >>> float(l2_penalty(0.5)(params))  # 0.5 * (9 + 16)
    12.5
    """
    return _NormPenalty(strength, squared=True, model=model)


def check_penalty(penalty: Penalty | None) -> Penalty | None:
    """Returns the `penalty` option, and raises unless it is a function or None."""
    if penalty is not None and not callable(penalty):
        raise TypeError(f"penalty must be a function, such as l2_penalty(1e-4), not {penalty!r}.")
    return penalty


def bind_model(penalty: Penalty | None, model: Layer) -> Penalty | None:
    """Checks the `penalty` option, and returns a version of it that knows the model."""
    check_penalty(penalty)
    if isinstance(penalty, _NormPenalty):
        return dataclasses.replace(penalty, model=model) if penalty.model is None else penalty
    if penalty and any(sublayer.num_stacked_axes for sublayer in all_layers(model)):
        return _UserPenaltyWithModel(penalty, model)
    return penalty


def is_built_in(penalty: Penalty | None) -> bool:
    """Returns whether `penalty` is None, or was made by `l1_penalty` or `l2_penalty`."""
    return isinstance(penalty, _NormPenalty | None)


@dataclasses.dataclass(frozen=True)
class _NormPenalty:
    """The L1 or L2 penalty. It is compared by value, so an equal penalty reuses compiled code."""

    strength: float
    squared: bool
    model: Layer | None

    def __post_init__(self) -> None:
        strength = checks.number("strength", self.strength, "finite and at least 0")
        object.__setattr__(self, "strength", float(strength))  # The dataclass is frozen.

    def __call__(self, params: Params, model: Layer | None = None) -> Array:
        stacked_axes = _count_stacked_axes(model or self.model, params)
        matrices = [
            upcast(leaf)
            for leaf, num_stacked in zip(jax.tree.leaves(params), stacked_axes, strict=True)
            if jnp.ndim(leaf) - num_stacked >= 2
        ]
        return self.strength * jnp.asarray(sum(map(self._sum_over_matrix, matrices)))

    def _sum_over_matrix(self, w: Array) -> Array:
        if is_complex(w):  # For complex numbers, JAX's `abs` has a gradient of 0 at 0.
            return (jnp.square(w.real) + jnp.square(w.imag) if self.squared else abs(w)).sum()
        if self.squared:
            return (w * w).sum()
        return (w * jnp.sign(w)).sum()  # Unlike `abs(w)`, this has a gradient of 0 at 0.


@dataclasses.dataclass(frozen=True)
class _UserPenaltyWithModel:
    """A wrapper for a user's penalty, so that an L1 or L2 penalty inside it can find the model."""

    penalty: Penalty
    model: Layer

    def __call__(self, params: Params) -> Scalar:
        token = _MODEL_IN_TRAINING.set((self.model, params))
        try:
            return self.penalty(params)
        finally:
            _MODEL_IN_TRAINING.reset(token)


def _count_stacked_axes(model: Layer | None, params: Params) -> list[int]:
    """Returns, for each leaf of `params`, how many leading axes `Repeat` or `Ensemble` added."""
    leaves = jax.tree.leaves(params)
    if model is not None:
        require_layer("model", model)
        # `leaf_owners` gives the innermost layer that each leaf belongs to.
        return [owner.num_stacked_axes for owner in leaf_owners(model, params)]
    in_training = _MODEL_IN_TRAINING.get()
    if in_training is None:
        return [0] * len(leaves)

    trained_model, trained_params = in_training
    counts = _count_stacked_axes(trained_model, trained_params)
    if paths.leaf_paths(params) == paths.leaf_paths(trained_params):
        return counts
    # The user's penalty called this one on a subset of the params, so match arrays by identity.
    count_by_id = dict(zip(map(id, jax.tree.leaves(trained_params)), counts, strict=True))
    if any(id(leaf) not in count_by_id for leaf in leaves):
        raise ValueError(
            "this penalty got arrays that are not the model's own params, so it cannot tell a "
            "stack of biases from a matrix. Pass model=, the layer that the arrays belong to."
        )
    return [count_by_id[id(leaf)] for leaf in leaves]
