"""cuDNN's fused attention, and when it can be used."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

from jaxnn._backend.gpu import kernels
from jaxnn._core.arrays import append_axes, upcast
from jaxnn._core.attention_mask import AttentionMask
from jaxnn._core.types import Array, Unchecked

IMPLEMENTATION: Unchecked = "cudnn"


def has_cudnn(device: Unchecked) -> bool:
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= 8 and _is_installed()


@functools.cache
def serves_every_gpu() -> bool:
    """For code whose device only lowering will tell: whether any CUDA device here would do."""
    if not _is_installed():
        return False
    try:
        return all(map(has_cudnn, jax.local_devices(backend="cuda")))
    except RuntimeError:  # There are none, so the code can only be compiled.
        return True


@functools.cache
def _is_installed() -> bool:
    x = jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.bfloat16)
    try:
        jax.eval_shape(_Call(False, None, False, False).fast, x, x, x)
    except RuntimeError:
        return False
    return True


def fits(q: Array, k: Array, v: Array, visible: AttentionMask) -> bool:
    """For arrays of shape `(batch, time, heads, features)`."""
    has_kernel = q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2 and q.size and k.size
    has_kernel = has_kernel and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128
    # A window that lies past the keys' end is empty, for which cuDNN promises nothing.
    may_pass_the_end = visible.lengths is not None or q.shape[1] > k.shape[1]
    return bool(has_kernel and q.shape[1] > 1 and not (visible.window and may_pass_the_end))


def fused(q: Array, k: Array, v: Array, visible: AttentionMask) -> Array:
    """`softmax(q @ k.T) @ v`, in the shape of `q`.

    Where the lengths leave a row no key, it has any finite values, which the caller must not use.
    """
    if visible.mask is None:
        return _by_kernel(q, k, v, visible)
    # cuDNN adds a large negative number to the masked scores. That does not hide a key that is not
    # finite, and a query that sees nothing in some head would get the mean of all values there.
    seen = visible.as_mask(jnp.arange(q.shape[1])[None], jnp.arange(k.shape[1])[None])
    assert seen is not None
    is_finite = jnp.isfinite(k).all(axis=(2, 3))
    sees_any = seen.any(axis=-1, keepdims=True)
    is_spoiled = (seen & ~is_finite[:, None, None]).any(axis=-1, keepdims=True)
    k = jnp.where(append_axes(is_finite, 4), k, 0)
    y = _by_kernel(q, k, v, visible._replace(mask=visible.mask | ~sees_any))
    # Multiply, not select: the gradient must be NaN too.
    return y * jnp.where(is_spoiled, jnp.nan, sees_any.astype(y.dtype)).swapaxes(1, 2)


def _by_kernel(q: Array, k: Array, v: Array, visible: AttentionMask) -> Array:
    rows, time, count = *q.shape[:2], k.shape[1]
    causal, window, lengths, mask = visible
    if lengths is not None:
        # cuDNN does not write the gradient of the padding, and needs a key in each row.
        is_real = append_axes(jnp.arange(count)[None] < jnp.asarray(lengths)[:, None], 4)
        k, v = jnp.where(is_real, k, 0), jnp.where(is_real, v, 0)
        lengths = jnp.clip(lengths, 1, count).astype(jnp.int32)
    elif count % 2 and not (causal and time <= count):
        lengths = jnp.full(rows, count, jnp.int32)
    # Its gradient takes only even lengths.
    q, k, v = (jnp.pad(a, [(0, 0), (0, a.shape[1] % 2), (0, 0), (0, 0)]) for a in (q, k, v))
    if mask is not None:
        mask = jnp.broadcast_to(mask, (rows, mask.shape[1], time, count))
        mask = jnp.pad(mask, [(0, 0), (0, 0), (0, time % 2), (0, count % 2)], mode="edge")
    kernel = _Call(causal, window, lengths is not None, mask is not None)
    others = (array for array in (lengths, mask) if array is not None)
    return _on_each_device(kernel, q, k, v, *others)[:, :time]


@dataclasses.dataclass(frozen=True)
class _Call:
    """A `kernels.Kernel` of the queries, keys and values, and then any lengths and mask."""

    causal: bool
    window: int | None
    has_lengths: bool
    has_mask: bool
    is_mapped: bool = False

    def fast(self, *inputs: Array) -> Array:
        return self._attend(IMPLEMENTATION, *inputs)

    def plain(self, *inputs: Array) -> Array:
        return self._attend("xla", *map(upcast, inputs[:3]), *inputs[3:]).astype(inputs[0].dtype)

    def mapped(self) -> "_Call":
        return dataclasses.replace(self, is_mapped=True)

    def _attend(self, kind: Unchecked, q: Array, k: Array, v: Array, *others: Array) -> Array:
        mask = others[-1] if self.has_mask else None
        if mask is not None and self.is_mapped:  # JAX's rule for `vmap` needs one for each head.
            mask = jnp.broadcast_to(mask, (len(q), q.shape[2], *mask.shape[2:]))
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=mask,
            scale=1.0,
            is_causal=self.causal,
            key_value_seq_lengths=others[0] if self.has_lengths else None,
            local_window_size=(self.window - 1, 0) if self.window else None,
            implementation=kind,
        )


def _on_each_device(kernel: _Call, *inputs: Array) -> Array:
    """cuDNN takes only equal shares of whole rows and heads, so the compiler must not choose.

    The rows are split over a mesh's first axis, and the heads over its others, where they divide.
    """
    call, (q, k, *_) = functools.partial(kernels.call, kernel), inputs
    mesh = next((m for a in inputs if not (m := jax.typeof(a).sharding.mesh).empty), None)
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True)) if mesh else {}
    free = [name for name, kind in kinds.items() if kind != AxisType.Manual]
    if mesh is None or not free or mesh.size == 1:
        return call(*inputs)

    def if_it_divides(size: int, names: list[str]) -> tuple[str, ...] | None:
        return tuple(names) if names and size % math.prod(map(mesh.shape.get, names)) == 0 else None

    rows = if_it_divides(len(q), free[:1])
    heads = None if kernel.has_mask else if_it_divides(k.shape[2], free[1:])
    specs = [PartitionSpec(rows, None, heads)] * 3 + [PartitionSpec(rows)] * (len(inputs) - 3)
    shares: Unchecked = jax.shard_map(
        call,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=specs[0],
        axis_names=set(free),
        check_vma=False,
    )
    if AxisType.Explicit not in kinds.values():
        return shares(*inputs)
    moved = (
        jax.sharding.reshard(a, jax.NamedSharding(mesh, s))
        for a, s in zip(inputs, specs, strict=True)
    )
    return jax.sharding.reshard(shares(*moved), jax.typeof(q).sharding)
