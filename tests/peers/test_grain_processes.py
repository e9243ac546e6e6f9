"""Two real processes, each with its share of a Grain data set, are killed and resume."""

import json
import os
import signal
import socket
import sys

import grain
import jax
import numpy as np
import optax

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )

import jaxnn
from tests.support import KEY, close, output_of, problem, start_python

MODEL, PARAMS, X, Y = problem((3, 512, 4), rows=48)
SGD = optax.sgd(0.05, momentum=0.5)
OPTIONS = {"key": KEY, "optimizer": SGD, "steps": 40, "report_every": 5}


def share(process, read=None):
    rows = grain.MapDataset.range(48).shuffle(seed=0)[process::2].repeat()
    rows = rows.map(lambda i: (read is None or read.append(i), X[i], Y[i])[1:]).batch(4)
    return rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def pair(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [start_python(__file__, address, i, *arguments, JAX_PLATFORMS="cpu") for i in range(2)]


def test_they_end_as_the_unbroken_run(tmp_path):
    workers = pair(tmp_path, "killed")
    try:
        for worker in workers:
            errors = worker.communicate(timeout=300)[1]
            assert worker.returncode == -signal.SIGKILL, errors
        workers = pair(tmp_path, "whole")
        found = [json.loads(output_of(worker).splitlines()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    joined = (
        jax.tree.map(lambda *two: np.concatenate(two), *both)
        for both in zip(share(0), share(1), strict=True)
    )
    with jax.default_device(jax.devices("cpu")[0]):
        whole = jaxnn.fit_batches(MODEL, PARAMS, joined, **OPTIONS)
        close(jaxnn.load_train_state(tmp_path, MODEL, SGD).params, whole.params, atol=1e-5)
    for first_step, rows_read, losses in found:
        assert first_step in (25, 30) and rows_read == 4 * (1 + 45 - first_step)
        close(np.array(losses), whole.history["loss"], atol=1e-5)


if __name__ == "__main__":
    mesh, steps, read = jax.make_mesh((4,), ("all",)), [], []

    def report(_, figures):
        steps.append(figures["step"])
        if sys.argv[4] == "killed" and figures["step"] == 30:
            os.kill(os.getpid(), signal.SIGKILL)

    run = jaxnn.fit_batches(
        MODEL,
        jax.jit(lambda: PARAMS, out_shardings=jaxnn.shardings(MODEL, mesh))(),
        share(jax.process_index(), read),
        per_process=True,
        checkpoint=jaxnn.CheckpointFolder(sys.argv[3]),
        checkpoint_every=5,
        on_report=report,
        **OPTIONS,
    )
    print(json.dumps([steps[0], len(read), run.history["loss"].tolist()]))
