"""Tests that beam search gives the tokens of transformers, for tiny random models."""

import json

import numpy as np
import pytest
import torch
import transformers

import jaxnn
from jaxnn import hub
from tests.generation.test_generate import as_lists
from tests.peers.published import get_inputs, make_torch_model, to_torch_encoder_inputs

PROMPTS = [[5, 3, 1, 22, 7], [8], [2, 6, 2]]


def load(reference, folder, **settings):
    reference.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return hub.load(folder)


def their_texts(reference, prompts, source, steps, **settings):
    """Generates one row at a time, since transformers' padding would count as repeated tokens."""
    config = transformers.GenerationConfig(max_new_tokens=steps, pad_token_id=0, **settings)
    reference.generation_config, texts = config, []
    for i, prompt in enumerate(prompts):
        ids = torch.tensor([prompt])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if source is not None:
            inputs = {name: a[i : i + 1] for name, a in to_torch_encoder_inputs(source).items()}
            inputs["decoder_input_ids"] = ids
        # Whisper's own `generate` wraps this one in code for long recordings.
        texts += transformers.GenerationMixin.generate(reference, **inputs).tolist()
    return texts


@pytest.mark.parametrize(
    ("family", "task", "fixed"),
    [
        ("GPT2", "LMHeadModel", {"num_beams": 4}),
        ("GPT2", "LMHeadModel", {"no_repeat_ngram_size": 2}),
        ("Llama", "ForCausalLM", {"num_beams": 2, "repetition_penalty": 1.3}),
        ("Mixtral", "ForCausalLM", {"num_beams": 13}),
        ("Gemma3Text", "ForCausalLM", {"num_beams": 3, "no_repeat_ngram_size": 2}),
        ("T5", "ForConditionalGeneration", {"num_beams": 4, "no_repeat_ngram_size": 3}),
        (
            "Whisper",
            "ForConditionalGeneration",
            {"num_beams": 3, "suppress_tokens": [3, 9], "begin_suppress_tokens": [4, 5, 6, 7]},
        ),
    ],
)
def test_a_checkpoints_settings_give_the_same_tokens(family, task, fixed, tmp_path):
    reference, random = make_torch_model(family, task), np.random.default_rng(0)
    source, prompts, given = None, PROMPTS, None
    if reference.config.is_encoder_decoder:
        fixed = fixed | {"decoder_start_token_id": reference.config.decoder_start_token_id}
        source = get_inputs(family)["source"]
        prompts, given = [[fixed["decoder_start_token_id"]]] * 2, {"source": source}
    lengths = set()
    for length_penalty in [-1.0, 0.0, 0.5, 1.0, 1.3, 2.0] * 3:
        stop = random.choice(23, 3, replace=False).tolist()
        settings = fixed | {"eos_token_id": stop}
        settings |= {"length_penalty": length_penalty} if "num_beams" in fixed else {}
        loaded = load(reference, tmp_path, **settings)
        options = {"steps": 10, "given": given, **loaded.generation}
        found = as_lists(jaxnn.generate(loaded.model, loaded.params, prompts, **options))
        assert found == their_texts(reference, prompts, source, 10, **settings)
        lengths.add(len(found[0]))
    assert len(lengths) > 1  # The stops have ended some texts.


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("early_stopping", True),
        ("early_stopping", "never"),
        ("do_sample", True),
        ("num_beam_groups", 2),
        ("num_return_sequences", 2),
        ("renormalize_logits", True),
    ],
)
def test_other_kinds_of_beam_search_are_refused_by_name(name, value, tmp_path):
    loaded = load(make_torch_model("GPT2", "LMHeadModel"), tmp_path, num_beams=4, **{name: value})
    with pytest.raises(ValueError, match=name):
        _ = loaded.generation


def test_whispers_forced_tokens_begin_every_beam(tmp_path):
    reference = make_torch_model("Whisper", "ForConditionalGeneration")
    settings = {"num_beams": 3, "forced_decoder_ids": [[1, 8], [2, 5]], "suppress_tokens": [3]}
    loaded, given = load(reference, tmp_path, **settings), get_inputs("Whisper")["source"]
    options = {"given": {"source": given}, **loaded.generation, "stop": None}
    found = jaxnn.generate(loaded.model, loaded.params, [[2]], steps=7, **options)
    plain = {"num_beams": 3, "suppress_tokens": [3], "decoder_start_token_id": 2}
    assert as_lists(found) == their_texts(reference, [[2, 8, 5]] * 2, given, 5, **plain)
