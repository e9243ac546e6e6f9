"""A layer under test, with params and inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import jaxprs, masked_rows, padded
from jaxnn._core.arrays import append_axes, is_float, upcast
from jaxnn._core.errors import PaddedAsArrayError, UnknownPaddingError
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._data.rows import Rows, as_rows
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, all_layers, model_traits, parts_of, traits_of
from jaxnn._model.traits import Traits
from jaxnn.layers._wrappers import LowPrecision
from jaxnn.parts._rebuilding import rebuild


class BrokenLaw(AssertionError, ValueError):
    pass


def take(tree: PyTree, index: AnyArray) -> PyTree:
    return jax.tree.map(lambda array: array[index], tree)


class _AsIfDeclared(Layer):
    """A layer with no parts and no traits, which is given the array of a `Padded` all the same."""

    layer: Layer

    def init(self, key: Array) -> Params:
        return self.layer.init(key)

    def init_state(self) -> State:
        return self.layer.init_state()

    def traits(self) -> Traits:
        return Traits(rowwise=None)  # The least that traits can promise.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return self.layer.forward(params, state, x, context)

    def output_steps(self, real_steps: Array) -> Array | None:
        return self.layer.output_steps(real_steps)


def _with_traits(_path: LayerPath, _old: Layer, layer: Layer) -> Layer:
    is_bare = traits_of(layer) is None and not (layer._is_container or parts_of(layer))
    return _AsIfDeclared(layer) if is_bare else layer


class Subject:
    def __init__(self, layer: Layer, x: Inputs) -> None:
        self.layer, self.key, self.rng = layer, jax.random.key(0), np.random.default_rng(0)
        rows = padded.zero_padding(as_rows(x, ragged=model_traits(layer).mixes_rows).ready()).map(
            np.asarray
        )
        if rows.size < 2:
            raise ValueError(f"check_layer needs at least 2 rows, but x has {rows.size}.")
        self.x, self.size = rows.x, rows.size
        self.fresh, self.state = jax.jit(layer.init)(self.key), layer.init_state()
        # Zeros and ones would hide what a bias or a scale does.
        self.params = jax.tree.map(
            lambda a: np.asarray(a) + self.noise(a) / 8 if is_float(a) else a, self.fresh
        )
        self.is_coarse = any(isinstance(place.layer, LowPrecision) for place in all_layers(layer))
        refusal = self._refusal_of_padding()
        if isinstance(
            refusal, PaddedAsArrayError
        ):  # What would it do with the array that traits bring?
            self.layer = layer = rebuild(layer, _with_traits)
            refusal = self._refusal_of_padding()
        self.lost_steps = isinstance(refusal, UnknownPaddingError | PaddedAsArrayError) and refusal
        if refusal:  # To refuse padding keeps the law, and the other laws can be tried without it.
            self.x = padded.strip_lengths(self.x)
        program = jax.make_jaxpr(functools.partial(run_model, layer))
        self.samples, self.drops = (
            jaxprs.uses_randomness(
                program(self.params, self.state, self.x, Context(key=self.key, training=training))
            )
            for training in (False, True)
        )

    def _refusal_of_padding(self) -> Exception | None:
        run = functools.partial(run_model, self.layer)
        try:
            jax.eval_shape(run, self.params, self.state, self.x, Context(key=self.key))
        except (ValueError, TypeError) as error:
            if not padded.has_padding(self.x):
                raise
            return error
        return None

    def noise(self, like: AnyArray) -> np.ndarray:
        return np.asarray(self.rng.normal(size=like.shape)).astype(like.dtype)

    def other(self, tree: Inputs) -> Inputs:
        """Inputs of the same kind, with other values."""

        def one(a: np.ndarray) -> np.ndarray:
            return (
                (a + abs(self.noise(a)) + 1).astype(a.dtype)
                if is_float(a)
                else self.rng.permuted(a.ravel()).reshape(a.shape)
            )

        return jax.tree.map(
            lambda a: Padded(one(a.values), a.lengths) if padded.is_padded(a) else one(a),
            tree,
            is_leaf=padded.is_padded,
        )

    def with_other_rows(self, chosen: np.ndarray) -> Inputs:
        """The inputs, with other values in the `chosen` rows."""
        others = take(self.other(self.x), np.zeros(self.size, int))
        return jax.tree.map(
            lambda a, b: np.where(append_axes(chosen, a.ndim), b, a), self.x, others
        )

    def infer(self, x: Inputs) -> Inputs:
        return self.measure(x, np.ones(Rows(x).size, bool))[0]

    def measure(
        self, x: Inputs, counted: AnyArray, *, training: bool = False
    ) -> tuple[Inputs, State, Params]:
        """The outputs, the new state, and a gradient that the `counted` rows give."""
        context = Context(key=self.key, training=training, mask=counted if training else None)
        return jax.tree.map(
            np.asarray, _measure(self.layer, self.params, self.state, x, context, counted)
        )

    def differ(self, actual: PyTree, expected: PyTree) -> bool:
        tolerance = 5e-2 if self.is_coarse else 1e-4
        first, second = (
            [np.asarray(a, np.float64) for a in jax.tree.leaves(t)] for t in (actual, expected)
        )
        if [a.shape for a in first] != [b.shape for b in second] or any(
            np.isnan(a).any() for a in first
        ):
            return True
        # All arrays are judged together, since one that is zero but for rounding has no scale.
        found, expected = (
            np.concatenate([np.zeros(0), *map(np.ravel, side)]) for side in (first, second)
        )
        # Each entry is judged by its own size and the median's, so one huge value widens nothing.
        sizes = abs(expected[np.isfinite(expected) & (expected != 0) & (abs(expected) < 1e8)])
        typical = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
        return not np.allclose(expected, found, tolerance, tolerance * (typical + 1e-3))


@jax.jit
def _measure(
    layer: Layer, params: Params, state: State, x: Inputs, context: Context, counted: Array
) -> PyTree:
    def total(params: Params) -> tuple[Array, PyTree]:
        y, new = run_model(layer, params, state, x, context)
        floats = (upcast(a) for a in jax.tree.leaves(padded.strip_lengths(y)))
        # A mask's -inf has no sine, and the rows of a graph's outputs need not be its inputs'.
        floats = (jnp.sin(jnp.where(a == -jnp.inf, 0, a)) for a in floats)
        terms = (
            jnp.where(append_axes(masked_rows.row_mask_for(a, counted), a.ndim), a, 0).sum()
            for a in floats
        )
        return jnp.asarray(sum(terms)), (y, new)

    grads, (y, new) = jax.grad(total, has_aux=True, allow_int=True)(params)
    return y, new, [grad for grad in jax.tree.leaves(grads) if grad.dtype != jax.dtypes.float0]
