"""`softmax_cross_entropy` with its gradient, against optax's."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jaxnn
from experiments.benchmarks.common import header, race, ratio, row

# The last two have rows that threads cannot share equally.
CASES = [
    (3, 100_000),
    (10, 100_000),
    (16, 100_000),
    (40, 50_000),
    (1_000, 4_096),
    (32_000, 256),
    (3, 100_003),
    (10, 50_001),
]


def with_gradient(loss: Any) -> Any:
    return jax.jit(jax.value_and_grad(lambda logits, labels: loss(logits, labels).mean()))


def speed() -> None:
    ours = with_gradient(jaxnn.softmax_cross_entropy)
    theirs = with_gradient(optax.softmax_cross_entropy_with_integer_labels)
    header("Classes", "Rows", "jaxnn ms", "vs optax")
    for classes, rows in CASES:
        logits = jax.random.normal(jax.random.key(0), (rows, classes))
        labels = jax.random.randint(jax.random.key(1), (rows,), 0, classes)
        works = {"jaxnn": partial(ours, logits, labels), "optax": partial(theirs, logits, labels)}
        for a, b in zip(works["jaxnn"](), works["optax"](), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6 / rows)
        times = race(works, rounds=41)
        row(f"{classes:,}", f"{rows:,}", f"{times['jaxnn'] * 1e3:.3g}", ratio(times, "optax"))
