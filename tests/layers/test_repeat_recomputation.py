"""Tests that a large `Repeat` gives the same results when it recomputes values to save memory.

On a CPU, a `Repeat` with large inputs recomputes the cheap operations of each block in the backward
pass instead of storing their results. A fixture forces that behaviour for small inputs.
"""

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

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests a CPU optimization")

TIMES, X = 5, jax.tree.map(jnp.asarray, sequences(features=4))
MLP_BLOCK = Residual(Sequential([jaxnn.RMSNorm(4), Dense(4, 8), Activation("gelu"), Dense(8, 4)]))


@jax.custom_vjp
def halved_gradient(x):
    """A `tanh` with a deliberately wrong custom gradient, which shows if that rule gets lost."""
    return jnp.tanh(x)


halved_gradient.defvjp(lambda x: (jnp.tanh(x), None), lambda _, cotangent: (cotangent / 2,))
CUSTOM_BLOCK = wired(
    lambda run, x: x + run("gain", run("squash", run("dense", x))),
    dense=Dense(4, 4),
    squash=Formula(halved_gradient),
    gain=Gain(4),
)


@pytest.fixture(autouse=True)
def always_recompute(monkeypatch):
    monkeypatch.setattr(cpu_rules, "should_recompute_blocks", lambda *_: True)


def run_repeat(block, params, state, x):
    """Runs the blocks as a `Repeat`, with the optimizations for a CPU."""
    context = jaxnn.Context(key=KEY, training=True, _kernels=KernelOptions(cpu=True))
    return context.run(None, Repeat(block, TIMES), params, state, x)


def run_loop(block, params, state, x):
    """Runs the blocks in a Python loop, as the reference."""
    context, states = jaxnn.Context(key=KEY, training=True), []
    for i in range(TIMES):
        copy = jax.tree.map(lambda array, i=i: array[i], (params, state))
        x, new = context.child(i).run(None, block, *copy, x)
        states.append(new)
    return x, jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)


def make_objective(run, block):
    def total(params):
        y, state = run(block, params, Repeat(block, TIMES).init_state(), X)
        return jnp.sin(y.values).sum(), state

    return total


def count_stored_elements(block):
    """Counts the array elements that the forward pass stores for the backward pass."""

    def pull_back(params):
        return jax.vjp(make_objective(run_repeat, block), params, has_aux=True)[1]

    stored = jax.eval_shape(pull_back, random_params(Repeat(block, TIMES)))
    return sum(leaf.size for leaf in jax.tree.leaves(stored))


@pytest.mark.parametrize(
    "block",
    [
        MLP_BLOCK,
        CUSTOM_BLOCK,
        pytest.param(Residual(jaxnn.Attention(4, 2, dropout=0.3)), marks=pytest.mark.slow),
        pytest.param(
            Sequential([jaxnn.Conv(4, 4, (3,)), jaxnn.BatchNorm(4), Activation("tanh")]),
            marks=pytest.mark.slow,
        ),
        pytest.param(Residual(jaxnn.GRU(4, 4)), marks=pytest.mark.slow),
        pytest.param(jaxnn.Remat(MLP_BLOCK), marks=pytest.mark.slow),
    ],
    ids=["dense", "custom", "attention with dropout", "batch norm", "recurrent", "remat"],
)
@pytest.mark.slow
def test_the_gradient_and_the_state_match_a_python_loop(block):
    params = random_params(Repeat(block, TIMES))
    found, expected = (
        jax.jit(jax.value_and_grad(make_objective(run, block), has_aux=True))(params)
        for run in (run_repeat, run_loop)
    )
    close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_second_derivatives_agree():
    params = random_params(Repeat(MLP_BLOCK, TIMES))

    def hessian_times_params(run):
        gradient = jax.grad(make_objective(run, MLP_BLOCK), has_aux=True)
        return jax.jit(lambda params: jax.jvp(gradient, (params,), (params,))[1])(params)

    close(hessian_times_params(run_repeat), hessian_times_params(run_loop), rtol=1e-3, atol=1e-3)


def test_recomputation_stores_less_for_the_backward_pass(monkeypatch):
    with_recomputation = count_stored_elements(MLP_BLOCK)
    monkeypatch.setattr(cpu_rules, "should_recompute_blocks", lambda *_: False)
    assert with_recomputation < 0.6 * count_stored_elements(MLP_BLOCK)


@pytest.mark.slow
def test_a_training_step_on_a_large_batch_matches_a_reference_gradient(monkeypatch):
    monkeypatch.undo()  # Without the fixture, only the input size decides whether to recompute.
    model, optimizer = Repeat(CUSTOM_BLOCK, TIMES), optax.sgd(0.1)
    x = np.random.default_rng(0).normal(size=(2**14, 4)).astype("f4")
    assert cpu_rules.should_recompute_blocks(x.size, TIMES)
    assert not cpu_rules.should_recompute_blocks(x[:64].size, TIMES)
    params = random_params(model)

    def loss(outputs, targets):
        return jnp.square(outputs - targets).mean(axis=-1)

    def reference_loss(params):
        y = x
        for i in range(TIMES):
            block = jax.tree.map(lambda array, i=i: array[i], params)
            squashed = halved_gradient(y @ block["dense"]["weight"] + block["dense"]["bias"][None])
            y = y + squashed * block["gain"]["gain"][None]
        return loss(y, x).mean()

    expected = jax.tree.map(
        lambda p, g: p - 0.1 * g, params, jax.jit(jax.grad(reference_loss))(params)
    )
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
    x = jnp.ones((2, 4))
    grads = jax.grad(lambda params: run_repeat(block, params, state, x)[0].sum())(params)
    jax.effects_barrier()
    assert len(calls) == TIMES and np.any(grads[0]["weight"])
