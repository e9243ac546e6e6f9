"""A jitted training step of each script in experiments/functions, against the same in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn
from experiments.benchmarks.common import header, race, ratio, row
from experiments.functions import agent, cnn, gpt, reference

KEY = jax.random.key(0)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def dense(params: Any, x: jax.Array) -> jax.Array:
    return x @ params["weight"] + params["bias"]


def reference_loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(dense(layer, x))
    return cross_entropy(dense(params[-1], x), y).mean()


def cnn_loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    for layer in params["convs"]:
        x = jax.lax.conv_general_dilated(x, layer["weight"], (1, 1), "SAME", None, None, layout)
        x = jax.nn.relu(x + layer["bias"])
        x = x.reshape(len(x), x.shape[1] // 2, 2, -1, 2, x.shape[-1]).max(axis=(2, 4))
    x = jax.nn.relu(dense(params["hidden"], x.reshape(len(x), -1)))
    return cross_entropy(dense(params["head"], x), y).mean()


def rms_norm(params: Any, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * params["scale"]


def rotate(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 10_000 ** -(np.arange(half) / half)
    cos, sin, (a, b) = np.cos(angles), np.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def gpt_loss(params: Any, ids: jax.Array) -> jax.Array:
    table = params["embedding"]["weight"]
    x = table[ids[:, :-1]]
    for block in params["blocks"]:
        qkv = dense(block["qkv"], rms_norm(block["norm1"], x))
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * gpt.HEADS, -1), 3, axis=2)
        heads = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += dense(block["output"], heads.reshape(x.shape))
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], rms_norm(block["norm2"], x))))
    return cross_entropy(rms_norm(params["norm"], x) @ table.T, ids[:, 1:]).mean()


def lstm_cell(params: Any, carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    gates = x @ params["input_weight"] + carry["hidden"] @ params["hidden_weight"] + params["bias"]
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(f) * carry["cell"] + jax.nn.sigmoid(i) * jnp.tanh(g)
    hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
    return {"hidden": hidden, "cell": cell}, hidden


def agent_policy(params: Any, carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    carry, hidden = lstm_cell(params["memory"], carry, x)
    return carry, jax.nn.log_softmax(dense(params["head"], hidden))


def make_step(loss: Callable[..., jax.Array], params: Any, *batch: Any) -> Callable[[], Any]:
    optimizer = optax.adam(1e-3)

    @jax.jit
    def step(params: Any, state: Any, *batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state)
        return value, optax.apply_updates(params, updates), state

    return functools.partial(step, params, optimizer.init(params), *batch)


def speed() -> None:
    images = jax.random.uniform(KEY, (128, 28, 28, 1)), jnp.arange(128) % 10
    ids = jax.random.randint(KEY, (32, gpt.CONTEXT + 1), 0, 256)
    points, sizes = jaxnn.datasets.spiral(KEY), [2, 4, 4, 3]
    agent_loss = functools.partial(agent.loss, policy=agent_policy)
    cases: dict[str, Any] = {  # The calls per timing, the two losses, and their arguments.
        "reference": (500, reference.loss, reference_loss, reference.init(KEY, sizes), *points),
        "cnn": (3, cnn.loss, cnn_loss, cnn.init(KEY), *images),
        "gpt": (3, gpt.loss, gpt_loss, gpt.init(KEY), ids),
        "agent": (20, agent.loss, agent_loss, agent.init(KEY), KEY),
    }
    header("Script", "jaxnn ms", "Speed over plain JAX")
    for name, (calls, ours, by_hand, *arguments) in cases.items():
        steps = {"jaxnn": make_step(ours, *arguments), "JAX": make_step(by_hand, *arguments)}
        np.testing.assert_allclose(steps["jaxnn"]()[0], steps["JAX"]()[0], rtol=1e-2)
        times = race(steps, rounds=15, calls=calls)
        row(name, f"{1e3 * times['jaxnn']:.3f}", ratio(times, "JAX"))
