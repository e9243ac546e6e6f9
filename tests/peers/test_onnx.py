import jax
import onnxruntime
import pytest
from jax2onnx import to_onnx

import jaxnn
from tests.layers.test_export import MODELS
from tests.support import close, random_params


@pytest.mark.parametrize("name", ["mlp", "cnn", "gru", "transformer"])
@pytest.mark.filterwarnings("ignore")  # The converter's, about the libraries that it patches.
def test_a_portable_model_runs_in_onnxruntime(name):
    model, x = MODELS[name]
    params, state = random_params(model), model.init_state()
    expected = model.apply(params, x, state=state)
    outline = jax.ShapeDtypeStruct(("rows", *x.shape[1:]), x.dtype)
    converted = to_onnx(jaxnn.portable(model, params, state=state), [outline])
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    for rows in (4, 1):
        (found,) = session.run(None, {session.get_inputs()[0].name: x[:rows]})
        close(found, expected[:rows], atol=1e-4)
