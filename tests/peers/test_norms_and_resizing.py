"""Norms and resizing, with drawn sizes and options, against PyTorch's values and gradients."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import jaxnn

pytestmark = pytest.mark.usefixtures("x64")


def compare(rng, ours, theirs, params, x):
    """Compares `f(params, x)`, whose channels are last for jaxnn and second for PyTorch."""
    y, pull_back = jax.vjp(jax.jit(ours), params, x)
    cotangent = rng.standard_normal(y.shape)
    tensors = jax.tree.map(lambda a: torch.tensor(np.asarray(a), requires_grad=True), (params, x))
    expected = theirs(tensors[0], tensors[1].movedim(-1, 1)).movedim(1, -1)
    expected.backward(torch.tensor(cotangent))
    np.testing.assert_allclose(y, expected.detach(), atol=1e-9, equal_nan=False)
    for found, tensor in zip(*map(jax.tree.leaves, (pull_back(cotangent), tensors)), strict=True):
        np.testing.assert_allclose(found, tensor.grad, rtol=1e-6, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("seed", range(60))
def test_resizing(seed):
    rng = np.random.default_rng(seed)
    method = ["nearest", "floor", "linear", "cubic"][seed % 4]
    interpolates = method in ("linear", "cubic")
    antialias, align_corners = (interpolates and bool(rng.integers(2)) for _ in range(2))
    rank = 2 if antialias or method == "cubic" else int(rng.integers(1, 4))
    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    names = {"nearest": "nearest-exact", "floor": "nearest", "linear": linear, "cubic": "bicubic"}
    x = rng.standard_normal((2, *rng.integers(3, 14, rank), 2))
    size, scale = rng.integers(2, 20, rank).tolist(), None
    if rng.integers(2):
        size, scale = None, rng.choice([0.375, 0.5, 0.75, 1.5, 2, 2.75], rank).tolist()
    options = {"method": method, "align_corners": align_corners, "antialias": antialias}

    def theirs(_, x):
        corners = align_corners if interpolates else None
        return functional.interpolate(x, size, scale, names[method], corners, antialias=antialias)

    compare(rng, jaxnn.Resize(scale, size=size, **options).apply, theirs, {}, x)
    if size:
        compare(rng, lambda _, x: jaxnn.resize(x, size, **options), theirs, {}, x)


@pytest.mark.parametrize("seed", range(32))
def test_norms(seed):
    rng = np.random.default_rng(seed)
    groups, eps = int(rng.integers(1, 4)), 10 ** rng.uniform(-6, -1)
    features = groups * int(rng.integers(2, 4))
    use_scale, use_bias = rng.integers(2, size=2).astype(bool)
    x = 3 + rng.standard_normal((3, *rng.integers(1, 5, rng.integers(3)), features))

    def channels_last(norm, x, *params):
        return norm(x.movedim(1, -1), (features,), *params, eps).movedim(-1, 1)

    layer, ours, theirs = [
        (
            jaxnn.LayerNorm(features, eps=eps, use_scale=use_scale, use_bias=use_bias),
            lambda p, x: jaxnn.layer_norm(p, x, eps=eps),
            lambda p, x: channels_last(functional.layer_norm, x, p.get("scale"), p.get("bias")),
        ),
        (
            jaxnn.RMSNorm(features, eps=eps, use_scale=use_scale),
            lambda p, x: jaxnn.rms_norm(p, x, eps=eps),
            lambda p, x: channels_last(functional.rms_norm, x, p.get("scale")),
        ),
        (
            jaxnn.GroupNorm(features, groups, eps=eps),
            lambda p, x: jaxnn.group_norm(p, x, groups, eps=eps),
            lambda p, x: functional.group_norm(x.contiguous(), groups, p["scale"], p["bias"], eps),
        ),
        (
            norm := jaxnn.BatchNorm(features, eps=eps),
            lambda p, x: jaxnn.batch_norm(p, norm.init_state(), x, training=True, eps=eps)[0],
            lambda p, x: functional.batch_norm(x, None, None, p["scale"], p["bias"], True, eps=eps),
        ),
    ][seed % 4]
    params = jax.tree.map(lambda a: rng.standard_normal(a.shape), layer.init(jax.random.key(0)))
    compare(rng, ours, theirs, params, x)
    if layer is not norm:
        compare(rng, layer.apply, theirs, params, x)
