"""Files of every released format version still load, and give the results of their release.

The fixtures are never regenerated. `recipes.py` has the code that produced them.
"""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxnn
from tests.files import recipes
from tests.support import ROOT, assert_identical, close

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = json.loads((FIXTURES / "results_v1.json").read_text())
RELEASED |= json.loads((FIXTURES / "results_v2.json").read_text())
RELEASED |= json.loads((FIXTURES / "results_layers_v2.json").read_text())
RELEASED |= json.loads((FIXTURES / "results_parts_v2.json").read_text())
RELEASED |= json.loads((FIXTURES / "results_steps_v2.json").read_text())
RUNS = {
    "fit": (recipes.train, "fit"),
    "sweep": (recipes.train, "sweep"),
    "own_fit": (recipes.train_custom, "fit"),  # Written in the middle of an epoch.
    "own_sweep": (recipes.train_custom, "sweep"),
}


def assert_as_released(name, tree, tolerance=1e-4):
    """Asserts that `tree` equals the results that were recorded when the fixture was written."""
    close(jax.tree.leaves(tree), [np.array(leaf) for leaf in RELEASED[name]], atol=tolerance)


def test_a_version_1_model_file(tmp_path):
    saved, model = jaxnn.load(FIXTURES / "model_v1.safetensors"), recipes.MODEL
    assert (saved.model, saved.metadata) == (model, {"note": "version 1"})
    assert_identical((saved.params, saved.state), (recipes.fixed_params(model), model.init_state()))
    (tmp_path / "new.csv").write_text("LABEL,kind,size\nz,a,3\n")
    table = jaxnn.read_table(tmp_path / "new.csv", schema=saved.schema)
    assert jaxnn.standardize(saved.scaler, table.x).tolist() == [[0, 0]] and table.y == 2


def test_a_custom_layer_loads_despite_a_newer_built_in_of_the_same_name():
    path = FIXTURES / "own_model_v1.safetensors"
    with pytest.raises(ValueError, match="custom_layers"):
        jaxnn.load(path)
    saved = jaxnn.load(path, custom_layers=[recipes.Parallel])
    assert saved.model == recipes.CUSTOM_MODEL
    for params in (saved.params, recipes.CUSTOM_MODEL.init(recipes.KEY)):
        assert_as_released("own_model", (params, saved.model.apply(params, recipes.X[:3])))


def test_a_version_1_table_model(tmp_path):
    saved = jaxnn.load(FIXTURES / "table_v1.safetensors")
    (tmp_path / "table.csv").write_text(recipes.table())
    table = jaxnn.read_table(tmp_path / "table.csv", schema=saved.schema)
    x = jaxnn.standardize(saved.scaler, table.x)
    assert_as_released("table", jaxnn.predict(saved.model, saved.params, x, state=saved.state)[:8])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_version_1_checkpoint_and_the_same_seed_both_end_as_released(
    tmp_path, name, plain_momentum
):
    train, kind = RUNS[name]
    path, epochs = shutil.copy(FIXTURES / f"{name}_v1.safetensors", tmp_path), []
    with pytest.warns(UserWarning, match="by an earlier jaxnn"):
        resumed = train(kind, 4, checkpoint=path, on_report=lambda epoch, _: epochs.append(epoch))
    assert epochs == [2, 3]
    fresh = train(kind, 4)
    if name.startswith("own"):  # That release recorded no metrics for the training batches.
        found, expected = (run.history.pop("macro_f1") for run in (resumed, fresh))
        assert np.isnan(found[..., :2]).all()
        close(found[..., 3], expected[..., 3])
    for run in (resumed, fresh):
        assert_as_released(name, (run.params, run.state, run.history))


@pytest.mark.slow
def test_version_2_model_files(tmp_path):
    saved = jaxnn.load(FIXTURES / "model_v2.safetensors")
    assert saved.model == recipes.format_2_layers_model()
    outputs = saved.model.apply(saved.params, [[0, 3, 1, 2]], state=saved.state)
    close(outputs, np.array(RELEASED["model_v2"]), atol=0.03)  # One layer has 16 bits.
    saved = jaxnn.load(FIXTURES / "table_v2.safetensors")
    table = jaxnn.read_table(FIXTURES / "tables" / "dates-day-first.csv", schema=saved.schema)
    assert_as_released("table_v2", jaxnn.tabular.predict(saved, table))


@pytest.mark.parametrize("kind", ["folds", "stream"])
@pytest.mark.slow
def test_a_version_2_checkpoint_ends_as_released(tmp_path, kind):
    path, epochs = shutil.copy(FIXTURES / f"{kind}_v2.safetensors", tmp_path), []
    with pytest.warns(UserWarning, match="by an earlier jaxnn"):
        run = recipes.train_with_ema(
            kind, 4, checkpoint=path, on_report=lambda i, _: epochs.append(i)
        )
    assert epochs == [2, 3]
    assert_as_released(f"{kind}_v2", (run.params, run.history))


@pytest.mark.parametrize(("name", "kind"), [("cnn", "ema"), ("composite", "composite")])
def test_a_cnn_and_a_users_composite_open_and_compute_as_released(name, kind):
    path, (model, x, *_) = FIXTURES / f"{name}_model_v2.safetensors", recipes.LAYER_RUNS[kind]
    saved = jaxnn.load(path, custom_layers=[recipes.Reader])
    assert saved.model == model
    assert_as_released(f"{name}_model", model.apply(saved.params, x[:4], state=saved.state))


@pytest.mark.parametrize("kind", recipes.LAYER_RUNS)
@pytest.mark.slow
def test_checkpoints_of_layers_and_the_same_seed_both_end_as_released(tmp_path, kind):
    path, epochs = shutil.copy(FIXTURES / f"{kind}_run_v2.safetensors", tmp_path), []
    with pytest.warns(UserWarning, match="by an earlier jaxnn"):
        resumed = recipes.train_layers(
            kind, 4, checkpoint=path, on_report=lambda epoch, _: epochs.append(epoch)
        )
    assert epochs == [2, 3]
    for run in (resumed, recipes.train_layers(kind, 4)):
        # That release summed some gradients in 16 bits, and Adam magnifies the difference.
        tolerance = 0.1 if kind == "low_precision" else 1e-4
        assert_as_released(f"{kind}_run", (run.train_state.params, run.history), tolerance)
        if kind == "ema":
            assert_as_released("ema_average", run.params)


def test_a_model_with_lora_opens_and_computes_as_released():
    saved = jaxnn.load(FIXTURES / "lora_model_v2.safetensors")
    assert saved.model == recipes.lora_model()[0]
    assert_as_released("lora_model", saved.model.apply(saved.params, recipes.IDS[:4]))


def test_a_published_model_opens_and_generates_as_released():
    saved, ids = jaxnn.load(FIXTURES / "published_model_v2.safetensors"), recipes.IDS[:4]
    text = jaxnn.generate(saved.model, saved.params, ids, steps=3)
    assert_as_released("published_model", (saved.model.apply(saved.params, ids), text))


def test_a_table_model_gives_its_released_intervals(tmp_path):
    saved = jaxnn.load(FIXTURES / "intervals_table_v2.safetensors")
    (tmp_path / "prices.csv").write_text(recipes.prices())
    table = jaxnn.read_table(tmp_path / "prices.csv", schema=saved.schema)
    actual = jaxnn.tabular.predict(saved, table), jaxnn.tabular.interval(saved, table)
    assert_as_released("intervals_table", [array[:8] for array in actual])


@pytest.mark.slow
def test_a_checkpoint_of_a_stream_with_hooks_ends_as_released(tmp_path):
    path, epochs = shutil.copy(FIXTURES / "hooks_stream_v2.safetensors", tmp_path), []
    with pytest.warns(UserWarning, match="by an earlier jaxnn"):
        run = recipes.train_with_hooks(4, checkpoint=path, on_report=lambda i, _: epochs.append(i))
    assert epochs == [2, 3]
    assert_as_released("hooks_stream", (run.params, run.train_state.params, run.history))


def test_strided_layers_open_and_compute_as_released():
    saved = jaxnn.load(FIXTURES / "strided_model_v2.safetensors")
    assert_as_released("strided_model", saved.model.apply(saved.params, recipes.STRIDED_INPUTS))


def copy_checkpoint(name, folder):
    """Copies a checkpoint fixture into `folder`, and returns it as a `checkpoint=` argument."""
    if (FIXTURES / name).is_dir():
        return jaxnn.CheckpointFolder(shutil.copytree(FIXTURES / name, folder / name))
    return shutil.copy(FIXTURES / f"{name}.safetensors", folder)


def assert_run_as_released(name, run):
    actual = jax.tree.leaves((run.params, run.train_state.params, run.state, run.history))
    # Reports without validation have NaN.
    close(actual, [np.array(leaf) for leaf in RELEASED[name]], atol=1e-4, equal_nan=True)


def expect_resume_warning(name):
    """Expects the warning on resuming. Format 3 fixtures come from an unreleased jaxnn version."""
    pattern = "with another .*jaxnn" if name.endswith("v3") else "by an earlier jaxnn"
    return pytest.warns(UserWarning, match=pattern)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize(("name", "first"), [("stopped", 5), ("ended", 3), ("folder", 5)])
@pytest.mark.breadth
def test_a_run_by_steps_resumes_between_validations(tmp_path, name, first, version):
    path, reports = copy_checkpoint(f"steps_{name}_{version}", tmp_path), []
    state = jaxnn.load_train_state(path, recipes.MODEL, recipes.ADAM)
    assert state.step == (7 if name == "ended" else 10)
    with expect_resume_warning(version):
        run = recipes.train_by_steps(13, checkpoint=path, on_report=lambda i, _: reports.append(i))
    assert reports == list(range(first, 7))
    assert_run_as_released("steps", run)
    continued = recipes.train_by_steps(13 - int(state.step), start=state)
    close(continued.train_state.params, run.train_state.params, atol=1e-5)
    assert_run_as_released(
        "steps", recipes.train_by_steps(13, checkpoint=path)
    )  # The file has been upgraded.


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.slow
def test_a_loader_resumes_from_its_stored_state(tmp_path, version):
    path, loader = copy_checkpoint(f"loader_{version}", tmp_path), recipes.StatefulLoader()
    state = jaxnn.load_train_state(path, recipes.MODEL, recipes.ADAM)
    with expect_resume_warning(version):
        run = recipes.train_on_loader(loader, 13, checkpoint=path)
    assert loader.num_yielded == 1 + 13 - 6  # The first batch is read again, to compare it.
    assert_run_as_released("loader", run)
    continued = recipes.train_on_loader(recipes.StatefulLoader(), 7, start=state)
    close(continued.params, run.params, atol=1e-5)


def saved_train_state(name):
    params = recipes.fixed_params(recipes.MODEL)
    like = jaxnn.init_train_state(recipes.MODEL, params, recipes.ADAM, key=recipes.KEY)
    return jaxnn.load(FIXTURES / f"{name}.safetensors", like=like).params


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.slow
def test_a_saved_train_state_continues_as_released(version):
    run = recipes.train_by_steps(6, start=saved_train_state(f"steps_state_{version}"))
    assert_run_as_released("steps_continued", run)
    loader = recipes.StatefulLoader()
    run = recipes.train_on_loader(loader, 7, start=saved_train_state(f"loader_state_{version}"))
    assert loader.num_yielded == 1 + 7
    close(run.params, recipes.train_on_loader(recipes.StatefulLoader(), 13).params, atol=1e-5)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.slow
def test_a_sweep_of_models_and_folds_with_rbg_keys_resumes(tmp_path, version):
    if jax.default_backend() != "cpu":
        pytest.skip("rbg keys give other numbers on each back end")
    with expect_resume_warning(version):
        resumed = recipes.sweep_models(
            4, checkpoint=copy_checkpoint(f"model_sweep_{version}", tmp_path)
        )
    for run in (resumed, recipes.sweep_models(4)):
        assert_as_released("model_sweep", (run.params, run.history))


def test_a_format_2_checkpoint_rejects_a_different_run(tmp_path):
    path = copy_checkpoint("steps_stopped_v2", tmp_path)
    with pytest.raises(ValueError, match="different min_delta"):
        recipes.train_by_steps(13, checkpoint=path, min_delta=0.5)
    with pytest.raises(ValueError, match="different set of starting params"):
        recipes.train_by_steps(13, checkpoint=path, start=recipes.MODEL.init(recipes.KEY))
