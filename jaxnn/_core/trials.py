"""What the trials of the user's code share: params that hide nothing, and a fair comparison."""

from collections.abc import Callable

import jax
import numpy as np

from jaxnn._core import traces
from jaxnn._core.arrays import is_float, is_narrow, is_readable
from jaxnn._core.types import Leaf, Params, PyTree

_SMALL = 2**18
# A trial runs once, so compiling it quickly matters more than running it quickly.
_QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def perturbed(params: Params) -> Params:
    """The params with noise, since a gate that starts at zero hides all that lies behind it.

    Large arrays are not copied unless they are zeros. One that cannot be read gives noise alone.
    """
    random = np.random.default_rng(0)

    def one(leaf: Leaf) -> Leaf:
        if not is_readable(leaf):
            leaf = np.zeros(leaf.shape, leaf.dtype)
        if not (hasattr(leaf, "dtype") and is_float(leaf)) or (leaf.size > _SMALL and leaf.any()):
            return leaf
        if leaf.ndim < 2:  # Positive, since it may be a variance or a temperature.
            noise = random.uniform(0.2, 0.4, leaf.shape)
        else:
            noise = random.uniform(-0.5, 0.5, leaf.shape) / max(1, leaf.shape[-2]) ** 0.5
        return (np.asarray(leaf) + noise).astype(leaf.dtype)

    return jax.tree.map(one, params)


def compiled(
    function: Callable[..., PyTree], *arguments: PyTree
) -> tuple[Callable[..., PyTree], float] | None:
    """`function` under full matmul precision, and the tolerance that its float types allow.

    None: a trial of it would be inconclusive, since it fails or draws random numbers.
    """
    try:
        with jax.default_matmul_precision("highest"):
            traced = jax.jit(function).trace(*arguments)
            if traces.draws(traced.jaxpr):
                return None
            program = traced.lower().compile(_QUICK)
    except Exception:
        return None
    results = (v.aval for equation, _ in traces.equations(traced.jaxpr) for v in equation.outvars)
    return program, 5e-2 if any(map(is_narrow, results)) else 1e-3


def largest_difference(a: PyTree, b: PyTree, tolerance: float) -> tuple[float, float] | None:
    """The two entries that differ most, or None if all agree.

    Each entry is judged by its own size and the median's, so one huge value widens nothing.
    """
    for first, second in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        first, second = (np.asarray(array, np.float64).ravel() for array in (first, second))
        sizes = abs(first[np.isfinite(first) & (first != 0) & (abs(first) < 1e8)])
        typical = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
        agree = np.isclose(first, second, tolerance, tolerance * (typical + 1e-3), equal_nan=True)
        if not agree.all():
            with np.errstate(invalid="ignore"):
                worst = np.where(agree, -1, np.nan_to_num(abs(first - second), nan=np.inf)).argmax()
            return float(first[worst]), float(second[worst])
    return None
