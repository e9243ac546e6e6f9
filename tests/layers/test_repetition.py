"""A large `Repeat` keeps less for its gradient, which changes no number."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Activation, Dense, Repeat, Residual, Sequential
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.tuning import KernelOptions
from tests.support import KEY, close, random_params, sequences
from tests.user_layers import Formula, Gain, wired

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is only for a CPU")

TIMES, X = 5, jax.tree.map(jnp.asarray, sequences(features=4))
GATED = Residual(Sequential([jaxnn.RMSNorm(4), Dense(4, 8), Activation("gelu"), Dense(8, 4)]))


@jax.custom_vjp
def halved_gradient(x):
    """Its rule is not its derivative, so a gradient that loses the rule is wrong."""
    return jnp.tanh(x)


halved_gradient.defvjp(lambda x: (jnp.tanh(x), None), lambda _, cotangent: (cotangent / 2,))
USERS_BLOCK = wired(
    lambda run, x: x + run("gain", run("squash", run("dense", x))),
    dense=Dense(4, 4),
    squash=Formula(halved_gradient),
    gain=Gain(4),
)


@pytest.fixture(autouse=True)
def recomputing(monkeypatch):
    monkeypatch.setattr(cpu_rules, "recomputes_blocks", lambda *_: True)


def repeated(block, params, state, x):
    context = jaxnn.Context(key=KEY, training=True, _kernels=KernelOptions(cpu=True))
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
        USERS_BLOCK,
        pytest.param(Residual(jaxnn.Attention(4, 2, dropout=0.3)), marks=pytest.mark.slow),
        pytest.param(
            Sequential([jaxnn.Conv(4, 4, (3,)), jaxnn.BatchNorm(4), Activation("tanh")]),
            marks=pytest.mark.slow,
        ),
        pytest.param(Residual(jaxnn.GRU(4, 4)), marks=pytest.mark.slow),
        pytest.param(jaxnn.Remat(GATED), marks=pytest.mark.slow),
    ],
    ids=["dense", "a user's", "attention with dropout", "batch norm", "recurrent", "remat"],
)
@pytest.mark.slow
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
    monkeypatch.setattr(cpu_rules, "recomputes_blocks", lambda *_: False)
    assert lean < 0.6 * kept_elements(GATED)


@pytest.mark.slow
def test_a_large_batch_takes_the_step_that_is_worked_out_by_hand(monkeypatch):
    monkeypatch.undo()  # The size alone decides.
    model, optimizer = Repeat(USERS_BLOCK, TIMES), optax.sgd(0.1)
    x = np.random.default_rng(0).normal(size=(2**14, 4)).astype("f4")
    assert cpu_rules.recomputes_blocks(x.size, TIMES)
    assert not cpu_rules.recomputes_blocks(x[:64].size, TIMES)
    params = random_params(model)

    def loss(outputs, targets):
        return jnp.square(outputs - targets).mean(axis=-1)

    def by_hand(params):
        y = x
        for i in range(TIMES):
            block = jax.tree.map(lambda array, i=i: array[i], params)
            squashed = halved_gradient(y @ block["dense"]["weight"] + block["dense"]["bias"][None])
            y = y + squashed * block["gain"]["gain"][None]
        return loss(y, x).mean()

    expected = jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.jit(jax.grad(by_hand))(params))
    result = jaxnn.fit(model, params, x, x, key=KEY, epochs=1, optimizer=optimizer, loss=loss)
    close(result.params, expected, rtol=1e-4, atol=1e-5)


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
