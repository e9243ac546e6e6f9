"""`capture`: runs a model while recording, or patching, the outputs of selected sublayers.

It works through a hook, a callable that intercepts the call of every layer in the model and runs it
with `proceed`. A stack is a `Repeat`, an `Ensemble` or another layer that runs several copies of a
sublayer. While capturing, stacks run their copies in a Python loop, so the hook sees each copy.
"""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import checks, padded, paths
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Inputs, OutputsAndState, Params, State
from jaxnn._model.apply import checked_inputs
from jaxnn._model.boundary import api_boundary
from jaxnn._model.call import LayerCall, Proceed, run_model
from jaxnn._model.capturing import CaptureHook
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import LayerPath, all_layers, inherited_traits, original_layer
from jaxnn.layers._attention import Attention
from jaxnn.layers._attention_formula import WEIGHTS_NAME
from jaxnn.layers._dropout import IDENTITY
from jaxnn.parts._selection import LayerId, Where, as_selectors, select_layers

# `(outputs) -> outputs` or `(outputs, index) -> outputs`.
Patch: TypeAlias = Callable[..., Inputs]
# Which copy is running, in each stack around a layer, outermost first.
CopyIndex: TypeAlias = tuple[int, ...]


@api_boundary
def capture(
    model: Layer,
    params: Params,
    x: Inputs,
    where: Where,
    *,
    patch: Mapping[Any, Patch] | None = None,
    state: State = None,
    key: Array | None = None,
    training: bool = False,
) -> tuple[Inputs, dict[str, Inputs]]:
    """Runs the model like `model.apply`, and also returns the outputs of the selected sublayers.

    It works under `jit`, `grad` and `vmap`. A value captured inside a `Repeat` or an `Ensemble` has
    a leading axis with one entry per copy. A sublayer that runs more than once gives a list. To
    capture attention weights, of shape `(batch, heads, queries, keys)`, append `/weights` to the
    path of an `Attention`.

    Args:
        model: Any layer.
        params: The model's params.
        x: The inputs: an array, a `Padded`, or a pytree of them.
        where: The sublayers to capture, as in `parts.find`. Pass `[]` to capture nothing.
        patch: Maps selectors, in the same form as `where`, to functions. Each function gets a
            sublayer's outputs, and returns the outputs to use instead. If it has an argument named
            `index`, it also gets the index of the copy in a `Repeat` or `Ensemble`. Values are
            captured after patching.
        state: The running statistics, if the model has any.
        key: A random key, for layers that sample and for dropout in training.
        training: Whether to run in training mode. The updated statistics are discarded.

    Returns:
        The model's outputs, and a dict of the captured values by path.

    >>> from jaxnn import Dense, Sequential
    >>> model = Sequential({"hidden": Dense(2, 4), "head": Dense(4, 3)})
    >>> params = model.init(jax.random.key(0))
    >>> y, captured = capture(model, params, np.ones((5, 2)), "hidden")
    >>> y.shape, captured["hidden"].shape
    ((5, 3), (5, 4))
    """
    require_layer("model", model)
    recorder = _Recorder(model, where, patch or {})
    x = checked_inputs(model, params, state, x)
    state = check_params_and_state(model, params, state)
    params, state, x = jax.tree.map(jnp.asarray, (params, state, x))
    context = Context(key=checks.optional_key(key), training=checks.flag("training", training))
    y, _ = run_model(model, params, state, x, context._with_hook(recorder))
    return padded.strip_lengths(y), recorder.values_by_path()


class _Frame(NamedTuple):
    """The bookkeeping for a layer whose call is in progress."""

    sublayer_calls: Counter[LayerPath]  # How many times it has called each sublayer so far.
    is_stack: bool  # In a stack, a sublayer's call count is the index of its next copy.


class _Recorder(CaptureHook):
    """The hook that patches and records the outputs of the selected layers in one forward pass."""

    def __init__(self, model: Layer, where: Where, patch: Mapping[Any, Patch]) -> None:
        # A `LayerId` is `(path, layer)`. If selected layers share a path, the first is recorded.
        self.layers_to_record = dict(reversed(_select_targets(model, where)))
        self.patches: dict[LayerId, list[Patch]] = defaultdict(list)
        for selector, function in patch.items():
            if not checks.is_function(function):
                raise TypeError(f"patch[{selector!r}] must be a function, but got {function!r}.")
            for layer_id in _select_targets(model, selector):
                self.patches[layer_id].append(function)
        self.paths = frozenset([*self.layers_to_record, *(path for path, _ in self.patches)])
        self.trace_state = get_opaque_trace_state()  # Changes inside a JAX transformation.
        self.frames = [_Frame(Counter(), is_stack=False)]
        self.copy_index: CopyIndex = ()
        self.recorded: dict[LayerPath, dict[CopyIndex, list[Inputs]]] = defaultdict(dict)

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        path, parent, parent_index = call.context._path, self.frames[-1], self.copy_index
        index = (*parent_index, parent.sublayer_calls[path]) if parent.is_stack else parent_index
        parent.sublayer_calls[path] += 1

        is_stack = inherited_traits(call.layer).stacked > 0
        self.copy_index = index
        self.frames.append(_Frame(Counter(), is_stack))
        with jax.disable_jit(is_stack):  # This turns a `scan` over copies into a Python loop.
            y, state = proceed(call)
        self.frames.pop()
        self.copy_index = parent_index

        should_record = self.layers_to_record.get(path) == call.layer
        patches = self.patches.get((path, call.layer), [])
        if (should_record or patches) and get_opaque_trace_state() != self.trace_state:
            raise ValueError(
                f"{paths.join(path)} runs under a vmap, scan or jit in a custom layer, so its "
                "outputs cannot be captured. Capture the layer that contains that transformation."
            )
        for function in patches:
            y = padded.zero_padding(_apply_patch(function, y, path, index))
        if should_record:
            self.recorded[path].setdefault(index, []).append(padded.strip_lengths(y))
        return y, state

    def values_by_path(self) -> dict[str, Inputs]:
        return {paths.join(path): _stack_copies(calls) for path, calls in self.recorded.items()}


def _select_targets(model: Layer, where: Where) -> list[LayerId]:
    """Returns the selected layers, and the attention weights that a `.../weights` pattern matches.

    `Attention` passes its weights through the layer `IDENTITY` so that the hook can see them.
    """
    weight_paths = [
        (*nested.path, WEIGHTS_NAME)
        for nested in all_layers(model)
        if isinstance(original_layer(nested.layer), Attention)
    ]
    targets: list[LayerId] = []
    for selector in as_selectors(where):
        matched = []
        if isinstance(selector, str) and selector.split("/")[-1] == WEIGHTS_NAME:
            matched = [path for path in weight_paths if paths.matches(selector, paths.join(path))]
        if matched:
            targets += [(path, IDENTITY) for path in matched]
        else:
            targets += [(nested.path, nested.layer) for nested in select_layers(model, selector)]
    return targets


def _apply_patch(function: Patch, y: Inputs, path: LayerPath, index: CopyIndex) -> Inputs:
    """Calls a patch on `y` without its sequence lengths, then restores the lengths and dtypes."""
    keywords = {}
    if index and "index" in inspect.signature(function).parameters:
        keywords["index"] = index[0] if len(index) == 1 else index
    arrays = padded.strip_lengths(y)
    patched = function(arrays, **keywords)
    old_shape, new_shape = jax.tree.map(np.shape, arrays), jax.tree.map(np.shape, patched)
    if old_shape != new_shape:
        raise ValueError(
            f"the patch of {paths.join(path)} must keep the shape {old_shape}, "
            f"but gave {new_shape}."
        )

    def restore(original: Array | Padded, value: ArrayLike) -> Array | Padded:
        array = jnp.asarray(value, padded.strip_lengths(original).dtype)
        return Padded(array, original.lengths) if isinstance(original, Padded) else array

    return jax.tree.map(restore, y, patched, is_leaf=padded.is_padded)


def _stack_copies(calls: dict[CopyIndex, list[Inputs]]) -> Inputs:
    """Stacks the outputs of the copies along leading axes. Repeated calls in a copy give a list."""
    if () in calls:  # The empty index: no stack is left around the layer.
        outputs = calls[()]
        return outputs[0] if len(outputs) == 1 else outputs
    copies = []
    for outermost in sorted({index[0] for index in calls}):
        inner = {index[1:]: outputs for index, outputs in calls.items() if index[0] == outermost}
        copies.append(_stack_copies(inner))
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *copies)
