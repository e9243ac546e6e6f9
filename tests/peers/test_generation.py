"""Compares `generate` and `log_probs` with transformers, for each option and each model family."""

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
from tests.peers.published import (
    IDS,
    assert_close,
    get_inputs,
    make_torch_model,
    run_jaxnn,
    run_torch,
)
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = [[5, 3, 1, 22, 7], [8, 9]]
FAMILIES_AND_TASKS = [
    *((family, "ForCausalLM") for family in ("Gemma3Text", "Mixtral", "Qwen3Moe")),
    *((family, "ForConditionalGeneration") for family in ("T5", "Whisper")),
]


def make_both_models(folder, family="Llama", task="ForCausalLM", **generation):
    """Returns the same tiny model in jaxnn and in transformers, with no stop token."""
    reference = make_torch_model(family, task)
    if reference.can_generate():
        reference.generation_config.update(eos_token_id=None, **generation)
    reference.save_pretrained(folder)
    return dataclasses.replace(hub.load(folder), stop=None), reference


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.7}, {"suppress_tokens": list(range(0, 23, 2))}],
    ids=str,
)
def test_greedy_tokens_match_with_the_checkpoints_options(options, tmp_path):
    loaded, reference = make_both_models(tmp_path, **options)
    text = jaxnn.generate(loaded.model, loaded.params, PROMPTS, steps=9, **loaded.generation)
    expected = [
        reference.generate(torch.tensor([p]), max_new_tokens=9)[0].tolist() for p in PROMPTS
    ]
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
def test_sampling_allows_the_same_tokens_with_the_same_probabilities(options, tmp_path):
    loaded, reference = make_both_models(tmp_path, do_sample=True, **options)
    output_options = {"output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 1}
    probabilities = (
        reference.generate(torch.tensor(PROMPTS[:1]), **output_options)
        .scores[0][0]
        .softmax(-1)
        .numpy()
    )
    prompts = np.tile(PROMPTS[0], (4000, 1))
    text = jaxnn.generate(
        loaded.model, loaded.params, prompts, steps=1, key=KEY, **loaded.generation
    )
    frequencies = np.bincount(text.values[:, -1], minlength=23) / 4000
    assert 1 < (probabilities > 0).sum() < 23 and ((frequencies > 0) == (probabilities > 0)).all()
    assert abs(frequencies - probabilities).max() < 0.03


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_each_family_decodes_with_a_cache(family, task, is_staged, tmp_path, request):
    if is_staged:
        request.getfixturevalue("in_stages")
    (loaded, reference), x = make_both_models(tmp_path, family, task), get_inputs(family)
    given, logits = {"source": x["source"]} if isinstance(x, dict) else None, []

    # A tiny model repeats one token, which would test little. So record its logits and force `IDS`.
    def force_ids(ids, scores):
        jax.debug.callback(logits.append, scores)
        next_ids = jax.numpy.asarray(IDS.values)[np.arange(2), ids.lengths]
        return jax.nn.one_hot(next_ids, 23)

    with warnings.catch_warnings(action="error"):  # `generate` warns if it cannot use a cache.
        text = jaxnn.generate(
            loaded.model, loaded.params, IDS.values[:, :2], steps=6, given=given, process=force_ids
        )
    assert (text.values == IDS.values).all()
    assert_close(np.stack(logits, axis=1)[0], run_torch(reference, x)[0, 1:7])


@pytest.mark.parametrize(
    ("family", "task"),
    [*FAMILIES_AND_TASKS, ("ModernBert", "ForMaskedLM"), ("MPNet", "ForMaskedLM")],
)
def test_each_family_trains_with_lora_and_reloads_from_every_format(family, task, tmp_path):
    (loaded, reference), x = make_both_models(tmp_path / "base", family, task), get_inputs(family)
    model, params = parts.add_lora(loaded.model, loaded.params, ["query", "value"], key=KEY, rank=2)
    run = jaxnn.fit(model, params, x, IDS, key=KEY, epochs=10, optimizer=optax.adam(0.02))
    tuned = dataclasses.replace(loaded, model=model, params=run.params)
    before, after = (jaxnn.evaluate(model, p, x, IDS)["loss"] for p in (params, run.params))
    assert after < before
    hub.save(tmp_path / "merged", tuned)
    hub.save_adapter(tmp_path / "adapter", tuned)
    jaxnn.save(tmp_path / "file", model, run.params)
    expected = run_jaxnn(tuned, x)
    assert_close(expected, run_torch(type(reference).from_pretrained(tmp_path / "merged"), x), 3e-5)
    assert_close(
        expected,
        run_torch(peft.PeftModel.from_pretrained(reference, tmp_path / "adapter"), x),
        3e-5,
    )
    assert_close(expected, np.asarray(run_jaxnn(jaxnn.load(tmp_path / "file"), x)))


@pytest.mark.parametrize("family", ["Llama", "T5"])
def test_log_probs_match(family, tmp_path):
    task = "ForCausalLM" if family == "Llama" else "ForConditionalGeneration"
    (loaded, reference), x = make_both_models(tmp_path, family, task), get_inputs(family)
    all_log_probs = torch.tensor(run_torch(reference, x)).log_softmax(-1)[:, :-1].numpy()
    expected = np.take_along_axis(all_log_probs, IDS.values[:, 1:, None], -1)[..., 0]
    assert_close(
        jaxnn.log_probs(loaded.model, loaded.params, x).values, expected * IDS.real_steps[:, 1:]
    )
