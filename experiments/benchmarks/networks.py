"""The same convolutional, recurrent and attention networks in jaxnn, Flax NNX and PyTorch."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxnn


class Case(NamedTuple):
    """A network three times over, with the shape of a batch. Each peer is given its module."""

    model: jaxnn.Layer
    flax: Callable[[Any], Any]
    torch: Callable[[Any], Any]
    x: tuple[int, ...]
    y: tuple[int, ...]
    classes: int
    ids: bool = False

    def data(self, batches: int) -> tuple[np.ndarray, np.ndarray]:
        random, rows = np.random.default_rng(0), batches * self.x[0]
        y = random.integers(self.classes, size=(rows, *self.y[1:]), dtype=np.int32)
        x = np.roll(y, 1, 1) if self.ids else random.standard_normal((rows, *self.x[1:]), "f4")
        return x, y


def cnn(channels: list[int], size: int, batch: int, *, depthwise: bool = False) -> Case:
    """Blocks of a 3 x 3 convolution, ReLU and 2 x 2 max pool, and then a dense layer."""
    flat = (size >> len(channels) - 1) ** 2 * channels[-1]
    blocks = [
        [(a, a, 3, a), (a, b, 1, 1)] if depthwise and i else [(a, b, 3, 1)]
        for i, (a, b) in enumerate(itertools.pairwise(channels))
    ]
    layers: list[jaxnn.Layer] = []
    for block in blocks:
        layers += [jaxnn.Conv(a, b, (k, k), groups=groups) for a, b, k, groups in block]
        layers += [jaxnn.Activation("relu"), jaxnn.MaxPool((2, 2))]

    def flax(nnx: Any) -> Any:
        rngs, own = nnx.Rngs(0), []
        for block in blocks:
            own += [
                nnx.Conv(a, b, (k, k), feature_group_count=g, rngs=rngs) for a, b, k, g in block
            ]
            own += [nnx.relu, lambda x: nnx.max_pool(x, (2, 2), (2, 2))]
        return nnx.Sequential(
            *own, lambda x: x.reshape(len(x), -1), nnx.Linear(flat, 10, rngs=rngs)
        )

    def torch(torch: Any) -> Any:
        nn, own = torch.nn, []
        for block in blocks:
            own += [nn.Conv2d(a, b, k, padding=k // 2, groups=g) for a, b, k, g in block]
            own += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        body = nn.Sequential(*own).to(memory_format=torch.channels_last)

        def forward(parts: Any, x: Any) -> Any:
            return parts[1](parts[0](x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1))

        return _module(torch, [body, nn.Linear(flat, 10)], forward)

    model = jaxnn.Sequential([*layers, jaxnn.Flatten(), jaxnn.Dense(flat, 10)])
    return Case(model, flax, torch, (batch, size, size, channels[0]), (batch,), 10)


def recurrent(kind: str, inputs: int, width: int, batch: int, time: int) -> Case:
    def flax(nnx: Any) -> Any:
        rngs = nnx.Rngs(0)
        cell = nnx.OptimizedLSTMCell if kind == "LSTM" else nnx.GRUCell
        loop = nnx.RNN(cell(inputs, width, rngs=rngs), rngs=rngs)
        return nnx.Sequential(loop, lambda x: x[:, -1], nnx.Linear(width, 10, rngs=rngs))

    def torch(torch: Any) -> Any:
        parts = [
            getattr(torch.nn, kind)(inputs, width, batch_first=True),
            torch.nn.Linear(width, 10),
        ]
        return _module(torch, parts, lambda parts, x: parts[1](parts[0](x)[0][:, -1]))

    layers = [getattr(jaxnn, kind)(inputs, width), jaxnn.GlobalPool("last"), jaxnn.Dense(width, 10)]
    return Case(jaxnn.Sequential(layers), flax, torch, (batch, time, inputs), (batch,), 10)


def transformer(vocabulary: int, width: int, depth: int, batch: int, time: int) -> Case:
    heads, half = 4, width // 8
    angles = np.float32(np.arange(time)[:, None, None] * 1e4 ** -(np.arange(half) / half))

    def turned(x: Any, cos: Any, sin: Any, join: Any) -> Any:
        a, b = x[..., :half], x[..., half:]
        return join([a * cos - b * sin, a * sin + b * cos], -1)

    def flax(nnx: Any) -> Any:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
            q, k = (turned(a, np.cos(angles), np.sin(angles), jnp.concatenate) for a in (q, k))
            return nnx.dot_product_attention(q, k, v, **options)

        class Block(nnx.Module):
            def __init__(self, rngs: Any) -> None:
                self.first, self.second = (nnx.RMSNorm(width, rngs=rngs) for _ in range(2))
                options = {"use_bias": False, "decode": False, "attention_fn": attend}
                self.mix = nnx.MultiHeadAttention(heads, width, rngs=rngs, **options)
                self.up = nnx.Linear(width, 4 * width, rngs=rngs)
                self.down = nnx.Linear(4 * width, width, rngs=rngs)

            def __call__(self, x: jax.Array) -> jax.Array:
                x += self.mix(self.first(x), mask=np.tri(time, dtype=bool)[None, None])
                return x + self.down(nnx.gelu(self.up(self.second(x))))

        class Network(nnx.Module):
            def __init__(self, rngs: Any) -> None:
                self.table = nnx.Embed(vocabulary, width, rngs=rngs)
                blocks = (Block(rngs) for _ in range(depth))
                self.body = nnx.Sequential(*blocks, nnx.RMSNorm(width, rngs=rngs))

            def __call__(self, ids: jax.Array) -> jax.Array:
                return self.table.attend(self.body(self.table(ids)))

        return Network(nnx.Rngs(0))

    def torch(torch: Any) -> Any:
        nn, table = torch.nn, torch.nn.Embedding(vocabulary, width)
        nn.init.normal_(table.weight, std=width**-0.5)
        cos, sin = torch.tensor(np.cos(angles)), torch.tensor(np.sin(angles))

        def attend(parts: Any, x: Any) -> Any:
            q, k, v = parts[1](parts[0](x)).view(len(x), time, 3, heads, -1).unbind(2)
            q, k = (turned(a, cos.to(x.device), sin.to(x.device), torch.cat) for a in (q, k))
            triple = (a.transpose(1, 2) for a in (q, k, v))
            y = nn.functional.scaled_dot_product_attention(*triple, is_causal=True)
            return x + parts[2](y.transpose(1, 2).flatten(2))

        blocks = []
        for _ in range(depth):
            mix = [nn.Linear(width, count * width, bias=False) for count in (3, 1)]
            think = [nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)]
            inner = nn.Sequential(nn.RMSNorm(width), *think)
            blocks += [_module(torch, [nn.RMSNorm(width), *mix], attend)]
            blocks += [_module(torch, [inner], lambda parts, x: x + parts[0](x))]
        body = nn.Sequential(table, *blocks, nn.RMSNorm(width))
        return _module(torch, [body], lambda parts, ids: parts[0](ids) @ parts[0][0].weight.T)

    model = jaxnn.transformer(vocabulary, width, depth, heads)
    return Case(model, flax, torch, (batch, time), (batch, time), vocabulary, ids=True)


def _module(torch: Any, parts: list[Any], forward: Callable[[Any, Any], Any]) -> Any:
    return type("Network", (torch.nn.ModuleList,), {"forward": forward})(parts)


CASES = {
    "CNN 1-32-64, 28 x 28, batch 128": cnn([1, 32, 64], 28, 128),
    "CNN 3-32-64-128, 32 x 32, batch 128": cnn([3, 32, 64, 128], 32, 128),
    "The same, depthwise separable": cnn([3, 32, 64, 128], 32, 128, depthwise=True),
    "LSTM 16-64, 32 x 100 steps": recurrent("LSTM", 16, 64, 32, 100),
    "LSTM 128-256, 64 x 64 steps": recurrent("LSTM", 128, 256, 64, 64),
    "Transformer 4 x 128, 32 x 128 steps, vocabulary 256": transformer(256, 128, 4, 32, 128),
    "The same, vocabulary 32,000": transformer(32_000, 128, 4, 32, 128),
}
