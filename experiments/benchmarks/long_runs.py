"""What reports, checkpoints and resuming cost a run by steps."""

import statistics
import tempfile
import time

import jax
import numpy as np

import jaxnn
from experiments.benchmarks.common import header, optional, peak_megabytes, reset_peak, row

KEY = jax.random.key(0)
MODEL = jaxnn.mlp([1000, *[4096] * 6, 3000])  # 100 million params.
X, Y = np.random.default_rng(0).standard_normal((640, 1000), np.float32), np.arange(640)


def _seconds_a_step(params, report_every: int) -> float:
    """From the first batch after compiling to the last, so that reports count in full."""
    drawn = []

    def batches(_epoch):
        for start in range(0, 640, 32):
            drawn.append(time.perf_counter())
            yield X[start : start + 32], Y[start : start + 32]

    options = {"steps": 34, "report_every": report_every, "on_report": lambda *_: None}
    jaxnn.fit_batches(MODEL, params, batches, key=KEY, **options)
    return (drawn[33] - drawn[3]) / 30


def _write(params, checkpoint) -> tuple[float, float]:
    """The seconds that training waits for a write, and the memory that it adds."""
    times, memory = [], []

    def note(entry, figures):
        memory.append(peak_megabytes() if entry == 2 else reset_peak())
        times.append((time.perf_counter(), figures["seconds"]))

    options = {"report_every": 3, "checkpoint_every": 6, "checkpoint": checkpoint}
    jaxnn.fit(MODEL, params, X, Y, key=KEY, steps=9, batch_size=32, on_report=note, **options)
    # The write lies between the last two reports, and "seconds" counts the steps alone.
    return times[2][0] - times[1][0] - times[2][1], memory[2] - memory[1]


def _resuming(step: int) -> float:
    """The seconds to the first report after a checkpoint at that step."""
    model, grain = jaxnn.Dense(1, 2), optional("grain")
    rows = grain.MapDataset.range(10**6).shuffle(seed=0).map(lambda i: (X[i % 640, :1], i % 2))
    stream = rows.batch(2).to_iter_dataset(grain.ReadOptions(0, 0))
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for more in range(5):
            options = {"steps": step + more, "checkpoint": f"{folder}/run"}
            start = time.perf_counter()
            jaxnn.fit_batches(model, model.init(KEY), stream, key=KEY, **options)
            times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def costs() -> None:
    params = MODEL.init(KEY)
    header("Work", "Result")
    pairs = [[_seconds_a_step(params, every) for every in (34, 10)] for _ in range(3)]
    rate = statistics.median(once / often for once, often in pairs)
    row("Steps a second with `report_every=10`, over those with one report", f"{rate:.2f}")
    if optional("orbax"):
        with tempfile.TemporaryDirectory() as folder:
            file = _write(params, f"{folder}/file")
            shards = _write(params, jaxnn.CheckpointFolder(f"{folder}/folder"))
        size = 3 * sum(array.nbytes for array in jax.tree.leaves(params)) / 1e6
        waits = f"{shards[0] / file[0]:.2f} ({shards[0]:.2f} s and {file[0]:.2f} s)"
        row("The wait for a checkpoint in a folder, over that for a file", waits)
        added = f"{shards[1] / size:.2f}, and {file[1] / size:.2f} for a file"
        row("Memory that the write and the next steps add, over its bytes", added)
    if optional("grain"):
        early, late = _resuming(100), _resuming(100_000)
        row("Resuming a Grain stream at step 100,000, over step 100", f"{late / early:.2f}")
