"""`fit` and `fit_batches`. Each checks its arguments, says where the chunks come from, and trains.

A chunk is a stretch of training steps that the device runs in one call. From here, a call goes to:

1. `driver.py`, the loop on the host, which hands the chunks over and calls the user's hooks;
2. `loop.py`, the compiled loop over the steps of one chunk;
3. `step.py`, one step: `jax.value_and_grad`, and then the optimizer.
"""

from jaxnn._backend import devices
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Inputs, Optimizer, Params, SampleWeights, Unchecked
from jaxnn._data.rows import as_rows, require_nonempty, with_scaled_weights
from jaxnn._model.function import Model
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
    weights: SampleWeights = None,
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
    make_optimizer = optimizers.constant(optimizer)
    start = Start.of(model, params, Options.of(fit, options))  # Checks the model and the params.
    train = require_nonempty(as_rows(x, y, weights, ragged=start.task.takes_ragged_rows))
    train, _ = with_scaled_weights(train)
    setup = Setup(start, make_optimizer, train)
    with devices.use_mesh(setup.target.mesh):
        setup.prepare()  # Checks the data against the model, and plans how a step runs.
        held_out = validation.for_arrays(setup, setup.options.validation)
        source = ArrayChunks(setup, datasets.training_data(setup))
        return _train(Training(setup, source, held_out))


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

    If the model and the loss declare `Traits` and there is no `augment`, short batches get padding
    rows, so few shapes are compiled. A row's weight counts relative to the mean nonzero weight so
    far.

    With a checkpoint, a loader that has `get_state` and `set_state`, or `state_dict` and
    `load_state_dict`, resumes from its stored state. From any other loader, the batches so far are
    drawn again and passed over. A function of the epoch is asked only for the current epoch. The
    checkpoint is refused if the first batch is not the one that its run began with.

    Args:
        model: As in `fit`.
        params: As in `fit`. After a `TrainState`, the numbers of the epochs go on from it.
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
    make_optimizer = optimizers.constant(optimizer)
    start = Start.of(model, params, Options.of(fit_batches, options))
    loader = Loader(batches, start)
    first_batch, _ = with_scaled_weights(loader.first)
    setup = Setup(start, make_optimizer, first_batch, is_loader=True)
    with devices.use_mesh(setup.target.mesh):
        with devices.raise_in_all_processes(start.mesh):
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
