"""The one proof: that traced code keeps an axis apart, be it the rows or the steps.

Code keeps an axis apart if each entry of its results along that axis depends on the same entry of
its arguments alone. Only then may the axis be cut into pieces, or hold padding.

The proof reads programs, and runs no values. First it must see the axis in every array:

- Steps are traced with a symbolic size, so what is proven holds for every length.
- Rows are traced twice, as a whole and as the piece that would be cut, since `len(x)` refuses a
  symbolic size. An axis whose size differs is the one in question. In all else the two programs
  must be the same, so no constant that was made from the size slips through.

Then each operation is judged by itself, and a result is `MIXED` unless a rule here says otherwise.
So the proof fails closed. What it cannot prove may still be right, and traits can say so.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs, proof_rules
from jaxnn._core.arrays import key_bits
from jaxnn._core.jaxprs import AnyJaxpr, Equation
from jaxnn._core.plain_mode import plain
from jaxnn._core.proof_rules import Operand
from jaxnn._core.types import AnyArray, PyTree, Unchecked

# The name of a jitted call whose code has declared that it keeps its first axis apart.
DECLARED = "jaxnn_declared"
_STEPS = "jaxnn_steps"
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_LOOPS_AND_BRANCHES = {"scan", "while", "cond"}
_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "copy"}


class Status(enum.Enum):
    """What the proof knows of an array."""

    APART = "each entry along the axis is computed alone"
    MIXED = "nothing"
    TOTAL = "it is a sum of such entries along the axis"
    # These three differ between a piece and the whole. Only two things made of them do not:
    # `START + INDEX`, which is a step's number, and `INDEX < LENGTH`, which says if it is real.
    INDEX = "it counts along the axis"
    START = "it is the number of steps before this piece"
    LENGTH = "it is the number of real steps"
    # These two are the way from `INDEX` to the usual `x[jnp.arange(len(x)), labels]`.
    FALSE = "it is `INDEX < 0`, with which JAX looks for negative indices"
    PICKS = "it holds indices, of which the first is `INDEX`"


APART, MIXED, TOTAL, INDEX, START, LENGTH, FALSE, PICKS = Status


def symbolic_length(beside: PyTree = ()) -> Unchecked:
    """The size to trace the steps with. It may join the symbolic sizes of the arrays `beside`."""
    sizes: Unchecked = (size for leaf in jax.tree.leaves(beside) for size in np.shape(leaf))
    scope = next((size.scope for size in sizes if jax.export.is_symbolic_dim(size)), None)
    return jax.export.symbolic_shape(_STEPS, scope=scope)[0]


def time_axes(array: AnyArray) -> list[int]:
    shape = getattr(array, "shape", ())
    return [i for i, size in enumerate(shape) if not isinstance(size, int) and _STEPS in str(size)]


class StepProof(NamedTuple):
    program: AnyJaxpr
    results: PyTree  # Their outline.


def prove_stepwise(
    function: Callable[..., PyTree],
    arguments: Sequence[PyTree],
    *,
    known: Sequence[PyTree] | None = None,
    wanted: Status = APART,
) -> StepProof | None:
    """The trace of a function that is proven to keep the steps apart, and otherwise None.

    Args:
        function: The code.
        arguments: Outlines, in which the steps have the size `symbolic_steps()`.
        known: The status of each of their arrays. None: all are `APART`.
        wanted: What each result must be.
    """
    statuses = jax.tree.leaves(known) or [APART] * len(jax.tree.leaves(arguments))
    try:
        with plain(), jax.disable_jit(False):
            program, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
            found = _Reader(None).results(program, program, statuses, derivatives=True)
    except Exception:  # The code takes only some sizes, so nothing is proven.
        return None
    return StepProof(program, results) if all(status is wanted for status in found) else None


def prove_rowwise(
    trace: Callable[[int], AnyJaxpr], rows: int, piece: int, *, derivatives: bool
) -> bool:
    """Whether code gives for `piece` rows what it gives for them among `rows`.

    Args:
        trace: The code's program for so many rows. Each result must have them on its first axis.
        rows: The size of the whole.
        piece: The size of a piece.
        derivatives: Whether custom derivatives must keep the rows apart too.
    """
    # JAX leaves out some operations on an axis of size 1, so that size is not compared.
    rows = max(rows, 2)
    piece = max(piece, 2) + (max(piece, 2) == rows)
    try:
        with plain(), jax.disable_jit(False):
            a, b = trace(rows), trace(piece)
            given = [APART] * len(a.in_avals)
            found = _Reader((rows, piece)).results(a, b, given, derivatives=derivatives)
    except Exception:  # The code takes only some sizes, so nothing is proven.
        return False
    has_rows = all(
        (p.shape[:1], q.shape[:1]) == ((rows,), (piece,)) and p.shape[1:] == q.shape[1:]
        for p, q in zip(a.out_avals, b.out_avals, strict=True)
    )
    return has_rows and all(status is APART for status in found)


class _Reader(NamedTuple):
    """Reads two traces side by side. For the steps, they are one and the same."""

    sizes: tuple[int, int] | None  # Of the axis in each. None: it is symbolic.

    def results(
        self, a: AnyJaxpr, b: AnyJaxpr, given: Sequence[Status], *, derivatives: bool
    ) -> list[Status]:
        """The status of each result, from that of each argument."""
        constants = zip(getattr(a, "consts", ()), getattr(b, "consts", ()), strict=True)
        a, b = jaxprs.open_jaxpr(a), jaxprs.open_jaxpr(b)
        if len(a.eqns) != len(b.eqns) or len(a.invars) != len(b.invars):
            return [MIXED] * len(a.outvars)
        known: dict[Unchecked, tuple[Unchecked, Status]] = {}  # With its twin in `b`.

        def note(
            ours: Sequence[AnyArray], theirs: Sequence[AnyArray], statuses: Sequence[Status]
        ) -> None:
            known.update(zip(ours, zip(theirs, statuses, strict=True), strict=True))

        def status(ours: Unchecked, theirs: Unchecked) -> Status:
            if isinstance(ours, core.Literal):
                is_same = isinstance(theirs, core.Literal) and _are_same(ours.val, theirs.val)
                return APART if is_same else MIXED
            return known[ours][1] if known[ours][0] is theirs else MIXED

        note(a.constvars, b.constvars, [APART if _are_same(*c) else MIXED for c in constants])
        note(a.invars, b.invars, given)
        for p, q in zip(a.eqns, b.eqns, strict=True):
            if p.primitive is not q.primitive or len(p.invars) != len(q.invars):
                return [MIXED] * len(a.outvars)
            inputs = list(map(status, p.invars, q.invars))
            note(p.outvars, q.outvars, self._equation(p, q, inputs, derivatives))
        return list(map(status, a.outvars, b.outvars))

    def _operands(self, ours: Sequence[AnyArray], theirs: Sequence[AnyArray]) -> list[Operand]:
        def operand(a: AnyArray, b: AnyArray) -> Operand:
            shape, other = getattr(a, "shape", ()), getattr(b, "shape", ())
            if self.sizes is None:
                return Operand(shape, other, time_axes(a))
            pairs = enumerate(zip(shape, other, strict=True))
            return Operand(shape, other, [i for i, (m, n) in pairs if m != n])

        return [operand(u.aval, v.aval) for u, v in zip(ours, theirs, strict=True)]

    def _equation(
        self, p: Equation, q: Equation, given: list[Status], derivatives: bool
    ) -> list[Status]:
        inputs, outputs = self._operands(p.invars, q.invars), self._operands(p.outvars, q.outvars)
        name, is_all_apart = p.primitive.name, all(status is APART for status in given)
        bodies = list(zip(jaxprs.sub_jaxprs(p), jaxprs.sub_jaxprs(q), strict=True))
        if self.sizes and name == "jit" and p.params["name"] == DECLARED and is_all_apart:
            has_rows = any(operand.axes for operand in inputs)
            if all(self._has_whole_entries(o, 0) for o in inputs + outputs if o.axes):
                # What has no rows, as a new statistic has not, may be made of them all.
                return [APART if operand.axes or not has_rows else MIXED for operand in outputs]
        if name in _CALLS:
            if derivatives and not self._rule_is_apart(p, q):
                return [MIXED] * len(outputs)
            return self.results(*bodies[0], given, derivatives=derivatives)
        if name in _LOOPS_AND_BRANCHES:
            is_apart = is_all_apart and proof_rules.differ_only_in_sizes(p, q)
            is_apart = is_apart and isinstance(
                p.params.get("length", 0), int
            )  # Not along the axis.
            is_apart = is_apart and all(self._is_apart(*pair, derivatives) for pair in bodies)
            return [APART if is_apart else MIXED] * len(outputs)
        return [self._operation(p, q, given, inputs, outputs)] * len(outputs)

    def _is_apart(self, a: AnyJaxpr, b: AnyJaxpr, derivatives: bool) -> bool:
        given = [APART] * len(jaxprs.open_jaxpr(a).invars)
        return all(s is APART for s in self.results(a, b, given, derivatives=derivatives))

    def _rule_is_apart(self, p: Equation, q: Equation) -> bool:
        if (rule := jaxprs.derivative_rule(p)) is None:
            return True
        if self.sizes and p.primitive.name == "custom_vjp_call":
            # Pieces are weighed differently from the whole, which only a linear rule cannot tell.
            _require_linear(rule, first=len(p.invars))
        return self._is_apart(rule, rule if p is q else jaxprs.derivative_rule(q), False)

    def _has_whole_entries(self, operand: Operand, axis: int) -> bool:
        """Whether `axis` is the one in question, or that one merged with later axes."""
        if operand.axes != [axis]:
            return False
        size: Unchecked = operand.shape[axis]
        if self.sizes is None:
            return size % jax.export.symbolic_shape(_STEPS, scope=size.scope)[0] == 0
        whole, piece = self.sizes
        return size % whole == 0 and size // whole * piece == operand.other_shape[axis]

    def _operation(
        self,
        p: Equation,
        q: Equation,
        given: list[Status],
        inputs: list[Operand],
        outputs: list[Operand],
    ) -> Status:
        name, special = p.primitive.name, [status for status in given if status is not APART]
        if name == "select_n" and given[:2] == [FALSE, INDEX]:
            return INDEX
        if name == "gather" and given == [APART, PICKS]:
            return APART if proof_rules.picks_own_entries(p, inputs, outputs) else MIXED
        if MIXED in given or not proof_rules.differ_only_in_sizes(p, q):
            return MIXED
        if name == "iota" and outputs[0].axes == [p.params["dimension"]]:
            return INDEX
        if not special and proof_rules.sums_along_the_axis(p, inputs, outputs):
            return TOTAL
        if name == "reshape" and (inputs[0].axes or outputs[0].axes):
            is_safe = p.params["dimensions"] is None and self._keeps_the_order(*inputs, *outputs)
        else:
            is_safe = proof_rules.keeps_the_axis_apart(p, inputs, outputs)
        if not is_safe or not special:
            return APART if is_safe else MIXED
        sizes = {o.shape[o.axes[0]] for o in inputs + outputs if o.axes}
        return _of_special_operands(p, given) if len(sizes) < 2 else MIXED

    def _keeps_the_order(self, before: Operand, after: Operand) -> bool:
        """Whether a reshape leaves the same axes in front, and so each entry's values together."""
        if not all(o.axes and self._has_whole_entries(o, o.axes[0]) for o in (before, after)):
            return False
        return math.prod(before.shape[: before.axes[0]]) == math.prod(after.shape[: after.axes[0]])


def _of_special_operands(equation: Equation, given: list[Status]) -> Status:
    """For an operation that keeps the axis apart, but of whose operands not all are `APART`."""
    name, special = equation.primitive.name, [status for status in given if status is not APART]
    if TOTAL in given:
        is_linear = proof_rules.is_linear(name, [status is TOTAL for status in given])
        return TOTAL if set(special) == {TOTAL} and (is_linear or name in _REARRANGING) else MIXED
    if special == [PICKS]:
        return MIXED
    if len(special) == 1 and (name in _REARRANGING or proof_rules.changes_nothing(equation)):
        return special[0]
    if name == "add" and set(given) == {INDEX, START}:
        return APART
    if (name, given) in (("lt", [INDEX, LENGTH]), ("gt", [LENGTH, INDEX])):
        return APART
    if (name, given) == ("lt", [INDEX, APART]) and getattr(equation.invars[1], "val", 1) == 0:
        return FALSE
    is_last_axis = equation.params.get("dimension") == equation.outvars[0].aval.ndim - 1
    return (
        PICKS
        if name == "concatenate" and is_last_axis and special == given[:1] == [INDEX]
        else MIXED
    )


def _are_same(a: AnyArray, b: AnyArray) -> bool:
    """Whether two constants are equal, or hold a single value in any number of places."""
    if a is b:
        return True
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return False
    a, b = np.asarray(key_bits(a)), np.asarray(key_bits(b))
    if a.shape == b.shape:
        return a.tobytes() == b.tobytes()
    return bool(a.size and b.size and (a == a.flat[0]).all() and (b == a.flat[0]).all())


def _require_linear(rule: AnyJaxpr, first: int) -> None:
    """JAX raises if it cannot transpose a program in its arguments from `first` on."""

    def transposed(*arguments: AnyArray) -> PyTree:
        def function(*changes: AnyArray) -> PyTree:
            return core.jaxpr_as_fun(rule)(*arguments[:first], *changes)

        changes = arguments[first:]
        return jax.linear_transpose(function, *changes)(function(*changes))

    jax.eval_shape(transposed, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in rule.in_avals))
