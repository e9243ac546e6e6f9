"""Tests the decoding loop that runs in Python, which has two uses.

One is the `on_token` callback. The other is staging: on CPU, a large model runs as a series of
separately compiled stages, so that its repeated block is compiled only once.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from jaxnn._generation import sizes, staging
from tests.generation.test_generate import (
    MODELS,
    PROMPTS,
    RunningSum,
    as_lists,
    by_full_passes,
    language_model,
)
from tests.support import KEY, assert_identical, random_params
from tests.user_layers import Gain, wired

DEEP = jaxnn.transformer(9, 8, 6, 2)
ALL_MODELS = {
    "deep": DEEP,
    **MODELS,
    "custom layer": language_model(jaxnn.Repeat(jaxnn.Sequential([Gain(8), jaxnn.GRU(8, 8)]), 2)),
    "nested": language_model(jaxnn.Repeat(jaxnn.Repeat(jaxnn.Residual(jaxnn.GRU(8, 8)), 2), 2)),
}


@pytest.fixture
def in_stages(monkeypatch):
    """Turns staging on for any model size, and returns a list that grows with each staged call."""
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU decodes in stages")
    calls, original = [], staging.StagedRunner.__call__
    monkeypatch.setattr(sizes, "decodes_in_stages", lambda _: True)

    def counted(*arguments, **options):
        calls.append(1)
        return original(*arguments, **options)

    monkeypatch.setattr(staging.StagedRunner, "__call__", counted)
    return calls


def large_params(model):
    """Returns params that are large enough for the generated text to vary."""
    return jax.tree.map(lambda a: jnp.asarray(2 * a), random_params(model))


@pytest.mark.parametrize("model", ALL_MODELS.values(), ids=ALL_MODELS)
@pytest.mark.breadth
@pytest.mark.slow
def test_stages_give_the_text_of_full_passes_and_leave_the_params_unchanged(model, in_stages):
    params = large_params(model)
    text = jaxnn.generate(model, params, PROMPTS, steps=6)
    assert len(in_stages) == 7
    assert_identical(params, large_params(model))
    assert as_lists(text) == by_full_passes(model, params, 6)


@pytest.mark.parametrize("prompts", [PROMPTS, [[4], [7]]], ids=["mixed", "one token"])
@pytest.mark.breadth
@pytest.mark.slow
def test_a_seed_gives_the_same_tokens_in_stages_and_under_jit(prompts, in_stages):
    params, options = random_params(DEEP), {"steps": 6, "top_k": 5, "stop": [2, 3]}
    staged = jaxnn.generate(DEEP, params, prompts, key=KEY, **options)
    assert in_stages
    in_stages.clear()
    ids = jaxnn.pad(prompts)
    jitted = jax.jit(lambda key: jaxnn.generate(DEEP, params, ids, key=key, **options))(KEY)
    assert not in_stages
    assert_identical(staged, jitted)


@pytest.mark.slow
def test_more_blocks_and_new_lengths_need_no_more_compilations(in_stages, compiles):
    def count_compiles(model, prompts, steps):
        params = random_params(model)
        compiles.clear()
        jaxnn.generate(model, params, prompts, steps=steps)
        return len(compiles)

    shallow = count_compiles(jaxnn.transformer(11, 8, 3, 2), [[1, 2, 3]], 4)
    assert 0 < count_compiles(jaxnn.transformer(11, 8, 12, 2), [[1, 2, 3]], 4) <= shallow
    assert count_compiles(jaxnn.transformer(11, 8, 12, 2), [[1, 2, 3, 4, 5]], 7) == 0


@pytest.mark.slow
def test_given_inputs_work_in_stages(in_stages):
    model = wired(
        lambda run, x: run("head", run("mix", run("embed", x["ids"])) + x["topic"][:, None]),
        embed=jaxnn.Embedding(9, 8),
        mix=jaxnn.Repeat(jaxnn.GRU(8, 8), 2),
        head=jaxnn.Dense(8, 9),
    )
    params, topic = large_params(model), jax.random.normal(KEY, (3, 8))
    text = jaxnn.generate(model, params, PROMPTS, steps=3, given={"topic": topic})
    assert in_stages
    likeliest = np.asarray(model.apply(params, {"ids": text, "topic": topic})).argmax(-1)
    for row, prompt, best in zip(as_lists(text), PROMPTS, likeliest, strict=True):
        assert row[len(prompt) :] == best[len(prompt) - 1 :][:3].tolist()


def new_tokens(text, steps):
    """Returns the ids that `on_token` should get at each step, with -1 for rows that have ended."""
    rows = [row[len(prompt) :] for row, prompt in zip(as_lists(text), PROMPTS, strict=True)]
    table = np.array([row + [-1] * (steps - len(row)) for row in rows]).T
    return table[(table >= 0).any(axis=1)].tolist()


@pytest.mark.parametrize("name", ["recurrent", "custom layer"])
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.breadth
@pytest.mark.slow
def test_on_token_sees_each_step_and_changes_nothing(name, staged, monkeypatch):
    monkeypatch.setattr(sizes, "decodes_in_stages", lambda _: staged)
    model, seen = ALL_MODELS[name], []
    params, options = random_params(model), {"steps": 6, "key": KEY}
    options["stop"] = as_lists(jaxnn.generate(model, params, PROMPTS, **options))[0][5]
    text = jaxnn.generate(model, params, PROMPTS, on_token=seen.append, **options)
    assert_identical(text, jaxnn.generate(model, params, PROMPTS, **options))
    assert text.lengths[0] <= 6
    assert np.array(seen).tolist() == new_tokens(text, 6)


@pytest.mark.slow
def test_on_token_sees_only_the_final_tokens_if_the_text_is_recomputed():
    model, seen = language_model(RunningSum()), []
    params = random_params(model)
    with pytest.warns(UserWarning, match="a custom layer"):
        text = jaxnn.generate(model, params, PROMPTS, steps=4, on_token=seen.append)
    assert as_lists(text) == by_full_passes(model, params, 4)
    assert np.array(seen).tolist() == new_tokens(text, 4)


def test_on_token_can_interrupt_and_raises_under_jit():
    model, params = jaxnn.Embedding(4, 4), {"weight": np.eye(4, dtype="f4")}

    def interrupt(ids):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jaxnn.generate(model, params, [[1]], steps=3, on_token=interrupt)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda p: jaxnn.generate(model, p, [[1]], steps=3, on_token=print))(params)
    with pytest.raises(FloatingPointError):  # This is raised before `interrupt` is called.
        jaxnn.generate(
            model, {"weight": np.full((4, 4), np.nan)}, [[1]], steps=3, on_token=interrupt
        )
