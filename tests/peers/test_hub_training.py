"""Compares the training settings, float16 and the processors' files with transformers."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import jaxnn
from jaxnn import hub, parts
from jaxnn._model.structure import all_layers
from jaxnn.hub._config import get_family, replace_head_and_get_labels
from jaxnn.hub._origin import Origin
from tests.peers.published import (
    SIZES,
    assert_close,
    get_inputs,
    get_torch_class,
    make_torch_model,
    run_jaxnn,
    run_torch,
)
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore")
# The config keys that need not change the model that jaxnn builds.
HARMLESS = {
    # Metadata, and how transformers runs a model or returns its outputs.
    "_name_or_path", "transformers_version", "architectures", "dtype", "label2id", "return_dict",
    "output_attentions", "output_hidden_states", "use_cache", "chunk_size_feed_forward",
    "pretraining_tp", "reorder_and_upcast_attn", "deterministic_flash_attn", "sparse_prediction",
    "sparse_pred_ignore_index",
    # For `hub.init`, which another test compares.
    "initializer_range", "initializer_factor", "initializer_cutoff_factor", "init_std",
    "layerscale_value", "sinusoidal_pos_embds",
    # For tokenizing and generating. Another test compares what `pad_token_id` does in training.
    "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "pad_token_id",
    "decoder_start_token_id", "is_encoder_decoder", "suppress_tokens", "begin_suppress_tokens",
    "median_filter_width",
}  # fmt: skip
NO_CLASSIFIER = {"id2label", "problem_type"}
BACKBONE = {"out_features", "out_indices", "stage_names"}
# These belong to heads that jaxnn lacks, or apply only with a setting that it refuses.
HARMLESS_BY_FAMILY = {
    "GPT2": {"summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"}
    | {"summary_first_dropout"},
    "Gemma3Text": {"_sliding_window_pattern"},  # transformers writes it out as `layer_types`.
    "T5": NO_CLASSIFIER | {"classifier_dropout"},
    "Whisper": NO_CLASSIFIER
    | {"use_weighted_layer_sum", "classifier_proj_size"}
    | {f"mask_{axis}_{n}" for axis in ("time", "feature") for n in ("prob", "length", "min_masks")},
    "ViT": {"encoder_stride", "pooler_output_size", "pooler_act"},
    "Dinov2": BACKBONE | {"apply_layernorm", "reshape_hidden_states", "use_mask_token"},
    "ResNet": BACKBONE,
}
# Settings that other keys need in order to have an effect.
ENABLING = {"output_router_logits": True, "use_sliding_window": True, "max_window_layers": 1}
PROBES = [True, False, 0.25, 1, 3, "other", "regression", [0], {"rope_type": "other"}]


def build_every_head(config):
    """Returns the models that a config describes, or None if it is refused."""
    try:
        family, models = get_family(config, None), []
        for head in dict.fromkeys(family.architectures.values()):
            head_config, _ = replace_head_and_get_labels(config, family, head, None)
            models.append(Origin("", family, head, {}).build_model(head_config))
    except (ValueError, TypeError, AttributeError, ZeroDivisionError):
        return None
    return models


@pytest.mark.parametrize("family", SIZES)
def test_every_config_key_is_read_or_refused_or_known_to_be_harmless(family):
    config_class = getattr(transformers, f"{family}Config")
    enabling = {key: value for key, value in ENABLING.items() if hasattr(config_class, key)}
    config = json.loads(config_class(**SIZES[family] | enabling).to_json_string(use_diff=False))
    models = build_every_head(config)
    assert models
    ignored = {
        key
        for key in config.keys() - HARMLESS - HARMLESS_BY_FAMILY.get(family, set())
        if all(build_every_head(config | {key: probe}) == models for probe in PROBES)
    }
    assert not ignored


def get_tasks(family):
    model_type = getattr(transformers, f"{family}Config").model_type
    names = get_family({"model_type": model_type}, None).architectures
    tasks = [name.removeprefix(family).removeprefix("Gemma3") for name in names]
    return [task for task in tasks if task not in ("WithLMHeadModel", "ForPreTraining")]


@pytest.mark.parametrize("family", SIZES)
def test_dropout_rates_and_frozen_arrays_match(family, monkeypatch, tmp_path):
    rates = []

    def record_dropout(x, p=0.5, *args, **kwargs):
        rates.append(p)
        return x

    monkeypatch.setattr(torch.nn.functional, "dropout", record_dropout)
    keys = getattr(transformers, f"{family}Config")().to_dict()
    dropout_keys = [key for key in keys if "dropout" in key or "pdrop" in key]
    options = {key: (i + 1) / 16 for i, key in enumerate(dropout_keys)}
    for task in get_tasks(family):
        reference = make_torch_model(family, task, attn_implementation="eager", **options).train()
        reference.config.save_pretrained(tmp_path)
        rates.clear()
        run_torch(reference, get_inputs(family, task))
        config = json.loads((tmp_path / "config.json").read_text())
        config["architectures"] = [get_torch_class(family, task).__name__]
        ours = jax.eval_shape(lambda config=config: hub.init(config, key=KEY))
        our_rates = []
        for nested in all_layers(ours.model):
            # Each `Repeat` of these configs has two blocks.
            copies = 2 if nested.num_stacked_axes else 1
            if isinstance(nested.layer, jaxnn.Dropout):
                our_rates += [nested.layer.rate] * copies
            if isinstance(nested.layer, jaxnn.Attention):
                our_rates += [nested.layer.dropout] * copies
        assert sorted(filter(None, our_rates)) == sorted(filter(None, rates)), task
        is_trainable = jax.tree.leaves(parts.trainable(ours.model))
        pairs = zip(jax.tree.leaves(ours.params), is_trainable, strict=True)
        frozen = [tuple(p.shape) for p in reference.parameters() if not p.requires_grad]
        assert [leaf.shape for leaf, trains in pairs if not trains] == frozen, task


@pytest.mark.parametrize("family", SIZES)
def test_the_same_embeddings_have_a_row_without_gradient(family, tmp_path):
    (reference := make_torch_model(family, "Model")).save_pretrained(tmp_path)
    tables = [module for module in reference.modules() if isinstance(module, torch.nn.Embedding)]
    layers = [nested.layer for nested in all_layers(hub.load(tmp_path).model)]
    ours = {
        (n.count, n.frozen_id)
        for n in layers
        if getattr(n, "frozen_id", None) is not None and isinstance(n, jaxnn.Embedding)
    }
    assert ours == {(t.num_embeddings, t.padding_idx) for t in tables if t.padding_idx is not None}


@pytest.mark.parametrize("task", ["ForCausalLM", "ForSequenceClassification"])
def test_a_single_blocks_balance_loss_matches_and_a_classifier_has_none(task, tmp_path):
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_hidden_layers": 1}
    (reference := make_torch_model("Mixtral", task, **options)).save_pretrained(tmp_path)
    ids, loaded = np.array([[5, 3, 1, 22, 7]]), hub.load(tmp_path)
    y = ids if task == "ForCausalLM" else np.array([1])
    balance = jaxnn.evaluate(loaded.model, loaded.params, ids, y).get("balance", 0)
    expected = reference(torch.tensor(ids)).get("aux_loss", torch.tensor(0))
    assert balance == pytest.approx(0.5 * expected.item(), rel=1e-5)


def test_distilbert_starts_from_sinusoids_if_the_config_asks_for_them():
    config = transformers.DistilBertConfig(**SIZES["DistilBert"], sinusoidal_pos_embds=True)
    expected = transformers.DistilBertModel(config).embeddings.position_embeddings.weight
    params = hub.init(config.to_dict(), key=KEY).params
    assert expected.requires_grad
    assert_close(params["embed"]["positions"]["weight"], expected.detach().numpy())


@pytest.mark.parametrize("task", ["ForConditionalGeneration", "EncoderModel"])
def test_t5_in_float16_survives_activations_beyond_its_range(task, tmp_path):
    reference, x = make_torch_model("T5", task), get_inputs("T5", task)
    reference.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 2e5
    reference.save_pretrained(tmp_path / "theirs")
    loaded = hub.load(tmp_path / "theirs", dtype="float16")
    assert_close(run_jaxnn(loaded, x), run_torch(reference, x), tolerance=1e-2)
    hub.save(tmp_path / "ours", loaded)
    assert_close(run_jaxnn(hub.load(tmp_path / "ours"), x), run_torch(reference, x), 1e-2)


@pytest.mark.parametrize("family", ["Whisper", "ViT"])
def test_nested_processor_settings_take_precedence_and_are_saved(family, tmp_path):
    make_torch_model(family, "Model").save_pretrained(folder := tmp_path / "theirs")
    rng = np.random.default_rng(0)
    if family == "Whisper":
        key, kind = "feature_extractor", transformers.WhisperFeatureExtractor
        processor, x = kind(feature_size=5, chunk_length=1), rng.uniform(-1, 1, 900)
        expected = processor(x, sampling_rate=16_000).input_features[0].T[None]
    else:
        key, kind = "image_processor", transformers.ViTImageProcessorPil
        processor = kind(size={"height": 12, "width": 12}, image_mean=0.2)
        x = rng.integers(0, 256, (20, 15, 3), np.uint8)
        expected = np.moveaxis(np.array(processor(x).pixel_values), 1, -1)
    (folder / "processor_config.json").write_text(f'{{"{key}": {processor.to_json_string()}}}')
    for _ in range(2):
        hub.save(tmp_path / "ours", hub.load(folder))
        loaded = hub.load(tmp_path / "ours")
        prepared = loaded.prepare([x]) if family == "ViT" else loaded.prepare_audio([x], 16_000)
        assert_close(prepared, expected, 1e-4)
        assert (
            kind.from_pretrained(tmp_path / "ours").to_dict()
            == kind.from_pretrained(folder).to_dict()
        )
        kind().save_pretrained(folder)  # The older file, with other settings.


def test_every_language_name_of_whisper_gives_its_token(tmp_path):
    make_torch_model("Whisper", "Model").save_pretrained(tmp_path)
    loaded = hub.load(tmp_path)
    ids = {f"<|{code}|>": i for i, code in enumerate(sorted(set(TO_LANGUAGE_CODE.values())))}
    settings = {"is_multilingual": True, "lang_to_id": ids, "task_to_id": {"transcribe": 7}}
    for name, code in TO_LANGUAGE_CODE.items():
        for language in (name, name.title(), code, f"<|{code}|>"):
            content = json.dumps(settings | {"language": language}).encode()
            loaded._origin.files["generation_config.json"] = content
            assert loaded.start == (2, ids[f"<|{code}|>"], 7)
