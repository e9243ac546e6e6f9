"""Picks the next token from logits."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import is_traced, upcast
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Scalar, Unchecked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Another key, or another value of any option but `top_k`, compiles nothing."""

    key: Array | None
    temperature: Scalar
    top_p: Scalar | None
    top_k: int | None = dataclasses.field(metadata={"static": True})
    min_p: Scalar | None = None
    repetition_penalty: Scalar | None = None

    def penalized(self, logits: Array, text: Padded) -> Array:
        """Each id that a row has so far becomes less likely (Keskar et al., 2019)."""
        if self.repetition_penalty is None:
            return logits
        ids = jnp.where(text.real_steps, text.values, logits.shape[-1])
        rows = jnp.arange(len(ids))[:, None]
        is_seen = jnp.zeros(logits.shape, bool).at[rows, ids].set(True, mode="drop")
        factor = jnp.asarray(self.repetition_penalty, logits.dtype)
        return jnp.where(is_seen, jnp.where(logits < 0, logits * factor, logits / factor), logits)

    def pick(self, logits: Array, step: Array) -> Array:
        """An id for each row, or -1 where the logits are NaN or allow none."""
        logits = upcast(logits)
        top = logits.max(axis=-1, keepdims=True)
        if self.key is None:
            ids = logits.argmax(axis=-1)
        else:
            logits = (logits - top) / jnp.asarray(self.temperature, logits.dtype)
            ids = self._draw(jax.random.fold_in(self.key, step), logits)
        sound = jnp.isfinite(top[:, 0]) & ~jnp.isnan(logits).any(axis=-1)
        return jnp.where(sound, ids.astype(jnp.int32), -1)

    def _draw(self, key: Array, logits: Array) -> Array:
        """The largest logit is 0. `top_p` counts among the `top_k`, and `min_p` comes last."""
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, self._above_min_p(logits))
        best, ids = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p is not None:
            probs = jax.nn.softmax(best)
            before = probs.cumsum(axis=-1) - probs
            kept = (before < self.top_p) | (before <= 0) | (self.top_p >= 1)
            best = jnp.where(kept, best, -jnp.inf)
        drawn = jax.random.categorical(key, self._above_min_p(best))
        return jnp.take_along_axis(ids, drawn[:, None], axis=1)[:, 0]

    def _above_min_p(self, logits: Array) -> Array:
        if self.min_p is None:
            return logits
        return jnp.where(jnp.exp(logits) < self.min_p, -jnp.inf, logits)


def make_sampler(
    key: Unchecked,
    temperature: Unchecked,
    top_k: Unchecked,
    top_p: Unchecked,
    min_p: Unchecked = None,
    repetition_penalty: Unchecked = None,
) -> Sampler:
    is_plain = not is_traced(temperature) and temperature == 1
    is_plain = is_plain and all(option is None for option in (top_k, top_p, min_p))
    if repetition_penalty is not None:
        repetition_penalty = checks.number(
            "repetition_penalty", repetition_penalty, "finite and above 0"
        )
    if key is None and not is_plain:
        raise ValueError(
            "temperature, top_k, top_p and min_p are for sampling, which needs key=. For the most "
            "likely token, leave them out."
        )
    return Sampler(
        checks.optional_key(key),
        checks.number(
            "temperature (for greedy text, leave out key)", temperature, "finite and above 0"
        ),
        None if top_p is None else checks.number("top_p", top_p, "above 0 and at most 1"),
        checks.optional_count("top_k", top_k),
        None if min_p is None else checks.number("min_p", min_p, "from 0 to 1"),
        repetition_penalty,
    )
