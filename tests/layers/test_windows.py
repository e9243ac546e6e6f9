"""Convolutions and pools, against loops over every window in float64."""

import itertools

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn._backend import tuning
from jaxnn._backend.cpu import rules as cpu_rules
from tests.support import KEY, close, random_params, sequences


def windows(sizes, kernel, stride, padding, dilation=1):
    """For each output position, the pairs of kernel and input positions that fall inside."""
    each = []
    for axis, (size, taps) in enumerate(zip(sizes, kernel, strict=True)):
        span = (taps - 1) * dilation + 1
        kind = "same" if padding == "causal" and axis else padding
        before = {"same": (span - 1) // 2, "valid": 0, "causal": span - 1}.get(kind, kind)
        total = span - 1 if kind in ("same", "causal") else 2 * before
        starts = range(-before, size + total - before - span + 1, stride)
        pairs = [[(k, start + k * dilation) for k in range(taps)] for start in starts]
        each.append([[(k, i) for k, i in own if 0 <= i < size] for own in pairs])
    shape = tuple(map(len, each))
    found = {
        at: [
            tuple(zip(*own, strict=True))
            for own in itertools.product(*map(list.__getitem__, each, at))
        ]
        for at in np.ndindex(shape)
    }
    return shape, found


def numpy_conv(layer, params, x):
    shape, found = windows(x.shape[1:-1], layer.kernel, layer.stride, layer.padding, layer.dilation)
    y = np.zeros((len(x), *shape, layer.out_features)) + params["bias"]
    for at, pairs in found.items():
        for k, i in pairs:
            weights = np.split(params["weight"][k], layer.groups, axis=-1)
            inputs = np.split(np.float64(x[:, *i]), layer.groups, axis=-1)
            y[:, *at] += np.concatenate(list(map(np.matmul, inputs, weights)), axis=-1)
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
    monkeypatch.setattr(cpu_rules, "patch_rows", lambda rows, _: min(rows, 2))
    layer = jaxnn.Conv(4 if cpu else 8, 8, kernel, **options)  # No kept program serves both.
    params, x = random_params(layer), rng.normal(size=(5, *sizes, layer.in_features)).astype("f4")
    expected = numpy_conv(layer, params, x)
    close(layer.apply(params, x), expected, atol=2e-5)
    probe, (dp, dx) = rng.normal(size=expected.shape), (random_params(layer, 2), x[::-1])
    grads = jax.jit(jax.grad(lambda *own: (layer.apply(*own) * probe).sum(), (0, 1)))(params, x)
    change = numpy_conv(layer, dp, x) + numpy_conv(layer, params | {"bias": 0}, dx)
    found = sum(map(np.vdot, jax.tree.leaves(grads), jax.tree.leaves((dp, dx))))
    close(found, np.vdot(change, probe), rtol=1e-4, atol=1e-3)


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
    image = numpy_conv(conv, params, x)
    y = rng.normal(size=image.shape)
    back = jaxnn.ConvTranspose(3, 2, kernel, stride=stride, padding=padding, use_bias=False)
    found = back.apply({"weight": params["weight"].swapaxes(-1, -2)}, y)
    assert found.shape == x.shape
    close(np.vdot(found, x), np.vdot(image, y), atol=1e-5)


@pytest.mark.parametrize(("kind", "reduce"), [(jaxnn.MaxPool, np.max), (jaxnn.AvgPool, np.mean)])
@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [((2, 2), None, "valid"), ((3, 3), 2, "same"), ((3,), 1, "causal"), ((3, 2), 2, 1)],
)
def test_a_pool_never_counts_its_padding(rng, kind, reduce, window, stride, padding):
    x = -1 - rng.random((2, *(5, 6)[: len(window)], 3), np.float32)
    shape, found = windows(x.shape[1:-1], window, stride or window[0], padding)
    expected = np.zeros((2, *shape, 3))
    for at, pairs in found.items():
        expected[:, *at] = reduce([x[:, *i] for _, i in pairs], axis=0)
    close(kind(window, stride=stride, padding=padding).apply({}, x), expected)


def test_of_equal_entries_the_first_gets_the_whole_gradient():
    grad = jax.grad(lambda x: jaxnn.max_pool(x, (2, 2)).sum())(np.zeros((1, 2, 3, 1)))
    assert grad[0, ..., 0].tolist() == [[1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("place", range(4))
def test_a_pool_keeps_a_nan(place):
    x = np.where(np.arange(4) == place, np.nan, 1).reshape(1, 2, 2, 1)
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
def test_a_global_pool_takes_the_real_steps(kind, reduce):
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
def test_a_wrong_shape_is_refused_with_the_layers_place(layer, shape, message):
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
def test_options_that_cannot_work_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
