"""Whole processes from a cold start, with imports and compilation. Each imports what it needs."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from experiments.benchmarks import common
from experiments.benchmarks.common import header, problem, race, row

_DATA = """
import jax, numpy as np, optax
x, y, key = np.random.randn(300, 2).astype("f4"), np.arange(300) % 3, jax.random.key(0)
"""
_FIT = """
import jaxnn
model = jaxnn.mlp([2, 64, 3])
jaxnn.fit(model, model.init(key), x, y, key=key, epochs=3000, progress=False)
"""
_CACHE = """
jax.config.update("jax_compilation_cache_dir", {!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
"""
_STEP = """
draw, adam = jax.nn.initializers.he_normal(), optax.adam(1e-3)
first, second = jax.random.split(key)
params = [draw(first, (2, 64)), np.zeros(64, "f4"), draw(second, (64, 3)), np.zeros(3, "f4")]
def loss(p):
    logits = jax.nn.relu(x @ p[0] + p[1]) @ p[2] + p[3]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
def step(carry, _=None):
    value, grads = jax.value_and_grad(loss)(carry[0])
    updates, opt_state = adam.update(grads, carry[1])
    return (optax.apply_updates(carry[0], updates), opt_state), value
"""
_LOOP = """
carry, step = (params, jax.jit(adam.init)(params)), jax.jit(step)
for _ in range(3000):
    carry, value = step(carry)
value.block_until_ready()
"""
_SCAN = """
jax.block_until_ready(jax.jit(lambda p: jax.lax.scan(step, (p, adam.init(p)), length=3000))(params))
"""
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
    with tempfile.TemporaryDirectory() as folder:
        scripts = {
            "`fit`": _DATA + _FIT,
            "`fit`, again with the cache": _DATA + _CACHE.format(folder) + _FIT,
            "a jitted step in a loop": _DATA + _STEP + _LOOP,
            "a hand-written `scan`": _DATA + _STEP + _SCAN,
        }
        scripts |= {"PyTorch": _TORCH} if common.optional("torch") else {}
        scripts |= {"scikit-learn": _SKLEARN} if common.optional("sklearn") else {}
        table, out = str(Path(folder, "data.csv")), str(Path(folder, "model.safetensors"))
        np.savetxt(table, np.column_stack(problem([4, 3], 150)[2:]), "%g", ",")
        train = ["-m", "jaxnn", "train", table, "--out", out, "--force"]
        commands = {
            "`import jax`": ["-c", "import jax"],
            "`jaxnn baseline`": ["-m", "jaxnn", "baseline", "--no-cache"],
            "`jaxnn train`, 150 rows": [*train, "--no-cache"],
            "`jaxnn train`, again with the cache": train,
            **{f"3,000 steps of 2-64-3: {name}": ["-c", code] for name, code in scripts.items()},
        }
        times = race({name: partial(common.python, *words) for name, words in commands.items()}, 3)
    header("Process", "Seconds")
    for name, time in times.items():
        row(name, f"{time:.1f}")
