"""`Experts` against `top_k` passes of one expert over the same tokens."""

import functools

import jax
import jax.numpy as jnp

import jaxnn
from experiments.benchmarks.common import header, race, row

KEY = jax.random.key(0)
# The width, an expert's inner width, the experts and the tokens.
SIZES = (64, 128, 32, 8192), (128, 512, 16, 4096), (256, 512, 64, 4096), (512, 1024, 16, 2048)


def _gradient(model):
    return jax.jit(jax.grad(lambda params, x: jnp.square(model.apply(params, x)).sum(), (0, 1)))


def speed() -> None:
    header("Expert", "Experts", "Tokens", "Time over two passes", "With the gradient")
    for width, inner, count, tokens in SIZES:
        expert = jaxnn.mlp([width, inner, width], activation="gelu")
        layer, x = (
            jaxnn.Experts(expert, width, count),
            jax.random.normal(KEY, (64, tokens // 64, width)),
        )
        cases = {
            "all": (layer, layer.init(KEY), x),
            "one": (expert, expert.init(KEY), jnp.vstack([x, x])),
        }
        ratios = []
        for function in (lambda model: model.apply, _gradient):
            times = race(
                {n: functools.partial(function(m), *rest) for n, (m, *rest) in cases.items()}
            )
            ratios.append(f"{times['all'] / times['one']:.2f}")
        row(f"{width}-{inner}-{width}", count, f"{tokens:,}", *ratios)
