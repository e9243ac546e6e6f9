"""`parts`, `traits` and `context.run`: what counts, and what a declaration gains."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxnn
from jaxnn import BatchNorm, Dense, Dropout, Layer, Repeat, Residual, Sequential, Traits
from tests.support import KEY, assert_identical, close, problem, random_params, sequences
from tests.user_layers import Formula, Gain, MyBatchNorm, MyDense, MyRepeat, MyResidual, wired

SGD = optax.sgd(0.5)
X, Y = problem()[2:]


def temporaries(model, x, y, **options):
    """The megabytes of a step, as XLA plans them."""
    params = jax.eval_shape(model.init, KEY)
    start = jax.eval_shape(lambda p: jaxnn.init_train_state(model, p, SGD, key=KEY), params)
    step = jax.jit(lambda now, x, y: jaxnn.train_step(model, SGD, now, x, y, **options))
    return step.lower(start, x, y).compile().memory_analysis().temp_size_in_bytes / 1e6


@pytest.fixture
def one_device(monkeypatch):
    monkeypatch.setattr("jax.device_count", lambda: 1)


def network(dense, norm, residual, repeat, width=3, classes=4, drop=0.25):
    block = residual(Sequential([dense(width, width), norm(width), Dropout(drop)]))
    return Sequential([repeat(block, 2), dense(width, classes)])


BUILT_IN, COPIES = (
    (Dense, BatchNorm, Residual, Repeat),
    (MyDense, MyBatchNorm, MyResidual, MyRepeat),
)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "wrap", [lambda model: model, jaxnn.LowPrecision], ids=["plain", "16 bits"]
)
@pytest.mark.slow
def test_copies_of_built_in_layers_train_to_the_same_results(wrap, rng, plain_momentum):
    x, y = sequences(rng.integers(7, size=10)), rng.integers(4, size=(10, 6))
    options = {"key": KEY, "epochs": 2, "batch_size": 4, "optimizer": SGD, "validation": (x, y)}
    options |= {"weights": rng.random((10, 6)) > 0.2, "penalty": jaxnn.l2_penalty(0.01)}
    models = [wrap(network(*kinds)) for kinds in (BUILT_IN, COPIES)]
    runs = [jaxnn.fit(model, model.init(KEY), x, y, **options) for model in models]
    tolerance = 0.05 if wrap is jaxnn.LowPrecision else 1e-5
    close(*((run.params, run.state, run.history) for run in runs), atol=tolerance)


@pytest.mark.breadth
@pytest.mark.parametrize("with_statistics", [False, True])
@pytest.mark.slow
def test_copies_of_built_in_layers_get_the_same_tiles_and_memory(
    on_cpu, one_device, with_statistics
):
    x, y = jax.ShapeDtypeStruct((256, 64, 64), "f4"), jax.ShapeDtypeStruct((256, 64), "i4")
    sizes = []
    for dense, norm, *others in (BUILT_IN, COPIES):
        norm = norm if with_statistics else jaxnn.LayerNorm
        sizes.append(temporaries(network(dense, norm, *others, 64, 2000, drop=0.0), x, y))
    close(sizes[1], sizes[0], rtol=0.05)
    assert sizes[0] < 256 * 64 * 2000 * 4 / 1e6 / 2  # The logits are never whole.


def declared(loss):
    wrapper = functools.partial(lambda *pair: loss(*pair))
    wrapper.traits = Traits()
    return wrapper


HEAD = Dense(16, 32_000)
BEHIND_A_BODY = {
    "identity": (Sequential([Formula(jnp.asarray), HEAD]), None),
    "dropout": (Sequential([Dropout(0.1), HEAD, jaxnn.Activation("softmax")]), None),
    "lambda": (HEAD, declared(jaxnn.softmax_cross_entropy)),
    "recurrence": (Sequential([jaxnn.GRU(16, 16), BatchNorm(16), HEAD]), None),
    "composite": (wired(lambda run, x: run("head", x - x.mean(0)[None]), head=HEAD), None),
    "16 bits": (jaxnn.LowPrecision(Sequential([Gain(16), HEAD])), None),
}


@pytest.mark.breadth
@pytest.mark.parametrize("name", BEHIND_A_BODY)
def test_a_large_head_stays_in_tiles_behind_any_body(on_cpu, one_device, name):
    x, y = jax.ShapeDtypeStruct((32, 128, 16), "f4"), jax.ShapeDtypeStruct((32, 128), "i4")
    model, loss = BEHIND_A_BODY[name]
    room = 26 if name == "16 bits" else 6.5  # For the body's own activations, and for casts.
    assert temporaries(model, x, y, loss=loss) < room + temporaries(HEAD, x, y) < 150


@pytest.mark.breadth
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_a_tiled_head_gives_the_gradient_of_the_full_batch_with_dropout(monkeypatch, rng, tied):
    monkeypatch.setattr("jaxnn._backend.tuning.is_large_head", lambda elements: True)
    monkeypatch.setattr("jaxnn._backend.tuning.training_tile_size", lambda *_, **__: 2)
    model = Sequential([jaxnn.Embedding(9, 4), Dropout(0.3), Gain(4), Dense(4, 9)])
    model = jaxnn.transformer(9, 4, 1, 2, dropout=0.3) if tied else model
    x = jaxnn.pad([rng.integers(9, size=n) for n in (3, 1, 0, 2, 3)])
    params, y, weights = random_params(model), rng.integers(9, size=(5, 3)), rng.random((5, 3))

    def loss(params):
        logits, _ = jaxnn.apply_training(model, params, x, key=jax.random.fold_in(KEY, 0))
        counted = weights * x.real_steps
        return jaxnn.mean_loss(jaxnn.softmax_cross_entropy, logits, y, weights=counted)

    value, grads = jax.jit(jax.value_and_grad(loss))(params)
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    after, figures = jaxnn.train_step(model, SGD, start, x, y, weights=weights)
    close(figures["loss"], value)
    close(after.params, jax.tree.map(lambda p, g: p - g / 2, params, grads), atol=1e-6)


class Centring(Dense):
    def forward(self, params, state, x, context):
        return super().forward(params, state, x - x.mean(axis=0, keepdims=True), context)


def test_a_subclass_that_changes_the_maths_inherits_no_traits(monkeypatch):
    monkeypatch.setattr("jaxnn._backend.cpu.rules.inference_tile_size", lambda *_, **__: 8)
    model = Centring(3, 4)
    params = random_params(model)
    right = (X - X.mean(axis=0)) @ params["weight"] + params["bias"]
    close(jaxnn.predict(model, params, X), right, atol=1e-6)


def test_a_wrapper_that_copied_a_losses_traits_has_none(monkeypatch):
    @functools.wraps(jaxnn.squared_error)
    def centred(outputs, targets):
        return jaxnn.squared_error(outputs - outputs.mean(axis=0, keepdims=True), targets)

    monkeypatch.setattr("jaxnn._backend.cpu.rules.inference_tile_size", lambda *_, **__: 8)
    figures = jaxnn.evaluate(Sequential([]), [], X, 0 * X, loss=centred)
    close(figures["loss"], X.var(axis=0).mean())


@pytest.mark.parametrize("name", ["parts", "traits", "advance"])
def test_a_field_cannot_hide_a_method(name):
    with pytest.raises(TypeError, match=f"Split.{name} would hide a method"):
        type("Split", (Layer,), {"__annotations__": {name: int}})


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("parts", [Dense(3, 3)], "must return a dict of layers"),
        ("parts", {"weight": "tanh"}, "must be a Layer"),
        ("parts", {"wieght": Dense(3, 3)}, "has the key 'wieght'"),
        ("traits", ["wide"], "must return jaxnn.Traits or None"),
    ],
)
def test_a_malformed_declaration_raises(method, answer, message):
    model = type("Odd", (Gain,), {method: lambda self: answer})(3)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxnn.predict(model, random_params(model), X)


def test_a_subclass_of_attention_runs_the_parts_that_it_names(rng):
    class Swapped(jaxnn.Attention):
        name: str

        def parts(self):
            return super().parts() | {self.name: jaxnn.LayerNorm(2)}

    x, base = rng.normal(size=(2, 3, 4)), jaxnn.Attention(4, 2, qk_norm_eps=1e-6)
    model = Swapped(4, 2, "query_norm", qk_norm_eps=1e-6)
    params = random_params(model)
    edited = jaxnn.parts.replace(
        base, random_params(base), "query_norm", lambda _: jaxnn.LayerNorm(2), key=KEY
    )[0]
    assert "bias" in params["query_norm"]
    close(model.apply(params, x), edited.apply(params, x), atol=1e-6)
    mistyped = Swapped(4, 2, "querry_norm")
    with pytest.raises(ValueError, match="has the key 'querry_norm'"):
        mistyped.apply(random_params(mistyped), x)


class Pair(Layer):
    """Its second part is frozen, by a container of the user's."""

    class Still(MyResidual):
        def traits(self):
            return Traits(frozen=True)

    def parts(self):
        return {"a": Dropout(0.5), "b": Dropout(0.5), "still": self.Still(Dense(3, 3))}

    def init(self, key):
        return {name: part.init(key) for name, part in self.parts().items()}

    def forward(self, params, state, x, context):
        runs = {n: context.run(n, part, params[n], {}, x)[0] for n, part in self.parts().items()}
        return runs, state


def test_context_run_gives_each_part_its_own_key_and_its_name_in_errors():
    params = random_params(Pair())
    y, _ = jaxnn.apply_training(Pair(), params, X, key=KEY)
    assert 0.3 < ((y["a"] == 0) != (y["b"] == 0)).mean() < 0.7
    assert jaxnn.init_train_state(Pair(), params, SGD, key=KEY).frozen == (0, 1)
    with pytest.raises(ValueError, match=r"part 'still', .*3 features"):
        Pair().apply(params, X[:, :2])


def test_a_subclass_of_frozen_stays_frozen():
    class Loud(jaxnn.Frozen):
        def forward(self, params, state, x, context):
            return 2 * super().forward(params, state, x, context)[0], state

    model = Loud(Dense(3, 4))
    start = jaxnn.init_train_state(model, random_params(model), SGD, key=KEY)
    assert_identical(jaxnn.train_step(model, SGD, start, X, Y)[0].params, start.params)


def test_a_field_that_a_layer_has_gained_since_it_was_saved_gets_its_default(tmp_path):
    def version(**fields):
        annotations = {"features": int, **dict.fromkeys(fields, float)}
        return type("Gain", (Gain,), {"__annotations__": annotations, **fields})

    old, new = version(), version(bias=0.0)
    jaxnn.save(tmp_path / "old", old(3), params := random_params(old(3)))
    assert jaxnn.load(tmp_path / "old", custom_layers=[new]).model == new(3, bias=0.0)
    jaxnn.save(tmp_path / "set", new(3, bias=1.0), params)
    assert jaxnn.load(tmp_path / "set", custom_layers=[new]).model.bias == 1


def test_a_renamed_field_is_named(tmp_path):
    jaxnn.save(tmp_path / "model", Gain(3), random_params(Gain(3)))
    renamed = type("Gain", (Layer,), {"__annotations__": {"width": int}})
    with pytest.raises(ValueError, match=r"its Gain .* no field 'features'.* the field 'width'"):
        jaxnn.load(tmp_path / "model", custom_layers=[renamed])


class Hasty(MyResidual):
    def traits(self):
        return Traits(frozen=True)


class Unstacked(MyRepeat):
    def traits(self):
        return Traits()


class Claiming(MyBatchNorm):
    def traits(self):
        return Traits()


FALSE_CLAIMS = {
    "rowwise=True": (Claiming(3), X[:4]),
    "depend on other steps": (Formula(lambda x: x.cumsum(1), Traits(stepwise=True)), sequences()),
    "position": (
        Formula(lambda x: x + jnp.arange(x.shape[1])[None, :, None], Traits(stepwise=True)),
        X[:4].reshape(2, 2, 3),
    ),
    "stacked=0": (Unstacked(Dense(3, 3), 2), X[:4]),
    "frozen=True": (Hasty(BatchNorm(3)), X[:4]),
}


@pytest.mark.breadth
@pytest.mark.parametrize("message", FALSE_CLAIMS)
def test_check_layer_verifies_each_trait(message):
    with pytest.raises(AssertionError, match=f"breaks its traits: .*{message}"):
        jaxnn.testing.check_layer(*FALSE_CLAIMS[message])


@pytest.mark.slow
def test_check_layer_passes_true_claims():
    jaxnn.testing.check_layer(network(*COPIES), sequences())
    jaxnn.testing.check_layer(Formula(lambda x: x.cumsum(0), Traits(rowwise=False)), X[:4])


def test_traits_are_checked():
    with pytest.raises(TypeError, match="stepwise must be True or False"):
        Traits(stepwise="yes")
    assert dataclasses.astuple(Traits()) == (True, False, False, 0, False)
