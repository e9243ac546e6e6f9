"""What makes a sweep of the ordinary loop: its arrays get a leading axis of runs, under `vmap`."""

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
from jaxnn._core.types import AnyArray, Array, Params, PyTree, Shape, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows
from jaxnn._engine import cost
from jaxnn._engine.plan import Plan
from jaxnn._engine.task import make_task
from jaxnn._model.layer import Layer
from jaxnn._model.structure import abstract_params
from jaxnn._training import streams
from jaxnn._training.learner import Learner, MakeOptimizer
from jaxnn._training.options import Options
from jaxnn._training.placement import Placement
from jaxnn._training.progress import Progress
from jaxnn._training.run import Run, new_run
from jaxnn._training.setup import Setup
from jaxnn._training.start import Start
from jaxnn._training.state import TrainState, as_arrays, first_state


@dataclasses.dataclass(frozen=True)
class ManyRuns(Placement):
    """A mesh shards the runs, unless the params are sharded."""

    group: int = 1  # How many runs step together. A device takes its groups in turn.

    @property
    def _shards_runs(self) -> bool:
        return self.mesh is not None and self.layout is None

    @property
    def row_mesh(self) -> Mesh | None:
        return None if self._shards_runs else self.mesh

    def each_run(self, function: Callable[..., PyTree], own: PyTree, *shared: PyTree) -> PyTree:
        def in_groups(own: PyTree, shared: tuple[PyTree, ...]) -> PyTree:
            count, together = _count(own), jax.vmap(lambda run: function(run, *shared))
            if count == self.group:
                return together(own)
            # The batch_size of lax.map fails on an empty array.
            shape = count // self.group, self.group
            results = jax.lax.map(
                together, jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), own)
            )
            return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), results)

        if not self._shards_runs:
            return in_groups(own, shared)
        specs: PyTree = {"in_specs": (devices.SPLIT, devices.WHOLE), "out_specs": devices.SPLIT}
        return jax.shard_map(in_groups, mesh=self.mesh, check_vma=False, **specs)(own, shared)

    def vectorized(self, function: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
        return jax.vmap(function)

    def first_run(self, tree: PyTree) -> PyTree:
        return jax.tree.map(_first, tree)

    @property
    def _padded_runs(self) -> int:
        unit = self.group * (devices.num_shards(self.mesh) if self._shards_runs else 1)
        return self.runs + -self.runs % unit

    def place(self, tree: PyTree) -> PyTree:
        """Copies of the last run pad the runs, so that they divide into groups and devices."""
        if _count(tree) != self._padded_runs:
            index, _ = batches.batch_positions(0, self._padded_runs, self.runs)
            tree = jax.tree.map(lambda leaf: leaf[index], tree)
        if self._shards_runs:
            return devices.place(tree, self.mesh, devices.SPLIT)
        return super().place(tree)

    def real_runs(self, tree: PyTree) -> PyTree:
        is_on_host = isinstance(jax.tree.leaves(tree)[0], np.ndarray)
        if self._shards_runs and not is_on_host:
            tree = devices.to_local(tree, self.mesh)
        if self.runs == self._padded_runs:
            return tree
        return jax.tree.map(lambda leaf: leaf[: self.runs], tree)

    def fetch(self, tree: PyTree) -> PyTree:
        return self.real_runs(tree)


def _count(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])


def _first(leaf: AnyArray) -> AnyArray:
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return leaf.update(shape=leaf.shape[1:]) if is_abstract else leaf[0]


def has_run_axis(given: Params) -> bool:
    return isinstance(given, TrainState) and np.ndim(given.step) > 0


def start_of_runs(model: Layer, given: Params, options: Options) -> Start:
    """`given` may be None, for fresh params, or an earlier sweep's `TrainState`.

    The `params` and `state` of the result are those of one run, and may be abstract.
    """
    if given is None:
        task = make_task(model, options.loss, options.metrics)
        state = (
            task.body.init_state() if options.state is None else first_state(model, options.state)
        )
        return Start(
            task, options, None, abstract_params(task.body), as_arrays("state", state), None
        )
    start = Start.of(model, given, options)
    if not has_run_axis(given):
        return start
    params, state = jax.tree.map(_first, abstract_like((start.params, start.state)))
    layout = ParamSharding.of(start.params, options.mesh, stacked=1)
    return dataclasses.replace(start, params=params, state=state, layout=layout)


class SweepSetup(Setup):
    """The runs of a sweep that share a model and a fold.

    Args:
        start: From `start_of_runs`.
        make_optimizer: The user's.
        train: The rows that these runs train on.
        hyperparams: The arguments of `make_optimizer`, with one value for each run.
        repeats: Each run's number among the repeats of its setting.
        fold: The number of the fold, if there are folds.
        all_rows: The data of the whole sweep, if this setup is to check it.
    """

    may_sort_rows = False
    frozen_beside = ()  # Each run may have frozen params of its own.

    def __init__(
        self,
        start: Start,
        make_optimizer: MakeOptimizer,
        train: Rows,
        hyperparams: dict[str, np.ndarray],
        repeats: np.ndarray,
        fold: int | None,
        all_rows: Rows | None,
    ) -> None:
        super().__init__(start, make_optimizer, train)
        self.hyperparams = {name: np.asarray(values, float) for name, values in hyperparams.items()}
        self.repeats, self.fold, self.all_rows = repeats, fold, all_rows
        self.variables = self.variables._replace(key=jax.eval_shape(_threefry, self.options.key))
        self.validation_tile = max(self.batch_size, 256)  # It must fit for a whole group of runs.

    def check_training_data(self) -> None:
        if self.all_rows is not None:  # On all the rows, so that an error has the user's numbers.
            with error_prefix("in the training data"):
                self.check_rows(self.all_rows, is_validated_too=self.fold is not None)

    def _learner_arguments(self) -> tuple[Params, State, Array, dict[str, AnyArray]]:
        """The shapes and dtypes of one run's."""
        given = abstract_like(
            self.start.params if self.start.given is None else self.start.for_learner
        )
        given = jax.tree.map(_first, given) if has_run_axis(self.start.given) else given
        hyperparams = jax.tree.map(_first, abstract_like(self.hyperparams))
        return given, self.start.state, self.options.key, hyperparams

    def _trace_first_learner(self) -> Traced:
        learner_from = super()._trace_first_learner()

        def with_threefry_key(*arguments: PyTree) -> Learner:
            learner = learner_from(*arguments)
            now = learner.train_state
            return learner._replace(train_state=dataclasses.replace(now, key=_threefry(now.key)))

        return trace(with_threefry_key, *abstract_like(self._learner_arguments()))

    def _plan_for(self, batch: Rows, epoch: Rows | None) -> Plan:
        return dataclasses.replace(self._planner(batch, epoch), may_use_threads=False).plan()

    def _placement(self) -> Placement:
        """Groups of even size, each of which fits a device's cache or memory."""
        target, runs = self.target, len(self.repeats)
        rows = min(self.batch_size, self.options.micro_batch_size or self.batch_size)
        elements = rows * cost.estimate(self.trace).total + total_size(self.variables.params)
        on_a_device = -(-runs // devices.num_shards(None if target.layout else target.mesh))
        groups = -(-on_a_device // tuning.runs_per_group(elements, cpu=bool(target.cpu)))
        return ManyRuns(target.mesh, target.layout, runs, group=-(-on_a_device // groups))

    def first_run(self, sum_shapes: dict[str, Shape], progress: Progress) -> Run:
        start, target = self.start, self.target
        own = [self.repeats, self.hyperparams, None]
        shared = [start.for_learner, progress, None if has_run_axis(start.given) else start.state]
        if has_run_axis(start.given):
            own[2], shared[:2] = tuple(shared[:2]), [None, None]
        arguments = (
            own,
            shared,
            self.options.key,
            None if self.fold is None else np.int32(self.fold),
        )
        if target.layout:
            arguments = param_sharding.place(arguments, target.layout, target.mesh)
        else:
            arguments = devices.to_local(arguments, target.mesh)
        model = self.task.body if start.given is None else None
        fixed = model, self.placement, tuple(sum_shapes.items()), self.options.patience is not None
        return self.placement.place(compiled(_first_runs, self.first_learner, *fixed)(*arguments))


def _first_runs(
    learner_from: Traced,
    model: Layer | None,
    placement: Placement,
    sum_shapes: tuple[tuple[str, Shape], ...],
    keeps_best: bool,
    own: PyTree,
    shared: PyTree,
    key: Array,
    fold: Array | None,
) -> Run:
    """With a `model`, each repeat gets fresh params."""

    def one_run(own: PyTree) -> Run:
        repeat, hyperparams, earlier = own
        given, progress = earlier or shared[:2]
        seed = jax.random.fold_in(jax.random.fold_in(key, streams.REPEAT), repeat)
        seed = seed if fold is None else jax.random.fold_in(seed, fold)
        if model is not None:
            given = model.init(jax.random.fold_in(seed, streams.INIT))
        state = given.state if earlier else shared[2]
        learner = learner_from(given, state, seed, hyperparams)
        run = new_run(learner, seed, dict(sum_shapes), keeps_best, progress)
        return run._replace(shuffle_key=_threefry(run.shuffle_key))

    own = jax.tree.map(jnp.asarray, own)
    # Under `vmap`, rbg keys would draw every run's numbers from the first run's key.
    is_threefry = key_bits(key).size == 2
    return placement.constrain(jax.vmap(one_run)(own) if is_threefry else jax.lax.map(one_run, own))


def _threefry(key: Array) -> Array:
    """A key that is safe under `vmap`, as an rbg key is not."""
    bits = key_bits(key)
    if bits.size == 2:
        return key
    return jax.random.wrap_key_data(bits[:2] + 2 * bits[2:], impl="threefry2x32")
