"""`jaxnn baseline`."""

import operator
from argparse import Namespace

import jax
import numpy as np

import jaxnn
from jaxnn._cli import files, output

_SHOWN_ROWS, _MOST_WEIGHTS = 5, 10**9


def run(options: Namespace) -> None:
    """Push a labelled table through the untrained reference network."""
    with jax.enable_x64(options.float64):
        key = jax.random.key(options.seed)
        x, y, classes = _data(options, key)
        sizes = [x.shape[1], *options.hidden, len(classes)]
        if sum(map(operator.mul, sizes, sizes[1:])) > _MOST_WEIGHTS:
            raise ValueError(f"--hidden gives more than the limit of {_MOST_WEIGHTS:,} weights.")
        model = jaxnn.mlp(sizes, output="softmax", weight_init="small_uniform")
        params = model.init(key)
        outputs = jaxnn.layer_outputs(model, params, x[:_SHOWN_ROWS])
        figures = {name: float(v) for name, v in jaxnn.evaluate(model, params, x, y).items()}
    shown = [
        {"layer": i, "name": layer.name, "rows": outputs[i].tolist()}
        for i, layer in enumerate(model.layers)
        if isinstance(layer, jaxnn.Activation)
    ]
    if options.json:
        report = {"rows": len(x), "classes": classes, "sizes": sizes, "activations": shown}
        return output.print_json(report | figures)
    print(f"{len(x):,} rows through {'-'.join(map(str, sizes))}")
    for entry in shown:
        print(f"\nAfter {entry['name']} (layer {entry['layer']}):\n{np.array(entry['rows'])}")
    print(f"\nloss: {figures['loss']:.6f}\naccuracy: {figures['accuracy']:.6f}")


def _data(options: Namespace, key: jax.Array) -> tuple[np.ndarray, np.ndarray, list[str]]:
    if options.file is None:
        x, y = jaxnn.datasets.spiral(key)
        return np.asarray(x), np.asarray(y), ["0", "1", "2"]
    table = files.read(options)
    if table.missing_cells:
        row, feature = np.argwhere(np.isnan(table.x))[0]
        raise ValueError(
            f"{options.file}: data row {row + 1} lacks {table.feature_names[feature]!r}. "
            "baseline takes the numbers as they are. jaxnn train fills missing cells."
        )
    return table.x, np.asarray(table.y), table.classes or []
