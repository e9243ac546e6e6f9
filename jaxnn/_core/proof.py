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
everything computed from it. Any equation that no rule covers is `MIXED` too. The proof can thus
reject independent code, but it never guesses. Users can then declare it with `Traits`.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs, proof_rules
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
    TOTAL = "a sum of independent slices over the tracked axis"
    # A sequence may be processed in segments, and the next three values depend on where it is cut.
    # Only two combinations do not: `START + INDEX` is a time step's position in the entire
    # sequence, and `INDEX < LENGTH` says whether the time step is data or padding.
    INDEX = "an arange along the tracked axis"
    START = "the number of time steps before this segment"
    LENGTH = "the number of time steps in this segment that are not padding"
    # The last two are intermediate values of the common idiom `x[jnp.arange(len(x)), labels]`.
    INDEX_IS_NEGATIVE = "INDEX < 0, which JAX computes to wrap negative indices; always false"
    GATHER_INDICES = "index vectors for a gather, whose first component is INDEX"


INDEPENDENT, MIXED, TOTAL, INDEX, START, LENGTH, INDEX_IS_NEGATIVE, GATHER_INDICES = Status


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
    input_statuses = jax.tree.leaves(known) or [INDEPENDENT] * len(jax.tree.leaves(arguments))
    try:
        with plain(), jax.disable_jit(False):
            jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
            statuses = _Prover(sizes=None).infer_outputs(
                jaxpr, jaxpr, input_statuses, derivatives=True
            )
    except Exception:  # Code that needs particular sizes raises here, and so is not proven.
        return None
    return StepProof(jaxpr, outputs) if all(status is wanted for status in statuses) else None


def prove_rowwise(
    trace: Callable[[int], AnyJaxpr], rows: int, tile_rows: int, *, derivatives: bool
) -> bool:
    """Returns whether a function is proven to give the same results on slices of a batch.

    Args:
        trace: Returns the function's jaxpr for a given batch size. The proof only succeeds if the
            first axis of every output is the batch axis.
        rows: The size of the full batch.
        tile_rows: The size of the slices (tiles) that the batch would be cut into.
        derivatives: Whether custom derivative rules must be independent across rows too.
    """
    # The two sizes must differ. Neither may be 1, where JAX omits some operations from the jaxpr.
    rows, tile_rows = max(rows, 2), max(tile_rows, 2)
    if tile_rows == rows:
        tile_rows += 1
    try:
        with plain(), jax.disable_jit(False):
            full, tile = trace(rows), trace(tile_rows)
            input_statuses = [INDEPENDENT] * len(full.in_avals)
            prover = _Prover((rows, tile_rows))
            statuses = prover.infer_outputs(full, tile, input_statuses, derivatives=derivatives)
    except Exception:  # Code that needs particular sizes raises here, and so is not proven.
        return False
    has_batch_axis_first = all(
        (a.shape[:1], b.shape[:1]) == ((rows,), (tile_rows,)) and a.shape[1:] == b.shape[1:]
        for a, b in zip(full.out_avals, tile.out_avals, strict=True)
    )
    return has_batch_axis_first and all(status is INDEPENDENT for status in statuses)


class _Prover(NamedTuple):
    """Walks two traces of one function side by side, and infers the status of each variable.

    In every method, `a` is a jaxpr, equation or variable of the first trace, and `b` is its
    counterpart in the second trace. The proof for time steps passes the same trace twice.
    """

    # The size of the tracked axis in each trace, or None if that size is symbolic.
    sizes: tuple[int, int] | None

    def infer_outputs(
        self, a: AnyJaxpr, b: AnyJaxpr, input_statuses: Sequence[Status], *, derivatives: bool
    ) -> list[Status]:
        """Returns the status of each output of a jaxpr."""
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
                return _constant_status(var_a.val, var_b.val)
            counterpart, status = known[var_a]
            return status if counterpart is var_b else MIXED

        record(a.constvars, b.constvars, [_constant_status(*pair) for pair in constants])
        record(a.invars, b.invars, input_statuses)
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

    def _infer_equation(
        self, a: Equation, b: Equation, statuses: list[Status], derivatives: bool
    ) -> list[Status]:
        """Returns the status of each output of an equation, given the `statuses` of its inputs."""
        inputs = [self._make_operand(*pair) for pair in zip(a.invars, b.invars, strict=True)]
        outputs = [self._make_operand(*pair) for pair in zip(a.outvars, b.outvars, strict=True)]
        name = a.primitive.name
        inputs_are_independent = all(status is INDEPENDENT for status in statuses)
        bodies = list(zip(jaxprs.sub_jaxprs(a), jaxprs.sub_jaxprs(b), strict=True))
        if (
            self.sizes
            and name == "jit"
            and a.params["name"] == DECLARED_ROWWISE
            and inputs_are_independent
        ):
            takes_rows = any(operand.tracked for operand in inputs)
            if all(self._is_tracked_axis(o, 0) for o in inputs + outputs if o.tracked):
                # An output without a batch axis, such as a running mean, may depend on all rows.
                return [INDEPENDENT if o.tracked or not takes_rows else MIXED for o in outputs]
        if name in _CALLS:
            if derivatives and not self._is_derivative_independent(a, b):
                return [MIXED] * len(outputs)
            return self.infer_outputs(*bodies[0], statuses, derivatives=derivatives)
        if name in _CONTROL_FLOW:
            is_independent = (
                inputs_are_independent
                and proof_rules.differ_only_in_sizes(a, b)
                and isinstance(a.params.get("length", 0), int)  # Symbolic for a scan over time.
                and all(self._is_independent(*pair, derivatives) for pair in bodies)
            )
            return [INDEPENDENT if is_independent else MIXED] * len(outputs)
        return [self._infer_primitive(a, b, statuses, inputs, outputs)] * len(outputs)

    def _is_independent(self, a: AnyJaxpr, b: AnyJaxpr, derivatives: bool) -> bool:
        """Returns whether a jaxpr maps independent inputs to independent outputs."""
        inputs = [INDEPENDENT] * len(jaxprs.open_jaxpr(a).invars)
        outputs = self.infer_outputs(a, b, inputs, derivatives=derivatives)
        return all(status is INDEPENDENT for status in outputs)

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
        return self._is_independent(rule_a, rule_b, derivatives=False)

    def _is_tracked_axis(self, operand: Operand, axis: int) -> bool:
        """Returns whether only `axis` is tracked, and its size is a multiple of the tracked size.

        A multiple arises when a reshape merges the tracked axis with later axes.
        """
        if operand.tracked != [axis]:
            return False
        size: Any = operand.shape[axis]
        if self.sizes is None:
            return size % jax.export.symbolic_shape(_LENGTH_SYMBOL, scope=size.scope)[0] == 0
        size_a, size_b = self.sizes
        return size % size_a == 0 and size // size_a * size_b == operand.other_shape[axis]

    def _infer_primitive(
        self,
        a: Equation,
        b: Equation,
        statuses: list[Status],
        inputs: list[Operand],
        outputs: list[Operand],
    ) -> Status:
        """Returns the status of the outputs of an equation that is not a call, loop or branch."""
        name = a.primitive.name
        inputs_are_independent = all(status is INDEPENDENT for status in statuses)
        # This is `where(INDEX < 0, INDEX + size, INDEX)`, which equals `INDEX`.
        if name == "select_n" and statuses[:2] == [INDEX_IS_NEGATIVE, INDEX]:
            return INDEX
        if name == "gather" and statuses == [INDEPENDENT, GATHER_INDICES]:
            return INDEPENDENT if proof_rules.gathers_from_own_slice(a, inputs, outputs) else MIXED
        if MIXED in statuses or not proof_rules.differ_only_in_sizes(a, b):
            return MIXED
        if name == "iota" and outputs[0].tracked == [a.params["dimension"]]:
            return INDEX
        if inputs_are_independent and proof_rules.sums_over_tracked_axis(a, inputs, outputs):
            return TOTAL
        if name == "reshape" and (inputs[0].tracked or outputs[0].tracked):
            is_safe = a.params["dimensions"] is None and self._is_safe_reshape(*inputs, *outputs)
        else:
            is_safe = proof_rules.preserves_independence(a, inputs, outputs)
        if not is_safe:
            return MIXED
        if inputs_are_independent:
            return INDEPENDENT
        tracked_sizes = {o.shape[o.tracked[0]] for o in inputs + outputs if o.tracked}
        return _combine_statuses(a, statuses) if len(tracked_sizes) < 2 else MIXED

    def _is_safe_reshape(self, before: Operand, after: Operand) -> bool:
        """Returns whether a reshape keeps the elements of each slice together.

        It does if the axes in front of the tracked axis have the same total size before and after.
        """
        if not all(o.tracked and self._is_tracked_axis(o, o.tracked[0]) for o in (before, after)):
            return False
        leading_size = math.prod(before.shape[: before.tracked[0]])
        return leading_size == math.prod(after.shape[: after.tracked[0]])


def _constant_status(a: object, b: object) -> Status:
    """Returns `MIXED` for a constant that differs between the traces, such as `1 / len(x)`."""
    return INDEPENDENT if proof_rules.are_same_constant(a, b) else MIXED


def _combine_statuses(equation: Equation, statuses: list[Status]) -> Status:
    """Returns the output status of an equation with a sum, an index or a length among its inputs.

    The caller has checked that the equation does not mix slices, and that no input is `MIXED`.
    """
    name = equation.primitive.name
    special = [status for status in statuses if status is not INDEPENDENT]
    if TOTAL in statuses:
        is_linear = proof_rules.is_linear(name, [status is TOTAL for status in statuses])
        stays_a_sum = set(special) == {TOTAL} and (is_linear or name in _RESHAPES_AND_CASTS)
        return TOTAL if stays_a_sum else MIXED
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
