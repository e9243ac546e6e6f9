"""On a real accelerator: checks each fused path against `plain()`, and then times the work.

    python -m experiments.accelerator

It downloads nothing. PyTorch and transformers are used if they are installed. On a CPU, which has
no fused paths, it runs at toy sizes, and its times mean nothing.
"""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.stages import Compiled

import jaxnn
from experiments.benchmarks.common import header, row, seconds
from experiments.gpu import in_torch, work

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)
IS_TOY = jax.default_backend() == "cpu"
TOLERANCE = 0.05  # Of the largest entry. Both sides round to bfloat16, in different places.


def gap(compute: Callable[[], Any]) -> float:
    """The largest difference from `plain()`, as a share of the largest entry."""
    with jaxnn.plain():
        expected = compute()
    found, expected = (
        np.concatenate([np.ravel(np.float32(leaf)) for leaf in jax.tree.leaves(tree)])
        for tree in (compute(), expected)
    )
    return float(abs(found - expected).max() / abs(expected).max())


def fused_paths() -> Iterator[tuple[str, float]]:
    def steps(count: int, lengths: list[int] | None = None) -> Any:
        values = RANDOM.standard_normal((3, count, 64), np.float32)
        return jaxnn.Padded(values, np.array(lengths)) if lengths else values

    mask = (RANDOM.random((3, 33, 33)) < 0.5) & (np.arange(33) != 1)[:, None]
    cases: dict[str, Any] = {
        "Causal, with grouped heads": ({"causal": True, "kv_heads": 2}, steps(64)),
        "A window": ({"causal": True, "window": 9}, steps(33, [33, 0, 20])),
        "An odd length": ({}, steps(33)),
        "Lengths": ({}, steps(33, [33, 0, 20])),
        "A memory": ({}, {"query": steps(16), "memory": steps(33, [0, 33, 5])}),
        "A mask": ({}, {"query": steps(33), "mask": mask}),
    }
    for name, (options, x) in cases.items():
        layer = jaxnn.LowPrecision(jaxnn.Attention(64, 4, **options))
        params, outputs = layer.init(KEY), functools.partial(layer.apply, x=x)
        gradient = jax.jit(jax.grad(lambda p, outputs=outputs: jnp.sin(outputs(p)).sum()))
        yield name, max(gap(functools.partial(f, params)) for f in (outputs, gradient))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        keys = jaxnn.Padded(k, np.array([33, 0, 20]))
        return jaxnn.dot_product_attention(q, keys, v, causal=True).astype(jnp.float32)

    shapes = (3, 17, 4, 16), (3, 33, 2, 16), (3, 33, 2, 16)
    qkv = [jnp.asarray(RANDOM.standard_normal(shape), jnp.bfloat16) for shape in shapes]
    gradients = jax.jit(jax.grad(lambda *qkv: jnp.sin(attend(*qkv)).sum(), (0, 1, 2)))
    yield (
        "`dot_product_attention`",
        max(gap(functools.partial(f, *qkv)) for f in (attend, gradients)),
    )

    model = jaxnn.LowPrecision(jaxnn.transformer(512, 64, 2, 4))
    params, ids = model.init(KEY), RANDOM.integers(512, size=(4, 34))

    def change() -> Any:
        options: Any = {"key": KEY, "epochs": 1, "optimizer": optax.sgd(1.0)}
        new = jaxnn.fit(model, params, ids[:, :-1], ids[:, 1:], **options).params
        return jax.tree.map(jnp.subtract, new, params)

    yield "A step of `fit`", gap(change)
    yield "A prompt", gap(lambda: jaxnn.advance(model, params, ids, room=40)[0])


def milliseconds(call: Callable[[], Any]) -> float:
    seconds(call, calls=2)
    return 1e3 * float(np.median([seconds(call) for _ in range(9)]))


def time_of(compiled: Compiled, length: int) -> float:
    """Runs a program on made-up arrays. A vector of integers, such as lengths, holds `length`."""

    def made_up(info: Any) -> jax.Array:
        if jnp.issubdtype(info.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        if jnp.issubdtype(info.dtype, jnp.floating):
            return jax.random.uniform(KEY, info.shape, info.dtype, 0, 0.02)
        if len(info.shape) == 2:
            return jax.random.randint(KEY, info.shape, 0, 100, info.dtype)
        return jnp.full(info.shape, length if info.shape else 0, info.dtype)

    infos = compiled.args_info[0]
    first, *rest = jax.device_put(jax.tree.map(made_up, infos), compiled.input_shardings[0])
    is_donated = jax.tree.leaves(infos)[0].donated

    def call() -> Any:
        nonlocal first
        results = compiled(first, *rest)
        first = results[0] if is_donated else first
        return results

    return milliseconds(call)


def timings() -> Iterator[tuple[str, float, float | None, float | None]]:
    """The milliseconds of jaxnn, the baseline and PyTorch."""
    mesh = Mesh(np.array(jax.devices()[:1]), ("rows",))
    language, encoder = (
        ((128, 32, 2, 2), (32, 1, 2)) if IS_TOY else ((50_304, 768, 12, 12), (768, 12, 12))
    )
    batch, texts, images = (2, 16), (2, 16), (2, 32)
    if not IS_TOY:
        batch, texts, images = (32, 1024), (64, 512), (128, 224)
    resnet, dense = (([1], 8), 100) if IS_TOY else (([3, 4, 6, 3], 64), 1_000_000)
    cases: dict[str, Any] = {
        "transformer": (language, {"rows": batch[0], "steps": batch[1]}),
        "train_step": (language, {"rows": batch[0], "steps": batch[1]}),
        "bert": (encoder, {"rows": texts[0], "steps": texts[1]}),
        "vit": (encoder, {"rows": images[0], "side": images[1]}),
        "resnet": (resnet, {"rows": images[0], "side": images[1]}),
        "scoring": (([784, 128, 128, 10],), {"rows": dense}),
    }
    others: dict[str, Any] = {}
    for name, (sizes, options) in cases.items():
        programs, length = getattr(work, name)(mesh, *sizes, **options), options.get("steps", 1)
        peer = "transformer" if name == "train_step" else name  # These two have the same peers.
        if peer not in others:
            by_hand = time_of(programs.by_hand(), length)
            others[peer] = by_hand, _in_torch(peer, *sizes, **options)
        yield name, time_of(programs.ours(), length), *others[peer]
    config = work.llama(64, 64, 2, 8, vocab_size=128) if IS_TOY else work.LLAMA_1B
    yield "token", _token_time(config), None, _in_torch("token", config)


def _token_time(config: dict[str, Any]) -> float:
    model = work.published("llama", "next_token", **config)
    narrow = functools.partial(jax.tree.map, lambda array: array.astype(jnp.bfloat16))
    params, prompt = jax.jit(lambda: narrow(model.init(KEY)))(), [[1] * 8]
    reply = functools.partial(jaxnn.generate, model, params, prompt, steps=in_torch.TOKENS)
    return milliseconds(reply) / in_torch.TOKENS


def _in_torch(name: str, *sizes: Any, **options: Any) -> float | None:
    with contextlib.closing(in_torch.prepared(name, *sizes, **options)) as calls:
        time = next((milliseconds(call) / count for call, count in calls), None)
    gc.collect()
    return time


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    header("Path", "Difference from `plain()`")
    gaps = dict(fused_paths())
    for name, difference in gaps.items():
        row(name, f"{difference:.1e}")
    if wrong := [name for name, difference in gaps.items() if not difference <= TOLERANCE]:
        raise SystemExit(f"these paths differ from their plain formulas: {wrong}")
    print()
    header("Work", "jaxnn ms", "Time over the baseline's", "Time over PyTorch's")
    for name, ours, *peers in timings():
        row(name, f"{ours:.2f}", *("-" if peer is None else f"{ours / peer:.2f}" for peer in peers))
