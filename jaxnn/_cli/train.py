"""`jaxnn train`."""

import sys
from argparse import Namespace
from typing import Any

import jax
import numpy as np
import optax

import jaxnn
from jaxnn._cli import figure, files, output, scoring

RATE = 2e-3
_DROPOUT = 0.2
_WEIGHT_DECAY = 0.1
_FEWEST_ROWS = 5


def run(options: Namespace) -> None:
    """Train a network on a labelled table, report on held-out rows, and save it."""
    files.check_writable(options.out, options.force, options.file)
    if options.plot:
        files.check_writable(options.plot, options.force, options.file, options.out)
        figure.check_format(options.plot)
    if not options.learning_rate > 0:
        raise ValueError(f"--learning-rate must be above 0, but got {options.learning_rate}.")
    table, y = files.read_labelled(options)
    read = _say_what_was_read(table, sys.stderr if options.json else sys.stdout)
    if len(y) < _FEWEST_ROWS:
        raise ValueError(f"training needs at least {_FEWEST_ROWS} rows, but got {len(y)}.")

    key = jax.random.key(options.seed)
    (x, y), (x_test, y_test) = jaxnn.split(key, table.x, y)
    scaler = jaxnn.fit_scaler(x)
    x, x_test = jaxnn.standardize(scaler, x), jaxnn.standardize(scaler, x_test)
    model, params, search = _fit(options, jax.random.fold_in(key, 1), x, y, table.classes)

    saved = jaxnn.SavedModel(model, params, None, table.schema, scaler, None)
    held_out = scoring.figures(saved, x_test, y_test, table.classes)
    facts = {"training_rows": len(y), "held_out_rows": len(y_test), "epochs": search.best_epoch + 1}
    metadata = facts | {"seed": options.seed, "held_out_loss": held_out["loss"]}
    jaxnn.save(options.out, model, params, schema=table.schema, scaler=scaler, metadata=metadata)
    if options.plot:
        figure.save(options.plot, saved, search, table, (x_test, y_test), held_out)
    if options.json:
        return output.print_json(read | facts | held_out)
    print(f"Trained on {len(y):,} rows for {facts['epochs']} epochs.")
    print(f"\nOn {len(y_test):,} held-out rows:")
    scoring.print_figures(held_out)
    print(f"\nSaved {output.printable(options.out)}")


def _say_what_was_read(table: jaxnn.Table, file: Any) -> dict[str, Any]:
    entry, (rows, features) = table.schema["label"], table.x.shape
    label, missing = entry["name"] or entry["position"], table.missing_cells
    kind = "a number"
    if table.classes is not None:
        some = ", ".join(table.classes[:20]) + (", ..." if len(table.classes) > 20 else "")
        kind = f"{len(table.classes)} classes: {output.printable(some)}"
    print(
        f"Read {rows:,} rows and {features:,} features, with {missing:,} missing cells.", file=file
    )
    print(f"The label is column {label!r}, {kind}", file=file, flush=True)
    return {"rows": rows, "features": features, "label": label, "missing_cells": missing}


def _fit(
    options: Namespace, key: jax.Array, x: np.ndarray, y: Any, classes: list[str] | None
) -> tuple[jaxnn.Sequential, Any, jaxnn.FitResult]:
    """Finds the number of epochs by early stopping, then trains that long on all the rows."""
    sizes = [x.shape[1], *(w for part in options.hidden for w in part), len(classes or [None])]
    model = jaxnn.mlp(sizes, weight_init="lecun_normal", dropout=_DROPOUT if classes else 0.0)
    init_key, split_key, fit_key = jax.random.split(key, 3)
    params = jax.device_get(jax.jit(model.init)(init_key))
    # A feature that never varied here is never trained, so it must not count in later files.
    params[0]["weight"] = params[0]["weight"] * x.any(axis=0, keepdims=True).T
    units = None if classes else jaxnn.fit_scaler(y)
    y = y if units is None else jaxnn.standardize(units, y)
    batch = (
        int(np.clip(len(y) // 100, 32, 512)) if options.batch_size is None else options.batch_size
    )
    shared: dict[str, Any] = {
        "key": fit_key,
        "optimizer": optax.adamw(options.learning_rate, weight_decay=_WEIGHT_DECAY),
        "batch_size": batch,
        "loss": None if classes else jaxnn.squared_error,
    }
    part, validation = jaxnn.split(split_key, x, y)
    patience = int(np.clip(400 * batch // len(y), 10, 100))  # About 400 steps.
    search = jaxnn.fit(
        model,
        params,
        *part,
        epochs=options.epochs,
        validation=validation,
        patience=patience,
        **shared,
    )
    params = jaxnn.fit(model, params, x, y, epochs=search.best_epoch + 1, **shared).params
    if units is not None:  # The last layer takes the targets back to their own units.
        last = jax.device_get(params[-1])
        scaled = {name: array * units["scale"] for name, array in last.items()}
        params[-1] = {"weight": scaled["weight"], "bias": scaled["bias"] + units["mean"]}
    return model, params, search
