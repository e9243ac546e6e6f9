"""Tests the proof's rule for each primitive against a Jacobian, and against cutting the arrays.

Each case is a function of arrays whose axes all have size 4. The tracked axis is put in every
combination of positions in the inputs, including none, and also only in the output. Whenever the
proof accepts, slices must really be independent.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._core import axis_rules, jaxprs, proof
from tests.support import close

SIZE, ROWS, TILE = 4, 6, 3


def mesh():
    return Mesh(np.array(jax.devices()[:1]), ("x",))


def as_int(x):
    return (4 * x).astype(jnp.int32)


def with_complex(function):
    return lambda x: jnp.abs(function(lax.complex(x, x * x)))


def picks(x):
    """Valid indices that depend on `x`.

    They are unsigned, because JAX adds the axis size to negative ones, which the proof rejects
    before it gets to the rule under test.
    """
    return (as_int(x) % 3).astype(jnp.uint32)


def total_order(name):
    primitive = getattr(lax, f"{name}_p")
    return lambda x, y: primitive.bind(x, y)


def window(reduce, start):
    return lambda x: lax.reduce_window(x, start, reduce, (1, 2), (1, 1), ((0, 0), (0, 1)))


def scatters(method):
    """One index per row under `vmap`, and one column for all rows."""

    def batched(x, i, u):
        return jax.vmap(lambda x, i, u: getattr(x.at[i], method)(u))(x, picks(i), u)

    return [
        (batched, [2, 1, 1]),
        (lambda x, u: getattr(x.at[:, jnp.array([2, 0, 1, 3])], method)(u), [2, 2]),
        (lambda x, i, u: getattr(x.at[picks(i)], method)(u), [2, 1, 2], "mixes"),
    ]


UNARY = """neg abs sign square sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic sin cos tan asin
acos atan sinh cosh tanh asinh atanh erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e floor
ceil round is_finite stop_gradient"""
BINARY = "add sub mul div rem max min pow atan2 igamma igammac eq ne lt le gt ge nextafter"
INTEGER = {
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{
        f"shift_{name}": getattr(lax, f"shift_{name}")
        for name in ("left", "right_logical", "right_arithmetic")
    },
}
# For each primitive: (function, the number of axes of each input). A third entry says that the
# proof accepts no placement of the axis.
CASES = {
    **{name: [(getattr(lax, name), [2])] for name in UNARY.split()},
    **{name: [(getattr(lax, name), [2, 2])] for name in BINARY.split()},
    **{name: [(lambda x, y, f=f: f(as_int(x), as_int(y)), [2, 2])] for name, f in INTEGER.items()},
    **{name: [(total_order(name), [2, 2])] for name in ("eq_to", "lt_to", "le_to")},
    **{name: [(with_complex(getattr(lax, name)), [2])] for name in ("real", "imag", "conj")},
    **{
        f"reduce_{name}": [
            (functools.partial(getattr(jnp, name), axis=a), [3]) for a in (0, 1, (0, 2))
        ]
        for name in ("sum", "max", "min", "prod")
    },
    **{
        name: [(functools.partial(getattr(lax, name), axis=1), [3])]
        for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
    },
    **{
        name: [(functools.partial(getattr(jnp, name), axis=1), [3])]
        for name in ("argmax", "argmin")
    },
    **{
        f"scatter-{name}": scatters(method)
        for name, method in [
            ("add", "add"),
            ("sub", "subtract"),
            ("mul", "multiply"),
            ("min", "min"),
            ("max", "max"),
        ]
    },
    "scatter": scatters("set")[:2],
    "acosh": [(lambda x: lax.acosh(1 + x), [2])],
    "add_any": [(lambda x: jax.grad(lambda a: (a * a).sum())(x), [2])],
    "bitcast_convert_type": [
        (lambda x: lax.bitcast_convert_type(x, jnp.uint8), [2]),
        (lambda x: lax.bitcast_convert_type(as_int(x).astype(jnp.uint8), jnp.int32), [2]),
    ],
    "broadcast_in_dim": [
        (lambda x: lax.broadcast_in_dim(x, (x.shape[0], 2, x.shape[1]), (0, 2)), [2]),
        (lambda x, y: x[None] + y, [1, 2]),
    ],
    "clamp": [(lax.clamp, [2, 2, 2]), (lambda x: lax.clamp(0.3, x, 0.6), [2])],
    "complex": [(with_complex(lambda z: z), [2])],
    "concatenate": [(lambda x, y: jnp.concatenate([x, y], 1), [2, 2])],
    "conv_general_dilated": [(lambda x, w: lax.conv(x, w, (1,), "SAME"), [3, 3])],
    "convert_element_type": [(as_int, [2])],
    "copy": [(jnp.copy, [2])],
    "dot_general": [
        (jnp.dot, [2, 2]),
        (functools.partial(jnp.einsum, "ibj,bjk->kbi"), [3, 3]),
        (lambda x: x @ x.T, [2], "mixes"),
    ],
    "dynamic_slice": [(lambda x: lax.dynamic_slice(x, (1, 1), (x.shape[0], 2)), [2])],
    "dynamic_update_slice": [(lambda x, u: lax.dynamic_update_slice(x, u[:, :2], (1, 1)), [2, 2])],
    "gather": [
        (lambda x, i: x[picks(i)], [2, 2]),
        (lambda x, i: x[:, picks(i)], [3, 1]),
        (lambda x, i: jnp.take_along_axis(x, picks(i), 1), [2, 2]),
        (lambda x, i: x[jnp.arange(x.shape[0]), picks(i)], [3, 1]),
        (lambda x, i: x[picks(i), jnp.arange(x.shape[1])], [2, 1], "mixes"),
    ],
    "integer_pow": [(lambda x: x**3, [2])],
    "iota": [(lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 1), [2])],
    "name": [(lambda x: checkpoint_name(x, "a"), [2])],
    "not": [(lambda x: ~as_int(x), [2])],
    "pad": [(lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0)]), [2])],
    "polygamma": [(lambda x: lax.polygamma(1.0, x), [2])],
    "reduce_and": [(lambda x: (x > 0.2).all(1), [3])],
    "reduce_or": [(lambda x: (x > 0.8).any(1), [3])],
    "reduce_precision": [(lambda x: lax.reduce_precision(x, 5, 10), [2])],
    "reduce_window_sum": [(window(lax.add, 0.0), [2])],
    "reduce_window_max": [(window(lax.max, -np.inf), [2])],
    "reduce_window_min": [(window(lax.min, np.inf), [2])],
    "reshape": [
        (lambda x: jnp.sin(lax.collapse(x, 0, 2)).reshape(x.shape), [3]),
        (lambda x: lax.collapse(x, 1, 3).cumsum(1).reshape(x.shape), [3]),
        (lambda x: x.reshape(x.shape[::-1]), [2], "mixes"),
    ],
    "rev": [(lambda x: lax.rev(x, (1,)), [3])],
    "select_n": [(lambda x, y: lax.select(x > y, x, y), [2, 2])],
    "sharding_constraint": [
        (lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh(), PartitionSpec())), [2])
    ],
    "slice": [(lambda x: lax.slice_in_dim(x, 1, 3, axis=1), [3])],
    "sort": [(lambda x, y: lax.sort((x, y), 1)[1], [2, 2])],
    "split": [(lambda x: lax.split(x, [1, x.shape[1] - 1], 1)[1], [3])],
    "squeeze": [(lambda x: lax.squeeze(x[:, :1], (1,)), [3])],
    "stack": [(lambda x, y: jnp.stack([x, y], 1), [2, 2])],
    "tile": [(lambda x: jnp.tile(x, (1, 2)), [2])],
    "top_k": [(lambda x: lax.top_k(x, 2)[0], [3])],
    "transpose": [(lambda x: x.transpose(1, 2, 0), [3])],
    "unstack": [(lambda x: jnp.unstack(x, axis=1)[1], [3])],
}
# Functions of a table and a size, which have the tracked axis only in their output.
CREATED = {
    "broadcast": (True, lambda table, n: jnp.broadcast_to(table[:1], (n, 9))),
    "tile": (True, lambda table, n: jnp.tile(table[:1], (n, 1))),
    "iota along another axis": (True, lambda table, n: lax.broadcasted_iota("f4", (n, 9), 1)),
    "gather of one row": (True, lambda table, n: table[jnp.ones(n, int)]),
    "slice": (False, lambda table, n: lax.slice_in_dim(table, 0, n)),
    "indexing": (False, lambda table, n: table[:n]),
    "strided slice": (False, lambda table, n: lax.slice_in_dim(table, 1, 1 + 2 * n, 2)),
    "dynamic_slice": (False, lambda table, n: lax.dynamic_slice_in_dim(table, jnp.int32(1), n)),
    "gather of a window": (
        False,
        lambda table, n: jax.vmap(lambda i: lax.dynamic_slice_in_dim(table, i, n), 0, 1)(
            jnp.arange(2)
        ),
    ),
    "gather by position": (False, lambda table, n: table[jnp.arange(n)]),
    "one row by size": (
        False,
        lambda table, n: jnp.broadcast_to(lax.slice_in_dim(table, n - 1, n), (n, 9)),
    ),
    "pad": (False, lambda table, n: lax.pad(table[:1], 0.0, [(0, n - 1, 0), (0, 0, 0)])),
    "concatenate": (False, lambda table, n: jnp.concatenate([table[:1], jnp.zeros((n - 1, 9))])),
    "update": (
        False,
        lambda table, n: lax.dynamic_update_slice(jnp.zeros((n, 9)), table[:1], (0, 0)),
    ),
    "scatter": (False, lambda table, n: jnp.zeros((n, 9)).at[jnp.array([0])].add(table[:1])),
    "top_k": (False, lambda table, n: lax.top_k(table.T, n)[0].T),
    "iota": (False, lambda table, n: lax.broadcasted_iota("f4", (n, 9), 0)),
    "identity matrix": (False, lambda table, n: jnp.eye(n, 9)),
    "noise": (False, lambda table, n: jax.random.normal(jax.random.key(0), (n, 9))),
    "split keys": (
        False,
        lambda table, n: jax.vmap(jax.random.normal)(jax.random.split(jax.random.key(0), n)),
    ),
}


def shapes_with(size, ranks, axes):
    pairs = zip(ranks, axes, strict=True)
    return [tuple(size if i == axis else SIZE for i in range(rank)) for rank, axis in pairs]


def abstract(shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def find_output_axis(function, ranks, axes):
    """Returns the output axis that follows the size, or None if there is not exactly one."""
    try:
        full, tile = (
            jax.eval_shape(function, *abstract(shapes_with(n, ranks, axes))).shape
            for n in (ROWS, TILE)
        )
    except (TypeError, ValueError, IndexError):  # The inputs do not fit each other.
        return None
    following = [i for i, sizes in enumerate(zip(full, tile, strict=True)) if sizes == (ROWS, TILE)]
    return following[0] if len(following) == 1 else None


def verdicts(function, shapes_for):
    """Returns whether the proofs for rows and for time steps accept the output's first axis."""
    for_rows = proof.prove_rowwise(
        lambda n: jax.make_jaxpr(function)(*abstract(shapes_for(n))), ROWS, TILE, derivatives=True
    )
    for_steps = proof.prove_stepwise(function, abstract(shapes_for(proof.symbolic_length())))
    return for_rows, for_steps is not None and proof.time_axes(for_steps.results) == [0]


def assert_independent(function, arrays, axes):
    """Compares with two tiles, and checks that the Jacobian is zero between different slices."""

    def tile(start):
        pairs = zip(arrays, axes, strict=True)
        return function(
            *(
                a if axis is None else lax.slice_in_dim(a, start, start + TILE, axis=axis)
                for a, axis in pairs
            )
        )

    def compute(arrays):
        jacobians = [
            jnp.moveaxis(jax.jacfwd(function, i)(*arrays), axis - arrays[i].ndim, 1)
            for i, axis in enumerate(axes)
            if axis is not None and has_derivative
        ]
        return function(*arrays), jnp.concatenate([tile(0), tile(TILE)]), jacobians

    try:
        has_derivative = bool(jax.eval_shape(jax.jacfwd(function, range(len(arrays))), *arrays))
    except NotImplementedError:
        has_derivative = False
    full, tiled, jacobians = jax.jit(compute)(arrays)
    close(tiled, full, atol=1e-6)
    for jacobian in jacobians:
        assert not np.asarray(jacobian)[~np.eye(ROWS, dtype=bool)].any()


def check_case(function, ranks, rng):
    """Tries every placement of the tracked axis. Returns how many the proof has accepted."""
    accepted = 0
    for axes in itertools.product(*([None, *range(rank)] for rank in ranks)):
        if (output_axis := find_output_axis(function, ranks, axes)) is None:
            continue

        def rows_first(*arrays, output_axis=output_axis):
            return jnp.moveaxis(function(*arrays), output_axis, 0).astype(jnp.float32)

        shapes_for = functools.partial(shapes_with, ranks=ranks, axes=axes)
        if any(verdicts(rows_first, shapes_for)):
            arrays = [jnp.asarray(rng.uniform(0.1, 0.9, s), "f4") for s in shapes_for(ROWS)]
            assert_independent(rows_first, arrays, axes)
            accepted += 1
    return accepted


def test_every_rule_has_a_case():
    assert {*axis_rules.RULES, "reshape"} == {*CASES, "pvary"}


@pytest.mark.breadth
@pytest.mark.parametrize("name", ["gather", *sorted(CASES.keys() - {"gather"})])
def test_a_primitive_is_accepted_only_along_axes_whose_slices_are_independent(name, rng):
    used = set()
    for function, ranks, *mixes in CASES[name]:
        jaxpr = jax.make_jaxpr(function)(*abstract([(SIZE,) * rank for rank in ranks]))
        used |= {equation.primitive.name for equation, _ in jaxprs.walk_equations(jaxpr)}
        assert check_case(function, ranks, rng) > 0 or mixes
    assert name in used


@pytest.mark.parametrize("name", ["exp", "cumsum", "dot_general", "scatter-add"])
def test_an_array_without_the_axis_may_go_through_any_primitive(name):
    function, ranks = CASES[name][0][:2]

    def add_to_rows(x, *others):
        return x + function(*others).sum()

    assert all(verdicts(add_to_rows, lambda n: [(n,), *((SIZE,) * rank for rank in ranks)]))


@pytest.mark.parametrize("name", CREATED)
def test_an_axis_that_is_only_in_the_output_is_accepted_only_if_its_slices_are_equal(name, rng):
    is_independent, create = CREATED[name]
    table = rng.normal(size=(20, 9)).astype("f4")

    def function(x, table):
        return create(table, x.shape[0])

    first, second = np.split(function(np.zeros(ROWS), jnp.asarray(table)), 2)
    tile = function(np.zeros(TILE), jnp.asarray(table))
    assert (np.array_equal(first, tile) and np.array_equal(second, tile)) == is_independent
    for_rows, for_steps = verdicts(function, lambda n: [(n,), table.shape])
    assert for_rows == is_independent and (is_independent or not for_steps)


def test_a_cast_to_a_varying_type_under_shard_map_is_elementwise(rng):
    def body(scale):
        def function(x):
            return x * scale

        equations = jaxprs.walk_equations(jax.make_jaxpr(function)(jnp.zeros((SIZE, SIZE))))
        assert "pvary" in {equation.primitive.name for equation, _ in equations}
        assert all(verdicts(function, lambda n: [(n, SIZE)]))
        x = rng.normal(size=(ROWS, SIZE)).astype("f4")
        return function(x) - jnp.concatenate([function(x[:TILE]), function(x[TILE:])])

    spec = PartitionSpec("x")
    run = jax.shard_map(lambda a: body(a[0]), mesh=mesh(), in_specs=spec, out_specs=spec)
    close(jax.jit(run)(jnp.full(1, 3.0)), 0, atol=1e-6)
