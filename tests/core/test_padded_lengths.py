"""Tests that bad or mismatched lengths give NaN or an error, and padding spoils no gradient."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Padded
from tests.support import KEY, close, random_params

# The lengths differ in the first row only.
A = Padded(np.array([[1, 2, 3, 4], [5, 6, 7, 0]]), np.array([4, 3]))
B = Padded(np.array([[1, 2, 0, 0], [5, 0, 7, 0]]), np.array([2, 3]))
BOTH_ORDERS = pytest.mark.parametrize("pair", [(A, B), (B, A)], ids=["a, b", "b, a"])


def mean(h):
    return jaxnn.global_pool(h[..., None], "mean")[:, 0]


@BOTH_ORDERS
@pytest.mark.parametrize(
    ("function", "second_row"),
    [
        (lambda a, b: mean(a == b), 2 / 3),
        (lambda a, b: mean((a != b).astype(float)), 1 / 3),
        (lambda a, b: mean(a + b), 10),
        (lambda a, b: mean(~((a > 0) & (b > 0))), 1 / 3),
        (lambda a, b: mean(jaxnn.each_step(jnp.maximum, a, b)), 6),
        (lambda a, b: ((a + b) * 0.5).filled(0).sum(1), 15),
        (lambda a, b: (a * b).reversed()[:2].astype(float).values.sum(1), 74),
        (lambda a, b: jaxnn.relu((a + b)[..., None]).astype(float).values.sum((1, 2)), 30),
        (lambda a, b: mean(jax.jit(operator.eq)(a, b)), 2 / 3),
        (lambda a, b: mean(jaxnn.max_pool((a + b)[..., None], 2)[..., 0]), 10),
    ],
)
def test_floats_computed_from_mismatched_integers_are_nan_in_that_row(pair, function, second_row):
    close(jax.jit(function)(*pair), np.array([np.nan, second_row]), equal_nan=True)


def test_a_float_sum_is_nan_even_if_the_first_sequence_is_empty():
    empty = Padded(np.ones((2, 4)), np.array([0, 3]))
    found = jax.jit(lambda a, b: (a + b).values.sum(1))(empty, A)
    close(found, np.array([np.nan, 21]), equal_nan=True)


@BOTH_ORDERS
@pytest.mark.parametrize("transform", [jax.jit, lambda f: jax.jit(lambda *ab: mapped(f, ab))])
def test_filled_raises_for_mismatched_booleans_and_counts_matching_ones(pair, transform):
    count = transform(lambda a, b: (a == b).filled(False).sum(1))
    assert count(A, Padded(B.values, A.lengths.copy())).tolist() == [2, 2]
    with pytest.raises(Exception, match="two Padded need equal lengths"):
        np.asarray(count(*pair))


def mapped(function, arguments):
    return jax.vmap(function)(*jax.tree.map(lambda array: array[None], arguments))[0]


def test_a_mismatched_result_raises_once_it_has_left_jit():
    equal = jax.jit(operator.eq)(A, B)
    for use in (lambda h: h.filled(False), lambda h: h.astype(float), mean):
        with pytest.raises(ValueError, match="length"):
            use(equal)


def test_a_loss_of_mismatched_integers_raises():
    loss = jax.jit(lambda a, b: jaxnn.mean_loss(jaxnn.squared_error, a + b, np.zeros((2, 4))))
    with pytest.raises(Exception, match="two Padded need equal lengths"):
        float(loss(A, B))


class SumOfIds(jaxnn.Composite):
    def parts(self):
        return {"embed": jaxnn.Embedding(16, 1)}

    def call(self, run, x):
        return run("embed", x["a"] + x["b"])


@BOTH_ORDERS
def test_a_model_that_adds_mismatched_ids_gives_nan(pair):
    params = {"embed": {"weight": np.arange(16.0)[:, None]}}
    x = dict(zip("ab", pair, strict=True))
    for y in (SumOfIds().apply(params, x), jaxnn.predict(SumOfIds(), params, x)):
        assert np.isnan(y[0]).all()
        assert y[1, :, 0].tolist() == [10, 6, 14, 0]


def test_iterating_ends_after_the_last_row():
    rows = list(itertools.islice(jax.tree.map(jnp.asarray, A), 5))
    assert [int(row.lengths) for row in rows] == [4, 3]


@pytest.mark.parametrize("length", [-1, 5])
@pytest.mark.parametrize(
    "before",
    [
        lambda h: h,
        lambda h: jaxnn.avg_pool(jaxnn.tanh(h), 2, padding="same"),
        lambda h: jaxnn.conv({"weight": np.ones((1, 1, 1))}, h, stride=2),
        lambda h: jaxnn.conv_transpose({"weight": np.ones((2, 1, 1))}, h, stride=2),
    ],
)
def test_global_pool_gives_nan_for_a_bad_traced_length(length, before):
    h = Padded(np.ones((2, 4, 1)), np.array([length, 3]))
    kinds = "mean", "max", "first", "last"
    for y in jax.jit(lambda h: [jaxnn.global_pool(before(h), kind) for kind in kinds])(h):
        assert np.isnan(y[:, 0]).tolist() == [True, False]


@pytest.mark.parametrize("length", [-1, 5, 4])
def test_a_loss_is_nan_only_for_a_bad_traced_length(length):
    ones, lengths, sgd = np.ones((2, 4, 2), "f4"), np.array([length, 3]), optax.sgd(0.1)
    model = jaxnn.Dense(2, 2)
    start = jaxnn.init_train_state(model, random_params(model), sgd, key=KEY)

    @jax.jit
    def losses(h, labels):
        return [
            jaxnn.mean_loss(jaxnn.squared_error, h, ones),
            jaxnn.mean_loss(lambda a, b: (a - b)[..., 0], ones, h),
            jaxnn.train_step(model, sgd, start, h, labels.values)[1]["loss"],
            jaxnn.train_step(model, sgd, start, ones, labels)[1]["loss"],
        ]

    found = losses(Padded(ones, lengths), Padded(np.ones((2, 4), int), lengths))
    assert np.isnan(found).tolist() == [length != 4] * 4


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda a: jnp.log(1 - a), [[0.1, 0.2, 0.3], [0.4]]),
        (lambda a: jnp.log(a - 2), [[], [3.0, 4.0, 5.0], [6.0]]),
        (lambda a: jnp.sqrt(-a), [[-1.0], [], [-4.0, -9.0]]),
        (jnp.log, [[1, 2, 3], [], [4]]),
    ],
)
def test_each_step_has_the_gradient_of_the_real_steps_alone(function, rows):
    def total(w, h):
        return jaxnn.each_step(lambda a: w * function(a), h).filled(0).sum()

    expected = function(jnp.array(list(itertools.chain(*rows)))).sum()
    for gradient in (jax.grad(total), jax.jit(jax.grad(total))):
        close(gradient(2.0, jaxnn.pad(rows)), expected)


def test_the_copies_in_the_padding_add_nothing_to_the_gradient_of_the_inputs():
    def total(values):
        return Padded(values, np.array([1, 0])).map(jnp.square).values.sum()

    assert jax.grad(total)(jnp.full((2, 2), 3.0)).tolist() == [[6, 0], [0, 0]]


class LogOdds(jaxnn.Composite):
    def parts(self):
        return {"dense": jaxnn.Dense(1, 1)}

    def init(self, key):
        return super().init(key) | {"w": jnp.ones(())}

    def call(self, run, x):
        return run("dense", x.map(lambda a: run.params["w"] * jnp.log(a / (1 - a))))


PROBABILITIES = jaxnn.pad([[[0.1], [0.2], [0.3]], [], [[0.4]], [[0.6], [0.7]]])


@pytest.mark.slow
def test_a_model_with_each_step_trains_in_micro_batches():
    model, x = LogOdds(), PROBABILITIES
    params, real = random_params(model), x.values[x.real_steps]

    def loss(params):
        h = params["w"] * jnp.log(real / (1 - real))
        return jnp.mean((h @ params["dense"]["weight"] + params["dense"]["bias"][0] - real) ** 2)

    options = {"key": KEY, "epochs": 1, "optimizer": optax.sgd(1.0), "loss": jaxnn.squared_error}
    run = jaxnn.fit(model, params, x, x, micro_batch_size=2, **options)
    close(run.params, jax.tree.map(jnp.subtract, params, jax.grad(loss)(params)), atol=1e-6)


def test_a_model_with_each_step_can_advance():
    model, x = LogOdds(), PROBABILITIES
    params = random_params(model)
    close(jaxnn.advance(model, params, x)[0], model.apply(params, x))


@pytest.mark.parametrize("length", [-1, 4])
def test_attention_to_a_memory_with_a_bad_traced_length_is_nan(length):
    params, steps = jaxnn.Attention(4, 2).init(KEY), jnp.ones((2, 3, 4))

    def attend(lengths):
        return jaxnn.attention(params, {"query": steps, "memory": Padded(steps, lengths)}, heads=2)

    y = jax.jit(attend)(jnp.array([length, 2]))
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


@pytest.mark.parametrize("length", [-1, 3])
def test_filling_a_row_with_a_bad_traced_length_gives_nan(length):
    y = jax.jit(lambda n: Padded(jnp.ones((2, 2)), n).filled(-jnp.inf))(jnp.array([length, 1]))
    assert np.isnan(y[0]).all() and y[1].tolist() == [1, -np.inf]
