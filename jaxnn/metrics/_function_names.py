"""Turns a built-in metric function into the name that stands for it in `metrics=`."""

import functools
from typing import Any

from jaxnn.metrics._names import AVERAGED_METRICS, Metric


def is_built_in_metric(function: object) -> bool:
    """Returns whether `function` is one of jaxnn's metrics, or a `functools.partial` of one."""
    function = function.func if isinstance(function, functools.partial) else function
    return f"{getattr(function, '__module__', '')}".startswith("jaxnn.metrics.")


def as_name_or_metric(item: Any) -> str | Metric:
    """Checks one item of `metrics=`, and replaces a built-in function by its name."""
    if isinstance(item, str | Metric):
        return item
    if not is_built_in_metric(item):
        raise TypeError(
            "metrics must hold names, jaxnn's metric functions or jaxnn.Metric objects, but got "
            f"{item!r}. Any other function's values cannot be pooled over batches, so give its "
            "sums to a jaxnn.Metric, or return it as a named term of your loss."
        )
    bound = functools.partial(item)  # A partial of a partial is flattened.
    name, options = bound.func.__name__, dict(bound.keywords)
    if name in AVERAGED_METRICS and "average" in options:
        name = f"{options.pop('average') or 'class'}_{AVERAGED_METRICS[name]}"
    elif name == "top_k_accuracy" and "k" in options:
        name = f"top_{options.pop('k')}_accuracy"
    if options or bound.args:
        raise TypeError(
            f"in metrics=, a partial may only set average= or k=, but got {item!r}. Call that "
            "function on the output of predict instead."
        )
    return name
