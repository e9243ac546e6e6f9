"""Tests `Composite`, the base class of custom models, and the `run` argument of its `call`."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint

import jaxnn
from jaxnn import BatchNorm, Composite, Context, Dense, Dropout, Layer, Padded
from tests.support import KEY, MeanOverTime, close, problem, random_params, sequences

X = problem()[2]
TRAINING = Context(key=KEY, training=True)


class Halved(Layer):
    """Keeps every second time step."""

    def traits(self):
        return jaxnn.Traits()

    def forward(self, params, state, x, context):
        return x[:, ::2], state

    def output_steps(self, real_steps):
        return real_steps[:, ::2]


class Wired(Composite):
    """A composite with fixed parts, whose `call` is the function `wiring(run, x)`."""

    wiring: object

    def parts(self):
        built_in = {"a": Dense(3, 3), "drop": Dropout(0.5), "norm": BatchNorm(3)}
        return built_in | {"pool": MeanOverTime(), "half": Halved()}

    def call(self, run, x):
        return self.wiring(run, x)


PARAMS, STATE = random_params(Wired(None)), Wired(None).init_state()


def forward(wiring, x=X, context=TRAINING):
    return jax.jit(Wired(wiring).forward)(PARAMS, STATE, x, context)


def dense(x):
    """Computes the outputs of the part "a" directly."""
    return x @ PARAMS["a"]["weight"] + PARAMS["a"]["bias"]


def test_running_a_part_twice_shares_weights_updates_state_twice_and_uses_a_new_key():
    close(forward(lambda run, x: run("a", run("a", x)))[0], dense(dense(X)), atol=1e-5)
    state = forward(lambda run, x: run("norm", x) + run("norm", x))[1]
    close(state["norm"]["mean"], 0.19 * X.mean(axis=0))
    first, second = forward(lambda run, x: jnp.stack([run("drop", x), run("drop", x)]))[0]
    assert 0.3 < ((first == 0) != (second == 0)).mean() < 0.7


def test_a_composite_compiles_to_the_same_flops_as_a_plain_function():
    def cost(function):
        return jax.jit(function).lower(PARAMS, X).compile().cost_analysis()["flops"]

    model = Wired(lambda run, x: x + jnp.tanh(run("a", x)))
    by_hand = cost(lambda p, x: x + jnp.tanh(jaxnn.dense(p["a"], x)))
    assert cost(lambda p, x: model.forward(p, STATE, x, Context())[0]) == by_hand


@pytest.mark.slow
def test_a_composite_can_add_its_own_params_and_sample_at_inference(tmp_path):
    class Noisy(Composite):
        def parts(self):
            return {"a": Dense(3, 3)}

        def init(self, key):
            return super().init(key) | {"scale": jnp.full((), 2.0)}

        def call(self, run, x):
            return run("a", x) + run.params["scale"] * jax.random.normal(run.key(), x.shape)

    jaxnn.save(tmp_path / "model", Noisy(), {"a": PARAMS["a"], "scale": np.float32(2)})
    saved = jaxnn.load(tmp_path / "model", custom_layers=[Noisy])
    model, params = saved.model, saved.params
    with pytest.raises(ValueError, match="Pass key="):
        model.apply(params, X)
    y = model.apply(params, X, key=KEY)
    assert 1.6 < np.std(y - dense(X)) < 2.4 and "a  Dense(3, 3)" in jaxnn.summary(model)
    close(jaxnn.predict(model, params, X, key=KEY), y, atol=1e-6)
    batched = jaxnn.predict(model, params, 0 * X, key=KEY, batch_size=8)
    assert len(np.unique(batched[:, 0])) == len(X)
    found = jaxnn.evaluate(model, params, 0 * X, X, loss=jaxnn.squared_error, key=KEY, batch_size=8)
    close(found["loss"], np.square(batched - X).mean())
    options = {"loss": jaxnn.squared_error, "optimizer": optax.sgd(0.0), "validation": (X, X)}
    history = jaxnn.fit(model, params, X, X, key=KEY, epochs=2, **options).history
    assert len(set(history["val_loss"])) == 1 and len(set(history["loss"])) == 2


def test_only_parts_without_randomness_or_state_updates_run_under_a_transformation():
    slope = forward(lambda run, x: jax.vmap(jax.grad(lambda row: run("a", row)[0]))(x))[0]
    close(slope, np.tile(PARAMS["a"]["weight"][:, 0], (len(X), 1)))
    for name, message in [("drop", "repeat its randomness"), ("norm", "statistics would be lost")]:

        def scanned(run, x, name=name):
            return jax.lax.scan(lambda h, _: (run(name, h), None), x, length=2)[0]

        with pytest.raises(ValueError, match=message):
            forward(scanned)
        assert forward(scanned, context=Context(key=KEY))[0].shape == X.shape
    with pytest.raises(ValueError, match="repeat its randomness"):
        forward(lambda run, x: jax.vmap(lambda row: jax.random.normal(run.key(), (3,)))(x))


WIRINGS = {
    "residual": lambda run, x: x + run("a", x),
    "pooled": lambda run, x: run("a", jnp.tanh(run("pool", jaxnn.tanh(run("a", x))))),
    "first step": lambda run, x: run("norm", jaxnn.global_pool(run("a", x), "first")),
    "strided": lambda run, x: run("pool", jaxnn.each_step(jnp.cos, run("half", x))),
    "gated": lambda run, x: x * jnp.cos(run("pool", x))[:, None] + 1,
}


@pytest.mark.parametrize("name", WIRINGS)
@pytest.mark.parametrize("time", [3, 6])  # Equal to the width, before or after halving.
@pytest.mark.slow
def test_each_padded_sequence_gives_the_same_outputs_as_without_padding(name, time):
    model, x = Wired(WIRINGS[name]), sequences((3, 1), time=time)
    found = model.apply(PARAMS, x, state=STATE)
    for row, length in enumerate(x.lengths):
        (unpadded,) = model.apply(PARAMS, x.values[row : row + 1, :length], state=STATE)
        expected = (
            np.pad(unpadded, [(0, time - length), (0, 0)]) if unpadded.ndim == 2 else unpadded
        )
        close(found[row], expected, atol=1e-6)


def test_code_that_slices_the_time_axis_must_supply_the_new_lengths():
    def drop_first_step(run, x):
        return run("pool", run("a", Padded(x.values[:, 1:], jnp.maximum(run.lengths - 1, 0))))

    x = sequences()
    with pytest.raises(IndexError, match="global_pool"):
        Wired(lambda run, x: run("pool", x[:, 1:])).apply(PARAMS, x, state=STATE)
    found = Wired(drop_first_step).apply(PARAMS, x, state=STATE)
    close(found[0], dense(x.values[0, 1:5]).mean(axis=0), atol=1e-6)


def test_two_padded_inputs_of_the_same_shape_keep_their_own_lengths():
    def wiring(run, x):
        return {name: run("pool", run("a", sequence).map(jnp.cos)) for name, sequence in x.items()}

    x = {"p": sequences((5, 2)), "q": sequences((1, 6))}
    expected = {
        name: np.nanmean(np.cos(dense(sequence.values)), axis=1) for name, sequence in x.items()
    }
    close(Wired(wiring).apply(PARAMS, x, state=STATE), expected, atol=1e-6)


def test_an_error_names_the_part():
    with pytest.raises(ValueError, match=r"part 'a', Dense\(3, 3\): expected inputs with 3"):
        forward(lambda run, x: run("a", x[:, :2]))
    with pytest.raises(ValueError, match="one of 'a', 'drop'"):
        forward(lambda run, x: run("b", x))


@pytest.mark.slow
def test_a_part_trains_within_odeint():
    def flow(run, x):
        return odeint(lambda z, _: run("a", z), x, jnp.array([0.0, 1.0]))[-1]

    model, options = Wired(flow), {"loss": jaxnn.squared_error, "optimizer": optax.sgd(0.1)}
    run = jaxnn.fit(model, PARAMS, X, 0 * X, key=KEY, epochs=1, **options)
    grads = jax.jit(jax.grad(lambda p: jnp.square(model.apply(p, X, state=STATE)).mean()))(PARAMS)
    close(run.params, jax.tree.map(lambda p, g: p - g / 10, PARAMS, grads), atol=1e-4)


MISTAKES = {
    "name": lambda run, x: run("b", x),
    "attribute": lambda run, x: run("a", x).man(1),
    "shape in a part": lambda run, x: run("a", x[:, :2]),
    "shape in JAX": lambda run, x: run("a", x) @ jnp.ones((5, 5)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_call_gives_a_short_traceback_with_its_line(name):
    model = jaxnn.Repeat(jaxnn.Residual(jaxnn.Sequential([Wired(MISTAKES[name])])), 2)
    params, state = random_params(model), model.init_state()
    for call in (
        lambda: model.apply(params, X, state=state),
        lambda: jaxnn.evaluate(model, params, X, np.zeros(len(X), int), state=state),
        lambda: jaxnn.fit(model, params, X, np.zeros(len(X), int), key=KEY, epochs=1),
    ):
        with pytest.raises((ValueError, TypeError, AttributeError)) as raised:
            call()
        text = "".join(traceback.format_exception(raised.value))
        assert f'"{name}": lambda run, x:' in text and text.count("\n") <= 40


@pytest.mark.slow
def test_fit_traces_call_at_most_four_times_and_runs_it_only_on_the_given_params():
    shapes, values = [], []

    def wiring(run, x):
        shapes.append(x.shape)
        jax.debug.callback(values.append, run.params["a"]["weight"])
        return jnp.tanh(run("a", x))

    data, no_updates = (np.float64(X[:48]), np.arange(48) % 3), optax.sgd(0.0)
    options = {
        "key": KEY,
        "epochs": 2,
        "batch_size": 16,
        "optimizer": no_updates,
        "validation": data,
    }
    jaxnn.fit(Wired(wiring), PARAMS, *data, **options)
    assert len(shapes) <= 4 and set(shapes) == {(16, 3), (48, 3)}
    assert values and all((value == PARAMS["a"]["weight"]).all() for value in values)
