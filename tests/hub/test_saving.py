"""Tests that a saved model or adapter reloads as the same model, or else that saving raises."""

import dataclasses
import json
import os

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from PIL import Image

import jaxnn
from jaxnn import hub, parts
from tests.hub.checkpoints import CONFIG, write_checkpoint
from tests.support import KEY, assert_identical, close


def add_nonzero_lora(pretrained):
    model, params = parts.add_lora(pretrained.model, pretrained.params, "query", key=KEY, rank=2)
    params = jax.tree.map(
        lambda a, is_trainable: a + 0.001 * is_trainable if is_trainable else a,
        params,
        parts.trainable(model),
    )
    return dataclasses.replace(pretrained, model=model, params=params)


def test_save_adapter_raises_if_the_base_weights_have_changed(tmp_path):
    tuned = add_nonzero_lora(hub.load(write_checkpoint(tmp_path / "base")))
    model, params = parts.merge_lora(tuned.model, tuned.params)
    decayed = dataclasses.replace(tuned, params=jax.tree.map(lambda a: 0.95 * a, tuned.params))
    for changed in (
        add_nonzero_lora(dataclasses.replace(tuned, model=model, params=params)),
        decayed,
    ):
        with pytest.raises(ValueError, match="differs from its value in"):
            hub.save_adapter(tmp_path / "adapter", changed)
    assert not (tmp_path / "adapter").exists()


def test_an_adapter_and_a_full_model_cannot_be_in_one_folder(tmp_path):
    tuned = add_nonzero_lora(hub.load(base := write_checkpoint(tmp_path / "base")))
    hub.save_adapter(adapter := tmp_path / "adapter", tuned)
    with pytest.raises(ValueError, match="folder of its own"):
        hub.save_adapter(base, tuned)
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        hub.save(adapter, tuned)
    with pytest.raises(ValueError, match="beside its weights"):
        hub.load(write_checkpoint(adapter))


def test_an_adapter_stays_float32_on_a_bfloat16_base_and_when_merged(tmp_path):
    hub.save_adapter(
        tmp_path / "adapter",
        float32_model := add_nonzero_lora(hub.load(write_checkpoint(tmp_path / "base"))),
    )
    base = hub.load(tmp_path / "base", dtype="bfloat16")
    tuned = hub.load_adapter(base, tmp_path / "adapter")
    merged = parts.merge_lora(tuned.model, tuned.params)[1]
    old, saved, loaded, new = (
        params["blocks"]["attention"]["query"]
        for params in (base.params, float32_model.params, tuned.params, merged)
    )
    assert_identical(loaded["lora_a"], saved["lora_a"])
    update = np.float64(saved["lora_a"]) @ np.float64(saved["lora_b"])
    close(np.float64(new["weight"]) - np.float64(old["weight"]), update, atol=2e-7)


def test_save_keeps_templates_stop_ids_numpy_labels_and_default_permissions(tmp_path):
    folder = write_checkpoint(tmp_path / "base")
    (folder / "generation_config.json").write_text('{"eos_token_id": 1, "repetition_penalty": 2}')
    (folder / "chat_template.jinja").write_text("a")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].name }}")
    hub.save(new := tmp_path / "new", dataclasses.replace(hub.load(folder), stop=np.array([1, 3])))
    reloaded = hub.load(new)
    assert reloaded.generation == {"repetition_penalty": 2, "stop": (1, 3)}
    ids = reloaded.chat([[{"role": "user", "content": ""}]], tools=[{"name": "c"}])
    assert ids.values.tolist() == [[6]]
    assert os.stat(new / "model.safetensors").st_mode == os.stat(new / "config.json").st_mode
    classifier = hub.load(folder, classes=2, key=KEY)
    hub.save(new, dataclasses.replace(classifier, labels=np.array([7, 5])))
    assert hub.load(new).labels == ("7", "5")


def test_an_unsupported_tokenizer_file_is_copied(tmp_path):
    (write_checkpoint(tmp_path / "base") / "tokenizer.json").rename(
        tmp_path / "base/tokenizer.model"
    )
    hub.save(tmp_path / "new", hub.load(tmp_path / "base"))
    old, new = (tmp_path / name / "tokenizer.model" for name in ("base", "new"))
    assert new.read_bytes() == old.read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "use"),
    [
        ("tokenizer_config.json", {"reverse_words": True}, lambda p: p.encode(["a"])),
        ("generation_config.json", {"num_beam_groups": 4}, lambda p: p.generation),
    ],
)
def test_an_unknown_setting_raises_when_it_is_first_needed(name, content, use, tmp_path):
    (write_checkpoint(tmp_path) / name).write_text(json.dumps(content))
    loaded = hub.load(tmp_path)
    with pytest.raises(ValueError, match=next(iter(content))):
        use(loaded)


def test_offline_loading_raises_if_the_cache_has_no_record_of_a_file(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--encoder", "a" * 40
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    write_checkpoint(repository / "snapshots" / commit, architectures=["LlamaModel"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"modules\.json"):
        hub.load("some/encoder")


def test_prepare_makes_transparent_pixels_white_and_applies_exif_rotation(tmp_path):
    config = {"model_type": "vit", "hidden_size": 4, "image_size": 4, "patch_size": 2}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"size": 4}')
    image_model = jax.eval_shape(lambda key: hub.init(tmp_path, key=key), KEY)
    assert (image_model.prepare([Image.new("RGBA", (4, 4))]) == 1).all()
    pixels, exif = np.arange(48, dtype="u1").reshape(4, 4, 3), Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(pixels).save(tmp_path / "photo.png", exif=exif)
    with Image.open(tmp_path / "photo.png") as photo:
        assert_identical(image_model.prepare([photo]), image_model.prepare([pixels[::-1, ::-1]]))


@pytest.mark.slow
def test_problem_type_selects_the_loss_and_a_new_classifier_drops_it(tmp_path):
    config = CONFIG | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 3}
    classifier = hub.init(config | {"problem_type": "multi_label_classification"}, key=KEY)
    x, y = np.array([[4, 5], [6, 7]]), np.float32([[1, 0, 1], [0, 0, 0]])
    logits = np.float64(classifier.model.apply(classifier.params, x))
    expected = (np.logaddexp(0, logits) - y * logits).mean()
    close(jaxnn.evaluate(classifier.model, classifier.params, x, y)["loss"], expected)
    hub.save(tmp_path, classifier)
    assert "problem_type" not in hub.load(tmp_path, classes=3, key=KEY).config


def test_saving_deletes_only_the_shards_that_it_replaces(tmp_path):
    pretrained, folder = hub.load(write_checkpoint(tmp_path / "base")), tmp_path / "new"
    folder.mkdir()
    shard, index = "model-00001-of-00001.safetensors", "model.safetensors.index.json"
    for name in (shard, "model-best-of-3.safetensors"):
        (folder / name).write_text("weights")
    (folder / index).write_text(f'{{"weight_map": {{"weight": "{shard}"}}}}')
    hub.save(folder, pretrained)
    found = sorted(path.name for path in folder.glob("model*"))
    assert found == ["model-best-of-3.safetensors", "model.safetensors"]
