"""Layers that run another with its `weight` normalized."""

import jax
import jax.numpy as jnp

from jaxnn._core.arrays import upcast
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.structure import abstract_params, abstract_state
from jaxnn._model.traits import Traits
from jaxnn.layers._wrappers import Wrapper

_FIRST_ITERATIONS = 200


class _OfWeight(Wrapper, _built_in=True):
    def __post_init__(self) -> None:
        super().__post_init__()
        params = abstract_params(self.layer)
        has_weight = isinstance(params, dict) and getattr(params.get("weight"), "ndim", 0) > 1
        if (
            not has_weight
            or jax.tree.leaves(abstract_state(self.layer))
            or {"scale", "lora_a"} & set(params)
        ):
            raise ValueError(
                f'{type(self).__name__} takes a layer with a matrix or kernel "weight", such as '
                f"Dense or Conv, and with no LoRA or running statistics, but got {self.layer!r}."
            )

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def _run(self, params: Params, weight: Array, x: Inputs, context: Context) -> Inputs:
        own = {name: params[name] for name in abstract_params(self.layer)}
        own["weight"] = weight.astype(jnp.result_type(params["weight"]))
        return context.run(None, self.layer, own, self.layer.init_state(), x)[0]


class WeightNorm(_OfWeight, _built_in=True):
    """Gives each output's weights a learned length (Salimans and Kingma, 2016).

    Its params are those of `layer`, and `scale`, which starts at the lengths that they have.

    >>> from jaxnn import Dense
    >>> sorted(WeightNorm(Dense(2, 3)).init(jax.random.key(0)))
    ['bias', 'scale', 'weight']
    """

    def init(self, key: Array) -> Params:
        params = self.layer.init(key)
        return params | {"scale": _lengths(params["weight"]).ravel()}

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        weight = upcast(params["weight"])
        lengths = _lengths(weight)
        factors = upcast(params["scale"]).reshape(lengths.shape) / lengths
        return self._run(params, weight * factors, x, context), state


def _lengths(weight: Array) -> Array:
    """A length of 0 counts as 1, so that such weights stay 0 and have a gradient."""
    squares = jnp.square(weight).sum(axis=tuple(range(weight.ndim - 1)), keepdims=True)
    return jnp.sqrt(jnp.where(squares == 0, 1, squares))


class SpectralNorm(_OfWeight, _built_in=True):
    """Divides the weight of `layer` by its largest singular value (Miyato et al., 2018).

    Its params are those of `layer`. Its state is the singular vectors `u` and `v`, for the outputs
    and the inputs. Each training pass improves them by one power iteration. They start at zeros,
    so the first pass takes 200. Before that, the singular value is computed exactly.

    >>> from jaxnn import Dense
    >>> layer = SpectralNorm(Dense(1, 1, use_bias=False))
    >>> layer.apply({"weight": np.array([[4.0]])}, [[3.0]], state=layer.init_state()).tolist()
    [[3.0]]
    """

    def init_state(self) -> State:
        weight = abstract_params(self.layer)["weight"]
        return {"u": jnp.zeros(weight.shape[-1]), "v": jnp.zeros(weight.size // weight.shape[-1])}

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        weight = upcast(params["weight"])
        matrix = weight.reshape(-1, weight.shape[-1])
        fixed, u, v = jax.lax.stop_gradient(
            (matrix, *(jnp.asarray(state[name], matrix.dtype) for name in "uv"))
        )

        def iterate(_: Array, vectors: tuple[Array, Array]) -> tuple[Array, Array]:
            u = _unit(jnp.matmul(vectors[1], fixed, precision="highest"))
            return u, _unit(jnp.matmul(fixed, u, precision="highest"))

        is_new = ~v.any()
        v = jnp.where(is_new, jnp.cos(jnp.arange(v.size, dtype=v.dtype) ** 1.5), v)
        if context.training:
            u, v = jax.lax.fori_loop(0, jnp.where(is_new, _FIRST_ITERATIONS, 1), iterate, (u, v))
        largest = (v[:, None] * matrix * u[None]).sum()
        if not context.training:
            largest = jax.lax.cond(is_new, lambda: jnp.linalg.norm(matrix, 2), lambda: largest)
        y = self._run(params, weight / jnp.where(largest == 0, 1, largest), x, context)
        return y, {"u": u, "v": v} if context.training else state


def _unit(vector: Array) -> Array:
    return vector / jnp.maximum(jnp.linalg.norm(vector), 1e-12)
