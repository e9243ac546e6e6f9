"""Tests multi-process JAX with two real processes on localhost. Each runs this file as a script."""

import json
import socket
import sys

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
from tests.support import KEY, close, dropout_batch_norm_model, output_of, problem, start_python

SGD = optax.sgd(0.1, momentum=0.5)


def train(epochs, **options):
    model, params, x, y = problem(model=dropout_batch_norm_model())
    options |= {"optimizer": SGD, "batch_size": 14, "validation": (x[:9], y[:9])}
    return jaxnn.fit(model, params, x, y, key=KEY, epochs=epochs, **options)


def run_entry_points(mesh, own_batches, checkpoint):
    """Returns the result of each entry point, as JSON data.

    `own_batches(cut)` returns the slice of the batches that this process evaluates, where `cut` is
    the index at which the batches are split between the two processes.
    """
    model, params, x, y = problem()
    batches = [(x[i : i + 7], y[i : i + 7]) for i in range(0, 50, 7)]
    options = {"metrics": ["accuracy", "confusion_matrix"], "mesh": mesh}
    found = {
        "evaluate": jaxnn.evaluate(model, params, x, y, **options),
        "uneven": jaxnn.evaluate_batches(model, params, batches[own_batches(1)], **options),
        "one process has no batches": jaxnn.evaluate_batches(
            model, params, batches[own_batches(0)], **options
        ),
        "predict": jaxnn.predict(model, params, x, mesh=mesh),
        "fit": train(2, mesh=mesh, checkpoint=checkpoint).history,
        "sweep": jaxnn.sweep(model, x, y, key=KEY, epochs=2, repeats=3, mesh=mesh).history,
    }
    return jax.tree.map(lambda a: np.asarray(a).tolist(), found)


@pytest.mark.slow
def test_two_processes_agree_with_one_and_their_checkpoint_resumes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    path = tmp_path / "run"
    workers = [start_python(__file__, address, i, path, JAX_PLATFORMS="cpu") for i in range(2)]
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            single_process = run_entry_points(None, lambda cut: slice(None), None)
        for worker in workers:
            close(json.loads(output_of(worker).splitlines()[-1]), single_process, atol=1e-5)
    finally:
        for worker in workers:
            worker.kill()
    epochs = []
    with jax.default_device(jax.devices("cpu")[0]):  # Where the checkpoint was written.
        resumed = train(4, checkpoint=path, on_report=lambda epoch, _: epochs.append(epoch))
        close(resumed.params, train(4).params, atol=1e-5)
    assert epochs == [2, 3]


if __name__ == "__main__":
    mesh, process = jax.make_mesh((4,), ("rows",)), jax.process_index()
    results = run_entry_points(
        mesh, lambda cut: slice(cut, None) if process else slice(cut), sys.argv[3]
    )
    model, params, x, y = problem()
    with pytest.raises(ValueError if process else RuntimeError, match=r"labels|process 1 failed"):
        jaxnn.evaluate_batches(model, params, [(x, y + process)], mesh=mesh)
    print(json.dumps(results))
