"""Convolution and pooling, compared with float64 loops over every window."""

import itertools

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn._backend import tuning
from jaxnn._backend.cpu import rules as cpu_rules
from tests.support import KEY, close, random_params, sequences


def list_windows(sizes, kernel, stride, padding, dilation=1):
    """Returns the output shape, and the window of each output position.

    A window is a list of `(kernel position, input position)` pairs, without those in the padding.
    """
    windows_per_axis = []
    for axis, (size, kernel_size) in enumerate(zip(sizes, kernel, strict=True)):
        span = (kernel_size - 1) * dilation + 1
        kind = "same" if padding == "causal" and axis else padding
        same = min((span - 1) // 2, max(span - stride, 0))
        before = {"same": same, "valid": 0, "causal": span - 1}.get(kind, kind)
        total_padding = span - 1 if kind in ("same", "causal") else 2 * before
        axis_windows = []
        for start in range(-before, size + total_padding - before - span + 1, stride):
            pairs = [(k, start + k * dilation) for k in range(kernel_size)]
            axis_windows.append([(k, i) for k, i in pairs if 0 <= i < size])
        windows_per_axis.append(axis_windows)
    shape = tuple(map(len, windows_per_axis))
    windows = {}
    for position in np.ndindex(shape):
        pairs_per_axis = [windows_per_axis[axis][i] for axis, i in enumerate(position)]
        windows[position] = [
            tuple(zip(*pairs, strict=True)) for pairs in itertools.product(*pairs_per_axis)
        ]
    return shape, windows


def numpy_conv(layer, params, x):
    shape, windows = list_windows(
        x.shape[1:-1], layer.kernel, layer.stride, layer.padding, layer.dilation
    )
    y = np.zeros((len(x), *shape, layer.out_features)) + params["bias"]
    for position, pairs in windows.items():
        for k, i in pairs:
            weights = np.split(params["weight"][k], layer.groups, axis=-1)
            inputs = np.split(np.float64(x[:, *i]), layer.groups, axis=-1)
            y[:, *position] += np.concatenate(list(map(np.matmul, inputs, weights)), axis=-1)
    return y


CONVS = [
    ((7,), (3,), {}),
    ((8,), (3,), {"stride": 2}),
    ((7,), (4,), {"stride": 2}),
    ((2,), (5,), {}),
    ((7,), (3,), {"padding": "causal", "dilation": 2}),
    ((45,), (40,), {"padding": "valid", "stride": 2}),
    ((5, 6), (3, 2), {"padding": 2, "groups": 2}),
    ((5, 6), (3, 3), {"groups": 4, "stride": 2}),
    ((5, 6), (2, 2), {"stride": 2, "padding": "valid"}),
    ((4, 3), (2, 3), {"padding": "causal"}),
    ((3, 4, 3), (2, 3, 1), {}),
]


@pytest.mark.parametrize(("sizes", "kernel", "options"), CONVS)
@pytest.mark.parametrize("cpu", [True, False], ids=["cpu", "accelerator"])
@pytest.mark.breadth
def test_conv_and_its_gradient(monkeypatch, rng, sizes, kernel, options, cpu):
    monkeypatch.setattr(tuning, "for_platform", lambda function, _: function(cpu))
    monkeypatch.setattr(cpu_rules, "conv_tile_size", lambda rows, _: min(rows, 2))
    layer = jaxnn.Conv(4 if cpu else 8, 8, kernel, **options)  # Avoids sharing compiled code.
    params, x = random_params(layer), rng.normal(size=(5, *sizes, layer.in_features)).astype("f4")
    expected = numpy_conv(layer, params, x)
    close(layer.apply(params, x), expected, atol=2e-5)
    # The gradient, dotted with a direction, must equal the derivative along that direction.
    cotangent, dp, dx = rng.normal(size=expected.shape), random_params(layer, 2), x[::-1]
    grad = jax.grad(lambda params, x: (layer.apply(params, x) * cotangent).sum(), (0, 1))
    grads = jax.jit(grad)(params, x)
    tangent = numpy_conv(layer, dp, x) + numpy_conv(layer, params | {"bias": 0}, dx)
    actual = sum(map(np.vdot, jax.tree.leaves(grads), jax.tree.leaves((dp, dx))))
    close(actual, np.vdot(tangent, cotangent), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "sizes"),
    [
        ((3,), 2, "same", (8,)),
        ((4, 2), 2, "same", (8, 6)),
        ((3,), 3, "valid", (12,)),
        ((4,), 2, 1, (8,)),
    ],
)
def test_conv_transpose_is_the_adjoint(rng, kernel, stride, padding, sizes):
    conv = jaxnn.Conv(2, 3, kernel, stride=stride, padding=padding)
    params, x = random_params(conv) | {"bias": 0}, rng.normal(size=(2, *sizes, 2))
    conv_outputs = numpy_conv(conv, params, x)
    y = rng.normal(size=conv_outputs.shape)
    transposed = jaxnn.ConvTranspose(3, 2, kernel, stride=stride, padding=padding, use_bias=False)
    actual = transposed.apply({"weight": params["weight"].swapaxes(-1, -2)}, y)
    assert actual.shape == x.shape
    close(np.vdot(actual, x), np.vdot(conv_outputs, y), atol=1e-5)


@pytest.mark.parametrize(("kind", "reduce"), [(jaxnn.MaxPool, np.max), (jaxnn.AvgPool, np.mean)])
@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [((2, 2), None, "valid"), ((3, 3), 2, "same"), ((3,), 1, "causal"), ((3, 2), 2, 1)],
)
def test_pooling_ignores_its_padding(rng, kind, reduce, window, stride, padding):
    x = -1 - rng.random((2, *(5, 6)[: len(window)], 3), np.float32)
    shape, windows = list_windows(x.shape[1:-1], window, stride or window[0], padding)
    expected = np.zeros((2, *shape, 3))
    for position, pairs in windows.items():
        expected[:, *position] = reduce([x[:, *i] for _, i in pairs], axis=0)
    close(kind(window, stride=stride, padding=padding).apply({}, x), expected)


def test_max_pool_gives_the_entire_gradient_to_the_first_of_tied_elements():
    grad = jax.grad(lambda x: jaxnn.max_pool(x, (2, 2)).sum())(np.zeros((1, 2, 3, 1)))
    assert grad[0, ..., 0].tolist() == [[1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("index", range(4))
def test_max_pool_propagates_nan(index):
    x = np.where(np.arange(4) == index, np.nan, 1).reshape(1, 2, 2, 1)
    assert np.isnan(jaxnn.max_pool(x, (2, 2))).all()


@pytest.mark.parametrize(
    ("kind", "reduce"),
    [
        ("mean", np.mean),
        ("max", np.max),
        ("first", lambda a, _: a[0]),
        ("last", lambda a, _: a[-1]),
    ],
)
def test_global_pool_ignores_the_padding(kind, reduce):
    x = sequences()
    expected = [
        reduce(a[:n], 0) if n else np.zeros(3) for a, n in zip(x.values, x.lengths, strict=True)
    ]
    close(jaxnn.GlobalPool(kind).apply({}, x), np.array(expected))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (jaxnn.Conv(1, 4, (3, 3)), (2, 8, 8), r"height, width, features.*x\[..., None\]"),
        (jaxnn.Conv(3, 4, (3, 3)), (2, 3, 8, 8), "channels come first, use moveaxis"),
        (jaxnn.Conv(3, 4, (5,), padding="valid"), (2, 4, 3), 'kernel.*"same"'),
        (jaxnn.MaxPool((4, 4)), (2, 3, 8, 1), "window"),
        (jaxnn.LSTM(3, 4), (2, 3), "batch, time, features"),
        (jaxnn.Attention(4, 2), (2, 3, 5), "4"),
    ],
)
def test_a_wrong_shape_raises_and_the_error_names_the_layer(layer, shape, message):
    model = jaxnn.Sequential([jaxnn.Dropout(0.1), layer])
    with pytest.raises(ValueError, match=f"layer 1, {type(layer).__name__}") as caught:
        model.apply(model.init(KEY), np.ones(shape))
    assert caught.match(message)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxnn.Attention(10, 4), "head_features"),
        (lambda: jaxnn.Attention(8, 4, kv_heads=3), "kv_heads"),
        (lambda: jaxnn.Attention(6, 2, rotary=100), "pairs"),
        (lambda: jaxnn.Conv(3, 4, 3), "kernel"),
        (lambda: jaxnn.Conv(3, 4, (3,), groups=2), "groups"),
        (lambda: jaxnn.ConvTranspose(3, 4, (3,), padding="causal"), "later steps"),
        (lambda: jaxnn.GroupNorm(6, 4), "groups"),
        (lambda: jaxnn.MaxPool((2,), padding=2), "whole window"),
    ],
)
def test_invalid_options_are_rejected(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
