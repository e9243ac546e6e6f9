"""Tests attention, recurrent layers, embeddings and norms against NumPy formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

import jaxnn
from jaxnn._backend import tuning
from tests.support import KEY, close, random_params, sequences


def apply_per_sequence(function, x, width):
    """Applies `function` to each sequence of `x` without its padding, and pads with zeros."""
    y = np.zeros((*x.values.shape[:2], width))
    for row, length in enumerate(x.lengths):
        if length:
            y[row, :length] = function(np.float64(x.values[row, :length]))
    return y


def numpy_attention(layer, params, x, memory=None):
    def project(name, a):
        return a @ params[name]["weight"] + params[name].get("bias", 0)

    def rotate(a):
        if layer.rotary is None:
            return a
        frequencies = layer.rotary
        if not isinstance(frequencies, tuple):
            frequencies = layer.rotary ** (-np.arange(0, width, 2) / width)
        n = len(frequencies)
        z = (a[:, :n] + 1j * a[:, n : 2 * n]) * np.exp(
            1j * np.outer(np.arange(len(a)), frequencies)
        )
        return np.hstack([z.real, z.imag, a[:, 2 * n :]])

    memory = x if memory is None else memory
    kv_heads = layer.kv_heads or layer.heads
    keys, values = (np.split(project(name, memory), kv_heads, -1) for name in ("key", "value"))
    width = keys[0].shape[-1]
    distance = np.arange(len(x))[:, None] - np.arange(len(memory))
    is_masked = layer.causal & ((distance < 0) | (distance >= (layer.window or np.inf)))
    heads = []
    for head, q in enumerate(np.split(project("query", x), layer.heads, -1)):
        kv_head = head * kv_heads // layer.heads
        scores = rotate(q) @ rotate(keys[kv_head]).T * (layer.scale or width**-0.5)
        heads.append(softmax(np.where(is_masked, -np.inf, scores), axis=-1) @ values[kv_head])
    return project("output", np.hstack(heads))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "rotary": 100},
        {"causal": True, "window": 2, "kv_heads": 2},
        {"kv_heads": 1, "head_features": 6, "rotary": (0.7, 0.1), "scale": 0.3, "use_bias": False},
    ],
    ids=str,
)
@pytest.mark.breadth
def test_attention_with_and_without_padding(options):
    layer, x = jaxnn.Attention(8, 4, **options), sequences(features=8)
    params = random_params(layer)
    expected = apply_per_sequence(lambda a: numpy_attention(layer, params, a), x, 8)
    close(layer.apply(params, x), expected, atol=1e-5)
    close(layer.apply(params, x.values[:1, :5]), expected[:1, :5], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [({}, (12, 4)), ({"causal": True}, (4, None)), ({"causal": True, "window": 3}, (8, 4))],
)
@pytest.mark.breadth
def test_attention_in_blocks_gives_the_same_outputs_and_gradients(monkeypatch, options, blocks):
    layer, x = jaxnn.Attention(4, 2, **options), sequences((11, 6), 4, 11)
    params = random_params(layer)

    def outputs_and_gradient():
        def run(p):
            return layer.forward(p, {}, x.values, jaxnn.Context(real_steps=x.real_steps))[0]

        return jax.jit(lambda p: (run(p), jax.grad(lambda p: jnp.square(run(p)).sum())(p)))(params)

    single_block_grads = outputs_and_gradient()[1]
    monkeypatch.setattr(tuning, "attention_blocks", lambda *_, **__: blocks)
    y, grads = outputs_and_gradient()
    close(y, apply_per_sequence(lambda a: numpy_attention(layer, params, a), x, 4), atol=1e-5)
    close(grads, single_block_grads, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_memory_of_attention_grows_with_the_length_not_its_square():
    layer = jaxnn.Attention(16, 2, causal=True)

    def temporary_bytes(time):
        gradient = jax.jit(jax.grad(lambda params, x: layer.apply(params, x).sum()))
        lowered = gradient.lower(random_params(layer), jax.ShapeDtypeStruct((1, time, 16), "f4"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**16) < 2**16 * 2**16 * 4 / (
        100 if jax.default_backend() == "cpu" else 8
    )


def test_cross_attention_matches_numpy_and_an_empty_memory_gives_zeros():
    layer = jaxnn.Attention(4, 2, memory_features=3)
    params, query, memory = random_params(layer), sequences((2, 3, 3, 0), 4, 4), sequences()
    x = {"query": query, "memory": memory}
    y = layer.apply(params, x)
    for row, (n, m) in enumerate([(2, 5), (3, 2)]):
        unpadded = numpy_attention(layer, params, query.values[row, :n], memory.values[row, :m])
        close(y[row, :n], unpadded, atol=1e-5)
    assert not y[2:].any()
    grads = jax.grad(lambda p: layer.apply(p, x).sum())(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


@pytest.mark.slow
def test_a_decoder_attends_to_an_image_and_to_text_of_another_length(rng):
    class Decoder(jaxnn.Composite):
        def parts(self):
            cross = jaxnn.Attention(4, 2, memory_features=3)
            return {
                "conv": jaxnn.Conv(1, 3, (3, 3)),
                "attend_to_image": cross,
                "attend_to_text": cross,
                "gru": jaxnn.GRU(4, 4),
            }

        def call(self, run, x):
            image, words = run("conv", x["image"]).reshape(-1, 4, 3), run("gru", x["words"])
            attended = run("attend_to_image", {"query": words, "memory": image})
            return run("attend_to_text", {"query": attended, "memory": x["text"]})

    image, words = rng.normal(size=(4, 2, 2, 1)), sequences((4, 1, 2, 3), 4, 4)
    params, text = random_params(Decoder()), sequences((5, 2, 1, 3))
    y = Decoder().apply(params, {"image": image, "words": words, "text": text})
    unpadded = {"image": image[3:], "words": words.values[3:, :3], "text": text.values[3:, :3]}
    close(y[3:, :3], Decoder().apply(params, unpadded), atol=1e-5)


def test_rotary_angles_keep_their_precision_in_bfloat16():
    layer = jaxnn.Attention(2, 1, causal=True, window=2, rotary=(1.0,), scale=4.0, use_bias=False)
    params = dict.fromkeys(["query", "key", "value", "output"], {"weight": np.eye(2, dtype="f4")})  # noqa: RUF024
    x = np.tile(np.float32([[1, 0], [1, 1]]), (1, 500, 1))  # bfloat16 cannot count past 256.
    y = jaxnn.LowPrecision(layer).apply(params, x)
    close(y[0, -2:], numpy_attention(layer, params, x[0])[-2:], atol=0.03)


def numpy_recurrence(layer, params, x):
    hidden = cell = np.zeros(layer.features)
    outputs = []
    for step in x[::-1] if layer.reverse else x:
        a = step @ params["input_weight"] + params["bias"]
        b = hidden @ params["hidden_weight"] + params.get("hidden_bias", 0)
        if isinstance(layer, jaxnn.LSTM):
            i, f, g, o = np.split(a + b, 4)
            cell = expit(f) * cell + expit(i) * np.tanh(g)
            hidden = expit(o) * np.tanh(cell)
        else:
            r, z, _ = np.split(expit(a + b), 3)
            new = np.tanh(np.split(a, 3)[2] + r * np.split(b, 3)[2])
            hidden = new + z * (hidden - new)
        outputs.append(hidden)
    return outputs[::-1] if layer.reverse else outputs


@pytest.mark.parametrize("kind", [jaxnn.LSTM, jaxnn.GRU])
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrent_layers_match_numpy_on_padded_sequences_in_both_directions(kind, reverse):
    layer, x = kind(3, 4, reverse=reverse), sequences()
    params = random_params(layer)
    expected = apply_per_sequence(lambda a: numpy_recurrence(layer, params, a), x, 4)
    close(layer.apply(params, x), expected, atol=1e-6)


@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1, 1.5])
def test_an_id_out_of_range_raises_or_gives_nan_under_jit(bad):
    model = jaxnn.Sequential([jaxnn.Embedding(5, 3), jaxnn.GlobalPool("mean")])
    params, ids = random_params(model), np.array([[1, 2], [3, bad]])
    calls = [
        lambda: model.apply(params, ids),
        lambda: jaxnn.embedding(params[0], ids),
        lambda: jaxnn.predict(model, params, ids),
        lambda: jaxnn.evaluate(model, params, ids, [0, 1]),
        lambda: jaxnn.fit(model, params, ids, [0, 1], key=KEY, epochs=1),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"\[1, 1\]"):
            call()
    if bad < 2**31:
        assert np.isnan(jax.jit(model.apply)(params, ids)).all(axis=1).tolist() == [False, True]
    close(model.apply(params, jaxnn.Padded(ids, np.array([2, 1])))[1], params[0]["weight"][3])


def test_only_padding_may_extend_past_the_max_length_of_a_position_embedding():
    layer, x = jaxnn.PositionEmbedding(5, 3), sequences()
    params = random_params(layer)
    close(
        layer.apply(params, x), apply_per_sequence(lambda a: a + params["weight"][: len(a)], x, 3)
    )
    with pytest.raises(ValueError, match="max_length=5"):
        layer.apply(params, sequences((6, 2)))
    traced = jax.jit(layer.apply)(params, sequences((6, 2)))
    assert np.isnan(traced[:, 0, 0]).tolist() == [True, False]


def test_rms_norm_does_not_overflow_in_float16():
    y = jaxnn.rms_norm({"scale": np.ones(2, "f2")}, np.float16([[3e4, -4e4]]))
    assert y.dtype == np.float16
    close(y, np.array([[3, -4]]) / np.sqrt(12.5), rtol=1e-3)


def test_group_norm_ignores_padding():
    layer, x = jaxnn.GroupNorm(4, 2), sequences(features=4)
    params = random_params(layer)

    def normalize(a):
        groups = [(g - g.mean()) / np.sqrt(g.var() + 1e-5) for g in np.split(a, 2, axis=-1)]
        return np.hstack(groups) * params["scale"] + params["bias"]

    close(layer.apply(params, x), apply_per_sequence(normalize, x, 4), atol=1e-5)


def test_a_transformers_tied_table_is_one_array():
    def size(**options):
        params = random_params(jaxnn.transformer(9, 4, 2, 2, **options))
        return sum(array.size for array in jax.tree.leaves(params))

    assert size(tie_embeddings=False) - size() == 9 * 4


def test_a_frozen_id_is_looked_up_but_gets_no_gradient():
    layer, ids = jaxnn.Embedding(3, 1, frozen_id=1), np.array([[0, 1, 1, 2, 2]])
    params = {"weight": np.array([[1.0], [2.0], [3.0]], np.float32)}
    total, grads = jax.value_and_grad(lambda p: layer.apply(p, ids).sum())(params)
    assert (total, grads["weight"].ravel().tolist()) == (11, [1, 0, 2])
    with pytest.raises(ValueError, match="frozen_id is 3, but the table has ids 0 to 2"):
        jaxnn.Embedding(3, 1, frozen_id=3)
