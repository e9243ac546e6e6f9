"""Calls cuDNN's fused attention, and works around its limits on masks, lengths and sharding.

Throughout, `q`, `k` and `v` have shape `(batch, time, heads, features)`. An `AttentionMask` says
which keys a query may see: by causality, a sliding window, the keys' lengths, or a boolean array.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

from jaxnn._backend.devices import Device
from jaxnn._backend.gpu import kernels, rules
from jaxnn._core.arrays import append_axes, upcast
from jaxnn._core.attention_mask import AttentionMask
from jaxnn._core.types import Array

# Tests on CPU set this to "xla", to check the arguments that cuDNN would get.
IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"


def has_cudnn(device: Device) -> bool:
    """Returns whether `device` can run cuDNN's attention, which needs Ampere or a later GPU."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= 8 and _is_cudnn_installed()


@functools.cache
def all_gpus_have_cudnn() -> bool:
    """Returns whether cuDNN's attention works on whichever local CUDA device the code runs on."""
    if not _is_cudnn_installed():
        return False
    try:
        return all(map(has_cudnn, jax.local_devices(backend="cuda")))
    except RuntimeError:  # There is no CUDA device, so code for one can only be compiled, not run.
        return True


@functools.cache
def _is_cudnn_installed() -> bool:
    x = jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.bfloat16)
    kernel = _AttentionKernel(causal=False, window=None, has_lengths=False, has_mask=False)
    try:
        jax.eval_shape(kernel.fused, x, x, x)
    except RuntimeError:
        return False
    return True


def is_supported(q: Array, k: Array, v: Array, visible: AttentionMask) -> bool:
    """Returns whether `fused_attention` can handle these shapes, dtypes and kinds of masking."""
    is_16_bit = q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2
    head_size_fits = q.shape[-1] % 8 == 0 and q.shape[-1] == v.shape[-1] <= 128
    if not (is_16_bit and head_size_fits and q.size and k.size and q.shape[1] > 1):
        return False
    if visible.mask is not None and not _hides_only_keys(visible):
        bias_elements = len(q) * visible.mask.shape[1] * q.shape[1] * k.shape[1]
        if bias_elements > max(visible.mask.size, rules.MAX_EXPANDED_MASK_ELEMENTS):
            return False
    # A sliding window that lies past the last key is empty, and cuDNN's result is then undefined.
    may_pass_last_key = visible.lengths is not None or q.shape[1] > k.shape[1]
    return not (visible.window and may_pass_last_key)


def fused_attention(q: Array, k: Array, v: Array, visible: AttentionMask) -> Array:
    """Computes `softmax(q @ k.T) @ v` over the visible keys. The result has the shape of `q`.

    The scores are not scaled here. A sequence with no keys (`visible.lengths` is 0) gets arbitrary
    finite values, which the caller must ignore.
    """
    if visible.mask is None:
        return _pad_and_call(q, k, v, visible)
    if _hides_only_keys(visible):
        return _pad_and_call(q, *_move_visible_keys_first(k, v, visible))
    # cuDNN masks a score by adding a large negative number, which fails in two cases. A masked key
    # that is not finite still gives NaN. And a query that sees no key in some head gets the mean of
    # all the values. So non-finite keys are zeroed here, and the outputs are corrected afterwards.
    sees_key = visible.as_mask(jnp.arange(q.shape[1])[None], jnp.arange(k.shape[1])[None])
    assert sees_key is not None
    is_finite = jnp.isfinite(k).all(axis=(2, 3))
    sees_any = sees_key.any(axis=-1, keepdims=True)
    sees_nonfinite = (sees_key & ~is_finite[:, None, None]).any(axis=-1, keepdims=True)
    k = jnp.where(append_axes(is_finite, 4), k, 0)
    y = _pad_and_call(q, k, v, visible._replace(mask=visible.mask | ~sees_any))
    # A query gets NaN if it sees a non-finite key, and 0 if it sees no key. This multiplies instead
    # of selecting, so that a NaN output has a NaN gradient too.
    return y * jnp.where(sees_nonfinite, jnp.nan, sees_any.astype(y.dtype)).swapaxes(1, 2)


def _hides_only_keys(visible: AttentionMask) -> bool:
    """Returns whether all the queries and heads of a sequence see the same keys."""
    assert visible.mask is not None
    return visible.mask.shape[1:3] == (1, 1) and not (visible.causal or visible.window)


def _move_visible_keys_first(
    k: Array, v: Array, visible: AttentionMask
) -> tuple[Array, Array, AttentionMask]:
    """Turns a mask of keys into lengths, for which cuDNN needs no bias of quadratic size.

    The order of the keys does not matter, since any position encoding is already part of them.
    """
    sees_key = visible.as_mask(jnp.zeros((1, 1), int), jnp.arange(k.shape[1])[None])
    assert sees_key is not None
    # Unlike `broadcast_to`, this also gives the mask the sharding of the keys.
    sees_key = sees_key[:, 0, 0] & jnp.ones_like(k[:, :, 0, 0], bool)
    order = jnp.argsort(~sees_key, axis=1)
    k, v = (jnp.take_along_axis(a, append_axes(order, 4), axis=1) for a in (k, v))
    return k, v, AttentionMask(lengths=sees_key.sum(axis=1))


def _pad_and_call(q: Array, k: Array, v: Array, visible: AttentionMask) -> Array:
    """Calls cuDNN with the time axes padded to even lengths, which its backward pass requires."""
    batch, num_queries, num_keys = *q.shape[:2], k.shape[1]
    causal, window, lengths, mask = visible
    if lengths is not None:
        # cuDNN leaves the gradient of padded keys unwritten, and needs one key in every sequence.
        is_real = append_axes(jnp.arange(num_keys)[None] < jnp.asarray(lengths)[:, None], 4)
        k, v = jnp.where(is_real, k, 0), jnp.where(is_real, v, 0)
        lengths = jnp.clip(lengths, 1, num_keys).astype(jnp.int32)
    elif num_keys % 2 and not (causal and num_queries <= num_keys):
        lengths = jnp.full(batch, num_keys, jnp.int32)  # This hides the key that is added below.
    q, k, v = (jnp.pad(a, [(0, 0), (0, a.shape[1] % 2), (0, 0), (0, 0)]) for a in (q, k, v))
    if mask is not None:
        mask = jnp.broadcast_to(mask, (batch, mask.shape[1], num_queries, num_keys))
        mask = jnp.pad(mask, [(0, 0), (0, 0), (0, num_queries % 2), (0, num_keys % 2)], mode="edge")
    kernel = _AttentionKernel(
        causal, window, has_lengths=lengths is not None, has_mask=mask is not None
    )
    extras = (array for array in (lengths, mask) if array is not None)
    return _call_on_each_device(kernel, q, k, v, *extras)[:, :num_queries]


@dataclasses.dataclass(frozen=True)
class _AttentionKernel:
    """A `kernels.Kernel`: attention with a fast `fused` method and an equivalent `reference`.

    The inputs are `q, k, v`, followed by the lengths and the mask if present.
    """

    causal: bool
    window: int | None
    has_lengths: bool
    has_mask: bool
    is_under_vmap: bool = False

    def fused(self, *inputs: Array) -> Array:
        return self._attend(IMPLEMENTATION, *inputs)

    def reference(self, *inputs: Array) -> Array:
        q, k, v, *extras = inputs
        return self._attend("xla", upcast(q), upcast(k), upcast(v), *extras).astype(q.dtype)

    def for_vmap(self) -> "_AttentionKernel":
        return dataclasses.replace(self, is_under_vmap=True)

    def _attend(
        self, implementation: Literal["cudnn", "xla"], q: Array, k: Array, v: Array, *extras: Array
    ) -> Array:
        mask = extras[-1] if self.has_mask else None
        if mask is not None and self.is_under_vmap:  # JAX's `vmap` rule needs a mask for each head.
            mask = jnp.broadcast_to(mask, (len(q), q.shape[2], *mask.shape[2:]))
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=mask,
            scale=1.0,
            is_causal=self.causal,
            key_value_seq_lengths=extras[0] if self.has_lengths else None,
            local_window_size=(self.window - 1, 0) if self.window else None,
            implementation=implementation,
        )


def _call_on_each_device(kernel: _AttentionKernel, *inputs: Array) -> Array:
    """Calls `kernel`, under `shard_map` if the inputs are on a mesh.

    cuDNN supports only even sharding of the batch and the heads, so the compiler must not choose
    the sharding. The batch is sharded over the mesh's first axis and the heads over its other axes.
    Either one is replicated if it does not divide evenly.
    """
    call = functools.partial(kernels.call, kernel)
    q, k, *_ = inputs
    meshes = (jax.typeof(array).sharding.mesh for array in inputs)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.size == 1:
        return call(*inputs)
    axis_types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    # A Manual axis is already handled by a `shard_map` of the user's.
    free_axes = [name for name, axis_type in axis_types.items() if axis_type != AxisType.Manual]
    if not free_axes:
        return call(*inputs)

    def axes_if_divisible(size: int, axes: list[str]) -> tuple[str, ...] | None:
        num_shards = math.prod(mesh.shape[axis] for axis in axes)
        return tuple(axes) if axes and size % num_shards == 0 else None

    batch_axes = axes_if_divisible(len(q), free_axes[:1])
    head_axes = None if kernel.has_mask else axes_if_divisible(k.shape[2], free_axes[1:])
    qkv_spec = PartitionSpec(batch_axes, None, head_axes)
    specs = [qkv_spec] * 3 + [PartitionSpec(batch_axes)] * (len(inputs) - 3)
    sharded_call: Callable[..., Array] = jax.shard_map(
        call,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=qkv_spec,
        axis_names=set(free_axes),
        check_vma=False,
    )
    if AxisType.Explicit not in axis_types.values():
        return sharded_call(*inputs)
    resharded = (
        jax.sharding.reshard(array, jax.NamedSharding(mesh, spec))
        for array, spec in zip(inputs, specs, strict=True)
    )
    return jax.sharding.reshard(sharded_call(*resharded), jax.typeof(q).sharding)
