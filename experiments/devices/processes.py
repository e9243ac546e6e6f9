"""Trains and scores one model in several processes.

On one machine, this starts two CPU processes that meet on loopback:

    python experiments/devices/processes.py

On a cluster, run it once on each machine, with the address of machine 0:

    python experiments/devices/processes.py --coordinator HOST:PORT --processes 2 --index 0
"""

import argparse
import os
import socket
import subprocess
import sys

import jax
import optax

import jaxnn


def work(checkpoint: str | None) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    data_key, test_key, init_key, fit_key = jax.random.split(jax.random.key(0), 4)
    model = jaxnn.mlp([2, 64, 3])

    # To fit, every process passes the same data, params and key.
    x, y = jaxnn.datasets.spiral(data_key, samples=1000)
    options = {"optimizer": optax.adam(0.05), "epochs": 300, "checkpoint": checkpoint}
    run = jaxnn.fit(model, model.init(init_key), x, y, key=fit_key, mesh=mesh, **options)

    # To evaluate_batches, each passes its own share, and the shares need not be even.
    mine = range(jax.process_index(), 5, jax.process_count())
    batches = (jaxnn.datasets.spiral(jax.random.fold_in(test_key, i)) for i in mine)
    accuracy = jaxnn.evaluate_batches(model, run.params, batches, mesh=mesh)["accuracy"]
    print(f"process {jax.process_index()} read {len(mine)} batches; accuracy: {accuracy:.4f}")


def launch(processes: int) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--index"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([*command, str(i)], env=environment) for i in range(processes)]
    return max(abs(worker.wait()) for worker in workers)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--processes", type=int, default=2)
parser.add_argument("--coordinator", metavar="HOST:PORT")
parser.add_argument("--index", type=int, help="this process's number, from 0")
parser.add_argument("--checkpoint", metavar="FILE", help="on a file system that all can read")
options = parser.parse_args()
if options.coordinator is None:
    sys.exit(launch(options.processes))
jax.distributed.initialize(
    options.coordinator,
    options.processes,
    options.index,
    coordinator_bind_address=options.coordinator,
)
work(options.checkpoint)
