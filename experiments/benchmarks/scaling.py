"""What composition costs, and how memory and time grow with the vocabulary and the length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxnn
from experiments.benchmarks.common import header, race, row, seconds

KEY, SGD = jax.random.key(0), optax.sgd(0.1)


class Block(jaxnn.Composite):
    def parts(self) -> dict[str, jaxnn.Layer]:
        return {"up": jaxnn.Dense(64, 256), "down": jaxnn.Dense(256, 64)}

    def call(self, run: Any, x: jax.Array) -> jax.Array:
        return x + run("down", jaxnn.relu(run("up", x)))


def _by_hand(params: Any, x: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(x @ params["up"]["weight"] + params["up"]["bias"])
    return x + (hidden @ params["down"]["weight"] + params["down"]["bias"])


def _gradient(function: Callable[..., jax.Array]) -> Any:
    return jax.jit(jax.grad(lambda params, x: jnp.square(function(params, x)).mean()))


def _temporaries(function: Callable[..., Any], *arguments: Any) -> float:
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 1e6


def step_temporaries(model: jaxnn.Layer, x: jax.Array, y: jax.Array) -> float:
    state = jaxnn.init_train_state(model, model.init(KEY), SGD, key=KEY)
    return _temporaries(lambda state, x, y: jaxnn.train_step(model, SGD, state, x, y), state, x, y)


def costs() -> None:
    header("What", "Result")
    x, params = jax.random.normal(KEY, (512, 64)), Block().init(KEY)
    both = {"jaxnn": Block().apply, "hand": _by_hand}
    times = race({k: partial(_gradient(f), params, x) for k, f in both.items()}, 31, 10)
    row(
        "A `Composite`'s gradient: time over the same by hand",
        f"{times['jaxnn'] / times['hand']:.2f}",
    )

    def compiling(blocks: int) -> float:
        model = jaxnn.Repeat(Block(), blocks)
        like = jax.eval_shape(model.init, KEY)
        return seconds(lambda: _gradient(model.apply).lower(like, x).compile())

    times = race({str(n): lambda n=n: jax.clear_caches() or compiling(n) for n in (2, 24)}, 3)
    row("Compiling a `Repeat` of 24 blocks: time over that of 2", f"{times['24'] / times['2']:.2f}")

    head, x, y = jaxnn.Dense(128, 32_000), jnp.ones((32, 128, 128)), jnp.zeros((32, 128), int)

    def plain(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = x @ params["weight"] + params["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    sizes = step_temporaries(head, x, y), _temporaries(jax.grad(plain), head.init(KEY), x, y)
    row(
        "Temporaries of a step of a head of 32,000 on 32 x 128 steps",
        "{:.0f} MB; optax {:.0f} MB".format(*sizes),
    )

    model = jaxnn.transformer(256, 128, 4, 4)
    sizes = (step_temporaries(model, *[jnp.zeros((1, n), int)] * 2) for n in (2048, 8192))
    row(
        "Those of a 4 x 128 transformer at 2,048 and 8,192 steps",
        "{:.0f} and {:.0f} MB".format(*sizes),
    )

    window = jaxnn.Attention(128, 4, causal=True, window=64, rotary=10_000)
    for name, mixer in {"a window": window, "an LSTM": jaxnn.LSTM(128, 128)}.items():
        model = jaxnn.Sequential([jaxnn.Embedding(256, 128), mixer, jaxnn.Dense(128, 256)])
        write = partial(jaxnn.generate, model, model.init(KEY), [[1]])
        times = race({str(n): partial(write, steps=n) for n in (256, 4096)}, 5)
        growth = times["4096"] / times["256"] / 16
        row(
            f"`generate` with {name}: time a token at 4,096 steps over that at 256", f"{growth:.2f}"
        )
