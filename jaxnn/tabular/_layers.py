"""The layers of a tabular model, written with the public API only, as a user's layers would be.

`tabular.train` builds `Sequential([TableColumns, Blend, ...])`. The `Blend` averages many small
networks, each of which starts with `TableFeatures`. The inputs are a table's standardized numbers
and one-hot categories.

Returning `Traits()` from `traits` declares that a layer computes each row independently.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import Context, Layer, Traits
from jaxnn.typing import OutputsAndState, Params, State

# Standardization clips the numbers to [-CLIP_LIMIT, CLIP_LIMIT], and replaces a missing number
# by MISSING_VALUE, which lies outside that range.
CLIP_LIMIT = 32.0
MISSING_VALUE = -64.0

_ArrayT = TypeVar("_ArrayT", jax.Array, np.ndarray)


class TableColumns(Layer):
    """A layer that selects the useful features, and turns wide one-hot ranges into integer codes.

    Args:
        width: The number of input features.
        kept: The indices of the features to pass through, in output order.
        coded: The `(start, stop)` of each one-hot range. A range becomes one output, after the kept
            features: the category's 1-based index, or 0 for a missing or unseen category.
    """

    width: int
    kept: tuple[int, ...]
    coded: tuple[tuple[int, int], ...]

    def select(self, x: _ArrayT, xp: ModuleType = jnp) -> _ArrayT:
        """Computes the outputs with the array module `xp`, which is `jax.numpy` or `numpy`."""
        columns = [x[:, np.array(self.kept, int)]]
        for start, stop in self.coded:
            codes = np.arange(1, stop - start + 1, dtype=x.dtype)[None]
            columns.append((x[:, start:stop] * codes).sum(axis=1, keepdims=True))
        return xp.concatenate(columns, axis=1)

    def traits(self) -> Traits:
        return Traits()

    def forward(
        self, params: Params, state: State, x: jax.Array, context: Context
    ) -> OutputsAndState:
        expected = (x.shape[0], self.width)
        if x.shape != expected:
            raise ValueError(f"the features must have shape {expected}, but have shape {x.shape}.")
        return self.select(_as_float(jnp.asarray(x))), state


def _as_float(x: jax.Array) -> jax.Array:
    """Converts to floats. An integer that float32 would round, such as 2**24 + 1, becomes NaN."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    floats = x.astype(float)
    if x.dtype.itemsize < 4 or floats.dtype.itemsize > 4:
        return floats
    return jnp.where(floats.astype(x.dtype) != x, jnp.nan, floats)


def _fast_cosine(turns: jax.Array) -> jax.Array:
    """Approximates `cos(2 * pi * turns)` in a tenth of the time."""
    triangle = 4 * abs(turns - jnp.floor(turns) - 0.5) - 1
    return triangle * (1.5 - 0.5 * triangle**2)


class TableFeatures(Layer):
    """A layer that embeds the outputs of `TableColumns`: numbers, then flags, then category codes.

    Each number gives a softly clipped copy of itself, a flag for being missing, a piecewise linear
    encoding and periodic features (Gorishniy et al., 2022). Each number and flag has a learned
    gain, which can suppress a column that does not help (Holzmüller et al., 2024).

    Args:
        numbers: The number of numeric inputs.
        flags: The number of 0/1 inputs.
        categories: For each input that is a category code, the number of categories.
        embedding: The size of a category's embedding.
        bins: The number of quantile bins in a number's piecewise linear encoding. The state holds
            each bin's center under "edge", and the reciprocal of its width under "slope".
        waves: The number of periodic features per number.
    """

    numbers: int
    flags: int
    categories: tuple[int, ...]
    embedding: int
    bins: int
    waves: int

    @property
    def out_features(self) -> int:
        per_number = 2 + self.bins + self.waves  # The 2 are the clipped copy and the missing flag.
        return self.numbers * per_number + self.flags + len(self.categories) * self.embedding

    def init(self, key: jax.Array) -> Params:
        frequency, phase = jax.random.uniform(key, (2, self.waves, self.numbers))
        # All columns share one embedding table, with an extra row per column for the code 0.
        num_embeddings = sum(self.categories) + len(self.categories)
        return {
            "gain": jnp.zeros(self.numbers + self.flags),
            "frequency": frequency,
            "phase": phase,
            "table": jnp.zeros((num_embeddings, self.embedding)),
        }

    def init_state(self) -> State:
        return {name: jnp.zeros((self.bins, self.numbers)) for name in ("edge", "slope")}

    def traits(self) -> Traits:
        return Traits()

    def forward(
        self, params: Params, state: State, x: jax.Array, context: Context
    ) -> OutputsAndState:
        # The arrays have shape (batch, outputs per column, columns) until they are flattened.
        values, flags, codes = jnp.split(x[:, None], np.cumsum([self.numbers, self.flags]), axis=-1)
        number_gain, flag_gain = jnp.split(1 + params["gain"][None, None], [self.numbers], axis=-1)
        is_missing = values < -CLIP_LIMIT
        values = jnp.where(is_missing, 0, values)
        clipped = values * jax.lax.rsqrt(1 + (values / 3) ** 2)
        binned = ((values - state["edge"][None]) * state["slope"][None]).clip(-0.5, 0.5)
        waves = _fast_cosine(clipped * params["frequency"][None] + params["phase"][None])
        numbers = jnp.concatenate(
            [clipped, is_missing.astype(x.dtype), binned, 0.5 * waves], axis=1
        )
        outputs = [numbers * number_gain, flags * flag_gain]
        if self.categories:
            offsets = np.cumsum([0, *(count + 1 for count in self.categories)], dtype=np.int32)
            outputs.append(params["table"][codes[:, 0].astype(jnp.int32) + offsets[None, :-1]])
        return jnp.concatenate([jax.lax.collapse(output, 1) for output in outputs], axis=1), state


class Blend(Layer):
    """A weighted mean over the members of several `Ensemble` layers.

    The params and state are lists with one element per ensemble.

    Args:
        layers: The ensembles, one per architecture.
        weights: For each ensemble, the weight of each member. All weights together sum to 1.
        logits: Whether the members return logits. If so, their probabilities are averaged, and the
            output is the logarithm of that mean.
    """

    layers: Sequence[Layer]
    weights: tuple[tuple[float, ...], ...]
    logits: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))  # A layer must be hashable.

    def parts(self) -> dict[str | int | None, Layer]:
        return dict(enumerate(self.layers))

    def init(self, key: jax.Array) -> Params:
        return [layer.init(jax.random.fold_in(key, i)) for i, layer in enumerate(self.layers)]

    def init_state(self) -> State:
        return [layer.init_state() for layer in self.layers]

    def traits(self) -> Traits:
        return Traits()

    def forward(
        self, params: Params, state: State, x: jax.Array, context: Context
    ) -> OutputsAndState:
        outputs = []
        for i, ensemble in enumerate(self.layers):
            # An `Ensemble` would average its members equally, so map its sublayer over them here.
            (member,) = ensemble.parts().values()
            run_member = functools.partial(context.run, i, member, x=x)
            member_outputs, _ = jax.vmap(run_member)(params[i], state[i])
            outputs.append(member_outputs)
        stacked = jnp.concatenate(outputs)  # (members, batch, outputs)
        weights = np.concatenate(self.weights).astype(stacked.dtype)[:, None, None]
        if self.logits:
            return jax.nn.logsumexp(jax.nn.log_softmax(stacked) + np.log(weights), axis=0), state
        return (stacked * weights).sum(axis=0), state
