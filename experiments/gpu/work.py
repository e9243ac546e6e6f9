"""The work that is compared on an accelerator: jaxnn's program and the baseline's for each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.stages import Compiled

import jaxnn
from experiments.gpu import by_hand
from experiments.gpu.by_hand import ADAMW, data, on
from jaxnn._generation import decoding
from jaxnn._generation.sampling import make_sampler
from jaxnn.hub._families import FAMILIES


class Work(NamedTuple):
    ours: Callable[[], Compiled]
    by_hand: Callable[[], Compiled]


def llama(width: int, inner: int, depth: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 128_256}
    return sizes | others


LLAMA_1B = llama(2048, 8192, 16, 32, tie_word_embeddings=True)
LLAMA_8B, LLAMA_70B = llama(4096, 14_336, 32, 32), llama(8192, 28_672, 80, 64)


def published(kind: str, head: str, **config: Any) -> jaxnn.Layer:
    """The model that `hub.load` builds for such a config, without its weights."""
    family = FAMILIES[kind]
    return family.build({**(family.defaults or {}), **config}, head)


def outline(model: jaxnn.Layer) -> Any:
    return jax.eval_shape(model.init, jax.random.key(0))


def step_plan(
    mesh: Mesh, model: jaxnn.Layer, x: Any, y: Any, is_sharded: bool | None = None, **options: Any
) -> jaxnn.Plan:
    """Of a step in bfloat16. By default, the params are sharded if the mesh has several devices."""
    model = jaxnn.LowPrecision(model)
    params = on(mesh, outline(model))
    if mesh.size > 1 if is_sharded is None else is_sharded:
        layout = jaxnn.shardings(model, mesh)
        params = jax.tree.map(lambda leaf, where: leaf.update(sharding=where), params, layout)
    return jaxnn.plan(model, params, x, y, optimizer=ADAMW, **options)


def _step(mesh: Mesh, model: jaxnn.Layer, x: Any, y: Any) -> Callable[[], Compiled]:
    return lambda: step_plan(mesh, model, x, y).compiled


def transformer(
    mesh: Mesh, *sizes: int, rows: int = 32, steps: int = 1024, is_sharded: bool = False
) -> Work:
    model, ids = jaxnn.transformer(*sizes), data(mesh, jnp.int32, rows, steps)
    return Work(
        lambda: step_plan(mesh, model, ids, ids, is_sharded).compiled,
        lambda: by_hand.transformer(mesh, *sizes, rows=rows, steps=steps, is_sharded=is_sharded),
    )


def train_step(mesh: Mesh, *sizes: int, rows: int = 32, steps: int = 1024) -> Work:
    """`transformer` in a loop of one's own: `train_step` under `jit`, with its state donated."""
    model, ids = jaxnn.LowPrecision(jaxnn.transformer(*sizes)), data(mesh, jnp.int32, rows, steps)

    def ours() -> Compiled:
        start = functools.partial(jaxnn.init_train_state, model, optimizer=ADAMW)
        state = on(mesh, jax.eval_shape(start, outline(model), key=jax.random.key(0)))
        step = jax.jit(functools.partial(jaxnn.train_step, model, ADAMW), donate_argnums=0)
        return step.lower(state, ids, ids).compile()

    return Work(ours, transformer(mesh, *sizes, rows=rows, steps=steps).by_hand)


def sharded_llama(mesh: Mesh, config: dict[str, Any], steps: int = 4096) -> Work:
    model, ids = published("llama", "next_token", **config), data(mesh, jnp.int32, mesh.size, steps)
    baseline = functools.partial(by_hand.sharded_llama, mesh, config, mesh.size, steps)
    return Work(_step(mesh, model, ids, ids), baseline)


def _encoder(width: int, depth: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    return sizes | {"num_attention_heads": heads, "attention_probs_dropout_prob": 0.0}


def bert(mesh: Mesh, *sizes: int, rows: int = 64, steps: int = 512) -> Work:
    model = published("bert", "classes", num_labels=2, **_encoder(*sizes))
    each = data(mesh, jnp.int32, rows)
    x = jaxnn.Padded(data(mesh, jnp.int32, rows, steps), each)
    baseline = functools.partial(by_hand.bert, mesh, *sizes, rows, steps)
    return Work(_step(mesh, model, x, each), baseline)


def _images(mesh: Mesh, rows: int, side: int) -> tuple[Any, Any]:
    return data(mesh, jnp.float32, rows, side, side, 3), data(mesh, jnp.int32, rows)


def vit(mesh: Mesh, *sizes: int, rows: int = 128, side: int = 224) -> Work:
    model = published("vit", "classes", num_labels=1000, image_size=side, **_encoder(*sizes))
    baseline = functools.partial(by_hand.vit, mesh, *sizes, rows, side)
    return Work(_step(mesh, model, *_images(mesh, rows, side)), baseline)


def resnet(mesh: Mesh, depths: list[int], width: int, rows: int = 128, side: int = 224) -> Work:
    widths = {"embedding_size": width, "hidden_sizes": [4 * width << i for i in range(len(depths))]}
    model = published("resnet", "classes", num_labels=1000, depths=depths, **widths)
    baseline = functools.partial(by_hand.resnet, mesh, depths, width, rows, side)
    return Work(_step(mesh, model, *_images(mesh, rows, side)), baseline)


def scoring(mesh: Mesh, widths: list[int], rows: int = 1_000_000) -> Work:
    model = jaxnn.LowPrecision(jaxnn.mlp(widths))
    x, y = data(mesh, jnp.float32, rows, widths[0]), data(mesh, jnp.int32, rows)
    return Work(
        lambda: jaxnn.plan(model, on(mesh, outline(model)), x, y).compiled,
        functools.partial(by_hand.scoring, mesh, widths, rows),
    )


def token(mesh: Mesh, config: dict[str, Any], rows: int = 1, room: int = 2048) -> tuple[Any, int]:
    """One turn of `generate`'s loop, and the bytes of the bfloat16 weights and the cache."""
    model = published("llama", "next_token", **config)
    decode_config = decoding.DecodeConfig(
        model, room, outputs_probabilities=False, verify=False, takes_padded=True, cpu=False
    )
    params = jax.tree.map(lambda leaf: leaf.update(dtype=jnp.bfloat16), outline(model))
    prompts = jaxnn.Padded(jnp.zeros((rows, 2), jnp.int32), jnp.full(rows, 2))
    sampler, no_stop = make_sampler(None, 1.0, None, None), jnp.zeros((0, 1), jnp.int32)
    inputs = decoding.DecodeInputs(
        params, model.init_state(), prompts, None, None, sampler, no_stop
    )
    carry = jax.eval_shape(functools.partial(decoding.prefill, decode_config), inputs)

    def turn(progress: Any, inputs: Any) -> Any:
        get_logits = functools.partial(decoding.next_logits, decode_config, inputs)
        return decoding.take_step(decode_config, inputs, get_logits, progress)[0]

    progress = decoding.init_text(decode_config, prompts), carry, jnp.int32(0)
    arguments = on(mesh, jax.eval_shape(lambda tree: tree, (progress, inputs)))
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((params, carry)))
    return jax.jit(turn, donate_argnums=0).lower(*arguments).compile(), held
