"""A sparse mixture of experts (Shazeer et al., 2017), with the balance loss of Fedus et al. (2022).

Here a token is one feature vector of the input: a time step of a sequence, or a row of a 2-D batch.
A masked row is an example of sample weight 0, or one that only pads the batch to a fixed size.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jaxnn._backend import expert_dispatch
from jaxnn._core import checks, masked_rows, padded, proof, sums
from jaxnn._core.arrays import abstract_like, abstract_with_rows, append_axes, upcast
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PartName, PyTree, State
from jaxnn._model.advancing import CarryHook
from jaxnn._model.capturing import is_capturing
from jaxnn._model.context import Context, attaches_sequence_lengths, check_has_feature_axis
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.layer import Layer, SublayerField
from jaxnn._model.structure import abstract_state, model_traits, parts_of
from jaxnn._model.sublayers import as_sublayer
from jaxnn._model.traits import Traits
from jaxnn.layers._dense import Dense
from jaxnn.layers._stacked import Stacked, take_copy


class Experts(Layer):
    """A mixture of experts, which routes each token to the best `top_k` of `count` experts.

    The inputs have shape `(batch, ..., features)`, and a token is one feature vector. A token's
    output is the sum of its chosen experts' outputs, weighted by their gates, so the layer returns
    the shape that `expert` does. No token is dropped, and padding is never routed.

    The gates are the softmax of the sublayer `router`, a `Dense` without a bias. The sublayer
    `experts` has the params of `expert`, with a leading axis of size `count`.

    The layer logs `"expert_share"`, the fraction of all assignments that go to each expert. It adds
    the loss `"balance"`, which is `balance * count * sum(expert_share * mean_gate)`, and is
    smallest when the experts are used equally.

    Args:
        expert: The layer that each expert is a copy of. It must process each token independently,
            and have no running statistics.
        features: The width of the inputs.
        count: The number of experts.
        top_k: The number of experts that each token is routed to.
        normalize: Whether to rescale the gates of the chosen experts to sum to 1. None does so
            only if `top_k > 1`. A single gate would become 1, and give the router no gradient.
        balance: The weight of the balance loss. With 0, no loss is added.

    >>> from jaxnn import mlp
    >>> layer = Experts(mlp([8, 32, 8]), features=8, count=4)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    expert: SublayerField
    features: int
    count: int
    _: KW_ONLY
    top_k: int = 2
    normalize: bool | None = None
    balance: float = 0.01

    def __post_init__(self) -> None:
        set_fields(self, expert=as_sublayer("expert", self.expert))
        check_integer_fields(self, "features", "count", "top_k")
        if self.normalize is not None:
            set_fields(self, normalize=checks.flag("normalize", self.normalize))
        elif self.top_k > 1:
            set_fields(self, normalize=True)
        set_fields(self, balance=checks.number("balance", self.balance, "finite and at least 0"))
        if self.top_k > self.count:
            raise ValueError(
                f"top_k={self.top_k} exceeds the number of experts, count={self.count}."
            )
        _check_expert(self.expert)

    def parts(self) -> dict[PartName, Layer]:
        router = Dense(self.features, self.count, use_bias=False, weight_init="lecun_normal")
        return {"router": router, "experts": ExpertBank(self.expert, self.count)}

    def init(self, key: Array) -> Params:
        parts, keys = parts_of(self), jax.random.split(checks.random_key(key))
        return {name: parts[name].init(key) for name, key in zip(parts, keys, strict=True)}

    def traits(self) -> Traits:
        # `rowwise=None`: rows interact (in the balance loss), but masked rows are ignored, so jaxnn
        # may add padding rows, which False would forbid. `stepwise`: time steps are independent.
        return Traits(rowwise=None, stepwise=True)

    @attaches_sequence_lengths  # Padded sequences arrive as a `Padded`, with their lengths.
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        check_has_feature_axis(x)

        def run(name: str, x: Inputs) -> Array:
            part = parts_of(self)[name]
            y, _ = context.run(name, part, params[name], part.init_state(), x)
            return padded.strip_lengths(y)

        probabilities = jax.nn.softmax(upcast(run("router", x)))
        gates, chosen = jax.lax.top_k(probabilities, self.top_k)
        if self.normalize:
            gates /= gates.sum(axis=-1, keepdims=True)
        self._add_balance_loss(probabilities, chosen, context)

        if padded.is_padded(x):  # Padding gets the index `count`, which stands for no expert.
            chosen = jnp.where(append_axes(x.real_steps, chosen.ndim), chosen, self.count)
        tokens = padded.strip_lengths(x)
        outputs = run("experts", {"steps": tokens, "chosen": chosen})
        gated = append_axes(gates, outputs.ndim) * upcast(outputs)
        top_k_axis = gates.ndim - 1
        y = functools.reduce(jnp.add, jnp.unstack(gated, axis=top_k_axis)).astype(outputs.dtype)
        return padded.Padded(y, x.lengths) if padded.is_padded(x) else y, state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # Decoding calls this on new time steps. Tokens are independent, so no `carry` is kept from
        # earlier calls, and the hook that gives sublayers their carries is removed.
        context = dataclasses.replace(context._without_hook(CarryHook), _position=None)
        return self.forward(params, state, x, context)[0], None

    def _add_balance_loss(self, probabilities: Array, chosen: Array, context: Context) -> None:
        """Logs each expert's usage and adds the balance loss, ignoring padding and masked rows."""
        is_counted = jnp.ones(chosen.shape[:-1], bool)
        if context.mask is not None:
            # The mask may have more axes than there are token axes, so reduce it to fit.
            mask = masked_rows.reduce_mask_to_match(is_counted, context.mask.astype(bool))
            is_counted = sums.apply_mask(mask, is_counted)

        def mean_over_tokens(values: Array) -> Array:
            token_axes = tuple(range(is_counted.ndim))
            total = padded.zero_padded_steps(values, is_counted).sum(axis=token_axes)
            return total / jnp.maximum(is_counted.sum(), 1).astype(total.dtype)

        assignments = jax.nn.one_hot(chosen, self.count, dtype=probabilities.dtype)
        usage = mean_over_tokens(assignments.mean(axis=-2))
        context.log("expert_share", usage)
        if self.balance:
            imbalance = self.count * (usage * mean_over_tokens(probabilities)).sum()
            context.add_loss("balance", self.balance * imbalance)


class ExpertBank(Stacked):
    """The experts of an `Experts` layer: `count` copies of `layer`, with stacked params.

    Its input is a dict. `"steps"` (for time steps) holds the tokens, with shape `(..., features)`,
    and `"chosen"` the indices of their experts, with shape `(..., top_k)`. Its output is the result
    of each chosen expert, with shape `(..., top_k, out_features)`.
    """

    count: int
    _shards_stacked_axis = True  # A device mesh may put different experts on different devices.

    def traits(self) -> Traits:
        # Time steps are independent, and the params have one extra leading axis.
        return Traits(stepwise=True, stacked=1)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        tokens, chosen = x["steps"], x["chosen"]
        # An expert gets a subset of the tokens, so clear the batch's masks: `real_steps` for
        # padding, and `mask` and `_unmasked_rows` for rows of weight 0.
        unmasked = dataclasses.replace(context, mask=None, real_steps=None, _unmasked_rows=None)

        def run_expert(
            expert_params: Params, tokens: Array, index: Array | int, context: Context = unmasked
        ) -> Array:
            # `child` gives each expert its own random key. The name None makes `run` use that key.
            context = context.child(index)
            return context.run(None, self.layer, expert_params, self.layer.init_state(), tokens)[0]

        def run_first_expert(params: Params, tokens: Array, key: Array | None) -> Array:
            bare_context = Context(key=key, training=context.training)
            return run_expert(take_copy(params, 0), tokens, 0, bare_context)

        # Each token becomes a row of the batch. Axes of size 1 keep the rank that experts expect.
        token_rows = tokens.reshape(-1, *[1] * (tokens.ndim - 2), tokens.shape[-1])
        if not model_traits(self.layer).rowwise:  # The rows are not declared to be independent.
            _check_rows_are_independent(run_first_expert, params, token_rows, context.key)

        if is_capturing(context):
            # `jaxnn.parts.capture` reports every expert's outputs for all tokens, so run them all.
            outputs = [run_expert(take_copy(params, i), tokens, i) for i in range(self.count)]
            expert_axis = tokens.ndim - 1
            stacked = jnp.stack(outputs, axis=expert_axis)
            index = append_axes(chosen, stacked.ndim)
            return jnp.take_along_axis(stacked, index, axis=expert_axis, mode="clip"), state

        chosen_per_row = chosen.reshape(-1, chosen.shape[-1])
        on_cpu = context._kernels.cpu
        y = expert_dispatch.dispatch_to_experts(
            run_expert, params, token_rows, chosen_per_row, self.count, on_cpu
        )
        return y.reshape(*chosen.shape, *y.shape[tokens.ndim :]), state

    def _num_copies(self) -> int:
        return self.count

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        # jaxnn splits off a model's final softmax or sigmoid to get logits. An expert's stays.
        return self, None


def _check_expert(expert: Layer) -> None:
    """Raises if `expert` declares that it mixes time steps, or if it has running statistics."""
    traits = model_traits(expert)
    # An expert that does not declare `traits` is checked later, from its jaxpr.
    mixes_time_steps = traits.declared and not traits.stepwise
    if mixes_time_steps or jax.tree.leaves(abstract_state(expert)):
        raise ValueError(
            "an expert gets an arbitrary subset of the tokens, so it must process each time step "
            f"independently and have no running statistics, but got {expert!r}."
        )


def _check_rows_are_independent(
    run_expert: Callable[..., Array], params: Params, tokens: Array, key: Array | None
) -> None:
    """Raises unless the expert's jaxpr proves that no row's outputs depend on another row."""

    def trace(rows: int) -> ClosedJaxpr:
        rows_of_tokens = abstract_with_rows(tokens, rows)
        return jax.make_jaxpr(run_expert)(*abstract_like((params, rows_of_tokens, key)))

    trace(2)  # If the expert itself raises, show that error instead of a failed proof.
    # The proof compares the jaxprs for two batch sizes, here 2 and 3.
    known = proof.input_statuses((params, tokens), key)
    if not proof.prove_rowwise(trace, 2, 3, derivatives=True, known=known):
        raise ValueError(
            "the expert is neither declared nor proven to process each row independently, so its "
            "outputs could depend on which other tokens it gets. If it treats every row and time "
            "step independently, give it a traits() method that returns Traits(stepwise=True)."
        )
