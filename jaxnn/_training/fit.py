"""`fit` and `fit_batches`: one training run. Each checks, sets up a feed and calls the driver."""

import functools

from jaxnn._backend import devices
from jaxnn._core.errors import entry_point, naming
from jaxnn._core.types import Inputs, Optimizer, Params, Unchecked, Weights
from jaxnn._data.rows import as_rows, refuse_empty
from jaxnn._model.function import Model
from jaxnn._model.structure import promises
from jaxnn._training import driver, feeds, optimizers, results
from jaxnn._training.loaders import LoaderBlocks
from jaxnn._training.options import Options, takes_options
from jaxnn._training.results import FitResult
from jaxnn._training.setup import Setup
from jaxnn._training.sources import Batches
from jaxnn._training.trainer import Trainer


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
        FloatingPointError: The loss became non-finite. This error, a `KeyboardInterrupt` and any
            other that ends training have `.result`: the run up to its last whole, finite entry.

    >>> from jaxnn import datasets, mlp
    >>> key, model = jax.random.key(0), mlp([2, 16, 3])
    >>> result = fit(model, model.init(key), *datasets.vertical(key), key=key, epochs=20)
    >>> result.history["loss"].shape
    (20,)
    """
    setup = Setup(model, params, optimizers.checked(optimizer), Options.of(fit, options))
    train = refuse_empty(as_rows(x, y, weights, ragged=promises(setup.task.body).mixes_rows))
    validation = setup.validation_rows(setup.options.validation)
    setup.trace_user_code(train, validation)
    with naming("in the training data"):
        setup.check(train)
    setup.check_validation(validation)
    config = setup.loop_config(train, validation, rows=train.size)
    with devices.using(config.mesh):
        feed = feeds.for_arrays(config, train, validation)
        return _train(Trainer(config, setup, feed, train, validation))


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
    are filled up, so few programs are compiled. A weight is measured against the mean live weight
    so far. A loader that has `get_state` and `set_state`, or `state_dict` and `load_state_dict`,
    resumes from its stored position. From any other, the batches so far are drawn again and passed
    over: of a function, only those of the current epoch. A checkpoint compares the first batch.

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
    setup = Setup(model, params, optimizers.checked(optimizer), Options.of(fit_batches, options))
    blocks = LoaderBlocks(batches, setup)
    with devices.using(blocks.config.mesh):
        feed = feeds.HostFeed(blocks.config, blocks, blocks.validate, setup.options.prefetch)
        return _train(Trainer(blocks.config, setup, feed, blocks.first, blocks.validation_rows))


def _train(trainer: Trainer) -> FitResult:
    result = functools.partial(results.fit_result, trainer)
    return driver.train([trainer], trainer.setup.options, result)
