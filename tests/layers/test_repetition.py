"""A large `Repeat` keeps less for its gradient, which changes no number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from jaxnn import Activation, Dense, Repeat, Residual, Sequential
from jaxnn._backend import tuning
from tests.support import KEY, close, random_params, sequences

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is only for a CPU")

TIMES, X = 5, jax.tree.map(jnp.asarray, sequences(features=4))
GATED = Residual(Sequential([jaxnn.RMSNorm(4), Dense(4, 8), Activation("gelu"), Dense(8, 4)]))


@pytest.fixture(autouse=True)
def recomputing(monkeypatch):
    monkeypatch.setattr(tuning, "recomputes_blocks", lambda *_: True)


def repeated(block, params, state, x):
    context = jaxnn.Context(key=KEY, training=True)
    return context.run(None, Repeat(block, TIMES), params, state, x)


def one_by_one(block, params, state, x):
    context, states = jaxnn.Context(key=KEY, training=True), []
    for i in range(TIMES):
        copy = jax.tree.map(lambda array, i=i: array[i], (params, state))
        x, new = context.child(i).run(None, block, *copy, x)
        states.append(new)
    return x, jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)


def objective(run, block):
    def total(params):
        y, state = run(block, params, Repeat(block, TIMES).init_state(), X)
        return jnp.sin(y.values).sum(), state

    return total


def kept_elements(block):
    def pull_back(params):
        return jax.vjp(objective(repeated, block), params, has_aux=True)[1]

    kept = jax.eval_shape(pull_back, random_params(Repeat(block, TIMES)))
    return sum(leaf.size for leaf in jax.tree.leaves(kept))


@pytest.mark.parametrize(
    "block",
    [
        GATED,
        pytest.param(Residual(jaxnn.Attention(4, 2, dropout=0.3)), marks=pytest.mark.slow),
        pytest.param(
            Sequential([jaxnn.Conv(4, 4, (3,)), jaxnn.BatchNorm(4), Activation("tanh")]),
            marks=pytest.mark.slow,
        ),
        pytest.param(Residual(jaxnn.GRU(4, 4)), marks=pytest.mark.slow),
        pytest.param(jaxnn.Remat(GATED), marks=pytest.mark.slow),
    ],
    ids=["dense", "attention with dropout", "batch norm", "recurrent", "remat"],
)
def test_the_gradient_and_the_state_are_those_of_the_blocks_one_by_one(block):
    params = random_params(Repeat(block, TIMES))
    found, expected = (
        jax.jit(jax.value_and_grad(objective(run, block), has_aux=True))(params)
        for run in (repeated, one_by_one)
    )
    close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_second_derivatives_agree():
    params = random_params(Repeat(GATED, TIMES))

    def along_the_params(run):
        gradient = jax.grad(objective(run, GATED), has_aux=True)
        return jax.jit(lambda params: jax.jvp(gradient, (params,), (params,))[1])(params)

    close(along_the_params(repeated), along_the_params(one_by_one), rtol=1e-3, atol=1e-3)


def test_less_is_kept(monkeypatch):
    lean = kept_elements(GATED)
    monkeypatch.setattr(tuning, "recomputes_blocks", lambda *_: False)
    assert lean < 0.6 * kept_elements(GATED)


def test_a_callback_in_a_block_runs_once():
    calls = []

    class Counted(jaxnn.Layer):
        def forward(self, params, state, x, context):
            jax.debug.callback(calls.append, x)
            return jnp.tanh(x), state

    block = Sequential([Dense(4, 4), Counted()])
    params, state = random_params(Repeat(block, TIMES)), Repeat(block, TIMES).init_state()
    grads = jax.grad(lambda params: repeated(block, params, state, jnp.ones((2, 4)))[0].sum())(
        params
    )
    jax.effects_barrier()
    assert len(calls) == TIMES and np.any(grads[0]["weight"])
