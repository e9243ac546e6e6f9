"""Runs a model while it keeps, or changes, what chosen parts give."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import padded, paths
from jaxnn._core.types import Inputs, OutputsAndState, Unchecked
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.capturing import CaptureHook
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, all_layers, settings_of, unedited
from jaxnn.layers._attention import WEIGHTS, Attention
from jaxnn.layers._dropout import IDENTITY
from jaxnn.parts import _selection as selection
from jaxnn.parts._selection import Where

Patch = Callable[..., Inputs]
Spot = tuple[LayerPath, Layer]


def _spots(model: Layer, where: Where) -> list[Spot]:
    """The selected layers, and any attention weights that a pattern names."""
    attentions = (p.path for p in all_layers(model) if isinstance(unedited(p.layer), Attention))
    weights, spots = [(*path, WEIGHTS) for path in attentions], list[Spot]()
    for selector in selection.selectors(where):
        is_named = isinstance(selector, str) and selector.split("/")[-1] == WEIGHTS
        named = [
            path for path in weights if is_named and paths.matches(str(selector), paths.join(path))
        ]
        if named:
            spots += [(path, IDENTITY) for path in named]
        else:
            spots += [(place.path, place.layer) for place in selection.layers(model, selector)]
    return spots


class Watcher(CaptureHook):
    """Intercepts every call of a layer in one pass."""

    def __init__(self, model: Layer, where: Where, patch: Mapping[Unchecked, Patch]) -> None:
        self.kept_spots = dict(reversed(_spots(model, where)))  # One layer for each path.
        self.patches: dict[Spot, list[Patch]] = defaultdict(list)
        for selector, function in patch.items():
            if not callable(function):
                raise TypeError(f"patch[{selector!r}] must be a function, but got {function!r}.")
            for spot in _spots(model, selector):
                self.patches[spot].append(function)
        self.paths = frozenset([*self.kept_spots, *(path for path, _ in self.patches)])
        self.level = get_opaque_trace_state()
        # For each running layer: how often it has run each part, and if that numbers copies.
        self.running: list[tuple[Counter[LayerPath], bool]] = [(Counter(), False)]
        self.index: tuple[int, ...] = ()  # Of the copy that is running, in each stack around it.
        self.values: dict[LayerPath, dict[tuple[int, ...], list[Inputs]]] = defaultdict(dict)

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        path, (runs, is_stack), outer_index = call.context._path, self.running[-1], self.index
        index = self.index = (*outer_index, runs[path]) if is_stack else outer_index
        runs[path] += 1
        self.running.append((Counter(), stacks := settings_of(call.layer).stacked > 0))
        with jax.disable_jit(stacks):  # A scan over copies then is a Python loop.
            y, state = proceed(call)
        self.running.pop()
        self.index = outer_index
        is_kept = self.kept_spots.get(path) == call.layer
        patches = self.patches.get((path, call.layer), [])
        if (is_kept or patches) and get_opaque_trace_state() != self.level:
            raise ValueError(
                f"{paths.join(path)} runs under vmap, scan or jit in code of your own, from "
                "where its outputs cannot be taken. Capture the layer around that."
            )
        for function in patches:
            y = padded.zero_padding(_patched(function, y, path, index))
        if is_kept:
            self.values[path].setdefault(index, []).append(padded.strip_lengths(y))
        return y, state

    def captured(self) -> dict[str, Inputs]:
        return {paths.join(path): _assembled(by_index) for path, by_index in self.values.items()}


def _patched(function: Patch, y: Inputs, path: LayerPath, index: tuple[int, ...]) -> Inputs:
    options = {}
    if index and "index" in inspect.signature(function).parameters:
        options["index"] = index[0] if len(index) == 1 else index
    old = padded.strip_lengths(y)
    new = function(old, **options)
    before, after = (jax.tree.map(np.shape, value) for value in (old, new))
    if before != after:
        raise ValueError(
            f"the patch of {paths.join(path)} must keep the shape {before}, but gave {after}."
        )

    def like(entry: Inputs, array: Inputs) -> Inputs:
        array = jnp.asarray(array, padded.strip_lengths(entry).dtype)
        return padded.Padded(array, entry.lengths) if padded.is_padded(entry) else array

    return jax.tree.map(like, y, new, is_leaf=padded.is_padded)


def _assembled(by_index: dict[tuple[int, ...], list[Inputs]]) -> Inputs:
    """Copies become leading axes, and several runs in one copy a list."""
    if () in by_index:
        return by_index[()][0] if len(by_index[()]) == 1 else by_index[()]
    copies = [
        _assembled({index[1:]: runs for index, runs in by_index.items() if index[0] == first})
        for first in sorted({index[0] for index in by_index})
    ]
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *copies)
