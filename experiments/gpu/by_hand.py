"""The baselines: bfloat16 with AdamW and cuDNN's attention, as an expert would write them.

Each function gives a compiled program for a mesh with the one axis "rows".
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled

ADAMW, LOW = optax.adamw(1e-3), jnp.bfloat16


def on(mesh: Mesh, tree: Any, *axes: str | None) -> Any:
    """The outline of `tree` on that mesh. With "rows", it is split along its first axis."""
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def data(mesh: Mesh, dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
    return on(mesh, jax.ShapeDtypeStruct(shape, dtype), "rows")


def transformer(
    mesh: Mesh, *sizes: int, rows: int, steps: int, is_sharded: bool = False
) -> Compiled:
    """The maths of `jaxnn.transformer`, unrolled. Each block gathers any sharded params."""
    vocabulary, width, depth, heads = sizes
    block = dict.fromkeys("qkvo", (width, width)) | {"norm1": (width,), "norm2": (width,)}
    block |= {"up": _linear(width, 4 * width), "down": _linear(4 * width, width)}
    shapes = {"table": (vocabulary, width), "norm": (width,), "blocks": [block] * depth}
    is_sharded = is_sharded and mesh.size > 1

    def whole(array: jax.Array) -> jax.Array:
        return jax.lax.all_gather(array.astype(LOW), "rows", tiled=True) if is_sharded else array

    def loss(params: Any, ids: jax.Array, labels: jax.Array) -> Any:
        table = whole(params["table"])
        h = table[ids].astype(LOW)
        for block in jax.tree.map(whole, params["blocks"]):
            w = jax.tree.map(lambda array: array.astype(LOW), block)
            h += _causal_attention(mesh, w, h, width // heads)
            h += _dense(w["down"], jax.nn.gelu(_dense(w["up"], _rms_norm(h, w["norm2"]))))
        logits = _rms_norm(h, whole(params["norm"])) @ table.astype(LOW).T
        return _cross_entropy(logits, labels), None

    params, ids = _placed(shapes, mesh, *["rows"] * is_sharded), data(mesh, jnp.int32, rows, steps)
    return _step(
        mesh, _on_each_device(mesh, loss, params) if mesh.size > 1 else loss, params, ids, ids
    )


def _on_each_device(mesh: Mesh, loss: Callable[..., Any], params: Any) -> Callable[..., Any]:
    """Runs `loss(params, ids, labels)` on each device's rows and shards, and takes the mean."""
    split = PartitionSpec("rows")
    return jax.shard_map(
        lambda *arguments: jax.lax.pmean(loss(*arguments), "rows"),
        mesh=mesh,
        in_specs=(jax.tree.map(lambda array: array.sharding.spec, params), split, split),
        out_specs=PartitionSpec(),
        check_vma=False,
    )


def sharded_llama(mesh: Mesh, config: dict[str, Any], rows: int, steps: int) -> Compiled:
    """Every array is split, and gathered a block at a time. The gradient keeps the products."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    vocabulary, depth = config["vocab_size"], config["num_hidden_layers"]
    head_width = width // config["num_attention_heads"]
    shared = head_width * config["num_key_value_heads"]
    block = {"q": (width, width), "k": (width, shared), "v": (width, shared), "o": (width, width)}
    block |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    block |= {"norm1": (width,), "norm2": (width,)}
    ends = {"table": (vocabulary, width), "head": (width, vocabulary), "norm": (width,)}
    params = _placed(ends, mesh, "rows")
    stacked = {name: (depth, *size) for name, size in block.items()}
    params["blocks"] = _placed(stacked, mesh, None, "rows")

    def whole(array: jax.Array) -> jax.Array:
        return jax.lax.all_gather(array.astype(LOW), "rows", tiled=True)

    def one_block(h: jax.Array, block: Any) -> Any:
        w = jax.tree.map(whole, block)
        h += _causal_attention(mesh, w, h, head_width)
        x = _rms_norm(h, w["norm2"])
        return h + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"], None

    def loss(params: Any, ids: jax.Array, labels: jax.Array) -> Any:
        policy = jax.checkpoint_policies.dots_saveable
        lean = jax.checkpoint(one_block, policy=policy, prevent_cse=False)
        h, _ = jax.lax.scan(lean, whole(params["table"])[ids], params["blocks"])
        logits = _rms_norm(h, whole(params["norm"])) @ whole(params["head"])
        return _cross_entropy(logits, labels), None

    ids = data(mesh, jnp.int32, rows, steps)
    return _step(mesh, _on_each_device(mesh, loss, params), params, ids, ids)


def bert(mesh: Mesh, width: int, depth: int, heads: int, rows: int, steps: int) -> Compiled:
    """A classifier of padded texts, with a dropout of 0.1 everywhere but within attention."""
    tables = {"words": (30_522, width), "positions": (512, width), "types": (2, width)}
    sizes = tables | {"norm": _norm(width), "blocks": [_encoder_block(width)] * depth}
    sizes |= {"pooler": _linear(width, width), "head": _linear(width, 2)}

    def loss(params: Any, ids: jax.Array, lengths: jax.Array, labels: jax.Array, key: Any) -> Any:
        keys = iter(jax.random.split(key, 2 * depth + 2))

        def drop(h: jax.Array) -> jax.Array:
            return jnp.where(jax.random.bernoulli(next(keys), 0.9, h.shape), h / 0.9, 0)

        h = params["words"][ids] + (params["positions"][:steps] + params["types"][0])[None]
        h = drop(_layer_norm(params["norm"], h))
        for w in params["blocks"]:
            h = _layer_norm(w["norm1"], h + drop(_attention(mesh, w, h, heads, lengths)))
            h = _layer_norm(w["norm2"], h + drop(_feed_forward(w, h)))
        pooled = drop(jnp.tanh(_dense(params["pooler"], h[:, 0])))
        return _cross_entropy(_dense(params["head"], pooled), labels), None

    ids, each = data(mesh, jnp.int32, rows, steps), data(mesh, jnp.int32, rows)
    key = on(mesh, jax.eval_shape(jax.random.key, 0))
    return _step(mesh, loss, _placed(sizes, mesh), ids, each, each, key)


def vit(mesh: Mesh, width: int, depth: int, heads: int, rows: int, side: int) -> Compiled:
    """A classifier of square images, with patches of 16 pixels."""
    count = side // 16
    sizes = {"patches": _linear(16 * 16 * 3, width), "token": (width,)}
    sizes |= {"positions": (1 + count**2, width), "blocks": [_encoder_block(width)] * depth}
    sizes |= {"norm": _norm(width), "head": _linear(width, 1000)}

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> Any:
        patches = images.astype(LOW).reshape(rows, count, 16, count, 16, 3).swapaxes(2, 3)
        h = _dense(params["patches"], patches.reshape(rows, count**2, -1))
        token = jnp.broadcast_to(params["token"].astype(LOW), (rows, 1, width))
        h = jnp.concatenate([token, h], axis=1) + params["positions"].astype(LOW)[None]
        # cuDNN's gradient wants an even length, so one step of padding goes through all blocks.
        lengths = jnp.full(rows, h.shape[1], jnp.int32)
        h = jnp.pad(h, [(0, 0), (0, h.shape[1] % 2), (0, 0)])
        for w in params["blocks"]:
            h += _attention(mesh, w, _layer_norm(w["norm1"], h), heads, lengths)
            h += _feed_forward(w, _layer_norm(w["norm2"], h))
        logits = _dense(params["head"], _layer_norm(params["norm"], h[:, 0]))
        return _cross_entropy(logits, labels), None

    images, labels = data(mesh, jnp.float32, rows, side, side, 3), data(mesh, jnp.int32, rows)
    return _step(mesh, loss, _placed(sizes, mesh), images, labels)


def resnet(mesh: Mesh, depths: list[int], width: int, rows: int, side: int) -> Compiled:
    """With bottleneck blocks, channels last, and batch norm's two sums in one pass."""

    def unit(size: int, inputs: int, outputs: int) -> Any:
        return {"kernel": (size, size, inputs, outputs), **_norm(outputs)}

    blocks, strides, inputs = [], [], width
    for stage, depth in enumerate(depths):
        for i in range(depth):
            inner = width << stage
            main = [unit(1, inputs, inner), unit(3, inner, inner), unit(1, inner, 4 * inner)]
            blocks.append({"main": main} | ({} if i else {"skip": unit(1, inputs, 4 * inner)}))
            strides.append(2 if stage and not i else 1)
            inputs = 4 * inner
    sizes = {"stem": unit(7, 3, width), "blocks": blocks, "head": _linear(inputs, 1000)}

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> Any:
        statistics = []

        def run(w: Any, x: jax.Array, stride: int = 1) -> jax.Array:
            kernel, gap = w["kernel"].astype(LOW), len(w["kernel"]) // 2
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride,) * 2, [(gap, gap)] * 2, dimension_numbers=layout
            ).astype(jnp.float32)
            mean = x.mean((0, 1, 2))
            variance = jnp.maximum((x * x).mean((0, 1, 2)) - mean * mean, 0)
            statistics.append((mean, variance))
            factor = jax.lax.rsqrt(variance + 1e-5) * w["scale"]
            return ((x - _wide(mean, x)) * _wide(factor, x) + _wide(w["bias"], x)).astype(LOW)

        h = jax.nn.relu(run(params["stem"], images.astype(LOW), 2))
        gaps = (0, 0), (1, 1), (1, 1), (0, 0)
        h = jax.lax.reduce_window(h, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), gaps)
        for w, stride in zip(params["blocks"], strides, strict=True):
            y = jax.nn.relu(run(w["main"][0], h))
            y = run(w["main"][2], jax.nn.relu(run(w["main"][1], y, stride)))
            h = jax.nn.relu(y + (run(w["skip"], h, stride) if "skip" in w else h))
        return _cross_entropy(_dense(params["head"], h.mean((1, 2))), labels), statistics

    images, labels = data(mesh, jnp.float32, rows, side, side, 3), data(mesh, jnp.int32, rows)
    return _step(mesh, loss, _placed(sizes, mesh), images, labels)


def scoring(mesh: Mesh, widths: list[int], rows: int) -> Compiled:
    """The loss and accuracy of a dense network, under a plain `jit`."""

    def score(params: Any, x: jax.Array, labels: jax.Array) -> Any:
        x = x.astype(LOW)
        for w in params[:-1]:
            x = jax.nn.relu(_dense(w, x))
        logits = _dense(params[-1], x)
        return _cross_entropy(logits, labels), (logits.argmax(-1) == labels).mean()

    params = _placed(list(map(_linear, widths, widths[1:])), mesh)
    x, labels = data(mesh, jnp.float32, rows, widths[0]), data(mesh, jnp.int32, rows)
    return jax.jit(score).lower(params, x, labels).compile()


def _linear(inputs: int, outputs: int) -> Any:
    return {"weight": (inputs, outputs), "bias": (outputs,)}


def _norm(width: int) -> Any:
    return {"scale": (width,), "bias": (width,)}


def _encoder_block(width: int) -> Any:
    block = dict.fromkeys("qkvo", _linear(width, width))
    block |= {"up": _linear(width, 4 * width), "down": _linear(4 * width, width)}
    return block | {"norm1": _norm(width), "norm2": _norm(width)}


def _wide(vector: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector, x.shape)


def _dense(w: Any, x: jax.Array) -> jax.Array:
    y = x @ w["weight"].astype(LOW)
    return y + _wide(w["bias"].astype(LOW), y)


def _feed_forward(w: Any, x: jax.Array) -> jax.Array:
    return _dense(w["down"], jax.nn.gelu(_dense(w["up"], x), approximate=False))


def _rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    inverse = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return (x * inverse * _wide(scale, x)).astype(LOW)


def _layer_norm(w: Any, x: jax.Array) -> jax.Array:
    x = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-12)
    return (x * _wide(w["scale"], x) + _wide(w["bias"], x)).astype(LOW)


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 10_000 ** (-jnp.arange(half) / half))[None, :, None]
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(LOW)


def _mixed(mesh: Mesh, *qkv: jax.Array, **options: Any) -> jax.Array:
    kind: Any = "cudnn" if mesh.devices.flat[0].platform == "gpu" else "xla"
    return jax.nn.dot_product_attention(*qkv, implementation=kind, **options)


def _causal_attention(mesh: Mesh, w: Any, h: jax.Array, head_width: int) -> jax.Array:
    x = _rms_norm(h, w["norm1"])
    q, k, v = ((x @ w[name]).reshape(*h.shape[:2], -1, head_width) for name in "qkv")
    return _mixed(mesh, _rotated(q), _rotated(k), v, is_causal=True).reshape(h.shape) @ w["o"]


def _attention(mesh: Mesh, w: Any, x: jax.Array, heads: int, lengths: jax.Array) -> jax.Array:
    q, k, v = (_dense(w[name], x).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    return _dense(w["o"], _mixed(mesh, q, k, v, key_value_seq_lengths=lengths).reshape(x.shape))


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    wide = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()


def _placed(sizes: Any, mesh: Mesh, *axes: str | None) -> Any:
    def outline(size: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return on(mesh, jax.ShapeDtypeStruct(size, jnp.float32), *axes)

    return jax.tree.map(outline, sizes, is_leaf=lambda size: type(size) is tuple)


def _step(mesh: Mesh, loss: Callable[..., Any], params: Any, *batch: Any) -> Compiled:
    def step(state: Any, *batch: Any) -> Any:
        params, opt_state = state
        results, grads = jax.value_and_grad(loss, has_aux=True)(params, *batch)
        updates, opt_state = ADAMW.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), results

    adam, *rest = jax.eval_shape(ADAMW.init, params)
    opt_state = adam._replace(count=on(mesh, adam.count), mu=params, nu=params), *rest
    return jax.jit(step, donate_argnums=0).lower((params, opt_state), *batch).compile()
