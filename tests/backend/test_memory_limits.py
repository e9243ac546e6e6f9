"""Tests that no entry point runs a function that the compiler says is too large for the device.

The CPU is given a small limit. Its planner never looks at the limit, so every first plan here is
as wrong as a bad estimate would make it on an accelerator.
"""

import functools
import socket
import sys

import jax
import numpy as np
import optax
import pytest

if __name__ == "__main__":
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )

import jaxnn
from jaxnn._backend import devices, tuning
from jaxnn._engine import memory
from tests.support import (
    KEY,
    close,
    numpy_logits,
    numpy_metrics,
    output_of,
    problem,
    random_params,
    start_python,
)

SGD, LIMIT = optax.sgd(0.1), 400_000
# The hidden layer takes 256 * 512 * 4 = 524,288 bytes for all the rows.
MODEL, PARAMS, X, Y = problem(sizes=(3, 512, 4), rows=256)


def undeclared(params, x):
    first, _, last = params
    hidden = jax.nn.relu(x @ first["weight"] + first["bias"][None])
    return hidden @ last["weight"] + last["bias"][None]


def centered(params, x):
    return undeclared(params, x - x.mean(axis=0, keepdims=True))


def sgd_by_hand(*batches):
    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(undeclared(params, x), y).mean()

    params = PARAMS
    for batch in batches:
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, *batch))
    return params


@pytest.fixture
def limit(monkeypatch):
    """Limits the device's memory, and returns the list of the compiler's figures so far."""
    monkeypatch.setattr(devices, "memory_bytes", lambda _: LIMIT)
    approve, figures = memory.approve, []

    def spy(plan, prepare, *others):
        def record(plan):
            prepared, use = prepare(plan)
            figures.append(use.total)
            return prepared, use

        result = approve(plan, record, *others)
        assert figures[-1] <= LIMIT
        return result

    monkeypatch.setattr(memory, "approve", spy)
    return figures


def train_step(model):
    start = jaxnn.init_train_state(model, PARAMS, SGD, key=KEY)
    return jaxnn.train_step(model, SGD, start, X, Y)[0].params


def sweep(model):
    result = jaxnn.sweep(
        model, X, Y, params=PARAMS, key=KEY, epochs=1, repeats=2, make_optimizer=lambda: SGD
    )
    return jax.tree.map(lambda a: a[1], result.params)


ONE_EPOCH = {"key": KEY, "epochs": 1, "optimizer": SGD}
TRAINERS = {
    "fit": lambda model: jaxnn.fit(model, PARAMS, X, Y, **ONE_EPOCH).params,
    "fit_batches": lambda model: jaxnn.fit_batches(model, PARAMS, [(X, Y)], **ONE_EPOCH).params,
    "train_step": train_step,
    "sweep": sweep,
}
SCORERS = {
    "evaluate": lambda model: jaxnn.evaluate(model, PARAMS, X, Y),
    "evaluate_batches": lambda model: jaxnn.evaluate_batches(model, PARAMS, [(X, Y)]),
    "predict": lambda model: numpy_metrics(np.asarray(jaxnn.predict(model, PARAMS, X), "f8"), Y),
}


@pytest.mark.parametrize("model", [MODEL, undeclared], ids=["declared", "proven"])
@pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
@pytest.mark.slow
def test_training_takes_a_smaller_plan_and_gives_the_same_params(limit, train, model):
    close(train(model), sgd_by_hand((X, Y)), atol=1e-6)
    assert max(limit) > LIMIT


@pytest.mark.breadth
@pytest.mark.parametrize("model", [MODEL, undeclared], ids=["declared", "proven"])
@pytest.mark.parametrize("score", SCORERS.values(), ids=SCORERS)
def test_scoring_takes_a_smaller_plan_and_gives_the_same_results(limit, score, model):
    close(score(model), numpy_metrics(numpy_logits(PARAMS, X), Y))
    assert max(limit) > LIMIT


@pytest.mark.breadth
@pytest.mark.parametrize("call", (SCORERS | TRAINERS).values(), ids=SCORERS | TRAINERS)
def test_code_that_mixes_rows_is_never_tiled_and_raises_with_the_figure(limit, call):
    with pytest.raises(ValueError, match=r"0\.000\d+ GiB.*256 rows at once.*batch_size"):
        call(centered)


@pytest.mark.slow
def test_a_later_and_larger_batch_of_a_loader_is_checked_too(limit):
    batches = [(X[:8], Y[:8]), (X, Y)]
    result = jaxnn.fit_batches(MODEL, PARAMS, batches, **ONE_EPOCH)
    close(result.params, sgd_by_hand(*batches), atol=1e-6)
    assert max(limit) > LIMIT and result.plan.choices["tiles"][0].startswith("none")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["in the loop", "in its own call", "on the host"])
def test_validation_that_does_not_fit_is_tiled_and_the_step_is_not(limit, monkeypatch, where):
    if where == "on the host":
        monkeypatch.setattr(tuning, "MAX_DATASET_BYTES_ON_DEVICE", 0)
    length = {"steps": 1} if where == "in its own call" else {"epochs": 1}
    options = {"key": KEY, "optimizer": SGD, "validation": (X, Y), **length}
    result = jaxnn.fit(MODEL, PARAMS, X[:8], Y[:8], **options)
    expected = numpy_metrics(numpy_logits(sgd_by_hand((X[:8], Y[:8])), X), Y)
    close(result.history["val_loss"][0], expected["loss"])
    assert max(limit) > LIMIT and result.plan.choices["tiles"][0].startswith("none")


@pytest.mark.slow
def test_validation_that_cannot_fit_raises_before_the_first_step(limit):
    with pytest.raises(ValueError, match=r"in validation.*GiB") as error:
        jaxnn.fit(centered, PARAMS, X[:8], Y[:8], key=KEY, steps=3, validation=(X, Y))
    assert error.value.result.train_state.step == 0


@pytest.mark.slow
def test_a_sweep_trains_fewer_runs_at_once_if_its_rows_cannot_be_tiled(limit):
    options = {
        "params": PARAMS,
        "key": KEY,
        "epochs": 1,
        "repeats": 4,
        "make_optimizer": lambda: SGD,
    }
    result = jaxnn.sweep(centered, X[:32], Y[:32], **options)
    expected = sgd_by_hand((X[:32] - X[:32].mean(axis=0), Y[:32]))
    close(jax.tree.map(lambda a: a[3], result.params), expected, atol=1e-6)
    assert max(limit) > LIMIT


@pytest.mark.slow
def test_a_model_with_dropout_recomputes_its_blocks_and_keeps_its_random_numbers(monkeypatch):
    block = jaxnn.Sequential([jaxnn.mlp([3, 64, 3], activation="tanh"), jaxnn.Dropout(0.1)])
    model = jaxnn.Repeat(block, 12)
    params = jax.tree.map(lambda a: a / 4, random_params(model))
    train = functools.partial(jaxnn.fit, model, params, X, Y % 3, **ONE_EPOCH)
    expected = train()
    monkeypatch.setattr(devices, "memory_bytes", lambda _: expected.plan.memory // 2)
    result = train()
    assert result.plan.choices["tiles"][0].startswith("none")
    assert result.plan.choices["blocks"][0].startswith("a loop that saves")
    close(result.params, expected.params, atol=1e-6)


def test_a_state_that_cannot_fit_raises_without_trying_smaller_plans(limit):
    model, params, x, y = problem(sizes=(3, 8192, 4), rows=4)
    with pytest.raises(ValueError, match=r"arguments and results alone.*shardings"):
        jaxnn.fit(model, params, x, y, key=KEY, epochs=1)
    assert len(limit) == 1


@pytest.mark.breadth
@pytest.mark.parametrize("name", SCORERS | TRAINERS)
def test_checking_a_plan_compiles_nothing_twice(name):
    def record(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    names, main = [], ("run_chunk", "_step", "call_traced")
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        (SCORERS | TRAINERS)[name](undeclared)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    # From a loader, a second function turns the sums into metrics, or makes the report.
    expected = 2 if name.endswith("batches") else 1
    assert sum(any(part in each for part in main) for each in names) == expected, names


def check_entry_points(mesh):
    """Checks the results of several entry points on `mesh`, and returns the tiles of `fit`."""
    expected = sgd_by_hand((X, Y))
    run = jaxnn.fit(MODEL, PARAMS, X, Y, mesh=mesh, **ONE_EPOCH)
    close(run.params, expected, atol=1e-6)
    start = devices.place(jaxnn.init_train_state(MODEL, PARAMS, SGD, key=KEY), mesh)
    after, _ = jaxnn.train_step(MODEL, SGD, start, *devices.place((X, Y), mesh, jax.P("rows")))
    close(after.params, expected, atol=1e-6)
    # The first call for a mesh exchanges the limits, which must work under `jit` too.
    reversed_mesh = jax.sharding.Mesh(mesh.devices[::-1], ("rows",))
    jax.eval_shape(lambda params: jaxnn.evaluate(MODEL, params, X, Y, mesh=reversed_mesh), PARAMS)
    metrics = jaxnn.evaluate(MODEL, PARAMS, X, Y, mesh=mesh)
    close(metrics, numpy_metrics(numpy_logits(PARAMS, X), Y))
    return run.plan.choices["tiles"][0]


@pytest.mark.slow
def test_two_processes_with_different_limits_make_the_same_plan():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [start_python(__file__, address, i, JAX_PLATFORMS="cpu") for i in range(2)]
    try:
        first, second = (output_of(worker).splitlines()[-1] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert first == second and "at a time" in first


if __name__ == "__main__":
    # Only the second process is short of memory, and the first holds the mesh's first device.
    devices.memory_bytes = lambda _: 300_000 if jax.process_index() else 10**9
    print(check_entry_points(jax.sharding.Mesh(jax.devices(), ("rows",))))
