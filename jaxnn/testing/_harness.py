"""Holds a layer with random params and test inputs, and runs it for the checks of `check_layer`.

A row is one example of the batch, and a masked row is one that must not affect the results. A
layer's traits are the properties that it declares with `Traits`, and its parts are its sublayers.
A `Padded` is a batch of sequences padded to one length, together with their true lengths.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import jaxprs, masked_rows, padded
from jaxnn._core.arrays import append_axes, is_float, upcast
from jaxnn._core.errors import PaddedAsArrayError, UnknownPaddingError
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, NumpyOrJaxArray, OutputsAndState, Params, PyTree, State
from jaxnn._data.rows import Rows, as_rows
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, all_layers, model_traits, parts_of, traits_of
from jaxnn._model.traits import Traits
from jaxnn.layers._wrappers import LowPrecision
from jaxnn.parts._rebuilding import rebuild


class LayerCheckError(AssertionError, ValueError):
    """Raised by `check_layer` when a layer fails a check."""


def index_tree(tree: PyTree, index: object) -> PyTree:
    """Returns `array[index]` for every array in `tree`."""
    return jax.tree.map(lambda array: array[index], tree)


class _AsIfDeclared(Layer):
    """Adds traits to a layer, since only a layer with traits gets a `Padded` as a plain array."""

    layer: Layer

    def init(self, key: Array) -> Params:
        return self.layer.init(key)

    def init_state(self) -> State:
        return self.layer.init_state()

    def traits(self) -> Traits:
        return Traits(rowwise=None)  # Declares that unmasked rows may interact, as in batch norm.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return self.layer.forward(params, state, x, context)

    def output_steps(self, real_steps: Array) -> Array | None:
        # Maps the mask of non-padding time steps from the inputs to the outputs.
        return self.layer.output_steps(real_steps)


def _add_default_traits(_path: LayerPath, _old: Layer, layer: Layer) -> Layer:
    """Callback for `rebuild` that wraps each layer that has neither traits nor parts."""
    needs_traits = traits_of(layer) is None and not (layer._is_container or parts_of(layer))
    return _AsIfDeclared(layer) if needs_traits else layer


class LayerHarness:
    """A layer under test, with its params and inputs.

    Attributes:
        x: The inputs, as NumPy arrays. Lengths are dropped if the layer rejects a `Padded`.
        num_rows: The batch size.
        initial_params: The params from `layer.init`.
        params: The initial params plus noise, which most checks use.
        is_low_precision: Whether the layer contains a `LowPrecision`, so that tolerances are wider.
        padding_error: The error if the layer loses track of which time steps are padding, or None.
        is_random_at_inference: Whether the layer uses random numbers at inference.
        is_random_in_training: Whether the layer uses random numbers in training, as dropout does.
    """

    def __init__(self, layer: Layer, x: Inputs) -> None:
        self.layer, self.key, self.rng = layer, jax.random.key(0), np.random.default_rng(0)
        # If a layer mixes rows, as on a graph, its input arrays may differ in their number of rows.
        rows = as_rows(x, ragged=model_traits(layer).mixes_rows).load_and_cast()
        rows = padded.zero_padding(rows).map(np.asarray)
        if rows.size < 2:
            raise ValueError(f"check_layer needs at least 2 rows, but x has {rows.size}.")
        self.x, self.num_rows = rows.x, rows.size
        self.initial_params, self.state = jax.jit(layer.init)(self.key), layer.init_state()
        # Initial zeros and ones would hide the effect of a bias or a scale.
        self.params = jax.tree.map(
            lambda a: np.asarray(a) + self.make_noise(a) / 8 if is_float(a) else a,
            self.initial_params,
        )
        self.is_low_precision = any(isinstance(n.layer, LowPrecision) for n in all_layers(layer))
        error = self._try_inputs()
        if isinstance(error, PaddedAsArrayError):
            # Test the layer on the plain array, which it would receive if it declared traits.
            self.layer = layer = rebuild(layer, _add_default_traits)
            error = self._try_inputs()
        loses_padding = isinstance(error, UnknownPaddingError | PaddedAsArrayError)
        self.padding_error = error if loses_padding else None
        if error:  # A layer may reject padded inputs. The other checks then run on plain arrays.
            self.x = padded.strip_lengths(self.x)
        make_jaxpr = jax.make_jaxpr(functools.partial(run_model, layer))

        def uses_randomness(training: bool) -> bool:
            context = Context(key=self.key, training=training)
            return jaxprs.uses_randomness(make_jaxpr(self.params, self.state, self.x, context))

        self.is_random_at_inference = uses_randomness(training=False)
        self.is_random_in_training = uses_randomness(training=True)

    def _try_inputs(self) -> Exception | None:
        """Traces the layer. An error is returned if the inputs are padded, and else raised."""
        run = functools.partial(run_model, self.layer)
        try:
            jax.eval_shape(run, self.params, self.state, self.x, Context(key=self.key))
        except (ValueError, TypeError) as error:
            if not padded.has_padding(self.x):
                raise
            return error
        return None

    def make_noise(self, like: NumpyOrJaxArray) -> np.ndarray:
        """Returns standard normal samples with the shape and dtype of `like`."""
        return np.asarray(self.rng.normal(size=like.shape)).astype(like.dtype)

    def perturb(self, tree: Inputs) -> Inputs:
        """Returns inputs with the same shapes and lengths, but with different values."""

        def perturb_array(array: np.ndarray) -> np.ndarray:
            if is_float(array):
                return (array + abs(self.make_noise(array)) + 1).astype(array.dtype)
            return self.rng.permuted(array.ravel()).reshape(array.shape)  # Ids stay in range.

        def perturb_value(value: Inputs) -> Inputs:
            if padded.is_padded(value):
                return Padded(perturb_array(value.values), value.lengths)
            return perturb_array(value)

        return jax.tree.map(perturb_value, tree, is_leaf=padded.is_padded)

    def perturb_rows(self, row_mask: np.ndarray) -> Inputs:
        """Returns the test inputs, with different values in the rows where `row_mask` is true."""
        replacements = index_tree(self.perturb(self.x), np.zeros(self.num_rows, int))
        return jax.tree.map(
            lambda old, new: np.where(append_axes(row_mask, old.ndim), new, old),
            self.x,
            replacements,
        )

    def infer(self, x: Inputs) -> Inputs:
        """Returns the layer's outputs at inference."""
        return self.run(x, np.ones(Rows(x).size, bool))[0]

    def run(
        self, x: Inputs, row_mask: np.ndarray, *, training: bool = False
    ) -> tuple[Inputs, State, Params]:
        """Returns the outputs, the new state, and the gradient of a loss over the unmasked rows."""
        mask = jnp.asarray(row_mask) if training else None
        context = Context(key=self.key, training=training, mask=mask)
        results = _run_with_gradient(self.layer, self.params, self.state, x, context, row_mask)
        return jax.tree.map(np.asarray, results)

    def differ(self, actual: PyTree, expected: PyTree) -> bool:
        """Returns whether two pytrees differ by more than rounding. NaN counts as a difference."""
        tolerance = 5e-2 if self.is_low_precision else 1e-4
        actual_leaves, expected_leaves = (
            [np.asarray(a, complex if np.iscomplexobj(a) else float) for a in jax.tree.leaves(tree)]
            for tree in (actual, expected)
        )
        if [a.shape for a in actual_leaves] != [a.shape for a in expected_leaves]:
            return True
        if any(np.isnan(a).any() for a in actual_leaves):
            return True
        # Concatenate the arrays, since an array that is nearly zero cannot set its own tolerance.
        actual, expected = (
            np.concatenate([np.zeros(0), *map(np.ravel, leaves)])
            for leaves in (actual_leaves, expected_leaves)
        )
        # The absolute tolerance follows the median magnitude, so one huge value cannot inflate it.
        magnitudes = abs(expected[np.isfinite(expected) & (expected != 0) & (abs(expected) < 1e8)])
        median = np.quantile(magnitudes, 0.5, method="lower") if magnitudes.size else 0
        return not np.allclose(expected, actual, rtol=tolerance, atol=tolerance * (median + 1e-3))


@jax.jit
def _run_with_gradient(
    layer: Layer, params: Params, state: State, x: Inputs, context: Context, row_mask: Array
) -> PyTree:
    """Implements `LayerHarness.run`. The loss is the sum of the sines of the outputs."""

    def loss(params: Params) -> tuple[Array, PyTree]:
        y, new_state = run_model(layer, params, state, x, context)
        outputs = (upcast(a) for a in jax.tree.leaves(padded.strip_lengths(y)))
        # Masked logits may be -inf, whose sine is NaN.
        sines = (jnp.sin(jnp.where(a == -jnp.inf, 0, a)) for a in outputs)
        # The mask is reduced if an output has another number of rows, as in a graph layer.
        terms = (
            jnp.where(
                append_axes(masked_rows.reduce_mask_to_match(a, row_mask), a.ndim), a, 0
            ).sum()
            for a in sines
        )
        return jnp.asarray(sum(terms)), (y, new_state)

    grads, (y, new_state) = jax.grad(loss, has_aux=True, allow_int=True)(params)
    float_grads = [grad for grad in jax.tree.leaves(grads) if grad.dtype != jax.dtypes.float0]
    return y, new_state, float_grads
