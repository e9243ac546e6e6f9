"""`fit` and `sweep` against training written by hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxnn
from experiments.benchmarks import common, peers
from experiments.benchmarks.common import header, problem, race, ratio, row, title

# Sizes, rows, batch size and epochs.
CASES = [
    ([2, 64, 3], 300, 300, 3000),
    ([20, 64, 64, 5], 32_768, 32, 4),
    ([784, 128, 128, 10], 16_384, 128, 4),
]
OTHERS = ["loop", "torch", "scan", "sklearn"]


def fit(model: Any, params: Any, x: Any, y: Any, batch: int, epochs: int) -> float:
    options = {"optimizer": peers.ADAM, "batch_size": batch, "progress": False}
    run = jaxnn.fit(model, params, x, y, key=jax.random.key(0), epochs=epochs, **options)
    return run.history["loss"][-1]


def contestants(sizes: list[int], rows: int, *length: int) -> dict[str, Callable[[], Any]]:
    model, *data = problem(sizes, rows)
    works = {
        "jaxnn": partial(fit, model, *data, *length),
        "loop": partial(peers.python_loop, *data, *length),
        "scan": partial(peers.scan, *data, *length),
    }
    if peer := common.to_torch(*data):
        works["torch"] = partial(peers.pytorch, *peer, *length)
    if common.optional("sklearn"):
        works["sklearn"] = partial(peers.scikit_learn, sizes, *data[1:], *length)
    return works


def speed() -> None:
    others = "vs jitted step", "vs PyTorch", "vs scan", "vs scikit-learn"
    header("Network", "Batch", "Steps", "jaxnn µs a step", *others, "First fit s")
    for sizes, rows, batch, epochs in CASES:
        works = contestants(sizes, rows, batch, epochs)
        first = common.seconds(works["jaxnn"])
        expected = works["loop"]()
        for name, work in works.items():
            # Shuffles differ between contestants, and scikit-learn draws its own weights.
            tolerance = 0.2 if name == "sklearn" else 0.002 if batch == rows else 0.03
            np.testing.assert_allclose(work(), expected, atol=tolerance, err_msg=name)
        times, steps = race(works, rounds=5), epochs * rows // batch
        ratios = (ratio(times, name) for name in OTHERS)
        step = f"{times['jaxnn'] / steps * 1e6:.0f}"
        row(title(sizes), batch, f"{steps:,}", step, *ratios, f"{first:.2f}")


def sweep() -> None:
    model, params, x, y = problem([2, 64, 3], 300)
    rates, epochs = np.geomspace(1e-4, 1e-2, 32), 500
    stacked = jax.tree.map(lambda leaf: leaf[None].repeat(len(rates), axis=0), params)

    def ours() -> np.ndarray:
        options = {"grid": {"learning_rate": rates}, "params": params, "progress": False}
        runs = jaxnn.sweep(model, x, y, key=jax.random.key(0), epochs=epochs, **options)
        return runs.history["loss"][:, -1]

    works = {"jaxnn": ours, "vmap": partial(peers.vmap_over_scan, stacked, rates, x, y, epochs)}
    np.testing.assert_allclose(works["jaxnn"](), works["vmap"](), atol=2e-3)
    times = race(works, rounds=7)
    header("Work", "jaxnn s", "vs vmap over scan")
    row(f"32 runs of 2-64-3, {epochs} epochs", f"{times['jaxnn']:.2f}", ratio(times, "vmap"))
