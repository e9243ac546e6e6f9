"""Pretrains a language model on a text file, is killed, resumes, and ends with another schedule.

python experiments/language/pretraining.py [FILE] [--steps N]
"""

import argparse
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

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=pathlib.Path, default=pydoc_data.topics.__file__)
parser.add_argument("--steps", type=int, default=400, help="a multiple of 40")
args = parser.parse_args()

steps, quarter = args.steps, args.steps // 4
text = np.frombuffer(args.file.read_bytes(), np.uint8)
windows = np.random.default_rng(0).permutation(text[: len(text) // 65 * 65].reshape(-1, 65))
x, y, validation = windows[256:, :-1], windows[256:, 1:], (windows[:256, :-1], windows[:256, 1:])
model, key = jaxnn.transformer(256, 64, 2, 4, weight_init=("normal", 0.02)), jax.random.key(0)
adamw = optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 8, steps, 1e-3))
options = {"key": key, "batch_size": 32, "validation": validation}
options |= {"report_every": steps // 40, "validate_every": quarter}


def report(index, metrics):
    if np.isfinite(metrics["val_loss"]):
        rate = f"{metrics['flops_per_second'] / 1e9:.0f} GFLOP/s"
        print(
            f"step {metrics['step']}: held-out loss {metrics['val_loss']:.4f}, {rate}", flush=True
        )
    if metrics["step"] == steps * 5 // 8 and "FIRST_FOLDER" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)


def pretrain(folder=None, **more):
    if folder:
        more |= {"checkpoint": jaxnn.CheckpointFolder(folder), "checkpoint_every": quarter}
    return jaxnn.fit(model, model.init(key), x, y, optimizer=adamw, steps=steps, **options, **more)


if "FIRST_FOLDER" in os.environ:
    pretrain(os.environ["FIRST_FOLDER"], on_report=report)

plan = jaxnn.plan(model, model.init(key), x, y, optimizer=adamw, batch_size=32)
print(f"A step takes {plan.flops / 1e9:.2f} GFLOP and {plan.memory / 2**20:.0f} MiB.", flush=True)
with tempfile.TemporaryDirectory() as folder:
    first = subprocess.run([sys.executable, *sys.argv], env=os.environ | {"FIRST_FOLDER": folder})
    print(f"The first process ended with signal {-first.returncode}. Resuming.")
    resumed = pretrain(folder, on_report=report)
    same = jax.tree.all(jax.tree.map(np.array_equal, resumed.params, pretrain().params))
    print(f"Identical to an uninterrupted run: {same}. Going on with a linear decay.")
    decay = optax.adamw(optax.linear_schedule(1e-3, 0, quarter, transition_begin=steps))
    state = jaxnn.load_train_state(folder, model, decay)
    jaxnn.fit(model, state, x, y, optimizer=decay, steps=quarter, on_report=report, **options)
