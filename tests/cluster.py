"""Treats a training job as a cluster does: ends it with signals, and starts it again.

The job is this module, run as a script in one or two processes. It prints a line at each report,
and a hash of its result at the end. At its sixth report it waits for its standard input to close,
so it cannot finish before the signal, however slow the test is.
"""

import contextlib
import functools
import gc
import hashlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

if __name__ == "__main__":
    JOB, PROCESS = json.loads(sys.argv[1]), int(sys.argv[2])
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # JAX's collectives print to the standard output.
    gc.set_threshold(50_000, 20, 100)  # Importing and tracing make many small objects.
    jax.config.update("jax_compilation_cache_dir", f"{os.environ['JAXNN_TEST_CACHE']}/cluster")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if address := JOB["address"]:
        jax.distributed.initialize(address, 2, PROCESS, coordinator_bind_address=address)

import jaxnn
from tests.support import KEY, dropout_batch_norm_model, problem, start_python

REPORTS, STEPS_PER_REPORT, WAITING_REPORT = 30, 3, 6


@contextlib.contextmanager
def start_job(processes, **job):
    """Yields the job's processes, and kills any that outlive the block."""
    job["address"] = None
    if processes > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job["address"] = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        workers = []
        for i in range(processes):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))  # A pipe could fill up.
            streams = {"stdin": subprocess.PIPE, "stderr": log}
            worker = start_python(
                "-m", "tests.cluster", json.dumps(job), i, streams=streams, JAX_PLATFORMS="cpu"
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            worker.log = log
            workers.append(worker)
        yield workers


def finish(workers):
    """Lets the job go on to its end. Returns the first process's further lines, and all errors."""
    for worker in workers:
        worker.stdin.close()
    for worker in workers:
        worker.wait(300)
        worker.log.seek(0)
    return workers[0].stdout.read().split(), "\n".join(worker.log.read() for worker in workers)


@functools.cache
def run_unbroken(data, processes):
    """Returns the hash of the job's result without any checkpoint."""
    with start_job(processes, data=data) as workers:
        lines, errors = finish(workers)
    assert len(lines) == REPORTS + 1, errors
    return lines[-1]


def check_broken_run(folder, data, store, processes):
    """Ends a job once with each signal, and asserts that it loses neither steps nor files.

    Args:
        folder: An empty folder for the checkpoint.
        data: "arrays", "sweep", "list" or "grain".
        store: "file" or "folder".
        processes: 1 or 2.
    """
    rng = random.Random(f"{data} {store} {processes}")
    job = {"data": data, "store": store, "folder": str(folder)}
    notes = [folder / "notes.txt", folder / "1" / "notes.txt", folder / "1000" / "notes.txt"]
    for note in notes:
        _write_note(note)
    reported, saved = set(), -1  # `saved` is the last report that must not be made again.
    for number in rng.sample([signal.SIGTERM, signal.SIGKILL, signal.SIGINT], 3):
        # Frequent writes make a signal land within one. SIGTERM must cause a write by itself.
        with start_job(processes, **job, writes_often=number != signal.SIGTERM) as workers:
            lines = [workers[0].stdout.readline() for _ in range(rng.randint(3, WAITING_REPORT))]
            assert all(lines), finish(workers)[1]
            time.sleep(rng.uniform(0, 0.02))  # This only varies the moment.
            for worker in workers if number == signal.SIGKILL else [rng.choice(workers)]:
                worker.send_signal(number)
            more_lines, errors = finish(workers)
        if workers[0].returncode == 0 and "Exception ignored" in errors:
            break  # Python drops a KeyboardInterrupt that is raised during garbage collection.
        # JAX aborts the second process if it notices in time that the first has gone.
        assert workers[0].returncode == -number and workers[-1].returncode, errors
        reports = list(map(int, lines + more_lines))
        assert reports[0] > saved
        reported.update(reports)
        # SIGKILL may come before the last report's write, and within the one before it.
        saved = reports[-3] if number == signal.SIGKILL else reports[-1]
    with start_job(processes, **job) as workers:
        lines, errors = finish(workers)
    assert not any(worker.returncode for worker in workers), errors
    *reports, result = lines
    assert result == run_unbroken(data, processes)
    assert all(int(report) > saved for report in reports)
    notes += [_get_sample_path(folder, report) for report in reported if report % 2]
    assert all(note.read_text() == "mine" for note in notes)
    assert not list(folder.glob(".jaxnn*")) and len(list(folder.glob("*/tensors"))) <= 2


def _write_note(path):
    if not (path.exists() and path.read_text()):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")


def _get_sample_path(folder, report):
    return Path(folder, str((report + 1) * STEPS_PER_REPORT), "sample.txt")


def _train(job, process):
    model, params, x, y = problem(model=dropout_batch_norm_model(), rows=56)
    mesh = None
    if job["address"]:
        devices = [jax.local_devices(process_index=i)[0] for i in range(2)]
        mesh = jax.sharding.Mesh(np.array(devices), ("rows",))
    seen = []

    def on_report(report, _):
        if "folder" in job and report % 2:
            _write_note(_get_sample_path(job["folder"], report))
        print(report, flush=True)
        seen.append(report)
        if len(seen) == WAITING_REPORT:
            sys.stdin.read()

    options = {"key": KEY, "mesh": mesh, "on_report": None if process else on_report, "ema": 0.5}
    if "folder" in job:
        is_file, folder = job["store"] == "file", Path(job["folder"])
        options["checkpoint"] = folder / "run" if is_file else jaxnn.CheckpointFolder(folder)
        if job.get("writes_often"):
            options["checkpoint_every"] = 1 if job["data"] == "sweep" else STEPS_PER_REPORT
    if job["data"] == "sweep":
        return jaxnn.sweep(model, x, y, epochs=REPORTS, batch_size=14, folds=2, **options)
    options |= {"steps": REPORTS * STEPS_PER_REPORT, "report_every": STEPS_PER_REPORT}
    options |= {"optimizer": optax.adam(0.01), "validation": (x[:8], y[:8]), "patience": 99}
    if job["data"] == "arrays":
        return jaxnn.fit(model, params, x, y, batch_size=8, **options)
    if job["data"] == "list":
        batches = [(x[i : i + 8], y[i : i + 8]) for i in range(0, 56, 8)]
        return jaxnn.fit_batches(model, params, batches, **options)

    import grain

    rows = grain.MapDataset.range(56).shuffle(seed=0)[process :: jax.process_count()].repeat()
    loader = rows.map(lambda i: (x[i], y[i])).batch(4).to_iter_dataset(grain.ReadOptions(2, 4))
    return jaxnn.fit_batches(model, params, loader, per_process=mesh is not None, **options)


def _hash_result(run):
    sha = hashlib.sha256()
    for leaf in jax.tree.leaves((run.params, run.state, run.history, run.train_state)):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        sha.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
    return sha.hexdigest()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    if JOB.get("is_signalled_between_calls"):
        _train(JOB | {"folder": JOB["folder"] + "/first"}, PROCESS)
        if PROCESS:
            signal.raise_signal(signal.SIGTERM)
    print(_hash_result(_train(JOB, PROCESS)), flush=True)
