"""Weight normalization and spectral normalization, which rescale the `weight` of another layer."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxnn._backend.varying import vary_along, varying_axes
from jaxnn._core.arrays import upcast
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.structure import abstract_params, abstract_state
from jaxnn._model.traits import Traits
from jaxnn.layers._wrappers import Wrapper

_INITIAL_POWER_ITERATIONS = 200


class _WeightWrapper(Wrapper):
    """The base class of wrappers that run `layer` with a modified `weight`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        params = abstract_params(self.layer)
        has_weight = isinstance(params, dict) and getattr(params.get("weight"), "ndim", 0) > 1
        if (
            not has_weight
            or jax.tree.leaves(abstract_state(self.layer))
            or {"scale", "lora_a"} & set(params)  # Already wrapped in `WeightNorm` or LoRA.
        ):
            raise ValueError(
                f'{type(self).__name__} takes a layer with a matrix or kernel "weight", such as '
                f"Dense or Conv, and with no LoRA or running statistics, but got {self.layer!r}."
            )

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # The wrapper's own code mixes neither rows nor time steps.

    def _run_with_weight(
        self, params: Params, weight: Array, x: Inputs, context: Context
    ) -> Inputs:
        layer_params = {name: params[name] for name in abstract_params(self.layer)}
        layer_params["weight"] = weight.astype(jnp.result_type(params["weight"]))
        # The name None gives `layer` the wrapper's own random key.
        return context.run(None, self.layer, layer_params, self.layer.init_state(), x)[0]


class WeightNorm(_WeightWrapper):
    """Weight normalization (Salimans and Kingma, 2016), which uses `scale * weight / norm(weight)`.

    There is one norm and one learned `scale` per output feature. The params are those of `layer`
    plus `scale`, of shape `(out_features,)`, which starts as the norms of the initial weight. An
    output whose weights start at zero has no direction, so it gets a random one and a `scale` of
    zero. The inputs and outputs have the shapes that they have for `layer`.

    Args:
        layer: A layer with a matrix or kernel `weight`, such as `Dense` or `Conv`.

    >>> from jaxnn import Dense
    >>> layer = WeightNorm(Dense(2, 1, use_bias=False))
    >>> params = {"weight": np.array([[3.0], [4.0]]), "scale": np.array([10.0])}  # The norm is 5.
    >>> y = layer.apply(params, np.eye(2))
    >>> np.asarray(y).round(3).tolist()
    [[6.0], [8.0]]
    """

    def init(self, key: Array) -> Params:
        params = self.layer.init(key)
        weight, norms = params["weight"], _norm_per_output(params["weight"])
        directions = jax.random.normal(jax.random.fold_in(key, 1), weight.shape, weight.dtype)
        weight = jnp.where(norms == 0, directions / _norm_per_output(directions), weight)
        return params | {"weight": weight, "scale": norms.ravel()}

    @attaches_sequence_lengths  # Passes the lengths of padded sequences on to `layer`.
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        weight = upcast(params["weight"])
        norms = _norm_per_output(weight)
        # Weights of zero stay zero. Any step from there would be a jump, so the gradient is NaN.
        factors = upcast(params["scale"]).reshape(norms.shape) / jnp.where(norms == 0, 1, norms)
        return self._run_with_weight(params, weight * factors, x, context), state


class SpectralNorm(_WeightWrapper):
    """Spectral normalization (Miyato et al., 2018): divides a weight by its largest singular value.

    The params, and the shapes of the inputs and outputs, are those of `layer`. The state holds
    estimates of the top singular vectors, `u` for the outputs and `v` for the inputs, which each
    training pass refines by one power iteration. They start as zeros, so the first training pass
    runs 200 iterations. Until then, inference computes the singular value exactly.

    Args:
        layer: A layer with a matrix or kernel `weight`, such as `Dense` or `Conv`.

    >>> from jaxnn import Dense
    >>> layer = SpectralNorm(Dense(2, 2, use_bias=False))
    >>> params = {"weight": np.diag([4.0, 2.0])}  # The largest singular value is 4.
    >>> y = layer.apply(params, [[1.0, 1.0]], state=layer.init_state())
    >>> np.asarray(y).round(3).tolist()
    [[1.0, 0.5]]
    """

    def init_state(self) -> State:
        weight = abstract_params(self.layer)["weight"]
        return {"u": jnp.zeros(weight.shape[-1]), "v": jnp.zeros(weight.size // weight.shape[-1])}

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        weight = upcast(params["weight"])
        matrix = weight.reshape(-1, weight.shape[-1])
        u, v = jnp.asarray(state["u"], matrix.dtype), jnp.asarray(state["v"], matrix.dtype)
        constant_matrix, u, v = jax.lax.stop_gradient((matrix, u, v))

        def power_iteration(_: Array, vectors: tuple[Array, Array]) -> tuple[Array, Array]:
            u = _normalize(jnp.matmul(vectors[1], constant_matrix, precision="highest"))
            v = _normalize(jnp.matmul(constant_matrix, u, precision="highest"))
            return u, v

        is_uninitialized = ~v.any()
        # Power iteration needs an arbitrary nonzero start. This one requires no random key.
        v = jnp.where(is_uninitialized, jnp.cos(jnp.arange(v.size, dtype=v.dtype) ** 1.5), v)
        if context.training:
            iterations = jnp.where(is_uninitialized, _INITIAL_POWER_ITERATIONS, 1)
            u, v = vary_along(varying_axes((matrix, u, v)), (u, v))
            u, v = jax.lax.fori_loop(0, iterations, power_iteration, (u, v))
        estimate = (v[:, None] * matrix * u[None]).sum()  # v @ matrix @ u
        if context.training:
            singular_value, state = estimate, {"u": u, "v": v}
        else:
            singular_value = jax.lax.cond(
                is_uninitialized, lambda: jnp.linalg.norm(matrix, 2), lambda: estimate
            )
        weight = weight / jnp.where(singular_value == 0, 1, singular_value)
        return self._run_with_weight(params, weight, x, context), state


def _norm_per_output(weight: Array) -> Array:
    """Returns the L2 norm over all axes but the last."""
    return jnp.sqrt(jnp.square(weight).sum(axis=tuple(range(weight.ndim - 1)), keepdims=True))


def _normalize(vector: Array) -> Array:
    return vector / jnp.maximum(jnp.linalg.norm(vector), 1e-12)
