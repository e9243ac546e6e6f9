"""`hub.add_tokens`, which extends the vocabulary of a pretrained model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import upcast
from jaxnn._core.types import Array
from jaxnn._model.structure import abstract_params
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._text import copy_tokenizer

if TYPE_CHECKING:
    from tokenizers import AddedToken


def add_tokens(
    pretrained: Pretrained, tokens: Iterable[str | AddedToken], *, key: Array
) -> Pretrained:
    """Adds tokens to the tokenizer, and grows the embedding table, output layer and config.

    The existing embeddings stay the same. Each new one lies near their mean, so that it hardly
    changes the model's predictions. A table that already has enough spare rows does not grow.

    Args:
        pretrained: A model from `hub.load` or `hub.init`. Add LoRA and wrapper layers only
            afterwards.
        tokens: Strings, or `tokenizers.AddedToken` objects for special tokens. Tokens that the
            tokenizer already has are skipped.
        key: The random key for the new embeddings.

    Returns:
        A copy of `pretrained` with the larger vocabulary. Its embedding table has shape
        `(vocabulary, width)`.

    >>> from jaxnn import hub
    >>> gpt = hub.load("distilbert/distilgpt2")  # doctest: +SKIP
    >>> gpt = hub.add_tokens(gpt, ["<tool>"], key=jax.random.key(0))  # doctest: +SKIP
    >>> gpt.encode(["<tool>"]).values.tolist()  # doctest: +SKIP
    [[50257]]
    >>> gpt.params["embed"]["weight"].shape  # doctest: +SKIP
    (50258, 768)
    """
    origin, key = pretrained._origin, checks.random_key(key)
    # `origin` describes the checkpoint, and can rebuild its model from a config.
    if pretrained.model != origin.build_model(pretrained.config):
        raise ValueError("the model has been edited. Add the tokens first, and edit it afterwards.")
    tokenizer = copy_tokenizer(pretrained._require_tokenizer())
    tokenizer.add_tokens([tokens] if isinstance(tokens, str) else list(tokens))
    num_ids = max(tokenizer.get_vocab().values()) + 1
    config = pretrained.config | {"vocab_size": max(pretrained._full_config["vocab_size"], num_ids)}
    model = origin.build_model(config)
    keys = iter(jax.random.split(key, 8))  # Enough for all arrays with a vocabulary axis.

    def grow(old: Array, target: jax.ShapeDtypeStruct) -> Array:
        if old.shape == target.shape:
            return old
        (axis,) = (i for i, size in enumerate(old.shape) if size != target.shape[i])
        mean = jnp.mean(upcast(old), axis, keepdims=True)
        stddev = jnp.std(upcast(old), axis, keepdims=True)
        added_shape = list(target.shape)
        added_shape[axis] -= old.shape[axis]
        added = mean + 0.01 * stddev * jax.random.normal(next(keys), added_shape)
        return jnp.concatenate([old, added.astype(old.dtype)], axis)

    params = jax.tree.map(grow, pretrained.params, abstract_params(model))
    return dataclasses.replace(
        pretrained, model=model, params=params, config=config, tokenizer=tokenizer
    )
