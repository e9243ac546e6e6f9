"""Whatever the proof passes is really independent, and ordinary code passes it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxnn._core import proof
from tests.support import close

SHAPE = 6, 6, 6  # Equal sizes, so that no axis is told by its size.


def rows_are_proven(function, *shapes, derivatives=True):
    def trace(rows):
        arrays = (jax.ShapeDtypeStruct((rows, *shape[1:]), dtype) for shape, dtype in shapes)
        return jax.make_jaxpr(function)(*arrays)

    return proof.prove_rowwise(trace, shapes[0][0][0], 3, derivatives=derivatives)


def steps_are_proven(function, *shapes):
    steps = proof.symbolic_length()
    arrays = [jax.ShapeDtypeStruct((shape[0], steps, *shape[2:]), dtype) for shape, dtype in shapes]
    proven = proof.prove_stepwise(function, arrays)
    return proven is not None and proof.time_axes(proven.results) == [1]


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return identity


def with_tangent(rule):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: rule(tangent))
    return identity


def along(axis):
    """Operations that keep the shape. Each takes an axis, which may be the one in question."""
    first = (slice(None),) * axis
    others = [i for i in range(3) if i != axis]

    def numbers(x):
        return jnp.expand_dims(jnp.arange(x.shape[axis]), others)

    def merged(x):
        return x.reshape(*x.shape[:axis], -1)

    def looped(x):
        front = jnp.moveaxis(x, axis, 0)
        return jnp.moveaxis(jax.lax.scan(lambda h, a: (h + a, h), front[0], front)[1], 0, axis)

    def padded(x):
        return jax.lax.pad(x, 0.0, [(1, -1, 0) if i == axis else (0, 0, 0) for i in range(3)])

    def window(x):
        sizes = [2 if i == axis else 1 for i in range(3)]
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, sizes, (1, 1, 1), "SAME")

    def pairs(x):
        front = jnp.moveaxis(x, axis, -1)
        return jnp.moveaxis(front @ (front.mT @ front) / 9, -1, axis)

    def own_entry(x):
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
        lambda x: x + numbers(x),
        lambda x: x / x.shape[axis],
        lambda x: x / jnp.array([x.shape[axis]])[None, None],
        lambda x: x ** (1 + x.shape[axis] % 2),
        lambda x: x + x[*first, :1],
        lambda x: x.at[*first, 0].set(1.0),
        lambda x: x.at[*first, 4:].add(x[*first, :-4]),
        lambda x: jnp.take_along_axis(x, x.argsort(axis), axis),
        lambda x: jnp.take(x, (x[0, 0, 0] > 0)[None] * 1, axis) + x,
        lambda x: jnp.concatenate([x, jnp.sin(x)], axis)[*first, 1 : x.shape[axis] + 1],
        lambda x: jnp.flip(merged(x), -1).reshape(x.shape),
        lambda x: jnp.sin(merged(x)).reshape(x.shape),
        lambda x: jnp.moveaxis(x, axis, -1).reshape(x.shape),
        lambda x: jax.lax.cond(x.shape[axis] > 4, jnp.sin, jnp.cos, x),
        lambda x: jnp.sin(x) if x.shape[axis] > 4 else jnp.cos(x),
        lambda x: jax.vmap(lambda a: a - a.mean(), axis, axis)(x),
        with_backward(lambda g: g - g.mean(axis, keepdims=True)),
        with_tangent(lambda t: t.cumsum(axis)),
        jax.checkpoint(lambda x: x * x.sum(axis, keepdims=True)),
        *(looped, padded, window, pairs, own_entry),
    ]


def random_code(rng):
    operations = [rng.choice(along(rng.integers(3))) for _ in range(rng.integers(1, 3))]
    has_skip = rng.random() < 0.3

    def code(x):
        y = x
        for operation in operations:
            y = operation(y)
        return jnp.tanh(y) + x if has_skip else y

    return code


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.breadth
@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "steps"])
def test_random_code_that_is_proven_gives_its_pieces_what_it_gives_the_whole(seed, axis):
    rng, proven = np.random.default_rng(seed), []
    x, probe = rng.normal(size=(2, *SHAPE)).astype("f4")
    for _ in range(40):
        code = random_code(rng)
        proven.append((steps_are_proven if axis else rows_are_proven)(code, (SHAPE, "f4")))
        if not proven[-1]:
            continue

        def results(x, probe, code=code):
            y, pull_back = jax.vjp(code, x)
            return jnp.stack([y, *pull_back(probe)], axis=-1)

        def both(x, probe, results=results):
            pieces = map(results, jnp.split(x, 2, axis), jnp.split(probe, 2, axis))
            return jnp.concatenate(list(pieces), axis), results(x, probe)

        close(*jax.jit(both)(x, probe), rtol=1e-3, atol=1e-4)
    assert 8 <= sum(proven) <= 32  # Both kinds were met.


SCORES, LABELS = ((6, 5, 4), "f4"), ((6, 5), "i4")
ORDINARY = {
    **{name: getattr(jax.nn, name) for name in ("relu", "gelu", "silu", "elu", "selu", "softplus")},
    **{name: getattr(jax.nn, name) for name in ("mish", "glu", "softmax", "log_softmax", "relu6")},
    "standardize": jax.nn.standardize,
    "norm": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "reshape": lambda x: x.reshape(len(x), -1, 2, 2).max(axis=-1),
    "product": lambda x: jnp.einsum("btf,fg->btg", x, np.ones((4, 3), "f4")),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "top": lambda x: jax.lax.top_k(x, 2)[0],
    "reversed gradient": with_backward(lambda g: -g),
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
    assert rows_are_proven(ORDINARY[name], SCORES) and steps_are_proven(ORDINARY[name], SCORES)


def test_ordinary_losses_of_labels_are_proven():
    loss = optax.softmax_cross_entropy_with_integer_labels
    assert rows_are_proven(loss, SCORES, LABELS) and steps_are_proven(loss, SCORES, LABELS)
    assert rows_are_proven(lambda z, y: z[jnp.arange(len(y)), y[:, 0]], SCORES, LABELS)
    assert not rows_are_proven(lambda z, y: z[y[:, 0], jnp.arange(len(y))], SCORES, LABELS)

    def ctc(z, y):
        return optax.ctc_loss(z, jnp.zeros(y.shape), y, jnp.zeros(y.shape))

    assert rows_are_proven(ctc, SCORES, LABELS) and not steps_are_proven(ctc, SCORES, LABELS)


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
def test_the_proof_fails_closed(code):
    assert not rows_are_proven(code, SCORES) and not steps_are_proven(code, SCORES)


@pytest.mark.parametrize("rule", [lambda g: g[::-1], lambda g: g.clip(-1e-3, 1e-3)])
def test_a_backward_pass_that_can_tell_a_piece_counts_only_for_gradients(rule):
    assert rows_are_proven(with_backward(rule), SCORES, derivatives=False)
    assert not rows_are_proven(with_backward(rule), SCORES)
