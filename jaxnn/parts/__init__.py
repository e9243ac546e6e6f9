"""Tools to find, replace, freeze, adapt and inspect the parts (named sublayers) of any model.

A part's path is its keys in the params joined by `/`, such as `blocks/attention/query`. In a list
of layers, the key is the layer's index. A wrapper, such as `Residual` or `Repeat`, adds no key, and
so shares the path of the layer inside it. `jaxnn.summary` prints the paths of a model.

A `where` argument selects parts by path, by class or with a function, as in `parts.find`. Layers
are immutable, so a function that edits a model returns a new one.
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
