"""Proves from its jaxpr that a function is independent across rows, or across time steps.

A function is independent along an axis if slice `i` of its outputs depends only on slice `i` of its
inputs. Only then can jaxnn run the user's code on a few rows (examples) of a batch at a time, or on
sequences with padding, and still get the same result. For example:

>>> def is_rowwise(function):
...     def trace(rows):
...         return jax.make_jaxpr(function)(jnp.zeros((rows, 3)))
...     return prove_rowwise(trace, 8, 4, derivatives=False)
>>> is_rowwise(lambda x: x - x.max(axis=1, keepdims=True))
True
>>> is_rowwise(lambda x: x - x.max(axis=0, keepdims=True))  # Each row depends on the others.
False

The proof runs no data. It first finds the axis in question, the tracked axis, in every array:

- For time steps, the function is traced with a symbolic length, so the proof holds for any length.
- For rows, `len(x)` would raise on a symbolic size, so the function is traced at two batch sizes:
  8 and 4 above. An axis whose size differs between the traces is the tracked axis. Everything else
  must be identical, which catches a constant that was computed from the batch size.

The proof then gives each variable a `Status`, one equation at a time. In the second example, the
input of `max` has the tracked axis and its output does not, so that output is `MIXED`, and so is
everything computed from it. `axis_rules.py` lists the primitives that may be applied to the axis,
and any other is `MIXED` too. The proof can thus reject independent code, but it never guesses.
Users can then declare it with `Traits`.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs, proof_rules
from jaxnn._core.arrays import is_float, is_key
from jaxnn._core.jaxprs import AnyJaxpr, Equation, Variable
from jaxnn._core.plain_mode import plain
from jaxnn._core.proof_rules import Operand
from jaxnn._core.types import PyTree

# The name that jaxnn gives to a `jit` call around a layer that declares its rows independent.
# The proof for rows trusts such a call, and does not look inside.
DECLARED_ROWWISE = "jaxnn_declared"
_LENGTH_SYMBOL = "jaxnn_steps"
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_CONTROL_FLOW = {"scan", "while", "cond"}
_RESHAPES_AND_CASTS = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "copy"}


class Status(enum.Enum):
    """What the proof knows about one variable of a jaxpr."""

    INDEPENDENT = "each slice along the tracked axis is independent of the other slices"
    MIXED = "nothing is known, so the slices may depend on each other"
    # Noise from any other key would be repeated in every tile of rows or segment of time steps.
    FRESH_KEY = "a random key that jaxnn changes from call to call"
    TOTAL = "a sum of independent slices over the tracked axis"
    SIZE = "a constant that is proportional to the size of the tracked axis"
    MEAN = "TOTAL / SIZE"
    # A sequence may be processed in segments, and the next three values depend on where it is cut.
    # Only two combinations do not: `START + INDEX` is a time step's position in the entire
    # sequence, and `INDEX < LENGTH` says whether the time step is data or padding.
    INDEX = "an arange along the tracked axis"
    START = "the number of time steps before this segment"
    LENGTH = "the number of time steps in this segment that are not padding"
    # The last two are intermediate values of the common idiom `x[jnp.arange(len(x)), labels]`.
    INDEX_IS_NEGATIVE = "INDEX < 0, which JAX computes to wrap negative indices; always false"
    GATHER_INDICES = "index vectors for a gather, whose first component is INDEX"


INDEPENDENT, MIXED, FRESH_KEY, TOTAL, SIZE, MEAN = list(Status)[:6]
INDEX, START, LENGTH, INDEX_IS_NEGATIVE, GATHER_INDICES = list(Status)[6:]


def jit_as_declared(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Applies `jax.jit`, under the name that makes the proof trust the rows to be independent."""
    function.__name__ = DECLARED_ROWWISE
    return jax.jit(function)


def input_statuses(arrays: PyTree, key: PyTree) -> list[Status]:
    """Returns the statuses of the arguments `(arrays, key)`. `key` is the context's, or None."""
    return [INDEPENDENT] * len(jax.tree.leaves(arrays)) + [FRESH_KEY] * len(jax.tree.leaves(key))


def symbolic_length(arrays: PyTree = ()) -> Any:
    """Returns the symbolic size that marks the time axis for `prove_stepwise`.

    If `arrays` have symbolic sizes of their own, as under `jax.export`, the result is in the same
    symbolic scope, because JAX cannot combine sizes from different scopes.
    """
    sizes: Any = (size for leaf in jax.tree.leaves(arrays) for size in np.shape(leaf))
    scope = next((size.scope for size in sizes if jax.export.is_symbolic_dim(size)), None)
    return jax.export.symbolic_shape(_LENGTH_SYMBOL, scope=scope)[0]


def time_axes(array: object) -> list[int]:
    """Returns the axes of `array` whose size depends on `symbolic_length()`."""
    sizes = enumerate(getattr(array, "shape", ()))
    return [i for i, size in sizes if not isinstance(size, int) and _LENGTH_SYMBOL in str(size)]


class StepProof(NamedTuple):
    """The trace of a function that `prove_stepwise` accepted."""

    jaxpr: AnyJaxpr
    results: PyTree  # The shapes and dtypes of the function's outputs.


def prove_stepwise(
    function: Callable[..., PyTree],
    arguments: Sequence[PyTree],
    *,
    known: Sequence[PyTree] | None = None,
    wanted: Status = INDEPENDENT,
) -> StepProof | None:
    """Tries to prove that `function` and its derivatives are independent across time steps.

    Args:
        function: The function to trace.
        arguments: Its abstract arguments, whose time axes have the size `symbolic_length()`.
        known: The status of each array in `arguments`. By default, all are independent.
        wanted: The status that every output must have.

    Returns:
        The trace if the proof succeeds, and None otherwise.
    """
    given = jax.tree.leaves(known) or [INDEPENDENT] * len(jax.tree.leaves(arguments))
    try:
        with plain(), jax.disable_jit(False):
            jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
            statuses = _Prover(sizes=None).infer_outputs(jaxpr, jaxpr, given, derivatives=True)
    except Exception:  # Code that needs particular sizes raises here, and so is not proven.
        return None
    return StepProof(jaxpr, outputs) if all(status is wanted for status in statuses) else None


def takes_same_branches(
    proven: StepProof, function: Callable[..., PyTree], arguments: Sequence[PyTree]
) -> bool:
    """Returns whether `function` does the proven arithmetic for `arguments` of a concrete length.

    A symbolic length compares unequal to every number, so the proof alone would miss a branch such
    as `if x.shape[1] == 1`. JAX omits some reshapes at length 1, so only arithmetic is compared.
    """
    with plain(), jax.disable_jit(False):
        concrete = jax.make_jaxpr(function)(*arguments)
    first, second = (
        proof_rules.float_arithmetic(j, DECLARED_ROWWISE) for j in (concrete, proven.jaxpr)
    )
    return first == second


def prove_rowwise(
    trace: Callable[[int], AnyJaxpr],
    rows: int,
    tile_rows: int,
    *,
    derivatives: bool,
    known: Sequence[Status] | None = None,
) -> bool:
    """Returns whether a function is proven to give the same results on slices of a batch.

    The arguments are those of `infer_rowwise`.
    """
    statuses = infer_rowwise(trace, rows, tile_rows, derivatives=derivatives, known=known)
    return statuses is not None and all(status is INDEPENDENT for status in statuses)


def infer_rowwise(
    trace: Callable[[int], AnyJaxpr],
    rows: int,
    tile_rows: int,
    *,
    derivatives: bool,
    known: Sequence[Status] | None = None,
) -> list[Status] | None:
    """Returns the status of each output of a function, or None if the function cannot be analysed.

    The result holds for exactly these two sizes, because Python code may branch on `len(x)`.

    Args:
        trace: Returns the function's jaxpr for a given batch size. The first axis of every output
            must be the batch axis.
        rows: The size of the full batch.
        tile_rows: The size of the slices (tiles) that the batch would be cut into. JAX omits some
            operations on axes of size 1, so much independent code is not proven for 1 row.
        derivatives: Whether custom derivative rules must be independent across rows too.
        known: The status of each input of the jaxpr. By default, all are independent.
    """
    if tile_rows >= rows:  # Nothing is cut, but finding the batch axis takes two different sizes.
        rows = max(rows, 2)
        tile_rows = rows + 1
    try:
        with plain(), jax.disable_jit(False):
            full, tile = trace(rows), trace(tile_rows)
            given = known or [INDEPENDENT] * len(full.in_avals)
            prover = _Prover((rows, tile_rows))
            statuses = prover.infer_outputs(full, tile, given, derivatives=derivatives)
    except Exception:  # Code that needs particular sizes raises here, and so is not proven.
        return None
    has_batch_axis_first = all(
        (a.shape[:1], b.shape[:1]) == ((rows,), (tile_rows,)) and a.shape[1:] == b.shape[1:]
        for a, b in zip(full.out_avals, tile.out_avals, strict=True)
    )
    return statuses if has_batch_axis_first else None


class _Prover(NamedTuple):
    """Walks two traces of one function side by side, and infers the status of each variable.

    In every method, `a` is a jaxpr, equation or variable of the first trace, and `b` is its
    counterpart in the second trace. The proof for time steps passes the same trace twice.
    """

    # The size of the tracked axis in each trace, or None if that size is symbolic.
    sizes: tuple[int, int] | None

    def infer_outputs(
        self, a: AnyJaxpr, b: AnyJaxpr, given: Sequence[Status], *, derivatives: bool
    ) -> list[Status]:
        """Returns the status of each output of a jaxpr whose inputs have the `given` statuses."""
        constants = zip(getattr(a, "consts", ()), getattr(b, "consts", ()), strict=True)
        a, b = jaxprs.open_jaxpr(a), jaxprs.open_jaxpr(b)
        if len(a.eqns) != len(b.eqns) or len(a.invars) != len(b.invars):
            return [MIXED] * len(a.outvars)
        # Maps each variable of `a` to its counterpart in `b` and its status.
        known: dict[Variable, tuple[Variable, Status]] = {}

        def record(
            vars_a: Sequence[Variable], vars_b: Sequence[Variable], statuses: Sequence[Status]
        ) -> None:
            known.update(zip(vars_a, zip(vars_b, statuses, strict=True), strict=True))

        def get_status(var_a: Variable, var_b: Variable) -> Status:
            if isinstance(var_a, core.Literal):
                if not isinstance(var_b, core.Literal):
                    return MIXED
                return self._constant_status(var_a.val, var_b.val)
            counterpart, status = known[var_a]
            return status if counterpart is var_b else MIXED

        record(a.constvars, b.constvars, [self._constant_status(*pair) for pair in constants])
        record(a.invars, b.invars, given)
        for eqn_a, eqn_b in zip(a.eqns, b.eqns, strict=True):
            if eqn_a.primitive is not eqn_b.primitive or len(eqn_a.invars) != len(eqn_b.invars):
                return [MIXED] * len(a.outvars)
            inputs = list(map(get_status, eqn_a.invars, eqn_b.invars))
            outputs = self._infer_equation(eqn_a, eqn_b, inputs, derivatives)
            record(eqn_a.outvars, eqn_b.outvars, outputs)
        return list(map(get_status, a.outvars, b.outvars))

    def _make_operand(self, a: Variable, b: Variable) -> Operand:
        """Returns a variable's shape in both traces, and `tracked`, the list of tracked axes."""
        shape, other_shape = getattr(a.aval, "shape", ()), getattr(b.aval, "shape", ())
        if self.sizes is None:
            return Operand(shape, other_shape, time_axes(a.aval))
        size_pairs = enumerate(zip(shape, other_shape, strict=True))
        return Operand(shape, other_shape, [i for i, (m, n) in size_pairs if m != n])

    def _constant_status(self, a: Any, b: Any) -> Status:
        """Returns the status of a constant. Some differ between the traces, as `len(x)` does."""
        if proof_rules.are_same_constant(a, b):
            return INDEPENDENT
        is_number = not np.ndim(a) and not isinstance(a, jax.core.Tracer) and not is_key(a)
        if self.sizes and is_number and float(a) * self.sizes[1] == float(b) * self.sizes[0]:
            return SIZE
        return MIXED

    def _infer_equation(
        self, a: Equation, b: Equation, statuses: list[Status], derivatives: bool
    ) -> list[Status]:
        """Returns the status of each output of an equation, given the `statuses` of its inputs."""
        inputs = [self._make_operand(*pair) for pair in zip(a.invars, b.invars, strict=True)]
        outputs = [self._make_operand(*pair) for pair in zip(a.outvars, b.outvars, strict=True)]
        name = a.primitive.name
        bodies = list(zip(jaxprs.sub_jaxprs(a), jaxprs.sub_jaxprs(b), strict=True))
        if not all(map(self._has_valid_axis, inputs + outputs)):
            return [MIXED] * len(outputs)
        # Keys are independent values too, but whether they are fresh is tracked separately.
        is_independent = all(status in (INDEPENDENT, FRESH_KEY) for status in statuses)
        keys = [s for s, v in zip(statuses, a.invars, strict=True) if is_key(v.aval)]
        has_only_fresh_keys = all(status is FRESH_KEY for status in keys)
        key_status = FRESH_KEY if FRESH_KEY in statuses and has_only_fresh_keys else INDEPENDENT

        if name in _CALLS:
            is_declared = self.sizes and name == "jit" and a.params["name"] == DECLARED_ROWWISE
            has_rows_first = all(o.tracked in ([], [0]) for o in inputs + outputs)
            is_trusted = is_declared and has_rows_first and is_independent and has_only_fresh_keys
            takes_rows = any(operand.tracked for operand in inputs)
            # A declaration does not cover an output without a batch axis, such as a logged mean.
            trusted = [is_trusted and (o.tracked or not takes_rows) for o in outputs]
            if all(trusted):
                return [INDEPENDENT] * len(outputs)
            if derivatives and not self._is_derivative_independent(a, b):
                return [MIXED] * len(outputs)
            inferred = self.infer_outputs(*bodies[0], statuses, derivatives=derivatives)
            return [INDEPENDENT if t else s for t, s in zip(trusted, inferred, strict=True)]
        if name in _CONTROL_FLOW:
            if is_independent and self._has_same_params(a, b):
                return self._infer_control_flow(a, bodies, key_status, derivatives)
            return [MIXED] * len(outputs)
        if is_independent:
            status = self._infer_primitive(a, b, inputs, outputs, key_status is FRESH_KEY)
        else:
            status = self._infer_special(a, b, statuses, inputs, outputs)
        return [
            key_status if status is INDEPENDENT and is_key(v.aval) else status for v in a.outvars
        ]

    def _infer_control_flow(
        self,
        equation: Equation,
        bodies: list[tuple[AnyJaxpr, AnyJaxpr]],
        key_status: Status,
        derivatives: bool,
    ) -> list[Status]:
        """Returns the output statuses of a `scan`, `while` or `cond` on independent inputs."""

        def as_given(variables: Sequence[Variable]) -> list[Status]:
            return [key_status if is_key(v.aval) else INDEPENDENT for v in variables]

        is_scan = equation.primitive.name == "scan"
        for a, b in bodies:
            body = jaxprs.open_jaxpr(a)
            found = self.infer_outputs(a, b, as_given(body.invars), derivatives=derivatives)
            # What a loop carries must keep its status. A scan only stacks its other outputs.
            carried = jaxprs.num_carry(equation) if is_scan else len(found)
            if found[:carried] != as_given(body.outvars[:carried]):
                return [MIXED] * len(equation.outvars)
        if not is_scan:
            return as_given(equation.outvars)
        return [s if s in (INDEPENDENT, FRESH_KEY, TOTAL, MEAN) else MIXED for s in found]

    def _is_derivative_independent(self, a: Equation, b: Equation) -> bool:
        """Returns whether an equation's custom derivative rule, if it has one, is independent."""
        rule_a = jaxprs.trace_custom_derivative(a)
        if rule_a is None:
            return True
        if self.sizes and a.primitive.name == "custom_vjp_call":
            # The cotangents of a slice are scaled differently from those of the full batch. That is
            # harmless for a linear backward rule, but not for a rule that clips, for example.
            proof_rules.check_linear(rule_a, first_tangent=len(a.invars))
        rule_b = rule_a if a is b else jaxprs.trace_custom_derivative(b)
        given = [INDEPENDENT] * len(jaxprs.open_jaxpr(rule_a).invars)
        found = self.infer_outputs(rule_a, rule_b, given, derivatives=False)
        return all(status is INDEPENDENT for status in found)

    def _has_valid_axis(self, operand: Operand) -> bool:
        """Returns whether at most one axis is tracked, with a fixed multiple of the tracked size.

        A multiple arises when a reshape merges the tracked axis with later axes. `x @ x.T` has the
        axis twice, and `x[1:]` has a size that is no multiple.
        """
        if len(operand.tracked) != 1:
            return not operand.tracked
        (axis,) = operand.tracked
        size: Any = operand.shape[axis]
        if self.sizes is None:
            length = jax.export.symbolic_shape(_LENGTH_SYMBOL, scope=size.scope)[0]
            return size % length == 0 and _LENGTH_SYMBOL not in str(size // length)
        size_a, size_b = self.sizes
        return size % size_a == 0 and size // size_a * size_b == operand.other_shape[axis]

    def _has_same_params(self, a: Equation, b: Equation) -> bool:
        """Returns whether an equation does the same at every size of the tracked axis."""
        params = proof_rules.params_other_than_sizes(a)
        if self.sizes is None:
            return _LENGTH_SYMBOL not in str(params)  # As in `x.shape[1]`, or a scan over time.
        return jaxprs.have_same_params(params, proof_rules.params_other_than_sizes(b))

    def _preserves_independence(
        self, a: Equation, b: Equation, inputs: list[Operand], outputs: list[Operand]
    ) -> bool:
        # An effect, such as a callback or a write to a reference, can pass data between slices.
        if a.effects or "callback" in a.primitive.name or not self._has_same_params(a, b):
            return False
        if a.primitive.name == "reshape" and (inputs[0].tracked or outputs[0].tracked):
            return proof_rules.is_safe_reshape(a, inputs[0], outputs[0])
        return proof_rules.preserves_independence(a, inputs, outputs)

    def _infer_primitive(
        self,
        a: Equation,
        b: Equation,
        inputs: list[Operand],
        outputs: list[Operand],
        has_fresh_key: bool,
    ) -> Status:
        """Returns the status of a primitive's outputs, if all of its inputs are independent."""
        if self._preserves_independence(a, b, inputs, outputs):
            return INDEPENDENT
        if not self._has_same_params(a, b):
            return MIXED
        if a.primitive.name == "random_bits" and has_fresh_key:
            return INDEPENDENT  # The noise differs from that of one call, but has its distribution.
        if a.primitive.name == "iota":
            return INDEX
        if proof_rules.sums_over_tracked_axis(a, inputs, outputs):
            return TOTAL
        return TOTAL if proof_rules.is_bincount(a, inputs) else MIXED

    def _infer_special(
        self,
        a: Equation,
        b: Equation,
        statuses: list[Status],
        inputs: list[Operand],
        outputs: list[Operand],
    ) -> Status:
        """Returns the status of a primitive's outputs, if some input is not independent."""
        name = a.primitive.name
        # This is `where(INDEX < 0, INDEX + size, INDEX)`, which equals `INDEX`.
        if name == "select_n" and statuses[:2] == [INDEX_IS_NEGATIVE, INDEX]:
            return INDEX
        if name == "gather" and statuses == [INDEPENDENT, GATHER_INDICES]:
            return INDEPENDENT if proof_rules.gathers_from_own_slice(a, inputs, outputs) else MIXED
        if MIXED in statuses or not self._preserves_independence(a, b, inputs, outputs):
            return MIXED
        if TOTAL in statuses or MEAN in statuses:
            return MIXED if any(o.tracked for o in inputs) else _combine_sums(a, statuses)
        tracked_sizes = {o.shape[o.tracked[0]] for o in inputs + outputs if o.tracked}
        return _combine_statuses(a, statuses) if len(tracked_sizes) < 2 else MIXED


def _combine_sums(equation: Equation, statuses: list[Status]) -> Status:
    """Returns the output status of an equation with a `TOTAL` or a `MEAN` among its inputs."""
    if (equation.primitive.name, statuses) == ("div", [TOTAL, SIZE]):
        return MEAN if is_float(equation.outvars[0].aval) else MIXED
    kinds = set(statuses) - {INDEPENDENT}
    is_sum = [status is not INDEPENDENT for status in statuses]
    return kinds.pop() if len(kinds) == 1 and proof_rules.is_linear(equation, is_sum) else MIXED


def _combine_statuses(equation: Equation, statuses: list[Status]) -> Status:
    """Returns the output status of an equation with an index, a length or a size among its inputs.

    The caller has checked that the equation does not mix slices, and that no input is `MIXED`.
    """
    name = equation.primitive.name
    special = [status for status in statuses if status is not INDEPENDENT]
    if special == [GATHER_INDICES]:
        return MIXED
    if len(special) == 1 and (name in _RESHAPES_AND_CASTS or proof_rules.is_identity(equation)):
        return special[0]
    if name == "add" and set(statuses) == {INDEX, START}:
        return INDEPENDENT
    if (name, statuses) in (("lt", [INDEX, LENGTH]), ("gt", [LENGTH, INDEX])):
        return INDEPENDENT
    if (name, statuses) == ("lt", [INDEX, INDEPENDENT]) and getattr(
        equation.invars[1], "val", 1
    ) == 0:
        return INDEX_IS_NEGATIVE
    is_last_axis = equation.params.get("dimension") == equation.outvars[0].aval.ndim - 1
    if name == "concatenate" and is_last_axis and special == [INDEX] and statuses[0] is INDEX:
        return GATHER_INDICES
    return MIXED
