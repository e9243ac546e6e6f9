"""What training must find out about the user's own layers, loss and hooks."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxnn._core import checks, padded, traces
from jaxnn._core.arrays import structs
from jaxnn._core.errors import naming
from jaxnn._core.types import Array, Params, PyTree, Unchecked
from jaxnn._data.rows import Rows, as_rows
from jaxnn._engine import preparation, versions
from jaxnn._engine.model_traces import ModelTrace, Trained, Version
from jaxnn._engine.task import Task
from jaxnn._layers.wrappers import FROZEN_TAG
from jaxnn._losses import penalties
from jaxnn._model.layer import Layer
from jaxnn._model.structure import frozen_leaves, is_built_in
from jaxnn._training.optimizers import TracedOptimizer
from jaxnn._training.options import Augment, Options
from jaxnn._training.state import TrainState


def augmented(augment: Augment, batch: Rows, key: Array, keeps_dead_rows: bool = False) -> Rows:
    x, y = padded.cleaned((batch.x, batch.y))
    if stand_in := preparation.live_row(batch):  # It may mix rows, and a dead one may hold NaN.
        whole = not keeps_dead_rows
        x, y = preparation.without_dead_rows(
            (x, y), batch.weights, (stand_in.x, stand_in.y), whole=whole
        )
    result = augment(key, x, y)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"augment must return (x, y), but gave a {type(result).__name__}.")
    with naming("after augment"):
        new = as_rows(*result, ragged=batch.is_ragged)
        checks.shape("the rows", (new.size,), (batch.size,))
    return batch._replace(x=new.x, y=new.y)


def present_version(
    task: Task,
    trained: Trained,
    batch: Rows,
    validation: Rows | None,
    optimizer: TracedOptimizer,
    options: Options,
) -> tuple[Version, tuple[str, ...]]:
    """Of all the user's functions in a training call, and the names that `track` gives."""
    digests, tracked = versions.Digests(derivatives=True), tuple[str, ...]()
    digests.add(optimizer.digest)
    with naming("in the training data"):
        if options.augment is not None:
            augment = functools.partial(augmented, options.augment)
            batch = digests.add_function(augment, options.augment, batch, options.key)
        digests.add_task(task, trained, batch, training=True)
    if options.validation is not None and not task.is_built_in:
        with validating(options):  # A loader's validation has no outline yet, so a batch stands in.
            digests.add_task(task, trained, validation or batch, training=False)
    if not penalties.is_built_in(options.penalty) and callable(options.penalty):
        digests.add_function(options.penalty, options.penalty, trained.params)
    if options.track or options.after_step:
        program, tracked = traced_hooks(task.body, trained, optimizer, options)
        digests.add_program(program, (options.track, options.after_step))
        digests.add(tracked)
    return digests.version(), tracked


@contextlib.contextmanager
def validating(options: Options) -> Iterator[None]:
    """Says that an error is about the validation data."""
    try:
        with naming("in validation"):
            yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        if options.augment is None:
            raise
        raise ValueError(
            f"{error} (Validation skips augment, so give it in the form that the model and the "
            "loss take.)"
        ) from error


def traced_hooks(
    model: Layer, trained: Trained, optimizer: TracedOptimizer, options: Options
) -> tuple[traces.Program, tuple[str, ...]]:
    """Checks what `track` and `after_step` give. Returns their trace, and the tracked names."""
    frozen = frozen_leaves(model, trained.params)
    step: PyTree = jax.ShapeDtypeStruct((), np.int32)
    now = TrainState(
        trained.params, trained.state, optimizer.state, options.key, step, frozen=frozen
    )
    names: list[str] = []

    def hooks(now: TrainState, updates: Params) -> PyTree:
        figures: Unchecked = options.track(now, updates, updates) if options.track else {}
        if not isinstance(figures, Mapping) or any(
            not isinstance(name, str) or np.shape(value) for name, value in figures.items()
        ):
            shapes = jax.tree.map(np.shape, figures)
            raise ValueError(
                f"track must give a dict of single numbers by name, but gave {shapes}."
            )
        names.extend(figures)
        params = options.after_step(now.params, now.step) if options.after_step else now.params
        before, after = (jax.tree.map(np.shape, tree) for tree in (now.params, params))
        if before != after:
            raise ValueError(f"after_step must give params of shapes {before}, but gave {after}.")
        return dict(figures), params

    return jax.make_jaxpr(hooks)(*structs((now, optimizer.updates))), tuple(names)


def refuse_taken_names(tracked: Sequence[str], taken: Sequence[str], options: Options) -> None:
    for name in (*tracked, *taken):
        if options.steps and name in ("step", "seconds", "rows_per_second", "flops_per_second"):
            raise ValueError(f"a run by steps reports {name!r} itself. Rename your own figure.")
    for name in tracked:
        if name in taken or name.startswith("val_"):
            raise ValueError(f"track gives {name!r}, which is a name of the history. Rename it.")


@functools.lru_cache(maxsize=128)
def refuse_hidden_frozen(traced: ModelTrace) -> None:
    """Raises if params that the optimizer would change go into a `Frozen`."""
    model, trained = traced.model, traced.trained
    if is_built_in(model):
        return

    def rule(name: str, marks: list[traces.Mark], equation: traces.Equation) -> traces.Mark:
        if name == "name" and equation.params["name"] == FROZEN_TAG and any(marks):
            raise ValueError(
                "the model runs a Frozen layer from code of its own, so training cannot tell "
                "which params to leave alone. Make the Frozen a part of a Composite or Sequential."
            )
        return marks[0] if marks and name in traces.MOVES else None

    program, first = traced.program, len(jax.tree.leaves(traced.x))
    params = range(len(jax.tree.leaves(trained.params)))
    free = {first + i for i in params} - {first + i for i in frozen_leaves(model, trained.params)}
    traces.flow(
        program, ["free" if i in free else None for i in range(len(program.in_avals))], rule
    )
