"""Compares training with a NumPy loop, in cases that together cover every pair of options."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy.special import log_softmax

import jaxnn
from jaxnn import Activation, Composite, Dense, Frozen, Layer, Remat, Sequential
from jaxnn._backend import tuning
from jaxnn._training import streams
from tests.support import KEY, close, random_params, sequences, shuffle

ROWS, BATCH, EPOCHS = 14, 4, 3
FACTORS = {
    "entry_point": ["fit", "fit_batches", "sweep"],
    "data": ["array", "dict", "Padded"],
    "resume": [None, "checkpoint", "TrainState"],
    **{name: [False, True] for name in ("frozen", "weights", "terms", "ema", "micro", "augment")},
    **{
        name: [False, True] for name in ("drop_last", "patience", "track", "after_step", "on_epoch")
    },
    "mesh": [None, "rows", "sharded"],
    "memory": [None, "host", "in place"],
}


def cover_all_pairs(rng):
    """Yields cases, chosen greedily, until every pair of values in `FACTORS` has occurred."""

    def pairs(case):
        return set(itertools.combinations(case.items(), 2))

    def random_case():
        return {name: values[rng.integers(len(values))] for name, values in FACTORS.items()}

    uncovered = set().union(*(pairs(random_case()) for _ in range(500)))
    while uncovered:
        best = max(
            (random_case() for _ in range(300)), key=lambda case: len(pairs(case) & uncovered)
        )
        uncovered -= pairs(best)
        yield best


class SumOfInputs(Composite):
    inner: Layer

    def parts(self):
        return {"inner": self.inner}

    def call(self, run, x):
        return run("inner", x["a"] + x["b"])


def loss_with_terms(logits, labels):
    return {"loss": jaxnn.softmax_cross_entropy(logits, labels), "top": logits.max(axis=-1)}


def augment(key, x, y):
    return jax.tree.map(lambda a: a / 2 if a.dtype.kind == "f" else a, x), 2 - y


def track(train_state, grads, updates):
    return {"grad_norm": sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(grads))}


def after_step(params, step):
    """Shrinks all the params, including the frozen ones."""
    return jax.tree.map(lambda leaf: leaf * (1 - 0.05 / step), params)


def make_optimizer(learning_rate):
    return optax.chain(optax.add_decayed_weights(0.1), optax.sgd(learning_rate, momentum=0.5))


OPTIMIZER = make_optimizer(0.1)


def losses_and_gradients(params, x, y, factors):
    """Returns the losses and gradients of Dense, tanh and Dense, by the chain rule in float64."""
    first, _, last = params
    hidden = np.tanh(x @ first["weight"] + first["bias"])
    logs = log_softmax(hidden @ last["weight"] + last["bias"], axis=-1)
    logit_grads = (np.exp(logs) - np.eye(3)[y]) * factors[:, None]
    hidden_grads = logit_grads @ last["weight"].T * (1 - hidden**2)
    grads = [
        {"weight": a.T @ b, "bias": b.sum(axis=0)}
        for a, b in ((x, hidden_grads), (hidden, logit_grads))
    ]
    return -logs[np.arange(len(y)), y], [grads[0], {}, grads[1]]


def manual_loop(case, params, x, y, w, row_of, orders):
    """Trains in NumPy, and returns the result's params, the last params and the history.

    `x`, `y` and `w` have one item per time step that is not padding. `row_of` gives each item's
    row, and `orders` gives the order of the rows in each epoch.
    """
    params, seen, history = jax.tree.map(np.float64, params), np.zeros(2), []
    momentum, params_per_step = jax.tree.map(np.zeros_like, params), []
    for epoch, order in enumerate(orders):
        if epoch == 0 or (epoch == 1 and case["resume"] == "TrainState"):
            history, params_per_epoch = [], []
        totals, grad_norms = np.zeros(2), []
        for start in range(0, ROWS - (ROWS % BATCH if case["drop_last"] else 0), BATCH):
            in_batch = np.isin(row_of, order[start : start + BATCH]) & (w > 0)
            if not in_batch.any():
                continue
            seen += w[in_batch].sum(), in_batch.sum()
            mean_weight = (
                seen[0] / seen[1] if case["entry_point"] == "fit_batches" else w[w > 0].mean()
            )
            batch = (
                (x[in_batch] / 2, 2 - y[in_batch])
                if case["augment"]
                else (x[in_batch], y[in_batch])
            )
            losses, grads = losses_and_gradients(
                params, *batch, w[in_batch] / in_batch.sum() / mean_weight
            )
            totals += losses @ w[in_batch], w[in_batch].sum()
            momentum = jax.tree.map(lambda m, g, p: m / 2 + g + p / 10, momentum, grads, params)
            moved = jax.tree.map(lambda p, m: p - m / 10, params, momentum)
            params = [params[0] if case["frozen"] else moved[0], {}, moved[2]]
            grad_norms.append(
                sum(np.square(g).sum() for g in jax.tree.leaves(grads[case["frozen"] :]))
            )
            if case["after_step"]:
                params = jax.tree.map(lambda p: p * (1 - 0.05 / (len(params_per_step) + 1)), params)
            params_per_step.append(params)
        ema_weights = (0.8 if case["ema"] else 0.0) ** np.arange(len(params_per_step))[::-1]
        params_per_epoch.append(
            jax.tree.map(lambda *leaves, s=ema_weights: np.average(leaves, 0, s), *params_per_step)
        )
        if case["frozen"]:  # Frozen params are not averaged.
            params_per_epoch[-1][0] = params[0]
        held_out = losses_and_gradients(params_per_epoch[-1], x, y, w)[0].mean()
        history.append([totals[0] / totals[1], held_out, np.mean(grad_norms)])
    history = np.array(history).T
    return params_per_epoch[history[1].argmin() if case["patience"] else -1], params, history


@pytest.mark.parametrize(
    "case",
    list(cover_all_pairs(np.random.default_rng(0))),
    ids=lambda case: "-".join(k if v is True else v for k, v in case.items() if v),
)
@pytest.mark.slow
def test_each_pair_of_options_matches_a_numpy_loop(case, rng, tmp_path, monkeypatch):
    if case["memory"] == "host":
        monkeypatch.setattr(tuning, "max_dataset_bytes_on_device", lambda free: 0)
        monkeypatch.setattr(tuning, "PIECE_ELEMENTS", 200)
    monkeypatch.setattr(tuning, "IN_PLACE_BYTES", 0 if case["memory"] == "in place" else 2**20)
    model = Sequential(
        [(Frozen if case["frozen"] else Remat)(Dense(3, 4)), Activation("tanh"), Dense(4, 3)]
    )
    params = start = random_params(model)
    x, y = rng.normal(size=(ROWS, 3)).astype("f4"), rng.integers(3, size=ROWS)
    w = rng.lognormal(size=ROWS) * (rng.random(ROWS) > 0.3) if case["weights"] else np.ones(ROWS)
    flat = x, y, w, np.arange(ROWS)
    if case["data"] == "dict":
        model, start, x = SumOfInputs(model), {"inner": params}, {"a": x / 4, "b": 3 * x / 4}
    elif case["data"] == "Padded":
        x, y = sequences(rng.integers(4, size=ROWS), time=3), rng.integers(3, size=(ROWS, 3))
        flat = x.values[x.real_steps], y[x.real_steps], *(a.repeat(x.lengths) for a in flat[2:])
    mesh, partial_results = (
        Mesh(np.array(jax.devices("cpu")[:3]), ("rows",)) if case["mesh"] else None,
        [],
    )
    if case["mesh"] == "sharded":
        rules = {"0/weight": PartitionSpec("rows"), "2/weight": PartitionSpec(None, "rows")}
        start = jax.device_put(start, jaxnn.shardings(model, mesh, rules))
    options = {
        "track": track if case["track"] else None,
        "after_step": after_step if case["after_step"] else None,
        "on_epoch": partial_results.append if case["on_epoch"] else None,
        "key": KEY,
        "loss": loss_with_terms if case["terms"] else None,
        "validation": (x, y),
        "ema": 0.8 if case["ema"] else None,
        "micro_batch_size": 3 if case["micro"] else None,
        "augment": augment if case["augment"] else None,
        "drop_last": case["drop_last"],
        "patience": 9 if case["patience"] else None,
        "mesh": mesh,
        "checkpoint": tmp_path / "run" if case["resume"] == "checkpoint" else None,
    }
    data, key = (x, y, w if case["weights"] else None), KEY
    if case["entry_point"] == "fit_batches":
        stream = [
            jax.tree.map(lambda a, i=i: a[i : i + BATCH], data) for i in range(0, ROWS, BATCH)
        ]
        train = partial(jaxnn.fit_batches, model, batches=stream, optimizer=OPTIMIZER, **options)
    else:
        options |= {"x": x, "y": y, "weights": data[2], "batch_size": BATCH}
        train = partial(jaxnn.fit, model, optimizer=OPTIMIZER, **options)
    if case["entry_point"] == "sweep":
        grid, key = (
            {"learning_rate": [0.3, 0.1]},
            jax.random.fold_in(jax.random.fold_in(KEY, streams.REPEAT), 0),
        )
        train = partial(jaxnn.sweep, model, make_optimizer=make_optimizer, grid=grid, **options)
    earlier = train(params=start, epochs=1) if case["resume"] else None
    continues = case["resume"] == "TrainState"
    run = train(params=earlier.train_state if continues else start, epochs=EPOCHS - continues)
    run = run.run(1)[1] if case["entry_point"] == "sweep" else run
    orders = [np.arange(ROWS)] * EPOCHS
    if case["entry_point"] != "fit_batches":
        keys = (
            jax.random.fold_in(jax.random.fold_in(key, streams.SHUFFLE), e) for e in range(EPOCHS)
        )
        orders = [np.asarray(shuffle(epoch_key, orders[0], ROWS)) for epoch_key in keys]
    found = run.params, run.train_state.params, [run.history["loss"], run.history["val_loss"]]
    expected = manual_loop(case, params, *flat, orders)
    close(jax.tree.leaves(found), [*jax.tree.leaves(expected[:2]), *expected[2][:2]], atol=2e-5)
    if case["track"]:
        close(run.history["grad_norm"], expected[2][2], rtol=1e-4)
    if case["on_epoch"]:
        results = [
            result.run(1)[1] if case["entry_point"] == "sweep" else result
            for result in partial_results
        ]
        assert [result.epochs_run for result in results] == ([1, 1, 2] if continues else [1, 2, 3])
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results[0].params))
        close(results[-1].params, run.params)
    if case["mesh"] == "sharded" and len(jax.devices("cpu")) > 1:
        trees = run.params, run.train_state.params, run.train_state.opt_state
        matrices = [leaf for leaf in jax.tree.leaves(trees) if leaf.ndim == 2]
        assert all(leaf.addressable_shards[0].data.size == 4 for leaf in matrices)
    assert ("val_top" in run.history) == case["terms"]
