"""What the user's own layers cost: first and later calls, and memory behind any body.

It uses only what earlier releases had, so it also runs with one of them on the path.
"""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, row, seconds
from experiments.benchmarks.scaling import step_temporaries

KEY = jax.random.key(0)


class Identity(jaxnn.Layer):
    def forward(self, params: Any, state: Any, x: Any, context: Any) -> Any:
        return x, state


class Gated(jaxnn.Composite):
    def parts(self) -> dict[str, jaxnn.Layer]:
        sizes = {"gate": (20, 64), "value": (20, 64), "head": (64, 5)}
        return {name: jaxnn.Dense(*size) for name, size in sizes.items()}

    def call(self, run: Any, x: jax.Array) -> jax.Array:
        return run("head", jnp.tanh(run("gate", x)) * run("value", x))


class Encoder(jaxnn.Composite):
    def parts(self) -> dict[str, jaxnn.Layer]:
        return {
            "embed": jaxnn.Dense(20, 64),
            "mix": jaxnn.Attention(64, 4),
            "think": jaxnn.mlp([64, 128, 64]),
            "pool": jaxnn.GlobalPool("mean"),
            "head": jaxnn.Dense(64, 5),
        }

    def call(self, run: Any, x: jax.Array) -> jax.Array:
        h = run("embed", x)
        h = h + run("mix", h)
        return run("head", run("pool", h + run("think", h)))


def timed(name: str, call: str) -> list[float]:
    """The seconds of the first call in this process, and of a later one."""
    random = np.random.default_rng(0)
    if name == "Gated":
        model, x = Gated(), random.standard_normal((50_000, 20), np.float32)
    else:
        values = random.standard_normal((1000, 32, 20), np.float32)
        model, x = Encoder(), jaxnn.Padded(values, random.integers(1, 33, 1000))
    params, y = jax.block_until_ready(model.init(KEY)), random.integers(5, size=len(x))
    work = {
        "predict": lambda: jaxnn.predict(model, params, x),
        "fit": lambda: jaxnn.fit(model, params, x, y, key=KEY, epochs=1, batch_size=50).params,
    }[call]
    return [seconds(work), min(seconds(work) for _ in range(7))]


def costs() -> None:
    header("Model with no traits", "Call", "First call s", "Later call ms")
    for name in ("Gated", "Encoder"):
        for call in ("predict", "fit"):
            code = f"from {__name__} import timed; print(timed({name!r}, {call!r}))"
            first, later = np.median([json.loads(common.python("-c", code)) for _ in range(3)], 0)
            row(name, f"`{call}`", f"{first:.2f}", f"{later * 1e3:.0f}")
    print()
    header("Before `Dense(16, 32000)` on 32 x 128 steps", "Temporaries of a step, MB")
    x, y = jnp.ones((32, 128, 16)), jnp.zeros((32, 128), int)
    bodies = {
        "Nothing": [],
        "A layer with no traits": [Identity()],
        "Dropout": [jaxnn.Dropout(0.1)],
    }
    for name, body in (bodies | {"A GRU": [jaxnn.GRU(16, 16)]}).items():
        row(
            name,
            f"{step_temporaries(jaxnn.Sequential([*body, jaxnn.Dense(16, 32_000)]), x, y):.0f}",
        )
