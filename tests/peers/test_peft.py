"""Tests that jaxnn and PEFT can read each other's LoRA adapters."""

import dataclasses

import jax
import numpy as np
import peft
import pytest

import jaxnn
from jaxnn import hub, parts
from tests.peers.published import (
    assert_close,
    get_inputs,
    make_torch_model,
    perturb,
    run_jaxnn,
    run_torch,
)
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore")


def write_peft_adapter(family, task, folder, **options):
    """Saves a base model and a random adapter under `folder`, and returns the PEFT model."""
    (base := make_torch_model(family, task)).save_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, **options))
    for array in model.parameters():
        if array.requires_grad:
            array.data += 0.2 * array.new_empty(array.shape).normal_()
    model.eval().save_pretrained(folder / "adapter")
    return model


def load_in_peft(kind, folder, adapter, **options):
    return peft.PeftModel.from_pretrained(kind.from_pretrained(folder, **options), adapter).eval()


@pytest.mark.parametrize(
    ("family", "task", "options"),
    [
        ("GPT2", "LMHeadModel", {"target_modules": ["c_attn", "c_proj"]}),
        ("Llama", "ForCausalLM", {"target_modules": "all-linear", "use_rslora": True}),
        ("Qwen3", "ForCausalLM", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
        (
            "Llama",
            "ForCausalLM",
            {"target_modules": ["q_proj", "up_proj"], "rank_pattern": {"1.self_attn.q_proj": 3}}
            | {"alpha_pattern": {"0.mlp.up_proj": 1}},
        ),
        ("Bert", "ForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("Roberta", "ForSequenceClassification", {"task_type": "SEQ_CLS"}),
        (
            "DistilBert",
            "ForSequenceClassification",
            {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]},
        ),
        (
            "ViT",
            "ForImageClassification",
            {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["classifier"]},
        ),
        ("Dinov2", "Model", {"target_modules": ["v_proj", "o_proj", "fc2"]}),
    ],
    ids=str,
)
def test_a_peft_adapter_loads_and_saves_back(family, task, options, tmp_path):
    reference, x = write_peft_adapter(family, task, tmp_path, **options), get_inputs(family)
    loaded = hub.load_adapter(hub.load(tmp_path / "base"), tmp_path / "adapter")
    assert_close(run_jaxnn(loaded, x), run_torch(reference, x))
    hub.save_adapter(tmp_path / "ours", loaded)
    reloaded = load_in_peft(type(reference.base_model.model), tmp_path / "base", tmp_path / "ours")
    assert_close(run_jaxnn(loaded, x), run_torch(reloaded, x))


@pytest.mark.parametrize(
    ("family", "task", "where"),
    [
        ("GPT2", "LMHeadModel", ["query", "value", "up"]),
        ("Llama", "ForCausalLM", "blocks"),
        ("DistilBert", "ForSequenceClassification", "key"),
        ("ViT", "ForImageClassification", "attention"),
    ],
)
def test_peft_loads_a_jaxnn_adapter_and_transformers_loads_the_merged_model(
    family, task, where, tmp_path
):
    (base := perturb(make_torch_model(family, task))).save_pretrained(tmp_path / "base")
    loaded, x = hub.load(tmp_path / "base"), get_inputs(family)
    keep = "head" if "Classification" in task else ()
    model, params = parts.add_lora(
        loaded.model, loaded.params, where, key=KEY, rank=2, alpha=3, keep=keep
    )
    trained, rng = (
        parts.mask(model, ["lora_b", keep] if keep else ["lora_b"]),
        np.random.default_rng(0),
    )
    params = jax.tree.map(
        lambda a, is_trained: a + np.float32(is_trained * rng.normal(0, 0.2, a.shape)),
        params,
        trained,
    )
    loaded = dataclasses.replace(loaded, model=model, params=params)
    hub.save_adapter(tmp_path / "adapter", loaded)
    assert_close(
        run_jaxnn(loaded, x),
        run_torch(load_in_peft(type(base), tmp_path / "base", tmp_path / "adapter"), x),
    )
    hub.save(tmp_path / "merged", loaded)
    assert_close(
        run_jaxnn(loaded, x), run_torch(type(base).from_pretrained(tmp_path / "merged"), x)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
)
def test_the_error_names_an_unsupported_feature(options, message, tmp_path):
    write_peft_adapter("Llama", "ForCausalLM", tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        hub.load_adapter(hub.load(tmp_path / "base"), tmp_path / "adapter")


def test_lora_dropout_is_loaded_and_saved(tmp_path):
    write_peft_adapter("Llama", "ForCausalLM", tmp_path, lora_dropout=0.25)
    loaded = hub.load_adapter(hub.load(tmp_path / "base"), tmp_path / "adapter")
    x = get_inputs("Llama")
    trained = jaxnn.apply_training(loaded.model, loaded.params, x, key=KEY)[0]
    assert not np.allclose(jax.tree.leaves(trained)[0], run_jaxnn(loaded, x), atol=1e-3)
    hub.save_adapter(tmp_path / "ours", loaded)
    assert peft.LoraConfig.from_pretrained(tmp_path / "ours").lora_dropout == 0.25
