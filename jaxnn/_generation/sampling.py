"""Picks the next token from logits."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import is_traced, widen
from jaxnn._core.types import Array, Scalar, Unchecked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Another key, temperature or `top_p` compiles nothing."""

    key: Array | None
    temperature: Scalar
    top_p: Scalar | None
    top_k: int | None = dataclasses.field(metadata={"static": True})

    def pick(self, logits: Array, step: Array) -> Array:
        """An id for each row, or -1 where the logits are NaN or allow none."""
        logits = widen(logits)
        top = logits.max(axis=-1, keepdims=True)
        if self.key is None:
            ids = logits.argmax(axis=-1)
        else:
            logits = (logits - top) / jnp.asarray(self.temperature, logits.dtype)
            ids = self._draw(jax.random.fold_in(self.key, step), logits)
        sound = jnp.isfinite(top[:, 0]) & ~jnp.isnan(logits).any(axis=-1)
        return jnp.where(sound, ids.astype(jnp.int32), -1)

    def _draw(self, key: Array, logits: Array) -> Array:
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits)
        best, ids = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:
            probs = jax.nn.softmax(best)
            before = probs.cumsum(axis=-1) - probs
            kept = (before < self.top_p) | (before <= 0) | (self.top_p >= 1)
            best = jnp.where(kept, best, -jnp.inf)
        return jnp.take_along_axis(ids, jax.random.categorical(key, best)[:, None], axis=1)[:, 0]


def make_sampler(
    key: Unchecked, temperature: Unchecked, top_k: Unchecked, top_p: Unchecked
) -> Sampler:
    is_plain = not is_traced(temperature) and temperature == 1 and top_k is None and top_p is None
    if key is None and not is_plain:
        raise ValueError(
            "temperature, top_k and top_p are for sampling, which needs key=. For the most likely "
            "token, leave them out."
        )
    return Sampler(
        checks.optional_key(key),
        checks.number(
            "temperature (for greedy text, leave out key)", temperature, "finite and above 0"
        ),
        None if top_p is None else checks.number("top_p", top_p, "above 0 and at most 1"),
        checks.optional_count("top_k", top_k),
    )
