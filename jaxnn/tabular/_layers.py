"""The layers of a model for tables. `tabular.train` builds them, and model files name them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PyTree, State, Unchecked
from jaxnn._files import architecture
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import parts_of
from jaxnn._model.traits import Traits
from jaxnn.layers._containers import ListContainer
from jaxnn.layers._norms import as_floats

# What the scaler makes of a missing number, and the limit to which it clips the others.
MISSING, LIMIT = -64.0, 32.0


@architecture.register_built_in("TableColumns")
class TableColumns(Layer):
    """Of `width` features: those in `kept`, then a code for each range of categories in `coded`.

    Code 0 is for a missing or unseen category.
    """

    width: int
    kept: tuple[int, ...]
    coded: tuple[tuple[int, int], ...]

    def pick(self, x: Unchecked, xp: Unchecked = jnp) -> Unchecked:
        parts = [x[:, np.array(self.kept, int)]]
        for start, stop in self.coded:
            numbers = np.arange(1, stop - start + 1, dtype=x.dtype)[None]
            parts.append((x[:, start:stop] * numbers).sum(axis=1, keepdims=True))
        return xp.concatenate(parts, axis=1)

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        checks.shape("the features", x.shape, (x.shape[0], self.width))
        return self.pick(as_floats(x)), state


def _wave(turns: Array) -> Array:
    """Nearly `cos(2 * pi * turns)`, in a tenth of the time."""
    zigzag = 4 * abs(turns - jnp.floor(turns) - 0.5) - 1
    return zigzag * (1.5 - 0.5 * zigzag**2)


@architecture.register_built_in("TableFeatures")
class TableFeatures(Layer):
    """Spreads out `numbers` scaled numbers, `flags` 0/1 features and the codes of `categories`.

    A number gives itself, softly clipped, whether it is missing, its place in each of `bins`
    quantile bins, and `waves` periodic features (Gorishniy et al., 2022). Each column has a
    learned gain, which fades one that does not help (Holzmüller et al., 2024).
    """

    numbers: int
    flags: int
    categories: tuple[int, ...]
    embedding: int
    bins: int
    waves: int

    @property
    def width(self) -> int:
        each = 2 + self.bins + self.waves
        return self.numbers * each + self.flags + len(self.categories) * self.embedding

    def outlines(self) -> tuple[PyTree, PyTree]:
        """The shapes of the params and of the state."""
        params = {
            "gain": (self.numbers + self.flags,),
            "frequency": (self.waves, self.numbers),
            "phase": (self.waves, self.numbers),
            "table": (sum(self.categories) + len(self.categories), self.embedding),
        }
        state = dict.fromkeys(["edge", "slope"], (self.bins, self.numbers))
        outline = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
        return {k: outline(v) for k, v in params.items()}, {k: outline(v) for k, v in state.items()}

    def init(self, key: Array) -> Params:
        shapes = self.outlines()[0]
        drawn = jax.random.uniform(key, (2, self.waves, self.numbers))
        zeros = {name: jnp.zeros(leaf.shape) for name, leaf in shapes.items()}
        return zeros | {"frequency": drawn[0], "phase": drawn[1]}

    def init_state(self) -> State:
        return {name: jnp.zeros(leaf.shape) for name, leaf in self.outlines()[1].items()}

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        raw, flags, codes = jnp.split(x[:, None], np.cumsum([self.numbers, self.flags]), axis=-1)
        gains = jnp.split(1 + params["gain"][None, None], [self.numbers], axis=-1)
        missing = raw < -LIMIT
        raw = jnp.where(missing, 0, raw)
        clipped = raw * jax.lax.rsqrt(1 + (raw / 3) ** 2)
        steps = ((raw - state["edge"][None]) * state["slope"][None]).clip(-0.5, 0.5)
        waves = _wave(clipped * params["frequency"][None] + params["phase"][None])
        numbers = jnp.concatenate([clipped, missing.astype(x.dtype), steps, 0.5 * waves], axis=1)
        parts = [numbers * gains[0], flags * gains[1]]
        if self.categories:
            starts = np.cumsum([0, *(count + 1 for count in self.categories)], dtype=np.int32)
            parts.append(params["table"][codes[:, 0].astype(jnp.int32) + starts[None, :-1]])
        return jnp.concatenate([jax.lax.collapse(part, 1) for part in parts], axis=1), state


@architecture.register_built_in("Blend")
class Blend(ListContainer):
    """The mean of the members of some `Ensemble`s, with a tuple of `weights` for each.

    With `logits`, the members give logits, and so does this: those of the mean probability.
    """

    weights: tuple[tuple[float, ...], ...]
    logits: bool

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        outputs = []
        for i, ensemble in enumerate(self.layers):
            run = functools.partial(context.run, i, parts_of(ensemble)[None], x=x)
            outputs.append(jax.vmap(run)(params[i], state[i])[0])
        members = jnp.concatenate(outputs)
        weights = np.concatenate(self.weights).astype(members.dtype)[:, None, None]
        if self.logits:
            return jax.nn.logsumexp(jax.nn.log_softmax(members) + np.log(weights), axis=0), state
        return (members * weights).sum(axis=0), state
