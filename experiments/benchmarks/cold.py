"""Whole processes from a cold start, with imports and compilation."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from experiments.benchmarks import common
from experiments.benchmarks.common import header, problem, race, row

_SETUP = """
from experiments.benchmarks import common, peers, training
model, *data = common.problem([2, 64, 3], 300)
"""
_SCRIPTS = {
    "`fit`": "training.fit(model, *data, 300, 3000)",
    "a jitted step in a loop": "peers.python_loop(*data, 300, 3000)",
    "a hand-written `scan`": "peers.scan(*data, 300, 3000).block_until_ready()",
}
# These two need no JAX, so they must not pay for importing it.
_TORCH = """
import torch
from torch import nn
x, y = torch.randn(300, 2), torch.arange(300) % 3
network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
optimizer = torch.optim.Adam(network.parameters(), fused=True)
for _ in range(3000):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(x), y).backward()
    optimizer.step()
"""
_SKLEARN = """
import numpy as np, warnings
from sklearn.neural_network import MLPClassifier
warnings.simplefilter("ignore")
network = MLPClassifier([64], batch_size=300, max_iter=3000, n_iter_no_change=3000)
network.fit(np.random.randn(300, 2), np.arange(300) % 3)
"""


def starts() -> None:
    scripts = {name: _SETUP + script for name, script in _SCRIPTS.items()}
    for module, name, script in [
        ("torch", "PyTorch", _TORCH),
        ("sklearn", "scikit-learn", _SKLEARN),
    ]:
        if common.optional(module):
            scripts[name] = script
    with tempfile.TemporaryDirectory() as folder:
        table, out = str(Path(folder, "data.csv")), str(Path(folder, "model.safetensors"))
        np.savetxt(table, np.column_stack(problem([4, 3], 300)[2:]), "%g", ",")
        commands = {
            "`import jax`": ["-c", "import jax"],
            "`jaxnn baseline`": ["-m", "jaxnn", "baseline"],
            "`jaxnn train`, 300 rows": ["-m", "jaxnn", "train", table, "--out", out, "--force"],
            **{f"3,000 steps of 2-64-3: {name}": ["-c", code] for name, code in scripts.items()},
        }
        times = race({name: partial(common.python, *words) for name, words in commands.items()}, 3)
    header("Process", "Seconds")
    for name, time in times.items():
        row(name, f"{time:.1f}")
