"""Tests loading, tokenizing and saving with a tiny Llama checkpoint."""

import dataclasses
import json
import os

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from safetensors.numpy import load_file, save_file

import jaxnn
from jaxnn import hub, parts
from tests.hub.checkpoints import TENSORS, reference_logits, write_checkpoint
from tests.support import KEY, ROOT, assert_identical, close

UP_WEIGHT = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return hub.load(write_checkpoint(tmp_path_factory.mktemp("llama")))


def read_folder(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_texts_of_different_lengths_give_the_reference_logits(llama):
    x = llama.encode(["a b c d a", "c"])
    assert x.lengths.tolist() == [6, 2] and llama.stop == (1,)
    actual = llama.model.apply(llama.params, x)
    close(actual[0], reference_logits([0, 4, 5, 6, 7, 4]), atol=2e-5)
    close(actual[1, :2], reference_logits([0, 6]), atol=2e-5)
    assert llama.decode(x) == ["a b c d a", "c"]


def test_a_text_that_is_too_long_raises_unless_truncated(llama):
    with pytest.raises(ValueError, match=r"text 1 has 11 tokens.* at most 9.*truncate=True"):
        llama.encode(["a", "b " * 10])
    assert llama.encode(["a", "b " * 10], truncate=True).lengths.tolist() == [2, 9]


def test_chat_uses_the_template_and_adds_no_tokens_of_its_own(llama):
    question = [{"role": "user", "content": "a b"}]
    ids = llama.chat([question, [*question, {"role": "assistant", "content": "c"}]])
    assert ids.values.tolist() == [[2, 4, 5, 1, 3, 0, 0], [2, 4, 5, 1, 3, 6, 1]]


def test_a_template_cannot_leave_the_sandbox(tmp_path):
    loaded = hub.load(write_checkpoint(tmp_path, template="{{ messages.__class__.__mro__ }}"))
    with pytest.raises(ValueError, match="unsafe"):
        loaded.chat([[{"role": "user", "content": "a"}]])


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({UP_WEIGHT: None}, {}, f"lacks the tensor {UP_WEIGHT}"),
        ({UP_WEIGHT: np.zeros((4, 6), "f4")}, {}, r"has shape \(4, 6\)"),
        ({UP_WEIGHT: np.zeros((6, 4), "i1")}, {}, "quantization"),
        ({"model.layers.0.mlp.up_proj.bias": np.zeros(6, "f4")}, {}, "does not use.*up_proj.bias"),
        ({"lm_head.bias": np.zeros(8, "f4")}, {}, "does not use.*lm_head.bias"),
        ({"lm_head.weight": None}, {}, "lacks the tensor lm_head.weight"),
        ({}, {"num_hidden_layers": 1}, "does not use 9"),
        ({}, {"model_type": "mamba"}, "known families are gpt2, llama"),
        ({}, {"hidden_act": "mish"}, "hidden_act='mish'"),
        ({}, {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({}, {"quantization_config": {"bits": 4}}, "quantization_config"),
        ({}, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({}, {"architectures": ["LlamaForRanking"]}, "LlamaForRanking"),
    ],
)
def test_the_error_names_a_mismatched_tensor_or_unsupported_setting(
    tensors, config, message, tmp_path
):
    kept = {name: array for name, array in (TENSORS | tensors).items() if array is not None}
    with pytest.raises(ValueError, match=message):
        hub.load(write_checkpoint(tmp_path, kept, **config))


def test_shards_load_and_a_missing_damaged_or_outside_shard_raises(llama, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled"):
        hub.load(folder)

    def load_with_shard(shard):
        shards = {name: shard if name == UP_WEIGHT else "rest.safetensors" for name in TENSORS}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        return hub.load(folder)

    save_file(
        {name: a for name, a in TENSORS.items() if name != UP_WEIGHT}, folder / "rest.safetensors"
    )
    for parent in (folder, tmp_path):
        save_file({UP_WEIGHT: TENSORS[UP_WEIGHT]}, parent / "up.safetensors")
    assert_identical(load_with_shard("up.safetensors").params, llama.params)
    for outside in ("../up.safetensors", str(tmp_path / "up.safetensors")):
        with pytest.raises(ValueError, match="outside its folder"):
            load_with_shard(outside)
    with pytest.raises(FileNotFoundError, match=r"gone\.safetensors"):
        load_with_shard("gone.safetensors")
    os.truncate(folder / "up.safetensors", 100)
    with pytest.raises(ValueError, match=r"up\.safetensors is damaged"):
        load_with_shard("up.safetensors")


def test_a_new_classifier_needs_classes_and_key(llama, tmp_path):
    with pytest.raises(ValueError, match="classes= and key="):
        hub.load(write_checkpoint(tmp_path), head="classes")
    loaded = hub.load(tmp_path, classes=3, key=KEY, dtype="bfloat16")
    assert loaded.params["head"]["weight"].shape == (4, 3) and len(loaded.labels) == 3
    assert_identical(
        loaded.params["norm"], jax.tree.map(lambda a: a.astype("bfloat16"), llama.params["norm"])
    )


def test_save_writes_the_tensors_that_were_read_and_a_failure_changes_nothing(
    llama, tmp_path, monkeypatch
):
    (tmp_path / "notes.txt").write_text("mine")
    hub.save(tmp_path, llama)
    assert_identical(load_file(tmp_path / "model.safetensors"), TENSORS)
    before, rename, calls = read_folder(tmp_path), os.rename, iter(range(99))
    assert before["notes.txt"] == b"mine"

    def failing_rename(source, target):
        if next(calls) == 6:
            raise OSError("the disk is full")
        rename(source, target)

    monkeypatch.setattr(os, "rename", failing_rename)
    with pytest.raises(OSError, match="full"):
        hub.save(
            tmp_path, dataclasses.replace(llama, params=jax.tree.map(np.zeros_like, llama.params))
        )
    assert read_folder(tmp_path) == before


def test_save_accepts_a_frozen_unrolled_model_and_rejects_a_changed_activation(llama, tmp_path):
    model, params, state = parts.unroll(jaxnn.Remat(parts.freeze(llama.model)), llama.params)
    hub.save(tmp_path, dataclasses.replace(llama, model=model, params=params, state=state))
    assert_identical(load_file(tmp_path / "model.safetensors"), TENSORS)
    model, *_ = parts.replace(
        llama.model, llama.params, "activation", lambda _: jaxnn.Activation("relu")
    )
    with pytest.raises(ValueError, match="mlp/activation"):
        hub.save(tmp_path, dataclasses.replace(llama, model=model))


@pytest.mark.slow
def test_a_tied_model_trains_with_lora_generates_and_reloads_from_every_format(tmp_path):
    tensors_without_head = {
        name: array for name, array in TENSORS.items() if name != "lm_head.weight"
    }
    loaded = hub.load(
        write_checkpoint(tmp_path / "base", tensors_without_head, tie_word_embeddings=True)
    )
    model, params = parts.add_lora(loaded.model, loaded.params, ["query", "down"], key=KEY, rank=2)
    x = loaded.encode(["a b c", "d"])
    params = jaxnn.fit(model, params, x, x, key=KEY, epochs=30).params
    expected = model.apply(params, x)
    assert abs(expected - loaded.model.apply(loaded.params, x)).max() > 0.01
    text = jaxnn.generate(model, params, x, steps=1)
    assert text.values[0, 4] == expected[0, 3].argmax()

    tuned = dataclasses.replace(loaded, model=model, params=params)
    hub.save_adapter(tmp_path / "adapter", tuned)
    hub.save(tmp_path / "merged", tuned)
    jaxnn.save(tmp_path / "file", model, params)
    adapted = hub.load_adapter(loaded, tmp_path / "adapter")
    for reloaded in (adapted, hub.load(tmp_path / "merged"), jaxnn.load(tmp_path / "file")):
        close(reloaded.model.apply(reloaded.params, x), expected, atol=1e-4)


@pytest.mark.devices
def test_params_are_sharded_over_a_mesh(llama, tmp_path):
    mesh = jax.make_mesh((2,), ("devices",), devices=jax.devices("cpu")[:2])
    loaded = hub.load(
        write_checkpoint(tmp_path), mesh=mesh, rules={"up/weight": PartitionSpec(None, "devices")}
    )
    weight = loaded.params["blocks"]["mlp"]["up"]["weight"]
    assert weight.addressable_shards[0].data.shape == (2, 4, 3)
    actual = jaxnn.predict(loaded.model, loaded.params, loaded.encode(["a b", "c d"]))
    close(actual[0], reference_logits([0, 4, 5]), atol=2e-5)


def test_the_custom_family_in_the_docs_loads_and_prepares_images(tmp_path, rng):
    docs, scope = (ROOT / "docs/hub.md").read_text("utf-8"), {"jaxnn": jaxnn, "hub": hub}
    section = docs.split("## A family of your own")[1]
    exec(section.split("```python")[1].split("```")[0], scope)
    config = {"architectures": ["ToyModel"], "width": 2, "depth": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weight, bias = np.float32([[1, 2], [-3, 4]]), np.float32([1, 0])
    save_file(
        {"layers.0.linear.weight": weight, "layers.0.linear.bias": bias},
        tmp_path / "model.safetensors",
    )
    toy = hub.load(tmp_path, family=scope["toy"])
    assert toy.model.apply(toy.params, [[2.0, 1.0]]).tolist() == [[7, 1]]

    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 4}))
    image_model = hub.load(
        tmp_path, family=dataclasses.replace(scope["toy"], image_processor="ViT")
    )
    close(
        image_model.prepare([np.full((9, 5, 3), 255), np.zeros((3, 3), "u1")]).mean(axis=(1, 2, 3)),
        np.array([1, -1]),
    )
    with pytest.raises(ValueError, match="0 to 255"):
        image_model.prepare([rng.random((5, 5, 3))])
