"""`Experts` against `top_k` passes of one expert over the same tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxnn
from experiments.benchmarks.common import Draw, Works, compare, drawing

KEY = jax.random.key(0)


def _gradient(model: jaxnn.Layer) -> Callable[..., Any]:
    return jax.jit(jax.grad(lambda params, x: jnp.square(model.apply(params, x)).sum(), (0, 1)))


def _works(draw: Draw) -> Iterator[Works]:
    for width in (16 * draw(4, 6), 16 * draw(7, 12), 16 * draw(13, 24), 16 * draw(25, 32)):
        inner, count, steps = width * draw(2, 4), draw(8, 64), draw(32, 128)
        expert = jaxnn.mlp([width, inner, width], activation="gelu")
        layer, x = jaxnn.Experts(expert, width, count), jax.random.normal(KEY, (64, steps, width))
        cases = (layer, layer.init(KEY), x), (expert, expert.init(KEY), jnp.vstack([x, x]))
        title = f"{count} experts of {width}-{inner}-{width}, {64 * steps:,} tokens"
        yield title, *(partial(model.apply, *rest) for model, *rest in cases)
        yield f"{title}, gradient", *(partial(_gradient(model), *rest) for model, *rest in cases)


def speed(seed: int) -> None:
    compare(_works(drawing(seed)))
