"""Optimizers that differentiate the objective themselves, and what `after_step` leaves behind."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY, close

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 8, 4)).astype("f4")
MODEL = jaxnn.Dense(4, 4, use_bias=False)
PARAMS = {"weight": RANDOM.normal(size=(4, 4)).astype("f4")}
OPTIONS = {"key": KEY, "epochs": 3, "loss": jaxnn.squared_error}


def objective(params):
    return ((X @ params["weight"] - Y) ** 2).mean() + 0.1 * (params["weight"] ** 2).sum()


@pytest.mark.parametrize("micro_batch_size", [None, 3])
@pytest.mark.parametrize(
    ("optimizer", "extras"),
    [
        (optax.contrib.sophia(0.01, gamma=100.0, update_interval=2), {"obj_fn": objective}),
        (
            optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5), opaque_mode=True),
            {"grad_fn": lambda params, _: jax.grad(objective)(params)},
        ),
    ],
    ids=["sophia", "opaque sam"],
)
@pytest.mark.slow
def test_sophia_and_opaque_sam_match_a_hand_written_loop(optimizer, extras, micro_batch_size):
    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(3):
        updates, state = optimizer.update(jax.grad(objective)(params), state, params, **extras)
        params = optax.apply_updates(params, updates)
    options = {"penalty": jaxnn.l2_penalty(0.1), "micro_batch_size": micro_batch_size}
    run = jaxnn.fit(MODEL, PARAMS, X, Y, optimizer=optimizer, **options, **OPTIONS)
    close(run.params, params, rtol=1e-4)


MASK = np.arange(16).reshape(4, 4) % 2 == 0


def prune(params, step):
    return {"weight": jnp.where(MASK, params["weight"], 0)}


def test_pruned_weights_are_exactly_zero_in_the_average():
    for decay in (0.3, 0.5, 0.8, 0.9, 0.95, 0.99, 0.999):
        run = jaxnn.fit(MODEL, PARAMS, X, Y, after_step=prune, ema=decay, **OPTIONS)
        assert ((np.asarray(run.params["weight"]) != 0) == MASK).all()


def test_a_pruned_16_bit_weight_keeps_no_rounding_remainder():
    params = {"weight": PARAMS["weight"].astype(jnp.bfloat16)}
    with jax.numpy_dtype_promotion("standard"):
        run = jaxnn.fit(MODEL, params, X, Y, after_step=prune, **OPTIONS | {"epochs": 1})
    assert ((np.asarray(run.train_state.rounding["weight"]) != 0) == MASK).all()


NETWORK = jaxnn.Sequential([MODEL, jaxnn.BatchNorm(4)])


class WithTarget(jaxnn.Composite):
    """The target network of docs/training.md, at a rate of 1."""

    def parts(self):
        return {"online": NETWORK, "target": jaxnn.Frozen(NETWORK)}

    def call(self, run, x):
        outputs = {"online": run("online", x), "target": run("target", x)}
        if run.training:
            run.state["target"] = run.state["online"]
        return outputs


def test_a_target_network_with_batch_norm_equals_the_network_that_it_copies():
    agent = WithTarget()
    options = OPTIONS | {
        "state": agent.init_state(),
        "loss": lambda outputs, y: jaxnn.squared_error(outputs["online"], y),
        "after_step": lambda params, step: params | {"target": params["online"]},
    }
    run = jaxnn.fit(agent, agent.init(KEY), X + 5, Y, **options)
    outputs = agent.apply(run.params, X + 5, state=run.state)
    assert abs(run.state["target"][1]["mean"]).max() > 1
    close(outputs["target"], outputs["online"])


def test_a_schedule_free_optimizer_lets_after_step_change_only_frozen_params():
    model = jaxnn.Sequential([jaxnn.Frozen(jaxnn.Dense(1, 1)), jaxnn.Dense(1, 1)])
    optimizer = optax.contrib.schedule_free_sgd(0.1)

    def fit_and_zero(layer):
        def zero(params, _step):
            return [
                jax.tree.map(jnp.zeros_like, p) if i == layer else p for i, p in enumerate(params)
            ]

        options = {"optimizer": optimizer, "after_step": zero, "loss": jaxnn.squared_error}
        return jaxnn.fit(model, model.init(KEY), [[1.0]], [[2.0]], key=KEY, epochs=2, **options)

    assert not fit_and_zero(0).params[0]["weight"].any()
    with pytest.raises(ValueError, match="the change would be lost"):
        fit_and_zero(1)
