"""`generate` and `log_probs` against transformers, for each option and each family."""

import dataclasses
import warnings

import jax
import numpy as np
import optax
import peft
import pytest
import torch

import jaxnn
from jaxnn import hub, parts
from tests.generation.test_generate import as_lists
from tests.generation.test_host_loop import in_stages  # noqa: F401
from tests.peers.published import IDS, agree, inputs_for, make, ours, outputs_of
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = [[5, 3, 1, 22, 7], [8, 9]]
NEW_FAMILIES = [
    *((family, "ForCausalLM") for family in ("Gemma3Text", "Mixtral", "Qwen3Moe")),
    *((family, "ForConditionalGeneration") for family in ("T5", "Whisper")),
]


def pair(folder, family="Llama", task="ForCausalLM", **generation):
    theirs = make(family, task)
    if theirs.can_generate():
        theirs.generation_config.update(eos_token_id=None, **generation)
    theirs.save_pretrained(folder)
    return dataclasses.replace(hub.load(folder), stop=None), theirs


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.7}, {"suppress_tokens": list(range(0, 23, 2))}],
    ids=str,
)
def test_greedy_tokens_under_the_checkpoints_options(options, tmp_path):
    loaded, theirs = pair(tmp_path, **options)
    text = jaxnn.generate(loaded.model, loaded.params, PROMPTS, steps=9, **loaded.generation)
    expected = [theirs.generate(torch.tensor([p]), max_new_tokens=9)[0].tolist() for p in PROMPTS]
    assert as_lists(text) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 0.4},
        {"top_p": 0.6, "temperature": 0.5},
        {"top_k": 9, "top_p": 0.9, "min_p": 0.3, "temperature": 0.7, "repetition_penalty": 3.0},
    ],
    ids=str,
)
def test_sampling_keeps_the_same_tokens_in_play_with_the_same_odds(options, tmp_path):
    loaded, theirs = pair(tmp_path, do_sample=True, **options)
    shown = {"output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 1}
    odds = theirs.generate(torch.tensor(PROMPTS[:1]), **shown).scores[0][0].softmax(-1).numpy()
    prompts = np.tile(PROMPTS[0], (4000, 1))
    text = jaxnn.generate(
        loaded.model, loaded.params, prompts, steps=1, key=KEY, **loaded.generation
    )
    shares = np.bincount(text.values[:, -1], minlength=23) / 4000
    assert 1 < (odds > 0).sum() < 23 and ((shares > 0) == (odds > 0)).all()
    assert abs(shares - odds).max() < 0.03


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize(("family", "task"), NEW_FAMILIES)
def test_each_family_decodes_with_a_cache(family, task, is_staged, tmp_path, request):
    if is_staged:
        request.getfixturevalue("in_stages")
    (loaded, theirs), x = pair(tmp_path, family, task), inputs_for(family)
    given, logits = {"source": x["source"]} if isinstance(x, dict) else None, []

    def forced(ids, scores):  # A tiny model repeats one token, which would test little.
        jax.debug.callback(logits.append, scores)
        wanted = jax.numpy.asarray(IDS.values)[np.arange(2), ids.lengths]
        return jax.nn.one_hot(wanted, 23)

    with warnings.catch_warnings(action="error"):  # It warns if it must do without a cache.
        text = jaxnn.generate(
            loaded.model, loaded.params, IDS.values[:, :2], steps=6, given=given, process=forced
        )
    assert (text.values == IDS.values).all()
    agree(np.stack(logits, axis=1)[0], outputs_of(theirs, x)[0, 1:7])


@pytest.mark.parametrize(
    ("family", "task"), [*NEW_FAMILIES, ("ModernBert", "ForMaskedLM"), ("MPNet", "ForMaskedLM")]
)
def test_each_family_trains_with_lora_and_goes_through_each_kind_of_file(family, task, tmp_path):
    (loaded, theirs), x = pair(tmp_path / "base", family, task), inputs_for(family)
    model, params = parts.add_lora(loaded.model, loaded.params, ["query", "value"], key=KEY, rank=2)
    run = jaxnn.fit(model, params, x, IDS, key=KEY, epochs=10, optimizer=optax.adam(0.02))
    tuned = dataclasses.replace(loaded, model=model, params=run.params)
    before, after = (jaxnn.evaluate(model, p, x, IDS)["loss"] for p in (params, run.params))
    assert after < before
    hub.save(tmp_path / "merged", tuned)
    hub.save_adapter(tmp_path / "adapter", tuned)
    jaxnn.save(tmp_path / "file", model, run.params)
    expected = ours(tuned, x)
    agree(expected, outputs_of(type(theirs).from_pretrained(tmp_path / "merged"), x), 3e-5)
    agree(
        expected, outputs_of(peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter"), x), 3e-5
    )
    agree(expected, np.asarray(ours(jaxnn.load(tmp_path / "file"), x)))


@pytest.mark.parametrize("family", ["Llama", "T5"])
def test_log_probs(family, tmp_path):
    task = "ForCausalLM" if family == "Llama" else "ForConditionalGeneration"
    (loaded, theirs), x = pair(tmp_path, family, task), inputs_for(family)
    every = torch.tensor(outputs_of(theirs, x)).log_softmax(-1)[:, :-1].numpy()
    expected = np.take_along_axis(every, IDS.values[:, 1:, None], -1)[..., 0]
    agree(jaxnn.log_probs(loaded.model, loaded.params, x).values, expected * IDS.real_steps[:, 1:])
