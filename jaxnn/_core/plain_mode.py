"""Defines `plain`, a context manager that turns off jaxnn's performance optimizations."""

from __future__ import annotations

import contextlib

import jax

# True inside `with plain():`. The value is part of `jit`'s cache key, so changing it retraces.
PLAIN_MODE = jax.make_user_context(False)


def plain() -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that turns off jaxnn's performance optimizations, for debugging.

    Inside `with jaxnn.plain():`, every layer computes its textbook formula on the full batch. jaxnn
    does not process a batch in slices, group sequences by length, use extra threads or call fused
    kernels. The results equal the optimized results up to rounding, so use this context to rule out
    an optimization as the cause of a problem. Add `jax.disable_jit()` to run the layers eagerly, so
    that you can print values or set a breakpoint in them.

    A `batch_size` or `micro_batch_size` that you pass still applies where it affects the result:
    if the examples of a batch may interact, or if the model uses random numbers.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> with jaxnn.plain():
    ...     results = jaxnn.evaluate(model, model.init(key), x, y)
    >>> print(f"{results['loss']:.2f}")
    0.70
    """
    return PLAIN_MODE(True)


def in_plain_mode(array: object = None) -> bool:
    """Returns whether a layer must use its reference formula instead of an optimized path.

    That is the case inside `with plain():`, and also if `array` has a symbolic shape, as under
    `jax.export`. Optimized paths are chosen by comparing sizes, which needs concrete sizes.
    """
    return PLAIN_MODE.value or any(map(jax.export.is_symbolic_dim, getattr(array, "shape", ())))
