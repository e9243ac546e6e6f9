"""Models for tabular data. `tabular.train` fits an ensemble of small networks to a `Table`.

The other functions predict with such a model and evaluate it. The `jaxnn` command calls them too.
"""

from jaxnn._files.architecture import register_built_in as _register_built_in
from jaxnn.tabular import _layers
from jaxnn.tabular._evaluate import evaluate, importance
from jaxnn.tabular._inspect import inspect
from jaxnn.tabular._predict import interval, predict
from jaxnn.tabular._train import train

__all__ = ["evaluate", "importance", "inspect", "interval", "predict", "train"]

# Model files refer to the layers by these names. `jaxnn.load` imports this package to find them.
_register_built_in("TableColumns")(_layers.TableColumns)
_register_built_in("TableFeatures")(_layers.TableFeatures)
_register_built_in("Blend")(_layers.Blend)
