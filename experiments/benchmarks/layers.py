"""`fit` and `predict` on images and sequences, against Flax NNX and PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, race, ratio, row
from experiments.benchmarks.networks import CASES, Case
from experiments.benchmarks.peers import ADAM, RATE

Works = dict[str, Callable[[], Any]]


def _flax(
    case: Case, x: jax.Array, y: jax.Array
) -> tuple[int, Callable[[], Any], Callable[[], Any]]:
    """A jitted step in a loop. The model is split once, which is NNX's quickest way."""
    from flax import nnx

    graph, params, rest = nnx.split(case.flax(nnx), nnx.Param, ...)

    def forward(params: Any, x: jax.Array) -> jax.Array:
        return nnx.merge(graph, params, rest, copy=True)(x)

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(forward(params, x), y).mean()

    @jax.jit
    def step(params: Any, opt_state: Any, x: jax.Array, y: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, opt_state = ADAM.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value

    batches = list(zip(*(jnp.split(a, len(x) // case.x[0]) for a in (x, y)), strict=True))
    start, infer = (params, ADAM.init(params)), jax.jit(forward)

    def train() -> Any:
        carry = start
        for batch in batches:
            *carry, value = step(*carry, *batch)
        return value

    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    return size, train, lambda: [infer(params, own) for own, _ in batches]


def _torch(
    case: Case, x: jax.Array, y: jax.Array
) -> tuple[int, Callable[[], Any], Callable[[], Any]]:
    torch, device = common.torch_and_device()
    network = case.torch(torch).to(device)
    optimizer = torch.optim.Adam(network.parameters(), RATE, fused=True)
    inputs, labels = (torch.tensor(np.array(a), device=device) for a in (x, y))
    batches = list(zip(inputs.split(case.x[0]), labels.long().split(case.x[0]), strict=True))

    def train() -> float:
        for own, wanted in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(own).flatten(0, -2), wanted.flatten())
            loss.backward()
            optimizer.step()
        return loss.item()

    @torch.inference_mode()
    def infer() -> float:
        return [network(own) for own, _ in batches][-1].flatten()[0].item()

    return sum(own.numel() for own in network.parameters()), train, infer


def contestants(
    case: Case, batches: int, names: Sequence[str] = ("flax", "torch")
) -> tuple[Works, Works]:
    key, (x, y) = jax.random.key(0), map(jnp.asarray, case.data(batches))
    params = case.model.init(key)
    options = {"key": key, "epochs": 1, "batch_size": case.x[0], "progress": False}
    train: Works = {"jaxnn": lambda: jaxnn.fit(case.model, params, x, y, **options).history["loss"]}
    infer: Works = {"jaxnn": partial(jaxnn.predict, case.model, params, x)}
    peers = {
        "flax": common.optional("flax") and _flax,
        "torch": common.torch_and_device() and _torch,
    }
    for name, peer in peers.items():
        if peer and name in names:
            size, train[name], infer[name] = peer(case, x, y)
            # PyTorch's LSTM has its bias twice.
            np.testing.assert_allclose(size, sum(a.size for a in jax.tree.leaves(params)), 0.03)
    return train, infer


def batches_for(case: Case) -> int:
    """Enough to train for about a third of a second."""
    params = jax.eval_shape(case.model.init, jax.random.key(0))
    flops = jaxnn.plan(case.model, params, case.data(1)[0]).flops
    return int(np.clip(6e9 / flops, 2, 64))


def speed() -> None:
    others = "vs Flax", "vs PyTorch"
    header("Network", "`fit` ms a step", *others, "`predict` ms a batch", *others)
    for name, case in CASES.items():
        cells = []
        for works in contestants(case, batches := batches_for(case)):
            times = race(works, rounds=5)
            cells += [f"{times['jaxnn'] / batches * 1e3:.3g}"]
            cells += [ratio(times, "flax"), ratio(times, "torch")]
        row(name, *cells)
