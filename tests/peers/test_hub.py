"""Compares each family, head and option with its original library, when loading and when saving."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import jaxnn
from jaxnn import hub
from tests.peers.published import (
    IDS,
    assert_close,
    get_inputs,
    make_torch_model,
    perturb,
    run_jaxnn,
    run_torch,
)
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT_HEADS = [
    "Model",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
]
DECODERS = ["Llama", "Mistral", "Qwen2", "Qwen3", "Mixtral", "Qwen3Moe"]
ENCODERS = ["Bert", "Roberta", "XLMRoberta", "DistilBert", "MPNet", "ModernBert"]
ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 5, "rope_theta": 30.0}
ROPE_SETTINGS = [
    {"rope_type": "default", "rope_theta": 30.0},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "low_freq_factor": 0.1, "high_freq_factor": 0.6, **ROPE_SCALING},
    {"rope_type": "yarn", **ROPE_SCALING},
    {"rope_type": "yarn", "beta_fast": 0.5, "beta_slow": 0.05, "truncate": False, **ROPE_SCALING}
    | {"mscale": 2.0, "mscale_all_dim": 1.0},
]
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
# Each case is `(family, task, config options)`. A family and a task form a class name.
CASES = [
    *((family, task, {}) for family in ["GPT2", *DECODERS, *ENCODERS] for task in TEXT_HEADS),
    *((f, t, {}) for f in ("ViT", "Dinov2", "ResNet") for t in ("Model", "ForImageClassification")),
    *(
        (family, task, {"tie_word_embeddings": tied})
        for families, task in [
            (["GPT2"], "LMHeadModel"),
            (DECODERS, "ForCausalLM"),
            (ENCODERS, "ForMaskedLM"),
        ]
        for family in families
        for tied in (True, False)
    ),
    ("GPT2", "Model", {"n_inner": 5, "activation_function": "relu", "scale_attn_weights": False}),
    ("GPT2", "Model", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
    *(("Llama", "Model", {"rope_parameters": rope}) for rope in ROPE_SETTINGS),
    (
        "Llama",
        "Model",
        {"head_dim": 4, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    ("Mistral", "Model", {"sliding_window": 3, "rms_norm_eps": 0.1}),
    ("Qwen2", "Model", SLIDING),
    ("Qwen2", "Model", SLIDING | {"use_sliding_window": False}),
    ("Qwen3", "Model", SLIDING | {"head_dim": 6, "attention_bias": True}),
    ("Bert", "ForMaskedLM", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("Roberta", "ForMaskedLM", {"hidden_act": "relu", "type_vocab_size": 1}),
    ("DistilBert", "ForMaskedLM", {"activation": "relu", "sinusoidal_pos_embds": True}),
    *(("Gemma3Text", task, {}) for task in ("Model", "ForCausalLM", "ForSequenceClassification")),
    (
        "Gemma3Text",
        "ForCausalLM",
        {
            "tie_word_embeddings": False,
            "attention_bias": True,
            "query_pre_attn_scalar": 3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    ("Mixtral", "Model", {"sliding_window": 3, "num_experts_per_tok": 1}),
    (
        "Qwen3Moe",
        "Model",
        {"norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 4} | SLIDING,
    ),
    ("Qwen3Moe", "Model", {"decoder_sparse_step": 2, "attention_bias": True}),
    (
        "ModernBert",
        "ForSequenceClassification",
        {
            "classifier_pooling": "mean",
            "classifier_activation": "silu",
            "global_attn_every_n_layers": 1,
        }
        | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
    ),
    (
        "ModernBert",
        "ForMaskedLM",
        {"decoder_bias": False, "local_rope_theta": 5.0, "num_hidden_layers": 1},
    ),
    *(("T5", task, {}) for task in ("Model", "EncoderModel", "ForConditionalGeneration")),
    (
        "T5",
        "ForConditionalGeneration",
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1},
    ),
    *(("Whisper", task, {}) for task in ("Model", "ForConditionalGeneration")),
    (
        "Whisper",
        "ForConditionalGeneration",
        {"tie_word_embeddings": False, "activation_function": "relu"},
    ),
    ("Llama", "ForSequenceClassification", {"pad_token_id": 11}),
    ("Bert", "ForSequenceClassification", {"problem_type": "multi_label_classification"}),
    ("ViT", "Model", {"qkv_bias": False, "hidden_act": "relu"}),
    ("Dinov2", "Model", {"use_swiglu_ffn": True, "image_size": 12, "qkv_bias": False}),
    (
        "ResNet",
        "Model",
        {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "gelu"},
    ),
    ("ResNet", "Model", {"downsample_in_bottleneck": True, "hidden_act": "silu"}),
]


def scale_params(pretrained):
    """Changes every param, so that a save must write new values to pass."""
    return dataclasses.replace(
        pretrained, params=jax.tree.map(lambda a: np.asarray(a) * 1.1, pretrained.params)
    )


def load_in_transformers(kind, folder):
    """Loads a folder with the class `kind`, and asserts that its tensors fit that class."""
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["unexpected_keys"] and not report["mismatched_keys"]
    assert all("mask_token" in name for name in report["missing_keys"])
    return model


@pytest.mark.parametrize(("family", "task", "options"), CASES, ids=str)
def test_outputs_match_after_loading_and_after_saving(family, task, options, tmp_path):
    reference, x = make_torch_model(family, task, **options), get_inputs(family, task)
    reference.save_pretrained(tmp_path / "theirs", max_shard_size="8KB" if options else "1GB")
    loaded = hub.load(tmp_path / "theirs")
    assert_close(run_jaxnn(loaded, x), run_torch(reference, x))
    hub.save(tmp_path / "ours", loaded := scale_params(loaded))
    assert_close(
        run_jaxnn(loaded, x), run_torch(load_in_transformers(type(reference), tmp_path / "ours"), x)
    )


def test_token_types_with_a_pretraining_checkpoint(tmp_path):
    (reference := make_torch_model("Bert", "ForPreTraining")).save_pretrained(tmp_path)
    x = {"ids": IDS, "types": jaxnn.Padded(IDS.values % 2, IDS.lengths)}
    assert_close(run_jaxnn(hub.load(tmp_path), x), run_torch(reference, x))


def test_a_transformers_4_config_whose_tied_tensors_differ(tmp_path):
    reference = make_torch_model(
        "Llama",
        "ForCausalLM",
        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0},
    )
    reference.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {
        "rope_scaling": {"type": "linear", "factor": 2.0},
        "rope_theta": 9,
        "tie_word_embeddings": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(run_jaxnn(hub.load(tmp_path), IDS), run_torch(reference, IDS))


def test_a_checkpoint_without_a_name_prefix_generates_the_same_tokens(tmp_path):
    (reference := make_torch_model("GPT2", "LMHeadModel")).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    unprefixed = {name.removeprefix("transformer."): array for name, array in tensors.items()}
    save_file(
        unprefixed | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "model.safetensors"
    )
    loaded, prompt = hub.load(tmp_path), [[5, 3, 1]]
    expected = reference.generate(torch.tensor(prompt), max_new_tokens=6, do_sample=False)
    assert (
        jaxnn.generate(loaded.model, loaded.params, prompt, steps=6).values.tolist()
        == expected.tolist()
    )


@pytest.mark.parametrize(
    ("family", "task"),
    [
        *((f, "ForMaskedLM") for f in ENCODERS),
        ("Llama", "ForCausalLM"),
        ("Dinov2", "Model"),
        ("ResNet", "ForImageClassification"),
        ("Bert", "ForTokenClassification"),
    ],
)
def test_transformers_loads_a_new_classifier_with_its_labels(family, task, tmp_path):
    make_torch_model(family, task).save_pretrained(tmp_path)
    loaded = dataclasses.replace(hub.load(tmp_path, classes=4, key=KEY), labels=list("abcd"))
    hub.save(tmp_path, loaded)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    reference = load_in_transformers(getattr(transformers, config.architectures[0]), tmp_path)
    assert config.id2label == dict(enumerate("abcd"))
    assert_close(run_jaxnn(loaded, get_inputs(family)), run_torch(reference, get_inputs(family)))


def make_random_image(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_timm_resnets_match_after_loading_and_after_saving(name, tmp_path):
    reference = perturb(timm.create_model(name, num_classes=3))
    timm.models._hub.save_for_hf(reference, tmp_path / "theirs", safe_serialization=True)
    loaded, images = (
        hub.load(tmp_path / "theirs"),
        [make_random_image(301, 240), make_random_image(90, 131)],
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    x = torch.stack([transform(image) for image in images])
    assert_close(loaded.prepare(images), x.movedim(1, -1).numpy())
    x = x[..., :40, :40]
    assert_close(run_jaxnn(loaded, x.movedim(1, -1).numpy()), reference(x).detach().numpy())
    hub.save(tmp_path / "ours", loaded := hub.load(tmp_path / "theirs", classes=5, key=KEY))
    reference = timm.create_model(f"local-dir:{tmp_path / 'ours'}", pretrained=True).eval()
    assert_close(run_jaxnn(loaded, x.movedim(1, -1).numpy()), reference(x).detach().numpy())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 12, "width": 10}}),
        ("Bit", {"size": {"shortest_edge": 17}, "crop_size": {"height": 12, "width": 12}}),
        ("ConvNext", {"size": {"shortest_edge": 12}, "do_normalize": False}),
        ("ConvNext", {}),
    ],
)
def test_prepare_matches_the_image_processor(kind, options, tmp_path):
    make_torch_model("ViT", "Model").save_pretrained(tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    processor.save_pretrained(tmp_path)
    images = [make_random_image(41, 30), make_random_image(9, 23)]
    expected = processor(images, return_tensors="np")["pixel_values"]
    assert_close(hub.load(tmp_path).prepare(images), np.moveaxis(expected, 1, -1))


@pytest.mark.parametrize("modes", ["mean", "cls", "lasttoken", ("max", "mean")])
def test_sentence_embeddings_match_after_loading_and_after_saving(modes, tmp_path):
    make_torch_model("Bert", "Model").save_pretrained(tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(
        tmp_path / "bert"
    )
    pool = modules.Pooling(16, pooling_mode=modes)
    dense = modules.Dense(16 * (1 if isinstance(modes, str) else 2), 5)
    body = modules.Transformer(str(tmp_path / "bert"), max_seq_length=6)
    reference = SentenceTransformer(modules=[body, pool, dense, modules.Normalize()], device="cpu")
    reference.save(str(tmp_path / "theirs"), create_model_card=False)
    loaded, texts = hub.load(tmp_path / "theirs"), ["a b", "C d e f a b", "f"]
    x = loaded.encode(texts, truncate=True)
    assert_close(run_jaxnn(loaded, x), reference.encode(texts))
    hub.save(tmp_path / "ours", loaded := scale_params(loaded))
    assert_close(
        run_jaxnn(loaded, x),
        SentenceTransformer(str(tmp_path / "ours"), device="cpu").encode(texts),
    )
