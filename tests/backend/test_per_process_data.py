"""Tests `per_process=True`, where each process loads only its own shard of every batch.

Two real processes train a sharded transformer. Each runs this file as a script.
"""

import json
import signal
import socket
import sys
import time

import jax
import numpy as np
import optax
import pytest

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )

import jaxnn
from tests.support import KEY, close, output_of, random_params, start_python

MODEL, OPTIMIZER = jaxnn.transformer(64, 32, 1, 2, dropout=0.1), optax.sgd(0.1, momentum=0.5)
PARAMS = jax.tree.map(lambda leaf: leaf / 4, random_params(MODEL))


def make_loader(process):
    """Returns a loader of one process's half of each batch, or for None, of the full batches."""

    def batches(epoch):
        for rows in (8, 8, 6):  # The last batch does not divide evenly over the devices.
            ids = np.random.default_rng([epoch, rows]).integers(64, size=(rows, 5))
            ids = ids if process is None else np.split(ids, 2)[process]
            yield ids[:, :-1], ids[:, 1:]

    return batches


def train(params, batches, **options):
    options |= {"key": KEY, "epochs": 4, "optimizer": OPTIMIZER, "ema": 0.5}
    return jaxnn.fit_batches(MODEL, params, batches, **options)


def summarize(run):
    """Returns the history and the L1 norm of each param, as JSON data."""
    norms = jax.jit(lambda params: [abs(leaf).sum() for leaf in jax.tree.leaves(params)])(
        run.params
    )
    return jax.tree.map(lambda a: np.asarray(a).tolist(), [run.history, norms])


def launch(path, mode):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [start_python(__file__, address, i, path, mode, JAX_PLATFORMS="cpu") for i in range(2)]


@pytest.mark.slow
def test_killed_processes_resume_and_match_a_single_process(tmp_path):
    workers = launch(tmp_path / "run", "wait")
    try:
        while (line := workers[0].stdout.readline()) != "under way\n":
            assert line, workers[0].stderr.read()
        for worker in workers:
            worker.send_signal(signal.SIGKILL)
            worker.communicate()
        workers = launch(tmp_path / "run", "finish")
        with jax.default_device(jax.devices("cpu")[0]):
            single_process = summarize(
                train(PARAMS, make_loader(None), validation=make_loader(None))
            )
        for worker in workers:
            epochs, *result = json.loads(output_of(worker).splitlines()[-1])
            assert epochs == [2, 3]
            close(result, single_process, rtol=1e-4)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    process, mesh, epochs = jax.process_index(), jax.make_mesh((4,), ("rows",)), []
    shardings = jaxnn.shardings(MODEL, mesh)
    sharded = jax.jit(lambda: PARAMS, out_shardings=shardings)()

    def on_report(epoch, _):
        epochs.append(epoch)
        if epoch == 2 and sys.argv[4] == "wait":
            print("under way", flush=True)
            time.sleep(120)

    options = {"checkpoint": sys.argv[3], "checkpoint_every": 1, "on_report": on_report}
    run = train(
        sharded, make_loader(process), validation=make_loader(process), per_process=True, **options
    )
    assert run.params[0]["weight"].addressable_shards[0].data.size == 64 * 32 // 4
    own_batches = list(make_loader(process)(0))
    for batches, message in [
        (own_batches[: 3 - process], "process 1 has no more batches"),
        ([own_batches[0], own_batches[2 * process]], "the same shape at each step"),
        (
            [own_batches[0], (own_batches[0][0], own_batches[0][1] + 64 * process)],
            "labels|process 1 failed",
        ),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            train(sharded, batches, per_process=True)
    print(json.dumps([epochs, *summarize(run)]))
