"""Defines `plain`, a context manager that turns off jaxnn's performance optimizations."""

from __future__ import annotations

import contextlib

import jax

# True inside `with plain():`. The value is part of `jit`'s cache key, so changing it retraces.
PLAIN_MODE = jax.make_user_context(False)


def plain() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which every layer runs its reference formula on the full batch.

    Inside the context, jaxnn does not process a batch in slices, group sequences by length, use
    extra threads or call fused kernels. Results agree with the optimized results up to rounding,
    so use this context to rule out an optimization as the cause of a problem. Together with
    `jax.disable_jit()`, it makes layers run eagerly.

    A `batch_size` or `micro_batch_size` that you pass still applies where it affects the result:
    if the examples of a batch may interact, or if the model uses random numbers.

    >>> from jaxnn import Dense, predict
    >>> with plain():
    ...     predict(Dense(1, 1, use_bias=False), {"weight": np.eye(1)}, [[3.0]]).tolist()
    [[3.0]]
    """
    return PLAIN_MODE(True)


def in_plain_mode(array: object = None) -> bool:
    """Returns whether a layer must use its reference formula instead of an optimized path.

    That is the case inside `with plain():`, and also if `array` has a symbolic shape, as under
    `jax.export`. Optimized paths are chosen by comparing sizes, which needs concrete sizes.
    """
    return PLAIN_MODE.value or any(map(jax.export.is_symbolic_dim, getattr(array, "shape", ())))
