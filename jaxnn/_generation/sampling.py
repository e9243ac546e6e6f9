"""Picks the next token from logits: greedily, or by sampling with top-k, top-p and min-p."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import is_traced, upcast
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Scalar


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """The sampling options of `generate`. Without a key, it picks the most likely token.

    This is a pytree in which only the integers are static, so the rest change without recompiling.
    """

    key: Array | None
    temperature: Scalar
    top_p: Scalar | None
    top_k: int | None = dataclasses.field(metadata={"static": True})
    min_p: Scalar | None
    repetition_penalty: Scalar | None
    no_repeat_ngram_size: int | None = dataclasses.field(metadata={"static": True})

    def penalize_repeats(self, logits: Array, tokens: Padded) -> Array:
        """Lowers the logit of each id already in a sequence of `tokens` (Keskar et al., 2019)."""
        if self.repetition_penalty is None:
            return logits
        # Padding, where `real_steps` is false, gets an id out of range, which the scatter drops.
        ids = jnp.where(tokens.real_steps, tokens.values, logits.shape[-1])
        rows = jnp.arange(len(ids))[:, None]
        is_seen = jnp.zeros(logits.shape, bool).at[rows, ids].set(True, mode="drop")
        factor = jnp.asarray(self.repetition_penalty, logits.dtype)
        return jnp.where(is_seen, jnp.where(logits < 0, logits * factor, logits / factor), logits)

    def forbid_repeated_ngrams(self, logits: Array, tokens: Padded) -> Array:
        """Masks each id that would complete an n-gram that its sequence of `tokens` already has."""
        size, lengths = self.no_repeat_ngram_size, tokens.lengths[:, None]
        if size is None or size > tokens.shape[1]:
            return logits
        starts, offsets = jnp.arange(tokens.shape[1] - size + 1), jnp.arange(size - 1)[None]
        last_ids = jnp.take_along_axis(tokens.values, (lengths - size + 1 + offsets).clip(0), 1)
        matches = (tokens.values[:, starts[:, None] + offsets] == last_ids[:, None]).all(axis=2)
        matches &= starts[None] + size <= lengths
        ids = jnp.where(matches, tokens.values[:, size - 1 :], logits.shape[-1])
        return logits.at[jnp.arange(len(ids))[:, None], ids].set(-jnp.inf, mode="drop")

    def sample(self, logits: Array, step: Array) -> Array:
        """Returns an id for each row of `logits`, or -1 if the row has a NaN or no finite maximum.

        `step` is the index of the new token, which is folded into the random key.
        """
        logits = upcast(logits)
        top = logits.max(axis=-1, keepdims=True)
        if self.key is None:
            ids = logits.argmax(axis=-1)
        else:
            logits = (logits - top) / jnp.asarray(self.temperature, logits.dtype)
            ids = self._filter_and_sample(jax.random.fold_in(self.key, step), logits)
        is_valid = jnp.isfinite(top[:, 0]) & ~jnp.isnan(logits).any(axis=-1)
        return jnp.where(is_valid, ids.astype(jnp.int32), -1)

    def _filter_and_sample(self, key: Array, logits: Array) -> Array:
        """Applies `top_k`, `top_p` and `min_p` in that order, and samples from what is left."""
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, self._apply_min_p(logits))
        vocabulary_size = logits.shape[-1]
        top_logits, ids = jax.lax.top_k(logits, min(self.top_k or vocabulary_size, vocabulary_size))
        if self.top_p is not None:
            probs = jax.nn.softmax(top_logits)
            mass_before = probs.cumsum(axis=-1) - probs
            # Always keep the top token, and keep all for `top_p=1` even if the sum rounds past 1.
            keep = (mass_before < self.top_p) | (mass_before <= 0) | (self.top_p >= 1)
            top_logits = jnp.where(keep, top_logits, -jnp.inf)
        ranks = jax.random.categorical(key, self._apply_min_p(top_logits))
        return jnp.take_along_axis(ids, ranks[:, None], axis=1)[:, 0]

    def _apply_min_p(self, logits: Array) -> Array:
        """Masks tokens below `min_p` times the top probability. Each top logit must be 0."""
        if self.min_p is None:
            return logits
        return jnp.where(jnp.exp(logits) < self.min_p, -jnp.inf, logits)


def make_sampler(
    key: object,
    temperature: object,
    top_k: object,
    top_p: object,
    min_p: object = None,
    repetition_penalty: object = None,
    no_repeat_ngram_size: object = None,
) -> Sampler:
    """Validates the sampling options that the user gave to `generate`."""
    has_default_temperature = not is_traced(temperature) and temperature == 1
    has_filter = any(option is not None for option in (top_k, top_p, min_p))
    penalty = None
    if repetition_penalty is not None:
        penalty = checks.number("repetition_penalty", repetition_penalty, "finite and above 0")
    if key is None and (has_filter or not has_default_temperature):
        raise ValueError(
            "temperature, top_k, top_p and min_p are for sampling, which needs key=. For the most "
            "likely token, leave them out."
        )
    return Sampler(
        key=checks.optional_key(key),
        temperature=checks.number(
            "temperature (for greedy text, leave out key=)", temperature, "finite and above 0"
        ),
        top_p=None if top_p is None else checks.number("top_p", top_p, "above 0 and at most 1"),
        top_k=checks.optional_integer("top_k", top_k),
        min_p=None if min_p is None else checks.number("min_p", min_p, "from 0 to 1"),
        repetition_penalty=penalty,
        no_repeat_ngram_size=checks.optional_integer("no_repeat_ngram_size", no_repeat_ngram_size),
    )
