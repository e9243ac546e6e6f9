"""Tests callbacks, averaged params and continued runs (see docs/numerics.md#training)."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import BatchNorm, Dense, Frozen, Sequential
from jaxnn._backend import tuning
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    problem,
    random_params,
    record_chunks,
)

MODEL, PARAMS, X, Y = problem()
SGD = optax.sgd(0.1)
fit = partial(jaxnn.fit, MODEL, x=X, y=Y, key=KEY, optimizer=SGD, batch_size=25)
DP_OPTIMIZER = optax.contrib.differentially_private_aggregate(1.0, 1.0, key=0)


@pytest.fixture
def in_place(monkeypatch):
    """Treats every model as large, so that its buffers are donated and updated in place."""
    monkeypatch.setattr(tuning, "IN_PLACE_BYTES", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": lambda *_: {"loss": 0.0}}, "the history reserves"),
        ({"track": lambda *_: {"val_x": 0.0}}, "the history reserves"),
        ({"track": lambda *_: {"many": jnp.ones(2)}}, "dict of scalars"),
        ({"after_step": lambda params, step: params[:1]}, "after_step must return"),
        ({"validation": (X, Y, np.zeros(50))}, "every weight of the validation data is 0"),
        ({"validation": [(X, Y), (X, Y)]}, "Join its batches"),
        ({"optimizer": DP_OPTIMIZER}, "a gradient for each row"),
        (
            {"x": {"a": X}, "augment": lambda key, x, y: (x["a"], y), "validation": ({"a": X}, Y)},
            "Validation skips augment",
        ),
    ],
)
def test_invalid_options_raise_and_name_the_fix(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(PARAMS, epochs=1, **options)


@pytest.mark.slow
def test_after_step_and_the_average_count_only_updates():
    def count(params, step):
        return [params[0], params[1], params[2] | {"bias": params[2]["bias"] * 0 + step}]

    accumulating = optax.MultiSteps(SGD, 2).gradient_transformation()
    run = fit(PARAMS, epochs=3, optimizer=accumulating, after_step=count, ema=0.5)
    close(run.train_state.params[2]["bias"], 3)
    close(run.params[2]["bias"], np.average([1, 2, 3], weights=[1, 2, 4]))
    stream = [(X * np.float32(np.nan if i == 1 else 1), Y) for i in range(3)]
    options = {"optimizer": optax.apply_if_finite(SGD, 9), "after_step": count}
    options |= {"track": lambda train_state, *_: {"step": train_state.step}}
    run = jaxnn.fit_batches(MODEL, PARAMS, stream, key=KEY, epochs=1, **options)
    assert run.params[2]["bias"][0] == 2 and run.history["step"] == [1]


def result_fields(run):
    return run.params, run.state, run.train_state


@pytest.mark.slow
def test_a_run_in_two_parts_keeps_its_average_through_a_file_and_train_step(tmp_path):
    model, params, *_ = problem(model=dropout_batch_norm_model())
    train = partial(jaxnn.fit, model, x=X, y=Y, key=KEY, optimizer=SGD, batch_size=25, ema=0.9)
    first = train(params, epochs=5).train_state
    jaxnn.save(tmp_path / "state", None, first)
    initial = jaxnn.init_train_state(model, params, SGD, key=KEY)
    loaded = jaxnn.load(tmp_path / "state", like=initial).params
    assert_identical(result_fields(train(loaded, epochs=2)), result_fields(train(params, epochs=7)))
    jaxnn.save(tmp_path / "bare", None, initial)
    assert jaxnn.load(tmp_path / "bare", like=first).params.progress is None
    assert jaxnn.train_step(model, SGD, first, X, Y)[0].progress is first.progress
    other = dataclasses.replace(first, progress=first.progress | {"average": {}})
    with pytest.raises(ValueError, match="progress=None"):
        train(other, epochs=1)


class Sampler(list):
    def set_epoch(self, epoch):
        self.append(epoch)


class Loader(list):
    sampler = None


@pytest.mark.slow
def test_a_loader_continues_with_its_epoch_number_and_position(tmp_path):
    batches, requested = [(X[i::5], Y[i::5]) for i in range(5)], []
    train = partial(jaxnn.fit_batches, MODEL, key=KEY, optimizer=SGD, epochs=2)

    def function(epoch):
        requested.append(epoch)
        return batches

    first = train(PARAMS, function).train_state
    train(first, function, checkpoint=tmp_path / "run")
    assert requested == [0, 1, 2, 3]
    train(first, function, checkpoint=tmp_path / "run", epochs=3)
    assert requested[-1] == 4
    loader = Loader(batches)
    loader.sampler = Sampler()
    train(first, loader)
    assert loader.sampler == [2, 3]
    parts = train(train(PARAMS, batches, steps_per_epoch=3).train_state, batches, steps_per_epoch=3)
    assert_identical(
        result_fields(parts), result_fields(train(PARAMS, batches, steps_per_epoch=3, epochs=4))
    )


@pytest.mark.breadth
@pytest.mark.parametrize("how", ["ema", "schedule-free"])
@pytest.mark.slow
def test_averaged_params_come_with_their_own_statistics(how):
    model = Sequential([Dense(3, 4, use_bias=False), BatchNorm(4, momentum=0)])
    options = {"ema": 0.99, "optimizer": optax.adam(0.1)}
    if how != "ema":
        options = {"optimizer": optax.contrib.schedule_free_adamw(0.1, b1=0.5)}
    x = X + 3
    run = jaxnn.fit(
        model, random_params(model), x, Y, key=KEY, epochs=20, validation=(x, Y), **options
    )
    hidden = x @ run.params[0]["weight"]
    close(run.state[1], {"mean": hidden.mean(axis=0), "var": hidden.var(axis=0)}, atol=1e-5)
    assert abs(run.train_state.state[1]["mean"] - run.state[1]["mean"]).max() > 0.05
    close(
        run.history["val_loss"][-1],
        jaxnn.evaluate(model, run.params, x, Y, state=run.state)["loss"],
    )


@pytest.mark.slow
def test_other_settings_and_rebuilt_functions_compile_nothing(compiles):
    def train(rate, scale, **options):
        options |= {"optimizer": optax.adam(rate), "validation": (X, Y)}
        return fit(PARAMS, epochs=2, loss=lambda z, y: scale * z.var(axis=-1), **options).history

    first = train(0.1, 1.0, patience=3, ema=0.5, min_delta=0.0)
    compiles.clear()
    second = train(0.1, 1.0, patience=4, ema=0.9, min_delta=0.1)
    assert not compiles and first["val_loss"][1] != second["val_loss"][1]
    assert train(0.0, 2.0, patience=4, ema=0.9)["loss"][1] > 2 * first["loss"][1]


@pytest.mark.breadth
@pytest.mark.parametrize("exception", [jaxnn.StopTraining, KeyboardInterrupt])
def test_the_result_matches_the_last_callback_without_repeating_a_step(in_place, exception):
    counter, seen = itertools.count(), []

    def unrepeatable(params, step):
        noise = jax.pure_callback(lambda _: np.float32(next(counter)), jnp.float32(0), step)
        return jax.tree.map(lambda leaf: leaf + noise / 100, params)

    def on_epoch(result):
        seen.append(result)
        if len(seen) == 30:
            raise exception

    params = jax.tree.map(jnp.asarray, PARAMS)
    try:
        result = fit(params, epochs=999, after_step=unrepeatable, on_epoch=on_epoch)
    except KeyboardInterrupt as error:
        result = error.result
    assert_identical(
        (result_fields(result), result.history), (result_fields(seen[-1]), seen[-1].history)
    )
    assert_identical(params, PARAMS)
    assert next(counter) == 60 and np.isfinite(seen[0].params[0]["weight"]).all()


@pytest.mark.breadth
@pytest.mark.parametrize("failure", ["loader", "NaN"])
@pytest.mark.slow
def test_a_run_that_is_updated_in_place_keeps_its_last_finite_step(in_place, failure, tmp_path):
    model = Sequential([Frozen(Dense(3, 3)), Dense(3, 4)])
    params = jax.tree.map(jnp.asarray, random_params(model))

    def batches(epoch):
        yield X, Y
        if epoch == 2 and failure != "NaN":
            raise OSError("the disk is gone")
        yield X * np.float32(1e38 / abs(X).max() if epoch == 2 else 1), Y

    train = partial(jaxnn.fit_batches, model, params, batches, key=KEY, optimizer=optax.sgd(9.0))
    with pytest.raises(FloatingPointError if failure == "NaN" else OSError) as caught:
        train(epochs=5, checkpoint=tmp_path / "run")
    result, reference = caught.value.result, train(steps=5)
    assert_identical(result.params, reference.params)
    assert_identical(result.history, train(epochs=2).history)
    assert reference.params[0]["weight"] is params[0]["weight"]  # Frozen params are not copied.
    if failure == "NaN":
        assert not (tmp_path / "run").exists()
    else:
        assert_identical(
            jaxnn.load_train_state(tmp_path / "run", model, optax.sgd(9.0)).params, reference.params
        )


@pytest.mark.slow
def test_frozen_parts_train_with_several_optimizers_of_which_one_is_schedule_free():
    model = Sequential([Frozen(Dense(3, 3)), Dense(3, 3), Dense(3, 4)])
    params = random_params(model)
    optimizers = {"free": optax.contrib.schedule_free_sgd(0.1), "plain": SGD}
    optimizer = optax.multi_transform(optimizers, ["plain", "free", "plain"])
    run = jaxnn.fit(model, params, X, Y, key=KEY, epochs=5, optimizer=optimizer)
    assert_identical(run.params[0], params[0])
    assert run.history["loss"][-1] < run.history["loss"][0]


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_loader_that_reuses_a_device_buffer_or_needs_its_thread(prefetch):
    import sqlite3

    from jaxnn._files.tensor_files import aligned_empty

    def batches(epoch):
        # Aligned, so that the JAX array shares this memory.
        buffer = aligned_empty((10, 3), X.dtype)
        for (i,) in database.execute("select 0 union select 1 union select 2"):
            buffer[:] = X[i::5]
            yield jax.device_put(buffer, may_alias=True), Y[i::5]
            buffer[:] = np.nan

    database, options = sqlite3.connect(":memory:"), {"key": KEY, "epochs": 1, "optimizer": SGD}
    run = jaxnn.fit_batches(MODEL, PARAMS, batches, prefetch=prefetch, **options)
    database.close()
    fresh = [(X[i::5], Y[i::5]) for i in range(3)]
    assert_identical(run.params, jaxnn.fit_batches(MODEL, PARAMS, fresh, **options).params)


def test_without_prefetch_a_loader_sees_every_step_before_it():
    done, seen = [], []

    def after_step(params, step):
        jax.debug.callback(lambda step: done.append(int(step)), step)
        return params

    def batches(epoch):
        for _ in range(3):
            seen.append(len(done))
            yield X, Y

    jaxnn.fit_batches(
        MODEL, PARAMS, batches, key=KEY, epochs=2, after_step=after_step, prefetch=False
    )
    assert seen == list(range(6))


@pytest.mark.slow
def test_batches_are_never_padded_beyond_the_largest_batch(monkeypatch):
    calls = record_chunks(monkeypatch)
    jaxnn.fit_batches(MODEL, PARAMS, [(X[:n], Y[:n]) for n in (2, 1, 40, 5)], key=KEY, epochs=1)
    sizes = [jax.eval_shape(lambda c: c.batch(0), chunk).size for _, chunk in calls if chunk.data]
    assert sizes == [2, 2, 40, 32]


def test_a_dict_as_a_batch_raises_and_names_the_fix():
    with pytest.raises(TypeError, match="yield a pair"):
        jaxnn.fit_batches(MODEL, PARAMS, [{"x": X, "y": Y}], key=KEY, epochs=1)
