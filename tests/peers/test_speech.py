"""Compares the speech experiment's CTC loss with PyTorch, which runs each utterance unpadded."""

import jax
import numpy as np
import optax
import pytest
import torch
from torch.nn import functional

import jaxnn
from experiments.sequences.speech import Recognizer, ctc, utterances
from tests.support import KEY, close

MODEL = Recognizer()
FRAMES, LABELS = utterances(5, np.random.default_rng(0))


def torch_loss(params, frames, labels):
    conv, weights = params["halve"], {}
    h = functional.conv1d(
        torch.tensor(frames).T, conv["weight"].permute(2, 1, 0), conv["bias"], 2, 1
    )
    for suffix, lstm_params in [("", params["forwards"]), ("_reverse", params["backwards"])]:
        weights |= {
            f"weight_ih_l0{suffix}": lstm_params["input_weight"].T,
            f"weight_hh_l0{suffix}": lstm_params["hidden_weight"].T,
            f"bias_ih_l0{suffix}": lstm_params["bias"],
            f"bias_hh_l0{suffix}": 0 * lstm_params["bias"],
        }
    lstm = torch.nn.LSTM(32, 32, bidirectional=True)
    h = torch.func.functional_call(lstm, weights, h.relu().T)[0]
    scores = (h @ params["head"]["weight"] + params["head"]["bias"]).log_softmax(-1)
    return functional.ctc_loss(
        scores, torch.tensor(labels), [len(h)], [len(labels)], reduction="sum"
    )


# Each case is the padded lengths. In the last, the labels are as long as the downsampled frames.
@pytest.mark.parametrize(("frames", "labels"), [(None, None), (61, 9), (60, 30)])
def test_loss_and_gradient_at_any_padding(frames, labels):
    params = MODEL.init(KEY)
    tensors = jax.tree.map(lambda a: torch.tensor(np.float64(a), requires_grad=True), params)
    expected = sum(torch_loss(tensors, *pair) for pair in zip(FRAMES, LABELS, strict=True)) / 5
    expected.backward()

    x, y = jaxnn.pad(FRAMES, length=frames), jaxnn.pad(LABELS, length=labels)
    x, y = jaxnn.Padded(x.filled(np.nan), x.lengths), jaxnn.Padded(y.filled(-7), y.lengths)
    close(jaxnn.evaluate(MODEL, params, x, y, loss=ctc)["loss"], expected.item())
    run = jaxnn.fit(MODEL, params, x, y, key=KEY, loss=ctc, optimizer=optax.sgd(1.0), epochs=1)
    for old, new, tensor in zip(*map(jax.tree.leaves, (params, run.params, tensors)), strict=True):
        close(old - new, tensor.grad.numpy(), atol=1e-4)
