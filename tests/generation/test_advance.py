"""Tests that `advance` over any split of a sequence equals one pass over the entire sequence."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from tests.support import KEY, close, random_params
from tests.user_layers import Formula, wired

TIME = 7


class Alibi(jaxnn.Attention):
    def adjust_scores(self, params, scores, queries, keys):
        return scores - 0.3 * (queries[:, None, :, None] - keys[:, None, None, :])


class UsesPosition(jaxnn.Composite):
    """A layer that reads its position in the sequence, and runs one sublayer twice."""

    def parts(self):
        return {"cell": jaxnn.GRU(4, 4)}

    def call(self, run, x):
        steps = run.position[:, None] + jnp.arange(x.shape[1])[None]
        return run("cell", run("cell", x) + jnp.sin(steps)[..., None])


class RunningSum(jaxnn.Layer):
    def forward(self, params, state, x, context):
        return x.cumsum(axis=1), state


class CarriedSum(RunningSum):
    def traits(self):
        return jaxnn.Traits()

    def advance(self, params, state, carry, x, context):
        sums = x.cumsum(axis=1) + (0 if carry is None else carry[:, None])
        return sums, sums[:, -1]


LAYERS = [
    jaxnn.LSTM(4, 4),
    jaxnn.Attention(4, 2, causal=True, rotary=20, qk_norm_eps=1e-3),
    UsesPosition(),
    jaxnn.Conv(4, 4, (3,), padding="causal", dilation=2),
    Alibi(4, 2, kv_heads=1, causal=True, window=3),
    jaxnn.AvgPool((3,), stride=1, padding="causal"),
    jaxnn.PositionEmbedding(TIME, 4),
    CarriedSum(),
    jaxnn.MaxPool((2,), stride=1, padding="causal"),
    jaxnn.Sequential([jaxnn.LayerNorm(4), jaxnn.Activation("tanh")]),
]
WRAPPERS = [
    lambda layer: layer,
    jaxnn.Residual,
    jaxnn.Remat,
    lambda layer: jaxnn.Repeat(layer, 2),
    lambda layer: jaxnn.Ensemble(layer, 2),
    lambda layer: jaxnn.Sequential([jaxnn.Parallel([layer, layer]), jaxnn.Dense(8, 4)]),
]


def advance_in_segments(model, params, values, cuts):
    """Runs `advance` on one segment at a time. `cuts[row]` has that row's segment bounds."""
    y, carry, rows = jnp.zeros_like(values), None, np.arange(len(values))[:, None]
    for starts, ends in itertools.pairwise(cuts.T):
        steps = starts[:, None] + np.arange(max(1, (ends - starts).max()))
        segment = values[rows, steps.clip(max=TIME - 1)]
        if (cuts != cuts[0]).any():
            segment = jaxnn.Padded(segment, ends - starts)
        outputs, carry = jaxnn.advance(model, params, segment, carry, room=TIME)
        assert all(len(leaf) == len(values) for leaf in jax.tree.leaves(carry))
        y = y.at[rows, steps].add(outputs, mode="drop")
    return y


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_segments_match_the_entire_sequence_in_value_and_gradient(seed):
    rng = np.random.default_rng(seed)
    layers = [LAYERS[seed // 2], LAYERS[rng.integers(len(LAYERS))]]
    model = jaxnn.Sequential([WRAPPERS[rng.integers(len(WRAPPERS))](layer) for layer in layers])
    params, (values, cotangent) = (
        random_params(model),
        rng.normal(size=(2, 3, TIME, 4)).astype("f4"),
    )
    is_padded = seed % 2 == 1
    if is_padded:
        cuts = np.sort(np.pad(rng.integers(TIME + 1, size=(3, 3)), [(0, 0), (1, 0)]))
    else:
        cuts = np.tile([0, *np.sort(rng.choice(range(1, TIME), 2, replace=False)), TIME], (3, 1))

    def full_pass(params, values):
        return model.apply(params, jaxnn.Padded(values, cuts[:, -1]) if is_padded else values)

    def value_and_gradient(function):
        y, vjp = jax.vjp(function, params, values)
        return y, vjp(cotangent)

    found = jax.jit(
        lambda: value_and_gradient(lambda p, v: advance_in_segments(model, p, v, cuts))
    )()
    close(found, jax.jit(lambda: value_and_gradient(full_pass))(), rtol=2e-4, atol=2e-4)


@pytest.mark.slow
def test_rows_of_a_carry_are_reordered_and_restarted_by_tree_map(rng):
    model = jaxnn.Sequential(LAYERS[:8])
    params, x = random_params(model), rng.normal(size=(2, 6, 4))
    _, carry = jaxnn.advance(model, params, x[:, :3], room=6)
    carry = jax.tree.map(lambda a: jnp.stack([a[1], jnp.zeros_like(a[0])]), carry)
    y, _ = jaxnn.advance(model, params, x[::-1, 3:], carry)
    close(y[0], model.apply(params, x)[1, 3:], atol=1e-4)
    close(y[1], model.apply(params, x[:, 3:])[0], atol=1e-4)


def test_a_handmade_carry_starts_a_recurrent_layer(rng):
    model = jaxnn.Sequential({"norm": jaxnn.RMSNorm(4), "cell": jaxnn.GRU(4, 4)})
    params, x = random_params(model), rng.normal(size=(2, 6, 4))
    full_pass = model.apply(params, x)
    carry = {"norm": None, "cell": {"hidden": full_pass[:, 2]}}
    close(jaxnn.advance(model, params, x[:, 3:], carry)[0], full_pass[:, 3:], atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (RunningSum(), {}, r"Traits\(stepwise=True\).*advance of its own"),
        (jaxnn.GRU(4, 4, reverse=True), {}, "not causal"),
        (jaxnn.Attention(4, 2), {"room": 9}, "not causal"),
        (jaxnn.Conv(4, 4, (3,)), {}, "not causal"),
        (jaxnn.Attention(4, 2, causal=True), {}, "needs room="),
        (jaxnn.Attention(4, 2, causal=True), {"room": 5}, "room=5"),
        (jaxnn.PositionEmbedding(5, 4), {}, "max_length=5"),
        (jaxnn.BatchNorm(4), {"training": True}, "statistics"),
    ],
)
def test_a_layer_that_cannot_run_in_segments_raises(layer, options, message):
    params, x, carry = random_params(layer), np.ones((2, 3, 4)), None
    with pytest.raises(ValueError, match=message):
        for _ in range(2):
            _, carry = jaxnn.advance(layer, params, x, carry, state=layer.init_state(), **options)


def test_a_layer_that_mixes_time_steps_raises_under_jit_too():
    with pytest.raises(ValueError, match="advance of its own"):
        jax.jit(lambda x: jaxnn.advance(RunningSum(), {}, x))(np.ones((2, 3, 2)))


def test_training_turns_dropout_on():
    y, _ = jaxnn.advance(jaxnn.Dropout(0.5), {}, np.ones((2, 9, 4)), key=KEY, training=True)
    assert set(np.unique(y)) == {0, 2}


def test_a_custom_advance_method_decodes_one_step_at_a_time():
    lengths = []

    class Spy(CarriedSum):
        def forward(self, params, state, x, context):
            return x.cumsum(axis=1), state

        def traits(self):
            return jaxnn.Traits()

        def advance(self, params, state, carry, x, context):
            jax.debug.callback(lambda x: lengths.append(x.shape[1]), x)
            return super().advance(params, state, carry, x, context)

    model = jaxnn.Sequential([jaxnn.Embedding(5, 4), Spy(), jaxnn.Dense(4, 5)])
    params = random_params(model)
    text = jaxnn.generate(model, params, [[1, 2, 3]], steps=20).values
    assert (model.apply(params, text)[0, 2:-1].argmax(-1) == text[0, 3:]).all()
    lengths.clear()
    jax.block_until_ready(jaxnn.generate(model, params, [[1, 2, 3]], steps=20))
    assert sum(lengths) == 22


class Translator(jaxnn.Composite):
    def parts(self):
        return {
            "encode": jaxnn.Sequential([jaxnn.Embedding(5, 4), jaxnn.GRU(4, 4, reverse=True)]),
            "decode": jaxnn.Sequential([jaxnn.Embedding(5, 4), jaxnn.GRU(4, 4)]),
            "cross": jaxnn.Attention(4, 2),
            "head": jaxnn.Dense(4, 5),
        }

    def call(self, run, x):
        memory, h = run.once("encode", x["source"]), run("decode", x["ids"])
        return run("head", h + run("cross", {"query": h, "memory": memory}))


@pytest.mark.slow
def test_an_encoder_decoder_generates_the_text_of_full_passes():
    model, source = Translator(), jaxnn.pad([[1, 2, 3, 4], [4], [2, 2]])
    params = jax.tree.map(lambda a: 2 * a, random_params(model, seed=4))
    text = jaxnn.generate(model, params, [[0], [1], [2]], steps=4, given={"source": source})
    logits = model.apply(params, {"source": source, "ids": text})
    assert (logits[:, :-1].argmax(-1) == text.values[:, 1:]).all()
    assert len({tuple(row) for row in text.values.tolist()}) > 1


def test_a_huge_negative_logit_does_not_hide_wrong_positions_from_verification():
    class OwnPositions(jaxnn.Composite):
        def parts(self):
            return {"embed": jaxnn.Embedding(5, 5)}

        def call(self, run, x):
            favourite = jax.nn.one_hot(jnp.arange(x.shape[1]) % 4, 5)[None]
            return (run("embed", x) + 9 * favourite).at[..., 4].set(-1e9)

    with pytest.warns(UserWarning, match="recomputes"):
        text = jaxnn.generate(OwnPositions(), random_params(OwnPositions()), [[1, 1]], steps=4)
    assert text.values.tolist() == [[1, 1, 1, 2, 3, 0]]


@pytest.mark.slow
@pytest.mark.optimized
def test_no_logits_are_computed_for_a_prompt_before_its_last_token():
    model = jaxnn.transformer(50_000, 8, 1, 2)
    decode = jax.jit(lambda p, ids: jaxnn.generate(model, p, ids, steps=2))
    executable = decode.lower(jax.eval_shape(model.init, KEY), np.zeros((4, 512), "i4")).compile()
    assert executable.memory_analysis().temp_size_in_bytes < 4 * 512 * 50_000 * 4 / 10


class Echo(jaxnn.Layer):
    """Adds the input from 7 time steps ago, which a trial on a short sequence would not reveal."""

    def forward(self, params, state, x, context):
        return x.at[:, 7:].add(x[:, :-7]), state


UNPROVEN = {
    "echo": Echo(),
    "mixes only long sequences": Formula(lambda x: x if x.shape[1] < 100 else x.cumsum(axis=1)),
    "counts positions from zero": Formula(lambda x: x + jnp.arange(x.shape[1])[None, :, None]),
    "adds only the first position": wired(lambda run, x: x + run.position[:, None, None]),
    "uses the length": wired(lambda run, x: x / x.shape[1]),
    "mixes before a sublayer": wired(lambda run, x: run("a", x[:, ::-1]), a=jaxnn.Dense(4, 4)),
    "mixes after a sublayer": wired(lambda run, x: run("a", x).cumsum(axis=1), a=jaxnn.Dense(4, 4)),
    "run.once on a segment": wired(lambda run, x: run.once("a", x), a=jaxnn.Dense(4, 4)),
}


@pytest.mark.parametrize("name", UNPROVEN)
def test_code_not_proven_independent_across_time_steps_raises_at_any_length(name):
    model = UNPROVEN[name]
    with pytest.raises(ValueError, match=r"Traits\(stepwise=True\)"):
        jaxnn.advance(model, random_params(model), np.ones((2, 3, 4)))


def test_a_scalar_in_a_dict_passes_through_a_repeat(rng):
    block = wired(
        lambda run, x: {"aux": x["aux"] + 1, "h": run("mix", x["h"])},
        mix=jaxnn.Attention(4, 2, causal=True),
    )
    model = wired(
        lambda run, x: run("blocks", {"aux": jnp.zeros(()), "h": x})["h"],
        blocks=jaxnn.Repeat(block, 2),
    )
    params, x = random_params(model), rng.normal(size=(2, 5, 4))
    _, carry = jaxnn.advance(model, params, x[:, :3], room=5)
    close(
        jaxnn.advance(model, params, x[:, 3:], carry)[0], model.apply(params, x)[:, 3:], atol=1e-5
    )


@pytest.mark.parametrize("ids", [np.ones((2, 6), int), jaxnn.pad([[1] * 6, [2]])])
def test_a_first_segment_longer_than_room_raises(ids):
    model = jaxnn.transformer(3, 4, 2, 2)
    with pytest.raises(ValueError, match="room=5"):
        jaxnn.advance(model, random_params(model), ids, room=5)
