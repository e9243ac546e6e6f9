"""What padding costs: sequences of mixed lengths, against as many tokens with no padding."""

from functools import partial
from typing import Any

import jax
import numpy as np

import jaxnn
from experiments.benchmarks.common import header, race, row, seconds

ROWS, LONGEST, VOCABULARY = 2048, 256, 1000


def encoder(width: int) -> jaxnn.Layer:
    halves = jaxnn.Attention(width, 4), jaxnn.mlp([width, 4 * width, width], activation="gelu")
    norm = jaxnn.LayerNorm(width)
    block = jaxnn.Sequential([jaxnn.Residual(jaxnn.Sequential([norm, half])) for half in halves])
    body = [jaxnn.Embedding(VOCABULARY, width), jaxnn.Repeat(block, 2)]
    return jaxnn.Sequential([*body, jaxnn.GlobalPool("mean"), jaxnn.Dense(width, 4)])


def costs() -> None:
    random, key, model = np.random.default_rng(0), jax.random.key(0), encoder(64)
    params, y = model.init(key), random.integers(4, size=ROWS)
    lengths = random.lognormal(3.05, 0.85, ROWS).round().clip(1, LONGEST).astype(int)
    ids = random.integers(VOCABULARY, size=(ROWS, LONGEST))
    inputs = {
        "mixed": jaxnn.Padded(ids, lengths),
        "no padding": ids[:, : round(lengths.mean())],
        "uncut": jaxnn.Padded(ids, np.full(ROWS, LONGEST)),  # The work that buckets spare.
    }

    def fit(x: Any) -> Any:
        return jaxnn.fit(model, params, x, y, key=key, epochs=1, batch_size=32, progress=False)

    calls = {
        "`predict`": partial(jaxnn.predict, model, params),
        "`evaluate`": lambda x: jaxnn.evaluate(model, params, x, y),
        "An epoch of `fit`": lambda x: fit(x).params,
    }
    header(
        "Call", "Seconds", "Over no padding", "The same, uncut", "First call s", "The same, uncut"
    )
    for name, call in calls.items():
        works = {kind: partial(call, x) for kind, x in inputs.items()}
        first = {kind: seconds(work) for kind, work in reversed(works.items())}
        times = race(works, rounds=3)
        slower = (f"{times[kind] / times['no padding']:.1f}" for kind in ("mixed", "uncut"))
        row(
            name, f"{times['mixed']:.2f}", *slower, f"{first['mixed']:.1f}", f"{first['uncut']:.1f}"
        )
