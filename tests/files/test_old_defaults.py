"""Files from before a default changed its meaning keep their outputs, or raise."""

import shutil

import jax
import numpy as np
import optax
import pytest

import jaxnn
from tests.files import padding_recipes as recipes
from tests.support import ROOT, close

FIXTURES = ROOT / "tests" / "fixtures"
CHECKPOINT = FIXTURES / "padding_run_v2.safetensors"


def load(name):
    classes = recipes.Doubled, recipes.Holder, recipes.Stem
    return jaxnn.load(FIXTURES / f"{name}_v2.safetensors", custom_layers=classes)


@pytest.mark.parametrize("name", ["padding_any_rank", "padding", "padding_unchanged"])
@pytest.mark.breadth
def test_an_old_model_keeps_its_outputs_and_can_be_saved_again(tmp_path, name):
    saved, (model, inputs) = load(name), recipes.MODELS[name]
    for x, expected in zip(inputs, saved.metadata, strict=True):
        close(jax.jit(saved.model.apply)(saved.params, x), np.array(expected), atol=1e-5)
    assert (saved.model == model) == (name == "padding_unchanged")
    jaxnn.save(tmp_path / "new", saved.model, saved.params)
    classes = recipes.Doubled, recipes.Holder
    assert jaxnn.load(tmp_path / "new", custom_layers=classes).model == saved.model


def test_a_new_file_keeps_the_new_meaning(tmp_path):
    model = recipes.MODELS["padding_any_rank"][0]
    jaxnn.save(tmp_path / "new", model, model.init(recipes.KEY))
    assert jaxnn.load(tmp_path / "new").model == model


def test_a_changed_layer_that_the_users_code_builds_is_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"Conv\(1, 1.*padding=\(\(1, 2\), \(1, 2\)\)"):
        load("padding_in_parts")


@pytest.mark.slow
def test_an_old_checkpoint_resumes_only_with_the_old_padding(tmp_path):
    path, same = shutil.copy(CHECKPOINT, tmp_path), recipes.classifier()
    with pytest.raises(ValueError, match=r"earlier jaxnn.*padding=\(\(1, 1\), \(1, 1\)\)"):
        recipes.train(same, 4, checkpoint=path)
    with pytest.raises(ValueError, match="computed something else"):
        jaxnn.load_train_state(path, same, optax.sgd(0.5))
    with pytest.raises(ValueError, match="different model"):
        recipes.train(recipes.classifier(((0, 2), (0, 2)), ((0, 2),)), 4, checkpoint=path)

    model, epochs = recipes.classifier(((1, 1), (1, 1)), ((1, 1),)), []
    with pytest.warns(UserWarning, match="by an earlier jaxnn"):
        run = recipes.train(model, 4, checkpoint=path, on_report=lambda i, _: epochs.append(i))
    assert epochs == [2, 3]
    close(run.params, load("padding_end").params, atol=1e-5)


def test_an_old_resize_keeps_its_positions_and_its_sizes(tmp_path):
    """The file has `Resize(32 / 49, "linear")`, `Resize(1 / 3)` and `Resize(2)`."""
    saved, x = load("resize"), np.arange(49.0).reshape(1, 49, 1)
    jaxnn.save(tmp_path / "new", saved.model, saved.params)
    for model in (saved.model, jaxnn.load(tmp_path / "new").model):
        close(model.apply(saved.params, x), np.array(saved.metadata["outputs"]))
    assert jax.eval_shape(saved.model.layers[0].apply, {}, x).shape == (1, 31, 1)
    assert saved.model.layers[1:] == (jaxnn.Resize(1 / 3, "floor"), jaxnn.Resize(2))
