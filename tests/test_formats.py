"""Files of each released format version open whole. The fixtures are never written again."""

import shutil

import jax
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY, ROOT, close, same_bits

FIXTURES = ROOT / "tests" / "fixtures"
MODEL = jaxnn.Sequential(
    [
        jaxnn.Flatten(),
        jaxnn.Dense(2, 4, use_bias=False, weight_init="glorot_uniform"),
        jaxnn.BatchNorm(4),
        jaxnn.Residual(jaxnn.Activation("leaky_relu", options={"negative_slope": 0.2})),
        jaxnn.LayerNorm(4),
        jaxnn.Dropout(0.25),
        jaxnn.Dense(4, 3),
    ]
)
PARAMS = jax.tree.map(
    lambda a: np.float32(np.arange(a.size) % 5 / 4 - 0.375).reshape(a.shape),
    jax.eval_shape(MODEL.init, KEY),
)
X, Y = (np.arange(40) * 7 % 11 / 4 - 1).reshape(20, 2), np.arange(20) % 3


def train(kind, epochs, **options):
    options |= {"batch_size": 8, "validation": (X, Y), "patience": 9, "params": PARAMS}
    options |= {"optimizer": optax.adam(0.01)} if kind == "fit" else {"repeats": 2}
    return getattr(jaxnn, kind)(MODEL, x=X, y=Y, key=KEY, epochs=epochs, **options)


def test_a_version_1_model_file(tmp_path):
    saved = jaxnn.load(FIXTURES / "model_v1.safetensors")
    assert (saved.model, saved.metadata) == (MODEL, {"note": "version 1"})
    same_bits((saved.params, saved.state), (PARAMS, MODEL.init_state()))
    (tmp_path / "new.csv").write_text("LABEL,kind,size\nz,a,3\n")
    table = jaxnn.read_table(tmp_path / "new.csv", schema=saved.schema)
    assert jaxnn.standardize(saved.scaler, table.x).tolist() == [[0, 0]] and table.y == 2


@pytest.mark.parametrize("kind", ["fit", "sweep"])
def test_a_version_1_checkpoint(tmp_path, kind):
    path, epochs = shutil.copy(FIXTURES / f"{kind}_v1.safetensors", tmp_path), []
    resumed = train(kind, 4, checkpoint=path, on_report=lambda epoch, _: epochs.append(epoch))
    unbroken = train(kind, 4)
    assert epochs == [2, 3]
    close((resumed.params, resumed.history), (unbroken.params, unbroken.history), atol=1e-4)
