"""Timing, data and the hand-written JAX that the benchmarks share."""

import gc
import importlib
import importlib.util
import itertools
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

Draw = Callable[[int, int], int]
Works = tuple[str, Callable[[], Any], Callable[[], Any]]  # A title, jaxnn's work and the other's.


def optional(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def seconds(work: Callable[[], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(work())
    return (time.perf_counter() - start) / calls


def race(works: dict[str, Callable[[], Any]], rounds: int = 9, calls: int = 1) -> dict[str, float]:
    """The median seconds of each, after a warm-up. They take turns, so drift affects all alike."""

    def turn(work: Callable[[], Any]) -> float:
        # A short turn is repeated: the last contestant's threads still spin during the first.
        first = seconds(work, calls)
        return first if first > 0.25 else seconds(work, calls)

    times = [{name: turn(work) for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in works}


def drawing(seed: int) -> Draw:
    """Returns a function that draws whole numbers between two, evenly on a log scale."""
    random = np.random.default_rng(seed)
    return lambda low, high: round(math.exp(random.uniform(math.log(low), math.log(high))))


def assert_close(ours: Any, theirs: Any, atol: float = 1e-3) -> None:
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-2, atol), ours, theirs)


def compare(cases: Iterable[Works]) -> None:
    """Times each case, and prints jaxnn's speed over the other's. Equal titles share a line."""
    ratios: dict[str, list[float]] = {}
    for name, ours, theirs in cases:
        once = min(seconds(ours) for _ in range(2))
        calls, rounds = math.ceil(0.01 / once), 3 if once > 0.1 else 7
        times = race({"jaxnn": ours, "other": theirs}, rounds, calls)
        ratios.setdefault(name, []).append(times["other"] / times["jaxnn"])
    header("Work", "Geometric mean", "Worst")
    for name, values in (ratios | {"All": list(itertools.chain(*ratios.values()))}).items():
        row(name, f"{statistics.geometric_mean(values):.2f}", f"{min(values):.2f}")


def ratio(times: dict[str, float], other: str) -> str:
    """How many times the other's speed jaxnn reaches."""
    return f"{times[other] / times['jaxnn']:.2f}" if other in times else "-"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")


def title(sizes: list[int]) -> str:
    return "-".join(map(str, sizes))


def python(*arguments: str) -> str:
    """The output of a fresh interpreter, which leaves most of an accelerator's memory alone."""
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    # An installed package has bytecode. Without it, compiling the imports would be timed too.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    return subprocess.check_output(command, text=True, cwd=root, env=environment)


def peak_megabytes() -> float:
    """This process's peak resident memory, on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1e3


def reset_peak() -> float:
    """Restarts the peak at the present resident memory, and returns that."""
    gc.collect()  # JAX frees host buffers here, which would otherwise hide new ones.
    Path("/proc/self/clear_refs").write_text("5")
    return peak_megabytes()


def problem(sizes: list[int], rows: int) -> tuple[jaxnn.Sequential, Any, jax.Array, jax.Array]:
    """A network, its params, and data on the device whose labels can be learned."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, sizes[0]), np.float32)
    y = (x @ random.standard_normal((sizes[0], sizes[-1]), np.float32)).argmax(axis=1)
    model = jaxnn.mlp(sizes)
    return model, model.init(jax.random.key(0)), jnp.asarray(x), jnp.asarray(y, jnp.int32)


def plain_forward(params: Any, x: jax.Array) -> jax.Array:
    for layer in params:
        x = x @ layer["weight"] + layer["bias"] if layer else jax.nn.relu(x)
    return x


def plain_loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(plain_forward(params, x), y).mean()


def torch_and_device() -> Any:
    """PyTorch and its name for JAX's kind of device, or None if it cannot run there."""
    torch = optional("torch")
    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if torch is None or device is None or (device == "cuda" and not torch.cuda.is_available()):
        return None
    return torch, device


def to_torch(params: Any, x: jax.Array, y: jax.Array) -> Any:
    """The same network and data in PyTorch, or None."""
    if not torch_and_device():
        return None
    torch, device = torch_and_device()

    def tensor(array: jax.Array) -> Any:
        return torch.tensor(np.array(array), device=device)

    def layer(own: Any) -> Any:
        if not own:
            return torch.nn.ReLU()
        linear = torch.nn.Linear(*own["weight"].shape, device=device)
        linear.load_state_dict({"weight": tensor(own["weight"].T), "bias": tensor(own["bias"])})
        return linear

    return torch, torch.nn.Sequential(*map(layer, params)), tensor(x), tensor(y).long()


def matmul_rate() -> float:
    """The FLOP/s of a large float32 matmul."""
    square = jnp.ones((2048, 2048))
    return 2 * 2048**3 / race({"matmul": lambda: square @ square})["matmul"]


def matmul_flops(sizes: list[int], rows: int) -> int:
    return 2 * rows * sum(a * b for a, b in itertools.pairwise(sizes))
