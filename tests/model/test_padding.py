"""Code that mixes time steps gets a `Padded`, so it is right or it raises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, softmax

import jaxnn
from jaxnn import GRU, Attention, BatchNorm, Composite, Dense, GlobalPool, Padded, Sequential
from tests.support import KEY, close, random_params, sequences
from tests.user_layers import Formula, wired

SGD = optax.sgd(0.1)
X, LABELS = sequences((5, 2, 1, 3)), np.array([0, 1, 2, 0])
PARTS = {"phi": Dense(3, 3), "rnn": GRU(3, 3), "pool": GlobalPool("mean")}


def alone(model, params, x, row):
    length = x.lengths[row : row + 1]
    return model.apply(params, Padded(x.values[row : row + 1, : length[0]], length))[0]


LEAKS = {
    "mean": lambda run, x: run("phi", x).mean(axis=1),
    "last": lambda run, x: run("rnn", x)[:, -1],
    "reversed": lambda run, x: run("pool", run("rnn", x[:, ::-1])),
    "jnp": lambda run, x: run("pool", jnp.tanh(x)),
    "rolled rows": lambda run, x: run("pool", jnp.roll(x, 1, 0)),
    "gram": lambda run, x: run("pool", jnp.einsum("bti,btj->bij", x, x)),
    "zeros": lambda run, x: run("pool", run("phi", jnp.zeros_like(x))),
    "numpy": lambda run, x: np.mean(x, 1),
    "lax": lambda run, x: jax.lax.cumsum(x, axis=1),
}


@pytest.mark.parametrize("name", LEAKS)
def test_array_maths_on_a_padded_names_the_line_and_the_fix_in_every_entry_point(name):
    model = Sequential([Dense(3, 3), wired(LEAKS[name], **PARTS)])
    params = random_params(model)
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    for call in (
        lambda: model.apply(params, X),
        lambda: jax.jit(model.apply)(params, X),
        lambda: jaxnn.apply_training(model, params, X),
        lambda: jaxnn.predict(model, params, X),
        lambda: jaxnn.evaluate(model, params, X, LABELS),
        lambda: jaxnn.train_step(model, SGD, start, X, LABELS),
        lambda: jaxnn.fit(model, params, X, LABELS, key=KEY, epochs=1),
    ):
        with pytest.raises(TypeError, match=rf'line \d+: `"{name}": lambda.*global_pool') as raised:
            call()
        assert ".values" not in str(raised.value)


def test_a_layer_that_mixes_steps_only_in_training_raises_there():
    class Centred(jaxnn.Layer):
        def forward(self, params, state, x, context):
            return x - x.mean(axis=1, keepdims=True) if context.training else jnp.tanh(x), state

    close(Centred().apply({}, X), np.nan_to_num(np.tanh(X.values)), atol=1e-6)
    with pytest.raises(TypeError, match="global_pool"):
        jaxnn.apply_training(Centred(), {}, X)


def test_statistics_of_a_layer_with_no_traits_cannot_count_the_padding():
    class Tracking(jaxnn.Layer):
        def init_state(self):
            return {"mean": jnp.zeros(3)}

        def forward(self, params, state, x, context):
            return x, {"mean": x.mean(axis=(0, 1))}

    with pytest.raises(TypeError, match="global_pool"):
        jaxnn.apply_training(Tracking(), {}, X, state=Tracking().init_state())


def masked_mean(run, x):
    return run("phi", x).map(jnp.cos).filled(0).sum(axis=1) / run.lengths[:, None]


def attention_pool(run, x):
    shares = jaxnn.softmax(run("phi", x)[..., 0], axis=1)
    return jaxnn.global_pool(shares[..., None] * x, "mean")


CORRECT = {
    "masked mean": masked_mean,
    "positions": lambda run, x: run("rnn", x + np.eye(6, 3)[None, : x.shape[1]]),
    "logarithm": lambda run, x: abs(x).map(jnp.log),
    "backwards": lambda run, x: run("rnn", x.reversed()).reversed(),
    "joined": lambda run, x: jaxnn.each_step(lambda *h: jnp.concatenate(h, -1), x, run("rnn", x)),
    "attention pool": attention_pool,
    "functions": lambda run, x: jaxnn.gelu(jaxnn.dense(run.params["phi"], x @ np.eye(3)) ** 2),
    "gate": lambda run, x: x * (x[..., :1] > 0).astype(x.dtype),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_gives_what_a_sequence_gives_alone(name):
    model = wired(CORRECT[name], **PARTS)
    params = random_params(model)
    right = alone(model, params, X, 3)
    close(model.apply(params, X)[3][: len(right)], right, atol=1e-6)


def test_noise_stays_out_of_the_padding():
    model = wired(lambda run, x: x + jax.random.normal(run.key(), x.shape))
    assert not model.apply({}, X, key=KEY)[1, 2:].any()


class Queries(Composite):
    """Four learned queries read a sequence, to which a table of positions was added."""

    table: int
    sliced: bool

    def parts(self):
        return {"read": Attention(3, 1), "mix": Attention(3, 1), "pool": GlobalPool("mean")}

    def init(self, key):
        return super().init(key) | {"q": jnp.zeros((1, 4, 3)), "at": jnp.zeros((1, self.table, 3))}

    def call(self, run, x):
        x = x + (run.params["at"][:, : x.shape[1]] if self.sliced else run.params["at"])
        queries = jnp.broadcast_to(run.params["q"], (len(x), 4, 3))
        queries = queries + run("read", {"query": queries, "memory": x})
        return run("pool", run("mix", queries))


@pytest.mark.breadth
@pytest.mark.parametrize(("time", "table"), [(4, 64), (5, 64), (8, 64), (4, 4)])
def test_learned_queries_are_no_steps_even_if_as_many(time, table):
    x, params = sequences((2, 3), time=time), random_params(Queries(table, True))
    right = Queries(table, True).apply(params, x.values[:1, :2])
    close(Queries(table, table != time).apply(params, x)[:1], right, atol=1e-6)


@pytest.mark.parametrize("time", [3, 4])
def test_what_a_layer_returns_says_whether_it_has_steps_whatever_the_sizes(time):
    x, gram = sequences((2, 3), time=time), lambda h: h.filled(0).mT @ h.filled(0)
    values = np.nan_to_num(x.values)
    close(Formula(gram).apply({}, x), values.mT @ values, atol=1e-6)


def test_statistics_over_merged_rows_are_refused_when_padded_and_train_when_not():
    model = wired(
        lambda run, x: run("norm", x.reshape(-1, 3)).reshape(x.shape), norm=BatchNorm(3, momentum=0)
    )
    params, state = random_params(model), model.init_state()
    with pytest.raises(TypeError, match=r"no \.reshape"):
        jaxnn.apply_training(model, params, X, state=state)
    x = np.arange(54.0).reshape(3, 6, 3)
    stream = [(x[:2], x[:2]), (x[2:], x[2:])]
    run = jaxnn.fit_batches(model, params, stream, key=KEY, epochs=1, loss=jaxnn.squared_error)
    close(run.state["norm"]["mean"], x[2].mean(axis=0))


class Pointer(Composite):
    def parts(self):
        return {"score": Dense(3, 1)}

    def call(self, run, x):
        return run("score", x)[..., 0].filled(-jnp.inf)


def test_logits_for_each_step_keep_their_mask():
    def loss(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)[:, 0]

    params, y = random_params(Pointer()), np.array([4, 1, 0, 2])
    scores = np.nan_to_num((X.values @ params["score"]["weight"])[..., 0], nan=-np.inf)
    right = -log_softmax(scores, axis=1)[range(4), y].mean()
    close(jaxnn.evaluate(Pointer(), params, X, y, loss=loss)["loss"], right)
    close(jaxnn.evaluate(Pointer(), params, X, y)["loss"], right)


def test_a_layer_with_no_parts_never_has_its_mask_zeroed_silently():
    class Masking(jaxnn.Layer):
        def forward(self, params, state, x, context):
            return jnp.where(context.real_steps, x[..., 0], -jnp.inf), state

    class Keeping(Masking):
        def output_steps(self, real_steps):
            return None

    with pytest.raises(TypeError, match="filled"):
        Masking().apply({}, X)
    assert np.array_equal(jax.jit(Keeping().apply)({}, X) == -np.inf, ~X.real_steps)


def test_a_function_of_each_step_gives_finite_gradients():
    def total(gain, values):
        return Padded(values, X.lengths).map(lambda h: gain * jnp.log(abs(h))).values.sum()

    by_gain, by_values = jax.grad(total, (0, 1))(2.0, X.values)
    close(by_gain, np.nansum(np.log(abs(X.values))))
    close(by_values, np.nan_to_num(2 / X.values))
    with pytest.raises(ValueError, match="must keep the rows and steps"):
        X.map(lambda h: h.sum(axis=1))
    assert jaxnn.each_step(np.add, 1, 2) == 3


def test_the_functions_of_layers_and_losses_take_a_padded():
    real, norm = X.values[X.real_steps], jaxnn.init_batch_norm(3)
    y, _ = jaxnn.batch_norm(*norm, X, training=True, eps=0)
    close(y.values[X.real_steps], (real - real.mean(0)) / real.std(0), atol=1e-5)
    centred = real - real.mean(1, keepdims=True)
    close(
        jaxnn.layer_norm(norm[0], X, eps=0).values[X.real_steps],
        centred / real.std(1)[:, None],
        atol=1e-5,
    )
    labels = Padded(np.where(X.real_steps, 1, -100), X.lengths)
    right = -log_softmax(real, axis=1)[:, 1]
    close(jaxnn.softmax_cross_entropy(X, labels).values[X.real_steps], right)
    weights = abs(X[..., 0])
    found = jaxnn.mean_loss(
        jaxnn.softmax_cross_entropy, X.filled(0), labels.filled(0), weights=weights
    )
    close(found, np.average(right, weights=abs(real[:, 0])))


def test_a_loss_or_a_metric_that_mixes_steps_gets_the_lengths():
    def score(loss, **options):
        return jaxnn.evaluate(Sequential([]), [], X, 0 * X, loss=loss, **options)

    with pytest.raises(TypeError, match="global_pool"):
        score(lambda z, y: ((z - y) ** 2).mean(axis=(1, 2)))
    pooled = score(lambda z, y: jaxnn.global_pool((z - y) ** 2, "mean").mean(axis=1))
    close(pooled["loss"], np.nanmean(np.square(X.values), axis=(1, 2)).mean())

    def metric(statistic):
        return jaxnn.Metric("m", lambda z, y, w: (statistic(z, w), w.sum()), lambda t: t[0] / t[1])

    by_step = metric(lambda z, w: (w * jnp.exp(z).max(axis=-1)).sum())
    right = np.exp(X.values[X.real_steps]).max(axis=-1).mean()
    close(score(jaxnn.squared_error, metrics=by_step)["m"], right)
    for statistic in (lambda z, w: jnp.exp(z).sum(), lambda z, w: (w * z.mean(1)[:, :1]).sum()):
        with pytest.raises(TypeError, match="global_pool"):
            score(jaxnn.squared_error, metrics=metric(statistic))


def test_ctc_loss_cannot_be_given_padding_without_its_lengths():
    labels = jaxnn.pad([[1, 2], [1], [2], [2, 1]])

    def forgetful(logits, y):
        return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), y, jnp.zeros(y.shape))

    with pytest.raises(TypeError, match="filled"):
        jaxnn.evaluate(Sequential([]), [], X, labels, loss=forgetful)


def test_arithmetic_on_padded_sequences():
    values, zeros = X.values, np.nan_to_num
    with jax.numpy_rank_promotion("allow"):
        result = -((1 - X) * np.float32([1, 2, 3]) + np.ones((4, 1, 1)) / X - X / 2) / (2 * X + X)
    right = -((1 - values) * [1, 2, 3] + 1 / values - values / 2) / (3 * values)
    close(result.values, zeros(right), atol=1e-5)
    assert result.lengths is X.lengths
    grads = jax.grad(lambda v: (1 / Padded(v, X.lengths)).values.sum())(values)
    close(grads, zeros(-1 / values**2))
    other = Padded(values, X.lengths[::-1])
    with pytest.raises(ValueError, match="equal lengths"):
        X + other
    assert np.isnan(jax.jit(lambda a, b: a + b)(X, other).values[:, 0]).all()
    with pytest.raises(ValueError, match="keep its rows and steps"):
        Padded(np.ones((2, 2)), np.array([1, 2])) * Padded(np.ones((2, 2, 2)), np.array([1, 2]))


def test_a_decoder_adds_what_it_read_to_its_padded_input():
    def decode(run, x):
        h = run("phi", x["target"])
        return h + run("cross", {"query": h, "memory": x["source"]})

    model = wired(decode, phi=Dense(3, 3), cross=Attention(3, 1))
    params, source = random_params(model), sequences((1, 6, 2, 2), seed=5)
    single = {"target": X.values[3:, :3], "source": source.values[3:, :2]}
    y = model.apply(params, {"target": X, "source": source})
    close(y[3:, :3], model.apply(params, single), atol=1e-6)


class Positions(jaxnn.Layer):
    claims: object

    def traits(self):
        return self.claims

    def forward(self, params, state, x, context):
        return x + np.eye(20, 3, dtype="f4")[None, : x.shape[1]], state


@pytest.mark.breadth
@pytest.mark.parametrize("claims", [None, jaxnn.Traits()])
@pytest.mark.slow
def test_streams_add_no_padding_that_the_users_code_cannot_take(claims, rng):
    batches = [(sequences((t, 3), time=t), rng.integers(3, size=(2, t))) for t in (12, 15)]
    gated = wired(lambda run, x: run("at", x["h"]) * x["gate"], at=Positions(claims))
    with_gate = [({"h": x, "gate": rng.random((*y.shape, 1))}, y) for x, y in batches]
    for model, stream in [(Positions(claims), batches), (gated, with_gate)]:
        params = model.init(KEY)
        each = [jaxnn.evaluate(model, params, *batch)["loss"] for batch in stream]
        right = np.average(each, weights=[15, 18])
        close(jaxnn.evaluate_batches(model, params, stream)["loss"], right)
        close(jaxnn.fit_batches(model, params, stream, key=KEY, epochs=1).history["loss"][0], right)


@pytest.mark.parametrize(
    "loss", [None, lambda z, y: -jnp.take_along_axis(z, y[..., None], -1)[..., 0]]
)
def test_labels_past_the_end_of_their_sequence_raise(loss):
    model, x = Dense(3, 2), sequences((2, 4), time=4)
    params, y = random_params(model), Padded(np.zeros((2, 4), int), np.array([4, 2]))
    with pytest.raises(ValueError, match="row 0 has labels for 4 steps, but outputs for only 2"):
        jaxnn.evaluate(model, params, x, y, loss=loss)
    assert np.isnan(
        jax.jit(lambda x, y: jaxnn.evaluate(model, params, x, y, loss=loss))(x, y)["loss"]
    )
    shorter = Padded(y.values, np.array([1, 2]))
    right = jaxnn.evaluate(model, params, x, y.values, weights=shorter.real_steps, loss=loss)
    close(jaxnn.evaluate(model, params, x, shorter, loss=loss), right)


@pytest.mark.parametrize("layer", [jaxnn.Conv(3, 3, (3,), padding="valid"), jaxnn.MaxPool((3,))])
def test_a_sequence_shorter_than_a_window_is_refused_padded_or_alone(layer):
    model, x = Sequential([layer, GlobalPool("mean")]), sequences((5, 2, 0))
    params = random_params(model)
    for short in (x, x.values[1:2, :2]):
        with pytest.raises(ValueError, match='padding="same"'):
            model.apply(params, short)
    assert np.isnan(jax.jit(model.apply)(params, x)[:, 0]).tolist() == [False, True, False]
    assert np.isfinite(jaxnn.evaluate(model, params, x, [0, 1, 2], weights=[1, 0, 1])["loss"])


def test_a_scaler_counts_the_real_steps():
    scaler, real = jaxnn.fit_scaler(X), X.values[X.real_steps]
    close(scaler, {"mean": real.mean(axis=0), "scale": real.std(axis=0)})
    scaled = jaxnn.standardize(scaler, X)
    close(
        scaled.values, np.nan_to_num((X.values - real.mean(axis=0)) / real.std(axis=0)), atol=1e-6
    )


def test_a_users_loss_may_mix_steps_of_weight_zero(rng):
    def loss(scores, _):
        return jax.nn.softmax(scores[..., 0], axis=1)

    x, weights = rng.normal(size=(3, 4, 1)), np.float32([[0, 1, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0]])
    right = np.average(softmax(x[..., 0], axis=1), weights=weights)
    close(jaxnn.evaluate(Sequential([]), [], x, weights=weights, loss=loss)["loss"], right)
