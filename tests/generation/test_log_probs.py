"""Tests `log_probs` and the `LogProbs` layer against a log-softmax of the full logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

import jaxnn
from jaxnn import parts
from jaxnn._backend import tuning
from tests.support import KEY, assert_identical, close, random_params

MODEL = jaxnn.transformer(9, 8, 1, 2)
PARAMS, IDS = random_params(MODEL), jaxnn.pad([[3, 1, 4, 1, 5], [7], [2, 6, 8]])
slow = pytest.mark.slow


def reference_log_probs(model, params, ids):
    all_log_probs = jax.nn.log_softmax(model.apply(params, ids))[:, :-1]
    chosen = jnp.take_along_axis(all_log_probs, ids.values[:, 1:, None], axis=-1)[..., 0]
    return chosen * ids.real_steps[:, 1:]


def test_a_padded_row_gets_the_same_log_probs_as_without_padding():
    found = jaxnn.log_probs(MODEL, PARAMS, IDS)
    assert found.lengths.tolist() == [4, 0, 2]
    all_log_probs = log_softmax(np.float64(MODEL.apply(PARAMS, IDS.values[2:, :3])[0]), axis=-1)
    close(found.values[2], np.array([all_log_probs[0, 6], all_log_probs[1, 8], 0, 0]))


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        pytest.param(jaxnn.Sequential([MODEL, jaxnn.Activation("tanh")]), marks=slow),
        pytest.param(jaxnn.Sequential([jaxnn.Remat(MODEL), jaxnn.GRU(9, 9)]), marks=slow),
        pytest.param(parts.add_lora(MODEL, PARAMS, jaxnn.Dense, key=KEY, rank=2)[0], marks=slow),
    ],
)
@pytest.mark.slow
def test_values_and_gradients_match_when_the_head_takes_two_time_steps_at_once(model, monkeypatch):
    monkeypatch.setattr(tuning, "time_steps_per_logits_tile", lambda *_, **__: 2)
    params, factors = random_params(model), np.arange(12).reshape(3, 4)

    def value_and_grad_of_sum(scores):
        return jax.jit(jax.value_and_grad(lambda p: (scores(p) * factors).sum()))(params)

    found = value_and_grad_of_sum(lambda p: jaxnn.log_probs(model, p, IDS).values)
    close(
        found,
        value_and_grad_of_sum(lambda p: reference_log_probs(model, p, IDS)),
        rtol=1e-3,
        atol=1e-3,
    )


@slow
def test_the_logits_are_never_all_in_memory_in_either_pass():
    model, ids = jaxnn.transformer(2**15, 8, 1, 2), jax.ShapeDtypeStruct((32, 129), np.int32)
    gradient = jax.jit(jax.grad(lambda p, ids: jaxnn.log_probs(model, p, ids).sum()))
    memory = gradient.lower(jax.eval_shape(model.init, KEY), ids).compile().memory_analysis()
    logit_bytes = 32 * 128 * 2**15 * 4
    assert memory.temp_size_in_bytes < (
        logit_bytes / 3 if jax.default_backend() == "cpu" else 3 * logit_bytes
    )


@slow
def test_fit_takes_the_layer_with_pairs_of_texts_and_a_custom_loss():
    x = {"chosen": IDS, "rejected": jaxnn.pad([[3, 2], [7, 7, 1], [2, 5, 5]])}

    def loss(scores, reference):
        margin = scores["chosen"].filled(0).sum(axis=1) - scores["rejected"].filled(0).sum(axis=1)
        return -jax.nn.log_sigmoid(margin - reference)

    y, options = np.float32([1, 0, -1]), {"loss": loss, "optimizer": optax.sgd(0.1), "key": KEY}
    run = jaxnn.fit(jaxnn.LogProbs(MODEL), PARAMS, x, y, epochs=1, **options)
    gradient = jax.jit(
        jax.grad(
            lambda p: loss(
                {n: jaxnn.Padded(reference_log_probs(MODEL, p, x[n]), x[n].lengths - 1) for n in x},
                y,
            ).mean()
        )
    )(PARAMS)
    close(run.params, jax.tree.map(lambda a, g: a - 0.1 * g, PARAMS, gradient), atol=1e-4)


def test_a_final_softmax_or_an_id_out_of_range_raises():
    model = jaxnn.Sequential([MODEL, jaxnn.Activation("softmax")])
    with pytest.raises(ValueError, match="ends in a softmax"):
        jaxnn.log_probs(model, [PARAMS, {}], IDS)
    with pytest.raises(ValueError, match="9"):
        jaxnn.log_probs(MODEL, PARAMS, [[1, 9]])


def test_masked_weight_decay_skips_the_base_model_and_without_lora_does_not_copy_it():
    model, params = parts.add_lora(MODEL, PARAMS, "query", key=KEY, rank=2)
    optimizer = optax.masked(optax.adamw(0.1, weight_decay=0.5), parts.trainable(model))

    @jax.jit
    def step(params):
        gradient = jax.tree.map(jnp.zeros_like, params)
        updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    new = step(params)
    base, base_params = parts.without_lora(model, new)
    assert base == MODEL and {*map(id, jax.tree.leaves(base_params))} < {
        *map(id, jax.tree.leaves(new))
    }
    assert_identical(base_params, PARAMS)
    assert not all(map(np.array_equal, *map(jax.tree.leaves, (new, params))))
