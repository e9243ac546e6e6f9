"""Runs a large model on CPU as a series of compiled stages, so that each block is compiled once.

Thirty transformer blocks in one compiled function take a minute to compile on CPU. A `lax.scan`
over their stacked weights compiles quickly, but copies each block's weights before reading them.
So here the jaxpr is cut at each call of a block (a `jit` call that `trace_once` has given a
special name), and Python calls the stages one after another. All blocks use the same compiled
stage, and a block's weights are NumPy views into the stacked arrays, which cost nothing.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxnn._backend import devices
from jaxnn._backend.compiling import CACHE_SIZE, Compiled
from jaxnn._backend.cpu.staging import is_trace_once_call
from jaxnn._backend.devices import Device
from jaxnn._core import jaxprs
from jaxnn._core.arrays import total_size
from jaxnn._core.caching import Shapes, has_user_code
from jaxnn._core.jaxprs import Equation
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.tracing import Computation, Traced, trace
from jaxnn._core.types import Array, NumpyOrJaxArray, Params, PyTree
from jaxnn._generation import matvec, sizes

Var: TypeAlias = Any  # A variable of a jaxpr.
Env: TypeAlias = dict[Var, Any]  # The value of each variable, as a JAX or NumPy array.


def find_staging_device(params: Params, arguments: PyTree) -> Device:
    """Returns the CPU device on which to run a model in stages, or None to compile it as usual.

    Stages are only for a large model on one CPU device, outside of any JAX transformation.
    `arguments` has all the arrays of the call, including `params`.
    """
    # Plain mode (`jaxnn.plain()`) turns all fast paths off.
    if in_plain_mode() or not sizes.decodes_in_stages(total_size(params)):
        return None
    # `device_of` is None for a tracer, and under an enclosing `jit` even `jnp.zeros` is a tracer.
    device = devices.device_of((arguments, jnp.zeros(())))
    is_cpu = device is not None and device.platform == "cpu"
    return device if is_cpu and not devices.may_be_sharded(arguments) else None


class _Stage(NamedTuple):
    """Consecutive jaxpr equations, compiled as one function from `inputs` to `outputs`."""

    executable: Future[Compiled]
    inputs: list[Var]
    outputs: list[Var]
    last_used: list[Var]  # The inputs that no later stage needs.


class _StagedJaxpr(NamedTuple):
    """A jaxpr, and the stages that compute it."""

    jaxpr: jaxprs.AnyJaxpr
    output_shapes: PyTree
    views: list[Equation]  # These index into stacked weights. NumPy evaluates them without a copy.
    stages: list[_Stage]
    outputs_to_copy: frozenset[int]  # Indices of outputs that would share another array's memory.


class StagedRunner:
    """Calls functions of the form `function(config, constants, state)` in stages on a CPU device.

    `config` is static, and `constants` is a pytree of arrays such as the params. Both are the same
    for every call. `state`, such as a KV cache, is donated: the stages write into its memory.
    If `config` contains user code, each new runner traces it again, to see changed globals.
    """

    def __init__(self, config: Hashable, constants: PyTree, device: Device) -> None:
        self.config = config
        self.constants = jax.device_put(constants, device)
        self.device = device
        self._prepared: dict[Hashable, tuple[_StagedJaxpr, Env]] = {}

    def prepare(self, function: Callable[..., PyTree], state: PyTree) -> PyTree:
        """Starts compiling a call in the background, and returns its output shapes and dtypes."""
        staged, _ = self._get_staged(function, state)
        return staged.output_shapes

    def __call__(self, function: Callable[..., PyTree], state: PyTree) -> PyTree:
        """Returns `function(self.config, self.constants, state)`."""
        staged, constant_env = self._get_staged(function, state)
        jaxpr, env = staged.jaxpr, dict(constant_env)
        arrays = [self._to_device(leaf) for leaf in jax.tree.leaves(state)]
        env.update(zip(jaxpr.invars[len(jaxpr.invars) - len(arrays) :], arrays, strict=True))
        for stage in staged.stages:
            results = stage.executable.result()(*(env[var] for var in stage.inputs))
            env.update(zip(stage.outputs, results, strict=True))
            for var in stage.last_used:
                del env[var]
        outputs = [
            self._to_device(np.array(array)) if i in staged.outputs_to_copy else array
            for i, array in enumerate(jaxprs.read_operands(env, jaxpr.outvars))
        ]
        return jax.tree.unflatten(jax.tree.structure(staged.output_shapes), outputs)

    def _get_staged(
        self, function: Callable[..., PyTree], state: PyTree
    ) -> tuple[_StagedJaxpr, Env]:
        """Returns the stages of a call, and the values of the variables that never change."""
        key = function, Shapes(state)  # `Shapes` is hashable, and holds only shapes and dtypes.
        if key not in self._prepared:
            trace_call = _trace if has_user_code([self.config]) else _cached_trace
            traced = trace_call(function, self.config, Shapes((self.constants, state)))
            num_constants = len(jax.tree.leaves(self.constants))
            staged = _split_into_stages(traced.computation, num_constants, self.device)
            self._prepared[key] = staged, self._make_constant_env(staged, traced.constants)
        return self._prepared[key]

    def _make_constant_env(
        self, staged: _StagedJaxpr, closed_over: Sequence[NumpyOrJaxArray]
    ) -> Env:
        """Returns the values of the closed-over arrays, `self.constants`, and views into those."""
        jaxpr = staged.jaxpr
        env: Env = dict(zip(jaxpr.constvars, map(self._to_device, closed_over), strict=True))
        env.update(zip(jaxpr.invars, jax.tree.leaves(self.constants), strict=False))
        views: Env = {}
        for equation in staged.views:
            source, result = equation.invars[0], equation.outvars[0]
            array = views[source] if source in views else np.asarray(env[source])
            if equation.primitive.name == "slice":
                start = equation.params["start_indices"][0]
                array = array[start : start + result.aval.shape[0]]
            views[result] = array.reshape(result.aval.shape)
        return env | views  # On CPU, a compiled function reads a NumPy array without copying it.

    def _to_device(self, array: NumpyOrJaxArray) -> Array:
        if isinstance(array, jax.Array) and array.committed:
            return array
        return jax.device_put(array, self.device)


def _trace(function: Callable[..., PyTree], config: Hashable, shapes: Shapes) -> Traced:
    return trace(functools.partial(function, config), *shapes.abstract())


_cached_trace = functools.lru_cache(maxsize=CACHE_SIZE)(_trace)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _split_into_stages(
    computation: Computation, num_constants: int, device: Device
) -> _StagedJaxpr:
    """Cuts a jaxpr into stages and starts compiling them.

    The first `num_constants` inputs of the jaxpr are the same in every call.
    """
    jaxpr = computation.jaxpr
    constants = set(jaxpr.invars[:num_constants])
    views = []
    # Each call of a block is a group by itself. The equations between two calls form one group.
    groups: list[list[Equation]] = []
    for equation in _remove_dead_code(jaxpr):
        inputs = _without_literals(equation.invars)
        if _is_view(equation) and inputs and constants.issuperset(inputs):
            views.append(equation)
            constants.update(equation.outvars)
        elif not groups or is_trace_once_call(equation) or is_trace_once_call(groups[-1][0]):
            groups.append([equation])
        else:
            groups[-1].append(equation)
    constants.update(jaxpr.constvars)

    # Going backwards shows which variables each stage is the last to use.
    needed_later = constants | set(_without_literals(jaxpr.outvars))
    compiler = _BackgroundCompiler(device)
    stages: list[_Stage] = []
    for group in reversed(groups):
        stage = _make_stage(group, needed_later, compiler)
        stages.insert(0, stage)
        needed_later.update(stage.inputs)

    outputs_to_copy = frozenset(
        i
        for i, output in enumerate(jaxpr.outvars)
        if isinstance(output, core.Literal)
        or output in constants
        or any(output is earlier for earlier in jaxpr.outvars[:i])
    )
    return _StagedJaxpr(jaxpr, computation.outputs, views, stages, outputs_to_copy)


class _BackgroundCompiler:
    """Compiles on other threads, so that the calling thread can go on tracing."""

    def __init__(self, device: Device) -> None:
        self._sharding = jax.device_put(0, device).sharding
        self._threads = ThreadPoolExecutor(2)
        self._executables: dict[Hashable, Future[Compiled]] = {}

    def compile(self, key: Hashable, jitted: Compiled, inputs: list[Var]) -> Future[Compiled]:
        """Starts compiling `jitted`, unless a function with the same `key` was already compiled."""
        if key not in self._executables:
            arguments = [
                jax.ShapeDtypeStruct(
                    var.aval.shape,
                    var.aval.dtype,
                    sharding=self._sharding,
                    weak_type=var.aval.weak_type,
                )
                for var in inputs
            ]
            # Lowering stays on this thread, because JAX's configuration is thread-local.
            self._executables[key] = self._threads.submit(jitted.lower(*arguments).compile)
        return self._executables[key]


def _make_stage(
    equations: list[Equation], needed_later: set[Var], compiler: _BackgroundCompiler
) -> _Stage:
    """Makes a stage of `equations`. `needed_later` has the variables that must outlive it."""
    defined = [var for equation in equations for var in equation.outvars]
    used = dict.fromkeys(v for equation in equations for v in _without_literals(equation.invars))
    inputs = [var for var in used if var not in set(defined)]
    is_block = is_trace_once_call(equations[0])
    # A block returns even its unused outputs, so that all its calls have the same signature.
    outputs = defined if is_block else [var for var in defined if var in needed_later]
    last_used = [var for var in inputs if var not in needed_later]

    # An input that is not needed again is donated, if an output of its type can take its memory.
    donated = []
    unmatched_outputs = Counter((var.aval.shape, var.aval.dtype) for var in outputs)
    for i, var in enumerate(inputs):
        array_type = var.aval.shape, var.aval.dtype
        # Donating a vector saves nothing, and would make the last block differ from the others.
        if var in last_used and var.aval.ndim > 1 and unmatched_outputs[array_type]:
            unmatched_outputs[array_type] -= 1
            donated.append(i)

    def stage(*arrays: Array) -> list[Array]:
        env = dict(zip(inputs, arrays, strict=True))
        _eval_equations(equations, env)
        return jaxprs.read_operands(env, outputs)

    # Stages with the same key share an executable. All calls of a block have the same key, except
    # those with a literal or a repeated operand, which have fewer `inputs` than operands.
    key: Hashable = id(equations[0])
    if is_block and len(inputs) == len(equations[0].invars):
        key = id(equations[0].params["jaxpr"]), *donated
    executable = compiler.compile(key, jax.jit(stage, donate_argnums=donated), inputs)
    return _Stage(executable, inputs, outputs, last_used)


def _eval_equations(equations: list[Equation], env: Env) -> None:
    """Adds the results of `equations` to `env`, with a faster form of some matmuls."""
    for equation in equations:
        operands = jaxprs.read_operands(env, equation.invars)
        results: Sequence[Array]
        if is_trace_once_call(equation):  # The block is inlined, to reach the matmuls inside it.
            closed = equation.params["jaxpr"]
            block = jaxprs.open_jaxpr(closed)
            variables, values = [*block.constvars, *block.invars], [*closed.consts, *operands]
            block_env = dict(zip(variables, values, strict=True))
            _eval_equations(block.eqns, block_env)
            results = jaxprs.read_operands(block_env, block.outvars)
        else:
            results = matvec.eval_equation(equation, operands)
        env.update(zip(equation.outvars, results, strict=True))


def _remove_dead_code(jaxpr: jaxprs.AnyJaxpr) -> list[Equation]:
    """Returns the equations that an output depends on or that have side effects, in order."""
    needed_vars, needed_equations = set(_without_literals(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed_vars.intersection(equation.outvars):
            needed_equations.append(equation)
            needed_vars.update(_without_literals(equation.invars))
    return needed_equations[::-1]


def _without_literals(operands: Sequence[Var]) -> list[Var]:
    return [operand for operand in operands if not isinstance(operand, core.Literal)]


def _is_view(equation: Equation) -> bool:
    """Returns whether `equation` is the slice or the squeeze that `array[i]` is traced to."""
    if equation.primitive.name != "slice":
        return bool(equation.primitive.name == "squeeze")
    input_shape, output_shape = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    return output_shape[:1] == (1,) and input_shape[1:] == output_shape[1:]
