"""Implements `jaxnn baseline`, which prints the activations and the loss of an untrained MLP."""

import itertools
from argparse import Namespace

import jax
import numpy as np

import jaxnn
from jaxnn._cli import files, output

_SHOWN_ROWS = 5
_MAX_WEIGHTS = 10**9


def run(args: Namespace) -> None:
    """Push a labelled table through the untrained reference network."""
    with jax.enable_x64(args.float64):
        key = jax.random.key(args.seed)
        x, y, classes = _load_data(args, key)
        sizes = [x.shape[1], *args.hidden, len(classes)]
        if sum(a * b for a, b in itertools.pairwise(sizes)) > _MAX_WEIGHTS:
            raise ValueError(f"--hidden gives more than the limit of {_MAX_WEIGHTS:,} weights.")
        model = jaxnn.mlp(sizes, output="softmax", weight_init="small_uniform")
        params = model.init(key)
        outputs = jaxnn.layer_outputs(model, params, x[:_SHOWN_ROWS])
        metrics = {name: float(v) for name, v in jaxnn.evaluate(model, params, x, y).items()}
    activations = [
        {"layer": i, "name": layer.name, "rows": outputs[i].tolist()}
        for i, layer in enumerate(model.layers)
        if isinstance(layer, jaxnn.Activation)
    ]
    if args.json:
        summary = {"rows": len(x), "classes": classes, "sizes": sizes, "activations": activations}
        output.print_json(summary | metrics)
        return
    print(f"{len(x):,} rows through {'-'.join(map(str, sizes))}")
    for activation in activations:
        print(f"\nAfter {activation['name']} (layer {activation['layer']}):")
        print(np.array(activation["rows"]))
    print(f"\nloss: {metrics['loss']:.6f}\naccuracy: {metrics['accuracy']:.6f}")


def _load_data(args: Namespace, key: jax.Array) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns the features, labels and class names of the file, or of a synthetic spiral."""
    if args.file is None:
        x, y = jaxnn.datasets.spiral(key)
        return np.asarray(x), np.asarray(y), ["0", "1", "2"]
    table = files.read_table(args)
    if table.missing_cells:
        row, feature = np.argwhere(np.isnan(table.x))[0]
        raise ValueError(
            f"{args.file}: data row {row + 1} lacks {table.feature_names[feature]!r}. "
            "`jaxnn baseline` cannot fill missing cells, but `jaxnn train` can."
        )
    return table.x, np.asarray(table.y), table.classes or []
