"""`init` and `add_tokens`: a published architecture with params that no checkpoint holds."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn._core import checks, paths
from jaxnn._core.arrays import upcast
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array, FilePath, Json, Params, Unchecked
from jaxnn._model.layer import Layer
from jaxnn._model.sharding import shardings
from jaxnn._model.structure import abstract_params, leaf_owners
from jaxnn.hub import _config, _text
from jaxnn.hub._family import Config, Family
from jaxnn.hub._loading import assembled, config_for, head_and_files
from jaxnn.hub._pretrained import Origin, Pretrained
from jaxnn.hub._source import Source


def init(
    config: Mapping[str, Json] | FilePath,
    *,
    key: Array,
    head: str | None = None,
    classes: int | None = None,
    mesh: Mesh | None = None,
    family: Family | None = None,
) -> Pretrained:
    """A published architecture with fresh params, drawn as its own library draws them.

    It works under `jax.eval_shape`.

    Args:
        config: A `config.json` as a dict, or a folder or name whose small files are read.
        key: For the params.
        head: As in `load`. If the config names no architecture, a language model has its own.
        classes: Makes a classifier with so many classes.
        mesh: Splits the params over these devices as they are drawn.
        family: For an architecture that jaxnn does not know.
    """
    key, classes = checks.random_key(key), checks.optional_count("classes", classes)
    source = None if isinstance(config, Mapping) else Source(config)
    with error_prefix(name := source.name if source else "the model"):
        given = source.config() if source else json.loads(json.dumps(dict(config)))  # type: ignore[arg-type]
        family = _config.family_of(given, family)
        if head in _config.CLASSIFIERS and head != _config.own_head(given, family):
            classes = classes or len(_config.labels_of(given))
        if not (head or classes or given.get("architectures")):
            head = next((h for h in family.architectures.values() if h.endswith("_token")), None)
        if source:
            head, files = head_and_files(source, given, family, head, classes is not None)
        else:
            head, files = _config.chosen_head(given, family, head, classes is not None), {}
        given, labels = config_for(given, family, head, classes)
        origin = Origin(name, family, head, files, {}, frozenset())
        model = origin.build(given)
        draw = functools.partial(_drawn, model, family, _config.completed(given, family))
        params = jax.jit(draw, out_shardings=mesh and shardings(model, mesh))(key)
        return assembled(
            origin, given, labels, model, {"params": params, "state": model.init_state()}
        )


def _drawn(model: Layer, family: Family, config: Config, key: Array) -> Params:
    usual = model.init(key)  # The compiler leaves out those that are not used.
    stacked = dict(zip(paths.leaf_paths(usual), leaf_owners(model, usual), strict=True))

    def one(keys: jax.tree_util.KeyPath, leaf: Array) -> Array:
        path = paths.from_key_path(keys)
        bare = paths.join(part for part in path.split("/") if not part.isdigit())
        initializer = family.draw(config, bare) if family.draw else None
        deviation = config.get("initializer_range")
        if initializer is None and deviation and leaf.ndim - stacked[path].stacked > 1:
            initializer = jax.nn.initializers.normal(deviation)
        if initializer is None:
            return leaf
        array = initializer(jax.random.fold_in(key, zlib.crc32(path.encode()) >> 1), leaf.shape)
        return jnp.asarray(array, leaf.dtype)

    return jax.tree.map_with_path(one, usual)


def add_tokens(pretrained: Pretrained, tokens: Sequence[Unchecked], *, key: Array) -> Pretrained:
    """The model with further tokens. Its tokenizer, table, head and config grow together.

    Old rows stay. A new one lies near their mean, so it hardly changes what the model predicts. A
    table that has rows to spare stays as it is.

    Args:
        pretrained: From `load` or `init`. Add LoRA and wrappers afterwards.
        tokens: Texts, or `tokenizers.AddedToken` objects for special ones. Known ones are skipped.
        key: For the new rows.
    """
    origin, key = pretrained._origin, checks.random_key(key)
    if pretrained.model != origin.build(pretrained.config):
        raise ValueError("the model has been edited. Add the tokens first, and edit it afterwards.")
    tokenizer = _text.copy_of(pretrained._tokenizer())
    tokenizer.add_tokens([tokens] if isinstance(tokens, str) else list(tokens))
    size = max(pretrained._complete["vocab_size"], max(tokenizer.get_vocab().values()) + 1)
    config = pretrained.config | {"vocab_size": size}
    model, keys = origin.build(config), iter(jax.random.split(key, 8))

    def grown(old: Array, like: jax.ShapeDtypeStruct) -> Array:
        if old.shape == like.shape:
            return old
        (axis,) = (i for i, size in enumerate(old.shape) if size != like.shape[i])
        mean, spread = (f(upcast(old), axis, keepdims=True) for f in (jnp.mean, jnp.std))
        shape = [
            n - m if i == axis else n
            for i, (n, m) in enumerate(zip(like.shape, old.shape, strict=True))
        ]
        new = mean + 0.01 * spread * jax.random.normal(next(keys), shape)
        return jnp.concatenate([old, new.astype(old.dtype)], axis)

    params = jax.tree.map(grown, pretrained.params, abstract_params(model))
    return dataclasses.replace(
        pretrained, model=model, params=params, config=config, tokenizer=tokenizer
    )
