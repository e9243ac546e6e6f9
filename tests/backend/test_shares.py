"""Two real processes train a sharded transformer from their own shares. Each runs this file."""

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


def stream(share):
    def batches(epoch):
        for rows in (8, 8, 6):  # The last does not divide over the devices.
            ids = np.random.default_rng([epoch, rows]).integers(64, size=(rows, 5))
            ids = ids if share is None else np.split(ids, 2)[share]
            yield ids[:, :-1], ids[:, 1:]

    return batches


def train(params, batches, **options):
    options |= {"key": KEY, "epochs": 4, "optimizer": OPTIMIZER, "ema": 0.5}
    return jaxnn.fit_batches(MODEL, params, batches, **options)


def figures(run):
    sizes = jax.jit(lambda params: [abs(leaf).sum() for leaf in jax.tree.leaves(params)])(
        run.params
    )
    return jax.tree.map(lambda a: np.asarray(a).tolist(), [run.history, sizes])


def launch(path, mode):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [start_python(__file__, address, i, path, mode, JAX_PLATFORMS="cpu") for i in range(2)]


@pytest.mark.slow
def test_they_are_killed_resume_and_end_as_one_process_does(tmp_path):
    workers = launch(tmp_path / "run", "wait")
    try:
        while (line := workers[0].stdout.readline()) != "under way\n":
            assert line, workers[0].stderr.read()
        for worker in workers:
            worker.send_signal(signal.SIGKILL)
            worker.communicate()
        workers = launch(tmp_path / "run", "finish")
        with jax.default_device(jax.devices("cpu")[0]):
            alone = figures(train(PARAMS, stream(None), validation=stream(None)))
        for worker in workers:
            epochs, *result = json.loads(output_of(worker).splitlines()[-1])
            assert epochs == [2, 3]
            close(result, alone, rtol=1e-4)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    me, mesh, epochs = jax.process_index(), jax.make_mesh((4,), ("rows",)), []
    layout = jaxnn.shardings(MODEL, mesh)
    sharded = jax.jit(lambda: PARAMS, out_shardings=layout)()

    def on_report(epoch, _):
        epochs.append(epoch)
        if epoch == 2 and sys.argv[4] == "wait":
            print("under way", flush=True)
            time.sleep(120)

    options = {"checkpoint": sys.argv[3], "checkpoint_every": 1, "on_report": on_report}
    run = train(sharded, stream(me), validation=stream(me), per_process=True, **options)
    assert run.params[0]["weight"].addressable_shards[0].data.size == 64 * 32 // 4
    whole = list(stream(me)(0))
    for batches, message in [
        (whole[: 3 - me], "process 1 has no more batches"),
        ([whole[0], whole[2 * me]], "the same shape at each step"),
        ([whole[0], (whole[0][0], whole[0][1] + 64 * me)], "labels|process 1 failed"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            train(sharded, batches, per_process=True)
    print(json.dumps([epochs, *figures(run)]))
