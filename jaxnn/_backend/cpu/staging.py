"""Runs a traced function in stages, so that a block that it calls many times is compiled once.

Thirty blocks in one program take a minute to compile on CPU, and a loop over their stacked weights
copies each block's before it reads them. So the trace is cut at each call of a `shared` function,
and the host makes the calls. A block's weights are then views into the stack, which cost nothing.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxnn._backend.compiling import CACHE_SIZE, Compiled
from jaxnn._backend.cpu import dense
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core import jaxprs
from jaxnn._core.arrays import is_low_precision
from jaxnn._core.caching import Shapes, has_user_code
from jaxnn._core.jaxprs import Equation
from jaxnn._core.tracing import Computation, Traced, trace
from jaxnn._core.types import AnyArray, Array, PyTree, Unchecked

Variable = Unchecked  # Of a traced program.


def trace_once(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, traced once for all its calls."""

    def jaxnn_shared(*arguments: PyTree) -> PyTree:
        return function(*arguments)

    return jax.jit(jaxnn_shared)


class _Stage(NamedTuple):
    program: Future[Compiled]
    inputs: list[Variable]
    outputs: list[Variable]
    last_read: list[Variable]  # The inputs that no later stage needs.


class _Plan(NamedTuple):
    program: jaxprs.AnyJaxpr
    outputs: PyTree  # The shapes and dtypes of the results.
    views: list[Equation]  # They pick entries of stacked arrays among the fixed inputs.
    stages: list[_Stage]
    copied: frozenset[int]  # The results that would otherwise share memory with another array.


class StagedRunner:
    """Calls functions of `(options, fixed, moving)` in stages, on the CPU device given.

    `options` and `fixed` are the same for every call. `moving` is used up, since stages write into
    its memory. As in the compile cache, options with user code are traced again for each runner.
    """

    def __init__(self, options: Hashable, fixed: PyTree, device: Unchecked) -> None:
        self.options, self.fixed, self.device = options, jax.device_put(fixed, device), device
        self._prepared: dict[Hashable, tuple[_Plan, dict[Variable, AnyArray]]] = {}

    def prepare(self, function: Callable[..., PyTree], moving: PyTree) -> PyTree:
        """Starts to compile a call on other threads, and gives the shapes of its results."""
        return self._plan_and_constants(function, moving)[0].outputs

    def _plan_and_constants(
        self, function: Callable[..., PyTree], moving: PyTree
    ) -> tuple[_Plan, dict[Variable, AnyArray]]:
        if (key := (function, Shapes(moving))) not in self._prepared:
            is_users = has_user_code([self.options])
            tracer = _trace.__wrapped__ if is_users else _trace
            traced = tracer(function, self.options, Shapes((self.fixed, moving)))
            plan = _plan(traced.computation, len(jax.tree.leaves(self.fixed)), self.device)
            self._prepared[key] = plan, self._constants_of(plan, traced.constants)
        return self._prepared[key]

    def __call__(self, function: Callable[..., PyTree], moving: PyTree) -> PyTree:
        plan, constants = self._plan_and_constants(function, moving)
        program, known = plan.program, dict(constants)
        arrays = [self._placed(leaf) for leaf in jax.tree.leaves(moving)]
        known.update(zip(program.invars[len(program.invars) - len(arrays) :], arrays, strict=True))
        for stage in plan.stages:
            results = stage.program.result()(*(known[variable] for variable in stage.inputs))
            known.update(zip(stage.outputs, results, strict=True))
            for variable in stage.last_read:
                del known[variable]
        results = [
            self._placed(np.array(array)) if i in plan.copied else array
            for i, array in enumerate(jaxprs.read_operands(known, program.outvars))
        ]
        return jax.tree.unflatten(jax.tree.structure(plan.outputs), results)

    def _placed(self, array: AnyArray) -> Array:
        is_there = isinstance(array, jax.Array) and array.committed
        return array if is_there else jax.device_put(array, self.device)

    def _constants_of(
        self, plan: _Plan, closed_over: Sequence[AnyArray]
    ) -> dict[Variable, AnyArray]:
        program = plan.program
        known = dict(zip(program.constvars, map(self._placed, closed_over), strict=True))
        known.update(zip(program.invars, jax.tree.leaves(self.fixed), strict=False))
        views: dict[Variable, np.ndarray] = {}
        for equation in plan.views:
            source, result = equation.invars[0], equation.outvars[0]
            array = views[source] if source in views else np.asarray(known[source])
            if equation.primitive.name == "slice":
                array = array[equation.params["start_indices"][0] :][: result.aval.shape[0]]
            views[result] = array.reshape(result.aval.shape)
        return known | views  # A compiled call takes NumPy's memory as it is.


@functools.lru_cache(maxsize=CACHE_SIZE)
def _trace(function: Callable[..., PyTree], options: Hashable, shapes: Shapes) -> Traced:
    return trace(functools.partial(function, options), *shapes.abstract())


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(computation: Computation, fixed_count: int, device: Unchecked) -> _Plan:
    program = computation.jaxpr
    stacks = set(program.invars[:fixed_count])
    views, work = [], []
    for equation in _needed(program):
        if _is_view(equation) and stacks.issuperset(_variables(equation.invars) or [None]):
            views.append(equation)
            stacks.update(equation.outvars)
        else:
            work.append(equation)
    groups: list[list[Equation]] = []
    for equation in work:
        if not groups or _is_shared(equation) or _is_shared(groups[-1][0]):
            groups.append([])
        groups[-1].append(equation)

    constants = stacks | set(program.constvars)
    read_later, stages = constants | set(_variables(program.outvars)), list[_Stage]()
    compiler = _Compiler(device)
    for group in reversed(groups):
        stages.insert(0, _stage(group, read_later, compiler))
        read_later.update(stages[0].inputs)
    copied = frozenset(
        i
        for i, result in enumerate(program.outvars)
        if isinstance(result, core.Literal)
        or result in constants
        or any(result is earlier for earlier in program.outvars[:i])
    )
    return _Plan(program, computation.outputs, views, stages, copied)


class _Compiler:
    """Compiles on other threads, so that this one can trace what comes next."""

    def __init__(self, device: Unchecked) -> None:
        self._sharding, self._threads = jax.device_put(0, device).sharding, ThreadPoolExecutor(2)
        self._programs: dict[Hashable, Future[Compiled]] = {}

    def once(self, key: Hashable, jitted: Compiled, inputs: list[Variable]) -> Future[Compiled]:
        if key not in self._programs:
            like = functools.partial(jax.ShapeDtypeStruct, sharding=self._sharding)
            arrays = (like(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type) for v in inputs)
            # It is lowered here, since JAX's settings belong to a thread.
            self._programs[key] = self._threads.submit(jitted.lower(*arrays).compile)
        return self._programs[key]


def _stage(equations: list[Equation], read_later: set[Variable], compiler: _Compiler) -> _Stage:
    made = [variable for equation in equations for variable in equation.outvars]
    read = dict.fromkeys(v for equation in equations for v in _variables(equation.invars))
    inputs = [variable for variable in read if variable not in set(made)]
    is_shared = _is_shared(equations[0])
    outputs = made if is_shared else [variable for variable in made if variable in read_later]
    last_read = [variable for variable in inputs if variable not in read_later]
    donated, room = [], Counter((v.aval.shape, v.aval.dtype) for v in outputs)
    for i, variable in enumerate(inputs):
        form = variable.aval.shape, variable.aval.dtype
        # Reusing a vector saves nothing, and would make the last block differ from the others.
        if variable in last_read and variable.aval.ndim > 1 and room[form]:
            room[form] -= 1
            donated.append(i)

    def stage(*arrays: Array) -> list[Array]:
        known = dict(zip(inputs, arrays, strict=True))
        return jaxprs.read_operands(_computed(equations, known, set(map(id, arrays))), outputs)

    key: Hashable = id(equations[0])
    if is_shared and len(inputs) == len(equations[0].invars):
        key = id(equations[0].params["jaxpr"]), *donated
    program = compiler.once(key, jax.jit(stage, donate_argnums=donated), inputs)
    return _Stage(program, inputs, outputs, last_read)


def _computed(
    equations: list[Equation], known: dict[Variable, Array], in_memory: set[int]
) -> dict[Variable, Array]:
    """`known` with the equations' results. `in_memory` has the ids of the stage's own inputs."""
    for equation in equations:
        operands = jaxprs.read_operands(known, equation.invars)
        if _is_shared(equation):
            inner = equation.params["jaxpr"]
            program = jaxprs.open_jaxpr(inner)
            names, values = [*program.constvars, *program.invars], [*inner.consts, *operands]
            within = _computed(program.eqns, dict(zip(names, values, strict=True)), in_memory)
            results: Sequence[Array] = jaxprs.read_operands(within, program.outvars)
        # To halve a computed weight, such as a transposed one, XLA would have to copy it.
        elif _is_vector_product(equation) and id(operands[1]) in in_memory:
            results = [dense.in_halves(*operands)]
        elif (side := _narrow_weight(equation)) is not None:
            results = [_in_folds(equation, operands, side)]
        else:
            results = jaxprs.eval_equation(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
    return known


def _is_vector_product(equation: Equation) -> bool:
    """Whether it is one float32 row times a weight that is worth two cores."""
    if equation.primitive.name != "dot_general":
        return False
    x, weight, y = (variable.aval for variable in (*equation.invars, *equation.outvars))
    return (
        equation.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
        and x.dtype == weight.dtype == y.dtype == np.float32
        and x.ndim == weight.ndim == 2
        and x.shape[0] == 1
        and cpu_rules.is_read_in_halves(*weight.shape)
    )


def _narrow_weight(equation: Equation) -> int | None:
    """Which operand it is, if a few rows are multiplied by a large matrix of 16 bits."""
    if equation.primitive.name != "dot_general" or equation.params["dimension_numbers"][1][0]:
        return None
    sides, axes = [v.aval for v in equation.invars], equation.params["dimension_numbers"][0]
    side = int(sides[1].size > sides[0].size)
    if any(a.ndim != 2 or a.dtype.itemsize > 4 for a in sides) or len(axes[0]) != 1:
        return None
    inputs = sides[side].shape[axes[side][0]]
    rows, outputs = (sides[i].size // max(1, inputs) for i in (1 - side, side))
    is_worth_it = is_low_precision(sides[side]) and cpu_rules.is_read_in_folds(
        rows, inputs, outputs
    )
    return side if is_worth_it else None


def _in_folds(equation: Equation, operands: Sequence[Array], side: int) -> Array:
    axes = [axis for (axis,) in equation.params["dimension_numbers"][0]]
    x = operands[1 - side] if axes[1 - side] else operands[1 - side].T
    y = dense.in_folds(x, operands[side], axes[side])
    return (y if side else y.T).astype(equation.outvars[0].aval.dtype)


def _needed(program: jaxprs.AnyJaxpr) -> list[Equation]:
    """The equations on which a result depends, and those that print or call back."""
    wanted, needed = set(_variables(program.outvars)), []
    for equation in reversed(program.eqns):
        if equation.effects or wanted.intersection(equation.outvars):
            needed.append(equation)
            wanted.update(_variables(equation.invars))
    return needed[::-1]


def _variables(operands: Sequence[Variable]) -> list[Variable]:
    return [operand for operand in operands if not isinstance(operand, core.Literal)]


def _is_shared(equation: Equation) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "jaxnn_shared"


def _is_view(equation: Equation) -> bool:
    """Whether its result is one unbroken stretch of its input's memory."""
    if equation.primitive.name != "slice":
        return bool(equation.primitive.name == "squeeze")
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    return after[:1] == (1,) and before[1:] == after[1:]
