"""The peak memory of training and loading a large model, and the overlap of a slow loader."""

import os
import tempfile
import time
from functools import partial

import jax
import numpy as np

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, race, row

KEY, WIDTH, DEPTH = jax.random.key(0), 2048, 24


def _model(frozen: bool = False) -> jaxnn.Layer:
    body = jaxnn.mlp([WIDTH] * (DEPTH + 1))
    return jaxnn.Sequential([jaxnn.Frozen(body) if frozen else body, jaxnn.Dense(WIDTH, 500)])


def _bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def growth(work: str, path: str) -> float:
    """In multiples of the params, from before they exist."""
    model, random = _model(work == "frozen"), np.random.default_rng(0)
    x, y = random.standard_normal((24, WIDTH), np.float32), random.integers(500, size=24)
    size, before = _bytes(jax.eval_shape(model.init, KEY)) / 1e6, common.reset_peak()
    if work == "load":
        jax.block_until_ready(jaxnn.load(path).params)
    else:
        params = jax.block_until_ready(model.init(KEY))
        options = {"validation": (x, y), "patience": 5} if work == "patience" else {}
        jaxnn.fit(model, params, x, y, key=KEY, epochs=3, batch_size=8, **options)
    return (common.peak_megabytes() - before) / size


def share_on_a_device() -> float:
    model, mesh = _model(), jax.make_mesh((8,), ("rows",), devices=jax.devices("cpu"))
    params = jax.jit(model.init, out_shardings=jaxnn.shardings(model, mesh))(jax.random.key(0))
    x, y = np.ones((8, WIDTH), np.float32), np.zeros(8, int)
    now = jaxnn.fit(model, params, x, y, key=jax.random.key(0), epochs=1).train_state
    leaves = jax.tree.leaves((now.params, now.opt_state))
    return _bytes([leaf.addressable_shards[0].data for leaf in leaves]) / _bytes(leaves)


def _overlap() -> float:
    model, params, x, y = common.problem([1024, 1024, 1024, 10], 512)
    batch = np.asarray(x), np.asarray(y)

    def train(wait: float, prefetch: bool) -> object:
        batches = (time.sleep(wait) or batch for _ in range(40))
        return jaxnn.fit_batches(
            model, params, batches, key=KEY, epochs=1, prefetch=prefetch
        ).params

    step = race({"step": partial(train, 0, False)}, 3)["step"] / 40
    times = race({str(ahead): partial(train, step, ahead) for ahead in (False, True)}, 3)
    return times["False"] / times["True"]


def training() -> None:
    header("Work", "Result")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.safetensors")
        jaxnn.save(path, _model(), _model().init(KEY))
        for work, title in {
            "fit": "`fit` with Adam, the caller's own params included",
            "patience": "The same with validation and `patience`",
            "frozen": "The same with 99% of the params frozen",
            "load": "`load` of a model file",
        }.items():
            code = f"from {__name__} import growth; print(growth({work!r}, {path!r}))"
            row(title, f"{float(common.python('-c', code)):.2f} times the params")
    code = f"import jax; jax.config.update('jax_num_cpu_devices', 8); import {__name__} as m"
    share = float(common.python("-c", f"{code}; print(m.share_on_a_device())"))
    row("Params and Adam's state on each of 8 devices", f"1/{1 / share:.2f} of the whole")
    row(
        "A loader that waits as long as a step, against `prefetch=False`",
        f"{_overlap():.2f} times as fast",
    )
