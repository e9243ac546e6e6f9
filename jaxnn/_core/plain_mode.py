"""`plain`: the switch that turns all tuning off."""

import contextlib

import jax

from jaxnn._core.types import AnyArray

PLAIN_MODE = jax.make_user_context(False)  # `jit` keeps its traces apart by this value.


def plain() -> contextlib.AbstractContextManager[None]:
    """Within `with plain():`, every layer runs its plain formula on the whole batch.

    There are no tiles, buckets, threads or fused kernels. Results agree with those outside to
    rounding, so this is the reference to compare with. Your own `batch_size` or
    `micro_batch_size` is kept where it is part of the result: for code whose rows may interact,
    or that draws random numbers. Under `jax.disable_jit()`, layers then run eagerly.

    >>> from jaxnn import Dense, predict
    >>> with plain():
    ...     predict(Dense(1, 1, use_bias=False), {"weight": np.eye(1)}, [[3.0]]).tolist()
    [[3.0]]
    """
    return PLAIN_MODE(True)


def in_plain_mode(array: AnyArray = None) -> bool:
    """Whether to use a layer's plain formula. No rule on sizes can decide on a symbolic one."""
    return PLAIN_MODE.value or any(map(jax.export.is_symbolic_dim, getattr(array, "shape", ())))
