"""A mixture of experts (Shazeer et al., 2017), with the balance loss of Fedus et al. (2022)."""

import dataclasses
import functools
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp

from jaxnn._backend import expert_dispatch
from jaxnn._core import checks, masked_rows, padded, proof, sums
from jaxnn._core.arrays import abstract_like, abstract_with_rows, append_axes, upcast
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PartName, PyTree, State
from jaxnn._model.advancing import CarryHook
from jaxnn._model.capturing import is_capturing
from jaxnn._model.context import Context, require_features, takes_padded
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.structure import abstract_state, model_traits, parts_of
from jaxnn._model.traits import Traits
from jaxnn.layers._dense import Dense
from jaxnn.layers._stacked import Stacked


class Experts(Layer, _built_in=True):
    """Gives each step to its `top_k` best of `count` experts, and adds their gated outputs.

    The gates are a softmax of the part `router`, a `Dense` with no bias. The part `experts` has
    the params of `expert`, with a leading axis of `count`. No step is dropped, and padding is never
    routed.

    It logs `"expert_share"`, each expert's share of all choices. It adds the loss `"balance"`,
    which is `balance * count * sum(share * mean gate)`, and is least where the shares are even.

    Args:
        expert: A layer with no running statistics, which computes each step alone.
        features: The width of the inputs.
        count: How many experts there are.
        top_k: How many each step goes to.
        normalize: Whether the chosen gates are made to sum to 1.
        balance: The factor of the balance loss. 0 adds none.

    >>> from jaxnn import mlp
    >>> layer = Experts(mlp([8, 32, 8]), 8, 4)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    expert: Layer
    features: int
    count: int
    _: KW_ONLY
    top_k: int = 2
    normalize: bool = True
    balance: float = 0.01

    def __post_init__(self) -> None:
        require_layer("expert", self.expert)
        check_count_fields(self, "features", "count", "top_k")
        set_fields(self, normalize=checks.flag("normalize", self.normalize))
        set_fields(self, balance=checks.number("balance", self.balance, "finite and at least 0"))
        if self.top_k > self.count:
            raise ValueError(f"top_k={self.top_k} needs as many experts, but count={self.count}.")
        said = model_traits(self.expert)
        if (said.declared and not said.stepwise) or jax.tree.leaves(abstract_state(self.expert)):
            raise ValueError(
                "an expert gets some steps of some rows, so it must compute each step alone and "
                f"have no running statistics, unlike {self.expert!r}."
            )

    def parts(self) -> dict[PartName, Layer]:
        router = Dense(self.features, self.count, use_bias=False, weight_init="lecun_normal")
        return {"router": router, "experts": ExpertBank(self.expert, self.count)}

    def init(self, key: Array) -> Params:
        parts, keys = parts_of(self), jax.random.split(checks.random_key(key))
        return {name: parts[name].init(key) for name, key in zip(parts, keys, strict=True)}

    def traits(self) -> Traits:
        return Traits(rowwise=None, stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        require_features(x)

        def run(name: str, x: Inputs) -> Array:
            part = parts_of(self)[name]
            return padded.strip_lengths(
                context.run(name, part, params[name], part.init_state(), x)[0]
            )

        probabilities = jax.nn.softmax(upcast(run("router", x)))
        gates, chosen = jax.lax.top_k(probabilities, self.top_k)
        if self.normalize:
            gates /= gates.sum(axis=-1, keepdims=True)
        self._report(probabilities, chosen, context)

        if padded.is_padded(x):
            chosen = jnp.where(append_axes(x.real_steps, chosen.ndim), chosen, self.count)
        outputs = run("experts", {"steps": padded.strip_lengths(x), "chosen": chosen})
        terms = jnp.unstack(append_axes(gates, outputs.ndim) * upcast(outputs), axis=gates.ndim - 1)
        y = functools.reduce(jnp.add, terms).astype(outputs.dtype)
        return padded.Padded(y, x.lengths) if padded.is_padded(x) else y, state

    def _report(self, probabilities: Array, chosen: Array, context: Context) -> None:
        counted = jnp.ones(chosen.shape[:-1], bool)
        if context.mask is not None:
            counted = sums.mask_weights(
                masked_rows.row_mask_for(counted, context.mask.astype(bool)), counted
            )

        def mean(values: Array) -> Array:
            total = padded.zero_padded_steps(values, counted).sum(axis=tuple(range(counted.ndim)))
            return total / jnp.maximum(counted.sum(), 1).astype(total.dtype)

        share = mean(jax.nn.one_hot(chosen, self.count, dtype=probabilities.dtype).mean(axis=-2))
        context.log("expert_share", share)
        if self.balance:
            unevenness = self.count * (share * mean(probabilities)).sum()
            context.add_loss("balance", self.balance * unevenness)

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        inner = dataclasses.replace(context._without_hook(CarryHook), _position=None)
        return self.forward(params, state, x, inner)[0], None


class ExpertBank(Stacked, _built_in=True):
    """Copies of `layer`. Of `{"steps": ..., "chosen": ...}`, it gives the chosen ones' outputs."""

    count: int
    _shards_stacked_axis = True

    def _count(self) -> int:
        return self.count

    def traits(self) -> Traits:
        return Traits(stepwise=True, stacked=1)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        steps, chosen = x["steps"], x["chosen"]
        inner = dataclasses.replace(context, mask=None, real_steps=None, _unmasked_rows=None)

        def expert(
            params: Params, steps: Array, number: Array | int, inner: Context = inner
        ) -> Array:
            return inner.child(number).run(
                None, self.layer, params, self.layer.init_state(), steps
            )[0]

        # Each step becomes a row of its own, with as many axes as before.
        tokens = steps.reshape(-1, *[1] * (steps.ndim - 2), steps.shape[-1])
        if not model_traits(self.layer).rowwise:
            alone = Context(key=inner.key, training=inner.training)
            _require_rows_apart(
                lambda p, t: expert(self._copy((p, {}), 0)[0], t, 0, alone), params, tokens
            )
        if is_capturing(context):  # So that `capture` finds each expert's outputs for all steps.
            every = [expert(self._copy((params, {}), i)[0], steps, i) for i in range(self.count)]
            stacked = jnp.stack(every, axis=steps.ndim - 1)
            index = append_axes(chosen, stacked.ndim)
            return jnp.take_along_axis(stacked, index, axis=steps.ndim - 1, mode="clip"), state
        flat = chosen.reshape(-1, chosen.shape[-1])
        y = expert_dispatch.dispatch_to_experts(
            expert, params, tokens, flat, self.count, context._kernels.cpu
        )
        return y.reshape(*chosen.shape, *y.shape[steps.ndim :]), state

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None


def _require_rows_apart(expert: PyTree, params: Params, tokens: Array) -> None:
    def trace(rows: int) -> PyTree:
        return jax.make_jaxpr(expert)(abstract_like(params), abstract_with_rows(tokens, rows))

    trace(2)  # Its own errors come first.
    if not proof.prove_rowwise(trace, 2, 3, derivatives=True):
        raise ValueError(
            "the expert is neither declared nor proven to compute each row alone, so its results "
            "would depend on the other steps that it gets. If it does, give it "
            "Traits(stepwise=True)."
        )
