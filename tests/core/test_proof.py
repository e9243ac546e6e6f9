"""Tests the proof that a function is independent across rows, or across time steps.

Code that the proof accepts must really be independent, and ordinary code must be accepted. The
proof has no public API, so these tests call it directly.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxnn._core import proof
from tests.support import close

SHAPE = 6, 6, 6  # Equal sizes, so that the proof cannot identify an axis by its size.


def is_rowwise(function, *shapes, derivatives=True):
    """Runs the proof for rows. `shapes` has a pair `(shape, dtype)` for each argument."""

    def trace(rows):
        arrays = (jax.ShapeDtypeStruct((rows, *shape[1:]), dtype) for shape, dtype in shapes)
        return jax.make_jaxpr(function)(*arrays)

    first_shape, _ = shapes[0]
    return proof.prove_rowwise(trace, first_shape[0], 3, derivatives=derivatives)


def is_stepwise(function, *shapes):
    """Runs the proof for time steps, with axis 1 as time."""
    steps = proof.symbolic_length()
    arrays = [jax.ShapeDtypeStruct((shape[0], steps, *shape[2:]), dtype) for shape, dtype in shapes]
    proven = proof.prove_stepwise(function, arrays)
    return proven is not None and proof.time_axes(proven.results) == [1]


def identity_with_vjp(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return identity


def identity_with_jvp(rule):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: rule(tangent))
    return identity


def operations_along(axis):
    """Returns shape-preserving functions of a 3-D array, most of which mix slices along `axis`."""
    leading = (slice(None),) * axis
    other_axes = [i for i in range(3) if i != axis]

    def positions(x):
        return jnp.expand_dims(jnp.arange(x.shape[axis]), other_axes)

    def flatten_from_axis(x):
        return x.reshape(*x.shape[:axis], -1)

    def scan_sum(x):
        moved = jnp.moveaxis(x, axis, 0)
        return jnp.moveaxis(jax.lax.scan(lambda h, a: (h + a, h), moved[0], moved)[1], 0, axis)

    def shift_by_padding(x):
        return jax.lax.pad(x, 0.0, [(1, -1, 0) if i == axis else (0, 0, 0) for i in range(3)])

    def window_sum(x):
        sizes = [2 if i == axis else 1 for i in range(3)]
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, sizes, (1, 1, 1), "SAME")

    def gram_matmul(x):
        moved = jnp.moveaxis(x, axis, -1)
        return jnp.moveaxis(moved @ (moved.mT @ moved) / 9, -1, axis)

    def gather_with_arange(x):
        flat = jnp.moveaxis(x, axis, 0)
        picked = flat[jnp.arange(flat.shape[0]), (flat[:, 0, 0] > 0) * 1]
        return x + jnp.moveaxis(picked[:, None], 0, axis)

    return [
        lambda x: x - x.mean(axis, keepdims=True),
        lambda x: x / (1 + abs(x).max(axis, keepdims=True)),
        lambda x: jax.nn.softmax(x, axis),
        lambda x: x.cumsum(axis),
        lambda x: jnp.sort(x, axis),
        lambda x: jnp.flip(x, axis),
        lambda x: jnp.roll(x, 1, axis),
        lambda x: x + positions(x),
        lambda x: x / x.shape[axis],
        lambda x: x / jnp.array([x.shape[axis]])[None, None],
        lambda x: x ** (1 + x.shape[axis] % 2),
        lambda x: x + x[*leading, :1],
        lambda x: x.at[*leading, 0].set(1.0),
        lambda x: x.at[*leading, 4:].add(x[*leading, :-4]),
        lambda x: jnp.take_along_axis(x, x.argsort(axis), axis),
        lambda x: jnp.take(x, (x[0, 0, 0] > 0)[None] * 1, axis) + x,
        lambda x: jnp.concatenate([x, jnp.sin(x)], axis)[*leading, 1 : x.shape[axis] + 1],
        lambda x: jnp.flip(flatten_from_axis(x), -1).reshape(x.shape),
        lambda x: jnp.sin(flatten_from_axis(x)).reshape(x.shape),
        lambda x: jnp.moveaxis(x, axis, -1).reshape(x.shape),
        lambda x: jax.lax.cond(x.shape[axis] > 4, jnp.sin, jnp.cos, x),
        lambda x: jnp.sin(x) if x.shape[axis] > 4 else jnp.cos(x),
        lambda x: jax.vmap(lambda a: a - a.mean(), axis, axis)(x),
        identity_with_vjp(lambda g: g - g.mean(axis, keepdims=True)),
        identity_with_jvp(lambda t: t.cumsum(axis)),
        jax.checkpoint(lambda x: x * x.sum(axis, keepdims=True)),
        *(scan_sum, shift_by_padding, window_sum, gram_matmul, gather_with_arange),
    ]


def random_code(rng):
    """Composes one or two random operations, sometimes with a skip connection."""
    operations = [rng.choice(operations_along(rng.integers(3))) for _ in range(rng.integers(1, 3))]
    has_skip = rng.random() < 0.3

    def code(x):
        y = x
        for operation in operations:
            y = operation(y)
        return jnp.tanh(y) + x if has_skip else y

    return code


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "steps"])
@pytest.mark.slow
def test_proven_random_code_gives_the_same_values_and_gradients_on_slices(seed, axis):
    rng, proven = np.random.default_rng(seed), []
    x, cotangent = rng.normal(size=(2, *SHAPE)).astype("f4")
    for _ in range(40):
        code = random_code(rng)
        proven.append((is_stepwise if axis else is_rowwise)(code, (SHAPE, "f4")))
        if not proven[-1]:
            continue

        def value_and_vjp(x, cotangent, code=code):
            y, pull_back = jax.vjp(code, x)
            return jnp.stack([y, *pull_back(cotangent)], axis=-1)

        def sliced_and_full(x, cotangent, value_and_vjp=value_and_vjp):
            halves = map(value_and_vjp, jnp.split(x, 2, axis), jnp.split(cotangent, 2, axis))
            return jnp.concatenate(list(halves), axis), value_and_vjp(x, cotangent)

        close(*jax.jit(sliced_and_full)(x, cotangent), rtol=1e-3, atol=1e-4)
    assert 8 <= sum(proven) <= 32  # The sample has both accepted and rejected code.


SCORES, LABELS = ((6, 5, 4), "f4"), ((6, 5), "i4")
ORDINARY = {
    **{name: getattr(jax.nn, name) for name in ("relu", "gelu", "silu", "elu", "selu", "softplus")},
    **{name: getattr(jax.nn, name) for name in ("mish", "glu", "softmax", "log_softmax", "relu6")},
    "standardize": jax.nn.standardize,
    "norm": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "reshape": lambda x: x.reshape(len(x), -1, 2, 2).max(axis=-1),
    "matmul": lambda x: jnp.einsum("btf,fg->btg", x, np.ones((4, 3), "f4")),
    "top": lambda x: jax.lax.top_k(x, 2)[0],
    "reversed gradient": identity_with_vjp(lambda g: -g),
    "huber": lambda x: optax.huber_loss(x, jnp.sin(x)),
    "cosine": lambda x: optax.cosine_distance(x, jnp.sin(x)),
    "soft labels": lambda x: optax.softmax_cross_entropy(x, jax.nn.softmax(x)),
    "safe": lambda x: optax.safe_softmax_cross_entropy(x, jax.nn.softmax(x)),
    "binary": lambda x: optax.sigmoid_binary_cross_entropy(x, x > 0),
    "focal": lambda x: optax.sigmoid_focal_loss(x, jax.nn.sigmoid(x)),
    "divergence": lambda x: optax.kl_divergence(x, jax.nn.softmax(x)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_is_proven(name):
    assert is_rowwise(ORDINARY[name], SCORES) and is_stepwise(ORDINARY[name], SCORES)


def test_losses_with_integer_labels_are_proven():
    loss = optax.softmax_cross_entropy_with_integer_labels
    assert is_rowwise(loss, SCORES, LABELS) and is_stepwise(loss, SCORES, LABELS)
    assert is_rowwise(lambda z, y: z[jnp.arange(len(y)), y[:, 0]], SCORES, LABELS)
    assert not is_rowwise(lambda z, y: z[y[:, 0], jnp.arange(len(y))], SCORES, LABELS)

    def ctc(z, y):
        return optax.ctc_loss(z, jnp.zeros(y.shape), y, jnp.zeros(y.shape))

    assert is_rowwise(ctc, SCORES, LABELS) and not is_stepwise(ctc, SCORES, LABELS)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: jnp.fft.fft(x).real,
        lambda x: x + np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], 1),
        lambda x: x.reshape(-1, 2 * x.shape[1], 4).cumsum(axis=2).reshape(x.shape) * len(x) ** 0.5,
    ],
    ids=["callback", "unknown operation", "constant", "exception"],
)
def test_code_that_cannot_be_analysed_is_rejected(code):
    assert not is_rowwise(code, SCORES) and not is_stepwise(code, SCORES)


@pytest.mark.parametrize("rule", [lambda g: g[::-1], lambda g: g.clip(-1e-3, 1e-3)])
def test_a_mixing_or_nonlinear_vjp_is_rejected_only_if_derivatives_are_needed(rule):
    assert is_rowwise(identity_with_vjp(rule), SCORES, derivatives=False)
    assert not is_rowwise(identity_with_vjp(rule), SCORES)
