"""The settings of tokenizers, templates, sound and fresh params, against transformers."""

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
from tests.hub.test_chat import template, turns
from tests.peers.published import IDS, SIZES, agree, class_of, make, ours, outputs_of
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["Ab ba 123, it 's é .", " a  b\n", "a</s>b [SEP] <x> a<|endoftext|> b", "ab " * 30]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abAe,.'s", "it", "##b", "##a", "é"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
ADDED = {str(i): {"content": text, "special": True} for i, text in enumerate(SPECIAL)}
ADDED["300"] = {"content": "<x>", "lstrip": True, "special": False, "normalized": False}


def write_tokenizer(folder, kind):
    if kind == "Bert":
        return (folder / "vocab.txt").write_text("\n".join(WORDS), "utf-8")
    made = SentencePieceBPETokenizer() if kind == "Llama" else ByteLevelBPETokenizer()
    made.train_from_iterator(TEXTS * 2, 300, special_tokens=SPECIAL, show_progress=False)
    return (
        made.save_model(str(folder)) if kind == "Qwen2" else made.save(f"{folder}/tokenizer.json")
    )


def change(path, **settings):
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
def test_the_same_ids_and_texts_before_and_after_a_save(family, settings, tmp_path):
    make(family, "Model").save_pretrained(folder := tmp_path / "theirs")
    write_tokenizer(folder, kind := family.replace("Mistral", "Llama"))
    usual = {"tokenizer_class": f"{kind}Tokenizer", "model_max_length": 20}
    change(folder / "tokenizer_config.json", **usual | settings)
    loaded = hub.load(folder)
    hub.save(tmp_path / "ours", loaded)
    hub.save(tmp_path / "grown", grown := hub.add_tokens(loaded, ["ba 12"], key=KEY))
    for name, each in {"theirs": loaded, "ours": loaded, "grown": grown}.items():
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        ids = as_lists(each.encode(TEXTS, truncate=True))
        assert ids == theirs(TEXTS, truncation=True)["input_ids"]
        assert each.decode(ids) == theirs.batch_decode(ids, skip_special_tokens=True)


def test_files_that_disagree_on_the_added_tokens_are_refused(tmp_path):
    make("GPT2", "Model").save_pretrained(tmp_path)
    write_tokenizer(tmp_path, "GPT2")
    change(tmp_path / "tokenizer_config.json", added_tokens_decoder={"300": ADDED["300"]})
    with pytest.raises(ValueError, match="added_tokens_decoder without '</s>'"):
        hub.load(tmp_path).encode(TEXTS)


@pytest.mark.parametrize("tools", [None, [{"name": "é", "parameters": {"b": 1, "a": "<"}}]])
def test_a_template_gives_the_same_ids(tools, tmp_path):
    make("GPT2", "LMHeadModel").save_pretrained(tmp_path)
    write_tokenizer(tmp_path, "GPT2")
    change(tmp_path / "tokenizer_config.json", chat_template="{{ eos_token }}" + template())
    theirs, loaded = transformers.AutoTokenizer.from_pretrained(tmp_path), hub.load(tmp_path)
    for messages, is_open in [(turns("a"), False), (turns("a", "It is "), True)]:
        options = {"add_generation_prompt": not is_open, "continue_final_message": is_open}
        expected = theirs.apply_chat_template(messages, tools=tools, **options)["input_ids"]
        assert as_lists(loaded.chat([messages], tools=tools, continue_last=is_open)) == [expected]


def bert(folder, task, **options):
    make("Bert", task, **options).save_pretrained(folder)
    write_tokenizer(folder, "Bert")
    change(folder / "tokenizer_config.json", do_lower_case=False, model_max_length=20)
    return str(folder)


def test_a_cross_encoder_keeps_its_prompt_length_and_scores_through_a_save_in_place(tmp_path):
    options = {"prompts": {"ask": "it "}, "default_prompt_name": "ask", "max_length": 9}
    theirs = CrossEncoder(
        bert(tmp_path / "bert", "ForSequenceClassification", num_labels=1),
        activation_fn=torch.nn.Identity(),
        **options,
    )
    theirs.save(folder := str(tmp_path / "saved"), create_model_card=False)
    pairs, loaded = list(zip(TEXTS, TEXTS[::-1], strict=True)), hub.load(folder)
    found = ours(loaded, loaded.encode(TEXTS, TEXTS[::-1], truncate=True))[:, 0]
    agree(found, theirs.predict(pairs))
    hub.save(folder, loaded)
    agree(found, CrossEncoder(folder).predict(pairs))


def test_a_sentence_models_settings_are_built_or_refused_by_name(tmp_path):
    body = modules.Transformer(bert(tmp_path / "bert", "Model"))
    model = SentenceTransformer(modules=[body, modules.Pooling(16)], device="cpu")
    model.save(folder := str(tmp_path / "saved"), create_model_card=False)
    change(settings := tmp_path / "saved/sentence_bert_config.json", do_lower_case=True)
    loaded = hub.load(folder)
    found = ours(loaded, loaded.encode(TEXTS, truncate=True))
    agree(found, SentenceTransformer(folder, device="cpu").encode(TEXTS))
    pooled = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    for name, value in {"modality_config": pooled, "processing_kwargs": {"text": {"a": 1}}}.items():
        change(settings, **{name: value})
        with pytest.raises(ValueError, match=name):
            hub.load(folder)


@pytest.mark.parametrize(
    ("family", "task", "where", "keep"),
    [
        ("Bert", "ForSequenceClassification", "query", "head"),
        ("Llama", "ForCausalLM", ["head", "query"], ()),
    ],
)
def test_peft_finds_the_base_and_one_scale_by_itself(family, task, where, keep, tmp_path):
    make(family, task).save_pretrained(tmp_path / "base")
    loaded = hub.load(tmp_path / "base")
    model, params = parts.add_lora(loaded.model, loaded.params, where, key=KEY, rank=2, keep=keep)
    params = jax.tree.map(lambda a, on: a + 0.1 * on, params, parts.trainable(model))
    tuned = dataclasses.replace(loaded, model=model, params=params)
    hub.save_adapter(tmp_path / "adapter", tuned)
    kind = getattr(peft, f"AutoPeftModel{task}")
    theirs = kind.from_pretrained(tmp_path / "adapter").eval()
    agree(ours(tuned, IDS), outputs_of(theirs, IDS))
    theirs.save_pretrained(tmp_path / "again")
    agree(ours(hub.load_adapter(loaded, tmp_path / "again"), IDS), outputs_of(theirs, IDS))


def test_sound_is_prepared_as_by_transformers_at_any_rate(tmp_path):
    make("Whisper", "Model").save_pretrained(tmp_path)
    (theirs := transformers.WhisperFeatureExtractor()).save_pretrained(tmp_path)

    def chord(rate):
        time = np.arange(rate) / rate
        tones = sum(np.sin(2 * np.pi * hertz * time) for hertz in (220, 1000, 3100))
        return 0.2 * tones * np.sin(np.pi * time) ** 2

    loaded, expected = hub.load(tmp_path), theirs([chord(16_000)], sampling_rate=16_000)
    expected = np.swapaxes(expected["input_features"], 1, 2)
    agree(loaded.prepare_audio([chord(16_000)], 16_000), expected, 1e-4)
    stereo = np.stack([chord(44_100)] * 2, axis=1)
    agree(loaded.prepare_audio([stereo], 44_100), expected, 2e-2)
    with pytest.raises(ValueError, match="at most 30"):
        loaded.prepare_audio([np.zeros(31 * 8000)], 8000)


@pytest.mark.parametrize("family", SIZES)
def test_init_draws_each_tensor_as_transformers_does(family, tmp_path):
    task = "ForConditionalGeneration" if family in ("T5", "Whisper") else "Model"
    wider = {
        key: 8 * size
        for key, size in SIZES[family].items()
        if key.endswith(("embd", "d_model", "d_ff", "dim", "e_size", "n_size", "g_size"))
    }
    config = getattr(transformers, f"{family}Config")(**SIZES[family] | wider)
    theirs = class_of(family, task)(config)
    theirs.save_pretrained(tmp_path)
    hub.save(tmp_path, hub.init(tmp_path, key=KEY))
    drawn = type(theirs).from_pretrained(tmp_path).state_dict()
    for name, expected in theirs.state_dict().items():
        if "pooler" not in name and "mask_token" not in name and expected.is_floating_point():
            slack = 5 * float(expected.std(correction=0)) / expected.numel() ** 0.5 + 1e-6
            for statistic in (torch.mean, lambda a: a.std(correction=0)):
                assert abs(statistic(drawn[name]) - statistic(expected)) < slack, name
