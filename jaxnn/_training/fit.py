"""The training entry points `fit` and `fit_batches`.

Each checks its arguments, and sets up a source of chunks. A chunk is a series of training steps
that the device runs in one compiled call. From here, a call continues in:

1. `driver.py`, the loop on the host, which launches the chunks and calls the user's callbacks;
2. `loop.py`, the compiled loop over the steps of one chunk;
3. `step.py`, one training step: `jax.value_and_grad`, and then the optimizer.
"""

from __future__ import annotations

from typing import Unpack

from jaxnn._backend import devices
from jaxnn._core.types import Inputs, Optimizer, Params, SampleWeights
from jaxnn._data.rows import as_rows, require_nonempty, rescale_sample_weights
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model
from jaxnn._training import device_data, divergence, driver, optimizers, validation
from jaxnn._training.arguments import check_args
from jaxnn._training.array_chunks import ArrayChunks
from jaxnn._training.batch_source import Batches
from jaxnn._training.keywords import FitBatchesOptions, FitOptions, parse_options, takes_options
from jaxnn._training.loader import Loader
from jaxnn._training.loader_chunks import LoaderChunks
from jaxnn._training.result_builders import FitResultBuilder
from jaxnn._training.results import FitResult
from jaxnn._training.setup import Setup
from jaxnn._training.trainer import Trainer


@takes_options(FitOptions)
@api_boundary
def fit(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    optimizer: Optimizer | None = None,
    weights: SampleWeights = None,
    **options: Unpack[FitOptions],
) -> FitResult:
    """Trains a model on a data set of arrays, and returns the new params with their history.

    Only `key` and either `epochs` or `steps` are required. By default, the model is trained as a
    classifier, with Adam, on the full data set in each step. Pass `batch_size` for minibatches, and
    `loss` for another task. The arrays that you pass in are never modified.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The initial parameters, or the `train_state` of an earlier result to continue from.
        x: Inputs of shape `(rows, ...)`, with one row per example: an array, a `Padded` batch of
            sequences, or a pytree of them. Data too large for the device is sent to it in pieces.
        y: Labels or targets of shape `(rows, ...)`. Class labels are integers of shape `(rows,)`.
            Pass None if your own loss needs no targets.
        optimizer: An optax optimizer. The default is `optax.adam(1e-3)`. Optimizers that need the
            objective work too: L-BFGS and others receive `value`, `grad` and `value_fn` if they
            accept them, Sophia receives `obj_fn`, and SAM receives `grad_fn`.
        weights: Sample weights of shape `(rows,)`, or `(rows, time)` for one weight per token, as
            in `evaluate`. The effect of a weight does not depend on the batch size.
        **options: See `Options`. `takes_options` replaces this line with their descriptions.

    Returns:
        A `FitResult` with the trained params, the history of the metrics, and a `train_state` to
        continue from.

    Raises:
        FloatingPointError: If the loss or an update is not finite. This error, a
            `KeyboardInterrupt` and any other exception that ends training have an attribute
            `.result`, which holds the run up to its last finite step.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> result = jaxnn.fit(model, model.init(key), x, y, optimizer=optax.sgd(1), key=key, epochs=3)
    >>> print(result.history["loss"].round(2))
    [0.7  0.29 0.2 ]
    >>> print(jaxnn.evaluate(model, result.params, x, y)["accuracy"])
    1.0
    """
    make_optimizer = optimizers.as_factory(optimizer)
    args = check_args(model, params, parse_options("fit", FitOptions, options))
    # The arrays of "ragged" data, such as a graph's, have different numbers of rows.
    train_data = require_nonempty(as_rows(x, y, weights, ragged=args.task.takes_ragged_rows))
    train_data, exponent = rescale_sample_weights(train_data)  # So that float32 can sum them.
    setup = Setup(args, make_optimizer, train_data)
    with devices.unset_user_mesh(setup.hardware.mesh):  # A `jax.set_mesh` would clash with it.
        setup.prepare()  # Checks the data against the model, and plans how a step runs.
        validator = validation.make_array_validation(setup, setup.options.validation)
        source = ArrayChunks(setup, device_data.place_training_data(setup), exponent)
        return _train(Trainer(setup, source, validator))


@takes_options(FitBatchesOptions)
@api_boundary
def fit_batches(
    model: Model,
    params: Params,
    batches: Batches,
    *,
    optimizer: Optimizer | None = None,
    **options: Unpack[FitBatchesOptions],
) -> FitResult:
    """Trains a model like `fit`, on batches that arrive one at a time, as from a data loader.

    JAX compiles again for each new shape, so jaxnn pads a short batch with rows (examples) that do
    not count. It does so only without `augment=`, and if the layers and the loss are built in or
    declare with `Traits` that padding is safe. Each sample weight is divided by the mean of the
    nonzero weights seen so far.

    When resuming from a checkpoint, a loader that has `get_state` and `set_state`, or `state_dict`
    and `load_state_dict`, is restored to its saved state. With any other loader, the batches that
    were already trained on are read again and skipped. If `batches` is a function, it is not called
    for the finished epochs. The checkpoint is rejected if the first batch differs from that of the
    saved run.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The initial parameters, or the `train_state` of an earlier result to continue from.
            Epoch numbers then continue from that state.
        batches: An iterable of `(x, y)` or `(x, y, weights)`, each of shape `(batch, ...)`. It may
            be something that can be iterated repeatedly, such as a data loader, or a function
            `batches(epoch)` that returns an iterable. An iterator that can be read only once, such
            as a generator, needs `steps`, `steps_per_epoch` or `epochs=1`. If the loader or its
            sampler has a `set_epoch` method, it is called.
        optimizer: An optax optimizer, as in `fit`. The default is `optax.adam(1e-3)`.
        **options: See `Options`. `takes_options` replaces this line with their descriptions.

    Returns:
        A `FitResult` with the trained params, the history of the metrics, and a `train_state` to
        continue from.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> loader, sgd = [(x, y), (x, y)], optax.sgd(1)  # Two batches in each epoch.
    >>> result = jaxnn.fit_batches(model, model.init(key), loader, optimizer=sgd, key=key, epochs=3)
    >>> print(result.history["loss"].round(2), result.train_state.step)
    [0.49 0.17 0.12] 6
    """
    make_optimizer = optimizers.as_factory(optimizer)
    args = check_args(model, params, parse_options("fit_batches", FitBatchesOptions, options))
    loader = Loader(batches, args)
    first_batch, _ = rescale_sample_weights(loader.first_batch)
    setup = Setup(args, make_optimizer, first_batch, uses_loader=True)
    with devices.unset_user_mesh(setup.hardware.mesh):
        with devices.raise_in_all_processes(args.mesh):
            setup.prepare()
        validator: validation.Validation
        if loader.has_validation_batches:
            validator = validation.LoaderValidation(setup, loader.validation_batches)
        else:
            validator = validation.make_array_validation(setup, loader.validation)
        return _train(Trainer(setup, LoaderChunks(setup, loader), validator))


def _train(trainer: Trainer) -> FitResult:
    """Runs the training loop, and raises `FloatingPointError` if the run diverged."""
    result = driver.train([trainer], trainer.setup.options, FitResultBuilder(trainer))
    if trainer.has_diverged():
        error = FloatingPointError(divergence.explain_divergence(trainer))
        vars(error)["result"] = result
        raise error
    return result
