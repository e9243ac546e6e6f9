"""`check_layer` passes correct layers, and names the law that an incorrect layer breaks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from jaxnn import (
    Activation,
    BatchNorm,
    Dense,
    Dropout,
    Flatten,
    Frozen,
    Layer,
    LayerNorm,
    Sequential,
)
from tests.support import MeanOverTime, problem, sequences

X, IDS = problem(rows=4)[2], np.array([[0, 3], [2, 1]])


class FunctionLayer(Layer):
    """A custom layer that computes `function(weight, x, context)`."""

    function: object
    pools: bool = False
    causal: bool = False

    def init(self, key):
        return {"w": jax.random.normal(key, (4, 3))}

    def forward(self, params, state, x, context):
        return self.function(params["w"], x, context), state

    def output_steps(self, real_steps):
        return None if self.pools else real_steps


class IgnoresMask(Layer):
    """Updates its running mean without respecting `context.mask`."""

    def init_state(self):
        return {"mean": jnp.zeros(3)}

    def forward(self, params, state, x, context):
        return x, {"mean": x.mean(axis=0)} if context.training else state


class DuplicatedWeights(Layer):
    """Initializes two params to the same random array."""

    def init(self, key):
        return dict.fromkeys("ab", jax.random.normal(key, (3, 3)))

    def forward(self, params, state, x, context):
        return x @ params["a"] @ params["b"].T, state


@jax.custom_vjp
def reverse_only(x):
    return x


reverse_only.defvjp(lambda x: (x, None), lambda _, g: (g,))


def step_mask(x, context):
    mask = jnp.ones(x.shape[:2], bool) if context.real_steps is None else context.real_steps
    return mask[..., None]


def masked_mean(w, x, context):
    return jnp.where(step_mask(x, context), x, 0).sum(axis=1) / step_mask(x, context).sum(axis=1)


BROKEN = [
    ("independent rows", FunctionLayer(lambda w, x, c: x - x.mean(axis=0, keepdims=True)), X),
    ("independent rows", IgnoresMask(), X),
    (
        "padding has no effect",
        FunctionLayer(lambda w, x, c: x.mean(axis=1), pools=True),
        sequences(),
    ),
    (
        "padding has no effect",
        FunctionLayer(lambda w, x, c: (x * step_mask(x, c)).sum(axis=1), pools=True),
        sequences(),
    ),
    ("padding has no effect", FunctionLayer(lambda w, x, c: x[:, ::2]), sequences()),
    ("empty sequences", FunctionLayer(masked_mean, pools=True), sequences((5, 2))),
    ("causality", FunctionLayer(lambda w, x, c: x[:, ::-1], causal=True), X.reshape(2, 2, 3)),
    ("token ids", FunctionLayer(lambda w, x, c: w[x]), IDS),
    ("token ids", FunctionLayer(lambda w, x, c: jax.nn.one_hot(x, 4) @ w), IDS),
    (
        "token ids",
        FunctionLayer(lambda w, x, c: w.at[x.astype(float).astype(int)].get(mode="fill")),
        IDS,
    ),
    (
        "precision",
        FunctionLayer(lambda w, x, c: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))),
        X,
    ),
    ("precision", FunctionLayer(lambda w, x, c: jax.nn.softmax(x)), X),
    ("transformations", FunctionLayer(lambda w, x, c: reverse_only(x)), X),
    ("transformations", FunctionLayer(lambda w, x, c: x * jax.lax.stop_gradient(x)), X),
    ("tied and frozen params", DuplicatedWeights(), X),
]


@pytest.mark.parametrize(("law", "layer", "x"), BROKEN)
@pytest.mark.breadth
def test_a_broken_law_is_named(law, layer, x):
    with pytest.raises(AssertionError, match=f'breaks the law "{law}":'):
        jaxnn.testing.check_layer(layer, x)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (
            Sequential([Frozen(Dense(3, 3)), BatchNorm(3), LayerNorm(3), MeanOverTime()]),
            sequences(),
        ),
        (Sequential([Flatten(), Dropout(0.5), Activation("softmax")]), sequences((6, 6))),
    ],
)
@pytest.mark.breadth
@pytest.mark.slow
def test_correct_layers_pass(layer, x):
    assert jaxnn.testing.check_layer(layer, x) is None
