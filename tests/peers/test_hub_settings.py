"""Compares tokenizers, chat templates, audio features and initializers with transformers."""

import dataclasses
import json

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer

from jaxnn import hub, parts
from tests.generation.test_generate import as_lists
from tests.hub.test_chat import make_messages, make_template
from tests.peers.published import (
    IDS,
    SIZES,
    assert_close,
    get_torch_class,
    make_torch_model,
    run_jaxnn,
    run_torch,
)
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["Ab ba 123, it 's é .", " a  b\n", "a</s>b [SEP] <x> a<|endoftext|> b", "ab " * 30]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abAe,.'s", "it", "##b", "##a", "é"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
ADDED = {str(i): {"content": text, "special": True} for i, text in enumerate(SPECIAL)}
ADDED["300"] = {"content": "<x>", "lstrip": True, "special": False, "normalized": False}


def write_tokenizer(folder, kind):
    """Writes a small tokenizer: vocab.txt, vocab.json with merges.txt, or tokenizer.json."""
    if kind == "Bert":
        return (folder / "vocab.txt").write_text("\n".join(WORDS), "utf-8")
    tokenizer = SentencePieceBPETokenizer() if kind == "Llama" else ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS * 2, 300, special_tokens=SPECIAL, show_progress=False)
    return (
        tokenizer.save_model(str(folder))
        if kind == "Qwen2"
        else tokenizer.save(f"{folder}/tokenizer.json")
    )


def update_json(path, **settings):
    """Sets keys in a JSON file, which is created if it does not exist."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("Llama", {"legacy": flag}) for flag in (True, False)),
        *((f, {"add_prefix_space": flag}) for f in ("Llama", "GPT2") for flag in (True, False)),
        *((f, {"add_bos_token": True, "bos_token": "<s>"}) for f in ("Llama", "GPT2", "Qwen2")),
        ("Llama", {"add_bos_token": False, "add_eos_token": True, "split_special_tokens": True}),
        ("Mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("GPT2", {"added_tokens_decoder": ADDED, "clean_up_tokenization_spaces": True}),
        ("GPT2", {"truncation_side": "left", "model_max_length": 7}),
        ("Qwen2", {"additional_special_tokens": ["<x>"]}),
        ("Bert", {"clean_up_tokenization_spaces": True, "model_max_length": 12}),
        ("Bert", {"do_lower_case": False, "strip_accents": True}),
    ],
    ids=str,
)
def test_ids_and_texts_match_before_and_after_saving(family, settings, tmp_path):
    make_torch_model(family, "Model").save_pretrained(folder := tmp_path / "theirs")
    write_tokenizer(folder, kind := family.replace("Mistral", "Llama"))
    defaults = {"tokenizer_class": f"{kind}Tokenizer", "model_max_length": 20}
    update_json(folder / "tokenizer_config.json", **defaults | settings)
    loaded = hub.load(folder)
    hub.save(tmp_path / "ours", loaded)
    hub.save(tmp_path / "grown", grown := hub.add_tokens(loaded, ["ba 12"], key=KEY))
    for name, pretrained in {"theirs": loaded, "ours": loaded, "grown": grown}.items():
        reference = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        ids = as_lists(pretrained.encode(TEXTS, truncate=True))
        assert ids == reference(TEXTS, truncation=True)["input_ids"]
        assert pretrained.decode(ids) == reference.batch_decode(ids, skip_special_tokens=True)


def test_files_that_disagree_on_the_added_tokens_raise(tmp_path):
    make_torch_model("GPT2", "Model").save_pretrained(tmp_path)
    write_tokenizer(tmp_path, "GPT2")
    update_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={"300": ADDED["300"]})
    with pytest.raises(ValueError, match="added_tokens_decoder without '</s>'"):
        hub.load(tmp_path).encode(TEXTS)


@pytest.mark.parametrize("tools", [None, [{"name": "é", "parameters": {"b": 1, "a": "<"}}]])
def test_a_chat_template_gives_the_same_ids(tools, tmp_path):
    make_torch_model("GPT2", "LMHeadModel").save_pretrained(tmp_path)
    write_tokenizer(tmp_path, "GPT2")
    update_json(
        tmp_path / "tokenizer_config.json", chat_template="{{ eos_token }}" + make_template()
    )
    reference, loaded = transformers.AutoTokenizer.from_pretrained(tmp_path), hub.load(tmp_path)
    for messages, is_open in [(make_messages("a"), False), (make_messages("a", "It is "), True)]:
        options = {"add_generation_prompt": not is_open, "continue_final_message": is_open}
        expected = reference.apply_chat_template(messages, tools=tools, **options)["input_ids"]
        assert as_lists(loaded.chat([messages], tools=tools, continue_last=is_open)) == [expected]


def write_bert(folder, task, **options):
    make_torch_model("Bert", task, **options).save_pretrained(folder)
    write_tokenizer(folder, "Bert")
    update_json(folder / "tokenizer_config.json", do_lower_case=False, model_max_length=20)
    return str(folder)


def test_a_cross_encoder_keeps_its_prompt_length_and_scores_when_saved_in_place(tmp_path):
    options = {"prompts": {"ask": "it "}, "default_prompt_name": "ask", "max_length": 9}
    reference = CrossEncoder(
        write_bert(tmp_path / "bert", "ForSequenceClassification", num_labels=1),
        activation_fn=torch.nn.Identity(),
        **options,
    )
    reference.save(folder := str(tmp_path / "saved"), create_model_card=False)
    pairs, loaded = list(zip(TEXTS, TEXTS[::-1], strict=True)), hub.load(folder)
    actual = run_jaxnn(loaded, loaded.encode(TEXTS, TEXTS[::-1], truncate=True))[:, 0]
    assert_close(actual, reference.predict(pairs))
    hub.save(folder, loaded)
    assert_close(actual, CrossEncoder(folder).predict(pairs))


def test_sentence_transformer_settings_are_applied_or_named_in_an_error(tmp_path):
    body = modules.Transformer(write_bert(tmp_path / "bert", "Model"))
    model = SentenceTransformer(modules=[body, modules.Pooling(16)], device="cpu")
    model.save(folder := str(tmp_path / "saved"), create_model_card=False)
    update_json(settings := tmp_path / "saved/sentence_bert_config.json", do_lower_case=True)
    loaded = hub.load(folder)
    actual = run_jaxnn(loaded, loaded.encode(TEXTS, truncate=True))
    assert_close(actual, SentenceTransformer(folder, device="cpu").encode(TEXTS))
    pooled = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    for name, value in {"modality_config": pooled, "processing_kwargs": {"text": {"a": 1}}}.items():
        update_json(settings, **{name: value})
        with pytest.raises(ValueError, match=name):
            hub.load(folder)


@pytest.mark.parametrize(
    ("family", "task", "where", "keep"),
    [
        ("Bert", "ForSequenceClassification", "query", "head"),
        ("Llama", "ForCausalLM", ["head", "query"], ()),
    ],
)
def test_auto_peft_model_loads_an_adapter_and_finds_its_base(family, task, where, keep, tmp_path):
    make_torch_model(family, task).save_pretrained(tmp_path / "base")
    loaded = hub.load(tmp_path / "base")
    model, params = parts.add_lora(loaded.model, loaded.params, where, key=KEY, rank=2, keep=keep)
    params = jax.tree.map(
        lambda a, is_trainable: a + 0.1 * is_trainable, params, parts.trainable(model)
    )
    tuned = dataclasses.replace(loaded, model=model, params=params)
    hub.save_adapter(tmp_path / "adapter", tuned)
    kind = getattr(peft, f"AutoPeftModel{task}")
    reference = kind.from_pretrained(tmp_path / "adapter").eval()
    assert_close(run_jaxnn(tuned, IDS), run_torch(reference, IDS))
    reference.save_pretrained(tmp_path / "again")
    assert_close(
        run_jaxnn(hub.load_adapter(loaded, tmp_path / "again"), IDS), run_torch(reference, IDS)
    )


def test_prepare_audio_matches_transformers_at_any_sample_rate(tmp_path):
    make_torch_model("Whisper", "Model").save_pretrained(tmp_path)
    (reference := transformers.WhisperFeatureExtractor()).save_pretrained(tmp_path)

    def make_chord(rate):
        time = np.arange(rate) / rate
        tones = sum(np.sin(2 * np.pi * hertz * time) for hertz in (220, 1000, 3100))
        return 0.2 * tones * np.sin(np.pi * time) ** 2

    loaded, expected = hub.load(tmp_path), reference([make_chord(16_000)], sampling_rate=16_000)
    expected = np.swapaxes(expected["input_features"], 1, 2)
    assert_close(loaded.prepare_audio([make_chord(16_000)], 16_000), expected, 1e-4)
    stereo = np.stack([make_chord(44_100)] * 2, axis=1)
    assert_close(loaded.prepare_audio([stereo], 44_100), expected, 2e-2)
    with pytest.raises(ValueError, match="at most 30"):
        loaded.prepare_audio([np.zeros(31 * 8000)], 8000)


@pytest.mark.parametrize("family", SIZES)
def test_init_matches_the_mean_and_std_of_each_tensor_in_transformers(family, tmp_path):
    task = "ForConditionalGeneration" if family in ("T5", "Whisper") else "Model"
    larger_sizes = {
        key: 8 * size
        for key, size in SIZES[family].items()
        if key.endswith(("embd", "d_model", "d_ff", "dim", "e_size", "n_size", "g_size"))
    }
    config = getattr(transformers, f"{family}Config")(**SIZES[family] | larger_sizes)
    reference = get_torch_class(family, task)(config)
    reference.save_pretrained(tmp_path)
    hub.save(tmp_path, hub.init(tmp_path, key=KEY))
    initialized = type(reference).from_pretrained(tmp_path).state_dict()
    for name, expected in reference.state_dict().items():
        if "pooler" not in name and "mask_token" not in name and expected.is_floating_point():
            tolerance = 5 * float(expected.std(correction=0)) / expected.numel() ** 0.5 + 1e-6
            for statistic in (torch.mean, lambda a: a.std(correction=0)):
                assert abs(statistic(initialized[name]) - statistic(expected)) < tolerance, name
