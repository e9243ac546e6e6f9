"""Hard inputs through jaxnn, optax and, where it is installed, PyTorch.

    python experiments/basics/hard_inputs.py

The first table is about values, which have one right answer, worked out with mpmath. The second is
about policy: input that libraries may fairly treat in different ways.
"""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax

import jaxnn

mpmath.mp.dps = 60
INF, NAN = float("inf"), float("nan")


@dataclasses.dataclass(frozen=True)
class Library:
    """A library's losses, one value for each row, and its own way to take their mean."""

    array: Callable[[Any, str], Any]
    gradient: Callable[[Callable[[Any], Any], Any], Any]
    softmax: Callable[..., Any]
    one_hot: Callable[..., Any]
    sigmoid: Callable[..., Any]
    mean: Callable[..., Any]
    weighted_mean: Callable[..., Any]
    compile: Callable[..., Any] | None = None


def jax_gradient(function: Any, z: Any) -> Any:
    return jax.grad(lambda z: function(z).sum())(z)


def libraries() -> dict[str, Library]:
    ours, theirs = jaxnn.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels
    found = {
        "jaxnn": Library(
            jnp.array,
            jax_gradient,
            ours,
            ours,
            jaxnn.sigmoid_cross_entropy,
            lambda z, y: jaxnn.mean_loss(ours, z, y),
            lambda z, y, w: jaxnn.mean_loss(ours, z, y, weights=w),
            jax.jit,
        ),
        "optax": Library(
            jnp.array,
            jax_gradient,
            theirs,
            optax.losses.safe_softmax_cross_entropy,  # Its function for masked classes.
            optax.sigmoid_binary_cross_entropy,
            lambda z, y: theirs(z, y).mean(),
            lambda z, y, w: jnp.where(w > 0, w * theirs(z, y), 0).sum() / w.sum(),
            jax.jit,
        ),
    }
    return found | ({"PyTorch": pytorch()} if importlib.util.find_spec("torch") else {})


def pytorch() -> Library:
    import torch
    from torch.nn import functional

    def gradient(function: Any, z: Any) -> Any:
        return torch.autograd.grad(function(z.requires_grad_()).sum(), z, create_graph=True)[0]

    def softmax(z: Any, y: Any) -> Any:
        return functional.cross_entropy(
            z, y if y.is_floating_point() else y.long(), reduction="none"
        )

    return Library(
        lambda values, dtype: torch.tensor(values, dtype=getattr(torch, dtype)),
        gradient,
        softmax,
        softmax,
        lambda z, y: functional.binary_cross_entropy_with_logits(z, y, reduction="none"),
        lambda z, y: functional.cross_entropy(z, y.long()),
        lambda z, y, w: functional.cross_entropy(z, torch.where(w > 0, y.long(), -100)),
    )


@dataclasses.dataclass(frozen=True)
class Case:
    loss: str
    logits: list[Any]
    labels: list[Any]
    order: int = 0  # Which derivative to take.
    dtype: str = "float32"
    weights: list[float] | None = None
    compiled: bool = False

    def run(self, library: Library) -> np.ndarray | None:
        """The result, or None if the library has no such mode."""
        whole = self.loss not in ("sigmoid", "one_hot")
        rest = [library.array(self.labels, "int32" if whole else self.dtype)]
        rest += [library.array(self.weights, self.dtype)] if self.weights else []

        def derivative(order: int, z: Any, *rest: Any) -> Any:
            if order == 0:
                return getattr(library, self.loss)(z, *rest)
            return library.gradient(lambda z: derivative(order - 1, z, *rest), z)

        def result(*arrays: Any) -> Any:
            return derivative(self.order, *arrays)

        if self.compiled and library.compile is None:
            return None
        call = library.compile(result) if self.compiled else result
        return np.array(call(library.array(self.logits, self.dtype), *rest).tolist())

    def exact(self) -> np.ndarray:
        """The first row's answer. A sigmoid of z is a softmax of [z, 0]."""
        row = self.logits[0] if self.loss != "sigmoid" else [self.logits[0], 0]
        terms = [mpmath.exp(mpmath.mpf(z) - max(row)) for z in row]
        p = [term / sum(terms) for term in terms]
        gradient = [p[0] - 1] if self.loss == "sigmoid" else [p[0] - 1, *p[1:]]
        return np.array([[-mpmath.log(p[0])], gradient, [p[0] * (1 - p[0])]][self.order], float)


# The true class is always the first, and a sigmoid's target is 1.
VALUES = {
    "logits [14, 0, 0]": Case("softmax", [[14, 0, 0]], [0]),
    "logits [30, 0, 0]": Case("softmax", [[30, 0, 0]], [0]),
    "logits [30, 0, 0], gradient": Case("softmax", [[30, 0, 0]], [0], 1),
    "logits [10002, 10000, 9999]": Case("softmax", [[10002, 10000, 9999]], [0]),
    "logits [3e38, 3e38, 0]": Case("softmax", [[3e38, 3e38, 0]], [0]),
    "logits [3e38, 3e38, 0], gradient": Case("softmax", [[3e38, 3e38, 0]], [0], 1),
    "logits [1.5, -inf, 0.25]": Case("softmax", [[1.5, -INF, 0.25]], [0]),
    "the same, one-hot": Case("one_hot", [[1.5, -INF, 0.25]], [[1, 0, 0]]),
    "the same, one-hot, gradient": Case("one_hot", [[1.5, -INF, 0.25]], [[1, 0, 0]], 1),
    "logits [2, 2, -1], gradient": Case("softmax", [[2, 2, -1]], [0], 1),
    "bfloat16 logits [8, 1, 0]": Case("softmax", [[8, 1, 0]], [0], dtype="bfloat16"),
    "mean of 70,000 float16 rows": Case(
        "mean", [[0.5, -1, 2]] * 70_000, [0] * 70_000, 0, "float16"
    ),
    "sigmoid, logit 0, gradient": Case("sigmoid", [0], [1], 1),
    "sigmoid, logit 0, second derivative": Case("sigmoid", [0], [1], 2),
    "sigmoid, logit 30": Case("sigmoid", [30], [1]),
    "sigmoid, logit 30, gradient": Case("sigmoid", [30], [1], 1),
}
ROW = [0.5, -1, 2]
POLICIES = {
    "label -1": Case("softmax", [ROW], [-1]),
    "label 3 of 3 classes": Case("softmax", [ROW], [3]),
    "label -1, under `jit`": Case("softmax", [ROW], [-1], compiled=True),
    "label 3 under `jit`, gradient": Case("softmax", [ROW], [3], 1, compiled=True),
    "a single class column": Case("softmax", [[0.5]], [0]),
    "NaN row left out, gradient": Case(
        "weighted_mean", [ROW, [NAN] * 3], [0, 1], 1, weights=[1, 0]
    ),
    "sigmoid, target -1": Case("sigmoid", [-4], [-1]),
    "sigmoid, shapes (2, 1) and (2,)": Case("sigmoid", [[0], [1]], [0, 1]),
}
# A narrow type is right if it is within a few of its own roundings.
TOLERANCE = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def verdict(case: Case, library: Library) -> str:
    found, right = np.ravel(case.run(library)), case.exact()
    if np.allclose(found, right, rtol=TOLERANCE[case.dtype], atol=0):
        return "right"
    return f"**{found[np.argmin(np.isclose(found, right, rtol=1e-5, atol=0))] + 0:.7g}**"


def behaviour(case: Case, library: Library) -> str:
    try:
        found = case.run(library)
    except (ValueError, IndexError, RuntimeError):
        return "error"
    if found is None:
        return "-"
    if np.isnan(found).any():
        return "NaN"
    if found.size == 1:
        return f"{found.item() + 0:.3g}"
    return "finite" if case.order else f"shape {found.shape}"


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


contestants = libraries()
row("Input", "Right", *contestants)
row(*["---"] * (2 + len(contestants)))
for title, case in VALUES.items():
    right = ", ".join(f"{value:.7g}" for value in case.exact())
    row(title, right, *(verdict(case, library) for library in contestants.values()))
print()
row("Input", *contestants)
row(*["---"] * (1 + len(contestants)))
for title, case in POLICIES.items():
    row(title, *(behaviour(case, library) for library in contestants.values()))
