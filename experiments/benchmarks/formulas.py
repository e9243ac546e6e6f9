"""Every public function of arrays against its formula in plain JAX: eagerly, and under `jit`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn
from experiments.benchmarks import common, functions
from experiments.benchmarks.common import Draw, Works, compare, drawing

KEY = jax.random.key(0)
# jaxnn's function, the formula, and the arguments of both.
Case = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def _norm(params: Any, x: jax.Array, axes: Any = -1) -> jax.Array:
    centered = x - x.mean(axes, keepdims=True)
    variance = jnp.square(centered).mean(axes, keepdims=True)
    return centered * jax.lax.rsqrt(variance + 1e-5) * params["scale"] + params["bias"]


def _conv(params: Any, x: jax.Array) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    y = jax.lax.conv_general_dilated(x, params["weight"], (1, 1), "SAME", None, None, layout)
    return y + params["bias"]


def _conv_transpose(params: Any, x: jax.Array) -> jax.Array:
    return jax.lax.conv_transpose(x, params["weight"][::-1, ::-1], (2, 2), "SAME") + params["bias"]


def _windows(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), x.shape[1] // 2, 2, -1, 2, x.shape[-1])


def _attention(params: Any, x: jax.Array) -> jax.Array:
    names = "query", "key", "value"
    qkv = (functions.dense(params[name], x).reshape(*x.shape[:2], 4, -1) for name in names)
    return functions.dense(params["output"], jax.nn.dot_product_attention(*qkv).reshape(x.shape))


def _gru_cell(params: Any, carry: Any, x: jax.Array) -> Any:
    a = jnp.split(x @ params["input_weight"] + params["bias"], 3, axis=-1)
    b = jnp.split(carry["hidden"] @ params["hidden_weight"] + params["hidden_bias"], 3, axis=-1)
    reset, update = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
    hidden = (1 - update) * jnp.tanh(a[2] + reset * b[2]) + update * carry["hidden"]
    return {"hidden": hidden}, hidden


def _scanned(cell: Callable[..., Any], carry: Any) -> Callable[..., jax.Array]:
    @jax.jit  # An eager scan of a new closure would compile on every call.
    def run(params: Any, x: jax.Array) -> jax.Array:
        return jax.lax.scan(partial(cell, params), carry, x.swapaxes(0, 1))[1].swapaxes(0, 1)

    return run


def _layers(rows: int, side: int, width: int) -> dict[str, Case]:
    x, images = _normal(rows, 2 * side, width), _normal(rows, side, side, width // 2)
    heads, channels = x.reshape(rows, 2 * side, 4, -1), width // 2
    norm, image_norm = jaxnn.init_layer_norm(width), jaxnn.init_layer_norm(channels)
    statistics = jaxnn.init_batch_norm(channels)[1]
    table, ids = jaxnn.init_embedding(KEY, 100, width), jax.random.randint(KEY, x.shape[:2], 0, 100)
    lstm, gru = jaxnn.init_lstm(KEY, width, width), jaxnn.init_gru(KEY, width, width)
    hidden = {"hidden": jnp.zeros((rows, width))}
    carry = hidden | {"cell": jnp.zeros((rows, width))}
    size = rows, 2 * side, 2 * side, channels
    activations = ("relu", "gelu", "silu", "sigmoid", "tanh", "softmax", "log_softmax")
    return {name: (getattr(jaxnn, name), getattr(jax.nn, name), (x,)) for name in activations} | {
        "dense": (jaxnn.dense, functions.dense, (jaxnn.init_dense(KEY, width, width), x)),
        "conv": (jaxnn.conv, _conv, (jaxnn.init_conv(KEY, channels, channels, (3, 3)), images)),
        "conv_transpose": (
            partial(jaxnn.conv_transpose, stride=2),
            _conv_transpose,
            (jaxnn.init_conv_transpose(KEY, channels, channels, (2, 2)), images),
        ),
        "max_pool": (
            partial(jaxnn.max_pool, window=2),
            lambda x: _windows(x).max((2, 4)),
            (images,),
        ),
        "avg_pool": (
            partial(jaxnn.avg_pool, window=2),
            lambda x: _windows(x).mean((2, 4)),
            (images,),
        ),
        "global_pool": (partial(jaxnn.global_pool, kind="mean"), lambda x: x.mean(1), (x,)),
        "resize": (
            partial(jaxnn.resize, size=2 * side, method="linear"),
            partial(jax.image.resize, shape=size, method="linear"),
            (images,),
        ),
        "layer_norm": (jaxnn.layer_norm, _norm, (norm, x)),
        "rms_norm": (jaxnn.rms_norm, functions.rms_norm, (jaxnn.init_rms_norm(width), x)),
        "group_norm": (partial(jaxnn.group_norm, groups=1), partial(_norm, axes=(1, 2)), (norm, x)),
        "batch_norm": (
            lambda params, x: jaxnn.batch_norm(params, statistics, x, training=True)[0],
            partial(_norm, axes=(0, 1, 2)),
            (image_norm, images),
        ),
        "dropout": (
            lambda x: jaxnn.dropout(KEY, x, 0.25),
            lambda x: jnp.where(jax.random.bernoulli(KEY, 0.75, x.shape), x / 0.75, 0),
            (x,),
        ),
        "embedding": (
            lambda params: jaxnn.embedding(params, ids),
            lambda params: params["weight"][ids],
            (table,),
        ),
        "position_embedding": (
            jaxnn.position_embedding,
            lambda params, x: x + params["weight"][: x.shape[1]],
            (table, x),
        ),
        "rotary": (jaxnn.rotary, functions.rotate, (heads,)),
        "dot_product_attention": (
            partial(jaxnn.dot_product_attention, causal=True),
            partial(jax.nn.dot_product_attention, is_causal=True),
            (heads, heads + 1, heads - 1),
        ),
        "attention": (
            partial(jaxnn.attention, heads=4),
            _attention,
            (jaxnn.init_attention(KEY, width, 4), x),
        ),
        "lstm": (jaxnn.lstm, _scanned(functions.lstm_cell, carry), (lstm, x)),
        "gru": (jaxnn.gru, _scanned(_gru_cell, hidden), (gru, x)),
        "lstm_cell": (jaxnn.lstm_cell, functions.lstm_cell, (lstm, carry, x[:, 0])),
        "gru_cell": (jaxnn.gru_cell, _gru_cell, (gru, hidden, x[:, 0])),
    }


def _losses(rows: int, classes: int) -> dict[str, Case]:
    logits, labels = _normal(rows, classes), jnp.arange(rows) % classes
    targets = jax.nn.one_hot(labels, classes)

    def clipped_log(probs: jax.Array) -> jax.Array:
        return jnp.log(probs.clip(1e-7, 1 - 1e-7))

    def of_labels(ours: Any, formula: Any, outputs: jax.Array = logits, y: Any = labels) -> Case:
        return lambda a: ours(a, y), lambda a: formula(a, y), (outputs,)

    def of_targets(ours: Any, formula: Any, outputs: jax.Array = logits) -> Case:
        return of_labels(ours, lambda a, y: formula(a, y).mean(axis=-1), outputs, targets)

    return {
        "softmax_cross_entropy": of_labels(jaxnn.softmax_cross_entropy, functions.cross_entropy),
        "categorical_cross_entropy": of_labels(
            jaxnn.categorical_cross_entropy,
            lambda p, y: -clipped_log(jnp.take_along_axis(p, y[:, None], axis=1)[:, 0]),
            jax.nn.softmax(logits),
        ),
        "sigmoid_cross_entropy": of_targets(
            jaxnn.sigmoid_cross_entropy, optax.sigmoid_binary_cross_entropy
        ),
        "binary_cross_entropy": of_targets(
            jaxnn.binary_cross_entropy,
            lambda p, y: -y * clipped_log(p) - (1 - y) * clipped_log(1 - p),
            jax.nn.sigmoid(logits),
        ),
        "squared_error": of_targets(jaxnn.squared_error, optax.squared_error),
        "absolute_error": of_targets(jaxnn.absolute_error, lambda a, y: abs(a - y)),
        "huber_loss": of_targets(jaxnn.huber_loss, optax.huber_loss),
        "accuracy": of_labels(jaxnn.accuracy, lambda a, y: (a.argmax(axis=1) == y).mean()),
        "confusion_matrix": of_labels(
            jaxnn.confusion_matrix,
            lambda a, y: jnp.zeros((classes, classes)).at[y, a.argmax(axis=1)].add(1),
        ),
        "rmse": of_labels(jaxnn.rmse, lambda a, y: jnp.sqrt(jnp.square(a - y).mean()), y=targets),
        "mae": of_labels(jaxnn.mae, lambda a, y: abs(a - y).mean(), y=targets),
    }


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def total(*arguments: Any) -> jax.Array:
        return sum(jnp.square(y * 1.0).sum() for y in jax.tree.leaves(function(*arguments)))

    return jax.jit(lambda *arguments: jax.value_and_grad(lambda a: total(*a))(arguments))


def _works(draw: Draw, scale: int, transform: Callable[..., Any]) -> Iterator[Works]:
    for _ in range(2):
        sizes = scale * draw(2, 6), 2 * draw(4, 8) * min(scale, 2), 8 * draw(2, 4) * min(scale, 3)
        cases = _layers(*sizes) | _losses(scale**2 * draw(100, 600), draw(3, 30))
        for name, (ours, by_hand, arguments) in cases.items():
            common.assert_close(ours(*arguments), by_hand(*arguments))
            yield f"`{name}`", *(partial(transform(f), *arguments) for f in (ours, by_hand))


def eager(seed: int) -> None:
    print("Small inputs, outside `jit`, against the eager formula\n")
    compare(_works(drawing(seed), scale=1, transform=lambda function: function))


def gradients(seed: int) -> None:
    print("Large inputs, with the gradient under `jit`, against the same of the formula\n")
    compare(_works(drawing(seed), scale=12, transform=_with_gradient))
