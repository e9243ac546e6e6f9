"""How `jaxnn train` trains, and its defaults."""

import functools
from argparse import Namespace
from typing import Any

import jax
import numpy as np
import optax

import jaxnn

RATE = 2e-3
_DROPOUT = 0.1
_WEIGHT_DECAY = 0.1
_SMOOTHING = 0.1


def run_once(function: Any) -> Any:
    """`jax.jit` for small work that runs once, where optimizing costs more than it saves."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def fit(
    options: Namespace, key: jax.Array, x: np.ndarray, y: Any, classes: list[str] | None
) -> tuple[jaxnn.Sequential, Any, jaxnn.FitResult]:
    """Finds the number of epochs by early stopping, then trains that long on all the rows."""
    sizes = [x.shape[1], *(w for part in options.hidden for w in part), len(classes or [None])]
    model = jaxnn.mlp(sizes, weight_init="lecun_normal", dropout=_DROPOUT if classes else 0.0)

    @run_once
    def draw(key: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        init_key, split_key, fit_key = jax.random.split(jax.random.fold_in(key, 1), 3)
        return model.init(init_key), split_key, fit_key

    params, split_key, fit_key = draw(key)
    # A feature that never varied here is never trained, so it must not count in later files.
    params[0]["weight"] = np.asarray(params[0]["weight"]) * x.any(axis=0, keepdims=True).T
    units = None if classes else jaxnn.fit_scaler(y)
    y = y if units is None else jaxnn.standardize(units, y)
    batch = min(max(len(y) // 100, 32), 512) if options.batch_size is None else options.batch_size
    everyone = np.arange(len(y))
    _, (stopping, _) = jaxnn.split(split_key, everyone, y)
    validation = x[stopping], y[stopping]
    # The two runs differ only in their weights, so they share one compiled loop.
    train = functools.partial(
        jaxnn.fit,
        model,
        params,
        x,
        y,
        key=fit_key,
        optimizer=optax.adamw(options.learning_rate, weight_decay=_WEIGHT_DECAY),
        batch_size=batch,
        loss=_smoothed_loss(_SMOOTHING) if classes else jaxnn.squared_error,
        validation=validation,
        patience=min(max(400 * batch // len(y), 10), 100),  # About 400 steps.
    )
    search = train(weights=~np.isin(everyone, stopping), epochs=options.epochs)
    params = train(weights=np.ones(len(y), bool), epochs=search.best_epoch + 1).train_state.params
    if units is None:
        return model, _rescaled(params, _sharpness(model, search.params, *validation)), search
    return model, _rescaled(params, units["scale"], units["mean"]), search


def _smoothed_loss(share: float) -> Any:
    return functools.partial(jaxnn.softmax_cross_entropy, label_smoothing=share)


def _sharpness(model: jaxnn.Sequential, params: Any, x: Any, y: Any) -> float:
    """The factor on the logits that undoes the doubt which label smoothing leaves in them."""
    loss = _smoothed_loss(1 / (len(y) + 1))  # A few rows, all right, do not prove certainty.

    def figure(factor: float) -> float:
        scaled = _rescaled(params, factor)
        return float(jaxnn.evaluate(model, scaled, x, y, loss=loss, metrics=())["loss"])

    return min(np.geomspace(1, 3, 12).tolist(), key=figure)


def _rescaled(params: Any, scale: Any, shift: Any = 0.0) -> Any:
    """The params whose outputs are `scale * outputs + shift`."""
    weight, bias = (np.asarray(params[-1][name]) for name in ("weight", "bias"))
    last = {"weight": weight * scale, "bias": bias * scale + shift}
    return [*params[:-1], {name: array.astype(weight.dtype) for name, array in last.items()}]
