"""Tests beam search against exhaustive search, and against a plain search in NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxnn
from jaxnn._generation import sizes
from tests.generation.test_generate import MODELS, PROMPTS, RunningSum, as_lists, language_model
from tests.support import KEY, random_params
from tests.user_layers import Formula


def bigram(table, ids):
    return table[ids]


def search(next_logits, prompt, *, steps, beams, stop=(), length_penalty=1.0, process=None):
    """Returns the best text for one prompt, by listing every continuation of every beam."""
    alive, finished = [(0.0, list(prompt))], []
    for step in range(1, steps + 1):
        candidates = []
        for score, text in alive:
            log_probs = log_softmax(np.float64(next_logits(text)))
            log_probs = process(text, log_probs) if process else log_probs
            candidates += [(score + p, [*text, i]) for i, p in enumerate(log_probs) if p > -np.inf]
        alive = []
        for rank, (score, text) in enumerate(sorted(candidates, reverse=True)):
            if step < steps and not any(text[len(prompt) :][-len(ids) :] == ids for ids in stop):
                alive.append((score, text))
            elif rank < beams:
                finished.append((score / step**length_penalty, text))
        alive, finished = alive[:beams], sorted(finished, reverse=True)[:beams]
        worst = finished[-1][0] if len(finished) == beams else -np.inf
        if not alive or alive[0][0] / step**length_penalty <= worst:
            break
    return finished[0][1]


def full_pass(model, params):
    """Returns a function from a text to the logits of its next token, which uses no cache."""
    apply = jax.jit(model.apply)
    return lambda text: np.asarray(apply(params, jaxnn.pad([text], length=9)))[0, len(text) - 1]


def forbid_repeats(size, text, log_probs):
    seen = {tuple(text[i : i + size]) for i in range(len(text))}
    is_repeat = [tuple([*text, i][-size:]) in seen for i in range(len(log_probs))]
    return np.where(is_repeat, -np.inf, log_probs)


def test_with_enough_beams_the_likeliest_text_is_found():
    table = np.random.default_rng(4).normal(size=(3, 3)).astype("f4")
    log_probs, texts = log_softmax(np.float64(table), axis=1), itertools.product(range(3), repeat=5)
    ranked = sorted(texts, key=lambda text: -log_probs[text[:-1], text[1:]].sum())
    expected = [list(next(text for text in ranked if text[0] == i)) for i in range(3)]
    assert as_lists(jaxnn.generate(bigram, table, [[0], [1], [2]], steps=4, beams=27)) == expected


@pytest.mark.parametrize(("beams", "size"), [(3, 3), (2, 1), (7, 2)])
@pytest.mark.slow
def test_stops_and_penalties_choose_the_text_of_a_plain_search(beams, size):
    model = jaxnn.Sequential([jaxnn.Embedding(9, 9), jaxnn.Conv(9, 9, (3,), padding="causal")])
    params, random = random_params(model), np.random.default_rng(beams)
    next_logits = full_pass(model, params)
    for length_penalty in [-1.0, 0.0, 0.6, 1.0, 2.5] * 3:
        stop = [random.integers(9, size=n).tolist() for n in (1, 1, 2, 2)]
        options = {"steps": 5, "beams": beams, "stop": stop, "length_penalty": length_penalty}
        text = jaxnn.generate(model, params, PROMPTS, no_repeat_ngram_size=size, **options)
        process = functools.partial(forbid_repeats, size)
        expected = [search(next_logits, p, process=process, **options) for p in PROMPTS]
        assert as_lists(text) == expected
        assert not np.asarray(text.values)[~np.asarray(text.real_steps)].any()


OPTIONS = {"steps": 5, "beams": 3, "stop": [[7], [2, 2]]}
ALL_MODELS = MODELS | {
    "experts": language_model(jaxnn.GRU(8, 8), jaxnn.Experts(jaxnn.Dense(8, 8), 8, 3, top_k=2)),
    "verified": language_model(jaxnn.GRU(8, 8), Formula(jnp.tanh, jaxnn.Traits())),
}


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("name", ALL_MODELS)
@pytest.mark.slow
def test_every_kind_of_cache_follows_its_beam(name, staged, monkeypatch):
    monkeypatch.setattr(sizes, "decodes_in_stages", lambda _: staged)
    model = ALL_MODELS[name]
    params = random_params(model)
    outputs = full_pass(model, params)
    next_logits = (lambda text: np.log(outputs(text))) if name == "ensemble" else outputs
    expected = [search(next_logits, prompt, **OPTIONS) for prompt in PROMPTS]
    assert as_lists(jaxnn.generate(model, params, PROMPTS, **OPTIONS)) == expected


@pytest.mark.slow
def test_beams_run_under_jit_and_vmap_and_after_a_carry():
    model = MODELS["transformer"]
    params, prompts = random_params(model), np.array([[3, 1, 4], [5, 2, 6]])
    expected = [search(full_pass(model, params), p, **OPTIONS) for p in prompts.tolist()]
    generate = functools.partial(jaxnn.generate, model, params, **OPTIONS)
    assert as_lists(jax.jit(generate)(prompts)) == expected
    mapped = jax.jit(jax.vmap(generate))(prompts[:, None])
    assert as_lists(jax.tree.map(lambda array: array[:, 0], mapped)) == expected
    _, carry = jaxnn.advance(model, params, prompts[:, :2], room=8)
    assert as_lists(generate(prompts[:, 2:], carry=carry)) == [text[2:] for text in expected]


class DelayLine(jaxnn.Layer):
    """Adds the input from 3 time steps ago. A new token takes as long to reach its whole carry."""

    def forward(self, params, state, x, context):
        return x.at[:, 3:].add(x[:, :-3]), state

    def advance(self, params, state, carry, x, context):
        past = list(carry or [jnp.zeros_like(x[:, 0])] * 3) + list(x.swapaxes(0, 1))
        return x + jnp.stack(past[:-3], axis=1), tuple(past[-3:])


@pytest.mark.parametrize("prompt", [[3], [3, 1]])
@pytest.mark.slow
def test_a_custom_carry_follows_its_beam(prompt):
    model = language_model(DelayLine())
    params = random_params(model)
    expected = search(lambda text: model.apply(params, np.array([text]))[0, -1], prompt, **OPTIONS)
    assert as_lists(jaxnn.generate(model, params, [prompt], **OPTIONS)) == [expected]


@pytest.mark.parametrize("layer", [RunningSum(), Formula(lambda x: jnp.cumsum(x, axis=1))])
@pytest.mark.slow
def test_a_layer_that_is_wrong_one_token_at_a_time_gets_full_passes(layer):
    model, prompts = language_model(layer), [[3, 1], [5, 2]]
    params = random_params(model)
    with pytest.warns(UserWarning, match="recomputes"):
        text = jaxnn.generate(model, params, prompts, **OPTIONS)

    def next_logits(text):
        return model.apply(params, np.array([text]))[0, -1]

    assert as_lists(text) == [search(next_logits, prompt, **OPTIONS) for prompt in prompts]


def test_one_prompt_serves_all_rows_of_given():
    def model(_, x):
        return x["bias"][:, None] + jnp.zeros((*x["ids"].shape, 1))

    given = {"bias": np.eye(3, dtype="f4")[[2, 1]]}
    for beams in (1, 2):
        text = jaxnn.generate(model, {}, [[0]], steps=2, given=given, beams=beams)
        assert as_lists(text) == [[0, 2, 2], [0, 1, 1]]


@pytest.mark.slow
def test_a_beam_without_a_token_dies_but_logits_that_are_not_finite_raise():
    table = np.log([[0.1, 0.6, 0.3], [0.2, 0.7, 0.1], [0.8, 0.1, 0.1]]).astype("f4")
    generate = functools.partial(jaxnn.generate, bigram, prompts=[[0]], steps=2, beams=2)

    def dead_end(ids, log_probs):
        return jnp.where(ids.values[:, 1:2] == 1, -jnp.inf, log_probs)

    assert as_lists(generate(table)) == [[0, 1, 1]]
    assert as_lists(generate(table, process=dead_end)) == [[0, 2, 0]]
    with pytest.raises(FloatingPointError, match="allows no token"):
        generate(table, process=lambda _, log_probs: log_probs - jnp.inf)
    table[2, 1] = np.nan  # Only the second beam meets it.
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(table)


@pytest.mark.parametrize("key", [None, KEY], ids=["greedy", "sampled"])
@pytest.mark.breadth
def test_no_ngram_is_repeated_without_beams(key):
    table = np.tile(np.float32([90, 60, 30, 0]), (4, 1))
    text = jaxnn.generate(bigram, table, [[0, 1]], steps=6, key=key, no_repeat_ngram_size=2)
    assert as_lists(text) == [[0, 1, 0, 0, 2, 0, 3, 0]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key", KEY),
        ("on_token", print),
        ("beams", 0),
        ("length_penalty", np.nan),
        ("no_repeat_ngram_size", 0),
    ],
)
def test_options_that_do_not_suit_beams_raise(name, value):
    with pytest.raises(ValueError, match=name):
        jaxnn.generate(bigram, np.eye(3), [[0]], steps=2, **{"beams": 2, name: value})
