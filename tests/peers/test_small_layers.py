"""Compares `Resize`, `WeightNorm`, `SpectralNorm` and `DropPath` with PyTorch and timm."""

import jax
import numpy as np
import pytest
import torch
from timm.layers import drop_path
from torch.nn.utils import parametrizations

import jaxnn
from tests.support import KEY, close, random_params

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("scale", [2, 0.5, 1.7, 1 / 3, (3, 0.75)])
@pytest.mark.parametrize("method", ["floor", "bilinear", "bicubic"])
def test_resize(scale, method):
    x = RNG.normal(size=(2, 7, 10, 3)).astype("f4")
    expected = torch.nn.functional.interpolate(
        torch.tensor(x).movedim(-1, 1), scale_factor=scale, mode=method.replace("floor", "nearest")
    )
    close(jaxnn.Resize(scale, method).apply({}, x), expected.movedim(1, -1).numpy(), atol=1e-5)


def make_torch_conv(params):
    conv = torch.nn.Conv1d(3, 4, 2)
    conv.load_state_dict(
        {"weight": torch.tensor(params["weight"].T), "bias": torch.tensor(params["bias"])}
    )
    return conv


CONV, X = jaxnn.Conv(3, 4, (2,), padding="valid"), RNG.normal(size=(2, 5, 3)).astype("f4")


def compare_training_step(layer, params, state, conv, torch_weight):
    """Asserts that the outputs and the weight's gradient match, and returns the new state."""

    def loss(params):
        y, new_state = jaxnn.apply_training(layer, params, X, state=state)
        return (y**2).sum(), (y, new_state)

    grads, (y, state) = jax.grad(loss, has_aux=True)(params)
    conv.zero_grad()
    (expected := conv(torch.tensor(X).mT).mT).square().sum().backward()
    close(y, expected.detach().numpy(), atol=1e-5)
    close(grads["weight"], torch_weight.grad.numpy().T, atol=1e-5, rtol=1e-4)
    return state


def test_weight_norm():
    layer = jaxnn.WeightNorm(CONV)
    conv = parametrizations.weight_norm(make_torch_conv(params := random_params(layer)))
    conv.parametrizations.weight.original0.data = torch.tensor(params["scale"])[:, None, None]
    compare_training_step(layer, params, None, conv, conv.parametrizations.weight.original1)
    close(layer.apply(layer.init(KEY), X), CONV.apply(CONV.init(KEY), X), atol=1e-5)


def test_spectral_norm():
    layer = jaxnn.SpectralNorm(CONV)
    conv = parametrizations.spectral_norm(make_torch_conv(params := random_params(layer)))
    reference, v = conv.parametrizations.weight, RNG.normal(size=(2, 3)).astype("f4")
    reference[0]._v.copy_(torch.tensor(v.T.ravel()))
    state = {"u": np.zeros(4, "f4"), "v": v.ravel()}
    for _ in range(3):
        state = compare_training_step(layer, params, state, conv, reference.original)
    close(
        layer.apply(params, X, state=state),
        conv.eval()(torch.tensor(X).mT).mT.detach().numpy(),
        atol=1e-5,
    )
    normalized_params = params | {
        "weight": params["weight"] / np.linalg.norm(params["weight"].reshape(6, 4), 2)
    }
    close(
        layer.apply(params, X, state=layer.init_state()),
        CONV.apply(normalized_params, X),
        atol=1e-5,
    )


def test_drop_path():
    x = np.ones((4000, 2, 2), "f4")
    actual = np.asarray(jaxnn.apply_training(jaxnn.DropPath(0.3), {}, x, key=KEY)[0])
    torch.manual_seed(0)
    reference = drop_path(torch.tensor(x), 0.3, training=True).numpy()
    close(np.unique(actual, axis=0), np.unique(reference, axis=0))
    close(actual.mean(), reference.mean(), atol=0.05)
