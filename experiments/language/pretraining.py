"""Pretrains a language model on a text file, is killed, resumes, and ends with another schedule.

python experiments/language/pretraining.py [FILE]
"""

import os
import pathlib
import pydoc_data.topics
import signal
import subprocess
import sys
import tempfile

import jax
import numpy as np
import optax

import jaxnn

path = pathlib.Path(sys.argv[1] if sys.argv[1:] else pydoc_data.topics.__file__)
text = np.frombuffer(path.read_bytes(), np.uint8)
windows = np.random.default_rng(0).permutation(text[: len(text) // 65 * 65].reshape(-1, 65))
x, y, validation = windows[256:, :-1], windows[256:, 1:], (windows[:256, :-1], windows[:256, 1:])
model, key = jaxnn.transformer(256, 64, 2, 4, weight_init=("normal", 0.02)), jax.random.key(0)
adamw = optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, 50, 400, 1e-3))
options = {"key": key, "batch_size": 32, "validation": validation}
options |= {"report_every": 10, "validate_every": 100}


def report(entry, figures):
    if np.isfinite(figures["val_loss"]):
        rate = f"{figures['flops_per_second'] / 1e9:.0f} GFLOP/s"
        print(
            f"step {figures['step']}: held-out loss {figures['val_loss']:.4f}, {rate}", flush=True
        )
    if figures["step"] == 250 and "FIRST_FOLDER" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)


def pretrain(folder=None, **more):
    if folder:
        more |= {"checkpoint": jaxnn.CheckpointFolder(folder), "checkpoint_every": 100}
    return jaxnn.fit(model, model.init(key), x, y, optimizer=adamw, steps=400, **options, **more)


if "FIRST_FOLDER" in os.environ:
    pretrain(os.environ["FIRST_FOLDER"], on_report=report)

plan = jaxnn.plan(model, model.init(key), x, y, optimizer=adamw, batch_size=32)
print(f"A step takes {plan.flops / 1e9:.2f} GFLOP and {plan.memory / 2**20:.0f} MiB.", flush=True)
with tempfile.TemporaryDirectory() as folder:
    first = subprocess.run([sys.executable, *sys.argv], env=os.environ | {"FIRST_FOLDER": folder})
    print(f"The first process ended with signal {-first.returncode}. Resuming.")
    resumed = pretrain(folder, on_report=report)
    same = jax.tree.all(jax.tree.map(np.array_equal, resumed.params, pretrain().params))
    print(f"The same bits as an unbroken run: {same}. Going on with a linear decay.")
    decay = optax.adamw(optax.linear_schedule(1e-3, 0, 100, transition_begin=400))
    state = jaxnn.load_train_state(folder, model, decay)
    jaxnn.fit(model, state, x, y, optimizer=decay, steps=100, on_report=report, **options)
