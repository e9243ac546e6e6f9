"""`fit` and `fit_batches`. Each checks its arguments, says where the chunks come from, and trains.

A chunk is a stretch of steps and reports that the device runs in one call. `driver.train` hands the
chunks over, `loop.run_chunk` runs one, and `step.take_step` is a single step.
"""

from jaxnn._backend import devices
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Inputs, Optimizer, Params, Unchecked, Weights
from jaxnn._data.rows import as_rows, refuse_empty, with_scaled_weights
from jaxnn._model.function import Model
from jaxnn._model.structure import promises
from jaxnn._training import datasets, divergence, driver, optimizers, validation
from jaxnn._training.array_chunks import ArrayChunks
from jaxnn._training.batch_source import Batches
from jaxnn._training.loader import Loader
from jaxnn._training.loader_chunks import LoaderChunks
from jaxnn._training.options import Options, takes_options
from jaxnn._training.results import FitOutcome, FitResult
from jaxnn._training.setup import Setup
from jaxnn._training.start import Start
from jaxnn._training.training import Training


@takes_options
@entry_point
def fit(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    optimizer: Optimizer | None = None,
    weights: Weights = None,
    **options: Unchecked,
) -> FitResult:
    """Trains a model, many steps to a compiled call. The caller's arrays are never changed.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The parameters to start from, or a `TrainState` to go on from.
        x: As in `evaluate`. Large host data is fed in pieces.
        y: As in `evaluate`.
        optimizer: Any of optax's. It gets `value`, `grad` and `value_fn` if it takes them. None is
            `optax.adam(1e-3)`.
        weights: As in `evaluate`. A weight means the same at every batch size.
        **options: Those of `Options`.

    Raises:
        FloatingPointError: The loss or an update was not finite. This error, a `KeyboardInterrupt`
            and any other that ends training have `.result`: the run up to its last finite step.

    >>> from jaxnn import datasets, mlp
    >>> key, model = jax.random.key(0), mlp([2, 16, 3])
    >>> result = fit(model, model.init(key), *datasets.vertical(key), key=key, epochs=20)
    >>> result.history["loss"].shape
    (20,)
    """
    chosen = optimizers.checked(optimizer)
    start = Start.of(model, params, Options.of(fit, options))
    rows = refuse_empty(as_rows(x, y, weights, ragged=promises(start.task.body).mixes_rows))
    setup = Setup(start, lambda: chosen, with_scaled_weights(rows)[0])
    with devices.using(setup.target.mesh):
        setup.prepare()
        held_out = validation.for_arrays(setup, setup.options.validation)
        return _train(Training(setup, ArrayChunks(setup, datasets.training_data(setup)), held_out))


@takes_options
@entry_point
def fit_batches(
    model: Model,
    params: Params,
    batches: Batches,
    *,
    optimizer: Optimizer | None = None,
    **options: Unchecked,
) -> FitResult:
    """`fit` for batches that arrive one by one.

    Where the model and the loss have traits that allow it and there is no `augment`, short batches
    get padding rows, so few shapes are compiled. A weight is measured against the mean nonzero
    weight so far. A loader that has `get_state` and `set_state`, or `state_dict` and
    `load_state_dict`, resumes from its stored state. From any other, the batches so far are drawn
    again and passed over: of a function, only those of the current epoch. A checkpoint compares the
    first batch.

    Args:
        model: As in `fit`.
        params: As in `fit`. After a `TrainState`, the epochs that `batches` is asked for go on.
        batches: Gives `(x, y)` or `(x, y, weights)`. It is something that can be iterated again,
            such as a data loader, or `batches(epoch) -> iterable`. An iterator needs
            `steps`, `steps_per_epoch` or `epochs=1`. A loader's or its sampler's `set_epoch` is
            called.
        optimizer: As in `fit`.
        **options: Those of `Options`.

    >>> from jaxnn import Dense, squared_error
    >>> key, model = jax.random.key(0), Dense(1, 1)
    >>> stream = [(np.ones((rows, 1)), np.zeros((rows, 1))) for rows in (4, 4, 3)]
    >>> result = fit_batches(model, model.init(key), stream, key=key, epochs=2, loss=squared_error)
    >>> int(result.train_state.step)
    6
    """
    chosen = optimizers.checked(optimizer)
    start = Start.of(model, params, Options.of(fit_batches, options))
    loader = Loader(batches, start)
    setup = Setup(start, lambda: chosen, with_scaled_weights(loader.first)[0], is_loader=True)
    with devices.using(setup.target.mesh):
        with devices.failing_together(start.mesh):
            setup.prepare()
        if loader.has_validation_batches:
            held_out: validation.Validation = validation.LoaderValidation(
                setup, loader.validation_batches
            )
        else:
            held_out = validation.for_arrays(setup, loader.validation)
        return _train(Training(setup, LoaderChunks(setup, loader), held_out))


def _train(training: Training) -> FitResult:
    result = driver.train([training], training.setup.options, FitOutcome(training))
    if training.has_diverged():
        error = FloatingPointError(divergence.explanation(training))
        vars(error)["result"] = result
        raise error
    return result
