"""Modules of other JAX libraries train as parts of a jaxnn model, as in a hand-written loop."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnn
from tests.support import KEY, close

RNG = np.random.default_rng(0)
X, T, Y = (RNG.normal(size=(8, width)).astype("f4") for width in (3, 1, 2))
ADAM, STEPS = optax.adam(0.05), 4
OPTIONS = {"key": KEY, "epochs": STEPS, "optimizer": ADAM, "loss": jaxnn.squared_error}


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def by_hand(forward, params, state=None):
    """Trains `forward(params, state) -> (outputs, state)`. Returns params, state and losses."""

    @jax.jit
    def step(params, state, opt_state):
        def loss(params):
            outputs, new_state = forward(params, state)
            return jnp.mean((outputs - Y) ** 2), new_state

        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, opt_state = ADAM.update(grads, opt_state)
        return optax.apply_updates(params, updates), state, opt_state, value

    opt_state, losses = ADAM.init(params), []
    for _ in range(STEPS):
        params, state, opt_state, value = step(params, state, opt_state)
        losses.append(value)
    return params, state, np.array(losses)


def dense(params, x):
    return x @ params["weight"] + params["bias"]


def without_keys(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if not leaf.dtype.name.startswith("key")]


def check_fit(model, x, forward, tmp_path, **options):
    """Compares `fit`, stopped and resumed from a checkpoint, with the hand-written loop."""
    params = model.init(KEY)
    expected, state, losses = by_hand(forward, params, model.init_state())
    options = OPTIONS | options | {"checkpoint": tmp_path / "run", "validation": (x, Y)}
    jaxnn.fit(model, params, x, Y, **options | {"epochs": 2})
    run = jaxnn.fit(model, params, x, Y, **options)
    close(
        (run.params, without_keys(run.state)), (expected, without_keys(state)), rtol=1e-3, atol=1e-5
    )
    close(run.history["loss"], losses, rtol=1e-4)
    outputs = jaxnn.predict(model, run.params, x, state=run.state)
    close(run.history["val_loss"][-1], np.mean((outputs - Y) ** 2), rtol=1e-4)
    return run


def make_equinox(key):
    return eqx.nn.MLP(3, 4, width_size=5, depth=1, activation=jax.nn.tanh, key=key)


class EquinoxPart(jaxnn.Layer):
    static: eqx.Module

    def init(self, key):
        return eqx.filter(make_equinox(key), eqx.is_array)

    def forward(self, params, state, x, context):
        return jax.vmap(eqx.combine(params, self.static))(x), state


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_an_equinox_module(tmp_path, micro_batch_size):
    def forward(params, state):
        first, second = params[0].layers
        hidden = jnp.tanh(X @ first.weight.T + first.bias) @ second.weight.T + second.bias
        return dense(params[1], hidden), state

    _, static = eqx.partition(make_equinox(KEY), eqx.is_array)
    model = jaxnn.Sequential([EquinoxPart(static), jaxnn.Dense(4, 2)])
    run = check_fit(model, X, forward, tmp_path, micro_batch_size=micro_batch_size)
    assert isinstance(run.params[0], eqx.nn.MLP)


def test_a_module_that_still_holds_arrays_is_no_field():
    with pytest.raises(TypeError, match="Arrays belong in the params"):
        EquinoxPart(make_equinox(KEY))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        # Nothing is dropped, since `fit` may reorder the rows. The stream still counts its keys.
        self.dropout = nnx.Dropout(1e-9, rngs=rngs)

    def __call__(self, x, training):
        hidden = jnp.tanh(self.norm(self.linear(x), use_running_average=not training))
        return self.dropout(hidden, deterministic=not training)


def split_block(key):
    return nnx.split(Block(nnx.Rngs(key)), nnx.Param, ...)


def run_block(graph, params, state, x, training):
    block = nnx.merge(graph, params, state, copy=True)
    return block(x, training), nnx.state(block, nnx.Not(nnx.Param))


class FlaxPart(jaxnn.Layer):
    graph: nnx.GraphDef

    def init(self, key):
        return split_block(key)[1]

    def init_state(self):
        return split_block(KEY)[2]

    def forward(self, params, state, x, context):
        return run_block(self.graph, params, state, x, context.training)


def test_a_flax_nnx_module_with_running_statistics_and_its_own_random_stream(tmp_path):
    graph = split_block(KEY)[0]

    def forward(params, state):
        hidden, statistics = run_block(graph, params[0], state[0], X, training=True)
        return dense(params[1], hidden), [statistics, state[1]]

    run = check_fit(jaxnn.Sequential([FlaxPart(graph), jaxnn.Dense(4, 2)]), X, forward, tmp_path)
    assert isinstance(run.params[0], nnx.State)


def solve(field, x):
    term = diffrax.ODETerm(lambda t, y, _: field(y))
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.25, x).ys[0]


class NeuralODE(jaxnn.Composite):
    def parts(self):
        return {"field": jaxnn.Dense(3, 3), "head": jaxnn.Dense(3, 2)}

    def call(self, run, x):
        return run("head", solve(lambda y: jnp.tanh(run("field", y)), x))


def test_a_diffrax_solver_whose_vector_field_is_a_part(tmp_path):
    def forward(params, state):
        return dense(params["head"], solve(lambda y: jnp.tanh(dense(params["field"], y)), X)), state

    check_fit(NeuralODE(), X, forward, tmp_path)


class Denoiser(jaxnn.Composite):
    def parts(self):
        return {"x": jaxnn.Dense(3, 4), "t": jaxnn.Dense(1, 4), "head": jaxnn.Dense(4, 2)}

    def call(self, run, inputs):
        x, t = inputs
        return run("head", jnp.tanh(run("x", x) + run("t", t)))


def test_a_model_of_x_and_t(tmp_path):
    def forward(params, state):
        return dense(params["head"], jnp.tanh(dense(params["x"], X) + dense(params["t"], T))), state

    check_fit(Denoiser(), (X, T), forward, tmp_path)
