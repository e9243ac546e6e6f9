"""Convolutions and pools with random ranks, sizes and options equal PyTorch's, as do gradients."""

import contextlib

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import jaxnn
from tests.support import KEY, assert_identical, close, random_params

seeds = pytest.mark.parametrize("seed", range(24))


def sample_sizes(rng, rank, low, high):
    return tuple(rng.integers(low, np.add(high, 1), rank).tolist())


def sample_padding(rng, names, spans, strides, most):
    """Returns a `padding` option, and the pair `(before, after)` that it means on each axis."""
    kind = rng.choice([*names, "numbers", "pairs", "pairs"]).item()
    before, after = (sample_sizes(rng, len(spans), 0, most) for _ in range(2))
    if kind == "numbers":
        return before, list(zip(before, before, strict=True))
    if kind == "pairs":
        return (tuple(zip(before, after, strict=True)),) * 2
    if kind == "valid":
        return kind, [(0, 0)] * len(spans)
    before = [min((n - 1) // 2, max(n - s, 0)) for n, s in zip(spans, strides, strict=True)]
    before[0] = spans[0] - 1 if kind == "causal" else before[0]
    return kind, [(b, n - 1 - b) for b, n in zip(before, spans, strict=True)]


def torch_pad(x, pairs, **options):
    return functional.pad(x, [side for pair in reversed(pairs) for side in pair], **options)


def assert_matches(layer, function, x, reference, *, plain):
    """`reference(params, x)` gets float64 tensors, with the channels of `x` first."""
    given = random_params(layer), np.float32(x)
    params, inputs = jax.tree.map(lambda a: torch.tensor(np.float64(a), requires_grad=True), given)
    expected = reference(params, inputs.movedim(-1, 1)).movedim(1, -1)
    cotangent = np.random.default_rng(0).normal(size=expected.shape).astype("f4")
    expected.backward(torch.tensor(cotangent).double())

    @jax.jit
    def run(*given):
        y, vjp = jax.vjp(function, *given)
        return y, layer.apply(*given), vjp(cotangent)

    with jaxnn.plain() if plain else contextlib.nullcontext():
        actual = run(*given)
    y, grads = expected.detach().numpy(), jax.tree.map(lambda t: t.grad.numpy(), (params, inputs))
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves((y, y, grads)), strict=True):
        close(a, b, atol=1e-5 * max(1, abs(b).max()))


def sample_convolution(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    kernel, dilation = sample_sizes(rng, rank, 1, 4), sample_sizes(rng, rank, 1, 2)
    options = {"stride": sample_sizes(rng, rank, 1, 3), "dilation": dilation}
    options["groups"] = rng.choice([1, 2, 4]).item()
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    return rng, kernel, spans, options, rng.normal(size=(2, *sample_sizes(rng, rank, 7, 9), 4))


@seeds
def test_conv(seed):
    rng, kernel, spans, options, x = sample_convolution(seed)
    padding, pairs = sample_padding(rng, ["same", "valid", "causal"], spans, options["stride"], 3)
    mode = ["zeros", "reflect", "circular"][seed // 3 % 3]
    ours = options | {"padding": padding, "padding_mode": mode}

    def reference(params, x):
        x = torch_pad(x, pairs, mode="constant" if mode == "zeros" else mode)
        weight = params["weight"].movedim((-1, -2), (0, 1))
        return getattr(functional, f"conv{len(kernel)}d")(x, weight, params["bias"], **options)

    layer = jaxnn.Conv(4, 8, kernel, **ours)
    assert_matches(layer, lambda p, x: jaxnn.conv(p, x, **ours), x, reference, plain=seed % 4 == 3)
    assert_identical(jaxnn.init_conv(KEY, 4, 8, kernel, groups=layer.groups), layer.init(KEY))


@seeds
def test_conv_transpose(seed):
    rng, kernel, spans, options, x = sample_convolution(seed)
    padding, pairs = sample_padding(rng, ["same", "valid"], spans, options["stride"], 3)
    most = np.maximum(options["stride"], options["dilation"]) - 1
    extra = sample_sizes(rng, len(kernel), 0, most)
    ours = options | {"padding": padding, "output_padding": extra}
    if padding == "same":
        ours["output_padding"], extra = 0, [stride - 1 for stride in options["stride"]]

    def reference(params, x):
        conv = getattr(functional, f"conv_transpose{len(kernel)}d")
        weight = params["weight"].movedim((-2, -1), (0, 1))
        y = conv(x, weight, params["bias"], output_padding=extra, **options)
        return torch_pad(y, [(-before, -after) for before, after in pairs])

    layer = jaxnn.ConvTranspose(4, 8, kernel, **ours)
    function = lambda params, x: jaxnn.conv_transpose(params, x, **ours)  # noqa: E731
    assert_matches(layer, function, x, reference, plain=seed % 4 == 3)
    params = jaxnn.init_conv_transpose(KEY, 4, 8, kernel, groups=layer.groups)
    assert_identical(params, layer.init(KEY))


POOLS = {"max": (jaxnn.MaxPool, jaxnn.max_pool), "avg": (jaxnn.AvgPool, jaxnn.avg_pool)}


def sample_pool(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    window, stride = sample_sizes(rng, rank, 1, 5), sample_sizes(rng, rank, 1, 4)
    return rng, window, stride, rng.normal(size=(2, *sample_sizes(rng, rank, 5, 9), 2))


def assert_pool_matches(name, window, options, x, reference, plain):
    cls, pool = POOLS[name]
    layer = cls(window, **options)
    assert_matches(layer, lambda _, x: pool(x, window, **options), x, reference, plain=plain)


@seeds
@pytest.mark.parametrize("name", POOLS)
def test_pools_with_the_options_of_pytorch(name, seed):
    rng, window, stride, x = sample_pool(seed)
    padding = sample_sizes(rng, len(window), 0, np.array(window) // 2)
    options = {"stride": stride, "padding": padding, "ceil_mode": seed % 4 != 0}
    if name == "avg":
        options["count_include_pad"] = bool(rng.integers(2))
    pool = getattr(functional, f"{name}_pool{len(window)}d")
    assert_pool_matches(
        name, window, options, x, lambda _, x: pool(x, window, **options), seed % 5 == 4
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", POOLS)
def test_pools_with_uneven_padding(name, seed):
    rng, window, stride, x = sample_pool(seed)
    padding, pairs = sample_padding(rng, ["same", "causal"], window, stride, np.array(window) - 1)
    options = {"stride": stride, "padding": padding}
    if name == "avg":
        options["count_include_pad"] = seed % 2 == 0

    def reference(_, x):
        pool = getattr(functional, f"{name}_pool{len(window)}d")
        y = pool(torch_pad(x, pairs, value=-np.inf if name == "max" else 0), window, stride)
        if options.get("count_include_pad", True):
            return y
        return y / pool(torch_pad(torch.ones_like(x), pairs), window, stride)

    assert_pool_matches(name, window, options, x, reference, seed % 5 == 4)


@seeds
def test_same_padding_reads_every_input_and_reaches_every_transposed_output(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    kernel = sample_sizes(rng, rank, 1, [16, 6, 3][rank - 1])
    options = {"stride": sample_sizes(rng, rank, np.maximum(np.array(kernel) - 3, 1), kernel)}
    x = np.ones((1, *sample_sizes(rng, rank, 1, 2 * np.array(kernel)), 1), np.float32)
    params = {"weight": np.ones((*kernel, 1, 1), np.float32)}

    @jax.jit
    def contributions(x):
        return (
            jax.grad(lambda x: jaxnn.conv(params, x, **options).sum())(x),
            jax.grad(lambda x: jaxnn.avg_pool(x, kernel, padding="same", **options).sum())(x),
            jaxnn.conv_transpose(params, x, **options),
        )

    assert all(array.min() > 0 for array in contributions(x))
