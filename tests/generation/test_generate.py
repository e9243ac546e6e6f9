"""Tests `generate` against running the model on the entire text for each token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxnn
from tests.support import KEY, close, random_params
from tests.user_layers import Formula, wired

PROMPTS = [[3, 1, 4, 1], [5], [2, 6]]


def language_model(*layers):
    return jaxnn.Sequential([jaxnn.Embedding(9, 8), *layers, jaxnn.Dense(8, 9)])


def by_full_passes(model, params, steps):
    """Continues `PROMPTS` greedily, running the model on the entire text for each token."""
    texts = [list(prompt) for prompt in PROMPTS]
    for _ in range(steps):
        logits = np.asarray(model.apply(params, jaxnn.pad(texts, length=4 + steps - 1)))
        texts = [
            [*text, int(row[len(text) - 1].argmax())]
            for text, row in zip(texts, logits, strict=True)
        ]
    return texts


def as_lists(text):
    """Converts a `Padded` to a list of lists without the padding."""
    return [row[:n] for row, n in zip(text.values.tolist(), text.lengths.tolist(), strict=True)]


class AttendsTwice(jaxnn.Composite):
    """A layer that calls one attention sublayer twice, and so needs two caches."""

    def parts(self):
        return {"mix": jaxnn.Attention(8, 2, causal=True, rotary=50), "norm": jaxnn.RMSNorm(8)}

    def call(self, run, x):
        x = x + run("mix", run("norm", x))
        return x * jaxnn.tanh(run("mix", x))


class RunningSum(jaxnn.Layer):
    """A layer that mixes time steps but carries nothing, so it is wrong one token at a time."""

    def traits(self):
        return jaxnn.Traits()

    def forward(self, params, state, x, context):
        return x.cumsum(axis=1), state


MODELS = {
    "transformer": jaxnn.transformer(9, 8, 2, 2),
    "window": language_model(jaxnn.Attention(8, 4, kv_heads=2, causal=True, window=3, rotary=9)),
    "recurrent": language_model(jaxnn.LSTM(8, 8), jaxnn.Residual(jaxnn.GRU(8, 8))),
    "convolution": language_model(
        jaxnn.PositionEmbedding(9, 8), jaxnn.Conv(8, 8, (3,), padding="causal", dilation=2)
    ),
    "composite": language_model(jaxnn.Repeat(jaxnn.Remat(AttendsTwice()), 2)),
    "ensemble": jaxnn.Ensemble(
        jaxnn.Sequential([language_model(jaxnn.GRU(8, 8)), jaxnn.Activation("softmax")]), 2
    ),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.breadth
def test_cached_decoding_gives_the_text_of_full_passes(model):
    params = jax.tree.map(lambda a: 2 * a, random_params(model))
    expected = by_full_passes(model, params, 6)
    assert len({token for text in expected for token in text[-5:]}) > 1
    assert as_lists(jaxnn.generate(model, params, PROMPTS, steps=6)) == expected


@pytest.mark.parametrize(
    ("layer", "reason"), [(RunningSum(), "a custom layer"), (jaxnn.Attention(8, 2), "not causal")]
)
def test_a_model_that_cannot_use_a_cache_is_recomputed_with_a_warning(layer, reason):
    model = language_model(layer)
    params = random_params(model)
    with pytest.warns(UserWarning, match=reason):
        text = jaxnn.generate(model, params, PROMPTS, steps=4)
    assert as_lists(text) == by_full_passes(model, params, 4)


def test_a_stop_id_stays_in_the_text_and_new_prompts_compile_nothing(compiles):
    model = MODELS["recurrent"]
    params = jax.tree.map(lambda a: 2 * a, random_params(model))
    without_stop = by_full_passes(model, params, 6)
    stop = without_stop[0][5]
    expected = [
        text[: text.index(stop, len(prompt)) + 1] if stop in text[len(prompt) :] else text
        for text, prompt in zip(without_stop, PROMPTS, strict=True)
    ]
    assert as_lists(jaxnn.generate(model, params, PROMPTS, steps=6, stop=stop)) == expected
    compiles.clear()
    assert (
        as_lists(jaxnn.generate(model, params, PROMPTS[::-1], steps=6, stop=stop)) == expected[::-1]
    )
    assert not compiles


@pytest.mark.parametrize(
    ("options", "num_allowed"),
    [
        ({}, 4),
        ({"temperature": 2.0}, 4),
        ({"top_k": 2}, 2),
        ({"top_p": 0.85}, 3),
        ({"top_p": 0.01}, 1),
    ],
)
def test_samples_follow_the_distribution(options, num_allowed):
    logits = np.log([0.5, 0.3, 0.15, 0.05])
    params, prompts = {"weight": np.tile(logits, (4, 1))}, np.zeros((2000, 1), int)
    text = jaxnn.generate(jaxnn.Embedding(4, 4), params, prompts, steps=2, key=KEY, **options)
    new = np.asarray(text.values[:, 1:])
    expected = np.pad(
        softmax(logits[:num_allowed] / options.get("temperature", 1)), (0, 4 - num_allowed)
    )
    close(np.bincount(new.ravel(), minlength=4) / new.size, expected, atol=0.025)
    close((new[:, 0] == new[:, 1]).mean(), np.square(expected).sum(), atol=0.04)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (PROMPTS, {"top_k": 2}, "needs key="),
        (PROMPTS, {"key": KEY, "temperature": 0}, "greedy"),
        ([[1], []], {}, "needs a token"),
        ([[1, 9]], {}, r"\[0, 1\]"),
        (PROMPTS, {"stop": 9}, "stop"),
        (PROMPTS, {"steps": 7}, "max_length=9"),
    ],
)
def test_bad_arguments_raise(prompts, options, message):
    model = MODELS["convolution"]
    with pytest.raises(ValueError, match=message):
        jaxnn.generate(model, random_params(model), prompts, **{"steps": 2} | options)


def test_nan_logits_raise():
    with pytest.raises(FloatingPointError, match="row 0"):
        jaxnn.generate(jaxnn.Embedding(4, 4), {"weight": np.full((4, 4), np.nan)}, [[1]], steps=2)


def greedy(model, params, text, steps):
    """Works like `by_full_passes`, for an array of prompts of equal length."""
    for _ in range(steps):
        text = np.column_stack([text, model.apply(params, text)[:, -1].argmax(-1)])
    return text.tolist()


class Forgetful(jaxnn.Layer):
    """A layer whose `advance` method goes wrong only after five time steps."""

    def forward(self, params, state, x, context):
        return x.cumsum(axis=1), state

    def advance(self, params, state, carry, x, context):
        sums = x.cumsum(axis=1) + (0 if carry is None else carry[:, None])
        return sums, jnp.where(context.position[:, None] < 5, sums[:, -1], 0)


@pytest.mark.slow
def test_a_faulty_advance_with_no_traits_still_gives_the_right_text():
    model, prompts = language_model(Forgetful()), np.array([[3, 1], [5, 2]])
    params = random_params(model)
    with pytest.warns(UserWarning, match="recomputes"):
        text = jaxnn.generate(model, params, prompts, steps=8)
    assert text.values.tolist() == greedy(model, params, prompts, 8)


@pytest.mark.parametrize(
    "call",
    [lambda run, x: jnp.tanh(run("mix", x)), lambda run, x: run("mix", x).map(jnp.tanh)],
    ids=["written for arrays", "written for a Padded"],
)
@pytest.mark.breadth
def test_prompts_of_equal_length_reach_a_custom_layer_in_a_form_that_it_accepts(call):
    model = language_model(wired(call, mix=jaxnn.GRU(8, 8)))
    reference = language_model(wired(lambda run, x: jaxnn.tanh(run("mix", x)), mix=jaxnn.GRU(8, 8)))
    params, prompts = random_params(model), [[3, 1], [5, 2]]
    text = jaxnn.generate(model, params, prompts, steps=3)
    assert text.values.tolist() == greedy(reference, params, np.array(prompts), 3)


def test_generate_sees_changes_to_a_value_that_a_layer_closes_over():
    favourite = [0]
    boost = Formula(
        lambda x: x + 99 * np.eye(9)[None, None, favourite[0]], jaxnn.Traits(stepwise=True)
    )
    model = jaxnn.Sequential([jaxnn.Embedding(9, 9), boost])
    for favourite[0] in (4, 7):
        text = jaxnn.generate(model, random_params(model), [[1]], steps=2)
        assert text.values.tolist() == [[1, *favourite * 2]]


def test_a_prompt_longer_than_max_length_raises_even_with_no_steps():
    layers = [jaxnn.Embedding(7, 4), jaxnn.PositionEmbedding(4, 4), jaxnn.Dense(4, 7)]
    model = jaxnn.Sequential(layers)
    with pytest.raises(ValueError, match=r"6 steps .* max_length=4"):
        jaxnn.generate(model, model.init(jax.random.key(0)), [[1, 2, 3, 4, 5, 6]], steps=0)
