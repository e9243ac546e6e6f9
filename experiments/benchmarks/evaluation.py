"""`evaluate` against `jax.jit` of the plain forward pass, and against eager PyTorch."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, problem, race, ratio, row, title

# The last three are shapes that the tuning was not aimed at.
CASES = [
    ([2, 4, 4, 3], 1_000_000),
    ([2, 64, 3], 1_000_000),
    ([20, 64, 64, 5], 1_000_000),
    ([784, 128, 128, 10], 60_000),
    ([3, 12, 2], 777_777),
    ([10, 24, 24, 7], 400_000),
    ([100, 300, 50], 50_000),
]


@jax.jit
def baseline(params: Any, x: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
    logits = common.plain_forward(params, x)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return {"loss": loss, "accuracy": (logits.argmax(axis=-1) == y).mean()}


def torch_scores(torch: Any, network: Any, x: Any, y: Any) -> dict[str, float]:
    with torch.inference_mode():
        logits = network(x)
        loss = torch.nn.functional.cross_entropy(logits, y)
        return {"loss": loss.item(), "accuracy": (logits.argmax(-1) == y).float().mean().item()}


def speed() -> None:
    rate = common.matmul_rate()
    print(f"A 2048 x 2048 matmul runs at {rate / 1e9:.0f} GFLOP/s.\n")
    compiling = "Compile s: jaxnn, JAX"
    header("Network", "Rows", "jaxnn ms", "vs JAX", "vs PyTorch", "Matmul rate", compiling)
    for sizes, rows in CASES:
        model, params, x, y = problem(sizes, rows)
        works = {
            "jaxnn": partial(jaxnn.evaluate, model, params, x, y),
            "jax": partial(baseline, params, x, y),
        }
        first = {name: common.seconds(work) for name, work in works.items()}
        if peer := common.to_torch(params, x, y):
            works["torch"] = partial(torch_scores, *peer)
        for work in works.values():
            for name, figure in work().items():
                np.testing.assert_allclose(figure, works["jax"]()[name], rtol=1e-3, atol=1e-4)
        times = race(works, rounds=11, calls=max(1, 100_000 // rows))
        share = common.matmul_flops(sizes, rows) / times["jaxnn"] / rate
        compiled = ", ".join(f"{first[name] - times[name]:.2f}" for name in first)
        figures = f"{times['jaxnn'] * 1e3:.3g}", ratio(times, "jax"), ratio(times, "torch")
        row(title(sizes), f"{rows:,}", *figures, f"{share:.0%}", compiled)


def metrics() -> None:
    default = partial(jaxnn.evaluate, *problem([20, 64, 64, 5], 250_000))
    more = partial(
        default, metrics=["accuracy", "confusion_matrix", "macro_f1", "calibration_error"]
    )
    np.testing.assert_allclose(
        more()["confusion_matrix"].trace() / 250_000, default()["accuracy"], 1e-5
    )
    times = race({"default": default, "more": more}, rounds=15)
    print(f"Three more metrics take {times['more'] / times['default']:.2f} times as long.")


def memory() -> None:
    if sys.platform != "linux":
        return print("Memory is measured on Linux only.")
    print("Extra peak host memory in MB while scoring 2-64-3, compilation included.\n")
    header("Rows", "jaxnn, device array", "jaxnn, memmap", "JAX")
    for rows in (1_000_000, 10_000_000):
        ways = ("device", "memmap", "jax")
        row(f"{rows:,}", *(common.python("-m", __name__, way, str(rows)).strip() for way in ways))


def _measure_memory(way: str, rows: int) -> float:
    model, params, x, y = jax.block_until_ready(problem([2, 64, 3], rows))
    with tempfile.TemporaryDirectory() as folder:
        if way == "memmap":
            np.save(Path(folder, "x.npy"), np.asarray(x, np.float64))
            x, y = np.load(Path(folder, "x.npy"), mmap_mode="r"), np.asarray(y)
            x.sum()  # The file's own pages are no working memory.
        before = common.reset_peak()
        score = baseline if way == "jax" else partial(jaxnn.evaluate, model)
        jax.block_until_ready(score(params, x, y))
        return common.peak_megabytes() - before


if __name__ == "__main__":
    print(f"{_measure_memory(sys.argv[1], int(sys.argv[2])):.0f}")
