"""`dot_product_attention`, `rotary`, `sinusoidal_positions`, and the layers built on them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy.special import softmax

import jaxnn
from jaxnn import Padded, dot_product_attention, rotary
from tests.support import KEY, assert_identical, close, random_params

RNG = np.random.default_rng(0)
SHAPES = (2, 3, 4, 6), (2, 5, 2, 6), (2, 5, 2, 3)
Q, K, V = (RNG.normal(size=shape).astype("f4") for shape in SHAPES)


def numpy_attention(q, k, v, visible=True):
    k, v = (np.repeat(np.float64(a), q.shape[2] // a.shape[2], axis=2) for a in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", np.float64(q), k) / np.sqrt(q.shape[-1])
    return np.einsum("bhqk,bkhd->bqhd", softmax(np.where(visible, scores, -np.inf), -1), v)


def numpy_rotary(x, positions, frequencies):
    n = len(frequencies)
    turns = np.exp(1j * np.atleast_2d(positions)[:, :, None, None] * frequencies)
    pairs = (np.float64(x[..., :n]) + 1j * np.float64(x[..., n : 2 * n])) * turns
    return np.concatenate([pairs.real, pairs.imag, np.float64(x[..., 2 * n :])], -1)


def test_causal_attention_counts_queries_and_keys_from_the_start():
    found = dot_product_attention(Q.tolist(), K, V, causal=True)
    close(found, numpy_attention(Q, K, V, np.tri(3, 5, dtype=bool)), atol=1e-6)


def test_a_nan_reaches_only_the_queries_that_see_it():
    v = V.copy()
    v[0, 2, 0, 1] = np.nan
    expected = numpy_attention(Q, K, V, np.tri(3, 5, dtype=bool))
    expected[0, 2, :2] = np.nan
    close(dot_product_attention(Q, K, v, causal=True), expected, atol=1e-6, equal_nan=True)


@pytest.mark.breadth
@pytest.mark.parametrize("hidden_by", ["mask", "key", "value", "both"])
def test_keys_that_no_query_sees_affect_neither_outputs_nor_gradients(hidden_by):
    lengths = np.array([3, 0])
    is_real = np.arange(5) < lengths[:, None]

    def attend(q, k, v):
        k = Padded(k, lengths) if hidden_by in ("key", "both") else k
        v = Padded(v, lengths.copy()) if hidden_by in ("value", "both") else v
        mask = is_real[:, None, None] if hidden_by == "mask" else None
        y = dot_product_attention(q, k, v, mask=mask)
        return y.sum(), y

    k, v = (np.where(is_real[..., None, None], a, np.nan) for a in (K, V))
    gradients, y = jax.jit(jax.grad(attend, (0, 1, 2), has_aux=True))(Q, k, v)
    close(y[:1], numpy_attention(Q[:1], K[:1, :3], V[:1, :3]), atol=1e-6)
    assert not np.any(y[1]) and all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.slow
def test_bad_or_unequal_lengths_raise_or_give_nan():
    def attend(key_lengths, value_lengths):
        return dot_product_attention(Q, Padded(K, key_lengths), Padded(V, value_lengths))

    with pytest.raises(ValueError, match="equal lengths"):
        attend(np.array([5, 2]), np.array([5, 3]))
    for second_rows in [(2, 3), (0, 3), (6, 6), (-1, -1)]:
        y = jax.jit(attend)(*(np.array([5, length]) for length in second_rows))
        assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


@pytest.mark.slow
def test_empty_sequences_give_zeros():
    close(dot_product_attention(Q, K[:, :0], V[:, :0]), np.zeros((2, 3, 4, 3)))
    assert dot_product_attention(Q[:, :0], K, V, causal=True).shape == (2, 0, 4, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "atol"), [("bfloat16", 2e-2), ("float16", 2e-3), ("f8", 1e-14)])
def test_attention_and_rotary_keep_the_dtype_and_its_accuracy(dtype, atol, x64):
    q, k, v = (jnp.asarray(a, dtype) for a in (Q, K, V))
    far = np.array([1000, 1001, 4099])  # No 16-bit float holds all of these.
    found = dot_product_attention(q, k, v), rotary(q, far)
    assert found[0].dtype == found[1].dtype == dtype
    close(found[0], numpy_attention(q, k, v), rtol=0, atol=atol)
    expected = numpy_rotary(np.asarray(q), far, 10_000 ** -(np.arange(3) / 3))
    close(found[1], expected, rtol=0, atol=max(atol, 1e-11))


@pytest.mark.slow
def test_second_derivatives_under_vmap_equal_finite_differences(x64):
    def total(a):
        y = dot_product_attention(rotary(a * Q, a * np.arange(3)), K, a * V, causal=True, scale=a)
        return jnp.sin(y).sum()

    def numpy_total(a):
        q = numpy_rotary(a * np.float64(Q), a * np.arange(3), 10_000 ** -(np.arange(3) / 3))
        return np.sin(numpy_attention(a * 6**0.5 * q, K, a * np.float64(V), np.tri(3, 5) > 0)).sum()

    points, h = np.array([0.5, 0.8]), 1e-4
    expected = [np.diff([numpy_total(a + i * h) for i in (-1, 0, 1)], 2)[0] / h**2 for a in points]
    close(jax.jit(jax.vmap(jax.grad(jax.grad(total))))(points), np.array(expected), rtol=1e-4)


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 8), np.float32)
        gradient = jax.jit(jax.grad(lambda x: dot_product_attention(x, x, x, causal=True).sum()))
        return gradient.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16_384) < 5 * temporary_bytes(4096)


@pytest.mark.slow
def test_masked_attention_exports_with_a_symbolic_length():
    def attend(x):
        return dot_product_attention(x, x, x, mask=jnp.tri(x.shape[1], dtype=bool))

    abstract = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time, 2, 6"), np.float32)
    found = jax.export.export(jax.jit(attend))(abstract).call(K)
    close(found, numpy_attention(K, K, K, np.tri(5, dtype=bool)), atol=1e-6)


@pytest.mark.slow
@pytest.mark.devices
def test_attention_runs_on_rows_that_are_sharded_over_a_mesh():
    rows = NamedSharding(
        jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2]), PartitionSpec("rows")
    )
    visible = np.broadcast_to(np.arange(5) != 1, (2, 1, 1, 5))
    q, k, v, mask = jax.device_put((Q, K, V, visible), rows)
    found = jax.jit(lambda *a: dot_product_attention(rotary(a[0]), *a[1:3], mask=a[3]))(
        q, k, v, mask
    )
    rotated = numpy_rotary(Q, np.arange(3), 10_000 ** -(np.arange(3) / 3))
    close(found, numpy_attention(rotated, K, V, visible), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dot_product_attention(Q[0], K, V), r"query must have shape \(batch, time, heads"),
        (lambda: dot_product_attention(Q, K, V[:, :4]), "query, key and value must have shapes"),
        (lambda: dot_product_attention(Q[:, :, :3], K, V), "kv_heads divides heads"),
        (lambda: dot_product_attention(Q, K, V, bias=np.ones((2, 3, 5))), "batch or the heads"),
        (lambda: dot_product_attention(Q, K, V, mask=np.ones((3, 5))), "must be boolean"),
        (lambda: dot_product_attention(Q, K, V, window=0), "window must be at least 1"),
        (lambda: rotary(V), "even number of features"),
        (lambda: rotary(Q, 7), r"start \+ arange"),
        (lambda: rotary(Q, base=(1.0,) * 4), "1 to 3 frequencies"),
        (lambda: jaxnn.init_attention(KEY, 8, 4, kv_heads=3), "kv_heads=3 must divide"),
        (lambda: jaxnn.init_position_embedding(KEY, 0, 4), "max_length must be at least 1"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_rotary_takes_frequencies_and_positions_for_each_row_and_keeps_lengths():
    positions = np.array([[4, 0, 2], [1.5, 9, np.nan]])
    y = jax.jit(functools.partial(rotary, base=(1.0, 0.3)))(Padded(Q, np.array([3, 2])), positions)
    expected = np.nan_to_num(numpy_rotary(Q, positions, np.array([1.0, 0.3])))
    expected[1, 2] = 0
    close((y.values, y.lengths), (expected, np.array([3, 2])), atol=1e-6)


def test_sinusoidal_positions_alternate_sines_and_cosines():
    t, slow = 9999, 10_000 ** (-2 / 3)
    expected = np.array([[0, 1, 0], [np.sin(t), np.cos(t), np.sin(t * slow)]])
    close(np.asarray(jaxnn.sinusoidal_positions(t + 1, 3))[[0, t]], expected, rtol=1e-6)


SIZES = {"kv_heads": 1, "head_features": 6, "memory_features": 3}
BIASES = {"use_bias": False, "output_bias": True, "key_bias": True}


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("init", "layer", "options"),
    [
        (jaxnn.init_embedding, jaxnn.Embedding, {}),
        (jaxnn.init_position_embedding, jaxnn.PositionEmbedding, {"weight_init": "he_uniform"}),
        (jaxnn.init_attention, jaxnn.Attention, {}),
        (jaxnn.init_attention, jaxnn.Attention, SIZES | {"qk_norm_eps": 0.1}),
        (jaxnn.init_attention, jaxnn.Attention, BIASES | {"weight_init": ("normal", 0.02)}),
        (jaxnn.init_lstm, jaxnn.LSTM, {"weight_init": "orthogonal"}),
        (jaxnn.init_gru, jaxnn.GRU, {}),
    ],
)
def test_an_init_function_gives_the_params_of_its_layer(init, layer, options):
    found, expected = init(KEY, 4, 2, **options), layer(4, 2, **options).init(KEY)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_identical(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("eps", [None, 0.1])
def test_attention_equals_its_layer_with_every_kind_of_params(eps):
    options = {"causal": True, "window": 2, "rotary": (1.0, 0.1), "scale": 0.7}
    layer = jaxnn.Attention(6, 2, **SIZES, **BIASES, **options, qk_norm_eps=eps or 1e-6)
    x = {
        "query": Padded(Q[:, :, 0], np.array([3, 1])),
        "memory": Padded(V[:, :, 0], np.array([5, 0])),
    }
    params = random_params(layer)
    found = jaxnn.attention(params, x, heads=2, qk_norm_eps=eps, **options)
    close(found.values, layer.apply(params, x), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_layer_is_dense_rotary_and_dot_product_attention(dtype):
    layer = jaxnn.Attention(6, 3, kv_heads=1, causal=True, window=2, rotary=100)
    params, x = jax.tree.map(lambda a: jnp.asarray(a, dtype), (random_params(layer), K[:, :, 0]))
    q, k, v = (
        jaxnn.dense(params[name], x).reshape(2, 5, -1, 2) for name in ("query", "key", "value")
    )
    y = dot_product_attention(rotary(q, base=100), rotary(k, base=100), v, causal=True, window=2)
    found = jaxnn.dense(params["output"], y.reshape(2, 5, 6))
    close(found, layer.apply(params, x), atol=1e-6 if dtype == "float32" else 0.04)


def test_a_transformer_repeats_transformer_block():
    model = jaxnn.transformer(10, 8, 2, 2, dropout=0.1, tie_embeddings=False)
    block = jaxnn.transformer_block(8, 2, causal=True, dropout=0.1)
    assert model.layers[2] == jaxnn.Repeat(block, 2)
    assert jaxnn.transformer_block(8, 2, dropout=0.1) != block
