"""Tools to find, replace, freeze, adapt and inspect the parts (named sublayers) of any model.

A part's path is its keys in the params joined by `/`, such as `blocks/attention/query`. A wrapper,
such as `Residual` or `Repeat`, adds no key, and so shares the path of the layer inside it.
`jaxnn.summary` prints the paths of a model.

A `where` argument selects parts. It is one of the following, or a list of them:

- A pattern, such as `"attention/*"`, which must match the last keys of a path in full. `*` matches
  any text within one key. If several layers share the path, the outermost is selected.
- A `Layer` class, which selects its instances.
- A function `(path, layer) -> bool`, which selects the layers for which it returns True.

A selector that matches nothing raises a `ValueError` that lists the most similar paths.
"""

from jaxnn.parts._capture import capture
from jaxnn.parts._editing import freeze, replace, unroll
from jaxnn.parts._lora import add_lora, merge_lora, without_lora
from jaxnn.parts._masks import mask, matrices, trainable
from jaxnn.parts._selection import find

__all__ = [
    "add_lora",
    "capture",
    "find",
    "freeze",
    "mask",
    "matrices",
    "merge_lora",
    "replace",
    "trainable",
    "unroll",
    "without_lora",
]
