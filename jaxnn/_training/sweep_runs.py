"""Adapts the ordinary training loop to a sweep, by adding a leading axis of runs under `vmap`.

A sweep trains a model many times at once, and each of those trainings is a run. Repeats are runs
with the same hyperparameters but different random keys. A `Run` is the pytree that training
changes, and its "learner" holds the train state and whatever else a training step updates. Each
class here extends the class that serves a single run.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices, param_sharding, tuning
from jaxnn._backend.compiling import compiled
from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core.arrays import abstract_like, key_bits, total_size
from jaxnn._core.errors import error_prefix
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import AnyArray, Array, Params, PyTree, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import cost, memory
from jaxnn._engine.plan import Plan
from jaxnn._engine.task import make_task
from jaxnn._model.layer import Layer
from jaxnn._model.structure import abstract_params
from jaxnn._training import streams
from jaxnn._training.arguments import CheckedArgs, check_args
from jaxnn._training.learner import LearnerState, MakeOptimizer
from jaxnn._training.options import Options
from jaxnn._training.placement import DevicePlacement
from jaxnn._training.progress import Progress
from jaxnn._training.run import Run, init_run
from jaxnn._training.setup import Setup
from jaxnn._training.state import TrainState, as_arrays


@dataclasses.dataclass(frozen=True)
class SweepPlacement(DevicePlacement):
    """Which devices hold a sweep's arrays.

    The runs are sharded over the mesh, unless `layout` is set, which shards the params instead.
    """

    # The number of runs under one `vmap`. Each device runs its groups one after another.
    group_size: int = 1
    # To save memory, each group is split into this many equal parts. The padding stays the same.
    parts_per_group: int = 1

    @property
    def _shards_runs(self) -> bool:
        return self.mesh is not None and self.layout is None

    @property
    def row_mesh(self) -> Mesh | None:
        """The mesh that the examples of each batch are sharded over."""
        return None if self._shards_runs else self.mesh

    def map_runs(self, function: Callable[..., PyTree], per_run: PyTree, *shared: PyTree) -> PyTree:
        def in_groups(per_run: PyTree, shared: tuple[PyTree, ...]) -> PyTree:
            count, vmapped = _count_runs(per_run), jax.vmap(lambda run: function(run, *shared))
            size = self.group_size // self.parts_per_group
            if count == size:
                return vmapped(per_run)
            # Reshapes by hand, since `lax.map(batch_size=...)` fails on an empty array.
            shape = count // size, size
            results = jax.lax.map(
                vmapped, jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), per_run)
            )
            return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), results)

        if not self._shards_runs:
            return in_groups(per_run, shared)
        specs: PyTree = {  # The leading axis indexes the runs.
            "in_specs": (devices.SHARDED_LEADING_AXIS, devices.REPLICATED),
            "out_specs": devices.SHARDED_LEADING_AXIS,
        }
        return jax.shard_map(in_groups, mesh=self.mesh, check_vma=False, **specs)(per_run, shared)

    def vectorize(self, function: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
        return jax.vmap(function)

    def take_first_run(self, tree: PyTree) -> PyTree:
        return jax.tree.map(_take_first, tree)

    @property
    def _num_padded_runs(self) -> int:
        unit = self.group_size * (devices.num_shards(self.mesh) if self._shards_runs else 1)
        return self.num_runs + -self.num_runs % unit

    def place(self, tree: PyTree) -> PyTree:
        """Pads with copies of the last run to fill all groups and devices, and places `tree`."""
        if _count_runs(tree) != self._num_padded_runs:
            index, _ = batches.batch_positions(0, self._num_padded_runs, self.num_runs)
            tree = jax.tree.map(lambda leaf: leaf[index], tree)
        if self._shards_runs:
            return devices.place(tree, self.mesh, devices.SHARDED_LEADING_AXIS)
        return super().place(tree)

    def drop_padding_runs(self, tree: PyTree) -> PyTree:
        is_on_host = isinstance(jax.tree.leaves(tree)[0], np.ndarray)
        if self._shards_runs and not is_on_host:
            tree = devices.to_local(tree, self.mesh)
        if self.num_runs == self._num_padded_runs:
            return tree
        return jax.tree.map(lambda leaf: leaf[: self.num_runs], tree)

    def fetch(self, tree: PyTree) -> PyTree:
        return self.drop_padding_runs(tree)


def _count_runs(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])


def _take_first(leaf: AnyArray) -> AnyArray:
    """Returns the first item along the leading axis of a concrete or abstract array."""
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return leaf.update(shape=leaf.shape[1:]) if is_abstract else leaf[0]


def has_run_axis(initial: Params) -> bool:
    """Returns whether `initial` is the stacked `TrainState` of an earlier sweep."""
    return isinstance(initial, TrainState) and np.ndim(initial.step) > 0


def check_sweep_args(model: Layer, initial: Params, options: Options) -> CheckedArgs:
    """Checks a sweep's arguments like `check_args`.

    `initial` may also be None, to initialize each repeat, or an earlier sweep's `TrainState`. The
    `params` and `state` of the result have no axis of runs, and may be abstract.
    """
    if initial is None:
        task = make_task(model, options.loss, options.metrics)
        state = task.model.init_state() if options.state is None else options.state
        return CheckedArgs(
            task,
            options,
            initial=None,
            params=abstract_params(task.model),
            state=as_arrays("state", state),
            layout=None,
        )
    args = check_args(model, initial, options)
    if not has_run_axis(initial):
        return args
    params, state = jax.tree.map(_take_first, abstract_like((args.params, args.state)))
    layout = ParamSharding.from_params(args.params, options.mesh, stacked=1)
    return dataclasses.replace(args, params=params, state=state, layout=layout)


class SweepSetup(Setup):
    """The fixed configuration of a sweep's runs that share a model and a cross-validation fold.

    Args:
        args: The result of `check_sweep_args`.
        make_optimizer: The user's function from hyperparameters to an optimizer.
        train_data: The rows (examples) that these runs train on.
        hyperparams: The arguments of `make_optimizer`, with one value per run.
        repeats: Each run's index among the runs with the same hyperparameters.
        fold: The index of the fold, or None without cross-validation.
        all_rows: The data of the entire sweep if this setup should check it, or else None.
    """

    may_use_buckets = False  # Sequences are not grouped by length.
    # All frozen params stay in the `Run`, as they may differ between runs.
    frozen_indices_outside_run = ()

    def __init__(
        self,
        args: CheckedArgs,
        make_optimizer: MakeOptimizer,
        train_data: Rows,
        hyperparams: dict[str, np.ndarray],
        repeats: np.ndarray,
        fold: int | None,
        all_rows: Rows | None,
    ) -> None:
        super().__init__(args, make_optimizer, train_data)
        self.hyperparams = {name: np.asarray(values, float) for name, values in hyperparams.items()}
        self.repeats, self.fold, self.all_rows = repeats, fold, all_rows
        self.variables = self.variables._replace(key=jax.eval_shape(_to_threefry, self.options.key))
        # The number of rows to validate at a time is small, since a group of runs shares memory.
        self.validation_tile_size = max(self.batch_size, 256)

    def check_training_data(self) -> None:
        # Checking all the rows makes the row indices in an error match the user's data.
        if self.all_rows is not None:
            with error_prefix("in the training data"):
                self.check_rows(self.all_rows, is_validation_data_too=self.fold is not None)

    def _learner_arguments(self) -> tuple[Params, State, Array, dict[str, AnyArray]]:
        """Returns the abstract arguments of `init_learner` for a single run."""
        initial = abstract_like(
            self.args.params if self.args.initial is None else self.args.initial_for_learner
        )
        initial = jax.tree.map(_take_first, initial) if has_run_axis(self.args.initial) else initial
        hyperparams = jax.tree.map(_take_first, abstract_like(self.hyperparams))
        return initial, self.args.state, self.options.key, hyperparams

    def _trace_learner_init(self) -> Traced:
        learner_init = super()._trace_learner_init()

        def with_threefry_key(*arguments: PyTree) -> LearnerState:
            learner = learner_init(*arguments)
            train_state = learner.train_state
            return learner._replace(
                train_state=dataclasses.replace(train_state, key=_to_threefry(train_state.key))
            )

        return trace(with_threefry_key, *abstract_like(self._learner_arguments()))

    def _choose_plan(self, batch: Rows, epoch_data: Rows | None) -> Plan:
        planner = self._make_planner(batch, epoch_data)
        return dataclasses.replace(planner, may_use_threads=False).plan()

    def with_lowering(self, plan: Plan, batch: Rows) -> Plan:
        return plan  # A sweep's result has no plan to report on.

    def train_fewer_runs_at_once(self) -> bool:
        placement = self.placement
        assert isinstance(placement, SweepPlacement)
        size = placement.group_size
        for parts in range(2 * placement.parts_per_group, size + 1):
            if not size % parts:
                self.placement = dataclasses.replace(placement, parts_per_group=parts)
                return True
        return False

    def _make_placement(self) -> DevicePlacement:
        """Splits the runs into equal groups, each of which fits a device's cache or memory."""
        hardware, runs = self.hardware, len(self.repeats)
        rows = min(self.batch_size, self.options.micro_batch_size or self.batch_size)
        elements = rows * cost.estimate(self.trace).total_elements + total_size(
            self.variables.params
        )
        runs_per_device = -(
            -runs // devices.num_shards(None if hardware.param_sharding else hardware.mesh)
        )
        num_groups = -(-runs_per_device // tuning.runs_per_group(elements, cpu=bool(hardware.cpu)))
        return SweepPlacement(
            hardware.mesh,
            hardware.param_sharding,
            runs,
            group_size=-(-runs_per_device // num_groups),
        )

    def init_run(self, sum_shapes: dict[str, PyTree], progress: Progress) -> Run:
        args, hardware = self.args, self.hardware
        shared: list[PyTree]  # `_init_runs` describes the items of `shared` and `per_run`.
        if has_run_axis(args.initial):  # Each run continues from its own earlier state.
            per_run = [self.repeats, self.hyperparams, (args.initial_for_learner, progress)]
            shared = [None, None, None]
        else:
            per_run = [self.repeats, self.hyperparams, None]
            shared = [args.initial_for_learner, progress, args.state]
        fold = None if self.fold is None else np.int32(self.fold)
        arguments = per_run, shared, self.options.key, fold
        if hardware.param_sharding:
            arguments = param_sharding.place(arguments, hardware.param_sharding, hardware.mesh)
        else:
            arguments = devices.to_local(arguments, hardware.mesh)
        model = self.task.model if args.initial is None else None
        keeps_best = self.options.patience is not None
        static_args = model, self.placement, tuple(sum_shapes.items()), keeps_best
        init = compiled(_init_runs, self.learner_init, *static_args)
        memory.approve_call(self.plan, lambda _: init, *arguments)  # The states alone may not fit.
        return self.placement.place(init(*arguments))


def _init_runs(
    learner_init: Traced,
    model: Layer | None,
    placement: DevicePlacement,
    sum_shapes: tuple[tuple[str, PyTree], ...],
    keeps_best: bool,
    per_run: PyTree,
    shared: PyTree,
    key: Array,
    fold: Array | None,
) -> Run:
    """Returns the stacked runs before their first step.

    If `model` is given, each repeat gets freshly initialized params. `per_run` holds each run's
    repeat index, hyperparameters and, when continuing a sweep, its earlier state and progress.
    `shared` holds the initial params, progress and running statistics that are otherwise used.
    """

    def init_one_run(per_run: PyTree) -> Run:
        repeat, hyperparams, resumed = per_run
        initial, progress = resumed or shared[:2]
        run_key = jax.random.fold_in(jax.random.fold_in(key, streams.REPEAT), repeat)
        run_key = run_key if fold is None else jax.random.fold_in(run_key, fold)
        if model is not None:
            initial = model.init(jax.random.fold_in(run_key, streams.INIT))
        state = initial.state if resumed else shared[2]
        learner = learner_init(initial, state, run_key, hyperparams)
        run = init_run(learner, run_key, dict(sum_shapes), keeps_best, progress)
        return run._replace(shuffle_key=_to_threefry(run.shuffle_key))

    per_run = jax.tree.map(jnp.asarray, per_run)
    # Under `vmap`, rbg keys would generate every run's random numbers from the first run's key.
    is_threefry = key_bits(key).size == 2
    return placement.constrain(
        jax.vmap(init_one_run)(per_run) if is_threefry else jax.lax.map(init_one_run, per_run)
    )


def _to_threefry(key: Array) -> Array:
    """Converts a key to the threefry implementation, which unlike rbg is safe under `vmap`."""
    bits = key_bits(key)
    if bits.size == 2:
        return key
    return jax.random.wrap_key_data(bits[:2] + 2 * bits[2:], impl="threefry2x32")
