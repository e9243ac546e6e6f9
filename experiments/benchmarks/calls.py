"""The entry points on small models, where the cost of a call shows, against the same by hand."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn
from experiments.benchmarks import common, evaluation
from experiments.benchmarks.common import Draw, Works, compare, drawing
from experiments.benchmarks.peers import ADAM

KEY, BATCH, STEPS = jax.random.key(0), 32, 2048
forward = jax.jit(common.plain_forward)


def _tiny_network(draw: Draw) -> list[int]:
    return [draw(2, 20), *[draw(4, 64)] * draw(1, 2), draw(2, 8)]


@jax.jit
def _with_top_2(params: Any, x: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
    logits = common.plain_forward(params, x)
    own, is_lower = (
        jnp.take_along_axis(logits, y[:, None], 1),
        np.arange(len(logits.T)) < y[:, None],
    )
    rank = ((logits > own) | ((logits == own) & is_lower)).sum(
        axis=1
    )  # Ties go to the lower class.
    return evaluation.baseline(params, x, y) | {"top_2_accuracy": (rank < 2).mean()}


def _inference(draw: Draw, rows: int) -> Iterator[Works]:
    for _ in range(4):
        sizes = _tiny_network(draw)
        model, params, *on_device = common.problem(sizes, rows)
        on_host = np.array(on_device[0]), np.array(on_device[1], np.int64)
        with_metrics = partial(jaxnn.evaluate, model, metrics=["accuracy", "top_2_accuracy"])
        for place, (x, y) in {"device": on_device, "NumPy": on_host}.items():
            for name, ours, by_hand, data in [
                ("`apply`", model.apply, forward, [x]),
                ("`predict`", partial(jaxnn.predict, model), forward, [x]),
                ("`evaluate`", partial(jaxnn.evaluate, model), evaluation.baseline, [x, y]),
                ("`evaluate` with `metrics=`", with_metrics, _with_top_2, [x, y]),
            ]:
                works = partial(ours, params, *data), partial(by_hand, params, *data)
                common.assert_close(*(work() for work in works))
                yield f"{name}, {place} arrays", *works


def inference(seed: int) -> None:
    for rows in (300, 3000):
        print(f"\n{rows:,} rows, against the same under `jit`\n")
        compare(_inference(drawing(seed), rows))


@jax.jit
def _step(params: Any, opt_state: Any, x: jax.Array, y: jax.Array) -> Any:
    loss, grads = jax.value_and_grad(common.plain_loss)(params, x, y)
    updates, opt_state = ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def _loop(params: Any, batches: list[Any]) -> Any:
    opt_state = ADAM.init(params)
    for batch in batches:
        params, opt_state, _ = _step(params, opt_state, *batch)
    return params


def _train_steps(model: jaxnn.Layer, params: Any, batches: list[Any]) -> Any:
    state = jaxnn.init_train_state(model, params, ADAM, key=KEY)
    for batch in batches:
        state, _ = jaxnn.train_step(model, ADAM, state, *batch)
    return state.params


def _fit(function: Callable[..., jaxnn.FitResult], *arguments: Any, **options: Any) -> Any:
    return function(*arguments, key=KEY, optimizer=ADAM, progress=False, **options).params


def _training(draw: Draw) -> Iterator[Works]:
    for _, place in itertools.product(range(3), ("NumPy", "device")):
        model, params, x, y = common.problem(_tiny_network(draw), BATCH * STEPS)
        batches = list(jaxnn.batches(np.array(x), np.array(y), batch_size=BATCH))
        batches = jax.device_put(batches) if place == "device" else batches
        by_hand = partial(_loop, params, batches)
        for name, ours in {
            "`train_step`": partial(_train_steps, model, params, batches),
            "`fit_batches`": partial(_fit, jaxnn.fit_batches, model, params, batches, epochs=1),
        }.items():
            common.assert_close(ours(), by_hand(), atol=0.05)
            yield f"{name}, {place} arrays", ours, by_hand
        options = {"steps": STEPS, "report_every": 8, "batch_size": BATCH}
        fit = partial(_fit, jaxnn.fit, model, params, x, y, **options)
        yield "`fit(steps=, report_every=8)`", fit, by_hand


def training(seed: int) -> None:
    print(f"{STEPS:,} steps on batches of {BATCH}, against a jitted step in a loop\n")
    compare(_training(drawing(seed)))
